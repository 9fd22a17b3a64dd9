//! `usnetd route`.

use std::io::{self, Write};
use std::net::IpAddr;
use std::str::FromStr;

use usnet_channel::control::routing::RouteQuery;
use usnet_packet::protocol::{TCP, UDP};

use super::Format;
use super::report::Query;
use crate::cli::printable;
use crate::config::User;
use crate::routing::report::{Report, Verdict};
use crate::worker::Ports;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The destination; a link-local one may name its interface, as in fe80::1%usnet0
    #[arg(value_name = "ADDRESS")]
    destination: Destination,
    /// The address that the socket is bound to [default: the route's choice]
    #[arg(long, visible_alias = "source", value_name = "IP")]
    from: Option<IpAddr>,
    /// The service's user [default: yours]
    #[arg(long, value_name = "NAME")]
    user: Option<User>,
    /// The socket's protocol [default: the one that a port names, or tcp]
    #[arg(long, value_enum, ignore_case = true)]
    protocol: Option<Protocol>,
    /// The destination's port, such as 443, https or udp:53
    #[arg(long, visible_alias = "dport", value_parser = parse_port)]
    port: Option<Ports>,
    /// The socket's own port
    #[arg(long, visible_alias = "sport", value_name = "PORT", value_parser = parse_port)]
    source_port: Option<Ports>,
    /// The socket's type of service or traffic class, such as 16 or 0x10
    #[arg(long, value_name = "BYTE", value_parser = parse_byte)]
    tos: Option<u8>,
    #[command(flatten)]
    pub(super) format: Format,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Protocol {
    Tcp,
    Udp,
}

#[derive(Clone, Copy, Debug)]
struct Destination {
    address: IpAddr,
    interface: u32,
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_start_matches('[').trim_end_matches(']');
        let (address, zone) = text.split_once('%').unwrap_or((text, "0"));
        let address: IpAddr = (address.parse())
            .map_err(|_| "give one IP address, such as 192.0.2.1, and any port with --port")?;
        let interface = (zone
            .parse()
            .or_else(|_| nix::net::if_::if_nametoindex(zone)))
        .map_err(|_| format!("there is no interface {zone:?}; `ip link` lists them"))?;
        Ok(Self {
            address: address.to_canonical(),
            interface,
        })
    }
}

fn parse_port(text: &str) -> Result<Ports, String> {
    match text.parse::<Ports>().map_err(|error| error.to_string())? {
        port if port.first == port.last => Ok(port),
        _ => Err("a packet has one port, so give no range".into()),
    }
}

fn parse_byte(text: &str) -> Result<u8, std::num::ParseIntError> {
    match text.trim().to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u8::from_str_radix(digits, 16),
        None => text.trim().parse(),
    }
}

impl Arguments {
    pub(super) fn query(&self) -> Query {
        let ports = [self.source_port, self.port];
        let protocol = match self.protocol {
            Some(Protocol::Tcp) => TCP,
            Some(Protocol::Udp) => UDP,
            None => (ports.iter().find_map(|&port| port?.protocol)).unwrap_or(TCP),
        };
        let mut packet = RouteQuery::new(self.destination.address, protocol);
        packet.interface = self.destination.interface;
        packet.source = self.from.map(|source| source.to_canonical());
        packet.ports = ports.map(|port| port.map_or(0, |port| port.first));
        packet.traffic_class = self.tos.unwrap_or_default();
        let user = self.user.map(|User(uid)| uid);
        Query::Route { packet, user }
    }
}

pub(super) fn describe(report: &Report, out: &mut impl Write) -> io::Result<()> {
    let interface = printable(report.interface.as_deref().unwrap_or_default());
    let verdict = match report.verdict {
        Verdict::Link => format!("leaves by {interface}"),
        Verdict::Local => "stays on this host".into(),
        Verdict::OtherInterface | Verdict::Refused => "is refused".into(),
    };
    let Report {
        destination, uid, ..
    } = report;
    writeln!(out, "A packet of user {uid} to {destination} {verdict}.")?;
    if let (Some(source), Some(hop), Some(mtu)) = (report.source, report.next_hop, report.mtu) {
        let mac = report.mac.as_deref().unwrap_or("not looked up yet");
        writeln!(out, "  Source    {source}")?;
        writeln!(out, "  Next hop  {hop} ({mac})")?;
        writeln!(out, "  MTU       {mtu}")?;
    }
    writeln!(out, "  Reason    {}", printable(&report.reason))
}
