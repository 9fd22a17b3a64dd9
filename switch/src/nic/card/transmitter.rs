//! Puts a worker's frames on a card's transmit queue, with the card doing what it can of the work.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use usnet_ixgbe::{ForeignMemory, Packet, Pool, TxQueue};
use usnet_packet::{Layout, Segment};

use super::work::{Work, unfinished_layout};
use crate::nic::{Bytes, Frame, SendError, Transmitter};

pub(super) struct CardTransmitter {
    queue: TxQueue,
    pool: Pool,
    /// Packets that wait for the next flush.
    batch: Vec<Packet>,
    /// No fewer than the descriptors that they will take.
    batch_descriptors: usize,
    uncut: Option<Uncut>,
    sent_in_place: Arc<AtomicU64>,
}

/// A frame with segments smaller, or headers longer, than the card takes. It can make more
/// segments than the ring holds, so it is cut as room appears.
struct Uncut {
    bytes: Vec<u8>,
    layout: Layout,
    segment_size: u16,
    segments_done: usize,
}

impl CardTransmitter {
    pub(super) fn new(queue: TxQueue, pool: Pool, sent_in_place: Arc<AtomicU64>) -> Self {
        Self {
            batch: Vec::with_capacity(queue.room()),
            batch_descriptors: 0,
            uncut: None,
            queue,
            pool,
            sent_in_place,
        }
    }

    fn fits_any_frame(&self) -> bool {
        self.uncut.is_none()
            && self.batch_descriptors + TxQueue::MAX_DESCRIPTORS <= self.queue.room()
    }

    /// A packet with the first `len` bytes of `frame`.
    fn copy(&mut self, frame: &Frame<'_>, len: usize) -> Result<Packet, SendError> {
        let mut packet = self.pool.take(len).ok_or(SendError::Full)?;
        for (number, page) in packet.pages_mut().enumerate() {
            frame.copy_to(number * Packet::PAGE_CAPACITY, page);
        }
        Ok(packet)
    }

    /// A packet with the checked copy of the frame's head, and the rest where it lies in `memory`.
    fn borrow(&mut self, frame: &Frame<'_>, memory: &ForeignMemory, tag: usize) -> Option<Packet> {
        let Bytes::Shared(sent) = frame.bytes else {
            return None;
        };
        let work = match unfinished_layout(frame).ok()? {
            Some(layout) if layout.payload_offset() > sent.head().len() => return None,
            Some(layout) => Some(Work::of(layout, sent.offload().segment_size)?),
            None => None,
        };
        let mut packet = self.pool.copy_of(sent.head())?;
        if let Some(work) = work {
            work.request(&mut packet);
        }
        packet
            .attach(memory, sent.rest_in_file(), tag as u64)
            .then_some(packet)
    }

    fn stage(&mut self, packet: Packet) {
        self.batch_descriptors += packet.descriptors();
        self.batch.push(packet);
    }

    /// Stages as many segments of the uncut frame as fit.
    fn cut(&mut self) {
        let Some(mut uncut) = self.uncut.take() else {
            return;
        };
        let mut segments = (uncut.layout)
            .segments(&uncut.bytes, uncut.segment_size)
            .skip(uncut.segments_done);
        let is_finished = segments.all(|segment| {
            let is_staged =
                self.fits_any_frame() && self.stage_segment(&segment, &uncut.bytes, uncut.layout);
            uncut.segments_done += usize::from(is_staged);
            is_staged
        });
        drop(segments);
        self.uncut = (!is_finished).then_some(uncut);
    }

    fn stage_segment(&mut self, segment: &Segment<'_>, whole: &[u8], layout: Layout) -> bool {
        let headers = layout.payload_offset();
        let source = &whole[segment.payload().start - headers..segment.payload().end];
        // What precedes the payload is overwritten by the headers.
        let Some(mut packet) = self.pool.copy_of(source) else {
            return false;
        };
        let layout = segment.write_header(&mut packet);
        if let Some(work) = Work::of(layout, 0) {
            work.request(&mut packet);
        }
        self.stage(packet);
        true
    }

    fn send_batch(&mut self) {
        self.queue.send(&mut self.pool, &mut self.batch);
        self.batch_descriptors = self.batch.iter().map(Packet::descriptors).sum();
    }
}

impl Transmitter for CardTransmitter {
    fn has_room(&mut self) -> bool {
        if !self.fits_any_frame() {
            self.flush();
        }
        self.fits_any_frame() || !self.queue.is_link_up()
    }

    fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        if !self.queue.is_link_up() {
            return Err(SendError::LinkDown);
        } else if !self.has_room() {
            return Err(SendError::Full);
        }
        let Some(layout) = unfinished_layout(frame)? else {
            let packet = self.copy(frame, frame.len())?;
            self.stage(packet);
            return Ok(());
        };
        match Work::of(layout, frame.offload().segment_size) {
            Some(work) => {
                let mut packet = self.copy(frame, layout.frame_len())?;
                work.request(&mut packet);
                self.stage(packet);
                Ok(())
            }
            None if Work::of(layout, 0).is_some() => {
                let mut bytes = vec![0; layout.frame_len()];
                frame.copy_to(0, &mut bytes);
                self.uncut = Some(Uncut {
                    bytes,
                    layout,
                    segment_size: frame.offload().segment_size,
                    segments_done: 0,
                });
                self.cut();
                Ok(())
            }
            None => Err(SendError::Invalid),
        }
    }

    fn send_in_place(&mut self, frame: &Frame<'_>, memory: &ForeignMemory, tag: usize) -> bool {
        if self.queue.is_link_up()
            && self.has_room()
            && let Some(packet) = self.borrow(frame, memory, tag)
        {
            self.stage(packet);
            self.sent_in_place.fetch_add(1, Ordering::Relaxed);
            return true;
        }
        false
    }

    fn released(&mut self, each: &mut dyn FnMut(usize)) {
        self.queue.reclaim(&mut self.pool);
        self.pool
            .released_tags()
            .flat_map(usize::try_from)
            .for_each(each);
    }

    fn flush(&mut self) -> bool {
        self.send_batch();
        if self.uncut.is_some() {
            self.cut();
            self.send_batch();
        }
        !self.batch.is_empty() || self.uncut.is_some()
    }
}
