//! How far apart the two cores are. The host of a virtual machine changes that every few seconds,
//! and with it the rate of most rows, by up to three times.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{hint, thread};

use crate::meter::{cores, pin_to_core};

const CROSSINGS: u32 = 500;
/// The quickest counts, since the others may have been interrupted.
const TRIES: u32 = 9;

/// The time that a cache line takes from one core to the other.
pub(crate) fn measure() -> Duration {
    if cores()[0] == cores()[1] {
        return Duration::ZERO;
    }
    let line = AtomicU32::new(0);
    let play = |side: u32| {
        pin_to_core(side as usize);
        let time = |try_number| {
            let (start, first) = (Instant::now(), try_number * CROSSINGS);
            for count in (first + side..first + CROSSINGS).step_by(2) {
                while line.load(Relaxed) != count {
                    hint::spin_loop();
                }
                line.store(count + 1, Relaxed);
            }
            start.elapsed() / CROSSINGS
        };
        (0..TRIES).map(time).min().unwrap_or_default()
    };
    thread::scope(|scope| {
        scope.spawn(|| play(1));
        scope.spawn(|| play(0)).join().unwrap()
    })
}

/// Whether the cores were about equally far apart at each of these measurements.
pub(crate) fn is_steady(distances: [Duration; 3]) -> bool {
    (distances.iter()).all(|&one| distances.iter().all(|&other| one <= 2 * other))
}
