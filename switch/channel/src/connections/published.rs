//! The switch's side of a service's table of connections.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use rustix::process::{FlockType, fcntl_getlk};

use super::row::ROW_WORDS;
use super::statistics::{self, SLOT_WORDS};
use super::{Connection, FORMAT, HEADER_WORDS, MAX_ROWS, MAX_STATISTICS, ROWS_USED, Statistic};
use crate::file;

const WORD_LEN: usize = size_of::<u64>();

/// A file that a service calls its table. It is read and never mapped, so nothing that the service
/// does to it can make the reader fault.
#[derive(Clone, Copy, Debug)]
pub struct Published<'a>(BorrowedFd<'a>);

impl<'a> Published<'a> {
    /// Checks that `file` is in memory, since reading any other could wait for good, and that it
    /// has the one format that there is.
    pub fn new(file: BorrowedFd<'a>) -> io::Result<Self> {
        let flaw = if rustix::fs::fcntl_get_seals(file).is_err() {
            "the table of connections is no memory file; make it with memfd_create"
        } else if file::read_word(file, 0).ok() != Some(FORMAT) {
            "the table of connections has an unknown format; update usnetd"
        } else {
            return Ok(Self(file));
        };
        Err(io::Error::new(io::ErrorKind::InvalidInput, flaw))
    }

    /// Whether the service has ended: no other process holds the lock that it took.
    pub fn is_abandoned(self) -> bool {
        matches!(fcntl_getlk(self.0, &FlockType::WriteLock.into()), Ok(None))
    }

    /// How many rows have ever been used, at most [`MAX_ROWS`].
    pub fn rows(self) -> usize {
        let rows_used = file::read_word(self.0, ROWS_USED).unwrap_or(0);
        usize::try_from(rows_used).map_or(MAX_ROWS, |rows| rows.min(MAX_ROWS))
    }

    /// The connections in `rows`. While the service runs, one may be partly stale. What cannot be
    /// read counts as free.
    pub fn read(self, rows: Range<usize>) -> Vec<Connection> {
        let (start, end) = (rows.start.min(MAX_ROWS), rows.end.min(MAX_ROWS));
        let mut rows = vec![[[0; WORD_LEN]; ROW_WORDS]; end.saturating_sub(start)];
        let position = (HEADER_WORDS + start * ROW_WORDS) * WORD_LEN;
        let bytes = rows.as_flattened_mut().as_flattened_mut();
        let _ = rustix::io::pread(self.0, bytes, position as u64);
        let rows = rows.into_iter().map(|row| row.map(u64::from_ne_bytes));
        rows.filter_map(Connection::decode).collect()
    }

    /// The statistics of one `kind`: at most [`MAX_STATISTICS`], each with a name of 1 to 32 of `a`
    /// to `z`, digits and `_`. Names may repeat, and values may go down.
    pub fn statistics(self, kind: Statistic) -> Vec<(String, u64)> {
        let mut slots = [[[0; WORD_LEN]; SLOT_WORDS]; MAX_STATISTICS];
        let bytes = slots.as_flattened_mut().as_flattened_mut();
        let _ = rustix::io::pread(self.0, bytes, (kind.first_word() * WORD_LEN) as u64);
        let named = slots.iter().filter_map(|[name @ .., value]| {
            let name = statistics::decode_name(name.as_flattened())?;
            Some((name.into(), u64::from_ne_bytes(*value)))
        });
        named.collect()
    }
}
