//! A VFIO container and the IOMMU groups in it.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::ops::RangeInclusive;
use std::path::Path;

use vfio_bindings::bindings::vfio::{VFIO_API_VERSION, VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE};

use crate::{Access, DmaSpace, Error, Iommu, Memory, PciDevice, VFIO_DRIVER, ioctl};

pub(crate) const NODE: &str = "/dev/vfio/vfio";

/// One set of IOMMU translations, shared by its groups.
pub(crate) struct Container {
    groups: BTreeMap<u32, File>,
    file: File,
}

impl Container {
    /// Opens a container that holds the groups of all `devices`.
    pub(crate) fn open(devices: &[PciDevice]) -> Result<Self, Error> {
        for device in devices {
            let (address, driver) = (device.address(), device.driver()?);
            if driver.as_deref() != Some(VFIO_DRIVER) {
                return Err(Error::WrongDriver { address, driver });
            }
        }
        let file = open_node(Path::new(NODE))?;
        let version = ioctl::api_version(&file).map_err(Error::during("ask VFIO's version"))?;
        if version.cast_unsigned() != VFIO_API_VERSION
            || !ioctl::has_type1v2(&file).unwrap_or(false)
        {
            return Err(Error::NoType1);
        }
        let groups = BTreeMap::new();
        let mut container = Self { groups, file };
        for device in devices {
            announce_idle_members(device, devices)?;
            container.add_group_of(device)?;
        }
        Ok(container)
    }

    fn add_group_of(&mut self, device: &PciDevice) -> Result<(), Error> {
        let iommu_group = device.iommu_group()?;
        let group = iommu_group.number();
        if self.groups.contains_key(&group) {
            return Ok(());
        }
        let file = open_node(&iommu_group.node())?;
        if !ioctl::is_viable(&file).map_err(Error::during("ask the IOMMU group's status"))? {
            let blockers = device.blockers()?;
            return Err(Error::NotViable { group, blockers });
        }
        let refused = |cause| Error::PlatformRefused { group, cause };
        ioctl::set_container(&file, &self.file).map_err(refused)?;
        // The type can be set only once, and only when there is a group.
        if self.groups.is_empty() {
            ioctl::set_type1v2(&self.file).map_err(refused)?;
        }
        self.groups.insert(group, file);
        Ok(())
    }

    /// Opens one of the devices given to [`Self::open`], which resets it.
    pub(crate) fn open_device(&self, device: &PciDevice) -> Result<File, Error> {
        let address = device.address();
        let group = self.groups.get(&device.iommu_group()?.number());
        let group = group.ok_or(Error::NoIommu(address))?;
        CString::new(address.to_string())
            .map_err(io::Error::from)
            .and_then(|name| ioctl::open_device(group, &name))
            .map_err(Error::during("open the device"))
    }

    pub(crate) fn into_dma_space(self) -> Result<DmaSpace, Error> {
        let ranges = ioctl::iommu_info(&self.file)
            .and_then(|info| iova_ranges(&info).ok_or(io::Error::other("needs Linux 5.4")))
            .map_err(Error::during("ask which addresses the IOMMU translates"))?;
        Ok(DmaSpace::of_container(self, ranges))
    }
}

impl Iommu for Container {
    fn map(&self, iova: u64, memory: &Memory, access: Access) -> io::Result<()> {
        ioctl::map(&self.file, iova, memory, access)
    }

    fn unmap(&self, iova: u64, len: u64) -> io::Result<()> {
        ioctl::unmap(&self.file, iova, len)
    }
}

/// Opening a group keeps every other process from all of its devices.
fn announce_idle_members(device: &PciDevice, opened: &[PciDevice]) -> Result<(), Error> {
    for member in device.iommu_group()?.members()? {
        let is_opened = opened
            .iter()
            .any(|other| other.address() == member.address());
        if !is_opened && member.driver()?.as_deref() == Some(VFIO_DRIVER) {
            let (idle, used) = (member.address(), device.address());
            log::info!(
                "{idle} shares an IOMMU group with {used}, so it stays idle while that is open"
            );
        }
    }
    Ok(())
}

fn open_node(path: &Path) -> Result<File, Error> {
    let opened = File::options().read(true).write(true).open(path);
    opened.map_err(|cause| Error::file(path, cause))
}

/// Finds the list of valid ranges in the capabilities that follow a `vfio_iommu_type1_info`.
fn iova_ranges(info: &[u32]) -> Option<Vec<RangeInclusive<u64>>> {
    let wide = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    let (mut previous, mut offset) = (0, *info.get(4)?);
    while offset > previous {
        let &[id, next, count, _, ref ranges @ ..] = info.get(offset as usize / 4..)? else {
            return None;
        };
        if id & 0xFFFF == VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE {
            let ranges = ranges.as_chunks().0.get(..count as usize)?.iter();
            return Some(
                ranges
                    .map(|&[a, b, c, d]| wide(a, b)..=wide(c, d))
                    .collect(),
            );
        }
        (previous, offset) = (offset, next);
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_ranges_behind_other_capabilities() {
        let header = [84, 3, 0x1000, 0, 24, 0];
        let mappings_left = [0x1_0003, 36, 65_535];
        let ranges = [
            0x1_0001,
            0,
            2,
            0,
            0,
            0,
            0xFEDF_FFFF,
            0,
            0xFEF0_0000,
            0,
            !0,
            0x7F,
        ];
        let info = [&header[..], &mappings_left, &ranges].concat();
        let expected = vec![0..=0xFEDF_FFFF, 0xFEF0_0000..=(1 << 39) - 1];
        assert_eq!(iova_ranges(&info), Some(expected));
        assert_eq!(iova_ranges(&info[..info.len() - 1]), None);
        assert_eq!(iova_ranges(&[24, 1, 0x1000, 0, 0, 0]), None);
        let in_a_circle = [40, 3, 0x1000, 0, 24, 0, 0x1_0003, 24, 0, 0];
        assert_eq!(iova_ranges(&in_a_circle), None);
    }
}
