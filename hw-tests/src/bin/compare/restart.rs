//! How soon connections carry on after the daemon is killed.

use std::time::Instant;

use usnet_hw_tests::{CLIENT_V4, Network, SERVER_V4, check_echo};

use crate::meter::{Effort, Sample};

/// The milliseconds from the start of a new daemon until a service's connection, on which the peer
/// speaks first, and one of the kernel's have both carried data again.
pub(crate) fn recovery(_: Effort) -> Sample {
    let mut net = Network::start();
    let _service = net.echo_service(7);
    let remote = net.client.kernel_echo((CLIENT_V4, 7));
    let streams = [
        net.client.connect((SERVER_V4, 7)),
        net.server.connect(remote),
    ];
    let converse = |seed| streams.iter().for_each(|it| check_echo(it, seed, 1000));
    converse(0);
    net.kill_daemon();
    let start = Instant::now();
    net.start_daemon();
    converse(1);
    Sample::of(start.elapsed().as_secs_f64() * 1e3)
}
