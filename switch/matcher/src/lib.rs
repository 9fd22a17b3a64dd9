//! Decides where each frame goes: frame and time in, verdict out.
//!
//! There are three parts, and none does I/O or reads a clock:
//!
//! - The [`Registry`] is told which stacks exist and what they claim, and refuses any claim that
//!   would give a port a second owner.
//! - A [`Table`] is what it says at one moment. It never changes, and all workers read the same.
//! - A [`Matcher`] is one worker's. It is shown every frame, and gives a verdict: an
//!   [`Action`] or a [`DropReason`]. The matchers of one switch track the same flows, so the
//!   verdict does not depend on which one is asked.
//!
//! A frame that arrives goes to the owner of its exact flow, or else to a listener on its port, or
//! else is refused with a [`DropReason`]. A frame that a stack sends must come from an address and
//! port that the stack holds, and opens a flow for the replies unless a listener covers them. The
//! kernel may send anything, but receives only what has been asked for and checked.
//!
//! ```
//! use std::task::Waker;
//! use std::time::Duration;
//! use usnet_matcher::{DropReason, LinkId, Local, Matcher, Registry, Rule, StackId};
//! use usnet_packet::{Offload, protocol::TCP};
//!
//! let mut registry = Registry::new([2, 0, 0, 0, 0, 1], [1, 2, 3, 4]);
//! registry.set_addresses(&["192.0.2.1/24".parse()?]);
//! registry.add_stack(StackId(1), 1000)?;
//! registry.claim(StackId(1), Rule::listener(TCP, Local::Shared, Some(80)))?;
//!
//! let mut workers = Matcher::for_workers(&registry.table(), vec![Waker::noop().clone()]);
//! let verdict = workers[0].arrive(LinkId::FIRST, b"runt", Offload::NONE, Duration::ZERO);
//! assert_eq!(verdict.unwrap_err(), DropReason::Malformed);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod address;
mod config;
mod deprecated;
mod firewall;
mod forwarding;
mod groups;
mod inbound;
mod keyed;
mod matcher;
mod neighbors;
mod outbound;
mod outbox;
mod packet;
mod reason;
mod refusal;
mod registry;
mod report;
mod rule;
mod shield;
mod strays;
mod table;
#[cfg(test)]
mod tests;
mod tracker;

pub use config::{ClosedPorts, LinkId, Quotas, StackId};
#[expect(deprecated, reason = "kept for earlier programs")]
pub use deprecated::{Config, Delivery, Place, Ticket, Verdict};
pub use firewall::{Filter, PrefixSet};
pub use matcher::{Action, HEAD_LEN, Matcher};
pub use outbox::Outbox;
pub use reason::DropReason;
pub use registry::{Exposure, Registry};
pub use report::{Connection, FLOW_PARTS, FlowInfo, RuleInfo, Usage};
pub use rule::{ClaimError, Local, Role, Rule, Shard, Sharing};
pub use shield::{Exemption, Leg};
pub use table::Table;
pub use tracker::FlowState;
