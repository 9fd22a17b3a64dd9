//! Remembers which service a local address and port led to, so that most packets need no search.

use crate::address::{Address, Tuple};
use crate::tables::HolderId;
use crate::{Place, StackId};

const SLOTS: usize = 4096;
/// One step of the generation, which stands above the protocol and port in a key.
const GENERATION: u64 = 1 << 24;

/// The service that gets a packet which belongs to no flow of this worker: one that listens, or
/// one whose own worker must decide.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Addressee {
    pub(crate) stack: StackId,
    pub(crate) place: Place,
    pub(crate) holder: HolderId,
}

#[derive(Clone, Copy, Debug)]
#[repr(align(32))]
struct Slot {
    local: Address,
    key: u64,
    addressee: Addressee,
}

/// Direct-mapped. A collision costs only the search that would be made without it.
pub(super) struct Recent {
    slots: Box<[Slot; SLOTS]>,
    generation: u64,
}

impl Recent {
    pub(super) fn new() -> Self {
        let outdated = Slot {
            local: Address::BROADCAST,
            key: 0,
            addressee: Addressee {
                stack: StackId::KERNEL,
                place: Place::Elsewhere,
                holder: HolderId::UNSET,
            },
        };
        Self {
            slots: vec![outdated; SLOTS]
                .try_into()
                .expect("the lengths are equal"),
            generation: GENERATION,
        }
    }

    #[inline(always)]
    pub(super) fn get(&self, tuple: &Tuple) -> Option<&Addressee> {
        let (index, key) = self.locate(tuple);
        let slot = &self.slots[index];
        (slot.key == key && slot.local == tuple.local).then_some(&slot.addressee)
    }

    pub(super) fn note(&mut self, tuple: &Tuple, addressee: Addressee) {
        let (index, key) = self.locate(tuple);
        let local = tuple.local;
        self.slots[index] = Slot {
            local,
            key,
            addressee,
        };
    }

    pub(super) fn clear(&mut self) {
        self.generation += GENERATION;
    }

    #[inline(always)]
    fn locate(&self, tuple: &Tuple) -> (usize, u64) {
        let (protocol, port) = (u64::from(tuple.protocol), u64::from(tuple.local_port));
        let index = ((tuple.local.low ^ port ^ protocol) & 0xffff) as usize % SLOTS;
        (index, self.generation | protocol << 16 | port)
    }
}
