//! Sending a datagram, by the engine or by the kernel.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use rustix::net::SendFlags;

use super::{Socket, UdpSocket};
use crate::address::on_wire;
use crate::engine::{Engine, Interest};
use crate::error::would_block;
use crate::ip::Outgoing;
use crate::ip::routes::Way;
use crate::runtime::Mode;

/// The longest payload that the length field of each version of IP allows.
pub(super) fn max_payload(to: IpAddr) -> usize {
    if to.to_canonical().is_ipv4() {
        65_507
    } else {
        65_527
    }
}

impl UdpSocket {
    /// Sends to `to`, or else to the peer.
    pub(crate) fn send_in(
        &self,
        mode: Mode<'_>,
        data: &[u8],
        to: Option<SocketAddr>,
    ) -> io::Result<usize> {
        let socket = &*self.0;
        let by_kernel = to.is_none() && socket.kernel_connected.load(Relaxed);
        if let Some(key) = socket.bound.on_link.filter(|_| !by_kernel) {
            let send = |engine: &mut Engine| socket.send_on_link(engine, key, data, to);
            match (socket.runtime().run(mode, Interest::Room, send)?, to) {
                (Way::Link(_), _) => return Ok(data.len()),
                (Way::OtherInterface, Some(to)) => {
                    socket.watch.stack.allow_other_destination(to)?
                }
                (Way::Local, Some(_)) => {}
                // The routes have changed under a connected socket.
                _ => return Err(Errno::NETUNREACH.into()),
            }
        }
        socket.send_by_kernel(mode, data, to)
    }
}

impl Socket {
    /// How this socket reaches `to`, or why it may not.
    pub(super) fn way(&self, engine: &Engine, key: usize, to: SocketAddr) -> io::Result<Way> {
        let (binding, routes) = (&engine.udp.bindings[key], engine.ip.routes());
        let (bound, destination) = (binding.local.ip(), to.ip().to_canonical());
        if self.bound.local.is_ipv4() && to.is_ipv6() {
            return Err(Errno::AFNOSUPPORT.into());
        }
        if routes.is_broadcast(destination) && !binding.broadcast {
            return Err(Errno::ACCESS.into());
        }
        let dual_stack = bound.is_ipv6() && bound.is_unspecified() && !binding.only_v6;
        match routes.way(to) {
            Way::Unreachable => Err(Errno::NETUNREACH.into()),
            Way::Link(_) if bound.is_ipv4() != destination.is_ipv4() && !dual_stack => {
                Err(Errno::NETUNREACH.into())
            }
            Way::Link(_) if routes.has_address(bound) => Ok(Way::Link(bound)),
            way => Ok(way),
        }
    }

    /// Sends the datagram if its way is the link.
    fn send_on_link(
        &self,
        engine: &mut Engine,
        key: usize,
        data: &[u8],
        to: Option<SocketAddr>,
    ) -> io::Result<Way> {
        let to = (to.or(engine.udp.bindings[key].peer)).ok_or(Errno::DESTADDRREQ)?;
        let way = self.way(engine, key, to)?;
        let Way::Link(source) = way else {
            return Ok(way);
        };
        let to = on_wire(to);
        if to.port() == 0 {
            return Err(Errno::INVAL.into());
        }
        if data.len() > max_payload(to.ip()) {
            return Err(Errno::MSGSIZE.into());
        }
        self.ready_key(engine)?;
        let is_broadcast = engine.ip.routes().is_broadcast(to.ip());
        let binding = &mut engine.udp.bindings[key];
        let (ttl, loops) = match to.ip() {
            ip if !ip.is_multicast() => (binding.ttl, is_broadcast),
            IpAddr::V4(_) => (binding.multicast_ttl_v4, binding.multicast_loop_v4),
            IpAddr::V6(_) => (1, binding.multicast_loop_v6),
        };
        let from = SocketAddr::new(source, binding.local.port());
        if ttl > 0 {
            (engine.ip).send_udp(Outgoing { from, to, ttl }, binding.path_to(to.ip()), data)?;
        }
        if loops && let Some(slot) = engine.udp.loop_back(from, to, data) {
            engine.wake_readers(slot);
        }
        Ok(way)
    }

    pub(super) fn send_by_kernel(
        &self,
        mode: Mode<'_>,
        data: &[u8],
        to: Option<SocketAddr>,
    ) -> io::Result<usize> {
        let mut flags = SendFlags::NOSIGNAL;
        flags.set(SendFlags::DONTWAIT, !matches!(mode, Mode::Block(_)));
        let sent = match to {
            Some(to) => rustix::net::sendto(&self.bound.kernel, data, flags, &to),
            None => rustix::net::send(&self.bound.kernel, data, flags),
        };
        let sent = sent.map_err(io::Error::from);
        // Watching for room would cost a wake-up per datagram, and a lack of it is rare and brief.
        if let (Mode::Task(waker), true) = (mode, would_block(&sent)) {
            waker.wake_by_ref();
        }
        sent
    }
}
