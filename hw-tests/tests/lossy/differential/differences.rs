//! Where we mean to differ from Linux. docs/tcp.md gives the reason for each, under the same name.

use smoltcp::wire::TcpControl;
use usnet_tcp::TcpState;

use super::Turn;
use super::script::{FAR, Step};
use super::subjects::Call;
use super::wire::{Answer, Segment};

pub(super) struct Difference {
    pub(super) name: &'static str,
    pub(super) explains: fn(&Turn<'_>) -> bool,
    /// Whether the two stacks are still in the same state afterwards, so that the script can go on.
    pub(super) is_passing: bool,
}

impl Turn<'_> {
    /// Whether the step is such a segment.
    fn is(&self, wanted: impl Fn(&Segment) -> bool) -> bool {
        matches!(self.step, Step::Segment(segment) if wanted(segment))
    }

    /// Whether the reactions are the same once `erase` has been applied to both answers.
    fn agrees_but_for(&self, erase: fn(&mut Answer)) -> bool {
        let [linux, ours] = [self.linux, self.ours].map(|reaction| {
            let mut reaction = reaction.clone();
            erase(&mut reaction.answer);
            reaction
        });
        linux == ours
    }
}

pub(super) const DIFFERENCES: &[Difference] = &[
    Difference {
        name: "Opening a closed window",
        explains: |turn| {
            let script = turn.script;
            script.has_closed_window
                && turn.is(|segment| {
                    segment.window > 0 && (0..script.newest_seq).contains(&segment.seq)
                })
        },
        is_passing: false,
    },
    Difference {
        name: "SYN or reset in SYN-RECEIVED",
        explains: |turn| {
            let strays = |segment: &Segment| {
                matches!(segment.control, TcpControl::Syn | TcpControl::Rst)
                    && (1..FAR).contains(&segment.seq)
            };
            turn.state == Some(TcpState::SynReceived) && !turn.script.is_client && turn.is(strays)
        },
        is_passing: false,
    },
    Difference {
        name: "Simultaneous open",
        explains: |turn| {
            let (linux, ours) = (turn.linux.answer.syn, turn.ours.answer.syn);
            let offers_less = linux.is_some() && ours == Some(turn.script.offer);
            let is_second_syn = turn.state == Some(TcpState::SynReceived)
                && turn.is(|segment| segment.control == TcpControl::Syn);
            turn.script.is_client && turn.linux != turn.ours && (offers_less || is_second_syn)
        },
        is_passing: false,
    },
    Difference {
        name: "Shutdown in SYN-RECEIVED",
        explains: |turn| {
            turn.state == Some(TcpState::SynReceived)
                && matches!(turn.step, Step::Call(Call::Shutdown(_) | Call::Close))
        },
        is_passing: false,
    },
    Difference {
        name: "Reset with an old timestamp",
        explains: |turn| {
            matches!(turn.state, Some(TcpState::SynReceived | TcpState::TimeWait))
                && turn.is(|segment| {
                    segment.control == TcpControl::Rst && segment.clock < turn.script.clock
                })
        },
        is_passing: false,
    },
    Difference {
        name: "Fast retransmit without SACK",
        explains: |turn| !turn.script.offer.sack && turn.linux.answer.has_resent,
        is_passing: false,
    },
    Difference {
        name: "FIN-WAIT-2 after close",
        explains: |turn| {
            let script = turn.script;
            let is_plain = turn.is(|segment| {
                matches!(segment.control, TcpControl::None | TcpControl::Fin)
                    && (segment.seq, segment.ack, segment.clock)
                        == (script.acked, Some(script.sent), script.clock)
            });
            let differs =
                turn.linux != turn.ours && turn.agrees_but_for(|answer| answer.ece = false);
            let is_old =
                |segment: &Segment| segment.ack == Some(script.sent) && segment.seq < script.acked;
            script.has_closed
                && match turn.state {
                    Some(TcpState::FinWait1) => turn.is(is_old) && turn.linux.answer.ack.is_none(),
                    Some(TcpState::FinWait2) => turn.is(|_| !is_plain || differs),
                    _ => false,
                }
        },
        is_passing: false,
    },
    Difference {
        name: "Reset into a shrunk window",
        explains: |turn| {
            let resets = [turn.linux, turn.ours].map(|reaction| reaction.answer.reset);
            matches!(resets, [Some(linux), Some(ours)] if linux == turn.script.sent && ours <= turn.script.our_ack)
                && turn.script.has_closed_window
                && turn.agrees_but_for(|answer| answer.reset = None)
        },
        is_passing: true,
    },
    Difference {
        name: "D-SACK beside a hole or a FIN",
        explains: |turn| {
            let script = turn.script;
            let is_beside = script.end > script.acked || turn.ours.answer.ack == script.after_fin();
            let is_ahead = turn.is(|segment| segment.seq >= script.acked);
            (is_beside && (is_ahead || turn.ours.answer.has_dsack)
                || turn.state == Some(TcpState::SynReceived))
                && turn.agrees_but_for(|answer| answer.has_dsack = false)
        },
        is_passing: true,
    },
    Difference {
        name: "SACK blocks on data",
        explains: |turn| {
            let ours = &turn.ours.answer;
            (ours.fin || !ours.data.is_empty())
                && ours.sacks.is_empty()
                && turn.agrees_but_for(|answer| answer.sacks.clear())
        },
        is_passing: true,
    },
    Difference {
        name: "Answers in TIME-WAIT",
        explains: |turn| {
            let takes_numbers =
                turn.is(|segment| segment.len > 0 || segment.control != TcpControl::None);
            let silent = if takes_numbers { turn.linux } else { turn.ours };
            turn.state == Some(TcpState::TimeWait)
                && silent.answer == Answer::default()
                && turn.agrees_but_for(|answer| (answer.ack, answer.echo) = (None, None))
        },
        is_passing: true,
    },
];
