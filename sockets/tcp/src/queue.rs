//! Bytes that wait: for the peer's acknowledgement, or for the reader.

use std::collections::VecDeque;

use crate::buffers::{CHUNK_LEN, Chunk, ChunkPool};
use crate::seq::count;

/// Up to this much lies on the heap. In a chunk, a short message would cost a page and a TLB entry.
const SHORT_LEN: usize = 1024;
/// What a queue may hold on the heap when it can get no chunk, so that no connection ever starves.
pub(crate) const GUARANTEED_LEN: usize = 4096;

/// A queue of bytes that holds only as many chunks as it needs, and none while empty.
#[derive(Default)]
pub(crate) struct Queue {
    /// Holds the data while there are no chunks.
    short: Vec<u8>,
    /// All but the last are charged in full.
    chunks: VecDeque<Chunk>,
    /// Where the data starts in `short`, or in the first chunk.
    start: usize,
    len: u32,
    /// How far from the start [`Self::write_ahead`] has reached, or 0.
    reach: u32,
}

impl Queue {
    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    fn stored(&self) -> usize {
        self.len as usize
    }

    /// Appends as much of `data` as there is memory for, and returns how much that is.
    #[inline(always)]
    pub(crate) fn push(&mut self, pool: &mut ChunkPool, data: &[u8]) -> usize {
        let end = self.start + self.stored();
        if self.chunks.is_empty() && end + data.len() <= SHORT_LEN {
            self.short.truncate(end);
            self.short.extend_from_slice(data);
        } else if let Some(space) = self.chunk_space(end, data.len()) {
            space.copy_from_slice(data);
        } else {
            return self.grow_and_push(pool, data);
        }
        self.len += count(data.len());
        data.len()
    }

    #[inline(never)]
    fn grow_and_push(&mut self, pool: &mut ChunkPool, data: &[u8]) -> usize {
        let len = self.make_room(pool, data.len());
        self.write(self.stored(), &data[..len]);
        self.len += count(len);
        len
    }

    /// `len` bytes from `at` on, if they lie in what one chunk already has.
    fn chunk_space(&mut self, at: usize, len: usize) -> Option<&mut [u8]> {
        let chunk = self.chunks.get_mut(at / CHUNK_LEN)?;
        chunk
            .bytes_mut()
            .get_mut(at % CHUNK_LEN..at % CHUNK_LEN + len)
    }

    /// Lends `f` between 1 and `room` bytes, if there is memory, and appends as many as it says.
    pub(crate) fn push_with<R>(
        &mut self,
        pool: &mut ChunkPool,
        room: u32,
        f: impl FnOnce(&mut [u8]) -> (usize, R),
    ) -> Option<R> {
        let rest_of_chunk = CHUNK_LEN - (self.start + self.stored()) % CHUNK_LEN;
        let offered = self.make_room(pool, rest_of_chunk.min(room as usize));
        if offered == 0 {
            return None;
        }
        let (len, result) = f(&mut self.space(self.stored())[..offered]);
        assert!(len <= offered, "wrote more data than there was room for");
        self.len += count(len);
        self.pop(pool, 0);
        Some(result)
    }

    /// Puts `data` in place `gap` bytes past the end, if there is memory for it and for the gap.
    /// Filling the gap then cannot fail.
    pub(crate) fn write_ahead(&mut self, pool: &mut ChunkPool, gap: u32, data: &[u8]) -> bool {
        let offset = self.stored() + gap as usize;
        let reach = offset + data.len();
        if !self.reserve(pool, reach) {
            self.release_spare(pool);
            return false;
        }
        self.reach = self.reach.max(count(reach));
        self.write(offset, data);
        true
    }

    /// Appends `len` bytes that [`Self::write_ahead`] has put in place.
    pub(crate) fn extend(&mut self, len: u32) {
        self.len += len;
    }

    /// How far past the end [`Self::write_ahead`] has reached.
    pub(crate) fn written_ahead(&self) -> u32 {
        self.reach.saturating_sub(self.len)
    }

    /// Forgets what was written ahead and not appended.
    pub(crate) fn drop_ahead(&mut self, pool: &mut ChunkPool) {
        self.reach = 0;
        self.release_spare(pool);
    }

    /// Makes room for up to `more` bytes at the end, and returns for how many.
    fn make_room(&mut self, pool: &mut ChunkPool, more: usize) -> usize {
        match self.reserve(pool, self.stored() + more) {
            true => more,
            false => self.make_some_room(more),
        }
    }

    #[cold]
    fn make_some_room(&mut self, more: usize) -> usize {
        if let Some(last) = self.chunks.back() {
            let end = (self.chunks.len() - 1) * CHUNK_LEN + last.bytes().len();
            return more.min(end - self.start - self.stored());
        }
        self.short.truncate(self.start + self.stored());
        self.short.drain(..self.start);
        self.start = 0;
        let more = more.min(GUARANTEED_LEN - self.stored());
        if self.short.try_reserve_exact(more).is_err() {
            return 0;
        }
        self.short.resize(self.stored() + more, 0);
        more
    }

    /// Makes the chunks hold the data, with room for `len` bytes in all, if the pool allows.
    fn reserve(&mut self, pool: &mut ChunkPool, len: usize) -> bool {
        let end = self.start + len;
        loop {
            let spanned = self.chunks.len() * CHUNK_LEN;
            if let Some(last) = self.chunks.back_mut() {
                if !pool.grow(last, (end + CHUNK_LEN).saturating_sub(spanned)) {
                    return false;
                } else if end <= spanned {
                    return true;
                }
            }
            let Some(mut chunk) = pool.take((end - spanned).min(CHUNK_LEN)) else {
                return false;
            };
            copy(&self.short, chunk.bytes_mut());
            self.short.clear();
            self.chunks.push_back(chunk);
        }
    }

    /// Returns the chunks at the end that hold nothing.
    fn release_spare(&mut self, pool: &mut ChunkPool) {
        self.pop(pool, 0);
        let needed = (self.start + self.len.max(self.reach) as usize).div_ceil(CHUNK_LEN);
        let spare = self.chunks.drain(needed.min(self.chunks.len())..);
        spare.for_each(|chunk| pool.give(chunk));
    }

    /// There must be room.
    fn write(&mut self, mut offset: usize, mut data: &[u8]) {
        while !data.is_empty() {
            let len = copy(data, self.space(offset));
            assert!(len > 0, "no room was made");
            offset += len;
            data = &data[len..];
        }
    }

    /// The memory from `offset` on, as far as it lies in one piece.
    fn space(&mut self, offset: usize) -> &mut [u8] {
        let at = self.start + offset;
        match self.chunks.get_mut(at / CHUNK_LEN) {
            Some(chunk) => &mut chunk.bytes_mut()[at % CHUNK_LEN..],
            None => &mut self.short[at..],
        }
    }

    /// The data from `offset` on, as far as it lies in one piece.
    #[inline]
    pub(crate) fn contiguous(&self, offset: usize) -> &[u8] {
        let at = self.start + offset;
        let rest = match self.chunks.get(at / CHUNK_LEN) {
            Some(chunk) => &chunk.bytes()[at % CHUNK_LEN..],
            None => self.short.get(at..).unwrap_or_default(),
        };
        &rest[..rest.len().min(self.stored() - offset)]
    }

    /// `len` bytes, at most [`CHUNK_LEN`], from `offset` on.
    #[inline]
    pub(crate) fn get(&self, offset: u32, len: u32) -> [&[u8]; 2] {
        let (offset, len) = (offset as usize, len as usize);
        let first = self.contiguous(offset);
        match first.get(..len) {
            Some(all) => [all, &[]],
            None => {
                let second = self.contiguous(offset + first.len());
                [first, &second[..len - first.len()]]
            }
        }
    }

    /// Copies from the front as much as fits, and returns how much that is.
    pub(crate) fn peek(&self, buffer: &mut [u8]) -> usize {
        let mut filled = 0;
        while filled < self.stored().min(buffer.len()) {
            filled += copy(self.contiguous(filled), &mut buffer[filled..]);
        }
        filled
    }

    /// Removes up to `len` bytes from the front.
    #[inline]
    pub(crate) fn pop(&mut self, pool: &mut ChunkPool, len: u32) {
        let len = self.stored().min(len as usize);
        self.len -= count(len);
        self.start += len;
        let mut spent = self.start / CHUNK_LEN;
        self.start %= CHUNK_LEN;
        self.reach = self.reach.saturating_sub(count(len));
        if self.len == 0 && self.reach == 0 {
            spent = self.chunks.len();
            self.start = 0;
            self.short.clear();
        }
        if spent > 0 {
            self.release(pool, spent);
        }
    }

    #[inline(never)]
    fn release(&mut self, pool: &mut ChunkPool, chunks: usize) {
        for chunk in (0..chunks).map_while(|_| self.chunks.pop_front()) {
            pool.give(chunk);
        }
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
        for limit in [0, 10_000, 200_000, usize::MAX] {
            compare_with_model(limit);
        }
    }

    fn compare_with_model(limit: usize) {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut queue, mut model) = (Queue::default(), Vec::new());
        let mut pool = ChunkPool::new(limit);
        for _ in 0..2000 {
            let mut data = vec![0; random.usize(..100_000) >> random.u32(..16)];
            random.fill(&mut data);
            match random.u8(..8) {
                0..2 => {
                    let len = queue.push(&mut pool, &data);
                    assert!(len == data.len() || limit != usize::MAX);
                    assert!(len > 0 || data.is_empty() || !model.is_empty());
                    model.extend(&data[..len]);
                }
                2 => {
                    let (first, second) = data.split_at(data.len() / 2);
                    if queue.write_ahead(&mut pool, count(first.len()), second) {
                        assert_eq!(queue.push(&mut pool, first), first.len());
                        queue.extend(count(second.len()));
                        model.extend(&data);
                    }
                    queue.drop_ahead(&mut pool);
                }
                3 => {
                    let fill = |room: &mut [u8]| [copy(&data, room); 2].into();
                    model.extend(&data[..queue.push_with(&mut pool, 5000, fill).unwrap_or(0)]);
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
            assert!(pool.resident() <= limit);
        }
    }
}
