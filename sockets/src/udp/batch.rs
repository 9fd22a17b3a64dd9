//! Datagrams lent in their pages, to be read, edited and sent back without a copy.

use std::net::{IpAddr, SocketAddr};
use std::sync::PoisonError;
use std::{fmt, io, mem, slice};

use rustix::io::Errno;
use usnet_channel::Pool;

use super::send::max_payload;
use super::{Ecn, RecvInfo, Socket, Transmit, UdpSocket};
use crate::counters::Dropped;
use crate::engine::datagrams::{Envelope, Received, Storage};
use crate::engine::{Direction, Engine};
use crate::ip::Way;
use crate::kernel::Source;
use crate::runtime::Mode;

const BATCH_LEN: usize = 64;

pub(super) struct Entry {
    received: Received,
    /// Its page, if the data has moved out.
    outgrown: Option<Storage>,
    info: RecvInfo,
    source: Source,
    reply: bool,
}

/// The datagrams that [`UdpSocket::recv_batch`] lends: an iterator of one or more.
pub struct Batch<'a> {
    entries: slice::IterMut<'a, Entry>,
    pool: Option<&'a Pool>,
}

/// A received datagram, in the page that it arrived in.
pub struct Datagram<'a> {
    entry: &'a mut Entry,
    pool: Option<&'a Pool>,
}

impl UdpSocket {
    /// Waits as [`recv`](Self::recv) does, and lends `serve` up to 64 datagrams. Afterwards, those
    /// that it [replied](Datagram::reply) to go back to their senders, in the same pages.
    ///
    /// ```no_run
    /// # let socket = usnet_sockets::userspace::UdpSocket::bind("0.0.0.0:7")?;
    /// socket.recv_batch(|batch| {
    ///     for mut datagram in batch {
    ///         datagram.payload_mut().make_ascii_uppercase();
    ///         datagram.reply();
    ///     }
    /// })?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// A datagram cannot be kept beyond the call:
    ///
    /// ```compile_fail,E0521
    /// # let socket = usnet_sockets::userspace::UdpSocket::bind("0.0.0.0:7")?;
    /// let mut kept = None;
    /// socket.recv_batch(|batch| kept = batch.next())?;
    /// # std::io::Result::Ok(())
    /// ```
    pub fn recv_batch<R>(&self, serve: impl FnOnce(&mut Batch<'_>) -> R) -> io::Result<R> {
        let socket = &*self.0;
        socket.runtime().check_process()?;
        let mut loan = Loan {
            socket,
            entries: mem::take(
                &mut socket
                    .spare_batch
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner),
            ),
            pool: None,
        };
        let mode = socket.blocking.mode(Direction::Read);
        socket.receive(mode, |engine, source| loan.fill(engine, source))?;
        Ok(serve(&mut Batch {
            entries: loan.entries.iter_mut(),
            pool: loan.pool.as_ref(),
        }))
    }
}

impl<'a> Iterator for Batch<'a> {
    type Item = Datagram<'a>;

    fn next(&mut self) -> Option<Datagram<'a>> {
        let (entry, pool) = (self.entries.next()?, self.pool);
        Some(Datagram { entry, pool })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.entries.size_hint()
    }
}

impl ExactSizeIterator for Batch<'_> {}

impl Datagram<'_> {
    /// The sender.
    pub fn peer_addr(&self) -> SocketAddr {
        self.entry.info.peer
    }

    /// The address that it was sent to.
    pub fn local_ip(&self) -> IpAddr {
        self.entry.info.local_ip
    }

    /// Its congestion mark.
    pub fn ecn(&self) -> Ecn {
        self.entry.info.ecn
    }

    /// The data.
    pub fn payload(&self) -> &[u8] {
        self.entry.received.payload(self.pool)
    }

    /// The data, to edit.
    pub fn payload_mut(&mut self) -> &mut [u8] {
        let Received {
            storage, payload, ..
        } = &mut self.entry.received;
        match (storage, self.pool) {
            (Storage::Page(page), Some(pool)) => &mut pool.bytes_mut(page)[payload.clone()],
            (Storage::Page(_), None) => &mut [],
            (Storage::Heap(bytes), _) => &mut bytes[payload.clone()],
        }
    }

    /// Cuts the data short, or extends it with zeros. Data that outgrows its page is copied, and
    /// more than UDP can carry is refused.
    pub fn set_len(&mut self, len: usize) -> io::Result<()> {
        if len > max_payload(self.entry.info.peer.ip()) {
            return Err(Errno::MSGSIZE.into());
        }
        let received = &mut self.entry.received;
        let (kept, end) = (
            len.min(received.payload.len()),
            received.payload.start + len,
        );
        match (&mut received.storage, self.pool) {
            (Storage::Page(page), Some(pool)) => {
                if !pool.resize(page, end) {
                    let copy =
                        Storage::Heap([pool.bytes(page), &vec![0; end - page.len()]].concat());
                    self.entry.outgrown = Some(mem::replace(&mut received.storage, copy));
                }
            }
            (Storage::Page(_), None) => {}
            (Storage::Heap(bytes), _) => bytes.resize(end, 0),
        }
        received.payload.end = end;
        self.payload_mut()[kept..].fill(0);
        Ok(())
    }

    /// Sends the data, as it is now, back to the sender. Like any datagram, it may be lost.
    pub fn reply(self) {
        self.entry.reply = true;
    }
}

/// Returns the pages, also if the borrower panics.
struct Loan<'a> {
    socket: &'a Socket,
    entries: Vec<Entry>,
    /// Keeps the pages mapped, even if the daemon restarts meanwhile.
    pool: Option<Pool>,
}

impl Loan<'_> {
    fn fill(&mut self, engine: &mut Engine, source: Source) -> io::Result<()> {
        match source {
            Source::Kernel => {
                let mut buffer = vec![0; 1 << 16];
                let info = self.socket.recv_local(engine, &mut buffer, false)?;
                let envelope = Envelope {
                    from: info.peer,
                    to: info.local_ip,
                    traffic_class: info.ecn as u8,
                };
                self.push(
                    Received::copied(&buffer[..info.len], envelope),
                    info,
                    source,
                );
            }
            Source::Link => {
                let key = self.socket.ready_key(engine)?;
                self.pool = engine.pool().cloned();
                while self.entries.len() < BATCH_LEN
                    && let Some(received) = engine.udp.pop(key)
                {
                    let info = self.socket.describe(&received);
                    self.push(received, info, source);
                }
            }
        }
        if self.entries.is_empty() {
            Err(Errno::AGAIN.into())
        } else {
            Ok(())
        }
    }

    fn push(&mut self, received: Received, info: RecvInfo, source: Source) {
        self.entries.push(Entry {
            received,
            outgrown: None,
            info,
            source,
            reply: false,
        });
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let socket = self.socket;
        if socket.runtime().is_inherited() {
            return;
        }
        if !self.entries.is_empty() {
            socket.runtime().update(|engine| {
                for entry in self.entries.drain(..) {
                    settle(socket, engine, self.pool.as_ref(), entry);
                }
            });
        }
        *socket
            .spare_batch
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = mem::take(&mut self.entries);
    }
}

fn settle(socket: &Socket, engine: &mut Engine, pool: Option<&Pool>, entry: Entry) {
    let left = match (entry.reply, entry.source, socket.bound.on_link) {
        (false, ..) => Some(entry.received.storage),
        (true, Source::Link, Some(key)) => reply(socket, key, engine, pool, entry.received),
        (true, ..) => {
            let reply = Transmit::new(entry.received.payload(None), Some(entry.info.peer));
            if socket.send_by_kernel(Mode::Now, &reply).is_err() {
                engine.ip.counters.count(Dropped::SendQueueFull);
            }
            None
        }
    };
    for storage in [left, entry.outgrown] {
        if let Some(Storage::Page(page)) = storage {
            engine.ip.recycle(page);
        }
    }
}

/// Returns the storage, unless it has left with the reply.
fn reply(
    socket: &Socket,
    key: usize,
    engine: &mut Engine,
    pool: Option<&Pool>,
    mut received: Received,
) -> Option<Storage> {
    let (to, asked) = (received.envelope.from, received.envelope.to);
    let source = engine.ip.routes().has_address(asked).then_some(asked);
    let Ok(query) = socket.query(engine, key, source, to) else {
        engine.ip.counters.count(Dropped::NoRoute);
        return Some(received.storage);
    };
    let source = source.or_else(|| match engine.ip.way(&query) {
        Way::Link(source) => Some(source),
        _ => None,
    });
    let binding = &mut engine.udp.bindings[key];
    let datagram = &socket.outgoing(query, source, binding.ttl);
    let path = binding.path_to(&query);
    if let Storage::Page(page) = received.storage {
        let page = (page, received.payload.start);
        received.storage = Storage::Page(engine.ip.send_udp_in_place(datagram, path, page).err()?);
    }
    if engine
        .ip
        .send_udp(datagram, path, received.payload(pool))
        .is_err()
    {
        engine.ip.counters.count(Dropped::SendQueueFull);
    }
    Some(received.storage)
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Batch")
            .field("len", &self.len())
            .finish()
    }
}

impl fmt::Debug for Datagram<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Datagram"))
            .field("peer", &self.peer_addr())
            .field("len", &self.payload().len())
            .finish()
    }
}
