//! Who drives a stack while no call is at work on it.
//!
//! At any moment that right is with one party, the first of these that exists:
//!
//! 1. the *leader*: a blocked caller or a sleeping event loop, which holds the [`Lead`];
//! 2. an event loop, which has promised to take another turn: soon if it is in a batch, and
//!    otherwise when the doorbell rings;
//! 3. the background thread.
//!
//! [`Driver`] passes the right on so that no frame and no timer goes unattended, and so that a busy
//! stack makes no system call. It lives under the stack's lock and acts only through [`Io`].
//! `tests/loom.rs` runs this file under the interleavings of its threads.

use std::task::Waker;
use std::time::Duration;

/// How many calls of an event loop share one transmission.
const BATCH: u32 = 64;

/// What the doorbell must ring for. Each takes in the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Awaited {
    FramesButAcks,
    Frames,
    FramesOrRoom,
}

/// The engine, its doorbell and the threads that sleep, as the driver sees them.
pub(super) trait Io {
    /// Handles the frames that have come.
    fn receive(&mut self);
    /// Runs the timers, and sends.
    fn transmit(&mut self);
    /// When the next timer is due.
    fn deadline(&self) -> Duration;
    fn awaited(&self) -> Awaited;
    /// Asks for one ring. Returns false if there is work already.
    fn arm(&mut self) -> bool;
    /// Withdraws that request.
    fn disarm(&mut self);
    /// Takes the ring that is pending, which the leader then no longer hears.
    fn take_ring(&mut self);
    /// Sets whether a ring wakes the background thread.
    fn set_background_listens(&mut self, listens: bool);
    fn wake_leader(&mut self);
    fn wake_background(&mut self);
}

/// The right to spin and to sleep on the doorbell. A stack has one.
#[must_use = "give it back with `Driver::resign`"]
pub(super) struct Lead(());

#[derive(Clone, Copy, PartialEq, Eq)]
enum Leader {
    /// The doorbell may be `armed` for the background thread.
    Nobody {
        armed: Option<Awaited>,
    },
    /// It looks at the channel again before it sleeps, so the doorbell is not armed.
    Awake,
    Asleep {
        until: Duration,
        armed: Awaited,
    },
    /// It has been told to wake, and has yet to take the lock.
    Interrupted,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Background {
    /// The stack has no such thread, or has stopped it.
    Absent,
    Asleep {
        until: Duration,
    },
    /// Calls keep coming, and the thread checks at every tick that they still do.
    Ticking,
    /// The same, behind an event loop that has made `calls` since its last transmission.
    BehindLoop {
        calls: u32,
    },
}

/// How long the background thread sleeps, unless it is woken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pause {
    /// Until no call has come for a tick.
    Tick,
    Until(Duration),
}

pub(super) struct Driver {
    leader: Leader,
    background: Background,
    /// Whether a ring wakes the background thread. A change costs a system call, so it is put off.
    background_listens: bool,
    /// Until when an event loop has promised to hear the doorbell. The background thread is then
    /// spared it, and only checks at that time whether the promise has been renewed.
    promise: Option<Duration>,
    /// Threads that are parked until their own socket is ready.
    followers: usize,
    /// Whether anything has ever waited outside a call. Such waiters do not say when they stop.
    has_tasks: bool,
    /// Whether one of them has no loop that hears the doorbell for it.
    has_deaf_tasks: bool,
    /// Those who must be woken to lead, because there is no background thread to stand in.
    successors: Vec<Waker>,
}

/// Socket calls.
impl Driver {
    pub(super) fn new(has_background: bool) -> Self {
        let until = Duration::MAX;
        Self {
            leader: Leader::Nobody { armed: None },
            background: match has_background {
                true => Background::Asleep { until },
                false => Background::Absent,
            },
            background_listens: has_background,
            promise: None,
            followers: 0,
            has_tasks: false,
            has_deaf_tasks: false,
            successors: Vec::new(),
        }
    }

    /// Makes sure that some thread attends to the next frame and the next timer. A thread that has
    /// changed the engine or resigned calls this before unlocking, unless it is about to lead.
    #[inline]
    pub(super) fn ensure_attended(&mut self, mut io: impl Io) {
        match (self.leader, self.background) {
            (Leader::Asleep { until, armed }, _) => {
                if armed < io.awaited() || io.deadline() < until {
                    self.interrupt_leader(&mut io);
                }
            }
            (Leader::Nobody { .. }, Background::Asleep { until }) => {
                if !self.arm_for_background(&mut io) || io.deadline() < until {
                    self.rouse_background(&mut io);
                }
            }
            (Leader::Nobody { .. }, Background::Ticking) => {
                if self.has_waiters() && !self.arm_for_background(&mut io) {
                    io.wake_background();
                }
            }
            (Leader::Nobody { .. }, Background::BehindLoop { .. } | Background::Absent)
            | (Leader::Awake | Leader::Interrupted, _) => {}
        }
    }

    /// Takes note of a waiter that is in no call, and so can never lead.
    pub(super) fn add_task(&mut self) {
        self.has_tasks = true;
    }

    /// The same, for a waiter whom another loop's promise does not help.
    pub(super) fn add_deaf_task(&mut self) {
        self.has_tasks = true;
        self.has_deaf_tasks = true;
    }

    /// Takes note of a new channel, whose doorbell is not armed.
    pub(super) fn replace_channel(&mut self, mut io: impl Io) {
        match &mut self.leader {
            Leader::Nobody { armed } => *armed = None,
            Leader::Asleep { .. } => self.interrupt_leader(&mut io),
            Leader::Awake | Leader::Interrupted => {}
        }
    }

    fn has_waiters(&self) -> bool {
        self.followers > 0 || self.has_tasks
    }
}

/// Threads that wait.
impl Driver {
    /// Takes the lead, unless another thread has it.
    pub(super) fn try_lead(&mut self, mut io: impl Io) -> Option<Lead> {
        let Leader::Nobody { .. } = self.leader else {
            return None;
        };
        self.disarm_for_background(&mut io);
        self.leader = Leader::Awake;
        Some(Lead(()))
    }

    /// Prepares the leader to sleep on the doorbell. Returns false if there is work already.
    pub(super) fn fall_asleep(&mut self, _: &Lead, until: Duration, mut io: impl Io) -> bool {
        let armed = io.awaited();
        if !io.arm() {
            io.disarm();
            return false;
        }
        self.leader = Leader::Asleep { until, armed };
        self.set_background_listens(false, &mut io);
        true
    }

    /// Follows every sleep of the leader.
    pub(super) fn wake_up(&mut self, _: &Lead, mut io: impl Io) {
        self.leader = Leader::Awake;
        io.disarm();
    }

    pub(super) fn resign(&mut self, _: Lead) {
        self.leader = Leader::Nobody { armed: None };
    }

    /// Whether a pending ring is meant for the leader, so that nobody else may take it.
    pub(super) fn is_leader_asleep(&self) -> bool {
        matches!(self.leader, Leader::Asleep { .. } | Leader::Interrupted)
    }

    /// Prepares a thread that does not lead to sleep until `waker` is woken.
    pub(super) fn follow(&mut self, waker: &Waker, io: impl Io) {
        let is_known = |successor: &Waker| successor.will_wake(waker);
        if self.background == Background::Absent && !self.successors.iter().any(is_known) {
            self.successors.push(waker.clone());
        }
        self.followers += 1;
        self.ensure_attended(io);
    }

    /// Follows every sleep of such a thread.
    pub(super) fn stop_following(&mut self) {
        self.followers -= 1;
    }

    pub(super) fn has_followers(&self) -> bool {
        self.followers > 0
    }

    /// Ends a thread's wait. If another must now lead, this adds the candidates to `woken`.
    pub(super) fn stop_waiting(&mut self, woken: &mut Vec<Waker>) {
        if let Leader::Nobody { .. } = self.leader {
            woken.append(&mut self.successors);
        }
    }

    fn interrupt_leader(&mut self, io: &mut impl Io) {
        self.leader = Leader::Interrupted;
        io.wake_leader();
    }
}

/// Event loops.
impl Driver {
    /// Begins a turn of a loop, with its `promise` if it can hear the doorbell. Either takes a
    /// background thread, in case the loop stalls: a `batch` one that ticks, which only dense
    /// traffic is worth.
    pub(super) fn begin_turn(&mut self, promise: Option<Duration>, batch: bool, mut io: impl Io) {
        self.disarm_for_background(&mut io);
        if self.background == Background::Absent {
            return;
        }
        self.promise = self.promise.max(promise);
        match (self.background, batch) {
            (Background::Asleep { until }, false) if Some(until) <= self.promise => {}
            (_, false) => self.rouse_background(&mut io),
            (before, true) => {
                self.background = Background::BehindLoop { calls: 0 };
                if let Background::Asleep { .. } = before {
                    io.wake_background();
                }
            }
        }
    }

    /// Whether a call that does not wait may leave receiving and sending to the loop's next turn.
    pub(super) fn is_batching(&self) -> bool {
        matches!(self.background, Background::BehindLoop { .. })
    }

    /// Counts a call of a batch. Returns whether the batch must be sent now.
    pub(super) fn fill_batch(&mut self) -> bool {
        let Background::BehindLoop { calls } = &mut self.background else {
            return true;
        };
        *calls = (*calls + 1) % BATCH;
        *calls == 0
    }

    /// Withdraws the loop's promise of another turn. A ring that the loop has ignored as stale may
    /// have used up the request for one, so that is made anew.
    pub(super) fn end_turns(&mut self, mut io: impl Io) {
        self.disarm_for_background(&mut io);
        self.has_tasks = true;
        if self.is_batching() {
            self.background = Background::Ticking;
        }
    }
}

/// The background thread.
impl Driver {
    /// Does what the callers have left undone, after a sleep in which the doorbell `rang` or not.
    /// Returns the next sleep, or none if the thread is to end.
    pub(super) fn stand_in(
        &mut self,
        now: Duration,
        rang: bool,
        calls_continue: bool,
        mut io: impl Io,
    ) -> Option<Pause> {
        if self.background == Background::Absent {
            return None;
        }
        if rang && !self.is_leader_asleep() {
            io.take_ring();
            self.disarm_for_background(&mut io);
        }
        let is_leaderless = matches!(self.leader, Leader::Nobody { .. });
        if is_leaderless {
            io.receive();
        }
        // Under a leader too, since an event loop may have left a batch behind.
        io.transmit();
        self.promise.take_if(|until| *until <= now);
        let until = match (self.promise, is_leaderless) {
            (Some(promise), _) => promise.min(io.deadline()),
            (None, true) => io.deadline(),
            (None, false) => Duration::MAX,
        };
        let is_spared =
            self.promise.is_some() && matches!(self.background, Background::Asleep { .. });
        let (next, pause, needs_doorbell) = match (calls_continue && !is_spared, self.background) {
            (false, _) => (Background::Asleep { until }, Pause::Until(until), true),
            (true, batch @ Background::BehindLoop { .. }) => (batch, Pause::Tick, false),
            (true, _) => (Background::Ticking, Pause::Tick, self.has_waiters()),
        };
        self.background = next;
        if is_leaderless && needs_doorbell {
            let is_armed = self.arm_for_background(&mut io);
            return Some(if is_armed {
                pause
            } else {
                Pause::Until(Duration::ZERO)
            });
        }
        if rang {
            self.set_background_listens(false, &mut io);
        }
        self.ensure_attended(io);
        Some(pause)
    }

    pub(super) fn stop_background(&mut self, mut io: impl Io) {
        self.background = Background::Absent;
        io.wake_background();
    }

    /// Has the background thread look at the stack now, and plan its sleep anew.
    fn rouse_background(&mut self, io: &mut impl Io) {
        let until = Duration::ZERO;
        self.background = match self.promise {
            Some(_) => Background::Asleep { until },
            None => Background::Ticking,
        };
        io.wake_background();
    }

    /// Has the doorbell wake the background thread, or the loop that has promised to hear it.
    /// Returns false if there is work already.
    fn arm_for_background(&mut self, io: &mut impl Io) -> bool {
        let wanted = Some(io.awaited());
        let is_armed = self.leader == Leader::Nobody { armed: wanted } || io.arm();
        let armed = wanted.filter(|_| is_armed);
        self.leader = Leader::Nobody { armed };
        let is_needed = self.promise.is_none() || self.followers > 0 || self.has_deaf_tasks;
        self.set_background_listens(is_needed, io);
        is_armed
    }

    fn disarm_for_background(&mut self, io: &mut impl Io) {
        if let Leader::Nobody { armed } = &mut self.leader
            && armed.take().is_some()
        {
            io.disarm();
        }
    }

    fn set_background_listens(&mut self, listens: bool, io: &mut impl Io) {
        if self.background_listens != listens {
            self.background_listens = listens;
            io.set_background_listens(listens);
        }
    }
}
