//! Whether a service may have the ports, addresses and groups that it asks for.

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::process::{Resource, getrlimit};
use usnet_channel::control::{Code, MAX_RULES, Refusal, Rule};
use usnet_matcher::{ClaimError, LinkId, Registry, Sharing, StackId};
use usnet_packet::protocol::TCP;
use usnet_tapdev::Credentials;

use super::reservation::{self, Proof};
use super::services::{Service, Services};
use super::{rules, sharing};
use crate::config::Grant;

/// One user's proofs may take this part of the daemon's descriptors.
const DESCRIPTOR_SHARE: u64 = 4;

/// A rule that is about to be put in force.
struct Entry {
    rule: Rule,
    /// The service has it already, and has been draining it.
    resumes: bool,
}

impl Entry {
    fn apply(&self, registry: &mut Registry, id: StackId) -> Result<(), ClaimError> {
        let (rule, sharing) = (rules::for_matcher(&self.rule), sharing::of(&self.rule));
        match self.resumes {
            true => registry.set_sharing(id, &rule, sharing),
            false => registry.claim_sharing(id, rule, sharing),
        }
    }

    fn undo(&self, registry: &mut Registry, id: StackId) {
        let rule = rules::for_matcher(&self.rule);
        if self.resumes {
            // It was draining a moment ago, so nothing can be in the way.
            let _ = registry.set_sharing(id, &rule, Sharing::Draining);
        } else {
            registry.release(id, &rule);
        }
    }
}

impl Services {
    /// Claims all of `rules` or none, and keeps the proof of each for as long as the claim lasts.
    /// Without `proofs` the daemon binds the ports, and returns the sockets unless the
    /// client is in another network namespace.
    pub(super) fn claim(
        &mut self,
        id: StackId,
        rules: &[Rule],
        proofs: Vec<Proof>,
    ) -> Result<Vec<OwnedFd>, Refusal> {
        if rules.len() > MAX_RULES || !(proofs.is_empty() || proofs.len() == rules.len()) {
            let message =
                format!("a claim has at most {MAX_RULES} rules, and a proof for each or for none");
            return Err(Refusal::new(Code::Invalid, message));
        }
        let (service, mut proofs) = (self.attached(id)?, proofs.into_iter());
        let (mut fresh, mut entries, mut reservations) = (HashMap::new(), Vec::new(), Vec::new());
        for rule in rules {
            let shown = proofs.next();
            let key = rule.without_flags();
            let resumes = service.membership.draining.contains(&key) && !rule.draining;
            if (service.rules.contains_key(&key) && !resumes) || fresh.contains_key(&key) {
                continue;
            }
            let is_shown = shown.is_some();
            let proof = self.authorise(service, rule, shown)?;
            let is_due = !is_shown && !rule.draining && !service.connection.is_foreign;
            if let Some(reservation) = proof.as_ref().filter(|_| is_due) {
                reservations.push(reservation::hand_over(rule, reservation)?);
            }
            fresh.insert(key, proof);
            entries.push(Entry {
                rule: *rule,
                resumes,
            });
        }
        self.check_descriptors(service.who.uid, fresh.values().flatten().count())?;
        self.enter(id, &entries)?;
        if let Some(service) = self.get_mut(id) {
            for (rule, proof) in fresh {
                service.proofs += usize::from(proof.is_some());
                let replaced = service.rules.insert(rule, proof).flatten();
                service.proofs -= usize::from(replaced.is_some());
            }
            for Entry { rule, .. } in entries {
                match rule.draining {
                    true => service.membership.draining.insert(rule.without_flags()),
                    false => service.membership.draining.remove(&rule.without_flags()),
                };
            }
        }
        Ok(reservations)
    }

    /// Puts all of `entries` in force, or none.
    fn enter(&mut self, id: StackId, entries: &[Entry]) -> Result<(), Refusal> {
        let service = self.attached(id)?;
        let (user, can_share) = (service.who.uid, service.can_share());
        let has_listener =
            (entries.iter()).any(|it| it.rule.protocol == TCP && !it.rule.replies_only);
        self.fabric.edit(|registry| {
            let undo = |registry: &mut Registry, done: &[Entry]| {
                done.iter().for_each(|entry| entry.undo(registry, id));
            };
            for (done, entry) in entries.iter().enumerate() {
                let applied = entry.apply(registry, id).map_err(refusal);
                applied.inspect_err(|_| undo(registry, &entries[..done]))?;
            }
            if !has_listener || registry.shared_ports(id).is_empty() {
                return Ok(());
            }
            if !can_share {
                undo(registry, entries);
                let message = "another process still has connections on this port; wait for it";
                return Err(Refusal::new(Code::InUse, message));
            }
            sharing::introduce(&mut self.table, registry, user);
            Ok(())
        })
    }

    /// Keeps one user from taking the descriptors that the daemon needs for others.
    pub(super) fn check_descriptors(&self, user: u32, more: usize) -> Result<(), Refusal> {
        let services = self.iter().filter(|(_, service)| service.who.uid == user);
        let held: usize = services
            .map(|(_, service)| service.proofs + service.memberships.len())
            .sum();
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / DESCRIPTOR_SHARE;
        if more > 0 && (held + more) as u64 > limit {
            let message = format!(
                "user {user} may hold {limit} ports; release some, or raise usnetd's limit on open files"
            );
            return Err(Refusal::new(Code::Quota, message));
        }
        Ok(())
    }

    /// Checks that `service` may have `rule`, and returns the proof if it needs one: the `proof`
    /// shown, or else a socket that the daemon has bound.
    fn authorise(
        &self,
        service: &Service,
        rule: &Rule,
        proof: Option<Proof>,
    ) -> Result<Option<Proof>, Refusal> {
        if rule
            .address
            .is_some_and(|address| service.addresses.contains(&address))
        {
            return Ok(None);
        }
        // Whoever binds such an address means that network, which would not be served.
        if let Some(address) = rule.address.filter(|it| self.other_networks.contains(it)) {
            let message =
                format!("{address} is on an interface that usnetd does not serve; bind another");
            return Err(Refusal::new(Code::NoSuchAddress, message));
        }
        let port = rule.port.filter(|_| reservation::has_ports(rule.protocol));
        if port == Some(0) {
            return Err(Refusal::new(
                Code::Invalid,
                "port 0 cannot be claimed; bind it, and claim the port that comes",
            ));
        }
        // While its successor listens, a draining service's own socket proves nothing.
        if rule.draining && self.user_listens_on(service.who.uid, rule) {
            return Ok(None);
        }
        if let (Some(_), Some(proof)) = (port, proof) {
            return self.registrar.check(rule, &proof).map(|()| Some(proof));
        }
        let granted = |grant: &Grant| {
            grant
                .ports
                .iter()
                .any(|granted| granted.covers(rule.protocol, rule.port))
        };
        let is_granted = self.is_granted(&service.who, granted);
        if !is_granted && !port.is_some_and(reservation::is_unprivileged) {
            let what = port.map_or(format!("all of protocol {}", rule.protocol), |port| {
                format!("port {port}")
            });
            return Err(denied(&what, service));
        }
        if port.is_some() && service.connection.is_foreign {
            return self.reserve_for_container(service, rule).map(Some);
        }
        // A shared port's socket would be the daemon's user's, and so could join that user's listeners.
        if !is_granted && (rule.shard.is_some() || rule.reuse_port) {
            return Err(Refusal::new(
                Code::Denied,
                "a shared port needs a proof; send a socket that is bound with SO_REUSEPORT",
            ));
        }
        port.map(|_| self.registrar.reserve(rule)).transpose()
    }

    fn is_granted(&self, who: &Credentials, covers: impl Fn(&Grant) -> bool) -> bool {
        self.is_operator(who)
            || self
                .grants
                .iter()
                .any(|grant| grant.applies_to(who) && covers(grant))
    }

    /// Frees the ports in the switch, and only then in the kernel.
    pub(super) fn release(&mut self, id: StackId, rules: &[Rule]) {
        // A port's last packet, such as a reset, is sent just before its release.
        self.fabric.call_all(move |worker| worker.catch_up(id));
        let Some(service) = self.get_mut(id) else {
            return;
        };
        let held = rules.iter().filter_map(|rule| {
            service.membership.draining.remove(&rule.without_flags());
            service.rules.remove_entry(&rule.without_flags())
        });
        let (rules, proofs): (Vec<_>, Vec<_>) = held
            .map(|(rule, proof)| (rules::for_matcher(&rule), proof))
            .unzip();
        service.proofs -= proofs.iter().flatten().count();
        self.fabric
            .edit(|registry| release_all(registry, id, &rules));
    }

    pub(super) fn add_address(&mut self, id: StackId, address: IpAddr) -> Result<(), Refusal> {
        let service = self.attached(id)?;
        if service.addresses.contains(&address) {
            return Ok(());
        }
        if !self.is_granted(&service.who, |grant| {
            grant.addresses.iter().any(|net| net.contains(&address))
        }) {
            return Err(denied(&format!("the address {address}"), service));
        }
        self.fabric
            .edit(|registry| registry.claim_address(id, address))
            .map_err(refusal)?;
        if let Some(service) = self.get_mut(id) {
            service.addresses.push(address);
        }
        Ok(())
    }

    pub(super) fn join(&mut self, id: StackId, link: LinkId, group: IpAddr) -> Result<(), Refusal> {
        self.attached(id)?;
        self.fabric
            .edit(|registry| registry.join_on(id, link, group))
            .map_err(refusal)
    }

    pub(super) fn leave(&mut self, id: StackId, link: LinkId, group: IpAddr) {
        self.fabric
            .edit(|registry| registry.leave_on(id, link, group));
        if let Some(service) = self.get_mut(id) {
            service.memberships.remove(&(link, group));
        }
    }

    pub(super) fn attached(&self, id: StackId) -> Result<&Service, Refusal> {
        let service = self.get(id).filter(|service| service.channel.is_some());
        service
            .ok_or_else(|| Refusal::new(Code::Invalid, "this client has no channel; attach first"))
    }
}

fn release_all(registry: &mut Registry, id: StackId, rules: &[usnet_matcher::Rule]) {
    for rule in rules {
        registry.release(id, rule);
    }
}

fn denied(what: &str, service: &Service) -> Refusal {
    let user = service.who.uid;
    Refusal::new(
        Code::Denied,
        format!("user {user} may not have {what}; add a [[grant]] to usnetd's configuration"),
    )
}

pub(super) fn refusal(error: ClaimError) -> Refusal {
    let code = match error {
        ClaimError::InUse { .. } | ClaimError::AddressInUse { .. } => Code::InUse,
        ClaimError::AddressNotAvailable(_) => Code::NoSuchAddress,
        ClaimError::Quota { .. } => Code::Quota,
        _ => Code::Invalid,
    };
    match error {
        ClaimError::InUse {
            owner: StackId::KERNEL,
        } => Refusal::new(
            code,
            "usnetd exposes this port or protocol for the kernel; take it out of its `kernel-port`",
        ),
        ClaimError::InUse { .. } => Refusal::new(
            code,
            "another service has this port or protocol; `usnetd status` shows which",
        ),
        _ => Refusal::new(code, error),
    }
}
