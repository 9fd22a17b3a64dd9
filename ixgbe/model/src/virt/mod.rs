//! A virtual function's registers, as a window on the first queues of the port behind it.

mod host;

use std::time::Duration;

pub use self::host::Host;
use self::host::Session;
use crate::busy::{Busy, millis};
use crate::device::Device;
use crate::frame::{TYPE_OFFSET, vlan_tag};
use crate::register_file::{field, flag, halves, is_set};
use crate::registers::Reg;
use crate::{Kind, Rule, Speed};

pub(crate) const VECTORS: u32 = 3;

// Bits of the mailbox's control register.
const REQUEST: u32 = 0;
const ACKNOWLEDGE: u32 = 1;
const OWNED: u32 = 2;
const HOST_WROTE: u32 = 4;
const HOST_READ: u32 = 5;
const RESETTING: u32 = 6;
const WAS_RESET: u32 = 7;

#[derive(Default)]
pub(crate) struct VirtualFunction {
    session: Session,
    message: [u32; 16],
    /// Whether the function has the mailbox, so that the host cannot use it.
    owns_mailbox: bool,
    /// The control bits that clear when they are read.
    news: u32,
    /// When the host will look at the request in the mailbox.
    request_due: Option<Duration>,
    /// A message of one word that the host has yet to send.
    notice: Option<u32>,
    own_reset: Busy,
    host_reset: Option<Busy>,
    /// The host's reset has taken the queues away, and the driver cannot know yet.
    is_orphaned: bool,
    last_link: Option<Speed>,
    mailbox_route: u32,
    queue_choice: u32,
    redirection: [u32; 16],
    /// Packets and bytes in, packets and bytes out, and multicast packets in.
    counters: [u64; 5],
}

/// What is at an offset of the function's BAR 0.
enum Target {
    Control,
    Links,
    Message(usize),
    Mailbox,
    MailboxRoute,
    QueueChoice,
    Redirection(usize),
    /// One of the counters, and which half of it.
    Counter(usize, usize),
    /// The port's register at this offset.
    Port(u32),
    /// Likewise, for one of a queue.
    Queue(u32),
}

fn decode(offset: u32, kind: Kind) -> Option<Target> {
    let index = |first: u32| (offset - first) as usize / 4;
    let in_queue = offset % 0x40;
    Some(match offset {
        _ if !offset.is_multiple_of(4) => return None,
        0x0 => Target::Control,
        0x8 | 0x820..=0x828 => Target::Port(offset),
        0x10 => Target::Links,
        // EICR, EICS, EIMS, EIMC, EIAC and EIAM.
        0x100..=0x114 => Target::Port([0x800, 0x808, 0x880, 0x888, 0x810, 0x890][index(0x100)]),
        0x120..=0x12C => Target::Port(offset - 0x120 + 0x900),
        0x140 => Target::MailboxRoute,
        0x200..=0x23C => Target::Message(index(0x200)),
        0x2FC => Target::Mailbox,
        0x300 => Target::QueueChoice,
        0x101C => Target::Counter(0, 0),
        0x1020 | 0x1024 => Target::Counter(1, index(0x1020)),
        0x201C => Target::Counter(2, 0),
        0x2020 | 0x2024 => Target::Counter(3, index(0x2020)),
        0x1034 => Target::Counter(4, 0),
        0x1000..0x1200 if matches!(in_queue, 0..=0x18 | 0x28 | 0x2C) => Target::Queue(offset),
        0x2000..0x2200 if matches!(in_queue, 0..=0x10 | 0x18 | 0x28 | 0x38 | 0x3C) => {
            Target::Queue(offset + 0x4000)
        }
        0x3000 if kind == Kind::X550 => Target::Port(0xEC80),
        0x3100..=0x3124 if kind == Kind::X550 => Target::Port(offset - 0x3100 + 0xEB80),
        0x3200..=0x323C if kind == Kind::X550 => Target::Redirection(index(0x3200)),
        _ => return None,
    })
}

impl Device {
    /// Finds what an access is for, unless it is lost. The port counts those that go on to it.
    fn target(&mut self, verb: &str, offset: u32) -> Option<Target> {
        let (is_gone, target) = (self.is_gone(), decode(offset, self.spec.kind));
        if is_gone || !matches!(target, Some(Target::Port(_) | Target::Queue(_))) {
            self.accesses += 1;
        }
        if target.is_none() && !is_gone {
            let detail = format!("{verb} at {offset:#06x} of a virtual function");
            self.violations.report(Rule::UnknownRegister, detail);
        }
        target.filter(|_| !is_gone)
    }

    pub(crate) fn read_virtual(&mut self, offset: u32) -> u32 {
        match self.target("read", offset) {
            None => u32::MAX,
            Some(Target::Port(offset) | Target::Queue(offset)) => self.read(offset),
            Some(Target::Control) => 0,
            Some(Target::Links) => self.link_status(),
            Some(Target::Message(index)) => self.vf.message[index],
            Some(Target::Mailbox) => {
                self.vf.own_reset.poll();
                let is_resetting = self.is_busy(self.vf.own_reset) || self.vf.host_reset.is_some();
                std::mem::take(&mut self.vf.news)
                    | flag(self.vf.owns_mailbox, OWNED)
                    | flag(is_resetting, RESETTING)
            }
            Some(Target::MailboxRoute) => self.vf.mailbox_route,
            Some(Target::QueueChoice) => self.vf.queue_choice,
            Some(Target::Redirection(index)) => self.vf.redirection[index],
            Some(Target::Counter(counter, half)) => {
                self.collect_counters();
                halves(self.vf.counters[counter] % (1 << 36))[half]
            }
        }
    }

    pub(crate) fn write_virtual(&mut self, offset: u32, value: u32) {
        match self.target("write", offset) {
            None | Some(Target::Links | Target::Counter(..)) => {}
            Some(Target::Queue(_)) if self.vf.is_orphaned => {}
            Some(Target::Port(offset) | Target::Queue(offset)) => self.write(offset, value),
            Some(Target::Control) if is_set(value, 26) => self.reset_by_driver(),
            Some(Target::Control) => {}
            Some(Target::Message(index)) if self.vf.owns_mailbox => self.vf.message[index] = value,
            Some(Target::Message(_)) => {
                self.violations.report(
                    Rule::Semaphore,
                    "a message was written without owning the mailbox",
                );
            }
            Some(Target::Mailbox) => self.write_mailbox(value),
            Some(Target::MailboxRoute) => self.vf.mailbox_route = value,
            Some(Target::QueueChoice) => {
                self.vf.queue_choice = value;
                self.spread_flows();
            }
            Some(Target::Redirection(index)) => {
                self.vf.redirection[index] = value;
                self.spread_flows();
            }
        }
    }

    fn write_mailbox(&mut self, value: u32) {
        self.vf.owns_mailbox = is_set(value, OWNED);
        if is_set(value, REQUEST) {
            self.forbid_during(
                self.vf.own_reset,
                "a request was sent before the function's reset had ended",
            );
            self.vf.request_due = Some(
                self.spec
                    .clock
                    .now()
                    .saturating_add(self.host().reply_delay),
            );
        }
        if is_set(value, ACKNOWLEDGE) {
            self.hear_acknowledgement();
        }
    }

    fn reset_by_driver(&mut self) {
        if (self.started_queues()).any(|(direction, queue)| self.is_enabled(direction, queue)) {
            self.violations
                .report(Rule::ResetOrder, "reset while a queue is on");
        }
        self.resets += 1;
        self.reset(false);
        self.vf.own_reset = self.busy_for(millis(50));
    }

    /// The function's part of any reset.
    pub(crate) fn reset_virtual(&mut self) {
        self.vf = VirtualFunction {
            host_reset: self.vf.host_reset,
            last_link: self.link.speed,
            redirection: [0x0302_0100; 16],
            // Each is about to wrap, so that a driver must allow for that at once.
            counters: [u64::MAX; 5],
            ..VirtualFunction::default()
        };
        // A driver must not count on the queues' registers, which real cards leave as they were.
        for queue in 0..8 {
            self.regs[(Reg::TDWBAL, queue)] = 0xDEAD_0001;
        }
        self.set_up_port();
        self.spread_flows();
    }

    /// The port's table follows the function's, cut to as many queues as it has chosen.
    fn spread_flows(&mut self) {
        let mask = ((1 << field(self.vf.queue_choice, 30, 29)) - 1) * 0x0101_0101;
        for reg in [Reg::RETA, Reg::ERETA] {
            for index in 0..reg.layout().count {
                self.regs[(reg, index)] = self.vf.redirection[index % 16] & mask;
            }
        }
    }

    fn collect_counters(&mut self) {
        let words = [
            &[Reg::GPRC][..],
            &[Reg::GORCL, Reg::GORCH],
            &[Reg::GPTC],
            &[Reg::GOTCL, Reg::GOTCH],
            &[Reg::MPRC],
        ];
        for (total, words) in self.vf.counters.iter_mut().zip(words) {
            for (shift, &word) in [0, 32].into_iter().zip(words) {
                *total =
                    total.wrapping_add(u64::from(std::mem::take(&mut self.regs[word])) << shift);
            }
        }
    }

    /// Whether the host lets the function move frames. Always so for a physical function.
    pub(crate) fn is_admitted(&self) -> bool {
        self.spec
            .host
            .is_none_or(|host| self.vf.session.is_open && host.allows_link)
    }

    /// Whether a frame is in another VLAN than the one that the host has put the function in.
    pub(crate) fn is_in_other_vlan(&self, frame: &[u8]) -> bool {
        self.spec
            .host
            .is_some_and(|host| vlan_tag(frame).map(|tag| tag & 0xFFF) != host.port_vlan)
    }

    /// What the port does to a frame from the function. Returns whether it is sent.
    pub(crate) fn forward_from_function(&mut self, frame: &mut Vec<u8>) -> bool {
        let Some(host) = self.spec.host else {
            return true;
        };
        let session = &self.vf.session;
        let mut addresses = session.address.iter().chain(&session.further_addresses);
        if !addresses.any(|address| frame.get(6..12) == Some(address)) || vlan_tag(frame).is_some()
        {
            self.activity.spoofed += 1;
            return false;
        }
        if let Some(id) = host.port_vlan {
            let [high, low] = id.to_be_bytes();
            frame.splice(TYPE_OFFSET..TYPE_OFFSET, [0x81, 0x00, high, low]);
        }
        if frame[0] & 1 != 0 {
            self.receive(frame);
        }
        true
    }
}
