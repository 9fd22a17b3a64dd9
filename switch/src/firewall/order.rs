//! What the firewall's commands ask of the daemon, and what it answers.

use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::config::Period;

/// The reply to an order brings a stream, on which an [`Outcome`] comes.
#[derive(Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "snake_case")]
pub(crate) enum Order {
    /// The client first writes the networks to the stream, as one JSON array, and shuts its half.
    Ban {
        period: Option<Duration>,
    },
    /// Likewise.
    Unban,
    /// An array of [`ListedBan`] comes instead.
    ListBans,
    /// The ports are read only once the client is known to be the operator: names cost a look-up.
    Open {
        ports: Vec<String>,
        period: Option<Duration>,
    },
    Close {
        ports: Vec<String>,
    },
}

/// An error says why nothing has changed.
pub(crate) type Outcome = Result<Receipt, String>;

/// What has been done, and what the operator should know of it.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Receipt {
    pub(crate) done: String,
    pub(crate) warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ListedBan {
    pub(crate) network: IpNet,
    pub(crate) seconds_left: Option<u64>,
    /// Who banned it.
    pub(crate) uid: u32,
}

/// The firewall's part of the status.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) filters: Vec<String>,
    /// How many networks are banned.
    pub(crate) bans: usize,
    pub(crate) opened: Vec<OpenPort>,
}

/// What `usnetd open` has opened.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct OpenPort {
    pub(crate) port: String,
    pub(crate) seconds_left: Option<u64>,
    /// Who opened it.
    pub(crate) uid: u32,
}

/// Names a few networks, and counts many.
pub(crate) fn describe(networks: &[IpNet]) -> String {
    match networks.len() {
        1..=8 => Vec::from_iter(networks.iter().map(IpNet::to_string)).join(", "),
        count => format!("{count} networks"),
    }
}

/// The end of a sentence that says how long something lasts, if not for good.
pub(crate) fn for_period(period: Option<Duration>) -> String {
    period.map_or_else(String::new, |period| format!(" for {}", Period(period)))
}
