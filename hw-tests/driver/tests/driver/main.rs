//! The driver on the software card, on a virtual clock. Every test ends by checking that none of
//! the card's rules was broken.

mod bench;
mod frames;
mod link;
mod loopback;
mod memory;
mod recovery;
mod soundness;
mod start;
mod traffic;

use usnet_ixgbe_slot::Slot;
use usnet_ixgbe_slot::model::Kind;

/// The checks that `physical.rs` runs on a real card.
#[test]
fn every_kind_of_card_passes_the_loopback_checks() {
    let both =
        |kind| [Slot::new, Slot::sealed].map(|plug| (kind, plug(bench::spec(kind)).unwrap()));
    for (kind, slot) in Kind::ALL.into_iter().flat_map(both) {
        let mut port = loopback::Loopback::start(slot.clone()).unwrap();
        for (name, check) in loopback::CHECKS {
            check(&mut port).unwrap_or_else(|error| panic!("{kind:?}: {name}: {error:#}"));
        }
        drop(port);
        slot.card().assert_clean();
    }
}
