//! Wake-ups. A doorbell is an eventfd that is only ever written and is watched edge-triggered.

use std::io;
use std::os::fd::OwnedFd;

use rustix::event::{EventfdFlags, epoll, eventfd};

pub(crate) fn new() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

/// A descriptor through which a service can wait for `doorbell`, and do nothing else to it.
///
/// Given the eventfd itself, a service could make it blocking and fill its counter, and the
/// switch's next write would never return.
pub(crate) fn listener(doorbell: &OwnedFd) -> io::Result<OwnedFd> {
    let listener = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
    epoll::add(&listener, doorbell, epoll::EventData::new_u64(0), flags)?;
    Ok(listener)
}

pub(crate) fn ring(doorbell: &OwnedFd) {
    // Only a full counter fails, which takes 2^64 rings.
    let _ = rustix::io::write(doorbell, &1u64.to_ne_bytes());
}
