//! Whether a service may have the ports, addresses and groups that it asks for.

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::process::{Resource, getrlimit};
use usnet_channel::control::{Code, MAX_RULES, Refusal, Rule};
use usnet_matcher::{ClaimError, Registry, StackId};
use usnet_tapdev::Credentials;

use super::reservation::{self, Proof};
use super::rules;
use super::services::{Service, Services};
use crate::config::Grant;

/// One user's proofs may take this part of the daemon's descriptors.
const DESCRIPTOR_SHARE: u64 = 4;

impl Services {
    /// Claims all of `rules` or none, and keeps the proof of each for as long as the claim lasts.
    /// Without `proofs` the daemon binds the ports, and returns the sockets.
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
        let (mut fresh, mut reservations) = (HashMap::new(), Vec::new());
        for rule in rules {
            let shown = proofs.next();
            if service.rules.contains_key(rule) || fresh.contains_key(rule) {
                continue;
            }
            let is_shown = shown.is_some();
            let proof = self.authorise(service, rule, shown)?;
            if let Some(reservation) = proof.as_ref().filter(|_| !is_shown) {
                reservations.push(reservation::hand_over(rule, reservation)?);
            }
            fresh.insert(*rule, proof);
        }
        self.check_descriptors(service.who.uid, fresh.values().flatten().count())?;
        let wanted: Vec<_> = fresh.keys().map(rules::for_matcher).collect();
        let claimed = self.fabric.edit(|registry| {
            wanted.iter().enumerate().try_for_each(|(done, rule)| {
                let claimed = registry.claim(id, *rule);
                claimed.inspect_err(|_| release_all(registry, id, &wanted[..done]))
            })
        });
        claimed.map_err(refusal)?;
        if let Some(service) = self.get_mut(id) {
            service.proofs += fresh.values().flatten().count();
            service.rules.extend(fresh);
        }
        Ok(reservations)
    }

    /// Keeps one user from taking the descriptors that the daemon needs for others.
    fn check_descriptors(&self, user: u32, more: usize) -> Result<(), Refusal> {
        let services = self.iter().filter(|(_, service)| service.who.uid == user);
        let held: usize = services.map(|(_, service)| service.proofs).sum();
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
        let port = rule.port.filter(|_| reservation::has_ports(rule.protocol));
        if port == Some(0) {
            return Err(Refusal::new(
                Code::Invalid,
                "port 0 cannot be claimed; bind it, and claim the port that comes",
            ));
        }
        if let (Some(_), Some(proof)) = (port, proof) {
            return self.registrar.check(rule, &proof).map(|()| Some(proof));
        }
        let granted = |grant: &Grant| {
            grant
                .ports
                .iter()
                .any(|granted| (granted.protocol, granted.port) == (rule.protocol, rule.port))
        };
        let is_granted = self.is_granted(&service.who, granted);
        if !is_granted && !port.is_some_and(reservation::is_unprivileged) {
            let what = port.map_or(format!("all of protocol {}", rule.protocol), |port| {
                format!("port {port}")
            });
            return Err(denied(&what, service));
        }
        // A shard's socket would be the daemon's user's, and so could join that user's listeners.
        if !is_granted && rule.shard.is_some() {
            return Err(Refusal::new(
                Code::Denied,
                "a shard needs a proof; send a socket that is bound with SO_REUSEPORT",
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
        let held = rules
            .iter()
            .filter_map(|rule| service.rules.remove_entry(rule));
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

    pub(super) fn join(&mut self, id: StackId, group: IpAddr) -> Result<(), Refusal> {
        self.attached(id)?;
        self.fabric
            .edit(|registry| registry.join(id, group))
            .map_err(refusal)
    }

    pub(super) fn leave(&mut self, id: StackId, group: IpAddr) {
        self.fabric.edit(|registry| registry.leave(id, group));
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
