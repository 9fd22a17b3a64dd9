//! Passing a port to another process, with no client refused or reset.

use std::time::Duration;

use super::{Holder, ListenerId, Tcp};
use crate::connection::Connection;
use crate::{Error, Unaccepted};

impl<T: Default> Tcp<T> {
    /// Says whether another stack has connections on this local port too. If so, a segment for a
    /// connection that is unknown here is dropped, where it would be answered with a reset.
    pub fn set_port_shared(&mut self, port: u16, is_shared: bool) {
        match is_shared {
            true => self.shared_ports.insert(port),
            false => self.shared_ports.remove(&port),
        };
    }

    /// Takes the connections that closing the listener would reset, half-open ones included, for
    /// another stack to [`import`](Self::import). They are forgotten here, and nothing is sent.
    pub fn export_unaccepted(&mut self, now: Duration, listener: ListenerId) -> Vec<Unaccepted> {
        self.set_time(now);
        let mut exported = Vec::new();
        for id in self.disown_unaccepted(listener) {
            self.visit(id.index, |connection, shared| {
                exported.extend(connection.export(shared));
            });
        }
        exported
    }

    /// Gives a connection from another stack to the listener for its address, whatever the backlog.
    ///
    /// # Errors
    ///
    /// [`Error::ConnectionRefused`] if there is no such listener, [`Error::AddrNotAvailable`] if
    /// the connection exists here, and [`Error::OutOfMemory`] at either limit of the stack.
    pub fn import(&mut self, now: Duration, unaccepted: Unaccepted) -> Result<(), Error> {
        self.set_time(now);
        let flow = unaccepted.flow;
        let listener = (self.listeners.find(flow.local)).ok_or(Error::ConnectionRefused)?;
        if self.flows.contains_key(&flow) {
            return Err(Error::AddrNotAvailable);
        } else if self.is_full() {
            return Err(Error::OutOfMemory);
        }
        let options = self.listeners.all[listener].options;
        let connection = Connection::import(&mut self.shared, options, &unaccepted)?;
        self.time_wait.take(&flow);
        self.listeners.all[listener].half_open += 1;
        let index = self.insert(connection, T::default(), Holder::HalfOpen(listener));
        self.settle(index);
        Ok(())
    }
}
