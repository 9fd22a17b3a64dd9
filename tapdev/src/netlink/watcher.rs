//! Notice of changes to the network configuration.

use std::os::fd::{AsFd, BorrowedFd};

use netlink_sys::Socket;
use rustix::io::Errno;
use rustix::net::RecvFlags;

use crate::Result;
use crate::error::Context;

/// Becomes readable when a link, address, route or rule changes. It does not say what changed: read
/// the state again.
#[derive(Debug)]
pub struct Watcher(Socket);

impl Watcher {
    /// Starts watching the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        let socket = super::open_socket(super::NETLINK_ROUTE)?;
        let groups = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_RULE,
        ];
        super::subscribe(&socket, &groups).doing("watch the network")?;
        Ok(Self(socket))
    }

    /// Whether anything changed since the last call. Never blocks.
    pub fn changed(&mut self) -> Result<bool> {
        let mut changed = false;
        loop {
            match rustix::net::recv(&self.0, &mut [0u8; 1], RecvFlags::DONTWAIT) {
                // Lost notices are changes too.
                Ok(_) | Err(Errno::NOBUFS) => changed = true,
                Err(Errno::AGAIN) => return Ok(changed),
                Err(error) => return Err(error).doing("watch the network"),
            }
        }
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
