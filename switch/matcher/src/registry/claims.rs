//! Claims on ports: each has one owner, which is the kernel, a service, or a group of one user's.

use usnet_packet::protocol::TCP;

use crate::address::Address;
use crate::table::{Claim, ClaimId, Ports, Site};
use crate::tracker::Holder;
use crate::{ClaimError, Local, Registry, Role, Rule, Sharing, StackId};

/// Bounds the search among a user's rules that differ only in address, remote or shard.
const MAX_RULES_PER_PORT: usize = 256;
/// A service may have had a port on several addresses. The peers of further ones time out.
const MAX_ABANDONED_PER_PORT: usize = 4;

impl Registry {
    /// Gives a service a rule, unless it overlaps one of another stack.
    ///
    /// The caller decides whether the service has the right to the port.
    pub fn claim(&mut self, stack: StackId, rule: Rule) -> Result<(), ClaimError> {
        self.claim_sharing(stack, rule, Sharing::Exclusive)
    }

    /// [`Self::claim`] for a TCP listener that other services of the same user may have too.
    pub fn claim_sharing(
        &mut self,
        stack: StackId,
        rule: Rule,
        sharing: Sharing,
    ) -> Result<(), ClaimError> {
        let claim = Claim {
            sharing,
            ..self.describe(stack, rule)?
        };
        let site = self.check(&claim)?;
        let limit = self.quotas_of(stack)?.rules_per_user;
        let (holdings, account, _) = self.service(stack)?;
        if holdings.rules.contains_key(&rule) {
            return Err(ClaimError::InUse { owner: stack });
        }
        ClaimError::check_quota("rules per user", account.rules, limit)?;
        account.rules += 1;
        holdings.rules.insert(rule, site);
        self.insert(site, claim);
        Ok(())
    }

    /// Changes how a service shares a rule that it has, or fails and changes nothing.
    pub fn set_sharing(
        &mut self,
        stack: StackId,
        rule: &Rule,
        sharing: Sharing,
    ) -> Result<(), ClaimError> {
        let held = self.service(stack)?.0.rules.get(rule).copied();
        let site = held.ok_or(ClaimError::Invalid("the service has not claimed this port"))?;
        let changed = Claim {
            sharing,
            ..self.describe(stack, *rule)?
        };
        self.check_rivals(site, &changed)?;
        self.edit_port(site, changed.filed_under(), |claims| {
            let held = claims
                .iter_mut()
                .filter(|claim| (claim.stack, claim.rule) == (stack, *rule));
            held.for_each(|claim| claim.sharing = sharing);
        });
        Ok(())
    }

    /// The ports on which a service also gets segments of other services' connections.
    pub fn shared_ports(&self, stack: StackId) -> Vec<u16> {
        let rules = self
            .stacks
            .get(&stack)
            .into_iter()
            .flat_map(|holdings| &holdings.rules);
        let mut ports: Vec<_> = rules
            .filter_map(|(rule, &site)| {
                let claims = self.ports(site).on(rule.port?);
                let ours = claims
                    .iter()
                    .find(|claim| (claim.stack, claim.rule) == (stack, *rule))?;
                claims
                    .iter()
                    .any(|other| ours.shares_with(other))
                    .then_some(rule.port?)
            })
            .collect();
        ports.sort_unstable();
        ports.dedup();
        ports
    }

    /// Takes a rule and its flows from a service. Returns whether it had the rule.
    pub fn release(&mut self, stack: StackId, rule: &Rule) -> bool {
        let Ok((holdings, account, _)) = self.service(stack) else {
            return false;
        };
        if !holdings.rules.contains_key(rule) {
            return false;
        }
        account.rules -= 1;
        self.remove(stack, rule);
        true
    }

    /// Finds the own address that a new claim is on, if any, and checks it against all others.
    pub(super) fn check(&self, claim: &Claim) -> Result<Option<Site>, ClaimError> {
        let (stack, rule) = (claim.stack, claim.rule);
        // Own first: a rule granted without proof must not land on an address that the kernel took.
        let site = claim
            .address
            .and_then(|address| self.stacks[&stack].addresses.get(&address).copied());
        // The operator may expose a port on an address that DHCP has yet to bring.
        if let (Some(address), None, Some(_)) = (claim.address, site, claim.user)
            && !self.table.is_shared(address)
            && !self.table.is_group(address)
        {
            return Err(ClaimError::AddressNotAvailable(address.ip()));
        }
        rule.validate(site.is_some())?;
        self.check_rivals(site, claim)?;
        // Counted by user, or listeners on a group could crowd out the port's owner.
        let on_port = self.ports(site).on(rule.port.unwrap_or(0)).iter();
        let used = on_port
            .filter(|other| other.user == claim.user && other.rule.protocol == rule.protocol);
        let limit = claim.user.map_or(usize::MAX, |_| MAX_RULES_PER_PORT);
        ClaimError::check_quota("rules on one port", used.count(), limit)?;
        Ok(site)
    }

    fn check_rivals(&self, site: Option<Site>, claim: &Claim) -> Result<(), ClaimError> {
        if claim.sharing != Sharing::Exclusive && !claim.is_tcp_listener() {
            return Err(ClaimError::Invalid(
                "only a TCP listener's port can be shared",
            ));
        }
        // Any number of stacks may listen to a group.
        let is_on_group = |claim: &Claim| {
            site.is_none() && claim.address.is_some_and(|it| self.table.is_group(it))
        };
        let conflicts = |other: &&Claim| {
            let is_sibling = claim.user == other.user && claim.rule.is_sibling(&other.rule);
            claim.overlaps(other) && !is_sibling && !claim.shares_with(other) && !is_on_group(other)
        };
        let ports = self.ports(site);
        let rival = match claim.rule.port {
            _ if is_on_group(claim) => None,
            Some(port) if claim.last_port.is_none() => {
                ports.on(port).iter().chain(ports.on(0)).find(conflicts)
            }
            _ => ports.iter().find(conflicts),
        };
        rival.map_or(Ok(()), |rival| {
            Err(ClaimError::InUse { owner: rival.stack })
        })
    }

    /// `rule` as a claim that is not in force yet.
    pub(super) fn describe(&self, stack: StackId, rule: Rule) -> Result<Claim, ClaimError> {
        let (address, families) = match rule.local {
            Local::Shared => (None, [true, true]),
            Local::SharedV4 => (None, [false, true]),
            Local::SharedV6 => (None, [true, false]),
            Local::Address(address) => {
                let address = Address::from(address);
                (Some(address), [!address.is_v4(), address.is_v4()])
            }
        };
        let holdings = self.stacks.get(&stack).ok_or(ClaimError::NoSuchStack)?;
        Ok(Claim {
            id: ClaimId(0),
            stack,
            user: holdings.user,
            needs_flow: rule.role == Role::RepliesOnly && !holdings.has_flows_elsewhere,
            rule,
            last_port: None,
            sharing: Sharing::Exclusive,
            has_sharers: false,
            address,
            families,
            is_for_all: rule.remote.is_none() && rule.remote_port.is_none() && rule.shard.is_none(),
            counter: 0,
        })
    }

    pub(super) fn insert(&mut self, site: Option<Site>, mut claim: Claim) {
        claim.id = self.next_claim_id();
        claim.counter = self.counters.insert(());
        let table = self.edit();
        table.counters = table.counters.max(claim.counter + 1);
        if let Some(port) = shared_tcp_port(site, &claim.rule)
            && !table.abandoned_ports.on(port).is_empty()
        {
            table.abandoned_ports.set(port, &[]);
        }
        self.edit_port(site, claim.filed_under(), |claims| claims.push(claim));
    }

    fn remove(&mut self, stack: StackId, rule: &Rule) {
        let site = self
            .stacks
            .entry(stack)
            .or_default()
            .rules
            .remove(rule)
            .flatten();
        let mut on_port = self.ports(site).on(rule.port.unwrap_or(0)).iter();
        if let Some(&claim) = on_port.find(|claim| (claim.stack, claim.rule) == (stack, *rule)) {
            self.withdraw(site, claim);
        }
    }

    pub(super) fn withdraw(&mut self, site: Option<Site>, claim: Claim) {
        let (stack, rule) = (claim.stack, &claim.rule);
        self.edit_port(site, claim.filed_under(), |claims| {
            claims.retain(|other| other.id != claim.id);
        });
        self.claim_ids.remove(&claim.id);
        self.counters.remove(claim.counter);
        if let Some(port) = shared_tcp_port(site, rule).filter(|_| stack != StackId::KERNEL) {
            let abandoned = &mut self.edit().abandoned_ports;
            let earlier = abandoned.on(port).iter().take(MAX_ABANDONED_PER_PORT - 1);
            let claims: Vec<_> = [claim].into_iter().chain(earlier.copied()).collect();
            abandoned.set(port, &claims);
        }
    }

    /// Numbers go round, so that the flows of a claim are long gone when its number comes again.
    fn next_claim_id(&mut self) -> ClaimId {
        loop {
            self.last_claim_id = ClaimId(self.last_claim_id.0 % Holder::MAX_CLAIM + 1);
            if self.claim_ids.insert(self.last_claim_id) {
                return self.last_claim_id;
            }
        }
    }

    fn ports(&self, site: Option<Site>) -> &Ports {
        let own = site.and_then(|site| self.table.own_address(site));
        own.map_or(&self.table.shared_ports, |own| &own.ports)
    }

    fn edit_port(&mut self, site: Option<Site>, port: u16, edit: impl FnOnce(&mut Vec<Claim>)) {
        let mut claims = self.ports(site).on(port).to_vec();
        edit(&mut claims);
        let willing = claims
            .iter()
            .filter(|claim| claim.sharing != Sharing::Exclusive);
        let willing: Vec<_> = willing.copied().collect();
        for claim in &mut claims {
            claim.has_sharers = claim.sharing == Sharing::Draining
                || willing.iter().any(|other| claim.shares_with(other));
        }
        match site {
            Some(site) => self.edit_own_address(site, |own| own.ports.set(port, &claims)),
            None => self.edit().shared_ports.set(port, &claims),
        }
    }
}

impl Claim {
    fn is_tcp_listener(&self) -> bool {
        self.rule.protocol == TCP && self.rule.port.is_some() && self.is_listener()
    }

    /// Whether both cover some local end. Remotes are not compared: a port has one owner, so no
    /// rule can shadow another stack's.
    fn overlaps(&self, other: &Self) -> bool {
        let addresses_meet = match (self.address, other.address) {
            (Some(address), _) => other.covers(address),
            (_, Some(address)) => self.covers(address),
            (None, None) => (0..2).any(|family| self.families[family] && other.families[family]),
        };
        addresses_meet
            && self.rule.protocol == other.rule.protocol
            && self.stack != other.stack
            && !self.leaves_alone(other)
            && !other.leaves_alone(self)
    }

    /// Whether this is a range that lacks the port of `other`, or gives it up. It gives up a port
    /// that a service connects from, since Linux picks those without knowing of the range.
    fn leaves_alone(&self, other: &Self) -> bool {
        let has_port = other.rule.port.is_some_and(|port| self.spans(port));
        self.last_port.is_some() && !(has_port && other.is_listener())
    }

    /// Whether the two overlap by consent, so that either may have a connection.
    fn shares_with(&self, other: &Self) -> bool {
        let consent = matches!(
            (self.sharing, other.sharing),
            (Sharing::Draining, _)
                | (_, Sharing::Draining)
                | (Sharing::ReusePort, Sharing::ReusePort)
        );
        let are_alike =
            self.user == other.user && self.is_tcp_listener() && other.is_tcp_listener();
        consent && are_alike && self.overlaps(other) && !self.rule.is_sibling(&other.rule)
    }
}

fn shared_tcp_port(site: Option<Site>, rule: &Rule) -> Option<u16> {
    rule.port.filter(|_| site.is_none() && rule.protocol == TCP)
}
