//! Stacks that get their frames as Unix datagrams: the legacy protocol, and static endpoints.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{DirBuilderExt, chown};
use std::os::unix::net::{self, UnixDatagram};

use serde_json::json;
use socket2::{SockRef, Socket};
use usnet_channel::control::transport;
use usnet_packet::Layout;

use super::*;

const LEGACY: &str = "/run/usnetd.socket";

struct Legacy(UnixDatagram);

impl Legacy {
    fn at(path: &str) -> Self {
        let legacy = Self::unconnected(UnixDatagram::bind(path).unwrap());
        legacy.0.connect(LEGACY).unwrap();
        legacy
    }

    /// As the original library, which names the legacy socket in each request.
    fn unconnected(socket: UnixDatagram) -> Self {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(socket)
    }

    fn tell(&self, request: &str) {
        self.0.send_to(request.as_bytes(), LEGACY).unwrap();
    }

    fn ask_with_descriptors(&self, request: &str) -> (String, Vec<OwnedFd>) {
        self.tell(request);
        let sender = SockRef::from(&self.0).peek_sender().unwrap();
        assert_eq!(sender.as_pathname(), Some(LEGACY.as_ref()));
        let mut buffer = [0; 4000];
        let reply =
            transport::receive(&self.0, &mut buffer, rustix::net::RecvFlags::empty()).unwrap();
        assert!(!reply.truncated);
        (
            String::from_utf8(reply.bytes.into()).unwrap(),
            reply.descriptors,
        )
    }

    fn ask(&self, request: &str) -> String {
        self.ask_with_descriptors(request).0
    }

    fn attach(&self) -> UnixDatagram {
        let (reply, mut descriptors) = self.ask_with_descriptors(r#"{"RequestUDS":["usnet0",1]}"#);
        assert_eq!(reply, "$");
        descriptors.pop().unwrap().into()
    }
}

fn matching(verb: &str, port: u16) -> String {
    matching_from(verb, UDP, port, None)
}

fn matching_from(verb: &str, protocol: u8, port: u16, remote: Option<Ipv4Addr>) -> String {
    let remote = remote.map(|address| json!({ "Ipv4": address }));
    let wanted = json!({ "dst_addr": { "Ipv4": SERVER_V4 }, "dst_port": port, "src_addr": remote, "src_port": null, "protocol": protocol });
    json!({ verb: wanted }).to_string()
}

/// The next frame that is more than the link's upkeep, which must be a finished one.
fn next_frame(socket: &UnixDatagram) -> Vec<u8> {
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut bytes = [0; 70_000];
    loop {
        let len = socket.recv(&mut bytes).unwrap();
        let frame = &bytes[..len];
        if !packet::is_link_upkeep(frame) {
            assert!(
                Layout::parse(frame, len).unwrap().verify(frame),
                "a wrong checksum"
            );
            return frame.into();
        }
    }
}

fn legacy_network() -> Network {
    Network::tap()
        .args(&format!("--legacy-socket {LEGACY} --kernel-port udp:123"))
        .start()
}

#[test]
fn a_legacy_client_listens_and_lets_go() {
    isolated(|| {
        let net = legacy_network();
        let (legacy, client) = (Legacy::at("/run/a"), client_udp(&net, 9));
        let frames = legacy.attach();
        assert_eq!(legacy.ask(&matching("AddMatch", 53)), "OK");
        client.send_to(b"query", (SERVER_V4, 53)).unwrap();
        assert!(next_frame(&frames).ends_with(b"query"));
        frames
            .send(&to_client(
                net.server_mac(),
                &packet::udp((SERVER_V4, 53), (CLIENT_V4, 9), b"answer"),
            ))
            .unwrap();
        assert_eq!(next_datagram(&client).0, b"answer");

        let used = r#"{"QueryUsedPortsAnswer":{"listening":[[17,{"Ipv4":"192.0.2.1"},53]],"connected":[]}}"#;
        assert_eq!(legacy.ask(r#""QueryUsedPorts""#), used);
        assert!(
            UdpSocket::bind("0.0.0.0:53").is_err(),
            "the kernel could take the port"
        );

        legacy.tell(&matching("RemoveMatch", 53));
        assert_eq!(legacy.ask(&matching("AddMatch", 54)), "OK");
        let mut successor = Raw::on_udp(53);
        legacy.tell(r#""DeleteClient""#);
        assert_eq!(legacy.ask(&matching("AddMatch", 55)), "ER");
        successor.claim(Rule::port(UDP, None, 54)).unwrap();
    });
}

#[test]
fn a_legacy_client_is_under_the_same_checks() {
    isolated(|| {
        let net = legacy_network();
        let (legacy, client, _other) = (Legacy::at("/run/a"), client_udp(&net, 9), Raw::on_udp(53));
        for request in [
            r#"{"RequestUDS":["eth9",1]}"#,
            r#"{"RequestNetmapPipe":["usnet0",1]}"#,
            "end",
            &" ".repeat(5000),
        ] {
            assert_eq!(legacy.ask(request), "ER");
        }
        let frames = legacy.attach();
        for port in [53, 123] {
            assert_eq!(legacy.ask(&matching("AddMatch", port)), "ER");
        }
        // Sending takes a free port, and no other.
        for port in [53, 123, 40_000] {
            frames
                .send(&to_client(
                    net.server_mac(),
                    &packet::udp((SERVER_V4, port), (CLIENT_V4, 9), b""),
                ))
                .unwrap();
        }
        let (_, from) = next_datagram(&client);
        assert_eq!((from.port(), drops(&net, "unclaimed_port")), (40_000, 2));
        client_udp(&net, 10).send_to(b"unasked", from).unwrap();
        client.send_to(b"reply", from).unwrap();
        assert!(next_frame(&frames).ends_with(b"reply"));
    });
}

#[test]
fn a_repeated_match_is_refused_and_the_first_stays() {
    isolated(|| {
        let net = legacy_network();
        let legacy = Legacy::at("/run/a");
        let frames = legacy.attach();
        for answer in ["OK", "ER"] {
            assert_eq!(legacy.ask(&matching("AddMatch", 53)), answer);
        }
        client_udp(&net, 9)
            .send_to(b"query", (SERVER_V4, 53))
            .unwrap();
        assert!(next_frame(&frames).ends_with(b"query"));
        legacy.tell(&matching("RemoveMatch", 53));
        assert_eq!(legacy.ask(&matching("AddMatch", 53)), "OK");
    });
}

#[test]
fn a_tcp_port_takes_several_matches_and_is_closed_in_the_kernel() {
    isolated(|| {
        let _net = legacy_network();
        let legacy = Legacy::at("/run/a");
        let _frames = legacy.attach();
        for remote in [CLIENT_V4, Ipv4Addr::new(192, 0, 2, 99)] {
            let request = matching_from("AddMatch", TCP, 80, Some(remote));
            assert_eq!(legacy.ask(&request), "OK");
        }
        legacy.tell(&matching_from("RemoveMatch", TCP, 80, Some(CLIENT_V4)));
        assert!(legacy.ask(r#""QueryUsedPorts""#).contains(",80]"));
        assert!(TcpListener::bind("0.0.0.0:80").is_err());
        assert!(TcpStream::connect((SERVER_V4, 80)).is_err());
    });
}

#[test]
fn a_legacy_client_may_have_any_address_and_need_not_connect() {
    isolated(|| {
        let _net = legacy_network();
        let name = net::SocketAddr::from_abstract_name("client").unwrap();
        let sockets = [UnixDatagram::bind("/run/a"), UnixDatagram::bind_addr(&name)];
        for (socket, port) in sockets.into_iter().zip(53..) {
            let legacy = Legacy::unconnected(socket.unwrap());
            let _frames = legacy.attach();
            assert_eq!(legacy.ask(&matching("AddMatch", port)), "OK");
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_legacy_client_in_a_private_folder_has_its_own_users_rights() {
    isolated(|| {
        let net = with_config(&format!(
            "legacy-socket = '{LEGACY}'\nuser = '900:901'\nallow-group = 500\n\
             [[grant]]\nuser = 1001\nports = 'udp:53'\n[[quota]]\nuser = 1001\nclaims = 2"
        ))
        .start();
        std::fs::DirBuilder::new()
            .mode(0o700)
            .create("/run/1001")
            .unwrap();
        chown("/run/1001", Some(1001), None).unwrap();
        let _frames = as_user(1001, 500, || {
            let legacy = Legacy::unconnected(UnixDatagram::bind("/run/1001/client").unwrap());
            let frames = legacy.attach();
            let answers = [54, 53, 5000, 5001].map(|port| legacy.ask(&matching("AddMatch", port)));
            assert_eq!(answers, ["ER", "OK", "OK", "ER"]);
            frames
        });
        let services = &net.status()["services"];
        assert_eq!(services.as_array().unwrap().len(), 1);
        assert_eq!(services[0]["uid"], 1001);
        assert_eq!(services[0]["pid"], std::process::id());
    });
}

#[test]
fn legacy_clients_that_read_no_answers_starve_no_other() {
    isolated(|| {
        let _net = legacy_network();
        // These make the answers long.
        let _ports = Vec::from_iter((2000..2100).map(|port| UdpSocket::bind((SERVER_V4, port))));
        let other = Legacy::at("/run/a");
        let unconnected = Legacy::unconnected(UnixDatagram::bind("/run/b").unwrap());
        let deaf = [unconnected, Legacy::at("/run/c"), Legacy::at("/run/d")];
        for round in 0..2500 {
            deaf.iter()
                .for_each(|deaf| deaf.tell(r#""QueryUsedPorts""#));
            if round % 100 == 0 {
                assert!(other.ask(r#""QueryUsedPorts""#).len() > 3000);
            }
        }
        let _frames = other.attach();
        assert_eq!(other.ask(&matching("AddMatch", 53)), "OK");
    });
}

#[test]
fn a_legacy_client_that_reads_no_frames_starves_no_other_and_can_catch_up() {
    isolated(|| {
        let net = legacy_network();
        let client = client_udp(&net, 9);
        let [deaf, other] = [("/run/a", 53), ("/run/b", 54)].map(|(path, port)| {
            let legacy = Legacy::at(path);
            let frames = legacy.attach();
            assert_eq!(legacy.ask(&matching("AddMatch", port)), "OK");
            frames
        });
        for _ in 0..100 {
            for _ in 0..50 {
                client.send_to(b"unread", (SERVER_V4, 53)).unwrap();
            }
            client.send_to(b"query", (SERVER_V4, 54)).unwrap();
            assert!(next_frame(&other).ends_with(b"query"));
        }
        let dropped = drops(&net, "service_full");
        assert!(dropped > 0);
        for _ in dropped..5000 {
            assert!(next_frame(&deaf).ends_with(b"unread"));
        }
    });
}

#[test]
fn a_legacy_clients_oldest_source_port_makes_way_for_a_new_one() {
    isolated(|| {
        let net = legacy_network();
        let client = client_udp(&net, 9);
        let legacy = Legacy::at("/run/a");
        let frames = legacy.attach();
        let mac = net.server_mac();
        for port in 2000..=2000 + 1024 {
            let datagram = packet::udp((SERVER_V4, port), (CLIENT_V4, 9), b"");
            frames.send(&to_client(mac, &datagram)).unwrap();
            assert_eq!(next_datagram(&client).1.port(), port);
        }
        assert!(UdpSocket::bind((SERVER_V4, 2000)).is_ok());
        assert!(UdpSocket::bind((SERVER_V4, 2001)).is_err());
        assert_eq!(legacy.ask(&matching("AddMatch", 2001)), "OK");
    });
}

#[test]
fn what_a_legacy_client_sent_before_leaving_goes_out() {
    isolated(|| {
        let net = legacy_network();
        let (legacy, client) = (Legacy::at("/run/a"), client_udp(&net, 9));
        let frames = legacy.attach();
        let datagram = packet::udp((SERVER_V4, 2000), (CLIENT_V4, 9), &[7; 1000]);
        let mac = net.server_mac();
        net.daemon().pause();
        for fragment in packet::fragments(&datagram, 1, 512).iter().rev() {
            frames.send(&to_client(mac, fragment)).unwrap();
        }
        legacy.tell(r#""DeleteClient""#);
        net.daemon().resume();
        assert_eq!(next_datagram(&client).0, [7; 1000]);
    });
}

#[test]
fn a_legacy_clients_ports_go_with_its_process() {
    isolated(|| {
        let net = legacy_network();
        let process = net.server.spawn(|| {
            let legacy = Legacy::at("/run/a");
            let _frames = legacy.attach();
            assert_eq!(legacy.ask(&matching("AddMatch", 53)), "OK");
            assert_eq!(legacy.ask(&matching("AddMatch", 54)), "OK");
            ready();
            std::thread::sleep(PATIENCE);
        });
        let successor = Legacy::at("/run/b");
        let _frames = successor.attach();
        process.kill();
        assert_eq!(successor.ask(&matching("AddMatch", 53)), "OK");
        eventually("a free port", || UdpSocket::bind((SERVER_V4, 54)).is_ok());
    });
}

#[test]
fn a_descriptor_that_is_slow_to_close_holds_up_nobody_else() {
    isolated(|| {
        let net = legacy_network();
        let (mut bystander, client) = (Raw::on_udp(53), client_udp(&net, 9));
        let legacy = Legacy::at("/run/a");
        let frames = legacy.attach();
        let unread = TcpListener::bind("127.0.0.1:0").unwrap();
        let lingering = || {
            let socket = Socket::from(TcpStream::connect(unread.local_addr().unwrap()).unwrap());
            while socket
                .send_with_flags(&[0; 60_000], libc::MSG_DONTWAIT)
                .is_ok()
            {}
            socket.set_linger(Some(2 * PATIENCE)).unwrap();
            socket
        };

        net.daemon().pause();
        for socket in [&frames, &frames, &legacy.0] {
            let request = br#""QueryUsedPorts""#;
            transport::send_bytes(socket, None, request, &[lingering().as_fd()]).unwrap();
        }
        net.daemon().resume();
        net.daemon().wait_for_log("it sent a descriptor");
        client.send_to(b"still here", (SERVER_V4, 53)).unwrap();
        assert!(bystander.receive().ends_with(b"still here"));
        Legacy::at("/run/b").attach();
    });
}

#[test]
#[ignore = "needs root"]
fn only_its_own_user_can_send_as_an_endpoint() {
    isolated(|| {
        let _net = with_config(
            "allow-group = 500\n[[endpoint]]\npath = '/run/fixed'\nuser = 1001\nports = 'udp:53'",
        )
        .start();
        let connect = || UnixDatagram::unbound()?.connect("/run/fixed");
        as_user(1001, 1001, connect).unwrap();
        let refusal = as_user(1002, 500, connect).unwrap_err();
        assert_eq!(refusal.kind(), std::io::ErrorKind::PermissionDenied);
    });
}

#[test]
fn an_endpoint_that_cannot_have_its_port_stops_the_start() {
    isolated(|| {
        let _taken = UdpSocket::bind("0.0.0.0:53").unwrap();
        let config = "nic = 'tap:cable'\n[[endpoint]]\npath = '/run/fixed'\nports = 'udp:53'";
        std::fs::write("/run/usnetd.toml", config).unwrap();
        let output = Host::here().output(&mut command("usnetd run --config /run/usnetd.toml"));
        let complaint = String::from_utf8(output.stderr).unwrap();
        let expected = "cannot attach the endpoint /run/fixed: cannot reserve port 53";
        assert!(complaint.contains(expected), "{complaint}");
        assert!(!output.status.success());
        assert!(!std::fs::exists("/run/fixed").unwrap());
    });
}

#[test]
fn frames_for_an_absent_endpoint_are_counted() {
    isolated(|| {
        let config = "[[endpoint]]\npath = '/run/fixed'\npeer = '/run/a'\nports = 'udp:53'";
        let net = with_config(config).start();
        let client = client_udp(&net, 9);
        for _ in 0..20 {
            client.send_to(b"lost", (SERVER_V4, 53)).unwrap();
        }
        // The link's upkeep may be lost as well.
        eventually("the count", || drops(&net, "service_gone") >= 20);
        let fixed = UnixDatagram::bind("/run/a").unwrap();
        client.send_to(b"query", (SERVER_V4, 53)).unwrap();
        while !next_frame(&fixed).ends_with(b"query") {}
    });
}

#[test]
fn an_endpoint_may_open_one_port_to_several_remotes() {
    isolated(|| {
        let net = with_config(
            "[[endpoint]]\npath = '/run/fixed'\npeer = '/run/a'\n\
             ports = ['udp:53:2001:db8::/32', 'udp:53:192.0.2.0/24']",
        )
        .start();
        let (fixed, client) = (UnixDatagram::bind("/run/a").unwrap(), client_udp(&net, 9));
        client.send_to(b"query", (SERVER_V4, 53)).unwrap();
        assert!(next_frame(&fixed).ends_with(b"query"));
    });
}

#[test]
fn an_endpoint_gets_finished_frames_for_its_own_mac_address() {
    const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 70);
    const GUEST_MAC: [u8; 6] = [0x52, 0x54, 0, 0, 0, 1];
    isolated(|| {
        let net = with_config(
            "[[endpoint]]\npath = '/run/fixed'\npeer = '/run/a'\nports = ['udp:53']\n\
             [[endpoint]]\npath = '/run/guest'\naddress = '192.0.2.70'",
        )
        .start();
        let (fixed, client) = (UnixDatagram::bind("/run/a").unwrap(), client_udp(&net, 9));
        client.send_to(b"query", (SERVER_V4, 53)).unwrap();
        fixed.set_read_timeout(Some(PATIENCE)).unwrap();
        let sender = SockRef::from(&fixed).peek_sender().unwrap();
        assert_eq!(sender.as_pathname(), Some("/run/fixed".as_ref()));
        assert!(next_frame(&fixed).ends_with(b"query"));
        assert_eq!(net.status()["services"][0]["name"], "/run/fixed");
        fixed
            .send_to(
                &to_client(
                    net.server_mac(),
                    &packet::udp((SERVER_V4, 54), (CLIENT_V4, 9), b""),
                ),
                "/run/fixed",
            )
            .unwrap();
        eventually("a refusal", || drops(&net, "unclaimed_port") == 1);

        let guest = UnixDatagram::bind("/run/b").unwrap();
        guest
            .send_to(
                &to_client(
                    GUEST_MAC,
                    &packet::udp((GUEST, 1), (CLIENT_V4, 9), b"hello"),
                ),
                "/run/guest",
            )
            .unwrap();
        assert_eq!(next_datagram(&client), (b"hello".into(), (GUEST, 1).into()));

        // One large TCP frame, from a service that leaves all the work to others.
        let mut sender = Raw::attach();
        sender.claim(Rule::port(TCP, None, 80)).unwrap();
        let header = &packet::syn((SERVER_V4, 80), (GUEST, 2))[20..];
        let mut segment = [header, &[7; 3000]].concat();
        segment[13] = 0x10;
        let frame = to_client(
            net.server_mac(),
            &packet::ip(SERVER_V4, GUEST, TCP, &segment),
        );
        let mut buffer = sender.channel.allocate(frame.len()).unwrap();
        sender
            .channel
            .pool()
            .bytes_mut(&mut buffer)
            .copy_from_slice(&frame);
        sender.channel.send(
            buffer,
            Offload {
                segment_size: 1400,
                ..Offload::NONE
            },
        );
        sender.channel.flush();
        for payload in [1400, 1400, 200] {
            let frame = next_frame(&guest);
            assert_eq!((frame.len(), &frame[..6]), (54 + payload, &GUEST_MAC[..]));
        }
    });
}
