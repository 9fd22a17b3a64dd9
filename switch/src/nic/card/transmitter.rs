//! Puts a worker's frames on a card's transmit queue, with the card doing what it can of the work.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use usnet_ixgbe::{ForeignMemory, Packet, Pool, TxQueue};
use usnet_packet::{Layout, Offload, Segment};

use super::work::{Work, unfinished_layout};
use crate::nic::{Bytes, Frame, SendError, Transmitter, apply_tag, tag_len};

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
    vlan: Option<NonZeroU16>,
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

    /// A packet with the first `len` bytes of `frame`, behind room for its tag.
    fn copy(&mut self, frame: &Frame<'_>, len: usize) -> Result<Packet, SendError> {
        let mut room = tag_len(frame.vlan);
        let mut packet = self.pool.take(room + len).ok_or(SendError::Full)?;
        let mut done = 0;
        for page in packet.pages_mut() {
            let part = &mut page[std::mem::take(&mut room)..];
            frame.copy_to(done, part);
            done += part.len();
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
            Some(layout) => Some(Work::of(layout, sent.offload().segment_size, frame.vlan)?),
            None => None,
        };
        let mut packet = self.copy(frame, sent.head().len()).ok()?;
        if let Some(work) = work {
            work.request(&mut packet);
        }
        packet
            .attach(memory, sent.rest_in_file(), tag as u64)
            .then_some(packet)
    }

    fn stage(&mut self, mut packet: Packet, vlan: Option<NonZeroU16>) {
        apply_tag(&mut packet, vlan);
        self.batch_descriptors += packet.descriptors();
        self.batch.push(packet);
    }

    /// Stages as many segments of the uncut frame as fit.
    fn cut(&mut self) {
        let Some(mut uncut) = self.uncut.take() else {
            return;
        };
        let mut done = uncut.segments_done;
        let is_finished = (uncut.layout)
            .segments(&uncut.bytes, uncut.segment_size)
            .skip(done)
            .all(|segment| {
                let is_staged = self.fits_any_frame() && self.stage_segment(&segment, &uncut);
                done += usize::from(is_staged);
                is_staged
            });
        uncut.segments_done = done;
        self.uncut = (!is_finished).then_some(uncut);
    }

    fn stage_segment(&mut self, segment: &Segment<'_>, uncut: &Uncut) -> bool {
        let headers = uncut.layout.payload_offset();
        // What precedes the payload is overwritten by the headers.
        let source = &uncut.bytes[segment.payload().start - headers..segment.payload().end];
        let frame = Frame::private(source, Offload::NONE).on_vlan(uncut.vlan);
        let Ok(mut packet) = self.copy(&frame, source.len()) else {
            return false;
        };
        let layout = segment.write_header(&mut packet[tag_len(uncut.vlan)..]);
        if let Some(work) = Work::of(layout, 0, uncut.vlan) {
            work.request(&mut packet);
        }
        self.stage(packet, uncut.vlan);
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
            self.stage(packet, frame.vlan);
            return Ok(());
        };
        match Work::of(layout, frame.offload().segment_size, frame.vlan) {
            Some(work) => {
                let mut packet = self.copy(frame, layout.frame_len())?;
                work.request(&mut packet);
                self.stage(packet, frame.vlan);
                Ok(())
            }
            None if Work::of(layout, 0, frame.vlan).is_some() => {
                let mut bytes = vec![0; layout.frame_len()];
                frame.copy_to(0, &mut bytes);
                self.uncut = Some(Uncut {
                    bytes,
                    layout,
                    segment_size: frame.offload().segment_size,
                    vlan: frame.vlan,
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
            self.stage(packet, frame.vlan);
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
