//! The driver on the software card, on a virtual clock. Every test ends by checking that none of
//! the card's rules was broken.

mod bench;
mod cage;
mod descriptors;
mod link;
mod mailbox;
mod memory;
mod nvm;
mod packets;
mod phy;
mod probe;
mod recovery;
mod registers;
mod self_test;
mod sharing;
mod soundness;
mod start;
mod trace;
mod traffic;
mod vfio;
mod virtual_function;

use usnet_ixgbe_self_test::frames;
