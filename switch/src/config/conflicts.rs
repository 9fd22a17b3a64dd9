//! Settings that are each valid, and do not go together.

use std::collections::HashSet;
use std::path::PathBuf;

use ipnet::IpNet;

use super::{Endpoint, Settings};

/// The longest path that fits a Unix socket's address, less the dot that hides it during start-up.
const MAX_SOCKET_PATH: usize = 106;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Conflict {
    #[error("{what} is given twice; each needs its own")]
    Duplicate { key: &'static str, what: String },
    #[error("`cpus` lists {cpus} and `workers` is {workers}; list one CPU for each worker")]
    CpuCount { cpus: usize, workers: usize },
    #[error("socket path {path:?} must have 1 to {MAX_SOCKET_PATH} bytes")]
    SocketPath { key: &'static str, path: PathBuf },
}

impl Conflict {
    /// The setting to look at first.
    pub(super) fn key(&self) -> &'static str {
        match self {
            Self::CpuCount { .. } => "cpus",
            Self::Duplicate { key, .. } | Self::SocketPath { key, .. } => key,
        }
    }
}

pub(super) fn check(settings: &Settings) -> Result<(), Conflict> {
    check_addresses(settings)?;
    check_names(settings)?;
    check_ports(settings)?;
    match (settings.cpus.len(), settings.workers) {
        (cpus @ 1.., workers) if cpus != workers => Err(Conflict::CpuCount { cpus, workers }),
        _ => Ok(()),
    }
}

fn check_addresses(settings: &Settings) -> Result<(), Conflict> {
    let shared = settings.links.iter().flat_map(|link| &link.addresses);
    // Several links may have one link-local address.
    let shared: HashSet<_> = shared.map(IpNet::addr).collect();
    let endpoints = settings.endpoints.iter();
    let own = endpoints.filter_map(|endpoint| Some(("endpoint", endpoint.address?)));
    let all = shared.into_iter().map(|ip| ("address", ip)).chain(own);
    distinct(all.map(|(key, ip)| (key, format!("address {ip}"))))
}

fn check_names(settings: &Settings) -> Result<(), Conflict> {
    let mut paths = vec![("socket", &settings.socket)];
    paths.extend(
        settings
            .legacy_socket
            .iter()
            .map(|path| ("legacy-socket", path)),
    );
    paths.extend(
        settings
            .endpoints
            .iter()
            .map(|endpoint| ("endpoint", &endpoint.path)),
    );
    for &(key, path) in &paths {
        if !(1..=MAX_SOCKET_PATH).contains(&path.as_os_str().len()) {
            let path = path.clone();
            return Err(Conflict::SocketPath { key, path });
        }
    }
    let paths = paths.into_iter();
    distinct(paths.map(|(key, path)| (key, format!("socket {}", path.display()))))
}

/// A port of the shared addresses has one owner, whatever remotes its rules name.
fn check_ports(settings: &Settings) -> Result<(), Conflict> {
    let endpoints = settings.endpoints.iter();
    let sharing = endpoints.filter(|endpoint| endpoint.address.is_none());
    let mut taken = settings.kernel_ports.clone();
    for Endpoint { ports, .. } in sharing {
        let mut overlaps = ports
            .iter()
            .flat_map(|rule| taken.iter().filter_map(|other| rule.overlap(other)));
        if let Some(port) = overlaps.next() {
            let (key, what) = ("endpoint", format!("port {port}"));
            return Err(Conflict::Duplicate { key, what });
        }
        taken.extend(ports);
    }
    Ok(())
}

/// Takes descriptions, each with the key that gave it.
fn distinct(mut all: impl Iterator<Item = (&'static str, String)>) -> Result<(), Conflict> {
    let mut seen = HashSet::new();
    let repeated = all.find(|(_, what)| !seen.insert(what.clone()));
    repeated.map_or(Ok(()), |(key, what)| Err(Conflict::Duplicate { key, what }))
}
