//! The stacks, and what each user's have taken.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::address::Address;
use crate::tables::{Site, Space};
use crate::{ClaimError, Place, Rule, StackId};

pub(crate) struct Stack {
    /// `None` for the kernel, which has no quota.
    pub(crate) user: Option<u32>,
    pub(crate) place: Place,
    /// Ordered, so that they are given up in the same order in every run.
    pub(crate) rules: BTreeMap<Rule, Space>,
    pub(crate) addresses: HashMap<Address, Site>,
    pub(crate) groups: HashSet<Address>,
}

/// How much of each quota a user has taken.
#[derive(Default)]
pub(crate) struct Account {
    stacks: usize,
    pub(crate) rules: usize,
    pub(crate) addresses: usize,
    pub(crate) groups: usize,
}

pub(crate) struct Stacks {
    stacks: BTreeMap<StackId, Stack>,
    accounts: HashMap<Option<u32>, Account>,
}

impl Stacks {
    pub(crate) fn new(kernel: Place) -> Self {
        Self {
            stacks: [(StackId::KERNEL, Stack::new(None, kernel))].into(),
            accounts: [(None, Account::default())].into(),
        }
    }

    pub(crate) fn get(&self, id: StackId) -> Option<&Stack> {
        self.stacks.get(&id)
    }

    pub(crate) fn get_mut(
        &mut self,
        id: StackId,
    ) -> Result<(&mut Stack, &mut Account), ClaimError> {
        let stack = self.stacks.get_mut(&id).ok_or(ClaimError::NoSuchStack)?;
        let account = self.accounts.entry(stack.user).or_default();
        Ok((stack, account))
    }

    pub(crate) fn is_here(&self, id: StackId) -> bool {
        self.get(id).is_some_and(|stack| stack.place == Place::Here)
    }

    pub(crate) fn ids(&self) -> impl ExactSizeIterator<Item = StackId> {
        self.stacks.keys().copied()
    }

    pub(crate) fn add(
        &mut self,
        id: StackId,
        user: u32,
        place: Place,
        limit: usize,
    ) -> Result<(), ClaimError> {
        if self.stacks.contains_key(&id) {
            return Err(ClaimError::StackExists);
        }
        let user = Some(user);
        let used = self.accounts.get(&user).map_or(0, |account| account.stacks);
        ClaimError::check_quota("stacks per user", used, limit)?;
        self.accounts.entry(user).or_default().stacks += 1;
        self.stacks.insert(id, Stack::new(user, place));
        Ok(())
    }

    /// Removes a service and refunds all that it held.
    pub(crate) fn remove(&mut self, id: StackId) -> Option<Stack> {
        if id == StackId::KERNEL {
            return None;
        }
        let stack = self.stacks.remove(&id)?;
        let account = self.accounts.get_mut(&stack.user)?;
        account.stacks -= 1;
        account.rules -= stack.rules.len();
        account.addresses -= stack.addresses.len();
        account.groups -= stack.groups.len();
        if account.stacks == 0 {
            self.accounts.remove(&stack.user);
        }
        Some(stack)
    }
}

impl Stack {
    fn new(user: Option<u32>, place: Place) -> Self {
        Self {
            user,
            place,
            rules: BTreeMap::new(),
            addresses: HashMap::new(),
            groups: HashSet::new(),
        }
    }
}
