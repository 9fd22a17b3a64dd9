//! What connections cost in memory. It measures the process, so it is one test in its own binary.

mod pair;

use std::fs::read_to_string;
use std::time::Duration;

use pair::Pair;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use usnet_tcp::Config;

const REST: Duration = Duration::from_secs(3);

/// One of the process's sizes, in bytes.
fn size(name: &str) -> usize {
    let status = read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<usize>()
        .unwrap()
        << 10
}

/// Resident bytes, page tables included.
fn memory() -> usize {
    size("VmRSS") + size("VmPTE")
}

fn mappings() -> usize {
    read_to_string("/proc/self/maps").unwrap().lines().count()
}

#[test]
fn only_busy_connections_hold_buffers() {
    let mut pair = Pair::new(Config::new([7; 16]));
    closing_needs_no_address_space(&mut pair);
    busy_connections_give_their_pages_back(&mut pair);
    closed_connections_leave_bounded_state(&mut pair);
    idle_connections_are_small(&mut pair);
}

fn closing_needs_no_address_space(pair: &mut Pair) {
    let (ids, mut data) = (pair.connect(5000), vec![1; 100_000]);
    let usual = getrlimit(Resource::Data);
    // Room for the heap, but not for a mapping of chunks.
    let current = Some(size("VmData") as u64 + (2 << 20));
    setrlimit(Resource::Data, Rlimit { current, ..usual }).unwrap();
    let mut written = 0;
    for _ in 0..5 {
        written += pair.write(ids, 0, &data);
        pair.rest(Duration::from_millis(1));
    }
    pair.close_one(ids, 0);
    let mut read = 0;
    for _ in 0..10 {
        read += pair.read(ids, 1, &mut data);
        pair.rest(Duration::from_millis(300));
    }
    setrlimit(Resource::Data, usual).unwrap();
    assert!(written > 4096 && written < data.len(), "{written}");
    assert_eq!(read, written);
}

fn busy_connections_give_their_pages_back(pair: &mut Pair) {
    let mut data = vec![1; 12_000];
    let before = memory();
    let all: Vec<_> = (0..2000).map(|number| pair.connect(number)).collect();
    for (&ids, from) in all.iter().flat_map(|ids| [(ids, 0), (ids, 1)]) {
        assert_eq!(pair.write(ids, from, &data), data.len());
    }
    let busy = memory() - before;
    for (&ids, to) in all.iter().flat_map(|ids| [(ids, 0), (ids, 1)]) {
        assert_eq!(pair.read(ids, to, &mut data), data.len());
    }
    pair.rest(REST);
    let idle = memory().saturating_sub(before);
    assert!(busy > 4000 * 12_000 && idle < 4000 * 4096, "{busy}, {idle}");
}

fn closed_connections_leave_bounded_state(pair: &mut Pair) {
    let mut churn = |numbers: std::ops::Range<u32>| {
        for number in numbers {
            let ids = pair.connect(number);
            pair.close(ids);
        }
        memory()
    };
    let full = churn(1_000_000..1_060_000);
    let growth = churn(1_060_000..1_120_000).saturating_sub(full);
    assert!(growth < 1 << 20, "{growth}");
}

fn idle_connections_are_small(pair: &mut Pair) {
    let before = memory();
    let mut most_mappings = 0;
    for number in 10_000..60_000 {
        let ids = pair.connect(number);
        pair.transfer(ids, 0, &mut [1; 64]);
        pair.transfer(ids, 1, &mut [1; 64]);
        if number % 10_000 == 0 {
            most_mappings = most_mappings.max(mappings());
        }
    }
    pair.rest(REST);
    // Both ends are in this process.
    let each = (memory() - before) / 100_000;
    assert!(each <= 4096, "{each} bytes each");
    assert!(most_mappings < 2000, "{most_mappings} mappings");
}
