//! Taking back reductions of the congestion window for data that was late, not lost.

use super::cubic::Cubic;
use crate::seq::Span;
use crate::time::Micros;

/// The proof against a reduction comes a round trip after its retransmissions. On a path that
/// reorders, the next has often begun by then.
const MAX_REDUCTIONS: usize = 4;

struct Reduction {
    before: Cubic,
    /// Covers all that was sent again for it, and tells when the first of that left.
    resent: Option<(Span, Micros)>,
    /// How much of that the peer has not reported as a duplicate.
    unrefuted: u32,
}

/// The latest reductions that stand, oldest first.
#[derive(Default)]
pub(super) struct Reductions(Option<Box<List>>);

/// Behind a pointer, since most connections never need it.
#[derive(Default)]
struct List(Vec<Reduction>);

/// What a D-SACK has shown.
pub(super) enum Finding {
    /// It is of nothing that we sent again: the network made the copy.
    Nothing,
    NeedlessResend,
    /// All that was sent again for the latest reduction was needless (RFC 3708, 3).
    NeedlessReduction,
}

impl Reductions {
    pub(super) fn is_empty(&self) -> bool {
        self.0.as_ref().is_none_or(|list| list.0.is_empty())
    }

    pub(super) fn push(&mut self, before: Cubic) {
        let List(list) = &mut **self.0.get_or_insert_default();
        if list.len() == MAX_REDUCTIONS {
            list.remove(0);
        }
        list.push(Reduction {
            before,
            resent: None,
            unrefuted: 0,
        });
    }

    /// Takes back the latest, and returns the window from before it.
    pub(super) fn pop(&mut self) -> Option<Cubic> {
        self.0.as_mut()?.0.pop().map(|reduction| reduction.before)
    }

    pub(super) fn on_resent(&mut self, now: Micros, span: Span) {
        if let Some(latest) = self.0.as_mut().and_then(|list| list.0.last_mut()) {
            let (all, _) = latest.resent.get_or_insert((span, now));
            *all = all.hull(span);
            latest.unrefuted = latest.unrefuted.saturating_add(span.len());
        }
    }

    /// What was sent again for the latest, and since when.
    pub(super) fn latest_resent(&self) -> Option<(Span, Micros)> {
        self.0.as_ref()?.0.last()?.resent
    }

    pub(super) fn on_dsack(&mut self, span: Span) -> Finding {
        let covers = |reduction: &Reduction| {
            reduction.unrefuted > 0 && reduction.resent.is_some_and(|(all, _)| all.contains(span))
        };
        let Some(List(list)) = self.0.as_deref_mut() else {
            return Finding::Nothing;
        };
        let Some(index) = list.iter().position(covers) else {
            return Finding::Nothing;
        };
        let reduction = &mut list[index];
        reduction.unrefuted = reduction.unrefuted.saturating_sub(span.len());
        if reduction.unrefuted > 0 {
            return Finding::NeedlessResend;
        }
        if index + 1 == list.len() {
            return Finding::NeedlessReduction;
        }
        // Should the next prove needless too, both are taken back.
        let before = list.remove(index).before;
        list[index].before.restore(before);
        Finding::NeedlessResend
    }
}
