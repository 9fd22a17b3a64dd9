//! The UDP socket.

use std::future::ready;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::task::{Context, Poll};

use ::tokio::io::{Interest, ReadBuf, Ready};

use super::lookup::{ToSocketAddrs, first_success, lookup_host};
use super::reactor::Registration;
use crate::address::invalid;
use crate::engine::observers::{self, Subject};
use crate::engine::{self, Direction};
use crate::forward::{debug_as_inner, udp_options};
use crate::runtime::Mode;
use crate::{Transmit, userspace};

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
            registration: Registration::new(socket.subject().0)?,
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

    /// Waits until the socket is ready for something in `interest`.
    pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        let ready_in = |mode: Mode<'_>, wanted| self.ready_in(mode, wanted);
        self.registration.ready(interest, ready_in).await
    }

    /// Waits until [`try_recv`](Self::try_recv) is worth calling.
    pub async fn readable(&self) -> io::Result<()> {
        self.ready(Interest::READABLE).await.map(drop)
    }

    /// Waits until [`try_send`](Self::try_send) is worth calling.
    pub async fn writable(&self) -> io::Result<()> {
        self.ready(Interest::WRITABLE).await.map(drop)
    }

    /// Polls for [`readable`](Self::readable).
    pub fn poll_recv_ready(&self, context: &mut Context<'_>) -> Polled<()> {
        self.registration
            .readers
            .poll(context, |mode| {
                self.ready_in(mode, observers::Ready::READABLE)
            })
            .map_ok(drop)
    }

    /// Polls for [`writable`](Self::writable).
    pub fn poll_send_ready(&self, context: &mut Context<'_>) -> Polled<()> {
        self.registration
            .writers
            .poll(context, |mode| {
                self.ready_in(mode, observers::Ready::WRITABLE)
            })
            .map_ok(drop)
    }

    fn ready_in(&self, mode: Mode<'_>, wanted: observers::Ready) -> io::Result<observers::Ready> {
        let (direction, error) = (wanted.direction(), observers::Ready::ERROR);
        let (stack, subject) = self.inner.subject();
        let interest = match (subject, direction) {
            (Subject::Datagrams(slot, _), Direction::Read) => {
                engine::Interest::Slot(slot, direction)
            }
            _ => engine::Interest::Room,
        };
        (stack.runtime()).run(mode, interest, |engine| {
            let has_failed = wanted.intersects(error) && self.inner.has_local_error()?;
            (engine.readiness(subject) | error.when(has_failed)).including(wanted)
        })
    }

    /// Sends one datagram to the peer.
    pub async fn send(&self, data: &[u8]) -> io::Result<usize> {
        (self
            .registration
            .wait(|mode| self.inner.send_in(mode, &Transmit::new(data, None))))
        .await
    }

    /// Sends one datagram to the first of the addresses.
    pub async fn send_to<A: ToSocketAddrs>(&self, data: &[u8], target: A) -> io::Result<usize> {
        let to = lookup_host(target).await?.next();
        let to = Some(to.ok_or_else(|| invalid("no addresses to send data to"))?);
        (self
            .registration
            .wait(|mode| self.inner.send_in(mode, &Transmit::new(data, to))))
        .await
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

    /// Receives the datagrams of an IPv4 group, on the interface that has this address.
    pub fn join_multicast_v4(&self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        self.inner.join_multicast_v4(&group, &interface)
    }

    /// Undoes [`join_multicast_v4`](Self::join_multicast_v4).
    pub fn leave_multicast_v4(&self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        self.inner.leave_multicast_v4(&group, &interface)
    }

    udp_options!();
}

debug_as_inner!(UdpSocket);
