//! The driver on the software card, on a virtual clock. Every test ends by checking that none of
//! the card's rules was broken.

mod bench;
mod frames;
mod link;
mod loopback;
mod memory;
mod recovery;
mod sharing;
mod soundness;
mod start;
mod traffic;

use usnet_ixgbe::Device;
use usnet_ixgbe_slot::Slot;
use usnet_ixgbe_slot::model::Spec;

/// The checks that `physical.rs` runs on a real card.
#[test]
fn every_kind_of_card_passes_the_loopback_checks() {
    let both = |spec: Spec| [Slot::new, Slot::sealed].map(|plug| plug(spec.clone()).unwrap());
    for slot in bench::every_spec().into_iter().flat_map(both) {
        let mut port = loopback::Loopback::start(slot.clone()).unwrap();
        for (name, check) in loopback::CHECKS {
            check(&mut port).unwrap_or_else(|error| panic!("{}: {name}: {error:#}", slot.id()));
        }
        drop(port);
        slot.card().assert_clean();
    }
}
