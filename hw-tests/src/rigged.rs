//! A daemon on a software card that a test can unplug, hang, remove and look into.

use std::process::ExitCode;
use std::{env, thread};

use serde::{Deserialize, Serialize};
use usnet_ixgbe_model::{Card, Fault, Kind, Spec, Speed};
use usnet_ixgbe_slot::Slot;

use crate::{CABLE, Network, NetworkBuilder, hear, tell};

/// Holds the [`Rig`], for the daemon.
const RIG: &str = "USNET_TEST_RIG";

/// An X520, and the machine around it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rig {
    /// The daemon's workers.
    pub workers: usize,
    /// How many bytes the IOMMU maps.
    pub locked_limit: u64,
}

impl Default for Rig {
    fn default() -> Self {
        Self {
            workers: 1,
            locked_limit: u64::MAX,
        }
    }
}

/// Something that happens to the card.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Event {
    /// The cable is pulled.
    Unplug,
    /// It is put back.
    Plug,
    /// Transmission stops until the next reset.
    TransmitHang,
    /// The card falls off the bus.
    Vanish,
    /// It is back, as after power-on.
    Return,
}

/// What the card itself knows, as opposed to what the daemon reports.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Evidence {
    /// The IOMMU's mappings.
    pub mappings: usize,
    /// Resets by the driver, that at start-up included.
    pub resets: u64,
    /// MSI-X messages sent.
    pub interrupts: u64,
    /// Packets cut into segments.
    pub segmented: u64,
    /// Bytes sent from memory that is mapped read-only.
    pub read_only_bytes: u64,
    /// How far the card has come in each of the first receive rings.
    pub receive_heads: [u32; 4],
}

impl Network {
    /// A network whose card takes [`Network::inflict`].
    pub fn rigged(rig: Rig) -> NetworkBuilder {
        Self::model()
            .args(&format!("--workers {}", rig.workers))
            .env(RIG, &serde_json::to_string(&rig).unwrap())
    }

    /// Makes `event` happen to a rigged network's card.
    #[track_caller]
    pub fn inflict(&self, event: Event) {
        self.daemon().tell(&Some(event));
        self.daemon().hear::<Evidence>();
    }

    /// Looks into a rigged network's card.
    #[track_caller]
    pub fn evidence(&self) -> Evidence {
        self.daemon().tell(&None::<Event>);
        self.daemon().hear()
    }

    /// One of the card's counters in `usnetd status`.
    #[track_caller]
    pub fn card_counter(&self, name: &str) -> u64 {
        self.status()["card"]["counters"][name].as_u64().unwrap()
    }
}

/// Runs the daemon, if this process was started as a rigged one. It panics at its end if a rule
/// of the card was broken, or the card can still reach memory.
pub fn daemon() -> Option<ExitCode> {
    let rig: Rig = serde_json::from_str(&env::var(RIG).ok()?).unwrap();
    let mut spec = Spec::new(Kind::Sfp);
    spec.locked_limit = rig.locked_limit;
    let slot = Slot::new(spec).unwrap();
    let card = slot.card().clone();
    let nic = usnetd::nic::card::open_slot(slot, CABLE, rig.workers, 1500).unwrap();

    let theirs = card.clone();
    thread::spawn(move || obey(&theirs));
    let status = usnetd::run_on(nic, env::args_os());
    card.assert_clean();
    assert!(!card.is_bus_master(), "DMA is still on");
    assert_eq!(card.mappings(), 0, "memory is still mapped");
    Some(status)
}

fn obey(card: &Card) -> ! {
    loop {
        match hear() {
            Some(Event::Unplug) => card.set_partner(None),
            Some(Event::Plug) => card.set_partner(Some(Speed::G10)),
            Some(Event::TransmitHang) => card.inject(Fault::TransmitHang),
            Some(Event::Vanish) => card.inject(Fault::GoneAfter(0)),
            Some(Event::Return) => card.inject(Fault::Returned),
            None => {}
        }
        let activity = card.activity();
        tell(&Evidence {
            mappings: card.mappings(),
            resets: card.resets(),
            interrupts: activity.interrupts,
            segmented: activity.segmented,
            read_only_bytes: activity.read_only_bytes,
            receive_heads: [0x1010, 0x1050, 0x1090, 0x10D0].map(|head| card.peek(head)),
        });
    }
}
