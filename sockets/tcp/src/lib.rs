//! Many TCP connections, with no I/O and no clock.
//!
//! [`Tcp`] is all the TCP of one network stack. Its owner calls, in a loop:
//!
//! 1. [`Tcp::receive`] for each segment of a batch;
//! 2. [`Tcp::next_event`] until it is dry, and the socket calls that the events invite;
//! 3. [`Tcp::transmit`], which runs the timers and is the only call that sends;
//! 4. sleep, until a packet arrives or [`Tcp::deadline`] passes.
//!
//! Times are durations since any fixed origin. Socket calls give the results that Linux gives.
//!
//! # Inside
//!
//! `state` has the states of RFC 9293, and `connection` the events that move between them: a
//! segment (`input`), a call, a timer, a turn on the link. It joins two halves. `receiver` keeps the
//! peer's data and decides on windows and acknowledgements; `sender` keeps ours, with congestion
//! control and loss recovery. `stack` finds the connection for a segment, a timer or a call.

mod buffers;
mod connection;
mod counters;
mod error;
mod handshake;
mod link;
pub mod proxying;
mod queue;
mod receiver;
mod segment;
mod sender;
mod seq;
mod settings;
mod stack;
mod state;
mod time;
mod time_wait;
mod timestamps;
mod unaccepted;
mod wheel;

#[cfg(test)]
mod tests;

pub use counters::Counters;
pub use error::{Error, IcmpError};
pub use link::{Blocked, Flow, Link, Packet};
pub use settings::{Config, Ecn, Keepalive, Options};
pub use stack::{Change, ConnectionId, Event, ListenerId, State, Status, Tcp};
pub use state::TcpState;
pub use unaccepted::Unaccepted;
