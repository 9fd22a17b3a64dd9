//! A strict software model of one port of an Intel 82599, X540 or X550, or of one of its
//! virtual functions with the [`Host`] behind it.
//!
//! A [`Card`] has the three faces of the real thing:
//!
//! - **The bus**: registers, configuration space, MSI-X vectors as eventfds, and an IOMMU whose
//!   mappings name file descriptors. A driver in the same process and a QEMU guest use the same calls.
//! - **The cable**: Ethernet frames in and out, with the back-pressure of real packet buffers.
//! - **The bench**: modules to plug in, [`Fault`]s to inject, a [`Clock`] to set, and the record of
//!   what the driver did.
//!
//! The model has no thread. All work happens in the call that causes it, but the card then reports
//! itself busy for a few polls, so that a missing wait shows. Nothing a driver does makes
//! it panic: a broken [`Rule`] is recorded as a [`Violation`], and tests end by asserting there are none.
//!
//! ```
//! use usnet_ixgbe_model::{Card, Kind, Rule, Spec};
//!
//! let card = Card::new(Spec::new(Kind::Sfp))?;
//! card.write(0x1018, 7); // moves the tail of a receive queue that is not enabled
//! assert_eq!(card.violations()[0].rule, Rule::QueueOrder);
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! The crate shares no constant, type or checksum code with the driver, so that one wrong number
//! cannot pass on both sides. `cargo vm-test` checks it against Linux's and DPDK's drivers.
//!
//! Not modelled: legacy descriptors, header splitting, receive coalescing, keeping the CRC, interrupt
//! throttling, INTx and MSI, pause frames, DCB, the physical function's side of SR-IOV,
//! Flow Director, IPsec and time stamps. Their
//! registers store what is written and have no effect.

mod busy;
mod card;
mod clock;
mod device;
mod faults;
mod filter;
mod frame;
mod interrupts;
mod iommu;
mod link;
mod memory;
mod nvm;
mod offload;
mod pci;
mod phy;
mod receive;
mod register_file;
mod registers;
mod reset;
mod ring;
mod rss;
mod semaphores;
mod sfp;
mod spec;
mod transmit;
mod violation;
mod virt;

pub use card::Card;
pub use clock::Clock;
pub use device::Activity;
pub use iommu::{Access, MapError};
pub use register_file::register_name;
pub use sfp::Module;
pub use spec::{Fault, Kind, Spec, Speed};
pub use violation::{Rule, Violation};
pub use virt::Host;
