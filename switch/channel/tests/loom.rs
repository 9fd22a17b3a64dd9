//! The ring and its wake-up protocol under every interleaving, with loom's atomics swapped in.

#[expect(dead_code, reason = "prefetching and counting are not modelled")]
#[path = "../src/ring.rs"]
mod ring;

mod sync {
    pub(crate) use loom::sync::atomic::{AtomicU64, fence};
}

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;
use ring::{Consumer, Flag, Producer, Ring};
use sync::AtomicU64;

const RING: Ring = Ring {
    produced: 0,
    consumed: 1,
    slots: 3,
    size: 2,
};
const ASLEEP: Flag = Flag::at(2);

fn words() -> Arc<[AtomicU64]> {
    (0..9).map(|_| AtomicU64::new(0)).collect()
}

/// A consumer that goes to sleep with an entry unseen is always rung for.
#[test]
fn no_wake_up_is_lost() {
    loom::model(|| {
        let words = words();
        let shared = Arc::clone(&words);
        let producer = thread::spawn(move || {
            let mut producer = Producer::new(RING);
            let mut rang = false;
            for entry in [1, 2] {
                producer.push(&shared, entry);
                rang |= producer.publish(&shared) && ASLEEP.claim(&shared, 1);
            }
            rang
        });
        let mut consumer = Consumer::new(RING);
        let mut seen = 0;
        loop {
            while consumer.pop(&words).unwrap().is_some() {
                seen += 1;
            }
            ASLEEP.raise(&words, 1);
            if !consumer.has(&words, 1).unwrap() {
                break;
            }
            ASLEEP.lower(&words);
        }
        let rang = producer.join().unwrap();
        let still_armed = ASLEEP.claim(&words, 1);
        assert!(
            seen == 2 || (rang && !still_armed),
            "asleep after {seen} entries"
        );
    });
}

/// Two workers with a ring each and one flag: a consumer that sleeps through an entry is rung for,
/// and only once.
#[test]
fn one_flag_serves_several_rings() {
    const RINGS: [Ring; 2] = [
        RING,
        Ring {
            produced: 5,
            consumed: 6,
            slots: 7,
            size: 2,
        },
    ];
    loom::model(|| {
        let words = words();
        let workers = RINGS.map(|ring| {
            let shared = Arc::clone(&words);
            thread::spawn(move || {
                let mut producer = Producer::new(ring);
                producer.push(&shared, 1);
                producer.publish(&shared) && ASLEEP.claim(&shared, 1)
            })
        });
        ASLEEP.raise(&words, 1);
        let seen = RINGS.map(|ring| Consumer::new(ring).has(&words, 1).unwrap());
        let rings: u8 = workers
            .map(|worker| u8::from(worker.join().unwrap()))
            .iter()
            .sum();
        assert!(rings <= 1);
        assert!(seen == [true; 2] || rings == 1, "asleep after {seen:?}");
    });
}

/// Entries arrive in order across a wrap, each after the page that it names was written.
#[test]
fn entries_and_their_pages_arrive_whole() {
    loom::model(|| {
        let words = words();
        // Loom reports an access to a cell that is not ordered after the last write.
        let pages: Arc<[UnsafeCell<()>; 3]> = Arc::default();
        let (shared, written) = (Arc::clone(&words), Arc::clone(&pages));
        let producer = thread::spawn(move || {
            let mut producer = Producer::new(RING);
            for (entry, page) in (0..).zip(written.iter()) {
                while !producer.has_room(&shared, 1).unwrap() {
                    thread::yield_now();
                }
                page.with_mut(|_| ());
                producer.push(&shared, entry);
                producer.publish(&shared);
            }
        });
        let mut consumer = Consumer::new(RING);
        for (entry, page) in (0..).zip(pages.iter()) {
            while !consumer.has(&words, 1).unwrap() {
                thread::yield_now();
            }
            assert_eq!(consumer.pop(&words), Ok(Some(entry)));
            page.with(|_| ());
            consumer.release(&words);
        }
        producer.join().unwrap();
    });
}
