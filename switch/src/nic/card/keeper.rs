//! The thread that does the card's slow work, so that nothing else ever waits for it.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use usnet_ixgbe::{Card, Config, Link, Stats};

use super::background::{Alarm, Background};
use super::cable::Cable;
use crate::nic::{Control, Status};

/// How long a failed card is given to come back. After that, a new process has the better chance.
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Keeper {
    description: String,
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
    pub(super) fn spawn(card: Card, description: String, cable: Option<Cable>) -> io::Result<Self> {
        let notes = Arc::new(Mutex::new(Notes {
            link: card.link(),
            stats: card.stats(),
            failure: None,
            new_mtu: None,
        }));
        let theirs = Arc::clone(&notes);
        Ok(Self {
            description,
            notes,
            thread: Background::spawn("keeper", move |alarm| keep(card, &theirs, alarm))?,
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
        if let Some(cable) = &self.cable {
            status.counters.push(("rules_broken", cable.violations()));
            if cable.is_cut() {
                status.failure = Some("its cable's interface was deleted".into());
            }
        }
        status
    }

    fn set_mtu(&mut self, mtu: u16) {
        let supported = usize::from(mtu).min(Config::MAX_MTU);
        if supported < mtu.into() {
            log::warn!("the card drops packets above {supported} bytes; lower the MTU from {mtu}");
        }
        lock(&self.notes).new_mtu = Some(supported);
        self.thread.wake();
    }
}

fn keep(mut card: Card, notes: &Mutex<Notes>, alarm: &Alarm) {
    let mut failed_at = None;
    while alarm.sleep(&[card.as_fd()], Some(Card::UPKEEP_INTERVAL)) {
        let new_mtu = lock(notes).new_mtu.take();
        if let Some(Err(error)) = new_mtu.map(|mtu| card.set_mtu(mtu)) {
            log::warn!("{error}");
        }

        let mut failure = None;
        match (card.upkeep(), failed_at) {
            (Err(error), None) => {
                log::error!("the card has failed: {error}");
                failed_at = Some(Instant::now());
            }
            (Err(error), Some(at)) if at.elapsed() >= PATIENCE => failure = Some(error.to_string()),
            _ if card.link() != Link::Failed => failed_at = None,
            _ => {}
        }

        let mut notes = lock(notes);
        (notes.link, notes.stats) = (card.link(), card.stats());
        notes.failure = failure.or(notes.failure.take());
    }
}

fn lock(notes: &Mutex<Notes>) -> MutexGuard<'_, Notes> {
    notes.lock().unwrap_or_else(PoisonError::into_inner)
}
