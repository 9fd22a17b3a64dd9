//! `usnetd connections`, and the statistics that services publish.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};
use usnet_channel::connections::{Connection, State, Table};

use super::*;

fn list(net: &Network, flags: &str) -> Vec<Value> {
    serde_json::from_str(&net.cli(&format!("connections --json {flags}"))).unwrap()
}

/// Accepts connections on port 80, and on the first reads and writes only as much as it is told.
fn obedient_server() {
    let listener = usnet_sockets::TcpListener::bind("[::]:80").unwrap();
    ready();
    let mut streams = [(); 2].map(|()| listener.accept().unwrap().0);
    loop {
        let [read, written] = hear();
        streams[0].read_exact(&mut vec![0; read]).unwrap();
        streams[0].write_all(&vec![0; written]).unwrap();
    }
}

#[test]
fn a_connection_shows_its_queues_round_trip_and_retransmissions() {
    isolated(|| {
        let net = Network::tap().start();
        let server = net.server.spawn(obedient_server);
        let mut client = net.client.connect((SERVER_V4, 80));
        let other = net.client.connect((SERVER_V6, 80));
        client.write_all(&[0; 1234]).unwrap();
        server.tell(&[0, 10]);
        client.read_exact(&mut [0; 10]).unwrap();
        let ours = || list(&net, "--peer 192.0.2.0/24").remove(0);
        eventually("the queues", || {
            (&ours()["receive_queue"], &ours()["send_queue"]) == (&json!(1234), &json!(0))
        });
        let row = ours();
        assert_eq!(row["local"], "192.0.2.1:80");
        assert_eq!(row["remote"], client.local_addr().unwrap().to_string());
        assert_eq!(
            (&row["state"], &row["pid"]),
            (&json!("established"), &json!(server.pid()))
        );
        for key in [
            "rtt_ms",
            "send_window",
            "receive_window",
            "congestion_window",
            "mss",
        ] {
            assert!(row[key].as_f64().unwrap() > 0.0, "{key} in {row}");
        }

        let (pid, port) = (server.pid(), other.local_addr().unwrap().port());
        for (flags, count) in [
            ("", 2),
            ("--all", 3),
            ("--listening", 1),
            ("--port 70-90/TCP", 2),
            ("--port udp:80", 0),
            ("--port 81,82", 0),
            (&format!("--port {port} --peer 2001:db8::2"), 1),
            (&format!("--process {pid}"), 2),
            ("--process nobody", 0),
            ("--state Close-Wait", 0),
            ("--state ESTAB", 2),
            ("-tanpi --port :80", 3),
        ] {
            assert_eq!(list(&net, flags).len(), count, "{flags}");
        }
        let text = net.cli("connections -a");
        assert!(
            has_row(&text, &["established", "1234", "192.0.2.1:80"]),
            "{text}"
        );
        assert!(
            has_row(&text, &["listen", "[::]:80", &pid.to_string()]),
            "{text}"
        );

        server.tell(&[1000, 0]);
        eventually("the read", || ours()["receive_queue"] == 234);

        net.set_cable(false);
        server.tell(&[0, 77]);
        eventually("retransmissions", || ours()["retransmissions"] != 0);
        assert_eq!(ours()["send_queue"], 77);

        let program = || net.status()["programs"][0].clone();
        assert_eq!(program()["levels"]["connections"], 2);
        server.kill();
        eventually("its end", || program()["stacks"] == 0);
        assert_eq!(program()["events"]["accepts"], 2);
        assert_ne!(program()["events"]["retransmissions"], 0);
    });
}

#[test]
fn a_listener_shows_how_many_connections_wait_for_it() {
    isolated(|| {
        let net = Network::tap().start();
        let server = net.server.spawn(|| {
            let bind = |address| usnet_sockets::TcpListener::bind(address).unwrap();
            let listeners = ["[::]:80", "0.0.0.0:81", "192.0.2.1:82"].map(bind);
            ready();
            hear::<()>();
            let _accepted = listeners[0].accept().unwrap();
            hear::<()>();
        });
        let _v4 = [80, 80, 81, 82].map(|port| net.client.connect((SERVER_V4, port)));
        let _v6 = net.client.connect((SERVER_V6, 80));
        let waiting = |port| list(&net, &format!("-l --port {port}"))[0]["receive_queue"].clone();
        eventually("the queues", || [80, 81, 82].map(waiting) == [3, 1, 1]);
        server.tell(&());
        eventually("the accept", || waiting(80) == 2);

        let closing = net.server.output(&mut command("usnetd close tcp:81"));
        let warning = String::from_utf8_lossy(&closing.stderr);
        assert!(warning.contains("still listens"), "{warning}");
    });
}

/// Publishes `count` connections that do not exist.
fn boaster(count: u32) {
    let (mut stack, table) = (Raw::attach(), Table::new().unwrap());
    for index in 0..count {
        let remote = (
            std::net::Ipv6Addr::from(0x2001_0db8 << 96 | u128::from(index)),
            9,
        );
        let row = Connection::new((SERVER_V6, 80).into(), remote.into(), State::Established);
        table.set(index as usize, &row);
    }
    stack.control.publish(&table).unwrap();
    ready();
    hear::<()>();
}

#[test]
fn a_long_list_and_its_stalled_readers_hold_up_nobody() {
    isolated(|| {
        let net = Network::tap().start();
        let count =
            std::env::var("USNET_TEST_CONNECTIONS").map_or(12_000, |it| it.parse().unwrap());
        let (_boaster, _echo) = (net.server.spawn_with(count, boaster), net.echo_service(7));
        let before = net.daemon().resident_bytes();
        let mut control = Client::connect(CONTROL_SOCKET.as_ref()).unwrap();
        let _stalled = [(); 8].map(|()| {
            let answer = control.call(&json!({"type": "connections"}), &[]);
            let mut stream = UnixStream::from(answer.unwrap().remove(0));
            stream.read_exact(&mut [0]).unwrap();
            stream
        });
        check_echo(&net.client.connect((SERVER_V4, 7)), 1, 100_000);
        let growth = net.daemon().resident_bytes().saturating_sub(before);
        assert!(growth < 16 << 20, "the daemon grew by {growth} bytes");
        let lines = net.cli("connections --port 80").lines().count();
        assert_eq!(lines, 1 + count as usize);
    });
}

#[test]
#[ignore = "needs root"]
fn a_user_sees_only_their_own_connections() {
    isolated(|| {
        let net = Network::tap().args("--allow-group 2000").start();
        let member = net.server.as_user(1000, 2000);
        let _services = (
            member.spawn_with(2, boaster),
            net.server.spawn_with(3, boaster),
        );
        let _listener = net.echo_service(7);
        let output = member.output(&mut command("usnetd connections --all --json"));
        let seen: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(
            Vec::from_iter(seen.iter().map(|row| &row["uid"])),
            [1000, 1000]
        );
        assert_eq!(list(&net, "").len(), 5);
    });
}

#[test]
fn the_kernels_connections_behind_the_shield_are_listed_once() {
    isolated(|| {
        let net = Network::tap().shield().args("--kernel-port tcp:22").start();
        let mut stream = net.client.connect(net.server.kernel_echo((SERVER_V4, 22)));
        stream.write_all(&[0]).unwrap();
        stream.read_exact(&mut [0]).unwrap();
        let [row] = &list(&net, "")[..] else {
            panic!("{}", net.cli("connections"));
        };
        assert_eq!([&row["process"], &row["local"]], ["shield", "192.0.2.1:22"]);
    });
}
