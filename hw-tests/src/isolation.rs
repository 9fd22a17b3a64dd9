//! Running this program again in namespaces of its own.
//!
//! The copy is the first process of a new PID namespace, so when it ends, for whatever reason, the
//! kernel kills all that it started, and the mounts and interfaces go with them. Without privilege
//! there is one more step before that: a copy that is root in a new user namespace.
#![allow(unsafe_code)]

use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command, ExitCode, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{Resource, Signal};
use rustix::thread::{CapabilitySet, UnshareFlags};

use crate::{host, programs, service};

/// Set in the copy that is inside the namespaces.
const INSIDE: &str = "USNET_TEST_INSIDE";
/// Set in the copy that is only in the user namespace.
const HALFWAY: &str = "USNET_TEST_HALFWAY";
/// The exit code of a test that ran to its end. The harness exits with 0 if it found no such test.
const PASSED: i32 = 86;

/// Runs the calling test in private namespaces, for at most two minutes.
///
/// This must be the test's first statement, because whatever comes before it is run again.
pub fn isolated(body: impl FnOnce()) {
    isolated_for(Duration::from_secs(120), body);
}

/// Like [`isolated`], with another time limit.
pub fn isolated_for(limit: Duration, body: impl FnOnce()) {
    if is_inside() {
        settle().expect("cannot prepare the test's namespaces");
        body();
        // SAFETY: it only ends the process. `exit` would have the socket library wait for the daemon
        // that the test has ended.
        unsafe { libc::_exit(PASSED) };
    }
    if env::var_os(HALFWAY).is_some() {
        process::exit(run_copy(same_command()).unwrap().into());
    }

    let thread = thread::current();
    let test = thread.name().expect("call this on the test's own thread");
    let (output, writer) = io::pipe().unwrap();
    let mut copy = Command::new(env::current_exe().unwrap());
    copy.args([test, "--exact", "--include-ignored", "--nocapture", "-q"])
        .stdin(Stdio::null())
        .stdout(writer.try_clone().unwrap())
        .stderr(writer);
    let status = with_copy(copy, |child| {
        let in_time = relay(output, Instant::now() + limit);
        if !in_time {
            child.kill().unwrap();
        }
        let status = child.wait().unwrap();
        assert!(in_time, "the test did not finish within {limit:?}");
        status
    });
    let status = status.unwrap();
    assert!(status.code() == Some(PASSED), "the test failed ({status})");
}

/// Runs a program's `main` in private namespaces, with the same arguments and terminal.
///
/// The program also serves as `usnetd` there, so `cargo run` need not build a second binary.
pub fn isolated_main(main: impl FnOnce() -> ExitCode) -> ExitCode {
    isolated_main_with(|_| Ok(()), main)
}

/// Like [`isolated_main`]. `outside` is first given the command that will run `main`, and what it
/// returns lives in the machine's own namespaces until that has ended.
pub fn isolated_main_with<T>(
    outside: impl FnOnce(&mut Command) -> Result<T>,
    main: impl FnOnce() -> ExitCode,
) -> ExitCode {
    if programs::called_as_daemon() {
        return usnetd::main();
    }
    programs::serve_as_daemon();
    crate::process::keep_quiet();
    let outcome = if is_inside() {
        settle().map(|()| main())
    } else {
        let mut copy = same_command();
        outside(&mut copy).and_then(|_kept| run_copy(copy).map(ExitCode::from))
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

/// Whether this process is in the private namespaces, where it may change the network at will.
pub(crate) fn is_inside() -> bool {
    env::var_os(INSIDE).is_some()
}

/// Whether the harness, not the test, printed `line`.
pub(crate) fn is_harness_chatter(line: &str) -> bool {
    line.is_empty() || line == "running 1 test"
}

/// Prints `output` where the harness captures it. Returns whether it ended before `deadline`.
fn relay(output: io::PipeReader, deadline: Instant) -> bool {
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        let mut lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
        lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
    });
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        match lines.recv_timeout(left) {
            Ok(line) if is_harness_chatter(&line) => {}
            Ok(line) => eprintln!("{line}"),
            Err(RecvTimeoutError::Disconnected) => return true,
            Err(RecvTimeoutError::Timeout) => break,
        }
    }
    false
}

/// This program with the same arguments.
pub(crate) fn same_command() -> Command {
    let mut command = Command::new(programs::own_path());
    command.args(env::args_os().skip(1));
    command
}

/// Runs a `copy` of this program one step further in, and returns its exit code.
fn run_copy(copy: Command) -> Result<u8> {
    let status = with_copy(copy, Child::wait)??;
    Ok(status
        .code()
        .and_then(|code| code.try_into().ok())
        .unwrap_or(1))
}

/// Starts `copy` one step further in and lets `supervise` wait for it.
///
/// That takes a thread of its own, which the new namespaces stick to, and whose end kills the copy.
fn with_copy<T>(mut copy: Command, supervise: impl FnOnce(&mut Child) -> T) -> Result<T> {
    let (started, child) = mpsc::channel();
    let (_supervising, done) = mpsc::channel::<()>();
    thread::spawn(move || {
        let child = spawn_further_in(&mut copy).context(
            "cannot create namespaces: run as root, or allow user namespaces \
             (on Ubuntu: sysctl kernel.apparmor_restrict_unprivileged_userns=0)",
        );
        drop(copy);
        let _ = started.send(child);
        let _ = done.recv();
    });
    Ok(supervise(&mut child.recv()??))
}

fn spawn_further_in(copy: &mut Command) -> io::Result<Child> {
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN;
    let privileged = rustix::thread::capabilities(None)?
        .effective
        .contains(needed);
    // A developer's own settings would lead the library to a daemon outside the test.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("USNET_") && !text.starts_with("USNET_TEST_") {
            copy.env_remove(&name);
        }
    }
    if privileged || env::var_os(HALFWAY).is_some() {
        unshare(UnshareFlags::NEWPID | UnshareFlags::NEWNS | UnshareFlags::NEWNET)?;
        copy.env(INSIDE, "1");
    } else {
        become_root_in_user_namespace(copy);
        copy.env(HALFWAY, "1");
    }
    let die_with_parent =
        || rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).map_err(Into::into);
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { copy.pre_exec(die_with_parent) }.spawn()
}

fn become_root_in_user_namespace(command: &mut Command) {
    let user = format!("0 {} 1", rustix::process::geteuid().as_raw());
    let group = format!("0 {} 1", rustix::process::getegid().as_raw());
    let enter = move || {
        unshare(UnshareFlags::NEWUSER)?;
        for (path, text) in [
            (c"/proc/self/setgroups", "deny"),
            (c"/proc/self/uid_map", &user),
            (c"/proc/self/gid_map", &group),
        ] {
            let file = rustix::fs::open(path, OFlags::WRONLY, Mode::empty())?;
            rustix::io::write(file, text.as_bytes())?;
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(enter) };
}

/// Gives the calling thread new namespaces.
pub(crate) fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    assert!(!namespaces.contains(UnshareFlags::FILES));
    // SAFETY: the descriptor table stays shared, so every descriptor stays valid on every thread.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces) }?)
}

/// Becomes the service that this process was started as, or else furnishes the new namespaces.
fn settle() -> Result<()> {
    service::run_if_asked();
    anyhow::ensure!(process::id() == 1, "{INSIDE} must not be set by hand");

    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    mount_change("/", private).context("cannot make the mounts private")?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount("proc", "/proc", "proc", flags | MountFlags::NOEXEC, None)
        .context("cannot mount /proc")?;
    mount("tmpfs", "/run", "tmpfs", flags, c"mode=755").context("cannot mount /run")?;
    programs::install().context("cannot install the programs under test")?;

    let mut descriptors = rustix::process::getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    rustix::process::setrlimit(Resource::Nofile, descriptors)?;
    host::raise_loopback();
    Ok(())
}
