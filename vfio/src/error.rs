//! What can go wrong, and what to do about it.

use std::io;
use std::path::{Path, PathBuf};

use crate::container::NODE;
use crate::{Blocker, PciAddress};

/// A failure of sysfs or VFIO. Each message is one line that gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Nothing is at that address.
    #[error("there is no PCI device {0}; `lspci -D` lists those that exist")]
    NoSuchDevice(PciAddress),
    /// No IOMMU covers the device.
    #[error(
        "{0} is in no IOMMU group; enable VT-d or AMD-Vi in the firmware and, on Intel, boot with intel_iommu=on"
    )]
    NoIommu(PciAddress),
    /// The device belongs to another driver, or to none.
    #[error("{address} is bound to {}, not to vfio-pci; bind it first", driver.as_deref().unwrap_or("no driver"))]
    WrongDriver {
        /// The device.
        address: PciAddress,
        /// Its present driver.
        driver: Option<String>,
    },
    /// A driver declined the device, or is not loaded.
    #[error(
        "{driver} did not take {address}; load it with `modprobe {driver}`, or see the kernel log for its reason"
    )]
    NotBound {
        /// The device.
        address: PciAddress,
        /// The driver that was asked.
        driver: String,
    },
    /// Kernel drivers hold other devices of the IOMMU group.
    #[error(
        "IOMMU group {group} is not viable; bind the rest of it to vfio-pci, or move the card to another slot: {}",
        blockers.iter().map(Blocker::to_string).collect::<Vec<_>>().join(", ")
    )]
    NotViable {
        /// The group's number.
        group: u32,
        /// The devices in the way.
        blockers: Vec<Blocker>,
    },
    /// Another process has the group open.
    #[error("another process is using {}, for this device or another in its IOMMU group; stop it first", .0.display())]
    Busy(PathBuf),
    /// A device node or sysfs file is out of this user's reach.
    #[error("no permission for {}; run as root, or give this user access to it", .0.display())]
    Denied(PathBuf),
    /// The node through which VFIO is opened does not exist.
    #[error(
        "/dev/vfio/vfio is missing; run `modprobe vfio` or, if that is loaded, `mknod -m 666 /dev/vfio/vfio c 10 196`"
    )]
    NoNode,
    /// The kernel's VFIO lacks the interface used here.
    #[error("the kernel offers no VFIO type 1 IOMMU; run `modprobe vfio_iommu_type1`")]
    NoType1,
    /// The kernel will not isolate the group on this machine.
    #[error(
        "the kernel refused to isolate IOMMU group {group}: {cause}; enable interrupt remapping, and check the kernel log for memory that the firmware reserves for the device (RMRR)"
    )]
    PlatformRefused {
        /// The group's number.
        group: u32,
        /// The kernel's answer.
        cause: io::Error,
    },
    /// Pinning more memory would pass `RLIMIT_MEMLOCK`.
    #[error(
        "DMA needs at least {needed} bytes of locked memory, but the limit is {limit}; raise it with `ulimit -l` or systemd's LimitMEMLOCK="
    )]
    LockedMemory {
        /// What is mapped already, and the region that was refused.
        needed: u64,
        /// The limit in bytes.
        limit: u64,
    },
    /// The container holds as many mappings as the kernel allows.
    #[error("the IOMMU takes no more mappings; raise vfio_iommu_type1's dma_entry_limit")]
    TooManyMappings,
    /// No range of device addresses is long enough.
    #[error("the IOMMU has no {0} bytes of address space left; map less memory")]
    NoAddressSpace(u64),
    /// A file could not be read, written or understood.
    #[error("{}: {cause}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// The kernel's answer.
        cause: io::Error,
    },
    /// Any other system call failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was being tried.
        action: &'static str,
        /// The kernel's answer.
        cause: io::Error,
    },
    /// A driver in this process has the device, or has lent out memory that it can reach.
    #[error(
        "a driver in this process is using the device or its memory; drop the driver and its pools first"
    )]
    Claimed,
    /// A list of devices has one of them twice.
    #[error("{0} is named twice; name each device once")]
    NamedTwice(PciAddress),
    /// The machine has too few interrupt vectors left.
    #[error(
        "the device needs {wanted} MSI-X vectors, but only {available} are to be had; use fewer queues"
    )]
    TooFewVectors {
        /// How many were asked for.
        wanted: usize,
        /// How many the kernel could give.
        available: usize,
    },
}

impl Error {
    pub(crate) fn file(path: &Path, cause: io::Error) -> Self {
        let path = path.to_owned();
        match cause.kind() {
            io::ErrorKind::PermissionDenied => Self::Denied(path),
            io::ErrorKind::ResourceBusy => Self::Busy(path),
            io::ErrorKind::NotFound if path == Path::new(NODE) => Self::NoNode,
            _ => Self::File { path, cause },
        }
    }

    /// For `map_err`: says what a failed system call was meant to do.
    pub fn during<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System {
            action,
            cause: cause.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_node_comes_with_its_remedy() {
        let error = Error::file(Path::new(NODE), io::ErrorKind::NotFound.into());
        assert!(error.to_string().contains("modprobe vfio"), "{error}");
    }

    #[test]
    fn other_failures_name_their_file() {
        let message = |kind: io::ErrorKind| Error::file(Path::new("/x"), kind.into()).to_string();
        assert!(message(io::ErrorKind::ResourceBusy).starts_with("another process is using /x"));
        assert!(message(io::ErrorKind::NotFound).starts_with("/x: "));
    }
}
