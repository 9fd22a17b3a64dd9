//! A capture as a file: the daemon's bytes as they are.

use std::io::{self, Read, Write};

use pcap_file::pcapng::{Block, PcapNgReader};

use super::Error;

/// Copies a pcapng stream to `file` as it comes, and returns how many frames it had.
pub(super) fn save(capture: impl Read, file: impl Write) -> Result<u64, Error> {
    let mut tee = Tee {
        capture,
        file,
        failure: None,
    };
    let frames = count_frames(&mut tee);
    match tee.failure {
        Some(error) => Err(Error::Output(error)),
        None => frames,
    }
}

fn count_frames(capture: impl Read) -> Result<u64, Error> {
    let mut reader = PcapNgReader::new(capture)?;
    let mut frames = 0;
    while let Some(block) = reader.next_block() {
        frames += u64::from(matches!(block?.0, Block::EnhancedPacket(_)));
    }
    Ok(frames)
}

/// Writes all that is read from it.
struct Tee<R, W> {
    capture: R,
    file: W,
    /// Kept apart, or it would be taken for the daemon's.
    failure: Option<io::Error>,
}

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.capture.read(buffer)?;
        if let Err(error) = self.file.write_all(&buffer[..len]) {
            self.failure = Some(error);
            return Err(io::ErrorKind::Other.into());
        }
        Ok(len)
    }
}
