//! A service's free pages: those that it offers for receiving, and those that it sends from.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use usnet_packet::MAX_FRAME_LEN;

use crate::layout::{Layout, PAGE_SIZE, RUN_PAGES, RingName};
use crate::ring::Producer;

/// Runs that sending leaves free, so that a long frame can be received while sending is stuck.
const RUNS_KEPT_FOR_RECEIVING: usize = 1;

/// The pool's division. Each page always returns to its own part, so that pages that are recycled
/// in order are adjacent again. The parts are, in order:
///
/// | Part | Use | With one ring set | With several |
/// |---|---|---|---|
/// | First share | Offered to the first ring set | 1/2 | With the other shares, up to 1/2 |
/// | Singles | Send frames of up to a page | 1/4 | 1/8 |
/// | Runs | Send longer frames, from adjacent pages | 1/4 | 1/8 |
/// | Other shares | Offered to the other ring sets | | |
/// | Spares | Stand in while the service holds most of a share | | The rest |
#[derive(Debug)]
pub(crate) struct Pages {
    /// The pages in each ring set's share.
    share: usize,
    first_fill: Producer,
    free_singles: Vec<usize>,
    first_run: usize,
    free_runs: Vec<usize>,
    /// For each run, how many of its pages are away.
    run_pages_out: Vec<usize>,
    other_shares: usize,
    other_fills: Vec<Producer>,
    free_spares: Vec<usize>,
}

impl Pages {
    /// Divides the pool, and puts each share on its fill ring.
    pub(crate) fn new(layout: Layout, words: &[AtomicU64]) -> Self {
        let share = layout.pages / 2 / layout.sets.next_power_of_two();
        let sending_part = layout.pages / if layout.sets == 1 { 4 } else { 8 };
        let first_run = share + sending_part;
        let other_shares = first_run + sending_part;
        let first_spare = other_shares + (layout.sets - 1) * share;
        let runs = sending_part / RUN_PAGES;
        let fill = |set| Producer::new(layout.ring(set, RingName::Fill));
        let mut pages = Self {
            share,
            first_fill: fill(0),
            free_singles: (share..first_run).rev().collect(),
            first_run,
            free_runs: (0..runs).rev().collect(),
            run_pages_out: vec![0; runs],
            other_shares,
            other_fills: (1..layout.sets).map(fill).collect(),
            free_spares: (first_spare..layout.pages).rev().collect(),
        };
        pages.free(words, 0..share);
        pages.free(words, other_shares..first_spare);
        pages
    }

    /// Whether a frame of `len` bytes can be sent from the pages that are free now.
    #[inline]
    pub(crate) fn can_send(&self, len: usize) -> bool {
        if len <= PAGE_SIZE {
            !self.free_singles.is_empty()
        } else {
            len <= MAX_FRAME_LEN && self.free_runs.len() > RUNS_KEPT_FOR_RECEIVING
        }
    }

    #[inline]
    pub(crate) fn take_single(&mut self) -> Option<usize> {
        self.free_singles.pop()
    }

    /// The single that will be taken after the next.
    #[inline]
    pub(crate) fn later_single(&self) -> Option<usize> {
        self.free_singles.iter().nth_back(1).copied()
    }

    /// The first of enough adjacent pages for `len` bytes.
    pub(crate) fn take_run(&mut self, len: usize) -> Option<usize> {
        if len > MAX_FRAME_LEN {
            return None;
        }
        let run = self.free_runs.pop()?;
        self.run_pages_out[run] = len.max(1).div_ceil(PAGE_SIZE);
        Some(self.first_run + run * RUN_PAGES)
    }

    /// Returns each page to the part of the pool that it came from.
    #[inline]
    pub(crate) fn free(&mut self, words: &[AtomicU64], pages: Range<usize>) {
        for page in pages {
            if page < self.share {
                self.first_fill.push(words, page as u64);
            } else if page < self.first_run {
                self.free_singles.push(page);
            } else {
                self.free_beyond_singles(words, page);
            }
        }
    }

    #[inline]
    fn free_beyond_singles(&mut self, words: &[AtomicU64], page: usize) {
        let run = (page - self.first_run) / RUN_PAGES;
        if let Some(out) = self.run_pages_out.get_mut(run) {
            *out -= 1;
            if *out == 0 {
                self.free_runs.push(run);
            }
            return;
        }
        let other = (page - self.other_shares) >> self.share.trailing_zeros();
        match self.other_fills.get_mut(other) {
            Some(fill) => fill.push(words, page as u64),
            None => self.free_spares.push(page),
        }
    }

    /// Shows the first ring set the pages that have come back to it.
    #[inline]
    pub(crate) fn offer_first(&mut self, words: &[AtomicU64]) {
        self.first_fill.publish(words);
    }

    /// The same for any ring set, through which `received` pages have arrived so far. If less than
    /// a quarter of its share is left to it, spares make up the difference.
    pub(crate) fn offer(&mut self, words: &[AtomicU64], set: usize, received: u64) {
        let fill = match set.checked_sub(1) {
            Some(other) => &mut self.other_fills[other],
            None => &mut self.first_fill,
        };
        while fill.pushed() < received + self.share as u64 / 4
            && let Some(spare) = self.free_spares.pop()
        {
            fill.push(words, spare as u64);
        }
        fill.publish(words);
    }
}
