//! Lends the frames of a card's receive queue to a worker.

use std::os::fd::{AsFd, BorrowedFd};

use usnet_ixgbe::{Packet, Pool, RxQueue};
use usnet_packet::{Checksum, Offload};

use crate::nic::{Arrival, FRAMES_PER_TURN, Receiver};

pub(super) struct CardReceiver {
    queue: RxQueue,
    pool: Pool,
    batch: Vec<Packet>,
    /// Where the pages of a jumbo frame are joined.
    joined: Vec<u8>,
}

impl CardReceiver {
    /// The pages that replace those of a batch in the ring while it is lent.
    pub(super) const PAGES: usize = 128;

    pub(super) fn new(queue: RxQueue, pool: Pool) -> Self {
        Self {
            queue,
            pool,
            batch: Vec::with_capacity(Self::PAGES),
            joined: Vec::new(),
        }
    }
}

impl Receiver for CardReceiver {
    fn receive(&mut self, deliver: &mut dyn FnMut(&[Arrival<'_>])) -> usize {
        let count = (self.queue).receive(&mut self.pool, &mut self.batch, FRAMES_PER_TURN);
        for run in (self.batch).chunk_by(|a, b| !a.is_chained() && !b.is_chained()) {
            if run[0].is_chained() {
                self.joined.clear();
                run[0].pages().for_each(|page| self.joined.extend(page));
                deliver(&[(&self.joined, offload(&run[0]))]);
            } else {
                let mut arrivals = [(&[][..], Offload::NONE); FRAMES_PER_TURN];
                for (arrival, packet) in arrivals.iter_mut().zip(run) {
                    *arrival = (packet, offload(packet));
                }
                deliver(&arrivals[..run.len()]);
            }
        }
        (self.batch.drain(..)).for_each(|packet| self.pool.put(packet));
        count
    }

    fn arm(&mut self) -> bool {
        self.queue.arm()
    }
}

impl AsFd for CardReceiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

fn offload(packet: &Packet) -> Offload {
    Offload::unsegmented(match packet.is_checksum_verified() {
        true => Checksum::Verified,
        false => Checksum::Unverified,
    })
}
