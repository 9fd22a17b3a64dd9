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

use super::record::{self, Loss, Record, Severity, Survey};
use super::{Error, alias};
use crate::config::{Nic, Settings};

/// The settings that shut an interface when they are 1, by family.
const SHUTTERS: [(&str, &str); 2] = [("ipv4", "rp_filter"), ("ipv6", "disable_ipv6")];
/// Frames that may wait for the daemon.
const QUEUE_LEN: u32 = 4096;

/// A borrowed interface. Dropping this gives it back, unless the daemon has left an interface of its
/// own for the next to carry on with: until then the kernel must stay cut off.
pub(crate) struct Takeover {
    nic: Nic,
    state_dir: PathBuf,
    netlink: Netlink,
    lower: Link,
    /// None once the interface has been given back.
    record: Option<Record>,
    /// Opened early, because the sandbox lets no file be opened for writing.
    shutters: Vec<Shutter>,
    _lock: File,
}

impl Takeover {
    /// Takes `interface` over, or carries on after an earlier daemon.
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
        let macvtap = match netlink.find_link(&name)? {
            Some(link) => link,
            None => netlink.add_macvtap(&name, index)?,
        };
        if let Some(mtu) = mtu {
            netlink.set_mtu(index, mtu)?;
        }
        // A VLAN would get its frames before the macvtap does.
        (this.record.iter()).try_for_each(Record::remove_upper_interfaces)?;
        for shutter in Shutter::open_all(&name)?.iter().chain(&this.shutters) {
            shutter.set("1")?;
        }
        strip(netlink, &this.lower)?;
        netlink.set_queue_len(macvtap.index, QUEUE_LEN)?;
        netlink.set_all_multicast(macvtap.index, true)?;
        let tap = Tap::open_macvtap(&name, true)?;
        netlink.set_up(index, true)?;
        netlink.set_up(macvtap.index, true)?;
        Ok((this, tap, mac))
    }

    /// The record that [`begin`](Self::begin) will go by, and what it will lose. Changes nothing.
    pub(crate) fn foresee(interface: &str, state_dir: &Path) -> Result<(Record, Vec<Loss>), Error> {
        let mut netlink = Netlink::open()?;
        let lower = netlink.link(interface)?;
        // A record counts only as long as the macvtap that was made after it exists.
        if netlink.find_link(&macvtap_name(&lower))?.is_some()
            && let Some(record) = Record::load(state_dir, &Nic::Macvtap(lower.name))?
        {
            return Ok((record, Vec::new()));
        }
        let mut survey = Survey::begin()?;
        let mut record = survey.record(interface, None, &|_| None)?;
        for (family, name) in SHUTTERS {
            let value = fs::read_to_string(shutter_path(interface, family, name));
            (record.shutters).extend(value.map(|value| (name.into(), value.trim().into())));
        }
        Ok((record, survey.losses))
    }

    /// Gives back an interface that a daemon has left taken, and says whether there was one.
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
        let (record, losses) = Self::foresee(&lower.name, state_dir)?;
        if netlink.find_link(&macvtap_name(&lower))?.is_none() {
            // Such an interface would stay open to the wire, or be gone for good.
            if let Some(loss) = losses.iter().find(|it| it.severity == Severity::Lasting) {
                return Err(Error::WouldLose(loss.to_string()));
            }
            for loss in losses {
                log::warn!("not carried over: {loss}");
            }
            record.save(state_dir, &nic)?;
        }
        Ok(Self {
            nic,
            state_dir: state_dir.to_owned(),
            netlink,
            lower,
            record: Some(record),
            shutters,
            _lock: lock,
        })
    }

    fn give_back(&mut self) -> Result<(), Error> {
        let Some(record) = self.record.take() else {
            return Ok(());
        };
        let macvtap = macvtap_name(&self.lower);
        for link in self.netlink.links()? {
            if alias::rests_on(&link, &self.nic) || link.name == macvtap {
                self.netlink.delete_link(link.index)?;
            }
        }
        for shutter in &self.shutters {
            if let Some(value) = record.shutters.get(shutter.name) {
                shutter.set(value)?;
            }
        }
        record::restore(&mut self.netlink, &[(&record, self.lower.clone())])?;
        Record::remove(&self.state_dir, &self.nic);
        Ok(())
    }

    fn leave(&mut self) -> Result<(), Error> {
        let links = self.netlink.links()?;
        if !links.iter().any(|link| alias::rests_on(link, &self.nic)) {
            return self.give_back();
        }
        let (name, nic) = (&self.lower.name, &self.nic);
        log::info!("{name} stays shut until the next start; `usnetd unbind {nic}` gives it back");
        Ok(())
    }
}

impl Drop for Takeover {
    fn drop(&mut self) {
        if let Err(error) = self.leave() {
            log::error!("{} may not be as it was: {error}", self.lower.name);
        }
    }
}

/// Deletes all by which the kernel would send on `lower` itself.
fn strip(netlink: &mut Netlink, lower: &Link) -> Result<(), Error> {
    let mut entries = netlink.entries_on(lower)?;
    entries.retain(|entry| entry.links() == [lower.index]);
    for entry in entries.iter().rev() {
        netlink.delete_entry(entry)?;
    }
    Ok(())
}

fn shutter_path(interface: &str, family: &str, name: &str) -> PathBuf {
    format!("/proc/sys/net/{family}/conf/{interface}/{name}").into()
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
            let path = shutter_path(interface, family, name);
            match File::options().write(true).open(&path) {
                Ok(file) => shutters.push(Self { name, path, file }),
                // The kernel lacks this family.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(cause) => return Err(Error::File { path, cause }),
            }
        }
        Ok(shutters)
    }

    fn set(&self, value: &str) -> Result<(), Error> {
        self.file
            .write_all_at(value.as_bytes(), 0)
            .map_err(Error::file(&self.path))
    }
}
