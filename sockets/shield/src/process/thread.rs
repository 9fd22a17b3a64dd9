//! One thread: it moves frames between its legs and its proxy, and sleeps when there are none.

use std::io;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use mio::{Events, Poll, Token, Waker};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::time::{ClockId, clock_gettime};
use usnet_channel::{Spin, Wait};

use super::channels::{Channels, NEWS};
use super::leftovers::Leftovers;
use super::tables::Tables;
use super::tether::Leftover;
use crate::{Leg, Proxy, Settings};

const COMMAND: Token = Token(2);
/// The most frames that are taken from a leg before the proxy may answer.
const BATCH: usize = 64;
/// How often a busy thread looks for commands and news.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(1);

pub(super) enum Command {
    /// With the connections of the wire leg and the inner leg to a new switch.
    Attach([OwnedFd; 2]),
    Begin(Vec<Leftover>),
    Check,
    Detach,
}

/// The way to a thread.
pub(super) struct Handle {
    commands: Sender<Command>,
    waker: Waker,
    outcomes: Receiver<io::Result<()>>,
}

impl Handle {
    /// Waits until the thread has obeyed.
    pub(super) fn command(&self, command: Command) -> io::Result<()> {
        let _ = self.commands.send(command);
        self.waker.wake()?;
        self.outcomes.recv().map_err(io::Error::other)?
    }
}

pub(super) struct Thread {
    proxy: Proxy,
    tables: Tables,
    leftovers: Leftovers,
    /// While there is a daemon. Without one no timer runs, since nothing could be sent.
    channels: Option<Channels>,
    /// Whether the switch has taken those channels for the shield's.
    has_begun: bool,
    poll: Poll,
    commands: Receiver<Command>,
    outcomes: Sender<io::Result<()>>,
}

impl Thread {
    pub(super) fn new(settings: Settings) -> io::Result<(Self, Handle)> {
        let mut secret = [0; 16];
        getrandom(&mut secret, GetRandomFlags::empty())?;
        let poll = Poll::new()?;
        let (command_sender, commands) = mpsc::channel();
        let (outcomes, outcome_receiver) = mpsc::channel();
        let handle = Handle {
            commands: command_sender,
            waker: Waker::new(poll.registry(), COMMAND)?,
            outcomes: outcome_receiver,
        };
        let thread = Self {
            proxy: Proxy::new(settings, secret),
            tables: Tables::new()?,
            leftovers: Leftovers::default(),
            channels: None,
            has_begun: false,
            poll,
            commands,
            outcomes,
        };
        Ok((thread, handle))
    }

    /// A panic ends the whole process, so that the daemon has the connections reset at once.
    pub(super) fn run(mut self) -> ! {
        // The tables must stay locked until then: `self` is not dropped.
        let _ = catch_unwind(AssertUnwindSafe(|| self.work()));
        std::process::exit(101)
    }

    fn work(&mut self) -> ! {
        let mut events = Events::with_capacity(8);
        let (mut spin, mut last_signals) = (Spin::new(clock()), clock());
        loop {
            let now = clock();
            let (has_worked, deadline) = self.take_turn(now);
            match has_worked {
                true => spin.end_wait(now),
                false => spin.begin_wait(now),
            }
            let timeout = if !has_worked && !spin.goes_on(now) && self.arm() {
                deadline.map(|deadline| deadline.saturating_sub(now))
            } else if now > last_signals + SIGNAL_INTERVAL {
                Some(Duration::ZERO)
            } else {
                if !has_worked {
                    std::thread::yield_now();
                    spin.yielded(now, clock());
                }
                continue;
            };
            last_signals = now;
            self.take_signals(&mut events, timeout);
        }
    }

    /// Tells whether any frame came, and when the next timer is due.
    fn take_turn(&mut self, now: Duration) -> (bool, Option<Duration>) {
        let Some(channels) = self.channels.as_mut().filter(|_| self.has_begun) else {
            return (false, None);
        };
        let proxy = &mut self.proxy;
        let has_worked = channels.receive(Leg::Wire, BATCH, |link, frame, offload| {
            proxy.receive_from_wire(link, frame, offload, now);
        }) | channels.receive(Leg::Inner, BATCH, |link, frame, offload| {
            proxy.receive_from_kernel(link, frame, offload, now);
        });
        let deadlines = [
            proxy.poll(now, channels),
            self.leftovers.prod(now, channels),
        ];
        // Before the switch sees the frames, so that no end is ever further on than its row says.
        self.tables.update(proxy);
        channels.flush();
        (has_worked, deadlines.into_iter().flatten().min())
    }

    /// Asks the legs for a signal. False if there is more to do already.
    fn arm(&mut self) -> bool {
        let Some(channels) = self.channels.as_mut().filter(|_| self.has_begun) else {
            return true;
        };
        match (self.proxy.wants_transmit(), channels.was_full()) {
            (true, false) => false,
            (true, true) => channels.arm(Wait::FramesOrRoom),
            (false, _) => channels.arm(Wait::Frames),
        }
    }

    fn take_signals(&mut self, events: &mut Events, timeout: Option<Duration>) {
        // It fails only when the process was stopped and goes on.
        let _ = self.poll.poll(events, timeout);
        if let Some(channels) = &mut self.channels {
            channels.disarm();
        }
        if events.iter().any(|event| event.token() == NEWS) {
            self.follow_switch();
        }
        while let Ok(command) = self.commands.try_recv() {
            let outcome = self.obey(command);
            let _ = self.outcomes.send(outcome);
        }
    }

    fn follow_switch(&mut self) {
        self.channels.take_if(|it| it.take_news().is_err());
        let Some(links) = self.channels.as_ref().map(Channels::links) else {
            return;
        };
        for link in links {
            self.proxy.set_mtu(link.number, link.mtu);
        }
        self.leftovers.follow(links, clock());
    }

    fn obey(&mut self, command: Command) -> io::Result<()> {
        match command {
            Command::Attach(sockets) => {
                self.has_begun = false;
                let channels = Channels::open(sockets, &self.tables, self.poll.registry())?;
                self.channels = Some(channels);
                self.follow_switch();
            }
            Command::Begin(leftovers) => {
                self.has_begun = true;
                self.leftovers.extend(leftovers);
                self.proxy.prompt_all();
            }
            Command::Check => {}
            Command::Detach => self.channels = None,
        }
        Ok(())
    }
}

/// The system's clock, so that the timestamps which the kernel gets rise from one shield to the next.
fn clock() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}
