//! Data, its marks, and what idle connections cost.

use usnet_packet::{ParsedFrame, protocol};

use super::*;

#[test]
fn writes_near_64_kib_arrive() {
    as_on_linux(|site| {
        for way in site.ways() {
            let [from, to] = way.pair();
            transfer(&from, &to, 1 << 20);
            for len in (64_800..65_600).step_by(37) {
                transfer(&from, &to, len);
            }
        }
    });
}

#[test]
fn a_stalled_reader_stops_the_writer_and_then_gets_everything() {
    as_on_linux(|site| {
        for way in &site.ways()[..2] {
            let [mut from, mut to] = way.pair();
            SockRef::from(&from).set_send_buffer_size(32 << 10).unwrap();
            SockRef::from(&to).set_recv_buffer_size(64 << 10).unwrap();
            from.set_write_timeout(Some(Duration::from_millis(20)))
                .unwrap();
            let (mut sent, mut checked, mut buffer) =
                (Pattern::new(1), Pattern::new(1), [0; 1 << 14]);
            for _ in 0..10 {
                let mut waiting = 0;
                loop {
                    sent.clone().fill(&mut buffer);
                    let Ok(len) = from.write(&buffer) else { break };
                    sent.fill(&mut buffer[..len]);
                    waiting += len;
                    assert!(waiting < 8 << 20, "nothing holds the writer back");
                }
                while checked.position() < sent.position() {
                    let len = to.read(&mut buffer).unwrap();
                    assert!(len > 0);
                    checked.check(&buffer[..len]);
                }
            }
        }
    });
}

#[test]
fn a_kernel_without_window_scaling_or_timestamps_is_served() {
    as_on_linux(|site| {
        site.server.sysctl("net.ipv4.tcp_window_scaling", "0");
        site.server.sysctl("net.ipv4.tcp_timestamps", "0");
        for way in site.ways() {
            let [from, to] = way.pair();
            transfer(&from, &to, 500_000);
        }
    });
}

#[test]
fn a_programs_dscp_and_ttl_reach_the_wire() {
    as_on_linux(|site| {
        let [ours, theirs] = site.pair();
        ours.set_ttl(9).unwrap();
        SockRef::from(&ours).set_tos_v4(46 << 2).unwrap();
        let cable = site.client.wire(CABLE);
        transfer(&ours, &theirs, 100);
        let is_data = |frame: ParsedFrame<'_>| frame.is(protocol::TCP) && frame.payload_len() > 0;
        let frame = cable.expect("data", |frame| ParsedFrame::parse(frame).is_ok_and(is_data));
        let frame = ParsedFrame::parse(&frame).unwrap();
        assert_eq!((frame.hop_limit(), frame.traffic_class() >> 2), (9, 46));
    });
}

#[test]
#[ignore = "needs iproute2"]
fn a_request_finds_a_neighbour_whose_mac_address_has_changed() {
    as_on_linux(|site| {
        let [ours, theirs] = site.pair();
        transfer(&theirs, &ours, 100);
        let mac = "02:00:00:00:00:03";
        (site.client).script(&format!("ip link set {CABLE} address {mac}"));
        send_pattern(&ours, 1, 100);
        thread::sleep(Duration::from_millis(100));
        site.server.script(&format!(
            "ip neighbour replace {CLIENT_V4} dev {KERNEL_INTERFACE} lladdr {mac}"
        ));
        expect_pattern(&theirs, 1, 100);
    });
}

/// This is meant to differ: Linux takes the urgent byte out of the stream.
#[test]
fn urgent_data_arrives_in_line() {
    as_on_linux(|site| {
        let [mut ours, mut theirs] = site.pair();
        theirs.write_all(b"a").unwrap();
        SockRef::from(&theirs).send_out_of_band(b"b").unwrap();
        theirs.write_all(b"c").unwrap();
        drop(theirs);
        let mut text = String::new();
        ours.read_to_string(&mut text).unwrap();
        assert_eq!(text, if site.is_shielded { "abc" } else { "ac" });
    });
}

/// `USNET_TEST_CONNECTIONS=10000`, with `--nocapture`, gives the figure in docs/shield.md.
#[test]
fn an_idle_connection_takes_little_memory() {
    isolated(|| {
        let count = std::env::var("USNET_TEST_CONNECTIONS").map_or(1000, |it| it.parse().unwrap());
        let network = on_tap().start();
        let status = format!("/proc/{}/status", network.shield_pid());
        let resident_kib = || {
            let status = fs::read_to_string(&status).unwrap();
            ["RssAnon:", "RssShmem:"].map(|name| -> usize {
                let line = status.lines().find_map(|line| line.strip_prefix(name));
                line.unwrap().trim_end_matches("kB").trim().parse().unwrap()
            })
        };
        let listener = TcpListener::bind((SERVER_V4, PORT)).unwrap();
        let before = resident_kib();
        let open_all = || Vec::from_iter((0..count / BATCH).map(|_| open_batch(&listener)));
        let _holders = network.client.run(open_all);
        let after = resident_kib();
        let [private, shared] = [0, 1].map(|kind| after[kind] - before[kind]);
        eprintln!("{count} idle connections: {private} KiB private, {shared} KiB shared");
        assert!(private < 3 * count);
    });
}

const BATCH: usize = 50;

/// Connects from this host, and has each connection carry a request and a reply. The process that
/// is returned holds their ends, since one process may have too few descriptors for all.
fn open_batch(listener: &TcpListener) -> Process {
    let callers = [(); BATCH].map(|()| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_nonblocking(true).unwrap();
        let _ = socket.connect(&listener.local_addr().unwrap().into());
        socket.set_nonblocking(false).unwrap();
        patient(socket.into())
    });
    let callees = [(); BATCH].map(|()| patient(listener.accept().unwrap().0));
    for [from, to] in [[&callers, &callees], [&callees, &callers]] {
        from.iter().for_each(|it| send_pattern(it, 1, 100));
        to.iter().for_each(|it| expect_pattern(it, 1, 100));
    }
    for stream in callers.iter().chain(&callees) {
        SockRef::from(stream).set_cloexec(false).unwrap();
    }
    Host::here().start(&mut command("sleep 600"))
}
