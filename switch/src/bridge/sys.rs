//! The two socket calls that no library offers in safe form.

use std::ffi::c_int;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, UnixAddr, recvmsg};
use rustix::net::SocketAddrUnix;
use usnet_tapdev::Credentials;

/// The most descriptors that Linux lets one datagram carry.
const SCM_MAX_FD: usize = 253;

/// One received datagram, apart from its bytes.
pub(super) struct Datagram {
    pub(super) len: usize,
    /// Whether it was longer than the buffer.
    pub(super) truncated: bool,
    /// None if the sender has bound no address.
    pub(super) sender: Option<SocketAddrUnix>,
    pub(super) who: Option<Credentials>,
    pub(super) descriptors: Vec<OwnedFd>,
}

/// Takes the next datagram without waiting.
///
/// It accepts every descriptor, because the kernel would close the others on this thread.
pub(super) fn receive(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<Datagram> {
    let mut space = nix::cmsg_space!(libc::ucred, [RawFd; SCM_MAX_FD]);
    let mut parts = [IoSliceMut::new(buffer)];
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let socket = socket.as_fd().as_raw_fd();
    let received = recvmsg::<UnixAddr>(socket, &mut parts, Some(&mut space), flags)?;
    let mut datagram = Datagram {
        len: received.bytes,
        truncated: received.flags.contains(MsgFlags::MSG_TRUNC),
        sender: received.address.as_ref().and_then(address),
        who: None,
        descriptors: Vec::new(),
    };
    for message in received.cmsgs().into_iter().flatten() {
        match message {
            ControlMessageOwned::ScmCredentials(credentials) => {
                datagram.who = Some(Credentials {
                    pid: credentials.pid().try_into().ok().filter(|&pid| pid != 0),
                    uid: credentials.uid(),
                    gid: credentials.gid(),
                    groups: Vec::new(),
                });
            }
            ControlMessageOwned::ScmRights(numbers) => {
                // SAFETY: the kernel has just opened each of these for this call alone.
                let own = |number| unsafe { OwnedFd::from_raw_fd(number) };
                datagram.descriptors.extend(numbers.into_iter().map(own));
            }
            _ => {}
        }
    }
    Ok(datagram)
}

fn address(address: &UnixAddr) -> Option<SocketAddrUnix> {
    use nix::sys::socket::SockaddrLike;
    // For a sender without an address, Linux leaves out even the family.
    if address.len() as usize <= size_of::<libc::sa_family_t>() {
        return None;
    }
    match address.path() {
        Some(path) => SocketAddrUnix::new(path).ok(),
        None => SocketAddrUnix::new_abstract_name(address.as_abstract()?).ok(),
    }
}

/// How much of a Unix socket's send buffer is taken by datagrams that nobody has read yet.
pub(super) fn unread_bytes(socket: impl AsFd) -> io::Result<usize> {
    let mut bytes: c_int = 0;
    // SAFETY: this request, which sockets call SIOCOUTQ, writes one `int`.
    let result = unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    match result {
        0 => Ok(bytes.unsigned_abs() as usize),
        _ => Err(io::Error::last_os_error()),
    }
}
