//! Statistics.

/// Totals since the stack was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Segments dropped because they could not be parsed.
    pub malformed: u64,
    /// Segments dropped because no connection or listener wanted them.
    pub no_connection: u64,
    /// Segments dropped for their sequence number, acknowledgement number, timestamp or flags.
    pub unacceptable: u64,
    /// Handshake segments dropped because the listener's queue was full.
    pub backlog_full: u64,
    /// Segments dropped for want of a buffer, or at the limit on connections.
    pub out_of_memory: u64,
    /// Segments that arrived while buffers were kept small by the memory limit.
    pub memory_pressure: u64,
    /// Connections whose data out of order was dropped at the memory limit.
    pub reassemblies_dropped: u64,
    /// Closed connections reset at the memory limit, with data undelivered.
    pub orphans_reset: u64,
    /// Connections that failed while written data was still unacknowledged.
    pub undelivered: u64,
    /// Resets and other replies dropped because the link could not take them.
    pub replies_dropped: u64,
    /// ICMP errors dropped because they quoted nothing that is in flight.
    pub icmp_ignored: u64,
    /// SYNs answered with a cookie.
    pub cookies_sent: u64,
    /// Connections opened from a cookie.
    pub cookies_accepted: u64,
    /// Packets of data sent again.
    pub retransmissions: u64,
    /// Probes for a lost tail.
    pub loss_probes: u64,
    /// Retransmission timeouts.
    pub timeouts: u64,
    /// Reductions of a congestion window that proved needless, and were taken back.
    pub reductions_undone: u64,
    /// Reductions of a congestion window because the peer echoed a router's mark.
    pub congestion_echoes: u64,
    /// Connections ended by a panic in their own processing.
    pub panics: u64,
}
