//! Every method of std's sockets gives what it gives on Linux.

#![expect(deprecated, reason = "`only_v6` is stable all the same")]

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::time::Duration;

use usnet_hw_tests::*;
use usnet_sockets::userspace;

use crate::oracle::{calls, differential};
use crate::{address, kernel_udp};

const BRIEF: Option<Duration> = Some(Duration::from_millis(40));

#[test]
fn the_sockets_have_stds_auto_traits() {
    fn check<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + std::fmt::Debug>() {}
    check::<userspace::TcpListener>();
    check::<userspace::TcpStream>();
    check::<userspace::UdpSocket>();
    check::<userspace::Incoming<'_>>();
}

differential!(listeners, |log, peer| {
    let listener = TcpListener::bind("[::]:7000").unwrap();
    let clone = listener.try_clone().unwrap();
    calls! { log:
        TcpListener::bind("0.0.0.0:7000").map(drop);
        TcpListener::bind("192.0.2.1:7000").map(drop);
        TcpListener::bind("127.0.0.1:7000").map(drop);
        TcpListener::bind("192.0.2.99:7001").map(drop);
        TcpListener::bind("192.0.2.1").map(drop);
        TcpListener::bind(&[][..] as &[SocketAddr]).map(drop);
        TcpListener::bind(&[address("[::]:7000"), address("[2001:db8::1]:7001")][..])
            .and_then(|second| second.local_addr());
        listener.local_addr();
        listener.ttl();
        listener.set_ttl(0);
        listener.set_ttl(256);
        listener.set_ttl(33);
        clone.ttl();
        listener.take_error();
        listener.only_v6();
        listener.set_only_v6(true);
        clone.set_nonblocking(true);
        listener.accept().map(drop);
        listener.set_nonblocking(false);
    }
    let mut kept = Vec::new();
    for to in ["192.0.2.1:7000", "[2001:db8::1]:7000"] {
        let theirs = peer.connect(address(to));
        let (stream, from) = clone.accept().unwrap();
        assert_eq!(from.port(), theirs.local_addr().unwrap().port());
        calls! { log:
            Ok(from.ip());
            stream.peer_addr().map(|peer| peer == from);
            stream.local_addr();
            stream.ttl();
        }
        kept.push((stream, theirs));
    }
    for to in ["127.0.0.1:7000", "192.0.2.1:7000", "[::1]:7000"] {
        let local = TcpStream::connect(to).unwrap();
        let accepted = listener.incoming().next().unwrap().unwrap();
        calls! { log: local.peer_addr(); accepted.local_addr(); }
    }

    drop((listener, clone));
    let (stream, theirs) = &mut kept[0];
    calls! { log:
        peer.run(|| std::net::TcpStream::connect("192.0.2.1:7000")).map(drop);
        TcpStream::connect("127.0.0.1:7000").map(drop);
        theirs.write(b"still here");
        stream.read(&mut [0; 20]);
    }
    let again = TcpListener::bind("[::]:7000").unwrap();
    let mut unaccepted = peer.connect((SERVER_V4, 7000));
    let _later = peer.connect((SERVER_V4, 7000));
    again.accept().unwrap();
    calls! { log: unaccepted.read(&mut [0]); }
});

differential!(connecting, |log, peer| {
    let open = peer.kernel_echo(address("[::]:7000"));
    let full = peer
        .run(|| std::net::TcpListener::bind("0.0.0.0:7002"))
        .unwrap();
    socket2::SockRef::from(&full).listen(0).unwrap();
    let _queued = TcpStream::connect("192.0.2.2:7002").unwrap();
    let ends = |stream: TcpStream| {
        (
            stream.local_addr().unwrap().ip(),
            stream.peer_addr().unwrap(),
        )
    };
    calls! { log:
        TcpStream::connect((CLIENT_V4, open.port())).map(ends);
        TcpStream::connect((CLIENT_V6, open.port())).map(ends);
        TcpStream::connect((CLIENT_V4.to_ipv6_mapped(), open.port())).map(ends);
        TcpStream::connect_timeout(&address("192.0.2.2:7000"), PATIENCE).map(ends);
        TcpStream::connect(&[address("192.0.2.2:7001"), address("192.0.2.2:7000")][..]).map(ends);
        TcpStream::connect("192.0.2.2:7001").map(drop);
        TcpStream::connect("[2001:db8::2]:7001").map(drop);
        TcpStream::connect("192.0.2.1:7001").map(drop);
        TcpStream::connect("localhost:7001").map(drop);
        TcpStream::connect("192.0.2.255:7000").map(drop);
        TcpStream::connect_timeout(&address("192.0.2.2:7000"), Duration::ZERO).map(drop);
        TcpStream::connect_timeout(&address("192.0.2.2:7002"), BRIEF.unwrap()).map(drop);
        TcpStream::connect("192.0.2.77:7000").map(drop);
    }
});

differential!(streams, |log, peer| {
    let listener = TcpListener::bind("0.0.0.0:7000").unwrap();
    let mut theirs = peer.connect((SERVER_V4, 7000));
    let mut stream = listener.accept().unwrap().0;
    let clone = stream.try_clone().unwrap();
    let (mut first, mut second) = ([0; 3], [0; 20]);
    calls! { log:
        stream.nodelay();
        stream.set_nodelay(true);
        clone.nodelay();
        stream.set_nodelay(false);
        stream.nodelay();
        stream.ttl();
        stream.set_ttl(0);
        stream.set_ttl(300);
        stream.set_ttl(9);
        clone.ttl();
        stream.read_timeout();
        stream.set_read_timeout(Some(Duration::ZERO));
        stream.set_write_timeout(Some(Duration::ZERO));
        stream.set_read_timeout(BRIEF);
        clone.read_timeout();
        clone.write_timeout();
        stream.read(&mut second);
        stream.peek(&mut second);
        stream.set_read_timeout(None);
        clone.set_nonblocking(true);
        stream.read(&mut second);
        stream.read(&mut []);
        clone.set_nonblocking(false);
        stream.write(&[]);
        stream.write_vectored(&[]);
        stream.write_vectored(&[IoSlice::new(b"ab"), IoSlice::new(b""), IoSlice::new(b"cde")]);
        stream.flush();
        theirs.read(&mut second);
        theirs.write(b"0123456789");
        stream.peek(&mut first).map(|len| (len, first));
        (&clone).read_vectored(&mut [&mut first[..], &mut [], &mut second].map(IoSliceMut::new));
        Ok((first, second));
        stream.take_error();
        stream.write(&vec![0; 10_000]);
        stream.set_write_timeout(BRIEF);
        (0..10_000).try_for_each(|_| stream.write(&[0; 1 << 16]).map(drop));
    }
});

differential!(blocked_calls_end_on_shutdown_and_reset, |log, peer| {
    let listener = TcpListener::bind("0.0.0.0:7000").unwrap();
    for ending in [Some(Shutdown::Both), None] {
        let theirs = peer.connect((SERVER_V4, 7000));
        let stream = listener.accept().unwrap().0;
        let mut outcomes = std::thread::scope(|scope| {
            let readers = [(); 3].map(|()| scope.spawn(|| (&stream).read(&mut [0])));
            std::thread::sleep(BRIEF.unwrap());
            match ending {
                Some(how) => stream.shutdown(how).unwrap(),
                None => crate::scripts::reset(theirs),
            }
            readers.map(|reader| reader.join().unwrap().map_err(|error| error.kind()))
        });
        outcomes.sort();
        log.add(ending, Ok(outcomes));
    }
    let theirs = peer.connect((SERVER_V4, 7000));
    let stream = listener.accept().unwrap().0;
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (&stream).write_all(&vec![0; 64 << 20]));
        theirs.peek(&mut [0]).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        calls! { log: writer.join().unwrap(); }
    });
});

differential!(udp_calls, |log, peer| {
    let (theirs, stranger) = (kernel_udp(peer, "[::]:7000"), kernel_udp(peer, "[::]:7001"));
    let socket = UdpSocket::bind("0.0.0.0:7000").unwrap();
    let (clone, dual) = (
        socket.try_clone().unwrap(),
        UdpSocket::bind("[::]:7002").unwrap(),
    );
    let mut buffer = [0; 4];
    let large = vec![7; 65_528];
    calls! { log:
        UdpSocket::bind("192.0.2.1:7000").map(drop);
        UdpSocket::bind("192.0.2.99:0").map(drop);
        socket.local_addr();
        socket.peer_addr();
        socket.send(b"to whom?");
        socket.send_to(b"x", "[2001:db8::2]:7000");
        socket.send_to(b"x", "192.0.2.2:0");
        socket.send_to(b"x", "192.0.2.255:7009");
        socket.connect("192.0.2.255:7009");
        socket.send_to(&large[..65_508], "192.0.2.2:7000");
        dual.send_to(&large, "[2001:db8::2]:7000");
        socket.send_to(b"", "192.0.2.2:7000");
        theirs.recv_from(&mut buffer);
        dual.send_to(b"v4", "192.0.2.2:7000");
        theirs.recv_from(&mut buffer);
        theirs.send_to(b"mapped", "192.0.2.1:7002");
        dual.recv_from(&mut buffer);
        theirs.send_to(b"too long", "192.0.2.1:7000");
        socket.peek_from(&mut buffer);
        clone.recv_from(&mut buffer).map(|result| (result, buffer));
        socket.set_read_timeout(Some(Duration::ZERO));
        socket.set_read_timeout(BRIEF);
        socket.set_write_timeout(BRIEF);
        clone.read_timeout();
        clone.write_timeout();
        socket.recv(&mut buffer);
        socket.set_read_timeout(None);
        clone.set_nonblocking(true);
        socket.peek(&mut buffer);
        clone.set_nonblocking(false);

        socket.connect("192.0.2.2:7000");
        socket.local_addr();
        socket.peer_addr();
        stranger.send_to(b"no", "192.0.2.1:7000");
        UdpSocket::bind("127.0.0.1:0").and_then(|local| local.send_to(b"no", "127.0.0.1:7000"));
        theirs.send_to(b"yes", "192.0.2.1:7000");
        socket.recv(&mut buffer);
        socket.send(b"back");
        theirs.recv_from(&mut buffer);
        socket.connect("192.0.2.2:7009");
        socket.send(b"closed");
        socket.recv(&mut buffer);
        socket.take_error();
        socket.send(b"closed");
        Ok(eventually_some("the error", || socket.take_error().unwrap()).kind());
        dual.connect("[2001:db8::2]:7009");
        dual.local_addr();
        dual.send(b"closed");
        dual.recv(&mut buffer);
        socket.connect("192.0.2.1:7009");
        socket.peer_addr();
        socket.send(b"closed");
        socket.recv(&mut buffer);
        socket.connect("192.0.2.2:7000");
        socket.send(b"out");
        theirs.recv_from(&mut buffer);
    }
});

differential!(udp_options, |log, _peer| {
    let (v4, v6) = (
        UdpSocket::bind("0.0.0.0:0").unwrap(),
        UdpSocket::bind("[::]:0").unwrap(),
    );
    let (group, group_v6) = (
        Ipv4Addr::new(233, 252, 0, 1),
        "ff02::db8:1".parse().unwrap(),
    );
    calls! { log:
        v4.broadcast();
        v4.set_broadcast(true);
        v4.broadcast();
        v4.set_ttl(0);
        v4.set_ttl(5);
        v4.ttl();
        v4.multicast_ttl_v4();
        v4.set_multicast_ttl_v4(256);
        v4.set_multicast_ttl_v4(3);
        v4.multicast_ttl_v4();
        v4.multicast_loop_v4();
        v4.set_multicast_loop_v4(false);
        v4.multicast_loop_v4();
        v4.set_multicast_loop_v6(false);
        v6.multicast_loop_v6();
        v6.set_multicast_loop_v6(false);
        v6.multicast_loop_v6();
        v4.join_multicast_v4(&CLIENT_V4, &SERVER_V4);
        v4.leave_multicast_v4(&group, &SERVER_V4);
        v4.join_multicast_v4(&group, &SERVER_V4);
        v4.join_multicast_v4(&group, &SERVER_V4);
        v4.leave_multicast_v4(&group, &SERVER_V4);
        v6.join_multicast_v6(&Ipv6Addr::LOCALHOST, 0);
        v6.join_multicast_v6(&group_v6, 0);
        v6.join_multicast_v6(&group_v6, 0);
        v6.leave_multicast_v6(&group_v6, 0);
        v6.leave_multicast_v6(&group_v6, 0);
        v4.take_error();
    }
});
