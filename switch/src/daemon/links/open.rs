//! Opens the cards, and sets up the kernel's interface on each link.

use std::num::NonZeroU16;
use std::time::Instant;

use usnet_matcher::LinkId;
use usnet_packet::ethernet::Mac;
use usnet_tapdev::{Tap, TapOptions};

use super::card::Card;
use super::{Error, Links, TrunkKeeper};
use crate::config::{self, LinkKind, Settings};
use crate::kernel::{self, Kernel, Plan, Takeover};
use crate::nic::card::{self, PciCard, Setup};
use crate::nic::tap::{self, Carrier};
use crate::nic::{Nic, QueuePair, absent};
use crate::worker::Trunk;

/// What the workers need of the links. The first index of each list of queues is the worker's.
pub(in crate::daemon) struct Wiring {
    pub(in crate::daemon) trunks: Vec<Trunk>,
    /// A pair of every card.
    pub(in crate::daemon) card_queues: Vec<Vec<QueuePair>>,
    /// A queue of every link's interface.
    pub(in crate::daemon) kernel_queues: Vec<Vec<kernel::Queue>>,
}

/// The devices that have to be opened before any card starts, in the order of the links.
struct Devices {
    /// It stands in for the first card.
    given: Option<Nic>,
    pci: std::vec::IntoIter<PciCard>,
    macvtaps: std::vec::IntoIter<(Tap, Mac)>,
}

impl Links {
    /// Opens every card but the first, if that is `given`. Dropping the result undoes all of this,
    /// until [`commit`](Self::commit).
    pub(in crate::daemon) fn open(
        settings: &Settings,
        given: Option<Nic>,
    ) -> Result<(Self, Wiring), Error> {
        let mut links = Self {
            trunks: Vec::new(),
            kernels: Vec::new(),
            takeovers: Vec::new(),
            epoch: Instant::now(),
        };
        // A plan takes over what a macvtap's interface had, and a card needs its plan's MTU.
        let mut devices = links.open_devices(settings, given)?;
        let plans = plans(settings)?;
        let mut wiring = Wiring {
            trunks: Vec::new(),
            card_queues: (0..settings.workers).map(|_| Vec::new()).collect(),
            kernel_queues: (0..settings.workers).map(|_| Vec::new()).collect(),
        };
        for (id, plan) in (0..).map(LinkId).zip(&plans) {
            if !settings.links[usize::from(id.0)].nics().is_empty() {
                let mtu = plan.mtu.try_into().unwrap_or(u16::MAX);
                let keeper = open_trunk(settings, id, mtu, &mut devices, &mut wiring)?;
                links.trunks.push(keeper);
            }
        }
        for (id, plan) in (0..).map(LinkId).zip(plans) {
            let mac = links.trunk_of(id).mac;
            let (kernel, queues) = Kernel::set_up(plan, mac, settings.workers)?;
            links.kernels.push(kernel);
            deal(queues, &mut wiring.kernel_queues);
        }
        let now = Instant::now();
        links.follow_cards(now);
        links.follow_kernel(now);
        Ok((links, wiring))
    }

    fn open_devices(&mut self, settings: &Settings, given: Option<Nic>) -> Result<Devices, Error> {
        let links = settings.links.iter();
        let nics = links.flat_map(|link| link.nics().iter().map(move |nic| (link, nic)));
        let (mut addresses, mut macvtaps) = (Vec::new(), Vec::new());
        for (link, nic) in nics.skip(given.is_some().into()) {
            match nic {
                config::Nic::Pci(address) => addresses.push(*address),
                config::Nic::Macvtap(interface) => {
                    let (takeover, device, mac) = Takeover::begin(interface, link.mtu, settings)?;
                    self.takeovers.push(takeover);
                    macvtaps.push((device, mac));
                }
                config::Nic::Model(_) | config::Nic::Tap(_) => {}
            }
        }
        Ok(Devices {
            given,
            pci: PciCard::open_all(&addresses)?.into_iter(),
            macvtaps: macvtaps.into_iter(),
        })
    }
}

/// A plan for each link. A VLAN's needs its parent's, which may come later.
fn plans(settings: &Settings) -> Result<Vec<Plan>, Error> {
    let mut plans: Vec<Option<Plan>> = settings.links.iter().map(|_| None).collect();
    let parent = |position: usize| settings.links[position].parent(&settings.links);
    let mut order: Vec<usize> = (0..plans.len()).collect();
    order.sort_by_key(|&position| parent(position).is_some());
    for position in order {
        let parent = parent(position).and_then(|parent| plans[parent].as_ref());
        plans[position] = Some(Plan::new(settings, position, parent)?);
    }
    Ok(plans.into_iter().flatten().collect())
}

/// Starts the cards of the link `id`, and adds them to `wiring`.
fn open_trunk(
    settings: &Settings,
    id: LinkId,
    mtu: u16,
    devices: &mut Devices,
    wiring: &mut Wiring,
) -> Result<TrunkKeeper, Error> {
    let link = &settings.links[usize::from(id.0)];
    let vlans = (0..).map(LinkId).zip(&settings.links);
    let vlans = vlans.filter_map(|(number, vlan)| match &vlan.kind {
        LinkKind::Vlan { on, id } if *on == link.interface => Some((NonZeroU16::new(*id)?, number)),
        _ => None,
    });
    let mut trunk = Trunk {
        link: id,
        vlans: vlans.collect(),
        bond: match link.kind {
            LinkKind::Bond { mode, .. } => Some(mode),
            _ => None,
        },
        cards: Vec::new(),
    };
    let mut setup = Setup {
        workers: settings.workers,
        mtu,
        bond_mac: None,
    };
    let (mut cards, mut first_failure) = (Vec::new(), None);
    for name in link.nics() {
        let nic = match devices.start(name, &link.interface, &trunk, setup) {
            Ok(nic) => {
                setup.bond_mac.get_or_insert(nic.mac);
                nic
            }
            // A bond is there for this, and must outlive a restart with one card too.
            Err(Error::Card(card::Error::Driver(cause))) => {
                let nic = absent::open(name.to_string(), cause.to_string(), setup.workers)?;
                first_failure.get_or_insert(cause);
                nic
            }
            Err(error) => return Err(error),
        };
        trunk.cards.push((wiring.card_queues[0].len(), nic.mac));
        deal(nic.queues, &mut wiring.card_queues);
        cards.push(Card::new(name.clone(), nic.control));
    }
    if let (None, Some(cause)) = (setup.bond_mac, first_failure) {
        return Err(card::Error::Driver(cause).into());
    }
    wiring.trunks.push(trunk.clone());
    let mac = setup.bond_mac.unwrap_or_default();
    Ok(TrunkKeeper::new(link.interface.clone(), trunk, mac, cards))
}

impl Devices {
    fn start(
        &mut self,
        name: &config::Nic,
        interface: &str,
        trunk: &Trunk,
        setup: Setup,
    ) -> Result<Nic, Error> {
        const OPENED: &str = "`open_devices` has opened one for each name";
        if let Some(nic) = self.given.take() {
            return Ok(nic);
        }
        let (device, mac) = match name {
            config::Nic::Pci(address) => {
                let card = self.pci.next().expect(OPENED);
                if card.is_virtual() && !trunk.vlans.is_empty() {
                    return Err(Error::VlanOnVirtualFunction(*address));
                }
                return Ok(card.start(interface, setup)?);
            }
            config::Nic::Model(cable) => return Ok(card::open_model(cable, setup)?),
            config::Nic::Tap(cable) => {
                let options = TapOptions {
                    persistent: false,
                    offloads: true,
                };
                (Tap::open(cable, options)?, tap::mac_for(cable))
            }
            config::Nic::Macvtap(_) => self.macvtaps.next().expect(OPENED),
        };
        let carrier = trunk.bond.map_or(Carrier::Always, |_| Carrier::WhileUp);
        Ok(tap::open(
            device,
            mac,
            name.to_string(),
            setup.workers,
            carrier,
        )?)
    }
}

/// Gives each worker one of `queues`.
fn deal<T>(queues: Vec<T>, workers: &mut [Vec<T>]) {
    for (queue, worker) in queues.into_iter().zip(workers) {
        worker.push(queue);
    }
}
