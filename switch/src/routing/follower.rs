//! Turns the kernel's notices into the bulletin and the boundaries.
//!
//! It has a thread of its own, so that a new route holds for services at once, whatever the control
//! thread is busy with.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use usnet_channel::bulletin::{Change, Publisher};
use usnet_channel::control::routing::{Neighbour, NeighbourAnswer};
use usnet_tapdev::{IpsecWatcher, Notice, Notices};

use super::boundaries::Boundaries;
use crate::sandbox::{self, Role};

/// The most notices under one hold of the lock.
const BATCH_LEN: usize = 256;

/// What is known of the kernel's routing.
pub(super) struct Known {
    pub(super) bulletin: Publisher,
    pub(super) boundaries: Boundaries,
    /// Whether `boundaries` may lack some.
    pub(super) is_incomplete: bool,
    /// How many routes have gone since it was made, counting a rule as many.
    pub(super) removals: usize,
    /// Whether routes have changed since this was last cleared.
    pub(super) has_new_routes: bool,
    /// The same, for all else that routing depends on.
    pub(super) has_new_settings: bool,
    /// The same, for IPsec's policies.
    pub(super) has_new_policies: bool,
    /// The index of each link's interface.
    pub(super) interfaces: Vec<u32>,
}

impl Known {
    /// From this many removals on, it pays to read the boundaries anew.
    pub(super) const MANY_REMOVALS: usize = 4096;

    pub(super) fn link_of(&self, interface: u32) -> Option<u8> {
        let position = self.interfaces.iter().position(|&it| it == interface);
        position?.try_into().ok()
    }

    fn apply(&mut self, notice: Notice) {
        let change = match notice {
            Notice::Route(selector) => {
                self.boundaries.add(selector);
                Change::Routes(selector.destination)
            }
            Notice::RouteRemoved(selector) => {
                self.removals += 1;
                Change::Routes(selector.destination)
            }
            Notice::Rule(selector) => {
                self.boundaries.add(selector);
                Change::Everything
            }
            Notice::RuleRemoved => {
                self.removals += Self::MANY_REMOVALS;
                Change::Everything
            }
            Notice::Neighbour {
                interface,
                address,
                entry,
            } => {
                let Some(link) = self.link_of(interface) else {
                    return;
                };
                let known = NeighbourAnswer::new(entry.mac, entry.is_confirmed);
                Change::Neighbour(Neighbour { link, address }, known)
            }
            Notice::Overrun => {
                self.is_incomplete = true;
                Change::Everything
            }
            _ => Change::Everything,
        };
        self.has_new_routes |= matches!(change, Change::Routes(_));
        self.has_new_settings |= change == Change::Everything;
        self.bulletin.publish(change);
    }
}

struct Shared {
    notices: Notices,
    policies: Option<IpsecWatcher>,
    known: Mutex<Known>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn catch_up(&self) -> MutexGuard<'_, Known> {
        let mut known = self.lock();
        self.notices.receive(BATCH_LEN, |it| known.apply(it));
        if self.policies.as_ref().is_some_and(IpsecWatcher::changed) {
            known.has_new_policies = true;
            known.apply(Notice::Other);
        }
        known
    }

    fn follow(&self, stop: &PipeReader) {
        sandbox::confine(Role::RouteFollower);
        let mut sources = vec![stop.as_fd(), self.notices.as_fd()];
        sources.extend(self.policies.as_ref().map(AsFd::as_fd));
        let mut sources = Vec::from_iter(sources.iter().map(|it| PollFd::new(it, PollFlags::IN)));
        loop {
            if poll(&mut sources, None).is_ok() && !sources[0].revents().is_empty() {
                return;
            }
            drop(self.catch_up());
        }
    }
}

/// Dropping it ends the thread.
pub(super) struct Follower {
    shared: Arc<Shared>,
    _stop: PipeWriter,
}

impl Follower {
    pub(super) fn start() -> io::Result<Self> {
        let policies = IpsecWatcher::open()?;
        let shared = Arc::new(Shared {
            notices: Notices::open()?,
            known: Mutex::new(Known {
                bulletin: Publisher::new()?,
                boundaries: Boundaries::default(),
                is_incomplete: true,
                removals: 0,
                has_new_routes: true,
                has_new_settings: true,
                has_new_policies: policies.is_some(),
                interfaces: Vec::new(),
            }),
            policies,
        });
        let ((stopped, stop), its_own) = (io::pipe()?, Arc::clone(&shared));
        let builder = thread::Builder::new().name("routes".into());
        builder.spawn(move || its_own.follow(&stopped))?;
        Ok(Self {
            shared,
            _stop: stop,
        })
    }

    /// Changes wait for as long as this is held.
    pub(super) fn known(&self) -> MutexGuard<'_, Known> {
        self.shared.lock()
    }

    /// The same, after the notices that have come.
    pub(super) fn caught_up(&self) -> MutexGuard<'_, Known> {
        self.shared.catch_up()
    }
}
