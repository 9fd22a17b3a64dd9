//! Sequences of calls on both ends of a connection, through every way that it can end. The tests of
//! the mio and Tokio types play them too.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use usnet_hw_tests::*;
use usnet_sockets::userspace;

use crate::oracle::{Log, linux_pair};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Call {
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
pub(crate) enum Step {
    Tested(Call),
    Peer(Call),
}

/// One end of a connection, of any library.
pub(crate) trait End {
    /// Makes a call. For `Drop` and `Reset`, does what comes before the drop.
    fn call(&mut self, call: Call) -> io::Result<String>;

    /// What an event loop has been told of the socket.
    fn flags(&mut self) -> String {
        String::new()
    }
}

/// A stream with std's methods.
pub(crate) trait Stream: End + Read + Write {
    fn prepare(&self, nonblocking: bool);
}

/// The body of [`End::call`] for a stream with std's methods, whose linger time `$options` sets.
macro_rules! call_as_std {
    ($stream:expr, $call:expr, $options:expr) => {
        Ok(match $call {
            Call::Write(len) => $stream.write(&vec![7; len])?.to_string(),
            Call::Read(len) => $stream.read(&mut vec![0; len])?.to_string(),
            Call::Peek => $stream.peek(&mut [0; 100])?.to_string(),
            Call::Shutdown(how) => format!("{:?}", $stream.shutdown(how)?),
            Call::TakeError => format!("{:?}", $stream.take_error()?.map(|error| error.kind())),
            Call::PeerAddr => $stream.peer_addr()?.ip().to_string(),
            Call::Drop => String::new(),
            Call::Reset => format!(
                "{:?}",
                $options(&*$stream).set_linger(Some(Duration::ZERO))?
            ),
        })
    };
}

macro_rules! stream {
    ($type:ty, $options:expr) => {
        impl End for $type {
            fn call(&mut self, call: Call) -> io::Result<String> {
                call_as_std!(self, call, $options)
            }
        }

        impl Stream for $type {
            fn prepare(&self, nonblocking: bool) {
                self.set_nodelay(true).unwrap();
                self.set_nonblocking(nonblocking).unwrap();
                self.set_read_timeout(Some(PATIENCE)).unwrap();
            }
        }
    };
}

stream!(std::net::TcpStream, socket2::SockRef::from);
stream!(userspace::TcpStream, std::convert::identity);

fn apply(end: &mut Option<impl End>, call: Call) -> io::Result<String> {
    let result = end.as_mut().map_or(Ok("gone".into()), |end| end.call(call));
    end.take_if(|_| matches!(call, Call::Drop | Call::Reset));
    result
}

/// Runs each script on a new pair. Round trips on one more pair let every step take full effect,
/// since packets between two hosts stay in order.
pub(crate) fn play<S: Stream, E: End>(
    scripts: &[Vec<Step>],
    mut connect: impl FnMut(usize) -> (S, std::net::TcpStream),
    convert: impl Fn(S) -> E,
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
        let (mut tested, mut peer, mut log) = (Some(convert(tested)), Some(peer), Log::default());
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
            log.add("flags", Ok(tested.as_mut().map(End::flags)));
        }
        log
    });
    logs.collect()
}

/// Connections of both families, opened by either end in turn.
macro_rules! play_on {
    ($($library:ident)::+, $scripts:expr, $peer:expr, $convert:expr) => {{
        use $($library)::+::{TcpListener, TcpStream};
        let near = TcpListener::bind("[::]:7000").unwrap();
        let far = $peer.run(|| std::net::TcpListener::bind("[::]:7000")).unwrap();
        let connect = |number: usize| {
            let at = |v4, v6| match number & 2 {
                0 => std::net::SocketAddr::from((v4, 7000)),
                _ => std::net::SocketAddr::from((v6, 7000)),
            };
            if number & 1 == 0 {
                let theirs = $peer.connect(at(SERVER_V4, SERVER_V6));
                (near.accept().unwrap().0, theirs)
            } else {
                let ours = TcpStream::connect(at(CLIENT_V4, CLIENT_V6)).unwrap();
                (ours, far.accept().unwrap().0)
            }
        };
        $crate::script::play($scripts, connect, $convert)
    }};
}

/// Compares what `on_linux` and `on_usnet` log, each of which is given its peer.
pub(crate) fn compare(
    start: impl FnOnce() -> Network,
    on_linux: impl FnOnce(&Host) -> Vec<Log> + Send,
    on_usnet: impl FnOnce(&Host) -> Vec<Log>,
) {
    // Linux hands packets between namespaces to the sending core's queue, so only one core keeps order.
    let mut core = rustix::thread::CpuSet::new();
    core.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &core).unwrap();
    let (net, (server, peer)) = (start(), linux_pair());
    let linux = server.run(|| on_linux(&peer));
    let ours = on_usnet(&net.client);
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

/// Every pair of endings, with and without unread data.
pub(crate) fn pairs_of_endings() -> Vec<Vec<Step>> {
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
    scripts
}

/// `USNET_TEST_SEED` picks other sequences.
pub(crate) fn random_scripts() -> Vec<Vec<Step>> {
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
    (0..300)
        .map(|_| (0..20).map(|_| step()).collect())
        .collect()
}

#[allow(unused_imports)]
pub(crate) use {call_as_std, play_on};
