//! The answer to `usnetd connections`. The control thread only notes whose tables to read.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use usnet_channel::connections;
use usnet_channel::control::Rule;
use usnet_matcher::{Leg, StackId};
use usnet_packet::protocol::TCP;
use usnet_tapdev::Credentials;

use super::publication::Publication;
use super::services::{Service, Services};
use crate::config::user_name;
use crate::inspect::report::{Connection, LISTEN, Selection};

/// The rows that are held at a time.
const BATCH: usize = 1024;

/// A service, as far as the listing needs it.
struct Source {
    /// What all of its entries have in common.
    owner: Connection,
    listeners: Vec<SocketAddr>,
    /// Weak, so that a slow reader does not keep the table of a service that has left.
    publication: Weak<Publication>,
}

impl Services {
    /// Returns what writes the connections that `selection` picks and `reader` may see.
    pub(super) fn list_connections(
        &self,
        reader: &Credentials,
        selection: Selection,
    ) -> impl FnOnce(&mut dyn Write) -> io::Result<()> + use<> {
        let sees_all = self.is_operator(reader);
        let names = &selection.processes;
        let sources: Vec<Source> = (self.iter())
            // The inner leg has the same connections as the wire leg, from the other side.
            .filter(|(_, service)| service.leg != Some(Leg::Inner))
            .filter(|(_, service)| sees_all || service.who.uid == reader.uid)
            .filter(|&(id, it)| names.is_empty() || names.iter().any(|name| it.goes_by(id, name)))
            .map(|(id, service)| Source::new(id, service, selection.admits_state(LISTEN)))
            .collect();
        move |out| write(sources, &selection, out)
    }
}

impl Source {
    fn new(id: StackId, service: &Service, with_listeners: bool) -> Self {
        let rules = (with_listeners
            .then(|| service.rules.keys())
            .into_iter()
            .flatten())
        .filter(|rule| !service.membership.draining.contains(rule));
        Self {
            owner: Connection::of(id.0, service.name.clone(), service.who.pid, service.who.uid),
            listeners: rules.filter_map(listening_address).collect(),
            publication: (service.published.as_ref()).map_or_else(Weak::new, Arc::downgrade),
        }
    }

    fn rows(&self) -> impl Iterator<Item = connections::Connection> {
        let batches = (0..).step_by(BATCH).map_while(|start| self.read(start));
        batches.flatten()
    }

    /// Each listener, with the number of connections that wait for it to accept them.
    fn accept_queues(&self) -> BTreeMap<SocketAddr, u32> {
        let mut queues = BTreeMap::from_iter(self.listeners.iter().map(|&local| (local, 0)));
        if queues.is_empty() {
            return queues;
        }
        for local in self.rows().filter(|it| it.is_unaccepted).map(|it| it.local) {
            let ips = [local.ip(), unspecified(local), Ipv6Addr::UNSPECIFIED.into()];
            let mut candidates = ips.into_iter().map(|ip| (ip, local.port()).into());
            if let Some(listener) = candidates.find(|it| queues.contains_key(it)) {
                *queues.entry(listener).or_default() += 1;
            }
        }
        queues
    }

    /// The connections from row `start` on, for one batch. Nothing if the table has ended.
    fn read(&self, start: usize) -> Option<Vec<connections::Connection>> {
        let publication = self.publication.upgrade()?;
        let table = publication.table()?;
        let end = table.rows().min(start + BATCH);
        (start < end).then(|| table.read(start..end))
    }
}

fn listening_address(rule: &Rule) -> Option<SocketAddr> {
    let port = (rule.port).filter(|_| rule.protocol == TCP && !rule.replies_only)?;
    Some((rule.address.unwrap_or(Ipv6Addr::UNSPECIFIED.into()), port).into())
}

/// Writes a JSON array of [`Connection`].
fn write(sources: Vec<Source>, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
    let (mut users, mut separator) = (HashMap::new(), "");
    out.write_all(b"[")?;
    for mut source in sources {
        let uid = source.owner.uid;
        source.owner.user = users.entry(uid).or_insert_with(|| user_name(uid)).clone();
        let queues = source.accept_queues().into_iter();
        let listeners = queues.map(|(local, waiting)| listener(local, waiting, &source.owner));
        let connections = source.rows().map(|row| connection(&row, &source.owner));
        for entry in listeners
            .chain(connections)
            .filter(|it| selection.admits(it))
        {
            out.write_all(std::mem::replace(&mut separator, ",").as_bytes())?;
            serde_json::to_writer(&mut *out, &entry)?;
        }
    }
    out.write_all(b"]")
}

fn unspecified(like: SocketAddr) -> IpAddr {
    match like {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

fn listener(local: SocketAddr, waiting: u32, owner: &Connection) -> Connection {
    Connection {
        local,
        remote: (unspecified(local), 0).into(),
        receive_queue: waiting,
        ..owner.clone()
    }
}

fn connection(row: &connections::Connection, owner: &Connection) -> Connection {
    let milliseconds = |time: Duration| time.as_micros() as f64 / 1e3;
    Connection {
        state: row.state.name().into(),
        local: row.local,
        remote: row.remote,
        receive_queue: row.unread,
        send_queue: row.unacknowledged,
        rtt_ms: row.rtt.map(milliseconds),
        rtt_variance_ms: row.rtt.map(|_| milliseconds(row.rtt_variance)),
        send_window: row.snd_wnd,
        receive_window: row.rcv_wnd,
        congestion_window: row.cwnd,
        mss: row.mss,
        retransmissions: row.retransmissions,
        ..owner.clone()
    }
}
