//! Receiving into a [`BufMut`], whose room safe code can fill only by copying.

use std::cell::Cell;
use std::io;

use bytes::BufMut;

/// Holds any datagram.
const SCRATCH_LEN: usize = 1 << 16;

thread_local! {
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Lends `receive` as much room as the next chunk of `buffer` has, and appends what it filled.
pub(super) fn append<T>(
    buffer: &mut impl BufMut,
    receive: impl FnOnce(&mut [u8]) -> io::Result<(usize, T)>,
) -> io::Result<(usize, T)> {
    let room = buffer.chunk_mut().len().min(SCRATCH_LEN);
    let mut scratch = SCRATCH.try_with(Cell::take).unwrap_or_default();
    scratch.resize(scratch.len().max(room), 0);
    let result = receive(&mut scratch[..room]);
    if let Ok((len, _)) = result {
        buffer.put_slice(&scratch[..len]);
    }
    let _ = SCRATCH.try_with(|kept| kept.set(scratch));
    result
}
