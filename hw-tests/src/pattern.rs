//! Seeded streams of bytes that verify themselves.

use std::io::{Read, Write};
use std::thread;

const CHUNK: usize = 64 * 1024;

/// An endless stream in which each byte follows from the seed and its position, so that a byte that
/// is lost, repeated, moved or taken from another stream shows, however the stream is cut up.
#[derive(Debug, Clone)]
pub struct Pattern {
    key: u64,
    position: u64,
}

impl Pattern {
    /// The stream for `seed`, at its start.
    pub fn new(seed: u64) -> Self {
        Self {
            key: fastrand::Rng::with_seed(seed).u64(..),
            position: 0,
        }
    }

    /// How many bytes have been made or checked.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Writes the next bytes of the stream.
    pub fn fill(&mut self, bytes: &mut [u8]) {
        let (head, rest) = bytes.split_at_mut(self.to_boundary().min(bytes.len()));
        let (words, tail) = rest.as_chunks_mut();
        head.fill_with(|| self.next_byte());
        let mut word = self.skip_words(words.len());
        for bytes in words {
            *bytes = word.to_le_bytes();
            word = word.wrapping_add(STEP);
        }
        tail.fill_with(|| self.next_byte());
    }

    /// Panics unless `bytes` are the next bytes of the stream.
    #[track_caller]
    pub fn check(&mut self, bytes: &[u8]) {
        let mut start = self.clone();
        let (head, rest) = bytes.split_at(self.to_boundary().min(bytes.len()));
        let (words, tail) = rest.as_chunks();
        let head_matches = head.iter().all(|&byte| byte == self.next_byte());
        let (mut word, mut difference) = (self.skip_words(words.len()), 0);
        for &bytes in words {
            difference |= u64::from_le_bytes(bytes) ^ word;
            word = word.wrapping_add(STEP);
        }
        if !(head_matches && difference == 0 && tail.iter().all(|&byte| byte == self.next_byte())) {
            bytes.iter().all(|&byte| byte == start.next_byte());
            panic!("byte {} of the stream is wrong", start.position - 1);
        }
    }

    fn to_boundary(&self) -> usize {
        (self.position.wrapping_neg() % 8) as usize
    }

    /// Moves past `count` words and returns the first of them.
    fn skip_words(&mut self, count: usize) -> u64 {
        let word = self
            .key
            .wrapping_add((self.position / 8).wrapping_mul(STEP));
        self.position += 8 * count as u64;
        word
    }

    fn next_byte(&mut self) -> u8 {
        let byte = self.skip_words(0).to_le_bytes()[(self.position % 8) as usize];
        self.position += 1;
        byte
    }
}

/// The difference between neighbouring words. It is odd, so no word repeats, and a sum is cheap
/// enough to verify every byte of a benchmark.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// Writes the first `len` bytes of the stream for `seed`.
#[track_caller]
pub fn send_pattern(mut to: impl Write, seed: u64, len: u64) {
    let (mut pattern, mut buffer) = (Pattern::new(seed), buffer_for(len));
    while let Some(chunk) = next_chunk(&mut buffer, len - pattern.position) {
        pattern.fill(chunk);
        if let Err(error) = to.write_all(chunk) {
            panic!(
                "cannot send up to byte {} of {len}: {error}",
                pattern.position
            );
        }
    }
}

/// Reads `len` bytes, which must be the start of the stream for `seed`.
#[track_caller]
pub fn expect_pattern(mut from: impl Read, seed: u64, len: u64) {
    let (mut pattern, mut buffer) = (Pattern::new(seed), buffer_for(len));
    while let Some(chunk) = next_chunk(&mut buffer, len - pattern.position) {
        if let Err(error) = from.read_exact(chunk) {
            panic!(
                "cannot read on from byte {} of {len}: {error}",
                pattern.position
            );
        }
        pattern.check(chunk);
    }
}

/// Sends `len` bytes to an echo service, and verifies them as they come back.
#[track_caller]
pub fn check_echo<S: Sync>(stream: &S, seed: u64, len: u64)
where
    for<'a> &'a S: Read + Write,
{
    // So little fits the socket's buffers, and needs no second thread.
    if len <= 4096 {
        send_pattern(stream, seed, len);
        return expect_pattern(stream, seed, len);
    }
    thread::scope(|scope| {
        scope.spawn(|| send_pattern(stream, seed, len));
        expect_pattern(stream, seed, len);
    });
}

fn buffer_for(len: u64) -> Vec<u8> {
    vec![0; usize::try_from(len).map_or(CHUNK, |len| len.min(CHUNK))]
}

fn next_chunk(buffer: &mut [u8], left: u64) -> Option<&mut [u8]> {
    let len = usize::try_from(left).map_or(buffer.len(), |left| left.min(buffer.len()));
    (len > 0).then(|| &mut buffer[..len])
}
