//! A hierarchical timer wheel with one timer per connection.

use crate::seq::count;
use crate::time::{Micros, NEVER};

/// Timers fire up to this much late, and never early.
const TICK: Micros = 128;
const SLOT_BITS: u32 = 6;
const SLOTS: usize = 1 << SLOT_BITS;
/// Enough for any tick.
const LEVELS: usize = 10;

#[derive(Clone, Copy)]
struct Timer {
    at: Micros,
    slot: u32,
    position: u32,
}

const UNSET: Timer = Timer {
    at: NEVER,
    slot: 0,
    position: 0,
};

/// One timer for each of many small keys. Times are in microseconds, and `u64::MAX` is never.
///
/// A timer sits on the level of the highest digit in which its tick differs from the present one,
/// and moves down when its slot comes up.
pub struct Wheel {
    tick: u64,
    /// By key.
    timers: Vec<Timer>,
    /// The keys in each slot, level after level.
    slots: Vec<Vec<usize>>,
    occupied: [u64; LEVELS],
    /// No later than the start of the first occupied slot.
    earliest: Micros,
}

impl Default for Wheel {
    fn default() -> Self {
        Self {
            tick: 0,
            timers: Vec::new(),
            slots: vec![Vec::new(); LEVELS * SLOTS],
            occupied: [0; LEVELS],
            earliest: NEVER,
        }
    }
}

impl Wheel {
    /// Makes `key` fire no later than `at`. An earlier setting stands: most deadlines only ever
    /// recede, and one needless firing is cheaper than moving the timer for every packet.
    #[inline]
    pub fn set_by(&mut self, key: usize, at: Micros) {
        if self.timers.get(key).is_none_or(|timer| at < timer.at) {
            self.set(key, at);
        }
    }

    fn set(&mut self, key: usize, at: Micros) {
        if key >= self.timers.len() {
            self.timers.resize(key + 1, UNSET);
        }
        self.cancel(key);
        if at != NEVER {
            self.insert(key, at);
        }
    }

    fn insert(&mut self, key: usize, at: Micros) {
        let tick = at.div_ceil(TICK).max(self.tick);
        let level = ((tick ^ self.tick) | 1).ilog2() / SLOT_BITS;
        let digit = usize::from((tick >> (level * SLOT_BITS)).to_le_bytes()[0]) % SLOTS;
        let start = tick >> (level * SLOT_BITS) << (level * SLOT_BITS);
        self.earliest = self.earliest.min(start.saturating_mul(TICK));
        self.occupied[level as usize] |= 1 << digit;
        let slot = level as usize * SLOTS + digit;
        let position = self.slots[slot].len();
        self.slots[slot].push(key);
        self.timers[key] = Timer {
            at,
            slot: count(slot),
            position: count(position),
        };
    }

    /// Stops the timer of `key`, if it runs.
    pub fn cancel(&mut self, key: usize) {
        let Some(timer) = self.timers.get_mut(key).filter(|timer| timer.at != NEVER) else {
            return;
        };
        let Timer { slot, position, .. } = std::mem::replace(timer, UNSET);
        let slot = slot as usize;
        let keys = &mut self.slots[slot];
        keys.swap_remove(position as usize);
        if let Some(&moved) = keys.get(position as usize) {
            self.timers[moved].position = position;
        } else if keys.is_empty() {
            keys.shrink_to(SLOTS);
            self.occupied[slot / SLOTS] &= !(1 << (slot % SLOTS));
        }
    }

    /// When to call [`Self::pop`].
    pub fn deadline(&self) -> Micros {
        self.earliest
    }

    /// Takes a timer that is due.
    pub fn pop(&mut self, now: Micros) -> Option<usize> {
        self.pop_or_defer(now, |_| 0)
    }

    /// Like [`Self::pop`]. A timer that moves down goes to its `present` deadline, if that has
    /// receded, so that needless firings come in batches and wake nobody one by one.
    pub(crate) fn pop_or_defer(
        &mut self,
        now: Micros,
        present: impl Fn(usize) -> Micros,
    ) -> Option<usize> {
        while self.earliest <= now {
            let first = self.first_slot();
            self.earliest = first.map_or(NEVER, |(_, start)| start.saturating_mul(TICK));
            let (slot, start) = first.filter(|_| self.earliest <= now)?;
            self.tick = start;
            // A whole slot moves down before any timer fires, so that lower levels stay earlier.
            while let Some(&key) = self.slots[slot].last() {
                let at = self.timers[key].at;
                self.cancel(key);
                if slot < SLOTS {
                    return Some(key);
                }
                self.set(key, present(key).max(at));
            }
        }
        self.tick = self.tick.max(now / TICK);
        None
    }

    /// The occupied slot that comes up next, and its first tick.
    fn first_slot(&self) -> Option<(usize, u64)> {
        let level = self.occupied.iter().position(|&slots| slots != 0)?;
        let digit = self.occupied[level].trailing_zeros();
        let shift = level * SLOT_BITS as usize;
        let start = (self.tick >> shift & !(SLOTS as u64 - 1) | u64::from(digit)) << shift;
        Some((level * SLOTS + digit as usize, start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_fire_once_and_on_time() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut wheel, mut model, mut now) = (Wheel::default(), [NEVER; 50], 0);
        for _ in 0..50_000 {
            let (key, scale) = (random.usize(..model.len()), random.u32(1..36));
            match random.u8(..8) {
                0 => {
                    wheel.cancel(key);
                    model[key] = NEVER;
                }
                1..5 => {
                    let at = now + random.u64(..1 << scale);
                    wheel.set_by(key, at);
                    model[key] = model[key].min(at);
                }
                _ => {
                    now += random.u64(..1 << (scale * 3 / 4));
                    while let Some(key) = wheel.pop(now) {
                        assert!(std::mem::replace(&mut model[key], NEVER) <= now);
                    }
                    assert!(wheel.deadline() > now);
                }
            }
            let first = model.iter().min().unwrap().saturating_add(TICK);
            assert!(wheel.deadline() <= first);
        }
    }

    #[test]
    fn a_deadline_that_has_receded_wakes_nobody_at_its_old_time() {
        let mut wheel = Wheel::default();
        (0..8).for_each(|key| wheel.set_by(key, 41_000 + 1000 * key as Micros));
        assert_eq!(wheel.pop_or_defer(wheel.deadline(), |_| 200_000), None);
        assert!(wheel.deadline() > 190_000);
    }
}
