//! A userspace driver for Intel 82599, X540 and X550 network cards, and their virtual functions.
//!
//! [`Card::start`] brings a [`Device`] up and splits it in two:
//!
//! - The [`Card`] does the slow work, and may block: link, recovery, filters, statistics. Call
//!   [`Card::upkeep`] from a thread that can afford to wait.
//! - Each [`Queue`] moves packets in batches and never blocks. Give each to one thread.
//!
//! ```no_run
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use usnet_ixgbe::{Card, Config};
//!
//! let device = usnet_ixgbe::open("03:00.0".parse()?)?;
//! let (mut card, mut queues) = Card::start(device, &Config::default())?;
//! std::thread::spawn(move || loop {
//!     card.wait();
//!     let _ = card.upkeep();
//! });
//!
//! let (queue, mut batch) = (&mut queues[0], Vec::new());
//! loop {
//!     queue.rx.receive(&mut queue.pool, &mut batch, 32);
//!     queue.tx.send(&mut queue.pool, &mut batch);
//! }
//! # }
//! ```
//!
//! Nothing that the card does can cause a panic or an endless wait: lengths are checked, and every
//! wait has a deadline.

mod bus;
mod card;
#[allow(unsafe_code)]
mod claim;
mod config;
mod device;
mod error;
mod filters;
mod firmware;
mod function;
mod link;
mod model;
mod nvm;
mod physical;
mod queue;
mod reg;
mod reset;
mod semaphore;
mod setup;
mod stats;
mod trace;
mod virt;

pub use card::Card;
pub use claim::Claim;
pub use config::Config;
pub use device::{Device, open, open_together};
pub use error::Error;
pub use filters::{Filters, MacAddress, Multicast};
pub use link::{Alarm, Link, Speed};
pub use model::{Family, Medium, Model, Unsupported, identify};
pub use queue::{
    ForeignMemory, IpVersion, Packet, Pool, Queue, RxQueue, Transport, TxOffload, TxQueue,
};
pub use stats::Stats;
pub use trace::Trace;
