//! The ioctls and socket options that have no safe wrapper. All of this crate's `unsafe` is here.

use std::ffi::{c_int, c_short, c_ulong};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;

use crate::error::Context;
use crate::{Result, check_name};

fn check(status: c_int) -> io::Result<()> {
    if status < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

/// A request about the interface `name`, which is cut to fit and always terminated.
fn interface_request(name: &str) -> libc::ifreq {
    // SAFETY: `ifreq` holds only integers and raw pointers, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    let room = &mut request.ifr_name[..libc::IFNAMSIZ - 1];
    for (slot, byte) in room.iter_mut().zip(name.bytes()) {
        *slot = libc::c_char::from_ne_bytes([byte]);
    }
    request
}

/// Attaches a TUN or macvtap descriptor to its interface.
pub(crate) fn attach(tap: BorrowedFd<'_>, name: &str, flags: c_int) -> io::Result<()> {
    let mut request = interface_request(name);
    request.ifr_ifru.ifru_flags = c_short::try_from(flags).map_err(io::Error::other)?;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })
}

pub(crate) fn set_persistent(tap: BorrowedFd<'_>, on: bool) -> io::Result<()> {
    // SAFETY: TUNSETPERSIST takes its argument by value.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETPERSIST, c_ulong::from(on)) })
}

pub(crate) fn set_owner(tap: BorrowedFd<'_>, user: u32) -> io::Result<()> {
    // SAFETY: TUNSETOWNER takes its argument by value.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOWNER, c_ulong::from(user)) })
}

pub(crate) fn set_offloads(tap: BorrowedFd<'_>, flags: u32) -> io::Result<()> {
    // SAFETY: TUNSETOFFLOAD takes its argument by value.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, c_ulong::from(flags)) })
}

pub(crate) fn set_header_len(tap: BorrowedFd<'_>, len: u8) -> io::Result<()> {
    let len = c_int::from(len);
    // SAFETY: TUNSETVNETHDRSZ reads one `int`, which outlives the call.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETVNETHDRSZ, &raw const len) })
}

pub(crate) fn set_carrier(tap: BorrowedFd<'_>, on: bool) -> io::Result<()> {
    let on = c_int::from(on);
    // SAFETY: TUNSETCARRIER reads one `int`, which outlives the call.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETCARRIER, &raw const on) })
}

/// Switches off an interface's checksum, scatter-gather, segmentation and receive offloads.
pub fn disable_offloads(interface: &str) -> Result<()> {
    /// ETHTOOL_STSO, SGSO, SGRO, SSG, STXCSUM and SRXCSUM, dependent features first.
    const COMMANDS: [u32; 6] = [0x1f, 0x24, 0x2c, 0x19, 0x17, 0x15];

    check_name(interface)?;
    let action = format!("switch off the offloads of {interface}");
    let socket = UnixDatagram::unbound().doing(&action)?;
    for command in COMMANDS {
        let mut value = [command, 0];
        let mut request = interface_request(interface);
        request.ifr_ifru.ifru_data = value.as_mut_ptr().cast();
        // SAFETY: each of these commands reads the `ifreq` and the two words that it points to,
        // all of which outlive the call.
        let status =
            unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
        match check(status) {
            // The interface does not have this offload.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {}
            result => result.doing(&action)?,
        }
    }
    Ok(())
}

/// Reads a socket-level option made of 32-bit words, growing the buffer once if the kernel asks.
fn socket_option(socket: BorrowedFd<'_>, name: c_int, words: u32) -> io::Result<Vec<u32>> {
    let mut len: libc::socklen_t = words * 4;
    let mut read = || {
        let mut value = vec![0u32; len.div_ceil(4) as usize];
        let (fd, buffer) = (socket.as_raw_fd(), value.as_mut_ptr().cast());
        // SAFETY: the kernel writes at most `len` bytes, which `value` holds.
        check(unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, name, buffer, &raw mut len) })?;
        value.truncate(len as usize / 4);
        Ok(value)
    };
    read().or_else(|error: io::Error| match error.raw_os_error() {
        Some(libc::ERANGE) => read(),
        _ => Err(error),
    })
}

/// A number that two sockets share exactly if they are in the same network namespace (Linux 5.14).
pub fn namespace_cookie(socket: impl AsFd) -> io::Result<u64> {
    const SO_NETNS_COOKIE: c_int = 71;
    let words = socket_option(socket.as_fd(), SO_NETNS_COOKIE, 2)?;
    let join = |cookie: u64, &word: &u32| cookie << 32 | u64::from(word);
    Ok(words.iter().fold(0, join))
}

/// Who made the other end of a Unix socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// The process, unless it is outside our PID namespace.
    pub pid: Option<u32>,
    /// The effective user.
    pub uid: u32,
    /// The effective group.
    pub gid: u32,
    /// The supplementary groups.
    pub groups: Vec<u32>,
}

impl Credentials {
    /// Whether `gid` is the effective group or a supplementary one.
    pub fn is_in_group(&self, gid: u32) -> bool {
        self.gid == gid || self.groups.contains(&gid)
    }
}

/// The credentials that a connected Unix socket's peer had when it connected.
pub fn peer_credentials(socket: impl AsFd) -> io::Result<Credentials> {
    const SO_PEERGROUPS: c_int = 59;
    let [pid, uid, gid] = socket_option(socket.as_fd(), libc::SO_PEERCRED, 3)?[..] else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    Ok(Credentials {
        pid: (pid != 0).then_some(pid),
        uid,
        gid,
        groups: socket_option(socket.as_fd(), SO_PEERGROUPS, 32)?,
    })
}
