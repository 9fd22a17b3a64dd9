//! TCP listeners and streams.

mod kernel;
mod listener;
#[cfg(any(feature = "mio", feature = "tokio"))]
pub(crate) mod nonblocking;
mod options;
mod own;
mod stream;
#[cfg(feature = "tokio")]
mod unconnected;

use std::io;

use rustix::io::Errno;

pub use listener::{Incoming, TcpListener};
#[cfg(feature = "tokio")]
pub(crate) use own::BATCHES;
pub use stream::TcpStream;
#[cfg(feature = "tokio")]
pub(crate) use unconnected::Unconnected;

pub(crate) const DEFAULT_BACKLOG: u32 = 1024;

/// A time to live, as Linux reads it.
fn parse_ttl(ttl: u32) -> io::Result<u8> {
    match u8::try_from(ttl) {
        Ok(ttl @ 1..) => Ok(ttl),
        _ if ttl == u32::MAX => Ok(crate::ip::DEFAULT_TTL),
        _ => Err(Errno::INVAL.into()),
    }
}
