//! The driver on the software card, on a virtual clock. Every test ends by checking that none of
//! the card's rules was broken.

mod bench;
mod link;
mod memory;
mod recovery;
mod self_test;
mod sharing;
mod soundness;
mod start;
mod traffic;
mod virtual_function;

use usnet_ixgbe_self_test::frames;
