//! Why a card cannot be used.

use std::ops::RangeInclusive;

use crate::Unsupported;

/// A failure of the card or of access to it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device is not one that this driver knows.
    #[error(transparent)]
    Unsupported(#[from] Unsupported),
    /// The kernel refused something.
    #[error(transparent)]
    Vfio(#[from] usnet_vfio::Error),
    /// Every register reads as all ones.
    #[error("the device is gone (it reads as all ones); check its slot and the kernel log")]
    Gone,
    /// The card did not do something in time.
    #[error("timed out waiting for {0}; if this repeats, power the machine off and on")]
    Timeout(&'static str),
    /// The card's configuration memory is absent or makes no sense.
    #[error("the card's NVM {0}; restore it with the vendor's update tool")]
    Nvm(&'static str),
    /// A number in the configuration is out of range.
    #[error("{setting} must be from {} to {}, not {value}", allowed.start(), allowed.end())]
    OutOfRange {
        /// What the number stands for.
        setting: &'static str,
        /// The number.
        value: usize,
        /// What it may be.
        allowed: RangeInclusive<usize>,
    },
    /// A ring's length is not a power of two.
    #[error("a ring's length must be a power of two, not {0}")]
    RingLength(usize),
    /// A virtual function gets no answer from the driver of its physical function.
    #[error("the physical function's driver does not answer; bring its interface up on the host")]
    HostDown,
    /// The driver of the physical function will not let a virtual function have something.
    #[error("the physical function's driver refuses {0}")]
    Refused(&'static str),
}

impl Error {
    pub(crate) fn check_range(
        setting: &'static str,
        value: usize,
        allowed: RangeInclusive<usize>,
    ) -> Result<(), Self> {
        if allowed.contains(&value) {
            return Ok(());
        }
        Err(Self::OutOfRange {
            setting,
            value,
            allowed,
        })
    }
}
