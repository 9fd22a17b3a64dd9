//! The way of a frame from the wire, through the packet buffer, into a receive ring.

use std::collections::VecDeque;

use crate::busy::millis;
use crate::device::Device;
use crate::filter::{accepts, count_good, counter_set, is_too_long, longest_frame};
use crate::frame::{CRC_LEN, MIN_LEN, Packet, TAG_LEN, TCP, TYPE_OFFSET, UDP, be16, sum, vlan_tag};
use crate::interrupts::Cause;
use crate::register_file::{field, flag, is_set};
use crate::registers::Reg;
use crate::ring::{Direction, join, set_bits};
use crate::rss::{Steering, steer};
use crate::{Kind, Rule, Violation};

const DONE: u32 = 1 << 0;
const END_OF_PACKET: u32 = 1 << 1;

/// What the card has decided about a frame that it accepted.
#[derive(Clone, Copy)]
struct Verdict {
    queue: usize,
    /// The last descriptor's write-back, without its length.
    words: [u32; 4],
}

#[derive(Default)]
pub(crate) struct Receiver {
    /// The enabled queues, a bit each.
    pub(crate) enabled: u128,
    /// Those that have been enabled since the last reset.
    pub(crate) started: u128,
    /// Whether the cable waits to be told of room.
    pub(crate) room_wanted: bool,
    wedged: bool,
    /// The packet buffer. All queues share it, so the frame at its front holds up the rest.
    waiting: VecDeque<(Verdict, Vec<u8>)>,
    waiting_bytes: usize,
}

impl Receiver {
    pub(crate) fn reset(&mut self) {
        *self = Self {
            room_wanted: self.room_wanted,
            ..Self::default()
        };
    }
}

impl Device {
    pub(crate) fn write_receive_control(&mut self, value: u32) {
        let was_on = self.regs.bit(Reg::RXCTRL, 0);
        if is_set(value, 0) && !was_on && self.spec.kind.is_82599() && !self.is_receive_halted() {
            self.violations.report(
                Rule::ReceiveEnable,
                "RXCTRL turns receive on before the halt in SECRXCTRL has drained the path",
            );
            self.rx.wedged |= self.faults.busy_wire;
        }
        let can_ask = self.spec.kind == Kind::X550 && !self.faults.firmware_silent;
        if !is_set(value, 0) && was_on && can_ask {
            let detail = "RXCTRL turns receive off behind the firmware's back";
            self.violations.report(Rule::ReceiveEnable, detail);
        }
        self.regs[Reg::RXCTRL] = value;
    }

    /// A write to SECRXCTRL.
    pub(crate) fn write_receive_halt(&mut self, value: u32) {
        if is_set(value, 1) && !self.regs.bit(Reg::SECRXCTRL, 1) {
            self.operations.receive_halt = self.busy_for(millis(40));
        }
        self.regs[Reg::SECRXCTRL] = value;
    }

    pub(crate) fn is_receive_halted(&self) -> bool {
        self.regs.bit(Reg::SECRXCTRL, 1) && !self.is_busy(self.operations.receive_halt)
    }

    pub(crate) fn is_looped_back(&self) -> bool {
        self.regs.bit(Reg::HLREG0, 15)
    }

    fn is_receiving(&self) -> bool {
        self.regs.bit(Reg::RXCTRL, 0) && !self.regs.bit(Reg::SECRXCTRL, 1) && !self.is_gone()
    }

    fn fits_in_buffer(&self, len: usize) -> bool {
        let size = self.regs[Reg::RXPBSIZE].min(self.spec.kind.packet_buffer());
        self.rx.waiting_bytes + len <= size as usize
    }

    fn buffer_size(&self, queue: usize) -> usize {
        field(self.regs[(Reg::SRRCTL, queue)], 4, 0).max(1) as usize * 1024
    }

    fn ring_takes(&self, queue: usize, len: usize) -> bool {
        self.ring(Direction::Receive, queue).owned() * self.buffer_size(queue) >= len
    }

    fn drops_when_empty(&self, queue: usize) -> bool {
        self.regs.bit((Reg::SRRCTL, queue), 28)
    }

    pub(crate) fn has_room(&self) -> bool {
        let len = longest_frame(&self.regs) + TAG_LEN;
        let spares = |queue| !self.drops_when_empty(queue) || self.ring_takes(queue, len);
        !self.is_receiving() || self.fits_in_buffer(len) && set_bits(self.rx.enabled).all(spares)
    }

    pub(crate) fn receive_from_wire(&mut self, frame: &[u8]) {
        if self.link.speed.is_none() || self.is_looped_back() {
            return;
        }
        // The far end's MAC would have padded it.
        let mut padded = [0; MIN_LEN];
        match padded.get_mut(..frame.len()) {
            Some(start) => {
                start.copy_from_slice(frame);
                self.receive(&padded);
            }
            None => self.receive(frame),
        }
    }

    pub(crate) fn receive(&mut self, frame: &[u8]) {
        if !self.is_receiving() {
            return;
        }
        self.regs.count(Reg::TPR);
        self.regs
            .count_bytes([Reg::TORL, Reg::TORH], 0, frame.len() + CRC_LEN);
        if frame.len() < MIN_LEN {
            return self.regs.count(Reg::RUC);
        }
        if !accepts(&self.regs, frame) || !self.is_admitted() || self.is_in_other_vlan(frame) {
            return;
        }
        if is_too_long(&self.regs, frame) {
            return self.regs.count(Reg::ROC);
        }
        count_good(&mut self.regs, Direction::Receive, frame);

        let mut verdict = self.classify(frame);
        let untagged;
        let frame =
            match vlan_tag(frame).filter(|_| self.regs.bit((Reg::RXDCTL, verdict.queue), 30)) {
                Some(tag) => {
                    verdict.words[2] |= 1 << 3;
                    verdict.words[3] = u32::from(tag) << 16;
                    untagged = [&frame[..TYPE_OFFSET], &frame[TYPE_OFFSET + TAG_LEN..]].concat();
                    &untagged
                }
                None => frame,
            };
        if self.rx.waiting.is_empty() && self.dispose_of(verdict, frame) {
            return;
        }
        if self.fits_in_buffer(frame.len()) {
            self.rx.waiting_bytes += frame.len();
            self.rx.waiting.push_back((verdict, frame.to_vec()));
        } else {
            self.regs.count(Reg::MPC);
            self.interrupts.raise(Cause::ReceiveOverrun);
        }
    }

    fn classify(&mut self, frame: &[u8]) -> Verdict {
        let Some(packet) = Packet::parse(frame) else {
            return Verdict {
                queue: 0,
                words: [0; 4],
            };
        };
        let Steering {
            hash_type,
            hash,
            queue,
        } = steer(&self.regs, self.spec.kind, &packet).unwrap_or_default();
        let mut packet_type =
            1 << (4 + 2 * u32::from(packet.is_v6) + u32::from(packet.is_extended));
        let mut status =
            flag(!packet.is_v6, 6) | flag(!packet.is_v6 && sum(packet.header, 0) != 0xFFFF, 31);
        if let Some((protocol, segment)) = packet.transport {
            packet_type |= flag(protocol == TCP, 8) | flag(protocol == UDP, 9);
            status |= if protocol == UDP && be16(segment, 6) == Some(0) {
                // IPv4 allows UDP without a checksum, but the 82599 calls it bad (erratum 44).
                let is_bad = packet.is_v6 || self.spec.kind.is_82599();
                flag(is_bad, 5) | flag(is_bad, 30)
            } else {
                1 << 5 | flag(!packet.verifies(protocol, segment), 30)
            };
        }
        if status >> 30 != 0 {
            self.regs.count(Reg::XEC);
        }
        let hash = if self.regs.bit(Reg::RXCSUM, 13) {
            hash
        } else {
            0
        };
        Verdict {
            queue,
            words: [hash_type | packet_type, hash, status, 0],
        }
    }

    /// Empties the packet buffer as far as the rings allow.
    pub(crate) fn run_receiver(&mut self) {
        while let Some((verdict, frame)) = self.rx.waiting.pop_front() {
            if !self.dispose_of(verdict, &frame) {
                return self.rx.waiting.push_front((verdict, frame));
            }
            self.rx.waiting_bytes -= frame.len();
        }
    }

    /// Delivers or drops a frame. Returns `false` if it has to wait.
    fn dispose_of(&mut self, verdict: Verdict, frame: &[u8]) -> bool {
        let queue = verdict.queue;
        if self.rx.wedged || !self.can_dma() || !self.regs.bit(Reg::RXCTRL, 0) {
            return false;
        }
        let set = counter_set(&self.regs, Reg::RQSMR, queue);
        let enabled = self.is_enabled(Direction::Receive, queue);
        if enabled && self.ring_takes(queue, frame.len()) {
            match self.write_to_ring(verdict, frame) {
                Ok(()) => {
                    self.regs.count((Reg::QPRC, set));
                    self.regs
                        .count_bytes([Reg::QBRC_L, Reg::QBRC_H], set, frame.len());
                    self.interrupts
                        .raise_queue(&self.regs, Direction::Receive, queue);
                }
                Err(violation) => self.violations.push(violation),
            }
        } else if !enabled || self.drops_when_empty(queue) {
            self.regs.count((Reg::QPRDC, set));
        } else {
            return false;
        }
        true
    }

    fn write_to_ring(
        &mut self,
        Verdict { queue, words }: Verdict,
        frame: &[u8],
    ) -> Result<(), Violation> {
        if !self.regs.bit(Reg::HLREG0, 1) {
            return Err(Violation::new(Rule::Unmodelled, "the CRC is not stripped"));
        }
        // DPDK never writes RDRXCTL on the X550, so that card cannot need it.
        let dma = self.regs[Reg::RDRXCTL];
        if (!is_set(dma, 1) || field(dma, 21, 17) != 0) && self.spec.kind != Kind::X550 {
            self.violations.report(
                Rule::Configuration,
                "RDRXCTL does not strip the CRC as HLREG0 does, or has bits 21:17 set",
            );
        }
        let mut ring = self.ring(Direction::Receive, queue);
        let mut pieces = frame.chunks(self.buffer_size(queue)).peekable();
        while let Some(piece) = pieces.next() {
            let [low, high, ..] = ring.fetch(&self.iommu)?;
            self.iommu.write(join(low, high), piece)?;
            let (words, status) = match pieces.peek() {
                Some(_) => ([0; 4], DONE),
                None => (words, DONE | END_OF_PACKET),
            };
            let at = ring.head_address();
            self.iommu.publish(at, join(words[0], words[1]))?;
            self.iommu.publish(
                at + 8,
                join(words[2] | status, words[3]) | (piece.len() as u64) << 32,
            )?;
            ring.advance();
            self.regs[(Reg::RDH, queue)] = ring.head;
        }
        Ok(())
    }
}
