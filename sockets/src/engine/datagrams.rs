//! UDP sockets' queues, and which socket gets a datagram.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use slab::Slab;
use usnet_channel::control::routing::RouteQuery;
use usnet_channel::{Buffer, DEFAULT_PAGES, PAGE_SIZE, Pool};
use usnet_packet::{Layout, ParsedFrame};

use crate::counters::Dropped;
use crate::family::on_wire;
use crate::ip::{Ip, Path};

/// The most memory in one socket's queue, each datagram counting for [`OVERHEAD`] more.
const QUEUE_LIMIT: usize = 4 << 20;
const OVERHEAD: usize = 256;
/// Datagrams stay in their pages up to these counts, for one socket and for all, and are copied
/// beyond them. So sockets that nobody reads leave the others, and TCP, half of the receive pages.
const PAGES_PER_SOCKET: usize = 256;
const PAGES_IN_ALL: usize = DEFAULT_PAGES as usize / 4;

pub(crate) enum Storage {
    /// The frame as it came.
    Page(Buffer),
    Heap(Vec<u8>),
}

/// What a datagram's headers said.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    pub(crate) from: SocketAddr,
    pub(crate) to: IpAddr,
    pub(crate) traffic_class: u8,
}

pub(crate) struct Received {
    pub(crate) storage: Storage,
    pub(crate) payload: Range<usize>,
    pub(crate) envelope: Envelope,
}

impl Received {
    pub(crate) fn copied(payload: &[u8], envelope: Envelope) -> Self {
        Self {
            storage: Storage::Heap(payload.to_vec()),
            payload: 0..payload.len(),
            envelope,
        }
    }

    pub(crate) fn payload<'a>(&'a self, pool: Option<&'a Pool>) -> &'a [u8] {
        match &self.storage {
            Storage::Page(page) => pool.map_or(&[], |pool| &pool.bytes(page)[self.payload.clone()]),
            Storage::Heap(bytes) => &bytes[self.payload.clone()],
        }
    }

    fn pages(&self) -> usize {
        matches!(self.storage, Storage::Page(_)).into()
    }
}

/// The engine's side of one UDP socket. Its addresses are as on the wire.
pub(crate) struct Binding {
    pub(crate) slot: usize,
    pub(crate) local: SocketAddr,
    pub(crate) only_v6: bool,
    /// With its scope.
    pub(crate) peer: Option<SocketAddr>,
    /// The address that connecting has chosen.
    pub(crate) source: Option<IpAddr>,
    /// See [`Ip::unbound_in`].
    pub(crate) unbound_in: Option<u32>,
    pub(crate) groups: Vec<IpAddr>,
    pub(crate) error: Option<usnet_tcp::Error>,
    /// None for the route's.
    pub(crate) ttl: Option<u8>,
    pub(crate) multicast_ttl_v4: u8,
    pub(crate) multicast_loop_v4: bool,
    pub(crate) multicast_loop_v6: bool,
    pub(crate) broadcast: bool,
    last_path: (Option<RouteQuery>, Path),
    queue: VecDeque<Received>,
    queued_bytes: usize,
    queued_pages: usize,
}

impl Binding {
    pub(crate) fn path_to(&mut self, query: &RouteQuery) -> &mut Path {
        if self.last_path.0 != Some(*query) {
            self.last_path = (Some(*query), Path::default());
        }
        &mut self.last_path.1
    }

    pub(crate) fn peek(&self) -> Option<&Received> {
        self.queue.front()
    }

    /// Whether a receive would give a datagram or an error.
    pub(crate) fn is_ready(&self) -> bool {
        !self.queue.is_empty() || self.error.is_some()
    }

    fn covers(&self, address: IpAddr) -> bool {
        match self.local.ip() {
            own if !own.is_unspecified() => own == address,
            IpAddr::V4(_) => address.is_ipv4(),
            IpAddr::V6(_) => address.is_ipv6() || !self.only_v6,
        }
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.covers(other.local.ip()) || other.covers(self.local.ip())
    }
}

/// An ICMP error names no scope.
fn is_same(peer: SocketAddr, sender: SocketAddr) -> bool {
    peer == sender || on_wire(peer) == sender
}

#[derive(Default)]
pub(crate) struct Datagrams {
    pub(crate) bindings: Slab<Binding>,
    by_port: HashMap<u16, Vec<usize>>,
    queued_pages: usize,
}

impl Datagrams {
    /// Adds a socket and returns its key, unless another has its address.
    pub(crate) fn add(&mut self, slot: usize, local: SocketAddr, only_v6: bool) -> Option<usize> {
        let new = Binding {
            slot,
            local,
            only_v6,
            peer: None,
            source: None,
            unbound_in: None,
            groups: Vec::new(),
            error: None,
            ttl: None,
            multicast_ttl_v4: 1,
            multicast_loop_v4: true,
            multicast_loop_v6: true,
            broadcast: false,
            last_path: Default::default(),
            queue: VecDeque::new(),
            queued_bytes: 0,
            queued_pages: 0,
        };
        let keys = self.by_port.entry(local.port()).or_default();
        if keys.iter().any(|&old| self.bindings[old].overlaps(&new)) {
            return None;
        }
        keys.push(self.bindings.insert(new));
        keys.last().copied()
    }

    pub(crate) fn remove(&mut self, key: usize, ip: &mut Ip) {
        while let Some(datagram) = self.pop(key) {
            if let Storage::Page(page) = datagram.storage {
                ip.recycle(page);
            }
        }
        let port = self.bindings.remove(key).local.port();
        if let Some(keys) = self.by_port.get_mut(&port) {
            keys.retain(|&other| other != key);
            if keys.is_empty() {
                self.by_port.remove(&port);
            }
        }
    }

    fn key_for(&self, local: SocketAddr, remote: SocketAddr) -> Option<usize> {
        let mut keys = self.by_port.get(&local.port())?.iter().copied();
        keys.find(|&key| {
            let binding = &self.bindings[key];
            let joined = !local.ip().is_multicast() || binding.groups.contains(&local.ip());
            binding.covers(local.ip())
                && joined
                && binding.peer.is_none_or(|peer| is_same(peer, remote))
        })
    }

    pub(crate) fn find(&mut self, local: SocketAddr, remote: SocketAddr) -> Option<&mut Binding> {
        let key = self.key_for(local, remote)?;
        Some(&mut self.bindings[key])
    }

    /// Queues a received frame and tells `wake` the socket's slot. Returns the page unless it is kept.
    pub(crate) fn deliver(
        &mut self,
        ip: &mut Ip,
        pool: &Pool,
        (page, layout): (Buffer, Layout),
        wake: impl FnOnce(usize),
    ) -> Option<Buffer> {
        let frame = pool.bytes(&page);
        let parsed = ParsedFrame::new(frame, layout);
        let [source_port, port] = parsed.ports().unwrap_or_default();
        let envelope = Envelope {
            from: ip.sender((parsed.source(), source_port).into()),
            to: parsed.destination(),
            traffic_class: parsed.traffic_class(),
        };
        let Some(key) = self.key_for((envelope.to, port).into(), envelope.from) else {
            ip.refuse(&parsed);
            return Some(page);
        };
        let payload = layout.payload_offset()..layout.frame_len();
        let binding = &self.bindings[key];
        if binding.queued_bytes >= QUEUE_LIMIT {
            ip.counters.count(Dropped::ReceiveQueueFull);
            return Some(page);
        }
        wake(binding.slot);
        if frame.len() > PAGE_SIZE
            || binding.queued_pages >= PAGES_PER_SOCKET
            || self.queued_pages >= PAGES_IN_ALL
        {
            self.push(key, Received::copied(&frame[payload], envelope));
            return Some(page);
        }
        let storage = Storage::Page(page);
        let datagram = Received {
            storage,
            payload,
            envelope,
        };
        self.push(key, datagram);
        None
    }

    /// Gives the stack's own socket its copy of a broadcast or multicast. Returns that socket's slot.
    pub(crate) fn loop_back(
        &mut self,
        envelope: Envelope,
        port: u16,
        payload: &[u8],
    ) -> Option<usize> {
        let has_room = |&key: &usize| self.bindings[key].queued_bytes < QUEUE_LIMIT;
        let key = self
            .key_for((envelope.to, port).into(), envelope.from)
            .filter(has_room)?;
        self.push(key, Received::copied(payload, envelope));
        Some(self.bindings[key].slot)
    }

    fn push(&mut self, key: usize, datagram: Received) {
        let binding = &mut self.bindings[key];
        binding.queued_bytes += datagram.payload.len() + OVERHEAD;
        binding.queued_pages += datagram.pages();
        self.queued_pages += datagram.pages();
        binding.queue.push_back(datagram);
    }

    /// The caller must recycle or send its page.
    pub(crate) fn pop(&mut self, key: usize) -> Option<Received> {
        let binding = &mut self.bindings[key];
        let datagram = binding.queue.pop_front()?;
        binding.queued_bytes -= datagram.payload.len() + OVERHEAD;
        binding.queued_pages -= datagram.pages();
        self.queued_pages -= datagram.pages();
        Some(datagram)
    }

    /// Copies what is queued out of a channel that is about to go.
    pub(crate) fn leave_pages(&mut self, pool: &Pool) {
        self.queued_pages = 0;
        for (_, binding) in &mut self.bindings {
            binding.queued_pages = 0;
            for old in &mut binding.queue {
                *old = Received::copied(old.payload(Some(pool)), old.envelope);
            }
        }
    }
}
