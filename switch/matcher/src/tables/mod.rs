//! What the matcher remembers. Every table is bounded, and none looks at a frame.

mod addresses;
mod flow_map;
mod flow_state;
mod flows;
mod keyed;
mod recent;
mod rules;
mod stacks;

pub(crate) use addresses::{Addresses, Site, Space};
pub use flow_map::FLOW_PARTS;
pub(crate) use flow_map::FlowKey;
pub use flow_state::FlowState;
pub(crate) use flows::{Flows, HolderId, LiveFlow, Passage};
pub(crate) use keyed::Keyed;
pub(crate) use recent::Addressee;
pub(crate) use rules::{Entry, Rules};
pub(crate) use stacks::Stacks;
