//! The daemon ends and starts again, and nothing is lost.

use std::io::{ErrorKind, Read, Write};
use std::net::{self, IpAddr, Ipv4Addr, SocketAddr};
use std::thread;

use usnet_hw_tests::*;
use usnet_sockets::{TcpListener, TcpStream, UdpSocket};

/// Both ends of a connection.
struct Connection {
    name: String,
    ends: [Box<dyn Stream>; 2],
}

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

impl Connection {
    /// One for each of the service and the kernel, each direction of opening, and each IP version.
    fn of_every_kind(net: &Network) -> Vec<Self> {
        let mut all = Vec::new();
        let mut add = |name: &str, to: SocketAddr, server, client: net::TcpStream| {
            client.set_read_timeout(Some(PATIENCE)).unwrap();
            let (name, ends) = (format!("{name} {to}"), [server, Box::new(client) as _]);
            all.push(Self { name, ends });
        };
        let v4 = (IpAddr::from(SERVER_V4), IpAddr::from(CLIENT_V4));
        for (server, client) in [v4, (SERVER_V6.into(), CLIENT_V6.into())] {
            let service = TcpListener::bind((server, 0)).unwrap();
            let to = service.local_addr().unwrap();
            let theirs = net.client.connect(to);
            add(
                "the service's from",
                to,
                Box::new(service.accept().unwrap().0),
                theirs,
            );

            let kernel = net::TcpListener::bind((server, 22)).unwrap();
            let to = kernel.local_addr().unwrap();
            let theirs = net.client.connect(to);
            add(
                "the kernel's from",
                to,
                Box::new(kernel.accept().unwrap().0),
                theirs,
            );

            let remote = net
                .client
                .run(|| net::TcpListener::bind((client, 0)).unwrap());
            let to = remote.local_addr().unwrap();
            let ours = Box::new(TcpStream::connect(to).unwrap());
            add("the service's to", to, ours, remote.accept().unwrap().0);
            let ours = Box::new(net.server.connect(to));
            add("the kernel's to", to, ours, remote.accept().unwrap().0);
        }
        all
    }

    /// Passes a message each way, the end at index `first` speaking first.
    fn converse(&mut self, first: usize) {
        eprintln!("end {first} speaks first on {}", self.name);
        for speaker in [first, 1 - first] {
            send_pattern(&mut self.ends[speaker], 1, 1000);
            expect_pattern(&mut self.ends[1 - speaker], 1, 1000);
        }
    }
}

/// Restarts the daemon twice, so that each side speaks first.
fn restart_under_connections(end_daemon: fn(&mut Network)) {
    let mut net = Network::model().args("--kernel-port tcp:22").start();
    let mut connections = Connection::of_every_kind(&net);
    for first in [0, 1] {
        end_daemon(&mut net);
        net.start_daemon();
        connections
            .iter_mut()
            .for_each(|connection| connection.converse(first));
    }
}

#[test]
fn connections_survive_sigterm_whichever_side_speaks_first() {
    isolated(|| {
        restart_under_connections(|net| assert!(net.stop_daemon().success()));
    });
}

#[test]
fn connections_survive_sigkill_whichever_side_speaks_first() {
    isolated(|| {
        restart_under_connections(Network::kill_daemon);
    });
}

#[test]
fn transfers_run_through_restarts() {
    isolated(|| {
        let mut net = Network::start();
        let _service = net.echo_service(7);
        let remote = net.client.kernel_echo((CLIENT_V4, 7));
        let streams = [
            net.client.connect((SERVER_V4, 7)),
            net.server.connect(remote),
        ];
        // Linux drops a handshake that is unfinished when its interface goes.
        streams.iter().for_each(|stream| check_echo(stream, 0, 1));
        for seed in 0..3 {
            thread::scope(|scope| {
                for stream in &streams {
                    scope.spawn(move || check_echo(stream, seed, 5_000_000));
                }
                eventually("traffic", || net.client.counters(CABLE).rx_bytes > 500_000);
                net.kill_daemon();
                net.start_daemon();
            });
        }
        check_echo(&net.client.connect((SERVER_V4, 7)), 9, 1000);
    });
}

#[test]
fn a_service_that_is_slow_to_return_is_neither_reset_nor_replaced() {
    isolated(|| {
        let mut net = Network::start();
        let service = net.echo_service(7007);
        let stream = net.client.connect((SERVER_V4, 7007));
        check_echo(&stream, 1, 1000);
        let assert_taken = || {
            let kernels = net::TcpListener::bind((SERVER_V4, 7007)).unwrap_err();
            assert_eq!(kernels.kind(), ErrorKind::AddrInUse);
        };

        service.pause();
        net.kill_daemon();
        assert_taken();
        net.start_daemon();
        assert_taken();
        let ours = TcpListener::bind((SERVER_V4, 7007)).unwrap_err();
        assert_eq!(ours.kind(), ErrorKind::AddrInUse);

        send_pattern(&stream, 2, 1000);
        // Once this has come back, the switch has dealt with the data before it.
        check_echo(
            &net.server.connect(net.client.kernel_echo((CLIENT_V4, 7))),
            3,
            1,
        );
        service.resume();
        expect_pattern(&stream, 2, 1000);
    });
}

#[test]
fn without_the_daemon_the_kernel_keeps_its_address_and_is_cut_off() {
    isolated(|| {
        let mut net = Network::start();
        let configuration = |net: &Network| {
            let mut netlink = net.server.netlink();
            let addresses = netlink.addresses().unwrap().into_iter();
            let routes = netlink.routes().unwrap().into_iter();
            let mut lines: Vec<_> = addresses
                .map(|address| address.net.to_string())
                .chain(routes.filter_map(|route| Some(format!("via {}", route.gateway?))))
                .collect();
            lines.sort();
            lines
        };
        eventually("a link-local address", || {
            configuration(&net)
                .iter()
                .any(|line| line.starts_with("fe80:"))
        });
        let before = configuration(&net);

        net.kill_daemon();
        eventually("the carrier to go", || {
            !net.server.link(KERNEL_INTERFACE).carrier
        });
        eventually("the cable to go", || {
            net.client.netlink().links().unwrap().len() == 1
        });
        let links = net.server.netlink().links().unwrap();
        let names: Vec<_> = links.iter().map(|link| &link.name).collect();
        assert_eq!(names, ["lo", KERNEL_INTERFACE]);
        assert_eq!(configuration(&net), before);
        net.start_daemon();
        assert_eq!(configuration(&net), before);
    });
}

#[test]
fn cleanup_on_exit_removes_what_was_configured() {
    isolated(|| {
        let mut netlink = Host::here().netlink();
        let before = netlink.routes().unwrap().len();
        let mut net = Network::model().args("--cleanup-on-exit").start();
        assert!(net.stop_daemon().success());
        assert_eq!(netlink.links().unwrap().len(), 1);
        assert_eq!(netlink.routes().unwrap().len(), before);
        assert!(!std::fs::exists(CONTROL_SOCKET).unwrap());
    });
}

#[test]
fn a_service_need_not_wait_for_the_kernel_to_find_its_neighbour_again() {
    isolated(|| {
        let mut net = Network::tap().start();
        let peer = (net.client).run(|| net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 9)).unwrap());
        peer.set_nonblocking(true).unwrap();
        let service = UdpSocket::bind((SERVER_V4, 0)).unwrap();
        let reach = |word: &[u8]| {
            eventually("a datagram", || {
                let (_, mut buffer) = (service.send_to(word, (CLIENT_V4, 9)), [0; 8]);
                std::iter::from_fn(|| {
                    peer.recv(&mut buffer)
                        .ok()
                        .map(|len| buffer[..len] == *word)
                })
                .any(|is_word| is_word)
            });
        };
        reach(b"before");
        net.kill_daemon();
        // From now on the client answers no ARP request.
        net.client.sysctl("net.ipv4.conf.all.arp_ignore", "8");
        net.start_daemon();
        reach(b"after");
    });
}
