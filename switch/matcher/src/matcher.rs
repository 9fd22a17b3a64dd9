//! One worker's matcher, and the calls that show it frames.

use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;

use usnet_packet::{Checksum, Layout, MAX_FRAME_LEN, Offload, ParsedFrame, Reassembler, ethernet};

use crate::address::{Direction, Tuple};
use crate::keyed::Keyed;
use crate::packet::{Context, Origin, Packet};
use crate::refusal::Budget;
use crate::strays::Strays;
use crate::table::ClaimId;
use crate::tracker::{Change, FlowKey, Journal, Tracker};
use crate::{DropReason, LinkId, Outbox, StackId, Table};

/// How much of a stack's frame decides ordinary TCP and UDP: the longest headers take 114 bytes.
pub const HEAD_LEN: usize = 128;

/// The memory for fragments from the wire, and as much again for those from stacks.
const FRAGMENT_MEMORY: usize = 4 << 20;
/// The least that Linux lowers a path's MTU to.
const MIN_PATH_MTU: u16 = 552;
/// With fewer flows than this, looking one up does not miss the processor's caches.
const CACHED_FLOWS: usize = 4096;
/// How many frames of a batch [`Matcher::look_ahead`] looks at.
pub(crate) const MOST_LOOKED_AHEAD: usize = 64;

/// What is to be done with a frame that is not dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub enum Action {
    /// Give it to a stack.
    Stack {
        /// The stack.
        to: StackId,
        /// Its headers, and its length without padding.
        layout: Layout,
        /// What to tell the stack, in place of what came with the frame.
        checksum: Checksum,
    },
    /// Put it on its link's wire, with the offload that it came with. It is TCP or UDP, and fits the
    /// MTU once segmented.
    Wire {
        /// Its headers, and its length without padding.
        layout: Layout,
    },
    /// Send what is in [`Matcher::outbox`] instead: copies for several receivers, or an answer.
    Outbox,
    /// Call [`Matcher::depart`] again with the whole frame.
    NeedWhole,
    /// Nothing: it is a fragment, and waits for the rest.
    Held,
}

pub(crate) type Verdict = Result<Action, DropReason>;

/// Decides where one worker's frames go. `now` is always the time since a moment that all workers
/// share, and never goes back.
pub struct Matcher {
    pub(crate) table: Arc<Table>,
    pub(crate) tracker: Tracker,
    pub(crate) journal: Journal,
    pub(crate) shared: Arc<Shared>,
    /// When to look for fragments that have waited too long.
    fragments_due: Option<Duration>,
    /// The packets that this worker has let in under each claim, by `Claim::counter`.
    pub(crate) packets: Vec<(ClaimId, u64)>,
    pub(crate) outbox: Outbox,
    pub(crate) strays: Strays,
    pub(crate) standalone: Option<Box<crate::deprecated::Standalone>>,
}

/// What all workers write, though for no ordinary frame.
pub(crate) struct Shared {
    /// For fragments from the wire and from stacks, so that a flood cannot keep a stack from sending.
    reassemblers: [Mutex<Reassembler>; 2],
    /// How many datagrams the switch has cut up.
    pub(crate) cut: AtomicU32,
    /// Hides that count in their identifiers.
    pub(crate) id_key: Keyed,
    pub(crate) refusals: Budget,
}

impl Shared {
    pub(crate) fn reassembler(&self, direction: Direction) -> MutexGuard<'_, Reassembler> {
        let reassembler = &self.reassemblers[direction as usize];
        reassembler.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Matcher {
    /// The matchers of one switch. When a worker is woken, it must call [`Self::expire`].
    pub fn for_workers(table: &Arc<Table>, wakers: Vec<Waker>) -> Vec<Self> {
        let shared = Arc::new(Shared {
            reassemblers: [(); 2].map(|()| Mutex::new(Reassembler::new(FRAGMENT_MEMORY))),
            cut: AtomicU32::new(0),
            id_key: table.keyed.derive(1),
            refusals: Budget::new(table.keyed.derive(2)),
        });
        let journals = Journal::for_workers(wakers).into_iter();
        let matchers = journals.map(|journal| Self {
            table: Arc::clone(table),
            tracker: Tracker::new(table),
            journal,
            shared: Arc::clone(&shared),
            fragments_due: None,
            packets: vec![(ClaimId(0), 0); table.counters],
            outbox: Outbox::default(),
            strays: Strays::new(),
            standalone: None,
        });
        matchers.collect()
    }

    /// Judges by `table` from now on. It must come from the same registry as the first.
    pub fn set_table(&mut self, table: Arc<Table>) {
        self.packets.resize(table.counters, (ClaimId(0), 0));
        self.table = table;
    }

    /// Judges a frame from the wire of `link`.
    #[inline(always)]
    pub fn arrive(
        &mut self,
        link: LinkId,
        frame: &[u8],
        offload: Offload,
        now: Duration,
    ) -> Result<Action, DropReason> {
        let context = self.begin(Origin::Wire, link, now)?;
        // The compiler makes a copy of the same code for each common kind of packet.
        let verdict = Layout::with_plain(
            frame,
            frame.len(),
            #[inline(always)]
            |layout| Some(self.ip_arrives(ParsedFrame::new(frame, layout), offload, context)),
        );
        let action = match verdict {
            Some(verdict) => verdict?,
            None => self.out_of_line(move |it| it.any_frame_arrives(frame, offload, context))?,
        };
        match action {
            Action::Stack {
                to: StackId::KERNEL,
                ..
            }
            | Action::Outbox
                if self.table.shield.is_some() =>
            {
                self.out_of_line(move |it| it.shield_kernel(action, frame, context))
            }
            _ => Ok(action),
        }
    }

    /// Judges a frame of `len` bytes that a stack sends by `link`.
    ///
    /// `head` is a private copy of its first [`HEAD_LEN`] bytes, or of all of it. The MAC addresses
    /// are corrected there, so it is this copy that must be sent on.
    #[inline(always)]
    pub fn depart(
        &mut self,
        from: StackId,
        link: LinkId,
        head: &mut [u8],
        len: usize,
        offload: Offload,
        now: Duration,
    ) -> Result<Action, DropReason> {
        let context = self.begin(Origin::Stack(from), link, now)?;
        DropReason::TooLong.unless(len <= MAX_FRAME_LEN)?;
        DropReason::Malformed.unless(ethernet::Header::parse(head).is_some())?;
        ethernet::set_source(head, context.mac);
        if let Some(leg) = self.table.leg_of(from) {
            return self.out_of_line(move |it| it.leg_departs(leg, head, len, offload, context));
        }
        let verdict = Layout::with_plain(
            head,
            len,
            #[inline(always)]
            |layout| {
                let packet = Packet::new(ParsedFrame::new(head, layout), offload, context);
                Some(match packet {
                    Ok(packet) => self.ip_departs(from, packet),
                    Err(reason) => Err(reason),
                })
            },
        );
        let action = match verdict {
            Some(verdict) => verdict?,
            None => {
                let head = &*head;
                self.out_of_line(move |it| it.any_frame_departs(from, head, len, offload, context))?
            }
        };
        // The sender may have meant a router, to which a local address looks remote.
        // The shield, though, learns each connection's next hop from the kernel's frames.
        let is_leg = |stack: &StackId| self.table.leg_of(*stack).is_some();
        match action {
            Action::Stack { to, .. } if !is_leg(&to) => {
                ethernet::set_destination(head, context.mac)
            }
            Action::Outbox if !self.outbox.stacks().iter().any(is_leg) => {
                self.outbox.address_locally(context.mac)
            }
            _ => {}
        }
        Ok(action)
    }

    /// What the last [`Action::Outbox`] was about.
    #[inline]
    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    /// Fetches the bans and flows of a batch of frames that [`Self::arrive`] is about to get.
    ///
    /// With very many of either, their cache misses then overlap. With few it does nothing.
    #[inline]
    pub fn look_ahead<'a>(&self, frames: impl IntoIterator<Item = &'a [u8]> + Clone) {
        self.table.fetch_bans(frames.clone().into_iter());
        if self.tracker.flows.len() < CACHED_FLOWS {
            return;
        }
        let (mut hashes, mut count) = ([0; MOST_LOOKED_AHEAD], 0);
        for frame in frames.into_iter().take(hashes.len()) {
            let hash = Layout::with_plain(
                frame,
                frame.len(),
                #[inline(always)]
                |layout| {
                    let tuple = Tuple::of(&ParsedFrame::new(frame, layout), Direction::In);
                    let key = FlowKey::new(self.table.site(tuple.local)?, &tuple);
                    self.tracker.flows.hash_if_possible(key)
                },
            );
            if let Some(hash) = hash {
                hashes[count] = hash;
                count += 1;
            }
        }
        self.tracker.flows.fetch(&hashes[..count]);
    }

    /// Frees some of what has expired, and returns when there will be more to do.
    ///
    /// Call it on every turn: the work is bounded, and none until it is due.
    #[inline]
    pub fn expire(&mut self, now: Duration) -> Option<Duration> {
        self.journal.catch_up(&mut self.tracker);
        let is_due = |due: Duration| due <= now;
        if self.tracker.next_sweep.is_some_and(is_due)
            && self
                .record(Change::Sweep(Arc::clone(&self.table)), now)
                .is_err()
        {
            return Some(now + Duration::from_millis(1));
        }
        if self.fragments_due.is_some_and(is_due) {
            self.expire_fragments(now);
        }
        self.tracker
            .next_sweep
            .into_iter()
            .chain(self.fragments_due)
            .min()
    }

    #[inline(always)]
    pub(crate) fn begin(
        &mut self,
        origin: Origin,
        id: LinkId,
        now: Duration,
    ) -> Result<Context, DropReason> {
        self.journal.catch_up(&mut self.tracker);
        let link = self.table.link(id)?;
        Ok(Context {
            origin,
            link: id,
            mac: link.mac,
            mtu: link.mtu,
            now,
        })
    }

    /// Runs `work` as a call of its own, with copies of what it takes and gives. Otherwise the
    /// common case would have to keep those in memory too, in case it comes here.
    #[inline(always)]
    pub(crate) fn out_of_line<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, DropReason>,
    ) -> Result<T, DropReason> {
        #[cold]
        #[inline(never)]
        fn call<T>(matcher: &mut Matcher, work: impl FnOnce(&mut Matcher) -> T, result: &mut T) {
            *result = work(matcher);
        }
        let mut result = Err(DropReason::Malformed);
        call(self, work, &mut result);
        result
    }

    #[inline]
    pub(crate) fn record(&mut self, change: Change, now: Duration) -> Result<(), DropReason> {
        self.journal.record(&mut self.tracker, change, now)
    }

    /// Adds a fragment to its datagram, and has `judge` judge that once it is whole.
    pub(crate) fn reassemble(
        &mut self,
        fragment: Packet<'_>,
        judge: impl FnOnce(&mut Self, Packet<'_>) -> Verdict,
    ) -> Verdict {
        fragment.verify()?;
        let mut context = fragment.context;
        let (direction, sender) = match context.origin {
            Origin::Wire => (Direction::In, context.link.0.into()),
            Origin::Stack(stack) => (Direction::Out, stack.0.into()),
        };
        let (bytes, layout) = (fragment.frame.bytes(), fragment.frame.layout());
        let pushed = self
            .shared
            .reassembler(direction)
            .push(sender, bytes, layout, context.now);
        let Some(datagram) = pushed.map_err(DropReason::unassembled)? else {
            self.fragments_due
                .get_or_insert(context.now + Duration::from_secs(1));
            return Ok(Action::Held);
        };
        let largest = u16::try_from(datagram.mtu).unwrap_or(u16::MAX);
        context.mtu = context.mtu.min(largest.max(MIN_PATH_MTU));
        let packet = Packet::rebuilt(&datagram.frame, Offload::NONE, context)?;
        let action = judge(self, packet)?;
        self.adopt(packet, action)
    }

    #[cold]
    fn expire_fragments(&mut self, now: Duration) {
        self.fragments_due = None;
        for direction in [Direction::In, Direction::Out] {
            let mut reassembler = self.shared.reassembler(direction);
            reassembler.expire(now);
            if reassembler.memory() > 0 {
                self.fragments_due = Some(now + Duration::from_secs(1));
            }
        }
    }
}
