//! Sends answers, so that clients that do not read them starve no other.
//!
//! Clients check that an answer comes from the legacy socket, so all answers share its send buffer,
//! and each stays there until it is read. Linux tells only the total. While that is small, nothing
//! is counted. Beyond it, each answer is given a moment to be read before the next is sent, so that
//! any growth can be charged to the client that caused it.

use std::io;
use std::os::fd::BorrowedFd;
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::SocketAddrUnix;
use rustix::net::sockopt::set_socket_send_buffer_size_force;
use socket2::Socket;
use usnet_channel::control::transport;

use super::ClientId;
use crate::bridge::sys::unread_bytes;

/// The send buffer to ask for. Without privilege, `net.core.wmem_max` limits it.
const BUFFER_BYTES: usize = 8 << 20;
/// The unread answers that are charged to nobody.
const FREE_BYTES: usize = 64 << 10;
/// The answers that one client may leave unread beyond that.
const CLIENT_ANSWERS: usize = 8;
/// One user may leave this fraction of the buffer unread.
const USER_SHARES: usize = 8;
/// How long an answer is given to be read.
const PATIENCE: Duration = Duration::from_millis(20);
const CHECK_INTERVAL: Duration = Duration::from_micros(100);

/// Makes room for unread answers. It gets the most with `CAP_NET_ADMIN`.
pub(in crate::bridge) fn enlarge_buffer(socket: &Socket) -> io::Result<()> {
    set_socket_send_buffer_size_force(socket, BUFFER_BYTES)
        .or_else(|_| socket.set_send_buffer_size(BUFFER_BYTES))
}

/// An answer that was not read in time.
struct Charge {
    uid: u32,
    /// None once the client has shown that it reads.
    client: Option<SocketAddrUnix>,
    bytes: usize,
}

/// Who has left which answers unread.
pub(super) struct Answers {
    user_bytes: usize,
    /// The total when it was last looked at.
    unread: usize,
    /// Oldest first. Together they take no more than the buffer, which bounds their number.
    charges: Vec<Charge>,
}

impl Answers {
    pub(super) fn new(socket: &Socket) -> io::Result<Self> {
        Ok(Self {
            user_bytes: socket.send_buffer_size()? / USER_SHARES,
            unread: 0,
            charges: Vec::new(),
        })
    }

    /// Sends an answer, unless the client or its user has left too many unread.
    pub(super) fn send(
        &mut self,
        socket: &Socket,
        client: &ClientId,
        answer: &[u8],
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let before = unread_bytes(socket)?;
        if !self.admit(client, before) {
            return Err(io::Error::other("it must read its earlier answers first"));
        }
        transport::send_bytes(socket, Some(&client.address), answer, descriptors)?;
        if before > FREE_BYTES {
            let deadline = Instant::now() + PATIENCE;
            while unread_bytes(socket)? > before && Instant::now() < deadline {
                thread::sleep(CHECK_INTERVAL);
            }
            self.settle(client, unread_bytes(socket)?);
        }
        Ok(())
    }

    fn admit(&mut self, client: &ClientId, unread: usize) -> bool {
        self.credit_reads(unread);
        let of_user = || self.charges.iter().filter(|it| it.uid == client.uid);
        let of_client = of_user().filter(|charge| charge.is_to(client));
        let bytes: usize = of_user().map(|charge| charge.bytes).sum();
        of_client.count() < CLIENT_ANSWERS && bytes < self.user_bytes
    }

    /// Settles the answer that `client` was just sent, by the total that is `unread` now.
    fn settle(&mut self, client: &ClientId, unread: usize) {
        let bytes = unread.saturating_sub(self.unread);
        self.credit_reads(unread);
        if bytes > 0 {
            self.charges.push(Charge {
                uid: client.uid,
                client: Some(client.address.clone()),
                bytes,
            });
        } else if let Some(charge) = self.charges.iter_mut().find(|it| it.is_to(client)) {
            // Only one, since the total may have stayed level by another client's late reading.
            charge.client = None;
        }
    }

    /// Takes a fall of the total for the reading of the latest answers. A slow client reads soon,
    /// and one that has left its answers for long is unlikely to.
    fn credit_reads(&mut self, unread: usize) {
        let mut read = self.unread.saturating_sub(unread);
        self.unread = unread;
        if unread <= FREE_BYTES {
            self.charges.clear();
        }
        while read > 0
            && let Some(latest) = self.charges.last_mut()
        {
            let part = read.min(latest.bytes);
            read -= part;
            latest.bytes -= part;
            self.charges.pop_if(|latest| latest.bytes == 0);
        }
    }
}

impl Charge {
    fn is_to(&self, client: &ClientId) -> bool {
        self.uid == client.uid && self.client.as_ref() == Some(&client.address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANSWER: usize = 4 << 10;

    fn under_pressure() -> Answers {
        Answers {
            user_bytes: 4 * CLIENT_ANSWERS * ANSWER,
            unread: FREE_BYTES + 1,
            charges: Vec::new(),
        }
    }

    fn client(uid: u32, number: usize) -> ClientId {
        let address = SocketAddrUnix::new(format!("/run/{number}")).unwrap();
        ClientId { uid, address }
    }

    /// Tells whether a client that does not read in time is answered, while `unread` bytes are.
    fn ask(answers: &mut Answers, client: &ClientId, unread: &mut usize) -> bool {
        let is_sent = answers.admit(client, *unread);
        if is_sent {
            *unread += ANSWER;
            answers.settle(client, *unread);
        }
        is_sent
    }

    #[test]
    fn each_client_and_each_user_has_a_share() {
        let mut answers = under_pressure();
        let mut unread = answers.unread;
        let sent = [0, 1, 2, 3, 4].map(|number| {
            let asks = (0..100).filter(|_| ask(&mut answers, &client(1, number), &mut unread));
            asks.count()
        });
        assert_eq!(sent, [8, 8, 8, 8, 0]);
        assert!(answers.admit(&client(2, 0), unread));
        assert!(answers.admit(&client(1, 0), FREE_BYTES));
    }

    #[test]
    fn a_client_that_always_reads_late_is_not_taken_for_one_that_never_does() {
        let mut answers = under_pressure();
        let mut unread = answers.unread;
        let (slow, deaf) = (client(1, 0), client(1, 1));
        let mut left_unread = 0;
        for _ in 0..1000 {
            assert!(ask(&mut answers, &slow, &mut unread));
            unread -= ANSWER;
            left_unread += usize::from(ask(&mut answers, &deaf, &mut unread));
        }
        assert_eq!(left_unread, CLIENT_ANSWERS);
    }
}
