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
use usnet_ixgbe::{Card, Config, Device, Model};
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

/// Starts the card that is bound to vfio-pci at `address`, for the kernel's `interface`.
pub(crate) fn open_pci(
    address: PciAddress,
    interface: &str,
    workers: usize,
    mtu: u16,
) -> Result<Nic, Error> {
    let device = usnet_ixgbe::open(address).map_err(Error::Open)?;
    let is_virtual = usnet_ixgbe::identify(device.id()).is_ok_and(Model::is_virtual);
    let groups = is_virtual.then(|| GroupList::of(interface)).transpose()?;
    start(device, &format!("at {address}"), workers, mtu, None, groups)
}

/// Starts a software card whose cable is the new TAP interface `name`.
pub(crate) fn open_model(name: &str, workers: usize, mtu: u16) -> Result<Nic, Error> {
    // With no module to read bit by bit, it starts in a fraction of the time.
    let mut spec = model::Spec::new(model::Kind::Backplane);
    spec.mac = super::tap::mac_for(name);
    open_slot(Slot::sealed(spec)?, name, workers, mtu)
}

/// Starts the software card in `slot`, through which a test can make things go wrong with it.
pub fn open_slot(slot: Arc<Slot>, name: &str, workers: usize, mtu: u16) -> Result<Nic, Error> {
    let tap = Tap::open(name, TapOptions::default())?;
    let cable = Cable::spawn(slot.card().clone(), tap)?;
    let place = format!("in software, cabled to {name}");
    start(slot, &place, workers, mtu, Some(cable), None)
}

fn start(
    device: Arc<dyn Device>,
    place: &str,
    workers: usize,
    mtu: u16,
    cable: Option<Cable>,
    groups: Option<GroupList>,
) -> Result<Nic, Error> {
    let mut config = Config::default();
    config.queues = workers;
    config.mtu = mtu.into();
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
