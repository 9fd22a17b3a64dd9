//! A listener: the engine's for remote clients, and the kernel's for local ones.

use std::iter::FusedIterator;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{fmt, io};

use rustix::io::Errno;
use socket2::SockRef;
use usnet_packet::protocol;
use usnet_tcp::{ConnectionId, ListenerId, Options};

use super::own::OwnStream;
use super::{DEFAULT_BACKLOG, TcpStream, parse_ttl};
use crate::address::ToSocketAddrs;
use crate::blocking::Blocking;
use crate::counters::Dropped;
use crate::engine::{Direction, Engine};
use crate::family::in_family;
use crate::ip::scoped;
use crate::kernel::{Bound, Reserved, Source, Watch, is_on_this_host, on_free_port};
use crate::runtime::Mode;
use crate::stack::Stack;

/// A TCP server socket, with the methods of [`std::net::TcpListener`].
///
/// Remote clients are served in userspace, and the host's own through the kernel's loopback.
pub struct TcpListener(Arc<Listener>);

struct Listener {
    bound: Bound<ListenerId>,
    inherited: Option<Inherited>,
    backlog: AtomicU32,
    blocking: Blocking,
    watch: Watch,
}

/// The options that a listener's connections start with, for each version of IP.
#[derive(Clone, Copy, Default)]
pub(super) struct Inherited {
    pub(super) ipv4: Options,
    pub(super) ipv6: Options,
}

impl Inherited {
    pub(super) fn of(self, address: IpAddr) -> Options {
        match address.to_canonical() {
            IpAddr::V4(_) => self.ipv4,
            IpAddr::V6(_) => self.ipv6,
        }
    }
}

/// A connection that is not yet a stream, whose drop would need the engine's lock.
enum Accepted {
    Own(ConnectionId, SocketAddr, SocketAddr),
    Kernel(std::net::TcpStream, SocketAddr),
}

impl TcpListener {
    /// Listens on the first of the addresses that can be bound, on the global [`Stack`].
    pub fn bind<A: ToSocketAddrs>(address: A) -> io::Result<Self> {
        Stack::implicit()?.tcp_listen(address)
    }

    pub(crate) fn open(stack: &Stack, address: SocketAddr) -> io::Result<Self> {
        on_free_port(address, || {
            Self::listen(stack, &stack.reserve(protocol::TCP, address)?, None)
        })
    }

    pub(crate) fn adopt(
        stack: &Stack,
        bound: std::net::TcpListener,
        claims_port: bool,
    ) -> io::Result<Self> {
        Self::listen(stack, &stack.adopt(bound.into(), claims_port)?, None)
    }

    pub(super) fn listen(
        stack: &Stack,
        reserved: &Reserved,
        inherited: Option<Inherited>,
    ) -> io::Result<Self> {
        let watch = Watch::new(stack)?;
        let reuse_port = stack.reuses_port(&reserved.kernel)?;
        let enter = |engine: &mut Engine, local: SocketAddr, only_v6| {
            let id = engine.listen(
                watch.slot,
                (local, only_v6),
                DEFAULT_BACKLOG as usize,
                reuse_port,
            )?;
            if let Some(inherited) = inherited {
                engine
                    .tcp
                    .set_listener_options(id, inherited.of(local.ip()));
            }
            Ok(id)
        };
        let leave = |engine: &mut Engine, id| engine.stop_listening(id, watch.slot);
        let bound = stack.open_port(protocol::TCP, reserved, enter, leave)?;
        if let (Some(id), Some(lease)) = (bound.on_link, &bound.lease) {
            (stack.runtime()).inspect(|engine| engine.set_listener_claim(id, lease.claim));
        }
        let listener = Listener {
            bound,
            inherited,
            backlog: DEFAULT_BACKLOG.into(),
            blocking: Blocking::default(),
            watch,
        };
        if listener.bound.is_in_kernel {
            listener.bound.kernel.set_nonblocking(true)?;
            listener.watch.add(&listener.bound.kernel, false)?;
        }
        Ok(Self(Arc::new(listener)))
    }

    /// The address on which it listens.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.0.bound.local)
    }

    /// Another handle to the same listener and its settings.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self(self.0.clone()))
    }

    /// Waits for a connection, and returns it with the peer's address.
    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        self.accept_in(self.0.blocking.mode(Direction::Read))
    }

    pub(crate) fn accept_in(&self, mode: Mode<'_>) -> io::Result<(TcpStream, SocketAddr)> {
        let Listener { watch, bound, .. } = &*self.0;
        let has_more = |engine: &Engine| bound.on_link.is_some_and(|id| engine.tcp.can_accept(id));
        let stack = &watch.stack;
        loop {
            match watch.take(mode, has_more, |engine, from| self.0.accept(engine, from))? {
                Accepted::Own(id, local, peer) => {
                    return Ok((OwnStream::adopt(stack, id, local, peer), peer));
                }
                Accepted::Kernel(stream, peer) if self.0.admits(&stream, peer)? => {
                    return Ok((TcpStream::from_kernel(stack, stream), peer));
                }
                Accepted::Kernel(stream, _) => {
                    SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
                    let runtime = stack.runtime();
                    runtime.inspect(|engine| engine.ip.counters.count(Dropped::OtherInterface));
                }
            }
        }
    }

    #[cfg(any(feature = "mio", feature = "tokio"))]
    pub(crate) fn subject(&self) -> (&Stack, crate::engine::observers::Subject) {
        let Listener { watch, bound, .. } = &*self.0;
        let subject = crate::engine::observers::Subject::Listener(watch.slot, bound.on_link);
        (&watch.stack, subject)
    }

    #[cfg(feature = "tokio")]
    pub(super) fn kernel_socket(&self) -> &socket2::Socket {
        &self.0.bound.kernel
    }

    /// The connections, as [`accept`](Self::accept) gives them. The iterator never ends.
    pub fn incoming(&self) -> Incoming<'_> {
        Incoming(self)
    }

    /// Sets the time to live, or hop limit, of connections that arrive from now on.
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        self.0.watch.stack.runtime().check_process()?;
        let mut options = self
            .0
            .inherited
            .unwrap_or_default()
            .of(self.0.bound.local.ip());
        options.ttl = parse_ttl(ttl)?;
        (self.0).with_engine(|engine, id| engine.tcp.set_listener_options(id, options));
        self.0.bound.kernel.set_ttl_v4(ttl)
    }

    /// The time to live.
    pub fn ttl(&self) -> io::Result<u32> {
        self.0.bound.kernel.ttl_v4()
    }

    /// Sets how many connections may wait to be accepted, 1,024 at first. Further clients are kept
    /// waiting, not refused.
    pub fn set_backlog(&self, backlog: u32) -> io::Result<()> {
        self.0.watch.stack.runtime().check_process()?;
        if self.0.bound.is_in_kernel {
            (self.0.bound.kernel).listen(backlog.try_into().unwrap_or(i32::MAX))?;
        }
        (self.0).with_engine(|engine, id| engine.tcp.set_backlog(id, backlog as usize));
        self.0.backlog.store(backlog, Relaxed);
        Ok(())
    }

    /// How many connections may wait to be accepted.
    pub fn backlog(&self) -> io::Result<u32> {
        Ok(self.0.backlog.load(Relaxed))
    }

    /// Fails, as std's does, because the socket is already bound.
    #[deprecated = "this option can only be set before the socket is bound"]
    pub fn set_only_v6(&self, only_v6: bool) -> io::Result<()> {
        self.0.bound.kernel.set_only_v6(only_v6)
    }

    /// Whether an IPv6 listener turns IPv4 clients away.
    #[deprecated = "this option can only be set before the socket is bound"]
    pub fn only_v6(&self) -> io::Result<bool> {
        self.0.bound.kernel.only_v6()
    }

    /// Takes the pending error, if any.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.0.bound.kernel.take_error()
    }

    /// Makes [`accept`](Self::accept) fail with `WouldBlock` instead of waiting.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.blocking.set_nonblocking(nonblocking);
        Ok(())
    }
}

impl Listener {
    fn with_engine(&self, change: impl FnOnce(&mut Engine, ListenerId)) {
        if let Some(id) = self.bound.on_link {
            (self.watch.stack.runtime()).update(|engine| change(engine, id));
        }
    }

    /// Whether a connection that the kernel has accepted may be served.
    fn admits(&self, stream: &std::net::TcpStream, peer: SocketAddr) -> io::Result<bool> {
        let settings = &self.watch.stack.runtime().settings;
        Ok(self.bound.on_link.is_none()
            || settings.other_interfaces
            || stream.local_addr()?.ip() == peer.ip()
            || is_on_this_host(peer)?)
    }

    fn accept(&self, engine: &mut Engine, from: Source) -> io::Result<Accepted> {
        match (from, self.bound.on_link) {
            (Source::Link, Some(listener)) => {
                let (id, flow) = engine.tcp.accept(listener)?;
                let mut scope = 0;
                if let Some(connection) = engine.tcp.context(id) {
                    scope = engine.ip.interface_of(&connection.path);
                    connection.lease = self.bound.lease.clone();
                }
                // The engine's listener serves both versions of IP, and perhaps other sockets.
                if let (Some(inherited), Some(old)) = (self.inherited, engine.tcp.options(id)) {
                    let mut options = inherited.of(flow.local.ip());
                    options.ttl = old.ttl;
                    engine.tcp.set_options(id, options);
                }
                let [local, peer] = [flow.local, flow.remote]
                    .map(|address| in_family(scoped(address, scope), self.bound.local.is_ipv6()));
                Ok(Accepted::Own(id, local, peer))
            }
            (Source::Kernel, _) if self.bound.is_in_kernel => {
                let (stream, peer) = self.bound.kernel.accept()?;
                let peer = peer.as_socket().ok_or(Errno::AFNOSUPPORT)?;
                Ok(Accepted::Kernel(stream.into(), peer))
            }
            _ => Err(Errno::AGAIN.into()),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let runtime = self.watch.stack.runtime();
        if runtime.is_inherited() {
            return;
        }
        let lease = self.bound.lease.take();
        if let Some(id) = self.bound.on_link {
            runtime.close_listener(id, self.watch.slot, lease.as_deref());
        }
        let Bound { kernel, local, .. } = &self.bound;
        self.watch.remove(kernel);
        if let Some(lease) = lease {
            // Accepted connections keep the claim, and with it the kernel's socket. That must stop
            // listening but stay bound, and loses a port that it was not asked for by number.
            let _ = kernel.shutdown(Shutdown::Read);
            let _ = kernel.bind(&(*local).into());
            runtime.close_port(lease, kernel);
        }
    }
}

impl fmt::Debug for TcpListener {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("TcpListener"))
            .field("addr", &self.0.bound.local)
            .finish()
    }
}

/// The connections of a [`TcpListener`].
#[derive(Debug)]
#[must_use = "iterators are lazy and do nothing unless consumed"]
pub struct Incoming<'a>(&'a TcpListener);

impl Iterator for Incoming<'_> {
    type Item = io::Result<TcpStream>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.accept().map(|(stream, _)| stream))
    }
}

impl FusedIterator for Incoming<'_> {}
