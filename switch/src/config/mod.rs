//! What `usnetd run` is told: flags and a TOML file, merged and checked into [`Settings`].

mod accounts;
mod conflicts;
mod file;
mod options;
mod policy;
mod port_range;
#[allow(dead_code)]
mod port_rule;
#[cfg(test)]
mod tests;
#[allow(dead_code)]
mod values;

use std::net::IpAddr;
use std::path::PathBuf;
use std::{fmt, io};

use ipnet::IpNet;

pub(crate) use self::accounts::{Account, user_name};
use self::conflicts::Conflict;
use self::file::Source;
pub(crate) use self::options::{DEFAULT_STATE_DIR, Options};
pub(crate) use self::policy::{Endpoint, Grant, Quota, Quotas};
pub(crate) use self::port_range::PortRange;
#[allow(unused_imports)]
pub(crate) use self::port_rule::LocalPorts;
pub(crate) use self::port_rule::{PortRule, protocol_name};
pub(crate) use self::values::{Closed, Nic};
#[allow(unused_imports)]
pub(crate) use self::values::{Period, Prefix};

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
}

/// Everything that the daemon was told, with defaults filled in.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Settings {
    pub(crate) nic: Nic,
    /// The name of the kernel's interface.
    pub(crate) interface: String,
    pub(crate) addresses: Vec<IpNet>,
    pub(crate) gateways: Vec<IpAddr>,
    pub(crate) mtu: Option<u32>,
    pub(crate) socket: PathBuf,
    pub(crate) legacy_socket: Option<PathBuf>,
    pub(crate) state_dir: PathBuf,
    pub(crate) allow_group: Option<u32>,
    pub(crate) user: Option<Account>,
    pub(crate) closed: Closed,
    pub(crate) cleanup_on_exit: bool,
    pub(crate) workers: usize,
    pub(crate) busy_poll: bool,
    /// The CPU of each worker, or nothing if they are not pinned.
    pub(crate) cpus: Vec<usize>,
    pub(crate) kernel_ports: Vec<PortRule>,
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
        let settings = Self {
            nic: options.nic.ok_or(Error::NoNic)?,
            interface: options.interface.unwrap_or_default().0,
            addresses: options.address.iter().map(|address| address.0).collect(),
            gateways: options.gateway.iter().map(|gateway| gateway.0).collect(),
            mtu: options.mtu.map(|mtu| mtu.0),
            socket: options
                .socket
                .unwrap_or_else(usnet_channel::control::socket_path),
            legacy_socket: options.legacy_socket,
            state_dir: options.state_dir.unwrap_or(DEFAULT_STATE_DIR.into()),
            allow_group: options.allow_group.map(|group| group.0),
            user: options.user,
            closed: options.closed.unwrap_or_default(),
            cleanup_on_exit: options.cleanup_on_exit.unwrap_or(false),
            workers: options.workers.map_or(cpus.len().max(1), |count| count.0),
            busy_poll: options.busy_poll.unwrap_or(false),
            cpus,
            kernel_ports: options.kernel_port,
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

    /// Reads the file again. Only kernel ports, grants and quotas change while the daemon runs.
    pub(crate) fn reload(&self) -> Result<Self, Error> {
        let fresh = Self::load(self.flags.clone())?;
        let reloaded = Self {
            kernel_ports: fresh.kernel_ports.clone(),
            grants: fresh.grants.clone(),
            quotas: fresh.quotas.clone(),
            ..self.clone()
        };
        if reloaded != fresh {
            log::warn!("changes to anything but kernel-port, grant and quota wait for a restart");
        }
        Ok(reloaded)
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} as {}", self.nic, self.interface)?;
        self.addresses
            .iter()
            .try_for_each(|net| write!(f, ", address {net}"))?;
        self.gateways
            .iter()
            .try_for_each(|ip| write!(f, ", gateway {ip}"))?;
        self.kernel_ports
            .iter()
            .try_for_each(|rule| write!(f, ", kernel port {rule}"))?;
        let (grants, endpoints) = (self.grants.len(), self.endpoints.len());
        write!(f, "; grants: {grants}, endpoints: {endpoints}")
    }
}

/// Whether `ip` is in fe80::/10, which every IPv6 link has without being told.
pub(crate) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
