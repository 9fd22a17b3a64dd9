//! One channel between two processes, with nothing else in the way.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use usnet_channel::{DEFAULT_PAGES, DeliverError, Handover, ServiceEnd};
use usnet_hw_tests::{Host, Pattern, ready};
use usnet_packet::Offload;

use crate::frames::{self, BATCH};
use crate::meter::{self, Effort, Sample, Unit, Work};

/// The rate at which frames of `len` bytes arrive, each in its turn and with every byte right.
pub(crate) fn rate(len: usize, effort: Effort) -> Sample {
    let sender = Host::here().spawn_with(len, send);
    let receiver = Host::here().spawn_with((len, effort), receive);
    Work::watch(&receiver, [&sender]).rate(Unit::PACKETS)
}

fn send(len: usize) {
    let listener = UnixListener::bind_addr(&meeting_point()).unwrap();
    ready();
    let (mut end, handover) = usnet_channel::pair(DEFAULT_PAGES).unwrap();
    hand_over(&listener.accept().unwrap().0, &handover.descriptors);

    meter::pin_to_core(0);
    let mut batch: Vec<_> = (0..BATCH).map(|_| template(len)).collect();
    let mut sent = 0_u64;
    loop {
        // Numbering a frame just before it is copied would stall the processor's store forwarding.
        for (frame, number) in batch.iter_mut().zip(sent..) {
            frame[..8].copy_from_slice(&number.to_le_bytes());
        }
        for frame in &batch {
            match end.outlet.deliver(frame, Offload::NONE) {
                Ok(()) => sent += 1,
                Err(DeliverError::Full) => break,
                Err(error) => panic!("{error}"),
            }
        }
        end.outlet.flush();
    }
}

fn receive((len, effort): (usize, Effort)) {
    let descriptors = take_over(&UnixStream::connect_addr(&meeting_point()).unwrap());
    let mut end = ServiceEnd::open(Handover {
        pages: DEFAULT_PAGES,
        descriptors,
    })
    .unwrap();
    let (expected, mut number) = (template(len), 0_u64);
    frames::receive(&mut end, effort, |frame| {
        let intact = frame[..8] == number.to_le_bytes() && frame[8..] == expected[8..];
        assert!(intact, "frame {number} is wrong");
        number += 1;
    });
}

/// Every frame, apart from the number in its first eight bytes.
fn template(len: usize) -> Vec<u8> {
    let mut frame = vec![0; len];
    Pattern::new(1).fill(&mut frame);
    frame
}

/// An abstract name is private to the host.
fn meeting_point() -> SocketAddr {
    SocketAddr::from_abstract_name("ring").unwrap()
}

const ANCILLARY_LEN: usize = rustix::cmsg_space!(ScmRights(3));

fn hand_over(socket: &UnixStream, descriptors: &[OwnedFd; 3]) {
    let descriptors = descriptors.each_ref().map(AsFd::as_fd);
    let mut space = [MaybeUninit::uninit(); ANCILLARY_LEN];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(
        socket,
        &[IoSlice::new(&[0])],
        &mut ancillary,
        SendFlags::empty(),
    )
    .unwrap();
}

fn take_over(socket: &UnixStream) -> [OwnedFd; 3] {
    let mut space = [MaybeUninit::uninit(); ANCILLARY_LEN];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut [0])],
        &mut ancillary,
        RecvFlags::empty(),
    )
    .unwrap();
    let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = ancillary.drain().next() else {
        panic!("no channel came");
    };
    [(); 3].map(|()| descriptors.next().unwrap())
}
