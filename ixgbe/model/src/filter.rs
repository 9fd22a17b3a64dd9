//! Which frames the card accepts, and the counters that every frame passes.

use crate::frame::{CRC_LEN, TAG_LEN, vlan_tag};
use crate::register_file::{RegisterFile, field};
use crate::registers::Reg;
use crate::ring::Direction;

const BROADCAST: [u8; 6] = [0xFF; 6];

/// The longest untagged frame that is received, without its CRC.
pub(crate) fn longest_frame(regs: &RegisterFile) -> usize {
    let jumbo = regs.bit(Reg::HLREG0, 2);
    let limit = if jumbo {
        field(regs[Reg::MAXFRS], 31, 16)
    } else {
        1518
    };
    (limit as usize).saturating_sub(CRC_LEN)
}

pub(crate) fn is_too_long(regs: &RegisterFile, frame: &[u8]) -> bool {
    frame.len() > longest_frame(regs) + vlan_tag(frame).map_or(0, |_| TAG_LEN)
}

pub(crate) fn accepts(regs: &RegisterFile, frame: &[u8]) -> bool {
    let vlan_allowed = |tag: u16| !regs.bit(Reg::VLNCTRL, 30) || table_has(regs, Reg::VFTA, tag);
    frame
        .first_chunk()
        .is_some_and(|to| accepts_address(regs, *to))
        && vlan_tag(frame).is_none_or(vlan_allowed)
}

fn accepts_address(regs: &RegisterFile, to: [u8; 6]) -> bool {
    let [a, b, c, d, e, f] = to;
    let (low, high) = (
        u32::from_le_bytes([a, b, c, d]),
        u32::from_le_bytes([e, f, 0, 0x80]),
    );
    let in_slot =
        |slot| regs[(Reg::RAL, slot)] == low && regs[(Reg::RAH, slot)] & 0x8000_FFFF == high;
    let by_class = if to == BROADCAST {
        regs.bit(Reg::FCTRL, 10) || regs.bit(Reg::FCTRL, 8)
    } else if a & 1 != 0 {
        let shift = [4, 3, 2, 0][field(regs[Reg::MCSTCTRL], 1, 0) as usize];
        let hashed = regs.bit(Reg::MCSTCTRL, 2)
            && table_has(regs, Reg::MTA, u16::from_le_bytes([e, f]) >> shift);
        hashed || regs.bit(Reg::FCTRL, 8)
    } else {
        regs.bit(Reg::FCTRL, 9)
    };
    by_class || (0..Reg::RAL.layout().count).any(in_slot)
}

/// Looks the low 12 bits of `index` up in a table of 4096 bits.
fn table_has(regs: &RegisterFile, table: Reg, index: u16) -> bool {
    regs.bit(
        (table, usize::from(index & 0xFFF) / 32),
        u32::from(index % 32),
    )
}

/// Counts a good frame, with its CRC.
pub(crate) fn count_good(regs: &mut RegisterFile, direction: Direction, frame: &[u8]) {
    use Reg::{BPRC, BPTC, GORCH, GORCL, GOTCH, GOTCL, GPRC, GPTC, MPRC, MPTC, PRC, PTC};
    let (packets, bytes, broadcast, multicast, by_size) = match direction {
        Direction::Receive => (GPRC, [GORCL, GORCH], BPRC, MPRC, PRC),
        Direction::Transmit => (GPTC, [GOTCL, GOTCH], BPTC, MPTC, PTC),
    };
    let len = frame.len() + CRC_LEN;
    regs.count(packets);
    regs.count_bytes(bytes, 0, len);
    regs.count((
        by_size,
        [65, 128, 256, 512, 1024].partition_point(|bound| *bound <= len),
    ));
    if frame.starts_with(&BROADCAST) {
        regs.count(broadcast);
    } else if frame[0] & 1 != 0 {
        regs.count(multicast);
    }
}

/// Which of the 16 sets of queue counters a queue is mapped to by RQSMR or TQSM.
pub(crate) fn counter_set(regs: &RegisterFile, map: Reg, queue: usize) -> usize {
    usize::from(regs.byte(map, queue) & 0xF)
}
