//! A record of what the control half has done, for mending a fault from afar.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::reg::{self, Reg};

const NOTES_KEPT: usize = 256;
const ACCESSES_KEPT: usize = 48;

/// Logs a message, and adds it to the bus's trace if there is one.
macro_rules! note {
    ($bus:expr, $level:ident, $($message:tt)+) => {{
        log::log!(log::Level::$level, $($message)+);
        if let Some(trace) = &$bus.trace {
            trace.note($bus.now(), format!($($message)+));
        }
    }};
}
pub(crate) use note;

/// The latest steps and register accesses of a [`Card`](crate::Card), up to its shutdown. Clones
/// share one record. It leaves out values that could hold an address, a serial number or a key.
#[derive(Clone, Debug, Default)]
pub struct Trace(Arc<Mutex<Record>>);

#[derive(Debug, Default)]
struct Record {
    notes: VecDeque<(Instant, String)>,
    /// Each with the number of times that it was made in a row.
    accesses: VecDeque<(Access, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Access {
    verb: &'static str,
    offset: u32,
    value: Option<u32>,
}

impl Trace {
    /// The steps and findings since the last call, each with its time on the device's clock.
    pub fn take_notes(&self) -> Vec<(Instant, String)> {
        self.record().notes.drain(..).collect()
    }

    /// The last register accesses, oldest first, one to a line. The queues' are not among them.
    pub fn accesses(&self) -> Vec<String> {
        let line = |(access, times): &(Access, u64)| match times {
            1 => access.to_string(),
            _ => format!("{access}, {times} times"),
        };
        self.record().accesses.iter().map(line).collect()
    }

    pub(crate) fn note(&self, time: Instant, text: String) {
        push(&mut self.record().notes, (time, text), NOTES_KEPT);
    }

    pub(crate) fn access(&self, verb: &'static str, register: Reg, value: u32) {
        let access = Access {
            verb,
            offset: register.0,
            // All ones says nothing but that the card is gone.
            value: (value == u32::MAX || !reg::is_private(register)).then_some(value),
        };
        let accesses = &mut self.record().accesses;
        match accesses.back_mut() {
            Some((last, times)) if *last == access => *times += 1,
            _ => push(accesses, (access, 1), ACCESSES_KEPT),
        }
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn push<T>(list: &mut VecDeque<T>, item: T, limit: usize) {
    if list.len() == limit {
        list.pop_front();
    }
    list.push_back(item);
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:5} {:#07x} ", self.verb, self.offset)?;
        match self.value {
            Some(value) => write!(f, "{value:#010x}"),
            None => f.write_str("(private)"),
        }
    }
}
