//! Ends the kernel's TCP connections on the wire, and opens them again towards the kernel.
//!
//! Each connection becomes a *splice* of two legs with the same addresses and ports. The *wire leg*
//! faces the peer, and is a connection of `usnet-tcp`. The *inner leg* faces the kernel, and is a
//! small state machine on that connection's queues. Of what the peer sends, only data crosses over.
//!
//! [`Proxy`] does no I/O and reads no clock. Its owner calls, in a loop:
//!
//! 1. [`Proxy::receive_from_wire`] and [`Proxy::receive_from_kernel`] for each frame of a batch;
//! 2. [`Proxy::poll`], which runs the timers and is the only call that sends;
//! 3. sleep, until a frame arrives or the time that `poll` returned has come.
//!
//! [`process`] is that owner, as `usnetd` runs it.
//!
//! # Inside
//!
//! `segment` has the fixed form of inner frames, and `inner` the two halves of the inner leg.
//! `splice` joins the legs, from the first SYN to the last reset. `admission` bounds the handshakes
//! that the kernel sees, and `proxy` finds the splice for a frame or a timer.

#![forbid(unsafe_code)]

mod admission;
mod counters;
mod inner;
mod legs;
pub mod process;
mod proxy;
mod segment;
mod settings;
mod splice;
#[cfg(test)]
mod tests;
mod time;

pub use counters::{Counters, Reason};
pub use legs::{Full, Hop, Leg, Legs};
pub use proxy::Proxy;
pub use settings::Settings;
pub use splice::{Numbers, Summary};
