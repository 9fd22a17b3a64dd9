//! Workloads for callgrind to count, with both ends in one thread: see docs/tcp.md.

#[path = "../tests/memory/pair.rs"]
mod pair;

use std::time::Duration;

use pair::Pair;
use usnet_tcp::{Config, ConnectionId};

const ROUNDS: u32 = 1000;

fn request(pair: &mut Pair, ids: [ConnectionId; 2]) {
    pair.transfer(ids, 0, &mut [0; 64]);
    pair.transfer(ids, 1, &mut [0; 163]);
}

/// Not inlined, so that callgrind can be told to count this alone.
#[inline(never)]
fn measured(round: &mut dyn FnMut(u32)) {
    (0..ROUNDS).for_each(round);
}

fn main() {
    let workload = std::env::args().nth(1).unwrap_or_default();
    let mut config = Config::new([7; 16]);
    if workload == "bulk-1500" {
        config.max_packet_len = 0;
    }
    let mut pair = Pair::new(config);
    let ids = pair.connect(0);
    match workload.as_str() {
        "request" => measured(&mut |_| request(&mut pair, ids)),
        "requests-100" | "requests-10k" => {
            let count = if workload == "requests-100" {
                100
            } else {
                10_000
            };
            let all: Vec<_> = (1..=count).map(|number| pair.connect(number)).collect();
            (all.iter().cycle().take(3 * all.len())).for_each(|&ids| request(&mut pair, ids));
            measured(&mut |round| request(&mut pair, all[(round % count) as usize]));
        }
        "request-among-idle" => {
            for number in 1..=10_000 {
                pair.connect(number);
            }
            pair.rest(Duration::from_secs(2));
            measured(&mut |_| request(&mut pair, ids));
        }
        "connect" => measured(&mut |round| {
            let ids = pair.connect(1 + round % 64);
            request(&mut pair, ids);
            pair.close(ids);
        }),
        "bulk" | "bulk-1500" => {
            let mut data = vec![0; 64_240];
            measured(&mut |_| {
                pair.transfer(ids, 0, &mut data);
                pair.rest(Duration::from_millis(1));
            });
        }
        _ => {
            println!("workloads: request[-among-idle], requests-{{100,10k}}, connect, bulk[-1500]")
        }
    }
}
