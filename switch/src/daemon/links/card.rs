//! One card, as the control thread last saw it.

use crate::config::Nic;
use crate::nic::{Control, Status};

pub(super) struct Card {
    pub(super) name: Nic,
    pub(super) control: Box<dyn Control>,
    pub(super) status: Status,
}

impl Card {
    pub(super) fn new(name: Nic, control: Box<dyn Control>) -> Self {
        Self {
            name,
            control,
            status: Status::default(),
        }
    }

    /// Looks at the card again, and logs what has changed.
    pub(super) fn follow(&mut self) {
        let mut status = self.control.status();
        status.link_mbps.take_if(|_| status.failure.is_some());
        let name = &self.name;
        match (&status.failure, status.link_mbps) {
            (Some(cause), _) if self.status.failure.is_none() => {
                log::error!("{name} is out of use: {cause}");
            }
            (_, mbps) if mbps == self.status.link_mbps => {}
            (_, Some(mbps)) => log::info!("{name}: link up, {mbps} Mbit/s"),
            (_, None) => log::warn!("{name}: link down"),
        }
        self.status = status;
    }

    pub(super) fn has_carrier(&self) -> bool {
        self.status.link_mbps.is_some()
    }
}
