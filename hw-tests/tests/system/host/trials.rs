//! `usnetd try` and `usnetd confirm`, and the warnings about ports that close.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, kill_process, kill_process_group};

use super::macvtap::{cabled_client, state};
use super::*;

const LOG: &str = "/run/usnetd/control.log";
const LOCKED_OUT: &str = "LOCKED OUT";

/// Starts a trial as a shell would, in a process group of its own, and waits until it is under way.
fn start_trial(flags: &str) -> Process {
    let trial = Host::here().start(command(&format!("usnetd try {flags}")).process_group(0));
    trial.wait_for_log("on trial");
    trial
}

fn pid(number: u32) -> Pid {
    Pid::from_raw(number.cast_signed()).unwrap()
}

fn only_child(parent: u32) -> u32 {
    let mut entries = std::fs::read_dir("/proc").unwrap().flatten();
    let child = entries.find_map(|entry| {
        let status = std::fs::read_to_string(entry.path().join("status")).ok()?;
        let number = entry.file_name().to_str()?.parse().ok()?;
        (status.contains(&format!("\nPPid:\t{parent}\n"))).then_some(number)
    });
    child.unwrap()
}

fn await_undoing(cause: &str) {
    eventually("the takeover to be undone", || {
        let log = std::fs::read_to_string(LOG).unwrap();
        log.contains(cause) && log.contains("was undone")
    });
}

#[test]
#[ignore = "needs root"]
fn a_trial_that_locks_its_user_out_is_undone_although_the_terminal_has_died() {
    isolated(|| {
        let client = cabled_client();
        let ssh = Host::here().kernel_echo((SERVER_V4, 22));
        let before = state();
        let trial = start_trial("--nic macvtap:eth0 --for 3s");
        kill_process_group(pid(trial.pid()), Signal::HUP).unwrap();
        trial.wait();
        assert!(trial.log().contains("tcp:22"), "{}", trial.log());
        await_undoing("no `usnetd confirm` came within 3s");
        assert_eq!(state(), before);
        check_echo(&client.connect(ssh), 1, 1000);
        assert!(complaint(&Host::here(), "confirm").contains("no trial"));
    });
}

#[test]
#[ignore = "needs root"]
fn a_trial_is_undone_when_any_part_of_it_fails() {
    isolated(|| {
        let _client = cabled_client();
        let before = state();
        for (depth, signal, cause) in [
            (0, Signal::INT, "was cancelled"),
            (1, Signal::KILL, "the guardian ended"),
            (2, Signal::KILL, "the daemon ended"),
            (2, Signal::TERM, "the daemon ended"),
        ] {
            let trial = start_trial("--nic macvtap:eth0 --for 1h");
            assert_ne!(state(), before);
            let victim = (0..depth).fold(trial.pid(), |parent, _| only_child(parent));
            kill_process(pid(victim), signal).unwrap();
            assert_eq!(trial.wait().code(), Some(1));
            assert!(trial.log().contains(cause), "{}", trial.log());
            assert_eq!(state(), before);
        }
        let mut unable = command("usnetd try --nic macvtap:eth0 --cpus 1000");
        assert_eq!(Host::here().output(&mut unable).status.code(), Some(1));
        assert_eq!(state(), before);
    });
}

#[test]
fn a_confirmed_trial_stays_and_another_leaves_nothing() {
    isolated(|| {
        let (server, before) = (Host::here(), interfaces());
        let trial = start_trial("--nic model:cable --for=1");
        assert_eq!(trial.wait().code(), Some(1));
        assert_eq!(interfaces(), before);

        let trial = start_trial("--nic tap:cable --address 192.0.2.1/24 --shield");
        assert!(trial.log().contains("the shield resets"), "{}", trial.log());
        assert!(complaint(&server, "try --nic tap:other").contains("stop it"));
        assert!(server.script("usnetd confirm").starts_with("Confirmed"));
        trial.finish();
        assert!(server.script("usnetd status").contains("192.0.2.1"));
    });
}

#[test]
#[ignore = "needs root"]
fn no_other_user_can_confirm() {
    isolated(|| {
        let trial = start_trial("--nic tap:cable");
        let everyone = std::os::unix::fs::PermissionsExt::from_mode(0o777);
        std::fs::set_permissions("/run/usnetd/control.trial", everyone).unwrap();
        let refusal = complaint(&Host::here().as_user(900, 900), "confirm");
        assert!(refusal.contains("another user"), "{refusal}");
        assert!(trial.is_running());
    });
}

/// What `usnetd run` logs at its start, when a `script` runs it from a login to this `server`.
fn warnings(script: &str, server: &str, flags: &str) -> String {
    let host = Host::here().with_env("SSH_CONNECTION", &format!("192.0.2.2 50000 {server}"));
    // No such processor exists, so the daemon ends after its warnings.
    let run = format!("usnetd run --nic tap:cable --address 192.0.2.1/24 --cpus 1000 {flags}");
    let output = host.output(Command::new("sh").args(["-c", &script.replace("RUN", &run)]));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn the_ports_that_close_are_named_and_the_callers_own_loudly() {
    isolated(|| {
        let (server, other) = (Host::here(), Host::new("other"));
        server.join("side", &other, "far");
        server.configure("side", &["198.51.100.1/24"]);
        let bind = |address| TcpListener::bind(address).unwrap();
        let _tcp = ["[::]:2222", "0.0.0.0:80", "127.0.0.1:81", "198.51.100.1:82"].map(bind);
        let _udp = [53, 68].map(|port| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)).unwrap());

        let log = warnings("RUN", "192.0.2.1 2222", "--kernel-port tcp:80");
        let named = log.lines().find_map(|line| line.split_once("lists them: "));
        let ports = named.expect(&log).1.split(", ");
        let ports = Vec::from_iter(ports.filter_map(|port| port.split(' ').next()));
        assert_eq!(ports, ["tcp:2222", "udp:53"]);
        assert!(log.contains(LOCKED_OUT) && log.contains("--kernel-port tcp:2222"));

        // As sudo does, this starts the daemon without the variable.
        let cleared = "env -u SSH_CONNECTION RUN; true";
        for (server, flags, is_locked_out) in [
            ("192.0.2.1 2222", "", true),
            (
                "192.0.2.1 2222",
                "--kernel-port tcp:2222:192.0.2.8/29",
                true,
            ),
            (
                "192.0.2.1 2222",
                "--kernel-port tcp:2222:192.0.2.0/29",
                false,
            ),
            ("198.51.100.1 2222", "", false),
        ] {
            let log = warnings(cleared, server, flags);
            assert_eq!(log.contains(LOCKED_OUT), is_locked_out, "{flags}: {log}");
        }
    });
}

#[test]
fn a_filter_or_a_ban_that_keeps_the_caller_out_is_named() {
    isolated(|| {
        let flags = "--kernel-port tcp:22 --config /run/usnetd.toml --ban-dir /run";
        let warnings = |filter: &str| {
            std::fs::write("/run/usnetd.toml", format!("[[filter]]\n{filter}")).unwrap();
            warnings("RUN", "192.0.2.1 22", flags)
        };
        for (filter, is_locked_out) in [
            ("allow = '2001:db8::/32'", true),
            ("ports = 'tcp:20-30'\ndeny = '192.0.2.0/24'", true),
            ("ports = ['udp:22', 'tcp:80']\nallow = []", false),
            ("allow = '192.0.2.2'", false),
        ] {
            let log = warnings(filter);
            assert_eq!(log.contains(LOCKED_OUT), is_locked_out, "{filter}: {log}");
        }
        let saved = "{\"version\":1}\n[{\"ban\":[{\"uid\":0},[\"192.0.2.2/32\"]]}]\n";
        std::fs::write("/run/usnet0.bans.a", saved).unwrap();
        assert!(warnings("deny = []").contains("from 192.0.2.2, is banned"));
    });
}
