//! The flags of `usnetd run`, which are also the keys of its file.

use std::path::PathBuf;

use serde::Deserialize;

use super::accounts::Group;
use super::file::one_or_many;
use super::link::{BondMode, LinkEntry};
use super::policy::QuotaEntry;
use super::values::{Cidr, Cpu, Interface, ListenAddress, Mtu, Unicast, Workers};
use super::{Account, Closed, Endpoint, Exemption, Filter, Grant, Nic, PortRule};

/// Under `/run`, because a binding does not outlive a reboot either.
pub(crate) const DEFAULT_STATE_DIR: &str = "/run/usnetd";

/// Settings as given in one place, before merging and defaults.
#[derive(Clone, Debug, Default, PartialEq, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Options {
    /// The card: a PCI address bound to vfio-pci, model:NAME, tap:NAME or macvtap:IFACE;
    /// repeatable, for a bond
    #[arg(long, value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub(super) nic: Vec<Nic>,

    /// Make a bond of the cards: lacp (all at once, as agreed with the switch) or active-backup
    #[arg(long, value_name = "lacp|active-backup")]
    pub(super) bond: Option<BondMode>,

    /// An address to share between the kernel and the services; repeatable [default: those that
    /// the card had before `usnetd bind`]
    #[arg(long, value_name = "CIDR")]
    #[serde(deserialize_with = "one_or_many")]
    pub(super) address: Vec<Cidr>,

    /// The default router; once for IPv4 and once for IPv6
    #[arg(long, value_name = "IP")]
    #[serde(deserialize_with = "one_or_many")]
    pub(super) gateway: Vec<Unicast>,

    /// A port of the kernel's to open to the wire, such as tcp:22, 443/tcp, udp:60000-61000,
    /// tcp:ssh:192.0.2.0/24 or gre; repeatable
    #[arg(long, value_name = "PROTOCOL:PORT[:REMOTE_CIDR]")]
    #[serde(alias = "kernel_port", deserialize_with = "one_or_many")]
    pub(super) kernel_port: Vec<PortRule>,

    /// End the kernel's TCP connections in a process of our own, so that Linux sees no header that
    /// a peer wrote; turning this on or off resets open connections
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", hide_possible_values = true)]
    pub(super) shield: Option<bool>,

    /// A listening port, this host's or a peer's, whose connections stay out of the shield, such as
    /// tcp:179 or tcp:179:192.0.2.0/24; repeatable
    #[arg(long, value_name = "tcp:PORT[:PEER_CIDR]")]
    #[serde(alias = "shield_except", deserialize_with = "one_or_many")]
    pub(super) shield_except: Vec<Exemption>,

    /// What a packet for a closed port gets: reject (a reset or an ICMP error) or drop (nothing)
    /// [default: reject]
    #[arg(long, value_name = "reject|drop")]
    pub(super) closed: Option<Closed>,

    /// The name of the kernel's interface [default: usnet0]
    #[arg(long, value_name = "NAME")]
    pub(super) interface: Option<Interface>,

    /// The MTU, up to 9000 [default: what the interface had, or 1500]
    #[arg(long, value_name = "BYTES")]
    pub(super) mtu: Option<Mtu>,

    /// The control socket [default: $USNET_SOCKET, or /run/usnetd/control]
    #[arg(long, value_name = "PATH")]
    pub(super) socket: Option<PathBuf>,

    /// Also serve the original usnetd's datagram protocol, on this socket
    #[arg(long, value_name = "PATH")]
    #[serde(alias = "legacy_socket")]
    pub(super) legacy_socket: Option<PathBuf>,

    /// Serve Prometheus's metrics over HTTP, at /metrics, such as on 127.0.0.1:9586 or [::]:9586
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub(super) metrics: Option<ListenAddress>,

    /// The group whose members may attach services
    #[arg(long, value_name = "GROUP")]
    #[serde(alias = "allow_group")]
    pub(super) allow_group: Option<Group>,

    /// Become this user after start-up
    #[arg(long, value_name = "USER[:GROUP]")]
    pub(super) user: Option<Account>,

    /// Remove the kernel's interface on exit, instead of keeping it for a restart
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", hide_possible_values = true)]
    #[serde(alias = "cleanup_on_exit")]
    pub(super) cleanup_on_exit: Option<bool>,

    /// Forwarding threads, each with a queue pair [default: 1, or one for each of --cpus]
    #[arg(long, value_name = "N")]
    pub(super) workers: Option<Workers>,

    /// Pin the forwarding threads to these CPUs, in order
    #[arg(long, value_name = "CPU,...", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub(super) cpus: Vec<Cpu>,

    /// Never sleep: spend a core on each forwarding thread, for the lowest latency
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", hide_possible_values = true)]
    #[serde(alias = "busy_poll")]
    pub(super) busy_poll: Option<bool>,

    /// Where `usnetd bind` keeps its records [default: /run/usnetd]
    #[arg(long, value_name = "DIR")]
    #[serde(alias = "state_dir")]
    pub(super) state_dir: Option<PathBuf>,

    /// Where bans are kept; a folder on a disk makes them outlive a reboot [default: $STATE_DIRECTORY, or --state-dir]
    #[arg(long, value_name = "DIR")]
    #[serde(alias = "ban_dir")]
    pub(super) ban_dir: Option<PathBuf>,

    /// A TOML file with any of these settings, and further links, filters, grants, quotas and endpoints; flags win over it
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub(super) config: Option<PathBuf>,

    #[arg(skip)]
    pub(super) link: Vec<LinkEntry>,
    #[arg(skip)]
    pub(super) filter: Vec<Filter>,
    #[arg(skip)]
    pub(super) grant: Vec<Grant>,
    #[arg(skip)]
    pub(super) quota: Vec<QuotaEntry>,
    #[arg(skip)]
    pub(super) endpoint: Vec<Endpoint>,
}

impl Options {
    /// The link that the top-level keys describe, unless they leave even the first to a table.
    pub(super) fn top_link(&self) -> Option<LinkEntry> {
        let entry = LinkEntry {
            interface: self.interface.clone(),
            nic: self.nic.clone(),
            bond: self.bond,
            address: self.address.clone(),
            gateway: self.gateway.clone(),
            mtu: self.mtu,
            ..LinkEntry::default()
        };
        (entry != LinkEntry::default() || self.link.is_empty()).then_some(entry)
    }

    /// Whether these flags give `key`, which is that of a [`Conflict`](super::Conflict).
    pub(super) fn has(&self, key: &str) -> bool {
        match key {
            "nic" => !self.nic.is_empty(),
            "address" => !self.address.is_empty(),
            "gateway" => !self.gateway.is_empty(),
            "cpus" => !self.cpus.is_empty(),
            "mtu" => self.mtu.is_some(),
            "interface" => self.interface.is_some(),
            "socket" => self.socket.is_some(),
            "legacy-socket" => self.legacy_socket.is_some(),
            _ => false,
        }
    }

    /// Fills what these flags leave open from `file`. A list is replaced, not extended.
    pub(super) fn or(self, file: Self) -> Self {
        fn list<T>(flags: Vec<T>, file: Vec<T>) -> Vec<T> {
            if flags.is_empty() { file } else { flags }
        }
        Self {
            nic: list(self.nic, file.nic),
            bond: self.bond.or(file.bond),
            address: list(self.address, file.address),
            gateway: list(self.gateway, file.gateway),
            kernel_port: list(self.kernel_port, file.kernel_port),
            shield: self.shield.or(file.shield),
            shield_except: list(self.shield_except, file.shield_except),
            closed: self.closed.or(file.closed),
            interface: self.interface.or(file.interface),
            mtu: self.mtu.or(file.mtu),
            socket: self.socket.or(file.socket),
            legacy_socket: self.legacy_socket.or(file.legacy_socket),
            metrics: self.metrics.or(file.metrics),
            allow_group: self.allow_group.or(file.allow_group),
            user: self.user.or(file.user),
            cleanup_on_exit: self.cleanup_on_exit.or(file.cleanup_on_exit),
            workers: self.workers.or(file.workers),
            cpus: list(self.cpus, file.cpus),
            busy_poll: self.busy_poll.or(file.busy_poll),
            state_dir: self.state_dir.or(file.state_dir),
            ban_dir: self.ban_dir.or(file.ban_dir),
            config: self.config,
            filter: file.filter,
            link: file.link,
            grant: file.grant,
            quota: file.quota,
            endpoint: file.endpoint,
        }
    }
}
