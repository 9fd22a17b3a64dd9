//! A connection on its way from a listener that closes to one in another process.

use std::net::{IpAddr, Ipv6Addr};

use crate::Flow;
use crate::handshake::Agreement;
use crate::segment::{MAX_WINDOW_SHIFT, TimestampsOption};
use crate::seq::Seq;

/// The stored form is this version, the two addresses as IPv6, the words, and then the data.
const VERSION: u8 = 1;
const WORDS: usize = 12;
/// RFC 7323, 2.3.
const MAX_WINDOW: u32 = 1 << 30;

/// A connection that nobody has accepted, so that nothing was written to it or read from it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unaccepted {
    pub(crate) flow: Flow,
    pub(crate) iss: Seq,
    /// Its windows are the present ones, and its link MSS is left to the next stack.
    pub(crate) agreement: Agreement,
    /// What the next segment would have carried, if timestamps were agreed.
    pub(crate) timestamps: TimestampsOption,
    pub(crate) is_established: bool,
    pub(crate) has_fin: bool,
    pub(crate) data: Vec<u8>,
}

impl Unaccepted {
    /// Its addresses.
    pub fn flow(&self) -> Flow {
        self.flow
    }

    /// A form that [`Self::from_bytes`] reads, in this version or a later one.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (Flow { local, remote }, agreement) = (self.flow, &self.agreement);
        let flags = [
            agreement.sack,
            agreement.timestamps,
            agreement.ecn,
            self.is_established,
            self.has_fin,
        ];
        let words: [u32; WORDS] = [
            local.port().into(),
            remote.port().into(),
            self.iss.0,
            agreement.irs.0,
            agreement.snd_wnd,
            agreement.rcv_wnd,
            agreement.snd_shift.into(),
            agreement.rcv_shift.into(),
            agreement.peer_mss.unwrap_or(0).into(),
            self.timestamps.value,
            self.timestamps.echo,
            (flags.iter().rev()).fold(0, |bits, &flag| bits << 1 | u32::from(flag)),
        ];
        let addresses = [local, remote].map(|address| match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        });
        let words = words.map(u32::to_be_bytes);
        [
            &[VERSION],
            addresses.as_flattened(),
            words.as_flattened(),
            &self.data,
        ]
        .concat()
    }

    /// Nothing, if the bytes are cut short, of a later version, or describe no possible connection.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let bytes = bytes.strip_prefix(&[VERSION])?;
        let (local, bytes) = bytes.split_first_chunk::<16>()?;
        let (remote, bytes) = bytes.split_first_chunk::<16>()?;
        let (words, data) = bytes.split_at_checked(4 * WORDS)?;
        let words: [[u8; 4]; WORDS] = words.as_chunks().0.try_into().ok()?;
        let [
            local_port,
            remote_port,
            iss,
            irs,
            snd_wnd,
            rcv_wnd,
            snd_shift,
            rcv_shift,
            mss,
            value,
            echo,
            flags,
        ] = words.map(u32::from_be_bytes);
        let [sack, timestamps, ecn, is_established, has_fin] =
            std::array::from_fn(|bit| flags >> bit & 1 == 1);
        let end = |ip: &[u8; 16], port: u32| {
            let port = u16::try_from(port).ok().filter(|&port| port != 0)?;
            Some((Ipv6Addr::from(*ip).to_canonical(), port))
        };
        let shift = |word: u32| {
            u8::try_from(word)
                .ok()
                .filter(|&shift| shift <= MAX_WINDOW_SHIFT)
        };
        let flow = Flow::new(end(local, local_port)?, end(remote, remote_port)?);
        let is_possible = flow.local.is_ipv4() == flow.remote.is_ipv4()
            && snd_wnd.max(rcv_wnd) <= MAX_WINDOW
            && data.len() <= MAX_WINDOW as usize
            && (is_established || data.is_empty() && !has_fin);
        let agreement = Agreement {
            irs: Seq(irs),
            snd_wnd,
            rcv_wnd,
            snd_shift: shift(snd_shift)?,
            rcv_shift: shift(rcv_shift)?,
            peer_mss: Some(mss.try_into().ok()?),
            link_mss: 0,
            sack,
            timestamps,
            ecn,
        };
        is_possible.then(|| Self {
            flow,
            iss: Seq(iss),
            agreement,
            timestamps: TimestampsOption { value, echo },
            is_established,
            has_fin,
            data: data.to_vec(),
        })
    }
}
