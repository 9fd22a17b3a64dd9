//! The switch's end of a channel, while the service writes what it likes into the shared memory.
//!
//! The service's side follows `docs/protocol.md`, and shares no code with the library's.
#![no_main]

use std::os::fd::{AsFd, BorrowedFd};

use arbitrary::Arbitrary;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use usnet_channel::{
    Broken, Channel, Shape, DeliverError, HEAD_LEN, Loan, MIN_PAGES, PAGE_SIZE, ServiceEnd, SwitchEnd, pair,
};
use usnet_fuzz::{Pick, Size};
use usnet_packet::{Checksum, MAX_FRAME_LEN, Offload};

const PAGES: u64 = 2 * MIN_PAGES as u64;
const PAGE: u64 = PAGE_SIZE as u64;
const SET_LEN: u64 = PAGE + 4 * 8 * PAGES;
const FILL: u64 = 0;
const RECEIVE: u64 = 1;
const TRANSMIT: u64 = 2;
const COMPLETION: u64 = 3;

#[derive(Arbitrary, Debug)]
enum Step {
    /// The service offers `count` pages in a row.
    Offer {
        first: u8,
        count: u8,
    },
    /// It queues a descriptor, `count` times.
    Queue {
        page: u8,
        offset: Size,
        len: Size,
        flags: u8,
        segment_size: u16,
        count: Pick,
    },
    /// It appends any word to one of its rings.
    Append {
        is_fill: bool,
        word: u64,
    },
    /// It says that it has read all of the switch's two rings.
    Collect,
    /// It moves an index or a flag.
    Nudge {
        which: Pick,
        by: i16,
        far: bool,
    },
    /// It overwrites a slot of any ring.
    Scribble {
        slot: u16,
        word: u64,
    },
    /// It fills a page.
    Paint {
        page: u8,
        seed: u8,
    },
    /// The switch takes up to `count` frames.
    Take {
        count: u8,
        then: Fate,
        from: Size,
    },
    Repay,
    Deliver {
        len: Size,
        count: Pick,
    },
    Arm,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Fate {
    Waits,
    Finished,
    Lent,
    Forwarded,
}

/// A channel's memory, as a service sees it.
struct Memory {
    base: *mut u8,
    len: usize,
    /// Where the ring set under test begins.
    set: u64,
    pool: u64,
}

impl Memory {
    fn map(file: BorrowedFd<'_>, shape: Shape) -> Self {
        let pool = shape.ring_sets as u64 * SET_LEN;
        let len = (pool + PAGES * PAGE) as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let base = unsafe { mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) };
        Self {
            base: base.unwrap().cast(),
            len,
            set: shape.home as u64 * SET_LEN,
            pool,
        }
    }

    fn locate(&self, at: u64, len: usize) -> *mut u8 {
        assert!(at as usize + len <= self.len);
        self.base.wrapping_add(at as usize)
    }

    fn read(&self, at: u64, len: usize) -> Vec<u8> {
        // SAFETY: the range is mapped, and the switch's end runs on this thread.
        unsafe { std::slice::from_raw_parts(self.locate(at, len), len) }.into()
    }

    fn write(&self, at: u64, bytes: &[u8]) {
        // SAFETY: as in `read`.
        unsafe { self.locate(at, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    fn load(&self, at: u64) -> u64 {
        u64::from_ne_bytes(self.read(self.set + at, 8).try_into().unwrap())
    }

    fn store(&self, at: u64, word: u64) {
        self.write(self.set + at, &word.to_ne_bytes());
    }

    fn append(&self, ring: u64, words: impl Iterator<Item = u64>) {
        let mut index = self.load(produced(ring));
        for word in words {
            self.store(slot(ring, index), word);
            index = index.wrapping_add(1);
        }
        self.store(produced(ring), index);
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this is the mapping from `map`, and nothing borrows it.
        unsafe { munmap(self.base.cast(), self.len) }.unwrap();
    }
}

fn produced(ring: u64) -> u64 {
    256 * ring
}

fn slot(ring: u64, index: u64) -> u64 {
    PAGE + 8 * (ring * PAGES + index % PAGES)
}

struct Bench {
    memory: Memory,
    switch: SwitchEnd,
    /// An honest service, to which frames are forwarded.
    bystander: Option<(SwitchEnd, ServiceEnd)>,
    loans: Vec<Loan>,
    /// The head of the frame that the switch has seen and not finished.
    waiting: Option<Vec<u8>>,
    /// How many pages the switch has filled.
    delivered: u64,
}

libfuzzer_sys::fuzz_target!(|input: (Pick, Vec<Step>)| {
    let (sets, steps) = input;
    let mut shape = Shape::new(PAGES as u32, 1, 0).unwrap();
    (shape.ring_sets, shape.home) = sets.of(&[(1, 0), (2, 0), (2, 1)]);
    let (mut channel, descriptors) = Channel::new(shape).unwrap();
    let memory = Memory::map(descriptors[0].as_fd(), shape);
    let switch = channel.start().unwrap().remove(shape.home);
    let mut bench = Bench {
        memory,
        switch,
        bystander: None,
        loans: Vec::new(),
        waiting: None,
        delivered: 0,
    };
    // The daemon detaches a service at its first offence.
    let _ = steps.into_iter().try_for_each(|step| bench.step(step));
});

impl Bench {
    fn step(&mut self, step: Step) -> Result<(), Broken> {
        let memory = &self.memory;
        match step {
            Step::Offer { first, count } => {
                memory.append(
                    FILL,
                    (0..=count).map(|page| first.wrapping_add(page).into()),
                );
            }
            Step::Queue {
                page,
                offset,
                len,
                flags,
                segment_size,
                count,
            } => {
                let word = u64::from(page)
                    | (offset.get() as u64 % PAGE) << 16
                    | u64::from(flags % 16) << 28
                    | (len.get() as u64) << 32
                    | u64::from(segment_size) << 48;
                memory.append(
                    TRANSMIT,
                    std::iter::repeat_n(word, count.of(&[1, 1, 2, 15, 16, 17, 200])),
                );
            }
            Step::Append { is_fill, word } => {
                memory.append(if is_fill { FILL } else { TRANSMIT }, [word].into_iter());
            }
            Step::Collect => {
                for at in [RECEIVE, COMPLETION].map(produced) {
                    memory.store(at + 128, memory.load(at));
                }
            }
            Step::Nudge { which, by, far } => {
                let (at, by) = (
                    u64::from(which.0 % 10) * 128,
                    i64::from(by) << if far { 48 } else { 0 },
                );
                memory.store(at, memory.load(at).wrapping_add_signed(by));
            }
            Step::Scribble { slot, word } => {
                memory.store(PAGE + u64::from(slot) % (4 * PAGES) * 8, word)
            }
            Step::Paint { page, seed } => {
                let at = memory.pool + u64::from(page) * PAGE;
                memory.write(at, &pattern(seed.into(), PAGE_SIZE));
            }
            Step::Take { count, then, from } => {
                for _ in 0..=count {
                    if !self.take(then, from.get())? {
                        break;
                    }
                }
            }
            Step::Repay => self
                .loans
                .drain(..)
                .try_for_each(|loan| self.switch.inlet.repay(loan))?,
            Step::Deliver { len, count } => {
                (0..count.of(&[1, 1, 2, 20])).try_for_each(|_| self.deliver(len.get().max(1)))?;
            }
            Step::Arm => {
                let may_sleep = self.switch.inlet.arm();
                assert!(!may_sleep || self.switch.inlet.peek()?.is_none());
            }
        }
        self.switch.inlet.flush();
        Ok(())
    }

    /// Checks the next frame, and tells whether to go on to another.
    fn take(&mut self, fate: Fate, from: usize) -> Result<bool, Broken> {
        let Some(sent) = self.switch.inlet.peek()? else {
            assert_eq!(self.waiting, None);
            return Ok(false);
        };
        assert!(sent.len() <= MAX_FRAME_LEN && sent.offload().checksum != Checksum::Verified);
        assert_eq!(sent.head().len(), sent.len().min(HEAD_LEN));
        let mut frame = self.waiting.take().unwrap_or_else(|| sent.head().into());
        assert_eq!(frame, sent.head(), "the header changed after its check");
        for part in sent.rest_in_file() {
            let (start, last) = (part.start as u64, part.end as u64 - 1);
            let pool = self.memory.pool;
            assert!(start >= pool && last < pool + PAGES * PAGE && start / PAGE == last / PAGE);
            frame.extend(self.memory.read(start, part.len()));
        }
        assert_eq!(frame.len(), sent.len());
        let from = from.min(frame.len());
        let mut copy = vec![0; frame.len() - from];
        sent.copy_to(from, &mut copy);
        assert!(copy == frame[from..]);

        match fate {
            Fate::Waits => {
                self.waiting = Some(sent.head().into());
                return Ok(false);
            }
            Fate::Lent => self.loans.push(self.switch.inlet.lend()),
            Fate::Forwarded if !frame.is_empty() => {
                let (switch, service) = self.bystander.get_or_insert_with(|| {
                    let (switch, handover) = pair(MIN_PAGES).unwrap();
                    (switch, ServiceEnd::open(handover).unwrap())
                });
                switch.outlet.deliver_sent(&sent, sent.offload()).unwrap();
                switch.outlet.flush();
                let (buffer, offload) = service.receive().unwrap();
                assert!(service.pool().bytes(&buffer) == frame && offload == sent.offload());
                service.recycle(buffer);
                service.flush();
                self.switch.inlet.finish()?;
            }
            Fate::Finished | Fate::Forwarded => self.switch.inlet.finish()?,
        }
        Ok(true)
    }

    /// A frame must arrive whole, in the pages that were offered, or not at all.
    fn deliver(&mut self, len: usize) -> Result<(), Broken> {
        let frame = pattern(self.delivered as usize, len);
        match self.switch.outlet.deliver(&frame, Offload::NONE) {
            Err(DeliverError::Broken(broken)) => return Err(broken),
            Err(DeliverError::Full) => return Ok(()),
            Ok(()) => self.switch.outlet.flush(),
        }
        let first = self.delivered;
        self.delivered += len.div_ceil(PAGE_SIZE) as u64;
        assert_eq!(self.memory.load(produced(RECEIVE)), self.delivered);
        let offered = |index| self.memory.load(slot(FILL, index));
        for (index, part) in (first..).zip(frame.chunks(PAGE_SIZE)) {
            let word = self.memory.load(slot(RECEIVE, index));
            let (page, offset, len) = (word & 0xffff, word >> 16 & 0xfff, word >> 32 & 0xffff);
            assert!(page == offered(index) && page < PAGES && offset + len <= PAGE);
            assert_eq!(word >> 30 & 1 == 1, index + 1 < self.delivered);
            let is_overwritten = (index + 1..self.delivered).any(|later| offered(later) == page);
            assert!(
                is_overwritten
                    || self.memory.read(self.memory.pool + page * PAGE + offset, len as usize) == part
            );
        }
        Ok(())
    }
}

/// Bytes with a period that no page or header length shares.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: [u8; 251] = std::array::from_fn(|at| at as u8);
    period.repeat(len / 251 + 2)[seed % 251..][..len].into()
}
