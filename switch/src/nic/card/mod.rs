//! An ixgbe card, real or modelled, as the switch's card.

mod background;
mod cable;
mod keeper;
mod receiver;
mod transmitter;

use std::io;
use std::sync::Arc;

use rustix::rand::{GetRandomFlags, getrandom};
use usnet_ixgbe::{Card, Config, Device};
use usnet_ixgbe_slot::{Slot, model};
use usnet_tapdev::{Tap, TapOptions};
use usnet_vfio::PciAddress;

use self::cable::Cable;
use self::keeper::Keeper;
use self::receiver::CardReceiver;
use self::transmitter::CardTransmitter;
use super::{Nic, QueuePair};

/// Why a card could not be opened.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{0}; `usnetd doctor` checks the card and the machine")]
    Open(usnet_ixgbe::Error),
    #[error(transparent)]
    Driver(#[from] usnet_ixgbe::Error),
    #[error(transparent)]
    Cable(#[from] usnet_tapdev::Error),
    #[error("cannot start the card: {0}")]
    System(#[from] io::Error),
}

/// Starts the card that is bound to vfio-pci at `address`.
pub(crate) fn open_pci(address: PciAddress, workers: usize, mtu: u16) -> Result<Nic, Error> {
    let device = usnet_ixgbe::open(address).map_err(Error::Open)?;
    start(device, &format!("at {address}"), workers, mtu, None)
}

/// Starts a software card whose cable is the new TAP interface `name`.
pub(crate) fn open_model(name: &str, workers: usize, mtu: u16) -> Result<Nic, Error> {
    // With no module to read bit by bit, it starts in a fraction of the time.
    let mut spec = model::Spec::new(model::Kind::Backplane);
    spec.mac = super::tap::mac_for(name);
    let slot = Slot::new(spec)?;
    let tap = Tap::open(name, TapOptions::default())?;
    let cable = Cable::spawn(slot.card().clone(), tap)?;
    let place = format!("in software, cabled to {name}");
    start(slot, &place, workers, mtu, Some(cable))
}

fn start(
    device: Arc<dyn Device>,
    place: &str,
    workers: usize,
    mtu: u16,
    cable: Option<Cable>,
) -> Result<Nic, Error> {
    let mut config = Config::default();
    config.queues = workers;
    config.mtu = mtu.into();
    getrandom(&mut config.rss_key, GetRandomFlags::empty()).map_err(io::Error::from)?;
    let (card, queues) = Card::start(device, &config)?;

    let queues = queues.into_iter().map(|mut queue| {
        let for_receiving = queue.pool.split_off(CardReceiver::PAGES);
        QueuePair {
            receiver: Box::new(CardReceiver::new(queue.rx, for_receiving)),
            transmitter: Box::new(CardTransmitter::new(queue.tx, queue.pool)),
        }
    });
    let description = format!("{} {place}", card.model());
    Ok(Nic {
        mac: card.mac(),
        queues: queues.collect(),
        control: Box::new(Keeper::spawn(card, description, cable)?),
    })
}
