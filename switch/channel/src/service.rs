//! A service's end of a channel.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;

use usnet_packet::Offload;

use crate::descriptor::{Descriptor, LINK_BITS, decode_link, encode_link};
use crate::layout::{
    Layout, NOT_FOR_ACKS, PAGE_SIZE, PREFETCH_DISTANCE, RingName, SERVICE_ASLEEP, Shape,
    WAKE_FOR_FRAMES, WAKE_FOR_ROOM, staggered_start,
};
use crate::pages::Pages;
use crate::receivers::Receivers;
use crate::region::{Buffer, Intent, Pool, Region};
use crate::ring::{Consumer, Flag, Producer};
use crate::switch::Handover;
use crate::{doorbell, file};

/// What a service wants to be woken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// A received frame.
    Frames,
    /// That, or the return of sent pages.
    FramesOrRoom,
}

/// A service's end of a channel, on which every frame is one contiguous [`Buffer`].
///
/// It receives from every ring set in turn, and sends on its home set.
///
/// Its descriptor signals once for each [`arm`](Self::arm). Watch it edge-triggered; there is
/// nothing to read.
#[derive(Debug)]
pub struct ServiceEnd {
    pool: Pool,
    pages: Pages,
    receivers: Receivers,
    transmit: Producer,
    completion: Consumer,
    pages_in_flight: usize,
    switch_asleep: Flag,
    own_doorbell: OwnedFd,
    switch_doorbell: OwnedFd,
}

/// Whose descriptors of a channel's file could write it, were it left unsealed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holders {
    /// Safe code in this process may have one.
    Anyone,
    /// Only the switch, which is another process and is trusted. An old one allows no more seals.
    Switch,
}

impl ServiceEnd {
    /// Maps a channel that the switch has made, and offers it pages to receive into.
    ///
    /// Buffers lend out slices of the memory, so nothing else may write it. This seals the file,
    /// and fails if it has been opened, sealed or used before.
    pub fn open(handover: Handover) -> io::Result<Self> {
        Self::open_shaped(Shape::single(handover.pages), handover.descriptors.into())
    }

    /// Like [`open`](Self::open), for the descriptors from [`Channel::new`](crate::Channel::new).
    pub fn open_shaped(shape: Shape, descriptors: Vec<OwnedFd>) -> io::Result<Self> {
        Self::open_held_by(Holders::Anyone, shape, descriptors)
    }

    pub(crate) fn open_held_by(
        holders: Holders,
        shape: Shape,
        descriptors: Vec<OwnedFd>,
    ) -> io::Result<Self> {
        let layout = shape.layout()?;
        let mut descriptors = descriptors.into_iter();
        let (Some(memory), Some(own_doorbell), Some(switch_doorbell)) = (
            descriptors.next(),
            descriptors.next(),
            descriptors.nth(shape.home),
        ) else {
            return Err(io::Error::other(
                "the channel lacks a descriptor; raise the limit on open files",
            ));
        };
        let pool = Pool::new(Region::map(memory.as_fd(), layout)?);
        let is_ours_alone = file::seal(memory.as_fd())? || holders == Holders::Switch;
        if !is_ours_alone || !is_unused(&pool, layout) {
            return Err(io::Error::other(
                "the channel's memory has been sealed or used before; \
                 get a new channel with `control::Client::attach`",
            ));
        }
        let mut end = Self {
            pages: Pages::new(layout, pool.words()),
            pool,
            receivers: Receivers::new(layout.sets, |set| layout.ring(set, RingName::Receive)),
            transmit: Producer::new(layout.ring(shape.home, RingName::Transmit)),
            completion: Consumer::new(layout.ring(shape.home, RingName::Completion)),
            pages_in_flight: 0,
            switch_asleep: layout.switch_asleep(shape.home),
            own_doorbell,
            switch_doorbell,
        };
        end.flush();
        Ok(end)
    }

    /// The pages under this channel's buffers.
    #[inline]
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Whether [`receive`](Self::receive) would find a frame.
    #[inline]
    pub fn has_frames(&mut self) -> bool {
        self.receivers.has_entry(self.pool.words())
    }

    /// The next frame from the switch.
    #[inline]
    pub fn receive(&mut self) -> Option<(Buffer, Offload)> {
        let (_, buffer, offload) = self.receive_with_link()?;
        Some((buffer, offload))
    }

    /// The next frame from the switch, after the number of the link that it came by. That is
    /// always 0 without [`Feature::Links`](crate::control::Feature::Links).
    #[inline]
    pub fn receive_with_link(&mut self) -> Option<(u8, Buffer, Offload)> {
        loop {
            let (link, first) = self.next_descriptor()?;
            let buffer = self.pool.take(first.start(), first.len);
            if !first.more {
                return Some((link, buffer, first.offload));
            }
            if let Some(whole) = self.receive_rest(buffer) {
                return Some((link, whole, first.offload));
            }
        }
    }

    #[inline]
    fn next_descriptor(&mut self) -> Option<(u8, Descriptor)> {
        let words = self.pool.words();
        if !self.receivers.has_entry(words) {
            return None;
        }
        let ring = &mut self.receivers.current.ring;
        let entry = ring.pop(words).ok()??;
        ring.look_ahead(words, PREFETCH_DISTANCE, |later| {
            let later = Descriptor::decode(later & !LINK_BITS);
            self.pool.prefetch(later.start(), later.len, Intent::Read);
        });
        Some((decode_link(entry), Descriptor::decode(entry & !LINK_BITS)))
    }

    /// Joins a chain. Its pages are adjacent unless they wrap or were recycled out of order; then
    /// the frame moves to a run, and is lost if the service holds on to every one.
    fn receive_rest(&mut self, first: Buffer) -> Option<Buffer> {
        let mut pieces = Vec::new();
        let mut last = first;
        while let Some((_, next)) = self.next_descriptor() {
            if next.start() == last.start() + last.len() {
                last = self.pool.take(last.start(), last.len() + next.len);
            } else {
                let piece = self.pool.take(next.start(), next.len);
                pieces.push(std::mem::replace(&mut last, piece));
            }
            if !next.more {
                break;
            }
        }
        if pieces.is_empty() {
            return Some(last);
        }
        pieces.push(last);
        self.collect();
        let mut whole = self.take_run(pieces.iter().map(Buffer::len).sum());
        let mut done = 0;
        for piece in pieces {
            if let Some(whole) = &mut whole {
                self.pool.bytes_mut(whole)[done..][..piece.len()]
                    .copy_from_slice(self.pool.bytes(&piece));
            }
            done += piece.len();
            self.recycle(piece);
        }
        whole
    }

    /// Whether [`allocate`](Self::allocate) would succeed.
    #[inline]
    pub fn has_room(&mut self, len: usize) -> bool {
        self.pages.can_send(len) || (self.collect() && self.pages.can_send(len))
    }

    /// A buffer of `len` stale bytes to send from, unless the switch has yet to return enough pages.
    #[inline]
    pub fn allocate(&mut self, len: usize) -> Option<Buffer> {
        if !self.has_room(len) {
            return None;
        }
        if len > PAGE_SIZE {
            return self.take_run(len);
        }
        let page = self.pages.take_single()?;
        if let Some(later) = self.pages.later_single() {
            (self.pool).prefetch(staggered_start(later, len), len, Intent::Write);
        }
        Some(self.pool.take(staggered_start(page, len), len))
    }

    fn take_run(&mut self, len: usize) -> Option<Buffer> {
        let first = self.pages.take_run(len)?;
        Some(self.pool.take(first * PAGE_SIZE, len))
    }

    /// Queues a frame, which may be in a buffer that was received. The switch sees it after
    /// [`flush`](Self::flush). A buffer from an earlier channel is discarded.
    #[inline]
    pub fn send(&mut self, buffer: Buffer, offload: Offload) {
        self.send_by_link(0, buffer, offload);
    }

    /// Like [`send`](Self::send), by the link with this number. It must be one that the
    /// [`Network`](crate::Network) lists.
    #[inline]
    pub fn send_by_link(&mut self, link: u8, buffer: Buffer, offload: Offload) {
        if !self.pool.owns(&buffer) {
            return;
        }
        let (mut start, end) = (buffer.start(), buffer.start() + buffer.len());
        let mut unused = buffer.pages();
        while start < end {
            let offset = start % PAGE_SIZE;
            let len = (end - start).min(PAGE_SIZE - offset);
            let descriptor = Descriptor {
                page: start / PAGE_SIZE,
                offset,
                len,
                offload,
                more: start + len < end,
            };
            let entry = descriptor.encode() | encode_link(link);
            self.transmit.push(self.pool.words(), entry);
            self.pages_in_flight += 1;
            unused.start += 1;
            start += len;
        }
        self.pages.free(self.pool.words(), unused);
    }

    /// Gives up a buffer. Long frames are received fastest if buffers come back in their order.
    #[inline]
    pub fn recycle(&mut self, buffer: Buffer) {
        if self.pool.owns(&buffer) {
            self.pages.free(self.pool.words(), buffer.pages());
        }
    }

    /// Frees the pages that the switch is done with, and tells whether there were any.
    fn collect(&mut self) -> bool {
        let before = self.pages_in_flight;
        while self.pages_in_flight > 0
            && let Ok(Some(entry)) = self.completion.pop(self.pool.words())
        {
            let page = Descriptor::decode(entry).page;
            self.pages.free(self.pool.words(), page..page + 1);
            self.pages_in_flight -= 1;
        }
        self.completion.release(self.pool.words());
        self.pages_in_flight != before
    }

    /// Shows the switch the frames sent and the pages recycled, and wakes it if need be.
    #[inline]
    pub fn flush(&mut self) {
        let words = self.pool.words();
        if self.transmit.publish(words) && self.switch_asleep.claim(words, WAKE_FOR_FRAMES) {
            doorbell::ring(&self.switch_doorbell);
        }
        // Collecting early keeps a quiet service on a few warm pages, and refills the receive side
        // with pages that were sent back.
        if self.pages_in_flight >= 16 {
            self.collect();
        }
        self.refill();
    }

    /// Shows the switch the receive entries that have been read, and the pages that it may fill.
    #[inline]
    fn refill(&mut self) {
        if !self.receivers.waiting.is_empty() {
            return self.refill_every_set();
        }
        self.receivers.current.ring.release(self.pool.words());
        self.pages.offer_first(self.pool.words());
    }

    fn refill_every_set(&mut self) {
        let words = self.pool.words();
        let Receivers { current, waiting } = &mut self.receivers;
        for receiver in waiting.iter_mut().chain([current]) {
            receiver.ring.release(words);
            self.pages
                .offer(words, receiver.set, receiver.ring.popped());
        }
    }

    /// Whether the switch has taken every frame that was sent.
    pub fn is_drained(&mut self) -> bool {
        self.collect();
        self.pages_in_flight == 0
    }

    /// Asks for one signal on the descriptor. Returns false, and asks for none, if what the caller
    /// would wait for has happened already.
    pub fn arm(&mut self, wait: Wait) -> bool {
        self.arm_for(match wait {
            Wait::Frames => WAKE_FOR_FRAMES,
            Wait::FramesOrRoom => WAKE_FOR_FRAMES | WAKE_FOR_ROOM,
        })
    }

    /// Like [`arm`](Self::arm) for frames, but the switch need not signal TCP's
    /// [bare acknowledgements](usnet_packet::tcp::is_bare_ack). A probe looks the same, so the
    /// caller must soon wake by itself.
    pub fn arm_except_for_acks(&mut self) -> bool {
        self.arm_for(WAKE_FOR_FRAMES | NOT_FOR_ACKS)
    }

    fn arm_for(&mut self, reasons: u64) -> bool {
        SERVICE_ASLEEP.raise(self.pool.words(), reasons);
        let got_room = self.collect();
        self.refill();
        let ready = self.has_frames() || (got_room && reasons & WAKE_FOR_ROOM != 0);
        if ready {
            self.disarm();
        }
        !ready
    }

    /// Spares the switch the signal, because the service looks at the rings again by itself.
    pub fn disarm(&mut self) {
        SERVICE_ASLEEP.lower(self.pool.words());
    }
}

/// Whether every ring is as it was made. Its slots do not matter while its counts are zero.
fn is_unused(pool: &Pool, layout: Layout) -> bool {
    let rings = (0..layout.sets).flat_map(|set| RingName::ALL.map(|name| layout.ring(set, name)));
    let mut counts = rings.flat_map(|ring| [ring.produced, ring.consumed]);
    counts.all(|count| pool.words()[count].load(Ordering::Acquire) == 0)
}

impl AsFd for ServiceEnd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.own_doorbell.as_fd()
    }
}
