//! A software card that only its driver can steer, as with VFIO.

use std::io;
use std::sync::{Arc, Mutex};

use usnet_ixgbe::Claim;
use usnet_vfio::DmaSpace;

use crate::{SharedIommu, Slot, model};

impl Slot {
    /// Powers on a card that one driver can start, once, and use without copying packets.
    /// Everybody else gets it [without steering](model::Card::without_steering).
    pub fn sealed(spec: model::Spec) -> io::Result<Arc<Self>> {
        let card = model::Card::new(spec.clone())?;
        let iommu = SharedIommu {
            cards: vec![card.clone()],
            locked_limit: spec.locked_limit,
        };
        // SAFETY: the IOMMU shows memory to this card alone, and the only other handle that can
        // steer the card goes into the claim.
        let dma = unsafe { DmaSpace::sealable(iommu, card.iova_ranges()) };
        let mut for_others = Self::holding(card.without_steering(), &spec, &dma);
        let for_driver = Self {
            epoch: for_others.epoch,
            brake: Arc::clone(&for_others.brake),
            ..Self::holding(card, &spec, &dma)
        };
        // SAFETY: the model does as a card does, behind that IOMMU, and nobody else has this slot.
        let claim = unsafe { Claim::new(Arc::new(for_driver)) };
        for_others.claim = Some(Mutex::new(Some(claim)));
        Ok(Arc::new(for_others))
    }
}
