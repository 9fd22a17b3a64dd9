//! Keeps the books on stacks and what they hold, and makes each next [`Table`].

mod addresses;
mod claims;
mod exposure;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use slab::Slab;

pub use self::exposure::Exposure;
use crate::address::Address;
use crate::keyed::Keyed;
use crate::table::{Addresses, ClaimId, Ending, Link, Ports, Site};
use crate::{ClaimError, ClosedPorts, LinkId, Quotas, Rule, StackId, Table};

/// Decides who may have which address and port. It sees no frames.
pub struct Registry {
    /// The next table. An edit copies it if a matcher has it.
    table: Arc<Table>,
    stacks: HashMap<StackId, Holdings>,
    accounts: HashMap<u32, Account>,
    /// Whether each of `Addresses::shared` is on the kernel's interface now.
    is_present: Vec<bool>,
    /// Where the search for a spare one of them starts.
    next_spare: usize,
    broadcasts: Vec<Address>,
    claim_ids: HashSet<ClaimId>,
    last_claim_id: ClaimId,
    counters: Slab<()>,
}

#[derive(Default)]
struct Holdings {
    /// `None` for the kernel, which has no quota.
    user: Option<u32>,
    /// Each with the own address that it is on. Ordered, so that every run gives them up alike.
    rules: BTreeMap<Rule, Option<Site>>,
    addresses: HashMap<Address, Site>,
    groups: HashSet<(LinkId, Address)>,
    /// Whether its packets are to be let in without a flow, for another matcher to judge.
    has_flows_elsewhere: bool,
}

/// How much of each quota a user has taken.
#[derive(Default)]
struct Account {
    stacks: usize,
    rules: usize,
    addresses: usize,
    groups: usize,
}

impl Registry {
    /// A registry that knows the kernel, no address, and a first link with this `mac`.
    ///
    /// `secret` is random bits, which key the tables against chosen collisions.
    pub fn new(mac: [u8; 6], secret: [u64; 4]) -> Self {
        let keyed = Keyed::new(secret);
        let table = Table {
            keyed,
            links: vec![Link { mac, mtu: 1500 }],
            scopes: Arc::default(),
            of_other_networks: Arc::default(),
            closed: ClosedPorts::default(),
            firewall: None,
            quotas: Quotas::default(),
            user_quotas: Arc::default(),
            addresses: Arc::new(Addresses {
                sites: hashbrown::HashMap::with_hasher(keyed),
                endings: [Ending::None; 512],
                shared: Vec::new(),
            }),
            shared_ports: Ports::new(),
            abandoned_ports: Ports::new(),
            own_addresses: Arc::default(),
            services: Arc::default(),
            members: Arc::default(),
            counters: 0,
            shield: None,
            legs: Vec::new(),
        };
        let mut registry = Self {
            table: Arc::new(table),
            stacks: [(StackId::KERNEL, Holdings::default())].into(),
            accounts: HashMap::new(),
            is_present: Vec::new(),
            next_spare: 0,
            broadcasts: Vec::new(),
            claim_ids: HashSet::new(),
            last_claim_id: ClaimId(0),
            counters: Slab::new(),
        };
        registry.set_addresses(&[]);
        registry
    }

    /// The table as it is now. It is the same `Arc` for as long as nothing is changed.
    pub fn table(&self) -> Arc<Table> {
        Arc::clone(&self.table)
    }

    /// Adds a service, whose quotas are those of `user`.
    pub fn add_stack(&mut self, stack: StackId, user: u32) -> Result<(), ClaimError> {
        if self.stacks.contains_key(&stack) {
            return Err(ClaimError::StackExists);
        }
        let used = self.accounts.get(&user).map_or(0, |account| account.stacks);
        ClaimError::check_quota(
            "stacks per user",
            used,
            self.table.quotas_of(user).stacks_per_user,
        )?;
        self.accounts.entry(user).or_default().stacks += 1;
        self.stacks.entry(stack).or_default().user = Some(user);
        Arc::make_mut(&mut self.edit().services).insert(stack, Vec::new());
        Ok(())
    }

    /// Removes a service with all that it holds. Its number and its ports are free at once.
    ///
    /// From then on its TCP peers are reset, so do not call this on the way to a restart.
    pub fn remove_stack(&mut self, stack: StackId) {
        let Ok((holdings, _, user)) = self.service(stack) else {
            return;
        };
        let rules: Vec<_> = holdings.rules.keys().copied().collect();
        let addresses: Vec<_> = holdings.addresses.keys().copied().collect();
        let groups: Vec<_> = holdings.groups.iter().copied().collect();
        for rule in rules {
            self.release(stack, &rule);
        }
        for (link, group) in groups {
            self.leave_on(stack, link, group.ip());
        }
        self.release_addresses(stack, &addresses);
        self.stacks.remove(&stack);
        self.edit().remove_leg(stack);
        Arc::make_mut(&mut self.edit().services).remove(&stack);
        if let Some(mut account) = self
            .accounts
            .remove(&user)
            .filter(|account| account.stacks > 1)
        {
            account.stacks -= 1;
            self.accounts.insert(user, account);
        }
    }

    /// Lets a service's listeners receive a multicast group, or with 255.255.255.255, broadcasts,
    /// on the first link.
    ///
    /// Only the kernel speaks IGMP and MLD, so the group must be joined on a kernel socket too.
    pub fn join(&mut self, stack: StackId, group: IpAddr) -> Result<(), ClaimError> {
        self.join_on(stack, LinkId::FIRST, group)
    }

    /// Like [`Self::join`], on any link.
    pub fn join_on(
        &mut self,
        stack: StackId,
        link: LinkId,
        group: IpAddr,
    ) -> Result<(), ClaimError> {
        if self.table.link(link).is_err() {
            return Err(ClaimError::Invalid("there is no link with that number"));
        }
        let group = Address::from(group);
        if !group.is_multicast() && group != Address::BROADCAST {
            return Err(ClaimError::Invalid(
                "only a multicast address or 255.255.255.255 can be joined",
            ));
        }
        let group = (link, group);
        let limit = self.quotas_of(stack)?.groups_per_user;
        let (holdings, account, _) = self.service(stack)?;
        if !holdings.groups.contains(&group) {
            ClaimError::check_quota("groups per user", account.groups, limit)?;
            account.groups += 1;
            holdings.groups.insert(group);
            Arc::make_mut(&mut self.edit().members)
                .entry(group)
                .or_default()
                .push(stack);
        }
        Ok(())
    }

    /// Undoes [`Self::join`]. Returns whether the service was in the group.
    pub fn leave(&mut self, stack: StackId, group: IpAddr) -> bool {
        self.leave_on(stack, LinkId::FIRST, group)
    }

    /// Undoes [`Self::join_on`]. Returns whether the service was in the group.
    pub fn leave_on(&mut self, stack: StackId, link: LinkId, group: IpAddr) -> bool {
        let group = (link, Address::from(group));
        let Ok((holdings, account, _)) = self.service(stack) else {
            return false;
        };
        if !holdings.groups.remove(&group) {
            return false;
        }
        account.groups -= 1;
        let members = Arc::make_mut(&mut self.edit().members);
        let mut stacks = members.remove(&group).unwrap_or_default();
        stacks.retain(|&member| member != stack);
        if !stacks.is_empty() {
            members.insert(group, stacks);
        }
        true
    }

    /// Adds a link with this `mac` and an MTU of 1500, unless all 256 numbers are taken.
    pub fn add_link(&mut self, mac: [u8; 6]) -> Option<LinkId> {
        let id = LinkId(self.table.links.len().try_into().ok()?);
        self.edit().links.push(Link { mac, mtu: 1500 });
        Some(id)
    }

    /// Tells which links have which of the shared addresses. A link-local one among them is this
    /// host's only on those links.
    pub fn set_scopes(&mut self, addresses: impl IntoIterator<Item = (LinkId, IpAddr)>) {
        let mut scopes = HashMap::<_, Vec<_>>::new();
        for (link, address) in addresses {
            if let Some(address) = Some(Address::from(address)).filter(|it| it.is_link_local()) {
                scopes.entry(address).or_default().push(link);
            }
        }
        self.edit().scopes = Arc::new(scopes);
    }

    /// Sets the longest IP packet that the wire of `link` carries.
    pub fn set_mtu(&mut self, link: LinkId, mtu: u16) {
        if let Some(link) = self.edit().links.get_mut(usize::from(link.0)) {
            link.mtu = mtu;
        }
    }

    /// Sets how closed ports answer remote hosts.
    pub fn set_closed_ports(&mut self, closed: ClosedPorts) {
        self.edit().closed = closed;
    }

    /// Sets the bounds on the tables, for every user. What is held beyond them stays.
    pub fn set_quotas(&mut self, quotas: Quotas) {
        let table = self.edit();
        table.quotas = quotas;
        table.user_quotas = Arc::default();
    }

    /// Gives one user other bounds, until the next [`Self::set_quotas`].
    /// Only those that are per user count.
    pub fn set_user_quotas(&mut self, user: u32, quotas: Quotas) {
        if self.table.user_quotas.get(&user) != Some(&quotas) {
            Arc::make_mut(&mut self.edit().user_quotas).insert(user, quotas);
        }
    }

    /// For the deprecated interface, in which a service's flows are in one matcher alone.
    pub(crate) fn leave_flows_to_another(&mut self, stack: StackId) {
        self.stacks.entry(stack).or_default().has_flows_elsewhere = true;
    }

    pub(crate) fn edit(&mut self) -> &mut Table {
        Arc::make_mut(&mut self.table)
    }

    fn user_of(&self, service: StackId) -> Result<u32, ClaimError> {
        let holdings = self.stacks.get(&service).ok_or(ClaimError::NoSuchStack)?;
        holdings
            .user
            .ok_or(ClaimError::Invalid("only a service can ask for that"))
    }

    fn quotas_of(&self, service: StackId) -> Result<&Quotas, ClaimError> {
        Ok(self.table.quotas_of(self.user_of(service)?))
    }

    /// What a service holds, its user's account, and that user.
    fn service(
        &mut self,
        stack: StackId,
    ) -> Result<(&mut Holdings, &mut Account, u32), ClaimError> {
        let user = self.user_of(stack)?;
        let holdings = self.stacks.entry(stack).or_default();
        Ok((holdings, self.accounts.entry(user).or_default(), user))
    }
}
