//! Receiving.

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::buffer::CAPACITY;
use super::ring::{Descriptor, Ring, Word, read_barrier, write_barrier};
use super::{ETHERNET_HEADER_LEN, Interrupt, Port, is_between, longest_frame_like};
use crate::reg::Reg;
use crate::{Error, MacAddress, Packet, Pool};

// The second word of a descriptor, as the card writes it back.
const DONE: u64 = 1 << 0;
const END_OF_FRAME: u64 = 1 << 1;
const TRANSPORT_CHECKED: u64 = 1 << 5;
const FRAME_ERROR: u64 = 1 << 29;
const TRANSPORT_BAD: u64 = 1 << 30;
const IPV4_BAD: u64 = 1 << 31;
const LENGTH: u64 = 0xFFFF << 32;

/// Bounds the free pages that are moved up after a run that ends early.
const LONGEST_RUN: usize = 32;

/// The descriptor that the card wrote back for a frame's last page.
#[derive(Clone, Copy, Default)]
pub(super) struct Received {
    rss: u64,
    status: u64,
}

impl Received {
    /// Reads the rest of a descriptor whose `status` says that it is done.
    #[inline]
    fn complete(descriptor: Descriptor<'_>, status: u64) -> Self {
        read_barrier();
        let rss = descriptor.read(Word::First);
        Self { rss, status }
    }

    #[inline]
    pub(super) fn is_checksum_verified(self) -> bool {
        self.status & (TRANSPORT_CHECKED | TRANSPORT_BAD | IPV4_BAD) == TRANSPORT_CHECKED
    }

    #[inline]
    pub(super) fn rss_hash(self) -> Option<u32> {
        (self.rss & 0xF != 0).then_some((self.rss >> 32) as u32)
    }

    #[inline]
    fn len(self) -> usize {
        usize::from((self.status >> 32 & 0xFFFF) as u16)
    }
}

/// One of a card's receive queues.
pub struct RxQueue {
    port: Arc<Port>,
    index: u32,
    tail: Reg,
    pub(super) ring: Arc<Mutex<RxRing>>,
    pub(super) interrupt: Arc<Interrupt>,
}

impl RxQueue {
    pub(super) fn new(
        port: &Arc<Port>,
        index: u32,
        len: usize,
        pool: &mut Pool,
    ) -> Result<Self, Error> {
        let ring = RxRing {
            descriptors: Ring::new(port.device.dma_space(), len)?,
            pages: (0..len).map_while(|_| pool.take_page()).collect(),
            next: 0,
            frame: Assembly::Idle,
            is_bounced: pool.is_bounced(),
            is_running: false,
        };
        Ok(Self {
            port: Arc::clone(port),
            index,
            tail: port.tables.rx.tail.at(index),
            ring: Arc::new(Mutex::new(ring)),
            interrupt: Arc::new(Interrupt::new()?),
        })
    }

    /// Appends whole frames to `batch`, and returns how many. It looks at no more than `limit`
    /// pages, each of which it replaces from `pool`; frames stay in the ring while that is empty.
    ///
    /// # Panics
    /// If the pool is not in the card's DMA space.
    pub fn receive(&mut self, pool: &mut Pool, batch: &mut Vec<Packet>, limit: usize) -> usize {
        let Ok(mut ring) = self.ring.try_lock() else {
            return 0;
        };
        let ring = &mut *ring;
        assert!(
            pool.space() == ring.descriptors.space(),
            "the pool belongs to another card"
        );
        if !ring.is_running {
            return 0;
        }
        let (first_slot, before) = (ring.next, batch.len());
        let longest = self.port.longest_frame().min(CAPACITY);
        let mut budget = limit.min(ring.descriptors.len() - 1);
        while budget > 0 && ring.has_filled() {
            let mut taken = ring.take_ordinary(pool, batch, budget, longest);
            if taken == 0 {
                let Some(page) = ring.take_any(pool) else {
                    break;
                };
                batch.extend(ring.frame.add(page, pool, &self.port));
                taken = 1;
            }
            budget -= taken;
        }
        if ring.next != first_slot {
            write_barrier();
            self.port.device.write(self.tail.0, ring.tail());
            if let Some(own) = &self.port.echoed_source {
                self.port
                    .rx_echoes
                    .add(drop_echoes(own, pool, batch, before));
            }
        }
        batch.len() - before
    }

    /// Asks for one interrupt, at the next frame received or sent by this queue pair. Returns
    /// false if frames are waiting already. The interrupt makes the descriptor readable.
    pub fn arm(&mut self) -> bool {
        // If the card is being reset, the descriptor is signalled when that is over.
        match self.ring.try_lock() {
            Ok(ring) if ring.is_running => {
                self.port
                    .device
                    .write(self.port.tables.eims.0, 1 << self.index);
                !ring.has_filled()
            }
            _ => true,
        }
    }

    /// Sleeps until this queue pair may have something to do, or for `timeout`.
    pub fn wait(&mut self, timeout: Duration) {
        if self.arm() {
            self.interrupt.wait(timeout);
            self.interrupt.clear();
        }
    }
}

impl AsFd for RxQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.interrupt.as_fd()
    }
}

/// A ring with a page behind every descriptor, always.
pub(super) struct RxRing {
    pub(super) descriptors: Ring,
    pages: Box<[Packet]>,
    /// The slot that the card fills next.
    next: usize,
    frame: Assembly,
    is_bounced: bool,
    pub(super) is_running: bool,
}

impl RxRing {
    /// Makes every page ready for a card that starts at slot 0.
    pub(super) fn rewind(&mut self) {
        for (descriptor, page) in self.descriptors.run_from(0).zip(&self.pages) {
            offer(descriptor, page);
        }
        self.next = 0;
        self.frame = Assembly::Idle;
        write_barrier();
    }

    /// One slot is always kept from the card, because a full ring would look like an empty one.
    pub(super) fn tail(&self) -> u32 {
        self.descriptors.register_value(self.next.wrapping_sub(1))
    }

    fn has_filled(&self) -> bool {
        self.descriptors.at(self.next).read(Word::Second) & DONE != 0
    }

    /// The fast path: takes a run of good frames of one page each, and returns its length.
    fn take_ordinary(
        &mut self,
        pool: &mut Pool,
        batch: &mut Vec<Packet>,
        limit: usize,
        longest: usize,
    ) -> usize {
        if !matches!(self.frame, Assembly::Idle) {
            return 0;
        }
        let free = pool.at_hand();
        let kept = free.len().saturating_sub(limit.min(LONGEST_RUN));
        let count = self.exchange_ordinary(&mut free[kept..], longest);
        if self.is_bounced {
            free[kept..kept + count].iter_mut().for_each(copy_from_card);
        }
        batch.extend(free.drain(kept..kept + count));
        self.next = self.descriptors.wrap(self.next + count);
        count
    }

    /// Swaps the pages of that run with `spares`. As a function of its own it has registers enough.
    #[inline(never)]
    fn exchange_ordinary(&mut self, spares: &mut [Packet], longest: usize) -> usize {
        let pages = self.pages[self.next..].iter_mut().zip(spares);
        let mut count = 0;
        for ((page, spare), descriptor) in pages.zip(self.descriptors.run_from(self.next)) {
            let status = descriptor.read(Word::Second);
            let Some(len) = ordinary_len(status, longest) else {
                break;
            };
            let received = Received::complete(descriptor, status);
            mem::swap(page, spare);
            offer(descriptor, page);
            let filled = &mut *spare.0;
            filled.received = received;
            filled.len = len;
            count += 1;
        }
        count
    }

    /// Takes the page at the next slot, which the card has filled, whatever it holds.
    fn take_any(&mut self, pool: &mut Pool) -> Option<Packet> {
        let mut page = mem::replace(&mut self.pages[self.next], pool.take_page()?);
        let descriptor = self.descriptors.at(self.next);
        page.0.received = Received::complete(descriptor, descriptor.read(Word::Second));
        if self.is_bounced {
            copy_from_card(&mut page);
        }
        offer(descriptor, &self.pages[self.next]);
        self.next = self.descriptors.wrap(self.next + 1);
        Some(page)
    }
}

/// The length of the frame, if `status` is that of a good one, in one page, of at most `longest`.
#[inline]
fn ordinary_len(status: u64, longest: usize) -> Option<usize> {
    const WANTED: u64 = DONE | END_OF_FRAME;
    // A wrong flag ends up above the length, so that one comparison checks them all.
    let fields = (status ^ WANTED) & (WANTED | FRAME_ERROR | LENGTH);
    let len = usize::try_from(fields.rotate_right(32)).ok()?;
    is_between(len, ETHERNET_HEADER_LEN, longest).then_some(len)
}

/// Makes a descriptor ready for the card to fill `page`.
#[inline]
fn offer(descriptor: Descriptor<'_>, page: &Packet) {
    descriptor.fill([page.0.buffer.iova(), 0]);
}

/// Takes the multicast frames from `own` out of `batch[first..]`, and returns how many.
#[inline(never)]
fn drop_echoes(own: &MacAddress, pool: &mut Pool, batch: &mut Vec<Packet>, first: usize) -> usize {
    let is_echo = |frame: &mut Packet| frame[0] & 1 != 0 && frame[6..12] == *own;
    batch
        .extract_if(first.., is_echo)
        .map(|echo| pool.put(echo))
        .count()
}

#[inline(never)]
fn copy_from_card(packet: &mut Packet) {
    let page = &mut *packet.0;
    page.buffer.copy_from_card(page.received.len());
}

/// A frame that spans descriptors, so far.
enum Assembly {
    Idle,
    Begun(Packet),
    /// It was dropped, and so are its remaining pages.
    Discarded,
}

impl Assembly {
    /// Takes any page that is not simply a good frame, and believes none of the card's lengths.
    #[inline(never)]
    fn add(&mut self, mut page: Packet, pool: &mut Pool, port: &Port) -> Option<Packet> {
        let received = page.0.received;
        let is_last = received.status & END_OF_FRAME != 0;
        page.0.len = received.len().min(CAPACITY);
        let if_dropped = if is_last { Self::Idle } else { Self::Discarded };
        let mut frame = match mem::replace(self, if_dropped) {
            Self::Idle => page,
            Self::Begun(mut frame) => {
                frame.append(page);
                frame
            }
            Self::Discarded => {
                pool.put(page);
                return None;
            }
        };

        let is_sound = if is_last {
            received.status & FRAME_ERROR == 0 && (1..=CAPACITY).contains(&received.len())
        } else {
            received.len() == CAPACITY
        };
        if !is_sound || frame.len() < ETHERNET_HEADER_LEN {
            port.rx_errors.add(1);
        } else if frame.frame_len() > longest_frame_like(&frame, port.longest_frame()) {
            port.rx_too_long.add(1);
        } else if is_last {
            frame.0.received = received;
            return Some(frame);
        } else {
            *self = Self::Begun(frame);
            return None;
        }
        pool.put(frame);
        None
    }
}
