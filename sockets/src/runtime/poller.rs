//! An epoll instance that another thread can interrupt.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};

/// rustix needs a newer kernel for waits of more than `i32::MAX` milliseconds.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// What became ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Interrupt,
    /// Frames, or room for them.
    Bell,
    Control,
    /// The kernel socket of this slot.
    Kernel(usize),
}

impl Token {
    fn encode(self) -> EventData {
        EventData::new_u64(match self {
            Self::Interrupt => 0,
            Self::Bell => 1,
            Self::Control => 2,
            Self::Kernel(slot) => 3 + slot as u64,
        })
    }

    fn decode(data: EventData) -> Self {
        match usize::try_from(data.u64()).unwrap_or_default() {
            0 => Self::Interrupt,
            1 => Self::Bell,
            2 => Self::Control,
            other => Self::Kernel(other - 3),
        }
    }
}

/// Everything in it is edge-triggered, so nothing needs to be read to silence it.
pub(crate) struct Poller {
    epoll: OwnedFd,
    interrupter: OwnedFd,
}

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        let poller = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            interrupter: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        };
        poller.add(&poller.interrupter, Token::Interrupt, false)?;
        Ok(poller)
    }

    /// Watches `source` for input, and for `room` to write too if asked.
    pub(crate) fn add(&self, source: impl AsFd, token: Token, room: bool) -> io::Result<()> {
        let mut flags = EventFlags::IN | EventFlags::ET;
        flags.set(EventFlags::OUT, room);
        Ok(epoll::add(&self.epoll, source, token.encode(), flags)?)
    }

    /// Pauses or resumes the watch for input on a source that was added.
    pub(crate) fn listen(&self, source: impl AsFd, token: Token, on: bool) {
        let mut flags = EventFlags::ET;
        flags.set(EventFlags::IN, on);
        // Only a source that is not there fails.
        let _ = epoll::modify(&self.epoll, source, token.encode(), flags);
    }

    pub(crate) fn remove(&self, source: impl AsFd) {
        let _ = epoll::delete(&self.epoll, source);
    }

    pub(crate) fn interrupt(&self) {
        // Only a full counter fails, which takes 2^64 writes.
        let _ = rustix::io::write(&self.interrupter, &1u64.to_ne_bytes());
    }

    /// Forgets what is ready.
    pub(crate) fn clear(&self) {
        let mut events = [MaybeUninit::uninit(); 8];
        let _ = epoll::wait(&self.epoll, &mut events, Some(&Default::default()));
    }

    /// Sleeps, for whole milliseconds, and adds what became ready to `ready`. A signal ends it early.
    pub(crate) fn wait(&self, timeout: Duration, ready: &mut Vec<Token>) {
        let mut events = [MaybeUninit::uninit(); 64];
        let timeout = timeout.min(LONGEST_WAIT).try_into().ok();
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, timeout.as_ref()) {
            ready.extend(events.iter().map(|event| Token::decode(event.data)));
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
