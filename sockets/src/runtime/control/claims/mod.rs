//! What the stack wants of the daemon, what it has been granted, and the request that comes next.
//!
//! A bind, a close and a restart of the daemon each only make the two differ. Nothing here waits or
//! does I/O, so a reply may take any time, and its caller may have given up by then.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use socket2::Socket;
use usnet_channel::control::{MAX_RULES, Refusal, Request, Rule};
use usnet_packet::protocol;

use crate::engine::{Claim, Lease, LeaseIssuer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ClaimState {
    Absent,
    Active,
    /// A TCP port that takes no new connections.
    Draining,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Progress {
    Settled,
    /// It is in the queue, or in the request that awaits its reply.
    Pending,
    Refused(Refusal),
}

struct Held {
    lease: Weak<Lease>,
    /// The kernel sockets that reserve a port, also while the daemon is away. There are several only
    /// while listeners of this stack reuse it.
    proofs: Vec<Arc<Socket>>,
    reuse_port: bool,
    /// Whether its socket has closed, leaving only connections or queued datagrams.
    is_closed: bool,
    granted: ClaimState,
    progress: Progress,
    /// Whether a request that it shared was refused, so that it now goes alone.
    is_suspect: bool,
    /// Whether a refusal would be news: an earlier daemon granted it, and none has refused it since.
    was_granted: bool,
}

impl Held {
    fn wanted(&self, claim: Claim, can_share: bool) -> ClaimState {
        let is_tcp = matches!(claim, Claim::Port(rule) if rule.protocol == protocol::TCP);
        match self.lease.strong_count() {
            0 => ClaimState::Absent,
            _ if self.is_closed && is_tcp && can_share => ClaimState::Draining,
            _ => ClaimState::Active,
        }
    }

    fn may_share_request(&self, claim: Claim) -> bool {
        matches!(claim, Claim::Port(_)) && !self.proofs.is_empty() && !self.is_suspect
    }
}

#[derive(Default)]
pub(super) struct Claims {
    held: HashMap<Claim, Held>,
    /// Claims that need a request, in the order in which they came to.
    queue: VecDeque<Claim>,
    /// The claims of the request that awaits its reply, and what it asks for them.
    asked: Option<(Vec<Claim>, ClaimState)>,
    has_refusals: bool,
    /// Whether the daemon can share and drain ports.
    can_share: bool,
    /// Listeners beside which the daemon could put another process without a request of ours.
    joinable: HashSet<Rule>,
}

impl Claims {
    pub(super) fn len(&self) -> usize {
        self.held.len()
    }

    /// Wants `claim` for as long as the lease lasts. What is held already is shared.
    pub(super) fn hold(
        &mut self,
        claim: Claim,
        proof: Option<Arc<Socket>>,
        issuer: Arc<dyn LeaseIssuer>,
    ) -> Arc<Lease> {
        let (claim, reuse_port) = match claim {
            Claim::Port(rule) => (Claim::Port(rule.without_flags()), rule.reuse_port),
            Claim::Group(..) => (claim, false),
        };
        let held = self.held.entry(claim).or_insert_with(|| Held {
            lease: Weak::new(),
            proofs: Vec::new(),
            reuse_port,
            is_closed: false,
            granted: ClaimState::Absent,
            progress: Progress::Settled,
            is_suspect: false,
            was_granted: false,
        });
        let existing = held.lease.upgrade();
        // A socket that has stopped listening proves nothing. Without one the daemon binds anew.
        let is_replaced = proof.is_some() && (existing.is_none() || held.is_closed);
        if is_replaced || held.granted == ClaimState::Draining && held.is_closed {
            held.proofs.clear();
        }
        held.proofs.extend(proof);
        let lease = existing.unwrap_or_else(|| Arc::new(Lease { claim, issuer }));
        held.lease = Arc::downgrade(&lease);
        held.reuse_port = reuse_port;
        held.is_closed = false;
        self.review(claim);
        lease
    }

    /// Takes note that a socket of `claim`, whose kernel socket is `proof`, has closed.
    pub(super) fn close(&mut self, claim: Claim, proof: &Arc<Socket>) {
        match self.held.get_mut(&claim) {
            Some(held) if held.proofs.len() > 1 => held.proofs.retain(|it| !Arc::ptr_eq(it, proof)),
            _ => self.stop_accepting(claim),
        }
    }

    /// Takes note that only connections or queued datagrams are left of `claim`.
    pub(super) fn stop_accepting(&mut self, claim: Claim) {
        if let Some(held) = self.held.get_mut(&claim) {
            held.is_closed = true;
        }
        self.review(claim);
    }

    /// Undoes the last [`Self::hold`] of `claim`, whose lease is about to be dropped.
    pub(super) fn abandon(&mut self, claim: Claim) {
        if let Some(held) = self.held.get_mut(&claim) {
            held.proofs.pop();
            held.is_closed = held.proofs.is_empty();
        }
        self.review(claim);
    }

    /// The lease of `rule`, if an open socket has it.
    pub(super) fn open_lease(&self, rule: Rule) -> Option<Arc<Lease>> {
        let held = self.held.get(&Claim::Port(rule.without_flags()));
        held.filter(|held| !held.is_closed)?.lease.upgrade()
    }

    /// Whether a UDP socket that has closed still holds `port`, for its last datagrams.
    pub(super) fn is_lingering(&self, port: u16) -> bool {
        self.held.iter().any(|(claim, held)| {
            let is_it = |rule: &Rule| (rule.protocol, rule.port) == (protocol::UDP, Some(port));
            held.is_closed && matches!(claim, Claim::Port(rule) if is_it(rule))
        })
    }

    pub(super) fn joinable_ports(&self) -> HashSet<u16> {
        self.joinable.iter().filter_map(|rule| rule.port).collect()
    }

    /// Takes note of what a new daemon can do.
    pub(super) fn set_can_share(&mut self, can_share: bool) {
        self.can_share = can_share;
    }

    fn wanted(&self, claim: Claim) -> ClaimState {
        let held = self.held.get(&claim);
        held.map_or(ClaimState::Absent, |held| {
            held.wanted(claim, self.can_share)
        })
    }

    /// Queues `claim` if it is not as it should be, and forgets it if nothing is left of it.
    pub(super) fn review(&mut self, claim: Claim) {
        let Some(held) = self.held.get_mut(&claim) else {
            return;
        };
        let wanted = held.wanted(claim, self.can_share);
        if let Claim::Port(rule) = claim
            && rule.protocol == protocol::TCP
            && !rule.replies_only
        {
            let is_alone =
                !held.reuse_port && !held.is_closed && held.granted == ClaimState::Active;
            match wanted == ClaimState::Absent || is_alone {
                true => self.joinable.remove(&rule),
                false => self.joinable.insert(rule),
            };
        }
        match (wanted, held.granted) {
            _ if held.progress == Progress::Pending => {}
            (ClaimState::Absent, ClaimState::Absent) => drop(self.held.remove(&claim)),
            (wanted, granted) if wanted == granted => held.progress = Progress::Settled,
            _ => {
                held.progress = Progress::Pending;
                self.queue.push_back(claim);
            }
        }
    }

    /// How the last request about `claim` went, once it has been answered.
    pub(super) fn outcome(&self, claim: Claim) -> Option<Result<(), Refusal>> {
        match self.held.get(&claim).map(|held| &held.progress) {
            None | Some(Progress::Settled) => Some(Ok(())),
            Some(Progress::Pending) => None,
            Some(Progress::Refused(refusal)) => Some(Err(refusal.clone())),
        }
    }

    pub(super) fn proof(&self, claim: Claim) -> Option<Arc<Socket>> {
        self.held.get(&claim)?.proofs.last().cloned()
    }

    pub(super) fn is_settled(&self) -> bool {
        self.asked.is_none() && self.queue.is_empty()
    }

    /// The next request and its proofs, unless a reply is awaited. [`Self::answer`] must follow.
    pub(super) fn next_request(&mut self) -> Option<(Request, Vec<Arc<Socket>>)> {
        if self.asked.is_some() {
            return None;
        }
        let first = self.next_unsettled()?;
        let step = |claim: Claim| (self.held[&claim].granted, self.wanted(claim));
        let (granted, wanted) = step(first);
        let may_join = |claim: Claim| self.held[&claim].may_share_request(claim);
        let followers = (self.queue.iter().take(MAX_RULES - 1))
            .take_while(|&&next| may_join(first) && may_join(next) && step(next) == step(first))
            .count();
        let batch: Vec<_> = [first]
            .into_iter()
            .chain(self.queue.drain(..followers))
            .collect();
        let is_claim = wanted == ClaimState::Active || granted == ClaimState::Absent;
        let rules = (batch.iter()).filter_map(|claim| {
            let Claim::Port(mut rule) = *claim else {
                return None;
            };
            rule.reuse_port = is_claim && self.can_share && self.held[claim].reuse_port;
            rule.draining = is_claim && wanted == ClaimState::Draining;
            Some(rule)
        });
        let rules = rules.collect();
        let mut proofs = Vec::new();
        let request = match (first, wanted) {
            (Claim::Group(link, group), ClaimState::Absent) => Request::leave(link, group),
            (Claim::Group(link, group), _) => Request::join(link, group),
            (Claim::Port(_), ClaimState::Absent) => Request::Release { rules },
            (Claim::Port(_), ClaimState::Draining) if !is_claim => Request::Drain { rules },
            (Claim::Port(_), _) => {
                proofs.extend(batch.iter().filter_map(|&claim| self.proof(claim)));
                Request::Claim { rules }
            }
        };
        self.asked = Some((batch, wanted));
        Some((request, proofs))
    }

    /// Passes over claims that have come right again while they were queued.
    fn next_unsettled(&mut self) -> Option<Claim> {
        loop {
            let claim = self.queue.pop_front()?;
            let held = self.held.get_mut(&claim)?;
            if held.wanted(claim, self.can_share) != held.granted {
                return Some(claim);
            }
            held.progress = Progress::Settled;
            self.review(claim);
        }
    }

    /// Takes the reply to the last request: the sockets that the daemon has bound, or its refusal.
    pub(super) fn answer(&mut self, mut reply: Result<Vec<OwnedFd>, Refusal>) {
        let Some((batch, asked)) = self.asked.take() else {
            return;
        };
        for &claim in &batch {
            let Some(held) = self.held.get_mut(&claim) else {
                continue;
            };
            held.progress = Progress::Settled;
            match &mut reply {
                // Asking again to give something up would change nothing.
                Err(_) if asked != ClaimState::Active && held.granted != ClaimState::Absent => {
                    held.granted = asked;
                }
                Err(_) if batch.len() > 1 => held.is_suspect = true,
                Err(refusal) if held.wanted(claim, self.can_share) == asked => {
                    // A port that is draining is granted once its successor is back as well.
                    if std::mem::take(&mut held.was_granted) && asked == ClaimState::Active {
                        log::warn!("usnetd refuses a claim after its restart: {refusal}");
                    }
                    held.progress = Progress::Refused(refusal.clone());
                    self.has_refusals = true;
                    continue;
                }
                Err(_) => {}
                Ok(sockets) => {
                    held.granted = asked;
                    held.is_suspect = false;
                    if let Some(socket) = sockets.pop() {
                        held.proofs = vec![Arc::new(socket.into())];
                    }
                }
            }
            self.review(claim);
        }
    }

    /// Whether the awaited reply brings a socket that the daemon has bound.
    pub(super) fn awaits_socket(&self) -> bool {
        matches!(&self.asked, Some((batch, ClaimState::Active))
            if matches!(batch[0], Claim::Port(_)) && self.proof(batch[0]).is_none())
    }

    pub(super) fn has_refusals(&self) -> bool {
        self.has_refusals
    }

    /// Asks again for what was refused and is still wanted.
    pub(super) fn retry_refused(&mut self) {
        if std::mem::take(&mut self.has_refusals) {
            self.review_all();
        }
    }

    /// Takes note that the daemon has gone, and with it all that it granted.
    pub(super) fn forget_grants(&mut self) {
        self.asked = None;
        self.queue.clear();
        for held in self.held.values_mut() {
            held.was_granted |= held.granted != ClaimState::Absent;
            held.granted = ClaimState::Absent;
            held.progress = Progress::Settled;
        }
        self.review_all();
    }

    fn review_all(&mut self) {
        let claims: Vec<_> = self.held.keys().copied().collect();
        claims.into_iter().for_each(|claim| self.review(claim));
    }

    /// Forgets what nobody wants any more, while there is no daemon to tell.
    pub(super) fn forget_unwanted(&mut self) {
        self.held.retain(|_, held| held.lease.strong_count() > 0);
        self.queue.retain(|claim| self.held.contains_key(claim));
    }
}

#[cfg(test)]
mod tests;
