//! The table in which a service publishes its TCP connections and statistics, so that the switch
//! can list them, and reset the peers when the service has died.
//!
//! The service makes a [`Table`], keeps it up to date, and passes it to each switch that it attaches
//! to. The switch holds it as a [`Published`], and believes none of it.

mod published;
mod row;
mod statistics;
mod table;
#[cfg(feature = "tcp")]
mod tcp;
#[cfg(test)]
mod tests;

pub use published::Published;
pub use row::{Connection, State};
pub use statistics::{MAX_STATISTICS, Statistic};
pub use table::Table;

/// The most rows in a table.
pub const MAX_ROWS: usize = 1 << 20;

/// The first word of the file: `usnetc`, and the format's version.
const FORMAT: u64 = u64::from_be_bytes(*b"usnetc\x00\x01");
/// The word that counts the rows that have ever been used.
const ROWS_USED: usize = 1;
/// The word at which the statistics begin.
const FIRST_SLOT: usize = 8;
/// The words before the rows.
const HEADER_WORDS: usize = 1024;
const _: () = assert!(
    FIRST_SLOT + Statistic::KINDS * MAX_STATISTICS * statistics::SLOT_WORDS <= HEADER_WORDS
);
