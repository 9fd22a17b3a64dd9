//! `usnetd ban`, `unban` and `bans`.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use super::*;

const LIST: &str = "/run/list.txt";

fn bans(net: &Network) -> Vec<String> {
    let bans: Vec<Value> = serde_json::from_str(&net.cli("bans --json")).unwrap();
    Vec::from_iter(bans.iter().map(|it| it["network"].as_str().unwrap().into()))
}

/// Whether `command` succeeds on `host`, and what it writes to standard error.
pub(super) fn attempt(host: &Host, command: &mut Command) -> (bool, String) {
    let output = host.output(command);
    let errors = String::from_utf8(output.stderr).unwrap();
    (output.status.success(), errors)
}

#[track_caller]
fn assert_reset(mut stream: impl Read) {
    let error = stream.read(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}

fn ends_idle_connections(flags: &str) {
    let flags = format!("--kernel-port tcp:22 --workers 2 {flags}");
    let net = Network::tap().args(&flags).start();
    let probe = |family: Family| packet::syn(family.client(9), family.server(22));
    for family in [V4, V6] {
        let service = usnet_sockets::TcpListener::bind(family.server(80)).unwrap();
        let kernel = TcpListener::bind(family.server(22)).unwrap();
        let listener = net.client.run(|| TcpListener::bind(family.client(443)));
        let listener = listener.unwrap();
        let [to_service, to_kernel] = [80, 22].map(|port| net.client.connect(family.server(port)));
        let (at_service, at_kernel) = (service.accept().unwrap().0, kernel.accept().unwrap().0);
        let outgoing = net.server.connect(family.client(443));
        let (incoming, _) = listener.accept().unwrap();
        at_service.set_read_timeout(Some(PATIENCE)).unwrap();
        for stream in [&at_kernel, &incoming] {
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
        }

        net.cli(&format!("ban {}", family.client));
        assert_reset(at_service);
        for stream in [to_service, at_kernel, to_kernel, outgoing, incoming] {
            assert_reset(stream);
        }
        assert_refused(&net.server, family.client(443));
        await_drop(&net, "banned", &probe(family));
        net.cli(&format!("unban {}", family.client));
        net.client.connect(family.server(80));
    }
}

#[test]
fn a_ban_ends_idle_connections_at_both_ends() {
    isolated(|| ends_idle_connections(""));
}

#[test]
fn a_ban_ends_shielded_connections_at_both_ends() {
    isolated(|| ends_idle_connections("--shield"));
}

fn outlive_restarts(flags: &str) {
    let mut net = Network::tap().args(flags).start();
    net.cli("ban 198.51.100.0/24 203.0.113.7 192.0.2.66");
    net.cli("ban 2001:db8:1::/48 --for 1h");
    net.cli("unban 203.0.113.0/24");
    net.cli("ban 192.0.2.67 --for 1s");
    net.kill_daemon();
    net.start_daemon();
    let lasting = ["192.0.2.66/32", "198.51.100.0/24", "2001:db8:1::/48"];
    eventually("the short ban to end", || bans(&net) == lasting);
    let probe = Probe::new(&net);
    let from = |peer| packet::ping(ip(peer), SERVER_V4, 1, b"let in");
    probe.drops("banned", &from("192.0.2.66"));
    probe.send(&from("192.0.2.67"));
    (probe.cable).expect("an answer", |frame| packet::contains(frame, b"let in"));
    assert!(net.cli("bans").contains("# by root, 59m") || net.cli("bans").contains(", 1h "));
    assert_eq!(net.status()["firewall"]["bans"], 3);

    net.cli("unban 0.0.0.0/0");
    assert!(net.stop_daemon().success());
    net.start_daemon();
    assert_eq!(bans(&net), lasting[2..]);
    let ping = packet::ping(ip("2001:db8:1::1"), SERVER_V6, 1, b"");
    await_drop(&net, "banned", &ping);
}

#[test]
fn bans_outlive_restarts_and_end_on_time() {
    isolated(|| outlive_restarts(""));
}

#[test]
#[ignore = "needs root"]
fn bans_are_saved_as_another_user_too() {
    isolated(|| outlive_restarts("--user 900:901"));
}

#[test]
fn bans_are_kept_in_a_units_state_directory() {
    isolated(|| {
        let net = Network::tap().env("STATE_DIRECTORY", "/run/disk:/run/other");
        net.start().cli("ban 192.0.2.66");
        let saved = ["a", "b"].map(|it| fs::read_to_string(format!("/run/disk/usnet0.bans.{it}")));
        assert!(saved.map(Result::unwrap).concat().contains("192.0.2.66/32"));
    });
}

#[test]
fn without_a_folder_for_them_bans_still_hold() {
    isolated(|| {
        let net = Network::tap().args("--ban-dir /dev/null/bans").start();
        let (succeeded, errors) = attempt(&net.server, &mut command("usnetd ban 192.0.2.66"));
        assert!(
            succeeded && errors.contains("will not outlive a restart"),
            "{errors}"
        );
        assert_eq!(bans(&net), ["192.0.2.66/32"]);
    });
}

#[test]
fn a_list_loads_whole_or_not_at_all() {
    isolated(|| {
        let net = Network::tap().start();
        let from_stdin = |verb| {
            let mut command = command(&format!("usnetd {verb} --file -"));
            attempt(&net.server, command.stdin(fs::File::open(LIST).unwrap()))
        };
        let list = "\u{feff}; a list\r\n198.51.100.0/24 ; SBL1\r\n\r\n2001:db8:1::1\r\n";
        fs::write(LIST, format!("{list}198.51.100\r\n")).unwrap();
        let (succeeded, errors) = from_stdin("ban");
        assert!(
            !succeeded && errors.contains("standard input: line 5: "),
            "{errors}"
        );
        assert!(bans(&net).is_empty());

        fs::write(LIST, list).unwrap();
        net.cli(&format!("ban --file {LIST} --for 1d"));
        assert_eq!(bans(&net), ["198.51.100.0/24", "2001:db8:1::1/128"]);
        let (succeeded, errors) = attempt(&net.server, &mut command("usnetd unban 198.51.100.7"));
        assert!(
            !succeeded && errors.contains("a part of 198.51.100.0/24"),
            "{errors}"
        );
        fs::write(LIST, net.cli("bans")).unwrap();
        assert!(from_stdin("unban").0 && bans(&net).is_empty());
    });
}

#[test]
fn an_operator_is_warned_of_banning_their_own_login_or_the_gateway() {
    isolated(|| {
        let net = Network::tap().start();
        let login = (net.server).with_env("SSH_CONNECTION", "198.51.100.7 40000 192.0.2.1 22");
        let ban = |rest| attempt(&login, &mut command(&format!("usnetd ban {rest}")));
        let (succeeded, errors) = ban("198.51.100.0/24");
        assert!(!succeeded && errors.contains("lock you out"), "{errors}");
        assert!(bans(&net).is_empty());
        assert_eq!(ban("198.51.100.8"), (true, String::new()));
        assert!(ban("198.51.100.0/24 --force").0);
        let (succeeded, errors) = ban("192.0.2.0/30");
        assert!(
            succeeded && errors.contains("the gateway 192.0.2.2"),
            "{errors}"
        );
    });
}

#[test]
fn no_change_is_left_out_of_the_log() {
    isolated(|| {
        let net = Network::tap().start();
        let mut client = usnet_channel::control::Client::connect(CONTROL_SOCKET.as_ref()).unwrap();
        for host in 1..=120 {
            let order = serde_json::json!({"type": "firewall", "order": "ban"});
            let stream = client.call(&order, &[]).unwrap().remove(0);
            let mut stream = std::os::unix::net::UnixStream::from(stream);
            write!(stream, "[\"198.51.100.{host}/32\"]").unwrap();
            stream.shutdown(std::net::Shutdown::Write).unwrap();
            stream.read_to_end(&mut Vec::new()).unwrap();
        }
        let pid = std::process::id();
        (net.daemon()).wait_for_log(&format!("root (uid 0, pid {pid}"));
        net.daemon().wait_for_log(") banned 198.51.100.120/32");
    });
}

#[test]
#[ignore = "needs root"]
fn only_the_operator_may_give_orders() {
    isolated(|| {
        let flags = "--allow-group 2000 --kernel-port tcp:22";
        let net = Network::tap().args(flags).start();
        net.cli("ban 192.0.2.66");
        let member = net.server.as_user(1000, 2000);
        for order in [
            "ban 192.0.2.67",
            "unban 192.0.2.66",
            "bans",
            "open tcp:80",
            "close tcp:22",
        ] {
            let (succeeded, errors) = attempt(&member, &mut command(&format!("usnetd {order}")));
            assert!(!succeeded && errors.contains("only root"), "{errors}");
        }
        assert_eq!(bans(&net), ["192.0.2.66/32"]);
        assert_eq!(
            net.status()["kernel"]["ports"],
            serde_json::json!(["tcp:22"])
        );
    });
}

#[test]
#[ignore = "needs fail2ban"]
fn fail2ban_bans_and_unbans_through_the_shipped_action() {
    isolated(|| {
        let net = Network::tap().start();
        let action = include_str!("../../../../switch/dist/fail2ban/usnet.conf");
        let server = "[Definition]\nloglevel = INFO\nlogtarget = STDERR\nsyslogsocket = auto\n\
                      socket = /run/f2b/socket\npidfile = /run/f2b/pid\ndbfile = None\nallowipv6 = yes";
        let jail = "[web]\nenabled = true\nbackend = polling\nlogpath = /run/f2b/web.log\n\
                    filter = web\naction = usnet\nmaxretry = 2\nbantime = 1h\nusedns = no\nignoreself = false";
        let filter = "[Definition]\nfailregex = wrong password from <ADDR>$\ndatepattern = {NONE}";
        for (path, text) in [
            ("fail2ban.conf", server),
            ("jail.conf", jail),
            ("filter.d/web.conf", filter),
            ("action.d/usnet.conf", action),
            ("web.log", ""),
        ] {
            let path = std::path::Path::new("/run/f2b").join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let fail2ban = (net.server).start(&mut command("fail2ban-server -c /run/f2b -f start"));
        fail2ban.wait_for_log("Jail 'web' started");
        let _service = net.echo_service(7);
        let stream = net.client.connect((SERVER_V4, 7));
        check_echo(&stream, 1, 10);

        let failures =
            format!("wrong password from {CLIENT_V4}\nwrong password from {CLIENT_V6}\n");
        fs::write("/run/f2b/web.log", failures.repeat(2)).unwrap();
        assert_reset(stream);
        eventually("both bans", || {
            bans(&net) == ["192.0.2.2/32", "2001:db8::2/128"]
        });
        assert!(
            attempt(
                &net.server,
                &mut command("fail2ban-client -c /run/f2b unban --all")
            )
            .0
        );
        eventually("no bans", || bans(&net).is_empty());
        check_echo(&net.client.connect((SERVER_V4, 7)), 2, 10);
    });
}
