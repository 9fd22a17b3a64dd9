//! smoltcp's `wire` module, which shares no code with this crate, builds and checks the frames.

mod coalescing;
mod headers;

use std::net::IpAddr;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpRepr, Ipv4Packet, TcpPacket, TcpSeqNumber, UdpPacket};

use crate::protocol::{DESTINATION_OPTIONS, HOP_BY_HOP, ROUTING, TCP, UDP};
use crate::*;

const NOW: Duration = Duration::ZERO;

fn addresses(v6: bool) -> (IpAddr, IpAddr) {
    let [source, destination] = match v6 {
        false => ["192.0.2.1", "192.0.2.2"],
        true => ["2001:db8::1", "2001:db8::2"],
    };
    (source.parse().unwrap(), destination.parse().unwrap())
}

fn ip_frame(v6: bool, protocol: u8, data: &[u8]) -> Vec<u8> {
    let (source, destination) = addresses(v6);
    let (source, destination) = (source.into(), destination.into());
    let ip = IpRepr::new(source, destination, protocol.into(), data.len(), 64);
    let mut frame = vec![0; ETHERNET_LEN + ip.header_len()];
    frame[12..14].copy_from_slice(if v6 { &[0x86, 0xdd] } else { &[0x08, 0x00] });
    ip.emit(&mut frame[14..], &ChecksumCapabilities::default());
    frame.extend(data);
    frame
}

fn udp_frame(v6: bool, payload: &[u8]) -> Vec<u8> {
    let (source, destination) = addresses(v6);
    let mut udp = UdpPacket::new_unchecked([&[0, 1, 0, 2, 0, 0, 0, 0], payload].concat());
    udp.set_len(u16::try_from(8 + payload.len()).unwrap());
    udp.fill_checksum(&source.into(), &destination.into());
    ip_frame(v6, UDP, &udp.into_inner())
}

fn parse(frame: &[u8]) -> Layout {
    Layout::parse(frame, frame.len()).unwrap()
}

fn pattern(len: usize) -> Vec<u8> {
    (0..=250).cycle().take(len).collect()
}

fn fragments(frame: &[u8], mtu: usize, id: u32) -> Vec<Vec<u8>> {
    let mut out = Vec::new();
    let stride = fragment(frame, parse(frame), mtu, id, &mut out);
    out.chunks(stride).map(<[u8]>::to_vec).collect()
}

fn push(reassembler: &mut Reassembler, frame: &[u8]) -> Result<bool, ReassemblyError> {
    let datagram = reassembler.push(0, frame, parse(frame), NOW)?;
    Ok(datagram.is_some())
}

fn reference_sum(bytes: &[u8]) -> u16 {
    bytes.chunks(2).fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes([
            word[0],
            word.get(1).copied().unwrap_or(0),
        ]));
        sum + u16::from(carry)
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn sums_agree_however_the_bytes_are_cut(
        pieces in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..300), 0..5),
    ) {
        let mut sum = Sum::default();
        pieces.iter().for_each(|piece| sum.add(piece));
        prop_assert_eq!(sum.fold(), reference_sum(&pieces.concat()));
    }

    #[test]
    fn checksums_are_verified_finished_and_prepared(
        v6: bool,
        payload in prop::collection::vec(any::<u8>(), 1..200),
        garbage: [u8; 2],
    ) {
        let good = udp_frame(v6, &payload);
        let layout = parse(&good);
        let field = layout.transport_offset() + 6;
        prop_assert!(layout.verify(&good));

        let mut frame = good.clone();
        frame[field..field + 2].copy_from_slice(&garbage);
        layout.finish_checksum(&mut frame);
        prop_assert_eq!(&frame, &good);

        layout.prepare_checksum_offload(&mut frame);
        let by_device = !reference_sum(&frame[layout.transport_offset()..]);
        prop_assert_eq!(&by_device.to_be_bytes(), &good[field..field + 2]);

        let (source, destination) = addresses(v6);
        layout.prepare_segmentation_offload(&mut frame);
        let without_length = Sum::pseudo_header(source, destination, UDP, 0).fold();
        prop_assert_eq!(&without_length.to_be_bytes(), &frame[field..field + 2]);

        let mut frame = good;
        *frame.last_mut().unwrap() ^= 1;
        prop_assert!(!layout.verify(&frame));
    }

    #[test]
    fn segments_carry_the_stream(v6: bool, len in 0..5000usize, size in 32..1500u16) {
        let (source, destination) = addresses(v6);
        let mut tcp = TcpPacket::new_unchecked([vec![0; 20], pattern(len)].concat());
        tcp.set_header_len(20);
        tcp.set_seq_number(TcpSeqNumber(-100));
        tcp.set_fin(true);
        tcp.set_cwr(true);
        let frame = ip_frame(v6, TCP, &tcp.into_inner());
        let whole = parse(&frame);
        let mut stream = Vec::<u8>::new();
        for segment in whole.segments(&frame, size) {
            let mut out = vec![0; whole.payload_offset()];
            let layout = segment.write_header(&mut out);
            out.extend(&frame[segment.payload()]);
            layout.finish_checksum(&mut out);
            prop_assert_eq!(layout, parse(&out));
            prop_assert!(v6 || Ipv4Packet::new_unchecked(&out[14..]).verify_checksum());
            let tcp = TcpPacket::new_unchecked(&out[layout.transport_offset()..]);
            prop_assert!(tcp.verify_checksum(&source.into(), &destination.into()));
            prop_assert!(tcp.payload().len() <= size.into());
            prop_assert_eq!(tcp.seq_number(), TcpSeqNumber(-100) + stream.len());
            prop_assert_eq!(tcp.cwr(), stream.is_empty());
            stream.extend(tcp.payload());
            prop_assert_eq!(tcp.fin(), stream.len() == len);
        }
        prop_assert_eq!(stream, pattern(len));
    }

    #[test]
    fn fragments_reassemble_in_any_order(
        v6: bool,
        len in prop_oneof![2000..9000usize, Just(65_507)],
        mtu in 576..1500usize,
        order in Just((0..130).collect::<Vec<usize>>()).prop_shuffle(),
    ) {
        let frame = udp_frame(v6, &pattern(len));
        let pieces = fragments(&frame, mtu, 7);
        let mut reassembler = Reassembler::new(1 << 20);
        let mut done = None;
        for piece in order.into_iter().filter_map(|index| pieces.get(index)) {
            prop_assert!(done.is_none() && piece.len() <= 14 + mtu && parse(piece).verify(piece));
            done = reassembler.push(0, piece, parse(piece), NOW).unwrap();
        }
        let whole = done.unwrap().frame;
        let layout = parse(&whole);
        prop_assert!(layout.verify(&whole));
        prop_assert!(whole[layout.transport_offset()..] == frame[layout.transport_offset()..]);
        prop_assert_eq!(reassembler.memory(), 0);
    }

    #[test]
    fn damaged_frames_never_panic(
        v6: bool,
        cases in prop::collection::vec((0..5usize, 12..70usize, any::<u8>(), 0..200usize), 50),
    ) {
        let whole = udp_frame(v6, &pattern(100));
        let mut samples = fragments(&whole, 96, 1);
        samples.extend([whole, ip_frame(v6, TCP, &[0x60; 60]), ip_frame(v6, 0, &[0; 60])]);
        let mut reassembler = Reassembler::new(4096);
        for (sample, at, value, len) in cases {
            let mut frame = samples[sample].clone();
            frame.resize(len.max(70), 0);
            frame[at] = value;
            frame.truncate(len);
            if let Ok(layout) = Layout::parse(&frame, len) {
                layout.verify(&frame);
                layout.finish_checksum(&mut frame);
                layout.without_options(&frame);
                for segment in layout.segments(&frame, 9) {
                    segment.write_header(&mut [0; 200]);
                }
                let _ = reassembler.push(0, &frame, layout, NOW);
            }
        }
    }
}

#[test]
fn the_longest_sums_do_not_overflow() {
    let bytes = vec![0xfe; 5 << 20];
    assert_eq!(Sum::of(&bytes).fold(), reference_sum(&bytes));
}

#[test]
fn only_ipv4_may_omit_the_udp_checksum() {
    for v6 in [false, true] {
        let frame = ip_frame(v6, UDP, &[0, 1, 0, 2, 0, 9, 0, 0, 42]);
        assert_eq!(parse(&frame).verify(&frame), !v6);
    }
}

#[test]
fn padding_is_not_counted_and_a_head_is_enough() {
    let mut frame = udp_frame(false, b"x");
    frame.resize(60, 0);
    assert_eq!(Layout::parse(&frame[..42], 60).unwrap().frame_len(), 43);
    assert_eq!(Layout::parse(&frame[..41], 60), Err(ParseError::Truncated));
    assert_eq!(Layout::parse(&frame[..42], 42), Err(ParseError::Malformed));
}

#[test]
fn the_walk_over_extension_headers_is_bounded() {
    let plain = udp_frame(true, b"x");
    let chain = |kinds: &[u8], option: u8| {
        let following = kinds[1..].iter().chain(&[UDP]);
        let headers = following.flat_map(|&next| [next, 0, option, 4, 0, 0, 0, 0]);
        let data: Vec<u8> = headers.chain(plain[54..].iter().copied()).collect();
        let frame = ip_frame(true, kinds[0], &data);
        Layout::parse(&frame, frame.len()).map(|layout| layout.without_options(&frame))
    };
    let refused = Err(ParseError::ExtensionHeader);
    let skipped = chain(&[HOP_BY_HOP, DESTINATION_OPTIONS], 1);
    assert_eq!(skipped.as_ref(), Ok(&plain));
    assert_eq!(chain(&[DESTINATION_OPTIONS; 5], 1), refused);
    assert_eq!(chain(&[DESTINATION_OPTIONS, HOP_BY_HOP], 1), refused);
    assert_eq!(chain(&[ROUTING], 1), refused);
    assert_eq!(chain(&[DESTINATION_OPTIONS], 0xc9), refused);
}

#[test]
fn an_overlap_drops_the_datagram_and_a_duplicate_does_not() {
    for v6 in [false, true] {
        let frame = udp_frame(v6, &pattern(2000));
        let (pieces, others) = (fragments(&frame, 1500, 1), fragments(&frame, 1280, 1));
        let reassembler = &mut Reassembler::new(1 << 20);
        assert_eq!(push(reassembler, &pieces[0]), Ok(false));
        let again = push(reassembler, &pieces[0]);
        assert_eq!(again, Err(ReassemblyError::Duplicate));
        assert_eq!(push(reassembler, &pieces[1]), Ok(true));

        assert_eq!(push(reassembler, &pieces[0]), Ok(false));
        assert_eq!(push(reassembler, &others[1]), Err(ReassemblyError::Overlap));
        assert_eq!(push(reassembler, &pieces[1]), Ok(false));
    }
}

#[test]
fn impossible_datagrams_are_refused() {
    let reassembler = &mut Reassembler::new(1 << 20);
    let frame = udp_frame(false, &pattern(4000));
    let mut beyond = fragments(&frame, 1500, 1).remove(2);
    beyond[20..22].copy_from_slice(&[0x1f, 0xff]);
    assert_eq!(push(reassembler, &beyond), Err(ReassemblyError::Malformed));

    let tiny = fragments(&frame, 28, 2);
    let error = tiny.iter().find_map(|piece| push(reassembler, piece).err());
    assert_eq!(error, Some(ReassemblyError::TooMany));
}

#[test]
fn orphans_stay_within_the_bound_and_expire() {
    let frame = udp_frame(false, &pattern(2000));
    let reassembler = &mut Reassembler::new(100_000);
    for id in 0..1000 {
        assert_eq!(
            push(reassembler, &fragments(&frame, 1500, id)[0]),
            Ok(false)
        );
        assert!(reassembler.memory() <= 100_000);
    }
    assert_eq!(
        push(reassembler, &fragments(&frame, 1500, 999)[1]),
        Ok(true)
    );
    reassembler.expire(Duration::from_secs(15));
    assert_eq!((reassembler.memory(), reassembler.abandoned()), (0, 999));
}
