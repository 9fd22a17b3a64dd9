//! The locks that the two ports and the firmware share.
//!
//! A driver *claims* a resource by a bit of SW_FW_SYNC, which it may change only under two *locks*:
//! SMBI against the other port's driver, and SWESMBI or REGSMP against the firmware.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::busy::millis;
use crate::device::Device;
use crate::register_file::{flag, is_set};
use crate::registers::Reg;
use crate::{Kind, Rule};

// Bits of SW_FW_SYNC.
const RESOURCES: [u32; 4] = [0, 1, 2, 3];
const FIRMWARE_SHIFT: u32 = 5;
const MANAGEMENT: u32 = 10;
const REGSMP: u32 = 31;
// SWSM's two bits are kept above them.
const SMBI: u32 = 32;
const SWESMBI: u32 = 33;

const LOCK_PATIENCE: Duration = millis(100);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Resource {
    /// This port's PHY, or its module's I2C bus.
    Phy,
    /// The MAC registers that both ports use.
    Mac,
    /// The X550's interface for firmware commands.
    Management,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    Port(u8),
    Firmware,
}

#[derive(Clone, Copy)]
struct Hold {
    holder: Holder,
    since: Duration,
    until: Duration,
}

/// Who holds each bit. The two ports of a controller have clones of one value.
#[derive(Clone)]
pub(crate) struct Semaphores(Arc<Mutex<[Option<Hold>; 34]>>);

impl Default for Semaphores {
    fn default() -> Self {
        Self(Arc::new(Mutex::new([None; 34])))
    }
}

impl Semaphores {
    fn table(&self) -> MutexGuard<'_, [Option<Hold>; 34]> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn release_all(&self) {
        self.table().fill(None);
    }
}

impl Device {
    fn me(&self) -> Holder {
        Holder::Port(self.spec.port & 1)
    }

    fn sibling(&self) -> Holder {
        Holder::Port(!self.spec.port & 1)
    }

    fn firmware_lock(&self) -> u32 {
        if self.spec.kind.is_82599() {
            SWESMBI
        } else {
            REGSMP
        }
    }

    fn claim_patience(&self) -> Duration {
        Duration::from_secs(if self.spec.kind == Kind::X550 { 5 } else { 1 })
    }

    fn hold(&self, bit: u32) -> Option<Hold> {
        self.semaphores.table()[bit as usize].filter(|hold| self.spec.clock.now() < hold.until)
    }

    fn is_mine(&self, bit: u32) -> bool {
        self.hold(bit).is_some_and(|hold| hold.holder == self.me())
    }

    /// Whether somebody else holds `bit`, and has not yet had `patience` to let go.
    fn is_theirs(&self, bit: u32, patience: Duration) -> bool {
        let is_recent = |hold: Hold| self.spec.clock.now() < hold.since + patience;
        self.hold(bit)
            .is_some_and(|hold| hold.holder != self.me() && is_recent(hold))
    }

    /// Gives `bit` to `holder` for `time`, if it is free. Returns whether it was.
    fn grant(&self, bit: u32, holder: Holder, time: Duration) -> bool {
        let (since, mut table) = (self.spec.clock.now(), self.semaphores.table());
        let slot = &mut table[bit as usize];
        let is_free = slot.is_none_or(|hold| hold.until <= since);
        if is_free {
            let until = since.saturating_add(time);
            *slot = Some(Hold {
                holder,
                since,
                until,
            });
        }
        is_free
    }

    fn take(&self, bit: u32) -> bool {
        self.grant(bit, self.me(), Duration::MAX)
    }

    fn clear(&mut self, bit: u32, patience: Duration, what: &str) {
        if self.is_theirs(bit, patience) {
            let detail = format!("another's {what} was broken within {patience:?}");
            self.violations.report(Rule::Semaphore, detail);
        }
        self.semaphores.table()[bit as usize] = None;
    }

    pub(crate) fn require(&mut self, resource: Resource, action: &str) {
        let bit = match resource {
            Resource::Phy => self.phy_bit(),
            Resource::Mac => 3,
            Resource::Management => MANAGEMENT,
        };
        if !self.is_mine(bit) {
            let detail = format!("{action} without the {resource:?} semaphore");
            self.violations.report(Rule::Semaphore, detail);
        }
    }

    fn phy_bit(&self) -> u32 {
        1 + u32::from(self.spec.port & 1)
    }

    /// SWSM. While firmware has the second lock, SWESMBI does not read back.
    pub(crate) fn peek_locks(&self) -> u32 {
        let by_a_driver = self
            .hold(SWESMBI)
            .is_some_and(|hold| hold.holder != Holder::Firmware);
        flag(self.hold(SMBI).is_some(), 0) | flag(by_a_driver, 1)
    }

    /// SW_FW_SYNC.
    pub(crate) fn peek_claims(&self) -> u32 {
        let (now, table) = (self.spec.clock.now(), self.semaphores.table());
        let is_held = |hold: &Option<Hold>| hold.is_some_and(|hold| now < hold.until);
        (0..32)
            .zip(table.iter())
            .map(|(bit, hold)| flag(is_held(hold), bit))
            .sum()
    }

    /// The read that finds SMBI or REGSMP free takes it.
    pub(crate) fn read_semaphores(&self, reg: Reg) -> u32 {
        match reg {
            Reg::SWSM => flag(!self.take(SMBI), 0) | self.peek_locks() & !1,
            _ if self.spec.kind.is_82599() => self.peek_claims(),
            _ => flag(!self.take(REGSMP), REGSMP) | self.peek_claims() & !(1 << REGSMP),
        }
    }

    pub(crate) fn write_locks(&mut self, value: u32) {
        if is_set(value, 1) {
            self.take(SWESMBI);
        } else if is_set(self.peek_locks(), 1) {
            self.clear(SWESMBI, LOCK_PATIENCE, "lock");
        }
        if !is_set(value, 0) {
            self.clear(SMBI, LOCK_PATIENCE, "lock");
        }
    }

    pub(crate) fn write_claims(&mut self, value: u32) {
        let (old, patience) = (self.peek_claims(), self.claim_patience());
        let is_locked = self.is_mine(SMBI) && self.is_mine(self.firmware_lock());
        // Only the 82599 lets software clear the firmware's claims.
        for bit in RESOURCES.map(|bit| bit + FIRMWARE_SHIFT) {
            if self.spec.kind.is_82599() && is_set(old & !value, bit) {
                self.clear(bit, patience, "claim");
            }
        }
        for bit in RESOURCES.into_iter().chain([MANAGEMENT]) {
            if !is_set(old ^ value, bit) {
                continue;
            }
            if !is_locked {
                let detail = "a claim was changed without both locks on SW_FW_SYNC";
                self.violations.report(Rule::Semaphore, detail);
            }
            if is_set(value, bit) {
                if self.is_theirs(bit + FIRMWARE_SHIFT, patience) {
                    let detail = "a resource was claimed while firmware held it";
                    self.violations.report(Rule::Semaphore, detail);
                }
                self.take(bit);
            } else {
                if bit == self.phy_bit() {
                    let action = "the PHY was released during an MDIO cycle";
                    self.forbid_during(self.operations.mdio, action);
                }
                self.clear(bit, patience, "claim");
            }
        }
        if !is_set(value, REGSMP) {
            self.clear(REGSMP, LOCK_PATIENCE, "lock");
        }
    }

    pub(crate) fn claim_for_firmware(&self, time: Duration) {
        for bit in RESOURCES
            .into_iter()
            .filter(|&bit| self.hold(bit).is_none())
        {
            self.grant(bit + FIRMWARE_SHIFT, Holder::Firmware, time);
        }
    }

    pub(crate) fn claim_for_sibling(&self, time: Duration) {
        for bit in RESOURCES.into_iter().filter(|&bit| bit != self.phy_bit()) {
            self.grant(bit, self.sibling(), time);
        }
    }

    pub(crate) fn lock_for_others(&self, time: Duration) {
        self.grant(SMBI, self.sibling(), time / 2);
        self.grant(self.firmware_lock(), Holder::Firmware, time);
    }

    pub(crate) fn abandon_semaphores(&self) {
        for bit in RESOURCES.into_iter().chain([SMBI, self.firmware_lock()]) {
            self.grant(bit, self.sibling(), Duration::MAX);
        }
    }
}
