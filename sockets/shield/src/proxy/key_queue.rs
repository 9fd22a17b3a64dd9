//! A queue that holds each key at most once.

use std::collections::VecDeque;

#[derive(Default)]
pub(super) struct KeyQueue {
    is_queued: Vec<bool>,
    keys: VecDeque<usize>,
}

impl KeyQueue {
    #[inline]
    pub(super) fn push(&mut self, key: usize) {
        if key >= self.is_queued.len() {
            self.is_queued.resize(key + 1, false);
        }
        if !std::mem::replace(&mut self.is_queued[key], true) {
            self.keys.push_back(key);
        }
    }

    pub(super) fn pop(&mut self) -> Option<usize> {
        let key = self.keys.pop_front()?;
        self.is_queued[key] = false;
        Some(key)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }
}
