//! Bytes that wait: for the peer's acknowledgement, or for the reader.

use std::collections::VecDeque;

use crate::Error;
use crate::buffers::{Buffer, Pool};
use crate::seq::count;

/// As long as any packet, so that a packet's data lies in at most two chunks.
pub(crate) const CHUNK_LEN: usize = 64 << 10;
/// Up to this much lies on the heap. In a chunk, a short message would cost a page and a TLB entry.
const SHORT_LEN: usize = 1024;

/// A queue of bytes that holds only as many chunks as it needs, and none while empty.
#[derive(Default)]
pub(crate) struct Queue {
    /// Holds the data while there are no chunks.
    short: Vec<u8>,
    chunks: VecDeque<Buffer>,
    /// Where the data starts in `short`, or in the first chunk.
    start: usize,
    len: usize,
}

impl Queue {
    pub(crate) fn len(&self) -> u32 {
        count(self.len)
    }

    /// Appends all of `data`, or nothing.
    pub(crate) fn push(&mut self, pool: &mut Pool, mut data: &[u8]) -> Result<(), Error> {
        if self.chunks.is_empty() && self.short.len() + data.len() <= SHORT_LEN {
            self.short.extend_from_slice(data);
            self.len += data.len();
            return Ok(());
        }
        self.reserve(pool, data.len())?;
        while !data.is_empty() {
            let len = copy(data, self.free());
            self.len += len;
            data = &data[len..];
        }
        Ok(())
    }

    /// Lends `f` between 1 and `room` bytes, and appends as many as it says.
    pub(crate) fn push_with<R>(
        &mut self,
        pool: &mut Pool,
        room: u32,
        f: impl FnOnce(&mut [u8]) -> (usize, R),
    ) -> Result<R, Error> {
        self.reserve(pool, 1)?;
        let free = self.free();
        let offered = free.len().min(room as usize);
        let (len, result) = f(&mut free[..offered]);
        assert!(len <= offered, "wrote more data than there was room for");
        self.len += len;
        self.pop(pool, 0);
        Ok(result)
    }

    /// Makes the chunks hold the data, with room for `more`.
    fn reserve(&mut self, pool: &mut Pool, more: usize) -> Result<(), Error> {
        while self.chunks.len() * CHUNK_LEN < self.start + self.len + more {
            let mut chunk = pool.take()?;
            copy(&self.short, chunk.bytes_mut());
            self.short.clear();
            self.chunks.push_back(chunk);
        }
        Ok(())
    }

    fn free(&mut self) -> &mut [u8] {
        let end = self.start + self.len;
        &mut self.chunks[end / CHUNK_LEN].bytes_mut()[end % CHUNK_LEN..CHUNK_LEN]
    }

    /// The data from `offset` on, as far as it lies in one piece.
    #[inline]
    pub(crate) fn stretch(&self, offset: usize) -> &[u8] {
        let (start, left) = (self.start + offset, self.len - offset);
        match self.chunks.get(start / CHUNK_LEN) {
            Some(chunk) => {
                let rest = &chunk.bytes()[start % CHUNK_LEN..CHUNK_LEN];
                &rest[..left.min(rest.len())]
            }
            None => self.short.get(start..).unwrap_or_default(),
        }
    }

    /// `len` bytes, at most [`CHUNK_LEN`], from `offset` on.
    #[inline]
    pub(crate) fn get(&self, offset: u32, len: u32) -> [&[u8]; 2] {
        let (offset, len) = (offset as usize, len as usize);
        let first = self.stretch(offset);
        match first.get(..len) {
            Some(all) => [all, &[]],
            None => {
                let second = self.stretch(offset + first.len());
                [first, &second[..len - first.len()]]
            }
        }
    }

    /// Copies from the front as much as fits, and returns how much that is.
    pub(crate) fn peek(&self, buffer: &mut [u8]) -> usize {
        let mut filled = 0;
        while filled < self.len.min(buffer.len()) {
            filled += copy(self.stretch(filled), &mut buffer[filled..]);
        }
        filled
    }

    /// Removes up to `len` bytes from the front.
    #[inline]
    pub(crate) fn pop(&mut self, pool: &mut Pool, len: u32) {
        let len = self.len.min(len as usize);
        self.len -= len;
        self.start += len;
        let mut spent = self.start / CHUNK_LEN;
        self.start %= CHUNK_LEN;
        if self.len == 0 {
            (spent, self.start) = (self.chunks.len(), 0);
            self.short.clear();
        }
        if spent > 0 {
            self.release(pool, spent);
        }
    }

    #[inline(never)]
    fn release(&mut self, pool: &mut Pool, chunks: usize) {
        self.chunks
            .drain(..chunks)
            .for_each(|chunk| pool.give(chunk));
    }

    /// Frees the memory that only a busy queue needs.
    pub(crate) fn shrink(&mut self) {
        self.short.shrink_to_fit();
        self.chunks.shrink_to_fit();
    }
}

/// Copies as much as fits, and returns how much that is.
pub(crate) fn copy(from: &[u8], to: &mut [u8]) -> usize {
    let len = from.len().min(to.len());
    to[..len].copy_from_slice(&from[..len]);
    len
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_leave_as_they_came() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut queue, mut model) = (Queue::default(), Vec::new());
        let mut pool = Pool::new(CHUNK_LEN);
        for _ in 0..5000 {
            let mut data = vec![0; random.usize(..100_000) >> random.u32(..16)];
            random.fill(&mut data);
            match random.u8(..8) {
                0..3 => {
                    queue.push(&mut pool, &data).unwrap();
                    model.extend(&data);
                }
                3 => {
                    let fill = |room: &mut [u8]| [copy(&data, room); 2].into();
                    model.extend(&data[..queue.push_with(&mut pool, 5000, fill).unwrap()]);
                }
                4..7 => {
                    queue.pop(&mut pool, count(4 * data.len()));
                    model.drain(..model.len().min(4 * data.len()));
                }
                _ => queue.shrink(),
            }
            let len = queue.peek(&mut data);
            assert_eq!(data[..len], model[..model.len().min(data.len())]);
            let offset = random.usize(..=model.len());
            let len = random.usize(..=CHUNK_LEN.min(model.len() - offset));
            let pieces = queue.get(count(offset), count(len));
            assert_eq!(pieces.concat(), model[offset..][..len]);
            assert!(queue.chunks.len() <= model.len().div_ceil(CHUNK_LEN) + 1);
        }
    }
}
