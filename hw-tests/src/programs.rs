//! Puts the binaries that Cargo built beside the tests where every user can run them by name.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs, io};

use rustix::mount::mount_bind;

/// Comes first in the `PATH` of every program that a host starts.
const DIRECTORY: &str = "/run/bin";
const DAEMON: &str = "usnetd";
/// The daemon as this package builds it, since Cargo gives a test only its own package's binaries.
const BUILT_DAEMON: &str = "test-usnetd";

static SERVES_AS_DAEMON: AtomicBool = AtomicBool::new(false);

/// Makes this program the `usnetd` that hosts run.
pub(crate) fn serve_as_daemon() {
    SERVES_AS_DAEMON.store(true, Ordering::Relaxed);
}

pub(crate) fn called_as_daemon() -> bool {
    let name = env::args_os().next().unwrap_or_default();
    Path::new(&name).ends_with(DAEMON)
}

/// The running program, by a path that any user may follow once [`install`] has run.
pub(crate) fn own_path() -> PathBuf {
    let built = env::current_exe().expect("cannot find the running program");
    let installed = installed_path(&built);
    if installed.exists() { installed } else { built }
}

fn installed_path(program: &Path) -> PathBuf {
    Path::new(DIRECTORY).join(program.file_name().unwrap_or_default())
}

pub(crate) fn search_path() -> OsString {
    let mut path = OsString::from(DIRECTORY);
    path.push(":");
    path.push(env::var_os("PATH").unwrap_or_default());
    path.push(":/usr/sbin:/sbin");
    path
}

/// Whether hosts can run a program of this name.
pub fn is_installed(program: &str) -> bool {
    env::split_paths(&search_path()).any(|directory| directory.join(program).is_file())
}

/// Fills the directory with this program, the daemon and every `example-*`.
pub(crate) fn install() -> io::Result<()> {
    fs::create_dir(DIRECTORY)?;
    let this = env::current_exe()?;
    let daemon = installed_path(Path::new(DAEMON));
    bind(&this, &installed_path(&this))?;
    if SERVES_AS_DAEMON.load(Ordering::Relaxed) {
        return symlink(installed_path(&this), daemon);
    }

    // A test binary is in `deps`, and the package's binaries are one level up.
    let built = this.ancestors().nth(2).ok_or(io::ErrorKind::NotFound)?;
    for entry in fs::read_dir(built)? {
        let program = entry?.path();
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        if name == BUILT_DAEMON {
            bind(&program, &daemon)?;
        } else if name.starts_with("example-") && program.extension().is_none() {
            bind(&program, &installed_path(&program))?;
        }
    }
    Ok(())
}

/// A link would not do: the build directory may be closed to other users.
fn bind(program: &Path, place: &Path) -> io::Result<()> {
    fs::File::create(place)?;
    Ok(mount_bind(program, place)?)
}
