//! TCP on lossy paths, and the memory of idle connections.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use usnet_hw_tests::{Faults, Path, hear, ready, tell};
use usnet_sockets::TcpStream;

use crate::blocking::{Linux, MESSAGE_LEN, Sockets, Usnet, bulk_between};
use crate::meter::{Effort, Sample, Unit};
use crate::site::{Job, Site};

/// The loss in each direction, and the round trip that the path adds.
pub(crate) const LAN: (f64, Duration) = (0.01, Duration::ZERO);
pub(crate) const WAN: (f64, Duration) = (0.001, Duration::from_millis(20));

const IDLE_CONNECTIONS: usize = 100_000;
/// Each has a thread at both ends. One listener would run its client out of source ports.
const IDLE_PORTS: u16 = 40;
/// Buffers go back to the kernel about a second after their last use.
const SETTLING: Duration = Duration::from_secs(3);

/// One stream from `Sender` to a Linux host, which is behind the site's connector.
pub(crate) fn lossy<Sender: Sockets>(
    mut site: Site,
    (loss, round_trip): (f64, Duration),
    mut effort: Effort,
) -> Sample {
    let faults = Faults {
        seed: fastrand::u64(..),
        loss,
        delay: round_trip / 2,
        ..Faults::default()
    };
    // A long path takes seconds to leave its first overshoot behind and meet a few losses.
    if !effort.quick {
        effort.duration = effort.duration.max(500 * round_trip);
    }
    let path = Path::behind(&site.connector, faults);
    site.connector = path.far.clone();
    let work = bulk_between::<Sender, Linux>(&site, effort);
    let in_path = work.own_cpu.as_secs_f64() * 1e6 / work.count;
    (work.rate(Unit::GIGABITS)).with_aside("of them in the path", in_path)
}

/// The resident bytes for each connection, after one request, at whichever end holds more.
pub(crate) fn idle_memory(effort: Effort) -> Sample {
    let site = Site::switch();
    let job = site.job(IDLE_CONNECTIONS / if effort.quick { 10 } else { 1 }, effort);
    let ends = [
        site.listener.spawn_with(job, hold_accepted),
        site.connector.spawn_with(job, hold_connected),
    ];
    let before = ends.each_ref().map(|end| end.resident_bytes());
    ends[1].tell(&());
    while !ends[1].hear::<bool>() {}
    thread::sleep(SETTLING);
    let grown = |index: usize| ends[index].resident_bytes() - before[index];
    Sample::of(grown(0).max(grown(1)) as f64 / job.connections as f64)
}

fn addresses(job: Job) -> impl Iterator<Item = SocketAddr> {
    (0..IDLE_PORTS)
        .map(move |offset| SocketAddr::new(job.address.ip(), job.address.port() + offset))
}

fn hold_accepted(job: Job) {
    let listeners: Vec<_> = addresses(job).map(Usnet::listener).collect();
    ready();
    for listener in listeners {
        thread::spawn(move || {
            let mut streams = Vec::new();
            for stream in listener.incoming() {
                let (mut stream, mut message) = (stream.unwrap(), [0; MESSAGE_LEN]);
                stream.read_exact(&mut message).unwrap();
                stream.write_all(&message).unwrap();
                streams.push(stream);
            }
        });
    }
    hear::<()>();
}

fn hold_connected(job: Job) {
    ready();
    hear::<()>();
    let (sender, opened) = mpsc::channel();
    for (address, sender) in addresses(job).zip(std::iter::repeat(sender)) {
        thread::spawn(move || {
            for _ in 0..job.connections / usize::from(IDLE_PORTS) {
                let mut stream = TcpStream::connect(address).unwrap();
                let mut reply = [0; MESSAGE_LEN];
                stream.write_all(&[1; MESSAGE_LEN]).unwrap();
                stream.read_exact(&mut reply).unwrap();
                assert_eq!(reply, [1; MESSAGE_LEN]);
                sender.send(stream).unwrap();
            }
        });
    }
    let mut streams = Vec::new();
    for stream in opened {
        streams.push(stream);
        // Says whether it is done, often enough that nobody gives up waiting.
        if streams.len() % 1000 == 0 {
            tell(&(streams.len() == job.connections));
        }
    }
    hear::<()>();
}
