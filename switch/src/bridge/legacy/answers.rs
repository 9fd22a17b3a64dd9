//! Sends answers, so that clients that do not read them starve no other.
//!
//! Clients check that an answer comes from the legacy socket, so all answers share its send buffer,
//! and each stays there until it is read. Linux tells only the total. While that is small, nothing
//! is counted. Beyond it, each answer is given a moment to be read before the next is sent, so that
//! any growth can be charged to the client that caused it.

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::sockopt::set_socket_send_buffer_size_force;
use socket2::Socket;
use usnet_channel::control::transport;

use super::ClientId;
use crate::bridge::sys::unread_bytes;

/// The send buffer to ask for. Without privilege, `net.core.wmem_max` limits it.
const BUFFER_BYTES: usize = 8 << 20;
/// The unread answers that are charged to nobody.
const FREE_BYTES: usize = 64 << 10;
/// What one client may leave unread beyond that: about ten short answers.
const CLIENT_BYTES: usize = 8 << 10;
/// One user may leave this fraction of the buffer unread.
const USER_SHARES: usize = 8;
/// How long an answer is given to be read.
const PATIENCE: Duration = Duration::from_millis(5);
const CHECK_INTERVAL: Duration = Duration::from_micros(100);

/// Makes room for unread answers. It gets the most with `CAP_NET_ADMIN`.
pub(in crate::bridge) fn enlarge_buffer(socket: &Socket) -> io::Result<()> {
    set_socket_send_buffer_size_force(socket, BUFFER_BYTES)
        .or_else(|_| socket.set_send_buffer_size(BUFFER_BYTES))
}

/// Who has left how many bytes unread.
pub(super) struct Answers {
    user_bytes: usize,
    /// The total when it was last looked at.
    unread: usize,
    clients: HashMap<ClientId, usize>,
    users: HashMap<u32, usize>,
}

impl Answers {
    pub(super) fn new(socket: &Socket) -> io::Result<Self> {
        Ok(Self {
            user_bytes: socket.send_buffer_size()? / USER_SHARES,
            unread: 0,
            clients: HashMap::new(),
            users: HashMap::new(),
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
            self.charge(client, unread_bytes(socket)?);
        }
        Ok(())
    }

    fn admit(&mut self, client: &ClientId, unread: usize) -> bool {
        if unread <= FREE_BYTES {
            self.clients.clear();
            self.users.clear();
        }
        // A slow client reads its answer before it asks again.
        self.credit(client, self.unread.saturating_sub(unread));
        self.unread = unread;
        let of_client = self.clients.get(client).copied().unwrap_or(0);
        let of_user = self.users.get(&client.uid).copied().unwrap_or(0);
        of_client < CLIENT_BYTES && of_user < self.user_bytes
    }

    /// Settles the answer that `client` was just sent, by the total that is `unread` now.
    fn charge(&mut self, client: &ClientId, unread: usize) {
        let growth = unread.saturating_sub(self.unread);
        if growth > 0 {
            *self.clients.entry(client.clone()).or_default() += growth;
            *self.users.entry(client.uid).or_default() += growth;
        } else {
            self.credit(client, self.unread - unread);
            // Answers are read in order, so it has read them all.
            self.clients.remove(client);
        }
        self.unread = unread;
    }

    fn credit(&mut self, client: &ClientId, bytes: usize) {
        let debts = [
            self.clients.get_mut(client),
            self.users.get_mut(&client.uid),
        ];
        for debt in debts.into_iter().flatten() {
            *debt = debt.saturating_sub(bytes);
        }
        if self.clients.get(client) == Some(&0) {
            self.clients.remove(client);
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::net::SocketAddrUnix;

    use super::*;

    const ANSWER: usize = 1 << 10;

    fn under_pressure() -> Answers {
        Answers {
            user_bytes: 4 * CLIENT_BYTES,
            unread: FREE_BYTES + 1,
            clients: HashMap::new(),
            users: HashMap::new(),
        }
    }

    fn client(uid: u32, number: usize) -> ClientId {
        let address = SocketAddrUnix::new(format!("/run/{number}")).unwrap();
        ClientId { uid, address }
    }

    /// How many of a hundred answers are sent to a client that reads none.
    fn left_unread(answers: &mut Answers, client: &ClientId) -> usize {
        let sent = (0..100).filter(|_| {
            let is_sent = answers.admit(client, answers.unread);
            if is_sent {
                answers.charge(client, answers.unread + ANSWER);
            }
            is_sent
        });
        sent.count()
    }

    #[test]
    fn each_client_and_each_user_has_a_share() {
        let mut answers = under_pressure();
        let sent = [0, 1, 2, 3, 4].map(|number| left_unread(&mut answers, &client(1, number)));
        assert_eq!(sent, [8, 8, 8, 8, 0]);
        assert!(answers.admit(&client(2, 0), answers.unread));
        assert!(answers.admit(&client(1, 0), FREE_BYTES));
    }

    #[test]
    fn a_client_that_always_reads_late_is_always_answered() {
        let mut answers = under_pressure();
        let (slow, level) = (client(1, 0), answers.unread);
        for _ in 0..1000 {
            assert!(answers.admit(&slow, level));
            answers.charge(&slow, level + ANSWER);
        }
    }
}
