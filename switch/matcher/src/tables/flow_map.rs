//! A hash table in which finding a flow costs one cache miss.
//!
//! Flows sit in the slots themselves, two to a cache line, found by linear probing. The table is
//! in parts that grow and shrink on their own, so that a million flows never move at once.

use crate::address::{Address, Tuple};
use crate::tables::{FlowState, HolderId, Keyed, Site};

/// The flow table is in this many parts, which can be listed one at a time.
pub const FLOW_PARTS: usize = 64;
const MIN_SLOTS: usize = 8;

/// A [`Tuple`] with the local address as its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FlowKey {
    pub(crate) remote: Address,
    pub(crate) site: u16,
    pub(crate) local_port: u16,
    pub(crate) remote_port: u16,
    pub(crate) protocol: u8,
}

impl FlowKey {
    #[inline]
    pub(crate) fn new(site: Site, tuple: &Tuple) -> Self {
        Self {
            remote: tuple.remote,
            site: site.id,
            local_port: tuple.local_port,
            remote_port: tuple.remote_port,
            protocol: tuple.protocol,
        }
    }
}

/// Repeats the fields of [`FlowKey`], whose padding would cost a quarter more.
#[derive(Clone, Copy, Debug)]
#[repr(align(32))]
pub(super) struct Flow {
    remote: Address,
    site: u16,
    local_port: u16,
    remote_port: u16,
    protocol: u8,
    pub(super) state: FlowState,
    pub(super) holder: HolderId,
    /// When it was last used, in seconds.
    pub(super) seen: u32,
}

const _: () = assert!(size_of::<Option<Flow>>() == 32);

impl Flow {
    pub(super) fn new(key: FlowKey, state: FlowState, holder: HolderId, seen: u32) -> Self {
        Self {
            remote: key.remote,
            site: key.site,
            local_port: key.local_port,
            remote_port: key.remote_port,
            protocol: key.protocol,
            state,
            holder,
            seen,
        }
    }

    #[inline]
    pub(super) fn key(&self) -> FlowKey {
        FlowKey {
            remote: self.remote,
            site: self.site,
            local_port: self.local_port,
            remote_port: self.remote_port,
            protocol: self.protocol,
        }
    }
}

pub(super) struct FlowMap {
    parts: [Part; FLOW_PARTS],
    keyed: Keyed,
    /// The part and slot where the next sweep starts.
    cursor: (usize, usize),
}

struct Part {
    /// A power of two, and never more than half full.
    slots: Box<[Option<Flow>]>,
    len: usize,
}

/// The part that a key belongs to, and where its search starts.
#[inline(always)]
fn locate(keyed: &Keyed, key: FlowKey) -> (usize, usize) {
    let rest = u64::from(key.protocol) << 48
        | u64::from(key.site) << 32
        | u64::from(key.remote_port) << 16
        | u64::from(key.local_port);
    let hash = keyed.hash(key.remote, rest);
    (
        (hash >> 32) as usize % FLOW_PARTS,
        (hash & 0xffff_ffff) as usize,
    )
}

impl FlowMap {
    pub(super) fn new(keyed: Keyed) -> Self {
        Self {
            parts: std::array::from_fn(|_| Part::new(MIN_SLOTS)),
            keyed,
            cursor: (0, 0),
        }
    }

    pub(super) fn slots(&self) -> usize {
        self.parts.iter().map(|part| part.slots.len()).sum()
    }

    pub(super) fn part(&self, part: usize) -> impl Iterator<Item = &Flow> {
        let part = self.parts.get(part).into_iter();
        part.flat_map(|part| part.slots.iter().flatten())
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, key: FlowKey) -> Option<&mut Flow> {
        let (part, home) = locate(&self.keyed, key);
        let part = &mut self.parts[part];
        let at = part.probe(home, key);
        part.slots[at].as_mut()
    }

    #[inline(always)]
    pub(super) fn first_slot(&self, key: FlowKey) -> &Option<Flow> {
        let (part, home) = locate(&self.keyed, key);
        let slots = &self.parts[part].slots;
        &slots[home & (slots.len() - 1)]
    }

    /// Adds a flow whose key is not in the table.
    pub(super) fn insert(&mut self, flow: Flow) {
        let part = &mut self.parts[locate(&self.keyed, flow.key()).0];
        if part.len * 2 >= part.slots.len() {
            part.resize(&self.keyed, part.slots.len() * 2);
        }
        part.insert(&self.keyed, flow);
    }

    pub(super) fn remove(&mut self, key: FlowKey) -> Option<Flow> {
        let (part, home) = locate(&self.keyed, key);
        let part = &mut self.parts[part];
        part.take(&self.keyed, part.probe(home, key))
    }

    /// Looks at the next `budget` slots, and removes the flows that `keep` refuses.
    pub(super) fn sweep(&mut self, budget: usize, mut keep: impl FnMut(&Flow) -> bool) {
        for _ in 0..budget {
            let (index, at) = self.cursor;
            let part = &mut self.parts[index];
            match part.slots.get(at) {
                // Another flow may move into the hole, so the cursor stays.
                Some(Some(flow)) if !keep(flow) => drop(part.take(&self.keyed, at)),
                Some(_) => self.cursor.1 += 1,
                None => {
                    let enough = (part.len * 4).next_power_of_two().max(MIN_SLOTS);
                    if enough < part.slots.len() {
                        part.resize(&self.keyed, enough);
                    }
                    self.cursor = ((index + 1) % FLOW_PARTS, 0);
                }
            }
        }
    }
}

impl Part {
    fn new(slots: usize) -> Self {
        Self {
            slots: vec![None; slots].into(),
            len: 0,
        }
    }

    /// The slot that holds `key`, or else the empty one where it would go.
    #[inline(always)]
    fn probe(&self, home: usize, key: FlowKey) -> usize {
        let mask = self.slots.len() - 1;
        let mut at = home & mask;
        while self.slots[at]
            .as_ref()
            .is_some_and(|flow| flow.key() != key)
        {
            at = (at + 1) & mask;
        }
        at
    }

    fn insert(&mut self, keyed: &Keyed, flow: Flow) {
        let at = self.probe(locate(keyed, flow.key()).1, flow.key());
        self.slots[at] = Some(flow);
        self.len += 1;
    }

    /// Empties a slot, and moves later flows back so that no search stops short of them.
    fn take(&mut self, keyed: &Keyed, mut hole: usize) -> Option<Flow> {
        let taken = self.slots[hole].take()?;
        self.len -= 1;
        let mask = self.slots.len() - 1;
        let mut at = (hole + 1) & mask;
        while let Some(flow) = &self.slots[at] {
            let home = locate(keyed, flow.key()).1;
            if at.wrapping_sub(home) & mask >= at.wrapping_sub(hole) & mask {
                self.slots.swap(hole, at);
                hole = at;
            }
            at = (at + 1) & mask;
        }
        Some(taken)
    }

    fn resize(&mut self, keyed: &Keyed, slots: usize) {
        let old = std::mem::replace(self, Self::new(slots));
        for flow in old.slots.into_iter().flatten() {
            self.insert(keyed, flow);
        }
    }
}
