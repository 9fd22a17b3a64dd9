//! The answers to `usnetd ban`, `unban`, `bans`, `open` and `close`.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use ipnet::IpNet;
use usnet_channel::control::{Code, Refusal, Rule};
use usnet_tapdev::Credentials;

use super::keeper::Keeper;
use super::{Author, ports};
use crate::cli::AUDIT;
use crate::config::{BadValue, PortRule};
use crate::daemon::Daemon;
use crate::daemon::queries::{READER_PATIENCE, Writer, as_report};
use crate::firewall::{MAX_BANS, Order, Outcome, Receipt, for_period};
use crate::inspect::report::label;

/// The longest network, with its quotes and its comma.
const MAX_NETWORK_LEN: usize = 46;

impl Daemon {
    /// Carries `order` out as far as that is quick, and returns what does the rest and answers.
    pub(in crate::daemon) fn obey(
        &mut self,
        who: &Credentials,
        order: Order,
    ) -> Result<Writer, Refusal> {
        if !self.services.is_operator(who) {
            log::warn!("user {} was refused the firewall's commands", who.uid);
            let message = "only root, and the user who started usnetd, may do that; use sudo";
            return Err(Refusal::new(Code::Denied, message));
        }
        let author = Author::new(who);
        Ok(match order {
            Order::Ban { period } => {
                self.with_networks(move |keeper, networks| keeper.ban(networks, period, &author))
            }
            Order::Unban => {
                self.with_networks(move |keeper, networks| keeper.unban(networks, &author))
            }
            Order::ListBans => {
                let keeper = self.firewall.keeper.clone();
                as_report(move |out| Ok(serde_json::to_writer(out, &keeper.call(Keeper::list))?))
            }
            Order::Open { ports, period } => {
                tell(self.open_ports(&parse(&ports)?, period, &author))
            }
            Order::Close { ports } => tell(self.close_ports(&parse(&ports)?, &author)),
        })
    }

    /// Reads the client's networks, and has the keeper `change` the bans by them if all have come.
    fn with_networks(
        &self,
        change: impl FnOnce(&mut Keeper, Vec<IpNet>) -> Outcome + Send + 'static,
    ) -> Writer {
        let keeper = self.firewall.keeper.clone();
        Box::new(move |stream| {
            stream.set_read_timeout(Some(READER_PATIENCE))?;
            let outcome = match read_networks(stream) {
                Ok(networks) => (keeper.call(|keeper| change(keeper, networks)))
                    .unwrap_or_else(|| Err("usnetd is stopping; see its log".into())),
                Err(error) => Err(format!("the list has not come whole: {error}")),
            };
            tell(outcome)(stream)
        })
    }

    fn open_ports(
        &mut self,
        rules: &[PortRule],
        period: Option<Duration>,
        author: &Author,
    ) -> Outcome {
        let until =
            period.map(|period| Instant::now().checked_add(period).ok_or("that is too long"));
        let (until, mut ports) = (until.transpose()?, self.firewall.ports.clone());
        rules
            .iter()
            .for_each(|&rule| ports.open(rule, until, author.uid));
        let what = format!("{}{}", names(rules), for_period(period));
        self.set_kernel_ports(ports).map_err(|error| {
            format!("cannot open {what}: {error}; `usnetd status` shows who has which port")
        })?;
        log::info!(target: AUDIT, "{author} opened {what}");
        let configured = self.firewall.ports.configured.iter();
        let wider = configured.filter(|open| rules.iter().any(|rule| rule.overlap(open).is_some()));
        Ok(Receipt {
            done: format!("Opened {what}"),
            warnings: Vec::from_iter(
                wider.map(|it| format!("`kernel-port` has {it} open as well")),
            ),
        })
    }

    fn close_ports(&mut self, rules: &[PortRule], author: &Author) -> Outcome {
        let is_affected = |open: &PortRule| rules.iter().any(|rule| ports::affects(rule, open));
        let (what, mut ports) = (names(rules), self.firewall.ports.clone());
        let was_open = ports.all().any(|open| is_affected(&open));
        let configured = ports.configured.iter().filter(|open| is_affected(open));
        let mut warnings = Vec::from_iter(configured.map(|it| {
            format!("{it} is in `kernel-port`, so a reload or a restart opens it again")
        }));
        rules.iter().for_each(|rule| ports.close(rule));
        let left = ports
            .all()
            .filter(|open| rules.iter().any(|it| it.overlap(open).is_some()));
        warnings.extend(left.map(|rule| format!("{rule} is still open")));
        warnings.extend(self.services_on(rules).map(|service| {
            format!(
                "the service {service} still listens; stop it, or keep peers out with a [[filter]]"
            )
        }));
        if !was_open {
            let done = format!("The kernel had no opening of {what}");
            return Ok(Receipt { done, warnings });
        }
        (self.set_kernel_ports(ports)).map_err(|error| format!("cannot close {what}: {error}"))?;
        log::info!(target: AUDIT, "{author} closed {what}");
        let done = format!("Closed {what}");
        Ok(Receipt { done, warnings })
    }

    /// The services that listen on any port of `rules`.
    fn services_on(&self, rules: &[PortRule]) -> impl Iterator<Item = String> {
        let is_among = |held: &Rule| {
            !held.replies_only && rules.iter().any(|it| it.covers(held.protocol, held.port))
        };
        (self.services.iter())
            .filter(move |(_, service)| service.rules.keys().any(is_among))
            .map(|(id, service)| label(&service.name, id.0))
    }
}

fn parse(ports: &[String]) -> Result<Vec<PortRule>, Refusal> {
    let rules: Result<_, BadValue> = ports.iter().map(|text| text.parse()).collect();
    rules.map_err(|error| Refusal::new(Code::Invalid, error.to_string()))
}

fn read_networks(stream: impl Read) -> io::Result<Vec<IpNet>> {
    let mut bytes = Vec::new();
    (stream.take((MAX_BANS * MAX_NETWORK_LEN) as u64)).read_to_end(&mut bytes)?;
    Ok(serde_json::from_slice(&bytes)?)
}

fn tell(outcome: Outcome) -> Writer {
    as_report(move |out| Ok(serde_json::to_writer(out, &outcome)?))
}

fn names(rules: &[PortRule]) -> String {
    Vec::from_iter(rules.iter().map(PortRule::to_string)).join(", ")
}
