//! The stream.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::task::{Context, Poll};

use ::tokio::io::{Interest, ReadBuf, Ready};

use super::lookup::{ToSocketAddrs, first_success};
use super::pollers::Pollers;
use super::reactor::Registration;
use super::tcp::{self, OwnedReadHalf, OwnedWriteHalf, ReadHalf, WriteHalf};
use crate::engine::observers;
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
        first_success(address, |address| async move {
            let stream = Self::from_std(userspace::TcpStream::start(stack, address)?)?;
            let finish = |mode: Mode<'_>| stream.inner.finish_connect(mode);
            let pollers = Pollers::default();
            std::future::poll_fn(|context| pollers.poll(context, finish)).await?;
            Ok(stream)
        })
        .await
    }

    /// Converts a blocking stream of this library. Fails outside a runtime.
    pub fn from_std(stream: userspace::TcpStream) -> io::Result<Self> {
        Ok(Self {
            registration: Registration::new(stream.stack())?,
            inner: stream,
        })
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

    /// Waits until the stream is ready for something in `interest`.
    pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        let ready_in = |mode: Mode<'_>, wanted| self.inner.ready_in(mode, wanted);
        self.registration.ready(interest, ready_in).await
    }

    /// Waits until [`try_read`](Self::try_read) is worth calling.
    pub async fn readable(&self) -> io::Result<()> {
        self.ready(Interest::READABLE).await.map(drop)
    }

    /// Waits until [`try_write`](Self::try_write) is worth calling.
    pub async fn writable(&self) -> io::Result<()> {
        self.ready(Interest::WRITABLE).await.map(drop)
    }

    /// Polls for [`readable`](Self::readable).
    pub fn poll_read_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.registration
            .readers
            .poll(context, |mode| {
                self.inner.ready_in(mode, observers::Ready::READABLE)
            })
            .map_ok(drop)
    }

    /// Polls for [`writable`](Self::writable).
    pub fn poll_write_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.registration
            .writers
            .poll(context, |mode| {
                self.inner.ready_in(mode, observers::Ready::WRITABLE)
            })
            .map_ok(drop)
    }

    /// Reads, or fails with `WouldBlock`.
    pub fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.try_read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    /// Reads into several buffers, or fails with `WouldBlock`.
    pub fn try_read_vectored(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.inner.read_in(Mode::Now, buffers)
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

debug_as_inner!(TcpStream);
