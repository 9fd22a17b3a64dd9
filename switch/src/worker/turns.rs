//! Whose turn it is, and when to sleep.
//!
//! A worker gives each port that has had frames lately a turn, round and round. A port that has
//! been quiet for a moment is armed and left alone until it signals, so a thousand idle services
//! cost nothing, and when every port is quiet the worker sleeps.

use std::time::Duration;

use mio::{Events, Token};
use usnet_channel::Spin;
use usnet_matcher::StackId;

use super::inlet::{InletId, Stop};
use super::{Attention, FIRST_CARD, Forwarder, Notice, Worker};

/// The most calls from other threads that one turn runs.
const CALLS_PER_TURN: usize = 8;
/// The most turns that stacks get within one such call.
const CATCH_UP_ROUNDS: usize = 4;
/// How long a worker that stays awake still looks at a quiet port.
const LINGER: Duration = Duration::from_micros(50);
/// How often a busy worker asks the kernel whether an armed port has signalled.
const SIGNAL_INTERVAL: Duration = Duration::from_micros(50);
/// When ports have only waited for room for this long, the worker naps between turns.
const NAP: Duration = Duration::from_millis(1);

/// What came of giving every active port its turn.
pub(super) enum Turn {
    Worked,
    /// Nothing moved, but something may without a signal.
    Watching,
    /// Every port is armed.
    Idle,
}

impl Worker {
    /// Forwards until [`stop`](Self::stop).
    pub(crate) fn run(mut self) {
        let mut spin = Spin::new(self.now());
        let mut events = Events::with_capacity(256);
        let (mut last_signals, mut worked_before) = (Duration::ZERO, false);
        while self.running {
            let now = self.now();
            // After two busy turns in a row more is likely to come, whatever spinning has earned.
            self.is_drowsy = !worked_before && !spin.goes_on(now);
            let turn = self.turn(now);
            let next_expiry = self.forwarder.matcher.expire(now);
            let waited = spin.waited(now);
            worked_before = matches!(turn, Turn::Worked) && waited.is_none();
            let wait = if let Turn::Worked = turn {
                if waited.is_some() {
                    spin.end_wait(now);
                    last_signals = now;
                }
                if now < last_signals + SIGNAL_INTERVAL {
                    continue;
                }
                Some(Duration::ZERO)
            } else {
                spin.begin_wait(now);
                match turn {
                    _ if self.busy_poll => Some(Duration::ZERO),
                    Turn::Idle => next_expiry.map(|due| due.saturating_sub(now)),
                    _ if waited.is_some_and(|wait| wait > NAP) => Some(NAP),
                    _ => {
                        std::thread::yield_now();
                        spin.yielded(now, self.now());
                        Some(Duration::ZERO)
                    }
                }
            };
            last_signals = now;
            self.take_signals(&mut events, wait);
        }
    }

    /// The time before which a port must have had its last frame to be armed in this turn.
    fn quiet_before(&self, now: Duration) -> Duration {
        match (self.busy_poll, self.is_drowsy) {
            (true, _) => Duration::ZERO,
            (false, true) => Duration::MAX,
            (false, false) => now.saturating_sub(LINGER),
        }
    }

    pub(super) fn turn(&mut self, now: Duration) -> Turn {
        self.forwarder.exits.now = now;
        let worked = self.run_calls() | self.serve_cards(now) | self.serve_stacks(now);
        let unfinished = self.forwarder.exits.outlets.flush() | self.repay_loans();
        if worked {
            Turn::Worked
        } else if unfinished || self.has_unarmed_port() || !self.forwarder.own_frames.is_empty() {
            Turn::Watching
        } else {
            Turn::Idle
        }
    }

    /// Makes active the ports that have signalled, waiting up to `wait` for the first.
    fn take_signals(&mut self, events: &mut Events, wait: Option<Duration>) {
        // It fails only when a signal handler has run.
        let _ = self.poll.poll(events, wait);
        for event in events.iter() {
            let now = self.now();
            let Token(number) = event.token();
            let Some(card) = number.checked_sub(FIRST_CARD) else {
                self.activate(InletId(number), now);
                continue;
            };
            if let Some(intake) = self.intakes.get_mut(card)
                && intake.attention == Attention::Armed
            {
                intake.attention = Attention::Active(now);
            }
        }
    }

    fn has_unarmed_port(&self) -> bool {
        let mut cards = self.intakes.iter();
        !self.queue.is_empty() || cards.any(|intake| intake.attention != Attention::Armed)
    }

    pub(super) fn activate(&mut self, id: InletId, now: Duration) {
        if let Some(inlet) = self.inlets.get_mut(id)
            && inlet.attention == Attention::Armed
        {
            inlet.attention = Attention::Active(now);
            self.queue.push(id);
        }
    }

    /// Takes a service's frames ahead of its doorbell, which a request on its control socket may
    /// have overtaken. Other services keep their turns.
    pub(crate) fn catch_up(&mut self, id: StackId) {
        let now = self.now();
        self.activate(InletId::service(id), now);
        for _ in 0..CATCH_UP_ROUNDS {
            if !self.serve_stacks(now) {
                return;
            }
        }
    }

    /// Returns to their services the pages that the card has read, and tells whether it has more.
    fn repay_loans(&mut self) -> bool {
        let Forwarder { loans, exits, .. } = &mut self.forwarder;
        if !loans.is_empty() {
            exits.outlets.wires.released(|tag| {
                if let Some(Some((id, loan))) = loans.try_remove(tag)
                    && let Some(Err(cause)) = self
                        .inlets
                        .get_mut(InletId::service(id))
                        .map(|inlet| inlet.repay(loan))
                {
                    self.notifier.tell(Notice::Failed(id, cause.to_string()));
                }
            });
        }
        !loans.is_empty()
    }

    fn run_calls(&mut self) -> bool {
        for count in 0..CALLS_PER_TURN {
            let Ok(call) = self.calls.try_recv() else {
                return count > 0;
            };
            call(self);
        }
        true
    }

    fn serve_cards(&mut self, now: Duration) -> bool {
        let (mut worked, quiet_before) = (false, self.quiet_before(now));
        for intake in &mut self.intakes {
            let Attention::Active(since) = intake.attention else {
                continue;
            };
            if intake.take_turn(&mut self.forwarder, &self.notifier) {
                intake.attention = Attention::Active(now);
                worked = true;
            } else if since < quiet_before && intake.arm() {
                intake.attention = Attention::Armed;
            }
        }
        if !self.forwarder.own_frames.is_empty() {
            self.forwarder.send_own();
        }
        worked
    }

    /// Gives each active stack a turn. Those that moved frames go to the back of the queue, so when
    /// the wire is full, whatever room opens goes to the stack that has waited longest.
    fn serve_stacks(&mut self, now: Duration) -> bool {
        let quiet_before = self.quiet_before(now);
        self.queue.retain(|&id| {
            let Some(inlet) = self.inlets.get_mut(id) else {
                return false;
            };
            let (moved, stop) = inlet.take_turn(&mut self.forwarder);
            if let Stop::WantsPool = stop {
                self.notifier.tell(Notice::WantsPool(inlet.stack()));
            }
            let quiet = matches!(inlet.attention, Attention::Active(since) if since < quiet_before);
            let notice = match stop {
                Stop::Failed(cause) => Notice::Failed(inlet.stack(), cause),
                _ if moved => {
                    inlet.attention = Attention::Active(now);
                    self.served.push(id);
                    return false;
                }
                Stop::Empty if quiet && inlet.arm() => {
                    inlet.attention = Attention::Armed;
                    return false;
                }
                Stop::Empty | Stop::Later | Stop::WantsPool => return true,
            };
            inlet.attention = Attention::Paused;
            self.notifier.tell(notice);
            false
        });
        let worked = !self.served.is_empty();
        self.queue.append(&mut self.served);
        worked
    }
}
