//! The copper PHY of the 82599 10GBASE-T, X540 and X550, as clause 45 MDIO shows it.

use std::collections::HashMap;

use crate::{Kind, Spec, Speed};

/// A device within the PHY, and a register of that device.
type Location = (u32, u16);

const POWER: Location = (30, 0);
const LOW_POWER: u16 = 1 << 11;
const NEGOTIATION: Location = (7, 0);
const RESTART: u16 = 1 << 9;
const CONTROL: Location = (4, 0);
const RESET: u16 = 1 << 15;
const ALARMS: Location = (1, 0x9005);
const OVERHEATED: u16 = 1 << 3;

pub(crate) struct Phy {
    /// Its place on the bus, if the card has a PHY.
    bus_address: Option<u32>,
    registers: HashMap<Location, u16>,
    /// The register chosen by each device's last address cycle.
    selected: [u16; 32],
    /// Where each speed is advertised.
    advertisements: [(Speed, Location, u16); 3],
    /// The speeds that were advertised when negotiation last started.
    offered: Vec<Speed>,
}

impl Phy {
    pub(crate) fn new(spec: &Spec) -> Self {
        let (identifier, gigabit) = match spec.kind {
            Kind::X540 => ([0x0154, 0x0200], (Speed::G1, (7, 0xC400), 1 << 15)),
            Kind::X550 => ([0x0154, 0x0220], (Speed::G1, (7, 0xC400), 1 << 15)),
            _ => ([0x00A1, 0x9410], (Speed::G1, (7, 0x17), 1 << 14)),
        };
        let advertisements = [
            (Speed::G10, (7, 0x20), 1 << 12),
            gigabit,
            (Speed::M100, (7, 0x10), 1 << 8),
        ];
        let mut registers = HashMap::from([
            ((1, 2), identifier[0]),
            ((1, 3), identifier[1]),
            ((1, 4), 0x0031), // speeds
            ((1, 5), 0x009A), // devices in the package
            ((1, 6), 0x4000),
            ((1, 8), 0x8000), // device present
            (NEGOTIATION, 1 << 12),
        ]);
        // What the external PHY advertises by itself is unknown, so a driver must not rely on it.
        let advertised = &advertisements[..if spec.external_phy { 1 } else { 3 }];
        registers.extend(advertised.iter().map(|&(_, location, bit)| (location, bit)));
        let is_present = spec.external_phy || !spec.kind.is_82599();
        Self {
            bus_address: is_present.then_some(spec.port.into()),
            registers,
            selected: [0; 32],
            offered: advertised.iter().map(|&(speed, ..)| speed).collect(),
            advertisements,
        }
    }

    pub(crate) fn answers_at(&self, bus_address: u32) -> bool {
        self.bus_address == Some(bus_address)
    }

    pub(crate) fn select(&mut self, device: u32, register: u16) {
        self.selected[device as usize] = register;
    }

    pub(crate) fn read(&self, device: u32) -> u16 {
        self.get((device, self.selected[device as usize]))
    }

    /// Returns whether the write restarts negotiation.
    pub(crate) fn write(&mut self, device: u32, value: u16) -> bool {
        let location = (device, self.selected[device as usize]);
        let restart = location == NEGOTIATION && value & RESTART != 0;
        let self_clearing = match location {
            NEGOTIATION => RESTART,
            CONTROL => RESET,
            _ => 0,
        };
        self.registers.insert(location, value & !self_clearing);
        if restart {
            let advertised = self
                .advertisements
                .iter()
                .filter(|(_, at, bit)| self.get(*at) & bit != 0);
            self.offered = advertised.map(|(speed, ..)| *speed).collect();
        }
        restart
    }

    fn get(&self, location: Location) -> u16 {
        self.registers.get(&location).copied().unwrap_or(0)
    }

    pub(crate) fn power_down(&mut self) {
        self.registers.insert(POWER, LOW_POWER);
    }

    pub(crate) fn overheat(&mut self) {
        self.registers.insert(ALARMS, OVERHEATED);
    }

    pub(crate) fn carries(&self, speed: Speed) -> bool {
        self.get(POWER) & LOW_POWER == 0 && self.get(ALARMS) == 0 && self.offered.contains(&speed)
    }
}
