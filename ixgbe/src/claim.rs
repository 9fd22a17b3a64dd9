//! The right to lend out memory that a card can reach.
//!
//! A [`Packet`](crate::Packet) lends its bytes as an ordinary slice, so nothing else may change
//! them. That holds for DMA memory only while this driver alone steers the card.

use std::sync::Arc;

use crate::{Device, Error};

/// A way to a card that only the driver has. See [`Device::claim`].
pub struct Claim {
    device: Arc<dyn Device>,
    _reservation: Option<usnet_vfio::Claim>,
}

impl Claim {
    /// Vouches for a device that is not VFIO's.
    ///
    /// # Safety
    /// `device` must do as a card does with what is written to it, and reach only its
    /// [`Device::dma_space`]. Nothing else may steer its DMA while the claim lives.
    pub unsafe fn new(device: Arc<dyn Device>) -> Self {
        Self {
            device,
            _reservation: None,
        }
    }

    pub(crate) fn on(device: &usnet_vfio::Device) -> Result<Option<Self>, Error> {
        // SAFETY: only a `Card` can reach the handle. It has the device write to its rings and to
        // the pages that they hold, and it stops the device and the queues before it drops this.
        let reservation = unsafe { device.claim() }?;
        Ok(reservation.map(|reservation| Self {
            device: reservation.device().clone(),
            _reservation: Some(reservation),
        }))
    }

    pub(crate) fn device(&self) -> Arc<dyn Device> {
        Arc::clone(&self.device)
    }
}
