//! Our SYNs: their options, their sequence numbers (RFC 6528), and cookies (RFC 4987).

use std::hash::{BuildHasher, Hash};

use siphasher::sip::SipHasher13;

use crate::segment::{Control, Header, MAX_WINDOW_SHIFT, Offer, TIMESTAMPS_LEN};
use crate::seq::{Seq, count};
use crate::time::{Micros, SECOND};
use crate::time_wait::TimeWaitRecord;
use crate::timestamps::Timestamps;
use crate::{Config, Ecn, Flow, Options};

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

/// Where a connection's sequence numbers and its timestamps start.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    /// ISS, the sequence number of our SYN.
    pub(crate) iss: Seq,
    pub(crate) timestamp_offset: u32,
}

/// Our SYN, or our answer to `theirs`, which takes up only what that offers.
pub(crate) fn syn(
    now: Micros,
    config: &Config,
    options: &Options,
    flow: &Flow,
    origin: Origin,
    theirs: Option<&Header>,
) -> Header {
    let buffer = (options.fixed_receive_buffer()).unwrap_or(count(config.receive_buffer));
    let window = buffer.try_into().unwrap_or(u16::MAX);
    let mut header = Header::new(
        Control::Syn,
        origin.iss,
        theirs.map(|syn| syn.seq + 1),
        window,
    );
    let shift = (0..MAX_WINDOW_SHIFT).find(|shift| buffer >> shift <= u16::MAX.into());
    header.offer = Offer {
        mss: Some(link_mss(config, flow)),
        window_shift: shift.filter(|_| theirs.is_none_or(|syn| syn.offer.window_shift.is_some())),
        sack: theirs.is_none_or(|syn| syn.offer.sack),
    };
    let echo = theirs.map_or(Some(0), |syn| syn.timestamps.map(|option| option.value));
    header.timestamps = (echo.filter(|_| config.timestamps))
        .map(|echo| Timestamps::new(now, origin.timestamp_offset, echo).option(now));
    // RFC 3168, 6.1.1: a request has both flags, and an agreement only ECE.
    header.cwr = theirs.is_none() && config.ecn == Ecn::Request;
    header.ece =
        header.cwr || theirs.is_some_and(|syn| syn.ece && syn.cwr && config.ecn != Ecn::Off);
    header
}

/// What the two SYNs have settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Agreement {
    /// IRS, the sequence number of the peer's SYN.
    pub(crate) irs: Seq,
    /// The first windows, which are never scaled (RFC 7323, 2.2).
    pub(crate) snd_wnd: u32,
    pub(crate) rcv_wnd: u32,
    /// Snd.Wind.Shift and Rcv.Wind.Shift.
    pub(crate) snd_shift: u8,
    pub(crate) rcv_shift: u8,
    pub(crate) peer_mss: Option<u16>,
    pub(crate) link_mss: u16,
    pub(crate) sack: bool,
    pub(crate) timestamps: bool,
    pub(crate) ecn: bool,
}

impl Agreement {
    pub(crate) fn between(ours: &Header, theirs: &Header, link_mss: u16) -> Self {
        let shifts = theirs.offer.window_shift.zip(ours.offer.window_shift);
        let (snd_shift, rcv_shift) = shifts.unwrap_or_default();
        // An answer with both flags comes from a peer that merely reflects them.
        let is_request = theirs.ack.is_none();
        Self {
            irs: theirs.seq,
            snd_wnd: theirs.window.into(),
            rcv_wnd: ours.window.into(),
            snd_shift,
            rcv_shift,
            peer_mss: theirs.offer.mss,
            link_mss,
            sack: ours.offer.sack && theirs.offer.sack,
            timestamps: ours.timestamps.is_some() && theirs.timestamps.is_some(),
            ecn: ours.ece && theirs.ece && theirs.cwr == is_request,
        }
    }

    /// The answer of ours that leads to this agreement, but for its timestamps.
    pub(crate) fn syn_ack(&self, iss: Seq) -> Header {
        let window = self.rcv_wnd.try_into().unwrap_or(u16::MAX);
        let mut header = Header::new(Control::Syn, iss, Some(self.irs + 1), window);
        header.ece = self.ecn;
        header.offer = Offer {
            mss: Some(self.link_mss),
            window_shift: (self.rcv_shift > 0 || self.snd_shift > 0).then_some(self.rcv_shift),
            sack: self.sack,
        };
        header
    }

    /// The options that every segment carries, at the expense of its data (RFC 6691).
    pub(crate) fn options_len(&self) -> u16 {
        if self.timestamps { TIMESTAMPS_LEN } else { 0 }
    }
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
    pub(crate) fn origin(&self, now: Micros, flow: &Flow, last: Option<TimeWaitRecord>) -> Origin {
        let digest = self.hash_one(flow);
        let fresh = Seq(digest as u32) + (now << 4) as u32;
        Origin {
            iss: last.map_or(fresh, |last| fresh.max(last.snd_nxt + 1)),
            timestamp_offset: (digest >> 32) as u32,
        }
    }

    /// The origin of a connection whose SYN has `cookie` for its sequence number.
    pub(crate) fn cookie_origin(&self, flow: &Flow, cookie: Seq) -> Origin {
        Origin {
            iss: cookie,
            ..self.origin(0, flow, None)
        }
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
        // The peer goes on sending timestamps only if both SYNs had them.
        syn.timestamps = ack.timestamps;
        syn.offer = Offer {
            mss: Some(COOKIE_MSS[usize::from(options >> 5)]),
            window_shift: Some(options >> 1 & 15).filter(|&shift| shift != NO_WINDOW_SHIFT),
            sack: options & 1 == 1,
        };
        Some(syn)
    }
}
