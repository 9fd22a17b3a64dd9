//! Joining undoes cutting, and joins nothing else.

use super::*;
use crate::tcp::{ACK, PSH};

/// A frame with timestamps, `len` bytes of data and these flags.
fn tcp_frame(v6: bool, flags: u8, len: usize) -> Vec<u8> {
    let mut header = [0; 32];
    header[..8].copy_from_slice(&[0, 1, 0, 2, 0xff, 0xff, 0xff, 0x00]);
    header[12..14].copy_from_slice(&[8 << 4, flags]);
    header[20..24].copy_from_slice(&[1, 1, 8, 10]);
    ip_frame(v6, TCP, &[&header[..], &pattern(len)].concat())
}

fn cut(frame: &[u8], size: u16) -> Vec<Vec<u8>> {
    let layout = parse(frame);
    let segments = layout.segments(frame, size).map(|segment| {
        let mut out = [&frame[..layout.payload_offset()], &frame[segment.payload()]].concat();
        segment.write_header(&mut out);
        out
    });
    segments.collect()
}

/// The run that `segments` begin with.
fn run(segments: &[Vec<u8>]) -> Option<Run<'_>> {
    let mut parsed = segments.iter().map(|it| ParsedFrame::parse(it).ok());
    let mut run = Run::start(parsed.next()??)?;
    parsed.all(|next| next.is_some_and(|next| run.extend(next)));
    Some(run)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn joining_undoes_cutting(v6: bool, push: bool, len in 1500..60_000usize, size in 1300..1500u16) {
        let whole = tcp_frame(v6, if push { ACK | PSH } else { ACK }, len);
        let (segments, mut joined) = (cut(&whole, size), Vec::new());
        let offload = run(&segments).unwrap().join(&mut joined);
        prop_assert_eq!((offload.checksum, offload.segment_size), (Checksum::Pending, size));
        prop_assert_eq!(joined, whole);
    }
}

#[test]
fn any_difference_that_a_receiver_would_act_on_ends_a_run() {
    for v6 in [false, true] {
        let segments = cut(&tcp_frame(v6, ACK, 2000), 1000);
        let layout = parse(&segments[1]);
        let tcp = layout.transport_offset();
        let is_free = |at: usize, bit: u8| match at {
            18 | 19 | 24 | 25 if !v6 => true,
            _ => (at, bit) == (tcp + 13, PSH) || (tcp + 16..tcp + 18).contains(&at),
        };
        // A shorter length only makes the rest padding.
        let length = if v6 { 18..20 } else { 16..18 };
        for at in (0..layout.payload_offset()).filter(|at| !length.contains(at)) {
            for bit in (0..8).map(|shift| 1 << shift) {
                let mut changed = segments.clone();
                changed[1][at] ^= bit;
                layout.fill_header_checksum(&mut changed[1]);
                let is_joined = run(&changed).unwrap().segments() == 2;
                assert_eq!(is_joined, is_free(at, bit), "byte {at}, bit {bit}");
            }
        }
    }
}

#[test]
fn a_wrong_header_checksum_is_not_laundered() {
    for damaged in 0..2 {
        let mut segments = cut(&tcp_frame(false, ACK, 2000), 1000);
        segments[damaged][24] ^= 1;
        assert!(run(&segments).is_none_or(|run| run.segments() == 1));
    }
}

#[test]
fn a_run_ends_at_a_short_segment_and_at_the_longest_frame() {
    let whole = tcp_frame(false, ACK, 65_000);
    let after = |first: &[Vec<u8>], len: usize| {
        let mut next = tcp_frame(false, ACK, len);
        let sent: usize = first.iter().map(|it| it.len() - 66).sum();
        let sequence = 0xffff_ff00_u32.wrapping_add(sent.try_into().unwrap());
        next[38..42].copy_from_slice(&sequence.to_be_bytes());
        run(&[first, &[next]].concat()).unwrap().segments() - first.len()
    };
    assert_eq!(after(&cut(&whole, 6500), 483), 1);
    assert_eq!(after(&cut(&whole, 6500), 484), 0);
    assert_eq!(after(&cut(&whole, 6000), 1), 0);
}
