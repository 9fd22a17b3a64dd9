//! The segment size that the path carries (RFC 1191, RFC 8201).
//!
//! Repeated timeouts may mean a black hole, which drops large packets without a word (RFC 2923), so
//! they shrink segments. But a plain outage looks the same. Once data flows again, single larger
//! segments therefore probe the way back up (RFC 4821).

use crate::Flow;
use crate::handshake::Agreement;
use crate::seq::{Seq, Span};
use crate::time::{Micros, NEVER, SECOND};

/// Linux's floor, which keeps a peer from making us send mostly headers.
const MIN_PEER_MSS: u16 = 48;
/// What nearly every tunnel carries, and every IPv6 path must.
const TUNNEL_MTU: u16 = 1280;
const MIN_IPV4_MTU: u16 = 576;
/// How long a router's report stands (RFC 1191, 6.3), and the longest wait between probes.
const REPORT_LIFETIME: Micros = 600 * SECOND;

/// Sizes are those of a segment's data, so without the options that every segment has.
#[derive(Default)]
pub(super) struct Path {
    mss: u16,
    /// What both ends allow.
    ceiling: u16,
    /// What every path must carry.
    floor: u16,
    /// The length of the IP and TCP headers, and of the options among them.
    headers_len: u16,
    options_len: u16,
    /// Present while `mss` is below the ceiling.
    search: Option<Box<Search>>,
}

struct Search {
    /// What a router has reported, and until when to believe it.
    reported: u16,
    reported_until: Micros,
    /// The larger segment that is in flight.
    probe: Option<Span>,
    probe_at: Micros,
    failures: u8,
}

impl Path {
    pub(super) fn new(flow: &Flow, agreement: &Agreement) -> Self {
        let min_mtu = if flow.local.is_ipv4() {
            MIN_IPV4_MTU
        } else {
            TUNNEL_MTU
        };
        // It is also the default of RFC 9293, 3.7.1.
        let floor = min_mtu - flow.header_len();
        let peer_mss = agreement.peer_mss.filter(|&mss| mss != 0).unwrap_or(floor);
        let options_len = agreement.options_len();
        let ceiling = peer_mss.min(agreement.link_mss).max(MIN_PEER_MSS) - options_len;
        Self {
            mss: ceiling,
            ceiling,
            floor: floor - options_len,
            headers_len: flow.header_len() + options_len,
            options_len,
            search: None,
        }
    }

    pub(super) fn mss(&self) -> u32 {
        self.mss.into()
    }

    /// The MSS that both ends allow, as a SYN states it.
    pub(super) fn agreed_mss(&self) -> u16 {
        self.ceiling + self.options_len
    }

    pub(super) fn headers_len(&self) -> u16 {
        self.headers_len
    }

    fn tunnel_mss(&self) -> u16 {
        TUNNEL_MTU - self.headers_len
    }

    /// Returns whether the segment size fell.
    pub(super) fn on_too_big(&mut self, now: Micros, mtu: u32) -> bool {
        let mtu = u16::try_from(mtu).unwrap_or(u16::MAX);
        let reported = mtu.saturating_sub(self.headers_len).max(self.floor);
        let falls = self.lower(reported);
        if let Some(search) = &mut self.search {
            search.reported = reported;
            search.reported_until = now + REPORT_LIFETIME;
        }
        falls
    }

    /// `len` bytes have now timed out `timeouts` times in a row.
    pub(super) fn on_timeout(&mut self, timeouts: u8, len: u32) {
        let mss = match timeouts {
            0..2 => return,
            2..4 => self.tunnel_mss(),
            4.. => self.floor,
        };
        if len > mss.into() {
            self.lower(mss);
        }
    }

    fn lower(&mut self, mss: u16) -> bool {
        let falls = mss < self.mss;
        if falls {
            self.mss = mss;
            let search = self.search.get_or_insert_with(|| {
                Box::new(Search {
                    reported: 0,
                    reported_until: 0,
                    probe: None,
                    probe_at: 0,
                    failures: 0,
                })
            });
            search.probe_at = 0;
        }
        falls
    }

    /// The size that a router's report, if there is one in force, leaves of the ceiling.
    fn limit(&self, now: Micros, search: &Search) -> u16 {
        match now < search.reported_until {
            true => search.reported.min(self.ceiling),
            false => self.ceiling,
        }
    }

    /// The size to try next, if it is time.
    #[inline]
    pub(super) fn probe_len(&self, now: Micros) -> Option<u32> {
        let search = self.search.as_ref()?;
        let step = if self.mss < self.tunnel_mss() {
            self.tunnel_mss()
        } else {
            u16::MAX
        };
        let len = step.min(self.limit(now, search));
        let is_due = search.probe.is_none() && now >= search.probe_at;
        (is_due && len > self.mss).then_some(len.into())
    }

    pub(super) fn on_probe_sent(&mut self, span: Span) {
        if let Some(search) = &mut self.search {
            search.probe = Some(span);
            search.probe_at = NEVER;
        }
    }

    /// A probe that has to be sent again has failed. Each failure doubles the wait.
    pub(super) fn on_resent(&mut self, now: Micros, span: Span) {
        let overlaps = |probe: &mut Span| probe.start < span.end && span.start < probe.end;
        if let Some(search) = &mut self.search
            && search.probe.take_if(overlaps).is_some()
        {
            search.probe_at = now + (SECOND << search.failures.min(10)).min(REPORT_LIFETIME);
            search.failures = search.failures.saturating_add(1);
        }
    }

    pub(super) fn on_ack(&mut self, ack: Seq) {
        if let Some(search) = &mut self.search
            && let Some(probe) = search.probe.take_if(|probe| probe.end <= ack)
        {
            search.probe_at = 0;
            self.mss = self.ceiling.min(probe.len().try_into().unwrap_or(u16::MAX));
            self.search.take_if(|_| self.mss == self.ceiling);
        }
    }

    pub(super) fn set_link_mss(&mut self, mss: u16) {
        self.ceiling = self.ceiling.min(mss.max(MIN_PEER_MSS) - self.options_len);
        self.mss = self.mss.min(self.ceiling);
    }

    /// Returns to the full size without a probe.
    pub(super) fn reset(&mut self) {
        self.mss = self.ceiling;
        self.search = None;
    }
}
