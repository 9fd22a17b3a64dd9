//! `PROTOCOL[:PORT][:REMOTE_CIDR[:REMOTE_PORT]]`.

use std::fmt;
use std::str::FromStr;

use ipnet::IpNet;
use usnet_packet::protocol::{DESTINATION_OPTIONS, FRAGMENT, HOP_BY_HOP, IGMP, ROUTING};

use super::file::deserialize_from_str;
use super::values::{BadValue, Prefix, choose, number};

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

/// A port, or a whole protocol that has none, and optionally who may reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PortRule {
    pub(crate) protocol: u8,
    /// Present exactly for TCP and UDP.
    pub(crate) port: Option<u16>,
    pub(crate) remote: Option<IpNet>,
    pub(crate) remote_port: Option<u16>,
}

impl FromStr for PortRule {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let port = |text| number("a port", text, 1..=u16::MAX);
        let (name, rest) = split(text.trim());
        let protocol = match name.trim().strip_prefix("proto").map(str::parse) {
            Some(Ok(HOP_BY_HOP | IGMP | ROUTING | FRAGMENT | DESTINATION_OPTIONS)) => {
                return Err(BadValue(format!(
                    "{name} is IGMP or an IPv6 extension header, which the switch handles; leave it out"
                )));
            }
            Some(Ok(number)) => number,
            _ if name.starts_with(|c: char| c.is_ascii_digit()) => {
                return Err(BadValue(format!(
                    "{text:?} must start with its protocol, as in tcp:22"
                )));
            }
            _ => choose("protocol", name, &PROTOCOLS)?,
        };
        let mut rule = Self {
            protocol,
            port: None,
            remote: None,
            remote_port: None,
        };
        let remote = match (protocol, rest.map(split)) {
            (TCP | UDP, None) => {
                return Err(BadValue(format!("{name} needs a port, as in {name}:22")));
            }
            (TCP | UDP, Some((local, remote))) => {
                rule.port = Some(port(local)?);
                remote
            }
            (_, Some((local, None))) if port(local).is_ok() => {
                return Err(BadValue(format!(
                    "{name} is matched as a whole; leave out the port"
                )));
            }
            _ => rest,
        };
        let Some(remote) = remote else {
            return Ok(rule);
        };
        // A colon starts a remote port only where it cannot be part of an IPv6 address.
        let network = match remote.rsplit_once(':') {
            Some((network, last))
                if rule.port.is_some()
                    && (network.ends_with(']') || network.contains(['/', '.'])) =>
            {
                rule.remote_port = Some(port(last)?);
                network
            }
            _ => remote,
        };
        rule.remote = Some(network.parse::<Prefix>()?.0);
        Ok(rule)
    }
}

fn split(text: &str) -> (&str, Option<&str>) {
    text.split_once(':')
        .map_or((text, None), |(head, tail)| (head, Some(tail)))
}

pub(crate) fn protocol_name(protocol: u8) -> String {
    let known = PROTOCOLS.iter().find(|&&(_, number)| number == protocol);
    known.map_or_else(|| format!("proto{protocol}"), |&(name, _)| name.into())
}

impl fmt::Display for PortRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&protocol_name(self.protocol))?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))?;
        self.remote
            .map_or(Ok(()), |remote| write!(f, ":{remote}"))?;
        self.remote_port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

deserialize_from_str!(PortRule);
