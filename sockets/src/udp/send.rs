//! Sending a datagram, by the engine or by the kernel.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use usnet_channel::control::routing::RouteQuery;
use usnet_packet::protocol;

use super::kernel::{self, Class};
use super::{Socket, Transmit, UdpSocket};
use crate::address::{ToSocketAddrs, invalid};
use crate::engine::datagrams::Envelope;
use crate::engine::{Direction, Engine, Interest};
use crate::error::would_block;
use crate::family::unspecified;
use crate::ip::routes::{Routes, is_loopback};
use crate::ip::{Outgoing, Way, scoped};
use crate::runtime::Mode;

/// How long after the daemon was asked a send still waits for a route.
const PATIENCE: Duration = Duration::from_secs(1);
const NONBLOCKING_PATIENCE: Duration = Duration::from_millis(100);

/// The longest payload that the length field of each version of IP allows.
pub(super) fn max_payload(to: IpAddr) -> usize {
    if to.to_canonical().is_ipv4() {
        65_507
    } else {
        65_527
    }
}

impl UdpSocket {
    /// Sends one datagram, of up to 65,507 bytes over IPv4, to the first of the addresses.
    pub fn send_to<A: ToSocketAddrs>(&self, data: &[u8], address: A) -> io::Result<usize> {
        let to = address.to_socket_addrs()?.next();
        let to = to.ok_or_else(|| invalid("no addresses to send data to"))?;
        self.send_msg(&Transmit::new(data, Some(to)))
    }

    /// Sends one datagram to the peer.
    pub fn send(&self, data: &[u8]) -> io::Result<usize> {
        self.send_msg(&Transmit::new(data, None))
    }

    /// Sends all of a transmit's datagrams or none, and returns their length together.
    ///
    /// ```no_run
    /// # use std::io::IoSliceMut;
    /// # use usnet_sockets::{Ecn, RecvInfo, Transmit};
    /// # let socket = usnet_sockets::userspace::UdpSocket::bind("[::]:443")?;
    /// let mut request = [RecvInfo::default()];
    /// socket.recv_msgs(&mut [IoSliceMut::new(&mut [0; 1500])], &mut request)?;
    ///
    /// let mut ten_replies = Transmit::new(&[0; 12_000], Some(request[0].peer));
    /// ten_replies.source = Some(request[0].local_ip);
    /// ten_replies.ecn = Some(Ecn::Ect0);
    /// ten_replies.segment_size = Some(1200);
    /// socket.send_msg(&ten_replies)?;
    /// # std::io::Result::Ok(())
    /// ```
    pub fn send_msg(&self, transmit: &Transmit<'_>) -> io::Result<usize> {
        self.send_in(self.0.blocking.mode(Direction::Write), transmit)
    }

    pub(crate) fn send_in(&self, mode: Mode<'_>, transmit: &Transmit<'_>) -> io::Result<usize> {
        let (socket, to) = (&*self.0, transmit.destination);
        socket.check(transmit)?;
        let by_kernel = to.is_none() && socket.kernel_connected.load(Relaxed);
        if let Some(key) = socket.bound.on_link.filter(|_| !by_kernel) {
            match (socket.send_routed(mode, key, transmit)?, to) {
                (Way::Link(_) | Way::Broadcast(_) | Way::Unknown, _) => {
                    return Ok(transmit.data.len());
                }
                (Way::Refused(errno), _) => return Err(errno.into()),
                (Way::OtherInterface, Some(to)) => {
                    socket.watch.stack.allow_other_destination(to)?
                }
                (Way::Local, Some(_)) => {}
                // The routes have changed under a connected socket.
                (_, None) => {
                    let peer = socket.peer_addr()?.ip().to_canonical();
                    socket.watch.stack.allow_other_interface(peer)?;
                    return Err(Errno::NETUNREACH.into());
                }
            }
        }
        socket.send_by_kernel(mode, transmit)
    }
}

impl Socket {
    /// What a datagram for `to` is routed by, or why this socket cannot send it.
    pub(super) fn query(
        &self,
        engine: &Engine,
        key: usize,
        source: Option<IpAddr>,
        to: SocketAddr,
    ) -> Result<RouteQuery, Errno> {
        let binding = &engine.udp.bindings[key];
        let (bound, destination) = (binding.local.ip(), to.ip().to_canonical());
        if self.bound.local.is_ipv4() && to.is_ipv6() {
            return Err(Errno::AFNOSUPPORT);
        }
        let dual_stack = bound.is_ipv6() && bound.is_unspecified() && !binding.only_v6;
        if bound.is_ipv4() != destination.is_ipv4() && !dual_stack && !is_loopback(destination) {
            return Err(Errno::NETUNREACH);
        }
        let source = source.or_else(|| engine.ip.routes().is_unicast(bound).then_some(bound));
        let from = (
            source.unwrap_or(unspecified(destination)),
            binding.local.port(),
        );
        let class = self.marking.traffic_class(destination);
        Ok(engine.ip.query(protocol::UDP, from.into(), to, class))
    }

    /// Waits briefly for a route that is not known yet, so that its error can be reported. Of a
    /// daemon that is late, only the datagram waits for it, unless it would be lost that way.
    fn send_routed(&self, mode: Mode<'_>, key: usize, transmit: &Transmit<'_>) -> io::Result<Way> {
        let mut unknown = None;
        let way = self.runtime().run(mode, Interest::Room, |engine| {
            let query = self.query_for(engine, key, transmit)?;
            let way = engine.ip.way(&query);
            if way == Way::Unknown && engine.ip.channel.is_some() {
                unknown = Some((query, engine.ip.asked_at().unwrap_or(engine.now())));
                return Ok(way);
            }
            self.send_on_link(engine, key, transmit, query, way)
        })?;
        let Some((query, asked_at)) = unknown else {
            return Ok(way);
        };
        let patience = match mode {
            Mode::Block(timeout) => timeout.unwrap_or(PATIENCE).min(PATIENCE),
            _ => NONBLOCKING_PATIENCE,
        };
        let left = (asked_at + patience).saturating_sub(self.runtime().clock());
        self.watch.stack.await_way(&query, left)?;
        self.runtime().run(mode, Interest::Room, |engine| {
            let way = engine.ip.way(&query);
            // What the engine holds, it cannot pass on to the kernel.
            let may_be_kernels = self.runtime().settings.other_interfaces;
            if way == Way::Unknown
                && engine.ip.channel.is_some()
                && (may_be_kernels || !engine.ip.can_hold_for_route())
            {
                engine.ip.has_stalled_sender = true;
                return Err(Errno::AGAIN.into());
            }
            self.send_on_link(engine, key, transmit, query, way)
        })
    }

    fn query_for(
        &self,
        engine: &mut Engine,
        key: usize,
        transmit: &Transmit<'_>,
    ) -> Result<RouteQuery, Errno> {
        engine.ip.heed_changes();
        let binding = &engine.udp.bindings[key];
        let to = (transmit.destination.or(binding.peer)).ok_or(Errno::DESTADDRREQ)?;
        let is_unbound =
            binding.unbound_in == Some(engine.ip.routes_version()) && binding.peer == Some(to);
        let applies =
            |source: &IpAddr| !is_unbound && source.is_ipv4() == to.ip().to_canonical().is_ipv4();
        let source = transmit.chosen_source();
        self.query(engine, key, source.or(binding.source.filter(applies)), to)
    }

    /// Refuses what Linux would take, or partly ignore, but the link cannot carry. A transmit then
    /// fares the same on either way.
    fn check(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let segments = (transmit.cut_size()).map_or(1, |size| transmit.data.len().div_ceil(size));
        if segments > Transmit::MAX_SEGMENTS {
            return Err(invalid("too many segments: send at most 64 at once"));
        }
        let Some(source) = transmit.chosen_source() else {
            return Ok(());
        };
        let bound = self.bound.local.ip().to_canonical();
        if !bound.is_unspecified() && bound != source {
            return Err(Errno::ADDRNOTAVAIL.into());
        }
        match self.destination(transmit)?.is_ipv4() == source.is_ipv4() {
            true => Ok(()),
            false => Err(invalid(
                "the source and the destination differ in their version of IP",
            )),
        }
    }

    /// The address for which `transmit` is meant, as it is on the wire.
    fn destination(&self, transmit: &Transmit<'_>) -> io::Result<IpAddr> {
        let to = transmit.destination.or_else(|| self.peer_addr().ok());
        Ok(to.ok_or(Errno::DESTADDRREQ)?.ip().to_canonical())
    }

    /// The headers of a datagram that has nothing but the socket's options to go by.
    pub(super) fn outgoing(
        &self,
        query: RouteQuery,
        source: Option<IpAddr>,
        ttl: Option<u8>,
    ) -> Outgoing {
        let source = source.unwrap_or(unspecified(query.destination));
        Outgoing {
            from: (source, query.ports[0]).into(),
            to: (query.destination, query.ports[1]).into(),
            query,
            ttl,
            traffic_class: self.marking.traffic_class(query.destination),
            dont_fragment: self.marking.dont_fragment(),
        }
    }

    /// Sends the datagrams if their `way` is, or may turn out to be, a link.
    fn send_on_link(
        &self,
        engine: &mut Engine,
        key: usize,
        transmit: &Transmit<'_>,
        query: RouteQuery,
        way: Way,
    ) -> io::Result<Way> {
        let (to, data) = (query.destination, transmit.data);
        let source = match way {
            Way::Broadcast(_) if !engine.udp.bindings[key].broadcast => {
                return Err(Errno::ACCESS.into());
            }
            Way::Link(source) | Way::Broadcast(source) => Some(source),
            Way::Unknown => query.source,
            Way::Local | Way::OtherInterface | Way::Refused(_) => return Ok(way),
        };
        if query.ports[1] == 0 {
            return Err(Errno::INVAL.into());
        }
        if data.len() > max_payload(to) {
            return Err(Errno::MSGSIZE.into());
        }
        if let Some(chosen) = transmit.chosen_source() {
            check_source(engine.ip.routes(), chosen)?;
        }
        self.ready_key(engine)?;
        let binding = &mut engine.udp.bindings[key];
        let (ttl, loops) = match to {
            ip if !ip.is_multicast() => (binding.ttl, matches!(way, Way::Broadcast(_))),
            IpAddr::V4(_) => (Some(binding.multicast_ttl_v4), binding.multicast_loop_v4),
            IpAddr::V6(_) => (Some(1), binding.multicast_loop_v6),
        };
        let mut datagram = self.outgoing(query, source, ttl);
        if let Some(ecn) = transmit.ecn {
            datagram.traffic_class = ecn.mark(datagram.traffic_class);
        }
        let path = binding.path_to(&query);
        match transmit.cut_size() {
            _ if ttl == Some(0) => {}
            Some(size) => engine.ip.send_udp_segments(&datagram, path, data, size)?,
            None => engine.ip.send_udp(&datagram, path, data)?,
        }
        if loops {
            loop_back(engine, datagram, transmit);
        }
        Ok(way)
    }

    pub(super) fn send_by_kernel(
        &self,
        mode: Mode<'_>,
        transmit: &Transmit<'_>,
    ) -> io::Result<usize> {
        let may_wait = matches!(mode, Mode::Block(_));
        let class = self.kernel_class(transmit)?;
        let sent = kernel::send(&self.bound.kernel, transmit, class, may_wait);
        // Watching for room would cost a wake-up per datagram, and a lack of it is rare and brief.
        if let (Mode::Task(waker), true) = (mode, would_block(&sent)) {
            waker.wake_by_ref();
        }
        sent
    }

    /// The kernel takes a mark only as part of a whole traffic class.
    fn kernel_class(&self, transmit: &Transmit<'_>) -> io::Result<Option<Class>> {
        let Some(ecn) = transmit.ecn else {
            return Ok(None);
        };
        let to = self.destination(transmit)?;
        let class = ecn.mark(self.marking.traffic_class(to));
        Ok(Some(match to {
            IpAddr::V4(_) => Class::V4(class),
            IpAddr::V6(_) => Class::V6(class.into()),
        }))
    }
}

/// Fails as Linux does unless `source` is an address of the link.
fn check_source(routes: &Routes, source: IpAddr) -> Result<(), Errno> {
    match source {
        _ if routes.has_address(source) => Ok(()),
        IpAddr::V4(v4) if !(v4.is_loopback() || v4.is_multicast() || v4.is_broadcast()) => {
            Err(Errno::NETUNREACH)
        }
        _ => Err(Errno::INVAL),
    }
}

/// Gives the stack's own sockets their copies of a broadcast or multicast.
fn loop_back(engine: &mut Engine, datagram: Outgoing, transmit: &Transmit<'_>) {
    let envelope = Envelope {
        from: scoped(datagram.from, datagram.query.interface),
        to: datagram.to.ip(),
        traffic_class: datagram.traffic_class,
    };
    let mut deliver = |payload| {
        if let Some(slot) = engine.udp.loop_back(envelope, datagram.to.port(), payload) {
            engine.wake_readers(slot);
        }
    };
    match transmit.cut_size() {
        Some(size) => transmit.data.chunks(size).for_each(deliver),
        None => deliver(transmit.data),
    }
}
