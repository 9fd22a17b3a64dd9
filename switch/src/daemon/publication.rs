//! What services publish, and the accounts in which their statistics add up.
//!
//! A table may say anything. An account only ever grows, by what a table has gained since it was
//! published, and there is a limit to accounts and to the names in each. So no service can make a
//! counter go back, or a report grow without bound.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use usnet_channel::connections::{MAX_STATISTICS, Published, Statistic};

use crate::cli::printable;
use crate::client_fd::ClientFd;
use crate::inspect::report::Program;

const MAX_ACCOUNTS: usize = 256;
const MAX_ACCOUNTS_PER_USER: usize = 64;
/// The account of those for whom there is no other. It has no user.
const OVERFLOW: &str = "other";

type Totals = BTreeMap<String, u64>;

/// The totals of all processes that one user has run under one name.
type Account = Arc<Mutex<Program>>;

/// One service's table. Its last statistics are counted when it is dropped.
pub(crate) struct Publication {
    file: ClientFd,
    account: Account,
    /// The highest values that have been seen, for events and for drops.
    counted: Mutex<[Totals; 2]>,
}

impl Publication {
    fn new(file: ClientFd, account: Account) -> Self {
        let counted = Mutex::default();
        let publication = Self {
            file,
            account,
            counted,
        };
        // What it has so far was for an earlier daemon, or an earlier connection, to count.
        publication.count(|_gain| 0);
        publication
    }

    /// The table, unless the service has spoiled it.
    pub(super) fn table(&self) -> Option<Published<'_>> {
        Published::new(self.file.as_fd()).ok()
    }

    fn statistics(&self, kind: Statistic) -> Vec<(String, u64)> {
        (self.table()).map_or_else(Vec::new, |table| table.statistics(kind))
    }

    /// Adds to the account the `share` of what each counter has gained.
    fn count(&self, share: fn(u64) -> u64) {
        let read = [Statistic::Event, Statistic::Drop].map(|kind| self.statistics(kind));
        let (mut counted, account) = (lock(&self.counted), &mut *lock(&self.account));
        let totals = [&mut account.events, &mut account.drops];
        for ((read, counted), totals) in read.into_iter().zip(&mut *counted).zip(totals) {
            for (name, value) in read {
                let gain = value.saturating_sub(counted.get(&name).copied().unwrap_or(0));
                if add(totals, &name, share(gain)) && gain > 0 {
                    counted.insert(name, value);
                }
            }
        }
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        self.count(|gain| gain);
    }
}

/// Returns false if `name` is new, and there is no room for it.
fn add(totals: &mut Totals, name: &str, amount: u64) -> bool {
    if let Some(total) = totals.get_mut(name) {
        *total = total.saturating_add(amount);
    } else if totals.len() < MAX_STATISTICS {
        totals.insert(name.into(), amount);
    } else {
        return false;
    }
    true
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The accounts, by user and name.
#[derive(Default)]
pub(super) struct Accounts(BTreeMap<(Option<u32>, String), Account>);

impl Accounts {
    /// Begins to count `file` for the process of `user` that is called `name`.
    pub(super) fn publish(&mut self, user: u32, name: &str, file: ClientFd) -> Arc<Publication> {
        // Two names that would look the same in a report must not have two accounts.
        let mut key = (Some(user), printable(name));
        if !self.0.contains_key(&key) && !self.make_room(user) {
            key = (None, OVERFLOW.into());
        }
        let account = self.0.entry(key).or_insert_with_key(|(uid, name)| {
            Arc::new(Mutex::new(Program {
                name: name.clone(),
                uid: *uid,
                ..Program::default()
            }))
        });
        Arc::new(Publication::new(file, Arc::clone(account)))
    }

    /// At a limit, closes an account that no process uses. Returns whether `user` may open one.
    fn make_room(&mut self, user: u32) -> bool {
        let is_users = |(owner, _): &(Option<u32>, String)| *owner == Some(user);
        let is_user_full =
            self.0.keys().filter(|key| is_users(key)).count() >= MAX_ACCOUNTS_PER_USER;
        if !is_user_full && self.0.len() < MAX_ACCOUNTS {
            return true;
        }
        let mut unused = self.0.extract_if(.., |key, account| {
            Arc::strong_count(account) == 1 && (is_users(key) || !is_user_full && key.0.is_some())
        });
        unused.next().is_some()
    }

    /// Returns what reads the tables of `publications` and reports on every account. That takes
    /// some system calls for each table, so it is for another thread than the control thread.
    pub(super) fn reporter(
        &self,
        publications: Vec<Weak<Publication>>,
    ) -> impl FnOnce() -> Vec<Program> + use<> {
        let accounts = Vec::from_iter(self.0.values().cloned());
        move || {
            let mut present: BTreeMap<_, (usize, Totals)> = BTreeMap::new();
            for publication in publications.iter().filter_map(Weak::upgrade) {
                publication.count(|gain| gain);
                let account = Arc::as_ptr(&publication.account);
                let (stacks, levels) = present.entry(account).or_default();
                *stacks += 1;
                for (name, level) in publication.statistics(Statistic::Level) {
                    add(levels, &name, level);
                }
            }
            let programs = accounts.iter().map(|account| {
                let (stacks, levels) = present.remove(&Arc::as_ptr(account)).unwrap_or_default();
                Program {
                    stacks,
                    levels,
                    ..lock(account).clone()
                }
            });
            programs.collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use usnet_channel::connections::Table;

    use super::*;

    fn publish(accounts: &mut Accounts, user: u32, name: &str, table: &Table) -> Arc<Publication> {
        let file = table.as_fd().try_clone_to_owned().unwrap();
        accounts.publish(user, name, file.into())
    }

    fn report(accounts: &Accounts, running: &[Arc<Publication>]) -> Vec<Program> {
        accounts.reporter(running.iter().map(Arc::downgrade).collect())()
    }

    #[test]
    fn an_account_never_goes_back_and_outlives_its_processes() {
        let (mut accounts, table) = (Accounts::default(), Table::new().unwrap());
        let set = |value| table.set_statistics(Statistic::Event, [("timeouts", value)]);
        set(100);
        let first = [publish(&mut accounts, 7, "web", &table)];
        for (value, total) in [(100, 0), (105, 5), (0, 5), (105, 5), (106, 6)] {
            set(value);
            let programs = report(&accounts, &first);
            assert_eq!(programs[0].events["timeouts"], total);
        }
        set(110);
        drop(first);
        set(0);
        let second = [publish(&mut accounts, 7, "web", &table)];
        for (value, total) in [(1, 11), (u64::MAX, u64::MAX)] {
            set(value);
            let programs = report(&accounts, &second);
            assert_eq!((programs.len(), programs[0].stacks), (1, 1));
            assert_eq!(programs[0].events["timeouts"], total);
        }
    }

    #[test]
    fn neither_accounts_nor_their_names_grow_without_bound() {
        let (mut accounts, mut running) = (Accounts::default(), Vec::new());
        for number in 0..400 {
            let (table, name) = (Table::new().unwrap(), number.to_string());
            for kind in [Statistic::Event, Statistic::Drop, Statistic::Level] {
                table.set_statistics(kind, [(&*name, 1)]);
            }
            running.push(publish(&mut accounts, number / 80, &name, &table));
        }
        let programs = report(&accounts, &running);
        let of_user = |uid| programs.iter().filter(|it| it.uid == Some(uid)).count();
        assert_eq!(
            (programs.len(), of_user(0)),
            (MAX_ACCOUNTS, MAX_ACCOUNTS_PER_USER)
        );
        let other = &programs[0];
        assert_eq!((&*other.name, other.stacks), (OVERFLOW, 400 - 255));
        let names = [&other.events, &other.drops, &other.levels].map(BTreeMap::len);
        assert_eq!(names, [MAX_STATISTICS; 3]);

        running.remove(0);
        running.push(publish(&mut accounts, 9, "late", &Table::new().unwrap()));
        let programs = report(&accounts, &running);
        assert_eq!(
            (programs.len(), &*programs[255].name),
            (MAX_ACCOUNTS, "late")
        );
    }
}
