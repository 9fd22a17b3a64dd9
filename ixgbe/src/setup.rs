//! What a freshly reset card is told before its queues start, and how they are stopped.

use crate::bus::{Bus, millis};
use crate::queue::{ETHERNET_HEADER_LEN, VLAN_TAG_LEN};
use crate::reg::Table;
use crate::trace::note;
use crate::{Config, Error, Family, Medium, reg};

const KIB: u32 = 1024;
const TX_BUFFER_KIB: u32 = 160;
const LONGEST_FRAME_KIB: u32 = 10;
const CRC_LEN: usize = 4;

/// About 10 µs between the interrupts of a vector.
const INTERRUPT_GAP: u32 = 40;

pub(crate) fn mac(bus: &Bus, mtu: usize) -> Result<(), Error> {
    bus.set(
        reg::CTRL_EXT,
        reg::CTRL_EXT_NO_SNOOP_DISABLE | reg::CTRL_EXT_DRIVER_LOADED,
    )?;
    let framing = reg::HLREG0_ADD_CRC | reg::HLREG0_STRIP_CRC | reg::HLREG0_PAD | reg::HLREG0_JUMBO;
    bus.modify(reg::HLREG0, reg::HLREG0_LOOPBACK, framing)?;
    frame_size(bus, mtu);

    // With flow control, one slow reader could pause the whole link.
    bus.modify(reg::MFLCN, reg::MFLCN_OBEY_PAUSE, reg::MFLCN_DISCARD_PAUSE)?;
    bus.clear(reg::FCCFG, reg::FCCFG_SEND_PAUSE)?;
    bus.write_table(reg::FCRTL, &[]);
    // The high-water mark is heeded inside the card even then.
    bus.write_table(reg::FCRTH, &[rx_buffer_len(bus) - 24 * KIB]);
    Ok(())
}

/// Leaves room for a VLAN tag. The receive queues hold untagged frames to the exact MTU.
pub(crate) fn frame_size(bus: &Bus, mtu: usize) {
    let longest = ETHERNET_HEADER_LEN + VLAN_TAG_LEN + mtu + CRC_LEN;
    let longest = u16::try_from(longest).unwrap_or(u16::MAX);
    bus.write(reg::MAXFRS, u32::from(longest) << 16);
}

pub(crate) fn transmit(bus: &Bus) -> Result<(), Error> {
    bus.set(reg::RTTDCS, reg::RTTDCS_ARBITER_OFF)?;
    bus.write(reg::MTQC, 0);
    bus.write(reg::DTXMXSZRQ, 0xFFF);
    bus.write_table(reg::TXPBSIZE, &[TX_BUFFER_KIB * KIB]);
    bus.write_table(reg::TXPBTHRESH, &[TX_BUFFER_KIB - LONGEST_FRAME_KIB]);
    bus.clear(reg::RTTDCS, reg::RTTDCS_ARBITER_OFF)
}

pub(crate) fn receive(bus: &Bus, config: &Config) -> Result<(), Error> {
    bus.write_table(reg::RXPBSIZE, &[rx_buffer_len(bus)]);
    let dma = reg::RDRXCTL_STRIP_CRC | reg::RDRXCTL_MUST_SET;
    bus.modify(reg::RDRXCTL, reg::RDRXCTL_MUST_CLEAR, dma)?;
    bus.set(reg::RFCTL, reg::RFCTL_NO_COALESCING_OR_NFS)?;

    bus.write_table(reg::RSSRK, &words(&config.rss_key));
    let table = redirection_table(config);
    let (common, extended) = table.split_at(32);
    bus.write_table(reg::RETA, common);
    if bus.model.family == Family::X550 {
        bus.write_table(reg::ERETA, extended);
    }
    bus.set(reg::RXCSUM, reg::RXCSUM_REPORT_HASH)?;
    // UDP is hashed by address alone, so that fragments follow the rest of their flow.
    bus.write(reg::MRQC, reg::MRQC_RSS | reg::MRQC_HASH_IP_AND_TCP);
    Ok(())
}

/// The queue for each of 512 hashes, four to a word. A shorter table takes the start of it.
pub(crate) fn redirection_table(config: &Config) -> Vec<u32> {
    let queues = (0..=u8::MAX).take(config.queues).cycle();
    words(&queues.take(512).collect::<Vec<u8>>())
}

/// Gives queue pair `n` vector `n`, and everything else the next vector. All stay masked.
pub(crate) fn interrupts(bus: &Bus, queues: u32) -> Result<(), Error> {
    let pins = match bus.model.medium {
        Medium::Sfp => reg::GPIE_MODULE_EVENTS,
        Medium::Copper if bus.is_82599() => reg::GPIE_PHY_ALARM,
        _ => 0,
    };
    bus.set(reg::GPIE, reg::GPIE_MSIX_AUTO_MASK | pins)?;
    bus.write_table(reg::EIAM_EX, &[u32::MAX; 2]);
    bus.write(reg::EIAC, reg::CAUSE_QUEUES);
    bus.write(reg::IVAR_MISC, (reg::IVAR_VALID | queues) << 8);
    route_queues(bus, reg::IVAR, queues)
}

/// Fills in `ivar`, and paces the queues' vectors and the next.
pub(crate) fn route_queues(bus: &Bus, ivar: Table, queues: u32) -> Result<(), Error> {
    for queue in 0..queues {
        let both_directions = (reg::IVAR_VALID | queue) * 0x0101;
        let shift = queue % 2 * 16;
        bus.modify(
            ivar.at(queue / 2),
            0xFFFF << shift,
            both_directions << shift,
        )?;
    }
    for vector in 0..=queues {
        bus.write(reg::EITR.at(vector), reg::EITR_KEEP_COUNTER | INTERRUPT_GAP);
    }
    Ok(())
}

/// Acknowledges and returns the causes that are not the queues', and asks to hear of the next.
pub(crate) fn take_events(bus: &Bus) -> Result<u32, Error> {
    let of_medium = match (bus.model.family, bus.model.medium) {
        (_, Medium::Sfp) => reg::CAUSE_MODULE,
        (Family::I82599, Medium::Copper) => reg::CAUSE_PHY_ALARM,
        (Family::X540, _) if bus.has(reg::FWSM, reg::FWSM_HAS_SENSOR)? => reg::CAUSE_TEMPERATURE,
        (Family::X550, _) => reg::CAUSE_TEMPERATURE,
        _ => 0,
    };
    let wanted = reg::CAUSE_LINK | reg::CAUSE_ECC | of_medium;
    // Reading EICR would clear the queues' causes too.
    let causes = bus.read(reg::EICS)? & !reg::CAUSE_QUEUES;
    bus.write(reg::EICR, causes);
    bus.write(reg::EIMS, wanted | reg::CAUSE_OTHER);
    Ok(causes & wanted)
}

/// Turning receive on in the middle of a frame can hang its DMA, so the path is halted meanwhile.
pub(crate) fn enable_receive(bus: &Bus) -> Result<(), Error> {
    bus.set(reg::SECRXCTRL, reg::SECRXCTRL_HALT)?;
    let is_drained = || bus.has(reg::SECRXSTAT, reg::SECRXSTAT_DRAINED);
    if !bus.poll(millis(40), is_drained)? {
        note!(bus, Debug, "the receive path did not drain; going on");
    }
    bus.set(reg::RXCTRL, reg::RXCTRL_ENABLE)?;
    bus.clear(reg::SECRXCTRL, reg::SECRXCTRL_HALT)?;
    bus.flush()
}

/// Stops every queue, whoever has started it, for a reset.
pub(crate) fn stop_queues(bus: &Bus) -> Result<(), Error> {
    let tables = bus.queue_tables();
    for control in tables.tx.control.iter() {
        bus.write(control, reg::RING_FLUSH);
    }
    for control in tables.rx.control.iter() {
        bus.modify(control, reg::RING_ENABLE, reg::RING_FLUSH)?;
    }
    bus.settle(millis(2))
}

fn rx_buffer_len(bus: &Bus) -> u32 {
    KIB * if bus.is_82599() { 512 } else { 384 }
}

pub(crate) fn words(bytes: &[u8]) -> Vec<u32> {
    let chunks = bytes.as_chunks().0.iter();
    chunks.map(|&chunk| u32::from_le_bytes(chunk)).collect()
}
