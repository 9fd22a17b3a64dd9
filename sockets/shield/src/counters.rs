//! Statistics.

/// Why a frame was dropped. What a connection on the wire drops is in [`usnet_tcp::Counters`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// It is neither TCP between two hosts nor an ICMP error about that.
    Malformed,
    /// Its checksum is wrong.
    BadChecksum,
    /// The peer's segment belongs to no connection.
    UnknownFromWire,
    /// The kernel's segment belongs to no connection.
    UnknownFromKernel,
    /// The kernel's segment does not fit the state or the numbers of its connection.
    Unacceptable,
    /// A SYN was repeated too soon, or its flow's last connection is still delivering data.
    EarlySyn,
    /// A SYN has a TCP-MD5 or TCP-AO signature, which no proxy can pass on.
    SignedSyn,
    /// The limit on connections is reached.
    TooManyConnections,
    /// There was no memory for the kernel's data.
    OutOfMemory,
    /// An ICMP error says nothing that we act on.
    IcmpIgnored,
    /// A reset or an error of ours found too many others waiting for their leg.
    ReplyOverflow,
}

/// In the order of [`Reason`].
const REASONS: [&str; 11] = [
    "bad_frame",
    "bad_checksum",
    "unknown_from_wire",
    "unknown_from_kernel",
    "inner_unacceptable",
    "early_syn",
    "signed_syn",
    "too_many_connections",
    "inner_out_of_memory",
    "inner_icmp_ignored",
    "reply_overflow",
];

/// Totals since the proxy was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Connections that a peer opened and the kernel accepted.
    pub incoming: u64,
    /// Connections that the kernel opened and a peer accepted.
    pub outgoing: u64,
    /// SYNs that the kernel refused, or that we refused in its place during a flood.
    pub refused: u64,
    /// Frames of data sent to the kernel again.
    pub inner_retransmissions: u64,
    /// Segments of the kernel's that came behind a lost one.
    pub inner_out_of_order: u64,
    /// Connections ended because the kernel did not answer.
    pub inner_timeouts: u64,
    drops: [u64; REASONS.len()],
}

impl Counters {
    /// How many frames were dropped for `reason`.
    pub fn dropped(&self, reason: Reason) -> u64 {
        self.drops[reason as usize]
    }

    /// The drops by the names of their reasons, always in the same order.
    pub fn drops(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        REASONS.into_iter().zip(self.drops)
    }

    /// The other totals by name, always in the same order.
    pub fn events(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        [
            ("incoming", self.incoming),
            ("outgoing", self.outgoing),
            ("refused", self.refused),
            ("inner_retransmissions", self.inner_retransmissions),
            ("inner_out_of_order", self.inner_out_of_order),
            ("inner_timeouts", self.inner_timeouts),
        ]
        .into_iter()
    }

    pub(crate) fn count(&mut self, reason: Reason) {
        self.drops[reason as usize] += 1;
    }
}
