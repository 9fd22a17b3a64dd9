//! Connecting, being refused, and using a flow again.

use smoltcp::wire::TcpPacket;
use socket2::Protocol;
use usnet_packet::protocol::TCP;

use super::*;

#[test]
fn each_end_sees_the_others_real_address_and_may_speak_first() {
    as_on_linux(|site| {
        for way in site.ways() {
            let [caller, callee] = way.pair();
            assert_eq!(callee.peer_addr().unwrap(), caller.local_addr().unwrap());
            assert_eq!(caller.peer_addr().unwrap(), callee.local_addr().unwrap());
            transfer(&callee, &caller, 20);
            transfer(&caller, &callee, 20);
        }
    });
}

#[test]
fn a_closed_port_refuses() {
    as_on_linux(|site| {
        for way in site.ways() {
            let error = way.dial(PORT, PATIENCE).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        }
    });
}

#[test]
fn aborted_connects_block_nothing() {
    as_on_linux(|site| {
        for way in &site.ways()[..2] {
            let server = way.to.kernel_echo((way.address, PORT));
            for _ in 0..200 {
                let socket = way.socket();
                socket.set_nonblocking(true).unwrap();
                socket.set_linger(Some(Duration::ZERO)).unwrap();
                let _ = socket.connect(&server.into());
            }
            check_echo(&patient(way.dial(PORT, PATIENCE).unwrap()), 1, 1000);
        }
    });
}

#[test]
fn a_new_syn_reopens_a_flow_in_time_wait_with_or_without_timestamps() {
    as_on_linux(|site| {
        for timestamps in ["1", "0"] {
            site.server.sysctl("net.ipv4.tcp_timestamps", timestamps);
            for way in &site.ways()[..2] {
                let listener = way.listen();
                let server = listener.local_addr().unwrap().into();
                for _ in 0..10 {
                    // The caller's last socket holds the flow until its FIN is acknowledged.
                    let caller = eventually_some("the flow", || {
                        let socket = way.socket();
                        socket.set_reuse_address(true).unwrap();
                        socket
                            .bind(&SocketAddr::from(([0; 4], 7000)).into())
                            .unwrap();
                        match socket.connect_timeout(&server, PATIENCE) {
                            Err(error) if error.kind() == ErrorKind::AddrNotAvailable => None,
                            result => Some(result.map(|()| patient(socket.into())).unwrap()),
                        }
                    });
                    transfer(&caller, &patient(listener.accept().unwrap().0), 100_000);
                    assert_eq!(next_read(&caller), Ok(0));
                }
            }
        }
    });
}

#[test]
fn tcp_tw_reuse_frees_a_port_long_before_time_wait_ends() {
    as_on_linux(|site| {
        site.server
            .sysctl("net.ipv4.ip_local_port_range", "40000 40000");
        site.server.sysctl("net.ipv4.tcp_tw_reuse", "1");
        let way = &site.ways()[1];
        let listener = way.listen();
        for _ in 0..2 {
            let caller = site.server.connect((way.address, PORT));
            let callee = patient(listener.accept().unwrap().0);
            transfer(&callee, &caller, 100);
            drop(caller);
            assert_eq!(next_read(&callee), Ok(0));
        }
    });
}

#[test]
fn a_full_accept_queue_makes_callers_wait() {
    as_on_linux(|site| {
        let way = &site.ways()[0];
        let listener = way.listen();
        SockRef::from(&listener).listen(1).unwrap();
        let server = listener.local_addr().unwrap();
        let ask = move || check_echo(&patient(TcpStream::connect(server).unwrap()), 1, 100);
        let callers = [(); 4].map(|()| site.client.thread(ask));
        thread::sleep(Duration::from_millis(200));
        for stream in listener.incoming().take(callers.len()) {
            let stream = patient(stream.unwrap());
            io::copy(&mut &stream, &mut &stream).unwrap();
        }
        callers
            .into_iter()
            .for_each(|caller| caller.join().unwrap());
    });
}

#[test]
fn fast_open_falls_back_to_a_plain_handshake() {
    as_on_linux(|site| {
        // Both ends, on every listener, and with no cookie: the first SYN has data already.
        for host in [&site.server, &site.client] {
            host.sysctl("net.ipv4.tcp_fastopen", "0x607");
        }
        for way in site.ways() {
            let (listener, caller) = (way.listen(), way.socket());
            let address = listener.local_addr().unwrap().into();
            (caller.send_to_with_flags(b"early", &address, libc::MSG_FASTOPEN)).unwrap();
            let callee = patient(listener.accept().unwrap().0);
            caller.shutdown(Shutdown::Write).unwrap();
            assert_eq!(io::read_to_string(callee).unwrap(), "early");
            let was_fast = kernel_counter(way.to, "TCPFastOpenPassive") > 0;
            assert_eq!(was_fast, !site.is_shielded);
        }
    });
}

#[test]
#[ignore = "needs MPTCP"]
fn multipath_falls_back_to_tcp() {
    as_on_linux(|site| {
        for way in site.ways() {
            let address = SocketAddr::from((way.address, PORT));
            let socket = || {
                Socket::new(
                    Domain::for_address(address),
                    Type::STREAM,
                    Some(Protocol::MPTCP),
                )
            };
            let [caller, listener] = [way.from, way.to].map(|host| host.run(socket).unwrap());
            listener.bind(&address.into()).unwrap();
            listener.listen(1).unwrap();
            caller.connect_timeout(&address.into(), PATIENCE).unwrap();
            let ends = [caller, listener.accept().unwrap().0].map(|it| patient(it.into()));
            transfer(&ends[0], &ends[1], 100_000);
            transfer(&ends[1], &ends[0], 100_000);
            let was_offered = kernel_counter(way.to, "MPCapableSYNRX") > 0;
            assert_eq!(was_offered, !site.is_shielded);
        }
    });
}

#[test]
fn a_signed_syn_is_logged_with_its_remedy() {
    isolated(|| {
        let network = on_tap().start();
        let plain = packet::syn((CLIENT_V4, 5000), (SERVER_V4, PORT));
        // Two NOPs and a TCP-MD5 option.
        let mut signed = [&plain[20..], &[1, 1, 19, 18], &[7; 16]].concat();
        let mut segment = TcpPacket::new_unchecked(&mut signed);
        segment.set_header_len(40);
        segment.fill_checksum(&CLIENT_V4.into(), &SERVER_V4.into());
        let frame = network.frame(&packet::ip(CLIENT_V4, SERVER_V4, TCP, &signed));
        network.cable().send(&frame);
        let daemon = network.daemon();
        daemon.wait_for_log("192.0.2.2:5000 cannot connect to 192.0.2.1:8000");
        daemon.wait_for_log("add --shield-except tcp:8000:192.0.2.2");
    });
}
