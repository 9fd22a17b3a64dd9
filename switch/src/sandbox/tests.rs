//! Each case runs in a copy of this program, since no process can leave the sandbox.

use std::net::UdpSocket;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};
use std::sync::mpsc;
use std::{env, fs};

use rustix::net::{AddressFamily, SocketType};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use super::*;

const CASE: &str = "USNET_TEST_CASE";
const TEST: &str = "a_forbidden_call_is_named_and_fatal";

fn attempt(what: &str) {
    match what {
        "write" => drop(fs::write("/dev/null", "")),
        "packet" => drop(rustix::net::socket(
            AddressFamily::PACKET,
            SocketType::RAW,
            None,
        )),
        "program" => drop(Command::new("true").status()),
        "udp" => drop(UdpSocket::bind("127.0.0.1:0").unwrap()),
        "pair" => drop(UnixDatagram::pair().unwrap()),
        "thread" => thread::spawn(|| confine(Role::Closer)).join().unwrap(),
        "read" => drop(fs::read("/proc/self/stat").unwrap()),
        "panic" => panic!("on purpose"),
        _ => drop(std::hint::black_box(vec![1_u8; 1 << 24])),
    }
}

/// Makes an attempt on a thread that asks for its role before the sandbox is entered, or after.
fn run_case(case: &str) {
    let words = Vec::from_iter(case.split(' ').map(String::from));
    let [name, age, what] = words.try_into().unwrap();
    let role = Role::ALL
        .into_iter()
        .find(|role| format!("{role:?}") == name);
    let (has_asked, asked) = mpsc::channel();
    let (start, started) = mpsc::channel();
    let work = move || {
        role.into_iter().for_each(confine);
        has_asked.send(()).unwrap();
        started.recv().unwrap();
        attempt(&what);
    };
    set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
    // A thread that has ended by then must not be waited for.
    thread::spawn(|| confine(Role::Card)).join().unwrap();
    if age == "late" {
        restrict_process().unwrap();
    }
    let thread = thread::spawn(work);
    asked.recv().unwrap();
    if age == "early" {
        restrict_process().unwrap();
    }
    start.send(()).unwrap();
    thread.join().unwrap();
}

fn outcome(case: &str) -> Output {
    let mut copy = Command::new(env::current_exe().unwrap());
    copy.args([TEST, "--nocapture"]).env(CASE, case);
    let wants_backtrace = case.ends_with("panic");
    copy.env("RUST_BACKTRACE", u8::from(wants_backtrace).to_string());
    copy.output().unwrap()
}

fn is_fatal(case: &str) -> bool {
    let output = outcome(case);
    let is_fatal = output.status.signal() == Some(libc::SIGSYS);
    assert!(is_fatal || output.status.success(), "{case}: {output:?}");
    is_fatal
}

#[test]
fn a_forbidden_call_is_named_and_fatal() {
    if let Ok(case) = env::var(CASE) {
        return run_case(&case);
    }
    for what in ["write", "packet", "program"] {
        assert!(is_fatal(&format!("None early {what}")), "{what}");
    }
    let report = String::from_utf8(outcome("Worker late udp").stderr).unwrap();
    let expected = format!(
        "forbids system call {} to a Worker thread;",
        libc::SYS_socket
    );
    assert!(report.contains(&expected), "{report}");
}

#[test]
fn each_role_has_its_own_list() {
    for (index, role) in Role::ALL.into_iter().enumerate() {
        assert_eq!(role as usize, index);
        let allowed: &[&str] = match role {
            Role::Control => &["memory", "thread", "pair", "udp"],
            Role::RouteFollower => &["memory"],
            Role::Bridge => &["memory", "thread", "pair"],
            Role::Worker
            | Role::Card
            | Role::Report
            | Role::Bans
            | Role::Closer
            | Role::LegacyStack
            | Role::Endpoint => &["memory"],
        };
        for what in ["memory", "thread", "pair", "udp"] {
            for age in ["early", "late"] {
                let case = format!("{role:?} {age} {what}");
                assert_eq!(is_fatal(&case), !allowed.contains(&what), "{case}");
            }
        }
    }
}

#[test]
fn a_worker_cannot_read_a_file_but_can_still_panic() {
    assert!(!is_fatal("Control late read"));
    for (what, message) in [("read", "Unsupported"), ("panic", "on purpose")] {
        let output = outcome(&format!("Worker late {what}"));
        assert_eq!(output.status.code(), Some(101), "{output:?}");
        assert!(String::from_utf8(output.stderr).unwrap().contains(message));
    }
}
