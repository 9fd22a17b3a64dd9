//! Connections in TIME-WAIT, as two sequence numbers each.

use std::collections::HashMap;

use crate::Flow;
use crate::seq::Seq;
use crate::time::{Micros, NEVER, SECOND};

/// A record lasts for one to two generations: at most Linux's 60 s.
const GENERATION: Micros = 30 * SECOND;
/// A generation that fills up ends early. This many just fit a table of 32,768 buckets.
const GENERATION_LEN: usize = 28_000;

/// The sequence numbers after the two FINs.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub(crate) ours: Seq,
    pub(crate) theirs: Seq,
}

#[derive(Default)]
pub(crate) struct TimeWait {
    young: HashMap<Flow, Record>,
    old: HashMap<Flow, Record>,
    young_since: Micros,
}

impl TimeWait {
    pub(crate) fn insert(&mut self, now: Micros, flow: Flow, record: Record) {
        if self.young.len() >= GENERATION_LEN {
            std::mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        if self.young.is_empty() {
            self.young_since = now;
        }
        self.young.insert(flow, record);
    }

    pub(crate) fn take(&mut self, flow: &Flow) -> Option<Record> {
        [&mut self.young, &mut self.old]
            .into_iter()
            .filter(|records| !records.is_empty())
            .find_map(|records| records.remove(flow))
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
