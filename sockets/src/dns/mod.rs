//! A stub resolver that follows `resolv.conf`, and asks over this library's sockets.

mod exchange;
mod question;

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::time::Duration;
use std::{fs, io};

use hickory_proto::rr::{Name, RecordType};
use resolv_conf::{Config, ScopedIp};

use crate::error::Error;
use question::Question;

const SETTINGS_FILE: &str = "/etc/resolv.conf";
const PORT: u16 = 53;
// The limits in resolv.conf(5).
const MAX_SERVERS: usize = 3;
const MAX_ATTEMPTS: u32 = 5;
const MAX_TIMEOUT_SECONDS: u32 = 30;

/// The addresses of `host`, IPv4 first. There are none if the servers say that it has none.
pub(crate) fn resolve(host: &str) -> io::Result<Vec<IpAddr>> {
    let file = fs::read(SETTINGS_FILE).unwrap_or_default();
    let settings = parse(&String::from_utf8_lossy(&file));
    let mut failure = None;
    for name in candidates(&settings, host) {
        match ask_servers(&settings, &name) {
            Ok(addresses) if addresses.is_empty() => {}
            Ok(addresses) => return Ok(addresses),
            // Servers that refuse one domain may know the next. Those that are silent will stay so.
            Err((server, source)) => {
                let is_refusal = source.kind() == io::ErrorKind::Other;
                let (name, cause) = (host.to_owned(), source.to_string());
                failure = Some(io::Error::new(
                    source.kind(),
                    Error::Dns {
                        name,
                        server,
                        cause,
                    },
                ));
                if !is_refusal {
                    break;
                }
            }
        }
    }
    failure.map_or(Ok(Vec::new()), Err)
}

/// Lines that make no sense are skipped, as the C library does.
fn parse(file: &str) -> Config {
    Config::parse_with_errors(file.trim_start_matches('\u{feff}').as_bytes()).0
}

/// The full names that `host` may stand for, in the order in which they are tried.
fn candidates(settings: &Config, host: &str) -> Vec<Name> {
    let name = Name::from_str_relaxed(host).ok();
    let Some(mut name) = name.filter(|name| name.num_labels() > 0) else {
        return Vec::new();
    };
    let mut names = Vec::new();
    if !name.is_fqdn() {
        let domains = settings.get_last_search_or_domain();
        let domains = domains.filter_map(|domain| Name::from_str_relaxed(domain).ok());
        names.extend(domains.filter_map(|domain| name.clone().append_domain(&domain).ok()));
    }
    let has_enough_dots = u32::from(name.num_labels()) > settings.ndots;
    name.set_fqdn(true);
    names.insert(if has_enough_dots { 0 } else { names.len() }, name);
    names
}

/// Gives the first server's answer that has one, or else the last failure.
fn ask_servers(settings: &Config, name: &Name) -> Result<Vec<IpAddr>, (SocketAddr, io::Error)> {
    let mut servers = Vec::from_iter(settings.get_nameservers_or_local().iter().map(address_of));
    servers.truncate(MAX_SERVERS);
    if settings.rotate {
        let first = crate::random() as usize % servers.len();
        servers.rotate_left(first);
    }
    let timeout = Duration::from_secs(settings.timeout.clamp(1, MAX_TIMEOUT_SECONDS).into());
    let kinds = [RecordType::A, RecordType::AAAA];
    let kinds = &kinds[..if settings.no_aaaa { 1 } else { 2 }];

    let mut outcome = Ok(Vec::new());
    for &server in (0..settings.attempts.clamp(1, MAX_ATTEMPTS)).flat_map(|_| &servers) {
        let questions = Vec::from_iter(kinds.iter().map(|&kind| Question::new(name, kind)));
        let answer = exchange::ask(server, &questions, timeout, settings.use_vc);
        outcome = answer.map_err(|error| (server, error));
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

fn address_of(server: &ScopedIp) -> SocketAddr {
    let ScopedIp::V6(address, Some(zone)) = server else {
        return (IpAddr::from(server), PORT).into();
    };
    let index = crate::resolve::zone_index(zone);
    SocketAddrV6::new(*address, PORT, 0, index.unwrap_or(0)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tried(file: &str, host: &str) -> Vec<String> {
        let names = candidates(&parse(file), host);
        names.iter().map(Name::to_ascii).collect()
    }

    #[test]
    fn the_search_list_comes_first_for_names_with_few_dots() {
        let file = "\u{feff}search a.test b.test\r\nnonsense\r\n\r\noptions ndots:2\r\n";
        assert_eq!(tried(file, "x.y"), ["x.y.a.test.", "x.y.b.test.", "x.y."]);
        assert_eq!(tried(file, "x.y.z")[..2], ["x.y.z.", "x.y.z.a.test."]);
        assert_eq!(tried(file, "x."), ["x."]);
        assert_eq!(tried("", "bücher.test"), ["xn--bcher-kva.test."]);
    }

    #[test]
    fn what_is_no_name_is_never_asked_for() {
        for host in ["", ".", "a..b", "a b", &"a".repeat(64), &"a.".repeat(200)] {
            assert!(tried("search a.test", host).is_empty(), "{host:?}");
        }
    }
}
