//! The shield as a process: how it is confined, what outlives it, and what it outlives.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use rustix::net::RecvFlags;
use serde_json::{Value, json};
use socket2::{Domain, SockAddr, Socket, Type};
use usnet_channel::control::{Client, Code, Error, transport};
use usnet_hw_tests::*;
use usnet_shield::process::tether::{Report, VERSION};

const CONFIG: &str = "/run/usnetd.toml";
const SSH: u16 = 22;
const BGP: u16 = 179;

/// Sets what the next daemon starts with.
fn configure(lines: &str) {
    let ports = format!("kernel-port = ['tcp:{SSH}', 'tcp:{BGP}']");
    fs::write(CONFIG, format!("{ports}\n{lines}")).unwrap();
}

fn start(lines: &str) -> Network {
    configure(lines);
    let net = Network::tap().args(&format!("--config {CONFIG}")).start();
    if lines.contains("shield = true") {
        net.shield_pid();
    }
    net
}

/// Both ends of a connection between the two kernels.
struct Pair {
    server: TcpStream,
    client: TcpStream,
}

impl Pair {
    fn incoming(net: &Network, to: impl Into<SocketAddr>) -> Self {
        let [client, server] = connect(&net.client, &net.server, to.into());
        Self { server, client }
    }

    fn outgoing(net: &Network, to: impl Into<SocketAddr>) -> Self {
        let [server, client] = connect(&net.server, &net.client, to.into());
        Self { server, client }
    }

    /// One in each direction and version of IP.
    fn of_each_kind(net: &Network) -> [Self; 4] {
        [
            Self::incoming(net, (SERVER_V4, SSH)),
            Self::incoming(net, (SERVER_V6, SSH)),
            Self::outgoing(net, (CLIENT_V4, 443)),
            Self::outgoing(net, (CLIENT_V6, 443)),
        ]
    }

    /// The client speaks first, so that the server cannot open the way for it.
    #[track_caller]
    fn check(&self) {
        for (from, to) in [(&self.client, &self.server), (&self.server, &self.client)] {
            send_pattern(from, 1, 10_000);
            expect_pattern(to, 1, 10_000);
        }
    }

    /// Neither end sends anything to find out.
    #[track_caller]
    fn expect_resets(&self) {
        for mut end in [&self.server, &self.client] {
            let outcome = end.read(&mut [0]).map_err(|error| error.kind());
            assert_eq!(outcome, Err(ErrorKind::ConnectionReset), "{end:?}");
        }
    }
}

fn connect(from: &Host, to: &Host, address: SocketAddr) -> [TcpStream; 2] {
    let listener = to.run(|| TcpListener::bind(address)).unwrap();
    let opener = from.connect(address);
    let (accepted, seen_as) = listener.accept().unwrap();
    assert_eq!(seen_as, opener.local_addr().unwrap());
    accepted.set_read_timeout(Some(PATIENCE)).unwrap();
    [opener, accepted]
}

/// The processes of this name that have not ended.
fn processes(name: &str) -> Vec<u32> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Vec::from_iter(pids.filter(|pid| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        stat.contains(&format!("({name}) ")) && !stat.contains(") Z ")
    }))
}

#[track_caller]
fn expect_no_children() {
    eventually("the shield and the launcher to end", || {
        processes("usnetd-shield").is_empty() && processes("usnetd-launcher").is_empty()
    });
}

/// The local ends of the connections that `usnetd connections` lists.
fn listed(net: &Network) -> Vec<SocketAddr> {
    let report: Value = serde_json::from_str(&net.cli("connections --json")).unwrap();
    let locals = report.as_array().unwrap().iter().map(|row| &row["local"]);
    Vec::from_iter(locals.map(|local| local.as_str().unwrap().parse::<SocketAddr>().unwrap()))
}

#[test]
fn connections_outlive_the_daemon_whatever_its_successor_has_for_workers() {
    isolated(|| {
        let mut net = start("shield = true\nworkers = 2");
        let (pairs, pid) = (Pair::of_each_kind(&net), net.shield_pid());
        pairs.iter().for_each(Pair::check);
        net.kill_daemon();
        pairs
            .iter()
            .for_each(|pair| send_pattern(&pair.server, 2, 5000));
        net.start_daemon();
        pairs
            .iter()
            .for_each(|pair| expect_pattern(&pair.client, 2, 5000));

        assert!(net.stop_daemon().success());
        configure("shield = true\nworkers = 3");
        net.start_daemon();
        pairs.iter().for_each(Pair::check);
        assert_eq!(net.shield_pid(), pid);
        assert_eq!(processes("usnetd-shield"), [pid]);
        assert_eq!(net.status()["shield"]["outdated"], false);
    });
}

#[test]
fn when_the_shield_dies_or_hangs_both_ends_are_told_and_another_starts() {
    isolated(|| {
        let mut net = start("shield = true\nworkers = 2");
        for (signal, is_adopted) in [(Signal::KILL, false), (Signal::STOP, true)] {
            let pairs = Pair::of_each_kind(&net);
            pairs[0].check();
            if is_adopted {
                net.kill_daemon();
                net.start_daemon();
            }
            let pid = net.signal_shield(signal);
            pairs.iter().for_each(Pair::expect_resets);
            eventually("another shield", || net.shield_pid() != pid);
            assert_eq!(processes("usnetd-shield"), [net.shield_pid()]);
            assert_eq!(net.status()["shield"]["failures"], 1);
        }
        Pair::of_each_kind(&net).iter().for_each(Pair::check);
    });
}

/// The daemon sends such a peer no reset, since it has all that was written, and its end.
#[test]
fn a_half_closed_peer_is_told_by_the_next_shield() {
    isolated(|| {
        let net = start("shield = true");
        let mut pair = Pair::outgoing(&net, (CLIENT_V4, 443));
        pair.server.shutdown(Shutdown::Write).unwrap();
        assert_eq!(pair.client.read(&mut [0]).unwrap(), 0);
        eventually("the peer's ACK", || {
            net.cli("connections").contains("fin-wait-2")
        });
        net.signal_shield(Signal::KILL);
        eventually("the reset", || pair.client.take_error().unwrap().is_some());
    });
}

fn listen_as_shield() -> Socket {
    let path = "/run/usnetd/shield-usnet0/socket";
    let _ = fs::remove_file(path);
    let listener = Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap();
    listener.bind(&SockAddr::unix(path).unwrap()).unwrap();
    listener.listen(1).unwrap();
    listener
}

/// Starts a process that waits where a shield would, and greets the daemon as one of `version`.
/// It then makes an operator's request on a leg, if it gets one, and tells whether that was denied.
fn impostor(net: &Network, version: u32) -> Process {
    net.server.spawn_with(version, |version| {
        let listener = listen_as_shield();
        ready();
        let (tether, _) = listener.accept().unwrap();
        // The daemon must not believe it.
        let (threads, pid) = (1, 1);
        transport::send(
            &tether,
            &Report::Hello {
                version,
                threads,
                pid,
                binary: None,
            },
            &[],
        )
        .unwrap();
        if version != VERSION {
            // Only being killed ends this.
            return hear();
        }
        let mut buffer = [0; 256];
        let mut order = transport::receive(&tether, &mut buffer, RecvFlags::empty()).unwrap();
        let mut leg = Client::over(order.descriptors.remove(1)).unwrap();
        let _end = leg.attach(usnet_channel::DEFAULT_PAGES).unwrap();
        let answer = leg.call(&json!({"type": "status"}), &[]);
        tell(&matches!(answer, Err(Error::Refused(it)) if it.code == Code::Denied));
        hear::<()>();
    })
}

#[test]
fn a_shield_is_no_operator_and_one_of_another_version_is_replaced() {
    isolated(|| {
        let mut net = start("shield = true");
        for version in [VERSION, VERSION + 1] {
            let pid = net.shield_pid();
            net.kill_daemon();
            signal(pid, Signal::KILL);
            expect_no_children();
            let impostor = impostor(&net, version);
            net.start_daemon();
            if version == VERSION {
                assert!(impostor.hear::<bool>());
                assert_eq!(net.status()["services"][0]["pid"], impostor.pid());
                assert!(net.cli("status").contains("code of an earlier usnetd"));
                impostor.kill();
            } else {
                net.daemon().wait_for_log("another version");
                assert_eq!(impostor.wait().signal(), Some(libc::SIGKILL));
            }
        }
        Pair::incoming(&net, (SERVER_V4, SSH)).check();
    });
}

#[test]
fn a_shield_that_dies_with_its_daemon_leaves_no_connection_waiting() {
    isolated(|| {
        let mut net = start("shield = true");
        let (pairs, pid) = (Pair::of_each_kind(&net), net.shield_pid());
        net.kill_daemon();
        signal(pid, Signal::KILL);
        expect_no_children();
        net.start_daemon();
        pairs.iter().for_each(Pair::expect_resets);
    });
}

#[test]
fn while_no_shield_can_start_the_kernel_is_cut_off() {
    isolated(|| {
        let net = start("shield = true");
        let _sshd = TcpListener::bind((SERVER_V4, SSH)).unwrap();
        let folder = "/run/usnetd/shield-usnet0";
        fs::rename(folder, "/run/aside").unwrap();
        net.signal_shield(Signal::KILL);
        net.daemon().wait_for_log("no shield can start");
        assert!(net.cli("status").contains("Shield     DOWN"));

        let (cable, usnet0) = (net.cable(), net.usnet0());
        cable.send(&net.frame(&packet::syn((CLIENT_V4, 5000), (SERVER_V4, SSH))));
        eventually("the drop", || net.status()["drops"]["no_shield"] == 1);
        packet::assert_only_link_upkeep(&usnet0.drain());

        fs::rename("/run/aside", folder).unwrap();
        net.client.connect((SERVER_V4, SSH));
    });
}

#[test]
fn turning_it_on_or_off_resets_the_earlier_connections() {
    isolated(|| {
        let mut net = start("");
        assert!(net.status()["shield"].is_null());
        for lines in ["shield = true", ""] {
            let pairs = Pair::of_each_kind(&net);
            pairs.iter().for_each(Pair::check);
            assert!(net.stop_daemon().success());
            configure(lines);
            net.start_daemon();
            pairs.iter().for_each(Pair::expect_resets);
        }
        eventually("the shield to end", || {
            processes("usnetd-shield").is_empty()
        });
        Pair::incoming(&net, (SERVER_V4, SSH)).check();
    });
}

#[test]
fn no_shield_is_left_after_unbinding_or_cleaning_up() {
    isolated(|| {
        let mut net = start("shield = true");
        assert!(net.stop_daemon().success());
        assert_eq!(processes("usnetd-shield").len(), 1);
        net.cli(&format!("unbind tap:{CABLE}"));
        expect_no_children();

        configure("shield = true\ncleanup-on-exit = true");
        net.start_daemon();
        let pair = Pair::incoming(&net, (SERVER_V4, SSH));
        assert!(net.stop_daemon().success());
        pair.expect_resets();
        expect_no_children();
    });
}

#[test]
fn exempt_connections_need_no_shield_and_a_peer_cannot_choose_to_be_one() {
    isolated(|| {
        let mut net = start("shield = true\nshield-except = ['tcp:179']");
        let exempt = [
            Pair::incoming(&net, (SERVER_V4, BGP)),
            Pair::outgoing(&net, (CLIENT_V4, BGP)),
        ];
        let sshd = TcpListener::bind((SERVER_V6, SSH)).unwrap();
        let posing = Pair {
            client: (net.client).connect_from((CLIENT_V6, BGP).into(), (SERVER_V6, SSH).into()),
            server: sshd.accept().unwrap().0,
        };
        net.kill_daemon();
        fs::write(CONFIG, "shield = true\nshield-except = 'tcp:179'").unwrap();
        net.start_daemon();
        exempt.iter().chain([&posing]).for_each(Pair::check);
        assert_eq!(listed(&net), [(SERVER_V6, SSH).into()]);

        let pid = net.signal_shield(Signal::KILL);
        posing.expect_resets();
        eventually("another shield", || net.shield_pid() != pid);
        exempt.iter().for_each(Pair::check);
    });
}

#[test]
fn connections_to_an_exempt_port_outlive_turning_it_on_but_not_their_exemption() {
    isolated(|| {
        let mut net = start("");
        let pair = Pair::incoming(&net, (SERVER_V4, SSH));
        assert!(net.stop_daemon().success());
        configure("shield = true\nshield-except = 'tcp:22'");
        net.start_daemon();
        net.shield_pid();
        pair.check();

        assert!(net.stop_daemon().success());
        configure("shield = true");
        net.start_daemon();
        pair.expect_resets();
    });
}

#[test]
fn its_legs_do_not_count_against_the_operators_quota() {
    isolated(|| {
        let net = start("shield = true\nworkers = 9\n[[quota]]\nuser = 'root'\nchannels = 1");
        assert_eq!(net.status()["shield"]["threads"], 9);
    });
}

#[test]
fn the_operator_sees_its_connections_frames_and_counters() {
    isolated(|| {
        let net = start("shield = true");
        let mut pair = Pair::incoming(&net, (SERVER_V4, SSH));
        assert_eq!(listed(&net), [(SERVER_V4, SSH).into()]);
        let pid = net.shield_pid();
        assert!(
            net.cli("status")
                .contains(&format!("Shield     up, process {pid}"))
        );
        eventually("the metrics to count it", || {
            let metrics = net.cli("metrics");
            let mut lines = metrics.lines().filter(|line| line.ends_with(" 1"));
            metrics.contains("usnet_shield_up 1\n")
                && lines.any(|it| it.contains("\"shield\"") && it.contains("connections"))
        });

        let capture = net.server.start(&mut command("usnetd capture --port 22"));
        eventually("both legs in a capture", || {
            pair.client.write_all(b".").unwrap();
            capture.log().contains("shield#") && capture.log().contains("shield-inner#")
        });
    });
}

/// What each thread of `pid` has for `field` in its status.
fn per_thread(pid: u32, field: &str) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let statuses = threads.map(|thread| fs::read_to_string(thread.path().join("status")).unwrap());
    Vec::from_iter(statuses.map(|status| {
        let value = status.lines().find_map(|line| line.strip_prefix(field));
        value.unwrap().trim().to_owned()
    }))
}

fn check_confinement(user: &str, uid: u32) {
    let mut net = start(&format!("shield = true\nworkers = 2\n{user}"));
    net.kill_daemon();
    net.start_daemon();
    let adopted = net.signal_shield(Signal::KILL);
    eventually("another shield", || net.shield_pid() != adopted);
    let shield = net.shield_pid();
    assert_eq!(
        per_thread(shield, "Name:"),
        ["usnetd-shield", "shield-0", "shield-1"]
    );
    assert_eq!(per_thread(shield, "Seccomp:"), ["2"; 3]);
    for pid in [shield, processes("usnetd-launcher")[0]] {
        let all = |field, wanted: &str| per_thread(pid, field).iter().all(|it| it == wanted);
        assert!(all("CapPrm:", "0000000000000000") && all("NoNewPrivs:", "1"));
        assert!(all("Uid:", &[uid; 4].map(|id| id.to_string()).join("\t")));
    }

    // With an idle connection, a thread wakes for the daemon's check each second and little else.
    let pair = Pair::incoming(&net, (IpAddr::V4(SERVER_V4), SSH));
    pair.check();
    let wakeups = || -> u64 {
        let counts = per_thread(shield, "voluntary_ctxt_switches:");
        let others = per_thread(shield, "nonvoluntary_ctxt_switches:");
        let all = counts.iter().chain(&others);
        all.map(|count| count.parse::<u64>().unwrap()).sum()
    };
    eventually("the shield to sleep", || {
        let before = wakeups();
        std::thread::sleep(Duration::from_millis(300));
        wakeups() == before && per_thread(shield, "State:") == ["S (sleeping)"; 3]
    });
}

#[test]
fn it_has_no_privileges_and_sleeps_when_idle() {
    isolated(|| check_confinement("", 0));
}

#[test]
#[ignore = "needs root"]
fn a_listener_that_is_not_of_the_folders_owner_is_not_adopted() {
    isolated(|| {
        let mut net = start("shield = true\nuser = '900:901'");
        let pid = net.shield_pid();
        net.kill_daemon();
        signal(pid, Signal::KILL);
        expect_no_children();
        let listener = listen_as_shield();
        net.start_daemon();
        let (tether, _) = listener.accept().unwrap();
        assert_eq!((&tether).read(&mut [0]).unwrap(), 0);
        net.shield_pid();
        assert_eq!(net.status()["shield"]["failures"], 0);
    });
}

#[test]
#[ignore = "needs root"]
fn as_another_user_it_is_still_adopted_and_replaced() {
    isolated(|| check_confinement("user = '900:901'", 900));
}
