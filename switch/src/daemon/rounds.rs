//! Shares the control thread among users.
//!
//! A round takes one message from each client. A request about routes can cost milliseconds, and a
//! user may have a thousand clients, so a user also has only so much time in each round.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use super::Source;

/// The time after which a user's other clients wait for the next round.
const SHARE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Rounds {
    /// By user, in this round.
    spent: HashMap<u32, Duration>,
    passed_over: Vec<Source>,
}

impl Rounds {
    /// The order of the next round, which begins with those that the last passed over.
    pub(super) fn begin(&mut self, mut ready: BTreeSet<Source>) -> Vec<Source> {
        self.spent.clear();
        let mut order = std::mem::take(&mut self.passed_over);
        order.iter().for_each(|source| _ = ready.remove(source));
        order.extend(ready);
        order
    }

    /// Whether a client of `user` has to wait for the next round.
    pub(super) fn passes_over(&mut self, source: Source, user: u32) -> bool {
        let is_spent = self.spent.get(&user).is_some_and(|&spent| spent >= SHARE);
        self.passed_over.extend(is_spent.then_some(source));
        is_spent
    }

    pub(super) fn charge(&mut self, user: u32, time: Duration) {
        *self.spent.entry(user).or_default() += time;
    }
}

#[cfg(test)]
mod tests {
    use usnet_matcher::StackId;

    use super::*;

    #[test]
    fn a_users_costly_clients_take_turns_and_leave_room_for_others() {
        let client = |id| Source::Service(StackId(id));
        let mut rounds = Rounds::default();
        for expected in [[1, 2, 6], [3, 4, 6], [5, 1, 6], [2, 3, 6]] {
            let mut served = Vec::new();
            for source in rounds.begin((1..=6).map(client).collect()) {
                let user = u32::from(source == client(6));
                if !rounds.passes_over(source, user) {
                    rounds.charge(user, SHARE / 2);
                    served.push(source);
                }
            }
            assert!(served == expected.map(client), "{expected:?}");
        }
    }
}
