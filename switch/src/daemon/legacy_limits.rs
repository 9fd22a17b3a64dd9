//! Keeps one legacy client from using up what all of them share.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::net::SocketAddrUnix;
use socket2::Socket;
use usnet_channel::control::transport;

use super::has_room;
use crate::allowance::Allowance;

const LISTING_INTERVAL: Duration = Duration::from_millis(500);
const LISTING_BURST: u32 = 4;

/// Whether a socket listens, and its protocol, address and port.
pub(super) type BoundPort = (bool, u8, Option<IpAddr>, u16);

pub(super) struct Limits {
    /// The client whose answer took the socket's send buffer past a quarter.
    behind: Option<PathBuf>,
    listings: Allowance,
    listed: Vec<BoundPort>,
}

impl Limits {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            behind: None,
            listings: Allowance::new(LISTING_INTERVAL, LISTING_BURST, now),
            listed: Vec::new(),
        }
    }

    /// Sends an answer, unless the client seems not to read them.
    ///
    /// Linux charges unread answers to the sender, and a connected client accepts no other sender.
    pub(super) fn answer(
        &mut self,
        socket: &Socket,
        client: &Path,
        answer: &[u8],
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let had_room = has_room(socket);
        if had_room {
            self.behind = None;
        } else if self.behind.as_deref() == Some(client) {
            return Err(io::Error::other("it must read its earlier answers first"));
        }
        let address = SocketAddrUnix::new(client)?;
        transport::send_bytes(socket, Some(&address), answer, descriptors)?;
        if had_room && !has_room(socket) {
            self.behind = Some(client.into());
        }
        Ok(())
    }

    /// What `list` gives, or what it last gave if it is asked too often.
    pub(super) fn kernel_ports(
        &mut self,
        now: Instant,
        list: impl FnOnce() -> Vec<BoundPort>,
    ) -> &[BoundPort] {
        if self.listings.allows(now) {
            self.listed = list();
        }
        &self.listed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_queries_is_answered_from_the_last_listing() {
        let start = Instant::now();
        let mut limits = Limits::new(start);
        let mut ask = |now, port| limits.kernel_ports(now, || vec![(true, 6, None, port)])[0].3;
        assert_eq!(
            [1, 2, 3, 4, 5, 6].map(|port| ask(start, port)),
            [1, 2, 3, 4, 4, 4]
        );
        assert_eq!(ask(start + LISTING_INTERVAL, 7), 7);
    }
}
