//! Host names.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::{fs, io};

use crate::error::Error;

const HOSTS_FILE: &str = "/etc/hosts";

/// The addresses of a host. Every name that the library is given comes through here.
pub(crate) fn resolve(name: &str) -> io::Result<Vec<IpAddr>> {
    let hosts = fs::read(HOSTS_FILE).unwrap_or_default();
    let mut addresses = in_hosts_file(&String::from_utf8_lossy(&hosts), name);
    if addresses.is_empty() && is_localhost(name) {
        addresses = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    }
    #[cfg(feature = "dns")]
    if addresses.is_empty() {
        addresses = crate::dns::resolve(name)?;
    }
    if addresses.is_empty() {
        return Err(Error::UnknownHost(name.to_owned()).into());
    }
    Ok(addresses)
}

/// An IPv4 address in the older forms of inet_aton(3), such as `0`, `127.1` and `0x7f000001`.
pub(crate) fn short_ipv4(text: &str) -> Option<Ipv4Addr> {
    let number = |part: &str| {
        let (digits, radix) = match part.as_bytes() {
            [b'0', b'x' | b'X', ..] => (&part[2..], 16),
            [b'0', ..] => (part, 8),
            _ => (part, 10),
        };
        u32::from_str_radix(digits, radix)
            .ok()
            .filter(|_| !digits.starts_with('+'))
    };
    let numbers: Vec<u32> = text.split('.').map(number).collect::<Option<_>>()?;
    let (last, leading) = numbers.split_last()?;
    // The last number fills the bytes that the others leave.
    let mut octets = last.to_be_bytes();
    for (index, &part) in leading.iter().enumerate() {
        let octet = octets[..3].get_mut(index).filter(|octet| **octet == 0)?;
        *octet = u8::try_from(part).ok()?;
    }
    Some(octets.into())
}

/// The index of the interface that follows the `%` of an IPv6 address, as a number or a name.
pub(crate) fn zone_index(zone: &str) -> Option<u32> {
    zone.parse().ok().or_else(|| {
        let link = usnet_tapdev::Netlink::open().ok()?.link(zone).ok()?;
        Some(link.index)
    })
}

/// Such a name is this host, whatever a server might say (RFC 6761, 6.3).
fn is_localhost(name: &str) -> bool {
    let last_label = name.trim_end_matches('.').rsplit('.').next();
    last_label.is_some_and(|label| label.eq_ignore_ascii_case("localhost"))
}

fn in_hosts_file(file: &str, name: &str) -> Vec<IpAddr> {
    let name = name.trim_end_matches('.');
    let lines = file.trim_start_matches('\u{feff}').lines();
    let matching = lines.filter_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?.parse().ok()?;
        (words.any(|word| word.eq_ignore_ascii_case(name))).then_some(address)
    });
    matching.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_file_is_read_as_people_write_it() {
        let file = "\u{feff}192.0.2.1\tweb Web.Example # db\r\n\r\n2001:db8::1 web\nnonsense web\n";
        assert_eq!(in_hosts_file(file, "web").len(), 2);
        assert_eq!(in_hosts_file(file, "web.example.").len(), 1);
        assert!(in_hosts_file(file, "db").is_empty());
    }
}
