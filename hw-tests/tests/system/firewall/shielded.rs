//! What has broken Linux's TCP before, played at an exposed port: with the shield, none of it arrives.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpListener;

use smoltcp::wire::TcpPacket;
use usnet_packet::protocol::ROUTING;
use usnet_packet::{ParsedFrame, ip};
use usnet_tapdev::Route;

use super::craft::{ACK, RST, SYN, URG};
use super::*;

const PORT: u16 = 22;
const FIRST_SEQUENCE: u32 = 1000;
/// The bytes that the peer sends one at a time, every other one first.
const SCATTERED: u32 = 40;

/// What a kernel fault needs of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Trigger {
    /// CVE-2019-11477 and CVE-2019-11479.
    TinySegmentSize,
    /// CVE-2019-11477 and CVE-2019-11478.
    SelectiveAcknowledgement,
    /// CVE-2018-5390.
    OutOfOrder,
    /// CVE-2017-6214.
    Urgent,
    /// CVE-2016-5696: a forged SYN or reset, which draws a challenge ACK.
    Forgery,
    /// CVE-2024-50185.
    Multipath,
    /// CVE-2018-5391 and CVE-2023-2156.
    FragmentOrRoutingHeader,
}

/// A peer with no TCP of its own. It lies behind the client, which does not forward.
struct Peer<'a> {
    net: &'a Network,
    cable: Wire,
    here: SocketAddr,
    server: SocketAddr,
    /// The server's first sequence number after its SYN.
    acknowledged: u32,
    sent: Vec<Vec<u8>>,
}

impl Peer<'_> {
    /// A segment at `offset` in the peer's stream, at which the SYN is -1.
    fn segment(&self, flags: u8, offset: i32, options: &[u8], data: &[u8]) -> Vec<u8> {
        let mut packet = craft::tcp(self.here, self.server, flags, options, data);
        let start = craft::header_len(&packet);
        let sequence = FIRST_SEQUENCE.wrapping_add_signed(offset);
        packet[start + 4..start + 8].copy_from_slice(&sequence.to_be_bytes());
        packet[start + 8..start + 12].copy_from_slice(&self.acknowledged.to_be_bytes());
        let mut segment = TcpPacket::new_unchecked(&mut packet[start..]);
        segment.set_urgent_at((flags & URG != 0).into());
        segment.fill_checksum(&self.here.ip().into(), &self.server.ip().into());
        packet
    }

    fn send_packet(&mut self, packet: &[u8]) {
        let frame = self.net.frame(packet);
        self.cable.send(&frame);
        self.sent.push(frame);
    }

    fn send(&mut self, flags: u8, offset: i32, options: &[u8], data: &[u8]) {
        self.send_packet(&self.segment(flags, offset, options, data));
    }

    /// The sequence number of the server's next segment that is `wanted`.
    fn expect(&self, what: &str, wanted: impl Fn(&ParsedFrame<'_>) -> bool) -> u32 {
        let frame = self.cable.expect(what, |frame| {
            let frame = ParsedFrame::parse(frame);
            frame.is_ok_and(|it| it.is(TCP) && it.destination() == self.here.ip() && wanted(&it))
        });
        sequence(&ParsedFrame::parse(&frame).unwrap())
    }

    /// Plays every trigger on one connection, which must carry its data all the same.
    fn attack(&mut self, listener: &TcpListener) {
        let multipath_capable = [30, 4, 1, 1];
        for size in [48, 88] {
            let options = [[2, 4, 0, size], [1, 1, 4, 2], multipath_capable];
            self.send(SYN, -1, options.as_flattened(), &[]);
        }
        let initial = self.expect("a SYN-ACK", |it| it.tcp_flags().0 == SYN | ACK);
        self.acknowledged = initial.wrapping_add(1);
        self.send(ACK, 0, &[], &[]);
        let (mut server, seen_as) = listener.accept().unwrap();
        assert_eq!(seen_as, self.here);
        server.set_read_timeout(Some(PATIENCE)).unwrap();

        server.write_all(&[0; 800]).unwrap();
        self.expect("the server's data", |it| it.payload_len() > 0);
        for start in (100..700).step_by(100) {
            let edges = [start, start + 1].map(|at| self.acknowledged.wrapping_add(at));
            let option = [
                [1, 1, 5, 10],
                edges[0].to_be_bytes(),
                edges[1].to_be_bytes(),
            ];
            self.send(ACK, 0, option.as_flattened(), &[]);
        }
        self.acknowledged = self.acknowledged.wrapping_add(88);

        let scattered = SCATTERED.cast_signed();
        for offset in (1..scattered).step_by(2).chain((0..scattered).step_by(2)) {
            self.send(ACK, offset, &[], b".");
        }
        self.send(ACK | URG, scattered, &[], b"u");
        let corrupt_mapping = [[30, 14, 0x20, 4], [0xff; 4], [0xff; 4], [0xff, 0xff, 1, 1]];
        self.send(ACK, scattered + 1, corrupt_mapping.as_flattened(), b"m");
        let long = self.segment(ACK, scattered + 2, &[], &[b'f'; 64]);
        for fragment in craft::fragments(&long, 1, 48) {
            self.send_packet(&fragment);
        }
        let mut last = self.segment(ACK, scattered + 66, &[], b"!");
        if self.here.is_ipv6() {
            last = craft::with_extension(&last, ROUTING, &[3, 0, 0, 0, 0, 0]);
        }
        for forged in [RST, SYN] {
            self.send(forged, scattered + 500, &[2, 4, 5, 180], &[]);
        }
        self.send_packet(&last);

        let expected = [&[b'.'; SCATTERED as usize][..], b"um", &[b'f'; 64], b"!"].concat();
        let mut received = vec![0; expected.len()];
        server.read_exact(&mut received).unwrap();
        assert_eq!(received, expected);
    }
}

fn sequence(segment: &ParsedFrame<'_>) -> u32 {
    u32::from_be_bytes(segment.transport()[4..8].try_into().unwrap())
}

/// The triggers in `frames`, which have at most one connection.
fn triggers(frames: &[Vec<u8>]) -> BTreeSet<Trigger> {
    let (mut found, mut next, mut is_open) = (BTreeSet::new(), 0_u32, false);
    for frame in frames.iter().filter(|it| !packet::is_link_upkeep(it)) {
        let frame = ParsedFrame::parse(frame).unwrap();
        let (layout, flags) = (frame.layout(), frame.tcp_flags());
        if layout.is_fragment() || layout.has_options() {
            found.insert(Trigger::FragmentOrRoutingHeader);
            continue;
        }
        if is_open && flags.any(SYN | RST) {
            found.insert(Trigger::Forgery);
        } else if flags.any(SYN) {
            next = sequence(&frame).wrapping_add(1);
        } else if sequence(&frame) == next {
            is_open = true;
            next = next.wrapping_add(frame.payload_len().try_into().unwrap());
        } else if frame.payload_len() > 0 && sequence(&frame).wrapping_sub(next) < 1 << 31 {
            found.insert(Trigger::OutOfOrder);
        }
        found.extend(flags.any(URG).then_some(Trigger::Urgent));
        let mut options = &frame.bytes()[layout.transport_offset() + 20..layout.payload_offset()];
        while let [kind @ 1..=255, ref rest @ ..] = *options {
            found.extend(match (kind, rest) {
                (2, [4, 0, ..]) => Some(Trigger::TinySegmentSize),
                (4 | 5, _) => Some(Trigger::SelectiveAcknowledgement),
                (30, _) => Some(Trigger::Multipath),
                _ => None,
            });
            options = &options[if kind == 1 { 1 } else { rest[0].into() }..];
        }
    }
    found
}

/// Attacks in both versions of IP, and gives what the kernel got of each.
fn what_gets_through(net: &Network) -> [BTreeSet<Trigger>; 2] {
    let interface = net.server.link(KERNEL_INTERFACE).index;
    let mut route = Route::default_via(interface, V4.client);
    route.destination = IpAddr::from(FAR_V4).into();
    net.server.netlink().add_route(&route).unwrap();
    [(V4, IpAddr::from(FAR_V4)), (V6, FAR_V6.into())].map(|(family, far)| {
        let server = family.server(PORT);
        let (listener, usnet0) = (TcpListener::bind(server).unwrap(), net.usnet0());
        let mut peer = Peer {
            net,
            cable: net.cable(),
            here: (far, 5000).into(),
            server,
            acknowledged: 0,
            sent: Vec::new(),
        };
        peer.attack(&listener);
        assert_eq!(triggers(&peer.sent).len(), 7, "each is played and found");
        let mut frames = usnet0.drain();
        frames.retain(|frame| ParsedFrame::parse(frame).is_ok_and(|it| it.source() == far));
        assert!(frames.len() >= 3, "the capture has the connection");
        triggers(&frames)
    })
}

#[test]
fn no_trigger_of_a_kernel_fault_gets_past_the_shield() {
    isolated(|| {
        let net = Network::model()
            .args("--kernel-port tcp:22")
            .shield()
            .start();
        assert_eq!(what_gets_through(&net), [[].into(), [].into()]);
        assert_eq!(all_drops(&net)["bad_inner_form"], 0);
    });
}

#[test]
fn without_the_shield_some_triggers_do() {
    use Trigger::*;
    isolated(|| {
        let net = Network::model().args("--kernel-port tcp:22").start();
        let expected = [
            TinySegmentSize,
            SelectiveAcknowledgement,
            OutOfOrder,
            Forgery,
        ];
        assert_eq!(what_gets_through(&net), [expected.into(), expected.into()]);
    });
}

#[test]
fn datagrams_arrive_whole_under_the_switchs_headers() {
    isolated(|| {
        let net = Network::model().shield().start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            let flow = UdpFlow::open(&net, family);
            let mut marked = flow.reply(b"");
            // The identifier, or the flow label.
            marked[family.pick(5, 3)] = 0x42;
            let [frame] = &probe.kernel_gets(&craft::with_hop_limit(marked, 9))[..] else {
                panic!("not one frame");
            };
            let header = ip::Header::of(&ParsedFrame::parse(frame).unwrap());
            assert_eq!((frame[14 + family.pick(5, 3)], header.hop_limit), (0, 9));
            assert_eq!(flow.receive(), b"");

            let long = pattern(1, 20_000);
            flow.peer.send_to(&long, flow.here).unwrap();
            assert_eq!(flow.receive(), long);
        }
    });
}
