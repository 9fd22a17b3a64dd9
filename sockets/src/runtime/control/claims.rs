//! What the stack wants of the daemon, what it has been granted, and the request that comes next.
//!
//! A bind, a close and a restart of the daemon each only make the two differ. Nothing here waits or
//! does I/O, so a reply may take any time, and its caller may have given up by then.

use std::collections::{HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use socket2::Socket;
use usnet_channel::control::{MAX_RULES, Refusal, Request};
use usnet_packet::protocol;

use crate::engine::{Claim, Lease, Lessor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Standing {
    Absent,
    Active,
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
    /// The kernel socket that reserves a port, also while the daemon is away.
    proof: Option<Arc<Socket>>,
    /// Whether the daemon bound that socket, which this process could not do again.
    is_bound_by_daemon: bool,
    /// Whether its socket has closed, leaving only connections or queued datagrams.
    is_closed: bool,
    granted: Standing,
    progress: Progress,
    /// Whether a request that it shared was refused, so that it now goes alone.
    is_suspect: bool,
    /// Whether a refusal would be news: an earlier daemon granted it, and none has refused it since.
    was_granted: bool,
}

impl Held {
    fn wanted(&self) -> Standing {
        match self.lease.strong_count() {
            0 => Standing::Absent,
            _ => Standing::Active,
        }
    }

    fn may_share_request(&self, claim: Claim) -> bool {
        let has_all = self.proof.is_some() || self.wanted() == Standing::Absent;
        matches!(claim, Claim::Port(_)) && has_all && !self.is_suspect
    }
}

#[derive(Default)]
pub(super) struct Claims {
    held: HashMap<Claim, Held>,
    /// Claims that need a request, in the order in which they came to.
    queue: VecDeque<Claim>,
    /// The claims of the request that awaits its reply, and what it asks for them.
    asked: Option<(Vec<Claim>, Standing)>,
    has_refusals: bool,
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
        lessor: Arc<dyn Lessor>,
    ) -> Arc<Lease> {
        let held = self.held.entry(claim).or_insert_with(|| Held {
            lease: Weak::new(),
            proof: None,
            is_bound_by_daemon: false,
            is_closed: false,
            granted: Standing::Absent,
            progress: Progress::Settled,
            is_suspect: false,
            was_granted: false,
        });
        let existing = held.lease.upgrade();
        if proof.is_some() && (existing.is_none() || held.is_closed) {
            held.proof = proof;
            held.is_bound_by_daemon = false;
        }
        let lease = existing.unwrap_or_else(|| Arc::new(Lease { claim, lessor }));
        held.lease = Arc::downgrade(&lease);
        held.is_closed = false;
        self.review(claim);
        lease
    }

    /// Takes note that the socket of `claim` has closed.
    pub(super) fn close(&mut self, claim: Claim) {
        let (Claim::Port(rule), Some(held)) = (claim, self.held.get_mut(&claim)) else {
            return;
        };
        held.is_closed = true;
        // The next socket must be able to bind, which a TCP proof that no longer listens allows.
        if rule.protocol == protocol::UDP && !held.is_bound_by_daemon {
            held.proof = None;
        }
        self.review(claim);
    }

    /// Takes note that the socket of `claim` could not be made after all.
    pub(super) fn abandon(&mut self, claim: Claim) {
        if let Some(held) = self.held.get_mut(&claim) {
            held.proof = None;
        }
        self.close(claim);
    }

    /// Queues `claim` if it is not as it should be, and forgets it if nothing is left of it.
    pub(super) fn review(&mut self, claim: Claim) {
        let Some(held) = self.held.get_mut(&claim) else {
            return;
        };
        match (held.wanted(), held.granted) {
            _ if held.progress == Progress::Pending => {}
            (Standing::Absent, Standing::Absent) => drop(self.held.remove(&claim)),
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
        self.held.get(&claim)?.proof.clone()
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
        let wanted = self.held[&first].wanted();
        let mut batch = vec![first];
        while batch.len() < MAX_RULES
            && self.held[&first].may_share_request(first)
            && let Some(&next) = self.queue.front()
            && let held = &self.held[&next]
            && (held.wanted(), held.granted) == (wanted, self.held[&first].granted)
            && held.may_share_request(next)
        {
            batch.extend(self.queue.pop_front());
        }
        let rules = (batch.iter()).filter_map(|claim| match claim {
            Claim::Port(rule) => Some(*rule),
            Claim::Group(_) => None,
        });
        let rules = rules.collect();
        let mut proofs = Vec::new();
        let request = match (first, wanted) {
            (Claim::Group(group), Standing::Absent) => Request::Leave { group },
            (Claim::Group(group), _) => Request::Join { group },
            (Claim::Port(_), Standing::Absent) => Request::Release { rules },
            (Claim::Port(_), Standing::Active) => {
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
            if held.wanted() != held.granted {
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
                Err(_) if asked != Standing::Active => held.granted = asked,
                Err(_) if batch.len() > 1 => held.is_suspect = true,
                Err(refusal) if held.wanted() == asked => {
                    if std::mem::take(&mut held.was_granted) {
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
                        held.proof = Some(Arc::new(socket.into()));
                        held.is_bound_by_daemon = true;
                    }
                }
            }
            self.review(claim);
        }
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
            held.was_granted |= held.granted != Standing::Absent;
            held.granted = Standing::Absent;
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
        self.held
            .retain(|_, held| held.wanted() != Standing::Absent);
        self.queue.retain(|claim| self.held.contains_key(claim));
    }
}
