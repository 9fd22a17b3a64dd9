//! One connection, and the words that it is stored as.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

pub(super) const ROW_WORDS: usize = 12;
pub(super) type Row = [u64; ROW_WORDS];

/// The longest round trip that a row can state, in microseconds.
const MAX_RTT: u32 = (1 << 24) - 1;
/// A flag in the last word, above the link.
const UNACCEPTED: u64 = 1 << 8;

/// The state of a connection (RFC 9293 3.3.2), numbered as in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// The service has asked for the connection.
    SynSent = 1,
    /// The peer has asked, and the service has answered.
    SynReceived,
    /// Open both ways.
    Established,
    /// The service has closed its half.
    FinWait1,
    /// The peer has acknowledged that.
    FinWait2,
    /// The peer has closed its half.
    CloseWait,
    /// Both have closed at once.
    Closing,
    /// The service has closed after the peer.
    LastAck,
}

impl State {
    pub(super) const ALL: [Self; 8] = [
        Self::SynSent,
        Self::SynReceived,
        Self::Established,
        Self::FinWait1,
        Self::FinWait2,
        Self::CloseWait,
        Self::Closing,
        Self::LastAck,
    ];

    /// Its name in the RFC, in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::SynSent => "syn-sent",
            Self::SynReceived => "syn-received",
            Self::Established => "established",
            Self::FinWait1 => "fin-wait-1",
            Self::FinWait2 => "fin-wait-2",
            Self::CloseWait => "close-wait",
            Self::Closing => "closing",
            Self::LastAck => "last-ack",
        }
    }
}

/// What a service says of one TCP connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Connection {
    /// The service's end.
    pub local: SocketAddr,
    /// The peer's end.
    pub remote: SocketAddr,
    /// How far it has come.
    pub state: State,
    /// The MAC address to which its segments go.
    pub next_hop: [u8; 6],
    /// The number of the link by which they leave.
    pub link: u8,
    /// The oldest sequence number that the peer has not acknowledged.
    pub snd_una: u32,
    /// The sequence number after the highest that has been sent.
    pub snd_nxt: u32,
    /// The sequence number that is expected of the peer.
    pub rcv_nxt: u32,
    /// The smoothed round-trip time, once measured. It is stored in microseconds, up to 16 s.
    pub rtt: Option<Duration>,
    /// Bytes that were written and are not yet acknowledged.
    pub unacknowledged: u32,
    /// Bytes that have arrived and are not yet read.
    pub unread: u32,
    /// The mean deviation of the round-trip time. It is stored as `rtt` is.
    pub rtt_variance: Duration,
    /// The bytes that the peer has room for.
    pub snd_wnd: u32,
    /// The bytes that the peer has been offered room for.
    pub rcv_wnd: u32,
    /// The congestion window, in bytes.
    pub cwnd: u32,
    /// The most data in one of its segments.
    pub mss: u16,
    /// The packets of data that it has sent again.
    pub retransmissions: u32,
    /// Whether it waits for the service to accept it.
    pub is_unaccepted: bool,
}

impl Connection {
    /// A connection whose other fields are zero.
    #[inline]
    pub fn new(local: SocketAddr, remote: SocketAddr, state: State) -> Self {
        Self {
            local,
            remote,
            state,
            next_hop: [0; 6],
            link: 0,
            snd_una: 0,
            snd_nxt: 0,
            rcv_nxt: 0,
            rtt: None,
            unacknowledged: 0,
            unread: 0,
            rtt_variance: Duration::ZERO,
            snd_wnd: 0,
            rcv_wnd: 0,
            cwnd: 0,
            mss: 0,
            retransmissions: 0,
            is_unaccepted: false,
        }
    }

    #[inline]
    pub(super) fn encode(&self) -> Row {
        let micros = |rtt: Duration| u32::try_from(rtt.as_micros()).unwrap_or(MAX_RTT);
        let rtt = self.rtt.map_or(0, |rtt| micros(rtt).clamp(1, MAX_RTT));
        let ports = u32::from(self.local.port()) | u32::from(self.remote.port()) << 16;
        let mut path = [0; 8];
        path[..6].copy_from_slice(&self.next_hop);
        path[6..].copy_from_slice(&self.mss.to_ne_bytes());
        let (local, remote) = (to_words(self.local.ip()), to_words(self.remote.ip()));
        [
            join(self.state as u32 | rtt << 8, ports),
            join(self.snd_una, self.snd_nxt),
            join(self.rcv_nxt, self.unread),
            join(self.unacknowledged, self.retransmissions),
            u64::from_ne_bytes(path),
            local[0],
            local[1],
            remote[0],
            remote[1],
            join(self.snd_wnd, self.rcv_wnd),
            join(self.cwnd, micros(self.rtt_variance).min(MAX_RTT)),
            u64::from(self.link) | if self.is_unaccepted { UNACCEPTED } else { 0 },
        ]
    }

    /// The connection in `row`, unless it is free or makes no sense.
    #[expect(clippy::cast_possible_truncation, reason = "each cast picks a field")]
    pub(super) fn decode(row: Row) -> Option<Self> {
        let (head, ports) = split(row[0]);
        let is_its = |state: &State| *state as u8 == head as u8;
        let state = State::ALL.into_iter().find(is_its)?;
        let local = SocketAddr::new(from_words([row[5], row[6]]), ports as u16);
        let remote = SocketAddr::new(from_words([row[7], row[8]]), (ports >> 16) as u16);
        let (snd_una, snd_nxt) = split(row[1]);
        let (rcv_nxt, unread) = split(row[2]);
        let (unacknowledged, retransmissions) = split(row[3]);
        let [next_hop @ .., mss_0, mss_1] = row[4].to_ne_bytes();
        let (snd_wnd, rcv_wnd) = split(row[9]);
        let (cwnd, rtt_variance) = split(row[10]);
        let rtt = u64::from(head >> 8);
        (local.is_ipv4() == remote.is_ipv4()).then(|| Self {
            local,
            remote,
            state,
            next_hop,
            link: row[11] as u8,
            snd_una,
            snd_nxt,
            rcv_nxt,
            rtt: (rtt != 0).then(|| Duration::from_micros(rtt)),
            unacknowledged,
            unread,
            rtt_variance: Duration::from_micros(rtt_variance.into()),
            snd_wnd,
            rcv_wnd,
            cwnd,
            mss: u16::from_ne_bytes([mss_0, mss_1]),
            retransmissions,
            is_unaccepted: row[11] & UNACCEPTED != 0,
        })
    }
}

#[inline]
fn join(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

#[expect(clippy::cast_possible_truncation, reason = "it picks the low half")]
fn split(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

/// Words that lie in memory as the address does on the wire. IPv4 is mapped into IPv6.
#[inline]
fn to_words(address: IpAddr) -> [u64; 2] {
    let octets = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    };
    let (halves, _) = octets.as_chunks();
    [halves[0], halves[1]].map(u64::from_ne_bytes)
}

fn from_words(words: [u64; 2]) -> IpAddr {
    let mut octets = [0; 16];
    octets.copy_from_slice(words.map(u64::to_ne_bytes).as_flattened());
    Ipv6Addr::from(octets).to_canonical()
}
