//! Transfers over simulated paths. A failure names its seed.

use std::time::Duration;

use super::network::{Outcome, Scenario};
use super::{config, ms, secs};
use crate::Ecn;

fn random_scenario(seed: u64) -> Scenario {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut config = config();
    config.receive_buffer = 1 << random.u32(12..=22);
    config.send_buffer = 1 << random.u32(12..=22);
    config.max_packet_len = [0, 9000, u16::MAX][random.usize(..3)];
    config.timestamps = random.bool();
    config.ecn = [Ecn::Off, Ecn::Request][random.usize(..2)];
    config.memory_limit = [20_000, 300_000, 1 << 30, 1 << 30][random.usize(..4)];
    let mut chance = |most: f64| random.f64() * most * f64::from(random.u8(..2));
    let [loss, duplication, reordering, stall, marking] =
        [0.1, 0.1, 0.3, 0.1, 0.2].map(&mut chance);
    let large_frames = random.u8(..4) == 0;
    Scenario {
        seed,
        config,
        ipv6: random.bool(),
        connections: random.u16(1..=4),
        lengths: [(); 2].map(|()| random.usize(..400_000) >> (2 * random.u32(..4).pow(2))),
        max_write: [300, 5000, 65_000][random.usize(..3)],
        stall,
        loss,
        duplication,
        reordering,
        delay: Duration::from_micros(10 << random.u32(..14)),
        packet_time: Duration::from_micros(1 << random.u32(..10)),
        ring: 1 << random.u32(..9),
        large_frames,
        strips_sack: random.u8(..5) == 0,
        path_mtu: match !large_frames && random.u8(..6) == 0 {
            true => random.usize(1280..1500),
            false => usize::MAX,
        },
        sends_icmp: random.bool(),
        marking,
        outage: None,
    }
}

/// `USNET_TCP_SEEDS` asks for a longer run.
#[test]
fn every_byte_arrives_and_nothing_hangs() {
    let seeds = std::env::var("USNET_TCP_SEEDS").map_or(400, |count| count.parse().unwrap());
    for seed in 0..seeds {
        random_scenario(seed).run();
    }
}

#[test]
fn a_clean_path_sees_no_retransmission() {
    for delay in [Duration::from_micros(20), ms(10)] {
        let scenario = Scenario {
            delay,
            lengths: [4 << 20; 2],
            ..Scenario::default()
        };
        assert_eq!(scenario.run().counters.retransmissions, 0);
    }
}

#[test]
fn loss_on_a_lan_rarely_needs_a_timeout() {
    let scenario = Scenario {
        loss: 0.01,
        lengths: [20 << 20, 0],
        ..Scenario::default()
    };
    let outcome = scenario.run();
    assert_eq!(outcome.counters.timeouts, 0);
    assert!(outcome.duration < ms(250), "{:?}", outcome.duration);
}

/// 40 MiB over a round trip of 20 ms that loses one packet in 1,000.
fn lossy_wan() -> Scenario {
    Scenario {
        loss: 0.001,
        delay: ms(10),
        lengths: [40 << 20, 0],
        ..Scenario::default()
    }
}

#[test]
fn loss_on_a_wan_costs_no_more_than_it_costs_reno() {
    // Mathis: a window of sqrt(1.5 / loss) segments in each round trip.
    let reno = ms(20).mul_f64(f64::from(40 << 20) / 1460.0 / (1.5 / 0.001_f64).sqrt());
    let duration = lossy_wan().run().duration;
    assert!(duration < reno.mul_f64(1.1), "{duration:?}");
    assert!(duration > reno / 3, "loss must slow it: {duration:?}");
}

#[test]
fn a_slow_stream_goes_in_a_few_bursts_for_each_round_trip() {
    let Outcome {
        duration, bursts, ..
    } = lossy_wan().run();
    let per_round_trip = f64::from(bursts) / duration.div_duration_f64(ms(20));
    assert!((3.0..12.0).contains(&per_round_trip), "{per_round_trip}");
}

#[test]
fn a_long_clean_path_opens_its_windows() {
    let scenario = Scenario {
        delay: ms(25),
        lengths: [20 << 20, 0],
        ..Scenario::default()
    };
    // The initial receive window would take 8 s.
    let duration = scenario.run().duration;
    assert!(duration < ms(1200), "{duration:?}");
}

#[test]
fn reordering_is_not_mistaken_for_loss_for_long() {
    for (delay, timestamps) in [(ms(5), true), (ms(5), false), (ms(1) / 5, true)] {
        let run = |reordering| {
            let mut scenario = Scenario {
                reordering,
                delay,
                lengths: [10 << 20, 0],
                ..Scenario::default()
            };
            scenario.config.timestamps = timestamps;
            scenario.run().duration
        };
        let clean = run(0.0);
        for reordering in [0.02, 0.3] {
            let reordered = run(reordering);
            assert!(reordered < 2 * clean, "{reordered:?} against {clean:?}");
        }
    }
}

#[test]
fn marks_slow_a_sender_without_any_retransmission() {
    let run = |marking| {
        let mut scenario = Scenario {
            marking,
            delay: ms(5),
            lengths: [4 << 20, 0],
            ..Scenario::default()
        };
        scenario.config.ecn = Ecn::Request;
        scenario.run()
    };
    let (clean, marked) = (run(0.0), run(0.01));
    assert!(marked.duration > 3 * clean.duration);
    assert_eq!(marked.counters.retransmissions, 0);
}

#[test]
fn larger_buffers_are_not_slower_on_a_small_ring() {
    let run = |size| {
        let mut scenario = Scenario::default();
        (scenario.config.receive_buffer, scenario.config.send_buffer) = (size, size);
        (scenario.config.max_packet_len, scenario.lengths) = (0, [16 << 20, 0]);
        let outcome = scenario.run();
        assert_eq!(outcome.counters.retransmissions, 0);
        outcome.duration
    };
    assert!(run(4 << 20).mul_f64(0.8) <= run(256 << 10));
}

#[test]
fn an_upload_crosses_a_narrow_hop() {
    for ipv6 in [false, true] {
        for (sends_icmp, limit) in [(true, ms(10)), (false, secs(1))] {
            let scenario = Scenario {
                ipv6,
                path_mtu: 1280,
                sends_icmp,
                ..Scenario::default()
            };
            let duration = scenario.run().duration;
            assert!(duration < limit, "{duration:?}");
        }
    }
}

#[test]
fn an_upload_crosses_a_black_hole_narrower_than_any_tunnel() {
    let scenario = Scenario {
        path_mtu: 576,
        ..Scenario::default()
    };
    assert!(scenario.run().duration < secs(5));
}
