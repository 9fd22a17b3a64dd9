//! The shipped driver among threads that loom interleaves, around a model of the engine and epoll.
//!
//! Each test ends only if every waiter gets what it waits for. No sleep here has a timeout of its
//! own, so a lost wake-up or a timer that nobody watches is a deadlock, which loom reports.

#[expect(dead_code, reason = "spinning is not modelled")]
#[path = "../src/runtime/driver.rs"]
mod driver;

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use driver::{Awaited, Driver, Io, Pause};
use loom::sync::{Condvar, Mutex, MutexGuard};
use loom::thread::{self, JoinHandle};

/// With more preemptions the tests take minutes. `LOOM_MAX_PREEMPTIONS` overrides this.
const PREEMPTIONS: usize = 2;
const TIMER: Duration = Duration::from_secs(1);
/// When every promise of a loop runs out.
const PROMISE: Duration = Duration::from_millis(16);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Event {
    Frame(u8),
    Room,
    Timer,
}

/// What lies outside the stack's lock: the channel, two edge-triggered epolls and the clock.
#[derive(Default)]
struct Outside {
    channel: Vec<Event>,
    armed: Option<Awaited>,
    /// The leader's epoll has an edge: a ring or an interrupt.
    bell: bool,
    background_is_deaf: bool,
    background_is_interrupted: bool,
    /// Whether a call has come since the background thread's last tick.
    has_called: bool,
    /// A thread has slept until the timer was due.
    is_late: bool,
    /// For each waiter, whether its waker has been woken.
    woken: [bool; 2],
}

#[derive(Default)]
struct Engine {
    /// Room or a timer that it waits for.
    expected: Vec<Event>,
    happened: Vec<Event>,
    waiters: Vec<(Event, Waker)>,
    woken: Vec<Waker>,
}

struct State {
    engine: Engine,
    driver: Driver,
    leaders: usize,
}

struct Stack {
    state: Mutex<State>,
    outside: Mutex<Outside>,
    /// One for each waiter, and one for the background thread.
    sleepers: [Condvar; 3],
}

struct Model<'a>(&'a Stack, &'a mut Engine);

impl Engine {
    fn complete(&mut self, event: Event) {
        self.expected.retain(|expected| *expected != event);
        self.happened.push(event);
        let waiters = self
            .waiters
            .extract_if(.., |(awaited, _)| *awaited == event);
        self.woken.extend(waiters.map(|(_, waker)| waker));
    }
}

impl Io for Model<'_> {
    fn receive(&mut self) {
        let mut outside = self.0.outside.lock().unwrap();
        for frame in outside
            .channel
            .extract_if(.., |event| *event != Event::Room)
        {
            self.1.complete(frame);
        }
    }

    fn transmit(&mut self) {
        if self.1.expected.is_empty() {
            return;
        }
        let outside = self.0.outside.lock().unwrap();
        for event in self.1.expected.clone() {
            if outside.channel.contains(&event) || (event == Event::Timer && outside.is_late) {
                self.1.complete(event);
            }
        }
    }

    fn deadline(&self) -> Duration {
        match self.1.expected.contains(&Event::Timer) {
            true => TIMER,
            false => Duration::MAX,
        }
    }

    fn awaited(&self) -> Awaited {
        match self.1.expected.contains(&Event::Room) {
            true => Awaited::FramesOrRoom,
            false => Awaited::Frames,
        }
    }

    fn arm(&mut self) -> bool {
        let wait = self.awaited();
        let mut outside = self.0.outside.lock().unwrap();
        let has_work = outside.channel.iter().any(|event| rings(wait, *event));
        outside.armed = (!has_work).then_some(wait);
        !has_work
    }

    fn disarm(&mut self) {
        self.0.outside.lock().unwrap().armed = None;
    }

    fn take_ring(&mut self) {
        self.0.outside.lock().unwrap().bell = false;
    }

    fn set_background_listens(&mut self, listens: bool) {
        (self.0).change(|outside| outside.background_is_deaf = !listens);
    }

    fn wake_leader(&mut self) {
        self.0.change(|outside| outside.bell = true);
    }

    fn wake_background(&mut self) {
        (self.0).change(|outside| outside.background_is_interrupted = true);
    }
}

fn rings(armed: Awaited, event: Event) -> bool {
    event != Event::Room || armed == Awaited::FramesOrRoom
}

struct Waiter(Arc<Stack>, usize);

impl Wake for Waiter {
    fn wake(self: Arc<Self>) {
        self.0.change(|outside| outside.woken[self.1] = true);
    }
}

impl Stack {
    fn change(&self, change: impl FnOnce(&mut Outside)) {
        let mut outside = self.outside.lock().unwrap();
        change(&mut outside);
        self.sleepers.iter().for_each(Condvar::notify_all);
    }

    /// Sleeps until `is_woken`. A sleep that ends with the timer lets that time pass at once.
    fn sleep(
        &self,
        sleeper: usize,
        until: Duration,
        is_woken: impl Fn(&Outside) -> bool,
    ) -> MutexGuard<'_, Outside> {
        let mut outside = self.outside.lock().unwrap();
        while until == Duration::MAX && !is_woken(&outside) {
            outside = self.sleepers[sleeper].wait(outside).unwrap();
        }
        outside.is_late |= until == TIMER && !is_woken(&outside);
        outside
    }

    fn unlock(mut state: MutexGuard<'_, State>) {
        let woken = std::mem::take(&mut state.engine.woken);
        drop(state);
        woken.into_iter().for_each(Waker::wake);
    }

    /// The switch's part.
    fn deliver(&self, event: Event) {
        self.change(|outside| {
            outside.channel.push(event);
            outside.bell |= outside.armed.take_if(|wait| rings(*wait, event)).is_some();
        });
    }

    /// The end of every call that is not batched.
    fn finish(&self, mut guard: MutexGuard<'_, State>) {
        let State { engine, driver, .. } = &mut *guard;
        self.outside.lock().unwrap().has_called = true;
        Model(self, engine).receive();
        Model(self, engine).transmit();
        driver.ensure_attended(Model(self, engine));
        Self::unlock(guard);
    }

    fn register(&self, state: &mut State, event: Event, waker: &Waker) {
        if !matches!(event, Event::Frame(_)) {
            state.engine.expected.push(event);
        }
        state.engine.waiters.push((event, waker.clone()));
    }

    /// One sleep of a thread or event loop, as the leader if it can be.
    fn wait<'a>(
        &'a self,
        mut guard: MutexGuard<'a, State>,
        index: usize,
        waker: &Waker,
    ) -> MutexGuard<'a, State> {
        let State {
            engine,
            driver,
            leaders,
        } = &mut *guard;
        let Some(lead) = driver.try_lead(Model(self, engine)) else {
            driver.follow(waker, Model(self, engine));
            Self::unlock(guard);
            (self.sleep(index, Duration::MAX, |it| it.woken[index])).woken[index] = false;
            guard = self.state.lock().unwrap();
            guard.driver.stop_following();
            return guard;
        };
        *leaders += 1;
        assert_eq!(*leaders, 1, "two threads lead");
        let until = Model(self, engine).deadline();
        let may_sleep = driver.fall_asleep(&lead, until, Model(self, engine));
        Self::unlock(guard);
        if may_sleep {
            let mut outside = self.sleep(index, until, |it| it.bell || it.woken[index]);
            outside.bell = false;
            outside.woken[index] = false;
        }
        guard = self.state.lock().unwrap();
        let State {
            engine,
            driver,
            leaders,
        } = &mut *guard;
        driver.wake_up(&lead, Model(self, engine));
        driver.resign(lead);
        *leaders -= 1;
        guard
    }

    fn blocking_call(self: &Arc<Self>, index: usize, event: Event) {
        let waker = Waker::from(Arc::new(Waiter(self.clone(), index)));
        let mut guard = self.state.lock().unwrap();
        self.register(&mut guard, event, &waker);
        loop {
            Model(self, &mut guard.engine).receive();
            Model(self, &mut guard.engine).transmit();
            if guard.engine.happened.contains(&event) {
                break;
            }
            guard = self.wait(guard, index, &waker);
        }
        let State { engine, driver, .. } = &mut *guard;
        driver.stop_waiting(&mut engine.woken);
        self.finish(guard);
    }

    /// A task that waits outside any call, perhaps in the batch of a loop that then stalls.
    fn task(self: &Arc<Self>, index: usize, event: Event) {
        let waker = Waker::from(Arc::new(Waiter(self.clone(), index)));
        let mut guard = self.state.lock().unwrap();
        if guard.engine.happened.contains(&event) {
            return;
        }
        guard.driver.add_task();
        self.register(&mut guard, event, &waker);
        match guard.driver.is_batching() && !guard.driver.fill_batch() {
            true => Self::unlock(guard),
            false => self.finish(guard),
        }
        drop(self.sleep(index, Duration::MAX, |it| it.woken[index]));
    }

    /// A turn in `dense` traffic, or else one with a promise to hear the doorbell.
    fn turn(&self, dense: bool) {
        let mut guard = self.state.lock().unwrap();
        let State { engine, driver, .. } = &mut *guard;
        driver.begin_turn((!dense).then_some(PROMISE), dense, Model(self, engine));
        self.finish(guard);
    }

    /// A loop that sleeps as mio's does.
    fn event_loop(self: &Arc<Self>, index: usize, event: Event, dense: bool) {
        let waker = Waker::from(Arc::new(Waiter(self.clone(), index)));
        self.register(&mut self.state.lock().unwrap(), event, &waker);
        loop {
            self.turn(dense);
            let mut guard = self.state.lock().unwrap();
            if guard.engine.happened.contains(&event) {
                return;
            }
            let State { engine, driver, .. } = &mut *guard;
            driver.end_turns(Model(self, engine));
            guard = self.wait(guard, index, &waker);
            let State { engine, driver, .. } = &mut *guard;
            driver.stop_waiting(&mut engine.woken);
            Self::unlock(guard);
        }
    }

    fn run_background(&self) {
        let mut pause = Pause::Until(Duration::MAX);
        loop {
            let rang = |it: &Outside| it.bell && !it.background_is_deaf;
            let until = match pause {
                Pause::Tick => Duration::ZERO,
                Pause::Until(until) => until,
            };
            let mut outside = self.sleep(2, until, |it| it.background_is_interrupted || rang(it));
            let rang = rang(&outside);
            let now = match rang || outside.background_is_interrupted {
                true => Duration::ZERO,
                false => until,
            };
            let calls_continue = std::mem::take(&mut outside.has_called);
            outside.background_is_interrupted = false;
            drop(outside);
            let mut guard = self.state.lock().unwrap();
            let State { engine, driver, .. } = &mut *guard;
            match driver.stand_in(now, rang, calls_continue, Model(self, engine)) {
                Some(next) => pause = next,
                None => return,
            }
            Self::unlock(guard);
        }
    }
}

type Party = fn(&Arc<Stack>);

/// Runs `parties` on a thread each, while the switch delivers `events`.
fn check(has_background: bool, parties: &'static [Party], events: &'static [Event]) {
    check_with(PREEMPTIONS, has_background, parties, events);
}

fn check_with(
    preemptions: usize,
    has_background: bool,
    parties: &'static [Party],
    events: &'static [Event],
) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = model.preemption_bound.or(Some(preemptions));
    model.check(move || {
        let stack = Arc::new(Stack {
            state: Mutex::new(State {
                engine: Engine::default(),
                driver: Driver::new(has_background),
                leaders: 0,
            }),
            outside: Mutex::default(),
            sleepers: Default::default(),
        });
        let spawn = |party: Party| -> JoinHandle<()> {
            let stack = stack.clone();
            thread::spawn(move || party(&stack))
        };
        let background = has_background.then(|| spawn(|stack| stack.run_background()));
        let threads: Vec<_> = parties.iter().copied().map(spawn).collect();
        events.iter().for_each(|event| stack.deliver(*event));
        threads.into_iter().for_each(|it| it.join().unwrap());

        let mut guard = stack.state.lock().unwrap();
        let State { engine, driver, .. } = &mut *guard;
        driver.stop_background(Model(&stack, engine));
        // Wakers refer to the stack, which would never be freed.
        *engine = Engine::default();
        *driver = Driver::new(false);
        drop(guard);
        background.into_iter().for_each(|it| it.join().unwrap());
    });
}

const FIRST: Event = Event::Frame(0);
const SECOND: Event = Event::Frame(1);
const TWO_READERS: &[Party] = &[
    |stack| stack.blocking_call(0, FIRST),
    |stack| stack.blocking_call(1, SECOND),
];

#[test]
fn the_background_thread_stands_in_when_the_leader_leaves() {
    check(true, TWO_READERS, &[FIRST, SECOND]);
}

#[test]
fn without_that_thread_a_follower_takes_the_lead() {
    check(false, TWO_READERS, &[FIRST, SECOND]);
}

#[test]
fn a_sleeping_leader_hears_of_a_new_timer_and_a_want_of_room() {
    fn read(stack: &Arc<Stack>) {
        stack.blocking_call(0, FIRST);
    }
    fn write(stack: &Arc<Stack>) {
        stack.blocking_call(1, Event::Room);
        stack.blocking_call(1, Event::Timer);
        stack.deliver(FIRST);
    }
    check(false, &[read, write], &[Event::Room]);
}

#[test]
fn a_task_gets_its_frame_its_room_and_its_timer() {
    check(true, &[|stack| stack.task(0, FIRST)], &[FIRST]);
    check(true, &[|stack| stack.task(0, Event::Room)], &[Event::Room]);
    check(true, &[|stack| stack.task(0, Event::Timer)], &[]);
}

#[test]
fn a_loop_that_stalls_in_a_batch_is_replaced() {
    fn stall(stack: &Arc<Stack>) {
        stack.turn(true);
        stack.task(1, Event::Timer);
    }
    fn stall_beside_a_leader(stack: &Arc<Stack>) {
        let reader = stack.clone();
        let reader = thread::spawn(move || reader.blocking_call(0, FIRST));
        // The leader falls asleep first, which spares loom most of the orders.
        drop(stack.sleep(1, Duration::MAX, |it| it.background_is_deaf));
        stall(stack);
        stack.deliver(FIRST);
        reader.join().unwrap();
    }
    check(true, &[stall], &[]);
    check_with(1, true, &[stall_beside_a_leader], &[]);
}

#[test]
fn a_sleeping_loop_and_a_blocked_thread_share_a_stack() {
    const PARTIES: &[Party] = &[
        |stack| stack.event_loop(0, FIRST, true),
        |stack| stack.blocking_call(1, SECOND),
    ];
    check(true, PARTIES, &[FIRST, SECOND]);
}

#[test]
fn so_they_do_while_traffic_is_sparse() {
    const PARTIES: &[Party] = &[
        |stack| stack.event_loop(0, FIRST, false),
        |stack| stack.blocking_call(1, SECOND),
    ];
    check_with(1, true, PARTIES, &[FIRST, SECOND]);
}

#[test]
fn a_loop_that_breaks_its_promise_is_replaced() {
    fn stall(stack: &Arc<Stack>, event: Event) {
        stack.turn(false);
        stack.task(0, event);
    }
    check(true, &[|stack| stall(stack, FIRST)], &[FIRST]);
    check(true, &[|stack| stall(stack, Event::Timer)], &[]);
}

#[test]
fn a_task_without_a_loop_does_not_depend_on_anothers_promise() {
    check(
        false,
        &[|stack| {
            let mut guard = stack.state.lock().unwrap();
            guard.driver = Driver::new(true);
            let State { engine, driver, .. } = &mut *guard;
            driver.add_deaf_task();
            driver.begin_turn(Some(PROMISE), false, Model(stack, engine));
            driver.ensure_attended(Model(stack, engine));
            assert!(!stack.outside.lock().unwrap().background_is_deaf);
        }],
        &[],
    );
}

#[test]
fn a_loop_that_rests_asks_again_for_a_ring_that_it_has_ignored() {
    check(
        false,
        &[|stack| {
            stack.state.lock().unwrap().driver = Driver::new(true);
            stack.turn(false);
            // The switch rings late, for a frame that the turn has taken.
            stack.change(|outside| outside.armed = None);
            let mut guard = stack.state.lock().unwrap();
            let State { engine, driver, .. } = &mut *guard;
            driver.end_turns(Model(stack, engine));
            stack.finish(guard);
            assert!(stack.outside.lock().unwrap().armed.is_some());
        }],
        &[],
    );
}
