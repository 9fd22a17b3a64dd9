//! Decides which thread drives the [`Engine`], and when it sleeps.
//!
//! Every socket call drives the engine once. Of the threads that must wait, one *leads*: it spins
//! briefly and then sleeps on the channel's doorbell, serving every socket. The others park until
//! their own socket is ready.
//!
//! The background thread covers the time when nobody leads. While calls keep coming it only looks
//! at a clock every [`TICK`], without the lock. It is woken by the doorbell only when someone
//! waits, or when the calls have stopped.

mod background;
mod blocking;
pub(crate) mod closure;
pub(crate) mod event_loop;
mod exit;
mod favourite;
pub(crate) mod poller;
mod process;
mod sleeper;
mod spin;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::task::Waker;
use std::time::{Duration, Instant};

use usnet_channel::Wait;

use crate::control::{Chores, Control};
use crate::engine::{Engine, Interest};
use crate::error::{Error, would_block};
use crate::settings::Settings;
use poller::{Poller, Token};
use process::Generation;
use spin::Spin;

/// The longest that frames, timers and batched sends go unattended after the last call.
const TICK: Duration = Duration::from_millis(2);
/// How many calls of an event loop share one transmission.
const BATCH: u32 = 64;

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
    pub(crate) control: Mutex<Control>,
    pub(crate) chores: Arc<Chores>,
    /// Where the leader sleeps: the doorbell.
    pub(crate) bell: Arc<Poller>,
    /// Where the background thread sleeps: the control socket, kernel sockets and at times `bell`.
    /// Without that thread it is `bell` itself.
    pub(crate) events: Arc<Poller>,
    state: Mutex<State>,
    origin: Instant,
    generation: Generation,
    /// When a caller last drove the engine, in nanoseconds.
    last_turn: AtomicU64,
    /// The engine's activity when `drive` last looked.
    driven: AtomicU64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Leader {
    Nobody,
    Awake,
    Asleep { until: Duration },
}

struct State {
    engine: Engine,
    leader: Leader,
    spin: Spin,
    parked: usize,
    /// Parked threads that must be told when the leader leaves, if there is no background thread.
    successors: Vec<Waker>,
    /// Whether a task has ever waited.
    has_tasks: bool,
    /// Whether an event loop has promised to drive again soon.
    looping: bool,
    /// Calls since the last transmission.
    batched: u32,
    /// What the doorbell will ring for.
    armed: Option<Wait>,
    /// Whether the background thread would hear it.
    watching: bool,
    /// Whether the background thread looks in every [`TICK`].
    ticking: bool,
    /// When it wakes otherwise.
    background_wakes: Duration,
    /// When to look at `events` next, if there is no background thread.
    next_glance: Duration,
    stopping: bool,
    /// The control socket again, to notice the daemon's end while the lock is held for draining.
    lifeline: Option<OwnedFd>,
}

type Guard<'a> = MutexGuard<'a, State>;

impl Runtime {
    pub(crate) fn new(settings: Settings) -> io::Result<Arc<Self>> {
        let bell = Arc::new(Poller::new()?);
        let mut events = bell.clone();
        if settings.background_thread {
            events = Arc::new(Poller::new()?);
            events.add(&bell, Token::Bell, false)?;
        }
        let state = State {
            engine: Engine::new(settings.offloads)?,
            leader: Leader::Nobody,
            spin: Spin::default(),
            parked: 0,
            successors: Vec::new(),
            has_tasks: false,
            looping: false,
            batched: 0,
            armed: None,
            watching: settings.background_thread,
            ticking: false,
            background_wakes: Duration::MAX,
            next_glance: Duration::ZERO,
            stopping: false,
            lifeline: None,
        };
        let runtime = Arc::new(Self {
            settings,
            control: Mutex::default(),
            chores: Arc::new(Chores::new(events.clone())),
            bell,
            events,
            state: Mutex::new(state),
            origin: Instant::now(),
            generation: Generation::current(),
            last_turn: AtomicU64::new(0),
            driven: AtomicU64::new(0),
        });
        exit::drain_at_exit(&runtime);
        Ok(runtime)
    }

    pub(crate) fn clock(&self) -> Duration {
        self.origin.elapsed()
    }

    /// Whether this is a forked child's copy. The channel and the descriptors are still the
    /// parent's, so nothing may be done to them, not even on a drop.
    pub(crate) fn is_inherited(&self) -> bool {
        self.generation != Generation::current()
    }

    /// Fails unless the calling thread may use this stack.
    pub(crate) fn check_caller(&self) -> Result<(), Error> {
        match self.is_inherited() {
            true => Err(Error::Forked),
            false => closure::check_outside(),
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
        let batching = self.begin(&mut state, Mode::Now);
        let result = change(&mut state.engine);
        if !self.is_inherited() {
            self.finish(state, batching);
        }
        result
    }

    /// Runs `change`, which may replace the channel.
    pub(crate) fn reconfigure(&self, change: impl FnOnce(&mut Engine)) {
        let mut state = self.lock();
        state.engine.set_time(self.clock());
        change(&mut state.engine);
        state.armed = None;
        self.finish(state, false);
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
        let batching = self.begin(&mut state, mode);
        let mut result = attempt(&mut state.engine);
        if would_block(&result) && !batching {
            self.receive(&mut state);
            result = attempt(&mut state.engine);
        }
        if would_block(&result) {
            match mode {
                Mode::Now | Mode::Observed => {}
                Mode::Task(waker) => {
                    state.has_tasks = true;
                    state.engine.register(interest, waker);
                }
                Mode::Block(timeout) => {
                    (state, result) = self.block(state, interest, timeout, attempt);
                }
            }
        }
        self.finish(state, batching);
        result
    }

    /// Returns whether the call is part of an event loop's batch, which shares one reading of the
    /// clock and one transmission.
    fn begin(&self, state: &mut State, mode: Mode<'_>) -> bool {
        let batching = state.looping && !matches!(mode, Mode::Block(_));
        if !batching {
            state.engine.set_time(self.clock());
        }
        batching
    }

    fn finish(&self, mut state: Guard<'_>, batching: bool) {
        state.batched += 1;
        if !batching {
            self.receive(&mut state);
        }
        if !batching || state.batched >= BATCH {
            state.batched = 0;
            state.engine.transmit();
            self.cover(&mut state);
        }
        self.unlock(state);
    }

    /// Receives on a caller's behalf. Returns whether a frame came.
    fn receive(&self, state: &mut State) -> bool {
        let now = state.engine.now();
        self.last_turn.store(nanoseconds(now), Ordering::Relaxed);
        let alone = !self.settings.background_thread;
        if alone && now >= state.next_glance && !matches!(state.leader, Leader::Asleep { .. }) {
            state.next_glance = now + TICK;
            let mut ready = Vec::new();
            self.events.wait(Duration::ZERO, &mut ready);
            self.dispatch(state, &ready);
        }
        state.engine.receive()
    }

    fn dispatch(&self, state: &mut State, ready: &[Token]) {
        for &token in ready {
            match token {
                Token::Interrupt | Token::Bell => {}
                Token::Control => self.chores.schedule(Duration::ZERO),
                Token::Kernel(slot) => state.engine.kernel_ready(slot),
            }
        }
    }

    /// Makes sure that some thread will attend to the next frame and the next timer.
    fn cover(&self, state: &mut State) {
        match state.leader {
            Leader::Awake => {}
            Leader::Asleep { until } => {
                let wants_room = state.armed != Some(state.engine.ip.wait());
                if until != Duration::ZERO && (wants_room || state.engine.deadline() < until) {
                    state.leader = Leader::Asleep {
                        until: Duration::ZERO,
                    };
                    self.bell.interrupt();
                }
            }
            Leader::Nobody if !self.settings.background_thread => {}
            Leader::Nobody => {
                let attended = !state.needs_doorbell() || self.watch(state);
                let timely = state.ticking || state.engine.deadline() >= state.background_wakes;
                if !attended || !timely {
                    state.ticking = true;
                    self.events.interrupt();
                }
            }
        }
    }

    /// Has the doorbell wake the background thread. Returns false if there is work already.
    fn watch(&self, state: &mut State) -> bool {
        let wait = Some(state.engine.ip.wait());
        if state.armed != wait {
            state.armed = wait.filter(|_| state.engine.arm());
        }
        self.set_watching(state, true);
        state.armed.is_some()
    }

    fn set_watching(&self, state: &mut State, on: bool) {
        if state.watching != on {
            state.watching = on;
            self.events.listen(self.bell.as_fd(), Token::Bell, on);
        }
    }

    /// A closure that panics under the lock leaves the engine whole, so poison is ignored.
    fn lock(&self) -> Guard<'_> {
        match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                if let Err(mistake) = closure::check_outside() {
                    panic!("{mistake}");
                }
                self.state.lock().unwrap_or_else(PoisonError::into_inner)
            }
        }
    }

    /// Wakers run only after the lock is released, because they may use sockets.
    fn unlock(&self, mut state: Guard<'_>) {
        let now = state.engine.now();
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
            && self.chores.due() <= now
            && !self.is_inherited()
            && let Ok(mut control) = self.control.try_lock()
        {
            control.do_chores(self);
        }
    }
}

impl State {
    /// Whether frames cannot wait for the next call or tick, now that nobody leads.
    fn needs_doorbell(&self) -> bool {
        let awaited = self.parked > 0 || self.has_tasks;
        !self.looping && (awaited || !self.ticking)
    }

    fn disarm(&mut self) {
        if self.armed.take().is_some() {
            self.engine.ip.disarm();
        }
    }
}

pub(crate) fn nanoseconds(time: Duration) -> u64 {
    u64::try_from(time.as_nanos()).unwrap_or(u64::MAX)
}
