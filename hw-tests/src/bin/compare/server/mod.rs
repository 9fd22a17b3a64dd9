//! What one core does for remote clients. The server's whole side has the first core, and a
//! generator that speaks in raw frames has the second.

mod card;
mod generator;
mod kernel_cable;
pub(crate) mod napi;
pub(crate) mod programs;

use usnet_hw_tests::{Host, Process, SERVER_V4};
use usnet_packet::Offload;

pub(crate) use self::generator::Load;
use crate::flood;
use crate::meter::{self, Effort, Sample, Work};
use crate::method::Program;
use crate::site::{Job, PORT};

pub(crate) const ETHTOOL: Program = Program {
    name: "ethtool",
    package: "ethtool",
};

const SERVER_MAC: [u8; 6] = [0x02, 0, 0, 0, 0, 0x01];

/// The generator's end of the way to a server. It does what a card and its wire would.
trait Cable {
    /// Whether it cuts long TCP frames into segments.
    const SEGMENTS: bool;

    /// Queues a frame made of `parts`, of which the first has all headers.
    fn send(&mut self, parts: [&[u8]; 3], offload: Offload);
    fn flush(&mut self);
    /// Copies the next frame to `buffer`, and returns its length.
    fn receive(&mut self, buffer: &mut [u8]) -> Option<usize>;
}

/// `program` uses the library.
pub(crate) fn service(load: Load, program: fn(Job), effort: Effort) -> Sample {
    behind_daemon("", load, program, effort)
}

/// `program` uses the kernel's sockets, behind the daemon.
pub(crate) fn kernel(load: Load, program: fn(Job), effort: Effort) -> Sample {
    behind_daemon(&format!("--kernel-port tcp:{PORT}"), load, program, effort)
}

/// `program` uses the kernel's sockets, with no daemon.
pub(crate) fn linux(load: Load, program: fn(Job), effort: Effort) -> Sample {
    let generator = Host::here().spawn_with((load, job(effort)), kernel_cable::generate);
    measure(load, &generator, program, effort)
}

fn behind_daemon(flags: &str, load: Load, program: fn(Job), effort: Effort) -> Sample {
    let generator = Host::here().spawn_with((load, job(effort)), card::generate);
    let daemon = on_first_core(|host| host.spawn_with(flags.to_owned(), card::daemon));
    daemon.wait_for_log("serving");
    measure(load, &generator, program, effort)
}

fn measure(load: Load, generator: &Process, program: fn(Job), effort: Effort) -> Sample {
    flood::add_route(&Host::here());
    let _server = on_first_core(|host| host.spawn_with(job(effort), program));
    generator.hear::<()>();
    Work::watch_by(generator, meter::first_core_clock()).rate_per_core(load.unit())
}

fn job(effort: Effort) -> Job {
    Job {
        address: (SERVER_V4, PORT).into(),
        connections: 100,
        effort,
    }
}

/// Every thread of a process that `start` starts stays on the first core.
fn on_first_core(start: impl FnOnce(&Host) -> Process + Send) -> Process {
    let host = Host::here();
    host.run(|| {
        meter::pin_to_core(0);
        start(&host)
    })
}
