//! A stream that the kernel carries: to a local peer, or wherever the user allowed that.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::TcpStream;
use std::sync::OnceLock;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags};
use socket2::{SockRef, Socket, TcpKeepalive};
use usnet_tcp::Keepalive;

use crate::engine::Direction;
use crate::error::would_block;
use crate::kernel::Watch;
use crate::runtime::{Mode, closure};
use crate::stack::Stack;

/// How much a closure read or write is offered at once.
const CLOSURE_BUFFER: usize = 16 << 10;

pub(super) struct KernelStream {
    pub(super) socket: TcpStream,
    pub(super) stack: Stack,
    /// Made when a task, or a caller of `Stack::drive`, first waits. Threads wait in the kernel.
    watch: OnceLock<Result<Watch, Errno>>,
}

impl KernelStream {
    pub(super) fn new(stack: &Stack, socket: TcpStream) -> Self {
        Self {
            socket,
            stack: stack.clone(),
            watch: OnceLock::new(),
        }
    }

    /// Runs `attempt`, which is told whether it may wait as the socket's own settings say.
    pub(super) fn run<T>(
        &self,
        mode: Mode<'_>,
        direction: Direction,
        mut attempt: impl FnMut(bool) -> io::Result<T>,
    ) -> io::Result<T> {
        closure::check_outside()?;
        let result = attempt(matches!(mode, Mode::Block(_)));
        let needs_watch = match mode {
            Mode::Task(_) => true,
            // The socket may be non-blocking, and its owner about to wait in `Stack::drive`.
            Mode::Block(_) => !self.stack.runtime().settings.background_thread,
            Mode::Now | Mode::Observed => false,
        };
        if !needs_watch || !would_block(&result) {
            return result;
        }
        self.stack.runtime().check_process()?;
        let watch = self.watch.get_or_init(|| {
            let errno = |error| Errno::from_io_error(&error).unwrap_or(Errno::NOTSUP);
            let watch = Watch::new(&self.stack).map_err(errno)?;
            watch.add(&self.socket, true).map_err(errno)?;
            Ok(watch)
        });
        let interest = watch.as_ref().map_err(|errno| *errno)?.interest(direction);
        if matches!(mode, Mode::Block(_)) {
            return result;
        }
        self.stack.runtime().run(mode, interest, |_| attempt(false))
    }

    pub(super) fn read(
        &self,
        mode: Mode<'_>,
        buffers: &mut [IoSliceMut<'_>],
        mut flags: RecvFlags,
    ) -> io::Result<usize> {
        let count = buffers.len().min(libc::UIO_MAXIOV as usize);
        self.run(mode, Direction::Read, |may_wait| {
            flags.set(RecvFlags::DONTWAIT, !may_wait);
            let (buffers, control) = (&mut buffers[..count], &mut RecvAncillaryBuffer::default());
            Ok(rustix::net::recvmsg(&self.socket, buffers, control, flags)?.bytes)
        })
    }

    pub(super) fn write(&self, mode: Mode<'_>, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        let buffers = &buffers[..buffers.len().min(libc::UIO_MAXIOV as usize)];
        self.run(mode, Direction::Write, |may_wait| {
            let (mut flags, control) = (SendFlags::NOSIGNAL, &mut SendAncillaryBuffer::default());
            flags.set(SendFlags::DONTWAIT, !may_wait);
            Ok(rustix::net::sendmsg(&self.socket, buffers, control, flags)?)
        })
    }

    pub(super) fn read_with<R>(
        &self,
        mode: Mode<'_>,
        read: impl FnOnce(&[u8]) -> (usize, R),
    ) -> io::Result<R> {
        let mut buffer = [0; CLOSURE_BUFFER];
        let len = self.read(mode, &mut [IoSliceMut::new(&mut buffer)], RecvFlags::PEEK)?;
        let (used, result) = read(&buffer[..len]);
        if used > 0 {
            let used = IoSliceMut::new(&mut buffer[..used]);
            self.read(Mode::Now, &mut [used], RecvFlags::empty())?;
        }
        Ok(result)
    }

    /// What the closure has produced cannot be handed back, so it is called only once the socket
    /// has room, and the rare remainder is waited for.
    pub(super) fn write_with<R>(
        &self,
        mode: Mode<'_>,
        write: impl FnOnce(&mut [u8]) -> (usize, R),
    ) -> io::Result<R> {
        self.write(Mode::Now, &[])?;
        self.run(mode, Direction::Write, |may_wait| {
            let waits = may_wait && !SockRef::from(&self.socket).nonblocking()?;
            let timeout = match waits {
                true => self.socket.write_timeout()?,
                false => Some(Duration::ZERO),
            };
            self.wait_for_room(timeout)
        })?;
        let mut buffer = [0; CLOSURE_BUFFER];
        let (len, result) = write(&mut buffer);
        let mut rest = &buffer[..len];
        while !rest.is_empty() {
            match self.write(Mode::Now, &[IoSlice::new(rest)]) {
                written if would_block(&written) => self.wait_for_room(None)?,
                written => rest = &rest[written?..],
            }
        }
        Ok(result)
    }

    fn wait_for_room(&self, timeout: Option<Duration>) -> io::Result<()> {
        use rustix::event::{PollFd, PollFlags, poll};
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        let mut sockets = [PollFd::new(&self.socket, PollFlags::OUT)];
        match rustix::io::retry_on_intr(|| poll(&mut sockets, timeout.as_ref()))? {
            0 => Err(Errno::AGAIN.into()),
            _ => Ok(()),
        }
    }

    pub(super) fn set_keepalive(&self, keepalive: Option<Keepalive>) -> io::Result<()> {
        let socket = SockRef::from(&self.socket);
        let Some(keepalive) = keepalive else {
            return socket.set_keepalive(false);
        };
        let whole = |time: Duration| time.max(Duration::from_secs(1));
        let settings = TcpKeepalive::new()
            .with_time(whole(keepalive.idle))
            .with_interval(whole(keepalive.interval))
            .with_retries(keepalive.probes);
        socket.set_tcp_keepalive(&settings)
    }
}

pub(super) fn keepalive_of(socket: &Socket) -> io::Result<Option<Keepalive>> {
    let keepalive = Keepalive {
        idle: socket.tcp_keepalive_time()?,
        interval: socket.tcp_keepalive_interval()?,
        probes: socket.tcp_keepalive_retries()?,
    };
    Ok(socket.keepalive()?.then_some(keepalive))
}
