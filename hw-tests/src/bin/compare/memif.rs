//! The peer for the rings: DPDK's memif between two `testpmd` processes, with a core each.

use std::time::{Duration, Instant};

use usnet_hw_tests::{Host, Process, command, eventually_some};

use crate::meter::{self, Effort, Sample, Unit, Work};
use crate::method::Program;

pub(crate) const TESTPMD: Program = Program {
    name: "dpdk-testpmd",
    package: "dpdk-dev",
};

/// The rate at which frames of `len` bytes arrive.
pub(crate) fn rate(len: usize, effort: Effort) -> Sample {
    let directory = tempfile::tempdir_in("/run").unwrap();
    let socket = directory.path().join("memif");
    let testpmd = |core, role, mode: &str| {
        Host::here().start(&mut command(&format!(
            "dpdk-testpmd --lcores 0@{core},1@{core} --no-huge -m 512 --no-pci --no-shconf \
             --no-telemetry --file-prefix={role} \
             --vdev=net_memif0,role={role},socket={},socket-abstract=no \
             -- --total-num-mbufs=16384 --stats-period=1 --forward-mode={mode}",
            socket.display()
        )))
    };
    let [sending, receiving] = meter::cores();
    let receiver = testpmd(receiving, "server", "rxonly");
    receiver.wait_for_log("Rx-pps");
    let sender = testpmd(sending, "client", &format!("txonly --txpkts={len}"));

    // The first second with traffic is not a whole one, and serves to warm up.
    let cpu_time = || sender.cpu_time() + receiver.cpu_time();
    let first = busy_seconds(&receiver, 1).len();
    let (start, before) = (Instant::now(), cpu_time());
    let seconds = usize::try_from(effort.duration.as_secs().max(1)).unwrap();
    let rates = &busy_seconds(&receiver, first + seconds)[first..];
    let cores_used = (cpu_time() - before).div_duration_f64(start.elapsed());
    let elapsed = Duration::from_secs(rates.len() as u64);
    Work {
        count: rates.iter().sum(),
        elapsed,
        cpu: elapsed.mul_f64(cores_used),
        own_cpu: Duration::ZERO,
    }
    .rate(Unit::PACKETS)
}

/// The rate in each second since frames began to arrive, once there are `at_least` so many.
fn busy_seconds(receiver: &Process, at_least: usize) -> Vec<f64> {
    eventually_some("testpmd's statistics", || {
        let log = receiver.log();
        let reports = log.split("Rx-pps:").skip(1);
        let rates = reports.filter_map(|rest| rest.split_whitespace().next()?.parse().ok());
        let rates: Vec<f64> = rates.skip_while(|&rate| rate == 0.0).collect();
        (rates.len() >= at_least).then_some(rates)
    })
}
