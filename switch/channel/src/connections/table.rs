//! The service's side of its table of connections.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::fs::FlockOperation;
use rustix::process::{Resource, getrlimit};

use super::row::ROW_WORDS;
use super::statistics::{self, SLOT_WORDS};
use super::{Connection, FORMAT, HEADER_WORDS, MAX_ROWS, MAX_STATISTICS, ROWS_USED, Statistic};
use crate::file;
use crate::layout::Layout;
use crate::region::Region;

/// A table of [`MAX_ROWS`] connections, of which only the rows in use take memory: 96 bytes each.
/// An update is a few stores, and no system call.
///
/// The process holds a lock on the file, which Linux releases however it ends. That is how the
/// switch tells a service that has died from one that has only hung up. Linux also releases it when
/// the process closes any descriptor of the file, so make no duplicate.
#[derive(Debug)]
pub struct Table {
    region: Region,
    file: OwnedFd,
}

impl Table {
    /// An empty table.
    pub fn new() -> io::Result<Self> {
        // Linux kills a process that makes a file longer than this limit.
        let limit = getrlimit(Resource::Fsize).current.map(usize::try_from);
        let limit = limit.and_then(Result::ok).unwrap_or(usize::MAX);
        let words = (HEADER_WORDS + MAX_ROWS * ROW_WORDS).min(limit / size_of::<u64>());
        if words < HEADER_WORDS {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let layout = Layout::without_pool(words);
        let file = file::create("usnet-connections", layout.file_len())?;
        rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive)?;
        let region = Region::map(file.as_fd(), layout)?;
        region.words()[0].store(FORMAT, Relaxed);
        Ok(Self { region, file })
    }

    /// Writes row `index`, unless that is beyond the table. Keep indices small.
    ///
    /// Write a row before the switch can see the segments that it describes: then no peer is ever
    /// further on than its `snd_nxt`.
    #[inline]
    pub fn set(&self, index: usize, connection: &Connection) {
        let Some(row) = self.row(index) else {
            return;
        };
        for (word, value) in row.iter().zip(connection.encode()) {
            word.store(value, Relaxed);
        }
        let rows_used = &self.region.words()[ROWS_USED];
        if rows_used.load(Relaxed) <= index as u64 {
            rows_used.fetch_max(index as u64 + 1, Relaxed);
        }
    }

    /// Frees row `index`.
    #[inline]
    pub fn clear(&self, index: usize) {
        if let Some(row) = self.row(index) {
            row[0].store(0, Relaxed);
        }
    }

    /// Writes the statistics of one `kind`, up to [`MAX_STATISTICS`]. Give them in the same order
    /// each time. A name has 1 to 32 of `a` to `z`, digits and `_`.
    pub fn set_statistics<'a>(
        &self,
        kind: Statistic,
        named: impl IntoIterator<Item = (&'a str, u64)>,
    ) {
        let (slots, _) = self.region.words()[kind.first_word()..].as_chunks::<SLOT_WORDS>();
        for ([name_words @ .., word], (name, value)) in slots[..MAX_STATISTICS].iter().zip(named) {
            word.store(value, Relaxed);
            if name_words[0].load(Relaxed) == 0 {
                // The first word goes last, since a slot counts as free without it.
                for (word, letters) in name_words.iter().zip(statistics::encode_name(name)).rev() {
                    word.store(letters, Release);
                }
            }
        }
    }

    #[inline]
    fn row(&self, index: usize) -> Option<&[AtomicU64; ROW_WORDS]> {
        let (rows, _) = self.region.words()[HEADER_WORDS..].as_chunks();
        rows.get(index)
    }
}

impl AsFd for Table {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
