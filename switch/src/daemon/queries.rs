//! Answers to an operator's commands, and the status. Each is written by a thread of its own, so a
//! slow reader holds up nothing else.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, BufWriter, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use usnet_channel::Route;
use usnet_channel::control::{Code, Refusal, Rule};
use usnet_matcher::StackId;

use super::readers::Reader;
use super::{Daemon, flow_list, recorder};
use crate::client_fd::ClientFd;
use crate::config::{PortRule, user_name};
use crate::inspect::report::{self, Counters, Query, Recording, Status};
use crate::sandbox;
use crate::worker::{Handle, Loss, PortTraffic};

/// How long the reader of a report may stall.
pub(super) const READER_PATIENCE: Duration = Duration::from_secs(10);

/// What the stacks are called in an answer.
pub(super) struct Names(pub(super) HashMap<StackId, String>);

impl Names {
    pub(super) fn of(&self, stack: StackId) -> String {
        match stack {
            StackId::KERNEL => report::KERNEL.into(),
            _ => report::label(self.0.get(&stack).map_or("service", |name| name), stack.0),
        }
    }
}

pub(super) type Writer = Box<dyn FnOnce(&UnixStream) -> io::Result<()> + Send>;

impl Daemon {
    /// Starts on the answer, and returns the stream on which it will come.
    pub(super) fn answer_query(&mut self, id: StackId, query: Query) -> Result<OwnedFd, Refusal> {
        let who = &(self.services.get(id))
            .ok_or_else(|| Refusal::new(Code::Invalid, "this client has left"))?
            .who;
        let is_operator = self.services.is_operator(who);
        let place = self.readers.admit(match is_operator {
            true => Reader::Operator,
            false if who.uid == report::EXPORTER_USER => Reader::Exporter,
            false => Reader::User(who.uid),
        })?;
        let workers = self.services.fabric.workers().to_vec();
        let names = || {
            Names(
                self.services
                    .iter()
                    .map(|(id, service)| (id, service.name.clone()))
                    .collect(),
            )
        };
        let mut watcher = None;
        let mut record = |recording: Recording| -> Result<Writer, Refusal> {
            if !is_operator {
                let message = "a capture shows everyone's traffic; run it as root";
                return Err(Refusal::new(Code::Denied, message));
            }
            let links = Vec::from_iter(self.settings.links.iter().map(|it| it.interface.clone()));
            let selection = recorder::select(&recording, &self.services, &links)?;
            let (its, write) = recorder::start(&workers, selection, recording, names(), links);
            watcher = Some(its);
            Ok(Box::new(write))
        };
        let write: Writer = match query {
            Query::Status => {
                let mut status = self.status();
                let published = self
                    .services
                    .iter()
                    .filter_map(|(_, it)| it.published.as_ref().map(Arc::downgrade));
                let programs = self.services.accounts.reporter(published.collect());
                as_report(move |out| {
                    status.programs = programs();
                    Ok(serde_json::to_writer(out, &with_counts(status, &workers))?)
                })
            }
            Query::Route { packet, user } => {
                let report = self.router.report(packet, user.unwrap_or(who.uid));
                as_report(move |out| Ok(serde_json::to_writer(out, &report)?))
            }
            Query::Flows => {
                let names = names();
                as_report(move |out| flow_list::write(&workers, &names, out))
            }
            Query::Connections(selection) => {
                as_report(self.services.list_connections(who, selection))
            }
            Query::Firewall(order) => self.obey(&who.clone(), order)?,
            Query::Record(recording) => record(recording)?,
            Query::Capture { filter, count } => record(filter.into_recording(count))?,
        };
        self.services.watchers.retain(recorder::Watcher::is_running);
        self.services.watchers.extend(watcher);
        let failed = |error| {
            Refusal::new(
                Code::Other,
                format!("cannot answer: {error}; see usnetd's limits"),
            )
        };
        let (ours, theirs) = UnixStream::pair().map_err(failed)?;
        let thread = std::thread::Builder::new().name("report".into());
        // An error means that the reader has gone.
        thread
            .spawn(move || {
                sandbox::confine(sandbox::Role::Report);
                let _ = write(&ours);
                // The reader may have sent descriptors the other way.
                drop((ClientFd::from(ours), place));
            })
            .map_err(failed)?;
        Ok(theirs.into())
    }

    /// The part of the status that the control thread knows.
    fn status(&self) -> Status {
        let (links, network) = (self.links.report(), self.links.network());
        let mut cards = links.iter().flat_map(|link| &link.cards);
        let services = self
            .services
            .iter()
            .filter(|(_, service)| service.channel.is_some())
            .map(|(id, service)| {
                let mut rules: Vec<&Rule> = service.rules.keys().collect();
                rules.sort_by_key(|rule| (rule.port, rule.protocol));
                let mut ports: Vec<String> = rules.into_iter().map(port_name).collect();
                ports.dedup();
                report::Service {
                    id: id.0,
                    name: service.name.clone(),
                    pid: service.who.pid,
                    uid: service.who.uid,
                    ports,
                    addresses: service.addresses.clone(),
                    ..report::Service::default()
                }
            });
        let (service_gone, _) = Loss::ServiceGone.describe();
        let lost_by_bridge = self.lost_by_bridge.load(Ordering::Relaxed);
        Status {
            card: report::Card {
                mac: links[0].mac.clone(),
                link_mbps: links[0].link_mbps,
                ..cards.next().map(|it| it.card.clone()).unwrap_or_default()
            },
            interface: report::Interface {
                name: network.interface.clone(),
                mtu: network.mtu,
                addresses: network.addresses.clone(),
                routes: route_names(&network.routes),
            },
            kernel: report::Kernel {
                ports: self
                    .firewall
                    .kernel_ports()
                    .map(|rule| rule.to_string())
                    .collect(),
                counters: Counters::default(),
            },
            links,
            shield: self
                .shield
                .as_ref()
                .and_then(|it| it.report(&self.settings)),
            metrics: self.metrics.as_ref().map(|it| it.address),
            services: services.collect(),
            firewall: self.firewall.summary(&self.settings),
            drops: [(service_gone.into(), lost_by_bridge)].into(),
            ..Status::default()
        }
    }
}

pub(super) fn as_report(
    write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> Writer {
    Box::new(|stream| {
        stream.set_write_timeout(Some(READER_PATIENCE))?;
        let mut out = BufWriter::with_capacity(64 << 10, stream);
        write(&mut out)?;
        out.flush()
    })
}

fn route_names(routes: &[Route]) -> Vec<String> {
    let shared = routes.iter().filter(|route| route.shared);
    let distinct: BTreeSet<_> = shared
        .map(|route| {
            (
                route.destination.prefix_len(),
                route.destination,
                route.gateway,
            )
        })
        .collect();
    let names = distinct
        .into_iter()
        .map(|(_, destination, gateway)| match gateway {
            Some(gateway) => format!("{destination} via {gateway}"),
            None => destination.to_string(),
        });
    names.collect()
}

fn port_name(rule: &Rule) -> String {
    let Rule {
        protocol,
        port,
        remote,
        remote_port,
        ..
    } = *rule;
    PortRule {
        protocol,
        ports: port.map(Into::into),
        remote,
        remote_port,
    }
    .to_string()
}

/// Adds what the workers know to a status.
fn with_counts(mut status: Status, workers: &[Handle]) -> Status {
    let mut stacks: HashMap<StackId, PortTraffic> = HashMap::new();
    for worker in workers {
        let counts = worker.call(|worker| {
            let stacks: Vec<_> = worker.stack_traffic().collect();
            (
                worker.now(),
                worker.wire_traffic(),
                stacks,
                worker.drops().clone(),
                worker.matcher().usage(),
            )
        });
        let Some((now, wire, its_stacks, drops, usage)) = counts else {
            continue;
        };
        status.workers += 1;
        status.uptime_seconds = now.as_secs_f64();
        for (link, traffic) in status.links.iter_mut().zip(wire) {
            for counters in [&mut link.counters, &mut status.wire] {
                counters.received += traffic.taken;
                counters.sent += traffic.given;
            }
        }
        status.claims = usage.rules;
        status.flows = usage.flows;
        status.fragment_bytes = usage.fragment_bytes;
        for (id, traffic) in its_stacks {
            let sum = stacks.entry(id).or_default();
            sum.taken += traffic.taken;
            sum.given += traffic.given;
        }
        for (name, _, count) in drops.iter() {
            *status.drops.entry(name.into()).or_default() += count;
        }
        status
            .drops
            .insert(report::ABANDONED.0.into(), usage.abandoned_datagrams);
    }
    let counters = |id| {
        let traffic = stacks.get(&id).copied().unwrap_or_default();
        Counters {
            received: traffic.given,
            sent: traffic.taken,
        }
    };
    status.kernel.counters = counters(StackId::KERNEL);
    let mut users = HashMap::new();
    for service in &mut status.services {
        service.counters = counters(StackId(service.id));
        service.user.clone_from(
            users
                .entry(service.uid)
                .or_insert_with(|| user_name(service.uid)),
        );
    }
    status
}
