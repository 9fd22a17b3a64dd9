//! The UDP socket.

use std::future::ready;
use std::io::{self, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddr};
use std::task::{Context, Poll};

use ::tokio::io::{Interest, ReadBuf};
use bytes::BufMut;

use super::buf;
use super::lookup::{ToSocketAddrs, first_success, lookup_host};
use super::options::{device_options, old_tos_names};
use super::reactor::Reactor;
use super::registration::{Readiness, Registration, readiness_methods};
use crate::address::invalid;
use crate::engine::observers::{Ready, Subject};
use crate::engine::{self, Direction};
use crate::forward::{debug_as_inner, udp_options};
use crate::runtime::Mode;
use crate::{RecvInfo, Transmit, userspace};

type Polled<T> = Poll<io::Result<T>>;

/// A UDP socket, with the methods of [`tokio::net::UdpSocket`].
pub struct UdpSocket {
    inner: userspace::UdpSocket,
    registration: Registration,
}

impl UdpSocket {
    /// Binds the first of the addresses that can be bound.
    pub async fn bind<A: ToSocketAddrs>(address: A) -> io::Result<Self> {
        let bind = async |address| Self::from_std(userspace::UdpSocket::bind(address)?);
        first_success(address, bind).await
    }

    /// Converts a blocking socket of this library. Fails outside a runtime.
    pub fn from_std(socket: userspace::UdpSocket) -> io::Result<Self> {
        Ok(Self {
            registration: Registration::new(Reactor::current(socket.subject().0)?),
            inner: socket,
        })
    }

    /// The socket with std's methods, in non-blocking mode.
    pub fn into_std(self) -> io::Result<userspace::UdpSocket> {
        self.inner.set_nonblocking(true).map(|()| self.inner)
    }

    /// Sets the peer: the only sender that is heard, and where [`send`](Self::send) sends.
    pub async fn connect<A: ToSocketAddrs>(&self, address: A) -> io::Result<()> {
        first_success(address, |peer| ready(self.inner.connect(peer))).await
    }

    readiness_methods!(poll_recv_ready, poll_send_ready);

    /// Sends one datagram to the peer.
    pub async fn send(&self, data: &[u8]) -> io::Result<usize> {
        self.send_msg(&Transmit::new(data, None)).await
    }

    /// Sends one datagram to the first of the addresses.
    pub async fn send_to<A: ToSocketAddrs>(&self, data: &[u8], target: A) -> io::Result<usize> {
        let to = lookup_host(target).await?.next();
        let to = Some(to.ok_or_else(|| invalid("no addresses to send data to"))?);
        self.send_msg(&Transmit::new(data, to)).await
    }

    /// Polls for [`send`](Self::send).
    pub fn poll_send(&self, context: &mut Context<'_>, data: &[u8]) -> Polled<usize> {
        self.registration.writers.poll(context, |mode| {
            self.inner.send_in(mode, &Transmit::new(data, None))
        })
    }

    /// Polls for [`send_to`](Self::send_to).
    pub fn poll_send_to(
        &self,
        context: &mut Context<'_>,
        data: &[u8],
        target: SocketAddr,
    ) -> Polled<usize> {
        self.registration.writers.poll(context, |mode| {
            self.inner.send_in(mode, &Transmit::new(data, Some(target)))
        })
    }

    /// Sends to the peer, or fails with `WouldBlock`.
    pub fn try_send(&self, data: &[u8]) -> io::Result<usize> {
        self.inner.send_in(Mode::Now, &Transmit::new(data, None))
    }

    /// Sends to `target`, or fails with `WouldBlock`.
    pub fn try_send_to(&self, data: &[u8], target: SocketAddr) -> io::Result<usize> {
        self.inner
            .send_in(Mode::Now, &Transmit::new(data, Some(target)))
    }

    /// Waits for a datagram, and returns its length and sender. What does not fit is discarded.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        (self
            .registration
            .wait(|mode| self.inner.recv_in(mode, buffer, false)))
        .await
    }

    /// Like [`recv_from`](Self::recv_from), but the datagram stays in the queue.
    pub async fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        (self
            .registration
            .wait(|mode| self.inner.recv_in(mode, buffer, true)))
        .await
    }

    /// Waits for a datagram, and returns its length.
    pub async fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.recv_from(buffer).await?.0)
    }

    /// Like [`recv`](Self::recv), but the datagram stays in the queue.
    pub async fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.peek_from(buffer).await?.0)
    }

    /// Waits for a datagram, and returns its sender. The datagram stays in the queue.
    pub async fn peek_sender(&self) -> io::Result<SocketAddr> {
        Ok(self.peek_from(&mut []).await?.1)
    }

    /// Polls for [`recv_from`](Self::recv_from).
    pub fn poll_recv_from(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Polled<SocketAddr> {
        self.poll_input(context, buffer, false)
    }

    /// Polls for [`peek_from`](Self::peek_from).
    pub fn poll_peek_from(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Polled<SocketAddr> {
        self.poll_input(context, buffer, true)
    }

    /// Polls for [`recv`](Self::recv).
    pub fn poll_recv(&self, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Polled<()> {
        self.poll_recv_from(context, buffer).map_ok(drop)
    }

    /// Polls for [`peek`](Self::peek).
    pub fn poll_peek(&self, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Polled<()> {
        self.poll_peek_from(context, buffer).map_ok(drop)
    }

    /// Polls for [`peek_sender`](Self::peek_sender).
    pub fn poll_peek_sender(&self, context: &mut Context<'_>) -> Polled<SocketAddr> {
        self.poll_peek_from(context, &mut ReadBuf::new(&mut []))
    }

    fn poll_input(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
        peek: bool,
    ) -> Polled<SocketAddr> {
        self.registration.readers.poll(context, |mode| {
            let (len, from) = (self.inner).recv_in(mode, buffer.initialize_unfilled(), peek)?;
            buffer.advance(len);
            Ok(from)
        })
    }

    /// [`recv_from`](Self::recv_from), or fails with `WouldBlock`.
    pub fn try_recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.inner.recv_in(Mode::Now, buffer, false)
    }

    /// [`peek_from`](Self::peek_from), or fails with `WouldBlock`.
    pub fn try_peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.inner.recv_in(Mode::Now, buffer, true)
    }

    /// [`recv`](Self::recv), or fails with `WouldBlock`.
    pub fn try_recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.try_recv_from(buffer)?.0)
    }

    /// [`peek`](Self::peek), or fails with `WouldBlock`.
    pub fn try_peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.try_peek_from(buffer)?.0)
    }

    /// [`peek_sender`](Self::peek_sender), or fails with `WouldBlock`.
    pub fn try_peek_sender(&self) -> io::Result<SocketAddr> {
        Ok(self.try_peek_from(&mut [])?.1)
    }

    /// Like [`recv_from`](Self::recv_from), but appends to `buffer`.
    pub async fn recv_buf_from<B: BufMut>(
        &self,
        buffer: &mut B,
    ) -> io::Result<(usize, SocketAddr)> {
        self.registration
            .wait(|mode| self.recv_buf_in(mode, buffer))
            .await
    }

    /// Like [`recv`](Self::recv), but appends to `buffer`.
    pub async fn recv_buf<B: BufMut>(&self, buffer: &mut B) -> io::Result<usize> {
        Ok(self.recv_buf_from(buffer).await?.0)
    }

    /// [`recv_buf_from`](Self::recv_buf_from), or fails with `WouldBlock`.
    pub fn try_recv_buf_from<B: BufMut>(&self, buffer: &mut B) -> io::Result<(usize, SocketAddr)> {
        self.recv_buf_in(Mode::Now, buffer)
    }

    /// [`recv_buf`](Self::recv_buf), or fails with `WouldBlock`.
    pub fn try_recv_buf<B: BufMut>(&self, buffer: &mut B) -> io::Result<usize> {
        Ok(self.try_recv_buf_from(buffer)?.0)
    }

    fn recv_buf_in(
        &self,
        mode: Mode<'_>,
        buffer: &mut impl BufMut,
    ) -> io::Result<(usize, SocketAddr)> {
        buf::append(buffer, |room| self.inner.recv_in(mode, room, false))
    }

    /// See [`send_msg`](userspace::UdpSocket::send_msg).
    pub async fn send_msg(&self, transmit: &Transmit<'_>) -> io::Result<usize> {
        self.registration
            .wait(|mode| self.inner.send_in(mode, transmit))
            .await
    }

    /// [`send_msg`](Self::send_msg), or fails with `WouldBlock`.
    pub fn try_send_msg(&self, transmit: &Transmit<'_>) -> io::Result<usize> {
        self.inner.send_in(Mode::Now, transmit)
    }

    /// See [`recv_msgs`](userspace::UdpSocket::recv_msgs).
    pub async fn recv_msgs(
        &self,
        buffers: &mut [IoSliceMut<'_>],
        infos: &mut [RecvInfo],
    ) -> io::Result<usize> {
        self.registration
            .wait(|mode| self.inner.recv_msgs_in(mode, buffers, infos))
            .await
    }

    /// Polls for [`recv_msgs`](Self::recv_msgs).
    pub fn poll_recv_msgs(
        &self,
        context: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        infos: &mut [RecvInfo],
    ) -> Polled<usize> {
        self.registration.readers.poll(context, |mode| {
            self.inner.recv_msgs_in(mode, buffers, infos)
        })
    }

    /// [`recv_msgs`](Self::recv_msgs), or fails with `WouldBlock`.
    pub fn try_recv_msgs(
        &self,
        buffers: &mut [IoSliceMut<'_>],
        infos: &mut [RecvInfo],
    ) -> io::Result<usize> {
        self.inner.recv_msgs_in(Mode::Now, buffers, infos)
    }

    /// Counts a transmit whose failure its sender will not hear of.
    #[cfg(feature = "quinn")]
    pub(super) fn count_refused(&self) {
        let runtime = self.inner.subject().0.runtime();
        if runtime.check_caller().is_ok() {
            runtime.inspect(|engine| {
                engine
                    .ip
                    .counters
                    .count(crate::counters::Dropped::QuicRefused)
            });
        }
    }

    /// Receives the datagrams of an IPv4 group, on the interface that has this address.
    pub fn join_multicast_v4(&self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        self.inner.join_multicast_v4(&group, &interface)
    }

    /// Undoes [`join_multicast_v4`](Self::join_multicast_v4).
    pub fn leave_multicast_v4(&self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        self.inner.leave_multicast_v4(&group, &interface)
    }

    udp_options!();
    old_tos_names!();
    device_options!();
}

impl Readiness for userspace::UdpSocket {
    /// The channel tells of room, but the kernel's socket does not.
    const TELLS_OF_ROOM: bool = false;

    fn readiness(&self, mode: Mode<'_>, direction: Direction, wanted: Ready) -> io::Result<Ready> {
        let (stack, subject) = self.subject();
        let interest = match (subject, direction) {
            (Subject::Datagrams(slot, _), Direction::Read) => {
                engine::Interest::Slot(slot, direction)
            }
            _ => engine::Interest::Room,
        };
        stack.runtime().run(mode, interest, |engine| {
            let has_failed = wanted.intersects(Ready::ERROR) && self.has_local_error()?;
            (engine.readiness(subject) | Ready::ERROR.when(has_failed)).including(wanted)
        })
    }
}

impl TryFrom<userspace::UdpSocket> for UdpSocket {
    type Error = io::Error;

    fn try_from(socket: userspace::UdpSocket) -> io::Result<Self> {
        Self::from_std(socket)
    }
}

debug_as_inner!(UdpSocket);
