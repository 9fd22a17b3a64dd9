//! The instructions that the driver spends on receiving and sending a packet, counted by callgrind.

use std::process::Command;
use std::{env, fs};

use usnet_ixgbe::{Card, Config, Packet, Queue};
use usnet_ixgbe_slot::{Slot, model};

use crate::meter::{Effort, Sample};
use crate::method::Program;

pub(crate) const VALGRIND: Program = Program {
    name: "valgrind",
    package: "valgrind",
};

/// Set for the copy of this program that runs under callgrind.
pub(crate) const WORKLOAD: &str = "USNET_COMPARE_DRIVER";

const TOUCHED: usize = 48;
const BATCH: usize = 32;
/// Enough for both rings to wrap several times.
const BATCHES: usize = 200;

pub(crate) fn instructions(_: Effort) -> Sample {
    let profile = tempfile::NamedTempFile::new().unwrap();
    // Counting is switched on inside `forward_batch`, and off again inside the card.
    let run = Command::new(VALGRIND.name)
        .args([
            "--quiet",
            "--tool=callgrind",
            "--zero-before=*::driver::forward_all*",
        ])
        .arg("--toggle-collect=*::driver::forward_batch*")
        .arg("--toggle-collect=<usnet_ixgbe_slot::Slot as *Device>::write")
        .arg(format!("--callgrind-out-file={}", profile.path().display()))
        .arg(env::current_exe().unwrap())
        .env(WORKLOAD, "1")
        .output()
        .unwrap();
    assert!(
        run.status.success(),
        "{}",
        String::from_utf8_lossy(&run.stderr)
    );
    let profile = fs::read_to_string(profile).unwrap();
    let total = profile
        .lines()
        .find_map(|line| line.strip_prefix("totals: "));
    let total: f64 = total.expect("callgrind gave no total").parse().unwrap();
    assert!(total > 0.0, "callgrind did not find the measured function");
    Sample::of(total / (BATCH * BATCHES) as f64)
}

/// The measured work, which changes a byte of each frame as ixy's forwarder does. The software
/// card's part of it, behind the two tail writes, is left out.
#[inline(never)]
fn forward_batch(queue: &mut Queue, batch: &mut Vec<Packet>) -> usize {
    queue.rx.receive(&mut queue.pool, batch, BATCH);
    batch.iter_mut().for_each(|packet| packet[TOUCHED] ^= 1);
    queue.tx.send(&mut queue.pool, batch)
}

/// What runs under callgrind: 60-byte frames, in and out again, each checked on arrival.
pub(crate) fn workload() {
    let mut spec = model::Spec::new(model::Kind::Backplane);
    spec.clock = model::Clock::manual();
    let slot = Slot::sealed(spec).expect("no software card");
    let (card, mut queues) = Card::start(slot.clone(), &Config::default()).expect("no driver");
    let frame = [&card.mac()[..], &[2; 6], &[0x88, 0xB5], &[0x5A; 46]].concat();
    forward_all(slot.card(), &mut queues[0], &frame);
    // Its shutdown would write registers, which switches the count on.
    std::mem::forget(card);
}

#[inline(never)]
fn forward_all(card: &model::Card, queue: &mut Queue, frame: &[u8]) {
    let mut batch = Vec::with_capacity(BATCH);
    let mut changed = frame.to_vec();
    changed[TOUCHED] ^= 1;
    for _ in 0..BATCHES {
        (0..BATCH).for_each(|_| card.receive(frame));
        assert_eq!(forward_batch(queue, &mut batch), BATCH);
        assert_eq!(card.transmit(|sent| assert_eq!(sent, changed)), BATCH);
    }
    card.assert_clean();
}
