//! Streams with blocking calls. One program serves both stacks.

use std::io::{self, Read, Write};
use std::net::{self, SocketAddr};
use std::time::Instant;

use socket2::{Domain, Socket, Type};
use usnet_hw_tests::{Pattern, ready, tell};

use crate::meter::{self, Effort, Sample, Unit, Work};
use crate::site::{Job, Site};

/// The size of a request, and of its reply.
pub(crate) const MESSAGE_LEN: usize = 64;
/// What a bulk stream reads or writes at once, as iperf3 does.
pub(crate) const BULK_CHUNK: usize = 128_000;
/// The listen queue on both stacks.
pub(crate) const BACKLOG: u16 = 4096;

/// A stack's blocking sockets, with Nagle's algorithm off and CUBIC on.
pub(crate) trait Sockets {
    type Stream: Read + Write + Send + 'static;

    fn listen(address: SocketAddr) -> impl Iterator<Item = Self::Stream>;
    fn connect(address: SocketAddr) -> Self::Stream;
}

/// std's sockets.
pub(crate) struct Linux;

impl Linux {
    /// The machine's default may be BBR, whose pacing would hold the peer back on a path this short.
    fn socket(address: SocketAddr) -> Socket {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
        socket.set_tcp_congestion(b"cubic").unwrap();
        socket.set_tcp_nodelay(true).unwrap();
        socket
    }

    /// Its connections inherit the options.
    pub(crate) fn listener(address: SocketAddr) -> net::TcpListener {
        let socket = Self::socket(address);
        socket.bind(&address.into()).unwrap();
        socket.listen(BACKLOG.into()).unwrap();
        socket.into()
    }
}

impl Sockets for Linux {
    type Stream = net::TcpStream;

    fn listen(address: SocketAddr) -> impl Iterator<Item = Self::Stream> {
        let listener = Self::listener(address);
        std::iter::repeat_with(move || listener.accept().unwrap().0)
    }

    fn connect(address: SocketAddr) -> Self::Stream {
        let socket = Self::socket(address);
        socket.connect(&address.into()).unwrap();
        socket.into()
    }
}

/// std's sockets, which never sleep: they yield the core and try again, as ours do while they spin.
pub(crate) struct Spinning(net::TcpStream);

impl Spinning {
    fn new(stream: net::TcpStream) -> Self {
        stream.set_nonblocking(true).unwrap();
        Self(stream)
    }

    fn spin<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match call() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => std::thread::yield_now(),
                result => return result,
            }
        }
    }
}

impl Read for Spinning {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Self::spin(|| self.0.read(buffer))
    }
}

impl Write for Spinning {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        Self::spin(|| self.0.write(data))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Sockets for Spinning {
    type Stream = Self;

    fn listen(address: SocketAddr) -> impl Iterator<Item = Self> {
        Linux::listen(address).map(Self::new)
    }

    fn connect(address: SocketAddr) -> Self {
        Self::new(Linux::connect(address))
    }
}

/// The library's sockets.
pub(crate) struct Usnet;

impl Usnet {
    pub(crate) fn listener(address: SocketAddr) -> usnet_sockets::TcpListener {
        let listener = usnet_sockets::TcpListener::bind(address).unwrap();
        listener.set_backlog(BACKLOG.into()).unwrap();
        listener
    }

    fn without_delay(stream: io::Result<usnet_sockets::TcpStream>) -> usnet_sockets::TcpStream {
        let stream = stream.unwrap();
        stream.set_nodelay(true).unwrap();
        stream
    }
}

impl Sockets for Usnet {
    type Stream = usnet_sockets::TcpStream;

    fn listen(address: SocketAddr) -> impl Iterator<Item = Self::Stream> {
        let listener = Self::listener(address);
        std::iter::repeat_with(move || {
            Self::without_delay(listener.accept().map(|(stream, _)| stream))
        })
    }

    fn connect(address: SocketAddr) -> Self::Stream {
        Self::without_delay(usnet_sockets::TcpStream::connect(address))
    }
}

/// The rate of one stream from the listener to the connector.
pub(crate) fn bulk<S: Sockets>(site: &Site, effort: Effort) -> Sample {
    bulk_between::<S, S>(site, effort).rate(Unit::GIGABITS)
}

/// The work of [`bulk`], with a stack for each end.
pub(crate) fn bulk_between<Sender: Sockets, Receiver: Sockets>(
    site: &Site,
    effort: Effort,
) -> Work {
    site.run(
        site.job(1, effort),
        send_bulk::<Sender>,
        receive_bulk::<Receiver>,
    )
}

fn send_bulk<S: Sockets>(job: Job) {
    let mut incoming = S::listen(job.address);
    ready();
    let mut stream = incoming.next().unwrap();
    let (mut pattern, mut chunk) = (Pattern::new(1), vec![0; BULK_CHUNK]);
    loop {
        pattern.fill(&mut chunk);
        if stream.write_all(&chunk).is_err() {
            // Staying lets the comparison read this process's time after the receiver has gone.
            return usnet_hw_tests::hear();
        }
    }
}

fn receive_bulk<S: Sockets>(job: Job) {
    let mut stream = S::connect(job.address);
    let (mut pattern, mut chunk) = (Pattern::new(1), vec![0; BULK_CHUNK]);
    meter::work(job.effort, || {
        let kilobytes = pattern.position() / 1000;
        let len = stream.read(&mut chunk).unwrap();
        assert!(len > 0, "the stream ended");
        pattern.check(&chunk[..len]);
        pattern.position() / 1000 - kilobytes
    });
}

/// A percentile of the round trip on one connection.
pub(crate) fn latency<S: Sockets>(site: &Site, percentile: usize, effort: Effort) -> Sample {
    let job = site.job(1, effort);
    let (work, percentiles) = site.run_and_ask(job, answer::<S>, ask::<S>, |client| {
        client.hear::<Vec<f64>>()
    });
    work.with_value(percentiles[percentile])
}

/// The mean round trip on one connection, while `idle` others are open.
pub(crate) fn request_beside_idle(idle: usize, effort: Effort) -> Sample {
    let site = Site::switch();
    let work = site.run(site.job(idle + 1, effort), answer::<Usnet>, ask::<Usnet>);
    work.with_value(work.elapsed.as_secs_f64() * 1e6 / work.count)
}

/// Answers one request on each connection, and all that follow on the last.
fn answer<S: Sockets>(job: Job) {
    let incoming = S::listen(job.address);
    ready();
    let echo = |stream: &mut S::Stream| {
        let mut message = [0; MESSAGE_LEN];
        stream.read_exact(&mut message)?;
        stream.write_all(&message)
    };
    let mut streams = Vec::new();
    for mut stream in incoming.take(job.connections) {
        echo(&mut stream).unwrap();
        streams.push(stream);
    }
    while echo(streams.last_mut().unwrap()).is_ok() {}
}

fn ask<S: Sockets>(job: Job) {
    let mut pattern = Pattern::new(1);
    let mut round_trip = |stream: &mut S::Stream| {
        let (mut request, mut reply) = ([0; MESSAGE_LEN], [0; MESSAGE_LEN]);
        pattern.fill(&mut request);
        let start = Instant::now();
        stream.write_all(&request).unwrap();
        stream.read_exact(&mut reply).unwrap();
        let time = start.elapsed();
        assert_eq!(request, reply);
        time
    };
    let mut streams = Vec::new();
    for _ in 0..job.connections {
        let mut stream = S::connect(job.address);
        round_trip(&mut stream);
        streams.push(stream);
    }

    let (stream, mut times) = (streams.last_mut().unwrap(), Vec::new());
    let measured = meter::work(job.effort, || {
        times.push(round_trip(stream));
        1
    });
    let mut times = times.split_off(times.len() - usize::try_from(measured).unwrap());
    times.sort();
    let percentiles = (0..100).map(|percent| meter::percentile(&times, percent));
    tell(&percentiles.collect::<Vec<_>>());
}
