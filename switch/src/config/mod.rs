//! What `usnetd run` is told: flags and a TOML file, merged and checked into [`Settings`].

mod accounts;
mod conflicts;
mod exemption;
mod file;
mod filter;
mod link;
mod link_conflicts;
mod options;
mod policy;
mod port_range;
mod port_rule;
#[cfg(test)]
mod tests;
mod values;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::{fmt, io};

pub(crate) use self::accounts::{Account, User, user_name};
use self::conflicts::Conflict;
pub(crate) use self::exemption::Exemption;
use self::file::Source;
pub(crate) use self::filter::Filter;
pub(crate) use self::link::{BondMode, DEFAULT_MTU, Link, LinkKind};
use self::link_conflicts::LinkConflict;
pub(crate) use self::options::{DEFAULT_STATE_DIR, Options};
pub(crate) use self::policy::{Endpoint, Grant, Quota, Quotas};
pub(crate) use self::port_range::PortRange;
pub(crate) use self::port_rule::{LocalPorts, PortRule, parse_protocol, protocol_name};
pub(crate) use self::values::{BadValue, Closed, Nic, Period, Prefix, choose};

/// The settings cannot be used.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("{}:{line}: {message}", path.display())]
    File {
        path: PathBuf,
        line: usize,
        message: String,
    },
    #[error("no card is named: give --nic, or the key `nic` in the file given with --config")]
    NoNic,
    #[error(transparent)]
    Conflict(#[from] Conflict),
    #[error(transparent)]
    Link(#[from] LinkConflict),
}

/// Everything that the daemon was told, with defaults filled in.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Settings {
    /// At least one. A link's number is its position here.
    pub(crate) links: Vec<Link>,
    pub(crate) socket: PathBuf,
    pub(crate) legacy_socket: Option<PathBuf>,
    pub(crate) metrics: Option<SocketAddr>,
    pub(crate) state_dir: PathBuf,
    pub(crate) ban_dir: PathBuf,
    pub(crate) allow_group: Option<u32>,
    pub(crate) user: Option<Account>,
    pub(crate) closed: Closed,
    pub(crate) cleanup_on_exit: bool,
    pub(crate) workers: usize,
    pub(crate) busy_poll: bool,
    /// The CPU of each worker, or nothing if they are not pinned.
    pub(crate) cpus: Vec<usize>,
    pub(crate) kernel_ports: Vec<PortRule>,
    pub(crate) shield: bool,
    pub(crate) shield_exemptions: Vec<Exemption>,
    pub(crate) filters: Vec<Filter>,
    pub(crate) grants: Vec<Grant>,
    pub(crate) quotas: Quotas,
    pub(crate) endpoints: Vec<Endpoint>,
    flags: Options,
}

impl Settings {
    /// Reads the file that `flags` name, if any, and lets the flags win over it.
    pub(crate) fn load(flags: Options) -> Result<Self, Error> {
        let file = flags.config.as_deref().map(Source::read).transpose()?;
        let options = match &file {
            Some(file) => flags.clone().or(file.options()?),
            None => flags.clone(),
        };
        let cpus: Vec<usize> = options.cpus.iter().map(|cpu| cpu.0).collect();
        let state_dir = (options.state_dir.clone()).unwrap_or(DEFAULT_STATE_DIR.into());
        let settings = Self {
            links: load_links(&options, &flags, file.as_ref())?,
            socket: options
                .socket
                .unwrap_or_else(usnet_channel::control::socket_path),
            legacy_socket: options.legacy_socket,
            metrics: options.metrics.map(|address| address.0),
            ban_dir: (options.ban_dir.or_else(units_state_directory))
                .unwrap_or_else(|| state_dir.clone()),
            state_dir,
            allow_group: options.allow_group.map(|group| group.0),
            user: options.user,
            closed: options.closed.unwrap_or_default(),
            cleanup_on_exit: options.cleanup_on_exit.unwrap_or(false),
            workers: options.workers.map_or(cpus.len().max(1), |count| count.0),
            busy_poll: options.busy_poll.unwrap_or(false),
            cpus,
            kernel_ports: options.kernel_port,
            shield: options.shield.unwrap_or(false),
            shield_exemptions: options.shield_except,
            filters: options.filter,
            grants: options.grant,
            quotas: Quotas::new(options.quota),
            endpoints: options.endpoint,
            flags,
        };
        conflicts::check(&settings).map_err(|conflict| {
            let key = conflict.key();
            match file.filter(|_| !settings.flags.has(key)) {
                Some(file) => file.blame(key, conflict),
                None => conflict.into(),
            }
        })?;
        Ok(settings)
    }

    /// Reads the file again. Only kernel ports, filters, grants and quotas change while the daemon runs.
    pub(crate) fn reload(&self) -> Result<Self, Error> {
        let fresh = Self::load(self.flags.clone())?;
        let reloaded = Self {
            kernel_ports: fresh.kernel_ports.clone(),
            filters: fresh.filters.clone(),
            grants: fresh.grants.clone(),
            quotas: fresh.quotas.clone(),
            ..self.clone()
        };
        if reloaded != fresh {
            log::warn!(
                "changes to anything but kernel-port, filter, grant and quota wait for a restart"
            );
        }
        Ok(reloaded)
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let links: Vec<_> = self.links.iter().map(Link::to_string).collect();
        f.write_str(&links.join("; "))?;
        self.kernel_ports
            .iter()
            .try_for_each(|rule| write!(f, ", kernel port {rule}"))?;
        if self.shield {
            f.write_str(", shield")?;
            (self.shield_exemptions.iter()).try_for_each(|ports| write!(f, " except {ports}"))?;
        }
        (self.filters.iter()).try_for_each(|filter| write!(f, "; filter on {filter}"))?;
        let (grants, endpoints) = (self.grants.len(), self.endpoints.len());
        write!(f, "; grants: {grants}, endpoints: {endpoints}")
    }
}

/// The first folder of a systemd unit's `StateDirectory=`, which outlives a reboot.
fn units_state_directory() -> Option<PathBuf> {
    let folders = std::env::var_os("STATE_DIRECTORY")?;
    std::env::split_paths(&folders).find(|folder| folder.is_absolute())
}

/// The links that `options` describe. They are `flags`, filled in from `file`.
fn load_links(
    options: &Options,
    flags: &Options,
    file: Option<&Source>,
) -> Result<Vec<Link>, Error> {
    let top = options.top_link();
    if top.as_ref().is_some_and(|top| top.nic.is_empty()) {
        return Err(Error::NoNic);
    }
    let first_table = usize::from(top.is_some());
    let blame = |(position, conflict): (usize, LinkConflict)| match (
        file,
        position.checked_sub(first_table),
    ) {
        (Some(file), Some(table)) => file.blame_link(table, conflict),
        (Some(file), None) if !flags.has(conflict.key()) => file.blame(conflict.key(), conflict),
        _ => conflict.into(),
    };
    let entries = top.into_iter().chain(options.link.clone()).enumerate();
    let links = entries.map(|(at, entry)| entry.into_link(at).map_err(|conflict| (at, conflict)));
    let links = links.collect::<Result<Vec<_>, _>>().map_err(blame)?;
    link_conflicts::check(&links).map_err(blame)?;
    Ok(links)
}

/// Whether `ip` is in fe80::/10, which every IPv6 link has without being told.
pub(crate) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
