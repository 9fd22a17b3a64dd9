//! Many TCP connections on smoltcp, with no I/O and no clock.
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
//! A smoltcp socket (`engine`) runs a connection's state machine and reassembles what arrives out of
//! order. `receiver` guards it, spares it data that simply comes next, and decides on windows and
//! acknowledgements. smoltcp can resend only its oldest segment or everything, so written data
//! stays outside it, in `sender`, with congestion control and loss recovery. `connection` joins the
//! two halves, and `stack` finds the connection for a segment, a timer or a call.

mod buffers;
mod connection;
mod counters;
mod engine;
mod error;
mod handshake;
mod link;
mod queue;
mod receiver;
mod segment;
mod sender;
mod seq;
mod settings;
mod stack;
mod time;
mod time_wait;
mod wheel;

#[cfg(test)]
mod tests;

pub use counters::Counters;
pub use error::{Error, IcmpError};
pub use link::{Blocked, Flow, Link, Packet};
pub use settings::{Config, Keepalive, Options};
pub use stack::{ConnectionId, Event, ListenerId, State, Tcp};
