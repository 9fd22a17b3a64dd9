//! Listeners and their queues.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};

use slab::Slab;

use super::{ConnectionId, Event, Holder, ListenerId, Tcp};
use crate::time::Micros;
use crate::{Error, Flow, Options};

const MAX_BACKLOG: usize = 65_535;
/// How far handshakes that were already under way may overfill a queue. Their clients believe
/// themselves connected, and one that came by cookie could not be asked to try again.
const OVERFLOW: usize = 1024;

pub(super) struct Listener {
    serial: u64,
    address: IpAddr,
    only_v6: bool,
    pub(super) options: Options,
    backlog: usize,
    pub(super) half_open: usize,
    queue: VecDeque<ConnectionId>,
    /// Until when a cookie that we sent may come back. At other times none can be guessed.
    pub(super) cookies_until: Micros,
    pub(super) is_draining: bool,
}

impl Listener {
    fn covers(&self, address: IpAddr) -> bool {
        let takes_family = match self.address {
            IpAddr::V4(_) => address.is_ipv4(),
            IpAddr::V6(_) => address.is_ipv6() || !self.only_v6,
        };
        self.address == address || self.address.is_unspecified() && takes_family
    }

    /// As on Linux, the queue holds one more than the backlog.
    pub(super) fn takes_syn(&self) -> bool {
        self.queue.len() <= self.backlog
    }

    pub(super) fn needs_cookie(&self) -> bool {
        self.half_open > self.backlog
    }

    pub(super) fn takes_connection(&self) -> bool {
        self.queue.len() <= self.backlog + OVERFLOW
    }
}

#[derive(Default)]
pub(super) struct Listeners {
    pub(super) all: Slab<Listener>,
    by_port: BTreeMap<u16, Vec<usize>>,
}

impl Listeners {
    fn on_port(&self, port: u16) -> impl Iterator<Item = (usize, &Listener)> {
        let indices = self.by_port.get(&port).into_iter().flatten();
        indices.map(|&index| (index, &self.all[index]))
    }

    pub(super) fn find(&self, local: SocketAddr) -> Option<usize> {
        let mut candidates = self.on_port(local.port());
        let found = candidates.find(|(_, listener)| listener.covers(local.ip()));
        found.map(|(index, _)| index)
    }

    fn get_mut(&mut self, id: ListenerId) -> Option<&mut Listener> {
        (self.all.get_mut(id.index)).filter(|listener| listener.serial == id.serial)
    }

    /// One handshake has ended, and `opened` a connection or not.
    pub(super) fn finish_handshake<T>(
        &mut self,
        index: usize,
        opened: Option<ConnectionId>,
    ) -> Option<Event<T>> {
        let listener = &mut self.all[index];
        listener.half_open -= 1;
        listener.queue.extend(opened);
        let is_news = match opened {
            Some(_) => listener.queue.len() == 1,
            None => listener.is_draining && listener.half_open == 0,
        };
        let serial = listener.serial;
        is_news.then_some(Event::Acceptable(ListenerId { index, serial }))
    }

    pub(super) fn ids(&self) -> Vec<ListenerId> {
        let id = |(index, &Listener { serial, .. })| ListenerId { index, serial };
        self.all.iter().map(id).collect()
    }
}

impl<T: Default> Tcp<T> {
    /// Starts listening. An unspecified address stands for all of its family, and `[::]` takes
    /// IPv4 too unless `only_v6` is set. Connections inherit `options`.
    ///
    /// `backlog` bounds both the connections that wait to be accepted, beyond which SYNs are
    /// dropped, and the half-open ones, beyond which SYNs are answered with cookies.
    pub fn listen(
        &mut self,
        address: SocketAddr,
        only_v6: bool,
        backlog: usize,
        options: Options,
    ) -> Result<ListenerId, Error> {
        let (port, serial) = (address.port(), self.serial + 1);
        let new = Listener {
            serial,
            address: address.ip().to_canonical(),
            only_v6,
            options,
            backlog: backlog.min(MAX_BACKLOG),
            half_open: 0,
            queue: VecDeque::new(),
            cookies_until: 0,
            is_draining: false,
        };
        if port == 0 {
            return Err(Error::InvalidInput);
        }
        let clashes = |old: &Listener| old.covers(new.address) || new.covers(old.address);
        if self.listeners.on_port(port).any(|(_, old)| clashes(old)) {
            return Err(Error::AddrInUse);
        }
        self.serial = serial;
        let index = self.listeners.all.insert(new);
        self.listeners.by_port.entry(port).or_default().push(index);
        Ok(ListenerId { index, serial })
    }

    /// Takes the oldest waiting connection. It may be readable already, with no event to say so.
    pub fn accept(&mut self, listener: ListenerId) -> Result<(ConnectionId, Flow), Error> {
        let listener = (self.listeners.get_mut(listener)).ok_or(Error::InvalidInput)?;
        let id = listener.queue.pop_front().ok_or(Error::WouldBlock)?;
        self.changed.insert(id.index);
        let entry = &mut self.entries[id.index];
        entry.holder = Holder::Owner;
        entry.connection.news = Default::default();
        Ok((id, entry.connection.flow))
    }

    /// Whether [`Self::accept`] would give anything but [`Error::WouldBlock`].
    pub fn can_accept(&self, id: ListenerId) -> bool {
        let listener = self.listeners.all.get(id.index);
        listener.is_none_or(|listener| listener.serial != id.serial || !listener.queue.is_empty())
    }

    /// Changes the backlog, without dropping any connection.
    pub fn set_backlog(&mut self, listener: ListenerId, backlog: usize) {
        if let Some(listener) = self.listeners.get_mut(listener) {
            listener.backlog = backlog.min(MAX_BACKLOG);
        }
    }

    /// Changes what later connections inherit.
    pub fn set_listener_options(&mut self, listener: ListenerId, options: Options) {
        if let Some(listener) = self.listeners.get_mut(listener) {
            listener.options = options;
        }
    }

    /// Drops new SYNs from now on, without an answer, so that their senders try again and reach
    /// whoever listens next. Handshakes under way still complete, and can be accepted.
    pub fn drain_listener(&mut self, listener: ListenerId) {
        if let Some(listener) = self.listeners.get_mut(listener) {
            listener.is_draining = true;
        }
    }

    /// Whether closing the listener would reset nothing. While it drains, [`Event::Acceptable`]
    /// also tells that its last handshake has failed. Cookies leave no trace, and do not count.
    pub fn is_drained(&self, id: ListenerId) -> bool {
        let listener = (self.listeners.all.get(id.index)).filter(|l| l.serial == id.serial);
        listener.is_none_or(|listener| listener.half_open == 0 && listener.queue.is_empty())
    }

    /// Stops listening, and resets the connections that were not accepted.
    pub fn close_listener(&mut self, id: ListenerId) {
        if self.listeners.get_mut(id).is_none() {
            return;
        }
        for ConnectionId { index, .. } in self.disown_unaccepted(id) {
            self.visit(index, |connection, shared| {
                connection.abort(shared, Error::ConnectionAborted);
            });
        }
        self.listeners.all.remove(id.index);
        self.listeners.by_port.retain(|_, indices| {
            indices.retain(|&index| index != id.index);
            !indices.is_empty()
        });
    }

    /// Takes from the listener its queued and half-open connections, which the caller must end.
    pub(super) fn disown_unaccepted(&mut self, id: ListenerId) -> VecDeque<ConnectionId> {
        let Some(listener) = self.listeners.get_mut(id) else {
            return VecDeque::new();
        };
        let mut unaccepted = std::mem::take(&mut listener.queue);
        if std::mem::take(&mut listener.half_open) > 0 {
            unaccepted.extend(self.ids(|entry| entry.holder == Holder::HalfOpen(id.index)));
        }
        for id in &unaccepted {
            self.entries[id.index].holder = Holder::Nobody;
        }
        unaccepted
    }
}
