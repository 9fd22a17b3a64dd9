//! An ixgbe card, real or modelled, as the switch's card.

mod background;
mod cable;
mod groups;
mod keeper;
mod receiver;
#[cfg(test)]
mod tests;
mod transmitter;
mod work;

use std::io;
use std::sync::Arc;

use rustix::rand::{GetRandomFlags, getrandom};
use usnet_ixgbe::{Card, Config, Device, Filters, Model};
use usnet_ixgbe_slot::{Slot, model};
use usnet_tapdev::{Tap, TapOptions};
use usnet_vfio::PciAddress;

use self::cable::Cable;
use self::groups::GroupList;
use self::keeper::Keeper;
use self::receiver::CardReceiver;
use self::transmitter::CardTransmitter;
use super::{Nic, QueuePair};

/// Why a card could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// VFIO does not give it to this process.
    #[error("{0}; `usnetd doctor` checks the card and the machine")]
    Open(usnet_ixgbe::Error),
    /// It does not start.
    #[error(transparent)]
    Driver(#[from] usnet_ixgbe::Error),
    /// The software card's interface cannot be made.
    #[error(transparent)]
    Cable(#[from] usnet_tapdev::Error),
    /// A thread or descriptor cannot be had.
    #[error("cannot start the card: {0}")]
    System(#[from] io::Error),
}

/// How a card is to be started.
#[derive(Clone, Copy)]
pub(crate) struct Setup {
    pub(crate) workers: usize,
    pub(crate) mtu: u16,
    /// The address of the card's bond, if that is another card's.
    pub(crate) bond_mac: Option<[u8; 6]>,
}

impl Setup {
    fn alone(workers: usize, mtu: u16) -> Self {
        Self {
            workers,
            mtu,
            bond_mac: None,
        }
    }

    fn filters(self) -> Filters {
        let mut filters = Filters::default();
        filters.unicast.extend(self.bond_mac);
        filters
    }
}

/// A card that is bound to vfio-pci and open, but not yet started.
pub(crate) struct PciCard {
    address: PciAddress,
    device: Arc<dyn Device>,
}

impl PciCard {
    /// Opens the cards in one address space, since two of one IOMMU group can be had in no other way.
    pub(crate) fn open_all(addresses: &[PciAddress]) -> Result<Vec<Self>, Error> {
        if addresses.is_empty() {
            return Ok(Vec::new());
        }
        let devices = usnet_ixgbe::open_together(addresses).map_err(Error::Open)?;
        let cards = addresses.iter().zip(devices);
        Ok(cards
            .map(|(&address, device)| Self { address, device })
            .collect())
    }

    pub(crate) fn is_virtual(&self) -> bool {
        usnet_ixgbe::identify(self.device.id()).is_ok_and(Model::is_virtual)
    }

    /// Starts it, for the kernel's `interface`.
    pub(crate) fn start(self, interface: &str, setup: Setup) -> Result<Nic, Error> {
        let groups = (self.is_virtual()).then(|| GroupList::of(interface, setup.filters()));
        let place = format!("at {}", self.address);
        start(self.device, &place, setup, None, groups.transpose()?)
    }
}

/// Starts a software card whose cable is the new TAP interface `name`.
pub(crate) fn open_model(name: &str, setup: Setup) -> Result<Nic, Error> {
    // With no module to read bit by bit, it starts in a fraction of the time.
    let mut spec = model::Spec::new(model::Kind::Backplane);
    spec.mac = super::tap::mac_for(name);
    start_slot(Slot::sealed(spec)?, name, setup)
}

/// Starts the software card in `slot`, through which a test can make things go wrong with it.
pub fn open_slot(slot: Arc<Slot>, name: &str, workers: usize, mtu: u16) -> Result<Nic, Error> {
    start_slot(slot, name, Setup::alone(workers, mtu))
}

fn start_slot(slot: Arc<Slot>, name: &str, setup: Setup) -> Result<Nic, Error> {
    let tap = Tap::open(name, TapOptions::default())?;
    let cable = Cable::spawn(slot.card().clone(), tap)?;
    let place = format!("in software, cabled to {name}");
    start(slot, &place, setup, Some(cable), None)
}

fn start(
    device: Arc<dyn Device>,
    place: &str,
    setup: Setup,
    cable: Option<Cable>,
    groups: Option<GroupList>,
) -> Result<Nic, Error> {
    let mut config = Config::default();
    config.queues = setup.workers;
    config.mtu = card_mtu(setup.mtu);
    config.filters = setup.filters();
    getrandom(&mut config.rss_key, GetRandomFlags::empty()).map_err(io::Error::from)?;
    let (card, queues) = Card::start(device, &config)?;

    let in_place = Arc::default();
    let queues = queues.into_iter().map(|mut queue| {
        let for_receiving = queue.pool.split_off(CardReceiver::PAGES);
        QueuePair {
            receiver: Box::new(CardReceiver::new(queue.rx, for_receiving)),
            transmitter: Box::new(CardTransmitter::new(
                queue.tx,
                queue.pool,
                Arc::clone(&in_place),
            )),
        }
    });
    let description = format!("{} {place}", card.model());
    Ok(Nic {
        mac: card.mac(),
        queues: queues.collect(),
        control: Box::new(Keeper::spawn(card, description, in_place, cable, groups)?),
    })
}

/// Neighbours and open connections know nothing of an MTU below Ethernet's, so the card goes on
/// taking their full frames, as under Linux. The switch holds what is sent to the MTU.
fn card_mtu(mtu: u16) -> usize {
    const ETHERNET_MTU: u16 = 1500;
    mtu.max(ETHERNET_MTU).into()
}
