//! `tcp:PORTS[:PEER_CIDR]`: listening ports whose connections stay out of the shield.

use std::fmt;
use std::str::FromStr;

use ipnet::IpNet;
use usnet_packet::protocol::TCP;

use super::file::deserialize_from_str;
use super::values::BadValue;
use super::{PortRange, PortRule};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Exemption {
    pub(crate) ports: PortRange,
    pub(crate) peers: Option<IpNet>,
}

impl FromStr for Exemption {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        // The shield carries nothing but TCP, so a number alone is not ambiguous here.
        let is_bare = |c: char| c.is_ascii_digit() || c.is_whitespace() || c == '-';
        let rule: PortRule = match text.chars().all(is_bare) {
            true => format!("tcp:{text}").parse()?,
            false => text.parse()?,
        };
        match (rule.protocol, rule.ports, rule.remote_port) {
            (TCP, Some(ports), None) => Ok(Self {
                ports,
                peers: rule.remote,
            }),
            (TCP, _, Some(port)) => Err(BadValue(format!(
                "a peer chooses the port that it connects from; leave out :{port}"
            ))),
            _ => Err(BadValue(format!(
                "the shield carries only TCP, so {rule} needs no exception; name a port as in tcp:179"
            ))),
        }
    }
}

impl fmt::Display for Exemption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tcp:{}", self.ports)?;
        self.peers.map_or(Ok(()), |peers| write!(f, ":{peers}"))
    }
}

deserialize_from_str!(Exemption);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_a_tcp_port_and_perhaps_its_peers() {
        let read = |text: &str| text.parse::<Exemption>().map(|it| it.to_string());
        for text in ["tcp:179", "179/TCP", " 179 "] {
            assert_eq!(read(text).unwrap(), "tcp:179");
        }
        let full = "tcp:179-180:192.0.2.0/24";
        assert_eq!(read(full).unwrap(), full);
        for (text, hint) in [
            ("udp:53", "only TCP"),
            ("gre", "only TCP"),
            ("tcp:22:192.0.2.2:179", "leave out :179"),
        ] {
            assert!(read(text).unwrap_err().0.contains(hint), "{text}");
        }
    }
}
