//! UDP sockets: the engine's for the link, and the kernel's for local peers.

mod batch;
mod kernel;
mod message;
mod multicast;
mod options;
mod receive;
mod send;

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use rustix::io::Errno;
use usnet_packet::protocol;

pub use batch::{Batch, Datagram};
pub use message::{Ecn, RecvInfo, Transmit};

use crate::address::{ToSocketAddrs, first_success};
use crate::blocking::Blocking;
use crate::engine::datagrams::Binding;
use crate::engine::{Direction, Engine, Lease};
use crate::family::{in_family, on_wire};
use crate::ip::routes::is_loopback;
use crate::ip::scoped;
use crate::kernel::{Bound, Watch, local_address, on_free_port};
use crate::runtime::{PATIENCE, Runtime};
use crate::stack::Stack;

/// A UDP socket, with the methods of [`std::net::UdpSocket`].
pub struct UdpSocket(Arc<Socket>);

struct Socket {
    /// Its kernel socket also holds and checks the options.
    bound: Bound<usize>,
    /// Whether the peer is one that the kernel's socket is connected to.
    kernel_connected: AtomicBool,
    session: Mutex<Session>,
    marking: options::Marking,
    /// Empty, and kept for its capacity.
    spare_batch: Mutex<Vec<batch::Entry>>,
    blocking: Blocking,
    watch: Watch,
}

/// The number of a link, and a group on it.
type Membership = (u8, IpAddr);

#[derive(Default)]
struct Session {
    /// This end's address and the peer's, if the peer is on the link.
    connected: Option<(SocketAddr, SocketAddr)>,
    groups: Vec<(Membership, Option<Arc<Lease>>)>,
}

impl UdpSocket {
    /// Binds the first of the addresses that can be bound, on the global [`Stack`].
    pub fn bind<A: ToSocketAddrs>(address: A) -> io::Result<Self> {
        Stack::implicit()?.udp_bind(address)
    }

    pub(crate) fn open(stack: &Stack, address: SocketAddr) -> io::Result<Self> {
        on_free_port(address, || Self::open_with(stack, address, false))
    }

    /// Binds a socket on the global stack that hears only those whom it has sent to.
    #[cfg(feature = "dns")]
    pub(crate) fn bind_for_replies(address: SocketAddr) -> io::Result<Self> {
        on_free_port(address, || {
            Self::open_with(Stack::implicit()?, address, true)
        })
    }

    fn open_with(stack: &Stack, address: SocketAddr, replies_only: bool) -> io::Result<Self> {
        let watch = Watch::new(stack)?;
        let mut reserved = stack.reserve(protocol::UDP, address)?;
        reserved.replies_only = replies_only;
        let enter = |engine: &mut Engine, local, only_v6| {
            Ok((engine.udp.add(watch.slot, local, only_v6)).ok_or(Errno::ADDRINUSE)?)
        };
        let leave = |engine: &mut Engine, key| engine.udp.remove(key, &mut engine.ip);
        let bound = stack.open_port(protocol::UDP, &reserved, enter, leave)?;
        let socket = Socket {
            bound,
            kernel_connected: false.into(),
            session: Mutex::default(),
            marking: options::Marking::default(),
            spare_batch: Mutex::default(),
            blocking: Blocking::default(),
            watch,
        };
        kernel::ask_for_details(&socket.bound.kernel, address.is_ipv6())?;
        socket.watch.add(&socket.bound.kernel, false)?;
        Ok(Self(Arc::new(socket)))
    }

    #[cfg(any(feature = "mio", feature = "tokio"))]
    pub(crate) fn subject(&self) -> (&Stack, crate::engine::observers::Subject) {
        let Socket { watch, bound, .. } = &*self.0;
        let subject = crate::engine::observers::Subject::Datagrams(watch.slot, bound.on_link);
        (&watch.stack, subject)
    }

    #[cfg(feature = "mio")]
    pub(crate) fn kernel_socket(&self) -> &socket2::Socket {
        &self.0.bound.kernel
    }

    /// Whether the kernel's socket has an error to report, which this leaves in place.
    #[cfg(feature = "tokio")]
    pub(crate) fn has_local_error(&self) -> io::Result<bool> {
        let socket = std::os::fd::AsFd::as_fd(&self.0.bound.kernel);
        let ready = crate::tcp::nonblocking::kernel_readiness(socket)?;
        Ok(ready.intersects(crate::engine::observers::Ready::ERROR))
    }

    /// Sets the peer: the only sender that is heard, and where [`send`](Self::send) sends. Errors
    /// that its network reports then fail a later call.
    pub fn connect<A: ToSocketAddrs>(&self, address: A) -> io::Result<()> {
        first_success(address, |peer| self.0.connect(peer))
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.0.peer_addr()
    }

    /// This end's address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        match self.0.session()?.connected {
            Some((local, _)) => Ok(local),
            None if self.0.kernel_connected.load(Relaxed) => local_address(&self.0.bound.kernel),
            None => Ok(self.0.bound.local),
        }
    }

    /// Another handle to the same socket and its settings.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self(self.0.clone()))
    }

    /// Makes a receive that has waited this long fail with `WouldBlock`. Zero is refused.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.blocking.set_timeout(Direction::Read, timeout)
    }

    /// Makes a send that has waited this long fail with `WouldBlock`. Zero is refused.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.blocking.set_timeout(Direction::Write, timeout)?;
        let at_least = |timeout: Duration| timeout.max(Duration::from_micros(1));
        self.0.bound.kernel.set_write_timeout(timeout.map(at_least))
    }

    /// How long a receive may wait.
    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.0.blocking.timeout(Direction::Read))
    }

    /// How long a send may wait.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(self.0.blocking.timeout(Direction::Write))
    }

    /// Makes receiving and sending fail with `WouldBlock` instead of waiting.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.blocking.set_nonblocking(nonblocking);
        Ok(())
    }

    /// Takes the error that the next call would report, if any.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.0.runtime().check_process()?;
        match self
            .0
            .with_binding(|binding| binding.error.take())
            .flatten()
        {
            Some(error) => Ok(Some(error.into())),
            None => self.0.bound.kernel.take_error(),
        }
    }
}

impl Socket {
    fn runtime(&self) -> &Runtime {
        self.watch.stack.runtime()
    }

    fn session(&self) -> io::Result<MutexGuard<'_, Session>> {
        self.runtime().check_process()?;
        Ok(self.session.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The kernel's socket, for a change. A forked child's would be its parent's too.
    fn own_kernel_socket(&self) -> io::Result<&socket2::Socket> {
        self.runtime().check_process()?;
        Ok(&self.bound.kernel)
    }

    fn peer_addr(&self) -> io::Result<SocketAddr> {
        match self.session()?.connected {
            Some((_, peer)) => Ok(peer),
            None => Ok((self.bound.kernel.peer_addr()?.as_socket()).ok_or(Errno::NOTCONN)?),
        }
    }

    /// Does nothing if the socket is the kernel's alone.
    fn with_binding<T>(&self, change: impl FnOnce(&mut Binding) -> T) -> Option<T> {
        let key = self.bound.on_link?;
        Some((self.runtime()).update(|engine| change(&mut engine.udp.bindings[key])))
    }

    fn shown(&self, address: SocketAddr) -> SocketAddr {
        in_family(address, self.bound.local.is_ipv6())
    }

    /// The key of a binding that has no error to report first.
    fn ready_key(&self, engine: &mut Engine) -> io::Result<usize> {
        let key = self.bound.on_link.ok_or(Errno::AGAIN)?;
        (engine.udp.bindings[key].error.take()).map_or(Ok(key), |error| Err(error.into()))
    }

    fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        self.runtime().check_caller()?;
        let mut session = self.session()?;
        let mut route = None;
        if let Some(key) = self.bound.on_link.filter(|_| !is_loopback(peer.ip())) {
            let (query, may_broadcast) = self.runtime().inspect(|engine| {
                let is_allowed = engine.udp.bindings[key].broadcast;
                let query = self.query(engine, key, None, peer);
                query.map(|query| (query, is_allowed.then_some(()).ok_or(Errno::ACCESS)))
            })?;
            let source = (self.watch.stack).connect_source(query, peer, may_broadcast, PATIENCE)?;
            route = source.map(|source| (source, query));
        }
        let ends = route.map(|(source, query)| {
            let ends = [(source, self.bound.local.port()).into(), on_wire(peer)];
            ends.map(|end| self.shown(scoped(end, query.interface)))
        });
        let kernel = &self.bound.kernel;
        if ends.is_none() {
            kernel.connect(&peer.into())?;
        } else if self.kernel_connected.load(Relaxed) {
            rustix::net::connect_unspec(kernel)?;
            // That gives up a port which was not asked for by number.
            if self.bound.lease.is_some() && local_address(kernel)?.port() == 0 {
                kernel.bind(&self.bound.local.into())?;
            }
        }
        self.kernel_connected.store(ends.is_none(), Relaxed);
        session.connected = ends.map(Into::into);
        let Some(key) = self.bound.on_link else {
            return Ok(());
        };
        self.runtime().update(|engine| {
            let binding = &mut engine.udp.bindings[key];
            binding.peer = Some(scoped(
                on_wire(peer),
                route.map_or(0, |(_, it)| it.interface),
            ));
            binding.source = route.map(|(source, _)| source);
            binding.unbound_in = route.and_then(|(_, query)| engine.ip.unbound_in(&query));
        });
        Ok(())
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.runtime().is_inherited() {
            return;
        }
        self.watch.remove(&self.bound.kernel);
        let Some(key) = self.bound.on_link else {
            return;
        };
        self.session = Mutex::default();
        let lease = self.bound.lease.take();
        self.runtime().update(|engine| {
            engine.udp.remove(key, &mut engine.ip);
            if let Some(lease) = &lease {
                engine.ip.keep_until_sent(lease);
            }
        });
        if let Some(lease) = lease {
            self.runtime().close_port(lease, &self.bound.kernel);
        }
    }
}

impl fmt::Debug for UdpSocket {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = self.local_addr().unwrap_or(self.0.bound.local);
        formatter
            .debug_struct("UdpSocket")
            .field("addr", &address)
            .finish()
    }
}
