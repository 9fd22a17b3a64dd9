//! `usnet-tapdev` against the real kernel.

use std::collections::BTreeSet;
use std::io::{ErrorKind, IoSlice};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::UnixStream;

use usnet_hw_tests::{Host, eventually_some, isolated};
use usnet_packet::{Checksum, Offload};
use usnet_tapdev::*;

const OFFLOADS: TapOptions = TapOptions {
    persistent: false,
    offloads: true,
};

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[test]
fn a_tap_carries_pending_checksums_both_ways() {
    isolated(|| {
        let tap = Tap::open("tap0", OFFLOADS).unwrap();
        Host::here().configure("tap0", &["192.0.2.1/24"]);
        let socket = UdpSocket::bind("0.0.0.0:7").unwrap();
        socket.set_broadcast(true).unwrap();
        socket.send_to(&[9; 500], "192.0.2.255:7").unwrap();
        socket.recv(&mut [0; 500]).unwrap();

        let mut frame = [0; 542];
        let offload = eventually_some("the datagram", || {
            let (len, offload) = tap.recv(&mut frame).ok()?;
            (len == 542).then_some(offload)
        });
        assert_eq!(offload, Offload::unsegmented(Checksum::Pending));

        // From 192.0.2.2, with the header checksum to match.
        frame[29] += 1;
        let sum = u16::from_be_bytes([frame[24], frame[25]]);
        frame[24..26].copy_from_slice(&sum.checked_sub(1).unwrap_or(0xfffe).to_be_bytes());
        let transport = Transport {
            start: 34,
            checksum_offset: 6,
            header_len: 42,
        };
        let parts = [IoSlice::new(&frame[..42]), IoSlice::new(&frame[42..])];
        tap.send_vectored(&parts, offload, transport).unwrap();
        let (len, from) = socket.recv_from(&mut [0; 600]).unwrap();
        assert_eq!((len, from.ip()), (500, ip("192.0.2.2")));

        socket.send_to(&[9; 501], "192.0.2.255:7").unwrap();
        eventually_some("a frame one byte too long to be reported", || {
            (tap.recv(&mut frame).err()?.kind() == ErrorKind::InvalidData).then_some(())
        });
    });
}

#[test]
fn only_a_persistent_tap_outlives_its_descriptor() {
    isolated(|| {
        let mut netlink = Netlink::open().unwrap();
        let persistent = TapOptions {
            persistent: true,
            ..OFFLOADS
        };
        drop(Tap::open("stays", persistent).unwrap());
        drop(Tap::open("goes", OFFLOADS).unwrap());
        assert_eq!(netlink.find_link("goes").unwrap(), None);
        netlink.link("stays").unwrap();

        let _held = Tap::open("stays", persistent).unwrap();
        assert!(matches!(Tap::open("stays", OFFLOADS), Err(Error::Busy(_))));
        assert!(matches!(Tap::open("lo", OFFLOADS), Err(Error::NotTap(_))));
        assert!(matches!(
            Tap::open("a%d", OFFLOADS),
            Err(Error::InvalidName(_))
        ));
    });
}

#[test]
fn a_tap_with_queues_has_one_holder_who_may_open_any_number() {
    isolated(|| {
        let persistent = TapOptions {
            persistent: true,
            ..OFFLOADS
        };
        let mut netlink = Netlink::open().unwrap();
        for count in [4, 1, 2] {
            let queues = Tap::open_queues("many", persistent, count).unwrap();
            assert_eq!(queues.len(), count);
            let second = Tap::open_queues("many", persistent, 1);
            assert!(matches!(second, Err(Error::Busy(_))));
            assert_eq!(netlink.link("many").unwrap().open_queues, count);
        }
        drop(Tap::open("single", persistent).unwrap());
        let several = Tap::open_queues("single", persistent, 2);
        assert!(matches!(several, Err(Error::NotTap(_))));
    });
}

#[test]
#[ignore = "needs ip"]
fn a_tap_with_queues_has_an_owner_so_that_no_other_user_adds_one() {
    isolated(|| {
        let _queues = Tap::open_queues("many", OFFLOADS, 2).unwrap();
        let owner = Host::here().output(&mut usnet_hw_tests::command("ip -d link show many"));
        assert!(String::from_utf8_lossy(&owner.stdout).contains("user root"));
    });
}

#[test]
fn the_kernels_flows_spread_over_the_queues_and_each_keeps_to_one() {
    isolated(|| {
        let queues = Tap::open_queues("many", OFFLOADS, 4).unwrap();
        Host::here().configure("many", &["192.0.2.1/24"]);
        let socket = UdpSocket::bind("192.0.2.1:7").unwrap();
        socket.set_broadcast(true).unwrap();
        let mut routes = BTreeSet::new();
        for port in (1000..1100).chain(1000..1100) {
            socket.send_to(&[9; 500], ("192.0.2.255", port)).unwrap();
            let has_it = |queue: &Tap| matches!(queue.recv(&mut [0; 600]), Ok((542, _)));
            let queue = eventually_some("the datagram", || queues.iter().position(has_it));
            routes.insert((queue, port));
        }
        assert_eq!(routes.len(), 100);
        let used: BTreeSet<_> = routes.iter().map(|&(queue, _)| queue).collect();
        assert_eq!(used.len(), 4);
    });
}

#[test]
fn routes_are_added_listed_followed_and_deleted() {
    isolated(|| {
        let mut netlink = Netlink::open().unwrap();
        netlink.add_veth("a", "b").unwrap();
        Host::here().configure("b", &[]);
        Host::here().configure("a", &["192.0.2.1/25", "2001:db8::1/64"]);
        let link = netlink.link("a").unwrap();
        disable_offloads("a").unwrap();
        let mut watcher = Watcher::open().unwrap();
        for (gateway, far) in [
            ("192.0.2.2", "192.0.2.200"),
            ("2001:db8::2", "2001:db8:1::1"),
        ] {
            let mut route = Route::default_via(link.index, ip(gateway));
            (route.metric, route.mtu) = (5, Some(1400));
            netlink.add_route(&route).unwrap();
            netlink.add_route(&route).unwrap();
            assert!(watcher.changed().unwrap());
            assert!(netlink.routes().unwrap().contains(&route));
            assert_eq!(netlink.route_to(ip(far)).unwrap().gateway, route.gateway);
            netlink.delete_route(&route).unwrap();
            let error = netlink.route_to(ip(far)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::NetworkUnreachable);
        }
    });
}

#[test]
fn a_remembered_path_mtu_is_no_route() {
    isolated(|| {
        let (here, router) = (Host::here(), Host::new("router"));
        here.join("near", &router, "in");
        router.netlink().add_veth("out", "far").unwrap();
        router
            .netlink()
            .set_mtu(router.link("out").index, 1000)
            .unwrap();
        router.sysctl("net.ipv4.ip_forward", "1");
        router.configure("in", &["192.0.2.2/25"]);
        router.configure("far", &[]);
        router.configure("out", &["192.0.2.129/25"]);
        here.configure("near", &["192.0.2.1/25"]);
        let mut netlink = here.netlink();
        let gateway = Route::default_via(here.link("near").index, ip("192.0.2.2"));
        netlink.add_route(&gateway).unwrap();

        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        eventually_some("the path's MTU", || {
            socket.send_to(&[0; 1400], "192.0.2.200:9").unwrap();
            netlink.route_to(ip("192.0.2.200")).unwrap().mtu
        });
        assert!(
            netlink
                .routes()
                .unwrap()
                .iter()
                .all(|route| route.mtu.is_none())
        );
    });
}

#[test]
fn the_kernels_sockets_and_their_owners_are_found() {
    isolated(|| {
        let listener = TcpListener::bind("[::]:7").unwrap();
        let stream = TcpStream::connect("127.0.0.1:7").unwrap();
        let _accepted = listener.accept().unwrap();
        let datagrams = UdpSocket::bind("[::1]:8").unwrap();
        datagrams.connect("[::1]:9").unwrap();
        let _bound = UdpSocket::bind("0.0.0.0:9").unwrap();
        let sockets = tcp_and_udp_sockets().unwrap();
        let of = |protocol, state| {
            let mut alike = sockets
                .iter()
                .filter(|s| (s.protocol, s.state) == (protocol, state));
            *alike.next().unwrap()
        };
        assert_eq!(sockets.len(), 5);
        let listening = of(6, SocketState::Listening);
        assert_eq!(listening.local, listener.local_addr().unwrap());
        assert_eq!(
            listening.inode,
            rustix::fs::fstat(&listener).unwrap().st_ino
        );
        assert_eq!(
            of(17, SocketState::Established).remote,
            datagrams.peer_addr().ok()
        );
        assert_eq!(of(17, SocketState::Unconnected).remote, None);
        let server = sockets
            .iter()
            .find(|s| s.remote == stream.local_addr().ok());
        assert_eq!(server.unwrap().local, stream.peer_addr().unwrap());
        assert_eq!(server.unwrap().state, SocketState::Established);

        let (near, _far) = UnixStream::pair().unwrap();
        assert_eq!(
            peer_credentials(&near).unwrap().pid,
            Some(std::process::id())
        );
        assert_eq!(
            namespace_cookie(&near).unwrap(),
            namespace_cookie(&stream).unwrap()
        );
    });
}
