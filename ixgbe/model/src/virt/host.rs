//! The host: the physical function's driver, as a virtual function hears it. It acts as Linux's does.

use std::time::Duration;

use super::{HOST_READ, HOST_WROTE, WAS_RESET};
use crate::busy::Busy;
use crate::device::Device;
use crate::register_file::{field, flag, low_word};
use crate::registers::Reg;
use crate::{Kind, Rule};

// The first word of a message.
const PING: u32 = 0x100;
const CLEAR_TO_SEND: u32 = 29;
const FAILURE: u32 = 1 << 30;
const SUCCESS: u32 = 1 << 31;

/// Which bits of a group's address are hashed. Linux chooses 0; another choice shows a driver that
/// does not ask.
const HASH_TYPE: u32 = 1;
const STANDARD_FRAME: u32 = 1518;

/// How the physical function's driver treats a virtual function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Host {
    /// The address that it assigns.
    pub address: Option<[u8; 6]>,
    /// Whether the function may have all multicast, and addresses of its own choice.
    pub is_trusted: bool,
    /// The VLAN that it puts the function in.
    pub port_vlan: Option<u16>,
    /// The physical function's own MTU.
    pub mtu: u32,
    /// The newest version of the mailbox that it speaks: 0 for 1.0, up to 3 for 1.3.
    pub mailbox_version: u32,
    /// How long it takes to answer.
    pub reply_delay: Duration,
    /// How many traffic classes the port has. More than one means DCB.
    pub traffic_classes: u32,
    /// Whether it lets the function have link.
    pub allows_link: bool,
}

impl Host {
    /// A host that assigns `address` and otherwise has Linux's defaults.
    pub fn assigning(address: [u8; 6]) -> Self {
        Self {
            address: Some(address),
            is_trusted: false,
            port_vlan: None,
            mtu: 1500,
            mailbox_version: 3,
            reply_delay: Duration::ZERO,
            traffic_classes: 1,
            allows_link: true,
        }
    }
}

/// What the host remembers of the function until the next reset.
#[derive(Default)]
pub(super) struct Session {
    /// Whether the function has greeted it.
    pub(super) is_open: bool,
    pub(super) address: Option<[u8; 6]>,
    pub(super) further_addresses: Vec<[u8; 6]>,
    /// The agreed version, counted like [`Host::mailbox_version`].
    version: u32,
}

impl Device {
    pub(super) fn host(&self) -> Host {
        self.spec.host.unwrap_or(Host::assigning(self.spec.mac))
    }

    /// What the host has done to the port before a function starts.
    pub(super) fn set_up_port(&mut self) {
        for table in [Reg::RAH, Reg::MTA] {
            (0..table.layout().count).for_each(|index| self.regs[(table, index)] = 0);
        }
        for (reg, value) in [
            (Reg::CTRL_EXT, 1 << 16),
            (Reg::GPIE, 1 << 4 | 1 << 30),
            (Reg::HLREG0, self.regs[Reg::HLREG0] | 1 << 2),
            (Reg::MAXFRS, (self.host().mtu + 18) << 16),
            (Reg::RDRXCTL, 1 << 1),
            (Reg::RXCSUM, 1 << 13),
            (Reg::FCTRL, 1 << 10),
            (Reg::MCSTCTRL, 1 << 2 | HASH_TYPE),
            (Reg::DMATXCTL, 0x8100_0001),
        ] {
            self.regs[reg] = value;
        }
        if self.spec.kind != Kind::X550 {
            self.regs[Reg::MRQC] = 0x0033_0001;
        }
    }

    /// The operator changes the function's settings, which makes the host forget it.
    pub(crate) fn set_host(&mut self, host: Host) {
        if self.spec.host.is_some() {
            self.spec.host = Some(host);
            self.vf.session.is_open = false;
            self.vf.notice = Some(PING);
        }
    }

    pub(crate) fn reset_host(&mut self, time: Duration) {
        if self.spec.host.is_some() {
            self.vf.host_reset = Some(Busy::exactly(time, &self.spec.clock));
            self.reset(false);
            self.vf.is_orphaned = true;
        }
    }

    pub(super) fn hear_acknowledgement(&mut self) {
        if !self.vf.session.is_open {
            self.vf.notice = Some(FAILURE);
        }
    }

    /// Does what has become due.
    pub(crate) fn run_host(&mut self) {
        if self.spec.host.is_none() || self.vf.host_reset.is_some_and(|reset| self.is_busy(reset)) {
            return;
        }
        if self.vf.host_reset.take().is_some() {
            self.vf.news |= 1 << WAS_RESET;
        }
        if std::mem::replace(&mut self.vf.last_link, self.link.speed) != self.link.speed {
            self.vf.notice = Some(PING | flag(self.vf.session.is_open, CLEAR_TO_SEND));
        }
        if self.vf.owns_mailbox {
            return;
        }
        let now = self.spec.clock.now();
        if self.vf.request_due.take_if(|due| *due <= now).is_some() {
            self.vf.notice.take_if(|notice| *notice == FAILURE);
            self.vf.news |= 1 << HOST_READ;
            self.answer();
        } else if let Some(notice) = self.vf.notice.take() {
            // It writes over a request that it has not read.
            self.vf.request_due = None;
            self.vf.message[0] = notice;
        } else {
            return;
        }
        self.vf.news |= 1 << HOST_WROTE;
        self.interrupts
            .raise_routed(self.vf.mailbox_route.to_le_bytes()[0]);
    }

    fn answer(&mut self) {
        let header = self.vf.message[0];
        let verdict = |is_granted| if is_granted { SUCCESS } else { FAILURE };
        self.vf.message[0] |= match header {
            1 => verdict(self.open_session()),
            _ if !self.vf.session.is_open => FAILURE,
            _ => {
                verdict(self.grant_request(field(header, 15, 0), field(header, 23, 16)))
                    | 1 << CLEAR_TO_SEND
            }
        };
    }

    /// Returns whether there is an address to assign.
    fn open_session(&mut self) -> bool {
        let host = self.host();
        self.vf.session = Session {
            is_open: true,
            address: host.address,
            ..Session::default()
        };
        self.write_addresses();
        let [low, high] = halves_of(host.address.unwrap_or_default());
        self.vf.message[1..4].copy_from_slice(&[low, high, HASH_TYPE]);
        // An 82599 with jumbo frames keeps them from a function until that says it can take them.
        self.regs[Reg::RXCTRL] = flag(!(self.spec.kind.is_82599() && host.mtu > 1500), 0);
        host.address.is_some()
    }

    fn grant_request(&mut self, request: u32, argument: u32) -> bool {
        let (host, version, word) = (self.host(), self.vf.session.version, self.vf.message[1]);
        let ([a, b, c, d], [e, f, ..]) = (word.to_le_bytes(), self.vf.message[2].to_le_bytes());
        let address = [a, b, c, d, e, f];
        let may_choose = host.is_trusted || host.address.is_none();
        match request {
            2 if may_choose || host.address == Some(address) => {
                self.vf.session.address = Some(address)
            }
            3 => self.list_groups(argument),
            // Only the VLAN that stands for none.
            4 => return word == 0 && host.port_vlan.is_none(),
            5 => return self.set_frame_size(word),
            6 if argument == 0 => self.vf.session.further_addresses.clear(),
            6 if may_choose && self.vf.session.further_addresses.len() < 15 => {
                if argument == 1 {
                    self.vf.session.further_addresses.clear();
                }
                self.vf.session.further_addresses.push(address);
            }
            8 => match [0, 2, 3, 4]
                .into_iter()
                .zip(0..=host.mailbox_version)
                .find(|(code, _)| *code == word)
            {
                Some((_, version)) => self.vf.session.version = version,
                None => return false,
            },
            9 if version >= 1 => {
                let tags = match host.traffic_classes {
                    1 => host.port_vlan.is_some().into(),
                    classes => classes,
                };
                self.vf.message[1..5].copy_from_slice(&[4, 4, tags, 0]);
            }
            0xC if version >= 2 => return self.set_cast_mode(word),
            0x10 if version >= 2 => self.vf.message[1] = host.allows_link.into(),
            _ => return false,
        }
        self.write_addresses();
        true
    }

    fn write_addresses(&mut self) {
        let session = &self.vf.session;
        let mut addresses = session.address.iter().chain(&session.further_addresses);
        for slot in 0..16 {
            let [low, high] = addresses
                .next()
                .map_or([0; 2], |&address| halves_of(address));
            self.regs[(Reg::RAL, slot)] = low;
            self.regs[(Reg::RAH, slot)] = high | flag(low != 0, 31);
        }
    }

    fn list_groups(&mut self, count: u32) {
        if count > 30 {
            self.violations
                .report(Rule::Configuration, "a message lists more than 30 groups");
        }
        (0..128).for_each(|index| self.regs[(Reg::MTA, index)] = 0);
        let hashes = self.vf.message[1..]
            .iter()
            .flat_map(|word| [*word, word >> 16].map(low_word));
        for hash in hashes.take(count as usize) {
            self.regs[(Reg::MTA, usize::from(hash >> 5 & 0x7F))] |= 1 << (hash & 0x1F);
        }
    }

    /// The 82599 has one limit for the whole port, and turns a function's receive off if that does
    /// not suit it.
    fn set_frame_size(&mut self, size: u32) -> bool {
        if self.spec.kind.is_82599() {
            let suits = match self.host().mtu > 1500 {
                true => self.vf.session.version >= 1,
                false => size <= STANDARD_FRAME,
            };
            self.regs[Reg::RXCTRL] = suits.into();
            if !suits {
                return false;
            }
        }
        self.regs[Reg::MAXFRS] = self.regs[Reg::MAXFRS].max(size << 16);
        true
    }

    /// An untrusted function gets listed groups at most, and is told of success.
    fn set_cast_mode(&mut self, wanted: u32) -> bool {
        let mode = if self.host().is_trusted {
            wanted
        } else {
            wanted.min(1)
        };
        if wanted == 3 && self.vf.session.version < 3 || mode == 3 && self.spec.kind.is_82599() {
            return false;
        }
        self.regs[Reg::FCTRL] = 1 << 10 | flag(mode >= 2, 8) | flag(mode == 3, 9);
        self.vf.message[1] = mode;
        true
    }
}

fn halves_of([a, b, c, d, e, f]: [u8; 6]) -> [u32; 2] {
    [[a, b, c, d], [e, f, 0, 0]].map(u32::from_le_bytes)
}
