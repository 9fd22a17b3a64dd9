//! The table of connections, from services that lie in it or are not dead.

use usnet_channel::connections::{Connection, MAX_ROWS, State, Table};
use usnet_packet::{ParsedFrame, tcp};

use super::*;

fn row(local: impl Into<SocketAddr>, remote_port: u16) -> Connection {
    let remote = (CLIENT_V4, remote_port).into();
    let mut connection = Connection::new(local.into(), remote, State::Established);
    connection.next_hop = CLIENT_MAC;
    connection
}

/// The ports of each reset on `cable`, up to the one for `last_port`.
fn resets_before(cable: &Wire, last_port: u16) -> Vec<[u16; 2]> {
    let ports = |frame: &[u8]| {
        let segment = ParsedFrame::parse(frame).ok()?;
        segment
            .ports()
            .filter(|_| segment.tcp_flags().any(tcp::RST))
    };
    let is_last = |frame: &[u8]| ports(frame).is_some_and(|[_, to]| to == last_port);
    let frames = cable.until("the last reset", is_last);
    let resets = frames.iter().filter_map(|frame| ports(frame));
    resets.filter(|&[_, to]| to != last_port).collect()
}

/// Claims port 80 and publishes `rows`, each an index, a local end and a remote port.
fn publisher(rows: Vec<(usize, SocketAddr, u16)>) {
    let (mut stack, table) = (Raw::attach(), Table::new().unwrap());
    stack.claim(Rule::port(TCP, None, 80)).unwrap();
    for (index, local, remote_port) in rows {
        table.set(index, &row(local, remote_port));
    }
    stack.control.publish(&table).unwrap();
    ready();
    hear::<()>();
    drop(stack);
    tell(&());
    hear::<()>();
}

fn ours() -> SocketAddr {
    (SERVER_V4, 80).into()
}

#[test]
fn a_table_resets_only_from_its_services_own_ports() {
    isolated(|| {
        let net = Network::tap().args("--kernel-port tcp:22").start();
        let mut other = Raw::attach();
        other.claim(Rule::port(TCP, None, 81)).unwrap();
        let rows = vec![
            (0, ours(), 1),
            (1, (SERVER_V4, 81).into(), 2),
            (2, (SERVER_V4, 22).into(), 3),
            (3, (SERVER_V4, 82).into(), 4),
            (4, "192.0.2.77:80".parse().unwrap(), 5),
            (5, ours(), 9),
        ];
        let cable = net.cable();
        net.server.spawn_with(rows, publisher).kill();
        assert_eq!(resets_before(&cable, 9), [[80, 1]]);
    });
}

#[test]
fn a_service_that_only_hangs_up_has_nobody_reset() {
    isolated(|| {
        let net = Network::tap().start();
        let cable = net.cable();
        let alive = net.server.spawn_with(vec![(0, ours(), 1)], publisher);
        alive.tell(&());
        alive.hear::<()>();
        net.server
            .spawn_with(vec![(0, ours(), 9)], publisher)
            .kill();
        assert_eq!(resets_before(&cable, 9), [[0; 2]; 0]);
    });
}

/// The longest table takes a second, which its successor's claim waits out.
#[test]
fn a_successor_gets_the_port_after_the_last_reset() {
    isolated(|| {
        let net = Network::tap().start();
        let (cable, mut successor) = (net.cable(), Raw::attach());
        let rows = vec![(0, ours(), 1), (MAX_ROWS - 1, ours(), 9)];
        net.server.spawn_with(rows, publisher).kill();
        successor.claim(Rule::port(TCP, None, 80)).unwrap();
        assert_eq!(resets_before(&cable, 9), [[80, 1]]);
    });
}

#[test]
fn what_is_no_locked_table_is_refused() {
    isolated(|| {
        let _net = Network::tap().start();
        let (mut stack, table) = (Raw::attach(), Table::new().unwrap());
        let (socket, _peer) = std::os::unix::net::UnixStream::pair().unwrap();
        let mut refusal = |passed: &[_]| {
            let request = usnet_channel::control::Request::Publish;
            stack
                .control
                .call(&request, passed)
                .unwrap_err()
                .to_string()
        };
        assert!(refusal(&[]).contains("one descriptor"));
        assert!(refusal(&[socket.as_fd()]).contains("no memory file"));
        // Closing any descriptor of a file releases the process's lock.
        drop(table.as_fd().try_clone_to_owned());
        assert!(refusal(&[table.as_fd()]).contains("not locked"));
    });
}
