//! Receiving datagrams into the caller's buffers, from the engine or from the kernel.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;

use super::{Ecn, RecvInfo, Socket, UdpSocket, kernel};
use crate::address::invalid;
use crate::engine::datagrams::{Received, Storage};
use crate::engine::{Direction, Engine};
use crate::kernel::Source;
use crate::runtime::Mode;

/// The most datagrams that one call throws away, so that a local flood cannot hold the stack.
const DISCARD_LIMIT: usize = 1024;

impl UdpSocket {
    /// Waits for a datagram, and returns its length and sender. What does not fit is discarded.
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.recv_in(self.0.blocking.mode(Direction::Read), buffer, false)
    }

    /// Like [`recv_from`](Self::recv_from), but the datagram stays in the queue.
    pub fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.recv_in(self.0.blocking.mode(Direction::Read), buffer, true)
    }

    /// Waits for a datagram, and returns its length.
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.recv_from(buffer).map(|(len, _)| len)
    }

    /// Like [`recv`](Self::recv), but the datagram stays in the queue.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.peek_from(buffer).map(|(len, _)| len)
    }

    /// Waits for a datagram, and takes as many as have come and there are `buffers` and `infos`
    /// for, one in each. Returns how many.
    pub fn recv_msgs(
        &self,
        buffers: &mut [IoSliceMut<'_>],
        infos: &mut [RecvInfo],
    ) -> io::Result<usize> {
        self.recv_msgs_in(self.0.blocking.mode(Direction::Read), buffers, infos)
    }

    pub(crate) fn recv_in(
        &self,
        mode: Mode<'_>,
        buffer: &mut [u8],
        peek: bool,
    ) -> io::Result<(usize, SocketAddr)> {
        let socket = &*self.0;
        let info = socket.receive(mode, |engine, from| {
            socket.recv_one(engine, from, buffer, peek)
        })?;
        Ok((info.len, info.peer))
    }

    pub(crate) fn recv_msgs_in(
        &self,
        mode: Mode<'_>,
        buffers: &mut [IoSliceMut<'_>],
        infos: &mut [RecvInfo],
    ) -> io::Result<usize> {
        if buffers.is_empty() || infos.is_empty() {
            return Err(invalid(
                "there is no room for a datagram: pass a buffer and an info",
            ));
        }
        let socket = &*self.0;
        socket.receive(mode, |engine, from| {
            let mut count = 0;
            for (buffer, info) in buffers.iter_mut().zip(&mut *infos) {
                *info = socket.recv_one(engine, from, buffer, false)?;
                count += 1;
                // The kernel cannot be asked for more without taking an error that may come next.
                if matches!(from, Source::Kernel) || !socket.has_datagram(engine) {
                    break;
                }
            }
            Ok(count)
        })
    }
}

impl Socket {
    pub(super) fn receive<T>(
        &self,
        mode: Mode<'_>,
        attempt: impl FnMut(&mut Engine, Source) -> io::Result<T>,
    ) -> io::Result<T> {
        let key = self.bound.on_link;
        let has_more = |engine: &Engine| key.is_some_and(|key| engine.udp.bindings[key].is_ready());
        self.watch.take(mode, has_more, attempt)
    }

    fn has_datagram(&self, engine: &Engine) -> bool {
        (self.bound.on_link).is_some_and(|key| engine.udp.bindings[key].peek().is_some())
    }

    fn recv_one(
        &self,
        engine: &mut Engine,
        from: Source,
        buffer: &mut [u8],
        peek: bool,
    ) -> io::Result<RecvInfo> {
        if matches!(from, Source::Kernel) {
            return self.recv_local(engine, buffer, peek);
        }
        let key = self.ready_key(engine)?;
        let datagram = engine.udp.bindings[key].peek().ok_or(Errno::AGAIN)?;
        let mut info = self.describe(datagram);
        info.truncated = info.len > buffer.len();
        info.len = info.len.min(buffer.len());
        buffer[..info.len].copy_from_slice(&datagram.payload(engine.pool())[..info.len]);
        if !peek && let Some(Storage::Page(page)) = engine.udp.pop(key).map(|it| it.storage) {
            engine.ip.recycle(page);
        }
        Ok(info)
    }

    /// A datagram from the link, as the user sees it.
    pub(super) fn describe(&self, datagram: &Received) -> RecvInfo {
        let envelope = datagram.envelope;
        RecvInfo {
            len: datagram.payload.len(),
            truncated: false,
            peer: self.shown(envelope.from),
            local_ip: self.shown((envelope.to, 0).into()).ip(),
            ecn: Ecn::from_traffic_class(envelope.traffic_class),
        }
    }

    pub(super) fn recv_local(
        &self,
        engine: &Engine,
        buffer: &mut [u8],
        peek: bool,
    ) -> io::Result<RecvInfo> {
        let has_peer =
            (self.bound.on_link).is_some_and(|key| engine.udp.bindings[key].peer.is_some());
        if !has_peer || self.kernel_connected.load(Relaxed) {
            return kernel::receive(&self.bound.kernel, buffer, peek);
        }
        // The kernel's socket is never connected to a peer on the link, or the switch would give
        // the kernel that flow. So it still takes local datagrams, which are thrown away here.
        for _ in 0..DISCARD_LIMIT {
            kernel::receive(&self.bound.kernel, &mut [], false)?;
        }
        Err(Errno::AGAIN.into())
    }
}
