//! The process that serves `--metrics` over HTTP.
//!
//! It is an ordinary service, and an ordinary reader of the status, of a user that has no rights. So
//! a scraper on the wire meets neither the daemon nor the kernel's TCP.

mod http;
mod scrapers;

use std::io::{self, BufReader};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use log::LevelFilter;
use usnet_channel::control::{self, Client, Request};
use usnet_sockets::StackBuilder;
use usnet_sockets::mio::net::{TcpListener, TcpStream};
use usnet_sockets::mio::unix::SourceFd;
use usnet_sockets::mio::{Events, Interest, Poll, Token};

use self::scrapers::{MAX_SCRAPERS, Scrapers};
use crate::inspect::report::Query;
use crate::inspect::{self, metrics};

const LISTENER: Token = Token(usize::MAX);
const DAEMON: Token = Token(usize::MAX - 1);

/// How often it shows the daemon that it does not hang.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(2);

/// For what scrapers have sent and have yet to take, closed connections included.
const MEMORY_LIMIT: usize = 32 << 20;
/// An answer serves all who ask within this time, or within [`IDLE_FACTOR`] times as long as it took
/// to make. However often they ask, they so cost the daemon little.
const MIN_LIFETIME: Duration = Duration::from_millis(100);
const IDLE_FACTOR: u32 = 4;

pub(crate) struct Exporter {
    poll: Poll,
    listener: TcpListener,
    pages: Pages,
}

impl Exporter {
    /// Takes a bound socket, and two control connections: for its stack, and to ask for the status.
    pub(crate) fn new(bound: OwnedFd, for_stack: OwnedFd, for_status: OwnedFd) -> io::Result<Self> {
        let stack = (StackBuilder::default().control_connection(for_stack))
            // The operator may have named an address of a management network.
            .other_interfaces(true)
            .background_thread(false)
            .memory_limit(MEMORY_LIMIT)
            .build()?;
        let listener = match stack.tcp_listen_on(bound.try_clone()?.into(), true) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                log::info!(
                    "the metrics' port is open to the kernel, whose TCP therefore serves it"
                );
                stack.tcp_listen_on(bound.into(), false)?
            }
            listener => listener?,
        };
        let mut listener = TcpListener::from_std(listener);
        let (poll, daemon) = (Poll::new()?, Client::over(for_status)?);
        let registry = poll.registry();
        registry.register(&mut listener, LISTENER, Interest::READABLE)?;
        let descriptor = daemon.as_fd().as_raw_fd();
        registry.register(&mut SourceFd(&descriptor), DAEMON, Interest::READABLE)?;
        Ok(Self {
            poll,
            listener,
            pages: Pages { daemon, last: None },
        })
    }

    /// Serves scrapers until the daemon hangs up.
    pub(crate) fn run(mut self) -> io::Result<()> {
        // The library would warn of the daemon's every stop, which is only this process's cue to end.
        if log::max_level() < LevelFilter::Debug {
            log::set_max_level(LevelFilter::Error);
        }
        let (mut scrapers, mut events) = (Scrapers::default(), Events::with_capacity(256));
        let (mut may_accept, mut next_beat) = (true, Instant::now());
        loop {
            let now = Instant::now();
            if now >= next_beat {
                next_beat = now + HEARTBEAT;
                // On a connection without a channel, this request does nothing.
                if self.pages.daemon.call(&Request::Start, &[]).is_err() {
                    return Ok(());
                }
            }
            let deadline = (scrapers.expire(now)).map_or(next_beat, |at| at.min(next_beat));
            let timeout = if may_accept {
                Duration::ZERO
            } else {
                deadline - now
            };
            match self.poll.poll(&mut events, Some(timeout)) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                polled => polled?,
            }
            for event in &events {
                match event.token() {
                    LISTENER => may_accept = true,
                    DAEMON if self.pages.daemon.take_change().is_err() => return Ok(()),
                    DAEMON => {}
                    Token(key) => scrapers.advance(key, || self.pages.get()),
                }
            }
            may_accept = may_accept && self.accept_some(&mut scrapers)?;
        }
    }

    /// Returns whether more may wait. Those whom it takes are heard before they can be displaced.
    fn accept_some(&mut self, scrapers: &mut Scrapers<TcpStream>) -> io::Result<bool> {
        for _ in 0..MAX_SCRAPERS / 4 {
            let (stream, peer) = match self.listener.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                accepted => accepted?,
            };
            let (key, stream) = scrapers.admit(stream, peer.ip(), Instant::now());
            let interests = Interest::READABLE | Interest::WRITABLE;
            self.poll
                .registry()
                .register(stream, Token(key), interests)?;
        }
        Ok(true)
    }
}

/// The metrics as text, or why there are none.
type Page = Result<Rc<[u8]>, String>;

struct Pages {
    daemon: Client,
    /// The last that was made, and until when that stands.
    last: Option<(Page, Instant)>,
}

impl Pages {
    fn get(&mut self) -> Page {
        let asked = Instant::now();
        if let Some((page, _)) = self.last.as_ref().filter(|(_, end)| asked < *end) {
            return page.clone();
        }
        let page = self.make().map_err(|error| error.to_string());
        let end = Instant::now() + MIN_LIFETIME.max(IDLE_FACTOR * asked.elapsed());
        self.last.insert((page, end)).0.clone()
    }

    fn make(&mut self) -> Result<Rc<[u8]>, inspect::Error> {
        let stream = self.daemon.call(&Query::Status, &[])?.pop();
        let stream = stream.ok_or(control::Error::Protocol("no stream came".into()))?;
        let status = serde_json::from_reader(BufReader::new(UnixStream::from(stream)))?;
        let mut text = Vec::new();
        metrics::write(&status, &mut text)?;
        Ok(text.into())
    }
}
