//! HAProxy's PROXY protocol, which tells a server who its client is.

use std::net::{IpAddr, SocketAddr};

const SIGNATURE: &[u8; 12] = b"\r\n\r\n\0\r\nQUIT\n";
const VERSION_2_PROXY: u8 = 0x21;
const TCP_OVER_IPV4: u8 = 0x11;
const TCP_OVER_IPV6: u8 = 0x21;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Version {
    /// A line of text
    #[value(alias = "1")]
    V1,
    /// Binary
    #[value(alias = "2")]
    V2,
}

impl Version {
    /// The header of a connection from `client` to `server`.
    pub(crate) fn header(self, client: SocketAddr, server: SocketAddr) -> Vec<u8> {
        let [from, to] = [client, server].map(|end| end.ip().to_canonical());
        let (from_port, to_port) = (client.port(), server.port());
        match self {
            Self::V1 => {
                let family = if from.is_ipv4() { 4 } else { 6 };
                format!("PROXY TCP{family} {from} {to} {from_port} {to_port}\r\n").into_bytes()
            }
            Self::V2 => {
                let (family, len) = match from {
                    IpAddr::V4(_) => (TCP_OVER_IPV4, 12),
                    IpAddr::V6(_) => (TCP_OVER_IPV6, 36),
                };
                let mut header = [&SIGNATURE[..], &[VERSION_2_PROXY, family, 0, len]].concat();
                for address in [from, to] {
                    match address {
                        IpAddr::V4(address) => header.extend(address.octets()),
                        IpAddr::V6(address) => header.extend(address.octets()),
                    }
                }
                header.extend([from_port, to_port].map(u16::to_be_bytes).as_flattened());
                header
            }
        }
    }
}
