//! The thread that keeps the bans. A long list, or a slow disk, holds up only other bans.

use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ipnet::IpNet;
use usnet_matcher::PrefixSet;

use super::Author;
use crate::cli::AUDIT;
use crate::config::Settings;
use crate::firewall::{
    Ban, Bans, Change, ListedBan, MAX_BANS, Outcome, Receipt, Store, describe, for_period,
};
use crate::sandbox::{self, Role};

/// The longest sleep while a ban is to end, in case the clock is set meanwhile.
const MAX_SLEEP: Duration = Duration::from_secs(60);

type Call = Box<dyn FnOnce(&mut Keeper) + Send>;

/// The bans, for the control thread to put in force. The keeper waits until this is dropped.
pub(super) struct Update {
    pub(super) set: PrefixSet,
    pub(super) count: usize,
    /// Whether more may be banned than before.
    pub(super) has_grown: bool,
    _done: Sender<()>,
}

/// The bans as they were found at start-up.
pub(in crate::daemon) struct Saved {
    pub(super) bans: Bans,
    /// Or why they cannot be saved.
    store: Result<Store, String>,
}

impl Saved {
    pub(in crate::daemon) fn banned(&self) -> &PrefixSet {
        self.bans.set()
    }

    /// It never fails: the host would be off the network if the daemon did not start.
    pub(in crate::daemon) fn load(settings: &Settings) -> Self {
        let folder = &settings.ban_dir;
        match Store::open(folder, &settings.links[0].interface) {
            Ok((store, mut bans)) => {
                bans.expire(now().as_secs());
                let store = Ok(store);
                Self { bans, store }
            }
            Err(cause) => {
                let cause = format!("cannot use {}: {cause}; set `ban-dir`", folder.display());
                log::warn!("bans are neither restored nor saved: {cause}");
                let (bans, store) = (Bans::default(), Err(cause));
                Self { bans, store }
            }
        }
    }
}

/// The way to the keeper.
#[derive(Clone)]
pub(super) struct Handle(Sender<Call>);

impl Handle {
    /// Runs `call` on the keeper's thread. Gives nothing if that has ended.
    pub(super) fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Keeper) -> T + Send + 'static,
    ) -> Option<T> {
        let (answer, answered) = mpsc::sync_channel(1);
        let call = move |keeper: &mut Keeper| drop(answer.send(call(keeper)));
        self.0.send(Box::new(call)).ok()?;
        answered.recv().ok()
    }
}

pub(super) struct Keeper {
    bans: Bans,
    store: Result<Store, String>,
    updates: Sender<Update>,
    control_thread: Arc<mio::Waker>,
}

impl Keeper {
    /// `control_thread` is woken for each update.
    pub(super) fn start(
        Saved { bans, store }: Saved,
        control_thread: Arc<mio::Waker>,
    ) -> io::Result<(Handle, Receiver<Update>)> {
        let ((handle, calls), (updates, updated)) = (mpsc::channel(), mpsc::channel());
        let keeper = Self {
            bans,
            store,
            updates,
            control_thread,
        };
        let thread = std::thread::Builder::new().name("bans".into());
        thread.spawn(move || keeper.run(&calls))?;
        Ok((Handle(handle), updated))
    }

    fn run(mut self, calls: &Receiver<Call>) {
        sandbox::confine(Role::Bans);
        loop {
            let end = self.bans.next_end().map(Duration::from_secs);
            let sleep = end.map_or(Duration::MAX, |end| {
                end.saturating_sub(now()).min(MAX_SLEEP)
            });
            let call = calls.recv_timeout(sleep);
            let ended = self.bans.expire(now().as_secs());
            if !ended.is_empty() {
                self.enforce(false);
                log::info!(target: AUDIT, "the ban of {} has run out", describe(&ended));
            }
            match call {
                Ok(call) => call(&mut self),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    pub(super) fn ban(
        &mut self,
        networks: Vec<IpNet>,
        period: Option<Duration>,
        author: &Author,
    ) -> Outcome {
        let count = self.bans.len();
        if count + networks.len() > MAX_BANS && count + self.bans.count_new(&networks) > MAX_BANS {
            return Err(format!(
                "there may be {MAX_BANS} bans, and there are {count}; lift some first"
            ));
        }
        let end = period.map(|period| whole_seconds(now().saturating_add(period)));
        let ban = Ban {
            until: end.and_then(NonZeroU64::new),
            uid: author.uid,
        };
        let what = format!("{}{}", describe(&networks), for_period(period));
        let change = Change::Ban(ban, networks);
        self.bans.apply(&change);
        self.enforce(true);
        log::info!(target: AUDIT, "{author} banned {what}");
        Ok(Receipt {
            done: format!("Banned {what}"),
            warnings: Vec::from_iter(self.save(&change)),
        })
    }

    pub(super) fn unban(&mut self, networks: Vec<IpNet>, author: &Author) -> Outcome {
        let (what, before) = (describe(&networks), self.bans.len());
        let change = Change::Unban(networks);
        self.bans.apply(&change);
        let still_banned = change.networks().iter().find_map(|&network| {
            let wider = self.bans.wider_than(network)?;
            Some(format!("{network} stays banned as a part of {wider}"))
        });
        let lifted = match (before - self.bans.len(), &still_banned) {
            (0, Some(cause)) => return Err(format!("{cause}; unban that")),
            (0, None) => {
                let (done, warnings) = (format!("There was no ban of {what}"), Vec::new());
                return Ok(Receipt { done, warnings });
            }
            (1, _) => "1 ban".into(),
            (count, _) => format!("{count} bans"),
        };
        self.enforce(false);
        log::info!(target: AUDIT, "{author} unbanned {what}, which lifted {lifted}");
        Ok(Receipt {
            done: format!("Unbanned {what}, which lifted {lifted}"),
            warnings: Vec::from_iter(still_banned.into_iter().chain(self.save(&change))),
        })
    }

    pub(super) fn list(&mut self) -> Vec<ListedBan> {
        // Rounded as the ends are, or more would be left than was asked for.
        let now = whole_seconds(now());
        let listed = self.bans.iter().map(|(network, ban)| ListedBan {
            network,
            seconds_left: ban.until.map(|end| end.get().saturating_sub(now)),
            uid: ban.uid,
        });
        listed.collect()
    }

    /// Returns once every worker has the bans as they are now.
    fn enforce(&self, has_grown: bool) {
        let (done, is_done) = mpsc::channel();
        // These fail only when the control thread is on its way out.
        let _ = self.updates.send(Update {
            set: self.bans.set().clone(),
            count: self.bans.len(),
            has_grown,
            _done: done,
        });
        let _ = self.control_thread.wake();
        let _ = is_done.recv();
    }

    /// Returns a warning if it could not.
    fn save(&mut self, change: &Change) -> Option<String> {
        let cause = match &mut self.store {
            Ok(store) => format!(
                "cannot write to `ban-dir`: {}",
                store.save(change, &self.bans).err()?
            ),
            Err(cause) => cause.clone(),
        };
        log::warn!("a change of the bans is not saved: {cause}");
        Some(format!("this will not outlive a restart: {cause}"))
    }
}

/// The time since 1970.
fn now() -> Duration {
    (SystemTime::now().duration_since(UNIX_EPOCH)).unwrap_or_default()
}

/// Rounded up.
pub(super) fn whole_seconds(time: Duration) -> u64 {
    (time.as_secs()).saturating_add(u64::from(time.subsec_nanos() > 0))
}
