//! Host names.

use std::net::IpAddr;
use std::{fs, io};

use crate::error::Error;

const HOSTS_FILE: &str = "/etc/hosts";

/// The addresses of a host. Every name that the library is given comes through here.
pub(crate) fn resolve(name: &str) -> io::Result<Vec<IpAddr>> {
    let hosts = fs::read(HOSTS_FILE).unwrap_or_default();
    let addresses = in_hosts_file(&String::from_utf8_lossy(&hosts), name);
    if addresses.is_empty() {
        return Err(Error::UnknownHost(name.to_owned()).into());
    }
    Ok(addresses)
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
