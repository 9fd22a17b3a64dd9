//! Puts an interface's receive work on one core, as a card's interrupt affinity does.
//!
//! Linux can give that work a kernel thread, but no PID namespace shows it. So the part of this
//! program that stays outside finds the thread by the interface's name, and pins it.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::{env, fs, io, thread};

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_setaffinity};
use tempfile::TempDir;

use crate::meter;

const SOCKET: &str = "USNET_TEST_NAPI_SOCKET";
const SYSFS: &str = "/run/sysfs";

/// An interface name that no other namespace of the machine has.
pub(super) fn unique_name() -> String {
    format!("in{:08x}", fastrand::u32(..))
}

pub(super) fn poll_on_first_core(interface: &str) {
    // A sysfs shows the interfaces of the namespace that mounted it.
    fs::create_dir_all(SYSFS).unwrap();
    mount("sysfs", SYSFS, "sysfs", MountFlags::empty(), None).unwrap();
    fs::write(format!("{SYSFS}/class/net/{interface}/threaded"), "1").unwrap();
    unmount(SYSFS, UnmountFlags::empty()).unwrap();

    let mut outside = UnixStream::connect(env::var_os(SOCKET).unwrap()).unwrap();
    writeln!(outside, "{interface}").unwrap();
    let answer = io::read_to_string(outside).unwrap();
    assert_eq!(answer, "", "cannot pin a kernel thread, which needs root");
}

/// Serves the `copy` that runs inside, for as long as the result lives.
pub(crate) fn serve_requests(copy: &mut Command) -> anyhow::Result<Option<TempDir>> {
    // Without privilege there are two copies, and the outer one serves already.
    if env::var_os(SOCKET).is_some() {
        return Ok(None);
    }
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("napi");
    let listener = UnixListener::bind(&path)?;
    copy.env(SOCKET, path);
    thread::spawn(move || {
        for mut inside in listener.incoming().flatten() {
            let interface = BufReader::new(&inside).lines().next();
            if let Some(Err(error)) = interface.map(|name| pin(&name?)) {
                let _ = write!(inside, "{error}");
            }
        }
    });
    Ok(Some(folder))
}

fn pin(interface: &str) -> io::Result<()> {
    let prefix = format!("napi/{interface}");
    let thread = fs::read_dir("/proc")?.flatten().find(|entry| {
        fs::read_to_string(entry.path().join("comm")).is_ok_and(|name| name.starts_with(&prefix))
    });
    let pid = thread.and_then(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    let mut core = CpuSet::new();
    core.set(meter::cores()[0]);
    Ok(sched_setaffinity(
        Some(pid.ok_or(io::ErrorKind::NotFound)?),
        &core,
    )?)
}
