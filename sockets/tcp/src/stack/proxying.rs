//! The calls that [`crate::proxying`] describes.

use std::net::IpAddr;
use std::time::Duration;

use super::{ConnectionId, Holder, Tcp};
use crate::connection::Connection;
use crate::proxying::{Offered, Progress, Request};
use crate::segment::{Control, Segment};
use crate::{Error, Flow, Options};

impl<T: Default> Tcp<T> {
    /// Like [`Self::receive_with_tos`], but leaves to the caller what no connection wants.
    pub fn offer(
        &mut self,
        now: Duration,
        source: IpAddr,
        destination: IpAddr,
        tos: u8,
        segment: &[u8],
    ) -> Offered {
        self.set_time(now);
        let Some((flow, segment)) = Segment::parse(source, destination, tos, segment) else {
            self.shared.counters.malformed += 1;
            return Offered::Rejected;
        };
        if let Some(index) = self.find(&flow) {
            let (id, rejected) = (self.id(index), self.shared.counters.unacceptable);
            self.visit(index, |connection, shared| {
                connection.on_segment(shared, &segment);
            });
            return match self.shared.counters.unacceptable == rejected {
                true => Offered::Accepted(id),
                false => Offered::Rejected,
            };
        }
        let syn = segment.header;
        let is_request = syn.control == Control::Syn && syn.ack.is_none();
        match self.time_wait.get_mut(&flow).copied() {
            Some(record) if !(is_request && record.gives_way_to(self.shared.now, &syn)) => {
                self.on_time_wait(&flow, record, &segment);
                Offered::Rejected
            }
            _ if is_request => Offered::Request(Request {
                flow,
                syn,
                cookie: None,
            }),
            _ => Offered::Unknown,
        }
    }

    /// Answers `request` with a cookie, and keeps nothing of it. `mtu` is that of its link.
    pub fn send_cookie(&mut self, request: &Request, mtu: u16) {
        self.with_mtu(mtu, |tcp| {
            tcp.reply_with_cookie(&request.flow, &Options::default(), &request.syn);
        });
    }

    /// The request whose cookie an unknown `segment` returns. Admit it, and offer the segment again.
    pub fn redeem(&self, source: IpAddr, destination: IpAddr, segment: &[u8]) -> Option<Request> {
        let (flow, Segment { header, .. }) = Segment::parse(source, destination, 0, segment)?;
        if matches!(header.control, Control::Syn | Control::Rst) {
            return None;
        }
        let syn = self.secret.redeem(self.shared.now, &flow, &header)?;
        let cookie = header.ack.map(|ack| ack - 1);
        Some(Request { flow, syn, cookie })
    }

    /// Answers `request`, with packets of at most `mtu` bytes. The caller holds the connection from
    /// now on, as if it came from [`Self::connect`].
    pub fn admit(
        &mut self,
        now: Duration,
        request: &Request,
        mtu: u16,
        options: Options,
        context: T,
    ) -> Result<ConnectionId, Error> {
        self.set_time(now);
        let Request { flow, syn, cookie } = request;
        if self.flows.contains_key(flow) {
            return Err(Error::AddrNotAvailable);
        } else if self.is_full() {
            return Err(Error::OutOfMemory);
        }
        let last = self.time_wait.take(flow);
        let origin = match *cookie {
            Some(cookie) => self.secret.cookie_origin(flow, cookie),
            None => self.secret.origin(self.shared.now, flow, last),
        };
        self.shared.counters.cookies_accepted += u64::from(cookie.is_some());
        let connection = self.with_mtu(mtu, |tcp| {
            Connection::open(&tcp.shared, *flow, options, origin, Some(syn))
        });
        let index = self.insert(connection, context, Holder::Owner);
        Ok(self.id(index))
    }

    /// Like [`Self::connect`], with packets of at most `mtu` bytes, and a SYN that only
    /// [`Self::probe`] repeats.
    pub fn connect_for_proxy(
        &mut self,
        now: Duration,
        flow: Flow,
        mtu: u16,
        options: Options,
        context: T,
    ) -> Result<ConnectionId, Error> {
        let id = self.with_mtu(mtu, |tcp| tcp.connect(now, flow, options, context))?;
        self.probe(now, id);
        Ok(id)
    }

    /// Sends something that a live peer answers: our SYN again, or else a keepalive probe.
    pub fn probe(&mut self, now: Duration, id: ConnectionId) {
        self.set_time(now);
        if self.held(id).is_ok() {
            self.visit(id.index, Connection::probe);
        }
    }

    /// Keeps one connection's packets to at most `mtu` bytes from now on.
    pub fn lower_mtu(&mut self, id: ConnectionId, mtu: u16) {
        self.with_mtu(mtu, |tcp| {
            if let Ok((connection, shared)) = tcp.held(id) {
                connection.set_link_mss(&shared.config);
            }
        });
    }

    /// How far the connection has come, unless the caller has closed it.
    pub fn progress(&mut self, id: ConnectionId) -> Option<Progress> {
        let (connection, shared) = self.held(id).ok()?;
        Some(connection.progress(shared))
    }

    /// Up to `len` unread bytes from `offset` on, in place.
    pub fn unread_at(&self, id: ConnectionId, offset: u32, len: u16) -> [&[u8]; 2] {
        (self.get(id)).map_or([&[]; 2], |connection| connection.unread_at(offset, len))
    }

    /// Frees up to `len` unread bytes, as reading them would.
    pub fn consume(&mut self, id: ConnectionId, len: u32) {
        let _ = self.reading(id, |connection, shared| {
            connection.consume(shared, len);
            Ok(())
        });
    }

    /// Writes `data` even if there is no room, and returns for how much there was memory. With a
    /// `gap`, it is kept that far past the end of what was written, for [`Self::join_placed`].
    pub fn place(&mut self, id: ConnectionId, gap: u32, data: &[u8]) -> usize {
        self.writing(id, |connection, shared| {
            Ok(connection.place(shared, gap, data))
        })
        .unwrap_or(0)
    }

    /// Writes the next `len` bytes, which the caller must have placed behind a gap before.
    pub fn join_placed(&mut self, id: ConnectionId, len: u32) {
        let _ = self.writing(id, |connection, _| {
            connection.join_placed(len);
            Ok(())
        });
    }

    /// Resets the connection at once, unless it is over, and closes it.
    pub fn abort(&mut self, id: ConnectionId) {
        if self.entry(id).is_some() {
            self.visit(id.index, |connection, shared| {
                connection.abort(shared, Error::ConnectionAborted);
            });
            self.close(id);
        }
    }

    /// Runs `f` as if the link's MTU were no more than `mtu`.
    fn with_mtu<R>(&mut self, mtu: u16, f: impl FnOnce(&mut Self) -> R) -> R {
        let usual = self.shared.config.mtu;
        self.shared.config.mtu = usual.min(mtu);
        let result = f(self);
        self.shared.config.mtu = usual;
        result
    }
}
