//! The sockets' calls for tasks and event loops.
//!
//! Each returns `Pending` instead of blocking, whatever the socket's own mode, and wakes the task
//! once the call is worth repeating. Any number of tasks may wait on one socket. A call that is
//! pending has changed nothing, so it may be abandoned.

#![allow(dead_code, reason = "the event loop features use these")]

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::task::{Context, Poll};

use crate::error::would_block;
use crate::runtime::Mode;
use crate::stack::Stack;
use crate::userspace::{TcpListener, TcpStream, UdpSocket};

type Polled<T> = Poll<io::Result<T>>;

fn poll<T>(context: &Context<'_>, call: impl FnOnce(Mode<'_>) -> io::Result<T>) -> Polled<T> {
    match call(Mode::Task(context.waker())) {
        result if would_block(&result) => Poll::Pending,
        result => Poll::Ready(result),
    }
}

impl Stack {
    /// Drives the stack from an event loop's thread. See `Runtime::spin`.
    pub(crate) fn spin(&self, hurry: impl FnMut() -> bool) -> bool {
        self.runtime().spin(hurry)
    }

    /// Begins to connect. [`TcpStream::poll_connect`] tells how that went.
    pub(crate) fn start_connect(&self, to: SocketAddr) -> io::Result<TcpStream> {
        TcpStream::start(self, to)
    }
}

impl TcpListener {
    pub(crate) fn poll_accept(&self, context: &Context<'_>) -> Polled<(TcpStream, SocketAddr)> {
        poll(context, |mode| self.accept_in(mode))
    }
}

impl TcpStream {
    /// Takes the error of a connection that has failed.
    pub(crate) fn poll_connect(&self, context: &Context<'_>) -> Polled<()> {
        poll(context, |mode| self.finish_connect(mode))
    }

    pub(crate) fn poll_read(
        &self,
        context: &Context<'_>,
        into: &mut [IoSliceMut<'_>],
    ) -> Polled<usize> {
        poll(context, |mode| self.read_in(mode, into))
    }

    pub(crate) fn poll_peek(&self, context: &Context<'_>, into: &mut [u8]) -> Polled<usize> {
        poll(context, |mode| self.peek_in(mode, into))
    }

    pub(crate) fn poll_write(&self, context: &Context<'_>, data: &[IoSlice<'_>]) -> Polled<usize> {
        poll(context, |mode| self.write_in(mode, data))
    }
}

impl UdpSocket {
    pub(crate) fn poll_recv_from(
        &self,
        context: &Context<'_>,
        into: &mut [u8],
        peek: bool,
    ) -> Polled<(usize, SocketAddr)> {
        poll(context, |mode| self.recv_in(mode, into, peek))
    }

    /// Sends to `to`, or else to the peer.
    pub(crate) fn poll_send(
        &self,
        context: &Context<'_>,
        data: &[u8],
        to: Option<SocketAddr>,
    ) -> Polled<usize> {
        poll(context, |mode| self.send_in(mode, data, to))
    }
}
