//! The calls that change what stacks hold. Given in the same order, they have the same results in
//! every worker's matcher.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use crate::address::{Address, Tuple};
use crate::config::Limits;
use crate::matcher::seconds;
use crate::packet::has_ports;
use crate::tables::{Entry, FlowKey, HolderId, Space};
use crate::{
    ClaimError, ClosedPorts, Connection, FlowState, Local, Matcher, Place, Quotas, Role, Rule,
    StackId,
};

impl Matcher {
    /// Adds a service, whose quotas are those of `user`.
    pub fn add_stack(&mut self, stack: StackId, user: u32, place: Place) -> Result<(), ClaimError> {
        self.stacks
            .add(stack, user, place, self.limits.of(user).stacks_per_user)
    }

    /// Removes a service with all that it holds. Its number and its ports are free at once.
    ///
    /// From then on its TCP peers are reset, so do not call this on the way to a restart.
    pub fn remove_stack(&mut self, stack: StackId) {
        let Some(removed) = self.stacks.remove(stack) else {
            return;
        };
        for (rule, space) in removed.rules {
            self.remove_rule(stack, space, &rule);
        }
        for group in removed.groups {
            self.remove_member(stack, group);
        }
        self.addresses
            .release(stack, removed.addresses.into_values());
    }

    /// Gives a service a rule, unless it overlaps one of another stack.
    ///
    /// The caller decides whether the service has the right to the port.
    pub fn claim(&mut self, stack: StackId, rule: Rule) -> Result<(), ClaimError> {
        let (space, entry) = self.prepare(stack, rule)?;
        let (holder, account) = self.stacks.get_mut(stack)?;
        let user = holder
            .user
            .ok_or(ClaimError::Invalid("the kernel's rules are set together"))?;
        if holder.rules.contains_key(&rule) {
            return Err(ClaimError::InUse { owner: stack });
        }
        ClaimError::check_quota(
            "rules per user",
            account.rules,
            self.limits.of(user).rules_per_user,
        )?;
        account.rules += 1;
        holder.rules.insert(rule, space);
        self.rules
            .insert(space, self.flows.open_holder(stack, user), entry);
        Ok(())
    }

    /// Takes a rule and its flows from a service. Returns whether it had the rule.
    pub fn release(&mut self, stack: StackId, rule: &Rule) -> bool {
        if stack != StackId::KERNEL
            && let Ok((holder, account)) = self.stacks.get_mut(stack)
            && let Some(space) = holder.rules.remove(rule)
        {
            account.rules -= 1;
            self.remove_rule(stack, space, rule);
            return true;
        }
        false
    }

    /// Replaces the ports on which the kernel can be reached, or fails and changes nothing.
    ///
    /// Connections to a port that is no longer exposed go on as flows.
    pub fn set_kernel_rules(&mut self, rules: &[Rule]) -> Result<(), ClaimError> {
        let mut added = Vec::new();
        for rule in rules {
            if rule.role != Role::Listener || rule.shard.is_some() {
                return Err(ClaimError::Invalid(
                    "the kernel's rules must be plain listeners",
                ));
            }
            added.push(self.prepare(StackId::KERNEL, *rule)?);
        }
        let (kernel, _) = self.stacks.get_mut(StackId::KERNEL)?;
        for (rule, space) in kernel.rules.extract_if(.., |rule, _| !rules.contains(rule)) {
            if let Some(holder) = self.rules.remove(StackId::KERNEL, space, &rule) {
                self.flows.close_holder(holder);
            }
        }
        for (space, entry) in added {
            if kernel.rules.insert(entry.rule, space).is_none() {
                self.rules
                    .insert(space, self.flows.open_holder(StackId::KERNEL, 0), entry);
            }
        }
        Ok(())
    }

    /// Gives a service an address, which only stacks of the same user can hold as well.
    ///
    /// The switch answers ARP, neighbour solicitations and ping for it. Its ports still need rules.
    /// While the kernel has the same address, the kernel's comes first.
    pub fn claim_address(&mut self, stack: StackId, address: IpAddr) -> Result<(), ClaimError> {
        let (holder, account) = self.stacks.get_mut(stack)?;
        let user = holder.user.ok_or(ClaimError::Invalid(
            "the kernel's addresses are set together",
        ))?;
        let limit = self.limits.of(user).addresses_per_user;
        ClaimError::check_quota("addresses per user", account.addresses, limit)?;
        let site = self.addresses.claim(stack, user, address.into())?;
        account.addresses += 1;
        holder.addresses.insert(address.into(), site);
        Ok(())
    }

    /// Takes an address and the rules on it from a service. Returns whether it had the address.
    pub fn release_address(&mut self, stack: StackId, address: IpAddr) -> bool {
        let Ok((holder, account)) = self.stacks.get_mut(stack) else {
            return false;
        };
        let Some(site) = holder.addresses.remove(&address.into()) else {
            return false;
        };
        let rules: Vec<_> = holder
            .rules
            .extract_if(.., |_, space| *space == site.space)
            .collect();
        account.addresses -= 1;
        account.rules -= rules.len();
        for (rule, space) in rules {
            self.remove_rule(stack, space, &rule);
        }
        self.addresses.release(stack, [site]);
        true
    }

    /// Lets a service's listeners receive a multicast group, or with 255.255.255.255, broadcasts.
    ///
    /// Only the kernel speaks IGMP and MLD, so the group must be joined on a kernel socket too.
    pub fn join(&mut self, stack: StackId, group: IpAddr) -> Result<(), ClaimError> {
        let group = Address::from(group);
        if !group.is_multicast() && group != Address::BROADCAST {
            return Err(ClaimError::Invalid(
                "only a multicast address or 255.255.255.255 can be joined",
            ));
        }
        let (holder, account) = self.stacks.get_mut(stack)?;
        let user = holder
            .user
            .ok_or(ClaimError::Invalid("the kernel joins groups by itself"))?;
        if !holder.groups.contains(&group) {
            let limit = self.limits.of(user).groups_per_user;
            ClaimError::check_quota("groups per user", account.groups, limit)?;
            account.groups += 1;
            holder.groups.insert(group);
            self.members.entry(group).or_default().push(stack);
        }
        Ok(())
    }

    /// Undoes [`Self::join`]. Returns whether the service was in the group.
    pub fn leave(&mut self, stack: StackId, group: IpAddr) -> bool {
        if let Ok((holder, account)) = self.stacks.get_mut(stack)
            && holder.groups.remove(&group.into())
        {
            account.groups -= 1;
            self.remove_member(stack, group.into());
            return true;
        }
        false
    }

    /// Sets the shared addresses, each with its prefix length: all that the kernel's interface has,
    /// up to 4,096. Rules and flows on one that goes are kept in case it comes back.
    pub fn set_addresses(&mut self, addresses: &[IpNet]) {
        for site in self.addresses.set_shared(addresses) {
            self.flows.remove_site(site);
        }
        self.rules.forget();
    }

    /// Sets the longest IP packet that the wire carries.
    pub fn set_mtu(&mut self, mtu: u16) {
        self.config.mtu = mtu;
    }

    /// Sets how closed ports answer remote hosts.
    pub fn set_closed_ports(&mut self, closed: ClosedPorts) {
        self.config.closed = closed;
    }

    /// Sets the bounds on the tables, for every user. What is held beyond them stays.
    pub fn set_quotas(&mut self, quotas: Quotas) {
        self.limits = Limits::new(quotas);
    }

    /// Gives one user other bounds, until the next [`Self::set_quotas`].
    /// Only those that are per user count.
    pub fn set_user_quotas(&mut self, user: u32, quotas: Quotas) {
        self.limits.by_user.insert(user, quotas);
    }

    /// Opens or refreshes the flows of the kernel's connected TCP and UDP sockets.
    ///
    /// Given before the first frame, this lets connections outlive a restart. Given regularly, it
    /// lets them idle for ever. Sockets that do not use the switch are skipped.
    pub fn keep_kernel_flows(&mut self, sockets: &[Connection], now: Duration) {
        if self.config.kernel == Place::Elsewhere {
            return;
        }
        self.set_time(now);
        for socket in sockets.iter().filter(|socket| has_ports(socket.protocol)) {
            let tuple = Tuple {
                protocol: socket.protocol,
                local: socket.local.ip().into(),
                local_port: socket.local.port(),
                remote: socket.remote.ip().into(),
                remote_port: socket.remote.port(),
            };
            if let Some(site) = self.addresses.find_shared(tuple.local)
                && tuple.remote.is_unicast()
                && self.addresses.find_shared(tuple.remote).is_none()
            {
                // Over the quota the socket goes without, and its next frame is counted as a drop.
                let _ = self.flows.update(
                    FlowKey::new(site, &tuple),
                    HolderId::kernel(tuple.protocol),
                    &self.limits,
                    seconds(now),
                    |state| Some(FlowState::after_listing(state, tuple.protocol)),
                );
            }
        }
    }

    /// Says that all sockets of a listing that `began` at that time have been given to
    /// [`Self::keep_kernel_flows`]. An idle connection's flow ends when two listings lack it.
    pub fn finish_kernel_listing(&mut self, began: Duration) {
        self.flows.finish_listing(seconds(began));
    }

    /// Finds where a rule belongs, and checks it against those of other stacks.
    fn prepare(&self, stack: StackId, rule: Rule) -> Result<(Space, Entry), ClaimError> {
        let holder = self.stacks.get(stack).ok_or(ClaimError::NoSuchStack)?;
        let (mut own, mut is_group) = (None, false);
        if let Local::Address(ip) = rule.local {
            // Own first: a rule granted without proof must not land on an address the kernel took.
            own = holder.addresses.get(&ip.into()).copied();
            is_group = own.is_none() && self.addresses.is_group(ip.into());
            let is_shared = self.addresses.find_shared(ip.into()).is_some();
            // The operator may expose a port on an address that DHCP has yet to bring.
            if own.is_none() && !is_group && !is_shared && stack != StackId::KERNEL {
                return Err(ClaimError::AddressNotAvailable(ip));
            }
        }
        rule.validate(own.is_some())?;
        let space = own.map_or(Space::SHARED, |site| site.space);
        let mut rivals = Vec::new();
        if let (Some(site), None) = (own, rule.port) {
            let others = self
                .addresses
                .holders(site)
                .iter()
                .filter(|&&other| other != stack);
            let rules = others
                .filter_map(|&other| self.stacks.get(other))
                .flat_map(|other| &other.rules);
            rivals.extend(rules.filter_map(|(rule, on)| rule.port.filter(|_| *on == space)));
        }
        let entry = Entry::new(rule, stack, holder.user, holder.place, is_group);
        self.rules.check(space, &entry, &rivals)?;
        Ok((space, entry))
    }

    fn remove_rule(&mut self, stack: StackId, space: Space, rule: &Rule) {
        if let Some(holder) = self.rules.remove(stack, space, rule) {
            self.flows.close_holder(holder);
        }
    }

    fn remove_member(&mut self, stack: StackId, group: Address) {
        if let Some(members) = self.members.get_mut(&group) {
            members.retain(|&member| member != stack);
            if members.is_empty() {
                self.members.remove(&group);
            }
        }
    }
}
