//! Frames from the switch to a service: the fill and receive rings.

use std::ops::Range;
use std::sync::Arc;

use usnet_packet::Offload;

use crate::descriptor::{Descriptor, encode_link};
use crate::layout::{
    PAGE_SIZE, PREFETCH_DISTANCE, RingName, WAKE_FOR_FRAMES, staggered_offset, staggered_start,
};
use crate::region::{Intent, Region};
use crate::ring::{BadIndex, Consumer, Producer};
use crate::sent::Sent;
use crate::switch::{Broken, Shared};

/// The most bare acknowledgements that a service sleeps through, if it has as many pages on offer
/// still. So they take no room that a burst of data would need.
const WAITING_ACKS: u8 = 32;

/// Why a frame did not reach a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DeliverError {
    /// The service has offered too few pages: it is slow or stopped.
    #[error("the service has no free page")]
    Full,
    /// The service broke its rings.
    #[error(transparent)]
    Broken(#[from] Broken),
}

impl From<BadIndex> for DeliverError {
    fn from(index: BadIndex) -> Self {
        Self::Broken(index.into())
    }
}

/// The half of a [`SwitchEnd`](crate::SwitchEnd) that copies frames into the service's pages.
#[derive(Debug)]
pub struct Outlet {
    shared: Arc<Shared>,
    fill: Consumer,
    receive: Producer,
    /// The bits of an entry that hold its link's number, if any do.
    pub(crate) link_bits: u64,
    /// What they hold for the frames that are delivered now.
    link: u64,
    /// How many entries the receive ring had had when the service was last to be woken, and how
    /// many since are bare acknowledgements.
    announced: u64,
    acks: u64,
}

impl Outlet {
    pub(crate) fn new(shared: Arc<Shared>, set: usize) -> Self {
        let layout = shared.region.layout();
        Self {
            shared,
            fill: Consumer::new(layout.ring(set, RingName::Fill)),
            receive: Producer::new(layout.ring(set, RingName::Receive)),
            link_bits: 0,
            link: 0,
            announced: 0,
            acks: 0,
        }
    }

    /// Marks the frames that are delivered from now on as having come by `link`, if the channel
    /// [carries links](crate::SwitchEnd::carry_links).
    #[inline(always)]
    pub fn set_link(&mut self, link: u8) {
        self.link = encode_link(link) & self.link_bits;
    }

    /// Copies a frame to the service, which sees it after [`flush`](Self::flush).
    #[inline(always)]
    pub fn deliver(&mut self, frame: &[u8], offload: Offload) -> Result<(), DeliverError> {
        self.deliver_with(frame.len(), offload, |region, start, part| {
            region.write(start, &frame[part]);
        })
    }

    /// Copies another service's frame straight from its pages into this one's.
    #[inline]
    pub fn deliver_sent(&mut self, sent: &Sent<'_>, offload: Offload) -> Result<(), DeliverError> {
        self.deliver_with(sent.len(), offload, |region, mut start, part| {
            let head = sent.head_part(&part);
            region.write(start, head);
            start += head.len();
            for span in sent.spans(part) {
                region.copy_from(start, sent.region, span.start, span.len());
                start += span.len();
            }
        })
    }

    /// Takes pages for `len` bytes, and has `copy` put each part of the frame at a pool position.
    #[inline(always)]
    fn deliver_with(
        &mut self,
        len: usize,
        offload: Offload,
        copy: impl Fn(&Region, usize, Range<usize>),
    ) -> Result<(), DeliverError> {
        let region = &self.shared.region;
        let (words, pages) = (region.words(), region.layout().pages);
        let needed = len.div_ceil(PAGE_SIZE);
        let is_offered = self.fill.has_seen(needed)
            || (self.shared.is_started()? && self.fill.has(words, needed)?);
        if !is_offered || !self.receive.has_room(words, needed)? {
            return Err(DeliverError::Full);
        }
        let mut done = 0;
        while done < len {
            let page = self
                .fill
                .pop(words)?
                .and_then(|entry| usize::try_from(entry).ok());
            let page = page
                .filter(|&page| page < pages)
                .ok_or(Broken::OutsidePage)?;
            self.fill.look_ahead(words, PREFETCH_DISTANCE, |later| {
                let later = Descriptor::decode(later).page;
                region.prefetch(staggered_start(later, len), len, Intent::Write);
            });
            let part = done..len.min(done + PAGE_SIZE);
            let descriptor = Descriptor {
                page,
                offset: staggered_offset(page, len),
                len: part.len(),
                offload,
                more: part.end < len,
            };
            done = part.end;
            copy(region, descriptor.start(), part);
            self.receive.push(words, descriptor.encode() | self.link);
        }
        Ok(())
    }

    /// Says that the frame just delivered was a bare acknowledgement, which a service may
    /// [sleep through](crate::ServiceEnd::arm_except_for_acks).
    #[inline]
    pub fn note_bare_ack(&mut self) {
        self.acks += 1;
    }

    /// Shows the service its new frames, and wakes it if it sleeps.
    #[inline]
    pub fn flush(&mut self) {
        let words = self.shared.region.words();
        self.fill.release(words);
        if !self.receive.publish(words) {
            return;
        }
        let may_wait = self.receive.pushed() - self.announced == self.acks
            && self.acks <= WAITING_ACKS.into()
            && self.fill.has(words, WAITING_ACKS.into()) == Ok(true);
        if may_wait {
            return self.shared.wake_service_for_acks();
        }
        (self.announced, self.acks) = (self.receive.pushed(), 0);
        self.shared.wake_service(WAKE_FOR_FRAMES);
    }
}
