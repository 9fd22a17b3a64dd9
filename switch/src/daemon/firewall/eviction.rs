//! Ends the idle connections of peers that have just been banned.
//!
//! The matcher resets both ends of a connection as soon as its stack sends on it. So all that is
//! left to do is to make each one send, which works alike for the kernel, services and the shield.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use usnet_matcher::{LinkId, StackId};
use usnet_packet::ethernet::Mac;
use usnet_packet::protocol::TCP;
use usnet_packet::tcp;

use crate::daemon::kernel_flows::all_connections;
use crate::daemon::services::Services;

/// A stack answers a provocation at most twice a second, and a full ring loses it. So while there
/// are connections to end, there are up to this many rounds, with a pause after each.
const ROUNDS: u8 = 4;
const PAUSE: Duration = Duration::from_millis(600);
/// These bound a step, however many connections there are, or however many a service makes up.
const TABLES_PER_STEP: usize = 64;
const ROWS_PER_TABLE: usize = 2048;
const SOCKETS_PER_STEP: usize = 512;
/// Whom the kernel's provocations come from. It answers by its own routes.
const NOBODY: Mac = [2, 0, 0, 0, 0, 0];

#[derive(Default)]
pub(super) struct Eviction {
    /// When the next round may begin, if there is to be one.
    due: Option<Instant>,
    rounds_left: u8,
    /// The services whose tables this round has yet to finish, each with its next row.
    tables: VecDeque<(StackId, usize)>,
    /// The local and the remote end of each of the kernel's connections that it has yet to provoke.
    sockets: Vec<[SocketAddr; 2]>,
}

impl Eviction {
    pub(super) fn begin(&mut self, now: Instant) {
        self.due = Some(now);
        self.rounds_left = ROUNDS;
    }

    /// Does a part of what is due. `macs` are those of the links.
    pub(super) fn step(
        &mut self,
        services: &Services,
        macs: impl FnOnce() -> Vec<Mac>,
        now: Instant,
    ) {
        let is_between_rounds = self.tables.is_empty() && self.sockets.is_empty();
        if is_between_rounds && self.due.take_if(|due| *due <= now).is_none() {
            return;
        }
        let table = services.fabric.registry().table();
        let is_cut_off =
            |[local, remote]: [SocketAddr; 2]| table.is_cut_off(local.ip(), remote.ip());
        if is_between_rounds {
            self.rounds_left = self.rounds_left.saturating_sub(1);
            let publishers = services.iter().filter(|(_, it)| it.published.is_some());
            self.tables = publishers.map(|(id, _)| (id, 0)).collect();
            let sockets = all_connections().inspect_err(|error| log::warn!("{error}"));
            let sockets = sockets
                .into_iter()
                .flatten()
                .filter(|it| it.protocol == TCP);
            self.sockets = sockets.map(|it| [it.local, it.remote]).collect();
            self.sockets.retain(|&ends| is_cut_off(ends));
        }

        let (macs, mut frames) = (macs(), Vec::new());
        let mut provoke = |stack, link: u8, from: Mac, [local, remote]: [SocketAddr; 2]| {
            let frame = |&mac| tcp::provocation((from, remote), (mac, local));
            let frame = macs.get(usize::from(link)).map(frame);
            frames.extend(frame.map(|frame| (stack, LinkId(link), frame)));
        };
        let kept = self.sockets.len().saturating_sub(SOCKETS_PER_STEP);
        for ends in self.sockets.drain(kept..) {
            // Its reverse-path filter may take the peer's packets from only one of the links.
            (0..)
                .zip(&macs)
                .for_each(|(link, _)| provoke(StackId::KERNEL, link, NOBODY, ends));
        }
        let turns = Vec::from_iter(self.tables.drain(..self.tables.len().min(TABLES_PER_STEP)));
        for (id, start) in turns {
            let published = services
                .get(id)
                .and_then(|it| it.published.as_ref()?.table());
            let Some(published) = published else { continue };
            let end = published.rows().min(start + ROWS_PER_TABLE);
            for row in published.read(start..end) {
                if is_cut_off([row.local, row.remote]) {
                    provoke(id, row.link, row.next_hop, [row.local, row.remote]);
                }
            }
            if end < published.rows() {
                self.tables.push_back((id, end));
            }
        }

        if !frames.is_empty() {
            services.fabric.workers()[0].call(move |worker| worker.give(&frames));
            if self.rounds_left > 0 {
                self.due.get_or_insert(now + PAUSE);
            }
        }
    }
}
