//! Which data beyond a hole has arrived. The bytes themselves lie in place in the receive queue.

use std::collections::VecDeque;

use smoltcp::storage::Assembler;

use crate::seq::{Seq, Span, count};
use crate::time::Micros;

/// An assembler tracks 32 ranges, which is more than full segments can make of this much data.
const SECTION_LEN: u32 = 64 << 10;

/// Exists only while there is a hole.
pub(super) struct Reassembly {
    /// The ranges that have arrived, in consecutive sections of sequence space from `start` on.
    sections: VecDeque<Assembler>,
    start: Seq,
    /// The end of the furthest data.
    end: Seq,
    /// The sequence number of a FIN that overtook data.
    pub(super) fin: Option<Seq>,
    /// What to report, newest first (RFC 2018, 4). Three fit in a header, and one is in reserve.
    pub(super) sack_blocks: [Option<Span>; 4],
    /// When RCV.NXT last moved.
    pub(super) advanced_at: Micros,
}

impl Reassembly {
    pub(super) fn new(now: Micros, rcv_nxt: Seq) -> Self {
        Self {
            sections: VecDeque::new(),
            start: rcv_nxt,
            end: rcv_nxt,
            fin: None,
            sack_blocks: [None; 4],
            advanced_at: now,
        }
    }

    /// The section that `seq` lies in, and its offset there.
    fn locate(&self, seq: Seq) -> (usize, usize) {
        let offset = seq.since(self.start);
        (
            (offset / SECTION_LEN) as usize,
            (offset % SECTION_LEN) as usize,
        )
    }

    /// The first part of `span` that has arrived before, looking no further than one section.
    pub(super) fn overlap(&self, span: Span) -> Option<Span> {
        let (index, offset) = self.locate(span.start);
        let origin = span.start - count(offset);
        let ranges = self
            .sections
            .get(index)
            .into_iter()
            .flat_map(Assembler::iter_data);
        let data = ranges.map(|(start, end)| Span::new(origin + count(start), count(end - start)));
        let mut overlaps = data
            .chain(self.fin.map(|fin| Span::new(fin, 1)))
            .map(|held| Span {
                start: span.start.max(held.start),
                end: span.end.min(held.end),
            });
        overlaps.find(|overlap| overlap.len() > 0)
    }

    /// Records data inside the window. Returns false if it makes too many holes to remember.
    pub(super) fn insert(&mut self, mut span: Span) -> bool {
        while span.len() > 0 {
            let (index, offset) = self.locate(span.start);
            if index >= self.sections.len() {
                self.sections.resize(index + 1, Assembler::new());
            }
            let len = span.len().min(SECTION_LEN - count(offset));
            if self.sections[index].add(offset, len as usize).is_err() {
                return false;
            }
            span.start += len;
            self.end = self.end.max(span.start);
        }
        true
    }

    /// Puts `span` at the head of the SACK blocks. Returns whether it touches none of them.
    pub(super) fn report(&mut self, span: Span) -> bool {
        let known = std::mem::take(&mut self.sack_blocks).into_iter().flatten();
        let touched = known.clone().filter(|block| block.touches(span));
        let first = touched.clone().fold(span, Span::hull);
        let others = known.filter(|block| !block.touches(first));
        self.set_sack_blocks([first].into_iter().chain(others));
        touched.count() == 0
    }

    fn set_sack_blocks(&mut self, mut blocks: impl Iterator<Item = Span>) {
        self.sack_blocks = std::array::from_fn(|_| blocks.next());
    }

    /// All before `rcv_nxt` has now arrived. Returns the start of the next hole.
    pub(super) fn advance(&mut self, now: Micros, mut rcv_nxt: Seq) -> Seq {
        loop {
            while rcv_nxt.since(self.start) >= SECTION_LEN {
                self.sections.pop_front();
                self.start += SECTION_LEN;
            }
            let (_, offset) = self.locate(rcv_nxt);
            let Some(section) = self.sections.front_mut() else {
                break;
            };
            // This fails only if it reaches no other range, and then there is nothing to join.
            if section.add(0, offset).is_err() || section.peek_front() <= offset {
                break;
            }
            rcv_nxt = self.start + count(section.peek_front());
        }
        let blocks = self.sack_blocks.into_iter().flatten();
        self.set_sack_blocks(blocks.filter(|block| block.start > rcv_nxt));
        self.advanced_at = now;
        rcv_nxt
    }

    /// The end of all that has arrived, a FIN included.
    pub(super) fn end(&self) -> Seq {
        self.fin.map_or(self.end, |fin| self.end.max(fin + 1))
    }

    /// Whether no hole is left.
    pub(super) fn is_complete(&self, rcv_nxt: Seq) -> bool {
        self.end() <= rcv_nxt
    }
}
