//! What it costs to do nothing.

use std::thread;
use std::time::Instant;

use usnet_hw_tests::{Network, SERVER_V4, check_echo};

use crate::meter::{Effort, Sample};

/// The smallest share that is reported, since a ratio needs more than nothing.
const RESOLUTION: f64 = 0.001;

/// The percentage of a core that the daemon or a service uses, whichever is more, while a
/// connection is open and silent. The daemon's share includes the software card.
pub(crate) fn cpu(effort: Effort) -> Sample {
    let net = Network::start();
    let service = net.echo_service(7);
    let stream = net.client.connect((SERVER_V4, 7));
    check_echo(&stream, 1, 100_000);
    thread::sleep(effort.warm_up());

    let processes = [net.daemon(), &service];
    let (start, before) = (Instant::now(), processes.map(|process| process.cpu_time()));
    thread::sleep(effort.duration);
    let used = processes
        .iter()
        .zip(before)
        .map(|(process, before)| process.cpu_time() - before);
    let percent = 100.0 * used.max().unwrap().div_duration_f64(start.elapsed());
    check_echo(&stream, 2, 100);
    Sample::of(percent.max(RESOLUTION))
}
