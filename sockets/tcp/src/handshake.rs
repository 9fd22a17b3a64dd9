//! Our SYNs: their options, their sequence numbers (RFC 6528), and cookies (RFC 4987).

use std::hash::{BuildHasher, Hash};

use siphasher::sip::SipHasher13;

use crate::segment::{Control, Header, Offer};
use crate::seq::Seq;
use crate::time::{Micros, SECOND};
use crate::time_wait::Record;
use crate::{Config, Flow};

/// A cookie is good in the period of its making and in the next.
const COOKIE_PERIOD: Micros = 64 * SECOND;
pub(crate) const COOKIE_LIFETIME: Micros = 2 * COOKIE_PERIOD;
/// The segment sizes that a cookie can recall.
const COOKIE_MSS: [u16; 8] = [216, 536, 1220, 1360, 1400, 1440, 1460, 8940];
const NO_WINDOW_SHIFT: u8 = 15;

/// The segment size that our link carries.
pub(crate) fn link_mss(config: &Config, flow: &Flow) -> u16 {
    config.mtu.saturating_sub(flow.header_len()).max(1)
}

/// Our SYN, or our answer to `theirs`.
pub(crate) fn syn(config: &Config, flow: &Flow, seq: Seq, theirs: Option<&Header>) -> Header {
    let window = config.receive_buffer.try_into().unwrap_or(u16::MAX);
    let mut header = Header::new(Control::Syn, seq, theirs.map(|syn| syn.seq + 1), window);
    let shift = (0..14).find(|shift| config.receive_buffer >> shift <= u16::MAX.into());
    header.offer = Offer {
        mss: Some(link_mss(config, flow)),
        window_shift: shift.filter(|_| theirs.is_none_or(|syn| syn.offer.window_shift.is_some())),
        sack: theirs.is_none_or(|syn| syn.offer.sack),
    };
    header
}

pub(crate) struct Secret(SipHasher13);

impl BuildHasher for Secret {
    type Hasher = SipHasher13;

    fn build_hasher(&self) -> SipHasher13 {
        self.0
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the low bits are wanted")]
impl Secret {
    pub(crate) fn new(key: &[u8; 16]) -> Self {
        Self(SipHasher13::new_with_key(key))
    }

    fn digest(&self, value: impl Hash) -> u32 {
        self.hash_one(value) as u32
    }

    /// Unpredictable to others, and for one flow rising at Linux's rate of 16 per microsecond.
    /// It is also beyond the flow's `last` connection, so that a peer's TIME-WAIT gives way.
    pub(crate) fn initial_seq(&self, now: Micros, flow: &Flow, last: Option<Record>) -> Seq {
        let fresh = Seq(self.digest(flow)) + (now << 4) as u32;
        last.map_or(fresh, |last| fresh.max(last.ours + 1))
    }

    /// A sequence number that holds the options of `syn` in 8 bits, and signs them in 24.
    pub(crate) fn cookie(&self, now: Micros, flow: &Flow, syn: &Header) -> Seq {
        let Offer {
            mss,
            window_shift,
            sack,
        } = syn.offer;
        let mss = COOKIE_MSS[1..].partition_point(|&size| size <= mss.unwrap_or(536)) as u8;
        let options = mss << 5 | window_shift.unwrap_or(NO_WINDOW_SHIFT) << 1 | u8::from(sack);
        self.sign(now / COOKIE_PERIOD, flow, syn.seq, options)
    }

    fn sign(&self, period: u64, flow: &Flow, theirs: Seq, options: u8) -> Seq {
        Seq(self.digest((flow, period, theirs.0, options)) << 8 | u32::from(options))
    }

    /// The peer's SYN, if `ack` answers a cookie of ours.
    pub(crate) fn redeem(&self, now: Micros, flow: &Flow, ack: &Header) -> Option<Header> {
        let (cookie, theirs, period) = (ack.ack? - 1, ack.seq - 1, now / COOKIE_PERIOD);
        let options = cookie.0 as u8;
        [period, period.wrapping_sub(1)]
            .into_iter()
            .find(|&period| self.sign(period, flow, theirs, options) == cookie)?;
        let mut syn = Header::new(Control::Syn, theirs, None, 0);
        syn.offer = Offer {
            mss: Some(COOKIE_MSS[usize::from(options >> 5)]),
            window_shift: Some(options >> 1 & 15).filter(|&shift| shift != NO_WINDOW_SHIFT),
            sack: options & 1 == 1,
        };
        Some(syn)
    }
}
