//! What the builders write, smoltcp reads; and the parsers read it back.

use std::net::{Ipv4Addr, Ipv6Addr};

use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, Icmpv6Packet, Icmpv6Repr, Ipv6Packet,
    NdiscNeighborFlags, NdiscRepr,
};

use super::*;

const OURS: ethernet::Mac = [2, 0, 0, 0, 0, 1];
const THEIRS: ethernet::Mac = [2, 0, 0, 0, 0, 2];

fn segment(v6: bool, flags: u8, urgent: u8, options: &[u8]) -> Vec<u8> {
    let (source, destination) = addresses(v6);
    let offset = (5 + u8::try_from(options.len() / 4).unwrap()) << 4;
    let ports_and_numbers = [0, 1, 0, 2, 0, 0, 0, 100, 0, 0, 0, 200];
    let rest = [offset, flags, 1, 0, 0, 0, 0, urgent];
    let parts = [&ports_and_numbers[..], &rest, options, b"data"];
    ip::Header::new(source, destination, TCP).frame(THEIRS, OURS, &parts)
}

#[test]
fn ip_headers_say_what_was_chosen() {
    for v6 in [false, true] {
        let (source, destination) = addresses(v6);
        let mut header = ip::Header::new(source, destination, UDP);
        header.hop_limit = 9;
        header.traffic_class = 0xb9;
        header.id = 7;
        let frame = header.frame(OURS, THEIRS, &[&udp::header(1, 2, 5), b"hello"]);
        let offset = header.version().header_end();
        assert_eq!(frame[offset..], udp_frame(v6, b"hello")[offset..]);
        if v6 {
            let ip = Ipv6Packet::new_checked(&frame[14..]).unwrap();
            assert_eq!((ip.hop_limit(), ip.traffic_class()), (9, 0xb9));
        } else {
            let ip = Ipv4Packet::new_checked(&frame[14..]).unwrap();
            assert!(ip.verify_checksum() && ip.dont_frag());
            assert_eq!(
                (ip.hop_limit(), ip.dscp(), ip.ecn(), ip.ident()),
                (9, 46, 1, 7)
            );
        }
        let parsed = ParsedFrame::parse(&frame).unwrap();
        assert_eq!(
            (parsed.source_mac(), parsed.destination_mac()),
            (OURS, THEIRS)
        );
        assert_eq!((parsed.hop_limit(), parsed.traffic_class()), (9, 0xb9));
        assert_eq!(
            (parsed.ports(), parsed.payload()),
            (Some([1, 2]), &b"hello"[..])
        );
    }
}

#[test]
fn an_arp_reply_answers_its_request() {
    let (ours, theirs) = (Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2));
    let request = arp::Message::request(THEIRS, theirs, ours);
    let frame = request.frame(ethernet::BROADCAST);
    assert_eq!(arp::Message::parse(&frame), Some(request));
    assert_eq!(arp::Message::parse(&frame[..41]), None);
    let reply = request.reply(OURS).frame(THEIRS);
    let expected = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Reply,
        source_hardware_addr: EthernetAddress(OURS),
        source_protocol_addr: ours,
        target_hardware_addr: EthernetAddress(THEIRS),
        target_protocol_addr: theirs,
    };
    assert_eq!(
        ArpRepr::parse(&ArpPacket::new_unchecked(&reply[14..])),
        Ok(expected)
    );
}

#[test]
fn neighbour_discovery_is_read_back() {
    let [ours, theirs]: [Ipv6Addr; 2] = ["2001:db8::1", "2001:db8::2"].map(|a| a.parse().unwrap());
    let question = ndp::solicitation(THEIRS, theirs, ours);
    assert_eq!(question[..6], [0x33, 0x33, 0xff, 0, 0, 1]);
    let message = ndp::Message::parse(&ParsedFrame::parse(&question).unwrap()).unwrap();
    assert_eq!(message.kind, ndp::Kind::Solicitation(ours));
    assert_eq!(message.mac, Some((THEIRS, question.len() - 6)));

    let answer = ndp::advertisement(OURS, ours, Some((THEIRS, theirs)));
    let packet = Icmpv6Packet::new_checked(&answer[54..]).unwrap();
    let expected = NdiscRepr::NeighborAdvert {
        flags: NdiscNeighborFlags::SOLICITED | NdiscNeighborFlags::OVERRIDE,
        target_addr: ours,
        lladdr: Some(EthernetAddress(OURS).into()),
    };
    let read = Icmpv6Repr::parse(&ours, &theirs, &packet, &ChecksumCapabilities::default());
    assert_eq!(read, Ok(Icmpv6Repr::Ndisc(expected)));
}

#[test]
fn an_error_is_rebuilt_from_its_fields_alone() {
    for v6 in [false, true] {
        let datagram = udp_frame(v6, &pattern(2000));
        let frame = icmp::unreachable(&ParsedFrame::parse(&datagram).unwrap(), OURS);
        assert_eq!(frame.len() - ETHERNET_LEN, if v6 { 1280 } else { 576 });
        let frame = ParsedFrame::parse(&frame).unwrap();
        let error = icmp::Error::parse(&frame).unwrap();
        assert!(error.is_port_unreachable() && error.quoted_ports() == Some([1, 2]));

        let rebuilt = error.rebuild(&frame, THEIRS);
        let rebuilt = ParsedFrame::parse(&rebuilt).unwrap();
        assert!(rebuilt.layout().verify(rebuilt.bytes()));
        assert_eq!(rebuilt.payload().len(), if v6 { 48 } else { 28 });
        assert_eq!(icmp::Error::parse(&rebuilt).unwrap().quoted, error.quoted);
    }
}

#[test]
fn urgent_data_and_multipath_are_taken_out_of_any_segment() {
    let sanitized = |frame: Vec<u8>| {
        let mut copy = tcp::sanitize(&ParsedFrame::parse(&frame).unwrap()).unwrap()?;
        parse(&copy).finish_checksum(&mut copy);
        Some(copy)
    };
    for v6 in [false, true] {
        let plain = segment(v6, tcp::ACK, 0, &[]);
        assert_eq!(sanitized(plain.clone()), None);
        for (flags, pointer) in [(tcp::URG, 4), (tcp::URG, 0), (0, 4)] {
            let urgent = segment(v6, tcp::ACK | flags, pointer, &[]);
            assert_eq!(sanitized(urgent), Some(plain.clone()));
        }
        for flags in [tcp::SYN, tcp::SYN | tcp::ACK, tcp::ACK, tcp::RST] {
            let multipath = segment(v6, flags, 0, &[30, 4, 1, 0x81, 30, 3, 0x20, 1]);
            assert_eq!(sanitized(multipath), Some(segment(v6, flags, 0, &[1; 8])));
        }
    }
}

#[test]
fn a_reset_is_one_that_the_sender_accepts() {
    for (flags, expected) in [(tcp::SYN, (0, 105, true)), (tcp::ACK, (200, 0, false))] {
        let frame = segment(false, flags, 0, &[]);
        let reset = tcp::reset(&ParsedFrame::parse(&frame).unwrap(), OURS);
        let reset = TcpPacket::new_checked(&reset[34..]).unwrap();
        assert!(reset.rst() && (reset.src_port(), reset.dst_port()) == (2, 1));
        assert_eq!(
            (reset.seq_number().0, reset.ack_number().0, reset.ack()),
            expected
        );
    }
}

#[test]
fn only_the_first_fragment_has_ports() {
    for v6 in [false, true] {
        let whole = udp_frame(v6, &pattern(4000));
        let ports = |frame: &Vec<u8>| ParsedFrame::parse(frame).unwrap().first_fragment_ports();
        let found: Vec<_> = fragments(&whole, 1500, 1).iter().map(ports).collect();
        assert_eq!(
            (found, ports(&whole)),
            (vec![Some([1, 2]), None, None], None)
        );
    }
}
