//! Connecting, being refused, and using a flow again.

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
