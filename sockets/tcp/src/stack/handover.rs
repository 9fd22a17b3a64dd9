//! Passing a port to another process, with no client refused or reset.

use std::time::Duration;

use super::{Holder, ListenerId, Tcp};
use crate::connection::Connection;
use crate::segment::{Control, Header};
use crate::seq::count;
use crate::{Error, Options, Unaccepted};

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

    /// Resets an exported connection that nobody takes. Its peer may have had all its data
    /// acknowledged, and would wait for ever.
    pub fn refuse(&mut self, unaccepted: &Unaccepted) {
        let received = count(unaccepted.data.len()) + u32::from(unaccepted.has_fin);
        let ack = unaccepted.agreement.irs + 1 + received;
        let reset = Header::new(Control::Rst, unaccepted.iss + 1, Some(ack), 0);
        self.shared
            .reply(&unaccepted.flow, Options::default().ip_fields(), reset);
    }

    /// Gives a connection from another stack to the listener for its address, whatever the backlog.
    ///
    /// # Errors
    ///
    /// [`Error::ConnectionRefused`] if there is no such listener, [`Error::AddrNotAvailable`] if
    /// the connection exists here, and [`Error::OutOfMemory`] at either limit of the stack.
    /// In the first and last case the peer is reset.
    pub fn import(&mut self, now: Duration, unaccepted: Unaccepted) -> Result<(), Error> {
        self.set_time(now);
        let flow = unaccepted.flow;
        let Some(listener) = self.listeners.find(flow.local) else {
            self.refuse(&unaccepted);
            return Err(Error::ConnectionRefused);
        };
        if self.flows.contains_key(&flow) {
            return Err(Error::AddrNotAvailable);
        } else if self.is_full() {
            self.refuse(&unaccepted);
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
