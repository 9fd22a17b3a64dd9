//! All splices, and the bookkeeping that keeps idle ones free of cost.

mod ingress;
mod key_queue;
mod poll;

use std::collections::{HashMap, VecDeque};
use std::hash::BuildHasher;
use std::time::Duration;

use slab::Slab;
use usnet_tcp::proxying::{Seq, Wheel};
use usnet_tcp::{Config, ConnectionId, Ecn, Flow, Tcp};

use self::key_queue::KeyQueue;
use crate::admission::Admission;
use crate::legs::Outbox;
use crate::splice::{Shared, Splice};
use crate::time::{Micros, micros};
use crate::{Counters, Hop, Settings, Summary};

/// How many strangers may be waiting for an answer from the wire leg.
const MAX_PARTING: usize = 4096;

/// The split proxy for a share of the host's connections.
///
/// The [crate documentation](crate) says in which order to call it. Times are durations since any
/// fixed origin.
pub struct Proxy {
    shared: Shared,
    max_connections: usize,
    splices: Slab<Splice>,
    /// Keyed at random, like every `HashMap`, so peers cannot aim for collisions.
    flows: HashMap<Flow, usize>,
    /// The splice of the last lookup, which is likely to be that of the next.
    recent: usize,
    /// The hops of flows that have no splice, for as long as the wire leg may owe them a segment.
    parting: HashMap<Flow, Hop>,
    /// The splices that the latest cookies opened, oldest first.
    latest_cookies: VecDeque<(usize, Option<ConnectionId>)>,
    timers: Wheel,
    /// The splices that need a turn, and those that [`Self::next_change`] has yet to report.
    dirty: KeyQueue,
    changed: KeyQueue,
    /// From when on a stranger's segment may again make us prod the kernel, and a signed SYN be logged.
    prod_at: Micros,
    warn_at: Micros,
}

impl Proxy {
    /// `secret` keys sequence numbers and SYN cookies, and must be random.
    pub fn new(settings: Settings, secret: [u8; 16]) -> Self {
        let mut config = Config::for_proxy(secret);
        // Each connection is given the MTU of its own link.
        config.mtu = u16::MAX;
        config.max_packet_len = settings.max_packet_len;
        config.memory_limit = settings.memory_limit;
        config.max_connections = settings.max_connections;
        config.ecn = Ecn::Accept;
        Self {
            shared: Shared {
                tcp: Tcp::new(config),
                now: 0,
                admission: Admission::new(&settings),
                outbox: Outbox::default(),
                counters: Counters::default(),
                mtus: Vec::new(),
            },
            max_connections: settings.max_connections,
            splices: Slab::new(),
            flows: HashMap::new(),
            recent: 0,
            parting: HashMap::new(),
            latest_cookies: VecDeque::new(),
            timers: Wheel::default(),
            dirty: KeyQueue::default(),
            changed: KeyQueue::default(),
            prod_at: 0,
            warn_at: 0,
        }
    }

    /// Sets the MTU of a link, which is otherwise 1,500. Existing connections only ever lower theirs.
    pub fn set_mtu(&mut self, link: u8, mtu: u16) {
        self.shared.set_mtu(link, mtu);
        for (_, splice) in &self.splices {
            if let Some(id) = splice.wire.filter(|_| splice.egress.link == link) {
                self.shared.tcp.lower_mtu(id, mtu);
            }
        }
    }

    /// Has both legs of every connection repeat at once what they wait on, after an outage of the
    /// switch. That also shows a new switch every flow.
    pub fn prompt_all(&mut self) {
        self.shared.tcp.prompt_all();
        for (key, splice) in &mut self.splices {
            splice.prompt(&self.shared);
            self.dirty.push(key);
        }
    }

    /// The statistics so far.
    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    /// The statistics of the wire legs.
    pub fn wire_counters(&self) -> &usnet_tcp::Counters {
        self.shared.tcp.counters()
    }

    /// How many connections there are, opening and closing ones included.
    pub fn connections(&self) -> usize {
        self.splices.len()
    }

    /// How much counts against [`Settings::memory_limit`].
    pub fn memory_used(&self) -> usize {
        self.shared.tcp.memory_used()
    }

    /// Takes a row of a table of connections that may have changed: its small index, and its new
    /// contents. Call it until it is dry, after [`Self::poll`], or never.
    pub fn next_change(&mut self) -> Option<(usize, Option<Summary>)> {
        while let Some(change) = self.shared.tcp.next_change() {
            if let Some(&mut key) = change.id.and_then(|id| self.shared.tcp.context(id)) {
                self.changed.push(key);
            }
        }
        let key = self.changed.pop()?;
        let splice = self.splices.get(key);
        Some((key, splice.map(|splice| splice.summary(&self.shared))))
    }

    fn set_time(&mut self, now: Duration) {
        self.shared.now = self.shared.now.max(micros(now));
    }

    fn find(&mut self, flow: &Flow) -> Option<usize> {
        if (self.splices.get(self.recent)).is_none_or(|splice| splice.flow != *flow) {
            self.recent = *self.flows.get(flow)?;
        }
        Some(self.recent)
    }

    /// The number of our SYN to the kernel. Peers cannot learn it, and for one flow it rises as
    /// Linux's does, so that the kernel's TIME-WAIT gives way (RFC 6528).
    #[expect(clippy::cast_possible_truncation, reason = "the low bits are wanted")]
    fn inner_iss(&self, flow: &Flow) -> Seq {
        Seq(self.flows.hasher().hash_one(flow) as u32) + (self.shared.now << 4) as u32
    }

    fn insert(&mut self, splice: Splice) {
        let flow = splice.flow;
        let key = self.splices.insert(splice);
        self.flows.insert(flow, key);
        self.dirty.push(key);
    }

    fn remove(&mut self, key: usize) {
        let mut splice = self.splices.remove(key);
        splice.release(&mut self.shared);
        self.flows.remove(&splice.flow);
        self.timers.cancel(key);
        self.changed.push(key);
        if splice.wire.is_some() {
            self.note_parting(splice.flow, splice.egress, self.max_connections);
        }
    }

    /// Remembers the way to a flow without a splice, unless too many more than `spare` are known.
    fn note_parting(&mut self, flow: Flow, hop: Hop, spare: usize) {
        if self.parting.len() < MAX_PARTING.saturating_add(spare) {
            self.parting.insert(flow, hop);
        }
    }
}
