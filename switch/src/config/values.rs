//! Single values, read by the same code from a flag and from the file.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use usnet_vfio::PciAddress;

use super::file::deserialize_from_str;

/// A value is not what its setting takes. The text says why, and what would do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct BadValue(pub(crate) String);

/// Asks after the choice that `word` most resembles, or else lists them all.
pub(super) fn suggest(word: &str, choices: &[&str]) -> String {
    let word = word.to_lowercase();
    let likeness = |choice: &str| strsim::jaro_winkler(&word, choice);
    match choices
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
    {
        Some(nearest) if likeness(nearest) > 0.7 => format!("did you mean `{nearest}`?"),
        _ => format!("expected one of {}", choices.join(", ")),
    }
}

/// Looks `word` up among `choices`, in any letter case.
pub(crate) fn choose<T: Copy>(
    what: &str,
    word: &str,
    choices: &[(&str, T)],
) -> Result<T, BadValue> {
    let word = word.trim();
    let found = choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(word));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<&str> = choices.iter().map(|&(name, _)| name).collect();
        BadValue(format!(
            "unknown {what} {word:?}; {}",
            suggest(word, &names)
        ))
    })
}

pub(super) fn number<T>(what: &str, text: &str, range: RangeInclusive<T>) -> Result<T, BadValue>
where
    T: FromStr + PartialOrd + fmt::Display,
{
    let value = text
        .trim()
        .parse()
        .ok()
        .filter(|value| range.contains(value));
    let (least, most) = range.into_inner();
    value.ok_or_else(|| {
        BadValue(format!(
            "{what} is a number from {least} to {most}, not {text:?}"
        ))
    })
}

/// The port that leads to the wire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Nic {
    /// A card bound to vfio-pci.
    Pci(PciAddress),
    /// The software card, whose cable is a new TAP interface of this name.
    Model(String),
    /// Such a cable, with no card or driver.
    Tap(String),
    /// A kernel-driven interface.
    Macvtap(String),
}

impl Nic {
    /// The interface that this names, if any.
    pub(crate) fn interface(&self) -> Option<&str> {
        match self {
            Self::Pci(_) => None,
            Self::Model(name) | Self::Tap(name) | Self::Macvtap(name) => Some(name),
        }
    }
}

impl FromStr for Nic {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        type Kind = fn(String) -> Nic;
        const KINDS: [(&str, Kind); 3] = [
            ("model", Nic::Model),
            ("tap", Nic::Tap),
            ("macvtap", Nic::Macvtap),
        ];
        if let Ok(address) = text.parse() {
            return Ok(Self::Pci(address));
        }
        match text.split_once(':') {
            Some((kind, name)) if !kind.contains(|c: char| c.is_ascii_digit()) => {
                Ok(choose("kind of card", kind, &KINDS)?(
                    name.parse::<Interface>()?.0,
                ))
            }
            _ => Err(BadValue(format!(
                "{text:?} is not a PCI address such as 0000:03:00.0, model:NAME, tap:NAME or \
                 macvtap:IFACE; `usnetd doctor` lists the cards"
            ))),
        }
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pci(address) => address.fmt(f),
            Self::Model(name) => write!(f, "model:{name}"),
            Self::Tap(name) => write!(f, "tap:{name}"),
            Self::Macvtap(name) => write!(f, "macvtap:{name}"),
        }
    }
}

/// What a packet for a closed port gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Closed {
    /// A reset or an ICMP error, at a limited rate.
    #[default]
    Reject,
    /// Nothing.
    Drop,
}

impl FromStr for Closed {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        choose(
            "answer",
            text,
            &[("reject", Self::Reject), ("drop", Self::Drop)],
        )
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Interface(pub(super) String);

impl FromStr for Interface {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        usnet_tapdev::check_name(text.trim()).map_err(|error| BadValue(error.to_string()))?;
        Ok(Self(text.trim().into()))
    }
}

/// An address that one host on a link can have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Unicast(pub(super) IpAddr);

impl FromStr for Unicast {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let ip = text.trim().parse().map(|ip: IpAddr| ip.to_canonical());
        let ip = ip.map_err(|_| {
            BadValue(format!(
                "{text:?} is not an IP address such as 192.0.2.1 or 2001:db8::1"
            ))
        })?;
        if ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() || ip == Ipv4Addr::BROADCAST
        {
            return Err(BadValue(format!(
                "{ip} is not an address that a host on a link can have"
            )));
        }
        Ok(Self(ip))
    }
}

/// A host's address, with its network's prefix length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Cidr(pub(super) IpNet);

impl FromStr for Cidr {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let (ip, prefix) = text.split_once('/').unwrap_or((text, ""));
        let Unicast(ip) = ip.parse()?;
        let (usual, longest) = if ip.is_ipv4() { (24, 32) } else { (64, 128) };
        if prefix.is_empty() {
            return Err(BadValue(format!(
                "{ip} lacks its prefix length, as in {ip}/{usual}"
            )));
        }
        let net = IpNet::new_assert(ip, number("a prefix length", prefix, 1..=longest)?);
        if ip.is_ipv4() && net.prefix_len() < 31 && [net.network(), net.broadcast()].contains(&ip) {
            return Err(BadValue(format!(
                "{net} names a whole network; give this host's address in it"
            )));
        }
        Ok(Self(net))
    }
}

/// Where to listen. As in Prometheus's own flags, `:9586` is on every address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ListenAddress(pub(super) SocketAddr);

impl FromStr for ListenAddress {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let bad = || {
            BadValue(format!(
                "{text:?} is not an address and a port, such as 127.0.0.1:9586 or [::]:9586"
            ))
        };
        let (host, port) = text.rsplit_once(':').ok_or_else(bad)?;
        let host = match host.trim() {
            "" | "*" => "[::]",
            host if host.eq_ignore_ascii_case("localhost") => "127.0.0.1",
            host => host,
        };
        let address: SocketAddr = format!("{host}:0").parse().map_err(|_| bad())?;
        let port = number("a port", port, 1..=u16::MAX)?;
        Ok(Self((address.ip().to_canonical(), port).into()))
    }
}

/// A network, or a single address. One of IPv4 that is mapped into IPv6 counts as IPv4.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Prefix(pub(crate) IpNet);

impl FromStr for Prefix {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let bare = |part| str::trim_matches(part, |c: char| c.is_whitespace() || "[]".contains(c));
        let net = match text.split_once('/') {
            Some((ip, length)) => format!("{}/{}", bare(ip), bare(length)).parse().ok(),
            None => bare(text).parse::<IpAddr>().ok().map(IpNet::from),
        };
        let net: IpNet = net.ok_or_else(|| {
            BadValue(match text.trim().parse::<SocketAddr>() {
                Ok(end) => format!("leave out the port, and give {}", end.ip()),
                Err(_) => format!("{text:?} is not an address or a network such as 192.0.2.0/24"),
            })
        })?;
        Ok(Self(match (net.trunc(), net.network().to_canonical()) {
            (IpNet::V6(net), ip @ IpAddr::V4(_)) => IpNet::new_assert(ip, net.prefix_len() - 96),
            (net, _) => net,
        }))
    }
}

/// A length of time, such as `90s`, `10m`, `1h 30m` or `7 days`. A bare number counts seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Period(pub(crate) Duration);

impl Period {
    const LONGEST: Duration = Duration::from_secs(100 * 31_557_600);
}

impl FromStr for Period {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        // In lower case, or `10M` would be ten months.
        let text = text.trim().to_lowercase();
        let seconds = text.parse().map(Duration::from_secs);
        match seconds.or_else(|_| humantime::parse_duration(&text)) {
            Ok(period) if !period.is_zero() && period <= Self::LONGEST => Ok(Self(period)),
            Ok(_) => Err(BadValue(
                "a duration is more than nothing, and at most 100 years".into(),
            )),
            Err(_) => Err(BadValue(format!(
                "{text:?} is not a duration such as 90s, 10m, 2h or 7d"
            ))),
        }
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

macro_rules! bounded {
    ($($name:ident($type:ty): $what:literal, $range:expr;)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(super) struct $name(pub(super) $type);

        impl FromStr for $name {
            type Err = BadValue;

            fn from_str(text: &str) -> Result<Self, BadValue> {
                number($what, text, $range).map(Self)
            }
        }

        deserialize_from_str!($name);
    )*};
}

bounded! {
    Mtu(u32): "the MTU", 576..=9000;
    // The card spreads packets over at most 16 queues.
    Workers(usize): "the count of workers", 1..=16;
    Cpu(usize): "a CPU", 0..=1023;
    Rate(u32): "`new-per-second`", 1..=1_000_000;
    Limit(usize): "a quota", 0..=100_000_000;
}

deserialize_from_str!(Nic, ListenAddress, Closed, Interface, Unicast, Cidr, Prefix);
