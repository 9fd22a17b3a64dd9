//! The operator's firewall: its commands, what they tell the daemon, and the bans that it keeps.
//!
//! The matcher decides each packet, and `daemon::firewall` carries the orders out.

mod bans;
mod blocklist;
mod command;
mod order;
mod store;

pub(crate) use self::bans::{Ban, Bans, Change, MAX_BANS};
pub(crate) use self::command::{Command, run};
pub(crate) use self::order::{
    ListedBan, OpenPort, Order, Outcome, Receipt, Summary, describe, for_period,
};
pub(crate) use self::store::Store;
