//! `TcpSocket` and the sockets' options, against Tokio's own on Linux.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::runtime::Builder;
use tokio::time::timeout;
use usnet_hw_tests::*;
use usnet_sockets::Stack;
use usnet_sockets::tokio::{TcpSocket, UdpSocket};

use crate::oracle::{Log, calls, linux_pair};
use crate::tokio_sockets::on_both_runtimes;
use crate::{SERVER, start_network};

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = Builder::new_current_thread().enable_all().build();
    runtime.unwrap().block_on(work)
}

/// Makes a test of a body that is compiled twice, with Tokio's sockets and with ours.
macro_rules! differential {
    ($name:ident, |$log:ident, $peer:ident| $body:block) => {
        #[test]
        #[allow(deprecated, unused_imports)]
        fn $name() {
            async fn on_linux($log: &mut Log, $peer: &Host) {
                use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};
                $body
            }
            async fn on_usnet($log: &mut Log, $peer: &Host) {
                use usnet_sockets::tokio::{TcpListener, TcpSocket, TcpStream, UdpSocket};
                $body
            }
            isolated(|| {
                let (network, (server, peer)) = (start_network(), linux_pair());
                let (mut linux, mut ours) = (Log::default(), Log::default());
                server.run(|| block_on(on_linux(&mut linux, &peer)));
                block_on(on_usnet(&mut ours, &network.client));
                assert!(!linux.0.is_empty());
                if let Some(difference) = ours.difference(&linux) {
                    panic!("{difference}");
                }
            });
        }
    };
}

/// A socket of `local`'s family that is bound to it, with the options that are named turned on.
macro_rules! bound {
    ($local:expr $(, $option:ident)*) => {{
        let local = address($local);
        let socket = if local.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        let socket = socket.unwrap();
        $(socket.$option(true).unwrap();)*
        socket.bind(local).map(|()| socket)
    }};
}

differential!(binding_and_listening, |log, peer| {
    let (v4, v6) = (TcpSocket::new_v4().unwrap(), TcpSocket::new_v6().unwrap());
    calls! { log:
        v4.local_addr();
        v6.local_addr();
        v4.bind(address("[2001:db8::1]:7000"));
        v6.bind(address("192.0.2.1:7000"));
        v4.bind(address("192.0.2.77:7000"));
        v4.bind(address("192.0.2.1:7000"));
        v4.bind(address("192.0.2.1:7001"));
        v4.local_addr();
        v4.take_error();
        bound!("0.0.0.0:7000").map(drop);
        peer.run(|| std::net::TcpStream::connect("192.0.2.1:7000")).map(drop);
    }
    let listener = v4.listen(0).unwrap();
    let _client = peer.connect(address("192.0.2.1:7000"));
    let unbound = v6.listen(1).unwrap();
    let _other_client = peer.connect((SERVER_V6, unbound.local_addr().unwrap().port()));
    let any_port = bound!("0.0.0.0:0").unwrap();
    let chosen = any_port.local_addr().unwrap();
    calls! { log:
        listener.accept().await.map(|(_, from)| from.ip());
        unbound.accept().await.map(|(_, from)| from.ip());
        any_port.listen(1).and_then(|it| it.local_addr()).map(|it| it == chosen);
        bound!("192.0.2.1:7000", set_reuseaddr, set_reuseport).map(drop);
    }

    let [first, second] = [(); 2].map(|()| bound!("[::]:7002", set_reuseaddr).unwrap());
    let _first = first.listen(1).unwrap();
    calls! { log: second.listen(1).map(drop); }

    let [old, new] = [(); 2].map(|()| {
        bound!("[::]:7003", set_reuseport)
            .unwrap()
            .listen(8)
            .unwrap()
    });
    drop(old);
    let _client = peer.connect(address("192.0.2.1:7003"));
    calls! { log: new.accept().await.map(|(_, from)| from.ip()); }
});

differential!(connecting_from_a_chosen_address, |log, peer| {
    let _far = [7, 8].map(|port| peer.run(|| std::net::TcpListener::bind(("::", port)).unwrap()));
    let _near = TcpListener::bind("[::]:7").await.unwrap();
    let _listening = bound!("0.0.0.0:7020", set_reuseport)
        .unwrap()
        .listen(1)
        .unwrap();
    let mut streams = Vec::new();
    for (socket, to) in [
        (bound!("0.0.0.0:7000"), "192.0.2.2:7"),
        (bound!("192.0.2.1:7001"), "192.0.2.2:7"),
        (bound!("[::]:7002"), "[2001:db8::2]:7"),
        (bound!("[::]:7003"), "[::ffff:192.0.2.2]:7"),
        (bound!("[::ffff:192.0.2.1]:7004"), "[::ffff:192.0.2.2]:7"),
        (bound!("0.0.0.0:7005"), "127.0.0.1:7"),
        (bound!("192.0.2.1:7006"), "192.0.2.1:7"),
        (bound!("127.0.0.1:7007"), "192.0.2.2:7"),
        (bound!("0.0.0.0:7008"), "[2001:db8::2]:7"),
        (bound!("[::]:7009"), "192.0.2.2:7"),
        (bound!("[2001:db8::1]:7010"), "[::ffff:192.0.2.2]:7"),
        (bound!("0.0.0.0:7011"), "192.0.2.2:9"),
        (bound!("0.0.0.0:7020", set_reuseport), "192.0.2.2:7"),
        (TcpSocket::new_v4(), "192.0.2.2:9"),
    ] {
        let stream = socket.unwrap().connect(address(to)).await;
        log.add(
            to,
            stream.and_then(|stream| {
                let ends = (stream.local_addr()?, stream.peer_addr()?);
                streams.push(stream);
                Ok(ends)
            }),
        );
    }
    for to in ["192.0.2.2:7", "192.0.2.2:8", "192.0.2.2:8"] {
        let socket = bound!("192.0.2.1:7030", set_reuseaddr).unwrap();
        let stream = socket.connect(address(to)).await;
        log.add(to, stream.map(|stream| streams.push(stream)));
    }
});

/// The traffic class, without ECN's bits, of the next packet that holds `text`.
fn next_class(wire: &Wire, text: &[u8]) -> u8 {
    let frame = wire.expect("the segment", |frame| packet::contains(frame, text));
    match frame[14] >> 4 {
        4 => frame[15] & !3,
        _ => (frame[14] << 4 | frame[15] >> 4) & !3,
    }
}

differential!(options_pass_to_streams_and_reach_the_wire, |log, peer| {
    let _far = peer.run(|| std::net::TcpListener::bind("[::]:7").unwrap());
    let socket = || {
        let socket = TcpSocket::new_v6().unwrap();
        socket.set_nodelay(true).unwrap();
        socket.set_zero_linger().unwrap();
        socket.set_tos_v4(0x28).unwrap();
        socket.set_tclass_v6(0xb8).unwrap();
        socket
    };
    let listener = socket().listen(8).unwrap();
    listener.set_ttl(9).unwrap();
    let port = listener.local_addr().unwrap().port();
    let ends: [(IpAddr, _); 2] = [
        (SERVER_V4.into(), "[::ffff:192.0.2.2]:7"),
        (SERVER_V6.into(), "[2001:db8::2]:7"),
    ];
    for (near, far) in ends {
        let mut client = peer.connect((near, port));
        let accepted = listener.accept().await.unwrap().0;
        calls! { log: accepted.ttl(); }
        for mut stream in [accepted, socket().connect(address(far)).await.unwrap()] {
            let wire = peer.wire(CABLE);
            stream.write_all(b"marked").await.unwrap();
            calls! { log:
                io::Result::Ok(next_class(&wire, b"marked"));
                stream.nodelay();
                stream.linger();
                stream.set_quickack(false);
                stream.quickack();
                stream.set_quickack(true);
                stream.quickack();
            }
        }
        calls! { log: client.read_to_end(&mut Vec::new()); }
    }
});

differential!(udp_options, |log, _peer| {
    for local in ["192.0.2.1:0", "[::]:0"] {
        let socket = UdpSocket::bind(local).await.unwrap();
        calls! { log:
            socket.tos_v4();
            socket.set_tos_v4(0x1b9);
            socket.tos();
            socket.set_tclass_v6(0xb9);
            socket.set_tclass_v6(256);
            socket.tclass_v6();
            socket.bind_device(None);
            socket.device();
        }
    }
});

/// Writes until the stream has had no room for a while, and returns how much that was.
async fn fill(stream: &mut (impl AsyncWriteExt + Unpin)) -> usize {
    let (mut total, data) = (0, vec![0; 1 << 16]);
    while let Ok(written) = timeout(Duration::from_millis(200), stream.write(&data)).await {
        total += written.unwrap();
    }
    total
}

#[test]
fn buffer_sizes_bound_what_waits() {
    isolated(|| {
        let (server, client) = Stack::pair().unwrap();
        block_on(async {
            let [listener, sender] = [&server, &client].map(|stack| {
                let socket = TcpSocket::new_v4_on(stack).unwrap();
                socket.set_keepalive(true).unwrap();
                socket.set_send_buffer_size(4096).unwrap();
                socket.set_recv_buffer_size(8192).unwrap();
                socket.bind(address("0.0.0.0:0")).unwrap();
                socket
            });
            let ports = [&listener, &sender].map(|socket| socket.local_addr().unwrap().port());
            let listener = listener.listen(1).unwrap();
            let connected = sender.connect((SERVER_V4, ports[0]).into()).await.unwrap();
            let (accepted, from) = listener.accept().await.unwrap();
            assert_eq!(from, (CLIENT_V4, ports[1]).into());
            for stream in &mut [accepted, connected] {
                assert!(stream.keepalive().unwrap().is_some());
                assert_eq!(stream.send_buffer_size().unwrap(), 8192);
                assert_eq!(stream.recv_buffer_size().unwrap(), 16_384);
                let waiting = fill(stream).await;
                assert!((8192..=32_768).contains(&waiting), "{waiting}");
                stream.set_send_buffer_size(100_000).unwrap();
                assert!(fill(stream).await > 150_000);
            }
        });
    });
}

#[test]
fn a_streams_traffic_class_can_change() {
    on_both_runtimes(async |network| {
        let listener = usnet_sockets::tokio::TcpListener::bind("[::]:0")
            .await
            .unwrap();
        let port = listener.local_addr().unwrap().port();
        for (peer, interface) in [(&network.client, CABLE), (&network.server, "lo")] {
            for address in [IpAddr::from(SERVER_V4), SERVER_V6.into()] {
                let (_theirs, wire) = (peer.connect((address, port)), peer.wire(interface));
                let mut ours = listener.accept().await.unwrap().0;
                ours.set_traffic_class(0xbb).unwrap();
                ours.write_all(b"marked").await.unwrap();
                assert_eq!(ours.traffic_class().unwrap(), 0xb8);
                assert_eq!(next_class(&wire, b"marked"), 0xb8);
            }
        }
    });
}

#[test]
fn what_cannot_be_applied_is_refused() {
    on_both_runtimes(async |_| {
        let (tcp, udp) = (
            TcpSocket::new_v6().unwrap(),
            UdpSocket::bind(SERVER).await.unwrap(),
        );
        let name = Some(KERNEL_INTERFACE.as_bytes());
        for result in [tcp.bind_device(name), udp.bind_device(name)] {
            assert_eq!(result.unwrap_err().kind(), ErrorKind::Unsupported);
        }
        tcp.set_only_v6(true).unwrap();
        let mapped = tcp.connect(address("[::ffff:192.0.2.2]:7")).await;
        assert_eq!(mapped.unwrap_err().kind(), ErrorKind::NetworkUnreachable);
    });
}

#[test]
#[ignore = "needs root"]
fn options_pass_to_a_port_that_the_daemon_has_bound() {
    isolated(|| {
        std::fs::write(
            "/run/grant.toml",
            "[[grant]]\nuser = 1234\nports = 'tcp:80'",
        )
        .unwrap();
        let flags = "--config /run/grant.toml --allow-group 1234";
        let network = crate::network_builder().args(flags).start();
        let service = network.server.as_user(1234, 1234).spawn(|| {
            block_on(async {
                let refused = bound!("0.0.0.0:81").unwrap().listen(8);
                assert_eq!(refused.unwrap_err().kind(), ErrorKind::PermissionDenied);
                let socket = bound!("0.0.0.0:80", set_nodelay, set_keepalive).unwrap();
                socket.set_send_buffer_size(10_000).unwrap();
                let listener = socket.listen(8).unwrap();
                ready();
                for _ in 0..2 {
                    let (stream, _) = listener.accept().await.unwrap();
                    assert!(stream.nodelay().unwrap() && stream.keepalive().unwrap().is_some());
                    assert_eq!(stream.send_buffer_size().unwrap(), 20_000);
                }
            });
        });
        let _clients = [&network.client, &network.server].map(|host| host.connect((SERVER_V4, 80)));
        service.finish();
    });
}

#[test]
fn a_socket_bound_to_any_port_connects_from_a_range_of_the_kernels() {
    on_both_runtimes(async |network| {
        network.cli("open tcp:1024-65535");
        let echo = network.client.kernel_echo(address("192.0.2.2:0"));
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(address("192.0.2.1:0")).unwrap();
        let stream = socket.connect(echo).await.unwrap();
        assert_eq!(stream.peer_addr().unwrap(), echo);
    });
}
