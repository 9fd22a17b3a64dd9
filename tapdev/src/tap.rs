//! Frames to and from a TAP or macvtap device.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::retry_on_intr;
use usnet_packet::Offload;

use crate::error::Context;
use crate::{Error, Netlink, Result, Transport, check_name, macvtap, sys, virtio};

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
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// The one queue of a TAP interface.
    Single,
    /// One of several. Without an owner, any user could add one more.
    Queue {
        owner: u32,
    },
    Macvtap,
}

impl Tap {
    /// Creates the TAP interface `name`, which starts down, or attaches to a persistent one.
    pub fn open(name: &str, options: TapOptions) -> Result<Self> {
        let tap = Self::new(open_tun(name)?, name, options.offloads, Kind::Single)?;
        if options.persistent {
            tap.set_persistent(true)?;
        }
        Ok(tap)
    }

    /// Like [`open`](Self::open), for an interface with several queues: `count` of them, and at
    /// least one. The number may differ each time that a persistent one is opened. It belongs to
    /// the calling user.
    ///
    /// The kernel sends each flow on the queue by which it last received it. An interface that was
    /// made with a single queue is [`Error::NotTap`].
    pub fn open_queues(name: &str, options: TapOptions, count: usize) -> Result<Vec<Self>> {
        // Linux would let us join another process's queues, and take a share of its frames.
        let mut netlink = Netlink::open()?;
        let mut expect_open = |expected| match netlink.find_link(name)? {
            Some(link) if link.open_queues > expected => Err(Error::Busy(link.name)),
            _ => Ok(()),
        };
        expect_open(0)?;
        let owner = rustix::process::geteuid().as_raw();
        let open = |_| {
            Self::new(
                open_tun(name)?,
                name,
                options.offloads,
                Kind::Queue { owner },
            )
        };
        let queues = (0..count.max(1)).map(open).collect::<Result<Vec<_>>>()?;
        expect_open(queues.len())?;
        if options.persistent {
            queues[0].set_persistent(true)?;
        }
        Ok(queues)
    }

    /// Opens an interface made by [`Netlink::add_macvtap`].
    pub fn open_macvtap(name: &str, offloads: bool) -> Result<Self> {
        Self::new(macvtap::open(name)?, name, offloads, Kind::Macvtap)
    }

    fn new(fd: OwnedFd, name: &str, offloads: bool, kind: Kind) -> Result<Self> {
        let name = name.to_owned();
        let tap = Self {
            fd,
            name,
            offloads,
            kind,
        };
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
        let mut flags = libc::IFF_TAP | libc::IFF_NO_PI | header;
        if let Kind::Queue { .. } = self.kind {
            flags |= libc::IFF_MULTI_QUEUE;
        }
        if let Err(error) = sys::attach(fd, name, flags) {
            return match error.raw_os_error() {
                Some(libc::EBUSY) => Err(Error::Busy(name.clone())),
                Some(libc::EINVAL) => Err(Error::NotTap(name.clone())),
                _ => Err(error).doing(format_args!("create interface {name}")),
            };
        }
        if let Kind::Queue { owner } = self.kind {
            self.set_owner(owner)?;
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
            kind: self.kind,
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

    /// Keeps users other than `owner` from opening the interface, unless they have `CAP_NET_ADMIN`.
    pub fn set_owner(&self, owner: u32) -> Result<()> {
        sys::set_owner(self.as_fd(), owner).doing(format_args!("set the owner of {}", self.name))
    }

    /// Decides whether the interface outlives its last descriptor.
    pub fn set_persistent(&self, on: bool) -> Result<()> {
        sys::set_persistent(self.as_fd(), on)
            .doing(format_args!("set the persistence of {}", self.name))
    }

    /// Receives one frame and returns its length. A checksum that is pending is that of the outer
    /// TCP or UDP header; one inside a tunnel has been filled in.
    ///
    /// Fails with `WouldBlock` if there is none, and with `InvalidData` if it did not fit.
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<(usize, Offload)> {
        let mut header = virtio::Header::default();
        // The kernel cuts a long frame silently; a spare byte behind the buffer reveals it.
        let mut spare = [0];
        let mut parts = [&mut header[..self.header_len()], buffer, &mut spare].map(IoSliceMut::new);
        let read = rustix::io::readv(&self.fd, &mut parts)?;
        let len = read.checked_sub(self.header_len());
        let frame = len.and_then(|len| buffer.get_mut(..len));
        let received = frame.and_then(|frame| Some((frame.len(), virtio::decode(header, frame)?)));
        received.ok_or_else(|| io::ErrorKind::InvalidData.into())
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

fn open_tun(name: &str) -> Result<OwnedFd> {
    check_name(name)?;
    rustix::fs::open("/dev/net/tun", OPEN_FLAGS, Mode::empty())
        .doing("open /dev/net/tun, which the tun module provides")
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
