//! TCP and UDP ports by number, by range and by the name of their service.

use std::fmt;
use std::ops::RangeInclusive;

use super::values::{BadValue, number};

/// Read directly, like `/etc/passwd`, so that the sandbox need not allow the C library's look-up.
const SERVICES: &str = "/etc/services";

/// One port, or several in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PortRange {
    pub(crate) first: u16,
    pub(crate) last: u16,
}

impl PortRange {
    /// Reads `22`, `60000-61000` or `ssh`, the last as a service of `protocol`.
    pub(super) fn parse(protocol: &str, text: &str) -> Result<Self, BadValue> {
        let text = text.trim();
        if text.contains(|c: char| c.is_ascii_alphabetic()) {
            let mut known = services_named(text).into_iter();
            let found = known.find(|(_, its_protocol)| its_protocol == protocol);
            return found.map(|(port, _)| port.into()).ok_or_else(|| {
                BadValue(format!(
                    "{SERVICES} has no {protocol} service {text:?}; give the port's number"
                ))
            });
        }
        // nftables writes a hyphen, a word processor makes a dash of it, and ufw writes a colon.
        let (first, last) = text.split_once(['-', '–', ':']).unwrap_or((text, text));
        let (first, last) = (port(first)?, port(last)?);
        if first > last {
            return Err(BadValue(format!(
                "a range starts with its lowest port, as in {last}-{first}"
            )));
        }
        Ok(Self { first, last })
    }

    pub(crate) fn all(self) -> RangeInclusive<u16> {
        self.first..=self.last
    }

    /// The ports below `other`, and those above it.
    pub(crate) fn without(self, other: Self) -> impl Iterator<Item = Self> {
        let below = (other.first.checked_sub(1)).map(|last| Self { first: 0, last });
        let above = (other.last.checked_add(1)).map(|first| Self {
            first,
            last: u16::MAX,
        });
        (below.into_iter().chain(above)).filter_map(move |rest| self.overlap(rest))
    }

    /// The ports that are in both.
    pub(crate) fn overlap(self, other: Self) -> Option<Self> {
        let (first, last) = (self.first.max(other.first), self.last.min(other.last));
        (first <= last).then_some(Self { first, last })
    }
}

impl From<u16> for PortRange {
    fn from(port: u16) -> Self {
        Self {
            first: port,
            last: port,
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.first == self.last {
            true => write!(f, "{}", self.first),
            false => write!(f, "{}-{}", self.first, self.last),
        }
    }
}

pub(super) fn port(text: &str) -> Result<u16, BadValue> {
    number("a port", text, 1..=u16::MAX)
}

/// The port and protocol of each service that has `name` as its name or an alias.
pub(super) fn services_named(name: &str) -> Vec<(u16, String)> {
    let bytes = std::fs::read(SERVICES).unwrap_or_default();
    let table = String::from_utf8_lossy(&bytes);
    let services = table.lines().filter_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        let (official, (port, protocol)) = (words.next()?, words.next()?.split_once('/')?);
        let mut names = words.chain([official]);
        names.find(|known| known.eq_ignore_ascii_case(name))?;
        Some((port.parse().ok()?, protocol.to_owned()))
    });
    services.collect()
}
