//! An interface's settings under `/proc/sys/net`, as far as they are not a new interface's.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Error;

/// Only the kernel sets the first. The second follows the interface's own.
const DERIVED: [&str; 2] = ["mc_forwarding", "mtu"];

/// Values by their family and name, such as `ipv4/rp_filter`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Sysctls(BTreeMap<String, String>);

impl Sysctls {
    pub(super) fn read(interface: &str) -> Self {
        let mut values = BTreeMap::new();
        for family in ["ipv4", "ipv6"] {
            let files = fs::read_dir(path(interface, &format!("{family}/")));
            let names = files.into_iter().flatten().flatten();
            for name in names.filter_map(|file| file.file_name().into_string().ok()) {
                let key = format!("{family}/{name}");
                // A record is readable by all, so it must not hold `stable_secret`.
                if !DERIVED.contains(&&*name)
                    && !name.ends_with("secret")
                    && let Some(value) = get(interface, &key)
                    && Some(&value) != get("default", &key).as_ref()
                {
                    values.insert(key, value);
                }
            }
        }
        Self(values)
    }

    pub(super) fn remove(&mut self, key: &str) {
        self.0.remove(key);
    }

    /// Sets as many as it can, and returns the first failure.
    pub(super) fn write(&self, interface: &str) -> Result<(), Error> {
        let mut outcome = Ok(());
        for (key, value) in &self.0 {
            if get(interface, key).is_some_and(|present| present != *value) {
                let path = path(interface, key);
                outcome = outcome.and(fs::write(&path, value).map_err(Error::file(&path)));
            }
        }
        outcome
    }
}

fn path(interface: &str, key: &str) -> PathBuf {
    let (family, name) = key.split_once('/').unwrap_or_default();
    format!("/proc/sys/net/{family}/conf/{interface}/{name}").into()
}

fn get(interface: &str, key: &str) -> Option<String> {
    let text = fs::read_to_string(path(interface, key)).ok()?;
    Some(text.trim().to_owned())
}
