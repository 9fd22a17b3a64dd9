//! The services and what they hold.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;
use usnet_channel::control::{Code, MAX_RULES, Refusal, Rule};
use usnet_matcher::{ClaimError, Matcher, StackId};
use usnet_tapdev::Credentials;

use super::fabric::{AttachError, Fabric};
use super::reservation::{self, Proof, Registrar};
use super::{native, rules};
use crate::config::{Grant, Quotas, Settings};
use crate::worker::Port;

/// The most clients at once, of all users together.
const MAX_SERVICES: u16 = 16_384;
/// The connections that a user may have beyond its quota of channels, to ask for status.
const SPARE_CONNECTIONS: usize = 16;

pub(crate) struct Service {
    pub(crate) who: Credentials,
    /// The name of its process or socket. Whoever made that chose this text.
    pub(crate) name: String,
    pub(crate) connection: native::Connection,
    pub(crate) attached: bool,
    /// Its rules, each with its reservation if the daemon holds that.
    pub(crate) rules: HashMap<Rule, Option<Socket>>,
    pub(crate) addresses: Vec<IpAddr>,
}

impl Service {
    /// Another handle to what the daemon holds for a rule with the same local end as `rule`.
    fn reservation_for(&self, rule: &Rule) -> Option<Socket> {
        let local = |rule: &Rule| (rule.protocol, rule.address, rule.port);
        let mut alike = self
            .rules
            .iter()
            .filter(|&(held, _)| local(held) == local(rule));
        alike.find_map(|(_, socket)| socket.as_ref()?.try_clone().ok())
    }

    /// Whether it has ended, though the event that says so may still be on its way.
    fn has_left(&self) -> bool {
        let mut watched = [PollFd::new(&self.connection, PollFlags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }
}

pub(crate) struct Services {
    pub(crate) fabric: Fabric,
    table: BTreeMap<StackId, Service>,
    last_id: u16,
    registrar: Registrar,
    /// The user who started the daemon, and so could have granted anything.
    operator: u32,
    grants: Vec<Grant>,
    quotas: Quotas,
}

impl Services {
    pub(super) fn new(fabric: Fabric, settings: &Settings, operator: u32) -> std::io::Result<Self> {
        Ok(Self {
            fabric,
            table: BTreeMap::new(),
            last_id: 0,
            registrar: Registrar::new()?,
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

    fn apply_quota(&mut self, user: u32) {
        let quotas = rules::quotas(self.quotas.of(user));
        self.fabric
            .edit(move |matcher| matcher.set_user_quotas(user, quotas));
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
        if self
            .table
            .values()
            .filter(|service| service.who.uid == user)
            .count()
            >= limit
        {
            let message = format!(
                "user {user} has {limit} connections; close some, or raise its `channels` quota"
            );
            return Err(Refusal::new(Code::Quota, message));
        }
        let mut ids = (self.last_id + 1..=MAX_SERVICES)
            .chain(1..=self.last_id)
            .map(StackId);
        let id = ids.find(|id| !self.table.contains_key(id)).ok_or_else(|| {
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
        connection: native::Connection,
    ) {
        let service = Service {
            who,
            name,
            connection,
            attached: false,
            rules: HashMap::new(),
            addresses: Vec::new(),
        };
        self.table.insert(id, service);
    }

    /// Frees all that a service held, and hangs up on it.
    pub(super) fn remove(&mut self, id: StackId) {
        self.fabric.detach(id);
        if let Some(service) = self.table.remove(&id).filter(|service| service.attached) {
            log::debug!("service {} ({:?}) has left", id.0, service.name);
        }
    }

    pub(super) fn attach(&mut self, id: StackId, port: Port) -> Result<(), Refusal> {
        let service = self
            .table
            .get(&id)
            .filter(|service| !service.attached)
            .ok_or_else(|| {
                Refusal::new(
                    Code::Invalid,
                    "this client has a channel; connect again for another",
                )
            })?;
        let user = service.who.uid;
        log::debug!("service {} is {:?}, of user {user}", id.0, service.name);
        self.apply_quota(user);
        self.fabric
            .attach(id, user, port)
            .map_err(|error| match error {
                AttachError::Refused(error) => refusal(&error),
                AttachError::Io(error) => {
                    Refusal::new(Code::Other, format!("cannot attach: {error}"))
                }
            })?;
        if let Some(service) = self.table.get_mut(&id) {
            service.attached = true;
        }
        Ok(())
    }

    /// Claims all of `rules` or none. What has no proof the daemon reserves, and holds until
    /// [`hand_over`](Self::hand_over).
    pub(super) fn claim(
        &mut self,
        id: StackId,
        rules: &[Rule],
        proofs: &[Proof],
    ) -> Result<(), Refusal> {
        if rules.len() > MAX_RULES || !(proofs.is_empty() || proofs.len() == rules.len()) {
            let message =
                format!("a claim has at most {MAX_RULES} rules, and a proof for each or for none");
            return Err(Refusal::new(Code::Invalid, message));
        }
        self.retrying(|services| {
            let service = services.attached(id)?;
            let mut fresh = HashMap::new();
            for (index, rule) in rules.iter().enumerate() {
                if !service.rules.contains_key(rule) && !fresh.contains_key(rule) {
                    fresh.insert(*rule, services.authorise(service, rule, proofs.get(index))?);
                }
            }
            let wanted: Vec<_> = fresh.keys().map(rules::for_matcher).collect();
            let claimed = services.fabric.try_edit(move |matcher| {
                wanted.iter().enumerate().try_for_each(|(done, rule)| {
                    matcher.claim(id, *rule).inspect_err(|_| {
                        release_all(matcher, id, &wanted[..done]);
                    })
                })
            });
            claimed.map_err(|error| refusal(&error))?;
            services
                .table
                .entry(id)
                .and_modify(|service| service.rules.extend(fresh));
            Ok(())
        })
    }

    /// Checks that `service` may have `rule`, and reserves its port if the service has not.
    fn authorise(
        &self,
        service: &Service,
        rule: &Rule,
        proof: Option<&Proof>,
    ) -> Result<Option<Socket>, Refusal> {
        if rule
            .address
            .is_some_and(|address| service.addresses.contains(&address))
        {
            return Ok(None);
        }
        let port = rule.port.filter(|_| reservation::has_ports(rule.protocol));
        if port == Some(0) {
            return Err(Refusal::new(
                Code::Invalid,
                "port 0 cannot be claimed; bind it, and claim the port that comes",
            ));
        }
        if let (Some(_), Some(proof)) = (port, proof) {
            return self.registrar.check(rule, proof).map(|()| None);
        }
        let granted = |grant: &Grant| {
            grant
                .ports
                .iter()
                .any(|granted| (granted.protocol, granted.port) == (rule.protocol, rule.port))
        };
        let is_granted = self.is_granted(&service.who, granted);
        if !is_granted && !port.is_some_and(reservation::is_unprivileged) {
            let what = port.map_or(format!("all of protocol {}", rule.protocol), |port| {
                format!("port {port}")
            });
            return Err(denied(&what, service));
        }
        // A shard's socket would be the daemon's user's, and so could join that user's listeners.
        if !is_granted && rule.shard.is_some() {
            return Err(Refusal::new(
                Code::Denied,
                "a shard needs a proof; send a socket that is bound with SO_REUSEPORT",
            ));
        }
        let reserve = || {
            self.registrar
                .reserve(rule)
                .or_else(|refusal| service.reservation_for(rule).ok_or(refusal))
        };
        port.map(|_| reserve()).transpose()
    }

    fn is_granted(&self, who: &Credentials, covers: impl Fn(&Grant) -> bool) -> bool {
        self.is_operator(who)
            || self
                .grants
                .iter()
                .any(|grant| grant.applies_to(who) && covers(grant))
    }

    /// Gives up the reservations of `rules`, for the service to hold.
    pub(super) fn hand_over(
        &mut self,
        id: StackId,
        rules: &[Rule],
    ) -> std::io::Result<Vec<OwnedFd>> {
        let mut held = |rule| self.table.get_mut(&id)?.rules.get_mut(rule)?.take();
        rules
            .iter()
            .filter_map(|rule| Some(reservation::hand_over(rule, held(rule)?)))
            .collect()
    }

    pub(super) fn release(&mut self, id: StackId, rules: &[Rule]) {
        let Some(service) = self.table.get_mut(&id) else {
            return;
        };
        let held: Vec<_> = rules
            .iter()
            .filter_map(|rule| service.rules.remove_entry(rule))
            .collect();
        let rules: Vec<_> = held
            .iter()
            .map(|(rule, _)| rules::for_matcher(rule))
            .collect();
        self.fabric
            .edit(move |matcher| release_all(matcher, id, &rules));
    }

    pub(super) fn add_address(&mut self, id: StackId, address: IpAddr) -> Result<(), Refusal> {
        let service = self.attached(id)?;
        if service.addresses.contains(&address) {
            return Ok(());
        }
        if !self.is_granted(&service.who, |grant| {
            grant.addresses.iter().any(|net| net.contains(&address))
        }) {
            return Err(denied(&format!("the address {address}"), service));
        }
        self.retrying(|services| {
            let claimed = services
                .fabric
                .try_edit(move |matcher| matcher.claim_address(id, address));
            claimed.map_err(|error| refusal(&error))
        })?;
        self.table
            .entry(id)
            .and_modify(|service| service.addresses.push(address));
        Ok(())
    }

    pub(super) fn join(&mut self, id: StackId, group: IpAddr) -> Result<(), Refusal> {
        self.attached(id)?;
        self.fabric
            .try_edit(move |matcher| matcher.join(id, group))
            .map_err(|error| refusal(&error))
    }

    pub(super) fn leave(&mut self, id: StackId, group: IpAddr) {
        self.fabric.edit(move |matcher| {
            matcher.leave(id, group);
        });
    }

    fn attached(&self, id: StackId) -> Result<&Service, Refusal> {
        let service = self.table.get(&id).filter(|service| service.attached);
        service
            .ok_or_else(|| Refusal::new(Code::Invalid, "this client has no channel; attach first"))
    }

    /// A service that was killed a moment ago may still hold what its successor asks for.
    fn retrying(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        match attempt(self) {
            Err(refusal) if refusal.code == Code::InUse => {
                let gone: Vec<_> = self
                    .iter()
                    .filter(|(_, service)| service.has_left())
                    .map(|(id, _)| id)
                    .collect();
                if gone.is_empty() {
                    return Err(refusal);
                }
                gone.into_iter().for_each(|id| self.remove(id));
                attempt(self)
            }
            result => result,
        }
    }
}

fn release_all(matcher: &mut Matcher, id: StackId, rules: &[usnet_matcher::Rule]) {
    for rule in rules {
        matcher.release(id, rule);
    }
}

fn denied(what: &str, service: &Service) -> Refusal {
    let user = service.who.uid;
    Refusal::new(
        Code::Denied,
        format!("user {user} may not have {what}; add a [[grant]] to usnetd's configuration"),
    )
}

fn refusal(error: &ClaimError) -> Refusal {
    let code = match error {
        ClaimError::InUse { .. } | ClaimError::AddressInUse { .. } => Code::InUse,
        ClaimError::AddressNotAvailable(_) => Code::NoSuchAddress,
        ClaimError::Quota { .. } => Code::Quota,
        _ => Code::Invalid,
    };
    Refusal::new(code, error)
}

/// The name of a client's process, as far as it can be learned.
pub(super) fn process_name(who: &Credentials) -> String {
    let name = who
        .pid
        .and_then(|pid| std::fs::read(format!("/proc/{pid}/comm")).ok());
    String::from_utf8_lossy(name.unwrap_or_default().trim_ascii_end()).into_owned()
}
