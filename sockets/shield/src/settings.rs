//! The limits of a proxy.

/// The limits of one [`Proxy`](crate::Proxy).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The most memory that the data of all connections may take, beyond 4 KiB for each direction
    /// of each. From three quarters of it on, windows shrink on both legs.
    pub memory_limit: usize,
    /// The most connections at once, opening and closing ones included.
    pub max_connections: usize,
    /// How many handshakes the kernel may see on one port whose peer has yet to prove its address.
    /// Further SYNs get cookies.
    pub unproven_per_port: u32,
    /// The same for all ports together.
    pub unproven: u32,
    /// The longest IP packet of a large send on the wire. 0 turns them off.
    pub max_packet_len: u16,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            memory_limit: 512 << 20,
            max_connections: 1 << 17,
            unproven_per_port: 64,
            unproven: 1024,
            max_packet_len: 65_000,
        }
    }
}
