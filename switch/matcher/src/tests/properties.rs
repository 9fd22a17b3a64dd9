//! What holds for any bytes.

use std::collections::HashSet;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use smoltcp::wire::{Ipv4Packet, Ipv6Packet, TcpPacket, UdpPacket};
use usnet_packet::protocol::{ICMPV6, IGMP};

use super::*;

/// The kernel has a TCP and a UDP flow from port 40000, and the services have ports 80 and 5000.
pub(super) fn busy_net(v6: bool, workers: usize) -> Net {
    let mut net = Net::new(v6, workers);
    net.claim(A, listener(TCP, 80)).unwrap();
    net.claim(B, replies(UDP, 5000)).unwrap();
    net.claim_own(A2);
    net.connect(KERNEL, net.here(40_000), net.there(443));
    net.send(KERNEL, &udp(net.here(40_000), net.there(443), b""))
        .only_wire();
    net.send(B, &udp(net.here(5000), net.there(443), b""))
        .only_wire();
    net
}

/// A valid frame of each kind, in both directions.
pub(super) fn samples(net: &Net) -> Vec<Vec<u8>> {
    let sent = udp(net.here(40_000), net.there(443), b"query");
    let solicitation = [
        &[135, 0, 0, 0, 0, 0, 0, 0][..],
        &octets(ip("2001:db8::9")),
        &[1; 8],
    ]
    .concat();
    let mld = [&[130][..], &[0; 27]].concat();
    let mut samples = vec![
        arp(1, "192.0.2.2", "192.0.2.9"),
        icmp(net.router, net.shared, TOO_BIG, 1280, &sent[14..]),
        ip_frame(
            ip("fe80::2"),
            ip("ff02::1"),
            ICMPV6,
            255,
            &[],
            &solicitation,
        ),
        ip_frame(
            ip("fe80::2"),
            ip("ff02::1"),
            ICMPV6,
            1,
            &[0, 0, 5, 2, 0, 0, 1, 0],
            &mld,
        ),
        ip_frame(
            ip("192.0.2.2"),
            ip("224.0.0.1"),
            IGMP,
            1,
            &[0x94, 4, 0, 0],
            &[0x11, 0, 0, 0, 0, 0, 0, 0],
        ),
        udp(net.there(67), (net.group, 68).into(), &[2; 240]),
    ];
    for here in [
        net.here(40_000),
        net.here(80),
        net.here(5000),
        (net.own, 7).into(),
    ] {
        for (from, to) in [
            (net.there(443), here),
            (here, net.there(443)),
            ((net.own, 7).into(), here),
        ] {
            let datagram = udp(from, to, &[7; 100]);
            samples.extend(fragments(&datagram, 120, 1));
            samples.extend([
                icmp(from.ip(), to.ip(), ECHO_REQUEST, 1, b"ping"),
                icmp(
                    from.ip(),
                    to.ip(),
                    PORT_UNREACHABLE,
                    0,
                    &udp(to, from, b"")[14..],
                ),
                tcp_with(from, to, SYN, &[2, 4, 5, 180, 99, 2, 4, 2], b""),
                tcp_with(
                    from,
                    to,
                    ACK,
                    &[1, 1, 8, 10, 0, 0, 0, 0, 0, 0, 0, 0],
                    &[7; 100],
                ),
                datagram,
            ]);
        }
    }
    samples
}

/// A sample with some bytes changed and perhaps another length, or else mere noise.
#[derive(Clone, Debug)]
pub(super) struct Damage {
    sample: Index,
    noise: Option<Vec<u8>>,
    changes: Vec<(usize, u8)>,
    len: Option<usize>,
    /// Mends the checksums, so that the damage gets past them.
    mend: bool,
}

pub(super) fn damage() -> impl Strategy<Value = Damage> {
    let noise = prop::option::weighted(0.05, prop::collection::vec(any::<u8>(), 0..100));
    let value = prop_oneof![
        any::<u8>(),
        prop::sample::select(&[0, 1, 2, 6, 8, 17, 44, 58, 60, 255][..])
    ];
    let changes = prop::collection::vec((0..110usize, value), 0..4);
    let len = prop::option::weighted(0.2, 0..200usize);
    let one = (
        any::<Index>(),
        noise,
        changes,
        len,
        prop::bool::weighted(0.8),
    );
    one.prop_map(|(sample, noise, changes, len, mend)| Damage {
        sample,
        noise,
        changes,
        len,
        mend,
    })
}

impl Damage {
    pub(super) fn apply(self, samples: &[Vec<u8>]) -> Vec<u8> {
        let mut frame = self
            .noise
            .unwrap_or_else(|| self.sample.get(samples).clone());
        if let Some(len) = self.len {
            frame.resize(len, 0);
            match frame.get_mut(12..20) {
                Some([0x08, 0, _, _, high, low, ..]) => [*high, *low] = be16(len - 14),
                Some([0x86, 0xdd, .., high, low]) => [*high, *low] = be16(len.saturating_sub(54)),
                _ => {}
            }
        }
        for (at, value) in self.changes {
            frame.get_mut(at).into_iter().for_each(|byte| *byte = value);
        }
        if let (true, Ok(layout)) = (self.mend, Layout::parse(&frame, frame.len())) {
            layout.finish_checksum(&mut frame);
            layout.fill_header_checksum(&mut frame);
        }
        frame
    }
}

/// The protocol, source, destination and data of an IP frame, as smoltcp reads them.
fn dissect(frame: &[u8]) -> (u8, IpAddr, IpAddr, &[u8]) {
    if frame[12..14] == [0x08, 0] {
        let ip = Ipv4Packet::new_checked(&frame[14..]).unwrap();
        assert!(!ip.more_frags() && ip.frag_offset() == 0);
        (
            ip.next_header().into(),
            ip.src_addr().into(),
            ip.dst_addr().into(),
            ip.payload(),
        )
    } else {
        assert_eq!(frame[12..14], [0x86, 0xdd]);
        let ip = Ipv6Packet::new_checked(&frame[14..]).unwrap();
        (
            ip.next_header().into(),
            ip.src_addr().into(),
            ip.dst_addr().into(),
            ip.payload(),
        )
    }
}

fn ports(data: &[u8]) -> (u16, u16) {
    let header = UdpPacket::new_unchecked(data);
    (header.src_port(), header.dst_port())
}

/// Whether the kernel of [`busy_net`] may be given `frame`.
fn was_asked_for(net: &Net, frame: &[u8]) -> bool {
    if frame[12..14] == [0x08, 0x06] {
        return frame.len() == 42;
    }
    let (protocol, from, to, data) = dissect(frame);
    let is_reply = || (from, to, ports(data)) == (net.peer, net.shared, (443, 40_000));
    let (from, to) = (from.into(), to.into());
    match (protocol, data) {
        (TCP, _) => {
            is_reply()
                && TcpPacket::new_checked(data)
                    .unwrap()
                    .verify_checksum(&from, &to)
        }
        (UDP, _) => {
            is_reply()
                && UdpPacket::new_checked(data)
                    .unwrap()
                    .verify_checksum(&from, &to)
        }
        (1, [3 | 11 | 12, ..]) => data.len() == 36 && ports(&data[28..]) == (40_000, 443),
        (ICMPV6, [1..=4, ..]) => data.len() == 56 && ports(&data[48..]) == (40_000, 443),
        (ICMPV6, [134..=136, ..]) => frame[21] == 255,
        (IGMP, [0x11, ..]) => frame[22] == 1,
        (0, [ICMPV6, 0, _, _, _, _, _, _, 130, ..]) => frame[21] == 1,
        _ => false,
    }
}

pub(super) fn offload() -> impl Strategy<Value = Offload> {
    let checksum =
        prop::sample::select(&[Checksum::Unverified, Checksum::Verified, Checksum::Pending][..]);
    let segment_size = prop::sample::select(&[0, 0, 0, 1, 40][..]);
    (checksum, segment_size).prop_map(|(checksum, segment_size)| Offload {
        checksum,
        segment_size,
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn nothing_from_the_wire_reaches_the_kernel_unasked(v6: bool, workers in 1..=4usize, damage in prop::collection::vec(damage(), 100)) {
        let mut net = busy_net(v6, workers);
        let samples = samples(&net);
        for frame in damage.into_iter().map(|damage| damage.apply(&samples)) {
            for (stack, given, _) in net.arrive(&frame).stacks {
                prop_assert!(stack != KERNEL || was_asked_for(&net, &given), "{given:02x?}");
            }
        }
    }

    #[test]
    fn a_service_never_sends_as_another(v6: bool, workers in 1..=4usize, offload in offload(), damage in prop::collection::vec(damage(), 100)) {
        let (mut net, mut other) = (busy_net(v6, workers), busy_net(v6, workers));
        let samples = samples(&net);
        for frame in damage.into_iter().map(|damage| damage.apply(&samples)) {
            let seen = net.send_with(A, &frame, offload);
            prop_assert!(!seen.receivers().contains(&KERNEL));
            for sent in seen.wire.iter().filter(|sent| sent[12..14] != [0x08, 0x06]) {
                let (protocol, from, _, data) = dissect(sent);
                prop_assert!(from == net.shared || from == ip("fe80::1"));
                prop_assert!(protocol == TCP && ports(data).0 == 80 || layout(sent).is_icmp());
            }
            // These may send much more, but must not cause a panic either.
            other.send_with(A2, &frame, offload);
            other.send_with(KERNEL, &frame, offload);
        }
    }

    #[test]
    fn the_flow_table_behaves_like_a_set(steps in prop::collection::vec((1..400u16, 0..3u8), 1000)) {
        let (mut net, mut open) = (Net::new(false, 1), HashSet::new());
        for (port, step) in steps {
            let (here, there) = (net.here(40_000), net.there(port));
            let passes = net.arrive(&tcp(there, here, ACK)).receivers() == [KERNEL];
            let (flags, was_open) = match step {
                0 => (RST, open.remove(&port)),
                _ => (ACK, !open.insert(port)),
            };
            prop_assert_eq!(passes, was_open);
            net.send(KERNEL, &tcp(here, there, flags)).only_wire();
        }
        prop_assert_eq!(net.flows(), open.len());
    }
}
