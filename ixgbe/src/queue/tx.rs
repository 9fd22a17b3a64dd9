//! Transmitting.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::vec::Drain;
use std::{iter, mem};

use super::buffer::CAPACITY;
use super::offload::{CHECK_CONTEXT, PLAIN_CONTEXT, Plan, SECOND_CONTEXT};
use super::ring::{Ring, Word, read_barrier, write_barrier};
use super::{ETHERNET_HEADER_LEN, Port, is_between, longest_frame_like};
use crate::reg::Reg;
use crate::{Error, Packet, Pool};

// The second word of a data descriptor.
const DATA: u64 = 3 << 20 | 1 << 25 | 1 << 29;
const END_OF_FRAME: u64 = 1 << 24;
const REPORT: u64 = 1 << 27;
const DONE: u64 = 1 << 32;
const PAYLOAD_LEN_SHIFT: u32 = 46;

/// Ethernet's minimum without the CRC.
const SHORTEST_FRAME: usize = 60;

/// The queue hangs if 40 descriptors pass without a request for a report.
const REPORT_INTERVAL: usize = 32;

/// One of a card's transmit queues.
pub struct TxQueue {
    port: Arc<Port>,
    tail: Reg,
    pub(super) ring: Arc<Mutex<TxRing>>,
    room: usize,
    /// Holds what did not fit while the batch is being emptied.
    unsent: Vec<Packet>,
}

impl TxQueue {
    /// The limit on [`Packet::descriptors`].
    pub const MAX_DESCRIPTORS: usize = 38;

    pub(super) fn new(
        port: &Arc<Port>,
        index: u32,
        len: usize,
        pool: &Pool,
    ) -> Result<Self, Error> {
        let ring = TxRing {
            descriptors: Ring::new(port.device.dma_space(), len)?,
            reports: VecDeque::with_capacity(len),
            unreported_packets: packet_list(),
            empty_lists: iter::repeat_with(packet_list).take(len).collect(),
            abandoned: Vec::new(),
            oldest: 0,
            unreported: 0,
            next: 0,
            ordinary_from: 0,
            last_command: 0,
            context: None,
            plain_command: DATA,
            is_bounced: pool.is_bounced(),
            is_running: false,
        };
        Ok(Self {
            port: Arc::clone(port),
            tail: port.tables.tx.tail.at(index),
            ring: Arc::new(Mutex::new(ring)),
            room: len - 1,
            unsent: Vec::new(),
        })
    }

    /// Whether the link was up at the last [`Card::upkeep`](crate::Card::upkeep).
    #[inline]
    pub fn is_link_up(&self) -> bool {
        self.port.is_link_up.load(Relaxed)
    }

    /// The free descriptors after the last [`Self::send`] or [`Self::reclaim`].
    #[inline]
    pub fn room(&self) -> usize {
        self.room
    }

    /// Sends from the front of `batch` until the ring is full, and returns how many it sent.
    /// Packets that have left the card by now are put in `pool`.
    ///
    /// Short frames are padded. A packet that the card cannot send, or any packet while the link
    /// is down, is counted and put in `pool` too.
    pub fn send(&mut self, pool: &mut Pool, batch: &mut Vec<Packet>) -> usize {
        let Ok(mut ring) = self.ring.try_lock() else {
            return 0;
        };
        let ring = &mut *ring;
        ring.reclaim(pool);
        if !ring.is_running || !self.is_link_up() {
            self.port.tx_link_down.add(batch.len());
            pool.put_all(batch);
        }

        let longest = self.port.longest_frame();
        let (mut waiting, mut sent) = (batch.drain(..), 0);
        while waiting.len() > 0 {
            let run = ring.push_ordinary(&mut waiting, pool, longest.min(CAPACITY));
            sent += run;
            if run == 0
                && let Some(packet) = waiting.next()
            {
                match ring.push_any(packet, longest) {
                    Ok(()) => sent += 1,
                    Err(Refused::NoRoom(packet)) => {
                        self.unsent.extend(iter::once(packet).chain(&mut waiting));
                    }
                    Err(Refused::Invalid(packet)) => {
                        self.port.tx_invalid.add(1);
                        pool.put(packet);
                    }
                }
            }
        }
        drop(waiting);
        batch.append(&mut self.unsent);

        if sent > 0 {
            // Reporting on each batch's last packet lets an idle queue return every page.
            ring.request_report();
            write_barrier();
            (self.port.device).write(self.tail.0, ring.descriptors.register_value(ring.next));
        }
        self.room = ring.room();
        sent
    }

    /// Puts the packets that have left the card in `pool`.
    pub fn reclaim(&mut self, pool: &mut Pool) {
        if let Ok(mut ring) = self.ring.try_lock() {
            ring.reclaim(pool);
            self.room = ring.room();
        }
    }
}

enum Refused {
    NoRoom(Packet),
    Invalid(Packet),
}

/// A descriptor that the card marks when it is done with the packets since the last such one.
struct Report {
    position: usize,
    packets: Vec<Packet>,
}

/// Room for the packets of one report, which go back to their pool in one piece.
fn packet_list() -> Vec<Packet> {
    Vec::with_capacity(REPORT_INTERVAL)
}

/// Positions count descriptors from the start without wrapping: `oldest <= unreported <= next`.
pub(super) struct TxRing {
    pub(super) descriptors: Ring,
    /// What the card has, oldest first.
    reports: VecDeque<Report>,
    unreported_packets: Vec<Packet>,
    /// One for each further report, so that sending allocates nothing.
    empty_lists: Vec<Vec<Packet>>,
    /// Packets that a reset has taken from the card.
    abandoned: Vec<Packet>,
    oldest: usize,
    unreported: usize,
    next: usize,
    /// Every packet from here on has taken the fast path.
    ordinary_from: usize,
    /// The second word of the descriptor before `next`.
    last_command: u64,
    /// The offload context that the card will have when it gets to `next`.
    context: Option<[u64; 2]>,
    /// What every descriptor of a frame without an offload request has in its second word.
    plain_command: u64,
    is_bounced: bool,
    pub(super) is_running: bool,
}

impl TxRing {
    /// Empties the ring once the card has stopped. Returns how many packets it had not reported on.
    pub(super) fn abandon(&mut self) -> usize {
        let pending = self.reports.iter().filter(|report| !self.is_done(report));
        let unsent = pending.map(|report| report.packets.len()).sum();
        for Report { mut packets, .. } in self.reports.drain(..) {
            self.abandoned.append(&mut packets);
            self.empty_lists.push(packets);
        }
        self.oldest = 0;
        self.unreported = 0;
        self.next = 0;
        self.ordinary_from = 0;
        self.context = None;
        unsent
    }

    /// For an empty ring of a virtual function, whose every frame must name a context, so that the
    /// card can check its source. Frames without an offload request share this one.
    pub(super) fn load_plain_context(&mut self) {
        self.push_descriptor(PLAIN_CONTEXT);
        // No report may be requested of a context.
        self.unreported = self.next;
        self.plain_command = DATA | CHECK_CONTEXT | SECOND_CONTEXT;
    }

    /// One slot stays empty, because a full ring would look like an empty one.
    #[inline]
    fn room(&self) -> usize {
        self.descriptors.len() - 1 - (self.next - self.oldest)
    }

    fn is_done(&self, report: &Report) -> bool {
        self.descriptors.at(report.position).read(Word::Second) & DONE != 0
    }

    fn reclaim(&mut self, pool: &mut Pool) {
        if !self.abandoned.is_empty() {
            pool.put_all(&mut self.abandoned);
        }
        while self
            .reports
            .front()
            .is_some_and(|first| self.is_done(first))
            && let Some(mut report) = self.reports.pop_front()
        {
            read_barrier();
            if self.oldest >= self.ordinary_from {
                pool.put_bare(&mut report.packets);
            } else {
                pool.put_all(&mut report.packets);
            }
            self.oldest = report.position + 1;
            self.empty_lists.push(report.packets);
        }
    }

    /// The fast path: takes a run of finished frames, each in one of `pool`'s pages, and returns
    /// its length.
    fn push_ordinary(
        &mut self,
        batch: &mut Drain<'_, Packet>,
        pool: &Pool,
        longest: usize,
    ) -> usize {
        if pool.space() != self.descriptors.space() {
            return 0;
        }
        let packets = batch.as_slice();
        let packets = &packets[..packets.len().min(self.room()).min(REPORT_INTERVAL)];
        let whole_frame = self.plain_command | END_OF_FRAME;
        let count = self.describe_ordinary(packets, pool, longest, whole_frame);
        if self.is_bounced {
            packets[..count].iter().for_each(Packet::copy_to_card);
        }
        if let Some(last) = packets[..count].last() {
            self.begin(count);
            self.last_command = with_length(whole_frame, last.0.len);
            self.next += count;
            self.unreported_packets.extend(batch.take(count));
        }
        count
    }

    /// Fills in the descriptors of that run. As a function of its own it has registers enough.
    #[inline(never)]
    fn describe_ordinary(
        &self,
        packets: &[Packet],
        pool: &Pool,
        longest: usize,
        command: u64,
    ) -> usize {
        let mut count = 0;
        for (packet, descriptor) in packets.iter().zip(self.descriptors.run_from(self.next)) {
            let page = &*packet.0;
            if packet.is_chained()
                || page.offload.is_some()
                || !is_between(page.len, SHORTEST_FRAME, longest)
                || !pool.is_home_of(packet)
            {
                break;
            }
            descriptor.fill([page.buffer.iova(), with_length(command, page.len)]);
            count += 1;
        }
        count
    }

    #[inline(never)]
    fn push_any(&mut self, mut packet: Packet, longest: usize) -> Result<(), Refused> {
        let Some(plan) = self.plan(&mut packet, longest) else {
            return Err(Refused::Invalid(packet));
        };
        let new_context = plan.context.filter(|_| plan.context != self.context);
        let spans = packet.spans().count();
        let needed = spans + usize::from(new_context.is_some());
        if packet.descriptors() > TxQueue::MAX_DESCRIPTORS {
            return Err(Refused::Invalid(packet));
        } else if needed > self.room() {
            return Err(Refused::NoRoom(packet));
        }

        if self.is_bounced {
            packet.copy_to_card();
        }
        self.begin(needed);
        if let Some(context) = new_context {
            self.push_descriptor(context);
            self.context = new_context;
        }
        let kind = match plan.context {
            Some(_) => self.plain_command & !SECOND_CONTEXT,
            None => self.plain_command,
        };
        let command = kind | plan.flags | (plan.payload_len as u64) << PAYLOAD_LEN_SHIFT;
        for (number, (address, len)) in (1..).zip(packet.spans()) {
            let end = if number == spans { END_OF_FRAME } else { 0 };
            self.push_descriptor([address, command | end | len as u64]);
        }
        self.unreported_packets.push(packet);
        self.ordinary_from = self.next;
        Ok(())
    }

    /// Pads a short frame. `None` for a packet that would hang the queue or exceed the MTU.
    fn plan(&self, packet: &mut Packet, longest: usize) -> Option<Plan> {
        let first_page_len = packet.len();
        if first_page_len < ETHERNET_HEADER_LEN || !packet.is_in(self.descriptors.space()) {
            return None;
        }
        let mut frame_len = packet.frame_len();
        let segments = packet
            .0
            .offload
            .is_some_and(|offload| offload.is_segmented());
        if frame_len < SHORTEST_FRAME && !segments && packet.0.spans.is_empty() {
            // The card would pad too, but hangs below 17 bytes.
            packet.0.len = SHORTEST_FRAME;
            packet[frame_len..].fill(0);
            frame_len = SHORTEST_FRAME;
        }
        let plan = match packet.0.offload {
            Some(offload) => offload.plan(first_page_len, frame_len)?,
            None => Plan::plain(frame_len),
        };
        (17..=longest_frame_like(packet, longest))
            .contains(&plan.wire_len)
            .then_some(plan)
    }

    /// A report can be requested only at the end of a packet, so it is done before the next begins.
    #[inline]
    fn begin(&mut self, descriptors: usize) {
        if self.next - self.unreported + descriptors > REPORT_INTERVAL {
            self.request_report();
        }
    }

    /// Marks the last descriptor written, which the card has not been told of yet.
    fn request_report(&mut self) {
        if self.unreported < self.next {
            let (position, empty) = (self.next - 1, self.empty_lists.pop());
            let packets = mem::replace(&mut self.unreported_packets, empty.unwrap_or_default());
            (self.descriptors.at(position)).write(Word::Second, self.last_command | REPORT);
            self.reports.push_back(Report { position, packets });
            self.unreported = self.next;
        }
    }

    fn push_descriptor(&mut self, words: [u64; 2]) {
        self.descriptors.at(self.next).fill(words);
        (self.next, self.last_command) = (self.next + 1, words[1]);
    }
}

/// The `command` for a frame that is all in one buffer of `len` bytes.
#[inline]
fn with_length(command: u64, len: usize) -> u64 {
    // Both fields have the same length, which one multiplication puts in their places.
    command + len as u64 * (1 | 1 << PAYLOAD_LEN_SHIFT)
}
