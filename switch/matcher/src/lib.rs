//! Decides where each frame goes: frame and time in, verdict out.
//!
//! A [`Matcher`] does no I/O and reads no clock. Its owner tells it which stacks exist and what
//! they have claimed, shows it every frame, and carries out the [`Verdict`].
//!
//! A frame that arrives goes to the owner of its exact flow, or else to a listener on its port, or
//! else is refused with a [`DropReason`]. A frame that a stack sends must come from an address and
//! port that the stack holds, and opens a flow for the replies unless a listener covers them. The
//! kernel may send anything, but receives only what has been asked for and checked.
//!
//! # Several workers
//!
//! Each worker has its own matcher, and the same control calls are made on all of them in the same
//! order. Flows live only where their stack is [`Place::Here`], and whatever nobody has claimed is
//! judged where the kernel is. Elsewhere the verdict is [`Verdict::Handover`].
//!
//! ```
//! use std::time::Duration;
//! use usnet_matcher::{Config, DropReason, Local, Matcher, Place, Rule, StackId, Verdict};
//! use usnet_packet::{Offload, protocol::TCP};
//!
//! let mut matcher = Matcher::new(Config::new([2, 0, 0, 0, 0, 1], [1, 2, 3, 4]));
//! matcher.set_addresses(&["192.0.2.1/24".parse()?]);
//! matcher.add_stack(StackId(1), 1000, Place::Here)?;
//! matcher.claim(StackId(1), Rule::listener(TCP, Local::Shared, Some(80)))?;
//!
//! let verdict = matcher.handle_wire(b"runt", Offload::NONE, Duration::ZERO);
//! assert!(matches!(verdict, Verdict::Drop(DropReason::Malformed)));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod address;
mod config;
mod control;
mod inbound;
mod matcher;
mod outbound;
mod packet;
mod proto;
mod reason;
mod report;
mod route;
mod rule;
mod shortcut;
mod tables;
#[cfg(test)]
mod tests;
mod verdict;

pub use config::{ClosedPorts, Config, Place, Quotas, StackId};
pub use matcher::{HEAD_LEN, Matcher};
pub use reason::DropReason;
pub use report::{Connection, FlowInfo, RuleInfo, Usage};
pub use rule::{ClaimError, Local, Role, Rule, Shard};
pub use tables::{FLOW_PARTS, FlowState};
pub use verdict::{Delivery, Ticket, Verdict};
