//! The least driver that moves a frame, written with bare offsets so that tests can bend it.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use usnet_ixgbe_model::{Access, Card, Clock, Kind, Rule, Spec};

pub(crate) const CTRL: u32 = 0x0;
pub(crate) const STATUS: u32 = 0x8;
pub(crate) const RXDCTL: u32 = 0x1028;
pub(crate) const TXDCTL: u32 = 0x6028;
pub(crate) const SECRXCTRL: u32 = 0x8D00;
pub(crate) const SWSM: u32 = 0x10140;
pub(crate) const SW_FW_SYNC: u32 = 0x10160;
pub(crate) const RDT: u32 = 0x1018;
pub(crate) const SRRCTL: u32 = 0x1014;
pub(crate) const RXCTRL: u32 = 0x3000;
pub(crate) const LINKS: u32 = 0x42A4;
pub(crate) const TDH: u32 = 0x6010;
pub(crate) const TDT: u32 = 0x6018;
pub(crate) const ENABLE: u32 = 1 << 25;

/// Word 2 of a data descriptor: its type, "add CRC" and "advanced".
pub(crate) const DATA: u32 = 0x2230_0000;
pub(crate) const EOP: u32 = 1 << 24;
pub(crate) const RS: u32 = 1 << 27;

/// Memory is mapped at its own offsets. The first page is left out.
pub(crate) const MEMORY: u32 = 1 << 20;
const TX_RING: u32 = 0x1000;
const RX_RING: u32 = 0x2000;
pub(crate) const TX_BUFFER: u32 = 0x10000;
const RX_BUFFERS: u32 = 0x20000;
pub(crate) const SLOTS: u32 = 64;

pub(crate) struct Bench {
    pub(crate) card: Card,
    pub(crate) clock: Clock,
    pub(crate) memory: File,
}

impl Bench {
    /// A card as it is powered on, with memory mapped.
    pub(crate) fn cold(kind: Kind, adjust: impl FnOnce(&mut Spec)) -> Self {
        let mut spec = Spec::new(kind);
        spec.clock = Clock::manual();
        adjust(&mut spec);
        let memory = File::from(memfd_create("dma", MemfdFlags::CLOEXEC).unwrap());
        memory.set_len(MEMORY.into()).unwrap();
        let (clock, card) = (spec.clock.clone(), Card::new(spec).unwrap());
        let size = u64::from(MEMORY) - 0x1000;
        card.map(memory.as_fd(), 0x1000, 0x1000, size, Access::ReadWrite)
            .unwrap();
        Self {
            card,
            clock,
            memory,
        }
    }

    /// An 82599 with one transmit queue and two receive queues running.
    pub(crate) fn running() -> Self {
        let bench = Self::cold(Kind::Sfp, |_| {});
        bench.start();
        bench.card.assert_clean();
        bench
    }

    pub(crate) fn start(&self) {
        self.card.set_bus_master(true);
        self.write(&[
            (0x18, 1 << 16),
            (0x2F00, 2),
            (0x5000, 1 << 13),
            (0x4A80, 0x8100_0001),
        ]);
        self.write(&[(0x6000, TX_RING), (0x6008, SLOTS * 16), (0x6028, ENABLE)]);
        for queue in 0..2 {
            let ring = RX_RING + queue * 0x1000;
            for slot in 0..SLOTS {
                self.put(
                    ring + slot * 16,
                    [RX_BUFFERS + (queue * SLOTS + slot) * 2048, 0, 0, 0],
                );
            }
            let settings = [
                (0x1000, ring),
                (0x1008, SLOTS * 16),
                (SRRCTL, 1 << 25 | 2),
                (0x1028, ENABLE),
                (RDT, SLOTS - 1),
            ];
            self.write(&settings.map(|(offset, value)| (offset + queue * 0x40, value)));
        }
        self.write(&[(0x8D00, 2), (RXCTRL, 1), (0x8D00, 0)]);
    }

    /// Makes each write, and waits for what it starts.
    pub(crate) fn write(&self, writes: &[(u32, u32)]) {
        for &(offset, value) in writes {
            self.card.write(offset, value);
            let status = match offset {
                CTRL => STATUS,
                SECRXCTRL => SECRXCTRL + 4,
                _ if matches!(offset & !0xFC0, RXDCTL | TXDCTL) => offset,
                _ => continue,
            };
            self.poll(status);
        }
    }

    /// Makes writes without waiting for any of them.
    pub(crate) fn hurry(&self, writes: &[(u32, u32)]) {
        for &(offset, value) in writes {
            self.card.write(offset, value);
        }
    }

    /// What a register holds once the card is no longer busy.
    pub(crate) fn poll(&self, offset: u32) -> u32 {
        [(); 3].map(|()| self.card.read(offset))[2]
    }

    /// Takes both locks, and claims the resources in `bits`.
    pub(crate) fn claim(&self, bits: u32) {
        self.card.read(SWSM);
        self.card.write(SWSM, 3);
        let claims = self.card.read(SW_FW_SYNC);
        self.card.write(SW_FW_SYNC, claims | bits | 1 << 31);
    }

    /// All that must come before a reset.
    pub(crate) fn stop(&self) {
        let flush = 1 << 26;
        self.write(&[
            (RXCTRL, 0),
            (TXDCTL, flush),
            (RXDCTL, flush),
            (RXDCTL + 0x40, flush),
        ]);
        self.clock.sleep(Duration::from_millis(2));
        self.write(&[(CTRL, 1 << 2)]);
    }

    pub(crate) fn reset(&self) {
        self.stop();
        self.write(&[(CTRL, 1 << 26)]);
        self.clock.sleep(Duration::from_millis(100));
    }

    fn put(&self, at: u32, words: [u32; 4]) {
        let bytes = words.map(u32::to_le_bytes);
        self.memory
            .write_all_at(bytes.as_flattened(), at.into())
            .unwrap();
    }

    /// Adds descriptors to the transmit ring and moves its tail.
    pub(crate) fn submit(&self, descriptors: &[[u32; 4]]) {
        let mut tail = self.card.peek(TDT);
        for words in descriptors {
            self.put(TX_RING + tail * 16, *words);
            tail = (tail + 1) % SLOTS;
        }
        self.card.write(TDT, tail);
    }

    pub(crate) fn send(&self, len: u32) {
        self.submit(&[[TX_BUFFER, 0, DATA | EOP | RS | len, len << 14]]);
    }

    pub(crate) fn sent(&self) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        self.card.transmit(|frame| frames.push(frame.to_vec()));
        frames
    }

    /// The receive descriptors that the card has written back.
    pub(crate) fn received(&self, queue: u32) -> Vec<[u32; 4]> {
        let read = |slot: u32| {
            let mut words = [[0; 4]; 4];
            let at = RX_RING + queue * 0x1000 + slot * 16;
            self.memory
                .read_exact_at(words.as_flattened_mut(), at.into())
                .unwrap();
            words.map(u32::from_le_bytes)
        };
        (0..SLOTS)
            .map(read)
            .take_while(|words| words[2] & 1 != 0)
            .collect()
    }

    pub(crate) fn broken_rules(&self) -> Vec<Rule> {
        self.card
            .take_violations()
            .iter()
            .map(|violation| violation.rule)
            .collect()
    }
}

/// A frame of `len` bytes for the card, from 66.9.149.187:2794 to 161.142.100.80:1766, which is the
/// usual test vector for RSS. It carries UDP without a checksum, and a wrong IP checksum.
pub(crate) fn datagram(len: u16) -> Vec<u8> {
    let mut frame = [
        &Spec::new(Kind::Sfp).mac[..],
        &[2, 0, 0, 0, 0, 1, 0x08, 0x00, 0x45, 0],
        &(len - 14).to_be_bytes(),
        &[0, 0, 0, 0, 64, 17, 0, 0, 66, 9, 149, 187, 161, 142, 100, 80],
        &[0x0A, 0xEA, 0x06, 0xE6],
        &(len - 34).to_be_bytes(),
    ]
    .concat();
    frame.resize(len.into(), 0);
    frame
}
