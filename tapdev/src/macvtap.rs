//! Finding a macvtap interface's character device.
//!
//! `/dev/tapN` is named after an interface index, which is unique only within a network namespace,
//! and `/sys` shows the namespace of whoever mounted it. So neither is taken on trust.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{Dev, FileType, Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};

use crate::error::Context;
use crate::tap::OPEN_FLAGS;
use crate::{Netlink, Result};

pub(crate) fn open(name: &str) -> Result<OwnedFd> {
    let index = Netlink::open()?.link(name)?.index;
    device_number(name, index)
        .and_then(|device| open_device(index, device))
        .doing(format_args!("open the macvtap device of {name}"))
}

fn device_number(name: &str, index: u32) -> io::Result<Dev> {
    let sysfs = private_mount("sysfs").or_else(|_| File::open("/sys").map(OwnedFd::from))?;
    let path = format!("class/net/{name}/macvtap/tap{index}/dev");
    let file = rustix::fs::openat(sysfs, path, OFlags::CLOEXEC, Mode::empty())?;
    let text = io::read_to_string(File::from(file))?;
    let parse = || {
        let (major, minor) = text.trim().split_once(':')?;
        Some(rustix::fs::makedev(
            major.parse().ok()?,
            minor.parse().ok()?,
        ))
    };
    parse().ok_or_else(|| io::ErrorKind::InvalidData.into())
}

fn open_device(index: u32, device: Dev) -> io::Result<OwnedFd> {
    let path = format!("/dev/tap{index}");
    if rustix::fs::stat(&path).is_ok_and(|node| node.st_rdev == device) {
        return Ok(rustix::fs::open(path, OPEN_FLAGS, Mode::empty())?);
    }
    let folder = private_mount("tmpfs")?;
    let mode = Mode::RUSR | Mode::WUSR;
    rustix::fs::mknodat(&folder, "tap", FileType::CharacterDevice, mode, device)?;
    Ok(rustix::fs::openat(
        folder,
        "tap",
        OPEN_FLAGS,
        Mode::empty(),
    )?)
}

/// A file system that is mounted nowhere, and goes with its descriptor.
fn private_mount(kind: &str) -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&context)?;
    let flags = FsMountFlags::FSMOUNT_CLOEXEC;
    Ok(rustix::mount::fsmount(
        context,
        flags,
        MountAttrFlags::empty(),
    )?)
}
