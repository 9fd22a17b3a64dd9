//! Flows that the kernel forwards, tracks, or sends by another interface.

use usnet_packet::protocol::SCTP;

use super::*;

const GRE: u8 = 47;

impl Net {
    /// A container with a routed address.
    fn inside(&self, port: u16) -> SocketAddr {
        let v4 = self.shared.is_ipv4();
        (ip(if v4 { "198.51.100.2" } else { "2001:db8:1::2" }), port).into()
    }

    /// Lets 30 s pass, and has connection tracking list `tracked`. Returns those without a flow.
    fn track(&mut self, tracked: &[Connection]) -> Vec<Connection> {
        self.wait(30);
        let now = self.now;
        let missing = self.next_worker().keep_tracked_flows(tracked, now);
        self.list(&[]);
        missing
    }

    /// Announces a connection, and returns the replies that had come before.
    fn announce(&mut self, connection: Connection) -> Vec<Vec<u8>> {
        let now = self.now;
        self.next_worker().open_kernel_flows(&[connection], now);
        let workers = self.workers.iter_mut();
        let replies = workers.flat_map(|matcher| matcher.early_replies(now));
        replies.map(|(_, frame, _)| frame).collect()
    }
}

fn connection(protocol: u8, local: SocketAddr, remote: SocketAddr) -> Connection {
    Connection {
        protocol,
        local,
        remote,
    }
}

#[test]
fn a_routed_container_gets_its_replies_and_nothing_else() {
    each(|net| {
        net.expose(&[listener(TCP, 22)]);
        let (inside, there) = (net.inside(40_000), net.there(443));
        net.arrive(&tcp(there, inside, ACK)).silently(OtherHost);
        net.connect(KERNEL, inside, there);
        let query = udp(inside, there, b"?");
        net.send(KERNEL, &query).only_wire();
        let answer = udp(there, inside, &[7; 2000]);
        let pieces = fragments(&answer, 1280, 1);
        net.arrive(&pieces[0]);
        let whole = net.arrive(&pieces[1]).only_to(KERNEL);
        assert!(transport(&whole) == transport(&answer));
        net.arrive(&icmp(net.router, inside.ip(), TOO_BIG, 1280, &query[14..]))
            .only_to(KERNEL);

        for stranger in [
            tcp(net.there(444), inside, ACK),
            tcp(there, net.inside(22), SYN),
            udp(there, net.inside(9), b""),
            icmp(net.peer, inside.ip(), ECHO_REQUEST, 1, b"ping"),
        ] {
            net.arrive(&stranger).silently(NoFlow);
        }
        net.send(A, &query).silently(ForeignSource);
        let now = net.now;
        let flows: Vec<_> = net.next_worker().flows(now).collect();
        assert!(flows.len() == 2 && flows.iter().all(|it| it.connection.local == inside));

        // The address is forgotten with its last flow.
        net.send(KERNEL, &tcp(inside, there, RST)).only_wire();
        net.wait(60);
        net.arrive(&tcp(there, inside, ACK)).silently(OtherHost);
    });
}

#[test]
fn a_forwarded_connection_lasts_as_long_as_it_is_tracked_or_else_two_hours() {
    each(|net| {
        let (tracked, untracked, there) = (net.inside(1), net.inside(2), net.there(443));
        net.connect(KERNEL, tracked, there);
        net.connect(KERNEL, untracked, there);
        let listing = [connection(TCP, tracked, there)];
        for _ in 0..240 {
            assert_eq!(net.track(&listing), []);
        }
        net.arrive(&tcp(there, untracked, ACK)).only_to(KERNEL);
        for _ in 0..10 {
            net.track(&listing);
        }
        net.arrive(&tcp(there, untracked, ACK)).silently(NoFlow);
        net.arrive(&tcp(there, tracked, ACK)).only_to(KERNEL);
        net.track(&[]);
        net.track(&[]);
        assert_eq!(net.arrive(&tcp(there, tracked, ACK)).receivers(), []);
        assert_eq!(net.track(&listing), listing);
    });
}

#[test]
fn a_reply_that_overtakes_the_news_of_its_flow_is_not_lost() {
    each(|net| {
        let there = net.there(443);
        let ping = if net.shared.is_ipv4() { 1 } else { 58 };
        for here in [net.here(40_000), net.inside(40_000)] {
            let ports = |remote: u16| [remote.to_be_bytes(), here.port().to_be_bytes()].concat();
            let with = |protocol, remote| raw(there.ip(), here.ip(), protocol, &ports(remote));
            let pong = |id: u32| icmp(there.ip(), here.ip(), ECHO_REPLY, id << 16, b"");
            let other = net.there(444);
            let cases = [
                (
                    TCP,
                    tcp(there, here, SYN | ACK),
                    tcp(other, here, SYN | ACK),
                ),
                (UDP, udp(there, here, b"!"), udp(other, here, b"!")),
                (ping, pong(443), pong(444)),
                (SCTP, with(SCTP, 443), with(SCTP, 444)),
                (GRE, with(GRE, 0), raw(net.router, here.ip(), GRE, &[0; 4])),
            ];
            for (protocol, reply, stranger) in cases {
                for frame in [&stranger, &reply] {
                    assert_eq!(net.arrive(frame).receivers(), []);
                }
                let early = net.announce(connection(protocol, here, there));
                assert_eq!(early, std::slice::from_ref(&reply));
                net.arrive(&reply).only_to(KERNEL);
                assert_eq!(net.arrive(&stranger).receivers(), []);
            }
        }
    });
}

#[test]
fn strays_are_few_and_soon_forgotten() {
    let net = &mut Net::new(false, 1);
    let (here, there) = (net.here(40_000), net.there(443));
    for _ in 0..1000 {
        net.arrive(&udp(there, here, b"!"));
    }
    assert_eq!(net.announce(connection(UDP, here, there)).len(), 64);
    net.arrive(&tcp(there, here, SYN | ACK));
    net.wait(4);
    assert!(net.announce(connection(TCP, here, there)).is_empty());
}

#[test]
fn what_connection_tracking_remembers_takes_no_port_from_a_service() {
    each(|net| {
        let (here, there) = (net.here(40_000), net.there(53));
        let query = connection(UDP, here, there);
        net.announce(query);
        net.track(&[query]);
        net.claim(A, replies(UDP, 40_000)).unwrap();
        net.send(A, &udp(here, there, b"?")).only_wire();
        net.announce(query);
        net.track(&[query]);
        net.arrive(&udp(there, here, b"!")).only_to(A);
    });
}

#[test]
fn forwarded_addresses_are_bounded_and_come_back() {
    let net = &mut Net::new(true, 1);
    let there = net.there(53);
    let query = |number: u16| {
        let source = IpAddr::from([0x2001, 0xdb8, 1, 0, 0, 0, 0, number]);
        udp((source, 9).into(), there, b"?")
    };
    let sent = (0..).take_while(|&number| net.send(KERNEL, &query(number)).dropped.is_none());
    assert_eq!(sent.count(), 32_767);
    net.send(KERNEL, &query(40_000)).silently(FlowQuota);
    net.wait(60);
    net.send(KERNEL, &query(40_000)).only_wire();
}
