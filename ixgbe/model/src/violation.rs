//! What a driver can do wrong.

use std::fmt;

/// A rule of the card that a driver must keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Rule {
    /// Only registers that exist on this kind of card are accessed.
    UnknownRegister,
    /// For 1 ms after a reset, only STATUS and the semaphores are accessed.
    ResetPause,
    /// A card whose queues have run is reset only after master disable has ended.
    MasterDisable,
    /// A ring is set up, then enabled, then given descriptors, and not changed while it runs.
    QueueOrder,
    /// The 82599's receiver is turned on only while the security path is halted, and the X550's off
    /// only by its firmware.
    ReceiveEnable,
    /// Registers that must agree do, and hold values that the card allows.
    Configuration,
    /// Resources shared with firmware and the other port are used under their semaphore.
    Semaphore,
    /// The link is left alone while firmware forbids changes.
    LinkVeto,
    /// Descriptors are well-formed and describe a frame that can be sent.
    Descriptor,
    /// The card is given work only while it is a bus master.
    BusMaster,
    /// DMA stays inside mappings that permit it.
    DmaFault,
    /// Memory is unmapped only after the card has stopped using it.
    UnmapWhileRunning,
    /// The driver uses only features that the model has.
    Unmodelled,
    /// An operation is left to finish before its result is used or the next one begins.
    Busy,
    /// A reset comes after receive and the queues have stopped, and spares a link that is up.
    ResetOrder,
    /// The 82599's link mode changes by a restart in another mode first.
    PipelineReset,
}

/// One breach of a [`Rule`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The rule that was broken.
    pub rule: Rule,
    /// What happened.
    pub detail: String,
}

impl Violation {
    pub(crate) fn new(rule: Rule, detail: impl Into<String>) -> Self {
        let detail = detail.into();
        Self { rule, detail }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.rule, self.detail)
    }
}

/// The distinct violations so far.
#[derive(Default)]
pub(crate) struct Violations(pub(crate) Vec<Violation>);

impl Violations {
    /// A driver stuck in a faulty loop must fill neither memory nor the log.
    const LIMIT: usize = 256;

    pub(crate) fn push(&mut self, violation: Violation) {
        if self.0.len() < Self::LIMIT && !self.0.contains(&violation) {
            log::error!("software card: {violation}");
            self.0.push(violation);
        }
    }

    pub(crate) fn report(&mut self, rule: Rule, detail: impl Into<String>) {
        self.push(Violation::new(rule, detail));
    }
}
