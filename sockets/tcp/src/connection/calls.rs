//! The owner's calls on a connection, with Linux's results.

use std::net::Shutdown;

use super::{Connection, News, Shared};
use crate::queue::copy;
use crate::receiver::DUE;
use crate::seq::count;
use crate::settings::CompactOptions;
use crate::time::NEVER;
use crate::{Error, Options};

impl Connection {
    pub(crate) fn is_read_closed(&self) -> bool {
        self.receiver.has_fin || self.is_read_shut || self.is_over()
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.receiver.unread() > 0 || self.is_read_closed()
    }

    pub(crate) fn is_write_closed(&self) -> bool {
        self.is_over() || self.sender.is_closed()
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.is_write_closed() || !self.is_opening() && self.sender.room() > 0
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.is_over() || self.sender.is_flushed() && !self.owes_reset
    }

    pub(crate) fn unacknowledged(&self) -> u32 {
        self.sender.queued()
    }

    pub(crate) fn has_error(&self) -> bool {
        self.error.is_some()
    }

    pub(crate) fn take_error(&mut self) -> Option<Error> {
        self.error.take().or_else(|| self.soft_error.take())
    }

    /// Whether there is data to read, rather than the end of the stream.
    fn has_data(&mut self) -> Result<bool, Error> {
        if self.receiver.unread() > 0 || self.receiver.has_fin {
            Ok(self.receiver.unread() > 0)
        } else if self.is_read_closed() {
            let error = self
                .error
                .take()
                .or(self.was_cancelled.then_some(Error::NotConnected));
            error.map_or(Ok(false), Err)
        } else {
            Err(Error::WouldBlock)
        }
    }

    pub(crate) fn read_with<R>(
        &mut self,
        shared: &mut Shared,
        f: impl FnOnce(&[u8]) -> (usize, R),
    ) -> Result<R, Error> {
        if !self.has_data()? {
            return Ok(f(&[]).1);
        }
        let result = self.receiver.read_with(&mut shared.pool, f);
        if self.is_idle {
            self.receiver.shrink();
        }
        Ok(result)
    }

    pub(crate) fn read(&mut self, shared: &mut Shared, buffer: &mut [u8]) -> Result<usize, Error> {
        let mut filled = 0;
        loop {
            filled += self.read_with(shared, |data| {
                let len = copy(data, &mut buffer[filled..]);
                (len, len)
            })?;
            if filled == buffer.len() || self.receiver.unread() == 0 {
                return Ok(filled);
            }
        }
    }

    pub(crate) fn peek(&mut self, buffer: &mut [u8]) -> Result<usize, Error> {
        self.has_data().map(|_| self.receiver.peek(buffer))
    }

    /// Whether reading has made a window update due.
    pub(crate) fn owes_ack(&self) -> bool {
        self.receiver.ack_at == DUE
    }

    fn check_writable(&mut self, shared: &Shared) -> Result<(), Error> {
        self.sender.tune(shared.allowance());
        if self.is_write_closed() {
            Err(self.error.take().unwrap_or(Error::BrokenPipe))
        } else if self.is_writable() {
            Ok(())
        } else {
            self.writer_waits = true;
            Err(Error::WouldBlock)
        }
    }

    pub(crate) fn write_with<R>(
        &mut self,
        shared: &mut Shared,
        f: impl FnOnce(&mut [u8]) -> (usize, R),
    ) -> Result<R, Error> {
        self.check_writable(shared)?;
        let result = self.sender.write_with(&mut shared.pool, f);
        self.writer_waits |= self.sender.room() == 0;
        result
    }

    pub(crate) fn write(&mut self, shared: &mut Shared, data: &[u8]) -> Result<usize, Error> {
        if data.is_empty() && !self.is_write_closed() && !self.is_opening() {
            return Ok(0);
        }
        self.check_writable(shared)?;
        let result = self.sender.write(&mut shared.pool, data);
        self.writer_waits |= self.sender.room() == 0;
        result
    }

    pub(crate) fn set_options(&mut self, shared: &Shared, options: Options) {
        let old = std::mem::replace(&mut self.options, CompactOptions::new(options)).get();
        if options.receive_buffer != old.receive_buffer {
            let max = count(shared.config.receive_buffer);
            (self.receiver).set_buffer_size(options.fixed_receive_buffer(), max);
        }
        if options.send_buffer != old.send_buffer {
            let max = count(shared.config.send_buffer);
            self.sender
                .set_buffer_size(options.fixed_send_buffer(), max);
            let has_room = self.sender.room() > 0;
            self.news.writable |= self.writer_waits && has_room;
            self.writer_waits = !has_room;
        }
    }

    pub(crate) fn quickack(&self) -> bool {
        !self.receiver.delays_acks
    }

    pub(crate) fn set_quickack(&mut self, on: bool) {
        self.receiver.delays_acks = !on;
        if on && self.receiver.rcv_nxt != self.receiver.last_ack_sent {
            self.receiver.ack_at = DUE;
        }
    }

    /// The FIN is only a number, so this needs no memory.
    pub(crate) fn shutdown(&mut self, shared: &mut Shared, how: Shutdown) -> Result<(), Error> {
        if self.is_over() {
            self.was_cancelled &= how == Shutdown::Write;
            return Err(Error::NotConnected);
        }
        if self.is_opening() {
            self.abort(shared, Error::ConnectionReset);
            self.was_cancelled = true;
            return Ok(());
        }
        self.news = News::ALL;
        self.is_read_shut |= how != Shutdown::Write;
        if how != Shutdown::Read && !self.sender.is_closed() {
            self.state = self.state.after_close();
            self.sender.close();
        }
        Ok(())
    }

    pub(crate) fn close(&mut self, shared: &mut Shared) {
        // Data that nobody read is lost, and a FIN would hide that from the peer (RFC 2525, 2.17).
        let is_abortive = self
            .options
            .get()
            .linger
            .is_some_and(|linger| linger.is_zero());
        self.owes_reset = is_abortive || self.receiver.unread() > 0;
        // Once both ends have said all, there is nothing left to abort (RFC 9293, 3.10.5).
        let has_both_fins = self.receiver.has_fin && self.sender.has_sent_fin();
        if is_abortive && has_both_fins && self.receiver.unread() == 0 {
            self.end(shared, None);
        }
        self.receiver.drop_held_data(&mut shared.pool);
        if !self.owes_reset {
            self.owes_reset = self.shutdown(shared, Shutdown::Both).is_err();
        }
        self.is_read_shut = true;
        self.waiting_since = NEVER;
        self.orphaned_at = shared.now;
        self.news = News::default();
    }
}
