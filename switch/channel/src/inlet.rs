//! Frames from a service to the switch: the transmit and completion rings.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use crate::descriptor::{Descriptor, decode_link};
use crate::layout::{
    MAX_CHAIN, PAGE_SIZE, PREFETCH_DISTANCE, RingName, WAKE_FOR_FRAMES, WAKE_FOR_ROOM,
};
use crate::region::{Intent, Region};
use crate::ring::{Consumer, Flag, Producer};
use crate::sent::{Chain, Sent};
use crate::switch::{Broken, Shared};

/// The pages of a sent frame that a card is still reading. See [`Inlet::lend`].
#[derive(Debug)]
#[must_use = "the service gets these pages back only through `Inlet::repay`"]
pub struct Loan {
    pages: [u16; MAX_CHAIN],
    count: usize,
    channel: u64,
}

/// The half of a [`SwitchEnd`](crate::SwitchEnd) that takes the service's frames.
///
/// Its descriptor is the doorbell that the service rings after [`arm`](Self::arm). Watch it
/// edge-triggered and never read it: the service could make that read block.
#[derive(Debug)]
pub struct Inlet {
    shared: Arc<Shared>,
    transmit: Consumer,
    completion: Producer,
    chain: Chain,
    /// The bits of an entry that hold its link's number, if any do.
    pub(crate) link_bits: u64,
    asleep: Flag,
    own_doorbell: OwnedFd,
}

impl Inlet {
    pub(crate) fn new(shared: Arc<Shared>, set: usize, own_doorbell: OwnedFd) -> Self {
        let layout = shared.region.layout();
        Self {
            shared,
            transmit: Consumer::new(layout.ring(set, RingName::Transmit)),
            completion: Producer::new(layout.ring(set, RingName::Completion)),
            chain: Chain::new(),
            link_bits: 0,
            asleep: layout.switch_asleep(set),
            own_doorbell,
        }
    }

    /// The oldest frame that the service has sent. It stays the same until [`finish`](Self::finish)
    /// or [`lend`](Self::lend), so a frame whose destination is busy can wait.
    #[inline]
    pub fn peek(&mut self) -> Result<Option<Sent<'_>>, Broken> {
        let words = self.shared.region.words();
        while !self.chain.is_whole() {
            if !self.transmit.has_seen(1) && !self.shared.is_started()? {
                return Ok(None);
            }
            let Some(entry) = self.transmit.pop(words)? else {
                return Ok(None);
            };
            self.transmit.look_ahead(words, PREFETCH_DISTANCE, |later| {
                let later = Descriptor::decode(later & !self.link_bits);
                (self.shared.region).prefetch(later.start(), later.len, Intent::Read);
            });
            let descriptor = Descriptor::decode(entry & !self.link_bits);
            let link = decode_link(entry & self.link_bits);
            self.chain.extend(&self.shared.region, descriptor, link)?;
        }
        Ok(Some(Sent {
            region: &self.shared.region,
            chain: &mut self.chain,
        }))
    }

    /// Gives the pages of the frame from [`peek`](Self::peek) back to the service.
    #[inline]
    pub fn finish(&mut self) -> Result<(), Broken> {
        let pages = self.chain.spans().iter().map(|span| span.start / PAGE_SIZE);
        complete(&mut self.completion, &self.shared.region, pages)?;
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
        Loan {
            pages,
            count,
            channel: self.shared.id,
        }
    }

    /// Gives lent pages back to the service. A loan from another channel is discarded.
    pub fn repay(&mut self, loan: Loan) -> Result<(), Broken> {
        if loan.channel != self.shared.id {
            return Ok(());
        }
        let pages = loan.pages[..loan.count].iter().map(|&page| page.into());
        complete(&mut self.completion, &self.shared.region, pages)
    }

    /// Shows the service its returned pages, and wakes it if it waits for them.
    #[inline]
    pub fn flush(&mut self) {
        let words = self.shared.region.words();
        self.transmit.release(words);
        if self.completion.publish(words) {
            self.shared.wake_service(WAKE_FOR_ROOM);
        }
    }

    /// Asks for the doorbell at the service's next frame. Returns false if one waits already.
    pub fn arm(&mut self) -> bool {
        let words = self.shared.region.words();
        self.asleep.raise(words, WAKE_FOR_FRAMES);
        let idle = match self.shared.is_started() {
            Ok(true) => !self.chain.is_whole() && self.transmit.has(words, 1) == Ok(false),
            Ok(false) => true,
            Err(_) => false,
        };
        if !idle {
            self.asleep.lower(words);
        }
        idle
    }

    /// Spares the service the doorbell, because the switch looks at the ring again by itself.
    pub fn disarm(&mut self) {
        self.asleep.lower(self.shared.region.words());
    }
}

impl AsFd for Inlet {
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
