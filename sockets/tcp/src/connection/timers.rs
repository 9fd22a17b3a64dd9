//! When a connection retries, probes, rests and gives up. The limits are Linux's defaults.

use super::{Connection, Shared};
use crate::Error;
use crate::engine::Phase;
use crate::time::{MILLISECOND, Micros, NEVER, SECOND, micros};

const CONNECT_LIMIT: Micros = 127 * SECOND;
const HALF_OPEN_LIMIT: Micros = 63 * SECOND;
const RETRY_LIMIT: Micros = 924 * SECOND;
/// For a connection that its owner has closed.
const ORPHAN_RETRY_LIMIT: Micros = 102 * SECOND;
const FIN_WAIT_2_LIMIT: Micros = 60 * SECOND;
/// The silence after which a connection gives up its engine and buffer.
const REST_AFTER: Micros = 100 * MILLISECOND;

impl Connection {
    /// When [`Self::on_timer`] next has work.
    pub(crate) fn deadline(&self) -> Micros {
        let ack_at = match self.receiver.ack_at {
            // Already owed, and waiting only for the link.
            0 => NEVER,
            at => at,
        };
        let next = match &self.opening {
            Some(opening) => opening.resend_at,
            None => {
                (self.sender.deadline().min(ack_at)).min(self.keepalive_at().min(self.rest_at()))
            }
        };
        next.min(self.give_up_at())
    }

    /// Leaves no deadline at or before the present.
    pub(crate) fn on_timer(&mut self, shared: &mut Shared) {
        let now = shared.now;
        if self.give_up_at() <= now {
            return self.time_out(shared);
        }
        if let Some(opening) = &mut self.opening {
            if opening.resend_at <= now {
                (opening.is_due, opening.resend_at) = (true, NEVER);
            }
            return;
        }
        self.owes_probe |= self.sender.on_timer(now, &mut shared.counters);
        self.receiver.on_timer(now);
        if self.keepalive_at() <= now {
            self.keep_alive(shared);
        }
        if self.rest_at() <= now {
            self.receiver.shrink(&mut shared.host);
            self.sender.shrink();
            self.is_resting = true;
        }
    }

    fn time_out(&mut self, shared: &mut Shared) {
        let error = self.soft_error.unwrap_or(Error::TimedOut);
        match self.phase() {
            Phase::SynReceived => self.end(shared, Some(error)),
            Phase::FinWait2 if self.is_orphan => self.end(shared, None),
            _ => self.abort(shared, error),
        }
    }

    fn give_up_at(&self) -> Micros {
        let mut since = self.waiting_since;
        let limit = match (self.phase(), self.options.user_timeout) {
            _ if since == NEVER => return NEVER,
            (Phase::FinWait2, _) => FIN_WAIT_2_LIMIT,
            (Phase::SynReceived, _) => HALF_OPEN_LIMIT,
            (_, Some(limit)) if !limit.is_zero() => micros(limit),
            (Phase::SynSent, _) => CONNECT_LIMIT,
            _ if self.is_orphan => ORPHAN_RETRY_LIMIT,
            _ => {
                // A peer may keep its window closed for as long as it answers probes.
                if self.sender.window == 0 {
                    since = since.max(self.heard_at);
                }
                RETRY_LIMIT
            }
        };
        since + limit
    }

    /// Starts the clock that [`Self::give_up_at`] goes by, if there is something to wait for.
    pub(super) fn start_waiting(&mut self, now: Micros) {
        let is_lingering = self.is_orphan && self.phase() == Phase::FinWait2;
        if self.waiting_since == NEVER && (is_lingering || !self.sender.is_flushed()) {
            self.waiting_since = now;
        }
    }

    fn keepalive_at(&self) -> Micros {
        match self.options.keepalive {
            Some(keepalive) if self.sender.is_flushed() => match self.keepalives {
                0 => self.heard_at + micros(keepalive.idle).max(MILLISECOND),
                _ => self.keepalive_sent_at + micros(keepalive.interval).max(MILLISECOND),
            },
            _ => NEVER,
        }
    }

    fn keep_alive(&mut self, shared: &mut Shared) {
        let is_dead = match (self.options.user_timeout, self.options.keepalive) {
            _ if self.keepalives == 0 => false,
            (Some(limit), _) if !limit.is_zero() => shared.now >= self.heard_at + micros(limit),
            (_, keepalive) => keepalive.is_some_and(|k| self.keepalives >= k.probes),
        };
        if is_dead {
            self.time_out(shared);
        } else {
            self.keepalives = self.keepalives.saturating_add(1);
            (self.keepalive_sent_at, self.owes_probe) = (shared.now, true);
        }
    }

    fn rest_at(&self) -> Micros {
        match self.is_resting {
            true => NEVER,
            false => self.heard_at + REST_AFTER,
        }
    }
}
