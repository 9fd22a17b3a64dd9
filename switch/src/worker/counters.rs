//! What a worker counts. Each keeps its own, and a report adds them up.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use usnet_matcher::DropReason;

use super::Fate;

/// Why a frame that the matcher let through did not arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Loss {
    LinkDown,
    WireFull,
    Unsendable,
    KernelDown,
    ServiceFull,
    ServiceGone,
}

impl Loss {
    pub(crate) const ALL: [Self; 6] = [
        Self::LinkDown,
        Self::WireFull,
        Self::Unsendable,
        Self::KernelDown,
        Self::ServiceFull,
        Self::ServiceGone,
    ];

    /// A stable name, and what it means to an operator.
    pub(crate) fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::LinkDown => (
                "link_down",
                "The card has no link; check the cable and the module.",
            ),
            Self::WireFull => ("wire_full", "The card's transmit queue was full."),
            Self::Unsendable => ("unsendable", "The port cannot carry such a frame."),
            Self::KernelDown => ("kernel_down", "The kernel's interface is down."),
            Self::ServiceFull => (
                "service_full",
                "The service is stopped, or reads too slowly.",
            ),
            Self::ServiceGone => ("service_gone", "The service has left, or broke its rings."),
        }
    }
}

/// Dropped frames, by reason.
#[derive(Clone, Debug)]
pub(crate) struct Drops {
    refused: [u64; DropReason::COUNT],
    lost: [u64; Loss::ALL.len()],
}

impl Default for Drops {
    fn default() -> Self {
        Self {
            refused: [0; DropReason::COUNT],
            lost: [0; Loss::ALL.len()],
        }
    }
}

impl Drops {
    pub(super) fn refuse(&mut self, reason: DropReason) {
        self.refused[reason.index()] += 1;
    }

    pub(super) fn lose(&mut self, loss: Loss) {
        self.lost[loss as usize] += 1;
    }

    /// Every reason's name, explanation and count.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&'static str, &'static str, u64)> {
        let refusals = DropReason::ALL
            .iter()
            .map(|reason| (reason.name(), reason.explanation()));
        let reasons = refusals.chain(Loss::ALL.map(Loss::describe));
        let counts = self.refused.iter().chain(&self.lost);
        reasons
            .zip(counts)
            .map(|((name, explanation), &count)| (name, explanation, count))
    }
}

/// The frames that went one way through a port.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Traffic {
    pub(crate) packets: u64,
    pub(crate) bytes: u64,
    /// From the port: those that the matcher refused. To it: those that it could not take.
    pub(crate) dropped: u64,
}

/// The traffic of one port, from the switch's point of view.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PortTraffic {
    pub(crate) taken: Traffic,
    pub(crate) given: Traffic,
}

impl Traffic {
    #[inline]
    pub(super) fn count(&mut self, len: usize) {
        self.packets += 1;
        self.bytes += len as u64;
    }

    /// Counts a frame that came from the port.
    #[inline]
    pub(super) fn count_taken(&mut self, len: usize, fate: Fate) {
        self.count(len);
        self.dropped += u64::from(matches!(fate, Fate::Refused(_)));
    }
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.packets += other.packets;
        self.bytes += other.bytes;
        self.dropped += other.dropped;
    }
}
