//! What sockets ask of the daemon.
//!
//! A caller enters what it wants in [`claims`], and waits for as long as it cares to while the
//! [`session`] brings the daemon in line. What no caller waits for is [`upkeep`].

mod claims;
mod handover;
mod session;
mod upkeep;

use std::net::IpAddr;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use rustix::io::Errno;
use socket2::Socket;
use usnet_channel::control::{self, Code, Request, Rule};
use usnet_packet::protocol;
use usnet_tcp::ListenerId;

pub(super) use session::Control;
pub(super) use upkeep::Upkeep;

use super::{Runtime, State};
use crate::engine::{Claim, Lease};
use crate::error::Error;
use session::{CLOSE_PATIENCE, Change};

/// How long a call with no timeout of its own waits for the daemon.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
/// How long a closed socket's datagrams can wait for a neighbour, with a second to spare.
const LINGER_PATIENCE: Duration = Duration::from_secs(4);
/// A caller that waits for a slow daemon holds the lock for this long, and leaves it for as long.
const SLICE: Duration = Duration::from_millis(5);

/// Why a port or group was not had.
pub(crate) enum ClaimError {
    Daemon(control::Error),
    TimedOut,
}

impl ClaimError {
    pub(crate) fn is_refusal(&self, code: Code) -> bool {
        matches!(self, Self::Daemon(control::Error::Refused(refusal)) if refusal.code == code)
    }
}

impl From<ClaimError> for io::Error {
    fn from(error: ClaimError) -> Self {
        match error {
            ClaimError::Daemon(error) => error.into(),
            ClaimError::TimedOut => Error::DaemonSilent.into(),
        }
    }
}

impl Runtime {
    /// Reaches the daemon, unless that is done or the stack has a device instead.
    pub(crate) fn attach(&self) -> Result<(), control::Error> {
        let mut control = self.lock_control();
        let result = control.attach(self);
        self.unlock_control(control);
        result
    }

    /// Whether the kernel's sockets are of another network namespace than the daemon's.
    pub(crate) fn is_in_container(&self) -> bool {
        self.lock_control().is_in_container
    }

    /// Claims ports that kernel sockets reserve, or groups, and returns the leases of those that
    /// are granted. It fails if none is.
    pub(crate) fn claim(
        &self,
        wanted: Vec<(Claim, Option<Arc<Socket>>)>,
        patience: Duration,
    ) -> Result<Vec<Arc<Lease>>, ClaimError> {
        let deadline = self.clock().saturating_add(patience);
        self.attach().map_err(ClaimError::Daemon)?;
        let mut control = self.lock_control();
        let mut leases: Vec<_> = (wanted.into_iter())
            .map(|(claim, proof)| control.claims.hold(claim, proof, self.upkeep.clone()))
            .collect();
        // Closing then needs no memory.
        self.upkeep.returned().reserve(control.claims.len());
        let mut control = self.await_outcomes(control, leases.iter().map(|it| it.claim), deadline);
        let mut failure = ClaimError::TimedOut;
        leases.retain(|lease| {
            failure = match control.claims.outcome(lease.claim) {
                Some(Ok(())) => return true,
                Some(Err(refusal)) => ClaimError::Daemon(refusal.into()),
                None if control.is_attached() => ClaimError::TimedOut,
                None => ClaimError::Daemon(control::Error::Gone),
            };
            control.claims.abandon(lease.claim);
            false
        });
        control.exchange(self);
        self.unlock_control(control);
        if leases.is_empty() {
            Err(failure)
        } else {
            Ok(leases)
        }
    }

    /// Asks for a multicast group's datagrams.
    pub(crate) fn join(&self, link: u8, group: IpAddr) -> io::Result<Option<Arc<Lease>>> {
        Ok(self
            .claim(vec![(Claim::Group(link, group), None)], PATIENCE)?
            .pop())
    }

    /// Claims the port of one socket.
    pub(crate) fn claim_port(
        &self,
        rule: Rule,
        proof: Option<Arc<Socket>>,
    ) -> Result<Option<Arc<Lease>>, ClaimError> {
        Ok(self
            .claim(vec![(Claim::Port(rule), proof)], PATIENCE)?
            .pop())
    }

    /// Waits for whatever may keep the kernel's port taken after its socket has gone: our own last
    /// datagrams, or the daemon, which holds the sockets of a process until it has seen its end.
    pub(crate) fn await_port(&self, protocol: u8, port: u16) {
        let deadline = self.clock() + LINGER_PATIENCE;
        loop {
            let mut control = self.lock_control();
            let round_trip = Request::Release { rules: Vec::new() };
            let is_answered = control.ask(self, round_trip, None) == Some(true);
            let is_lingering = protocol == protocol::UDP && control.claims.is_lingering(port);
            self.unlock_control(control);
            if !is_answered || !is_lingering || self.clock() >= deadline {
                return;
            }
            thread::sleep(SLICE);
            self.update(|_| ());
        }
    }

    /// Takes the socket of `slot` off a listener. If it was the last, and another process accepts on
    /// the same port, that process gets the queue.
    pub(crate) fn close_listener(&self, id: ListenerId, slot: usize, lease: Option<&Lease>) {
        let mut control = lease.map(|_| self.lock_control());
        let mut state = self.lock_now();
        if let (Some(control), Some(lease)) = (&mut control, lease) {
            if state.engine.is_last_socket(id) {
                control.hand_over(self, &mut state.engine, (id, lease.claim));
            }
            self.apply_changes(control, &mut state);
        }
        drop(control);
        state.engine.stop_listening(id, slot);
        self.finish(state, false);
    }

    /// The lease of `rule`, if an open socket has it.
    pub(crate) fn open_lease(&self, rule: Rule) -> Option<Arc<Lease>> {
        self.lock_control().claims.open_lease(rule)
    }

    /// Claims a port that this process may not bind, on the strength of a grant.
    pub(crate) fn claim_granted(&self, rule: Rule) -> io::Result<(Arc<Socket>, Arc<Lease>)> {
        if self.open_lease(rule).is_some() {
            return Err(Errno::ADDRINUSE.into());
        }
        let lease = self.claim_port(rule, None)?;
        let socket = (lease.as_ref()).and_then(|it| self.lock_control().claims.proof(it.claim));
        Ok(socket.zip(lease).ok_or(Errno::MFILE)?)
    }

    /// Drops the lease of a socket that has closed, and waits briefly for the daemon to take note,
    /// so that another process can have the port at once.
    pub(crate) fn close_port(&self, lease: Arc<Lease>, kernel: &Arc<Socket>) {
        let claim = lease.claim;
        let mut control = self.lock_control();
        control.claims.close(claim, kernel);
        drop(lease);
        let since = control.silent_since().unwrap_or_else(|| self.clock());
        let control = self.await_outcomes(control, [claim].into_iter(), since + CLOSE_PATIENCE);
        self.unlock_control(control);
    }

    /// Has the upkeep, which also retires source ports, done by `at`.
    pub(crate) fn schedule_upkeep(&self, at: Duration) {
        self.upkeep.schedule(at);
    }

    /// Returns once the daemon has answered for all of `claims`, has gone, or is late.
    fn await_outcomes<'a>(
        &'a self,
        mut control: MutexGuard<'a, Control>,
        claims: impl Iterator<Item = Claim> + Clone,
        deadline: Duration,
    ) -> MutexGuard<'a, Control> {
        // The engine must know that a port can be joined before the daemon does.
        control.follow_joinable_ports();
        self.unlock_control(control);
        control = self.lock_control();
        loop {
            control.exchange(self);
            let is_answered = |claim| control.claims.outcome(claim).is_some();
            if claims.clone().all(is_answered) || !control.is_attached() || self.clock() >= deadline
            {
                return control;
            }
            if !control.await_message(SLICE) {
                self.unlock_control(control);
                thread::sleep(SLICE);
                control = self.lock_control();
            }
        }
    }

    pub(super) fn do_upkeep(&self, mut control: MutexGuard<'_, Control>) {
        self.upkeep.cancel();
        let mut state = self.lock();
        let next_expiry = state.engine.source_ports.expire(self.clock());
        let strays = state.engine.take_strays();
        control.take_questions(&mut state.engine);
        drop(state);
        control.maintain(self);
        if !strays.is_empty() {
            control.changes.push(Change::Strays(strays));
        }
        if let Some(at) = next_expiry {
            self.upkeep.schedule(at);
        }
        self.unlock_control(control);
    }

    pub(super) fn lock_control(&self) -> MutexGuard<'_, Control> {
        self.control.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the engine its news. Those whom that wakes may use sockets, so no lock is held then.
    fn unlock_control(&self, mut control: MutexGuard<'_, Control>) {
        if !control.changes.is_empty() {
            let mut state = self.lock_now();
            self.apply_changes(&mut control, &mut state);
            drop(control);
            self.finish(state, false);
        }
    }

    pub(super) fn apply_changes(&self, control: &mut Control, state: &mut State) {
        for change in control.changes.drain(..) {
            if matches!(change, Change::Attached(..) | Change::Detached) {
                let (driver, io) = self.driver(state);
                driver.replace_channel(io);
            }
            match change {
                Change::Attached(channel, bulletin) => {
                    state.engine.plug(*channel, None);
                    if let Some(bulletin) = bulletin {
                        state.engine.ip.follow_kernel(bulletin);
                    }
                }
                Change::Answers(answers) => state.engine.hear(answers),
                Change::Detached => {
                    if let Some(channel) = state.engine.unplug() {
                        self.bell.remove(channel);
                    }
                }
                Change::Routes(routes) => state.engine.set_routes(routes),
                Change::Shared(port, is_shared) => state.engine.set_port_shared(port, is_shared),
                Change::Joinable(port, is_it) => state.engine.set_port_joinable(port, is_it),
                Change::Strays(strays) => state.engine.answer_strays(strays),
                Change::HandedOver(connections) => handover::import(&mut state.engine, connections),
            }
        }
    }
}
