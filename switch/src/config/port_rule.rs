//! `PROTOCOL[:PORTS][:REMOTE_CIDR[:REMOTE_PORT]]`, and the other ways in which operators write it.

use std::fmt;
use std::str::FromStr;

use ipnet::IpNet;
use usnet_packet::protocol::{DESTINATION_OPTIONS, FRAGMENT, HOP_BY_HOP, IGMP, ROUTING};

use super::file::deserialize_from_str;
use super::port_range::{PortRange, port, services_named};
use super::values::{BadValue, Prefix, choose};

const TCP: u8 = 6;
const UDP: u8 = 17;
const PROTOCOLS: [(&str, u8); 11] = [
    ("tcp", TCP),
    ("udp", UDP),
    ("icmp", 1),
    ("icmpv6", 58),
    ("ipip", 4),
    ("gre", 47),
    ("esp", 50),
    ("ah", 51),
    ("ospf", 89),
    ("vrrp", 112),
    ("sctp", 132),
];

/// Ports, or a whole protocol that has none, and optionally who may reach them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PortRule {
    pub(crate) protocol: u8,
    /// Present exactly for TCP and UDP.
    pub(crate) ports: Option<PortRange>,
    pub(crate) remote: Option<IpNet>,
    pub(crate) remote_port: Option<u16>,
}

impl PortRule {
    /// Whether it takes in a local port, or with `None` a whole protocol.
    pub(crate) fn covers(&self, protocol: u8, port: Option<u16>) -> bool {
        self.protocol == protocol
            && match (self.ports, port) {
                (Some(ports), Some(port)) => ports.all().contains(&port),
                (ports, port) => ports.is_none() && port.is_none(),
            }
    }

    /// The local ports, or the protocol, that both take in, whatever remotes they name.
    pub(crate) fn overlap(&self, other: &Self) -> Option<Self> {
        let ports = match self.ports.zip(other.ports) {
            Some((ours, theirs)) => Some(ours.overlap(theirs)?),
            None => None,
        };
        (self.protocol == other.protocol).then_some(Self::local(self.protocol, ports))
    }

    fn local(protocol: u8, ports: Option<PortRange>) -> Self {
        Self {
            protocol,
            ports,
            remote: None,
            remote_port: None,
        }
    }

    fn with_remote(mut self, remote: &str) -> Result<Self, BadValue> {
        if let Ok(number) = port(remote) {
            return Err(BadValue(match self.ports {
                Some(ports) => format!("a range takes a hyphen, as in {}-{number}", ports.first),
                None => format!("{self} is matched as a whole; leave out the port"),
            }));
        }
        // A colon starts a remote port only where it cannot be part of an IPv6 address.
        let network = match remote.rsplit_once(':') {
            Some((network, last)) if self.ports.is_some() && network.contains([']', '/', '.']) => {
                self.remote_port = Some(port(last)?);
                network
            }
            _ => remote,
        };
        self.remote = Some(network.parse::<Prefix>()?.0);
        Ok(self)
    }
}

impl FromStr for PortRule {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let text = text.trim();
        if text.contains(',') {
            return Err(BadValue(format!(
                "{text:?} is a list; give each port or range by itself"
            )));
        }
        // As /etc/services, Docker and firewalld write it: 9000/tcp.
        if let Some((ports, rest)) = text.split_once('/')
            && let (name, remote) = split(rest)
            && let Ok(protocol @ (TCP | UDP)) = choose("protocol", name, &PROTOCOLS)
        {
            return with_ports(protocol, ports, remote);
        }
        let (name, rest) = text.split_at(text.find([':', '/', ' ']).unwrap_or(text.len()));
        let rest = Some(rest.trim()).filter(|rest| !rest.is_empty());
        let rest = rest.map(|rest| rest.strip_prefix([':', '/']).unwrap_or(rest));
        let protocol = match parse_protocol(name) {
            Ok(protocol) => protocol,
            Err(_) if name.starts_with(|c: char| c.is_ascii_digit()) => {
                return Err(BadValue(format!(
                    "{text:?} must name its protocol, as in tcp:22 or 22/tcp"
                )));
            }
            Err(error) => return by_service_alone(name, rest).unwrap_or(Err(error)),
        };
        match (protocol, rest) {
            (TCP | UDP, None) => Err(BadValue(format!("{name} needs a port, as in {name}:22"))),
            (TCP | UDP, Some(rest)) => {
                let (ports, remote) = split(rest);
                with_ports(protocol, ports, remote)
            }
            (_, None) => Ok(Self::local(protocol, None)),
            (_, Some(remote)) => Self::local(protocol, None).with_remote(remote),
        }
    }
}

fn with_ports(protocol: u8, ports: &str, remote: Option<&str>) -> Result<PortRule, BadValue> {
    let ports = PortRange::parse(&protocol_name(protocol), ports)?;
    let rule = PortRule::local(protocol, Some(ports));
    remote.map_or(Ok(rule), |remote| rule.with_remote(remote))
}

/// Reads `ssh` as `tcp:22`. `None` if no TCP or UDP service has that name.
fn by_service_alone(name: &str, remote: Option<&str>) -> Option<Result<PortRule, BadValue>> {
    let services = services_named(name);
    let is_offered = |protocol: &u8| services.iter().any(|it| it.1 == protocol_name(*protocol));
    match Vec::from_iter([TCP, UDP].into_iter().filter(is_offered))[..] {
        [] => None,
        [protocol] => Some(with_ports(protocol, name, remote)),
        _ => Some(Err(BadValue(format!(
            "{name} runs over both TCP and UDP; write tcp:{name}, udp:{name} or both"
        )))),
    }
}

pub(crate) fn parse_protocol(name: &str) -> Result<u8, BadValue> {
    match name.to_lowercase().strip_prefix("proto").map(str::parse) {
        Some(Ok(HOP_BY_HOP | IGMP | ROUTING | FRAGMENT | DESTINATION_OPTIONS)) => {
            Err(BadValue(format!(
                "{name} is IGMP or an IPv6 extension header, which the switch handles; leave it out"
            )))
        }
        Some(Ok(number)) => Ok(number),
        _ => choose("protocol", name, &PROTOCOLS),
    }
}

fn split(text: &str) -> (&str, Option<&str>) {
    text.split_once(':')
        .map_or((text, None), |(head, tail)| (head, Some(tail.trim())))
}

pub(crate) fn protocol_name(protocol: u8) -> String {
    let known = PROTOCOLS.iter().find(|&&(_, number)| number == protocol);
    known.map_or_else(|| format!("proto{protocol}"), |&(name, _)| name.into())
}

impl fmt::Display for PortRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&protocol_name(self.protocol))?;
        self.ports.map_or(Ok(()), |ports| write!(f, ":{ports}"))?;
        self.remote
            .map_or(Ok(()), |remote| write!(f, ":{remote}"))?;
        self.remote_port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

/// A [`PortRule`] of TCP or UDP that names no remote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LocalPorts {
    pub(crate) protocol: u8,
    pub(crate) ports: PortRange,
}

impl FromStr for LocalPorts {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let rule: PortRule = text.parse()?;
        match (rule.protocol, rule.ports, rule.remote) {
            (protocol, Some(ports), None) => Ok(Self { protocol, ports }),
            (_, None, _) => Err(BadValue(format!(
                "{rule} has no ports; give those of TCP or UDP, as in tcp:443"
            ))),
            (_, _, Some(remote)) => Err(BadValue(format!(
                "only a port is taken here; leave out {remote}"
            ))),
        }
    }
}

impl fmt::Display for LocalPorts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        PortRule::local(self.protocol, Some(self.ports)).fmt(f)
    }
}

deserialize_from_str!(PortRule, LocalPorts);
