//! Sockets for a mio event loop, laid out as in that crate.
//!
//! A program imports from here what it imported from there:
//!
//! ```no_run
//! use usnet_sockets::mio::net::TcpListener;
//! use usnet_sockets::mio::{Events, Interest, Poll, Token};
//!
//! let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(256));
//! let mut listener = TcpListener::bind("[::]:8080".parse().unwrap())?;
//! poll.registry().register(&mut listener, Token(0), Interest::READABLE)?;
//! poll.poll(&mut events, None)?;
//! # std::io::Result::Ok(())
//! ```
//!
//! This module's [`Poll`] takes any [`Source`](event::Source), and drives the stack itself, so its
//! sockets' events cost no system call. The sockets also work in mio's own `Poll`, more slowly:
//! there each signals through a pair of Unix sockets, from the stack's background thread.

pub mod event;
pub mod net;
mod poll;
mod queue;
mod registration;
mod stand_in;

pub use ::mio::{Interest, Registry, Token, Waker, unix};
pub use event::Events;
pub use poll::Poll;
