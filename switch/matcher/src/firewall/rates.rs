//! Counts what each peer begins, in tables that never grow.
//!
//! Forged sources can fill any table. So these are arranged such that being left out of one only
//! ever helps a peer: it is refused for what it has done itself, and for nothing else.
//!
//! All workers share them, because a peer's connections arrive at all workers.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::address::{Address, Tuple};
use crate::keyed::Keyed;
use crate::tracker::seconds;

const NANOSECONDS: u32 = 1_000_000_000;
/// Each table takes 2 MiB.
const ACCOUNT_SETS: usize = 1 << 14;
const EXCHANGE_SETS: usize = 1 << 15;
/// The seconds of silence after which a UDP exchange is over.
const EXCHANGE_TIMEOUT: u32 = 30;

/// A filter's rate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Limit {
    /// Tells its accounts from those of other filters.
    name: u64,
    /// The nanoseconds in which one new connection is paid for.
    price: u32,
    /// The most that a peer may owe: a second's worth.
    credit: u32,
}

impl Limit {
    pub(super) fn new(name: u64, per_second: NonZeroU32) -> Self {
        let per_second = per_second.get().min(NANOSECONDS);
        let price = NANOSECONDS / per_second;
        Self {
            name,
            price,
            credit: price * per_second,
        }
    }
}

/// What one peer owes under one limit. A peer without an account owes nothing.
#[derive(Clone, Copy, Default)]
struct Account {
    tag: u32,
    price: u32,
    /// The nanosecond at which all will have been paid for.
    paid: u64,
}

impl Account {
    /// In thousandths of a connection, so that accounts of different limits compare.
    fn debt(&self, now: u64) -> u64 {
        self.paid.saturating_sub(now) * 1000 / u64::from(self.price.max(1))
    }
}

#[derive(Default)]
#[repr(align(64))]
struct Accounts(Mutex<[Account; 7]>);

/// Each has an exchange's tag in its high half, and in its low half the second at which that ends.
#[derive(Default)]
#[repr(align(64))]
struct Exchanges([AtomicU64; 8]);

pub(super) struct Rates {
    keyed: Keyed,
    accounts: Box<[Accounts]>,
    exchanges: Box<[Exchanges]>,
}

/// The room for a UDP exchange that has not been seen before.
pub(super) struct Vacancy<'a>(&'a AtomicU64, u64);

impl Vacancy<'_> {
    pub(super) fn fill(self) {
        self.0.store(self.1, Relaxed);
    }
}

impl Rates {
    pub(super) fn new(keyed: Keyed) -> Self {
        Self {
            keyed,
            accounts: (0..ACCOUNT_SETS).map(|_| Accounts::default()).collect(),
            exchanges: (0..EXCHANGE_SETS).map(|_| Exchanges::default()).collect(),
        }
    }

    /// Charges `peer` for a new connection, unless it has used up its credit.
    ///
    /// A newcomer takes the place of the smallest debtor. That is another forged source, which owes
    /// for one connection, so a flood does not wipe out the debt of a peer that is being refused.
    pub(super) fn charge(&self, peer: Address, limit: Limit, now: Duration) -> bool {
        let low = if peer.is_v4() { peer.low } else { 0 };
        let (set, tag) = split(self.keyed.hash(Address { low, ..peer }, limit.name));
        let accounts = self.accounts[set % ACCOUNT_SETS].0.lock();
        let mut accounts = accounts.unwrap_or_else(PoisonError::into_inner);
        let now = now.as_secs() * u64::from(NANOSECONDS) + u64::from(now.subsec_nanos());
        let price = limit.price;
        let own = (accounts.iter()).position(|it| (it.tag, it.price) == (tag, price));
        let paid = own.map_or(now, |own| accounts[own].paid.max(now)) + u64::from(price);
        let has_credit = paid - now <= u64::from(limit.credit);
        let smallest = || (0..accounts.len()).min_by_key(|&it| accounts[it].debt(now));
        if has_credit && let Some(place) = own.or_else(smallest) {
            accounts[place] = Account { tag, price, paid };
        }
        has_credit
    }

    /// Prolongs the UDP exchange of `tuple`, or else finds it new and returns the room for it.
    ///
    /// No exchange is ever pushed out, since its next datagram would count as new. One for which
    /// there is no room cannot be told from its own later datagrams, so it does not count.
    pub(super) fn meet(&self, tuple: &Tuple, now: Duration) -> Option<Vacancy<'_>> {
        let ports = u64::from(tuple.local_port) << 16 | u64::from(tuple.remote_port);
        let local = self.keyed.hash(tuple.local, ports);
        let (set, tag) = split(self.keyed.hash(tuple.remote, local));
        let entry = u64::from(tag) << 32 | u64::from(seconds(now) + EXCHANGE_TIMEOUT);
        let mut vacant = None;
        for slot in &self.exchanges[set % EXCHANGE_SETS].0 {
            let found = slot.load(Relaxed);
            let (end, its_tag) = split(found);
            if end <= seconds(now) as usize {
                vacant = Some(slot);
            } else if its_tag == tag {
                // At most once a second, so that workers seldom take the line from each other.
                if found < entry {
                    slot.store(entry, Relaxed);
                }
                return None;
            }
        }
        vacant.map(|slot| Vacancy(slot, entry))
    }
}

/// The low half and the high half.
#[expect(clippy::cast_possible_truncation, reason = "halves are taken apart")]
fn split(word: u64) -> (usize, u32) {
    (word as u32 as usize, (word >> 32) as u32)
}
