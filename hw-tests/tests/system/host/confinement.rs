//! What the running daemon has given up.

use std::fs;

use rustix::thread::CapabilitySet;

use super::*;

/// One field of `/proc/PID/status`, for each thread.
fn per_thread(daemon: &Process, field: &str) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap();
    let values = threads.map(|thread| {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(field));
        value.unwrap().trim().to_owned()
    });
    values.collect()
}

#[test]
fn every_thread_runs_under_seccomp() {
    isolated(|| {
        let modes = per_thread(Network::start().daemon(), "Seccomp:");
        assert!(
            modes.len() > 2 && modes.iter().all(|mode| mode == "2"),
            "{modes:?}"
        );
    });
}

#[test]
#[ignore = "needs root"]
fn as_another_user_it_keeps_three_capabilities_and_still_repairs() {
    isolated(|| {
        let mut net = Network::model()
            .args("--user 900:901 --cleanup-on-exit")
            .start();
        let allowed =
            CapabilitySet::NET_ADMIN | CapabilitySet::NET_BIND_SERVICE | CapabilitySet::IPC_LOCK;
        for (field, expected) in [
            ("Uid:", "900\t900\t900\t900"),
            ("Gid:", "901\t901\t901\t901"),
            ("Groups:", ""),
        ] {
            let values = per_thread(net.daemon(), field);
            assert!(values.iter().all(|value| value == expected), "{values:?}");
        }
        for set in per_thread(net.daemon(), "CapPrm:") {
            assert_eq!(u64::from_str_radix(&set, 16).unwrap() & !allowed.bits(), 0);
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
