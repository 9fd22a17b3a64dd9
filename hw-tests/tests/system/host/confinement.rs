//! What the running daemon has given up.

use std::fs;
use std::os::unix::net::UnixDatagram;

use rustix::thread::CapabilitySet;

use super::*;

const CONTROL: CapabilitySet = CapabilitySet::NET_ADMIN
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::IPC_LOCK);

/// The text of `/proc/PID/task/*/status`, for each thread that does not end while it is read.
fn statuses(daemon: &Process) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap();
    let files = threads.map(|thread| thread.unwrap().path().join("status"));
    Vec::from_iter(files.filter_map(|file| fs::read_to_string(file).ok()))
}

fn field<'a>(status: &'a str, name: &str) -> &'a str {
    let value = status.lines().find_map(|line| line.strip_prefix(name));
    value.unwrap().trim()
}

fn per_thread(daemon: &Process, name: &str) -> Vec<String> {
    let statuses = statuses(daemon);
    Vec::from_iter(statuses.iter().map(|status| field(status, name).to_owned()))
}

/// Whether a thread has the capabilities of its job and no others, and a filter of its own.
fn is_confined(status: &str) -> bool {
    let expected = match field(status, "Name:") {
        "usnetd" => CONTROL,
        "bridge" | "bridge-endpoint" => CapabilitySet::DAC_OVERRIDE,
        _ => CapabilitySet::empty(),
    };
    let set = |name| u64::from_str_radix(field(status, name), 16).unwrap();
    let filters = |status: &str| field(status, "Seccomp_filters:").parse::<u32>().unwrap();
    // The process's list is two programs, and so is the thread's.
    let inherited = filters(&fs::read_to_string("/proc/self/status").unwrap());
    ["CapPrm:", "CapEff:"].map(set) == [expected.bits(); 2]
        && ["CapInh:", "CapAmb:"].map(set) == [0; 2]
        && field(status, "NoNewPrivs:") == "1"
        && filters(status) >= inherited + 4
}

/// Has the daemon start every lasting kind of thread, and checks each.
fn check_every_thread(flags: &str) {
    let config = "legacy-socket = '/run/legacy'\n[[endpoint]]\npath = '/run/e'\nports = 'udp:53'";
    fs::write("/run/usnetd.toml", config).unwrap();
    let flags = format!("--config /run/usnetd.toml --workers 2 {flags}");
    let net = Network::model().args(&flags).start();
    let legacy = UnixDatagram::bind("/run/client").unwrap();
    let request = br#"{"RequestUDS":["usnet0",1]}"#;
    legacy.send_to(request, "/run/legacy").unwrap();
    let _capture = net.server.start(&mut command("usnetd capture"));

    let lasting = [
        "usnetd",
        "worker-0",
        "worker-1",
        "keeper",
        "cable",
        "report",
        "bans",
        "bridge",
        "bridge-endpoint",
        "bridge-legacy",
    ];
    eventually("every kind of thread", || {
        let names = per_thread(net.daemon(), "Name:");
        lasting.iter().all(|name| names.contains(&name.to_string()))
    });
    // A thread has its name a moment before it confines itself.
    eventually("every thread's confinement", || {
        let statuses = statuses(net.daemon());
        statuses.iter().all(|status| is_confined(status))
    });
}

#[test]
fn each_thread_keeps_only_what_its_job_needs() {
    isolated(|| check_every_thread(""));
}

#[test]
#[ignore = "needs root"]
fn as_another_user_each_thread_keeps_the_same() {
    isolated(|| check_every_thread("--user 900:901"));
}

#[test]
fn a_storm_of_signals_reaches_no_thread_that_may_not_handle_it() {
    isolated(|| {
        let mut net = Network::start();
        for _ in 0..2000 {
            net.daemon().signal(Signal::HUP);
        }
        assert!(net.stop_daemon().success());
    });
}

#[test]
#[ignore = "needs root"]
fn as_another_user_it_still_repairs() {
    isolated(|| {
        let mut net = Network::model()
            .args("--user 900:901 --cleanup-on-exit")
            .start();
        for (field, expected) in [
            ("Uid:", "900\t900\t900\t900"),
            ("Gid:", "901\t901\t901\t901"),
            ("Groups:", ""),
        ] {
            let values = per_thread(net.daemon(), field);
            assert!(values.iter().all(|value| value == expected), "{values:?}");
        }

        let before = configuration(KERNEL_INTERFACE);
        let index = net.server.link(KERNEL_INTERFACE).index;
        net.server.netlink().delete_link(index).unwrap();
        eventually("the repair", || configuration(KERNEL_INTERFACE) == before);
        check_kernel_reaches(&net.client, CLIENT_V4);
        assert!(net.stop_daemon().success());
        assert_eq!(interfaces(), ["lo"]);
        net.start_daemon();
    });
}

#[test]
#[ignore = "needs root"]
fn without_privilege_it_names_what_it_lacks() {
    isolated(|| {
        let line = complaint(&Host::here().as_user(900, 900), "run --nic tap:cable");
        assert!(line.contains("root"), "{line}");
        assert_eq!(interfaces(), ["lo"]);
    });
}
