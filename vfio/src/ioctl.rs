//! VFIO's ioctls, each behind a safe function.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};
use std::ptr;

use vfio_bindings::bindings::vfio::{
    VFIO_BASE, VFIO_DMA_MAP_FLAG_READ, VFIO_DMA_MAP_FLAG_WRITE, VFIO_GROUP_FLAGS_VIABLE,
    VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_IRQ_SET_DATA_EVENTFD, VFIO_IRQ_SET_DATA_NONE,
    VFIO_PCI_MSIX_IRQ_INDEX, VFIO_TYPE, VFIO_TYPE1v2_IOMMU, vfio_group_status,
    vfio_iommu_type1_dma_map, vfio_iommu_type1_dma_unmap, vfio_irq_set, vfio_region_info,
};

use crate::{Access, Memory};

/// The requests, as offsets from `VFIO_BASE`.
#[derive(Clone, Copy)]
enum Request {
    ApiVersion = 0,
    CheckExtension = 1,
    SetIommu = 2,
    GroupStatus = 3,
    SetContainer = 4,
    DeviceFd = 6,
    RegionInfo = 8,
    SetIrqs = 10,
    Reset = 11,
    IommuInfo = 12,
    MapDma = 13,
    UnmapDma = 14,
}

/// # Safety
/// `argument` must be valid for all that the kernel reads and writes through it for `request`.
unsafe fn call<T>(file: &File, request: Request, argument: *mut T) -> io::Result<i32> {
    let number = (u32::from(VFIO_TYPE) << 8) + VFIO_BASE + request as u32;
    // SAFETY: the caller vouches for the argument.
    match unsafe { libc::ioctl(file.as_raw_fd(), number as libc::Ioctl, argument) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

fn call_with_value(file: &File, request: Request, value: u32) -> io::Result<i32> {
    let value = ptr::without_provenance_mut::<()>(value as usize);
    // SAFETY: the requests made through here take an integer or nothing, and touch no memory.
    unsafe { call(file, request, value) }
}

fn argsz<T: ?Sized>(argument: &T) -> u32 {
    u32::try_from(size_of_val(argument)).unwrap_or(u32::MAX)
}

pub(crate) fn api_version(container: &File) -> io::Result<i32> {
    call_with_value(container, Request::ApiVersion, 0)
}

pub(crate) fn has_type1v2(container: &File) -> io::Result<bool> {
    Ok(call_with_value(container, Request::CheckExtension, VFIO_TYPE1v2_IOMMU)? > 0)
}

pub(crate) fn set_type1v2(container: &File) -> io::Result<()> {
    call_with_value(container, Request::SetIommu, VFIO_TYPE1v2_IOMMU).map(drop)
}

/// `vfio_iommu_type1_info` and its chain of capabilities, in 32-bit words.
pub(crate) fn iommu_info(container: &File) -> io::Result<[u32; 1024]> {
    let mut info = [0; 1024];
    info[0] = argsz(&info);
    // SAFETY: the kernel writes no more than the size given in the first word.
    unsafe { call(container, Request::IommuInfo, &raw mut info) }?;
    Ok(info)
}

pub(crate) fn map(container: &File, iova: u64, memory: &Memory, access: Access) -> io::Result<()> {
    let mut map = vfio_iommu_type1_dma_map {
        argsz: 0,
        flags: match access {
            Access::Read => VFIO_DMA_MAP_FLAG_READ,
            Access::ReadWrite => VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE,
        },
        vaddr: memory.start().as_ptr() as u64,
        iova,
        size: memory.size() as u64,
    };
    map.argsz = argsz(&map);
    // SAFETY: the structure is the request's own. The device gains access to `memory` alone, whose
    // pages the kernel pins, and which gives out no references.
    unsafe { call(container, Request::MapDma, &raw mut map) }.map(drop)
}

pub(crate) fn unmap(container: &File, iova: u64, size: u64) -> io::Result<()> {
    let mut unmap = vfio_iommu_type1_dma_unmap {
        iova,
        size,
        ..Default::default()
    };
    unmap.argsz = argsz(&unmap);
    // SAFETY: the structure is the request's own, and no flag asks for data after it.
    unsafe { call(container, Request::UnmapDma, &raw mut unmap) }.map(drop)
}

pub(crate) fn is_viable(group: &File) -> io::Result<bool> {
    let mut status = vfio_group_status::default();
    status.argsz = argsz(&status);
    // SAFETY: the structure is the request's own.
    unsafe { call(group, Request::GroupStatus, &raw mut status) }?;
    Ok(status.flags & VFIO_GROUP_FLAGS_VIABLE != 0)
}

pub(crate) fn set_container(group: &File, container: &File) -> io::Result<()> {
    let mut descriptor = container.as_raw_fd();
    // SAFETY: the request reads one descriptor number.
    unsafe { call(group, Request::SetContainer, &raw mut descriptor) }.map(drop)
}

pub(crate) fn open_device(group: &File, name: &CStr) -> io::Result<File> {
    // SAFETY: the request reads a C string, and returns a new descriptor that nobody else owns.
    unsafe {
        call(group, Request::DeviceFd, name.as_ptr().cast_mut()).map(|fd| File::from_raw_fd(fd))
    }
}

pub(crate) fn region_info(device: &File, index: u32) -> io::Result<vfio_region_info> {
    let mut info = vfio_region_info {
        index,
        ..Default::default()
    };
    info.argsz = argsz(&info);
    // SAFETY: the structure is the request's own, and `argsz` leaves no room for capabilities.
    unsafe { call(device, Request::RegionInfo, &raw mut info) }?;
    Ok(info)
}

/// Gives MSI-X vector `n` the `n`th eventfd. With none, turns MSI-X off.
///
/// A result above zero is the number of vectors that could be had instead. MSI-X is then off.
pub(crate) fn set_msix(device: &File, eventfds: &[BorrowedFd<'_>]) -> io::Result<i32> {
    let data = match eventfds {
        [] => VFIO_IRQ_SET_DATA_NONE,
        _ => VFIO_IRQ_SET_DATA_EVENTFD,
    };
    let count = u32::try_from(eventfds.len()).map_err(io::Error::other)?;
    let flags = data | VFIO_IRQ_SET_ACTION_TRIGGER;
    let header: [u32; size_of::<vfio_irq_set>() / 4] =
        [0, flags, VFIO_PCI_MSIX_IRQ_INDEX, 0, count];
    let mut words = header.to_vec();
    words.extend(eventfds.iter().map(|fd| fd.as_raw_fd().cast_unsigned()));
    words[0] = argsz(words.as_slice());
    // SAFETY: the words are a `vfio_irq_set` followed by as many descriptors as it announces.
    unsafe { call(device, Request::SetIrqs, words.as_mut_ptr()) }
}

pub(crate) fn reset(device: &File) -> io::Result<()> {
    call_with_value(device, Request::Reset, 0).map(drop)
}
