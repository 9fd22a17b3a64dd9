//! The answer to `usnetd route`: where one packet would go, and why.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use usnet_channel::control::routing::{Decision, Hop, RouteQuery};
use usnet_packet::protocol::TCP;

use super::{Finding, Router};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    Link,
    Local,
    OtherInterface,
    Refused,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) destination: IpAddr,
    pub(crate) uid: u32,
    pub(crate) verdict: Verdict,
    pub(crate) reason: String,
    pub(crate) interface: Option<String>,
    pub(crate) source: Option<IpAddr>,
    pub(crate) next_hop: Option<IpAddr>,
    pub(crate) mac: Option<String>,
    pub(crate) mtu: Option<u16>,
    pub(crate) route: Option<IpNet>,
    pub(crate) table: Option<u32>,
    /// The number of Linux's error, if it is refused.
    pub(crate) errno: Option<i32>,
}

impl Router {
    pub(crate) fn report(&mut self, mut query: RouteQuery, uid: u32) -> Report {
        self.catch_up();
        if matches!(query.destination, IpAddr::V6(it) if it.is_unicast_link_local()) {
            let first = self.links.first().filter(|_| query.interface == 0);
            query.interface = first.map_or(query.interface, |link| link.index);
        }
        let mut finding = self.find(&query, uid);
        // A connection over IPv4 is routed once more, with the source that it was given.
        if let (Decision::Link(hop), TCP, None) = (finding.decision, query.protocol, query.source)
            && query.destination.is_ipv4()
        {
            query.source = hop.source;
            finding = self.find(&query, uid);
        }
        let index = finding.chosen.map(|chosen| chosen.interface);
        let mut links = self.netlink.links().unwrap_or_default().into_iter();
        let interface = links.find(|it| Some(it.index) == index).map(|it| it.name);
        let mut report = Report {
            destination: query.destination,
            uid,
            verdict: Verdict::OtherInterface,
            reason: self.reason(&finding, interface.as_deref().unwrap_or("an interface")),
            interface,
            source: query.source.or(finding.chosen.and_then(|it| it.source)),
            next_hop: None,
            mac: None,
            mtu: None,
            route: finding.route.map(|route| route.destination),
            table: finding.route.map(|route| route.table),
            errno: None,
        };
        match finding.decision {
            Decision::Link(hop) => self.describe(hop, &mut report),
            Decision::Local => report.verdict = Verdict::Local,
            Decision::Refused(errno) => {
                report.verdict = Verdict::Refused;
                report.errno = Some(errno);
            }
            _ => {}
        }
        report
    }

    fn describe(&mut self, hop: Hop, report: &mut Report) {
        let link = &self.links[usize::from(hop.link)];
        let next_hop = hop.gateway.unwrap_or(report.destination);
        let entry = self.netlink.neighbour(link.index, next_hop);
        let mac = entry.unwrap_or_default().mac;
        report.verdict = Verdict::Link;
        report.source = hop.source;
        report.next_hop = Some(next_hop);
        report.mac = mac.map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":"));
        report.mtu = Some(hop.mtu.map_or(link.mtu, |mtu| mtu.min(link.mtu)));
    }

    fn reason(&self, finding: &Finding, interface: &str) -> String {
        let route = finding.route.map_or("the kernel's route".into(), |route| {
            let table = match route.table {
                253 => "default".into(),
                254 => "main".into(),
                255 => "local".into(),
                number => number.to_string(),
            };
            let share = match route.is_multipath {
                true => ", by one of its next hops,",
                false => "",
            };
            format!("the route to {} in table {table}{share}", route.destination)
        });
        match finding.decision {
            Decision::Link(_) => format!("{route} leads to {interface}"),
            Decision::Local => format!("{route} says that the address is this host's"),
            Decision::Refused(errno) => {
                let cause = match errno {
                    libc::ENETUNREACH => {
                        "no route matches, a rule says `unreachable`, or the source is not this host's"
                    }
                    libc::EHOSTUNREACH => "a route says `unreachable`",
                    libc::EACCES => "a route or rule says `prohibit`",
                    libc::EINVAL => {
                        "a route or rule says `blackhole`, or the source cannot be used"
                    }
                    libc::EPERM => "an IPsec policy blocks it",
                    libc::EADDRNOTAVAIL => "there is no source address for it",
                    _ => "the kernel refuses it",
                };
                format!("{cause}: {}", io::Error::from_raw_os_error(errno))
            }
            _ => {
                let chosen = finding.chosen.unwrap_or_default();
                let is_ours = self.links.iter().any(|it| it.index == chosen.interface);
                let way = match (chosen.is_encapsulated, is_ours) {
                    (true, _) => "puts it in a tunnel".into(),
                    (false, true) => {
                        format!("leads to {interface}, but an IPsec policy protects it")
                    }
                    (false, false) => format!("leads to {interface}, which usnetd does not serve"),
                };
                format!(
                    "{route} {way}; only with USNET_OTHER_INTERFACES=kernel does a service reach it"
                )
            }
        }
    }
}
