//! Written data that the peer has not acknowledged.

use std::collections::VecDeque;

use crate::Error;
use crate::buffers::{Buffer, Pool};
use crate::seq::count;

/// As long as any packet, so that a packet's data lies in at most two chunks.
pub(crate) const CHUNK_LEN: usize = 64 << 10;

/// A queue of bytes that holds only as many chunks as it needs, and none while empty.
#[derive(Default)]
pub(super) struct Queue {
    chunks: VecDeque<Buffer>,
    /// Where the data starts in the first chunk.
    start: usize,
    len: usize,
}

impl Queue {
    pub(super) fn len(&self) -> u32 {
        count(self.len)
    }

    /// Lets `f` append between 1 and `room` bytes, or none.
    pub(super) fn push_with<R>(
        &mut self,
        pool: &mut Pool,
        room: u32,
        f: impl FnOnce(&mut [u8]) -> (usize, R),
    ) -> Result<R, Error> {
        let end = self.start + self.len;
        if end / CHUNK_LEN == self.chunks.len() {
            self.chunks.push_back(pool.take()?);
        }
        let free = &mut self.chunks[end / CHUNK_LEN].bytes_mut()[end % CHUNK_LEN..CHUNK_LEN];
        let offered = free.len().min(room as usize);
        let (len, result) = f(&mut free[..offered]);
        assert!(len <= offered, "wrote more data than there was room for");
        self.len += len;
        self.pop(pool, 0);
        Ok(result)
    }

    pub(super) fn get(&self, offset: u32, len: u32) -> [&[u8]; 2] {
        let start = self.start + offset as usize;
        let (index, at) = (start / CHUNK_LEN, start % CHUNK_LEN);
        let first = (len as usize).min(CHUNK_LEN - at);
        let piece = |index: usize, at, len| match len {
            0 => &[],
            _ => &self.chunks[index].bytes()[at..at + len],
        };
        [
            piece(index, at, first),
            piece(index + 1, 0, len as usize - first),
        ]
    }

    /// Removes up to `len` bytes from the front.
    pub(super) fn pop(&mut self, pool: &mut Pool, len: u32) {
        let len = self.len.min(len as usize);
        self.len -= len;
        self.start += len;
        let spent;
        (spent, self.start) = match self.len {
            0 => (self.chunks.len(), 0),
            _ => (self.start / CHUNK_LEN, self.start % CHUNK_LEN),
        };
        for _ in 0..spent {
            self.chunks
                .pop_front()
                .into_iter()
                .for_each(|chunk| pool.give(chunk));
        }
    }

    pub(super) fn shrink(&mut self) {
        self.chunks.shrink_to_fit();
    }
}
