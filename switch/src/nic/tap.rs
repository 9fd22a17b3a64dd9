//! A TAP or macvtap device as a card, and the two halves by which any TAP is read and written.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use usnet_packet::{Checksum, ETHERNET_LEN, Layout, MAX_FRAME_LEN};
use usnet_tapdev::{Tap, Transport};

use super::absent::Silent;
use super::{
    Arrival, Control, FRAMES_PER_TURN, Frame, Nic, QueuePair, Receiver, SendError, Status,
    Transmitter, apply_tag, tag_len,
};

/// A TAP has no speed, so it reports that of the cards that it stands in for.
const NOMINAL_MBPS: u32 = 10_000;
/// Room for the headers of any frame that is left for the kernel to finish.
const MAX_HEADERS_LEN: usize = 512;

/// When a TAP counts as having link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Carrier {
    Always,
    /// While its interface is up, so that a bond can tell when to use another.
    WhileUp,
}

/// Makes `tap` a card. It has one queue, so every worker sends on it and the first receives.
pub(crate) fn open(
    tap: Tap,
    mac: [u8; 6],
    description: String,
    workers: usize,
    carrier: Carrier,
) -> io::Result<Nic> {
    let (tap, health) = (Arc::new(tap), Arc::<Health>::default());
    let mut queues = Vec::new();
    for worker in 0..workers {
        let receiver: Box<dyn Receiver> = match worker {
            0 => Box::new(TapReceiver {
                tap: Arc::clone(&tap),
                buffer: vec![0; MAX_FRAME_LEN].into(),
                drained: false,
                health: Arc::clone(&health),
            }),
            _ => Box::new(Silent::new()?),
        };
        let transmitter = Box::new(TapWriter::new(Arc::clone(&tap)));
        queues.push(QueuePair {
            receiver,
            transmitter,
        });
    }
    let control = Box::new(TapControl {
        description,
        health,
        followed: (carrier == Carrier::WhileUp).then_some(tap),
    });
    Ok(Nic {
        mac,
        queues,
        control,
    })
}

/// A locally administered address that is the same whenever the name is.
pub(crate) fn mac_for(name: &str) -> [u8; 6] {
    let [a, b, c, d] = name
        .bytes()
        .fold(0u32, |hash, byte| {
            hash.wrapping_mul(31).wrapping_add(byte.into())
        })
        .to_be_bytes();
    [0x02, 0x75, a, b, c, d]
}

#[derive(Default)]
struct Health {
    oversized: AtomicU64,
    failure: OnceLock<io::Error>,
}

struct TapControl {
    description: String,
    health: Arc<Health>,
    /// For [`Carrier::WhileUp`].
    followed: Option<Arc<Tap>>,
}

impl Control for TapControl {
    fn status(&self) -> Status {
        let failure = self.health.failure.get();
        let is_up = self.followed.as_ref().is_none_or(|tap| tap.is_up());
        Status {
            description: self.description.clone(),
            link_mbps: is_up.then_some(NOMINAL_MBPS),
            failure: failure.map(|cause| format!("cannot read it ({cause}); was it deleted?")),
            counters: vec![(
                "rx_oversized",
                self.health.oversized.load(Ordering::Relaxed),
            )],
        }
    }

    fn set_mtu(&mut self, _: u16) {}
}

struct TapReceiver {
    tap: Arc<Tap>,
    buffer: Box<[u8]>,
    drained: bool,
    health: Arc<Health>,
}

impl Receiver for TapReceiver {
    fn receive(&mut self, deliver: &mut dyn FnMut(&[Arrival<'_>])) -> usize {
        for count in 0..FRAMES_PER_TURN {
            match self.tap.recv(&mut self.buffer) {
                Ok((len, offload)) => deliver(&[(&self.buffer[..len], offload)]),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    self.health.oversized.fetch_add(1, Ordering::Relaxed);
                }
                Err(error) => {
                    if error.kind() != io::ErrorKind::WouldBlock {
                        self.health.failure.get_or_init(|| error);
                    }
                    self.drained = true;
                    return count;
                }
            }
        }
        self.drained = false;
        FRAMES_PER_TURN
    }

    fn arm(&mut self) -> bool {
        self.drained
    }
}

impl AsFd for TapReceiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.tap.as_fd()
    }
}

/// Writes frames to a TAP with offloads, leaving checksums and segmentation to the kernel.
pub(crate) struct TapWriter {
    tap: Arc<Tap>,
    spare: Box<[u8]>,
}

impl TapWriter {
    pub(crate) fn new(tap: Arc<Tap>) -> Self {
        let spare = vec![0; MAX_FRAME_LEN].into();
        Self { tap, spare }
    }
}

impl Transmitter for TapWriter {
    fn has_room(&mut self) -> bool {
        true
    }

    fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        let (bytes, offload) = (frame.gather(&mut self.spare), frame.offload());
        // Whatever has to change is copied. The rest is written from where it lies.
        let mut headers = [0; MAX_HEADERS_LEN];
        let room = tag_len(frame.vlan);
        let (split, transport) = if offload.checksum == Checksum::Pending {
            let prepare = |layout| prepare_headers(bytes, layout, &mut headers, room);
            let transport = frame.layout().and_then(prepare).ok_or(SendError::Invalid)?;
            (usize::from(transport.header_len) - room, transport)
        } else {
            let header = bytes.get(..ETHERNET_LEN).ok_or(SendError::Invalid)?;
            headers[room..][..ETHERNET_LEN].copy_from_slice(header);
            (ETHERNET_LEN, Transport::default())
        };
        let headers = &mut headers[..room + split];
        apply_tag(headers, frame.vlan);
        let parts = [IoSlice::new(headers), IoSlice::new(&bytes[split..])];
        let written = self.tap.send_vectored(&parts, offload, transport);
        written.map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => SendError::Full,
            io::ErrorKind::InvalidInput => SendError::Invalid,
            _ => SendError::LinkDown,
        })
    }

    fn flush(&mut self) -> bool {
        false
    }
}

/// Copies the headers of `frame` with the start of the checksum in them, as the kernel expects.
/// They go behind `room` for a tag, which the result allows for.
fn prepare_headers(frame: &[u8], layout: Layout, out: &mut [u8], room: usize) -> Option<Transport> {
    let headers = out.get_mut(room..room + layout.payload_offset())?;
    headers.copy_from_slice(&frame[..headers.len()]);
    let checksum_offset = layout.checksum_offset()?.try_into().ok()?;
    layout.prepare_checksum_offload(headers);
    Some(Transport {
        start: (room + layout.transport_offset()).try_into().ok()?,
        checksum_offset,
        header_len: (room + headers.len()).try_into().ok()?,
    })
}
