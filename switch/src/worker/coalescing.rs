//! Joins the TCP segments of a batch from a card, before the matcher sees them.
//!
//! The card does not, and the kernel would cost a system call for each. Nothing waits for a later
//! batch, so nothing is delayed. The matcher judges the joined frame, which is what is delivered.

use usnet_packet::{Checksum, ParsedFrame, Run};

use crate::nic::Arrival;

/// Shorter frames are not from streams, and looking at them would only slow them down.
const SHORTEST: usize = 512;
/// How many frames of other flows may lie between two segments that are joined.
const FURTHEST: usize = 8;

/// Whether [`coalesce`] could find anything to do.
#[inline]
pub(super) fn may_coalesce(batch: &[Arrival<'_>]) -> bool {
    batch.len() > 1 && batch.iter().any(|(bytes, _)| bytes.len() >= SHORTEST)
}

/// Gives `forward` the frames of `batch`, joined where they can be, and each flow's in their order.
pub(super) fn coalesce(
    batch: &[Arrival<'_>],
    joined: &mut Vec<u8>,
    mut forward: impl FnMut(Arrival<'_>),
) {
    for batch in batch.chunks(u64::BITS as usize) {
        let mut taken = 0_u64;
        for (index, &arrival) in batch.iter().enumerate() {
            if taken & 1 << index != 0 {
                continue;
            }
            match gather(batch, index, &mut taken) {
                Some(run) if run.segments() > 1 => {
                    let offload = run.join(joined);
                    forward((joined, offload));
                }
                _ => forward(arrival),
            }
        }
    }
}

/// The run that begins at `first`, whose other segments are marked as `taken`.
fn gather<'a>(batch: &[Arrival<'a>], first: usize, taken: &mut u64) -> Option<Run<'a>> {
    let is_verified = |index: usize| batch[index].1.checksum == Checksum::Verified;
    let parse = |index: usize| ParsedFrame::parse(batch[index].0).ok();
    if batch[first].0.len() < SHORTEST || !is_verified(first) {
        return None;
    }
    // Padding does not count, or it could pass tiny segments off as a stream.
    let start = parse(first).filter(|start| start.layout().frame_len() >= SHORTEST)?;
    let (mut run, mut last) = (Run::start(start)?, first);
    for index in first + 1..batch.len() {
        if index > last + FURTHEST {
            break;
        }
        match parse(index) {
            Some(next) if is_verified(index) && run.extend(next) => {
                *taken |= 1 << index;
                last = index;
            }
            Some(next) if run.has_flow_of(&next) => break,
            _ => {}
        }
    }
    Some(run)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use usnet_packet::{Offload, ip, protocol, tcp};

    use super::*;

    const SIZE: u32 = 600;

    fn segment(port: u8, sequence: u32, flags: u8) -> Vec<u8> {
        segment_of(SIZE, port, sequence, flags)
    }

    fn segment_of(size: u32, port: u8, sequence: u32, flags: u8) -> Vec<u8> {
        let mut header = [0; 20];
        header[1] = port;
        header[4..8].copy_from_slice(&sequence.to_be_bytes());
        header[12..14].copy_from_slice(&[5 << 4, flags]);
        let data: Vec<_> = (sequence..sequence + size)
            .map(|at| at.to_le_bytes()[0])
            .collect();
        let host = Ipv4Addr::new(192, 0, 2, 1).into();
        let mut ip = ip::Header::new(host, host, protocol::TCP);
        ip.dont_fragment = true;
        ip.frame([2; 6], [2; 6], &[&header, &data])
    }

    /// Each flow's bytes, with their sequence numbers and flags, in the order of their frames.
    fn streams(frames: &[Vec<u8>]) -> [Vec<(u32, u8, u8)>; 3] {
        let mut streams = [const { Vec::new() }; 3];
        for frame in frames.iter().map(|it| ParsedFrame::parse(it).unwrap()) {
            let sequence = u32::from_be_bytes(frame.transport()[4..8].try_into().unwrap());
            let bytes = (sequence..).zip(frame.payload());
            streams[usize::from(frame.ports().unwrap()[0])]
                .extend(bytes.map(|(at, &byte)| (at, byte, frame.tcp_flags().0)));
        }
        streams
    }

    fn coalesced(frames: &[Vec<u8>], checksum: impl Fn(usize) -> Checksum) -> Vec<Vec<u8>> {
        let offloads = (0..).map(|index| Offload::unsegmented(checksum(index)));
        let batch: Vec<_> = frames.iter().map(Vec::as_slice).zip(offloads).collect();
        let mut result = Vec::new();
        coalesce(&batch, &mut Vec::new(), |(bytes, _)| {
            result.push(bytes.to_vec())
        });
        result
    }

    #[test]
    fn interleaved_flows_are_joined_and_each_keeps_its_order() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut next = [0; 3];
        let mut frame = |_| {
            let port = random.u8(..3);
            let next = &mut next[usize::from(port)];
            *next += SIZE;
            match random.u8(..20) {
                0 => segment(port, *next - SIZE, tcp::ACK),
                1 => segment(port, *next, tcp::ACK | tcp::FIN),
                _ => segment(port, *next, tcp::ACK),
            }
        };
        let frames: Vec<_> = (0..500).map(&mut frame).collect();
        let joined = coalesced(&frames, |_| Checksum::Verified);
        assert!(joined.len() < frames.len() / 2, "{}", joined.len());
        assert!(streams(&joined) == streams(&frames));
    }

    #[test]
    fn padding_does_not_make_tiny_segments_a_stream() {
        let padded = |sequence| {
            let mut frame = segment_of(1, 0, sequence, tcp::ACK);
            frame.resize(SHORTEST, 0);
            frame
        };
        let frames = [0, 1, 2].map(padded);
        assert_eq!(coalesced(&frames, |_| Checksum::Verified), frames);
    }

    #[test]
    fn a_segment_that_the_card_has_not_verified_stays_alone() {
        let frames = [0, 1, 2].map(|number| segment(0, number * SIZE, tcp::ACK));
        let checksum = |index| match index {
            1 => Checksum::Unverified,
            _ => Checksum::Verified,
        };
        assert_eq!(coalesced(&frames, checksum), frames);
    }
}
