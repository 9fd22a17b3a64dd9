//! What a daemon and the shield say on the socket that joins them: one JSON message a packet.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

/// A daemon adopts only a shield of its own version, and replaces any other.
///
/// It covers these messages, the fixed form, and the hash by which the switch picks a thread.
pub const VERSION: u32 = 1;
/// The most threads, so that the descriptors of their legs fit one message.
pub const MAX_THREADS: usize = 32;

/// From the daemon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Order {
    /// Comes with the daemon's log, and then for each thread the control connections of its wire
    /// leg and its inner leg. The answer is [`Report::Attached`].
    Attach,
    /// The switch now takes those clients for the shield. It comes with a file that lists
    /// [`Leftover`]s in JSON. The answer is [`Report::Alive`].
    Begin,
    /// The answer is [`Report::Alive`].
    Check,
}

/// From the shield.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Report {
    /// Opens the conversation, in every version.
    Hello {
        /// The shield's [`VERSION`].
        version: u32,
        /// How many threads it has.
        threads: usize,
        /// Its process.
        pid: u32,
        /// The file that it runs.
        binary: Option<Binary>,
    },
    /// Every leg has its channel, and has published its connections.
    Attached,
    /// Every thread has taken a turn since the order came.
    Alive,
}

/// Tells a program's file from the one that an upgrade puts in its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binary {
    device: u64,
    inode: u64,
}

impl Binary {
    /// The one that this process runs.
    pub fn current() -> Option<Self> {
        let file = std::fs::metadata("/proc/self/exe").ok()?;
        Some(Self {
            device: file.dev(),
            inode: file.ino(),
        })
    }
}

/// An end of a connection that is older than the shield, and so cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Leftover {
    /// A socket of the kernel's.
    Socket {
        /// Its own address.
        local: SocketAddr,
        /// Its peer's.
        remote: SocketAddr,
    },
    /// A peer of a shield that has died. Its reset may have been lost, or have missed its number.
    Peer {
        /// The kernel's address.
        local: SocketAddr,
        /// Its own.
        remote: SocketAddr,
        /// The number of the link that leads to it.
        link: u8,
        /// The MAC address that does.
        next_hop: [u8; 6],
        /// The oldest sequence number that it had not acknowledged.
        snd_una: u32,
    },
}
