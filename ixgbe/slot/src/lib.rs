//! Plugs the software card into the ixgbe driver's device trait, so that neither knows the other.
//!
//! ```
//! use usnet_ixgbe::{Card, Config};
//! use usnet_ixgbe_slot::{Slot, model};
//!
//! let mut spec = model::Spec::new(model::Kind::Sfp);
//! spec.clock = model::Clock::manual();
//! let slot = Slot::new(spec)?;
//! let (card, _queues) = Card::start(slot.clone(), &Config::default())?;
//! assert!(card.link().is_up());
//! slot.card().assert_clean();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[allow(unsafe_code)]
mod sealed;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use usnet_ixgbe::{Claim, Device, Error};
pub use usnet_ixgbe_model as model;
use usnet_vfio::{Access, DmaSpace, Iommu, Memory, PciId};

/// A software card, as a [`Device`]. The driver's delays pass on the card's clock.
pub struct Slot {
    card: model::Card,
    id: PciId,
    dma: DmaSpace,
    vectors: usize,
    clock: model::Clock,
    epoch: Instant,
    brake: Arc<Mutex<()>>,
    /// If the slot is sealed: the claim, until a driver takes it.
    claim: Option<Mutex<Option<Claim>>>,
}

impl Slot {
    /// Powers on a card behind an IOMMU of its own. Anybody can steer its DMA, so the driver copies
    /// packets to and from it.
    pub fn new(spec: model::Spec) -> io::Result<Arc<Self>> {
        Ok(Self::together(vec![spec])?.remove(0))
    }

    /// Powers on cards that share one address space, as the devices of one VFIO container do.
    pub fn together(specs: Vec<model::Spec>) -> io::Result<Vec<Arc<Self>>> {
        let cards = specs.iter().cloned().map(model::Card::new);
        Ok(Self::behind_one_iommu(
            cards.collect::<io::Result<_>>()?,
            &specs,
        ))
    }

    /// Powers on [both ports](model::Card::pair) of a controller, in one address space.
    pub fn pair(spec: model::Spec) -> io::Result<Vec<Arc<Self>>> {
        let cards = model::Card::pair(spec.clone())?;
        Ok(Self::behind_one_iommu(cards.into(), &[spec.clone(), spec]))
    }

    fn behind_one_iommu(cards: Vec<model::Card>, specs: &[model::Spec]) -> Vec<Arc<Self>> {
        let ranges = cards.first().map(model::Card::iova_ranges);
        let iommu = SharedIommu {
            cards: cards.clone(),
            locked_limit: specs
                .iter()
                .map(|spec| spec.locked_limit)
                .min()
                .unwrap_or(0),
        };
        let dma = DmaSpace::new(iommu, ranges.unwrap_or_default());
        let slots = cards.into_iter().zip(specs);
        slots
            .map(|(card, spec)| Arc::new(Self::holding(card, spec, &dma)))
            .collect()
    }

    fn holding(card: model::Card, spec: &model::Spec, dma: &DmaSpace) -> Self {
        Self {
            id: PciId {
                vendor: config_word(&card, 0),
                device: config_word(&card, 2),
            },
            card,
            dma: dma.clone(),
            vectors: spec.vectors,
            clock: spec.clock.clone(),
            epoch: Instant::now(),
            brake: Arc::default(),
            claim: None,
        }
    }

    /// The card, for its cable and its faults.
    pub fn card(&self) -> &model::Card {
        &self.card
    }

    /// Makes the driver's next delay last until the result is dropped, to show what goes on without it.
    pub fn hold_delays(&self) -> impl Drop {
        self.brake.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Device for Slot {
    fn id(&self) -> PciId {
        self.id
    }

    fn read(&self, offset: u32) -> u32 {
        self.card.read(offset)
    }

    fn write(&self, offset: u32, value: u32) {
        self.card.write(offset, value);
    }

    fn read_config(&self, offset: u16) -> Result<u16, Error> {
        Ok(config_word(&self.card, offset))
    }

    fn set_bus_master(&self, on: bool) -> Result<(), Error> {
        self.card.set_bus_master(on);
        Ok(())
    }

    fn set_interrupts(&self, eventfds: &[BorrowedFd<'_>]) -> Result<(), Error> {
        if eventfds.len() > self.vectors {
            let (wanted, available) = (eventfds.len(), self.vectors);
            return Err(usnet_vfio::Error::TooFewVectors { wanted, available }.into());
        }
        for vector in 0..model::Card::VECTORS {
            let eventfd = eventfds.get(vector).map(BorrowedFd::try_clone_to_owned);
            let eventfd = eventfd
                .transpose()
                .map_err(usnet_vfio::Error::during("set up MSI-X"))?;
            self.card.set_vector(vector, eventfd);
        }
        Ok(())
    }

    fn reset(&self) -> Result<(), Error> {
        self.card.reset_function();
        Ok(())
    }

    fn dma_space(&self) -> &DmaSpace {
        &self.dma
    }

    fn claim(&self) -> Result<Option<Claim>, Error> {
        let Some(claim) = &self.claim else {
            return Ok(None);
        };
        let claim = claim.lock().unwrap_or_else(PoisonError::into_inner).take();
        Ok(Some(claim.ok_or(usnet_vfio::Error::Claimed)?))
    }

    fn now(&self) -> Instant {
        self.epoch + self.clock.now()
    }

    fn sleep(&self, duration: Duration) {
        drop(self.hold_delays());
        self.clock.sleep(duration);
    }
}

fn config_word(card: &model::Card, offset: u16) -> u16 {
    let mut bytes = [0; 2];
    card.read_config(offset.into(), &mut bytes);
    u16::from_le_bytes(bytes)
}

/// Keeps the same mappings in the IOMMU of each card.
struct SharedIommu {
    cards: Vec<model::Card>,
    locked_limit: u64,
}

impl Iommu for SharedIommu {
    fn map(&self, iova: u64, memory: &Memory, access: Access) -> io::Result<()> {
        let access = match access {
            Access::Read => model::Access::Read,
            Access::ReadWrite => model::Access::ReadWrite,
        };
        let len = memory.size() as u64;
        for card in &self.cards {
            if let Err(refusal) = card.map(memory.as_fd(), 0, iova, len, access) {
                self.unmap(iova, len)?;
                return Err(refusal.into());
            }
        }
        Ok(())
    }

    fn unmap(&self, iova: u64, len: u64) -> io::Result<()> {
        self.cards.iter().for_each(|card| card.unmap(iova, len));
        Ok(())
    }

    fn locked_limit(&self) -> u64 {
        self.locked_limit
    }
}
