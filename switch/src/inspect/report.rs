//! What an operator's commands ask the daemon, and what it answers. `--json` prints these.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use usnet_channel::control::routing::RouteQuery;
use usnet_packet::protocol::TCP;

use crate::firewall::{Order, Summary};
use crate::worker::{Ports, Protocol, Traffic, any_of};

/// A request on the control socket. The reply brings a stream, on which the answer comes.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum Query {
    Status,
    Flows,
    Firewall(Order),
    Route {
        packet: RouteQuery,
        user: Option<u32>,
    },
    Connections(Selection),
    Record(Recording),
    /// What earlier versions send in place of `Record`.
    Capture {
        filter: PortAndHost,
        count: Option<u64>,
    },
}

/// Which connections to list. Each must fit one entry of every list that is not empty.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Selection {
    pub(crate) ports: Vec<Ports>,
    pub(crate) peers: Vec<IpNet>,
    pub(crate) processes: Vec<String>,
    /// Listeners are listed only if this names them.
    pub(crate) states: Vec<String>,
}

impl Selection {
    pub(crate) fn admits_state(&self, state: &str) -> bool {
        match self.states.is_empty() {
            true => state != LISTEN,
            false => self.states.iter().any(|wanted| wanted == state),
        }
    }

    /// Whether it fits all but `processes`.
    pub(crate) fn admits(&self, connection: &Connection) -> bool {
        let Connection { local, remote, .. } = connection;
        self.admits_state(&connection.state)
            && any_of(&self.ports, |it| {
                it.meet(TCP, [local.port(), remote.port()])
            })
            && any_of(&self.peers, |net| net.contains(&remote.ip()))
    }
}

/// The state of a listener.
pub(crate) const LISTEN: &str = "listen";

/// A connection or a listener. Queues and windows are in bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Connection {
    pub(crate) state: Cow<'static, str>,
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
    /// What has arrived and is not read, or the connections that a listener has yet to accept.
    pub(crate) receive_queue: u32,
    /// What was written and is not acknowledged.
    pub(crate) send_queue: u32,
    pub(crate) rtt_ms: Option<f64>,
    pub(crate) rtt_variance_ms: Option<f64>,
    pub(crate) send_window: u32,
    pub(crate) receive_window: u32,
    pub(crate) congestion_window: u32,
    pub(crate) mss: u16,
    pub(crate) retransmissions: u32,
    /// The [`Service::id`].
    pub(crate) service: u16,
    pub(crate) process: String,
    pub(crate) pid: Option<u32>,
    pub(crate) uid: u32,
    pub(crate) user: Option<String>,
}

impl Connection {
    /// A listener of a service's, as yet without an address.
    pub(crate) fn of(service: u16, process: String, pid: Option<u32>, uid: u32) -> Self {
        let nowhere = SocketAddr::from(([0; 4], 0));
        Self {
            state: LISTEN.into(),
            local: nowhere,
            remote: nowhere,
            receive_queue: 0,
            send_queue: 0,
            rtt_ms: None,
            rtt_variance_ms: None,
            send_window: 0,
            receive_window: 0,
            congestion_window: 0,
            mss: 0,
            retransmissions: 0,
            service,
            process,
            pid,
            uid,
            user: None,
        }
    }
}

/// Which frames to capture, and how. Each must fit one entry of every list that is not empty.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Recording {
    pub(crate) hosts: Vec<IpNet>,
    pub(crate) ports: Vec<Ports>,
    pub(crate) protocols: Vec<Protocol>,
    pub(crate) services: Vec<String>,
    /// By their interfaces.
    pub(crate) links: Vec<String>,
    /// Without `reasons`, it stands for all of them.
    pub(crate) dropped: bool,
    pub(crate) reasons: Vec<String>,
    pub(crate) snap_length: Option<u32>,
    pub(crate) count: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PortAndHost {
    port: Option<u16>,
    host: Option<IpAddr>,
}

impl PortAndHost {
    pub(crate) fn into_recording(self, count: Option<u64>) -> Recording {
        Recording {
            ports: Vec::from_iter(self.port.map(Ports::from)),
            hosts: Vec::from_iter(self.host.map(IpNet::from)),
            count,
            ..Recording::default()
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    pub(crate) uptime_seconds: f64,
    pub(crate) workers: usize,
    pub(crate) card: Card,
    pub(crate) interface: Interface,
    /// Every link. `card` and `interface` describe the first, and `wire` counts for all.
    #[serde(default)]
    pub(crate) links: Vec<Link>,
    pub(crate) wire: Counters,
    pub(crate) kernel: Kernel,
    /// None without `--shield`.
    pub(crate) shield: Option<Shield>,
    /// Where `--metrics` are served.
    pub(crate) metrics: Option<SocketAddr>,
    pub(crate) services: Vec<Service>,
    pub(crate) programs: Vec<Program>,
    pub(crate) firewall: Summary,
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

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Link {
    pub(crate) interface: String,
    pub(crate) mac: String,
    pub(crate) mtu: u16,
    pub(crate) addresses: Vec<IpNet>,
    /// Of all the cards that send for it, or none while none does.
    pub(crate) link_mbps: Option<u32>,
    /// The interface that carries a VLAN.
    pub(crate) on: Option<String>,
    pub(crate) vlan: Option<u16>,
    pub(crate) bond: Option<String>,
    /// A VLAN has none.
    pub(crate) cards: Vec<Member>,
    #[serde(flatten)]
    pub(crate) counters: Counters,
}

/// A card, with what it does for its link.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Member {
    /// As the settings name it.
    pub(crate) nic: String,
    /// `active`, `collecting`, `standby`, `down` or `failed`.
    pub(crate) state: String,
    pub(crate) lacp: Option<Lacp>,
    #[serde(flatten)]
    pub(crate) card: Card,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Lacp {
    pub(crate) state: Vec<String>,
    /// None unless one has been heard lately.
    pub(crate) partner: Option<Partner>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Partner {
    pub(crate) system: String,
    pub(crate) key: u16,
    pub(crate) port: u16,
    pub(crate) state: Vec<String>,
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

/// What a [`Shield`] that is `outdated` runs, and the remedy.
pub(crate) const OUTDATED_SHIELD: &str =
    "the code of an earlier usnetd; to renew it, kill its process, which resets its connections";

/// Its legs are among the services, and its statistics among the programs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Shield {
    /// If not, the kernel's TCP is cut off.
    pub(crate) running: bool,
    pub(crate) pid: Option<u32>,
    pub(crate) threads: usize,
    /// Whether it still runs the binary of an earlier daemon.
    #[serde(default)]
    pub(crate) outdated: bool,
    /// How often one has had to be replaced.
    pub(crate) failures: u64,
    pub(crate) exemptions: Vec<String>,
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

/// What the processes of one user and name have published since the daemon started, summed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Program {
    pub(crate) name: String,
    /// None for the one that stands for all beyond the limit.
    pub(crate) uid: Option<u32>,
    /// How many are attached now.
    pub(crate) stacks: usize,
    pub(crate) events: BTreeMap<String, u64>,
    pub(crate) drops: BTreeMap<String, u64>,
    pub(crate) levels: BTreeMap<String, u64>,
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

/// The user that the process which serves the metrics counts as. No host has it.
pub(crate) const EXPORTER_USER: u32 = u32::MAX - 1;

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
