//! Which of a bond's cards sends a frame.

use std::net::IpAddr;

use usnet_packet::ParsedFrame;

use crate::nic::Frame;

/// One of `cards`, and the same for every frame of a flow, so that none overtakes another.
///
/// Each card draws a lot for the flow, and the highest wins. So when a card comes or goes, the
/// flows of the others stay where they are.
pub(crate) fn pick_card(cards: &[usize], frame: &Frame<'_>) -> Option<usize> {
    let flow = hash_flow(frame);
    cards
        .iter()
        .copied()
        .max_by_key(|&card| mix(flow, card as u64))
}

/// Only one fragment of a datagram has its ports, so all go by their addresses alone.
fn hash_flow(frame: &Frame<'_>) -> u64 {
    let Some(layout) = frame.layout() else {
        return 0;
    };
    let packet = ParsedFrame::new(frame.head(), layout);
    let [from, to] = packet.ports().unwrap_or_default().map(u64::from);
    let addresses = [packet.source(), packet.destination()].map(|address| match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => {
            let halves = address.octets();
            let halves = halves
                .as_chunks()
                .0
                .iter()
                .map(|&it| u64::from_ne_bytes(it));
            halves.fold(0, mix)
        }
    });
    addresses.into_iter().fold(mix(0, from << 16 | to), mix)
}

/// The odd number nearest to 2^64 divided by the golden ratio.
const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;

fn mix(hash: u64, word: u64) -> u64 {
    let once = (hash ^ word).wrapping_mul(SCATTER);
    (once ^ once >> 32).wrapping_mul(SCATTER)
}
