//! Statistics.

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Totals since the stack was made.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counters {
            /// Each total with the name of its field, always in the same order.
            pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }
        }
    };
}

counters! {
    /// Connections that the owner has asked for.
    connects,
    /// Connections whose handshake a listener has completed.
    accepts,
    /// Connections that the peer has reset.
    resets_received,
    /// Segments dropped because they could not be parsed.
    malformed,
    /// Segments dropped because no connection or listener wanted them.
    no_connection,
    /// Segments dropped for their sequence number, acknowledgement number, timestamp or flags.
    unacceptable,
    /// Handshake segments dropped because the listener's queue was full.
    backlog_full,
    /// Segments dropped for want of a buffer, or at the limit on connections.
    out_of_memory,
    /// Segments that arrived while buffers were kept small by the memory limit.
    memory_pressure,
    /// Connections whose data out of order was dropped at the memory limit.
    reassemblies_dropped,
    /// Closed connections reset at the memory limit, with data undelivered.
    orphans_reset,
    /// Connections that failed while written data was still unacknowledged.
    undelivered,
    /// Resets and other replies dropped because the link could not take them.
    replies_dropped,
    /// ICMP errors dropped because they quoted nothing that is in flight.
    icmp_ignored,
    /// SYNs answered with a cookie.
    cookies_sent,
    /// Connections opened from a cookie.
    cookies_accepted,
    /// Packets of data sent again.
    retransmissions,
    /// Probes for a lost tail.
    loss_probes,
    /// Retransmission timeouts.
    timeouts,
    /// Reductions of a congestion window that proved needless, and were taken back.
    reductions_undone,
    /// Reductions of a congestion window because the peer echoed a router's mark.
    congestion_echoes,
    /// Connections ended by a panic in their own processing.
    panics,
}
