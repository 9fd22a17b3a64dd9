//! A peer and a program that act at random. Both mostly keep to the protocol, so that scripts reach
//! every state, and then stray from it there.

use std::net::Shutdown;

use fastrand::Rng;
use smoltcp::wire::TcpControl;

use super::subjects::{Call, Outcome};
use super::wire::{Answer, Offer, Segment};

const OPEN_WINDOW: u16 = 8000;
/// Beyond either stack's window.
pub(super) const FAR: i32 = 100 << 20;
/// Linux counts its first flight in packets and we in bytes. This many fit both.
const MAX_WRITES: u8 = 6;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Step {
    Segment(Segment),
    Call(Call),
}

pub(super) struct Script {
    random: Rng,
    pub(super) is_client: bool,
    pub(super) offer: Offer,
    /// Whether the stack has sent its SYN, and has taken the peer's.
    has_syn: bool,
    has_acked_syn: bool,
    /// How much the stack has acknowledged, and has sent.
    pub(super) acked: i32,
    pub(super) sent: i32,
    /// How much the peer has acknowledged.
    pub(super) our_ack: i32,
    /// The end of the peer's furthest data, and whether it has put a FIN there.
    pub(super) end: i32,
    has_fin: bool,
    window: u16,
    /// Whether it has ever closed its window, and the highest number that began a segment.
    pub(super) has_closed_window: bool,
    pub(super) newest_seq: i32,
    pub(super) clock: u32,
    has_socket: bool,
    pub(super) has_closed: bool,
    writes: u8,
}

impl Script {
    pub(super) fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let is_client = random.bool();
        let [scaling, sack, timestamps, ecn] = [(); 4].map(|()| random.u8(..3) > 0);
        Self {
            random,
            is_client,
            offer: Offer {
                scaling,
                sack,
                timestamps,
                ecn,
            },
            has_syn: is_client,
            has_acked_syn: false,
            acked: 0,
            sent: 0,
            our_ack: 0,
            end: 0,
            has_fin: false,
            window: OPEN_WINDOW,
            has_closed_window: false,
            newest_seq: -1,
            clock: 1000,
            has_socket: is_client,
            has_closed: false,
            writes: 0,
        }
    }

    pub(super) fn observe(&mut self, step: &Step, outcome: &Outcome, answer: &Answer, sent: i32) {
        self.has_syn |= answer.syn.is_some();
        self.has_acked_syn |= answer.ack.is_some();
        self.acked = answer.ack.unwrap_or(self.acked);
        self.sent = sent;
        if let Step::Segment(segment) = step
            && segment.seq < FAR / 2
        {
            self.has_closed_window |= segment.window == 0;
            if matches!(segment.control, TcpControl::None | TcpControl::Fin) {
                self.newest_seq = self.newest_seq.max(segment.seq);
            }
        }
        self.has_socket |= *step == Step::Call(Call::Accept) && outcome.is_ok();
    }

    /// The acknowledgement number of the peer's FIN, if it has sent one.
    pub(super) fn after_fin(&self) -> Option<i32> {
        self.has_fin.then_some(self.end + 1)
    }

    pub(super) fn next_step(&mut self) -> Step {
        match !self.has_closed && self.random.u8(..5) < 2 {
            true => Step::Call(self.call()),
            false => Step::Segment(self.segment()),
        }
    }

    fn call(&mut self) -> Call {
        let choice = self.random.u8(..if self.has_acked_syn { 40 } else { 31 });
        let call = match choice {
            _ if !self.has_socket => Call::Accept,
            0..12 if self.writes < MAX_WRITES => {
                self.writes += 1;
                Call::Write(vec![self.writes; self.random.usize(1..200)])
            }
            0..27 => Call::Read(self.random.usize(1..2000)),
            27..30 => Call::TakeError,
            30 => Call::Shutdown(
                self.random
                    .choice([Shutdown::Read, Shutdown::Both])
                    .unwrap(),
            ),
            31..36 => Call::Shutdown(Shutdown::Write),
            36..39 => Call::Close,
            _ => Call::Abort,
        };
        self.has_closed = matches!(call, Call::Close | Call::Abort);
        call
    }

    fn segment(&mut self) -> Segment {
        self.clock += 10;
        if self.random.u8(..if self.window == 0 { 3 } else { 20 }) == 0 {
            self.window = OPEN_WINDOW - self.window;
        }
        let mut segment = Segment {
            control: TcpControl::None,
            seq: self.acked,
            len: 0,
            ack: self.has_syn.then(|| self.acknowledgement()),
            window: self.window,
            clock: self.clock,
            is_marked: false,
            cwr: false,
        };
        match self.random.u8(..if self.has_acked_syn { 40 } else { 120 }) {
            0..10 => segment.seq = self.after_fin().unwrap_or(self.end),
            10..38 if !self.has_acked_syn && self.random.u8(..4) > 0 => self.make_syn(&mut segment),
            10..38 => self.add_data(&mut segment),
            38 => segment.control = TcpControl::Rst,
            _ => self.make_syn(&mut segment),
        }
        // Opening a window with an older segment is a known difference, which ends the script.
        if self.has_closed_window && segment.seq < self.newest_seq && self.random.u8(..200) > 0 {
            segment.window = 0;
        }
        if self.random.u8(..8) == 0 {
            self.spoil(&mut segment);
        }
        segment
    }

    fn acknowledgement(&mut self) -> i32 {
        self.our_ack = match self.random.u8(..4) {
            0 => self.our_ack,
            1 => self.random.i32(self.our_ack..=self.sent),
            _ => self.sent,
        };
        self.our_ack
    }

    /// An answer to the stack's SYN, a first or repeated request, or a simultaneous open.
    fn make_syn(&mut self, segment: &mut Segment) {
        segment.control = TcpControl::Syn;
        segment.seq = -1;
        segment.ack = (self.is_client && self.random.u8(..5) > 0).then_some(0);
    }

    /// The next data, data beyond a hole, or a duplicate. None lies past the peer's own FIN.
    fn add_data(&mut self, segment: &mut Segment) {
        segment.seq = match self.random.u8(..8) {
            0 | 1 => self.acked + self.random.i32(1..300),
            2 => self.random.i32(0..=self.acked),
            _ => self.acked,
        };
        let mut end = segment.seq + self.random.i32(-40..200).max(0);
        if self.has_fin {
            end = end.min(self.end);
            segment.seq = segment.seq.min(end);
        }
        segment.len = (end - segment.seq).try_into().unwrap();
        self.end = self.end.max(end);
        self.has_fin |= end == self.end && self.random.u8(..5) == 0;
        if self.has_fin && end == self.end {
            segment.control = TcpControl::Fin;
        }
        if self.offer.ecn && segment.len > 0 {
            segment.is_marked = self.random.u8(..10) == 0;
            segment.cwr = self.random.u8(..5) == 0;
        }
    }

    /// Makes it what a forger, or an earlier connection, might send.
    fn spoil(&mut self, segment: &mut Segment) {
        match self.random.u8(..9) {
            0 => segment.seq += FAR,
            1 => segment.seq -= FAR,
            2 if self.has_syn => segment.ack = Some(self.sent + self.random.i32(1..1000)),
            3 if self.has_syn => segment.ack = Some(-FAR),
            4 => segment.ack = None,
            5 => segment.clock -= 500,
            kind => {
                segment.control = if kind == 6 {
                    TcpControl::Syn
                } else {
                    TcpControl::Rst
                };
                segment.seq = self.acked + self.random.i32(1..1000);
                segment.len = 0;
                segment.is_marked = false;
                segment.cwr = false;
            }
        }
        // A first SYN sets where the peer's numbers start, so it has to be the true one.
        if segment.control == TcpControl::Syn && !self.has_acked_syn {
            segment.seq = -1;
        }
    }
}
