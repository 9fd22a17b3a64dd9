//! Which frames the card receives.

use crate::Error;
use crate::bus::Bus;
use crate::reg::{self, Reg};

const ADDRESS_SLOTS: u32 = 128;

/// An Ethernet address, in the order in which it is sent.
pub type MacAddress = [u8; 6];

/// What to receive beside broadcasts and frames for the card's own address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Filters {
    /// Up to 127 more unicast addresses.
    pub unicast: Vec<MacAddress>,
    /// Multicast groups.
    pub multicast: Multicast,
    /// Everything, whatever its address.
    pub promiscuous: bool,
    /// The groups that stand in for [`Multicast::All`] while a virtual function
    /// [must list them](crate::Card::must_list_groups).
    pub needed_groups: Vec<MacAddress>,
}

/// Which multicast frames to receive.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Multicast {
    /// All of them, which IPv6 neighbour discovery can rely on.
    #[default]
    All,
    /// Those for these groups, and for any other whose last 12 bits are the same.
    Groups(Vec<MacAddress>),
}

impl Filters {
    /// The most groups that a virtual function can list.
    pub const MAX_LISTED_GROUPS: usize = crate::virt::MAX_GROUPS;

    pub(crate) fn check(&self) -> Result<(), Error> {
        let free_slots = ADDRESS_SLOTS as usize - 1;
        Error::check_range(
            "the number of extra addresses",
            self.unicast.len(),
            0..=free_slots,
        )
    }

    /// Writes every entry of every table, because a reset does not empty them.
    pub(crate) fn apply(&self, bus: &Bus, own: MacAddress) -> Result<(), Error> {
        let mut addresses = [own].into_iter().chain(self.unicast.iter().copied());
        for slot in 0..ADDRESS_SLOTS {
            write_slot(bus, slot, addresses.next())?;
        }

        let mut hashes = [0; 128];
        let mut modes = reg::FCTRL_BROADCAST;
        match &self.multicast {
            Multicast::All => modes |= reg::FCTRL_ALL_MULTICAST,
            Multicast::Groups(groups) => {
                for group in groups {
                    let hash = usize::from(group[4]) >> 4 | usize::from(group[5]) << 4;
                    hashes[hash / 32] |= 1 << (hash % 32);
                }
            }
        }
        bus.write_table(reg::MTA, &hashes);
        bus.write(reg::MCSTCTRL, reg::MCSTCTRL_ENABLE);

        let everything = reg::FCTRL_ALL_UNICAST | reg::FCTRL_ALL_MULTICAST;
        if self.promiscuous {
            modes |= everything;
        }
        bus.modify(reg::FCTRL, everything | reg::FCTRL_KEEP_BAD, modes)
    }
}

/// Empties the tables that this driver has no use for.
pub(crate) fn clear_unused(bus: &Bus) -> Result<(), Error> {
    for table in [reg::PFUTA, reg::PFVLVF, reg::PFVLVFB, reg::VFTA] {
        bus.write_table(table, &[]);
    }
    bus.clear(reg::VLNCTRL, reg::VLNCTRL_FILTER)
}

/// The address that the NVM has put in the first slot.
pub(crate) fn permanent_address(bus: &Bus) -> Result<MacAddress, Error> {
    let (low, high) = slot_registers(0);
    let [a, b, c, d] = bus.read(low)?.to_le_bytes();
    let [e, f, ..] = bus.read(high)?.to_le_bytes();
    let address = [a, b, c, d, e, f];
    if address == [0; 6] || a & 1 != 0 {
        return Err(Error::Nvm("holds no valid MAC address"));
    }
    Ok(address)
}

fn write_slot(bus: &Bus, slot: u32, address: Option<MacAddress>) -> Result<(), Error> {
    let (low, high) = slot_registers(slot);
    bus.write(reg::MPSAR.at(2 * slot), address.is_some().into());
    bus.write(reg::MPSAR.at(2 * slot + 1), 0);
    let Some([a, b, c, d, e, f]) = address else {
        bus.write(high, 0);
        bus.write(low, 0);
        return Ok(());
    };
    // The half with the valid bit must arrive last.
    bus.write(low, u32::from_le_bytes([a, b, c, d]));
    bus.flush()?;
    bus.write(high, u32::from_le_bytes([e, f, 0, 0]) | reg::RAH_VALID);
    Ok(())
}

fn slot_registers(slot: u32) -> (Reg, Reg) {
    let low = if slot < 16 { reg::RAL_LOW } else { reg::RAL }.at(slot);
    (low, Reg(low.0 + 4))
}
