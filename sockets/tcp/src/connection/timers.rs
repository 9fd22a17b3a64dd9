//! When a connection retries, probes, idles and gives up. The limits are Linux's defaults.

use super::{Connection, Shared};
use crate::receiver::DUE;
use crate::time::{MILLISECOND, Micros, NEVER, SECOND, micros};
use crate::{Error, TcpState};

const CONNECT_LIMIT: Micros = 127 * SECOND;
const HALF_OPEN_LIMIT: Micros = 63 * SECOND;
const RETRY_LIMIT: Micros = 924 * SECOND;
/// For a connection that its owner has closed.
const ORPHAN_RETRY_LIMIT: Micros = 102 * SECOND;
const FIN_WAIT_2_LIMIT: Micros = 60 * SECOND;
/// The silence after which a connection frees the memory that only a busy one needs.
const IDLE_AFTER: Micros = 100 * MILLISECOND;
/// Connections become idle only this often, so that many share one wake-up.
const IDLE_STEP: Micros = 1 << 16;

impl Connection {
    /// When [`Self::on_timer`] next has work.
    pub(crate) fn deadline(&self) -> Micros {
        let ack_at = match self.receiver.ack_at {
            DUE => NEVER,
            at => at,
        };
        let next = match &self.opening {
            Some(opening) => opening.resend_at,
            None => {
                (self.sender.deadline().min(ack_at)).min(self.keepalive_at().min(self.idle_at()))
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
                opening.is_due = true;
                opening.resend_at = NEVER;
            }
            return;
        }
        self.owes_probe |= self.sender.on_timer(now, &mut shared.counters);
        self.receiver.on_timer(now);
        if self.keepalive_at() <= now {
            self.keep_alive(shared);
        }
        if self.idle_at() <= now {
            self.receiver.shrink();
            self.sender.shrink();
            self.is_idle = true;
        }
    }

    fn time_out(&mut self, shared: &mut Shared) {
        let error = self.soft_error.unwrap_or(Error::TimedOut);
        match self.state {
            TcpState::SynReceived => self.end(shared, Some(error)),
            TcpState::FinWait2 if self.is_orphan() => self.end(shared, None),
            _ => self.abort(shared, error),
        }
    }

    fn give_up_at(&self) -> Micros {
        let since = self.waiting_since;
        let limit = match (self.state, self.options.user_timeout()) {
            _ if since == NEVER => return NEVER,
            (TcpState::FinWait2, _) => FIN_WAIT_2_LIMIT,
            (TcpState::SynReceived, _) => HALF_OPEN_LIMIT,
            (_, Some(limit)) if !limit.is_zero() => micros(limit),
            (TcpState::SynSent, _) => CONNECT_LIMIT,
            _ if self.is_orphan() => ORPHAN_RETRY_LIMIT,
            _ => RETRY_LIMIT,
        };
        since + limit
    }

    /// Whether the peer may keep its window closed for as long as it answers probes (RFC 9293,
    /// 3.8.6.1). It may not once the owner has left, or has set a limit (RFC 6429, 4).
    pub(super) fn waits_on_closed_window(&self) -> bool {
        !self.is_orphan()
            && self
                .options
                .user_timeout()
                .is_none_or(|limit| limit.is_zero())
    }

    /// Starts the clock that [`Self::give_up_at`] goes by, if there is something to wait for.
    pub(super) fn start_waiting(&mut self, now: Micros) {
        let is_lingering = self.is_orphan() && self.state == TcpState::FinWait2;
        if self.waiting_since == NEVER && (is_lingering || !self.sender.is_flushed()) {
            self.waiting_since = now;
        }
    }

    fn keepalive_at(&self) -> Micros {
        match self.options.keepalive() {
            Some(keepalive) if self.sender.is_flushed() => match self.keepalives {
                0 => self.heard_at + micros(keepalive.idle).max(MILLISECOND),
                _ => self.keepalive_sent_at + micros(keepalive.interval).max(MILLISECOND),
            },
            _ => NEVER,
        }
    }

    fn keep_alive(&mut self, shared: &mut Shared) {
        let is_dead = match (self.options.user_timeout(), self.options.keepalive()) {
            _ if self.keepalives == 0 => false,
            (Some(limit), _) if !limit.is_zero() => shared.now >= self.heard_at + micros(limit),
            (_, keepalive) => keepalive.is_some_and(|k| self.keepalives >= k.probes),
        };
        if is_dead {
            self.time_out(shared);
        } else {
            self.keepalives = self.keepalives.saturating_add(1);
            self.keepalive_sent_at = shared.now;
            self.owes_probe = true;
        }
    }

    fn idle_at(&self) -> Micros {
        match self.is_idle {
            true => NEVER,
            false => (self.heard_at + IDLE_AFTER) | (IDLE_STEP - 1),
        }
    }
}
