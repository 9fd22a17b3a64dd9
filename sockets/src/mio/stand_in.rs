//! Descriptors that stand for a socket in mio's own `Poll`, whose events only the kernel can make.

use std::io::{self, PipeWriter, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, PoisonError};

use socket2::SockRef;

use super::unix::SourceFd;
use super::{Interest, Registry, Token};
use crate::engine::observers::{Observer, Ready, Subject};

/// A Unix socket with the smallest send buffer is not writable while this much is unread.
const FILLING: usize = 2048;

/// A pair of Unix sockets, of which the poll watches one.
///
/// The other plays the peer. It writes, reads, shuts down and resets as the real one does, so
/// `epoll` reports what it would for a TCP socket, closes and errors included.
pub(super) struct StandIn {
    watched: UnixStream,
    /// None once the connection has failed.
    peer: Mutex<Option<Peer>>,
    interests: Interest,
    /// Only a connection's notices tell all that it is ready for.
    is_connection: bool,
    error_signal: Option<ErrorSignal>,
}

struct Peer {
    socket: UnixStream,
    /// What the watched socket is ready for.
    shown: Ready,
}

impl StandIn {
    pub(super) fn new(
        registry: &Registry,
        subject: Subject,
        token: Token,
        interests: Interest,
    ) -> io::Result<Self> {
        let (watched, socket) = UnixStream::pair()?;
        watched.set_nonblocking(true)?;
        socket.set_nonblocking(true)?;
        if interests.is_writable() {
            SockRef::from(&watched).set_send_buffer_size(0)?;
            fill(&watched)?;
        }
        let has_errors = matches!(subject, Subject::Datagrams(..));
        let error_signal = has_errors.then(|| ErrorSignal::new(registry, token));
        let error_signal = error_signal.transpose()?;
        registry.register(&mut SourceFd(&watched.as_raw_fd()), token, interests)?;
        let shown = Ready::NONE;
        Ok(Self {
            watched,
            peer: Mutex::new(Some(Peer { socket, shown })),
            interests,
            is_connection: matches!(subject, Subject::Connection(_)),
            error_signal,
        })
    }

    /// Makes the watched socket `ready` for `condition` or not, with a new edge if it has `changed`.
    fn show(
        &self,
        peer: &mut Peer,
        condition: Ready,
        changed: Ready,
        ready: Ready,
    ) -> io::Result<()> {
        let (was, is) = (
            peer.shown.intersects(condition),
            ready.intersects(condition),
        );
        let is_input = condition == Ready::READABLE;
        let falls = match is {
            true => changed.intersects(condition),
            false => self.is_connection,
        };
        if was && falls {
            if is_input {
                drain(&self.watched)
            } else {
                fill(&self.watched)
            }?;
            peer.shown = peer.shown.without(condition);
        }
        if is && !peer.shown.intersects(condition) {
            if is_input {
                (&peer.socket).write_all(&[0])
            } else {
                drain(&peer.socket)
            }?;
            peer.shown = peer.shown | condition;
        }
        Ok(())
    }

    /// Leaves a byte unread, so that closing the peer later gives the watched socket an error.
    fn hang_up(&self, peer: &mut Peer) -> io::Result<()> {
        if self.interests.is_writable() && !peer.shown.intersects(Ready::WRITABLE) {
            drain(&peer.socket)?;
        }
        peer.shown = Ready::WRITE_CLOSED;
        (&self.watched).write_all(&[0])?;
        peer.socket.shutdown(Shutdown::Both)
    }

    fn follow(&self, changed: Ready, ready: Ready) -> io::Result<()> {
        if let Some(signal) = &self.error_signal
            && changed.intersects(Ready::ERROR)
        {
            signal.raise()?;
        }
        let mut slot = self.peer.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(peer) = &mut *slot else {
            return Ok(());
        };
        if ready.intersects(Ready::WRITE_CLOSED) {
            if peer.shown != Ready::WRITE_CLOSED {
                self.hang_up(peer)?;
            }
            slot.take_if(|_| ready.intersects(Ready::ERROR));
            return Ok(());
        }
        if self.interests.is_writable() {
            self.show(peer, Ready::WRITABLE, changed, ready)?;
        }
        if !self.interests.is_readable() {
            Ok(())
        } else if !ready.intersects(Ready::READ_CLOSED) {
            self.show(peer, Ready::READABLE, changed, ready)
        } else if changed.intersects(Ready::READABLE) {
            // Each shutdown is an edge, though only the first changes anything.
            peer.socket.shutdown(Shutdown::Write)
        } else {
            Ok(())
        }
    }
}

impl Observer for StandIn {
    fn notify(&self, changed: Ready, ready: Ready) {
        if let Err(error) = self.follow(changed, ready) {
            log::error!("a socket's event cannot reach mio's poll: {error}");
        }
    }
}

fn fill(mut socket: &UnixStream) -> io::Result<()> {
    socket.write_all(&[0; FILLING])
}

fn drain(mut socket: &UnixStream) -> io::Result<()> {
    socket.read(&mut [0; FILLING]).map(drop)
}

/// A UDP socket's errors pass, while a Unix socket's would end it. A pipe that nobody reads has
/// nothing but an error to report, and does so each time that it is registered.
struct ErrorSignal {
    registry: Registry,
    token: Token,
    broken_pipe: PipeWriter,
}

impl ErrorSignal {
    fn new(registry: &Registry, token: Token) -> io::Result<Self> {
        Ok(Self {
            registry: registry.try_clone()?,
            token,
            broken_pipe: io::pipe()?.1,
        })
    }

    fn raise(&self) -> io::Result<()> {
        let mut pipe = SourceFd(&self.broken_pipe.as_raw_fd());
        let _ = self.registry.deregister(&mut pipe);
        self.registry.register(&mut pipe, self.token, ERRORS_ONLY)
    }
}

/// `epoll` reports errors whatever the interest, and neither a pipe nor UDP has urgent data.
pub(super) const ERRORS_ONLY: Interest = Interest::PRIORITY;
