//! What an operator can see.

use std::fs::File;

use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketOption;
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionOption;
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pcap_file::pcapng::{Block, PcapNgReader};
use serde_json::{Value, json};

use super::*;

/// Each frame's interface and comment.
fn read_capture(path: &str) -> Vec<(String, String)> {
    let mut reader = PcapNgReader::new(File::open(path).unwrap()).unwrap();
    let (mut interfaces, mut frames) = (Vec::new(), Vec::new());
    while let Some(block) = reader.next_block() {
        match block.unwrap().0 {
            Block::InterfaceDescription(block) => match &block.options[0] {
                InterfaceDescriptionOption::IfName(name) => interfaces.push(name.to_string()),
                other => panic!("{other:?}"),
            },
            Block::EnhancedPacket(block) => match &block.options[0] {
                EnhancedPacketOption::Common(CommonOption::Comment(comment)) => {
                    frames.push((
                        interfaces[block.interface_id as usize].clone(),
                        comment.to_string(),
                    ));
                }
                other => panic!("{other:?}"),
            },
            other => panic!("{other:?}"),
        }
    }
    frames
}

fn start_capture(net: &Network, arguments: &str) -> Process {
    let capture = net
        .server
        .start(&mut command(&format!("usnetd capture {arguments}")));
    capture.wait_for_log("Capturing");
    capture
}

#[test]
fn every_report_shows_a_service_its_traffic_and_the_drops() {
    isolated(|| {
        let net = Network::tap().args("--kernel-port tcp:22").start();
        std::fs::write("/proc/self/comm", "a\x1b[2J\"\nb").unwrap();
        let (mut stack, client) = (Raw::on_udp(53), client_udp(&net, 9));
        let _kernels =
            std::net::TcpStream::connect(net.client.kernel_echo((CLIENT_V4, 7))).unwrap();
        for port in [54, 53, 53] {
            client.send_to(b"query", (SERVER_V4, port)).unwrap();
        }
        stack.receive();
        stack.receive();

        let status = net.status();
        let service = &status["services"][0];
        assert_eq!(service["name"], "a\x1b[2J\"\nb");
        assert_eq!(
            (&service["pid"], &service["ports"]),
            (&json!(std::process::id()), &json!(["udp:53"]))
        );
        assert_eq!(status["drops"]["closed_port"], 1);

        let owner = format!(r#"a\u{{1b}}[2J"\nb#{}"#, service["id"]);
        let (text, flows) = (net.cli("status"), net.cli("flows"));
        assert!(
            has_row(&text, &[&owner, "root", "udp:53"]) && has_row(&text, &["closed_port", "1"]),
            "{text}"
        );
        assert!(has_row(&text, &["kernel", "tcp:22"]), "{text}");
        assert!(
            text.contains("Routes     0.0.0.0/0 via 192.0.2.2, ::/0 via"),
            "{text}"
        );
        assert!(has_row(&flows, &[&owner, "udp", "*:53", "2"]), "{flows}");
        assert!(
            has_row(&flows, &["kernel", "tcp", "192.0.2.2:7", "established"]),
            "{flows}"
        );
        let flows: Value = serde_json::from_str(&net.cli("flows --json")).unwrap();
        assert_eq!(flows["flows"][0]["remote"], "192.0.2.2:7");

        let metrics = net.cli("metrics");
        assert!(
            metrics.contains("usnet_drops_total{reason=\"closed_port\"} 1\n"),
            "{metrics}"
        );
        let top = net.cli("top -n 1");
        assert!(
            has_row(&top, &[&owner]) && has_row(&top, &["wire"]),
            "{top}"
        );
        assert!(![text, metrics, top].concat().contains('\x1b'));
    });
}

#[test]
fn a_capture_gives_each_frames_port_and_fate() {
    isolated(|| {
        let net = Network::tap().start();
        let (mut stack, cable) = (Raw::on_udp(53), net.cable());
        let service = net.status()["services"][0].clone();
        let service = format!("{}#{}", service["name"].as_str().unwrap(), service["id"]);
        let counted = start_capture(&net, "-w /run/counted --port 53 -c 4");
        let by_host = start_capture(&net, "-w /run/by-host --host 192.0.2.9");

        let stranger = [192, 0, 2, 9];
        cable.send(&net.frame(&packet::udp((stranger, 9), (SERVER_V4, 54), b"")));
        cable.send(&net.frame(&packet::syn((CLIENT_V4, 9), (SERVER_V4, 53))));
        cable.send(&net.frame(&packet::udp((CLIENT_V4, 9), (SERVER_V4, 53), b"")));
        stack.receive();
        stack.send(&packet::udp((SERVER_V4, 53), (CLIENT_V4, 9), &[0; 1000]));
        counted.finish();
        let frames = read_capture("/run/counted");
        let frames: Vec<_> = frames
            .iter()
            .map(|(port, fate)| (&**port, fate.split(':').next().unwrap()))
            .collect();
        let to_service = format!("to {service}");
        assert_eq!(
            frames,
            [
                ("wire", "dropped, closed_port"),
                ("switch", "to wire"),
                ("wire", &to_service),
                (&service, "to wire")
            ]
        );

        by_host.signal(Signal::INT);
        by_host.finish();
        let ports: Vec<_> = read_capture("/run/by-host")
            .into_iter()
            .map(|(port, _)| port)
            .collect();
        assert_eq!(ports, ["wire", "switch"]);
    });
}

/// A packet from the server that did not get through, as a router tells of it.
fn unreachable(quoted: &[u8]) -> Vec<u8> {
    let frame = to_client([0; 6], quoted);
    let frame = usnet_packet::ParsedFrame::parse(&frame).unwrap();
    usnet_packet::icmp::unreachable(&frame, CLIENT_MAC)[usnet_packet::ETHERNET_LEN..].to_vec()
}

#[test]
fn a_capture_takes_only_what_every_filter_admits() {
    isolated(|| {
        let net = Network::tap().args("--closed drop").start();
        let (mut stack, cable) = (Raw::on_udp(53), net.cable());
        let stranger = [192, 0, 2, 9];
        // Each frame is known by its length.
        let udp = |from: SocketAddr, to: SocketAddr, len: usize| {
            packet::udp(from, to, &vec![0; len - if to.is_ipv4() { 42 } else { 62 }])
        };
        let v4 = |port, len| udp((CLIENT_V4, 9).into(), (SERVER_V4, port).into(), len);
        let mut packets = vec![
            v4(54, 101),
            udp((stranger, 9).into(), (SERVER_V4, 53).into(), 102),
            udp((CLIENT_V6, 9).into(), (SERVER_V6, 55).into(), 103),
            packet::ip(stranger, SERVER_V4, 47, &[0; 104 - 34]),
            unreachable(&packet::udp((SERVER_V4, 55), (CLIENT_V4, 9), b"")),
        ];
        packets.extend(packet::fragments(&v4(55, 34 + 80 + 76), 1, 80));
        packets.extend(packet::fragments(&v4(56, 34 + 88 + 77), 2, 88));
        packets.push(v4(53, 105));
        let cases = [
            ("--port 54,53", &[101, 102, 105][..]),
            ("--port udp:55", &[103, 70, 114, 110]),
            ("--port tcp:1-100", &[]),
            ("--host 192.0.2.8/30", &[102, 104]),
            ("--host 192.0.2.9 --protocol UDP", &[102]),
            ("--host 2001:db8::/32 --protocol udp", &[103]),
            ("--protocol gre --protocol icmp", &[104, 70]),
            (
                &format!("--service {} --protocol udp", std::process::id()),
                &[102, 105],
            ),
            ("--dropped --port 53-54", &[101]),
            ("--reason Closed-Port --port 53-54", &[101]),
            ("--reason service_full", &[]),
        ];
        let captures = cases.map(|(flags, _)| start_capture(&net, flags));
        let snapped = start_capture(&net, "-w /run/snapped -s 40 -c 1 --port 54");
        packets.iter().for_each(|it| cable.send(&net.frame(it)));
        while stack.receive().len() != 105 {}
        for (capture, (flags, expected)) in captures.iter().zip(cases) {
            capture.signal(Signal::INT);
            capture.finish();
            let log = capture.log();
            let lengths = (log.lines()).filter_map(|line| {
                line.split_once(" bytes")?
                    .0
                    .rsplit(' ')
                    .next()?
                    .parse()
                    .ok()
            });
            assert_eq!(Vec::<usize>::from_iter(lengths), expected, "{flags}: {log}");
        }
        snapped.finish();
        let mut reader = PcapNgReader::new(File::open("/run/snapped").unwrap()).unwrap();
        reader.next_block().unwrap().unwrap();
        let frame = reader
            .next_block()
            .unwrap()
            .unwrap()
            .0
            .into_enhanced_packet()
            .unwrap();
        assert_eq!((frame.data.len(), frame.original_len), (40, 101));

        for (flags, complaint) in [
            ("--service nobody", "no service is called"),
            ("tcp port 80", "filters are flags"),
            ("--protocol ip6", "--host ::/0"),
            ("--reason closed_prot", "did you mean `closed_port`"),
        ] {
            let refused = net
                .server
                .output(&mut command(&format!("usnetd capture {flags}")));
            assert!(String::from_utf8_lossy(&refused.stderr).contains(complaint));
        }
    });
}

#[test]
fn without_a_file_a_capture_prints_a_line_for_each_frame() {
    isolated(|| {
        let net = Network::tap().start();
        let capture = start_capture(&net, "--port 81");
        let syn = packet::syn((CLIENT_V6, 9), (SERVER_V6, 81));
        net.cable().send(&net.frame(&syn));
        capture.wait_for_log("from wire  tcp [2001:db8::2]:9 > [2001:db8::1]:81 SYN, ");
        capture.wait_for_log("bytes  dropped, closed_port");
        capture.wait_for_log("from switch  tcp [2001:db8::1]:81 > [2001:db8::2]:9 RST ACK, ");
        capture.signal(Signal::INT);
        capture.finish();
    });
}

#[test]
fn a_capture_follows_a_service_through_its_restart() {
    isolated(|| {
        let net = Network::tap().start();
        let first = net.echo_service(7);
        let name = net.status()["services"][0]["name"].clone();
        let name = name.as_str().unwrap();
        let capture = start_capture(&net, &format!("-nn -i usnet0 --service {name}"));
        first.kill();
        let _second = net.echo_service(8);
        check_echo(&net.client.connect((SERVER_V4, 8)), 1, 10);
        let id = &net.status()["services"][0]["id"];
        capture.wait_for_log(&format!("from {name}#{id}  tcp 192.0.2.1:8 >"));
    });
}

#[test]
fn a_capture_fails_if_the_daemon_dies_under_it() {
    isolated(|| {
        let net = Network::tap().start();
        let captures = ["-w /run/cut --port 81 -c 9", "--port 81"]
            .map(|arguments| start_capture(&net, arguments));
        let syn = packet::syn((CLIENT_V4, 9), (SERVER_V4, 81));
        net.cable().send(&net.frame(&syn));
        captures[1].wait_for_log("RST ACK");
        net.daemon().kill();
        for capture in captures {
            assert!(!capture.wait().success());
            assert!(capture.log().contains("log"), "{}", capture.log());
        }
    });
}

#[test]
fn a_stalled_capture_holds_up_nothing() {
    isolated(|| {
        let net = Network::tap().start();
        let _echo = net.echo_service(7);
        let before = net.daemon().resident_bytes();
        let capture = start_capture(&net, "-w /run/stalled");
        capture.pause();
        check_echo(&net.client.connect((SERVER_V4, 7)), 1, 60 << 20);
        let growth = net.daemon().resident_bytes().saturating_sub(before);
        assert!(growth < 60 << 20, "the daemon grew by {growth} bytes");
    });
}

#[test]
#[ignore = "needs tcpdump"]
fn tcpdump_reads_a_capture_from_a_pipe() {
    isolated(|| {
        let net = Network::tap().start();
        let mut pipeline = command("sh -c");
        let pipeline = net
            .server
            .start(pipeline.arg("usnetd capture -w - -c 1 --port 81 | tcpdump -n -Z root -r -"));
        pipeline.wait_for_log("Capturing");
        net.cable()
            .send(&net.frame(&packet::syn((CLIENT_V4, 9), (SERVER_V4, 81))));
        pipeline.wait_for_log("IP 192.0.2.2.9 > 192.0.2.1.81: Flags [S]");
        pipeline.finish();
    });
}

#[test]
#[ignore = "needs root"]
fn only_the_operator_may_capture() {
    isolated(|| {
        let net = Network::tap().args("--allow-group 2000").start();
        let member = net.server.as_user(1000, 2000);
        assert!(
            member
                .output(&mut command("usnetd status"))
                .status
                .success()
        );
        let refused = member.output(&mut command("usnetd capture -w -"));
        assert!(String::from_utf8_lossy(&refused.stderr).contains("run it as root"));
        assert!(!refused.status.success() && refused.stdout.is_empty());
    });
}
