//! A connection's hole in the firewall opens and closes with it.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use super::craft::{ACK, RST, SYN, tcp};
use super::*;

/// A connection that the server's kernel has opened.
pub(super) struct Connection {
    pub(super) ours: TcpStream,
    pub(super) theirs: TcpStream,
    pub(super) here: SocketAddr,
    pub(super) there: SocketAddr,
}

impl Connection {
    pub(super) fn open(net: &Network, family: Family) -> Self {
        let listener = net.client.run(|| TcpListener::bind(family.client(0)));
        let listener = listener.unwrap();
        let there = listener.local_addr().unwrap();
        let ours = net.server.connect(there);
        let (theirs, here) = listener.accept().unwrap();
        Self {
            ours,
            theirs,
            here,
            there,
        }
    }

    #[track_caller]
    pub(super) fn check_peer_can_speak(&self) {
        (&self.theirs).write_all(b"!").unwrap();
        (&self.ours).read_exact(&mut [0]).unwrap();
    }

    fn late_segment(&self) -> Vec<u8> {
        tcp(self.there, self.here, ACK, &[], b"too late")
    }
}

#[test]
fn every_way_of_ending_a_connection_closes_its_hole_and_idling_does_not() {
    let endings: [fn(TcpStream, TcpStream); 4] = [
        |ours, theirs| close_in_turn(ours, theirs),
        |ours, theirs| close_in_turn(theirs, ours),
        |ours, theirs| reset(ours, theirs),
        |ours, theirs| reset(theirs, ours),
    ];
    isolated(|| {
        let net = Network::start();
        let idle = [V4, V6].map(|family| Connection::open(&net, family));
        let mut ended = Vec::new();
        for family in [V4, V6] {
            for end in endings {
                let connection = Connection::open(&net, family);
                connection.check_peer_can_speak();
                assert_eq!(flow_state(&net, connection.here).unwrap(), "established");
                ended.push((connection.here, connection.late_segment()));
                end(connection.ours, connection.theirs);
            }
        }
        let probe = Probe::new(&net);
        for (here, segment) in ended {
            eventually("the flow to end", || {
                std::thread::sleep(Duration::from_millis(100));
                flow_state(&net, here).is_none()
            });
            probe.drops("no_flow", &segment);
        }
        idle.iter().for_each(Connection::check_peer_can_speak);
    });
}

fn close_in_turn(first: TcpStream, mut second: TcpStream) {
    drop(first);
    assert_eq!(second.read(&mut [0]).unwrap(), 0);
}

fn reset(first: TcpStream, mut second: TcpStream) {
    let first = socket2::Socket::from(first);
    first.set_linger(Some(Duration::ZERO)).unwrap();
    drop(first);
    let error = second.read(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}

#[test]
fn a_flow_admits_its_own_peer_and_no_new_connection() {
    isolated(|| {
        let net = Network::start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            let connection = Connection::open(&net, family);
            let Connection { here, there, .. } = connection;
            let stranger = ip(family.pick("192.0.2.3", "2001:db8::3"));
            for from in [family.client(9), (stranger, there.port()).into()] {
                probe.drops("no_flow", &tcp(from, here, ACK, &[], b"hello"));
            }
            probe.drops("closed_port", &tcp(there, here, SYN, &[], b""));
            probe.drops("closed_port", &packet::udp(there, here, b"hello"));
        }
    });
}

#[test]
fn a_forged_reset_does_not_end_a_connection_in_use() {
    isolated(|| {
        let net = Network::start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            let connection = Connection::open(&net, family);
            let forged = tcp(connection.there, connection.here, RST, &[], b"");
            assert_eq!(probe.kernel_gets(&forged).len(), 1);
            connection.check_peer_can_speak();
            eventually("the kernel's acknowledgement", || {
                flow_state(&net, connection.here).unwrap() == "established"
            });
        }
    });
}

#[test]
fn a_syn_flood_on_an_exposed_port_adds_no_flows() {
    isolated(|| {
        let net = Network::tap().args("--kernel-port tcp:22").start();
        let server = net.server.kernel_echo(V4.server(22));
        let probe = Probe::new(&net);
        let before = net.status()["flows"].take();
        let mut arrived = 0;
        for round in 0..10 {
            // No host has this address, so nothing resets the kernel's answers.
            for port in 1..=100 {
                probe.send(&packet::syn(([192, 0, 2, 200], round * 100 + port), server));
            }
            arrived += probe.outcome().kernel.len();
        }
        assert_eq!(arrived, 1000);
        assert_eq!(net.status()["flows"], before);
        check_echo(&net.client.connect(server), 1, 10_000);
    });
}

#[test]
fn one_off_queries_are_answered_and_a_closed_socket_ends_its_flow() {
    isolated(|| {
        let net = Network::start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            let idle = Connection::open(&net, family);
            let resolver = kernel_udp(&net.client, family.client(53));
            let query = |port| {
                let socket = kernel_udp(&net.server, family.server(port));
                socket.send_to(b"query", family.client(53)).unwrap();
                let (_, asker) = resolver.recv_from(&mut [0; 8]).unwrap();
                resolver.send_to(b"answer", asker).unwrap();
                assert_eq!(datagram(|bytes| socket.recv(bytes)), b"answer");
            };
            (20_000..20_050).for_each(query);

            // The kernel says that the port is closed, and from then on the switch does.
            let late = packet::udp(family.client(53), family.server(20_000), b"late");
            assert_eq!(probe.kernel_gets(&late).len(), 1);
            probe.drops("closed_port", &late);
            query(20_000);
            idle.check_peer_can_speak();
        }
    });
}
