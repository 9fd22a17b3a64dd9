//! The link between usnetd and one service: frames in shared memory, requests on a socket.
//!
//! A channel is a sealed memory file that holds a pool of 4 KiB pages and one or more *ring sets*,
//! each of four single-producer rings. The service offers empty pages on *fill* and gets them back,
//! written, on *receive*; it queues frames on *transmit* and gets those pages back on *completion*.
//! With a ring set for each of the switch's workers, the worker that receives a frame delivers it.
//!
//! The two ends are not alike. A [`ServiceEnd`] trusts the switch and lends out slices of the
//! pages. A [`SwitchEnd`] trusts nothing: it reads each descriptor and header once, into private
//! memory, and touches pages only by copying.
//!
//! The [`control`] module has the messages by which a service gets a channel and claims ports, and
//! [`connections`] the table by which its peers learn of its death. The [`bulletin`] tells it when
//! the kernel's routes change.

pub mod bulletin;
pub mod connections;
pub mod control;
mod descriptor;
mod doorbell;
mod file;
mod inlet;
mod layout;
mod outlet;
mod pages;
mod receivers;
mod region;
mod ring;
mod sent;
mod service;
mod spin;
mod switch;
#[cfg(test)]
mod tests;

/// The primitives of [`ring`], which the loom test replaces with its own.
mod sync {
    pub(crate) use std::sync::atomic::{AtomicU64, fence};
}

pub use control::{Link, Network, Route};
pub use descriptor::MAX_LINKS;
pub use inlet::{Inlet, Loan};
pub use layout::{DEFAULT_PAGES, MAX_PAGES, MAX_RING_SETS, MIN_PAGES, PAGE_SIZE, Shape};
pub use outlet::{DeliverError, Outlet};
pub use region::{Buffer, Pool};
pub use sent::{HEAD_LEN, Sent};
pub use service::{ServiceEnd, Wait};
pub use spin::Spin;
pub use switch::{Broken, Channel, Handover, SwitchEnd, pair};
