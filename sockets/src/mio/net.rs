//! Non-blocking sockets, with the methods of those in [`mio::net`].
//!
//! `bind` and `connect` use the global [`Stack`]. For another, convert its sockets with `from_std`.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::os::fd::AsRawFd;

use super::event::Source;
use super::registration::Registration;
use super::stand_in::ERRORS_ONLY;
use super::unix::SourceFd;
use super::{Interest, Registry, Token};
use crate::forward::{debug_as_inner, forward, listener_options, stream_options, udp_options};
use crate::runtime::{Mode, PATIENCE};
use crate::stack::Stack;
use crate::{RecvInfo, Transmit, userspace};

/// A TCP server socket.
pub struct TcpListener {
    // In each socket this comes first, because it must be dropped before `inner`.
    registration: Registration,
    inner: userspace::TcpListener,
}

impl TcpListener {
    /// Listens on `address`.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        userspace::TcpListener::bind(address).map(Self::from_std)
    }

    /// Converts a blocking listener of this library.
    pub fn from_std(listener: userspace::TcpListener) -> Self {
        Self {
            registration: Registration::default(),
            inner: listener,
        }
    }

    /// Takes a connection, or fails with `WouldBlock`.
    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (stream, peer) = self.inner.accept_in(self.registration.mode())?;
        Ok((TcpStream::from_std(stream), peer))
    }

    listener_options!();
}

impl Source for TcpListener {
    fn register(&mut self, at: &Registry, token: Token, interests: Interest) -> io::Result<()> {
        self.registration
            .register(self.inner.subject(), at, token, interests)
    }

    fn reregister(&mut self, at: &Registry, token: Token, interests: Interest) -> io::Result<()> {
        self.deregister(at)?;
        self.register(at, token, interests)
    }

    fn deregister(&mut self, _: &Registry) -> io::Result<()> {
        self.registration.deregister()
    }
}

/// A TCP connection.
pub struct TcpStream {
    registration: Registration,
    inner: userspace::TcpStream,
}

impl TcpStream {
    /// Begins to connect. The stream becomes writable when that has ended, and
    /// [`take_error`](Self::take_error) and [`peer_addr`](Self::peer_addr) then tell how.
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        Self::connect_on(Stack::implicit()?, address)
    }

    /// [`connect`](Self::connect), on `stack`.
    pub fn connect_on(stack: &Stack, address: SocketAddr) -> io::Result<Self> {
        userspace::TcpStream::start(stack, address, PATIENCE).map(Self::from_std)
    }

    /// Converts a blocking stream of this library.
    pub fn from_std(stream: userspace::TcpStream) -> Self {
        Self {
            registration: Registration::default(),
            inner: stream,
        }
    }

    /// Reads without removing what is read.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.peek_in(Mode::Now, buffer)
    }

    /// Makes `call`. As with mio on Linux, a `WouldBlock` from it needs no further step.
    pub fn try_io<F: FnOnce() -> io::Result<T>, T>(&self, call: F) -> io::Result<T> {
        call()
    }

    forward! { TcpStream: fn shutdown(how: Shutdown) -> (); }
    stream_options!();
}

macro_rules! read_and_write {
    ($($type:ty),*) => {$(
        impl Read for $type {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                self.read_vectored(&mut [IoSliceMut::new(buffer)])
            }

            fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
                self.inner.read_in(Mode::Now, buffers)
            }
        }

        impl Write for $type {
            fn write(&mut self, data: &[u8]) -> io::Result<usize> {
                self.write_vectored(&[IoSlice::new(data)])
            }

            fn write_vectored(&mut self, data: &[IoSlice<'_>]) -> io::Result<usize> {
                self.inner.write_in(Mode::Now, data)
            }

            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
    )*};
}

read_and_write!(TcpStream, &TcpStream);

/// A connection within the host is a kernel socket, and is registered as one.
impl Source for TcpStream {
    fn register(&mut self, at: &Registry, token: Token, interests: Interest) -> io::Result<()> {
        match self.inner.subject() {
            Ok(subject) => {
                (self.registration).register((self.inner.stack(), subject), at, token, interests)
            }
            Err(socket) => SourceFd(&socket.as_raw_fd()).register(at, token, interests),
        }
    }

    fn reregister(&mut self, at: &Registry, token: Token, interests: Interest) -> io::Result<()> {
        self.deregister(at)?;
        self.register(at, token, interests)
    }

    fn deregister(&mut self, at: &Registry) -> io::Result<()> {
        match self.inner.subject() {
            Ok(_) => self.registration.deregister(),
            Err(socket) => SourceFd(&socket.as_raw_fd()).deregister(at),
        }
    }
}

/// A UDP socket.
pub struct UdpSocket {
    registration: Registration,
    inner: userspace::UdpSocket,
}

impl UdpSocket {
    /// Binds `address`.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        userspace::UdpSocket::bind(address).map(Self::from_std)
    }

    /// Converts a blocking socket of this library.
    pub fn from_std(socket: userspace::UdpSocket) -> Self {
        Self {
            registration: Registration::default(),
            inner: socket,
        }
    }

    /// Takes a datagram, and returns its length and sender. What does not fit is discarded.
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.inner.recv_in(self.registration.mode(), buffer, false)
    }

    /// Like [`recv_from`](Self::recv_from), but the datagram stays in the queue.
    pub fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.inner.recv_in(self.registration.mode(), buffer, true)
    }

    /// Takes a datagram, and returns its length.
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.recv_from(buffer).map(|(len, _)| len)
    }

    /// Like [`recv`](Self::recv), but the datagram stays in the queue.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.peek_from(buffer).map(|(len, _)| len)
    }

    /// Sends one datagram to `target`.
    pub fn send_to(&self, data: &[u8], target: SocketAddr) -> io::Result<usize> {
        self.send_msg(&Transmit::new(data, Some(target)))
    }

    /// Sends one datagram to the peer.
    pub fn send(&self, data: &[u8]) -> io::Result<usize> {
        self.send_msg(&Transmit::new(data, None))
    }

    /// See [`send_msg`](userspace::UdpSocket::send_msg).
    pub fn send_msg(&self, transmit: &Transmit<'_>) -> io::Result<usize> {
        // Room is the channel's and not the socket's, so it is watched only once it has run out.
        let mode = self.registration.room_waker().map_or(Mode::Now, Mode::Task);
        self.inner.send_in(mode, transmit)
    }

    /// See [`recv_msgs`](userspace::UdpSocket::recv_msgs).
    pub fn recv_msgs(
        &self,
        buffers: &mut [IoSliceMut<'_>],
        infos: &mut [RecvInfo],
    ) -> io::Result<usize> {
        self.inner
            .recv_msgs_in(self.registration.mode(), buffers, infos)
    }

    /// Makes `call`. As with mio on Linux, a `WouldBlock` from it needs no further step.
    pub fn try_io<F: FnOnce() -> io::Result<T>, T>(&self, call: F) -> io::Result<T> {
        call()
    }

    forward! { UdpSocket:
        fn connect(address: SocketAddr) -> ();
        fn join_multicast_v4(group: &Ipv4Addr, interface: &Ipv4Addr) -> ();
        fn leave_multicast_v4(group: &Ipv4Addr, interface: &Ipv4Addr) -> ();
    }
    udp_options!();
}

/// An error from a local peer is the kernel socket's, so that is registered too.
impl Source for UdpSocket {
    fn register(&mut self, at: &Registry, token: Token, interests: Interest) -> io::Result<()> {
        self.registration
            .register(self.inner.subject(), at, token, interests)?;
        let kernel = self.inner.kernel_socket().as_raw_fd();
        match SourceFd(&kernel).register(at, token, ERRORS_ONLY) {
            // A clone is in this poll already, and hears of the error.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result.inspect_err(|_| drop(self.registration.deregister())),
        }
    }

    fn reregister(&mut self, at: &Registry, token: Token, interests: Interest) -> io::Result<()> {
        self.deregister(at)?;
        self.register(at, token, interests)
    }

    fn deregister(&mut self, at: &Registry) -> io::Result<()> {
        self.registration.deregister()?;
        let _ = SourceFd(&self.inner.kernel_socket().as_raw_fd()).deregister(at);
        Ok(())
    }
}

macro_rules! into_std {
    ($($type:ident),*) => {$(
        /// Gives the socket with std's methods, in non-blocking mode.
        impl From<$type> for userspace::$type {
            fn from(socket: $type) -> Self {
                // Only a forked child is refused, and its every other call is too.
                let _ = socket.inner.set_nonblocking(true);
                socket.inner
            }
        }
    )*};
}

into_std!(TcpListener, TcpStream, UdpSocket);
debug_as_inner!(TcpListener, TcpStream, UdpSocket);
