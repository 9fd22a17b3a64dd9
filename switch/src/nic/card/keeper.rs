//! The thread that does the card's slow work, so that nothing else ever waits for it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use usnet_ixgbe::{Card, Config, ForeignMemory, Link, Stats};
use usnet_vfio::DmaSpace;

use super::background::{Alarm, Background};
use super::cable::Cable;
use super::groups::GroupList;
use crate::nic::{Control, Status};

/// How long a failed card is given to come back. After that, a new process has the better chance.
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Keeper {
    description: String,
    dma: DmaSpace,
    sent_in_place: Arc<AtomicU64>,
    was_refused: bool,
    notes: Arc<Mutex<Notes>>,
    thread: Background,
    cable: Option<Cable>,
}

/// What the keeper and the control thread leave for each other.
struct Notes {
    link: Link,
    stats: Stats,
    failure: Option<String>,
    new_mtu: Option<usize>,
}

impl Keeper {
    pub(super) fn spawn(
        card: Card,
        description: String,
        sent_in_place: Arc<AtomicU64>,
        cable: Option<Cable>,
        groups: Option<GroupList>,
    ) -> io::Result<Self> {
        let notes = Arc::new(Mutex::new(Notes {
            link: card.link(),
            stats: card.stats(),
            failure: None,
            new_mtu: None,
        }));
        let theirs = Arc::clone(&notes);
        Ok(Self {
            description,
            dma: card.dma_space().clone(),
            sent_in_place,
            was_refused: false,
            notes,
            thread: Background::spawn("keeper", move |alarm| keep(card, groups, &theirs, alarm))?,
            cable,
        })
    }
}

impl Control for Keeper {
    fn status(&self) -> Status {
        let notes = lock(&self.notes);
        let mut status = Status {
            description: self.description.clone(),
            link_mbps: match notes.link {
                Link::Up(speed) => Some(speed.megabits()),
                Link::Down | Link::Failed => None,
            },
            failure: notes.failure.clone(),
            counters: notes.stats.named().collect(),
        };
        drop(notes);
        let in_place = self.sent_in_place.load(Ordering::Relaxed);
        status.counters.push(("tx_in_place", in_place));
        if let Some(cable) = &self.cable {
            cable.follow_far_end();
            status.counters.push(("rules_broken", cable.violations()));
            if cable.is_cut() {
                status.failure = Some("its cable's interface was deleted".into());
            }
        }
        status
    }

    fn set_mtu(&mut self, mtu: u16) {
        let supported = super::card_mtu(mtu).min(Config::MAX_MTU);
        if supported < mtu.into() {
            log::warn!("the card drops packets above {supported} bytes; lower the MTU from {mtu}");
        }
        lock(&self.notes).new_mtu = Some(supported);
        self.thread.wake();
    }

    fn map_pool(&mut self, file: BorrowedFd<'_>, len: usize) -> Option<ForeignMemory> {
        let mapped = ForeignMemory::map(&self.dma, file, len);
        if let Err(error) = &mapped
            && !self.was_refused
        {
            log::warn!("copying a service's payloads, as the card cannot read them: {error}");
        }
        self.was_refused = mapped.is_err();
        mapped.ok()
    }
}

fn keep(mut card: Card, mut groups: Option<GroupList>, notes: &Mutex<Notes>, alarm: &Alarm) {
    while alarm.sleep(&[card.as_fd()], Some(Card::UPKEEP_INTERVAL)) {
        let new_mtu = lock(notes).new_mtu.take();
        if let Some(Err(error)) = new_mtu.map(|mtu| card.set_mtu(mtu)) {
            log::warn!("{error}");
        }
        if let Some(Err(error)) = groups.as_mut().map(|groups| groups.tend(&mut card)) {
            log::warn!("cannot list the multicast groups: {error}");
        }

        let failed_for = card.failed_for();
        let failure = match (card.upkeep(), failed_for) {
            (Err(error), None) => {
                log::error!("the card has failed: {error}");
                None
            }
            (Err(error), Some(time)) if time >= PATIENCE => Some(error.to_string()),
            _ => None,
        };

        let mut notes = lock(notes);
        (notes.link, notes.stats) = (card.link(), card.stats());
        // A daemon that has other cards goes on, and may see this one come back.
        let earlier = notes.failure.take().filter(|_| card.link() == Link::Failed);
        notes.failure = failure.or(earlier);
    }
}

fn lock(notes: &Mutex<Notes>) -> MutexGuard<'_, Notes> {
    notes.lock().unwrap_or_else(PoisonError::into_inner)
}
