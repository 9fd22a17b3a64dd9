//! The socket calls on connections. None blocks, and none sends: [`Tcp::transmit`] does that.

use std::net::Shutdown;
use std::time::Duration;

use super::{ConnectionId, Holder, State, Tcp};
use crate::connection::{Connection, Shared};
use crate::time::NEVER;
use crate::{Error, Flow, Options};

impl<T: Default> Tcp<T> {
    /// Starts a handshake. The caller chooses the source port, at random. A flow in TIME-WAIT may
    /// be used again at once.
    pub fn connect(
        &mut self,
        now: Duration,
        flow: Flow,
        options: Options,
        context: T,
    ) -> Result<ConnectionId, Error> {
        self.set_time(now);
        let Flow { local, remote } = flow;
        let flow = Flow::new((local.ip(), local.port()), (remote.ip(), remote.port()));
        if local.is_ipv4() != remote.is_ipv4() || local.port() == 0 {
            return Err(Error::InvalidInput);
        } else if remote.port() == 0 {
            return Err(Error::ConnectionRefused);
        } else if self.flows.contains_key(&flow) {
            return Err(Error::AddrNotAvailable);
        } else if self.is_full() {
            return Err(Error::OutOfMemory);
        }
        let last = self.time_wait.take(&flow);
        let origin = self.secret.origin(self.shared.now, &flow, last);
        let connection = Connection::open(&self.shared, flow, options, origin, None);
        let index = self.insert(connection, context, Holder::Owner);
        self.shared.counters.connects += 1;
        Ok(self.id(index))
    }

    /// How far the connection has come.
    pub fn state(&self, id: ConnectionId) -> State {
        match self.get(id) {
            Some(connection) if connection.is_opening() => State::Connecting,
            Some(connection) if !connection.is_over() => State::Connected,
            _ => State::Closed,
        }
    }

    /// The owner's value. For an accepted connection it starts as `T::default()`.
    pub fn context(&mut self, id: ConnectionId) -> Option<&mut T> {
        self.entry_mut(id).map(|entry| &mut entry.context)
    }

    /// Takes data that has arrived. After all of it comes the reason for a failure, once, and
    /// then `Ok(0)`, which is also the end of the stream.
    pub fn read(&mut self, id: ConnectionId, buffer: &mut [u8]) -> Result<usize, Error> {
        self.reading(id, |connection, shared| connection.read(shared, buffer))
    }

    /// Like [`Self::read`], but leaves the data to be read again.
    pub fn peek(&mut self, id: ConnectionId, buffer: &mut [u8]) -> Result<usize, Error> {
        self.reading(id, |connection, _| connection.peek(buffer))
    }

    /// Shows `f` data in place, or an empty slice at the end of the stream. `f` returns how much
    /// it took.
    ///
    /// # Panics
    ///
    /// If `f` takes more than it was shown. The connection is unharmed.
    pub fn read_with<R>(
        &mut self,
        id: ConnectionId,
        f: impl FnOnce(&[u8]) -> (usize, R),
    ) -> Result<R, Error> {
        self.reading(id, |connection, shared| connection.read_with(shared, f))
    }

    /// Queues as much of `data` as there is room and memory for.
    pub fn write(&mut self, id: ConnectionId, data: &[u8]) -> Result<usize, Error> {
        self.writing(id, |connection, shared| connection.write(shared, data))
    }

    /// Lends `f` room in the send buffer, which may hold old data of this stack's. `f` returns
    /// how much it filled.
    ///
    /// # Panics
    ///
    /// If `f` claims more than it was lent. The connection is unharmed.
    pub fn write_with<R>(
        &mut self,
        id: ConnectionId,
        f: impl FnOnce(&mut [u8]) -> (usize, R),
    ) -> Result<R, Error> {
        self.writing(id, |connection, shared| connection.write_with(shared, f))
    }

    /// Whether a read would give anything but [`Error::WouldBlock`].
    pub fn is_readable(&self, id: ConnectionId) -> bool {
        self.get(id).is_none_or(Connection::is_readable)
    }

    /// Whether a write would give anything but [`Error::WouldBlock`], if there is memory for it.
    pub fn is_writable(&self, id: ConnectionId) -> bool {
        self.get(id).is_none_or(Connection::is_writable)
    }

    /// Whether reads will reach the end of the stream rather than wait.
    pub fn is_read_closed(&self, id: ConnectionId) -> bool {
        self.get(id).is_none_or(Connection::is_read_closed)
    }

    /// Whether writes fail, because this end has shut them down or the connection is over.
    pub fn is_write_closed(&self, id: ConnectionId) -> bool {
        self.get(id).is_none_or(Connection::is_write_closed)
    }

    /// Whether the connection has failed, and no call has reported that yet.
    pub fn has_error(&self, id: ConnectionId) -> bool {
        self.get(id).is_some_and(Connection::has_error)
    }

    /// Closes one direction or both. As on Linux, data that arrives after [`Shutdown::Read`] can
    /// still be read, but resets the connection once both directions are shut.
    pub fn shutdown(&mut self, id: ConnectionId, how: Shutdown) -> Result<(), Error> {
        self.held(id)?;
        let mut result = Err(Error::NotConnected);
        self.visit(id.index, |connection, shared| {
            result = connection.shutdown(shared, how);
        });
        result
    }

    /// Takes the error that the next read or write would otherwise report.
    pub fn take_error(&mut self, id: ConnectionId) -> Option<Error> {
        self.held(id).ok()?.0.take_error()
    }

    /// The connection's options, unless it is gone.
    pub fn options(&self, id: ConnectionId) -> Option<Options> {
        self.get(id).map(|connection| connection.options.get())
    }

    /// Changes the connection's options, with immediate effect.
    pub fn set_options(&mut self, id: ConnectionId, options: Options) {
        if self.held(id).is_ok() {
            self.visit(id.index, |connection, shared| {
                connection.set_options(shared, options)
            });
        }
    }

    /// Whether the next data will be acknowledged without waiting for a reply to carry that.
    pub fn quickack(&self, id: ConnectionId) -> bool {
        self.get(id).is_none_or(Connection::quickack)
    }

    /// Sends any delayed acknowledgement and stops delaying them, or starts to. As with Linux's
    /// `TCP_QUICKACK`, the traffic that follows may change that again.
    pub fn set_quickack(&mut self, id: ConnectionId, on: bool) {
        if self.held(id).is_ok() {
            self.visit(id.index, |connection, _| connection.set_quickack(on));
        }
    }

    /// Gives up a connection, as every connection must be, failed ones too. What was written is
    /// still delivered, unless data is unread or the linger time is zero: then it is reset.
    pub fn close(&mut self, id: ConnectionId) {
        if self.held(id).is_ok() {
            self.visit(id.index, Connection::close);
        }
    }

    /// Whether nothing that was written, nor a FIN, still waits for acknowledgement. After
    /// [`Self::close`], a writable or a released event says when this has become true.
    pub fn is_flushed(&self, id: ConnectionId) -> bool {
        self.get(id).is_none_or(Connection::is_flushed)
    }

    /// Whether that holds for every connection, and every reset has gone out. It looks at them all.
    pub fn all_flushed(&self) -> bool {
        self.shared.replies.is_empty()
            && (self.entries.iter()).all(|(_, entry)| entry.connection.is_flushed())
    }

    /// The bytes written to all connections that peers have yet to acknowledge. It looks at them all.
    pub fn unacknowledged(&self) -> u64 {
        let each = self
            .entries
            .iter()
            .map(|(_, entry)| entry.connection.unacknowledged());
        each.map(u64::from).sum()
    }

    /// Closes every listener and connection, as the exit of a process does. From then on the
    /// memory limit resets none, so the caller must bound its wait for them.
    pub fn close_all(&mut self) {
        self.relieve_at = NEVER;
        for id in self.listeners.ids() {
            self.close_listener(id);
        }
        for id in self.ids(|_| true) {
            self.close(id);
        }
    }

    pub(super) fn get(&self, id: ConnectionId) -> Option<&Connection> {
        self.entry(id).map(|entry| &entry.connection)
    }

    /// The connection, unless its owner has closed it.
    pub(super) fn held(
        &mut self,
        id: ConnectionId,
    ) -> Result<(&mut Connection, &mut Shared), Error> {
        match self.entries.get_mut(id.index) {
            Some(entry) if entry.serial == id.serial && !entry.connection.is_orphan() => {
                Ok((&mut entry.connection, &mut self.shared))
            }
            _ => Err(Error::NotConnected),
        }
    }

    pub(super) fn reading<R>(
        &mut self,
        id: ConnectionId,
        f: impl FnOnce(&mut Connection, &mut Shared) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let (connection, shared) = self.held(id)?;
        let result = f(connection, shared)?;
        if connection.owes_ack() {
            self.mark_dirty(id.index);
        }
        self.changed.insert(id.index);
        Ok(result)
    }

    pub(super) fn writing<R>(
        &mut self,
        id: ConnectionId,
        f: impl FnOnce(&mut Connection, &mut Shared) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let (connection, shared) = self.held(id)?;
        let result = f(connection, shared)?;
        self.mark_dirty(id.index);
        Ok(result)
    }
}
