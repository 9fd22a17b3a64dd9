//! Channels with a ring set for each worker.

use super::*;

fn channel_with(ring_sets: usize, home: usize) -> (Channel, Vec<SwitchEnd>, ServiceEnd) {
    let shape = Shape::new(MIN_PAGES, ring_sets, home).unwrap();
    let (mut channel, descriptors) = Channel::new(shape).unwrap();
    assert!(!channel.awaits_start());
    let service = ServiceEnd::open_shaped(shape, descriptors).unwrap();
    assert!(channel.awaits_start() && channel.is_sealed());
    let ends = channel.start().unwrap();
    assert!(!channel.awaits_start() && channel.start().unwrap().is_empty());
    (channel, ends, service)
}

fn deliver(end: &mut SwitchEnd, frame: &[u8]) -> bool {
    let delivered = end.outlet.deliver(frame, Offload::NONE).is_ok();
    end.outlet.flush();
    delivered
}

#[test]
fn frames_from_workers_on_their_own_threads_arrive_whole_and_in_each_ones_order() {
    const FRAMES: u64 = 300;
    let frame = |set: usize, number: u64| {
        let mut frame = random_frame(&mut Rng::with_seed(number));
        frame[0] = set.try_into().unwrap();
        frame
    };
    for ring_sets in [1, 2, 3, 4, 7] {
        let (_channel, ends, mut service) = channel_with(ring_sets, 0);
        let mut next = vec![0; ring_sets];
        std::thread::scope(|scope| {
            for (set, mut end) in ends.into_iter().enumerate() {
                scope.spawn(move || {
                    for frame in (0..FRAMES).map(|number| frame(set, number)) {
                        while !deliver(&mut end, &frame) {
                            std::thread::yield_now();
                        }
                    }
                });
            }
            let mut is_intact = true;
            while next.iter().any(|&number| number < FRAMES) {
                let Some((buffer, _)) = service.receive() else {
                    service.flush();
                    std::thread::yield_now();
                    continue;
                };
                let bytes = service.pool().bytes(&buffer);
                let set = usize::from(bytes[0]);
                is_intact &= bytes == frame(set, next[set]);
                next[set] += 1;
                service.recycle(buffer);
            }
            assert!(is_intact);
        });
    }
}

#[test]
fn busy_ring_sets_take_turns() {
    let (_channel, mut ends, mut service) = channel_with(4, 0);
    let mut counts = [0; 4];
    for _ in 0..4 * 128 * 5 {
        for (number, end) in (0..).zip(&mut ends) {
            while deliver(end, &[number]) {}
        }
        let (buffer, _) = service.receive().unwrap();
        counts[usize::from(service.pool().bytes(&buffer)[0])] += 1;
        service.recycle(buffer);
        service.flush();
    }
    assert_eq!(counts, [128 * 5; 4]);
}

#[test]
fn a_service_that_holds_one_ring_sets_pages_still_receives_on_it() {
    let (_channel, mut ends, mut service) = channel_with(4, 0);
    for _ in 0..2 {
        let mut held = Vec::new();
        while deliver(&mut ends[2], &[0; 60]) {
            held.push(service.receive().unwrap().0);
            service.flush();
        }
        // Its share of the 1,024 pages, and all the spares.
        assert_eq!(held.len(), 128 + 256);
        held.into_iter().for_each(|buffer| service.recycle(buffer));
        service.flush();
    }
}

#[test]
fn a_service_sends_on_its_home_and_is_woken_once_by_any_ring_set() {
    let (_channel, mut ends, mut service) = channel_with(3, 1);
    let at_switch: Vec<_> = ends.iter().map(|end| Watcher::new(&end.inlet)).collect();
    assert!(ends.iter_mut().all(|end| end.inlet.arm()));
    send(&mut service, b"home", Offload::NONE);
    for (set, end) in ends.iter_mut().enumerate() {
        assert_eq!(at_switch[set].rang(), set == 1);
        assert_eq!(end.inlet.peek().unwrap().is_some(), set == 1);
    }

    let at_service = Watcher::new(&service);
    for first in 0..3 {
        assert!(service.arm(Wait::Frames));
        for set in [first, (first + 1) % 3] {
            deliver(&mut ends[set], &[0; 60]);
            assert_eq!(at_service.rang(), set == first);
        }
        for _ in 0..2 {
            assert!(!service.arm(Wait::Frames));
            let (buffer, _) = service.receive().unwrap();
            service.recycle(buffer);
        }
    }
}

#[test]
fn an_idle_channel_takes_two_pages_for_each_ring_set() {
    let shape = Shape::new(DEFAULT_PAGES, 16, 0).unwrap();
    let (mut channel, descriptors) = Channel::new(shape).unwrap();
    let mut service = ServiceEnd::open_shaped(shape, descriptors).unwrap();
    assert!(service.arm(Wait::Frames));
    let mut ends = channel.start().unwrap();
    assert!(ends.iter_mut().all(|end| end.inlet.arm()));
    let blocks = rustix::fs::fstat(channel.memory().0).unwrap().st_blocks;
    assert_eq!(blocks * 512, 16 * 2 * 4096);
}

#[test]
fn every_shape_offers_each_ring_set_the_longest_frame() {
    for ring_sets in [1, 2, 5, 16, 33, MAX_RING_SETS] {
        let (_channel, mut ends, _service) = channel_with(ring_sets, ring_sets - 1);
        assert!(ends.iter_mut().all(|end| deliver(end, &[0; MAX_FRAME_LEN])));
    }
    for (ring_sets, home) in [(0, 0), (2, 2), (MAX_RING_SETS + 1, 0), (usize::MAX, 0)] {
        assert!(Shape::new(MIN_PAGES, ring_sets, home).is_err());
    }
}
