//! Takes a shield's legs on as clients, and makes them known to the matcher.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{MemfdFlags, memfd_create};
use socket2::{Domain, Socket, Type};
use usnet_channel::connections::Connection as Row;
use usnet_channel::control::{Code, Refusal, Request};
use usnet_matcher::{Connection, FLOW_PARTS, Leg, StackId};
use usnet_packet::protocol::TCP;
use usnet_shield::process::tether::{Leftover, Order};
use usnet_tapdev::Credentials;

use super::Process;
use crate::daemon::Daemon;
use crate::daemon::connection::Connection as ControlConnection;
use crate::daemon::publication::Publication;
use crate::inspect::report::OUTDATED_SHIELD;
use crate::worker::SHIELD_USER;

/// Refuses a leg all but its channel and its table. It runs as the operator's user, but reads what
/// peers send, so it must not be able to do as the operator does.
pub(in crate::daemon) fn may_ask(request: &[u8]) -> Result<(), Refusal> {
    use Request::{Attach, Negotiate, Publish, Start};
    match serde_json::from_slice(request) {
        Ok(Negotiate { .. } | Attach { .. } | Start | Publish) => Ok(()),
        _ => Err(Refusal::new(Code::Denied, "the shield may only attach")),
    }
}

impl Daemon {
    /// Gives each of the shield's `threads` its two connections to the switch.
    pub(super) fn attach_shield(&mut self, threads: usize, pid: u32) -> io::Result<()> {
        let mut passed = vec![io::stderr().as_fd().try_clone_to_owned()?];
        for _ in 0..threads {
            let wire = self.admit_leg(Leg::Wire, pid, &mut passed)?;
            let inner = self.admit_leg(Leg::Inner, pid, &mut passed)?;
            if let Some(shield) = &mut self.shield {
                shield.legs.push([wire, inner]);
            }
        }
        self.shield_process()?.order(Order::Attach, &passed)
    }

    fn admit_leg(&mut self, leg: Leg, pid: u32, passed: &mut Vec<OwnedFd>) -> io::Result<StackId> {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
        ours.set_nonblocking(true)?;
        let id = self.services.admit(SHIELD_USER).map_err(io::Error::other)?;
        self.watch_service(id, &ours)?;
        let who = Credentials {
            pid: Some(pid),
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            groups: Vec::new(),
        };
        let name = match leg {
            Leg::Wire => "shield",
            Leg::Inner => "shield-inner",
        };
        let connection = ControlConnection::new(ours, false);
        self.services.insert(id, who, name.into(), connection);
        if let Some(service) = self.services.get_mut(id) {
            service.leg = Some(leg);
        }
        passed.push(theirs.into());
        Ok(id)
    }

    /// Lets a shield that has attached carry the kernel's TCP.
    pub(super) fn begin_shield(&mut self) -> io::Result<()> {
        let Some(shield) = &mut self.shield else {
            return Ok(());
        };
        let legs = shield.legs.clone();
        let tables_of = |leg: Leg| {
            let table =
                |ids: &[StackId; 2]| self.services.get(ids[leg as usize])?.published.clone();
            let tables = Option::<Vec<_>>::from_iter(legs.iter().map(table));
            tables.ok_or_else(|| io::Error::other("it has left the switch"))
        };
        let (wire_tables, inner_tables) = (tables_of(Leg::Wire)?, tables_of(Leg::Inner)?);
        let earlier_tables = std::mem::replace(&mut shield.tables, wire_tables);
        // An inner leg speaks as the peer.
        let shielded = HashSet::from_iter(rows(&inner_tables).map(|row| Connection {
            protocol: TCP,
            local: row.remote,
            remote: row.local,
        }));
        let process = self.shield_process()?;
        let is_adopted = process.is_adopted;
        match (is_adopted, process.is_outdated) {
            (true, true) => log::warn!("the shield carries on with {OUTDATED_SHIELD}"),
            (true, false) => log::info!("the shield carries on"),
            (false, _) => log::info!("the shield has started"),
        }
        if let Err(error) = self.kernel_flows.list(&self.services.fabric) {
            log::warn!("{error}");
        }
        if is_adopted {
            self.recover_exemptions(&shielded);
        }
        let mut leftovers = self.leftover_sockets(&shielded);
        leftovers.extend(rows(&earlier_tables).map(|row| Leftover::Peer {
            local: row.local,
            remote: row.remote,
            link: row.link,
            next_hop: row.next_hop,
            snd_una: row.snd_una,
        }));
        self.services.fabric.edit(|it| it.set_legs(&legs));
        let mut list = File::from(memfd_create("usnet-leftovers", MemfdFlags::CLOEXEC)?);
        list.write_all(&serde_json::to_vec(&leftovers)?)?;
        list.rewind()?;
        self.shield_process()?.order(Order::Begin, &[list.into()])
    }

    fn shield_process(&self) -> io::Result<&Process> {
        let process = self.shield.as_ref().and_then(|it| it.process.as_ref());
        process.ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    /// Tells the matcher which connections an adopted shield has.
    fn recover_exemptions(&self, shielded: &HashSet<Connection>) {
        if self.settings.shield_exemptions.is_empty() {
            return;
        }
        let shielded = shielded.clone();
        self.services.fabric.workers()[0].call(move |worker| {
            let now = worker.now();
            worker.matcher().recover_exemptions(&shielded, now);
        });
    }

    /// The kernel's connections that are neither exempt nor `shielded`, and so cannot go on.
    fn leftover_sockets(&self, shielded: &HashSet<Connection>) -> Vec<Leftover> {
        let parts = (0..FLOW_PARTS).filter_map(|part| {
            self.services.fabric.workers()[0].call(move |worker| {
                let now = worker.now();
                worker.matcher().expire(now);
                Vec::from_iter(worker.matcher().flows_in(part, now))
            })
        });
        let kernels = parts.flatten().filter(|flow| {
            flow.stack == StackId::KERNEL && flow.connection.protocol == TCP && !flow.is_exempt
        });
        let unknown = kernels.filter(|flow| !shielded.contains(&flow.connection));
        Vec::from_iter(unknown.map(|flow| Leftover::Socket {
            local: flow.connection.local,
            remote: flow.connection.remote,
        }))
    }
}

fn rows(tables: &[Arc<Publication>]) -> impl Iterator<Item = Row> {
    let tables = tables.iter().filter_map(|publication| publication.table());
    tables.flat_map(|table| table.read(0..table.rows()))
}
