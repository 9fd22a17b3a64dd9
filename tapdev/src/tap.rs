//! Frames to and from a TAP or macvtap device.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::retry_on_intr;
use usnet_packet::Offload;

use crate::error::Context;
use crate::{Error, Result, Transport, check_name, macvtap, sys, virtio};

/// The most pieces that one frame may come in.
const MAX_PARTS: usize = 32;

pub(crate) const OPEN_FLAGS: OFlags = OFlags::RDWR.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

/// How to open a [`Tap`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TapOptions {
    /// The interface stays, with its addresses and routes, when the descriptor closes.
    pub persistent: bool,
    /// Frames may cross with their checksum pending, and TCP frames may exceed the MTU.
    pub offloads: bool,
}

/// The far end of an Ethernet interface. It never blocks, and keeps working when the interface
/// moves to another network namespace.
#[derive(Debug)]
pub struct Tap {
    fd: OwnedFd,
    name: String,
    offloads: bool,
}

impl Tap {
    /// Creates the TAP interface `name`, which starts down, or attaches to a persistent one.
    pub fn open(name: &str, options: TapOptions) -> Result<Self> {
        check_name(name)?;
        let fd = rustix::fs::open("/dev/net/tun", OPEN_FLAGS, Mode::empty())
            .doing("open /dev/net/tun, which the tun module provides")?;
        let tap = Self::new(fd, name, options.offloads)?;
        if options.persistent {
            tap.set_persistent(true)?;
        }
        Ok(tap)
    }

    /// Opens an interface made by [`Netlink::add_macvtap`](crate::Netlink::add_macvtap).
    pub fn open_macvtap(name: &str, offloads: bool) -> Result<Self> {
        Self::new(macvtap::open(name)?, name, offloads)
    }

    fn new(fd: OwnedFd, name: &str, offloads: bool) -> Result<Self> {
        let name = name.to_owned();
        let tap = Self { fd, name, offloads };
        tap.attach()?;
        Ok(tap)
    }

    /// Creates the interface again after it was deleted. Every clone of this handle follows.
    pub fn attach(&self) -> Result<()> {
        let (fd, name) = (self.as_fd(), &self.name);
        let (header, features) = if self.offloads {
            let features = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6;
            (libc::IFF_VNET_HDR, features)
        } else {
            (0, 0)
        };
        if let Err(error) = sys::attach(fd, name, libc::IFF_TAP | libc::IFF_NO_PI | header) {
            return match error.raw_os_error() {
                Some(libc::EBUSY) => Err(Error::Busy(name.clone())),
                Some(libc::EINVAL) => Err(Error::NotTap(name.clone())),
                _ => Err(error).doing(format_args!("create interface {name}")),
            };
        }
        sys::set_header_len(fd, virtio::HEADER_LEN)
            .and_then(|()| sys::set_offloads(fd, features))
            .doing(format_args!("set the offloads of {name}"))
    }

    /// The name that the interface was opened by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Another handle to the same queue of frames.
    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self {
            fd: self.fd.try_clone().doing("duplicate a TAP descriptor")?,
            name: self.name.clone(),
            offloads: self.offloads,
        })
    }

    /// Tells the kernel whether the cable is plugged in. A macvtap follows its card instead.
    pub fn set_carrier(&self, on: bool) -> Result<()> {
        sys::set_carrier(self.as_fd(), on).doing(format_args!("set the carrier of {}", self.name))
    }

    /// Whether the interface is up, in whichever network namespace it is now.
    pub fn is_up(&self) -> bool {
        // Linux calls a TAP device writable only while it is up.
        let mut watched = [PollFd::new(&self.fd, PollFlags::OUT)];
        let at_once = Timespec::default();
        retry_on_intr(|| poll(&mut watched, Some(&at_once))).is_ok()
            && watched[0].revents().contains(PollFlags::OUT)
    }

    /// Decides whether the interface outlives its last descriptor.
    pub fn set_persistent(&self, on: bool) -> Result<()> {
        sys::set_persistent(self.as_fd(), on)
            .doing(format_args!("set the persistence of {}", self.name))
    }

    /// Receives one frame and returns its length.
    ///
    /// Fails with `WouldBlock` if there is none, and with `InvalidData` if it did not fit.
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<(usize, Offload)> {
        self.recv_vectored(&mut [buffer])
    }

    /// Like [`recv`](Self::recv), filling up to 32 buffers in turn.
    fn recv_vectored(&self, buffers: &mut [&mut [u8]]) -> io::Result<(usize, Offload)> {
        let count = checked_count(buffers.len())?;
        let room: usize = buffers.iter().map(|buffer| buffer.len()).sum();
        let mut header = virtio::Header::default();
        // The kernel cuts a long frame silently; a spare byte behind the buffers reveals it.
        let mut spare = [0];
        let mut parts: [_; MAX_PARTS + 2] = std::array::from_fn(|_| IoSliceMut::new(&mut []));
        parts[0] = IoSliceMut::new(&mut header[..self.header_len()]);
        for (part, buffer) in parts[1..].iter_mut().zip(buffers) {
            *part = IoSliceMut::new(buffer);
        }
        parts[count + 1] = IoSliceMut::new(&mut spare);
        let read = rustix::io::readv(&self.fd, &mut parts[..count + 2])?;
        match read.checked_sub(self.header_len()) {
            Some(len) if len <= room => Ok((len, virtio::decode(header))),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// Sends one finished frame. Fails while the interface is down.
    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        self.send_vectored(&[IoSlice::new(frame)], Offload::NONE, Transport::default())
    }

    /// Sends one frame made of up to 32 parts, the first of which holds the Ethernet header.
    ///
    /// If its checksum is pending, the field that `transport` locates must hold the sum of the
    /// pseudo-header. Without offloads, only finished frames are accepted.
    pub fn send_vectored(
        &self,
        parts: &[IoSlice<'_>],
        offload: Offload,
        transport: Transport,
    ) -> io::Result<()> {
        let count = checked_count(parts.len())?;
        let finished =
            offload.segment_size == 0 && offload.checksum != usnet_packet::Checksum::Pending;
        if !finished && !self.offloads {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let header = virtio::encode(&parts[0], offload, transport);
        let mut all = [IoSlice::new(&header[..self.header_len()]); MAX_PARTS + 1];
        all[1..=count].copy_from_slice(parts);
        rustix::io::writev(&self.fd, &all[..=count])?;
        Ok(())
    }

    fn header_len(&self) -> usize {
        usize::from(self.offloads) * usize::from(virtio::HEADER_LEN)
    }
}

fn checked_count(parts: usize) -> io::Result<usize> {
    match parts {
        1..=MAX_PARTS => Ok(parts),
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl AsRawFd for Tap {
    fn as_raw_fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }
}
