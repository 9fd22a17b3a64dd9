//! TCP ports that several services of one user hold, as during a deploy.

use std::collections::{BTreeMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd};

use usnet_channel::control::{Code, Feature, Refusal, Reply, Rule, transport};
use usnet_matcher::{Registry, Sharing, StackId};

use super::claims::refusal;
use super::services::{Service, Services};
use super::{has_room, rules};

/// A service's part in that.
#[derive(Default)]
pub(super) struct Membership {
    /// Those of its rules that take no new connections.
    pub(super) draining: HashSet<Rule>,
    /// The shared ports as it knows them.
    told: Vec<u16>,
    /// It had no room for the last news of them.
    is_behind: bool,
}

pub(super) fn of(rule: &Rule) -> Sharing {
    match (rule.draining, rule.reuse_port) {
        (true, _) => Sharing::Draining,
        (false, true) => Sharing::ReusePort,
        (false, false) => Sharing::Exclusive,
    }
}

impl Service {
    pub(super) fn can_share(&self) -> bool {
        self.connection.features.contains(&Feature::ReusePort)
    }

    /// Its rules that listen on all that `rule` does.
    fn listeners_for(&self, rule: &Rule) -> impl Iterator<Item = &Rule> {
        self.rules.keys().filter(|held| {
            (held.protocol, held.port) == (rule.protocol, rule.port)
                && !held.replies_only
                && (held.address.is_none() || held.address == rule.address)
        })
    }

    /// Sends what answers no request, unless that would take the room that the next reply needs.
    fn notify(&self, news: &Reply, descriptors: &[BorrowedFd<'_>]) -> bool {
        has_room(&self.connection) && transport::send(&self.connection, news, descriptors).is_ok()
    }

    fn tell_shared_ports(&mut self, ports: Vec<u16>) {
        self.membership.is_behind = false;
        if ports != self.membership.told && self.can_share() {
            let news = Reply::SharedPorts {
                ports: ports.clone(),
            };
            match self.notify(&news, &[]) {
                true => self.membership.told = ports,
                false => self.membership.is_behind = true,
            }
        }
    }
}

/// Tells the services of `user` which ports they share. That must precede the table by which
/// they get each other's segments, or they would reset each other's connections.
pub(super) fn introduce(services: &mut BTreeMap<StackId, Service>, registry: &Registry, user: u32) {
    for (&id, service) in services.iter_mut().filter(|(_, it)| it.who.uid == user) {
        service.tell_shared_ports(registry.shared_ports(id));
    }
}

impl Services {
    /// Tells of ports that are shared no more, and repeats what found no room.
    pub(super) fn announce_shared_ports(&mut self) {
        for (&id, service) in &mut self.table {
            if service.membership.is_behind || !service.membership.told.is_empty() {
                service.tell_shared_ports(self.fabric.registry().shared_ports(id));
            }
        }
    }

    /// Whether a service of `user` listens on the port of `rule`, and so has proved the user's right.
    pub(super) fn user_listens_on(&self, user: u32, rule: &Rule) -> bool {
        (self.iter()).any(|(_, it)| it.who.uid == user && it.listeners_for(rule).next().is_some())
    }

    pub(super) fn drain(&mut self, id: StackId, rules: &[Rule]) -> Result<(), Refusal> {
        let Some(service) = self.table.get_mut(&id) else {
            return Ok(());
        };
        let rules = rules.iter().map(|rule| rule.without_flags());
        let mut held = rules.filter(|rule| service.rules.contains_key(rule));
        self.fabric.edit(|registry| {
            held.try_for_each(|rule| {
                let drained =
                    registry.set_sharing(id, &rules::for_matcher(&rule), Sharing::Draining);
                drained.map_err(refusal)?;
                service.membership.draining.insert(rule);
                Ok(())
            })
        })
    }

    /// Passes a draining service's one memory file to a service that accepts in its place.
    pub(super) fn hand_over(
        &self,
        id: StackId,
        rule: Rule,
        passed: &[impl AsFd],
    ) -> Result<(), Refusal> {
        let (giver, rule) = (self.attached(id)?, rule.without_flags());
        // Only a memory file has seals, and closing one never waits.
        let is_memory = |file: &BorrowedFd<'_>| rustix::fs::fcntl_get_seals(file).is_ok();
        let files: Vec<_> = passed.iter().map(AsFd::as_fd).collect();
        if files.len() != 1 || !is_memory(&files[0]) || !giver.membership.draining.contains(&rule) {
            let message = "`hand_over` takes a rule that is draining and one memfd; drain first";
            return Err(Refusal::new(Code::Invalid, message));
        }
        let accepts = |taker: &Service| {
            let mut listeners = taker.listeners_for(&rule);
            listeners
                .any(|held| held.shard == rule.shard && !taker.membership.draining.contains(held))
        };
        // The newest service is the least likely to be closing too.
        let is_taken = self.table.iter().rev().any(|(&taker_id, taker)| {
            taker.who.uid == giver.who.uid
                && !self.departures.contains_key(&taker_id)
                && taker.can_share()
                && accepts(taker)
                && taker.notify(&Reply::HandedOver, &files)
        });
        let message = "no other service accepts on this port; start the new one first";
        (is_taken.then_some(())).ok_or_else(|| Refusal::new(Code::Other, message))
    }
}
