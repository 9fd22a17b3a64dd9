//! One connection with its two legs.
//!
//! ```text
//!  peer's SYN ──▶ Asking ──▶ Answering ─┐        ┌─▶ Draining    the kernel has reset
//!  its cookie ──▶ AskingLate ───────────┼─▶ Open ┼─▶ Orphaned    the kernel has forgotten
//! kernel's SYN ─▶ Connecting ─▶ Accepting        └─▶ Resetting   the wire leg has failed
//! ```

mod input;
mod opening;
mod turn;

use std::time::Duration;

use usnet_packet::ParsedFrame;
use usnet_tcp::proxying::{Request, Seq};
use usnet_tcp::{ConnectionId, Flow, Options, Status, Tcp};

pub(crate) use self::input::meaning;
use crate::admission::Admission;
use crate::inner::{Receiver, Sender};
use crate::legs::{Outbox, Reply};
use crate::time::{MILLISECOND, Micros, NEVER, SECOND};
use crate::{Counters, Hop, Leg, Reason};

/// How long a reset waits for the data before it.
const RESET_PATIENCE: Micros = 2 * SECOND;
const DEFAULT_MTU: u16 = 1500;

/// What all splices use.
pub(crate) struct Shared {
    /// The wire legs, each with the key of its splice.
    pub(crate) tcp: Tcp<usize>,
    pub(crate) now: Micros,
    pub(crate) admission: Admission,
    pub(crate) outbox: Outbox,
    pub(crate) counters: Counters,
    /// By link.
    pub(crate) mtus: Vec<u16>,
}

impl Shared {
    pub(crate) fn time(&self) -> Duration {
        Duration::from_micros(self.now)
    }

    /// Our timestamp on the inner leg. One clock serves all, so that it rises from one connection
    /// of a flow to the next, as the kernel's TIME-WAIT wants.
    #[expect(clippy::cast_possible_truncation, reason = "the clock wraps")]
    fn clock(&self) -> u32 {
        (self.now / MILLISECOND) as u32
    }

    pub(crate) fn mtu(&self, link: u8) -> u16 {
        *self.mtus.get(usize::from(link)).unwrap_or(&DEFAULT_MTU)
    }

    pub(crate) fn set_mtu(&mut self, link: u8, mtu: u16) {
        let len = self.mtus.len().max(usize::from(link) + 1);
        self.mtus.resize(len, DEFAULT_MTU);
        self.mtus[usize::from(link)] = mtu;
    }

    pub(crate) fn reply(&mut self, leg: Leg, reply: Reply) {
        if self.outbox.push(leg, reply).is_err() {
            self.counters.count(Reason::ReplyOverflow);
        }
    }
}

enum Phase {
    /// The peer's SYN waits for the kernel's answer to ours. There is no wire leg yet.
    Asking(Box<Request>),
    /// The kernel has accepted, and waits while the peer proves its address.
    Answering,
    /// A cookie has opened the wire leg, and the kernel has yet to answer our SYN.
    AskingLate,
    /// The kernel's SYN waits for the peer's answer to ours.
    Connecting,
    /// The peer has accepted, and the kernel has yet to acknowledge our SYN.
    Accepting,
    Open,
    /// The kernel has reset. The peer gets what came before, and then the reset.
    Draining,
    /// The kernel closed, and has since dropped its socket. The wire leg finishes alone.
    Orphaned,
    /// All that is left is to reset the kernel.
    Resetting,
    /// Nothing is left but to reset the wire leg, unless that is over.
    Done,
}

/// The fields of the kernel's IP header that the wire leg copies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Marks {
    ttl: u8,
    dscp: u8,
}

impl Marks {
    pub(crate) fn of(frame: &ParsedFrame<'_>) -> Self {
        Self {
            ttl: frame.hop_limit(),
            dscp: frame.traffic_class() >> 2,
        }
    }

    fn options(self) -> Options {
        let mut options = Options::default();
        // The kernel has applied Nagle's algorithm already, if the program wants it.
        options.nodelay = true;
        options.ttl = self.ttl;
        options.tos = self.dscp << 2;
        options
    }
}

impl Default for Marks {
    fn default() -> Self {
        Self { ttl: 64, dscp: 0 }
    }
}

pub(crate) struct Splice {
    pub(crate) flow: Flow,
    /// Where the kernel's routes send the connection's frames.
    pub(crate) egress: Hop,
    /// Where the peer's arrive, and so where the kernel expects them.
    ingress: Hop,
    marks: Marks,
    pub(crate) wire: Option<ConnectionId>,
    phase: Phase,
    /// When the phase gives up. While it is open, that is set once the wire leg has failed.
    phase_until: Micros,
    /// Whether [`Admission`] counts it.
    is_unproven: bool,

    sender: Sender,
    receiver: Receiver,
    /// The timestamp to echo, if the kernel uses them.
    recent: Option<u32>,
    /// When our SYN is next sent, and how often it has been.
    syn_at: Micros,
    syns: u8,
    /// When the kernel was last heard, and when we last asked whether it still has the socket.
    heard_at: Micros,
    probed_at: Micros,
    owes_probe: bool,
}

/// How a connection stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Its addresses: `local` is the kernel's end.
    pub flow: Flow,
    /// Where its frames leave for the peer.
    pub hop: Hop,
    /// The link by which its frames reach the kernel.
    pub inner_link: u8,
    /// The wire leg, once the peer has had an answer or a SYN.
    pub wire: Option<Status>,
    /// The inner leg, while the kernel has a socket for it.
    pub inner: Option<Numbers>,
}

/// Our sequence numbers towards the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Numbers {
    /// The oldest that is not acknowledged.
    pub snd_una: u32,
    /// The first that was never sent.
    pub snd_nxt: u32,
    /// The next that the kernel has been told we expect.
    pub rcv_nxt: u32,
}

impl Splice {
    fn new(now: Micros, flow: Flow, hop: Hop, iss: Seq, phase: Phase) -> Self {
        Self {
            flow,
            egress: hop,
            ingress: hop,
            marks: Marks::default(),
            wire: None,
            phase,
            phase_until: NEVER,
            is_unproven: false,
            sender: Sender::new(iss),
            receiver: Receiver::new(Seq(0), true),
            recent: Some(0),
            syn_at: NEVER,
            syns: 0,
            heard_at: now,
            probed_at: 0,
            owes_probe: false,
        }
    }

    fn enter(&mut self, phase: Phase, until: Micros) {
        self.phase = phase;
        self.phase_until = until;
        self.syn_at = NEVER;
    }

    pub(crate) fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done)
    }

    /// Ends it without a word to the kernel.
    pub(crate) fn finish(&mut self) {
        self.enter(Phase::Done, NEVER);
    }

    /// Whether we have had the kernel's SYN, and its socket is still there.
    fn has_socket(&self) -> bool {
        use Phase::{Accepting, Answering, Connecting, Open, Resetting};
        matches!(
            self.phase,
            Answering | Connecting | Accepting | Open | Resetting
        )
    }

    /// Ends it with a reset on each leg.
    pub(crate) fn abort(&mut self) {
        match self.has_socket() {
            true => self.enter(Phase::Resetting, NEVER),
            false => self.finish(),
        }
    }

    /// Gives back all that it holds.
    pub(crate) fn release(&mut self, shared: &mut Shared) {
        self.leave_admission(shared);
        if let Some(id) = self.wire {
            shared.tcp.abort(id);
        }
    }

    fn leave_admission(&mut self, shared: &mut Shared) {
        if std::mem::take(&mut self.is_unproven) {
            shared.admission.release(self.flow.local.port());
        }
    }

    /// Repeats at once what may have been lost in an outage of the switch.
    pub(crate) fn prompt(&mut self, shared: &Shared) {
        match self.phase {
            Phase::AskingLate | Phase::Accepting => self.syn_at = shared.now,
            Phase::Open => {
                self.sender.recover(shared.clock());
                self.receiver.owe_ack();
                self.heard_at = shared.now;
            }
            _ => {}
        }
    }

    pub(crate) fn summary(&self, shared: &Shared) -> Summary {
        Summary {
            flow: self.flow,
            hop: self.egress,
            inner_link: self.ingress.link,
            wire: self.wire.and_then(|id| shared.tcp.status(id)),
            inner: self.has_socket().then_some(Numbers {
                snd_una: self.sender.snd_una.0,
                snd_nxt: self.sender.snd_nxt.0,
                rcv_nxt: self.receiver.acked.0,
            }),
        }
    }
}
