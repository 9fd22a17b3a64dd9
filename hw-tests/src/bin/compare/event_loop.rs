//! Many connections on one thread at each end. One program serves both stacks.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;

use mio::event::Source;
use mio::{Interest, Registry, Token};
use slab::Slab;
use socket2::SockRef;
use usnet_hw_tests::{PATIENCE, Pattern, ready};

use crate::blocking::{Linux, MESSAGE_LEN, Usnet};
use crate::meter::{self, Effort, Sample, Unit};
use crate::site::{Job, Site};

const LISTENER: Token = Token(usize::MAX);
const EVENTS: usize = 1024;
/// How many connections are opened at once, before the measurement.
const WAVE: usize = 100;

/// A stack's mio types.
pub(crate) trait Mio {
    type Poll;
    type Listener: Source;
    type Stream: Source + Read + Write;

    fn new_poll() -> Self::Poll;
    fn registry(poll: &Self::Poll) -> &Registry;
    /// Waits, and replaces `ready` with the tokens of the events.
    fn poll(poll: &mut Self::Poll, ready: &mut Vec<Token>);
    fn listen(address: SocketAddr) -> Self::Listener;
    fn accept(listener: &Self::Listener) -> io::Result<Self::Stream>;
    fn connect(address: SocketAddr) -> Self::Stream;
}

macro_rules! common_to {
    ($($mio:ident)::+) => {
        type Poll = ($($mio)::+::Poll, $($mio)::+::Events);
        type Listener = $($mio)::+::net::TcpListener;
        type Stream = $($mio)::+::net::TcpStream;

        fn new_poll() -> Self::Poll {
            ($($mio)::+::Poll::new().unwrap(), $($mio)::+::Events::with_capacity(EVENTS))
        }

        fn registry((poll, _): &Self::Poll) -> &Registry {
            poll.registry()
        }

        fn poll((poll, events): &mut Self::Poll, ready: &mut Vec<Token>) {
            poll.poll(events, Some(PATIENCE)).unwrap();
            ready.clear();
            ready.extend(events.iter().map(|event| event.token()));
        }

        fn accept(listener: &Self::Listener) -> io::Result<Self::Stream> {
            listener.accept().map(|(stream, _)| stream)
        }
    };
}

impl Mio for Linux {
    common_to!(mio);

    fn listen(address: SocketAddr) -> Self::Listener {
        let listener = Self::listener(address);
        listener.set_nonblocking(true).unwrap();
        Self::Listener::from_std(listener)
    }

    fn connect(address: SocketAddr) -> Self::Stream {
        let stream = mio::net::TcpStream::connect(address).unwrap();
        SockRef::from(&stream).set_tcp_congestion(b"cubic").unwrap();
        stream
    }
}

impl Mio for Usnet {
    common_to!(usnet_sockets::mio);

    fn listen(address: SocketAddr) -> Self::Listener {
        Self::Listener::from_std(Self::listener(address))
    }

    fn connect(address: SocketAddr) -> Self::Stream {
        usnet_sockets::mio::net::TcpStream::connect(address).unwrap()
    }
}

/// The rate of requests, with one under way on each of `connections` at all times.
pub(crate) fn requests<M: Mio>(site: &Site, connections: usize, effort: Effort) -> Sample {
    let job = site.job(connections, effort);
    (site.run(job, serve::<M, true>, ask::<M, true>)).rate(Unit::REQUESTS)
}

/// The same, but the server closes after each reply and the client then connects again.
pub(crate) fn connects<M: Mio>(site: &Site, connections: usize, effort: Effort) -> Sample {
    let job = site.job(connections, effort);
    (site.run(job, serve::<M, false>, ask::<M, false>)).rate(Unit::REQUESTS)
}

/// Sends each request back. A message is one segment, so one read takes all that is there.
pub(crate) fn serve<M: Mio, const KEEP_ALIVE: bool>(job: Job) {
    let (mut poll, mut listener) = (M::new_poll(), M::listen(job.address));
    (M::registry(&poll).register(&mut listener, LISTENER, Interest::READABLE)).unwrap();
    ready();
    let (mut streams, mut tokens) = (Slab::<M::Stream>::new(), Vec::new());
    loop {
        M::poll(&mut poll, &mut tokens);
        for &token in &tokens {
            if token == LISTENER {
                while let Some(mut stream) = unless_blocked(M::accept(&listener)) {
                    let token = Token(streams.vacant_key());
                    (M::registry(&poll).register(&mut stream, token, Interest::READABLE)).unwrap();
                    streams.insert(stream);
                }
                continue;
            }
            let (stream, mut message) = (&mut streams[token.0], [0; MESSAGE_LEN]);
            let stays = match stream.read(&mut message) {
                Ok(len @ 1..) => stream.write_all(&message[..len]).is_ok() && KEEP_ALIVE,
                Err(error) => error.kind() == ErrorKind::WouldBlock,
                Ok(0) => false,
            };
            if !stays {
                streams.remove(token.0);
            }
        }
    }
}

pub(crate) fn ask<M: Mio, const KEEP_ALIVE: bool>(job: Job) {
    let mut client = Client::<M> {
        poll: M::new_poll(),
        address: job.address,
        pattern: Pattern::new(1),
        exchanges: Vec::new(),
    };
    let mut tokens = Vec::new();
    while client.exchanges.len() < job.connections {
        let (first, mut replies) = (client.exchanges.len(), 0);
        for index in first..job.connections.min(first + WAVE) {
            let exchange = client.connect(Token(index));
            client.exchanges.push(exchange);
        }
        while KEEP_ALIVE && first + replies < client.exchanges.len() {
            M::poll(&mut client.poll, &mut tokens);
            assert!(!tokens.is_empty(), "no connection opens");
            replies += tokens
                .iter()
                .filter(|&&token| client.advance(token))
                .count();
        }
    }
    if KEEP_ALIVE {
        (0..job.connections).for_each(|index| client.send(Token(index)));
    }

    meter::work(job.effort, || {
        M::poll(&mut client.poll, &mut tokens);
        let mut replies = 0;
        for &token in &tokens {
            let replied = client.advance(token);
            replies += u64::from(replied);
            if replied && KEEP_ALIVE {
                client.send(token);
            } else if client.has_ended(token) {
                client.exchanges[token.0] = client.connect(token);
            }
        }
        replies
    });
}

struct Client<M: Mio> {
    poll: M::Poll,
    address: SocketAddr,
    pattern: Pattern,
    exchanges: Vec<Exchange<M::Stream>>,
}

struct Exchange<S> {
    stream: S,
    phase: Phase,
}

enum Phase {
    Connecting,
    Asked([u8; MESSAGE_LEN]),
    Answered,
}

impl<M: Mio> Client<M> {
    fn connect(&self, token: Token) -> Exchange<M::Stream> {
        let (mut stream, phase) = (M::connect(self.address), Phase::Connecting);
        let interests = Interest::READABLE | Interest::WRITABLE;
        (M::registry(&self.poll).register(&mut stream, token, interests)).unwrap();
        Exchange { stream, phase }
    }

    fn send(&mut self, token: Token) {
        let (exchange, mut request) = (&mut self.exchanges[token.0], [0; MESSAGE_LEN]);
        self.pattern.fill(&mut request);
        exchange.stream.write_all(&request).unwrap();
        exchange.phase = Phase::Asked(request);
    }

    /// Acts on an event. Returns whether it brought a reply, which is verified.
    fn advance(&mut self, token: Token) -> bool {
        let (exchange, mut reply) = (&mut self.exchanges[token.0], [0; MESSAGE_LEN]);
        match &exchange.phase {
            Phase::Connecting => self.send(token),
            Phase::Asked(request) => {
                if let Some(len) = unless_blocked(exchange.stream.read(&mut reply)) {
                    assert_eq!(reply[..len], request[..]);
                    exchange.phase = Phase::Answered;
                    return true;
                }
            }
            Phase::Answered => {}
        }
        false
    }

    /// Whether the server has closed after its reply.
    fn has_ended(&mut self, token: Token) -> bool {
        let exchange = &mut self.exchanges[token.0];
        matches!(exchange.phase, Phase::Answered)
            && unless_blocked(exchange.stream.read(&mut [0]))
                .inspect(|&len| assert_eq!(len, 0, "the reply is too long"))
                .is_some()
    }
}

#[track_caller]
pub(crate) fn unless_blocked<T>(result: io::Result<T>) -> Option<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        result => Some(result.unwrap()),
    }
}
