//! The open connections of scrapers: how many there may be, for how long, and how far each has come.

use std::cmp::Reverse;
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use slab::Slab;

use super::Page;
use super::http::{self, Response};

pub(super) const MAX_SCRAPERS: usize = 64;
/// From connecting until the response is taken. It is Prometheus's own default.
const PATIENCE: Duration = Duration::from_secs(10);
/// How much may follow a request. It is read, or closing would reset the connection.
const MAX_IGNORED: usize = 64 << 10;

pub(super) struct Scrapers<S>(Slab<Scraper<S>>);

struct Scraper<S> {
    stream: S,
    /// Its address, or for IPv6 the network whose addresses are all one host's to use.
    peer: IpNet,
    deadline: Instant,
    request: Vec<u8>,
    response: Option<Response>,
    written: usize,
}

impl<S> Default for Scrapers<S> {
    fn default() -> Self {
        Self(Slab::new())
    }
}

impl<S: Read + Write> Scrapers<S> {
    /// At the limit it displaces the oldest connection of the peer that has most, so that one peer's
    /// flood costs no other its scrape.
    pub(super) fn admit(&mut self, stream: S, peer: IpAddr, now: Instant) -> (usize, &mut S) {
        let count = |peer| self.0.iter().filter(|(_, it)| it.peer == peer).count();
        if self.0.len() >= MAX_SCRAPERS
            && let Some((key, _)) =
                (self.0.iter()).max_by_key(|(_, it)| (count(it.peer), Reverse(it.deadline)))
        {
            self.0.remove(key);
        }
        let peer = peer.to_canonical();
        let key = self.0.insert(Scraper {
            stream,
            peer: IpNet::new_assert(peer, if peer.is_ipv4() { 32 } else { 64 }).trunc(),
            deadline: now + PATIENCE,
            request: Vec::new(),
            response: None,
            written: 0,
        });
        (key, &mut self.0[key].stream)
    }

    /// Goes on with a scraper until its stream would block, and closes that once it is done.
    pub(super) fn advance(&mut self, key: usize, metrics: impl FnMut() -> Page) {
        if let Some(scraper) = self.0.get_mut(key)
            && !(scraper.advance(metrics)).is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock)
        {
            self.0.remove(key);
        }
    }

    /// Closes the connections that are overdue, and tells when the next one will be.
    pub(super) fn expire(&mut self, now: Instant) -> Option<Instant> {
        self.0.retain(|_, scraper| now < scraper.deadline);
        self.0.iter().map(|(_, scraper)| scraper.deadline).min()
    }
}

impl<S: Read + Write> Scraper<S> {
    fn advance(&mut self, mut metrics: impl FnMut() -> Page) -> io::Result<()> {
        let Response { head, body } = loop {
            if let Some(response) = &self.response {
                break response;
            }
            let mut buffer = [0; 4096];
            match self.stream.read(&mut buffer)? {
                0 => return Ok(()),
                len => self.request.extend(&buffer[..len]),
            }
            self.response = http::respond(&self.request, &mut metrics);
        };
        while self.written < head.len() + body.len() {
            self.written += self
                .stream
                .write(match self.written.checked_sub(head.len()) {
                    Some(position) => &body[position..],
                    None => &head[self.written..],
                })?;
        }
        let mut unread = Read::by_ref(&mut self.stream).take(MAX_IGNORED as u64);
        let _ = unread.read_to_end(&mut self.request);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::rc::Rc;

    use super::*;

    fn connect(
        scrapers: &mut Scrapers<UnixStream>,
        peer: &str,
        now: Instant,
    ) -> (usize, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        for end in [&ours, &theirs] {
            end.set_nonblocking(true).unwrap();
        }
        (scrapers.admit(ours, peer.parse().unwrap(), now).0, theirs)
    }

    fn is_closed(mut stream: &UnixStream) -> bool {
        stream.read_to_end(&mut Vec::new()).is_ok()
    }

    #[test]
    fn a_flood_displaces_only_its_own_connections() {
        let (mut scrapers, start) = (Scrapers::default(), Instant::now());
        let (_, honest) = connect(&mut scrapers, "192.0.2.2", start);
        let flood = (1..200).map(|number| {
            let now = start + Duration::from_millis(number);
            connect(&mut scrapers, &format!("2001:db8::{number}"), now).1
        });
        let flood = Vec::from_iter(flood);
        let (displaced, kept) = flood.split_at(flood.len() - (MAX_SCRAPERS - 1));
        assert!(displaced.iter().all(is_closed) && !kept.iter().any(is_closed));
        assert!(!is_closed(&honest));
    }

    #[test]
    fn a_scraper_that_trickles_or_does_not_read_is_closed_at_its_deadline() {
        let (mut scrapers, start) = (Scrapers::default(), Instant::now());
        let page: Rc<[u8]> = vec![b'#'; 4 << 20].into();
        let slow = ["GET /metr", "GET /metrics HTTP/1.1\r\n\r\n"].map(|request| {
            let (key, mut stream) = connect(&mut scrapers, "192.0.2.2", start);
            for byte in request.bytes() {
                stream.write_all(&[byte]).unwrap();
                scrapers.advance(key, || Ok(page.clone()));
            }
            stream
        });
        assert_eq!(
            scrapers.expire(start + PATIENCE / 2),
            Some(start + PATIENCE)
        );
        assert!(!slow.iter().any(is_closed));
        assert_eq!(scrapers.expire(start + PATIENCE), None);
        assert!(slow.iter().all(is_closed));
    }
}
