//! The listener.

use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use super::TcpStream;
use super::lookup::{ToSocketAddrs, first_success};
use super::reactor::Reactor;
use super::registration::Registration;
use crate::forward::{debug_as_inner, listener_options};
use crate::runtime::Mode;
use crate::userspace;

/// A TCP server socket, with the methods of [`tokio::net::TcpListener`].
pub struct TcpListener {
    inner: userspace::TcpListener,
    registration: Registration,
}

impl TcpListener {
    /// Listens on the first of the addresses that can be bound.
    pub async fn bind<A: ToSocketAddrs>(address: A) -> io::Result<Self> {
        let bind = async |address| Self::from_std(userspace::TcpListener::bind(address)?);
        first_success(address, bind).await
    }

    /// Converts a blocking listener of this library. Fails outside a runtime.
    pub fn from_std(listener: userspace::TcpListener) -> io::Result<Self> {
        Ok(Self {
            registration: Registration::new(Reactor::current(listener.subject().0)?),
            inner: listener,
        })
    }

    /// The listener with std's methods, in non-blocking mode.
    pub fn into_std(self) -> io::Result<userspace::TcpListener> {
        self.inner.set_nonblocking(true).map(|()| self.inner)
    }

    /// Waits for a connection, and returns it with the peer's address.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        self.registration.wait(|mode| self.accept_in(mode)).await
    }

    /// Polls for a connection.
    pub fn poll_accept(
        &self,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        self.registration
            .readers
            .poll(context, |mode| self.accept_in(mode))
    }

    fn accept_in(&self, mode: Mode<'_>) -> io::Result<(TcpStream, SocketAddr)> {
        let (stream, peer) = self.inner.accept_in(mode)?;
        let reactor = self.registration.reactor.on_current_runtime()?;
        Ok((TcpStream::on(stream, reactor), peer))
    }

    listener_options!();
}

impl TryFrom<userspace::TcpListener> for TcpListener {
    type Error = io::Error;

    fn try_from(listener: userspace::TcpListener) -> io::Result<Self> {
        Self::from_std(listener)
    }
}

debug_as_inner!(TcpListener);
