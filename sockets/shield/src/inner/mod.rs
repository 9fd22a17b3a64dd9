//! The inner leg: as much of TCP as a path needs that is short, rarely loses and is not shared.
//!
//! It has no queues. [`Sender`] sends from the wire leg's receive queue, and [`Receiver`] writes to
//! its send queue. Neither says anything on its own authority that only the peer can know.

mod receiver;
mod sender;

pub(crate) use self::receiver::{Receiver, WINDOW_SHIFT};
pub(crate) use self::sender::{Burst, Sender};
