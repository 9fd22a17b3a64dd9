//! Settings of a stack and of a connection.

use std::time::Duration;

use crate::segment::{ECN_MASK, IpFields};
use crate::time::{MILLISECOND, Micros};

const MIN_BUFFER: u32 = 4 << 10;
const MAX_BUFFER: u32 = 64 << 20;

/// The settings of a whole stack.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    pub(crate) secret: [u8; 16],
    /// How long a reader that keeps up may leave data unread. On a shorter path the window must
    /// cover this rather than the round trip.
    pub(crate) reader_delay: Micros,
    /// The link's MTU.
    pub mtu: u16,
    /// The longest IP packet of a large send, which the link cuts into segments. 0 turns them off.
    pub max_packet_len: u16,
    /// The most unread data that a connection's window may grow to allow, from 4 KiB to 64 MiB.
    pub receive_buffer: usize,
    /// The most written data that a connection may grow to hold, from 4 KiB to 64 MiB.
    pub send_buffer: usize,
    /// The most memory that the data of all connections may take, beyond 4 KiB for each queue.
    /// From three quarters of it on, windows and send buffers shrink, and closed connections that
    /// are slow to deliver their data are reset.
    pub memory_limit: usize,
    /// The most connections at once, half-open and closing ones included.
    pub max_connections: usize,
    /// Whether to offer and accept timestamps (RFC 7323).
    pub timestamps: bool,
    /// When to use Explicit Congestion Notification. Anything but [`Ecn::Off`] needs segments to
    /// come through [`Tcp::receive_with_tos`](crate::Tcp::receive_with_tos).
    pub ecn: Ecn,
}

/// Which connections use Explicit Congestion Notification (RFC 3168).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ecn {
    /// None.
    Off,
    /// Those whose peer asks for it, as on Linux by default.
    Accept,
    /// Those too that we open, if the peer agrees.
    Request,
}

impl Config {
    /// The defaults. `secret` keys sequence numbers and SYN cookies, and must be random.
    pub fn new(secret: [u8; 16]) -> Self {
        Self {
            secret,
            reader_delay: 250,
            mtu: 1500,
            max_packet_len: 65_000,
            receive_buffer: 4 << 20,
            send_buffer: 4 << 20,
            memory_limit: 1 << 30,
            max_connections: 1 << 20,
            timestamps: true,
            ecn: Ecn::Off,
        }
    }

    /// The defaults for a [proxy](crate::proxying), whose data stays unread until the other leg has
    /// acknowledged it, and so needs larger windows on a short path.
    pub fn for_proxy(secret: [u8; 16]) -> Self {
        Self {
            reader_delay: MILLISECOND,
            ..Self::new(secret)
        }
    }

    pub(crate) fn clamped(mut self) -> Self {
        for size in [&mut self.receive_buffer, &mut self.send_buffer] {
            *size = (*size).clamp(MIN_BUFFER as usize, MAX_BUFFER as usize);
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
    /// The TOS or traffic class byte of outgoing packets: the DSCP, shifted left by two. The two
    /// low bits belong to ECN, and are ignored.
    pub tos: u8,
    /// Fixes how much unread data the window allows, from 4 KiB to 64 MiB. Otherwise that is tuned.
    pub receive_buffer: Option<u32>,
    /// Fixes how much written data may wait, from 4 KiB to 64 MiB. Otherwise that is tuned.
    pub send_buffer: Option<u32>,
}

impl Options {
    pub(crate) fn ip_fields(&self) -> IpFields {
        IpFields {
            ttl: self.ttl,
            tos: self.tos & !ECN_MASK,
        }
    }

    pub(crate) fn fixed_receive_buffer(&self) -> Option<u32> {
        (self.receive_buffer).map(|size| size.clamp(MIN_BUFFER, MAX_BUFFER))
    }

    pub(crate) fn fixed_send_buffer(&self) -> Option<u32> {
        (self.send_buffer).map(|size| size.clamp(MIN_BUFFER, MAX_BUFFER))
    }
}

/// [`Options`] as a connection keeps them: those that few connections set take no room in the rest.
pub(crate) struct CompactOptions {
    pub(crate) nodelay: bool,
    ttl: u8,
    tos: u8,
    all: Option<Box<Options>>,
}

impl CompactOptions {
    pub(crate) fn new(options: Options) -> Self {
        let Options {
            nodelay, ttl, tos, ..
        } = options;
        let mut compact = Self {
            nodelay,
            ttl,
            tos,
            all: None,
        };
        if compact.get() != options {
            compact.all = Some(Box::new(options));
        }
        compact
    }

    pub(crate) fn get(&self) -> Options {
        let Self {
            nodelay, ttl, tos, ..
        } = *self;
        let common = Options {
            nodelay,
            ttl,
            tos,
            ..Options::default()
        };
        self.all.as_deref().copied().unwrap_or(common)
    }

    pub(crate) fn ip_fields(&self) -> IpFields {
        IpFields {
            ttl: self.ttl,
            tos: self.tos & !ECN_MASK,
        }
    }

    pub(crate) fn keepalive(&self) -> Option<Keepalive> {
        self.all.as_ref()?.keepalive
    }

    pub(crate) fn user_timeout(&self) -> Option<Duration> {
        self.all.as_ref()?.user_timeout
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            nodelay: false,
            ttl: 64,
            keepalive: None,
            user_timeout: None,
            linger: None,
            tos: 0,
            receive_buffer: None,
            send_buffer: None,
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
