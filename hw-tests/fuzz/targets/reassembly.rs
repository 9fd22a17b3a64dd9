//! Fragments in any order, against a model that keeps every piece.
#![no_main]

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use arbitrary::Arbitrary;
use usnet_fuzz::{Fragment, Ip, Pick, Size};
use usnet_packet::{Layout, Reassembler, ReassemblyError};

const TIMEOUT: Duration = Duration::from_secs(15);
/// Has no header that the parser would look at.
const PROTOCOL: u8 = 253;

#[derive(Arbitrary, Debug)]
struct Input {
    is_short_of_memory: bool,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Debug)]
enum Step {
    Wait {
        seconds: u8,
    },
    /// `count` pieces of one length, back to back.
    Pieces {
        key: Key,
        start: Start,
        len: Size,
        odd_bytes: Pick,
        count: u8,
        ends: bool,
        fill: u8,
        has_options: bool,
    },
}

/// Each of the low four bits sets one thing that tells datagrams apart.
#[derive(Arbitrary, Clone, Copy, Debug)]
struct Key(u8);

#[derive(Arbitrary, Debug)]
enum Start {
    AfterTheLast,
    At(Size),
}

#[derive(Debug, PartialEq)]
struct Piece {
    offset: usize,
    data: Vec<u8>,
    more: bool,
}

impl Piece {
    fn end(&self) -> usize {
        self.offset + self.data.len()
    }

    fn contradicts(&self, other: &Self) -> bool {
        let overlaps = self.offset < other.end() && other.offset < self.end();
        overlaps
            || !self.more && other.end() > self.end()
            || !other.more && self.end() > other.end()
    }
}

/// The datagrams under way, each with the time of its first piece.
#[derive(Default)]
struct Model(HashMap<u8, (Duration, Vec<Piece>)>);

impl Model {
    fn push(
        &mut self,
        key: u8,
        piece: Piece,
        longest: usize,
        now: Duration,
    ) -> Result<Option<Vec<u8>>, ReassemblyError> {
        if piece.data.is_empty()
            || piece.more && !piece.data.len().is_multiple_of(8)
            || piece.end() > longest
        {
            return Err(ReassemblyError::Malformed);
        }
        self.0.retain(|_, (began, _)| now < *began + TIMEOUT);
        let (began, mut pieces) = self.0.remove(&key).unwrap_or((now, Vec::new()));
        if pieces
            .iter()
            .any(|held| (held.offset, &held.data) == (piece.offset, &piece.data))
        {
            self.0.insert(key, (began, pieces));
            return Err(ReassemblyError::Duplicate);
        } else if pieces.iter().any(|held| held.contradicts(&piece)) {
            return Err(ReassemblyError::Overlap);
        } else if pieces.len() == 256 {
            return Err(ReassemblyError::TooMany);
        }
        pieces.push(piece);
        let received: usize = pieces.iter().map(|piece| piece.data.len()).sum();
        if pieces
            .iter()
            .any(|piece| !piece.more && piece.end() == received)
        {
            pieces.sort_by_key(|piece| piece.offset);
            let parts: Vec<_> = pieces.into_iter().map(|piece| piece.data).collect();
            return Ok(Some(parts.concat()));
        }
        self.0.insert(key, (began, pieces));
        Ok(None)
    }

    /// Forgets the `count` oldest datagrams.
    fn evict(&mut self, count: u64) {
        for _ in 0..count {
            let oldest = self.0.iter().min_by_key(|(_, (began, _))| *began);
            self.0
                .remove(&{ *oldest.expect("more abandoned than begun").0 });
        }
    }
}

impl Key {
    fn bit(self, number: u8) -> u8 {
        self.0 >> number & 1
    }

    fn header(self) -> Ip {
        let address = |host: u8| match self.bit(0) {
            0 => IpAddr::from([192, 0, 2, host]),
            _ => IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()]),
        };
        Ip::new(address(2 + self.bit(1)), address(1), PROTOCOL)
    }
}

libfuzzer_sys::fuzz_target!(|input: Input| run(input));

fn run(input: Input) {
    let limit = if input.is_short_of_memory {
        8 << 10
    } else {
        4 << 20
    };
    let (mut reassembler, mut model) = (Reassembler::new(limit), Model::default());
    let (mut now, mut offset) = (Duration::ZERO, 0);
    for step in input.steps {
        let Step::Pieces {
            key,
            start,
            len,
            odd_bytes,
            count,
            ends,
            fill,
            has_options,
        } = step
        else {
            if let Step::Wait { seconds } = step {
                now += Duration::from_secs((seconds % 20).into());
            }
            continue;
        };
        if let Start::At(at) = start {
            offset = at.get();
        }
        let len = (len.get().min(65_000) & !7) + odd_bytes.of(&[0, 0, 0, 0, 1, 3, 4, 7]);
        for left in (0..=count).rev() {
            let piece = Piece {
                offset: offset & !7,
                data: vec![fill ^ left; len],
                more: left > 0 || !ends,
            };
            let mut header = key.header();
            let Ok(place) = piece.offset.try_into() else {
                break;
            };
            header.fragment = Some(Fragment {
                id: key.bit(2).into(),
                offset: place,
                more: piece.more,
            });
            header
                .options
                .extend(has_options.then_some([60, 0, 1, 4, 0, 0, 0, 0]));
            let frame = header.frame(&piece.data);
            let layout = Layout::parse(&frame, frame.len()).unwrap();
            if !layout.is_fragment() {
                break;
            }
            offset = piece.end();
            // No two datagrams are of one age.
            now += Duration::from_nanos(1);
            reassembler.expire(now);
            let abandoned = reassembler.abandoned();

            let longest = if header.from.is_ipv4() {
                65_515
            } else {
                65_535
            };
            let expected = model.push(key.0 & 0xf, piece, longest, now);
            let expected = expected.map(|data| data.map(|data| key.header().frame(&data)));
            let outcome = reassembler.push(key.bit(3).into(), &frame, layout, now);
            let outcome =
                outcome.map(|datagram| datagram.map(|datagram| without_id(datagram.frame)));
            assert!(
                outcome == expected,
                "{:?}",
                [outcome, expected]
                    .map(|result| result.map(|frame| frame.map(|frame| frame.len())))
            );
            assert!(reassembler.memory() <= limit);
            assert!(input.is_short_of_memory || reassembler.abandoned() == abandoned);
            model.evict(reassembler.abandoned() - abandoned);
        }
    }
    reassembler.expire(now + TIMEOUT);
    assert_eq!(reassembler.memory(), 0);
}

/// A whole IPv4 datagram may keep the identifier of its fragments.
fn without_id(mut frame: Vec<u8>) -> Vec<u8> {
    let layout = Layout::parse(&frame, frame.len()).unwrap();
    assert!(layout.verify_header(&frame));
    if frame[12] == 0x08 {
        frame[18..20].fill(0);
        layout.fill_header_checksum(&mut frame);
    }
    frame
}
