//! The threads around the [`Engine`]: who drives it, who sleeps, and who talks to the daemon.
//!
//! Every socket call drives the engine once. What happens between calls is decided by [`driver`],
//! whose parties are [`blocking`] callers, an [`event_loop`] and the [`background`] thread.

mod background;
mod blocking;
pub(crate) mod closure;
mod control;
mod driver;
pub(crate) mod event_loop;
mod exit;
pub(crate) mod poller;
pub(crate) mod process;
mod sleeper;
mod streak;
mod wiring;

use std::fmt::Display;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::task::Waker;
use std::time::{Duration, Instant};

use usnet_channel::Spin;
use usnet_channel::connections::Table;

pub(crate) use control::PATIENCE;

use crate::engine::{Engine, Interest};
use crate::error::{Error, would_block};
use crate::settings::{Attachment, Settings};
use control::{Control, Upkeep};
use driver::Driver;
use poller::{Poller, Token};
use process::Generation;

/// The longest that frames, timers and batched sends go unattended after the last call.
const TICK: Duration = Duration::from_millis(2);

/// What a call does when it cannot proceed.
#[derive(Clone, Copy)]
pub(crate) enum Mode<'a> {
    /// Fails with `WouldBlock`.
    Now,
    /// The same, for a caller that is told when the call is worth repeating.
    #[cfg_attr(not(feature = "mio"), allow(dead_code))]
    Observed,
    /// Fails with `WouldBlock`, and wakes this once the call is worth repeating.
    #[cfg_attr(not(any(feature = "mio", feature = "tokio")), allow(dead_code))]
    Task(&'a Waker),
    /// Waits, and fails with `WouldBlock` after the timeout.
    Block(Option<Duration>),
}

pub(crate) struct Runtime {
    pub(crate) settings: Settings,
    /// Taken before `state`, never after.
    control: Mutex<Control>,
    state: Mutex<State>,
    upkeep: Arc<Upkeep>,
    /// The engine's table of connections, which each daemon is given.
    table: Option<Arc<Table>>,
    /// Where the leader sleeps: the doorbell.
    bell: Arc<Poller>,
    /// Where the background thread sleeps: the control socket, kernel sockets and at times `bell`.
    /// Without that thread it is `bell` itself.
    pub(crate) events: Arc<Poller>,
    origin: Instant,
    generation: Generation,
    /// When a caller last received, in nanoseconds. The background thread reads it without the lock.
    last_call: AtomicU64,
    /// The engine's activity when [`drive`](Self::drive) last looked.
    driven_activity: AtomicU64,
}

struct State {
    engine: Engine,
    driver: Driver,
    spin: Spin,
    /// When a call next looks at `events`, if there is no background thread.
    events_due: Duration,
}

type Guard<'a> = MutexGuard<'a, State>;

fn warn_of_no_resets(error: &impl Display) {
    log::warn!(
        "cannot publish the connections, so a crash will leave their peers waiting: {error}"
    );
}

impl Runtime {
    pub(crate) fn new(settings: Settings) -> io::Result<Arc<Self>> {
        let bell = Arc::new(Poller::new()?);
        let mut events = bell.clone();
        if settings.background_thread {
            events = Arc::new(Poller::new()?);
            events.add(&bell, Token::Bell, false)?;
        }
        let table = match settings.attachment {
            Attachment::Daemon(_) => Table::new()
                .inspect_err(warn_of_no_resets)
                .ok()
                .map(Arc::new),
            _ => None,
        };
        let mut engine = Engine::new(&settings)?;
        engine.table.clone_from(&table);
        let state = State {
            engine,
            driver: Driver::new(settings.background_thread),
            spin: Spin::new(Duration::ZERO),
            events_due: Duration::ZERO,
        };
        let runtime = Arc::new(Self {
            settings,
            control: Mutex::default(),
            state: Mutex::new(state),
            upkeep: Arc::new(Upkeep::new(events.clone())),
            table,
            bell,
            events,
            origin: Instant::now(),
            generation: Generation::current(),
            last_call: AtomicU64::new(0),
            driven_activity: AtomicU64::new(0),
        });
        exit::drain_at_exit(&runtime);
        Ok(runtime)
    }

    pub(crate) fn clock(&self) -> Duration {
        self.origin.elapsed()
    }

    /// Whether this is a forked child's copy. The channel and the descriptors are still the
    /// parent's, so nothing may be done to them, not even on a drop. Its locks may be held by
    /// threads that the child does not have.
    pub(crate) fn is_inherited(&self) -> bool {
        self.generation != Generation::current()
    }

    /// Fails unless the calling thread may use this stack.
    pub(crate) fn check_caller(&self) -> Result<(), Error> {
        self.check_process()?;
        closure::check_outside()
    }

    /// Fails in a forked child. Whatever takes a lock of the stack's or a socket's checks this first.
    pub(crate) fn check_process(&self) -> Result<(), Error> {
        match self.is_inherited() {
            true => Err(Error::Forked),
            false => Ok(()),
        }
    }

    /// Runs `look`, which must leave the engine with nothing new to send or to wait for.
    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&mut Engine) -> T) -> T {
        let mut state = self.lock();
        let result = look(&mut state.engine);
        self.unlock(state);
        result
    }

    /// Runs `change`, and sends what it gave the engine to send.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> T {
        let mut state = self.lock();
        let is_batched = self.begin(&mut state, Mode::Now);
        let result = change(&mut state.engine);
        self.finish(state, is_batched);
        result
    }

    /// Runs `attempt` until it gives something other than `WouldBlock`, as far as `mode` allows.
    pub(crate) fn run<T>(
        &self,
        mode: Mode<'_>,
        interest: Interest,
        mut attempt: impl FnMut(&mut Engine) -> io::Result<T>,
    ) -> io::Result<T> {
        self.check_caller()?;
        let mut state = self.lock();
        let is_batched = self.begin(&mut state, mode);
        let mut result = attempt(&mut state.engine);
        if would_block(&result) && !is_batched {
            self.receive(&mut state);
            result = attempt(&mut state.engine);
        }
        if would_block(&result) {
            match mode {
                Mode::Now | Mode::Observed => {}
                Mode::Task(waker) => {
                    state.driver.add_task();
                    state.engine.register(interest, waker);
                }
                Mode::Block(timeout) => {
                    (state, result) = self.block(state, interest, timeout, attempt);
                }
            }
        }
        self.finish(state, is_batched);
        result
    }

    /// Returns whether the call is part of an event loop's batch, which shares one reading of the
    /// clock and one transmission.
    fn begin(&self, state: &mut State, mode: Mode<'_>) -> bool {
        let is_batched = state.driver.is_batching() && !matches!(mode, Mode::Block(_));
        if !is_batched {
            state.engine.set_time(self.clock());
        }
        is_batched
    }

    fn finish(&self, mut state: Guard<'_>, is_batched: bool) {
        if !is_batched {
            self.receive(&mut state);
        }
        if !is_batched || state.driver.fill_batch() {
            state.engine.transmit();
            let (driver, io) = self.driver(&mut state);
            driver.ensure_attended(io);
        }
        self.unlock(state);
    }

    /// Receives on a caller's behalf.
    fn receive(&self, state: &mut State) {
        (self.last_call).store(nanoseconds(state.engine.now()), Ordering::Relaxed);
        self.receive_as_leader(state);
    }

    /// Returns whether a frame came. It is no new call, so the background thread stops ticking.
    fn receive_as_leader(&self, state: &mut State) -> bool {
        let now = state.engine.now();
        if !self.settings.background_thread
            && now >= state.events_due
            && !state.driver.is_leader_asleep()
        {
            state.events_due = now + TICK;
            let mut ready = Vec::new();
            self.events.wait(Duration::ZERO, &mut ready);
            self.dispatch(state, &ready);
        }
        self.receive_frames(&mut state.engine)
    }

    fn receive_frames(&self, engine: &mut Engine) -> bool {
        let has_received = engine.receive();
        if engine.has_strays() {
            self.upkeep.schedule(Duration::ZERO);
        }
        has_received
    }

    fn dispatch(&self, state: &mut State, ready: &[Token]) {
        for &token in ready {
            match token {
                Token::Interrupt | Token::Bell => {}
                Token::Control => self.upkeep.schedule(Duration::ZERO),
                Token::Kernel(slot) => state.engine.kernel_ready(slot),
            }
        }
    }

    /// When a leader must wake at the latest.
    fn next_duty(&self, state: &State) -> Duration {
        match self.settings.background_thread {
            true => state.engine.deadline(),
            false => state.engine.deadline().min(self.upkeep.due()),
        }
    }

    /// A closure that panics under the lock leaves the engine whole, so poison is ignored.
    fn lock(&self) -> Guard<'_> {
        try_lock(&self.state).unwrap_or_else(|| {
            // The holder is this very thread, or one that did not survive a fork.
            if let Err(mistake) = self.check_caller() {
                panic!("{mistake}");
            }
            self.state.lock().unwrap_or_else(PoisonError::into_inner)
        })
    }

    /// Locks, and tells the engine the time.
    fn lock_now(&self) -> Guard<'_> {
        let mut state = self.lock();
        state.engine.set_time(self.clock());
        state
    }

    /// Wakers run only after the lock is released, because they may use sockets.
    fn unlock(&self, mut state: Guard<'_>) {
        let now = state.engine.now();
        if state.engine.ip.take_wants_to_ask() {
            self.upkeep.schedule(Duration::ZERO);
        }
        let woken = &mut state.engine.woken;
        if woken.len() > 1 {
            let all = std::mem::replace(woken, Vec::with_capacity(woken.len()));
            drop(state);
            all.into_iter().for_each(Waker::wake);
        } else {
            let only = woken.pop();
            drop(state);
            only.into_iter().for_each(Waker::wake);
        }
        if !self.settings.background_thread
            && self.upkeep.due() <= now
            && let Some(control) = try_lock(&self.control)
        {
            self.do_upkeep(control);
        }
    }
}

fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

pub(crate) fn nanoseconds(time: Duration) -> u64 {
    u64::try_from(time.as_nanos()).unwrap_or(u64::MAX)
}
