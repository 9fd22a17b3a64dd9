//! Non-blocking mode and timeouts, which a socket's clones share.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::address::invalid;
use crate::engine::Direction;
use crate::runtime::{Mode, nanoseconds};

#[derive(Default)]
pub(crate) struct Blocking {
    nonblocking: AtomicBool,
    /// For each direction, in nanoseconds, or 0 for none.
    timeouts: [AtomicU64; 2],
}

impl Blocking {
    pub(crate) fn mode(&self, direction: Direction) -> Mode<'static> {
        match self.nonblocking.load(Relaxed) {
            true => Mode::Now,
            false => Mode::Block(self.timeout(direction)),
        }
    }

    pub(crate) fn set_nonblocking(&self, nonblocking: bool) {
        self.nonblocking.store(nonblocking, Relaxed);
    }

    pub(crate) fn timeout(&self, direction: Direction) -> Option<Duration> {
        let timeout = self.timeouts[direction as usize].load(Relaxed);
        (timeout != 0).then(|| Duration::from_nanos(timeout))
    }

    pub(crate) fn set_timeout(&self, of: Direction, timeout: Option<Duration>) -> io::Result<()> {
        check_timeout(timeout)?;
        self.timeouts[of as usize].store(timeout.map_or(0, nanoseconds), Relaxed);
        Ok(())
    }
}

pub(crate) fn check_timeout(timeout: Option<Duration>) -> io::Result<()> {
    match timeout {
        Some(Duration::ZERO) => Err(invalid("cannot set a 0 duration timeout")),
        _ => Ok(()),
    }
}
