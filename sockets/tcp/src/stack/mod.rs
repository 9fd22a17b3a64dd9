//! All the connections of a stack, and the bookkeeping that keeps idle ones free of cost.

mod calls;
mod egress;
mod handover;
mod ingress;
mod listeners;
mod pressure;
mod proxying;
mod status;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use slab::Slab;

use self::listeners::Listeners;
use self::status::Changed;
pub use self::status::{Change, Status};
use crate::connection::{Connection, Shared};
use crate::handshake::Secret;
use crate::time::{Micros, micros};
use crate::time_wait::TimeWait;
use crate::wheel::Wheel;
use crate::{Config, Counters, Error, Flow};

/// Names a connection. Once that is gone, the name matches no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConnectionId {
    index: usize,
    serial: u64,
}

impl ConnectionId {
    /// A small number that no other live connection has.
    pub fn index(self) -> usize {
        self.index
    }
}

/// Names a listener. Once that is closed, the name matches no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId {
    index: usize,
    serial: u64,
}

impl ListenerId {
    /// A small number that no other open listener has.
    pub fn index(self) -> usize {
        self.index
    }
}

/// How far a connection has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The handshake is under way.
    Connecting,
    /// At least one direction is open, or still closing.
    Connected,
    /// It is over. If it failed, [`Tcp::take_error`] says why.
    Closed,
}

/// A change that the stack's owner may be waiting for.
#[derive(Debug, PartialEq, Eq)]
pub enum Event<T> {
    /// The listener's queue is no longer empty, or it is draining and has no handshake left.
    Acceptable(ListenerId),
    /// Failure and shutdown set both flags.
    Ready {
        /// A connection that came from [`Tcp::connect`] or [`Tcp::accept`].
        id: ConnectionId,
        /// Data, or the end of it, has arrived.
        readable: bool,
        /// It has connected, has room again after being full, or has had its FIN acknowledged.
        writable: bool,
    },
    /// A connection that was closed is gone, and no longer needs its port.
    Released {
        /// Its name, now stale.
        id: ConnectionId,
        /// Its addresses.
        flow: Flow,
        /// The value that was kept with it.
        context: T,
    },
}

/// Who answers for a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    /// The listener with this index, during the handshake.
    HalfOpen(usize),
    /// A listener's queue.
    Queue,
    /// The stack's owner, who may have closed it since.
    Owner,
    /// Nobody, since its listener has closed.
    Nobody,
}

struct Entry<T> {
    connection: Connection,
    context: T,
    serial: u64,
    holder: Holder,
    /// Whether it is in [`Tcp::flows`], [`Tcp::dirty`], [`Tcp::unresolved`] and [`Tcp::ready`].
    is_routed: bool,
    is_dirty: bool,
    is_unresolved: bool,
    is_ready: bool,
    /// Whether it counts towards [`Tcp::waiting_for_acks`].
    waits_for_ack: bool,
}

/// The TCP of one network stack. `T` is a value of the owner's, kept with each connection.
///
/// The [crate documentation](crate) says in which order to call it.
pub struct Tcp<T> {
    shared: Shared,
    secret: Secret,
    entries: Slab<Entry<T>>,
    serial: u64,
    /// Keyed at random, like every `HashMap`, so peers cannot aim for collisions.
    flows: HashMap<Flow, usize>,
    /// The connection of the last segment, which is likely to be that of the next.
    recent: usize,
    listeners: Listeners,
    /// The local ports on which another stack may have connections too.
    shared_ports: BTreeSet<u16>,
    time_wait: TimeWait,
    timers: Wheel,
    /// The earliest time for the next [`Self::relieve_pressure`].
    relieve_at: Micros,
    /// Connections that may have something to send, in the order of their turns.
    dirty: VecDeque<ConnectionId>,
    unresolved: Vec<ConnectionId>,
    /// Connections with news for the owner.
    ready: VecDeque<ConnectionId>,
    events: VecDeque<Event<T>>,
    changed: Changed,
    /// How many connections were waiting for an acknowledgement at the end of their last turn.
    pub(crate) waiting_for_acks: usize,
}

impl<T: Default> Tcp<T> {
    /// A stack with no listeners and no connections.
    pub fn new(config: Config) -> Self {
        Self {
            secret: Secret::new(&config.secret),
            shared: Shared::new(config.clamped()),
            entries: Slab::new(),
            serial: 0,
            flows: HashMap::new(),
            recent: 0,
            listeners: Listeners::default(),
            shared_ports: BTreeSet::new(),
            time_wait: TimeWait::default(),
            timers: Wheel::default(),
            relieve_at: 0,
            dirty: VecDeque::new(),
            unresolved: Vec::new(),
            ready: VecDeque::new(),
            events: VecDeque::new(),
            changed: Changed::default(),
            waiting_for_acks: 0,
        }
    }

    /// Follows a change of the link's MTU. Existing connections only ever lower their segment size.
    pub fn set_mtu(&mut self, mtu: u16) {
        self.shared.config.mtu = mtu;
        for (_, entry) in &mut self.entries {
            entry.connection.set_link_mss(&self.shared.config);
        }
    }

    /// Keeps one connection's packets within `mtu` from now on, for a path that carries less than
    /// the link.
    pub fn limit_mtu(&mut self, flow: &Flow, mtu: u16) {
        if let Some(&index) = self.flows.get(flow) {
            self.visit(index, |connection, _| connection.limit_mtu(mtu));
        }
    }

    /// The statistics so far.
    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    /// Takes the next event. Any other call that takes `&mut self` may cause some.
    pub fn next_event(&mut self) -> Option<Event<T>> {
        while let Some(id) = self.ready.pop_front() {
            if let Some(entry) = self.entry_mut(id) {
                entry.is_ready = false;
                let news = std::mem::take(&mut entry.connection.news);
                if news.readable || news.writable {
                    return Some(Event::Ready {
                        id,
                        readable: news.readable,
                        writable: news.writable,
                    });
                }
            }
        }
        self.events.pop_front()
    }

    /// Has every connection repeat at once what it is waiting on, after an outage of the link.
    pub fn prompt_all(&mut self) {
        self.visit_all(Connection::prompt);
    }

    /// Resets the connections that `doomed` picks, and fails them with `error`.
    pub fn abort_where(&mut self, error: Error, mut doomed: impl FnMut(&Flow) -> bool) {
        self.visit_all(|connection, shared| {
            if doomed(&connection.flow) {
                connection.abort(shared, error);
            }
        });
    }

    /// Threads read the clock before they take their turn, so times may come slightly out of order.
    fn set_time(&mut self, now: Duration) {
        self.shared.now = self.shared.now.max(micros(now));
    }

    fn id(&self, index: usize) -> ConnectionId {
        let serial = self.entries[index].serial;
        ConnectionId { index, serial }
    }

    fn ids(&self, wanted: impl Fn(&Entry<T>) -> bool) -> Vec<ConnectionId> {
        let entries = self.entries.iter().filter(|(_, entry)| wanted(entry));
        entries.map(|(index, _)| self.id(index)).collect()
    }

    fn entry(&self, id: ConnectionId) -> Option<&Entry<T>> {
        (self.entries.get(id.index)).filter(|entry| entry.serial == id.serial)
    }

    fn entry_mut(&mut self, id: ConnectionId) -> Option<&mut Entry<T>> {
        (self.entries.get_mut(id.index)).filter(|entry| entry.serial == id.serial)
    }

    fn is_full(&self) -> bool {
        self.entries.len() >= self.shared.config.max_connections
    }

    fn insert(&mut self, connection: Connection, context: T, holder: Holder) -> usize {
        let (flow, deadline) = (connection.flow, connection.deadline());
        self.serial += 1;
        let index = self.entries.insert(Entry {
            connection,
            context,
            serial: self.serial,
            holder,
            is_routed: true,
            is_dirty: false,
            is_unresolved: false,
            is_ready: false,
            waits_for_ack: false,
        });
        self.shared.connections = self.entries.len();
        self.flows.insert(flow, index);
        self.timers.set_by(index, deadline);
        self.mark_dirty(index);
        index
    }

    fn mark_dirty(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        if !std::mem::replace(&mut entry.is_dirty, true) {
            let serial = entry.serial;
            self.dirty.push_back(ConnectionId { index, serial });
        }
    }

    /// Runs `f`, so that a panic in it ends this connection alone.
    fn contain<R>(
        &mut self,
        index: usize,
        f: impl FnOnce(&mut Entry<T>, &mut Shared) -> R,
    ) -> Option<R> {
        let (entry, shared) = (&mut self.entries[index], &mut self.shared);
        let outcome = catch_unwind(AssertUnwindSafe(|| f(entry, shared)));
        if outcome.is_err() {
            shared.counters.panics += 1;
            entry.connection.abandon(shared);
        }
        outcome.ok()
    }

    /// Lets `f` change a connection, and acts on the outcome. The connection may be gone after.
    fn visit(&mut self, index: usize, f: impl FnOnce(&mut Connection, &mut Shared)) {
        self.contain(index, |entry, shared| f(&mut entry.connection, shared));
        if self.settle(index) {
            self.mark_dirty(index);
        }
    }

    fn visit_all(&mut self, mut f: impl FnMut(&mut Connection, &mut Shared)) {
        for id in self.ids(|entry| entry.is_routed) {
            self.visit(id.index, &mut f);
        }
    }

    /// Brings the tables in line with a connection that has changed. Returns whether it is live.
    #[inline(always)]
    fn settle(&mut self, index: usize) -> bool {
        let entry = &mut self.entries[index];
        let (connection, serial) = (&entry.connection, entry.serial);
        let id = ConnectionId { index, serial };
        let (news, is_over) = (connection.news, connection.is_over());
        match entry.holder {
            Holder::HalfOpen(listener) if !connection.is_opening() => {
                self.finish_handshake(listener, id);
            }
            Holder::Owner if (news.readable || news.writable) && !entry.is_ready => {
                entry.is_ready = true;
                self.ready.push_back(id);
            }
            _ => {}
        }
        if is_over {
            self.retire(id);
        }
        !is_over
    }

    #[inline(never)]
    fn finish_handshake(&mut self, listener: usize, id: ConnectionId) {
        let entry = &mut self.entries[id.index];
        let opened = (!entry.connection.is_over()).then_some(id);
        self.shared.counters.accepts += u64::from(opened.is_some());
        entry.holder = opened.map_or(Holder::Nobody, |_| Holder::Queue);
        (self.events).extend(self.listeners.finish_handshake(listener, opened));
    }

    /// Takes a connection that is over off the network, and frees it unless someone holds it.
    #[inline(never)]
    fn retire(&mut self, id: ConnectionId) {
        let entry = &mut self.entries[id.index];
        let (flow, holder) = (entry.connection.flow, entry.holder);
        if std::mem::take(&mut entry.is_routed) {
            self.waiting_for_acks -= usize::from(entry.waits_for_ack);
            self.flows.remove(&flow);
            self.timers.cancel(id.index);
            self.changed.insert(id.index);
            if let Some(record) = entry.connection.time_wait_record() {
                self.time_wait.insert(self.shared.now, flow, record);
            }
        }
        if entry.connection.is_orphan() || holder == Holder::Nobody {
            entry.connection.discard_unread(&mut self.shared);
            let context = self.entries.remove(id.index).context;
            self.shared.connections = self.entries.len();
            if holder == Holder::Owner {
                self.events.push_back(Event::Released { id, flow, context });
            }
        }
    }
}
