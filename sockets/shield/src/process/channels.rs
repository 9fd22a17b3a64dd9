//! One thread's two clients of the switch.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use usnet_channel::control::{Client, Link};
use usnet_channel::{DEFAULT_PAGES, ServiceEnd, Wait};
use usnet_packet::Offload;

use super::tables::Tables;
use crate::{Full, Leg};

/// A channel has frames or room.
const CHANNEL: Token = Token(0);
/// The switch has news, or has hung up.
pub(super) const NEWS: Token = Token(1);

/// The wire leg and the inner leg, in that order.
pub(super) struct Channels {
    clients: [Client; 2],
    ends: [ServiceEnd; 2],
    was_full: bool,
}

impl Channels {
    /// Attaches by `sockets`, publishes `tables`, and has `registry` watch what comes of it.
    pub(super) fn open(
        sockets: [OwnedFd; 2],
        tables: &Tables,
        registry: &Registry,
    ) -> io::Result<Self> {
        let open = |socket, table| {
            let mut client = Client::over(socket)?;
            let end = client.attach(DEFAULT_PAGES)?;
            client.publish(table)?;
            for (source, token) in [(end.as_fd(), CHANNEL), (client.as_fd(), NEWS)] {
                registry.register(
                    &mut SourceFd(&source.as_raw_fd()),
                    token,
                    Interest::READABLE,
                )?;
            }
            io::Result::Ok((client, end))
        };
        let [wire, inner] = sockets;
        let (wire, inner) = (open(wire, &tables.wire)?, open(inner, &tables.inner)?);
        Ok(Self {
            clients: [wire.0, inner.0],
            ends: [wire.1, inner.1],
            was_full: false,
        })
    }

    pub(super) fn links(&self) -> &[Link] {
        &self.clients[0].network().links
    }

    /// Reads what the switch has said. It fails if that has hung up on either leg.
    pub(super) fn take_news(&mut self) -> io::Result<()> {
        let mut clients = self.clients.iter_mut();
        Ok(clients.try_for_each(|client| client.take_change().map(drop))?)
    }

    /// Shows `each` up to `limit` frames of `leg`, with their links. Tells whether there were any.
    pub(super) fn receive(
        &mut self,
        leg: Leg,
        limit: usize,
        mut each: impl FnMut(u8, &[u8], Offload),
    ) -> bool {
        let end = self.end(leg);
        for count in 0..limit {
            let Some((link, buffer, offload)) = end.receive_with_link() else {
                return count > 0;
            };
            each(link, end.pool().bytes(&buffer), offload);
            end.recycle(buffer);
        }
        true
    }

    pub(super) fn flush(&mut self) {
        self.ends.iter_mut().for_each(ServiceEnd::flush);
    }

    /// Whether a frame has found no room since the last call.
    pub(super) fn was_full(&mut self) -> bool {
        std::mem::take(&mut self.was_full)
    }

    /// Asks both legs for a signal. False if there is no need to wait for one.
    pub(super) fn arm(&mut self, wait: Wait) -> bool {
        self.ends.iter_mut().all(|end| end.arm(wait))
    }

    pub(super) fn disarm(&mut self) {
        self.ends.iter_mut().for_each(ServiceEnd::disarm);
    }

    fn end(&mut self, leg: Leg) -> &mut ServiceEnd {
        &mut self.ends[usize::from(leg == Leg::Inner)]
    }
}

impl crate::Legs for Channels {
    fn send(&mut self, leg: Leg, link: u8, parts: &[&[u8]], offload: Offload) -> Result<(), Full> {
        let end = self.end(leg);
        let len = parts.iter().map(|part| part.len()).sum();
        let Some(mut buffer) = end.allocate(len) else {
            self.was_full = true;
            return Err(Full);
        };
        let mut rest = end.pool().bytes_mut(&mut buffer);
        for part in parts {
            let (place, after) = rest.split_at_mut(part.len());
            place.copy_from_slice(part);
            rest = after;
        }
        end.send_by_link(link, buffer, offload);
        Ok(())
    }
}
