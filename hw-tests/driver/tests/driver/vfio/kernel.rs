//! A stand-in for the kernel's VFIO, as `linux/vfio.h` describes it.
//!
//! A test runs in a copy of this program that sees made-up folders at `/sys` and `/dev`. The
//! program's own `ioctl` takes the place of the C library's, so the code under test is unchanged.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};
use std::fs::{self, File};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::{FileExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::{env, slice, thread};

use libc::{EINVAL, ENOMEM, ENOTTY, EPERM};
use rustix::mount::mount_bind;
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::frames::shared_file;

const INSIDE: &str = "USNET_TEST_FAKE_VFIO";
const CONTAINER: &str = "/dev/vfio/vfio";
const TYPE1V2: usize = 3;
const MSIX: u32 = 2;

/// Where the regions are in a device's file.
pub(super) const BAR: u64 = 0x2000;
pub(super) const BAR_LEN: u32 = 0x1000;
pub(super) const CONFIG: u64 = 0x7000;

/// Each function's address, device ID, IOMMU group and driver.
const FUNCTIONS: [(&str, &str, &str, &str); 6] = [
    ("0000:00:01.0", "0x1901", "7", "pcieport"),
    ("0000:03:00.0", "0x10fb", "7", "vfio-pci"),
    ("0000:03:00.1", "0x10fb", "7", "vfio-pci"),
    ("0000:04:00.0", "0x1528", "8", "vfio-pci"),
    ("0000:05:00.0", "0x1572", "9", "vfio-pci"),
    ("0000:05:00.1", "0x10fb", "9", "ixgbe"),
];

#[derive(Default)]
pub(super) struct Kernel {
    pub(super) api_version: c_int,
    pub(super) lacks_type1: bool,
    pub(super) lacks_interrupt_remapping: bool,
    pub(super) lacks_memory: bool,
    /// The process's address, length and flags of each mapping, by the device's address.
    pub(super) mappings: BTreeMap<u64, (u64, u64, u32)>,
    pub(super) eventfds: Vec<u32>,
    pub(super) resets: usize,
    pub(super) log: String,
    devices: BTreeMap<String, File>,
    /// The groups in the newest container, and whether that has its IOMMU.
    groups: Vec<String>,
    has_iommu: bool,
}

pub(super) fn kernel() -> MutexGuard<'static, Kernel> {
    static KERNEL: LazyLock<Mutex<Kernel>> = LazyLock::new(Mutex::default);
    KERNEL.lock().unwrap_or_else(|poison| poison.into_inner())
}

/// The file behind a device that has been opened.
pub(super) fn device_file(address: &str) -> File {
    kernel().devices[address].try_clone().unwrap()
}

/// Runs the calling test on this kernel. It must be the test's only statement.
pub(super) fn on_fake_kernel(body: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        log::set_logger(&Logger).unwrap();
        log::set_max_level(log::LevelFilter::Info);
        return body();
    }
    let root = tempfile::tempdir().unwrap();
    let [sys, dev] = ["sys", "dev"].map(|name| root.path().join(name));
    populate(&sys, &dev);
    let mut copy = Command::new("/proc/self/exe");
    copy.args([thread::current().name().unwrap(), "--exact"])
        .env(INSIDE, "1");
    // SAFETY: the child has one thread and shares no descriptor table. These calls do not allocate
    // for paths as short as these.
    unsafe {
        copy.pre_exec(move || {
            unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)?;
            mount_bind(&sys, "/sys")?;
            Ok(mount_bind(&dev, "/dev")?)
        })
    };
    let output = copy.output().expect("cannot make a user namespace");
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("ok. 1 passed"), "{}: {text}", output.status);
}

fn populate(sys: &Path, dev: &Path) {
    fs::create_dir_all(dev.join("vfio")).unwrap();
    fs::write(dev.join("vfio/vfio"), "").unwrap();
    for (address, id, group, driver) in FUNCTIONS {
        let device = sys.join("bus/pci/devices").join(address);
        let members = sys.join("kernel/iommu_groups").join(group).join("devices");
        fs::create_dir_all(members.join(address)).unwrap();
        fs::create_dir_all(&device).unwrap();
        fs::write(device.join("vendor"), "0x8086\n").unwrap();
        fs::write(device.join("device"), id).unwrap();
        symlink(group, device.join("iommu_group")).unwrap();
        symlink(driver, device.join("driver")).unwrap();
        fs::write(dev.join("vfio").join(group), "").unwrap();
    }
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        kernel().log += &format!("{}\n", record.args());
    }

    fn flush(&self) {}
}

/// # Safety
/// As for the C library's.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(file: c_int, request: libc::Ioctl, argument: *mut c_void) -> c_int {
    // SAFETY: the caller vouches for the argument, and `errno` is this thread's own.
    unsafe {
        if request >> 8 != 0x3B || env::var_os(INSIDE).is_none() {
            let result = libc::syscall(libc::SYS_ioctl, file, request, argument);
            return result.try_into().unwrap_or(-1);
        }
        let answer = kernel().answer(&path_of(file), request & 0xFF, argument);
        answer.unwrap_or_else(|errno| {
            *libc::__errno_location() = errno;
            -1
        })
    }
}

fn path_of(file: c_int) -> String {
    let path = fs::read_link(format!("/proc/self/fd/{file}"));
    path.unwrap_or_default().display().to_string()
}

fn require(condition: bool, errno: c_int) -> Result<c_int, c_int> {
    condition.then_some(0).ok_or(errno)
}

fn wide(words: &[u32], at: usize) -> u64 {
    u64::from(words[at + 1]) << 32 | u64::from(words[at])
}

impl Kernel {
    /// # Safety
    /// `argument` is what the request takes.
    unsafe fn answer(
        &mut self,
        path: &str,
        request: libc::Ioctl,
        argument: *mut c_void,
    ) -> Result<c_int, c_int> {
        // A structure of at least `len` words. The first is its size in bytes.
        let structure = |len: usize| {
            // SAFETY: the requests for which this is called take such a structure.
            let words = unsafe {
                slice::from_raw_parts_mut(argument.cast(), *argument.cast::<u32>() as usize / 4)
            };
            require(words.len() >= len, EINVAL).map(|_| -> &mut [u32] { words })
        };
        let group = path
            .strip_prefix("/dev/vfio/")
            .filter(|_| path != CONTAINER);
        match (path, group, request) {
            (CONTAINER, _, 100) => {
                self.groups.clear();
                self.has_iommu = false;
                Ok(self.api_version)
            }
            (CONTAINER, _, 101) => Ok((argument.addr() == TYPE1V2 && !self.lacks_type1).into()),
            (CONTAINER, _, 102) => {
                require(!self.groups.is_empty() && !self.has_iommu, EINVAL)?;
                self.has_iommu = argument.addr() == TYPE1V2;
                require(!self.lacks_interrupt_remapping, EPERM)
            }
            (CONTAINER, _, 112) => {
                // One capability: the addresses below 2³⁹.
                structure(14)?[4..14].copy_from_slice(&[24, 0, 0x1_0001, 0, 1, 0, 0, 0, !0, 0x7F]);
                Ok(0)
            }
            (CONTAINER, _, 113) => {
                let map = structure(8)?;
                require(!self.lacks_memory, ENOMEM)?;
                let mapping = (wide(map, 2), wide(map, 6), map[1]);
                require(
                    self.mappings.insert(wide(map, 4), mapping).is_none(),
                    EINVAL,
                )
            }
            (CONTAINER, _, 114) => {
                let unmap = structure(6)?;
                let range = wide(unmap, 2)..wide(unmap, 2) + wide(unmap, 4);
                self.mappings.retain(|iova, _| !range.contains(iova));
                Ok(0)
            }
            (_, Some(group), 103) => {
                let is_blocked = FUNCTIONS
                    .iter()
                    .any(|&(.., at, driver)| (at, driver) == (group, "ixgbe"));
                structure(2)?[1] = (!is_blocked).into();
                Ok(0)
            }
            (_, Some(group), 104) => {
                // SAFETY: the request takes a descriptor's number.
                require(path_of(unsafe { *argument.cast() }) == CONTAINER, EINVAL)?;
                require(self.groups.iter().all(|other| other != group), EINVAL)?;
                self.groups.push(group.into());
                Ok(0)
            }
            (_, Some(group), 106) => {
                // SAFETY: the request takes a C string.
                let name = unsafe { CStr::from_ptr(argument.cast()) }.to_string_lossy();
                let is_member = FUNCTIONS
                    .iter()
                    .any(|&(address, _, at, _)| (address, at) == (&name, group));
                require(is_member && self.has_iommu, EINVAL)?;
                Ok(self.open_device(&name).into_raw_fd())
            }
            (_, None, 108) => {
                let info = structure(8)?;
                let (len, offset) = match info[2] {
                    0 => (BAR_LEN, BAR),
                    7 => (0x100, CONFIG),
                    _ => return Err(EINVAL),
                };
                info[4..].copy_from_slice(&[len, 0, offset.try_into().unwrap(), 0]);
                Ok(0)
            }
            (_, None, 110) => self.set_interrupts(structure(5)?),
            (_, None, 111) => {
                self.resets += 1;
                Ok(0)
            }
            _ => Err(ENOTTY),
        }
    }

    /// Its last driver has left DMA on, memory decoding off, and another bit set.
    fn open_device(&mut self, address: &str) -> File {
        let file = shared_file(&[0; 0x8000]).unwrap();
        file.write_all_at(&[0x86, 0x80, 0xFB, 0x10, 0x04, 0x04], CONFIG)
            .unwrap();
        self.devices
            .insert(address.into(), file.try_clone().unwrap());
        file
    }

    /// The machine has four vectors to spare.
    fn set_interrupts(&mut self, request: &[u32]) -> Result<c_int, c_int> {
        match *request {
            [_, 0x21, MSIX, 0, 0] if !self.eventfds.is_empty() => self.eventfds.clear(),
            [_, 0x24, MSIX, 0, (5..), ..] => return Ok(4),
            [_, 0x24, MSIX, 0, count @ (1..), ref eventfds @ ..]
                if self.eventfds.is_empty() && eventfds.len() == count as usize =>
            {
                self.eventfds = eventfds.into();
            }
            _ => return Err(EINVAL),
        }
        Ok(0)
    }
}
