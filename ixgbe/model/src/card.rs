//! The handle through which drivers, cables and tests reach the model.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, io, mem};

use rustix::event::{EventfdFlags, eventfd};

use crate::device::Device;
use crate::interrupts::signal;
use crate::register_file::Address;
use crate::semaphores::Semaphores;
use crate::transmit::Frames;
use crate::{Access, Activity, Fault, Host, MapError, Module, Spec, Speed, Violation};

/// One port of a software card. Clones are handles to the same port.
#[derive(Clone)]
pub struct Card(Arc<Shared>, Reach);

/// What a handle may do.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    Everything,
    NoSteering,
}

struct Shared {
    state: Mutex<State>,
    /// The frames being handed to the cable, outside the lock on `state`.
    leaving: Mutex<Frames>,
    cable_event: OwnedFd,
}

struct State {
    device: Device,
    cable_signalled: bool,
}

impl Card {
    /// The size of BAR 0 in bytes.
    pub const BAR_LEN: usize = 512 << 10;
    /// The number of MSI-X vectors.
    pub const VECTORS: usize = 64;

    /// Powers a card on.
    pub fn new(spec: Spec) -> io::Result<Self> {
        Self::sharing(spec, Semaphores::default())
    }

    /// Powers on both ports of a controller. They share its semaphores, and the second's address is
    /// the next after the first's.
    pub fn pair(spec: Spec) -> io::Result<[Self; 2]> {
        let semaphores = Semaphores::default();
        let port = |port: u8| {
            let mut spec = spec.clone();
            spec.port = port;
            spec.mac[5] = spec.mac[5].wrapping_add(port);
            Self::sharing(spec, semaphores.clone())
        };
        Ok([port(0)?, port(1)?])
    }

    fn sharing(spec: Spec, semaphores: Semaphores) -> io::Result<Self> {
        let device = Device::new(spec, semaphores);
        Ok(Self(
            Arc::new(Shared {
                state: Mutex::new(State {
                    device,
                    cable_signalled: false,
                }),
                leaving: Mutex::default(),
                cable_event: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            }),
            Reach::Everything,
        ))
    }

    /// A handle that cannot steer the card's DMA. Instead of writing or poking a register, changing
    /// configuration space or mappings, resetting or injecting a fault, it logs an error.
    pub fn without_steering(&self) -> Self {
        Self(Arc::clone(&self.0), Reach::NoSteering)
    }

    /// Like [`Self::with`], for an action that could change where the card's DMA goes.
    fn steer<T>(&self, action: impl FnOnce(&mut Device) -> T) -> Option<T> {
        if self.1 == Reach::NoSteering {
            log::error!("software card: only its driver may steer it");
            return None;
        }
        Some(self.with(action))
    }

    /// Brings the device up to the present, applies `action`, and lets the consequences run.
    fn with<T>(&self, action: impl FnOnce(&mut Device) -> T) -> T {
        let mut state = lock(&self.0.state);
        state.device.run_link_timer();
        state.device.run_host();
        let result = action(&mut state.device);
        state.device.run();
        let news = mem::take(&mut state.device.cable_news);
        if news && !mem::replace(&mut state.cable_signalled, true) {
            drop(state);
            signal(&self.0.cable_event);
        }
        result
    }
}

/// The bus.
impl Card {
    /// Reads the register at `offset` in BAR 0.
    pub fn read(&self, offset: u32) -> u32 {
        self.with(|device| match device.spec.host {
            Some(_) => device.read_virtual(offset),
            None => device.read(offset),
        })
    }

    /// Writes the register at `offset` in BAR 0.
    pub fn write(&self, offset: u32, value: u32) {
        self.steer(|device| match device.spec.host {
            Some(_) => device.write_virtual(offset, value),
            None => device.write(offset, value),
        });
    }

    /// Reads configuration space.
    pub fn read_config(&self, offset: usize, data: &mut [u8]) {
        self.with(|device| match device.is_gone() {
            true => data.fill(0xFF),
            false => {
                let is_pending = device.is_busy(device.faults.completions);
                device.config.set_transactions_pending(is_pending);
                device.config.read(offset, data);
            }
        });
    }

    /// Writes configuration space.
    pub fn write_config(&self, offset: usize, data: &[u8]) {
        self.steer(|device| {
            if device.config.write(offset, data) {
                device.reset_function();
            }
        });
    }

    /// Sets or clears bus mastering in the PCI command register.
    pub fn set_bus_master(&self, on: bool) {
        self.steer(|device| device.config.set_bus_master(on));
    }

    /// Whether bus mastering is on.
    pub fn is_bus_master(&self) -> bool {
        self.with(|device| device.config.is_bus_master())
    }

    /// A function-level reset. The laser, the PHY, the semaphores and the filter tables keep their
    /// state, because real cards are not known to clear it.
    pub fn reset_function(&self) {
        self.steer(Device::reset_function);
    }

    /// Chooses the eventfd that an MSI-X vector signals. Vectors that do not exist are ignored.
    pub fn set_vector(&self, vector: usize, eventfd: Option<OwnedFd>) {
        self.with(|device| device.interrupts.connect(vector, eventfd));
    }

    /// The addresses that the IOMMU can map.
    pub fn iova_ranges(&self) -> Vec<RangeInclusive<u64>> {
        self.with(|device| device.iommu.ranges().to_vec())
    }

    /// Lets the card reach `size` bytes of `file`, from `offset` on, at `iova`. The file must not
    /// shrink while it is mapped.
    pub fn map(
        &self,
        file: BorrowedFd<'_>,
        offset: u64,
        iova: u64,
        size: u64,
        access: Access,
    ) -> Result<(), MapError> {
        self.steer(|device| device.iommu.map(file, offset, iova, size, access))
            .unwrap_or_else(|| Err(MapError::Io(io::ErrorKind::PermissionDenied.into())))
    }

    /// Removes every mapping that starts within `size` bytes of `iova`.
    pub fn unmap(&self, iova: u64, size: u64) {
        self.steer(|device| device.unmap(iova..iova.saturating_add(size)));
    }

    /// How many mappings there are.
    pub fn mappings(&self) -> usize {
        self.with(|device| device.iommu.len())
    }
}

/// The cable. Whoever tends it calls [`poll`](Self::poll), [`transmit`](Self::transmit), and
/// [`receive`](Self::receive) while the card [`has_room`](Self::has_room), and then waits for
/// [`cable_event`](Self::cable_event), another frame, or the time that `poll` gave.
impl Card {
    /// A frame arrives, without its CRC. The card delivers, filters, drops or misses it.
    pub fn receive(&self, frame: &[u8]) {
        self.with(|device| device.receive_from_wire(frame));
    }

    /// Whether a frame of any size would now be spared from being lost for want of space. A real
    /// wire does not wait for this, but a cable that shares a CPU with the driver should.
    pub fn has_room(&self) -> bool {
        self.with(|device| {
            let room = device.has_room();
            device.rx.room_wanted |= !room;
            room
        })
    }

    /// Hands each frame that the card has sent to `sink`, and returns their number. Until then
    /// they wait in the transmit packet buffer, and when that is full the rings back up.
    pub fn transmit(&self, mut sink: impl FnMut(&[u8])) -> usize {
        let mut leaving = lock(&self.0.leaving);
        leaving.clear();
        self.with(|device| mem::swap(&mut device.tx.sent, &mut leaving));
        leaving.iter().inspect(|frame| sink(frame)).count()
    }

    /// Readable when there are frames to transmit, room has appeared, or a timer has been set.
    pub fn cable_event(&self) -> BorrowedFd<'_> {
        self.0.cable_event.as_fd()
    }

    /// Clears [`cable_event`](Self::cable_event), runs the timers that are due, and returns the time
    /// until the next.
    pub fn poll(&self) -> Option<Duration> {
        let _ = rustix::io::read(&self.0.cable_event, &mut [0; 8]);
        lock(&self.0.state).cable_signalled = false;
        self.with(|device| device.time_to_link())
    }
}

/// The bench.
impl Card {
    /// Changes the speed of the far end. `None` pulls the cable.
    pub fn set_partner(&self, partner: Option<Speed>) {
        self.with(|device| {
            device.spec.partner = partner;
            device.update_link();
        });
    }

    /// Inserts, swaps or removes the SFP+ module.
    pub fn set_module(&self, module: Option<Module>) {
        self.with(|device| device.set_module(module));
    }

    /// Changes how a virtual function's host treats it. The host then forgets the function.
    pub fn set_host(&self, host: Host) {
        self.with(|device| device.set_host(host));
    }

    /// The speed of the link, if it is up.
    pub fn link(&self) -> Option<Speed> {
        self.with(|device| device.link.speed)
    }

    /// The ID of the NVM's analogue settings that were last loaded in full: 3 or 4 for a passive
    /// cable on port 0 or 1, and 5 or 6 for the other modules.
    pub fn analogue_settings(&self) -> Option<u16> {
        self.with(|device| device.nvm.settings_id(&device.link.analogue))
    }

    /// Makes something go wrong.
    pub fn inject(&self, fault: Fault) {
        self.steer(|device| device.inject(fault));
    }

    /// The distinct violations so far.
    pub fn violations(&self) -> Vec<Violation> {
        self.with(|device| device.violations.0.clone())
    }

    /// The distinct violations so far, which are then forgotten.
    pub fn take_violations(&self) -> Vec<Violation> {
        self.with(|device| mem::take(&mut device.violations.0))
    }

    /// Panics with the list of violations, if there are any.
    #[track_caller]
    pub fn assert_clean(&self) {
        let list: Vec<String> = self.violations().iter().map(ToString::to_string).collect();
        assert!(
            list.is_empty(),
            "the card's rules were broken:\n{}",
            list.join("\n")
        );
    }

    /// Evidence of which features a driver has used.
    pub fn activity(&self) -> Activity {
        self.with(|device| device.activity)
    }

    /// The number of register reads and writes so far.
    pub fn accesses(&self) -> u64 {
        self.with(|device| device.accesses)
    }

    /// The number of resets through CTRL so far.
    pub fn resets(&self) -> u64 {
        self.with(|device| device.resets)
    }

    /// The last value written to each register since the last reset, by offset. A register with two
    /// addresses appears under the newer one.
    pub fn written(&self) -> BTreeMap<u32, u32> {
        self.with(|device| device.regs.written())
    }

    /// What a register holds, without the effects of reading it. An unknown offset gives zero.
    pub fn peek(&self, offset: u32) -> u32 {
        self.with(|device| Address::decode(offset).map_or(0, |address| device.peek(address)))
    }

    /// Sets what a register holds, without the effects of writing it: to fill a counter, say.
    pub fn poke(&self, offset: u32, value: u32) {
        if let Some(address) = Address::decode(offset) {
            self.steer(|device| device.regs[address] = value);
        }
    }
}

impl fmt::Debug for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = lock(&self.0.state).device.spec.kind;
        f.debug_tuple("Card").field(&kind).finish()
    }
}

/// A test that fails inside a sink must still be able to drop its driver.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
