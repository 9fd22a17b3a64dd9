//! The shield stands between the wire and the kernel's TCP. Each of its threads is two stacks.
//!
//! ```text
//!  wire ◀──▶ wire leg ┄ shield ┄ inner leg ◀──▶ kernel
//! ```
//!
//! The wire leg gets the TCP that the kernel would have got, and sends in the kernel's name, so the
//! flows on the wire stay the kernel's. The inner leg gets the TCP that the kernel sends, and may
//! send it only segments of a fixed form. The shield is trusted with nothing else.

mod diversion;
mod exemption;
mod form;
mod legs;

use std::sync::Arc;

pub use self::exemption::Exemption;
use crate::address::Tuple;
use crate::table::share_of;
use crate::{DropReason, Registry, StackId, Table};

/// The side of the shield that a stack is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leg {
    /// It faces the peers.
    Wire,
    /// It faces the kernel.
    Inner,
}

/// A thread's stacks, by [`Leg`], unless they have left.
pub(crate) type Legs = [Option<StackId>; 2];

impl Registry {
    /// Keeps remote TCP from the kernel, but for `exemptions`. It is dropped while there are no
    /// [legs](Self::set_legs).
    pub fn raise_shield(&mut self, exemptions: &[Exemption]) {
        self.edit().shield = Some(Arc::from(exemptions));
    }

    /// Makes services the shield: the wire leg and the inner leg of each of its threads. A
    /// connection finds the same thread for as long as there are as many.
    ///
    /// Unless the shield is raised they get nothing, and can only see their connections off.
    pub fn set_legs(&mut self, threads: &[[StackId; 2]]) {
        self.edit().legs = threads.iter().map(|legs| legs.map(Some)).collect();
    }
}

impl Table {
    #[inline(always)]
    pub(crate) fn leg_of(&self, stack: StackId) -> Option<Leg> {
        self.legs
            .iter()
            .find_map(|&[wire, inner]| match Some(stack) {
                it if it == wire => Some(Leg::Wire),
                it if it == inner => Some(Leg::Inner),
                _ => None,
            })
    }

    /// The stack that is `leg` to the connection of `tuple`.
    fn leg_for(&self, leg: Leg, tuple: &Tuple) -> Result<StackId, DropReason> {
        let count = u16::try_from(self.legs.len()).unwrap_or(u16::MAX);
        let thread = share_of(tuple.remote, [tuple.local_port, tuple.remote_port], count);
        let legs = self.legs.get(usize::from(thread));
        legs.and_then(|legs| legs[leg as usize])
            .ok_or(DropReason::NoShield)
    }

    /// Keeps a later stack with the same number from being taken for the shield.
    pub(crate) fn remove_leg(&mut self, stack: StackId) {
        for leg in self.legs.as_flattened_mut() {
            leg.take_if(|leg| *leg == stack);
        }
    }
}
