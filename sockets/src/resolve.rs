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
