//! A service's end of a channel.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use usnet_packet::{MAX_FRAME_LEN, Offload};

use crate::descriptor::Descriptor;
use crate::doorbell;
use crate::layout::{
    Layout, PAGE_SIZE, PREFETCH_DISTANCE, RUN_PAGES, RingName, SERVICE_ASLEEP, SWITCH_ASLEEP,
    WAKE_FOR_FRAMES, WAKE_FOR_ROOM, staggered_start,
};
use crate::region::{Buffer, Intent, Pool, Region};
use crate::ring::{Consumer, Producer};
use crate::switch::Handover;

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
/// Half of the pool receives. A quarter sends frames of up to a page, and the rest sends longer
/// ones from runs of adjacent pages.
///
/// Its descriptor signals once for each [`arm`](Self::arm). Watch it edge-triggered; there is
/// nothing to read.
#[derive(Debug)]
pub struct ServiceEnd {
    pool: Pool,
    fill: Producer,
    receive: Consumer,
    transmit: Producer,
    completion: Consumer,
    first_single: usize,
    first_run: usize,
    free_singles: Vec<usize>,
    free_runs: Vec<usize>,
    /// For each run, how many of its pages are away.
    run_pages_out: Vec<usize>,
    pages_in_flight: usize,
    own_doorbell: OwnedFd,
    switch_doorbell: OwnedFd,
}

/// Runs that sending leaves free, so that a long frame can be received while sending is stuck.
const RUNS_KEPT_FOR_RECEIVING: usize = 1;

impl ServiceEnd {
    /// Maps a channel that the switch has made, and offers it pages to receive into.
    pub fn open(handover: Handover) -> io::Result<Self> {
        let layout = Layout::new(handover.pages)?;
        let [memory, own_doorbell, switch_doorbell] = handover.descriptors;
        let (first_single, first_run) = (layout.pages / 2, layout.pages / 4 * 3);
        let runs = (layout.pages - first_run) / RUN_PAGES;
        let mut end = Self {
            pool: Pool::new(Region::map(memory.as_fd(), layout)?),
            fill: Producer::new(layout.ring(RingName::Fill)),
            receive: Consumer::new(layout.ring(RingName::Receive)),
            transmit: Producer::new(layout.ring(RingName::Transmit)),
            completion: Consumer::new(layout.ring(RingName::Completion)),
            first_single,
            first_run,
            free_singles: (first_single..first_run).rev().collect(),
            free_runs: (0..runs).rev().collect(),
            run_pages_out: vec![0; runs],
            pages_in_flight: 0,
            own_doorbell,
            switch_doorbell,
        };
        end.free(0..first_single);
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
        self.receive.has(self.pool.words(), 1) == Ok(true)
    }

    /// The next frame from the switch.
    #[inline]
    pub fn receive(&mut self) -> Option<(Buffer, Offload)> {
        loop {
            let first = self.next_descriptor()?;
            let buffer = self.pool.take(first.start(), first.len);
            if !first.more {
                return Some((buffer, first.offload));
            }
            if let Some(whole) = self.receive_rest(buffer) {
                return Some((whole, first.offload));
            }
        }
    }

    #[inline]
    fn next_descriptor(&mut self) -> Option<Descriptor> {
        let words = self.pool.words();
        let entry = self.receive.pop(words).ok()??;
        self.receive.look_ahead(words, PREFETCH_DISTANCE, |later| {
            let later = Descriptor::decode(later);
            self.pool.prefetch(later.start(), later.len, Intent::Read);
        });
        Some(Descriptor::decode(entry))
    }

    /// Joins a chain. Its pages are adjacent unless they wrap or were recycled out of order; then
    /// the frame moves to a run, and is lost if the service holds on to every one.
    fn receive_rest(&mut self, first: Buffer) -> Option<Buffer> {
        let mut pieces = Vec::new();
        let mut last = first;
        while let Some(next) = self.next_descriptor() {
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
        self.has_free(len) || (self.collect() && self.has_free(len))
    }

    #[inline]
    fn has_free(&self, len: usize) -> bool {
        if len <= PAGE_SIZE {
            !self.free_singles.is_empty()
        } else {
            len <= MAX_FRAME_LEN && self.free_runs.len() > RUNS_KEPT_FOR_RECEIVING
        }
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
        let page = self.free_singles.pop()?;
        if let Some(&later) = self.free_singles.iter().nth_back(1) {
            (self.pool).prefetch(staggered_start(later, len), len, Intent::Write);
        }
        Some(self.pool.take(staggered_start(page, len), len))
    }

    fn take_run(&mut self, len: usize) -> Option<Buffer> {
        if len > MAX_FRAME_LEN {
            return None;
        }
        let run = self.free_runs.pop()?;
        let buffer = self
            .pool
            .take((self.first_run + run * RUN_PAGES) * PAGE_SIZE, len);
        self.run_pages_out[run] = buffer.pages().len();
        Some(buffer)
    }

    /// Queues a frame, which may be in a buffer that was received. The switch sees it after
    /// [`flush`](Self::flush). A buffer from an earlier channel is discarded.
    #[inline]
    pub fn send(&mut self, buffer: Buffer, offload: Offload) {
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
            self.transmit.push(self.pool.words(), descriptor.encode());
            self.pages_in_flight += 1;
            unused.start += 1;
            start += len;
        }
        self.free(unused);
    }

    /// Gives up a buffer. Long frames are received fastest if buffers come back in their order.
    #[inline]
    pub fn recycle(&mut self, buffer: Buffer) {
        if self.pool.owns(&buffer) {
            self.free(buffer.pages());
        }
    }

    /// Returns each page to the part of the pool that it came from.
    #[inline]
    fn free(&mut self, pages: Range<usize>) {
        for page in pages {
            if page < self.first_single {
                self.fill.push(self.pool.words(), page as u64);
            } else if page < self.first_run {
                self.free_singles.push(page);
            } else {
                let run = (page - self.first_run) / RUN_PAGES;
                self.run_pages_out[run] -= 1;
                if self.run_pages_out[run] == 0 {
                    self.free_runs.push(run);
                }
            }
        }
    }

    /// Frees the pages that the switch is done with, and tells whether there were any.
    fn collect(&mut self) -> bool {
        let before = self.pages_in_flight;
        while self.pages_in_flight > 0
            && let Ok(Some(entry)) = self.completion.pop(self.pool.words())
        {
            let page = Descriptor::decode(entry).page;
            self.free(page..page + 1);
            self.pages_in_flight -= 1;
        }
        self.completion.release(self.pool.words());
        self.pages_in_flight != before
    }

    /// Shows the switch the frames sent and the pages recycled, and wakes it if need be.
    #[inline]
    pub fn flush(&mut self) {
        let words = self.pool.words();
        if self.transmit.publish(words) && SWITCH_ASLEEP.claim(words, WAKE_FOR_FRAMES) {
            doorbell::ring(&self.switch_doorbell);
        }
        // Collecting early keeps a quiet service on a few warm pages, and refills the receive side
        // with pages that were sent back.
        if self.pages_in_flight >= 16 {
            self.collect();
        }
        self.receive.release(self.pool.words());
        self.fill.publish(self.pool.words());
    }

    /// Whether the switch has taken every frame that was sent.
    pub fn is_drained(&mut self) -> bool {
        self.collect();
        self.pages_in_flight == 0
    }

    /// Asks for one signal on the descriptor. Returns false, and asks for none, if what the caller
    /// would wait for has happened already.
    pub fn arm(&mut self, wait: Wait) -> bool {
        let reasons = match wait {
            Wait::Frames => WAKE_FOR_FRAMES,
            Wait::FramesOrRoom => WAKE_FOR_FRAMES | WAKE_FOR_ROOM,
        };
        SERVICE_ASLEEP.raise(self.pool.words(), reasons);
        let got_room = self.collect();
        self.fill.publish(self.pool.words());
        let ready = self.has_frames() || (got_room && wait == Wait::FramesOrRoom);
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

impl AsFd for ServiceEnd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.own_doorbell.as_fd()
    }
}
