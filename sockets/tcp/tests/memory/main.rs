//! What connections cost in memory. It measures the process, so it is one test in its own binary.

mod pair;

use std::fs::read_to_string;
use std::time::Duration;

use pair::Pair;
use usnet_tcp::Config;

const REST: Duration = Duration::from_secs(3);

/// Resident bytes, page tables included.
fn memory() -> usize {
    let status = read_to_string("/proc/self/status").unwrap();
    let kibibytes = |line: &str| line.split_whitespace().nth(1)?.parse::<usize>().ok();
    let lines =
        (status.lines()).filter(|line| line.starts_with("VmRSS") || line.starts_with("VmPTE"));
    lines.filter_map(kibibytes).sum::<usize>() << 10
}

fn mappings() -> usize {
    read_to_string("/proc/self/maps").unwrap().lines().count()
}

#[test]
fn only_busy_connections_hold_buffers() {
    let mut pair = Pair::new(Config::new([7; 16]));
    busy_connections_give_their_pages_back(&mut pair);
    closed_connections_leave_bounded_state(&mut pair);
    idle_connections_are_small(&mut pair);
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
