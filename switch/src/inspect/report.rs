//! What an operator's commands ask the daemon, and what it answers. `--json` prints these.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::worker::{Filter, Traffic};

/// A request on the control socket. The reply brings a stream, on which the answer comes.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum Query {
    Status,
    Flows,
    Capture { filter: Filter, count: Option<u64> },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Status {
    pub(crate) uptime_seconds: f64,
    pub(crate) workers: usize,
    pub(crate) card: Card,
    pub(crate) interface: Interface,
    pub(crate) wire: Counters,
    pub(crate) kernel: Kernel,
    pub(crate) services: Vec<Service>,
    pub(crate) claims: usize,
    pub(crate) flows: usize,
    pub(crate) fragment_bytes: usize,
    /// Every reason, also those that have not occurred.
    pub(crate) drops: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Card {
    pub(crate) description: String,
    pub(crate) mac: String,
    /// None while the link is down.
    pub(crate) link_mbps: Option<u32>,
    pub(crate) counters: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) mtu: u16,
    pub(crate) addresses: Vec<IpNet>,
    /// Those that lead through the switch, the widest first.
    pub(crate) routes: Vec<String>,
}

/// As a stack sees them; for the wire, as the host does.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Counters {
    pub(crate) received: Traffic,
    pub(crate) sent: Traffic,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Kernel {
    /// The ports that the operator has exposed.
    pub(crate) ports: Vec<String>,
    #[serde(flatten)]
    pub(crate) counters: Counters,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Service {
    pub(crate) id: u16,
    /// Of its process, or its endpoint. The service chose this text.
    pub(crate) name: String,
    pub(crate) pid: Option<u32>,
    pub(crate) uid: u32,
    pub(crate) user: Option<String>,
    pub(crate) ports: Vec<String>,
    pub(crate) addresses: Vec<IpAddr>,
    #[serde(flatten)]
    pub(crate) counters: Counters,
}

impl Status {
    /// The wire, the kernel and each service, by the names that [`label`] gives.
    pub(crate) fn ports(&self) -> impl Iterator<Item = (String, Counters)> {
        let services = self
            .services
            .iter()
            .map(|service| (label(&service.name, service.id), service.counters));
        [
            ("wire".into(), self.wire),
            (KERNEL.into(), self.kernel.counters),
        ]
        .into_iter()
        .chain(services)
    }
}

/// The one kind of drop that counts datagrams, not frames: its name and explanation.
pub(crate) const ABANDONED: (&str, &str) = (
    "incomplete_datagram",
    "Some of its fragments did not come in time.",
);

/// What the kernel is called as an owner or a port.
pub(crate) const KERNEL: &str = "kernel";

/// What a service is called as an owner or a port. The id keeps it from posing as another.
pub(crate) fn label(name: &str, id: u16) -> String {
    format!("{name}#{id}")
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Flows {
    pub(crate) rules: Vec<Rule>,
    pub(crate) flows: Vec<Flow>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Rule {
    pub(crate) owner: String,
    pub(crate) protocol: String,
    pub(crate) local: String,
    pub(crate) remote: String,
    pub(crate) accepts: String,
    pub(crate) packets: u64,
    pub(crate) flows: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Flow {
    pub(crate) owner: String,
    pub(crate) protocol: String,
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
    pub(crate) state: String,
    pub(crate) idle_seconds: u64,
}
