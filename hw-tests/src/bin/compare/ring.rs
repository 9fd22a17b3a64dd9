//! One channel between two processes, with nothing else in the way.

use usnet_channel::DeliverError;
use usnet_hw_tests::{Host, Pattern, ready};
use usnet_packet::Offload;

use crate::frames::{self, BATCH};
use crate::meeting::{self, Meeting};
use crate::meter::{self, Effort, Sample, Unit, Work};

/// The rate at which frames of `len` bytes arrive, each in its turn and with every byte right.
pub(crate) fn rate(len: usize, effort: Effort) -> Sample {
    let _sender = Host::here().spawn_with(len, send);
    let receiver = Host::here().spawn_with((len, effort), receive);
    Work::watch(&receiver).rate(Unit::PACKETS)
}

fn send(len: usize) {
    let meeting = Meeting::open();
    ready();
    let mut end = meeting.offer_channel();

    meter::pin_to_core(0);
    let mut batch: Vec<_> = (0..BATCH).map(|_| template(len)).collect();
    let mut sent = 0_u64;
    loop {
        // Numbering a frame just before it is copied would stall the processor's store forwarding.
        for (frame, number) in batch.iter_mut().zip(sent..) {
            frame[..8].copy_from_slice(&number.to_le_bytes());
        }
        for frame in &batch {
            match end.outlet.deliver(frame, Offload::NONE) {
                Ok(()) => sent += 1,
                Err(DeliverError::Full) => break,
                Err(error) => panic!("{error}"),
            }
        }
        end.outlet.flush();
    }
}

fn receive((len, effort): (usize, Effort)) {
    let mut end = meeting::take_channel();
    let (expected, mut number) = (template(len), 0_u64);
    frames::receive(&mut end, effort, |frame| {
        let intact = frame[..8] == number.to_le_bytes() && frame[8..] == expected[8..];
        assert!(intact, "frame {number} is wrong");
        number += 1;
    });
}

/// Every frame, apart from the number in its first eight bytes.
fn template(len: usize) -> Vec<u8> {
    let mut frame = vec![0; len];
    Pattern::new(1).fill(&mut frame);
    frame
}
