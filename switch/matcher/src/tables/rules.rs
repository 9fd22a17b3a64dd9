//! The rules of all stacks, by port.

use std::collections::HashMap;

use usnet_packet::protocol::TCP;

use crate::address::{Address, Tuple};
use crate::tables::recent::Recent;
use crate::tables::{Addressee, HolderId, Keyed, Space};
use crate::{ClaimError, Local, Place, Role, Rule, StackId};

/// Bounds the search among rules that differ only in address, remote or shard.
const MAX_RULES_PER_PORT: usize = 256;
/// A service may have had a port on several addresses. The peers of further ones time out.
const MAX_ABANDONED_PER_PORT: usize = 4;

/// A rule that is in force.
pub(crate) struct Entry {
    pub(crate) rule: Rule,
    pub(crate) stack: StackId,
    pub(crate) place: Place,
    /// Counts its packets, and holds its flows.
    pub(crate) holder: HolderId,
    /// How many rules came into force before it.
    pub(crate) serial: u64,
    /// The one address that it covers, if it names one.
    pub(crate) address: Option<Address>,
    is_group: bool,
    user: Option<u32>,
    /// Whether it covers IPv6, and IPv4.
    families: [bool; 2],
    /// Whether it covers every remote.
    is_wide: bool,
}

impl Entry {
    pub(crate) fn new(
        rule: Rule,
        stack: StackId,
        user: Option<u32>,
        place: Place,
        is_group: bool,
    ) -> Self {
        let (address, families) = match rule.local {
            Local::Shared => (None, [true, true]),
            Local::SharedV4 => (None, [false, true]),
            Local::SharedV6 => (None, [true, false]),
            Local::Address(address) => {
                let address = Address::from(address);
                (Some(address), [!address.is_v4(), address.is_v4()])
            }
        };
        Self {
            rule,
            stack,
            place,
            holder: HolderId::UNSET,
            serial: 0,
            address,
            is_group,
            user,
            families,
            is_wide: rule.remote.is_none() && rule.remote_port.is_none() && rule.shard.is_none(),
        }
    }

    pub(crate) fn is_listener(&self) -> bool {
        self.rule.role == Role::Listener
    }

    pub(crate) fn is_group(&self) -> bool {
        self.is_group
    }

    pub(crate) fn has_family_of(&self, address: Address) -> bool {
        self.families[usize::from(address.is_v4())]
    }

    fn covers(&self, local: Address) -> bool {
        match self.address {
            Some(address) => address == local,
            None => self.has_family_of(local),
        }
    }

    /// Whether the rule's remote and shard let `tuple` in.
    pub(crate) fn accepts_remote(&self, tuple: &Tuple) -> bool {
        self.rule.allows_remote(tuple) && self.rule.shard.is_none_or(|shard| shard.owns(tuple))
    }

    /// Remotes are not compared: a port has one owner, so no rule can shadow another stack's.
    fn conflicts_with(&self, other: &Self) -> bool {
        let overlap = match (self.address, other.address) {
            _ if self.is_group || other.is_group => false,
            (Some(address), _) => other.covers(address),
            (_, Some(address)) => self.covers(address),
            (None, None) => (0..2).any(|family| self.families[family] && other.families[family]),
        };
        let shards = self.user == other.user && self.rule.is_sibling(&other.rule);
        overlap && self.stack != other.stack && !shards
    }
}

pub(crate) struct Rules {
    /// Listeners come first. Port 0 stands for no port or every port.
    ports: HashMap<u64, Vec<Entry>, Keyed>,
    /// The last rules that services have given up on each shared TCP port.
    abandoned: HashMap<u16, Vec<Entry>, Keyed>,
    recent: Recent,
    next_serial: u64,
}

fn key(space: Space, protocol: u8, port: u16) -> u64 {
    u64::from(space.0) << 24 | u64::from(protocol) << 16 | u64::from(port)
}

fn key_of(space: Space, rule: &Rule) -> u64 {
    key(space, rule.protocol, rule.port.unwrap_or(0))
}

impl Rules {
    pub(crate) fn new(keyed: Keyed) -> Self {
        Self {
            ports: HashMap::with_hasher(keyed),
            abandoned: HashMap::with_hasher(keyed),
            recent: Recent::new(),
            next_serial: 0,
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.ports.values().flatten()
    }

    pub(crate) fn on_port(&self, space: Space, protocol: u8, port: u16) -> &[Entry] {
        self.ports
            .get(&key(space, protocol, port))
            .map_or(&[], Vec::as_slice)
    }

    /// The rule that an arriving packet falls under.
    pub(crate) fn receiver(&self, space: Space, tuple: &Tuple) -> Option<&Entry> {
        self.candidates(space, tuple)
            .find(|entry| entry.is_wide || entry.accepts_remote(tuple))
    }

    /// [`Self::receiver`], if it is an [`Addressee`]. It is noted for [`Self::recall`] if every
    /// remote would have the same.
    pub(crate) fn addressee(&mut self, space: Space, tuple: &Tuple) -> Option<Addressee> {
        let mut is_for_all = true;
        let entry = self.candidates(space, tuple).find(|entry| {
            is_for_all &= entry.is_wide;
            entry.is_wide || entry.accepts_remote(tuple)
        })?;
        if entry.stack == StackId::KERNEL || entry.place == Place::Here && !entry.is_listener() {
            return None;
        }
        let addressee = Addressee {
            stack: entry.stack,
            place: entry.place,
            holder: entry.holder,
        };
        if is_for_all {
            self.recent.note(tuple, addressee);
        }
        Some(addressee)
    }

    #[inline(always)]
    pub(crate) fn recall(&self, tuple: &Tuple) -> Option<&Addressee> {
        self.recent.get(tuple)
    }

    /// To be called when the local addresses change.
    pub(crate) fn forget(&mut self) {
        self.recent.clear();
    }

    /// The rules that cover the local end of `tuple`, in order of precedence.
    fn candidates(&self, space: Space, tuple: &Tuple) -> impl Iterator<Item = &Entry> {
        let Tuple {
            protocol,
            local,
            local_port,
            ..
        } = *tuple;
        let every_port = (space != Space::SHARED).then_some(0);
        let ports = std::iter::once(local_port).chain(every_port);
        ports
            .flat_map(move |port| self.on_port(space, protocol, port))
            .filter(move |entry| entry.covers(local))
    }

    /// The rule under which `stack` may send a packet. Any shard may send to any remote.
    pub(crate) fn sender(&self, stack: StackId, space: Space, tuple: &Tuple) -> Option<&Entry> {
        self.candidates(space, tuple)
            .find(|entry| entry.stack == stack && entry.rule.allows_remote(tuple))
    }

    /// The serial of the latest rule by which a service has the local end of `tuple`.
    pub(crate) fn latest_claim(&self, space: Space, tuple: &Tuple) -> Option<u64> {
        self.candidates(space, tuple)
            .filter(|entry| entry.stack != StackId::KERNEL)
            .map(|entry| entry.serial)
            .max()
    }

    /// Checks that `new` may be added. `rivals` are the other ports that it covers.
    pub(crate) fn check(
        &self,
        space: Space,
        new: &Entry,
        rivals: &[u16],
    ) -> Result<(), ClaimError> {
        let (protocol, port) = (new.rule.protocol, new.rule.port.unwrap_or(0));
        let ports = [port, 0].into_iter().chain(rivals.iter().copied());
        let mut entries = ports.flat_map(|port| self.on_port(space, protocol, port));
        if let Some(entry) = entries.find(|entry| entry.conflicts_with(new)) {
            return Err(ClaimError::InUse { owner: entry.stack });
        }
        // Counted by user, or listeners on a group could crowd out the port's owner.
        let entries = self.on_port(space, protocol, port).iter();
        let used = entries.filter(|entry| entry.user == new.user).count();
        let limit = new.user.map_or(usize::MAX, |_| MAX_RULES_PER_PORT);
        ClaimError::check_quota("rules on one port", used, limit)
    }

    pub(crate) fn insert(&mut self, space: Space, holder: HolderId, entry: Entry) {
        self.forget();
        if let Some(port) = shared_tcp_port(space, &entry.rule) {
            self.note_in_use(port);
        }
        let entries = self.ports.entry(key_of(space, &entry.rule)).or_default();
        let at = entries.partition_point(Entry::is_listener);
        entries.reserve_exact(1);
        let serial = self.next_serial;
        entries.insert(
            at,
            Entry {
                holder,
                serial,
                ..entry
            },
        );
        self.next_serial += 1;
    }

    /// Removes a rule, and returns its holder.
    pub(crate) fn remove(&mut self, stack: StackId, space: Space, rule: &Rule) -> Option<HolderId> {
        self.forget();
        let entries = self.ports.get_mut(&key_of(space, rule))?;
        let is_it = |entry: &Entry| entry.stack == stack && entry.rule == *rule;
        let entry = entries.remove(entries.iter().position(is_it)?);
        if entries.is_empty() {
            self.ports.remove(&key_of(space, rule));
        }
        let holder = entry.holder;
        if let Some(port) = shared_tcp_port(space, rule)
            && stack != StackId::KERNEL
        {
            let entries = self.abandoned.entry(port).or_default();
            entries.truncate(MAX_ABANDONED_PER_PORT - 1);
            entries.reserve_exact(1);
            entries.insert(0, entry);
        }
        Some(holder)
    }

    /// Whether a service has given up this connection's port, so that the connection is known to
    /// be dead. Otherwise it may belong to a service that has yet to come back after a restart.
    pub(crate) fn is_abandoned(&self, tuple: &Tuple) -> bool {
        let mut entries = self.abandoned.get(&tuple.local_port).into_iter().flatten();
        entries.any(|entry| entry.covers(tuple.local) && entry.accepts_remote(tuple))
    }

    pub(crate) fn note_in_use(&mut self, tcp_port: u16) {
        self.abandoned.remove(&tcp_port);
    }
}

fn shared_tcp_port(space: Space, rule: &Rule) -> Option<u16> {
    rule.port
        .filter(|_| space == Space::SHARED && rule.protocol == TCP)
}
