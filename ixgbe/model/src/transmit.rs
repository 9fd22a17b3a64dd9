//! The way of a packet from a transmit ring into the packet buffer.

use std::mem;

use crate::device::Device;
use crate::filter::{count_good, counter_set};
use crate::frame::{CRC_LEN, MIN_LEN};
use crate::offload::{Context, Request};
use crate::register_file::{field, is_set};
use crate::registers::Reg;
use crate::ring::{Direction, Ring, join, set_bits};
use crate::{Access, Rule, Violation};

const PACKET_BUFFER: usize = 160 << 10;
/// The card works on this many descriptors at once, and hangs if it can retire none of them.
const DESCRIPTOR_CACHE: u32 = 40;
const LONGEST_BUFFER: usize = 16 << 10;

const ARBITER_OFF: u32 = 6;

const CONTEXT: u32 = 2;
const DATA: u32 = 3;
const END_OF_PACKET: u32 = 24;
const REPORT_STATUS: u32 = 27;
const ADVANCED: u32 = 29;

/// Frames, end to end.
#[derive(Default)]
pub(crate) struct Frames {
    bytes: Vec<u8>,
    lens: Vec<usize>,
}

impl Frames {
    pub(crate) fn clear(&mut self) {
        self.bytes.clear();
        self.lens.clear();
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.bytes[..];
        self.lens
            .iter()
            .filter_map(move |len| rest.split_off(..*len))
    }
}

#[derive(Clone, Copy, Default)]
struct Queue {
    contexts: [Option<Context>; 2],
    /// Descriptors since the last one that asked for a status report.
    unreported: u32,
    hung: bool,
}

pub(crate) struct Transmitter {
    /// The queues that have been enabled since the last reset, a bit each.
    pub(crate) started: u128,
    /// The queues that may have work.
    pub(crate) waiting: u128,
    pub(crate) hung: bool,
    /// The packet buffer.
    pub(crate) sent: Frames,
    queues: [Queue; 128],
    /// Room for the packet being gathered, and for each frame made of it.
    scratch: [Vec<u8>; 2],
}

impl Default for Transmitter {
    fn default() -> Self {
        Self {
            started: 0,
            waiting: 0,
            hung: false,
            sent: Frames::default(),
            queues: [Queue::default(); 128],
            scratch: Default::default(),
        }
    }
}

impl Transmitter {
    /// What has been sent counts as being on the wire already, so it survives.
    pub(crate) fn reset(&mut self) {
        *self = Self {
            sent: mem::take(&mut self.sent),
            ..Self::default()
        };
    }

    pub(crate) fn restart(&mut self, direction: Direction, queue: usize) {
        if direction == Direction::Transmit {
            self.started |= 1 << queue;
            self.queues[queue] = Queue::default();
        }
    }
}

fn malformed(detail: impl Into<String>) -> Violation {
    Violation::new(Rule::Descriptor, detail)
}

impl Device {
    /// Sends a packet from each queue in turn, until they are empty or the packet buffer is full.
    pub(crate) fn run_transmitter(&mut self) {
        while self.tx.waiting != 0
            && self.tx.sent.bytes.len() < PACKET_BUFFER
            && self.can_transmit()
        {
            let mut scratch = mem::take(&mut self.tx.scratch);
            for queue in set_bits(self.tx.waiting) {
                let progress =
                    self.send_next(queue, &mut scratch)
                        .unwrap_or_else(|mut violation| {
                            violation.detail =
                                format!("transmit queue {queue} hangs: {}", violation.detail);
                            self.violations.push(violation);
                            self.tx.queues[queue].hung = true;
                            false
                        });
                if !progress {
                    self.tx.waiting &= !(1 << queue);
                }
            }
            self.tx.scratch = scratch;
        }
    }

    /// A write to MTQC.
    pub(crate) fn write_queue_layout(&mut self, value: u32) {
        if !self.regs.bit(Reg::RTTDCS, ARBITER_OFF) {
            let detail = "MTQC was written while the transmit arbiter runs";
            self.violations.report(Rule::Configuration, detail);
        }
        self.regs[Reg::MTQC] = value;
    }

    fn can_transmit(&self) -> bool {
        !self.tx.hung
            && self.is_admitted()
            && !self.regs.bit(Reg::RTTDCS, ARBITER_OFF)
            && self.link.speed.is_some()
            && self.regs.bit(Reg::DMATXCTL, 0)
            && self.can_dma()
    }

    /// Returns whether there was a whole packet to send.
    fn send_next(
        &mut self,
        queue: usize,
        [packet, frame]: &mut [Vec<u8>; 2],
    ) -> Result<bool, Violation> {
        if self.tx.queues[queue].hung || !self.is_enabled(Direction::Transmit, queue) {
            return Ok(false);
        }
        let ring = self.ring(Direction::Transmit, queue);
        let Some((request, descriptors)) = self.gather(queue, ring, packet)? else {
            return Ok(false);
        };
        let context = self.tx.queues[queue].contexts[request.context_slot()];
        let vlan_type = field(self.regs[Reg::DMATXCTL], 31, 16);
        request.make_frames(context, vlan_type, packet, frame, |frame| {
            self.emit(queue, frame)
        })?;
        self.activity.segmented += u64::from(request.segments());
        self.activity.checksummed += u64::from(request.sums_transport());
        self.activity.context_checked += u64::from(request.checks_context());
        self.retire(queue, ring, descriptors)?;
        Ok(true)
    }

    fn write_back_threshold(&self, queue: usize) -> u32 {
        field(self.regs[(Reg::TXDCTL, queue)], 22, 16)
    }

    /// Reads the next packet's bytes. Returns what its first data descriptor asks for and how many
    /// descriptors it takes, or `None` if the tail comes before its end.
    fn gather(
        &mut self,
        queue: usize,
        mut ring: Ring,
        packet: &mut Vec<u8>,
    ) -> Result<Option<(Request, u32)>, Violation> {
        let threshold = self.write_back_threshold(queue);
        let state = &mut self.tx.queues[queue];
        let mut first: Option<Request> = None;
        let mut descriptors = 0;
        packet.clear();
        while ring.owned() > 0 {
            let words = ring.fetch(&self.iommu)?;
            ring.advance();
            descriptors += 1;
            if descriptors + threshold > DESCRIPTOR_CACHE {
                return Err(malformed(
                    "one packet takes more than 40 - WTHRESH descriptors",
                ));
            }
            if state.unreported + descriptors > DESCRIPTOR_CACHE {
                return Err(malformed("more than 40 descriptors in a row lack RS"));
            }
            if !is_set(words[2], ADVANCED) {
                return Err(Violation::new(Rule::Unmodelled, "a legacy descriptor"));
            }
            match field(words[2], 23, 20) {
                CONTEXT if first.is_none() => {
                    state.contexts[Context::slot(words)] = Some(Context::new(words))
                }
                DATA => {
                    let request = Request::new(words);
                    let first = *first.get_or_insert(request);
                    let len = field(words[2], 15, 0) as usize;
                    let is_last = is_set(words[2], END_OF_PACKET);
                    if len == 0 || len > LONGEST_BUFFER {
                        return Err(malformed(format!("a buffer of {len} bytes")));
                    } else if request.segments() != first.segments() {
                        return Err(malformed(
                            "TSE differs between the descriptors of one packet",
                        ));
                    } else if is_set(words[2], REPORT_STATUS) && !is_last {
                        return Err(malformed("RS without EOP"));
                    }
                    let start = packet.len();
                    packet.resize(start + len, 0);
                    let buffer = join(words[0], words[1]);
                    self.iommu.read(buffer, &mut packet[start..])?;
                    if self.iommu.access_at(buffer) == Some(Access::Read) {
                        self.activity.read_only_bytes += len as u64;
                    }
                    if is_last {
                        return Ok(Some((first, descriptors)));
                    }
                }
                other => {
                    return Err(malformed(format!(
                        "a descriptor of type {other} where data is due"
                    )));
                }
            }
        }
        Ok(None)
    }

    fn emit(&mut self, queue: usize, frame: &mut Vec<u8>) {
        if frame.len() < MIN_LEN && self.regs.bit(Reg::HLREG0, 10) {
            frame.resize(MIN_LEN, 0);
        }
        if !self.regs.bit(Reg::HLREG0, 0) {
            return self
                .violations
                .report(Rule::Configuration, "HLREG0 has the transmit CRC off");
        }
        if !self.forward_from_function(frame) {
            return;
        }
        let set = counter_set(&self.regs, Reg::TQSM, queue);
        count_good(&mut self.regs, Direction::Transmit, frame);
        self.regs.count(Reg::TPT);
        self.regs.count((Reg::QPTC, set));
        self.regs
            .count_bytes([Reg::QBTC_L, Reg::QBTC_H], set, frame.len() + CRC_LEN);
        if self.is_looped_back() {
            self.receive(frame);
        } else if frame.len() >= MIN_LEN {
            self.tx.sent.bytes.extend_from_slice(frame);
            self.tx.sent.lens.push(frame.len());
            self.cable_news = true;
        }
    }

    /// Hands a packet's descriptors back.
    fn retire(&mut self, queue: usize, mut ring: Ring, descriptors: u32) -> Result<(), Violation> {
        const DONE: u64 = 1 << 32;
        let head_write_back = self.regs.pair([Reg::TDWBAL, Reg::TDWBAH], queue);
        let reports_all = self.write_back_threshold(queue) > 0;
        for _ in 0..descriptors {
            let at = ring.head_address();
            let words = ring.fetch(&self.iommu)?;
            ring.advance();
            self.tx.queues[queue].unreported += 1;
            if reports_all || field(words[2], 23, 20) == DATA && is_set(words[2], REPORT_STATUS) {
                match head_write_back & 1 {
                    0 => self.iommu.publish(at + 8, DONE)?,
                    _ => self
                        .iommu
                        .write(head_write_back & !3, &ring.head.to_le_bytes())?,
                }
                self.tx.queues[queue].unreported = 0;
                self.interrupts
                    .raise_queue(&self.regs, Direction::Transmit, queue);
            }
        }
        self.regs[(Reg::TDH, queue)] = ring.head;
        Ok(())
    }
}
