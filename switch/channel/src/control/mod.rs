//! The control protocol: one JSON object per packet on a `SOCK_SEQPACKET` Unix socket.
//!
//! A client opens with [`Request::Negotiate`] and gets one [`Reply`] for each request, in order.
//! [`Reply::Network`] may also arrive unasked. Hanging up frees all that the client held.

mod client;
mod message;
mod network;
pub mod routing;
pub mod transport;

use std::path::PathBuf;

pub use client::{Client, Error};
pub use message::{Code, Feature, MAX_RULES, Refusal, Reply, Request, Rule, Shard, VERSION};
pub use network::{Link, MAX_ROUTES, Network, Route};

/// Where the control socket is, unless something says otherwise.
pub const DEFAULT_SOCKET: &str = "/run/usnetd/control";
/// The environment variable that names another control socket.
pub const SOCKET_VARIABLE: &str = "USNET_SOCKET";

/// The control socket that the environment asks for.
pub fn socket_path() -> PathBuf {
    let chosen = std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty());
    chosen.map_or_else(|| DEFAULT_SOCKET.into(), PathBuf::from)
}
