//! A channel between two processes, made without the daemon.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use usnet_channel::{DEFAULT_PAGES, Handover, ServiceEnd, SwitchEnd};

/// Where another process of this host can [`take_channel`]s.
pub(crate) struct Meeting(UnixListener);

impl Meeting {
    pub(crate) fn open() -> Self {
        Self(UnixListener::bind_addr(&meeting_point()).unwrap())
    }

    pub(crate) fn offer_channel(&self) -> SwitchEnd {
        let (end, handover) = usnet_channel::pair(DEFAULT_PAGES).unwrap();
        hand_over(&self.0.accept().unwrap().0, &handover.descriptors);
        end
    }
}

pub(crate) fn take_channel() -> ServiceEnd {
    let handover = Handover {
        pages: DEFAULT_PAGES,
        descriptors: take_over(&UnixStream::connect_addr(&meeting_point()).unwrap()),
    };
    ServiceEnd::open(handover).unwrap()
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
