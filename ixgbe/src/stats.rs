//! 64-bit totals of the card's counters and the driver's own.

use crate::Error;
use crate::bus::Bus;
use crate::reg::{self, Reg, Table};

/// Totals since the card was started. They survive its resets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Good frames that passed the filters, those then missed among them.
    pub rx_packets: u64,
    /// Their bytes, with the CRC.
    pub rx_bytes: u64,
    /// Frames missed because the card's own buffer was full: the bus was too slow.
    pub rx_missed: u64,
    /// Frames missed because a receive ring was full: its reader was too slow.
    pub rx_ring_full: u64,
    /// Frames with a bad CRC or length, or a descriptor that made no sense.
    pub rx_errors: u64,
    /// Frames longer than the MTU allows.
    pub rx_too_long: u64,
    /// Frames sent. A segmented packet counts once for each segment.
    pub tx_packets: u64,
    /// Their bytes, with the CRC.
    pub tx_bytes: u64,
    /// Packets refused for their length or their offload request.
    pub tx_invalid: u64,
    /// Packets dropped because there was no link, or were waiting when the card was reset.
    pub tx_link_down: u64,
    /// Faults signalled by either end of the link.
    pub link_faults: u64,
    /// Times that the link came up or went down.
    pub link_changes: u64,
    /// Times that the card was reset to recover it.
    pub resets: u64,
    /// A virtual function's own multicast frames, which come back to it and are dropped.
    pub rx_echoes: u64,
}

impl Stats {
    /// Each total under its field's name.
    pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        macro_rules! named {
            ($($field:ident),*) => {{
                let Self { $($field),* } = *self;
                [$((stringify!($field), $field)),*].into_iter()
            }};
        }
        named! {
            rx_packets, rx_bytes, rx_missed, rx_ring_full, rx_errors, rx_too_long, rx_echoes,
            tx_packets, tx_bytes, tx_invalid, tx_link_down,
            link_faults, link_changes, resets
        }
    }

    /// Adds the card's counters, which reading clears. At line rate the first sticks after 55 s.
    pub(crate) fn collect(&mut self, bus: &Bus) -> Result<(), Error> {
        self.rx_packets += sum(bus, [reg::GPRC])?;
        self.rx_bytes += wide(bus, reg::GORC)?;
        self.rx_missed += sum(bus, reg::MPC.iter())?;
        self.rx_ring_full += sum(bus, reg::QPRDC.iter())?;
        self.rx_errors += sum(bus, [reg::CRCERRS, reg::RLEC, reg::RUC, reg::RFC, reg::RJC])?;
        self.rx_too_long += sum(bus, [reg::ROC])?;
        self.tx_packets += sum(bus, [reg::GPTC])?;
        self.tx_bytes += wide(bus, reg::GOTC)?;
        self.link_faults += sum(bus, [reg::MLFC, reg::MRFC])?;
        Ok(())
    }
}

fn sum(bus: &Bus, counters: impl IntoIterator<Item = Reg>) -> Result<u64, Error> {
    let values = counters.into_iter().map(|counter| bus.read(counter));
    values.map(|value| value.map(u64::from)).sum()
}

/// A 36-bit counter. The low half comes first, because reading the high half clears both.
fn wide(bus: &Bus, halves: Table) -> Result<u64, Error> {
    let low = bus.read(halves.at(0))?;
    let high = bus.read(halves.at(1))? & 0xF;
    Ok(u64::from(high) << 32 | u64::from(low))
}
