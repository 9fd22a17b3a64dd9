//! Packets with descriptors on a Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix,
};
use serde::Serialize;

use super::MAX_RULES;

/// The longest message that the switch accepts.
pub const MAX_REQUEST_LEN: usize = 32 * 1024;
/// The longest message that the switch sends.
pub const MAX_REPLY_LEN: usize = 128 * 1024;

/// The most descriptors that Linux lets one message carry.
const MAX_PASSED: usize = 253;
const DESCRIPTOR_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_RULES));

/// One received message.
#[derive(Debug)]
#[non_exhaustive]
pub struct Packet<'a> {
    /// Its text. Empty when the other side has hung up.
    pub bytes: &'a [u8],
    /// The descriptors that came with it.
    pub descriptors: Vec<OwnedFd>,
    /// Whether it had more bytes or descriptors than there was room for.
    pub truncated: bool,
    /// Whether [`receive_intact`] has left it for [`discard`].
    pub is_still_queued: bool,
}

/// Sends `message` as JSON, with up to [`MAX_RULES`] descriptors.
pub fn send(
    socket: impl AsFd,
    message: &impl Serialize,
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    send_bytes(socket, None, &serde_json::to_vec(message)?, descriptors)
}

/// Sends `bytes` as they are, to `receiver` if the socket is not connected.
pub fn send_bytes(
    socket: impl AsFd,
    receiver: Option<&SocketAddrUnix>,
    bytes: &[u8],
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); DESCRIPTOR_SPACE];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !rights.push(SendAncillaryMessage::ScmRights(descriptors)) {
        let cause = format!("a message carries at most {MAX_RULES} descriptors; send several");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
    }
    let (parts, flags) = ([IoSlice::new(bytes)], SendFlags::NOSIGNAL);
    retry_on_intr(|| match receiver {
        Some(receiver) => rustix::net::sendmsg_addr(&socket, receiver, &parts, &mut rights, flags),
        None => rustix::net::sendmsg(&socket, &parts, &mut rights, flags),
    })?;
    Ok(())
}

/// Receives one message into `buffer`. Linux closes the descriptors that do not fit on the calling
/// thread, which their sender can make slow. Where that matters, use [`receive_intact`].
pub fn receive(socket: impl AsFd, buffer: &mut [u8], flags: RecvFlags) -> io::Result<Packet<'_>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_PASSED))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::CMSG_CLOEXEC;
    let received = retry_on_intr(|| {
        rustix::net::recvmsg(&socket, &mut [IoSliceMut::new(buffer)], &mut rights, flags)
    })?;
    let mut descriptors = Vec::new();
    for message in rights.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = message {
            descriptors.extend(passed);
        }
    }
    let lost_descriptors = received.flags.contains(ReturnFlags::CTRUNC);
    let is_too_long = received.flags.contains(ReturnFlags::TRUNC) || descriptors.len() > MAX_RULES;
    Ok(Packet {
        bytes: &buffer[..received.bytes],
        descriptors,
        truncated: is_too_long || lost_descriptors,
        is_still_queued: lost_descriptors && flags.contains(RecvFlags::PEEK),
    })
}

/// Like [`receive`], but it never waits and closes no descriptor. If this process cannot take them
/// all, the message [stays queued](Packet::is_still_queued).
pub fn receive_intact(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<Packet<'_>> {
    let packet = receive(&socket, buffer, RecvFlags::DONTWAIT | RecvFlags::PEEK)?;
    if !packet.is_still_queued {
        discard(socket);
    }
    Ok(packet)
}

/// Takes the next message off the queue, if there is one, and lets go of its descriptors.
pub fn discard(socket: impl AsFd) {
    // A peer's having gone is reported once, ahead of the messages that it left.
    let next = || rustix::net::recv(&socket, &mut [0; 0], RecvFlags::DONTWAIT);
    if next() == Err(Errno::CONNRESET) {
        let _ = next();
    }
}
