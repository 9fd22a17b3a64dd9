//! How a client leaves: its last frames, the resets for its peers if it has died, then its claims.

use std::fmt::Display;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::time::Instant;

use usnet_channel::connections::Published;
use usnet_channel::control::{Code, Refusal, Request, Rule};
use usnet_matcher::StackId;

use super::resets::Resets;
use super::services::{Service, Services};
use crate::client_fd::ClientFd;

impl Service {
    /// Its table of connections, if its process has ended.
    fn abandoned_table(&self) -> Option<Published<'_>> {
        let table = self.published.as_ref()?.table()?;
        table.is_abandoned().then_some(table)
    }

    /// Whether it may hold something that `request` asks for.
    fn may_obstruct(&self, request: &Request) -> bool {
        let meet = |a: &Rule, b: &Rule| {
            a.protocol == b.protocol && (a.port == b.port || a.port.is_none() || b.port.is_none())
        };
        match request {
            Request::Claim { rules } => {
                (self.rules.keys()).any(|held| rules.iter().any(|rule| meet(held, rule)))
            }
            Request::AddAddress { address } => self.addresses.contains(address),
            _ => false,
        }
    }
}

impl Services {
    /// Keeps the one descriptor in `passed` as a service's table, in place of any earlier one.
    pub(super) fn publish(
        &mut self,
        id: StackId,
        passed: &mut Vec<ClientFd>,
    ) -> Result<(), Refusal> {
        self.attached(id)?;
        let invalid = |cause: &dyn ToString| Refusal::new(Code::Invalid, cause.to_string());
        let [file] = &passed[..] else {
            return Err(invalid(&"`publish` takes one descriptor; pass the table's"));
        };
        let table = Published::new(file.as_fd()).map_err(|error| invalid(&error))?;
        if table.is_abandoned() {
            return Err(invalid(
                &"the table of connections is not locked; take F_SETLK on it",
            ));
        }
        if let (Some(service), Some(file)) = (self.table.get_mut(&id), passed.pop()) {
            let publication = self.accounts.publish(service.who.uid, &service.name, file);
            if let Some(earlier) = service.published.replace(publication) {
                self.run_errand(id, move || drop(earlier));
            }
        }
        Ok(())
    }

    /// [`Self::remove`] for a service that has broken the rules of its channel.
    pub(super) fn detach(&mut self, id: StackId, cause: &dyn Display) {
        if let Some(Service { name, who, .. }) = self.get(id) {
            log::warn!("detached {name:?} of user {}: {cause}", who.uid);
        }
        self.remove(id);
    }

    /// Hangs up on a client, and frees all that it held: at once, or after its peers have been reset.
    pub(super) fn remove(&mut self, id: StackId) {
        if self.departures.contains_key(&id) {
            return;
        }
        // What it sent last goes out, even if it never waited for its channel to start.
        let _ = self.start_channel(id);
        let Some(service) = self.get(id) else {
            return;
        };
        let _ = service.connection.socket.shutdown(Shutdown::Both);
        let (user, now) = (service.who.uid, Instant::now());
        let table = service.abandoned_table().filter(|table| table.rows() > 0);
        let Some(resets) = table.map(|table| Resets::new(table, self.mac, now)) else {
            return self.forget(id);
        };
        let begun = resets.and_then(|(resets, inlet)| {
            self.fabric.replace_inlet(id, user, inlet).map(|()| resets)
        });
        match begun {
            Ok(resets) => {
                self.departures.insert(id, resets);
                // Its successor may bind the ports now, though its claims have to wait.
                if let Some(service) = self.get_mut(id) {
                    service.rules.values_mut().for_each(|proof| *proof = None);
                    service.proofs = 0;
                }
            }
            Err(error) => {
                log::warn!("cannot reset a dead service's peers: {error}; see usnetd's limits");
                self.forget(id);
            }
        }
    }

    /// Removes the services that have died without hanging up, because a forked child has a copy
    /// of the connection.
    pub(super) fn remove_dead(&mut self) {
        let dead = self.iter().filter(|(_, it)| it.abandoned_table().is_some());
        for id in Vec::from_iter(dead.map(|(id, _)| id)) {
            self.remove(id);
        }
    }

    /// Sends the resets that are due. Returns whether that has freed any claims.
    pub(super) fn advance_departures(&mut self, now: Instant) -> bool {
        let mut over = Vec::new();
        for (&id, resets) in &mut self.departures {
            let service = &self.table[&id];
            let table = service.abandoned_table();
            if table.is_none_or(|table| resets.advance(table, now)) {
                over.push(id);
            } else if resets.is_overdue(now) {
                log::warn!(
                    "the wire is too full to reset all peers of {:?}",
                    service.name
                );
                over.push(id);
            }
        }
        over.iter().for_each(|&id| self.forget(id));
        !over.is_empty()
    }

    /// Whether `request` should wait for a dead service to give up its claims.
    pub(super) fn is_obstructed(&self, request: &Request) -> bool {
        let mut departing = self.departures.keys().filter_map(|&id| self.get(id));
        departing.any(|service| service.may_obstruct(request))
    }

    fn forget(&mut self, id: StackId) {
        self.fabric.remove(id);
        let resets = self.departures.remove(&id);
        let Some(mut service) = self.table.remove(&id) else {
            return;
        };
        if service.channel.is_some() {
            log::debug!("service {} ({:?}) has left", id.0, service.name);
        }
        // Its ports are free before the next request is read.
        service.rules.clear();
        let rest = (service.connection, service.published, resets);
        self.errands.run(id, service.who.uid, move || drop(rest));
    }
}
