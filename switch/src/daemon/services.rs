//! The services and what they hold.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use socket2::Socket;
use usnet_channel::control::{Code, Refusal, Rule};
use usnet_matcher::{Leg, LinkId, StackId};
use usnet_tapdev::{Credentials, Mac};

use super::channels::Attachment;
use super::connection::Connection;
use super::errands::Errands;
use super::fabric::Fabric;
use super::publication::{Accounts, Publication};
use super::recorder::Watcher;
use super::reservation::{Proof, Registrar};
use super::resets::Resets;
use super::rules;
use super::sharing::Membership;
use crate::config::{Grant, Quotas, Settings};
use crate::inspect::report::label;
use crate::worker::SHIELD_USER;

/// The most clients at once, of all users together.
const MAX_SERVICES: u16 = 16_384;
/// The connections that a user may have beyond its quota of channels, to ask for status.
const SPARE_CONNECTIONS: usize = 16;

pub(crate) struct Service {
    pub(crate) who: Credentials,
    /// The name of its process or socket. Whoever made that chose this text.
    pub(crate) name: String,
    pub(crate) connection: Connection,
    pub(super) channel: Option<Attachment>,
    /// Its rules. One for a port of a shared address has its proof, which keeps the kernel from
    /// giving the port to another, even if the service closes its own copy.
    pub(super) rules: HashMap<Rule, Option<Proof>>,
    /// How many of them have a proof.
    pub(super) proofs: usize,
    pub(crate) addresses: Vec<IpAddr>,
    /// The sockets that have joined groups for it, if it is in another network namespace.
    pub(super) memberships: HashMap<(LinkId, IpAddr), Socket>,
    pub(super) membership: Membership,
    /// Which side of the shield it is, if the daemon has admitted it as one.
    pub(super) leg: Option<Leg>,
    /// Its table of connections.
    pub(super) published: Option<Arc<Publication>>,
}

impl Service {
    /// The user whose quotas it counts against.
    pub(super) fn account(&self) -> u32 {
        self.leg.map_or(self.who.uid, |_| SHIELD_USER)
    }

    /// Whether `text` is its name, its process id, or what reports call it.
    pub(super) fn goes_by(&self, id: StackId, text: &str) -> bool {
        /// Linux keeps this much of a process's name.
        const KEPT_NAME_LEN: usize = 15;
        let is_cut = self.name.len() == KEPT_NAME_LEN;
        [text, text.trim()].contains(&&*self.name)
            || is_cut && text.trim().starts_with(&self.name)
            || text.trim() == label(&self.name, id.0)
            || self
                .who
                .pid
                .is_some_and(|pid| text.trim().parse() == Ok(pid))
    }
}

pub(crate) struct Services {
    pub(crate) fabric: Fabric,
    pub(super) table: BTreeMap<StackId, Service>,
    /// Those in `table` that have died, until their peers have been reset.
    pub(super) departures: BTreeMap<StackId, Resets>,
    pub(super) errands: Errands,
    pub(super) accounts: Accounts,
    /// One for each capture.
    pub(super) watchers: Vec<Watcher>,
    /// Those that have a channel which the workers do not serve yet.
    pub(super) unstarted: BTreeSet<StackId>,
    /// The address that services send from.
    pub(super) mac: Mac,
    last_id: u16,
    pub(super) registrar: Registrar,
    /// The host's addresses on networks that only the kernel is on.
    pub(super) other_networks: Vec<IpAddr>,
    /// The user who started the daemon, and so could have granted anything.
    operator: u32,
    pub(super) grants: Vec<Grant>,
    quotas: Quotas,
}

impl Services {
    pub(super) fn new(
        fabric: Fabric,
        errands: Errands,
        mac: Mac,
        settings: &Settings,
        operator: u32,
    ) -> std::io::Result<Self> {
        Ok(Self {
            fabric,
            table: BTreeMap::new(),
            departures: BTreeMap::new(),
            errands,
            accounts: Accounts::default(),
            watchers: Vec::new(),
            unstarted: BTreeSet::new(),
            mac,
            last_id: 0,
            registrar: Registrar::new()?,
            other_networks: Vec::new(),
            operator,
            grants: settings.grants.clone(),
            quotas: settings.quotas.clone(),
        })
    }

    /// Applies new grants and quotas to what is asked for from now on.
    pub(super) fn reconfigure(&mut self, settings: &Settings) {
        self.grants.clone_from(&settings.grants);
        self.quotas.clone_from(&settings.quotas);
        let mut users: Vec<u32> = self.table.values().map(|service| service.who.uid).collect();
        users.sort_unstable();
        users.dedup();
        users.into_iter().for_each(|user| self.apply_quota(user));
    }

    pub(super) fn apply_quota(&mut self, user: u32) {
        let quotas = rules::quotas(self.quotas.of(user));
        self.fabric
            .edit(|registry| registry.set_user_quotas(user, quotas));
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (StackId, &Service)> {
        self.table.iter().map(|(&id, service)| (id, service))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Service> {
        self.table.values_mut()
    }

    pub(crate) fn get(&self, id: StackId) -> Option<&Service> {
        self.table.get(&id)
    }

    pub(super) fn get_mut(&mut self, id: StackId) -> Option<&mut Service> {
        self.table.get_mut(&id)
    }

    pub(crate) fn is_operator(&self, who: &Credentials) -> bool {
        who.uid == 0 || who.uid == self.operator
    }

    /// Finds the id for a new client of `user`. Ids go round, so that news of a service that has
    /// left is not taken for its successor's.
    pub(super) fn admit(&mut self, user: u32) -> Result<StackId, Refusal> {
        let limit = self
            .quotas
            .of(user)
            .channels
            .saturating_add(SPARE_CONNECTIONS);
        let present = self.iter().filter(|(_, service)| service.account() == user);
        let closing = self
            .errands
            .clients_of(user)
            .filter(|&id| self.get(id).is_none());
        if present.count() + closing.count() >= limit {
            let message = format!(
                "user {user} has {limit} connections; close some, or raise its `channels` quota"
            );
            return Err(Refusal::new(Code::Quota, message));
        }
        let mut ids = (self.last_id + 1..=MAX_SERVICES)
            .chain(1..=self.last_id)
            .map(StackId);
        let is_free = |&id: &StackId| self.get(id).is_none() && self.errands.count(id) == 0;
        let id = ids.find(is_free).ok_or_else(|| {
            Refusal::new(
                Code::Quota,
                format!("usnetd has its limit of {MAX_SERVICES} clients; stop some"),
            )
        })?;
        self.last_id = id.0;
        Ok(id)
    }

    pub(super) fn insert(
        &mut self,
        id: StackId,
        who: Credentials,
        name: String,
        connection: Connection,
    ) {
        let service = Service {
            who,
            name,
            connection,
            channel: None,
            rules: HashMap::new(),
            proofs: 0,
            addresses: Vec::new(),
            memberships: HashMap::new(),
            membership: Membership::default(),
            leg: None,
            published: None,
        };
        self.table.insert(id, service);
    }

    /// Has `work` done for a client off the control thread. The client is not served meanwhile.
    pub(super) fn run_errand(&mut self, id: StackId, work: impl FnOnce() + Send + 'static) {
        let user = self
            .get(id)
            .map_or(self.operator, |service| service.who.uid);
        self.errands.run(id, user, work);
    }
}

/// The name of a client's process, as far as it can be learned.
pub(super) fn process_name(who: &Credentials) -> String {
    let name = who
        .pid
        .and_then(|pid| std::fs::read(format!("/proc/{pid}/comm")).ok());
    String::from_utf8_lossy(name.unwrap_or_default().trim_ascii_end()).into_owned()
}
