//! The stream.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use ::tokio::io::{Interest, ReadBuf};
use bytes::BufMut;

use super::buf;
use super::lookup::{ToSocketAddrs, first_success};
use super::pollers::Pollers;
use super::reactor::Reactor;
use super::registration::{Readiness, Registration, readiness_methods};
use super::tcp::{self, OwnedReadHalf, OwnedWriteHalf, ReadHalf, WriteHalf};
use crate::engine::Direction;
use crate::engine::observers::Ready;
use crate::forward::{debug_as_inner, stream_options};
use crate::runtime::Mode;
use crate::stack::Stack;
use crate::userspace;

/// A TCP connection, with the methods and traits of [`tokio::net::TcpStream`].
pub struct TcpStream {
    inner: userspace::TcpStream,
    registration: Registration,
}

impl TcpStream {
    /// Connects to the first of the addresses that answers.
    pub async fn connect<A: ToSocketAddrs>(address: A) -> io::Result<Self> {
        Self::connect_on(Stack::implicit()?, address).await
    }

    /// [`connect`](Self::connect), on `stack`.
    pub async fn connect_on<A: ToSocketAddrs>(stack: &Stack, address: A) -> io::Result<Self> {
        first_success(address, |address| {
            let start = move || userspace::TcpStream::start(stack, address, Duration::ZERO);
            Self::connect_with(stack, start)
        })
        .await
    }

    /// Connects by `start`, which fails with `WouldBlock` while the stack lacks the route or
    /// source ports.
    pub(super) async fn connect_with(
        stack: &Stack,
        start: impl Fn() -> io::Result<userspace::TcpStream>,
    ) -> io::Result<Self> {
        let reactor = Reactor::current(stack)?;
        let stream = Self::on(reactor.with_source_ports(start).await?, reactor);
        let finish = |mode: Mode<'_>| stream.inner.finish_connect(mode);
        let pollers = Pollers::default();
        std::future::poll_fn(|context| pollers.poll(context, finish)).await?;
        Ok(stream)
    }

    /// Converts a blocking stream of this library. Fails outside a runtime.
    pub fn from_std(stream: userspace::TcpStream) -> io::Result<Self> {
        let reactor = Reactor::current(stream.stack())?;
        Ok(Self::on(stream, reactor))
    }

    pub(super) fn on(stream: userspace::TcpStream, reactor: Arc<Reactor>) -> Self {
        Self {
            registration: Registration::new(reactor),
            inner: stream,
        }
    }

    /// The stream with std's methods, in non-blocking mode.
    pub fn into_std(self) -> io::Result<userspace::TcpStream> {
        self.inner.set_nonblocking(true).map(|()| self.inner)
    }

    /// Borrows a half for each direction.
    pub fn split(&mut self) -> (ReadHalf<'_>, WriteHalf<'_>) {
        (ReadHalf(self), WriteHalf(self))
    }

    /// Splits it into halves that can go to different tasks.
    pub fn into_split(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        tcp::split_owned(self)
    }

    readiness_methods!(poll_read_ready, poll_write_ready);

    /// Reads, or fails with `WouldBlock`.
    pub fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.try_read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    /// Reads into several buffers, or fails with `WouldBlock`.
    pub fn try_read_vectored(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.inner.read_in(Mode::Now, buffers)
    }

    /// Reads and appends to `buffer`, or fails with `WouldBlock`.
    pub fn try_read_buf<B: BufMut>(&self, buffer: &mut B) -> io::Result<usize> {
        let (len, ()) = buf::append(buffer, |room| Ok((self.try_read(room)?, ())))?;
        Ok(len)
    }

    /// Writes, or fails with `WouldBlock`.
    pub fn try_write(&self, data: &[u8]) -> io::Result<usize> {
        self.try_write_vectored(&[IoSlice::new(data)])
    }

    /// Writes from several buffers, or fails with `WouldBlock`.
    pub fn try_write_vectored(&self, data: &[IoSlice<'_>]) -> io::Result<usize> {
        self.inner.write_in(Mode::Now, data)
    }

    /// Reads without removing what is read.
    pub async fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        (self
            .registration
            .wait(|mode| self.inner.peek_in(mode, buffer)))
        .await
    }

    /// Polls for [`peek`](Self::peek).
    pub fn poll_peek(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<usize>> {
        self.registration.readers.poll(context, |mode| {
            let len = self.inner.peek_in(mode, buffer.initialize_unfilled())?;
            buffer.advance(len);
            Ok(len)
        })
    }

    /// Makes dropping the stream reset the connection, and discard what has not been sent.
    pub fn set_zero_linger(&self) -> io::Result<()> {
        self.set_linger(Some(Duration::ZERO))
    }

    stream_options!();

    pub(super) fn poll_input(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.registration
            .readers
            .poll(context, |mode| self.inner.read_into(mode, buffer))
    }

    pub(super) fn poll_output(
        &self,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.registration
            .writers
            .poll(context, |mode| self.inner.write_in(mode, data))
    }

    /// As in Tokio, a connection that is over already counts as shut down.
    pub(super) fn end_output(&self) -> io::Result<()> {
        match self.inner.shutdown(Shutdown::Write) {
            Err(error) if error.kind() == io::ErrorKind::NotConnected => Ok(()),
            result => result,
        }
    }
}

impl AsRef<Self> for TcpStream {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl Readiness for userspace::TcpStream {
    fn readiness(&self, mode: Mode<'_>, direction: Direction, wanted: Ready) -> io::Result<Ready> {
        self.ready_in(mode, direction, wanted)
    }
}

impl TryFrom<userspace::TcpStream> for TcpStream {
    type Error = io::Error;

    fn try_from(stream: userspace::TcpStream) -> io::Result<Self> {
        Self::from_std(stream)
    }
}

debug_as_inner!(TcpStream);
