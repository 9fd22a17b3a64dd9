//! The segment size that the path carries (RFC 1191, RFC 8201, and black holes as in RFC 2923).

use crate::Flow;
use crate::time::{Micros, NEVER, SECOND};

/// Linux's floor, which keeps a peer from making us send mostly headers.
const MIN_PEER_MSS: u16 = 48;
/// Fits the 1,280 bytes that nearly every tunnel carries.
const TUNNEL_MSS: u32 = 1220;
/// The first wait before the full size is tried again. A plain outage looks like a black hole.
const FIRST_RETRY: Micros = 30 * SECOND;
const LAST_RETRY: Micros = 600 * SECOND;

pub(super) struct Path {
    pub(super) mss: u32,
    /// What both ends allow.
    ceiling: u32,
    /// What every path must carry.
    floor: u32,
    header_len: u32,
    retry_at: Micros,
    retry_after: Micros,
}

impl Path {
    pub(super) fn new(flow: &Flow, our_mss: u16, peer_mss: Option<u16>) -> Self {
        let floor = if flow.local.is_ipv4() { 536 } else { 1220 };
        let peer_mss = peer_mss.filter(|&mss| mss != 0).unwrap_or(floor);
        let ceiling = peer_mss.min(our_mss).max(MIN_PEER_MSS).into();
        Self {
            mss: ceiling,
            ceiling,
            floor: floor.into(),
            header_len: flow.header_len().into(),
            retry_at: NEVER,
            retry_after: FIRST_RETRY,
        }
    }

    /// Returns whether the segment size fell.
    pub(super) fn on_too_big(&mut self, now: Micros, mtu: u32) -> bool {
        self.lower(now + LAST_RETRY, mtu.saturating_sub(self.header_len))
    }

    /// `len` bytes have now timed out `timeouts` times in a row.
    pub(super) fn on_timeout(&mut self, now: Micros, timeouts: u8, len: u32) {
        let mss = match timeouts {
            0..2 => return,
            2..4 => TUNNEL_MSS,
            4.. => self.floor,
        };
        if len > mss && self.lower(now + self.retry_after, mss) {
            self.retry_after = (2 * self.retry_after).min(LAST_RETRY);
        }
    }

    fn lower(&mut self, until: Micros, mss: u32) -> bool {
        let mss = mss.max(self.floor);
        let falls = mss < self.mss;
        if falls {
            (self.mss, self.retry_at) = (mss, until);
        }
        falls
    }

    pub(super) fn set_link_mss(&mut self, mss: u16) {
        self.ceiling = self.ceiling.min(mss.max(MIN_PEER_MSS).into());
        self.mss = self.mss.min(self.ceiling);
    }

    pub(super) fn retry_if_due(&mut self, now: Micros) {
        if now >= self.retry_at {
            self.retry();
        }
    }

    pub(super) fn retry(&mut self) {
        (self.mss, self.retry_at) = (self.ceiling, NEVER);
    }
}
