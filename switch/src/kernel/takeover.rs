//! `macvtap:IFACE`: borrowing an interface from the kernel's stack, and giving it back.
//!
//! A passthru macvtap gets every frame, but Linux also hands broadcasts to the interface under it,
//! and hands everything to the macvtap's own interface while no daemon has it open. So both lose
//! IPv6 and their addresses, and get a reverse-path filter, which then refuses every IPv4 source.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use usnet_tapdev::{Link, Mac, Netlink, Tap};

use super::Error;
use super::record::{Record, Snapshot};
use super::view::View;
use crate::config::{Nic, Settings};

/// The settings that shut an interface when they are 1, by family.
const SHUTTERS: [(&str, &str); 2] = [("ipv4", "rp_filter"), ("ipv6", "disable_ipv6")];
/// Frames that may wait for the daemon.
const QUEUE_LEN: u32 = 4096;

/// A borrowed interface. Dropping this gives it back.
pub(crate) struct Takeover {
    nic: Nic,
    state_dir: PathBuf,
    netlink: Netlink,
    lower: Link,
    record: Record,
    /// Opened early, because the sandbox lets no file be opened for writing.
    shutters: Vec<Shutter>,
    _lock: File,
}

impl Takeover {
    /// Takes `interface` over, or carries on after a daemon that was killed.
    pub(crate) fn begin(
        interface: &str,
        mtu: Option<u32>,
        settings: &Settings,
    ) -> Result<(Self, Tap, Mac), Error> {
        let mut netlink = Netlink::open()?;
        let lower = netlink.link(interface)?;
        let Some(mac) = lower
            .mac
            .filter(|&mac| mac != [0; 6] && lower.master.is_none())
        else {
            return Err(Error::Unsuitable(lower.name));
        };
        let (name, index) = (macvtap_name(&lower), lower.index);
        let mut this = Self::open(netlink, lower, &settings.state_dir)?;
        let netlink = &mut this.netlink;
        if let Some(mtu) = mtu {
            netlink.set_mtu(index, mtu)?;
        }
        let macvtap = match netlink.find_link(&name)? {
            Some(link) => link,
            None => netlink.add_macvtap(&name, index)?,
        };
        for shutter in Shutter::open_all(&name)?.iter().chain(&this.shutters) {
            shutter.set("1")?;
        }
        // Their routes go with them.
        for address in View::read(netlink, this.lower.clone())?.addresses {
            netlink.delete_address(&address)?;
        }
        netlink.set_queue_len(macvtap.index, QUEUE_LEN)?;
        netlink.set_all_multicast(macvtap.index, true)?;
        let tap = Tap::open_macvtap(&name, true)?;
        netlink.set_up(index, true)?;
        netlink.set_up(macvtap.index, true)?;
        Ok((this, tap, mac))
    }

    /// Gives back an interface that a killed daemon held, and says whether there was one.
    pub(crate) fn undo(interface: &str, state_dir: &Path) -> Result<bool, Error> {
        let mut netlink = Netlink::open()?;
        let lower = netlink.link(interface)?;
        if netlink.find_link(&macvtap_name(&lower))?.is_none() {
            return Ok(false);
        }
        Self::open(netlink, lower, state_dir)?
            .give_back()
            .map(|()| true)
    }

    fn open(mut netlink: Netlink, lower: Link, state_dir: &Path) -> Result<Self, Error> {
        let nic = Nic::Macvtap(lower.name.clone());
        let shutters = Shutter::open_all(&lower.name)?;
        let lock = lock(state_dir, &nic)?;
        // A record counts only as long as the macvtap that was made after it exists.
        let resumed = match netlink.find_link(&macvtap_name(&lower))? {
            Some(_) => Record::load(state_dir, &nic)?,
            None => None,
        };
        let record = match resumed {
            Some(record) => record,
            None => {
                let mut record = Record::new(None, Some(Snapshot::take(&mut netlink, &lower)?));
                for shutter in &shutters {
                    record.sysctls.insert(shutter.name.into(), shutter.get()?);
                }
                record.save(state_dir, &nic)?;
                record
            }
        };
        Ok(Self {
            nic,
            state_dir: state_dir.to_owned(),
            netlink,
            lower,
            record,
            shutters,
            _lock: lock,
        })
    }

    fn give_back(&mut self) -> Result<(), Error> {
        let Some(before) = self.record.interface.take() else {
            return Ok(());
        };
        let macvtap = macvtap_name(&self.lower);
        for link in self.netlink.links()? {
            if super::alias::rests_on(&link, &self.nic) || link.name == macvtap {
                self.netlink.delete_link(link.index)?;
            }
        }
        for shutter in &self.shutters {
            if let Some(value) = self.record.sysctls.get(shutter.name) {
                shutter.set(value)?;
            }
        }
        before.restore(&mut self.netlink, &self.lower)?;
        Record::remove(&self.state_dir, &self.nic);
        Ok(())
    }
}

impl Drop for Takeover {
    fn drop(&mut self) {
        if let Err(error) = self.give_back() {
            log::error!("{} may not be as it was: {error}", self.lower.name);
        }
    }
}

fn macvtap_name(lower: &Link) -> String {
    format!("usmv{}", lower.index)
}

/// Any number of processes can open one macvtap, so daemons exclude each other by a file.
fn lock(state_dir: &Path, nic: &Nic) -> Result<File, Error> {
    let path = state_dir.join(format!("{nic}.lock"));
    let file = fs::create_dir_all(state_dir).and_then(|()| File::create(&path));
    let file = file.map_err(Error::file(&path))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::InUse(nic.clone())),
        Err(TryLockError::Error(cause)) => Err(Error::File { path, cause }),
    }
}

/// One of an interface's [`SHUTTERS`].
struct Shutter {
    name: &'static str,
    path: PathBuf,
    file: File,
}

impl Shutter {
    fn open_all(interface: &str) -> Result<Vec<Self>, Error> {
        let mut shutters = Vec::new();
        for (family, name) in SHUTTERS {
            let path = PathBuf::from(format!("/proc/sys/net/{family}/conf/{interface}/{name}"));
            match File::options().write(true).open(&path) {
                Ok(file) => shutters.push(Self { name, path, file }),
                // The kernel lacks this family.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(cause) => return Err(Error::File { path, cause }),
            }
        }
        Ok(shutters)
    }

    fn get(&self) -> Result<String, Error> {
        let text = fs::read_to_string(&self.path).map_err(Error::file(&self.path))?;
        Ok(text.trim().to_owned())
    }

    fn set(&self, value: &str) -> Result<(), Error> {
        self.file
            .write_all_at(value.as_bytes(), 0)
            .map_err(Error::file(&self.path))
    }
}
