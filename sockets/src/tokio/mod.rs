//! Sockets for [Tokio](::tokio), laid out as in [`tokio::net`].
//!
//! ```no_run
//! # async fn serve() -> std::io::Result<()> {
//! use usnet_sockets::tokio::TcpListener;
//!
//! let listener = TcpListener::bind("[::]:8080").await?;
//! let (stream, peer) = listener.accept().await?;
//! # Ok(()) }
//! ```
//!
//! Every future here may be dropped at any point: one that has not finished has taken and sent
//! nothing. Every call counts against the task's [budget](::tokio::task::coop), so a busy socket
//! cannot starve others.
//!
//! While a runtime has sockets, one task on it drives the stack. While traffic is dense, what the
//! other tasks write between two of its turns is sent together. `bind` and `connect` use the global
//! [`Stack`](crate::Stack). For another, convert its sockets with `from_std`.

#[cfg(feature = "axum")]
mod axum;
mod buf;
#[cfg(feature = "hyper")]
mod connector;
mod listener;
mod lookup;
mod options;
mod pollers;
#[cfg(feature = "quinn")]
mod quinn;
mod reactor;
mod registration;
mod socket;
mod stream;
pub mod tcp;
#[cfg(feature = "tonic")]
mod tonic;
mod udp;

#[cfg(feature = "hyper")]
pub use connector::HttpConnector;
pub use listener::TcpListener;
pub use lookup::{ToSocketAddrs, lookup_host};
pub use socket::TcpSocket;
pub use stream::TcpStream;
pub use udp::UdpSocket;
