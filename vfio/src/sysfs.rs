//! PCI devices, their drivers and their IOMMU groups, as sysfs shows them.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use crate::{Error, PciAddress, PciId, VFIO_DRIVER};

const NETWORK_CLASS: u64 = 0x02;

/// Drivers that do no DMA of their own, and so may share a group with a VFIO device.
const HARMLESS_DRIVERS: [&str; 3] = [VFIO_DRIVER, "pci-stub", "pcieport"];

/// A sysfs tree: `/sys` by default.
#[derive(Clone, Debug)]
pub struct Sysfs {
    root: PathBuf,
}

impl Default for Sysfs {
    fn default() -> Self {
        Self::at("/sys")
    }
}

impl Sysfs {
    /// The tree under `root`.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Every PCI device, in order of address.
    pub fn devices(&self) -> Result<Vec<PciDevice>, Error> {
        self.devices_in(&self.pci("devices"))
    }

    /// The device at `address`.
    pub fn device(&self, address: PciAddress) -> Result<PciDevice, Error> {
        let path = self.pci("devices").join(address.to_string());
        if !path.exists() {
            return Err(Error::NoSuchDevice(address));
        }
        Ok(PciDevice {
            sysfs: self.clone(),
            address,
            path,
        })
    }

    /// Whether the named PCI driver is loaded.
    pub fn has_driver(&self, name: &str) -> bool {
        self.pci("drivers").join(name).exists()
    }

    fn pci(&self, entry: &str) -> PathBuf {
        self.root.join("bus/pci").join(entry)
    }

    fn devices_in(&self, directory: &Path) -> Result<Vec<PciDevice>, Error> {
        let names = list(directory)?;
        let addresses = names.iter().filter_map(|name| name.parse().ok());
        addresses.map(|address| self.device(address)).collect()
    }
}

/// A PCI function's folder in sysfs.
#[derive(Clone, Debug)]
pub struct PciDevice {
    sysfs: Sysfs,
    address: PciAddress,
    path: PathBuf,
}

impl PciDevice {
    /// Where it is.
    pub fn address(&self) -> PciAddress {
        self.address
    }

    /// What it is.
    pub fn id(&self) -> Result<PciId, Error> {
        Ok(PciId {
            vendor: self.hex_attribute("vendor")?,
            device: self.hex_attribute("device")?,
        })
    }

    /// Whether it is a network controller.
    pub fn is_network(&self) -> Result<bool, Error> {
        Ok(self.hex_attribute::<u64>("class")? >> 16 == NETWORK_CLASS)
    }

    /// The kernel driver that has it.
    pub fn driver(&self) -> Result<Option<String>, Error> {
        link_name(&self.path.join("driver"))
    }

    /// The network interface that a kernel driver made for it.
    pub fn interface(&self) -> Result<Option<String>, Error> {
        Ok(list(&self.path.join("net"))?.into_iter().next())
    }

    /// How many SR-IOV functions it has enabled. vfio-pci refuses a device that has any.
    pub fn virtual_functions(&self) -> Result<u32, Error> {
        let path = self.path.join("sriov_numvfs");
        read(&path)?.map_or(Ok(0), |text| {
            text.trim().parse().map_err(|_| malformed(&path))
        })
    }

    /// The smallest set of devices, this one among them, that the IOMMU can isolate.
    pub fn iommu_group(&self) -> Result<IommuGroup, Error> {
        let number = link_name(&self.path.join("iommu_group"))?
            .and_then(|name| name.parse().ok())
            .ok_or(Error::NoIommu(self.address))?;
        Ok(IommuGroup {
            sysfs: self.sysfs.clone(),
            number,
        })
    }

    /// The other members of its group whose drivers keep VFIO from using it.
    pub fn blockers(&self) -> Result<Vec<Blocker>, Error> {
        let mut blockers = Vec::new();
        for member in self.iommu_group()?.members()? {
            let address = member.address;
            if let Some(driver) = member.driver()?
                && address != self.address
                && !HARMLESS_DRIVERS.contains(&driver.as_str())
            {
                blockers.push(Blocker { address, driver });
            }
        }
        Ok(blockers)
    }

    /// Takes it from its driver, if it has one. That deletes its interface, addresses and routes.
    pub fn unbind(&self) -> Result<(), Error> {
        match self.driver()? {
            Some(_) => write(&self.path.join("driver/unbind"), self.address),
            None => Ok(()),
        }
    }

    /// Moves it to `driver`. After a failure it may have no driver: bind it to the old one again.
    pub fn bind(&self, driver: &str) -> Result<(), Error> {
        let is_bound = || Ok::<_, Error>(self.driver()?.as_deref() == Some(driver));
        let driver_override = self.path.join("driver_override");
        let mut probed = Ok(());
        if !is_bound()? {
            write(&driver_override, driver)?;
            probed = self
                .unbind()
                .and_then(|()| write(&self.sysfs.pci("drivers_probe"), self.address));
        }
        // Only vfio-pci needs the override to stay: any other driver knows its own devices.
        if driver != VFIO_DRIVER || !is_bound()? {
            write(&driver_override, "")?;
        }
        probed?;
        is_bound()?.then_some(()).ok_or_else(|| Error::NotBound {
            address: self.address,
            driver: driver.to_owned(),
        })
    }

    fn hex_attribute<T: TryFrom<u64>>(&self, name: &str) -> Result<T, Error> {
        let path = self.path.join(name);
        let text = read(&path)?.ok_or(Error::NoSuchDevice(self.address))?;
        hex(text.trim())
            .and_then(|value| value.try_into().ok())
            .ok_or_else(|| malformed(&path))
    }
}

/// A device whose driver keeps its IOMMU group from being used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blocker {
    /// The device.
    pub address: PciAddress,
    /// Its driver.
    pub driver: String,
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.address, self.driver)
    }
}

/// Devices that the IOMMU cannot tell apart.
#[derive(Clone, Debug)]
pub struct IommuGroup {
    sysfs: Sysfs,
    number: u32,
}

impl IommuGroup {
    /// The kernel's number for it.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The device node through which it is opened.
    pub fn node(&self) -> PathBuf {
        format!("/dev/vfio/{}", self.number).into()
    }

    /// Its PCI devices.
    pub fn members(&self) -> Result<Vec<PciDevice>, Error> {
        self.sysfs.devices_in(&self.path("devices"))
    }

    /// The device addresses that the platform keeps for itself.
    pub fn reserved_regions(&self) -> Result<Vec<ReservedRegion>, Error> {
        let path = self.path("reserved_regions");
        let text = read(&path)?.unwrap_or_default();
        let regions = text.lines().map(ReservedRegion::parse);
        regions
            .collect::<Option<_>>()
            .ok_or_else(|| malformed(&path))
    }

    fn path(&self, entry: &str) -> PathBuf {
        let relative = format!("kernel/iommu_groups/{}/{entry}", self.number);
        self.sysfs.root.join(relative)
    }
}

/// A range of device addresses that cannot be mapped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReservedRegion {
    /// Its first address.
    pub start: u64,
    /// Its last address.
    pub end: u64,
    /// The kernel's word for its use, such as `msi` or `direct`.
    pub kind: String,
}

impl ReservedRegion {
    /// Whether firmware does DMA here through the device, in which case VFIO refuses the group.
    pub fn forbids_vfio(&self) -> bool {
        self.kind == "direct"
    }

    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split_whitespace();
        Some(Self {
            start: hex(fields.next()?)?,
            end: hex(fields.next()?)?,
            kind: fields.next()?.to_owned(),
        })
    }
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

fn malformed(path: &Path) -> Error {
    Error::file(path, io::ErrorKind::InvalidData.into())
}

/// In sysfs a missing entry is an answer, not a failure.
fn optional<T>(path: &Path, result: io::Result<T>) -> Result<Option<T>, Error> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::file(path, cause)),
    }
}

fn read(path: &Path) -> Result<Option<String>, Error> {
    optional(path, fs::read_to_string(path))
}

fn link_name(path: &Path) -> Result<Option<String>, Error> {
    let target = optional(path, fs::read_link(path))?;
    Ok(target.and_then(|target| Some(target.file_name()?.to_str()?.to_owned())))
}

fn list(directory: &Path) -> Result<Vec<String>, Error> {
    let entries = optional(directory, fs::read_dir(directory))?;
    let mut names: Vec<String> = entries
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .collect();
    names.sort();
    Ok(names)
}

/// Writes one line in one call, as sysfs wants it.
fn write(path: &Path, value: impl fmt::Display) -> Result<(), Error> {
    fs::File::create(path)
        .and_then(|mut file| file.write_all(format!("{value}\n").as_bytes()))
        .map_err(|cause| Error::file(path, cause))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// One IOMMU group: a bridge, both ports of a card, and a function without a driver.
    fn tree() -> (tempfile::TempDir, PciDevice) {
        let root = tempfile::tempdir().unwrap();
        let group = root.path().join("kernel/iommu_groups/7");
        fs::create_dir_all(group.join("devices")).unwrap();
        let regions = "0x00000000bdf6e000 0x00000000bdf6efff direct\n0xfee00000 0xfeefffff msi\n";
        fs::write(group.join("reserved_regions"), regions).unwrap();
        for (address, driver) in [
            ("0000:00:01.0", Some("pcieport")),
            ("0000:03:00.0", Some("ixgbe")),
            ("0000:03:00.1", Some("ixgbe")),
            ("0000:03:00.2", None),
        ] {
            let device = root.path().join("bus/pci/devices").join(address);
            fs::create_dir_all(device.join("net/eth0")).unwrap();
            fs::write(device.join("vendor"), "0x8086\n").unwrap();
            fs::write(device.join("device"), "0x10fb\n").unwrap();
            fs::write(device.join("class"), "0x020000\n").unwrap();
            symlink(&group, device.join("iommu_group")).unwrap();
            symlink(&device, group.join("devices").join(address)).unwrap();
            if let Some(driver) = driver {
                let driver = root.path().join("bus/pci/drivers").join(driver);
                fs::create_dir_all(&driver).unwrap();
                symlink(driver, device.join("driver")).unwrap();
            }
        }
        let device = Sysfs::at(root.path()).device("03:00.0".parse().unwrap());
        (root, device.unwrap())
    }

    #[test]
    fn describes_a_device() {
        let (_root, device) = tree();
        assert_eq!(device.id().unwrap().to_string(), "8086:10fb");
        assert!(device.is_network().unwrap());
        assert_eq!(device.driver().unwrap().unwrap(), "ixgbe");
        assert_eq!(device.interface().unwrap().unwrap(), "eth0");
        assert_eq!(device.virtual_functions().unwrap(), 0);
        assert_eq!(device.sysfs.devices().unwrap().len(), 4);
        let absent = device.sysfs.device("04:00.0".parse().unwrap());
        assert!(matches!(absent, Err(Error::NoSuchDevice(_))));
    }

    #[test]
    fn names_what_keeps_a_group_from_vfio() {
        let (_root, device) = tree();
        let blockers = device.blockers().unwrap();
        assert_eq!(blockers.len(), 1);
        assert_eq!(blockers[0].to_string(), "0000:03:00.1 (ixgbe)");
        let regions = device.iommu_group().unwrap().reserved_regions().unwrap();
        let forbidding: Vec<_> = regions.iter().map(ReservedRegion::forbids_vfio).collect();
        assert_eq!(forbidding, [true, false]);
    }

    #[test]
    fn a_driver_that_declines_leaves_no_override() {
        let (root, device) = tree();
        let declined = device.bind(VFIO_DRIVER);
        assert!(matches!(declined, Err(Error::NotBound { .. })));
        let written = |path: &str| fs::read_to_string(root.path().join(path)).unwrap();
        assert_eq!(written("bus/pci/drivers/ixgbe/unbind"), "0000:03:00.0\n");
        assert_eq!(written("bus/pci/drivers_probe"), "0000:03:00.0\n");
        assert_eq!(
            written("bus/pci/devices/0000:03:00.0/driver_override"),
            "\n"
        );
    }

    #[test]
    fn only_vfio_pci_keeps_its_override_and_a_bound_device_stays_bound() {
        let (root, device) = tree();
        let (link, driver_override) = (
            device.path.join("driver"),
            device.path.join("driver_override"),
        );
        for (driver, kept) in [("ixgbe", "\n"), (VFIO_DRIVER, "before")] {
            fs::remove_file(&link).unwrap();
            symlink(driver, &link).unwrap();
            fs::write(&driver_override, "before").unwrap();
            device.bind(driver).unwrap();
            assert_eq!(fs::read_to_string(&driver_override).unwrap(), kept);
        }
        assert!(!root.path().join("bus/pci/drivers_probe").exists());
    }

    #[test]
    fn attributes_are_read_or_their_file_is_named() {
        let (_root, device) = tree();
        assert!(device.sysfs.has_driver("ixgbe") && !device.sysfs.has_driver(VFIO_DRIVER));
        fs::write(device.path.join("class"), "0x010802\n").unwrap();
        assert!(!device.is_network().unwrap());

        let count = device.path.join("sriov_numvfs");
        fs::write(&count, "4\n").unwrap();
        assert_eq!(device.virtual_functions().unwrap(), 4);
        for rubbish in [&b"four"[..], b"\xFF"] {
            fs::write(&count, rubbish).unwrap();
            let error = device.virtual_functions().unwrap_err().to_string();
            assert!(error.contains("sriov_numvfs"), "{error}");
        }
    }
}
