//! Sequences of calls on both ends of a connection, through every way that it can end.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use usnet_hw_tests::*;
use usnet_sockets::userspace;

use crate::oracle::{Log, linux_pair};

#[derive(Clone, Copy, Debug)]
enum Call {
    Write(usize),
    Read(usize),
    Peek,
    Shutdown(Shutdown),
    TakeError,
    PeerAddr,
    Drop,
    Reset,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Tested(Call),
    Peer(Call),
}

trait Stream: Read + Write + Send + Sized {
    fn prepare(&self, nonblocking: bool);
    /// The calls that are not in `Read` or `Write`.
    fn call(&self, call: Call) -> io::Result<String>;
    fn linger_zero(&self);
}

macro_rules! stream {
    ($type:ty, $options:expr) => {
        impl Stream for $type {
            fn prepare(&self, nonblocking: bool) {
                self.set_nodelay(true).unwrap();
                self.set_nonblocking(nonblocking).unwrap();
                self.set_read_timeout(Some(PATIENCE)).unwrap();
            }

            fn call(&self, call: Call) -> io::Result<String> {
                Ok(match call {
                    Call::Peek => self.peek(&mut [0; 100])?.to_string(),
                    Call::Shutdown(how) => format!("{:?}", self.shutdown(how)?),
                    Call::TakeError => format!("{:?}", self.take_error()?.map(|e| e.kind())),
                    _ => self.peer_addr()?.ip().to_string(),
                })
            }

            fn linger_zero(&self) {
                $options(self).set_linger(Some(Duration::ZERO)).unwrap();
            }
        }
    };
}

stream!(std::net::TcpStream, socket2::SockRef::from);
stream!(userspace::TcpStream, std::convert::identity);

pub(crate) fn reset(stream: std::net::TcpStream) {
    stream.linger_zero();
}

fn apply(end: &mut Option<impl Stream>, call: Call) -> io::Result<String> {
    let Some(stream) = end else {
        return Ok("gone".into());
    };
    match call {
        Call::Write(len) => return Ok(stream.write(&vec![7; len])?.to_string()),
        Call::Read(len) => return Ok(stream.read(&mut vec![0; len])?.to_string()),
        Call::Drop => {}
        Call::Reset => stream.linger_zero(),
        _ => return stream.call(call),
    }
    *end = None;
    Ok("dropped".into())
}

/// Runs each script on a new pair. Round trips on one more pair let every step take full effect,
/// since packets between two hosts stay in order.
fn play<S: Stream>(
    scripts: &[Vec<Step>],
    mut connect: impl FnMut(usize) -> (S, std::net::TcpStream),
) -> Vec<Log> {
    let (mut near, mut far) = connect(0);
    near.prepare(false);
    far.prepare(false);
    let mut settle = || {
        for _ in 0..3 {
            near.write_all(&[0])
                .and_then(|()| far.read_exact(&mut [0]))
                .unwrap();
            far.write_all(&[0])
                .and_then(|()| near.read_exact(&mut [0]))
                .unwrap();
        }
    };
    let logs = scripts.iter().enumerate().map(|(number, script)| {
        let (tested, peer) = connect(number);
        tested.prepare(true);
        peer.prepare(true);
        let (mut tested, mut peer, mut log) = (Some(tested), Some(peer), Log::default());
        for &step in script {
            let (Step::Tested(call) | Step::Peer(call)) = step;
            match step {
                Step::Tested(_) => log.add(step, apply(&mut tested, call)),
                Step::Peer(_) => log.add(step, apply(&mut peer, call)),
            }
            if matches!(
                call,
                Call::Write(_) | Call::Shutdown(_) | Call::Drop | Call::Reset
            ) {
                settle();
            }
        }
        log
    });
    logs.collect()
}

/// Connections of both families, opened by either end in turn.
macro_rules! play_on {
    ($($library:ident)::+, $scripts:expr, $peer:expr) => {{
        use $($library)::+::{TcpListener, TcpStream};
        let near = TcpListener::bind("[::]:7000").unwrap();
        let far = $peer.run(|| std::net::TcpListener::bind("[::]:7000")).unwrap();
        play($scripts, |number| {
            let at = |v4, v6| match number & 2 {
                0 => SocketAddr::from((v4, 7000)),
                _ => SocketAddr::from((v6, 7000)),
            };
            if number & 1 == 0 {
                let theirs = $peer.connect(at(SERVER_V4, SERVER_V6));
                (near.accept().unwrap().0, theirs)
            } else {
                let ours = TcpStream::connect(at(CLIENT_V4, CLIENT_V6)).unwrap();
                (ours, far.accept().unwrap().0)
            }
        })
    }};
}

fn compare(scripts: &[Vec<Step>]) {
    // Linux hands packets between namespaces to the sending core's queue, so only one core keeps order.
    let mut core = rustix::thread::CpuSet::new();
    core.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &core).unwrap();
    let (net, (server, peer)) = (Network::tap().start(), linux_pair());
    let linux = server.run(|| play_on!(std::net, scripts, peer));
    let ours = play_on!(userspace, scripts, net.client);
    let pairs = ours.iter().zip(&linux);
    let differences: Vec<_> = pairs
        .filter_map(|(ours, linux)| ours.difference(linux))
        .collect();
    let shown = differences[..differences.len().min(8)].join("\n\n");
    assert!(
        differences.is_empty(),
        "{} scripts differ\n\n{shown}",
        differences.len()
    );
}

const ENDINGS: [Call; 5] = [
    Call::Shutdown(Shutdown::Read),
    Call::Shutdown(Shutdown::Write),
    Call::Shutdown(Shutdown::Both),
    Call::Drop,
    Call::Reset,
];

#[test]
fn every_pair_of_endings_with_and_without_unread_data() {
    use Step::{Peer, Tested};
    let endings = || ENDINGS.map(Tested).into_iter().chain(ENDINGS.map(Peer));
    let unread = [
        Tested(Call::Peek),
        Tested(Call::Write(5)),
        Peer(Call::Write(5)),
    ];
    let (read, write) = (Call::Read(100), Call::Write(1));
    let probes = [
        Call::PeerAddr,
        read,
        read,
        write,
        write,
        read,
        Call::TakeError,
        ENDINGS[2],
    ];
    let mut scripts = Vec::new();
    for before in unread {
        for first in endings() {
            for second in endings() {
                let probes = probes
                    .into_iter()
                    .flat_map(|call| [Tested(call), Peer(call)]);
                scripts.push([before, first, second].into_iter().chain(probes).collect());
            }
        }
    }
    isolated(|| compare(&scripts));
}

/// `USNET_TEST_SEED` picks other sequences.
#[test]
fn random_sequences() {
    let seed = std::env::var("USNET_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let mut step = || {
        let call = match random.u8(..20) {
            0..5 => Call::Write(random.usize(1..1200)),
            5..11 => Call::Read(random.usize(1..3000)),
            11 | 12 => Call::Peek,
            13 | 14 => Call::TakeError,
            15 | 16 => Call::PeerAddr,
            _ => ENDINGS[random.usize(..ENDINGS.len())],
        };
        if random.bool() {
            Step::Tested(call)
        } else {
            Step::Peer(call)
        }
    };
    let scripts: Vec<_> = (0..300)
        .map(|_| (0..20).map(|_| step()).collect())
        .collect();
    isolated(|| compare(&scripts));
}
