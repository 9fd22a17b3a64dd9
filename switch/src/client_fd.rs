//! Descriptors whose closing a client has a say in.
//!
//! The last close of a socket with `SO_LINGER` waits for as long as its owner likes, and so does
//! that of a Unix socket in whose queue such a socket lies. Turning the option off is not enough,
//! since the client can turn it on again. But Linux ends the wait at any signal, so a timer sends
//! signals while one of these closes.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use socket2::Socket;

/// A signal that does nothing else, even where no handler has been set.
const SIGNAL: Signal = Signal::SIGURG;
/// The longest that one close lingers.
const INTERVAL: Duration = Duration::from_micros(100);

/// Lets closing be interrupted. Call it once, before any client is served.
pub(crate) fn allow_interrupts() -> io::Result<()> {
    // Linux discards a signal that has no handler before it can end a wait.
    signal_hook::flag::register(SIGNAL as i32, Arc::default()).map(drop)
}

/// A descriptor that a client has passed, or can pass others to. Dropping it never lingers.
///
/// That makes a TCP or UDP socket safe to drop on any thread. Anything else may still wait, say
/// for the client's own file system, and belongs on a thread that nobody waits for.
#[derive(Debug)]
pub(crate) struct ClientFd(Option<Socket>);

impl<T: Into<OwnedFd>> From<T> for ClientFd {
    fn from(descriptor: T) -> Self {
        Self(Some(descriptor.into().into()))
    }
}

impl Deref for ClientFd {
    /// On what is no socket, each of this type's calls fails at once.
    type Target = Socket;

    fn deref(&self) -> &Socket {
        self.0.as_ref().expect("only dropping takes it")
    }
}

impl AsFd for ClientFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.deref().as_fd()
    }
}

impl Drop for ClientFd {
    fn drop(&mut self) {
        without_lingering(|| self.0 = None);
    }
}

/// Runs `close`, and cuts short any lingering in it.
pub(crate) fn without_lingering(close: impl FnOnce()) {
    let _interrupts = interrupt_this_thread().inspect_err(|error| {
        log::debug!("closing without a timer: {error}; raise the limit on pending signals");
    });
    close();
}

/// The signals come until the timer is dropped.
fn interrupt_this_thread() -> nix::Result<Timer> {
    let event = SigEvent::new(SigevNotify::SigevThreadId {
        signal: SIGNAL,
        thread_id: rustix::thread::gettid().as_raw_pid(),
        si_value: 0,
    });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event)?;
    timer.set(
        Expiration::Interval(INTERVAL.into()),
        TimerSetTimeFlags::empty(),
    )?;
    Ok(timer)
}
