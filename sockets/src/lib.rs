//! TCP and UDP sockets with the API of [`std::net`], served in userspace through usnetd.
//!
//! A service changes only its import:
//!
//! ```no_run
//! use std::io::Write;
//! use usnet_sockets::TcpListener;
//!
//! for stream in TcpListener::bind("[::]:8080")?.incoming() {
//!     stream?.write_all(b"no kernel code has seen your packets\n")?;
//! }
//! # std::io::Result::Ok(())
//! ```
//!
//! Remote traffic goes through a shared-memory channel to the daemon, and is handled by safe Rust
//! in this process. Traffic within the host goes through the kernel's loopback as before.
//!
//! These calls use one global stack, which the `USNET_*` environment variables set up. [`Stack`]
//! makes others. `docs/sockets.md` lists the variables and the few differences from `std::net`.

mod address;
mod blocking;
mod builder;
mod counters;
mod device;
#[cfg(feature = "dns")]
mod dns;
mod engine;
mod error;
mod family;
#[cfg(any(feature = "mio", feature = "tokio"))]
mod forward;
mod ip;
mod kernel;
#[cfg(feature = "mio")]
pub mod mio;
mod resolve;
mod runtime;
mod settings;
mod stack;
mod tcp;
#[cfg(feature = "tokio")]
pub mod tokio;
mod udp;
mod way;

/// The library's own sockets. They are also at the root, unless the `host` feature puts std's there.
pub mod userspace {
    pub use crate::address::ToSocketAddrs;
    pub use crate::tcp::{Incoming, TcpListener, TcpStream};
    pub use crate::udp::UdpSocket;
}

pub use std::net::{
    AddrParseError, IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, SocketAddrV4, SocketAddrV6,
};
#[cfg(feature = "host")]
pub use std::net::{Incoming, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};

pub use builder::StackBuilder;
// Under the name `Error`, it would clash with `std::io::*` where both are imported whole.
pub use error::Error as StackError;
pub use ipnet::IpNet;
pub use stack::Stack;
pub use udp::{Batch, Datagram, Ecn, RecvInfo, Transmit};
#[cfg(not(feature = "host"))]
#[doc(inline)]
pub use userspace::*;
pub use usnet_tcp::{Counters as TcpCounters, Keepalive};

/// A number that no peer can predict: a keyed hash, under a key that differs each time.
fn random() -> u32 {
    use std::hash::{BuildHasher, RandomState};
    (RandomState::new().hash_one(()) >> 32) as u32
}

#[cfg(all(test, feature = "host"))]
mod tests {
    #[test]
    fn the_host_feature_gives_stds_sockets() -> std::io::Result<()> {
        let listener: std::net::TcpListener = crate::TcpListener::bind("127.0.0.1:0")?;
        let stream: std::net::TcpStream = crate::TcpStream::connect(listener.local_addr()?)?;
        let _: std::net::UdpSocket = crate::UdpSocket::bind("127.0.0.1:0")?;
        assert_eq!(listener.accept()?.1, stream.local_addr()?);
        Ok(())
    }
}
