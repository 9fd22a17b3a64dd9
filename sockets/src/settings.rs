//! What a stack is built from, and the environment variables that set it for the global one.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use ipnet::IpNet;
use rustix::thread::{CpuSet, sched_setaffinity};
use usnet_channel::control::{Shard, socket_path};

use crate::error::Error;

/// Where a stack's frames come from.
#[derive(Clone, Debug)]
pub(crate) enum Attachment {
    Daemon(PathBuf),
    Tap(String),
    Macvtap(String),
    /// The other stack of a pair.
    Memory,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) attachment: Attachment,
    /// A control connection that is open already, until it is taken in place of a new one.
    pub(crate) connection: Arc<Mutex<Option<OwnedFd>>>,
    pub(crate) addresses: Vec<IpNet>,
    pub(crate) gateways: Vec<IpAddr>,
    pub(crate) dhcp: bool,
    pub(crate) background_thread: bool,
    pub(crate) busy_poll: bool,
    pub(crate) cpus: Vec<usize>,
    pub(crate) offloads: bool,
    pub(crate) kernel_fallback: bool,
    pub(crate) other_interfaces: bool,
    pub(crate) shard: Option<Shard>,
    pub(crate) reuse_port: bool,
    pub(crate) memory_limit: Option<usize>,
    /// Whether Tokio's runtimes have I/O enabled, if the user has said.
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    pub(crate) tokio_io: Option<bool>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            attachment: Attachment::Daemon(socket_path()),
            connection: Arc::default(),
            addresses: Vec::new(),
            gateways: Vec::new(),
            dhcp: false,
            background_thread: true,
            busy_poll: false,
            cpus: Vec::new(),
            offloads: true,
            kernel_fallback: false,
            other_interfaces: false,
            shard: None,
            reuse_port: false,
            memory_limit: None,
            tokio_io: None,
        }
    }
}

impl Settings {
    /// The settings that the environment variables, as `variable` gives them, ask for.
    pub(crate) fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self, Error> {
        let variables = Variables(variable);
        let default = Self::default();
        Ok(Self {
            addresses: variables.list(
                "USNET_ADDRESS",
                "addresses with prefix lengths, such as 192.0.2.7/24,2001:db8::7/64",
            )?,
            kernel_fallback: variables.kernel("USNET_FALLBACK")?,
            other_interfaces: variables.kernel("USNET_OTHER_INTERFACES")?,
            busy_poll: variables
                .switch("USNET_BUSY_POLL")?
                .unwrap_or(default.busy_poll),
            offloads: variables
                .switch("USNET_OFFLOADS")?
                .unwrap_or(default.offloads),
            cpus: variables.list("USNET_CPUS", "CPU numbers, such as 2,3")?,
            shard: variables.shard("USNET_SHARD")?,
            reuse_port: variables
                .switch("USNET_REUSE_PORT")?
                .unwrap_or(default.reuse_port),
            memory_limit: variables.size("USNET_MEMORY_LIMIT")?,
            tokio_io: variables.switch("USNET_TOKIO_IO")?,
            ..default
        })
    }

    /// Whether the stack uses the kernel's addresses, so that its ports must be reserved there.
    pub(crate) fn shares_addresses(&self) -> bool {
        matches!(self.attachment, Attachment::Daemon(_)) && self.addresses.is_empty()
    }

    /// Moves the calling thread to the stack's CPUs, if it has any.
    pub(crate) fn pin_thread(&self) -> Result<(), Error> {
        let cpus = match self.shard {
            _ if self.cpus.is_empty() => return Ok(()),
            Some(shard) => &self.cpus[usize::from(shard.index) % self.cpus.len()..][..1],
            None => &self.cpus,
        };
        let mut set = CpuSet::new();
        for &cpu in cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU) {
            set.set(cpu);
        }
        sched_setaffinity(None, &set).map_err(|_| Error::Cpus(cpus.to_vec()))
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let alone = !matches!(self.attachment, Attachment::Daemon(_));
        let unusable = |ip: IpAddr| ip.is_unspecified() || ip.is_multicast() || ip.is_loopback();
        let addresses = self.addresses.iter().map(IpNet::addr);
        Err(Error::Settings(if self.dhcp && !alone {
            "DHCP needs a TAP or macvtap of its own; behind usnetd, run a DHCP client on usnet0"
        } else if matches!(self.attachment, Attachment::Memory) && self.addresses.is_empty() {
            "each stack of a pair needs an address"
        } else if alone && !self.dhcp && self.addresses.is_empty() {
            "a TAP or macvtap of its own needs an address or DHCP"
        } else if self.shard.is_some() && !self.shares_addresses() {
            "shards work on usnetd's shared addresses only"
        } else if self.shard.is_some_and(|shard| shard.index >= shard.count) {
            "a shard's index counts from 0, and must be below the number of shards"
        } else if addresses.chain(self.gateways.clone()).any(unusable) {
            "an address or gateway is unspecified, multicast or loopback; give one host's address"
        } else {
            return Ok(());
        }))
    }
}

struct Variables<F>(F);

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    /// An unset variable reads as an empty one.
    fn parse<T>(
        &self,
        name: &'static str,
        expected: &'static str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T, Error> {
        let value = (self.0)(name).unwrap_or_default();
        parse(&value.trim().to_lowercase()).ok_or(Error::Variable {
            name,
            value,
            expected,
        })
    }

    fn kernel(&self, name: &'static str) -> Result<bool, Error> {
        self.parse(name, "kernel, or to none", |value| match value {
            "kernel" => Some(true),
            "" | "none" => Some(false),
            _ => None,
        })
    }

    fn switch(&self, name: &'static str) -> Result<Option<bool>, Error> {
        self.parse(name, "on or off", |value| match value {
            "" => Some(None),
            "on" | "1" | "true" | "yes" => Some(Some(true)),
            "off" | "0" | "false" | "no" => Some(Some(false)),
            _ => None,
        })
    }

    fn shard(&self, name: &'static str) -> Result<Option<Shard>, Error> {
        self.parse(name, "INDEX/COUNT, such as 0/4 to 3/4", |value| {
            if value.is_empty() {
                return Some(None);
            }
            let (index, count) = value.split_once('/')?;
            let (index, count) = (index.trim().parse().ok()?, count.trim().parse().ok()?);
            (index < count).then_some(Some(Shard { index, count }))
        })
    }

    fn size(&self, name: &'static str) -> Result<Option<usize>, Error> {
        self.parse(name, "a size, such as 256M or 2G", |value| {
            if value.is_empty() {
                return Some(None);
            }
            let number = value.trim_end_matches(char::is_alphabetic);
            let unit: usize = match &value[number.len()..] {
                "" | "b" => 1,
                "k" | "kb" | "kib" => 1 << 10,
                "m" | "mb" | "mib" => 1 << 20,
                "g" | "gb" | "gib" => 1 << 30,
                _ => return None,
            };
            unit.checked_mul(number.trim().parse().ok()?).map(Some)
        })
    }

    fn list<T: FromStr>(
        &self,
        name: &'static str,
        expected: &'static str,
    ) -> Result<Vec<T>, Error> {
        self.parse(name, expected, |value| {
            let words = value.split([',', ' ']).filter(|word| !word.is_empty());
            words.map(|word| word.parse().ok()).collect()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, Error> {
        Settings::from_variables(|asked| (asked == name).then(|| value.to_owned()))
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        assert!(with("USNET_FALLBACK", " Kernel\r").unwrap().kernel_fallback);
        assert!(!with("USNET_FALLBACK", "").unwrap().kernel_fallback);
        assert!(!with("USNET_OFFLOADS", "OFF").unwrap().offloads);
        let own = with("USNET_ADDRESS", "192.0.2.7/24, 2001:DB8::7/64,").unwrap();
        assert_eq!(own.addresses.len(), 2);
        assert_eq!(with("USNET_CPUS", "2, 3").unwrap().cpus, [2, 3]);
        for size in ["256M", "256 MiB", "262144k", "268435456"] {
            let limit = with("USNET_MEMORY_LIMIT", size).unwrap().memory_limit;
            assert_eq!(limit, Some(256 << 20));
        }
        let shard = with("USNET_SHARD", "1 / 4").unwrap().shard;
        assert_eq!(shard, Some(Shard { index: 1, count: 4 }));
    }

    #[test]
    fn a_wrong_value_is_named() {
        for (name, value) in [
            ("USNET_FALLBACK", "1"),
            ("USNET_ADDRESS", "192.0.2.7"),
            ("USNET_SHARD", "4/4"),
            ("USNET_CPUS", "-1"),
            ("USNET_MEMORY_LIMIT", "half"),
        ] {
            let message = with(name, value).unwrap_err().to_string();
            assert!(
                message.contains(name) && message.contains(value),
                "{message}"
            );
        }
    }
}
