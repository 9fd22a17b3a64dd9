//! Settings of a stack and of a connection.

use std::time::Duration;

/// The settings of a whole stack.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    pub(crate) secret: [u8; 16],
    /// The link's MTU.
    pub mtu: u16,
    /// The longest IP packet of a large send, which the link cuts into segments. 0 turns them off.
    pub max_packet_len: u16,
    /// The most unread data that a connection's window may grow to allow, from 4 KiB to 64 MiB.
    pub receive_buffer: usize,
    /// The most written data that a connection may grow to hold, from 4 KiB to 64 MiB.
    pub send_buffer: usize,
    /// Once all queues together take this much, windows and send buffers return to their first
    /// size, and closed connections that are slow to deliver their data are reset.
    pub memory_limit: usize,
    /// The most connections at once, half-open and closing ones included.
    pub max_connections: usize,
}

impl Config {
    /// The defaults. `secret` keys sequence numbers and SYN cookies, and must be random.
    pub fn new(secret: [u8; 16]) -> Self {
        Self {
            secret,
            mtu: 1500,
            max_packet_len: 65_000,
            receive_buffer: 4 << 20,
            send_buffer: 4 << 20,
            memory_limit: 1 << 30,
            max_connections: 1 << 20,
        }
    }

    pub(crate) fn clamped(mut self) -> Self {
        for size in [&mut self.receive_buffer, &mut self.send_buffer] {
            *size = (*size).clamp(4 << 10, 64 << 20);
        }
        self
    }
}

/// The socket options of a connection. The defaults are Linux's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Sends small writes at once, even while an earlier one is unacknowledged.
    pub nodelay: bool,
    /// The time to live, or hop limit, of outgoing packets.
    pub ttl: u8,
    /// Probes a silent peer.
    pub keepalive: Option<Keepalive>,
    /// How long the handshake, written data or keepalive probes may go unacknowledged.
    pub user_timeout: Option<Duration>,
    /// Zero makes closing reset the connection. Any other wait is up to the caller of `close`.
    pub linger: Option<Duration>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            nodelay: false,
            ttl: 64,
            keepalive: None,
            user_timeout: None,
            linger: None,
        }
    }
}

/// When to probe a silent peer, and when to give it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keepalive {
    /// The silence before the first probe.
    pub idle: Duration,
    /// The time between probes.
    pub interval: Duration,
    /// How many may go unanswered.
    pub probes: u32,
}

impl Default for Keepalive {
    fn default() -> Self {
        Self {
            idle: Duration::from_secs(7200),
            interval: Duration::from_secs(75),
            probes: 9,
        }
    }
}
