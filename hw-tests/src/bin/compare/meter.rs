//! One measurement: a process works for a while, and the comparison watches what that costs.

use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use usnet_hw_tests::{Process, cpu_time_of_others, hear, ready, tell};

/// How hard to try.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Effort {
    pub(crate) duration: Duration,
    /// The run only shows that the row works.
    pub(crate) quick: bool,
}

impl Effort {
    /// Time for caches, windows and the scheduler to settle.
    pub(crate) fn warm_up(self) -> Duration {
        self.duration / 4
    }
}

/// What a row's figures mean.
#[derive(Clone, Copy)]
pub(crate) struct Unit {
    pub(crate) name: &'static str,
    /// The piece of work for which processor time is given.
    pub(crate) work: &'static str,
    /// The figure for one piece of work a second.
    scale: f64,
    pub(crate) lower_is_better: bool,
}

impl Unit {
    pub(crate) const PACKETS: Self = Self::rate("Mpps", "packet", 1e-6);
    pub(crate) const REQUESTS: Self = Self::rate("k requests/s", "request", 1e-3);
    pub(crate) const GIGABITS: Self = Self::rate("Gbit/s", "kB", 8e-6);
    pub(crate) const REQUESTS_PER_CORE: Self = Self::rate("k/s of a core", "request", 1e-3);
    pub(crate) const GIGABITS_PER_CORE: Self = Self::rate("Gbit/s of a core", "kB", 8e-6);
    pub(crate) const ROUND_TRIP: Self = Self {
        work: "request",
        ..Self::cost("µs")
    };

    const fn rate(name: &'static str, work: &'static str, scale: f64) -> Self {
        Self {
            name,
            work,
            scale,
            lower_is_better: false,
        }
    }

    /// A figure of which less is better.
    pub(crate) const fn cost(name: &'static str) -> Self {
        Self {
            lower_is_better: true,
            ..Self::rate(name, "", 1.0)
        }
    }
}

/// One side's result in one round.
pub(crate) struct Sample {
    pub(crate) value: f64,
    pub(crate) cpu_nanos: Option<f64>,
    /// Further figures, each with what it is and its unit.
    pub(crate) asides: Vec<(&'static str, f64)>,
}

impl Sample {
    /// A figure that has no processor time to go with it.
    pub(crate) fn of(value: f64) -> Self {
        Self {
            value,
            cpu_nanos: None,
            asides: Vec::new(),
        }
    }

    pub(crate) fn with_aside(mut self, name: &'static str, value: f64) -> Self {
        self.asides.push((name, value));
        self
    }
}

/// Pieces of work, and what they took.
pub(crate) struct Work {
    pub(crate) count: f64,
    pub(crate) elapsed: Duration,
    pub(crate) cpu: Duration,
    /// The part of `cpu` that was this process's own.
    pub(crate) own_cpu: Duration,
}

impl Work {
    /// Lets a process that is in [`work`] begin, and adds up the processor time of all processes.
    pub(crate) fn watch(worker: &Process) -> Self {
        Self::watch_by(worker, || cpu_time_of_others() + own_cpu_time())
    }

    /// Like [`Work::watch`], with another clock for the processor time.
    pub(crate) fn watch_by(worker: &Process, cpu_time: impl Fn() -> Duration) -> Self {
        worker.tell(&());
        worker.hear::<()>();
        let (before, own_before) = (cpu_time(), own_cpu_time());
        let (count, elapsed): (u64, _) = worker.hear();
        let cpu = cpu_time().saturating_sub(before);
        let own_cpu = own_cpu_time() - own_before;
        worker.tell(&());
        Self {
            count: count as f64,
            elapsed,
            cpu,
            own_cpu,
        }
    }

    pub(crate) fn rate(&self, unit: Unit) -> Sample {
        self.with_value(self.count / self.elapsed.as_secs_f64() * unit.scale)
    }

    pub(crate) fn with_value(&self, value: f64) -> Sample {
        let cpu_nanos = Some(self.cpu.as_secs_f64() * 1e9 / self.count);
        Sample {
            cpu_nanos,
            ..Sample::of(value)
        }
    }

    /// The rate for each second of processor time, beside the share of the time that this was.
    pub(crate) fn rate_per_core(&self, unit: Unit) -> Sample {
        let busy = 100.0 * self.cpu.div_duration_f64(self.elapsed);
        Sample::of(self.count / self.cpu.as_secs_f64() * unit.scale).with_aside("% busy", busy)
    }
}

/// The worker's side of [`Work::watch`]: repeats `step`, which returns how many pieces of work it
/// did, first to warm up and then for the measurement. Returns the count that was measured.
pub(crate) fn work(effort: Effort, mut step: impl FnMut() -> u64) -> u64 {
    let mut repeat_for = |duration| {
        let (start, mut count) = (Instant::now(), 0);
        loop {
            count += step();
            let elapsed = start.elapsed();
            if elapsed >= duration && count > 0 {
                return (count, elapsed);
            }
            assert!(
                elapsed < duration + usnet_hw_tests::PATIENCE,
                "no work gets done"
            );
        }
    };
    ready();
    hear::<()>();
    repeat_for(effort.warm_up());
    tell(&());
    let (count, elapsed) = repeat_for(effort.duration);
    tell(&(count, elapsed));
    // Its processor time can be read only while the process is there.
    hear::<()>();
    count
}

/// This process only waits during a measurement, unless it is the path that loses packets. Linux
/// then does most of its sending in that path's calls.
fn own_cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap()
}

/// Confines all that is started from here on to the same two cores.
pub(crate) fn keep_to_two_cores() -> std::io::Result<()> {
    let mut two = CpuSet::new();
    cores().into_iter().for_each(|core| two.set(core));
    Ok(sched_setaffinity(None, &two)?)
}

/// The first two cores that this thread may use, or its only one twice.
pub(crate) fn cores() -> [usize; 2] {
    let allowed = sched_getaffinity(None).unwrap();
    let mut cores = (0..CpuSet::MAX_CPU)
        .filter(|&core| allowed.is_set(core))
        .cycle();
    [(); 2].map(|()| cores.next().unwrap())
}

/// Gives this thread the first or second core, as DPDK does with its own.
pub(crate) fn pin_to_core(which: usize) {
    let mut one = CpuSet::new();
    one.set(cores()[which]);
    sched_setaffinity(None, &one).unwrap();
}

/// A clock that runs while the first core does anything, interrupts and kernel threads included.
pub(crate) fn first_core_clock() -> impl Fn() -> Duration {
    let (label, start) = (format!("cpu{} ", cores()[0]), Instant::now());
    let ticks_per_second = rustix::param::clock_ticks_per_second() as f64;
    // Linux samples busy time only at each tick, but measures idle and stolen time exactly.
    let unused = move || {
        let stat = std::fs::read_to_string("/proc/stat").unwrap();
        let line = stat.lines().find_map(|line| line.strip_prefix(&label));
        let fields: Vec<_> = line.unwrap().split(' ').collect();
        let [idle, iowait, steal] = [3, 4, 7].map(|at| fields[at].parse::<f64>().unwrap());
        Duration::from_secs_f64((idle + iowait + steal) / ticks_per_second)
    };
    let unused_at_start = unused();
    move || start.elapsed().saturating_sub(unused() - unused_at_start)
}

/// The value that `percent` of the `sorted` times are below, in microseconds.
pub(crate) fn percentile(sorted: &[Duration], percent: usize) -> f64 {
    sorted[sorted.len() * percent / 100].as_secs_f64() * 1e6
}
