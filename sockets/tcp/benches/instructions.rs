//! Workloads for callgrind to count, with both ends in one thread: see docs/tcp.md.

#[path = "../tests/memory/pair.rs"]
mod pair;

use std::time::Duration;

use pair::Pair;
use usnet_tcp::{Config, ConnectionId};

const WORKLOADS: &str =
    "request request-among-idle requests-100 requests-10k connect bulk bulk-1500";
/// 44 segments without timestamps, and 45 with.
const BULK_LEN: usize = 64_240;

fn request(pair: &mut Pair, ids: [ConnectionId; 2]) {
    pair.transfer(ids, 0, &mut [0; 64]);
    pair.transfer(ids, 1, &mut [0; 163]);
}

/// Not inlined, so that callgrind can be told to count this alone.
#[inline(never)]
fn measured(rounds: u32, round: &mut dyn FnMut(u32)) {
    (0..rounds).for_each(round);
    println!("{rounds} rounds");
}

fn requests_in_turn(pair: &mut Pair, count: u32) {
    let all: Vec<_> = (1..=count).map(|number| pair.connect(number)).collect();
    all.iter().for_each(|&ids| request(pair, ids));
    // Long enough for every connection's timer to come round.
    measured(100_000, &mut |round| {
        request(pair, all[(round % count) as usize]);
    });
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
        "request" => measured(1000, &mut |_| request(&mut pair, ids)),
        "request-among-idle" => {
            for number in 1..=10_000 {
                pair.connect(number);
            }
            pair.rest(Duration::from_secs(2));
            measured(1000, &mut |_| request(&mut pair, ids));
        }
        "requests-100" => requests_in_turn(&mut pair, 100),
        "requests-10k" => requests_in_turn(&mut pair, 10_000),
        "connect" => measured(1000, &mut |round| {
            let ids = pair.connect(1 + round % 64);
            request(&mut pair, ids);
            pair.close(ids);
        }),
        "bulk" | "bulk-1500" => {
            let mut data = vec![0; BULK_LEN];
            measured(1000, &mut |_| {
                pair.transfer(ids, 0, &mut data);
                pair.rest(Duration::from_millis(1));
            });
        }
        _ => println!("workloads: {WORKLOADS}"),
    }
}
