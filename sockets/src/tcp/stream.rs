//! The public stream, which hands each call to the engine or to the kernel.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::RecvFlags;
use socket2::SockRef;
use usnet_tcp::Keepalive;

use super::kernel::{KernelStream, keepalive_of};
use super::own::{Origin, OwnStream};
use super::parse_ttl;
use crate::address::{ToSocketAddrs, invalid};
use crate::blocking::check_timeout;
use crate::engine::Direction;
use crate::error::would_block;
use crate::family::unspecified;
use crate::runtime::{Mode, PATIENCE, closure};
use crate::stack::Stack;

/// A TCP connection, with the methods and traits of [`std::net::TcpStream`].
pub struct TcpStream(pub(super) Arc<Carrier>);

pub(super) enum Carrier {
    Own(OwnStream),
    Kernel(KernelStream),
}

use Carrier::{Kernel, Own};

impl TcpStream {
    /// Connects to the first of the addresses that answers, on the global [`Stack`].
    pub fn connect<A: ToSocketAddrs>(address: A) -> io::Result<Self> {
        Stack::implicit()?.tcp_connect(address)
    }

    /// Connects, or fails with `TimedOut` after `timeout`.
    pub fn connect_timeout(address: &SocketAddr, timeout: Duration) -> io::Result<Self> {
        Stack::implicit()?.tcp_connect_timeout(address, timeout)
    }

    pub(crate) fn open(stack: &Stack, to: SocketAddr, limit: Option<Duration>) -> io::Result<Self> {
        check_timeout(limit)?;
        let start = limit.map(|_| Instant::now());
        let stream = Self::start_with(stack, to, limit, || match limit {
            Some(timeout) => std::net::TcpStream::connect_timeout(&to, timeout),
            None => std::net::TcpStream::connect(to),
        })?;
        if let Own(own) = &*stream.0 {
            let left =
                (limit.zip(start)).map(|(limit, start)| limit.saturating_sub(start.elapsed()));
            match own.finish_connect(Mode::Block(left)) {
                late if would_block(&late) => return Err(Errno::TIMEDOUT.into()),
                result => result?,
            }
        }
        Ok(stream)
    }

    pub(super) fn start_with(
        stack: &Stack,
        to: SocketAddr,
        limit: Option<Duration>,
        by_kernel: impl FnOnce() -> io::Result<std::net::TcpStream>,
    ) -> io::Result<Self> {
        let (any, patience) = ((unspecified(to.ip()), 0).into(), limit.unwrap_or(PATIENCE));
        match Origin::find(stack, any, to, Default::default(), patience)? {
            Some(origin) => OwnStream::start(stack, &origin, to, patience),
            None => Ok(Self::from_kernel(stack, by_kernel()?)),
        }
    }

    pub(super) fn from_own(stream: OwnStream) -> Self {
        Self(Arc::new(Own(stream)))
    }

    pub(super) fn from_kernel(stack: &Stack, stream: std::net::TcpStream) -> Self {
        Self(Arc::new(Kernel(KernelStream::new(stack, stream))))
    }

    /// The mode of the calls that std has. A kernel socket applies its own settings.
    fn mode(&self, direction: Direction) -> Mode<'static> {
        match &*self.0 {
            Own(own) => own.blocking.mode(direction),
            Kernel(_) => Mode::Block(None),
        }
    }

    pub(crate) fn read_in(&self, mode: Mode<'_>, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match &*self.0 {
            Own(own) => own.read(mode, into),
            Kernel(kernel) => kernel.read(mode, into, RecvFlags::empty()),
        }
    }

    pub(crate) fn peek_in(&self, mode: Mode<'_>, into: &mut [u8]) -> io::Result<usize> {
        match &*self.0 {
            Own(own) => own.peek(mode, into),
            Kernel(kernel) => kernel.read(mode, &mut [IoSliceMut::new(into)], RecvFlags::PEEK),
        }
    }

    pub(crate) fn write_in(&self, mode: Mode<'_>, data: &[IoSlice<'_>]) -> io::Result<usize> {
        match &*self.0 {
            Own(own) => own.write(mode, data),
            Kernel(kernel) => kernel.write(mode, data),
        }
    }

    /// Reads without removing what is read.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.peek_in(self.mode(Direction::Read), buffer)
    }

    /// Waits as a read does, and shows `read` the next bytes where they lie in the socket's buffer.
    /// It returns how many it has consumed, and a result. No bytes mean the end of the stream.
    ///
    /// The stack is locked meanwhile, so `read` must be brief. From within it, a socket's I/O fails
    /// with `Deadlock`, and a drop or a change of options panics.
    pub fn read_with<R>(&self, read: impl FnOnce(&[u8]) -> (usize, R)) -> io::Result<R> {
        let mode = self.mode(Direction::Read);
        let read = |data: &[u8]| at_most(data.len(), closure::call(|| read(data)));
        match &*self.0 {
            Own(own) => own.read_with(mode, read),
            Kernel(kernel) => kernel.read_with(mode, read),
        }
    }

    /// Waits as a write does, and lets `write` fill free room in the socket's buffer. It returns how
    /// many bytes it has written, and a result.
    ///
    /// The stack is locked meanwhile, as in [`read_with`](Self::read_with). The room is not
    /// cleared: it may hold what any socket of this stack has sent.
    pub fn write_with<R>(&self, write: impl FnOnce(&mut [u8]) -> (usize, R)) -> io::Result<R> {
        let mode = self.mode(Direction::Write);
        let write = |room: &mut [u8]| at_most(room.len(), closure::call(|| write(room)));
        match &*self.0 {
            Own(own) => own.write_with(mode, write),
            Kernel(kernel) => kernel.write_with(mode, write),
        }
    }

    /// The peer's address, for as long as the connection lasts.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        match &*self.0 {
            Own(own) => own.peer_addr(),
            Kernel(kernel) => kernel.socket.peer_addr(),
        }
    }

    /// This end's address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        match &*self.0 {
            Own(own) => Ok(own.local),
            Kernel(kernel) => kernel.socket.local_addr(),
        }
    }

    /// Ends reading, writing or both, for every handle to the connection.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        match &*self.0 {
            Own(own) => own.shutdown(how),
            Kernel(kernel) => kernel.socket.shutdown(how),
        }
    }

    /// Another handle to the same connection and its settings. It closes with the last one.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self(self.0.clone()))
    }

    /// Makes a read that has waited this long fail with `WouldBlock`. Zero is refused.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        match &*self.0 {
            Own(own) => own.blocking.set_timeout(Direction::Read, timeout),
            Kernel(kernel) => kernel.socket.set_read_timeout(timeout),
        }
    }

    /// Makes a write that has waited this long return. Zero is refused.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        match &*self.0 {
            Own(own) => own.blocking.set_timeout(Direction::Write, timeout),
            Kernel(kernel) => kernel.socket.set_write_timeout(timeout),
        }
    }

    /// How long a read may wait.
    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        match &*self.0 {
            Own(own) => Ok(own.blocking.timeout(Direction::Read)),
            Kernel(kernel) => kernel.socket.read_timeout(),
        }
    }

    /// How long a write may wait.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        match &*self.0 {
            Own(own) => Ok(own.blocking.timeout(Direction::Write)),
            Kernel(kernel) => kernel.socket.write_timeout(),
        }
    }

    /// Makes reads and writes fail with `WouldBlock` instead of waiting.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        match &*self.0 {
            Own(own) => own.blocking.set_nonblocking(nonblocking),
            Kernel(kernel) => kernel.socket.set_nonblocking(nonblocking)?,
        }
        Ok(())
    }

    /// Sends small writes at once, instead of gathering them while data is unacknowledged.
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        match &*self.0 {
            Own(own) => own.change_options(|options| options.nodelay = nodelay)?,
            Kernel(kernel) => kernel.socket.set_nodelay(nodelay)?,
        }
        Ok(())
    }

    /// Whether small writes are sent at once.
    pub fn nodelay(&self) -> io::Result<bool> {
        match &*self.0 {
            Own(own) => Ok(own.options()?.nodelay),
            Kernel(kernel) => kernel.socket.nodelay(),
        }
    }

    /// Sets the time to live, or hop limit, of the connection's packets.
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        let parsed = parse_ttl(ttl)?;
        match &*self.0 {
            Own(own) => own.change_options(|options| options.ttl = parsed)?,
            Kernel(kernel) => kernel.socket.set_ttl(ttl)?,
        }
        Ok(())
    }

    /// The time to live.
    pub fn ttl(&self) -> io::Result<u32> {
        match &*self.0 {
            Own(own) => Ok(own.options()?.ttl.into()),
            Kernel(kernel) => kernel.socket.ttl(),
        }
    }

    /// Probes an idle connection, and fails it with `TimedOut` if the peer has gone.
    pub fn set_keepalive(&self, keepalive: Option<Keepalive>) -> io::Result<()> {
        if keepalive.is_some_and(|of| of.idle.is_zero() || of.interval.is_zero() || of.probes == 0)
        {
            return Err(invalid("keepalive times and probes must be above zero"));
        }
        match &*self.0 {
            Own(own) => own.change_options(|options| options.keepalive = keepalive)?,
            Kernel(kernel) => kernel.set_keepalive(keepalive)?,
        }
        Ok(())
    }

    /// How an idle connection is probed, if at all.
    pub fn keepalive(&self) -> io::Result<Option<Keepalive>> {
        match &*self.0 {
            Own(own) => Ok(own.options()?.keepalive),
            Kernel(kernel) => keepalive_of(&SockRef::from(&kernel.socket)),
        }
    }

    /// Makes the last handle's drop wait this long for the peer to acknowledge everything. With
    /// zero, it resets the connection instead.
    pub fn set_linger(&self, linger: Option<Duration>) -> io::Result<()> {
        match &*self.0 {
            Own(own) => own.change_options(|options| options.linger = linger)?,
            Kernel(kernel) => {
                // The kernel counts whole seconds, and must not take a short time for zero.
                let at_least_one = |time: Duration| match time {
                    Duration::ZERO => time,
                    _ => time.max(Duration::from_secs(1)),
                };
                SockRef::from(&kernel.socket).set_linger(linger.map(at_least_one))?;
            }
        }
        Ok(())
    }

    /// How long a drop waits.
    pub fn linger(&self) -> io::Result<Option<Duration>> {
        match &*self.0 {
            Own(own) => Ok(own.options()?.linger),
            Kernel(kernel) => SockRef::from(&kernel.socket).linger(),
        }
    }

    /// Takes the error that the next read or write would report, if any.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        match &*self.0 {
            Own(own) => own.take_error(),
            Kernel(kernel) => kernel.socket.take_error(),
        }
    }
}

fn at_most<R>(limit: usize, (count, result): (usize, R)) -> (usize, R) {
    (count.min(limit), result)
}

macro_rules! read_and_write {
    ($($type:ty),*) => {$(
        impl Read for $type {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                self.read_vectored(&mut [IoSliceMut::new(buffer)])
            }

            fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
                self.read_in(self.mode(Direction::Read), buffers)
            }
        }

        impl Write for $type {
            fn write(&mut self, data: &[u8]) -> io::Result<usize> {
                self.write_vectored(&[IoSlice::new(data)])
            }

            fn write_vectored(&mut self, data: &[IoSlice<'_>]) -> io::Result<usize> {
                self.write_in(self.mode(Direction::Write), data)
            }

            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
    )*};
}

read_and_write!(TcpStream, &TcpStream);

impl fmt::Debug for TcpStream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("TcpStream");
        for (name, address) in [("addr", self.local_addr()), ("peer", self.peer_addr())] {
            if let Ok(address) = address {
                fields.field(name, &address);
            }
        }
        fields.finish()
    }
}
