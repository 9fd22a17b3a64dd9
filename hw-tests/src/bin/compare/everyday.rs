//! A server that is far from busy, where the cost is in sleeping and waking.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use axum::serve::Listener;
use mio::net::TcpStream;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use usnet_hw_tests::{PATIENCE, Pattern, ready, tell};

use crate::blocking::{Linux, MESSAGE_LEN, Sockets};
use crate::event_loop::unless_blocked;
use crate::meter::{self, Effort, Sample};
use crate::site::{Job, Site};
use crate::wrk::{Tokio, on_one_thread};

const CONNECTIONS: usize = 50;
const TIMER: Token = Token(usize::MAX);

/// The processor time of all processes for each request, at `RATE` requests a second.
pub(crate) fn cost<T: Tokio, const RATE: u32>(site: &Site, effort: Effort) -> Sample {
    let job = site.job(CONNECTIONS, effort);
    let (work, [median, slow]) =
        site.run_and_ask(job, echo::<T>, ask::<RATE>, |client| client.hear());
    Sample::of(work.cpu.as_secs_f64() * 1e6 / work.count)
        .with_aside("µs median", median)
        .with_aside("µs at 99%", slow)
}

fn echo<T: Tokio>(job: Job) {
    on_one_thread(async {
        let mut listener = T::listen(job.address);
        ready();
        loop {
            let (mut stream, _) = listener.accept().await;
            tokio::spawn(async move {
                let mut buffer = [0; 1024];
                while let Ok(len @ 1..) = stream.read(&mut buffer).await
                    && stream.write_all(&buffer[..len]).await.is_ok()
                {}
            });
        }
    });
}

/// Asks at random moments, whether or not earlier requests have been answered.
fn ask<const RATE: u32>(job: Job) {
    let mut client = Client::new(job);
    let (mut events, mut due) = (Events::with_capacity(64), Instant::now());
    let measured = meter::work(job.effort, || {
        let (now, answered) = (Instant::now(), client.round_trips.len());
        if due <= now {
            // After a stall, requests that are long overdue would come as one burst.
            due = due.max(now - Duration::from_millis(1));
            while due <= now {
                client.send();
                due += Duration::from_secs_f64(-(1.0 - client.random.f64()).ln() / f64::from(RATE));
            }
            client.set_timer(due - now);
        }
        client.poll.poll(&mut events, Some(PATIENCE)).unwrap();
        let tokens = events.iter().map(|event| event.token());
        (tokens.filter(|&token| token != TIMER)).for_each(|token| client.receive(token.0));
        (client.round_trips.len() - answered) as u64
    });
    let warm_up = client.round_trips.len() - usize::try_from(measured).unwrap();
    let times = &mut client.round_trips[warm_up..];
    times.sort();
    tell(&[50, 99].map(|percent| meter::percentile(times, percent)));
}

struct Client {
    poll: Poll,
    timer: OwnedFd,
    streams: Vec<TcpStream>,
    /// The request that is under way on each stream, and when it was sent.
    requests: Vec<Option<([u8; MESSAGE_LEN], Instant)>>,
    idle: Vec<usize>,
    pattern: Pattern,
    random: fastrand::Rng,
    round_trips: Vec<Duration>,
}

impl Client {
    fn new(job: Job) -> Self {
        let poll = Poll::new().unwrap();
        let timer =
            rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::empty()).unwrap();
        let source = &mut SourceFd(&timer.as_raw_fd());
        (poll.registry().register(source, TIMER, Interest::READABLE)).unwrap();
        let connect = |index| {
            let stream = Linux::connect(job.address);
            stream.set_nonblocking(true).unwrap();
            let mut stream = TcpStream::from_std(stream);
            let registry = poll.registry();
            (registry.register(&mut stream, Token(index), Interest::READABLE)).unwrap();
            stream
        };
        Self {
            streams: (0..job.connections).map(connect).collect(),
            requests: vec![None; job.connections],
            idle: (0..job.connections).collect(),
            pattern: Pattern::new(1),
            random: fastrand::Rng::with_seed(1),
            round_trips: Vec::new(),
            poll,
            timer,
        }
    }

    fn set_timer(&self, after: Duration) {
        let time = Itimerspec {
            it_interval: Default::default(),
            it_value: after.try_into().unwrap(),
        };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time).unwrap();
    }

    /// Sends on any connection that has no request under way.
    fn send(&mut self) {
        if self.idle.is_empty() {
            return;
        }
        let index = self.idle.swap_remove(self.random.usize(..self.idle.len()));
        let mut request = [0; MESSAGE_LEN];
        self.pattern.fill(&mut request);
        self.requests[index] = Some((request, Instant::now()));
        self.streams[index].write_all(&request).unwrap();
    }

    fn receive(&mut self, index: usize) {
        let mut reply = [0; MESSAGE_LEN];
        if let Some(len) = unless_blocked(self.streams[index].read(&mut reply)) {
            let (request, sent) = self.requests[index].take().unwrap();
            assert_eq!(reply[..len], request);
            self.round_trips.push(sent.elapsed());
            self.idle.push(index);
        }
    }
}
