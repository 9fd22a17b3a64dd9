//! Receive-side scaling: the hash of a packet, and the queue that it selects.

use crate::Kind;
use crate::frame::{Packet, TCP, UDP};
use crate::register_file::{RegisterFile, field};
use crate::registers::Reg;

#[derive(Clone, Copy, Default)]
pub(crate) struct Steering {
    /// The descriptor's code for the fields that were hashed; 0 for none.
    pub(crate) hash_type: u32,
    pub(crate) hash: u32,
    pub(crate) queue: usize,
}

/// For IPv4 and then IPv6: the protocol whose ports are hashed, its bit in MRQC, and its hash type.
const FIELDS: [[(Option<u8>, u32, u32); 3]; 2] = [
    [(Some(TCP), 16, 1), (Some(UDP), 22, 7), (None, 17, 2)],
    [(Some(TCP), 21, 3), (Some(UDP), 23, 8), (None, 20, 5)],
];

/// `None` if the packet is not hashed, and so goes to queue 0.
pub(crate) fn steer(regs: &RegisterFile, kind: Kind, packet: &Packet<'_>) -> Option<Steering> {
    if field(regs[Reg::MRQC], 3, 0) != 1 {
        return None;
    }
    let protocol = packet.transport.map(|(protocol, _)| protocol);
    let (ports_of, _, hash_type) =
        FIELDS[usize::from(packet.is_v6)]
            .into_iter()
            .find(|(ports_of, bit, _)| {
                regs.bit(Reg::MRQC, *bit) && (ports_of.is_none() || *ports_of == protocol)
            })?;
    let ports = ports_of
        .and(packet.transport)
        .map_or(&[][..], |(_, segment)| &segment[..4]);
    let key = std::array::from_fn(|index| regs.byte(Reg::RSSRK, index));
    let hash = toeplitz(&key, packet.addresses.iter().chain(ports));

    let (entries, queues) = if kind == Kind::X550 {
        (512, 64)
    } else {
        (128, 16)
    };
    let entry = match hash as usize % entries {
        index @ ..128 => regs.byte(Reg::RETA, index),
        index => regs.byte(Reg::ERETA, index - 128),
    };
    Some(Steering {
        hash_type,
        hash,
        queue: usize::from(entry) % queues,
    })
}

/// Each set bit of the input adds in the 32 bits of the key that start at the same position.
fn toeplitz<'a>(key: &[u8; 40], input: impl Iterator<Item = &'a u8>) -> u32 {
    let mut hash = 0;
    for (byte, window) in input.zip(key.windows(5)) {
        let first = u32::from_be_bytes([window[0], window[1], window[2], window[3]]);
        for bit in (0..8).filter(|bit| byte << bit & 0x80 != 0) {
            hash ^= first << bit | u32::from(window[4]) >> (8 - bit);
        }
    }
    hash
}
