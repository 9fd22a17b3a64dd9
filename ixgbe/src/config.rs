//! What is fixed when a card starts.

use crate::{Error, Filters, Pool, Trace};

/// RSS reaches no more queues than this on the 82599 and X540.
const MAX_QUEUES: usize = 16;

/// How to start a card.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Queue pairs, from 1 to 16. Received flows are spread over them by RSS.
    pub queues: usize,
    /// Descriptors in each receive ring: a power of two from 64 to 4096.
    pub rx_ring: usize,
    /// Descriptors in each transmit ring, likewise.
    pub tx_ring: usize,
    /// Pages in each queue's pool beyond those that its two rings can hold.
    pub spare_pages: usize,
    /// The longest IP packet, from 68 to [`Self::MAX_MTU`].
    pub mtu: usize,
    /// Which frames to receive.
    pub filters: Filters,
    /// The Toeplitz key. The default is the well-known one; a secret key keeps a peer from
    /// steering all its flows to one queue.
    pub rss_key: [u8; 40],
    /// Turn every frame back inside the MAC, for tests that need no cable.
    pub loopback: bool,
    /// Where to record the steps of start-up and upkeep.
    pub trace: Option<Trace>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            queues: 1,
            rx_ring: 1024,
            tx_ring: 512,
            spare_pages: 512,
            mtu: 1500,
            filters: Filters::default(),
            rss_key: *b"\x6d\x5a\x56\xda\x25\x5b\x0e\xc2\x41\x67\x25\x3d\x43\xa3\x8f\xb0\xd0\xca\x2b\xcb\
                        \xae\x7b\x30\xb4\x77\xcb\x2d\xa3\x80\x30\xf2\x0c\x6a\x42\xb7\x3b\xbe\xac\x01\xfa",
            loopback: false,
            trace: None,
        }
    }
}

impl Config {
    /// The largest MTU.
    pub const MAX_MTU: usize = 9000;

    /// The memory that the card's queues will pin, which counts against `RLIMIT_MEMLOCK`.
    pub fn locked_bytes(&self) -> usize {
        let ring = |len: usize| (len * 16).next_multiple_of(Pool::PAGE_LEN);
        self.queues * (self.pool_pages() * Pool::PAGE_LEN + ring(self.rx_ring) + ring(self.tx_ring))
    }

    pub(crate) fn pool_pages(&self) -> usize {
        self.rx_ring + self.tx_ring + self.spare_pages
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        Error::check_range("the number of queues", self.queues, 1..=MAX_QUEUES)?;
        Error::check_range("the number of spare pages", self.spare_pages, 32..=1 << 20)?;
        for len in [self.rx_ring, self.tx_ring] {
            Error::check_range("a ring's length", len, 64..=4096)?;
            if !len.is_power_of_two() {
                return Err(Error::RingLength(len));
            }
        }
        Self::check_mtu(self.mtu)?;
        self.filters.check()
    }

    pub(crate) fn check_mtu(mtu: usize) -> Result<(), Error> {
        Error::check_range("the MTU", mtu, 68..=Self::MAX_MTU)
    }
}
