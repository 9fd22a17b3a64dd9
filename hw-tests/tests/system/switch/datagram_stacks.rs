//! Stacks that get their frames as Unix datagrams: the legacy protocol, and static endpoints.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::net::UnixDatagram;

use serde_json::json;
use socket2::Socket;
use usnet_channel::control::transport;
use usnet_packet::Layout;

use super::*;

const LEGACY: &str = "/run/usnetd.socket";

struct Legacy(UnixDatagram);

impl Legacy {
    fn at(path: &str) -> Self {
        let socket = UnixDatagram::bind(path).unwrap();
        socket.connect(LEGACY).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(socket)
    }

    fn tell(&self, request: &str) {
        self.0.send(request.as_bytes()).unwrap();
    }

    fn ask_with_descriptors(&self, request: &str) -> (String, Vec<OwnedFd>) {
        self.tell(request);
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
    let wanted = json!({ "dst_addr": { "Ipv4": SERVER_V4 }, "dst_port": port, "src_addr": null, "src_port": null, "protocol": 17 });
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
fn a_legacy_client_that_reads_no_answers_starves_no_other() {
    isolated(|| {
        let _net = legacy_network();
        let (deaf, other) = (Legacy::at("/run/a"), Legacy::at("/run/b"));
        for _ in 0..2000 {
            deaf.tell(r#""QueryUsedPorts""#);
        }
        let _frames = other.attach();
        assert_eq!(other.ask(&matching("AddMatch", 53)), "OK");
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
            ready();
            std::thread::sleep(PATIENCE);
        });
        process.kill();
        Raw::on_udp(53);
    });
}

#[test]
fn a_descriptor_that_is_slow_to_close_does_not_hold_up_forwarding() {
    isolated(|| {
        let net = legacy_network();
        let (mut bystander, client) = (Raw::on_udp(53), client_udp(&net, 9));
        let frames = Legacy::at("/run/a").attach();
        let unread = TcpListener::bind("127.0.0.1:0").unwrap();
        let lingering = Socket::from(TcpStream::connect(unread.local_addr().unwrap()).unwrap());
        while lingering
            .send_with_flags(&[0; 60_000], libc::MSG_DONTWAIT)
            .is_ok()
        {}
        lingering.set_linger(Some(2 * PATIENCE)).unwrap();

        net.daemon().pause();
        for _ in 0..2 {
            transport::send_bytes(&frames, None, b"frame", &[lingering.as_fd()]).unwrap();
        }
        drop(lingering);
        net.daemon().resume();
        net.daemon().wait_for_log("it sent a descriptor");
        client.send_to(b"still here", (SERVER_V4, 53)).unwrap();
        assert!(bystander.receive().ends_with(b"still here"));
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
        assert!(next_frame(&fixed).ends_with(b"query"));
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
