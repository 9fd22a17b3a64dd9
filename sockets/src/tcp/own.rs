//! A stream that the engine carries.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use usnet_channel::control::routing::RouteQuery;
use usnet_packet::protocol;
use usnet_tcp::{ConnectionId, Error, Flow, Options, State, Tcp};

use super::TcpStream;
use crate::blocking::Blocking;
use crate::engine::source_ports::{TRIES, random_port};
use crate::engine::{Connection, Direction, Engine, Interest, Lease};
use crate::family::{in_family, on_wire};
use crate::ip::routes::is_loopback;
use crate::ip::scoped;
use crate::runtime::Mode;
use crate::stack::Stack;

/// How many batches of source ports one connect may add, when other threads use them up.
pub(crate) const BATCHES: usize = 8;

pub(super) struct OwnStream {
    pub(super) stack: Stack,
    pub(super) id: ConnectionId,
    pub(super) local: SocketAddr,
    peer: SocketAddr,
    pub(super) blocking: Blocking,
}

/// Where a connection is to come from, and with what options.
pub(super) struct Origin {
    pub(super) address: IpAddr,
    /// None for any.
    pub(super) port: Option<u16>,
    pub(super) lease: Option<Arc<Lease>>,
    options: Options,
    /// What its route was found by.
    query: RouteQuery,
}

impl Origin {
    /// For a socket that is bound to `from`, which may be the wildcard address or port 0. Gives
    /// none if the kernel is to carry it.
    pub(super) fn find(
        stack: &Stack,
        from: SocketAddr,
        to: SocketAddr,
        options: Options,
        patience: Duration,
    ) -> io::Result<Option<Self>> {
        let destination = to.ip().to_canonical();
        if is_loopback(destination) || !stack.reach_link()? {
            return Ok(None);
        }
        let query = stack.runtime().inspect(|engine| {
            let is_unicast = engine.ip.routes().is_unicast(destination);
            is_unicast.then(|| engine.ip.query(protocol::TCP, from, to, options.tos))
        });
        let query = query.filter(|it| {
            it.source
                .is_none_or(|it| it.is_ipv4() == destination.is_ipv4())
        });
        let query = query.ok_or(Errno::NETUNREACH)?;
        let source = stack.connect_source(query, to, Err(Errno::NETUNREACH), patience)?;
        Ok(source.map(|address| Self {
            address,
            port: (from.port() != 0).then_some(from.port()),
            lease: None,
            options,
            query,
        }))
    }
}

impl OwnStream {
    pub(super) fn adopt(
        stack: &Stack,
        id: ConnectionId,
        local: SocketAddr,
        peer: SocketAddr,
    ) -> TcpStream {
        TcpStream::from_own(Self {
            stack: stack.clone(),
            id,
            local,
            peer,
            blocking: Blocking::default(),
        })
    }

    /// Sends the SYN, after waiting up to `patience` for the daemon to grant source ports.
    /// With no patience it does not ask, and fails with `WouldBlock` if it needs some.
    pub(super) fn start(
        stack: &Stack,
        origin: &Origin,
        to: SocketAddr,
        patience: Duration,
    ) -> io::Result<TcpStream> {
        let pooled = origin.port.is_none() && stack.runtime().settings.shares_addresses();
        for _ in 0..BATCHES {
            let started = (stack.runtime()).update(|engine| start(engine, pooled, origin, to))?;
            match started {
                Some((id, local, peer)) => return Ok(Self::adopt(stack, id, local, peer)),
                None if pooled && patience.is_zero() => return Err(Errno::AGAIN.into()),
                None if pooled => stack.add_source_ports(patience)?,
                None => {}
            }
        }
        Err(Errno::ADDRNOTAVAIL.into())
    }

    fn run<T>(
        &self,
        mode: Mode<'_>,
        direction: Direction,
        mut attempt: impl FnMut(&mut Tcp<Connection>, ConnectionId) -> Result<T, Error>,
    ) -> io::Result<T> {
        let interest = Interest::Connection(self.id, direction);
        (self.stack.runtime()).run(mode, interest, |engine| {
            Ok(attempt(&mut engine.tcp, self.id)?)
        })
    }

    pub(super) fn inspect<T>(
        &self,
        look: impl FnOnce(&mut Tcp<Connection>, ConnectionId) -> T,
    ) -> io::Result<T> {
        let runtime = self.stack.runtime();
        runtime.check_process()?;
        Ok(runtime.inspect(|engine| look(&mut engine.tcp, self.id)))
    }

    pub(super) fn finish_connect(&self, mode: Mode<'_>) -> io::Result<()> {
        self.run(mode, Direction::Write, |tcp, id| match tcp.state(id) {
            State::Connecting => Err(Error::WouldBlock),
            State::Connected => Ok(()),
            State::Closed => tcp.take_error(id).map_or(Ok(()), Err),
        })
    }

    pub(super) fn peer_addr(&self) -> io::Result<SocketAddr> {
        match self.inspect(|tcp, id| tcp.state(id))? {
            State::Connected => Ok(self.peer),
            _ => Err(Errno::NOTCONN.into()),
        }
    }

    pub(super) fn read(&self, mode: Mode<'_>, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.run(mode, Direction::Read, |tcp, id| {
            let mut buffers = buffers.iter_mut().filter(|buffer| !buffer.is_empty());
            let Some(mut buffer) = buffers.next() else {
                return tcp.read(id, &mut []);
            };
            let mut last = tcp.read(id, buffer)?;
            let mut total = last;
            // An error that follows the data is left for the next call.
            while last == buffer.len()
                && let Some(next) = buffers.next()
                && tcp.state(id) == State::Connected
            {
                buffer = next;
                last = tcp.read(id, buffer).unwrap_or(0);
                total += last;
            }
            Ok(total)
        })
    }

    pub(super) fn peek(&self, mode: Mode<'_>, buffer: &mut [u8]) -> io::Result<usize> {
        self.run(mode, Direction::Read, |tcp, id| tcp.peek(id, buffer))
    }

    pub(super) fn read_with<R>(
        &self,
        mode: Mode<'_>,
        read: impl FnOnce(&[u8]) -> (usize, R),
    ) -> io::Result<R> {
        let mut read = Some(read);
        let result = self.run(mode, Direction::Read, |tcp, id| {
            tcp.read_with(id, |data| call_once(read.take().map(|read| read(data))))
        });
        result?.ok_or_else(|| Errno::INVAL.into())
    }

    /// Like Linux, a blocking write returns early only on a timeout or an error.
    pub(super) fn write(&self, mode: Mode<'_>, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut rest = buffers.iter().map(|buffer| &**buffer);
        let (mut data, mut total) = (rest.next().unwrap_or_default(), 0);
        let result = self.run(mode, Direction::Write, |tcp, id| {
            loop {
                if total > 0 && tcp.state(id) == State::Closed {
                    return Ok(());
                }
                let written = tcp.write(id, data)?;
                total += written;
                data = &data[written..];
                if data.is_empty() {
                    let Some(next) = rest.next() else {
                        return Ok(());
                    };
                    data = next;
                }
            }
        });
        match result {
            Err(error) if total == 0 => Err(error),
            _ => Ok(total),
        }
    }

    pub(super) fn write_with<R>(
        &self,
        mode: Mode<'_>,
        write: impl FnOnce(&mut [u8]) -> (usize, R),
    ) -> io::Result<R> {
        let mut write = Some(write);
        let result = self.run(mode, Direction::Write, |tcp, id| {
            tcp.write_with(id, |room| call_once(write.take().map(|write| write(room))))
        });
        result?.ok_or_else(|| Errno::INVAL.into())
    }

    pub(super) fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        let runtime = self.stack.runtime();
        runtime.check_caller()?;
        Ok(runtime.update(|engine| engine.tcp.shutdown(self.id, how))?)
    }

    pub(super) fn take_error(&self) -> io::Result<Option<io::Error>> {
        Ok(self.change(|tcp, id| tcp.take_error(id))?.map(Into::into))
    }

    pub(super) fn change<T>(
        &self,
        change: impl FnOnce(&mut Tcp<Connection>, ConnectionId) -> T,
    ) -> io::Result<T> {
        let runtime = self.stack.runtime();
        runtime.check_process()?;
        Ok(runtime.update(|engine| change(&mut engine.tcp, self.id)))
    }

    pub(super) fn options(&self) -> io::Result<Options> {
        self.inspect(|tcp, id| tcp.options(id).unwrap_or_default())
    }

    pub(super) fn change_options(&self, change: impl FnOnce(&mut Options)) -> io::Result<()> {
        self.change(|tcp, id| {
            let mut options = tcp.options(id).unwrap_or_default();
            change(&mut options);
            tcp.set_options(id, options);
        })
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        if self.stack.runtime().is_inherited() {
            return;
        }
        let linger = self.stack.runtime().update(|engine| {
            let linger = engine
                .tcp
                .options(self.id)
                .and_then(|options| options.linger);
            engine.tcp.close(self.id);
            linger.filter(|linger| *linger > Duration::ZERO)
        });
        if linger.is_some() {
            // The connection carries on in the background if the time runs out.
            let _ = self.run(Mode::Block(linger), Direction::Write, |tcp, id| {
                tcp.is_flushed(id).then_some(()).ok_or(Error::WouldBlock)
            });
        }
    }
}

/// Adapts the result of a caller's closure. The engine calls it once, on the attempt that succeeds.
fn call_once<R>(result: Option<(usize, R)>) -> (usize, Option<R>) {
    result.map_or((0, None), |(count, value)| (count, Some(value)))
}

/// Opens a connection from the chosen port or a random one, unless that is taken or none is found.
fn start(
    engine: &mut Engine,
    pooled: bool,
    origin: &Origin,
    to: SocketAddr,
) -> io::Result<Option<(ConnectionId, SocketAddr, SocketAddr)>> {
    for _ in 0..TRIES {
        let mut connection = Connection::default();
        connection.path = engine.ip.connected_path(&origin.query);
        let port = match (origin.port, engine.source_ports.pick()) {
            (Some(port), _) => {
                connection.lease = origin.lease.clone();
                port
            }
            (None, Some((port, lease))) => {
                connection.lease = Some(lease.clone());
                port
            }
            (None, None) if pooled => break,
            (None, None) => random_port(),
        };
        let flow = Flow {
            local: SocketAddr::new(origin.address, port),
            remote: on_wire(to),
        };
        match (engine.tcp).connect(engine.ip.now, flow, origin.options, connection) {
            Err(Error::AddrNotAvailable) => {}
            result => {
                let shown =
                    |address| in_family(scoped(address, origin.query.interface), to.is_ipv6());
                return Ok(Some((result?, shown(flow.local), shown(flow.remote))));
            }
        }
    }
    Ok(None)
}
