//! Seeded transfers with loss, reordering and full rings on both legs.

use super::*;

/// `USNET_SHIELD_SEEDS` asks for more.
#[test]
fn every_byte_and_every_end_of_stream_arrives() {
    let seeds = std::env::var("USNET_SHIELD_SEEDS").map_or(150, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let outcome = std::panic::catch_unwind(|| simulate(seed));
        assert!(outcome.is_ok(), "seed {seed}");
    }
}

fn simulate(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let limits = settings(|it| {
        it.memory_limit = [200_000, 1 << 30][random.usize(..2)];
        it.max_packet_len = [0, 65_000][random.usize(..2)];
        it.unproven_per_port = [0, 64, 64][random.usize(..3)];
    });
    let mut world = World::with(limits, random.bool());
    world.random = random.fork();
    // So that sequence numbers and timestamps wrap in some.
    world.now += ms(random.u64(..2) * ((1 << 32) - 1500));
    let pairs: Vec<_> = (0..random.u8(1..4))
        .map(|_| {
            let pair = world.connect(ENDS[random.usize(..2)]);
            for path in &mut world.paths {
                path.loss = [0.0, 0.01, 0.08][random.usize(..3)];
                path.reordering = [0.0, 0.2][random.usize(..2)];
                path.congestion = [0.0, 0.3][random.usize(..2)];
            }
            // A peer that came by cookie must speak first, in case its handshake's end is lost.
            if limits.unproven_per_port == 0 {
                world.paths[End::Peer as usize].loss = 0.0;
            }
            pair
        })
        .collect();
    world.paths[End::Peer as usize].loss = [0.0, 0.01, 0.08][random.usize(..3)];

    let directions = pairs.iter().flat_map(|&pair| ENDS.map(|from| (pair, from)));
    let mut flows: Vec<_> = directions
        .map(|(pair, from)| {
            let mut stream = Stream::new(pair, from, random.usize(..600_000) >> random.u32(..10));
            stream.max_write = 1 << random.u32(6..17);
            (
                pair,
                from,
                stream,
                world.now + ms(random.u64(..2) * random.u64(..3000)),
            )
        })
        .collect();
    world.run_until(secs(3600), |world| {
        flows.retain_mut(|(pair, from, stream, reads_from)| {
            stream.write(world);
            if stream.written == stream.len && !world.stack(*from).is_write_closed(pair.at(*from)) {
                world
                    .stack(*from)
                    .shutdown(pair.at(*from), Shutdown::Write)
                    .unwrap();
            }
            let to = from.other();
            let has_all = world.now >= *reads_from && stream.read(world);
            match has_all.then(|| world.stack(to).read(pair.at(to), &mut [0])) {
                None | Some(Err(Error::WouldBlock)) => true,
                Some(end) => {
                    assert_eq!(end, Ok(0));
                    false
                }
            }
        });
        flows.is_empty()
    });
    world.run_until(secs(300), |world| world.proxy.connections() == 0);
    world.run_for(secs(2));
    assert_eq!(world.proxy.memory_used(), 0);
    assert_eq!(world.proxy.wire_counters().panics, 0);
}
