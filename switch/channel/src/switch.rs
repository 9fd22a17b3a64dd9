//! The switch's end of a channel, which believes nothing that it reads there.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags};
use usnet_packet::Offload;

use crate::descriptor::Descriptor;
use crate::doorbell;
use crate::layout::{
    Layout, MAX_CHAIN, PAGE_SIZE, RingName, SERVICE_ASLEEP, SWITCH_ASLEEP, WAKE_FOR_FRAMES,
    WAKE_FOR_ROOM, staggered_offset,
};
use crate::region::Region;
use crate::ring::{BadIndex, Consumer, Producer};
use crate::sent::{Chain, Sent};

/// How many entries ahead a page is fetched, to hide the time it takes from the other core.
pub(crate) const PREFETCH_DISTANCE: u64 = 6;

/// A service broke the rules of its rings. The switch detaches it, and nobody else notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Broken {
    /// An index is further from the switch's own than a ring is long.
    #[error("a ring index is out of range")]
    Index,
    /// An entry names bytes that are not inside one page of the pool.
    #[error("a ring entry points outside its page or the pool")]
    OutsidePage,
    /// A frame has more bytes or descriptors than the longest needs.
    #[error("a frame is longer than the longest allowed")]
    LongChain,
    /// The service has queued more pages than it has.
    #[error("the completion ring is full")]
    Uncollected,
}

impl From<BadIndex> for Broken {
    fn from(_: BadIndex) -> Self {
        Self::Index
    }
}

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

/// What a service needs to open its end.
#[derive(Debug)]
pub struct Handover {
    /// The size of the pool.
    pub pages: u32,
    /// The memory, the descriptor that the service waits on, and the one that wakes the switch.
    pub descriptors: [OwnedFd; 3],
}

/// Makes a channel with a pool of `pages`: a power of two from [`MIN_PAGES`](crate::MIN_PAGES) to
/// [`MAX_PAGES`](crate::MAX_PAGES).
pub fn pair(pages: u32) -> io::Result<(SwitchEnd, Handover)> {
    let layout = Layout::new(pages)?;
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let memory = rustix::fs::memfd_create("usnet-channel", flags)?;
    rustix::fs::ftruncate(&memory, layout.file_len() as u64)?;
    rustix::fs::fcntl_add_seals(
        &memory,
        SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL,
    )?;
    let end = SwitchEnd {
        region: Region::map(memory.as_fd(), layout)?,
        fill: Consumer::new(layout.ring(RingName::Fill)),
        receive: Producer::new(layout.ring(RingName::Receive)),
        transmit: Consumer::new(layout.ring(RingName::Transmit)),
        completion: Producer::new(layout.ring(RingName::Completion)),
        chain: Chain::new(),
        own_doorbell: doorbell::new()?,
        service_doorbell: doorbell::new()?,
    };
    let listener = doorbell::listener(&end.service_doorbell)?;
    let descriptors = [memory, listener, end.own_doorbell.try_clone()?];
    Ok((end, Handover { pages, descriptors }))
}

impl Handover {
    /// The memory file, and the range of it that is the pool.
    pub fn pool(&self) -> (BorrowedFd<'_>, Range<usize>) {
        let layout = Layout {
            pages: self.pages as usize,
        };
        (
            self.descriptors[0].as_fd(),
            layout.pool_offset()..layout.file_len(),
        )
    }
}

/// The pages of a sent frame that a card is still reading. See [`SwitchEnd::lend`].
#[derive(Debug)]
#[must_use = "the service gets these pages back only through `SwitchEnd::repay`"]
pub struct Loan {
    pages: [u16; MAX_CHAIN],
    count: usize,
}

/// The switch's end of a channel. No method blocks, loops without a bound or allocates.
///
/// Its descriptor is the doorbell that the service rings after [`arm`](Self::arm). Watch it
/// edge-triggered and never read it: the service could make that read block.
#[derive(Debug)]
pub struct SwitchEnd {
    region: Region,
    fill: Consumer,
    receive: Producer,
    transmit: Consumer,
    completion: Producer,
    chain: Chain,
    own_doorbell: OwnedFd,
    service_doorbell: OwnedFd,
}

impl SwitchEnd {
    /// Copies a frame into the service's pages. The service sees it after [`flush`](Self::flush).
    #[inline]
    pub fn deliver(&mut self, frame: &[u8], offload: Offload) -> Result<(), DeliverError> {
        self.deliver_with(frame.len(), offload, |region, start, part| {
            region.write(start, &frame[part]);
        })
    }

    /// Copies the first `len` bytes of another service's frame straight into this one's pages.
    #[inline]
    pub fn deliver_sent(&mut self, sent: &Sent<'_>, len: usize) -> Result<(), DeliverError> {
        self.deliver_with(
            len.min(sent.len()),
            sent.offload(),
            |region, mut start, part| {
                let head = sent.head_part(&part);
                region.write(start, head);
                start += head.len();
                for span in sent.spans(part) {
                    region.copy_from(start, sent.region, span.start, span.len());
                    start += span.len();
                }
            },
        )
    }

    /// Takes pages for `len` bytes, and has `copy` put each part of the frame at a pool position.
    #[inline]
    fn deliver_with(
        &mut self,
        len: usize,
        offload: Offload,
        copy: impl Fn(&Region, usize, Range<usize>),
    ) -> Result<(), DeliverError> {
        let (words, pages) = (self.region.words(), self.region.layout().pages);
        let needed = len.div_ceil(PAGE_SIZE);
        if !self.fill.has(words, needed)? || !self.receive.has_room(words, needed)? {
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
            let part = done..len.min(done + PAGE_SIZE);
            let descriptor = Descriptor {
                page,
                offset: staggered_offset(page, len),
                len: part.len(),
                offload,
                more: part.end < len,
            };
            done = part.end;
            copy(&self.region, descriptor.start(), part);
            self.receive.push(words, descriptor.encode());
        }
        Ok(())
    }

    /// The oldest frame that the service has sent. It stays the same until [`finish`](Self::finish)
    /// or [`lend`](Self::lend), so a frame whose destination is busy can wait.
    #[inline]
    pub fn peek_sent(&mut self) -> Result<Option<Sent<'_>>, Broken> {
        let words = self.region.words();
        while !self.chain.is_whole() {
            let Some(entry) = self.transmit.pop(words)? else {
                return Ok(None);
            };
            if let Some(later) = self.transmit.look_ahead(words, PREFETCH_DISTANCE) {
                self.region.prefetch(Descriptor::decode(later).start());
            }
            self.chain.extend(&self.region, Descriptor::decode(entry))?;
        }
        Ok(Some(Sent {
            region: &self.region,
            chain: &self.chain,
        }))
    }

    /// Gives the pages of the frame from [`peek_sent`](Self::peek_sent) back to the service.
    #[inline]
    pub fn finish(&mut self) -> Result<(), Broken> {
        let pages = self.chain.spans().iter().map(|span| span.start / PAGE_SIZE);
        complete(&mut self.completion, &self.region, pages)?;
        self.chain.clear();
        Ok(())
    }

    /// Moves on to the next frame, but keeps this one's pages until [`repay`](Self::repay).
    pub fn lend(&mut self) -> Loan {
        let mut pages = [0; MAX_CHAIN];
        for (page, span) in pages.iter_mut().zip(self.chain.spans()) {
            *page = u16::try_from(span.start / PAGE_SIZE).unwrap_or_default();
        }
        let count = self.chain.spans().len();
        self.chain.clear();
        Loan { pages, count }
    }

    /// Gives lent pages back to the service.
    pub fn repay(&mut self, loan: Loan) -> Result<(), Broken> {
        let pages = loan.pages[..loan.count].iter().map(|&page| page.into());
        complete(&mut self.completion, &self.region, pages)
    }

    /// Shows the service its new frames and returned pages, and wakes it if it waits for them.
    #[inline]
    pub fn flush(&mut self) {
        let words = self.region.words();
        self.fill.release(words);
        self.transmit.release(words);
        let news = u64::from(self.receive.publish(words)) * WAKE_FOR_FRAMES
            + u64::from(self.completion.publish(words)) * WAKE_FOR_ROOM;
        if news != 0 && SERVICE_ASLEEP.claim(words, news) {
            doorbell::ring(&self.service_doorbell);
        }
    }

    /// Asks for the doorbell at the service's next frame. Returns false if one waits already.
    pub fn arm(&mut self) -> bool {
        let words = self.region.words();
        SWITCH_ASLEEP.raise(words, WAKE_FOR_FRAMES);
        let idle = !self.chain.is_whole() && self.transmit.has(words, 1) == Ok(false);
        if !idle {
            SWITCH_ASLEEP.lower(words);
        }
        idle
    }

    /// Spares the service the doorbell, because the switch looks at the ring again by itself.
    pub fn disarm(&mut self) {
        SWITCH_ASLEEP.lower(self.region.words());
    }
}

impl AsFd for SwitchEnd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.own_doorbell.as_fd()
    }
}

#[inline]
fn complete(
    completion: &mut Producer,
    region: &Region,
    pages: impl ExactSizeIterator<Item = usize>,
) -> Result<(), Broken> {
    if !completion.has_room(region.words(), pages.len())? {
        return Err(Broken::Uncollected);
    }
    pages.for_each(|page| completion.push(region.words(), page as u64));
    Ok(())
}
