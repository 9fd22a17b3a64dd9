//! A stack at the far end of a Unix datagram socket, which knows only finished frames.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, SocketAddrAny};
use usnet_packet::{Checksum, Layout, MAX_FRAME_LEN};

use super::Loss;
use crate::nic::Frame;

/// The most descriptors that Linux lets one datagram carry.
const SCM_MAX_FD: usize = 253;

/// Where a [`DatagramPort`] sends.
pub(crate) enum Peer {
    Connected,
    At(SocketAddrAny),
    LastSender,
}

/// Both directions of such a stack's port.
///
/// A datagram can carry descriptors, and closing one can block for as long as its sender likes. So
/// the port keeps them open, and the control thread must hold its last reference.
pub(crate) struct DatagramPort {
    socket: OwnedFd,
    /// Only one worker ever takes this lock, and each frame costs it a system call anyway.
    state: Mutex<State>,
}

struct State {
    peer: Peer,
    last_sender: Option<SocketAddrAny>,
    /// The stack may have a MAC address of its own. On the wire it has the card's.
    mac: Option<[u8; 6]>,
    whole: Box<[u8]>,
    segment: Vec<u8>,
    strays: Vec<OwnedFd>,
}

impl DatagramPort {
    pub(crate) fn new(socket: OwnedFd, peer: Peer) -> Arc<Self> {
        let state = Mutex::new(State {
            peer,
            last_sender: None,
            mac: None,
            whole: vec![0; MAX_FRAME_LEN].into(),
            segment: Vec::new(),
            strays: Vec::new(),
        });
        Arc::new(Self { socket, state })
    }

    pub(super) fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(SCM_MAX_FD))];
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(buffer)];
        let received = rustix::net::recvmsg(&self.socket, parts, &mut rights, RecvFlags::DONTWAIT)?;
        let mut state = self.state();
        for message in rights.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                state.strays.extend(descriptors);
            }
        }
        if !state.strays.is_empty() {
            return Err(io::Error::other("it sent a descriptor with a frame"));
        }
        let frame = &buffer[..received.bytes];
        state.mac = frame.get(6..12).and_then(|mac| mac.try_into().ok());
        state.last_sender = received.address;
        Ok(frame.len())
    }

    pub(super) fn send(&self, frame: &Frame<'_>) -> Result<(), Loss> {
        let state = &mut *self.state();
        let peer = match &state.peer {
            Peer::Connected => None,
            Peer::At(address) => Some(address),
            Peer::LastSender => Some(state.last_sender.as_ref().ok_or(Loss::ServiceGone)?),
        };
        let whole = &mut state.whole[..frame.len()];
        frame.copy_to(0, whole);
        if let (Some(mac), Some(destination)) = (state.mac, whole.first_chunk_mut::<6>())
            && destination[0] & 1 == 0
        {
            *destination = mac;
        }
        let offload = frame.offload();
        if offload.checksum != Checksum::Pending && offload.segment_size == 0 {
            return self.send_finished(whole, peer);
        }
        let layout = Layout::parse(whole, whole.len()).map_err(|_| Loss::Unsendable)?;
        if offload.segment_size == 0 {
            layout.finish_checksum(whole);
            return self.send_finished(whole, peer);
        }
        for segment in layout.segments(whole, offload.segment_size) {
            state.segment.resize(layout.payload_offset(), 0);
            let layout = segment.write_header(&mut state.segment);
            state.segment.extend_from_slice(&whole[segment.payload()]);
            layout.finish_checksum(&mut state.segment);
            self.send_finished(&state.segment, peer)?;
        }
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn send_finished(&self, frame: &[u8], peer: Option<&SocketAddrAny>) -> Result<(), Loss> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let sent = match peer {
            Some(peer) => rustix::net::sendto(&self.socket, frame, flags, peer),
            None => rustix::net::send(&self.socket, frame, flags),
        };
        match sent {
            Ok(_) => Ok(()),
            Err(Errno::AGAIN) => Err(Loss::ServiceFull),
            Err(_) => Err(Loss::ServiceGone),
        }
    }
}

impl AsFd for DatagramPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
