//! Work left to the card on transmit, and the context descriptor that describes it.

/// Shorter segments would let one packet keep the port busy with a thousand frames.
const SHORTEST_SEGMENT: u16 = 64;
/// Ethernet, IP and TCP headers together.
const LONGEST_SEGMENTED_HEADERS: usize = 240;

// The second word of a context descriptor.
const CONTEXT: u64 = 2 << 20 | 1 << 29;
const CONTEXT_IPV4: u64 = 1 << 10;
const CONTEXT_TCP: u64 = 1 << 11;
const CONTEXT_NO_TRANSPORT: u64 = 3 << 11;
/// Chooses the other of a queue's two contexts, in a data descriptor too.
pub(super) const SECOND_CONTEXT: u64 = 1 << 36;

/// A context that tells nothing but the length of an untagged Ethernet header.
pub(super) const PLAIN_CONTEXT: [u64; 2] =
    [14 << 9, CONTEXT | CONTEXT_NO_TRANSPORT | SECOND_CONTEXT];

// The second word of a data descriptor.
const SEGMENT: u64 = 1 << 31;
pub(super) const CHECK_CONTEXT: u64 = 1 << 39;
const IP_CHECKSUM: u64 = 1 << 40;
const TRANSPORT_CHECKSUM: u64 = 1 << 41;

/// The version of a frame's IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpVersion {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

/// What the card is to do for the transport layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Finish the UDP checksum. The field must hold the pseudo-header's sum, not inverted.
    Udp,
    /// Finish the TCP checksum, likewise.
    Tcp,
    /// Cut the frame into TCP segments. The pseudo-header's sum must leave out the length, and the
    /// IPv4 header checksum must be zero.
    TcpSegments {
        /// The TCP header with its options.
        header_len: u8,
        /// The payload of each segment but the last: at least 64.
        segment_size: u16,
    },
}

/// A request for checksum or segmentation offload. All headers must be in the first page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TxOffload {
    /// Where the IP header starts: 14, or 18 behind a VLAN tag.
    pub ethernet_len: u8,
    /// The IP header with its options or extensions.
    pub ip_len: u16,
    /// Its version.
    pub ip: IpVersion,
    /// The work.
    pub transport: Transport,
}

/// How a frame is described to the card.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub(super) context: Option<[u64; 2]>,
    /// Bits for the second word of each data descriptor.
    pub(super) flags: u64,
    /// What the card counts as payload: the whole frame, unless it segments.
    pub(super) payload_len: usize,
    /// The longest frame that results.
    pub(super) wire_len: usize,
}

impl Plan {
    pub(super) fn plain(frame_len: usize) -> Self {
        Self {
            context: None,
            flags: 0,
            payload_len: frame_len,
            wire_len: frame_len,
        }
    }
}

impl TxOffload {
    /// Whether the card can do this for a frame of `frame_len` bytes. If not, sending it is refused.
    pub fn is_possible(self, frame_len: usize) -> bool {
        self.plan(frame_len, frame_len).is_some()
    }

    pub(super) fn is_segmented(self) -> bool {
        matches!(self.transport, Transport::TcpSegments { .. })
    }

    /// `None` for a request that does not fit its frame, which could hang the queue.
    pub(super) fn plan(self, first_page_len: usize, frame_len: usize) -> Option<Plan> {
        let (shortest_ip, ip_kind, ip_checksum) = match self.ip {
            IpVersion::V4 => (20, CONTEXT_IPV4, IP_CHECKSUM),
            IpVersion::V6 => (40, 0, 0),
        };
        let (transport_len, transport_kind) = match self.transport {
            Transport::Udp => (8, 0),
            Transport::Tcp => (20, CONTEXT_TCP),
            Transport::TcpSegments { header_len, .. } => (header_len, CONTEXT_TCP),
        };
        let headers =
            usize::from(self.ethernet_len) + usize::from(self.ip_len) + usize::from(transport_len);
        if !(14..128).contains(&self.ethernet_len)
            || !(shortest_ip..512).contains(&self.ip_len)
            || headers > first_page_len
        {
            return None;
        }

        let lengths = u64::from(self.ip_len) | u64::from(self.ethernet_len) << 9;
        let kind = CONTEXT | ip_kind | transport_kind;
        let Transport::TcpSegments { segment_size, .. } = self.transport else {
            return Some(Plan {
                context: Some([lengths, kind]),
                flags: TRANSPORT_CHECKSUM,
                ..Plan::plain(frame_len)
            });
        };
        let sizes = u64::from(transport_len) << 40 | u64::from(segment_size) << 48;
        let is_sound = (20..=60).contains(&transport_len)
            && segment_size >= SHORTEST_SEGMENT
            && headers <= LONGEST_SEGMENTED_HEADERS
            && (headers + 1..1 << 18).contains(&frame_len);
        is_sound.then(|| Plan {
            context: Some([lengths, kind | sizes]),
            flags: SEGMENT | TRANSPORT_CHECKSUM | ip_checksum,
            payload_len: frame_len - headers,
            wire_len: frame_len.min(headers + usize::from(segment_size)),
        })
    }
}
