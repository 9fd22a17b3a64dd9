//! What event loops need of a stream, beyond reading and writing.

#![cfg_attr(not(all(feature = "mio", feature = "tokio")), allow(dead_code))]

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use super::TcpStream;
use super::stream::Carrier::{Kernel, Own};
use crate::engine::observers::{Ready, Subject};
use crate::engine::{Direction, Interest};
use crate::runtime::Mode;
use crate::stack::Stack;

impl TcpStream {
    /// Begins to connect. [`finish_connect`](Self::finish_connect) tells how that went.
    pub(crate) fn start(stack: &Stack, to: SocketAddr, patience: Duration) -> io::Result<Self> {
        Self::start_with(stack, to, Some(patience), || {
            start_connecting(
                Socket::new(Domain::for_address(to), Type::STREAM, None)?,
                to,
            )
        })
    }

    /// Takes the error of a connection that has failed.
    pub(crate) fn finish_connect(&self, mode: Mode<'_>) -> io::Result<()> {
        match &*self.0 {
            Own(own) => own.finish_connect(mode),
            Kernel(kernel) => kernel.run(mode, Direction::Write, |_| {
                // In this order, a failure between the two calls is seen on the wake-up it causes.
                match (kernel.socket.peer_addr(), kernel.socket.take_error()?) {
                    (_, Some(error)) => Err(error),
                    (Ok(_), None) => Ok(()),
                    (Err(_), None) => Err(Errno::AGAIN.into()),
                }
            }),
        }
    }

    pub(crate) fn stack(&self) -> &Stack {
        match &*self.0 {
            Own(own) => &own.stack,
            Kernel(kernel) => &kernel.stack,
        }
    }

    /// The connection in the engine, or else the kernel's socket.
    pub(crate) fn subject(&self) -> Result<Subject, BorrowedFd<'_>> {
        match &*self.0 {
            Own(own) => Ok(Subject::Connection(own.id)),
            Kernel(kernel) => Err(kernel.socket.as_fd()),
        }
    }

    /// Reads into memory that, if the engine carries the stream, need not be initialised first.
    #[cfg(feature = "tokio")]
    pub(crate) fn read_into(
        &self,
        mode: Mode<'_>,
        buffer: &mut tokio::io::ReadBuf<'_>,
    ) -> io::Result<()> {
        let Own(own) = &*self.0 else {
            let room = io::IoSliceMut::new(buffer.initialize_unfilled());
            let len = self.read_in(mode, &mut [room])?;
            buffer.advance(len);
            return Ok(());
        };
        let interest = Interest::Connection(own.id, Direction::Read);
        own.stack.runtime().run(mode, interest, |engine| {
            let mut append = |data: &[u8]| {
                let len = data.len().min(buffer.remaining());
                buffer.put_slice(&data[..len]);
                (len, len > 0 && buffer.remaining() > 0)
            };
            let mut wants_more = engine.tcp.read_with(own.id, &mut append)?;
            // An error that follows the data is left for the next call.
            while wants_more && engine.tcp.is_readable(own.id) && !engine.tcp.has_error(own.id) {
                wants_more = engine.tcp.read_with(own.id, &mut append).unwrap_or(false);
            }
            Ok(())
        })
    }

    /// What the stream is ready for, once that includes something `wanted`.
    pub(crate) fn ready_in(
        &self,
        mode: Mode<'_>,
        direction: Direction,
        wanted: Ready,
    ) -> io::Result<Ready> {
        match &*self.0 {
            Own(own) => {
                let interest = Interest::Connection(own.id, direction);
                own.stack.runtime().run(mode, interest, |engine| {
                    (engine.readiness(Subject::Connection(own.id))).including(wanted)
                })
            }
            Kernel(kernel) => kernel.run(mode, direction, |_| {
                kernel_readiness(kernel.socket.as_fd())?.including(wanted)
            }),
        }
    }
}

pub(super) fn start_connecting(socket: Socket, to: SocketAddr) -> io::Result<std::net::TcpStream> {
    socket.set_nonblocking(true)?;
    match socket.connect(&to.into()) {
        Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => Err(error),
        _ => Ok(socket.into()),
    }
}

pub(crate) fn kernel_readiness(socket: BorrowedFd<'_>) -> io::Result<Ready> {
    let wanted = PollFlags::IN | PollFlags::OUT | PollFlags::RDHUP;
    let mut sockets = [PollFd::new(&socket, wanted)];
    rustix::io::retry_on_intr(|| poll(&mut sockets, Some(&Timespec::default())))?;
    let has = |flags| sockets[0].revents().intersects(flags);
    let over = PollFlags::HUP | PollFlags::ERR;
    Ok(Ready::READABLE.when(has(PollFlags::IN | over))
        | Ready::WRITABLE.when(has(PollFlags::OUT | over))
        | Ready::READ_CLOSED.when(has(PollFlags::RDHUP | over))
        | Ready::WRITE_CLOSED.when(has(over))
        | Ready::ERROR.when(has(PollFlags::ERR)))
}
