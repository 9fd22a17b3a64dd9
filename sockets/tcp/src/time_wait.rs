//! Connections in TIME-WAIT, as a few numbers each.

use std::collections::HashMap;

use crate::Flow;
use crate::segment::{Header, IpFields};
use crate::seq::Seq;
use crate::time::{Micros, NEVER, SECOND};
use crate::timestamps::Timestamps;

/// A record lasts for one to two generations: at most Linux's 60 s.
const GENERATION: Micros = 30 * SECOND;
/// A generation that fills up ends early. This many just fit a table of 32,768 buckets.
const GENERATION_LEN: usize = 28_000;

/// What it takes to acknowledge the peer's FIN again, and to tell a new SYN from an old one.
#[derive(Clone, Copy)]
pub(crate) struct TimeWaitRecord {
    pub(crate) snd_nxt: Seq,
    pub(crate) rcv_nxt: Seq,
    pub(crate) timestamps: Option<Timestamps>,
    pub(crate) ip: IpFields,
}

impl TimeWaitRecord {
    /// Whether `syn` cannot be from the old connection (RFC 1122, 4.2.2.13; RFC 6191, 2).
    pub(crate) fn gives_way_to(&self, now: Micros, syn: &Header) -> bool {
        let is_outdated = (self.timestamps).is_some_and(|stamps| stamps.rejects(now, syn));
        let is_newer = (self.timestamps).is_some_and(|stamps| stamps.is_newer(syn));
        is_newer || syn.seq >= self.rcv_nxt && !is_outdated
    }
}

#[derive(Default)]
pub(crate) struct TimeWait {
    young: HashMap<Flow, TimeWaitRecord>,
    old: HashMap<Flow, TimeWaitRecord>,
    young_since: Micros,
}

impl TimeWait {
    pub(crate) fn insert(&mut self, now: Micros, flow: Flow, record: TimeWaitRecord) {
        if self.young.len() >= GENERATION_LEN {
            std::mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        if self.len() == 0 {
            self.young_since = now;
        }
        // Closing must not fail for want of memory. Linux too then goes without TIME-WAIT.
        if self.young.try_reserve(1).is_ok() {
            self.young.insert(flow, record);
        }
    }

    pub(crate) fn get_mut(&mut self, flow: &Flow) -> Option<&mut TimeWaitRecord> {
        [&mut self.young, &mut self.old]
            .into_iter()
            .filter(|records| !records.is_empty())
            .find_map(|records| records.get_mut(flow))
    }

    pub(crate) fn take(&mut self, flow: &Flow) -> Option<TimeWaitRecord> {
        [&mut self.young, &mut self.old]
            .into_iter()
            .filter(|records| !records.is_empty())
            .find_map(|records| records.remove(flow))
    }

    pub(crate) fn len(&self) -> usize {
        self.young.len() + self.old.len()
    }

    pub(crate) fn deadline(&self) -> Micros {
        match self.young.is_empty() && self.old.is_empty() {
            true => NEVER,
            false => self.young_since + GENERATION,
        }
    }

    pub(crate) fn expire(&mut self, now: Micros) {
        if now >= self.deadline() {
            self.old = std::mem::take(&mut self.young);
            self.young_since = now;
        }
    }
}
