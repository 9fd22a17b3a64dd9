//! The matcher itself, and the calls that show it frames.

use std::collections::HashMap;
use std::time::Duration;

use byteorder::{ByteOrder, LE};
use usnet_packet::{Offload, Reassembler};

use crate::address::Address;
use crate::config::Limits;
use crate::proto::closed::RateLimit;
use crate::proto::dhcp::Transactions;
use crate::route::{Outbox, Plan};
use crate::tables::{Addresses, Flows, Keyed, Rules, Stacks};
use crate::verdict::Origin;
use crate::{Config, DropReason, StackId, Ticket, Verdict};

/// How much of a stack's frame decides ordinary TCP and UDP: the longest headers take 114 bytes.
pub const HEAD_LEN: usize = 128;

/// The memory for fragments from the wire, and as much again for those from stacks.
const FRAGMENT_MEMORY: usize = 4 << 20;

/// Decides where frames go. `now` is always the time since one fixed moment, and never goes back.
pub struct Matcher {
    pub(crate) config: Config,
    /// The MAC address, to compare with the start of a frame in one step.
    pub(crate) mac_word: u64,
    pub(crate) limits: Limits,
    pub(crate) addresses: Addresses,
    pub(crate) stacks: Stacks,
    pub(crate) rules: Rules,
    pub(crate) flows: Flows,
    /// The stacks that have joined each multicast group, or the broadcast address.
    pub(crate) members: HashMap<Address, Vec<StackId>>,
    /// Kept apart, so that a flood from the wire cannot keep a stack from sending.
    pub(crate) arriving_fragments: Reassembler,
    pub(crate) departing_fragments: Reassembler,
    pub(crate) dhcp: Transactions,
    pub(crate) refusals: RateLimit,
    pub(crate) outbox: Outbox,
    /// The time of the frame in hand.
    pub(crate) now: Duration,
    next_expiry: Option<Duration>,
}

/// Flows keep time in whole seconds, which last for 136 years.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "see above")]
pub(crate) fn seconds(time: Duration) -> u32 {
    time.as_secs() as u32
}

impl Matcher {
    /// A matcher that knows only the kernel, and no address.
    pub fn new(config: Config) -> Self {
        let keyed = Keyed::new(config.secret);
        Self {
            config,
            mac_word: LE::read_u48(&config.mac),
            limits: Limits::new(config.quotas),
            addresses: Addresses::new(),
            stacks: Stacks::new(config.kernel),
            rules: Rules::new(keyed),
            flows: Flows::new(keyed),
            members: HashMap::new(),
            arriving_fragments: Reassembler::new(FRAGMENT_MEMORY),
            departing_fragments: Reassembler::new(FRAGMENT_MEMORY),
            dhcp: Transactions::default(),
            refusals: RateLimit::default(),
            outbox: Outbox::new(keyed),
            now: Duration::ZERO,
            next_expiry: None,
        }
    }

    /// Judges a frame from the wire.
    #[inline(always)]
    pub fn handle_wire<'a>(
        &'a mut self,
        frame: &'a [u8],
        offload: Offload,
        now: Duration,
    ) -> Verdict<'a> {
        self.handle_arrival(frame, offload, Ticket::new(Origin::Wire), now)
    }

    /// Judges a frame of `len` bytes that a stack of this worker sends.
    ///
    /// `head` is a private copy of its first [`HEAD_LEN`] bytes, or of all of it. MAC addresses and
    /// checksums may be corrected there, so it is this copy that must be sent on.
    #[inline]
    pub fn handle_stack<'a>(
        &'a mut self,
        from: StackId,
        head: &'a mut [u8],
        len: usize,
        offload: Offload,
        now: Duration,
    ) -> Verdict<'a> {
        match self.shortcut_out(from, head, len, offload, now) {
            Some(verdict) => verdict,
            None => self.judge_departure(from, head, len, offload, now),
        }
    }

    /// Judges a whole frame that another worker has handed over for the stack `to`.
    pub fn handle_handover<'a>(
        &'a mut self,
        to: StackId,
        ticket: Ticket,
        frame: &'a [u8],
        offload: Offload,
        now: Duration,
    ) -> Verdict<'a> {
        if !ticket.settled {
            return self.handle_arrival(frame, offload, ticket, now);
        }
        let outcome = DropReason::StackGone
            .unless(self.stacks.is_here(to))
            .map(|()| self.outbox.deliver(Plan::given(frame.len(), offload), [to]));
        self.outbox.verdict(outcome, frame, self.config.mtu)
    }

    /// Frees some of what has expired, and returns when there will be more to do.
    ///
    /// Call it on every turn: the work is bounded, and none until it is due.
    #[inline]
    pub fn expire(&mut self, now: Duration) -> Option<Duration> {
        if self.next_expiry.is_some_and(|due| due <= now) {
            self.next_expiry = self.sweep(now).map(|wait| now + wait);
        }
        self.next_expiry
    }

    fn sweep(&mut self, now: Duration) -> Option<Duration> {
        self.arriving_fragments.expire(now);
        self.departing_fragments.expire(now);
        let for_fragments = (self.fragment_bytes() > 0).then_some(Duration::from_secs(1));
        self.flows.sweep(seconds(now)).or(for_fragments)
    }

    pub(crate) fn fragment_bytes(&self) -> usize {
        self.arriving_fragments.memory() + self.departing_fragments.memory()
    }

    /// Begins any call that may add something that expires.
    pub(crate) fn set_time(&mut self, now: Duration) {
        self.now = now;
        self.next_expiry
            .get_or_insert_with(|| now + Duration::from_secs(1));
    }

    #[inline(always)]
    fn handle_arrival<'a>(
        &'a mut self,
        frame: &'a [u8],
        offload: Offload,
        ticket: Ticket,
        now: Duration,
    ) -> Verdict<'a> {
        match self.shortcut_in(frame, offload, ticket, now) {
            Some(verdict) => verdict,
            None => self.judge_arrival(frame, offload, ticket, now),
        }
    }

    #[inline(never)]
    pub(crate) fn judge_departure<'a>(
        &'a mut self,
        from: StackId,
        head: &'a mut [u8],
        len: usize,
        offload: Offload,
        now: Duration,
    ) -> Verdict<'a> {
        self.set_time(now);
        let outcome = self.depart(from, head, len, offload);
        self.outbox.verdict(outcome, head, self.config.mtu)
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn judge_arrival<'a>(
        &'a mut self,
        frame: &'a [u8],
        offload: Offload,
        ticket: Ticket,
        now: Duration,
    ) -> Verdict<'a> {
        self.set_time(now);
        let outcome = self.arrive(frame, offload, ticket);
        self.outbox.verdict(outcome, frame, self.config.mtu)
    }
}
