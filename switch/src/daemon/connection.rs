//! One client's connection to the control socket, and the messages that come off it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;
use usnet_channel::control::transport::{self, MAX_REQUEST_LEN};
use usnet_channel::control::{Code, Feature, MAX_RULES, Refusal};

use crate::allowance::Allowance;
use crate::client_fd::ClientFd;

const REQUESTS_PER_SECOND: u64 = 10_000;
const REQUEST_INTERVAL: Duration = Duration::from_micros(1_000_000 / REQUESTS_PER_SECOND);
const REQUEST_BURST: u32 = 20_000;

/// It may hold descriptors of any kind, so dropping it is an errand.
pub(crate) struct Connection {
    pub(super) socket: Arc<ClientFd>,
    pub(super) greeted: bool,
    /// The client is in another network namespace.
    pub(super) is_foreign: bool,
    allowance: Allowance,
    /// A message has come since this was last cleared.
    pub(super) has_spoken: bool,
    /// It has yet to be told of the network as it is now.
    pub(super) behind: bool,
    /// Those that both sides have.
    pub(super) features: Vec<Feature>,
    /// A message that has been received and is to be answered later.
    pub(super) postponed: Option<Message>,
}

/// What a client has sent.
pub(super) struct Message {
    pub(super) received: Instant,
    pub(super) text: Vec<u8>,
    pub(super) passed: Vec<ClientFd>,
    /// Why it is refused unread.
    pub(super) refusal: Option<Refusal>,
    /// The socket in whose queue it still lies, if there was no room for its descriptors.
    pub(super) queued_on: Option<Arc<ClientFd>>,
}

impl Message {
    /// Closes what nobody has taken of it, which may wait.
    pub(super) fn dispose(self) {
        if let Some(socket) = &self.queued_on {
            crate::client_fd::without_lingering(|| transport::discard(socket));
        }
    }
}

impl Connection {
    pub(super) fn new(socket: Socket, is_foreign: bool) -> Self {
        Self {
            socket: Arc::new(socket.into()),
            greeted: false,
            is_foreign,
            allowance: Allowance::new(REQUEST_INTERVAL, REQUEST_BURST, Instant::now()),
            has_spoken: false,
            behind: false,
            features: Vec::new(),
            postponed: None,
        }
    }

    /// Fails with `WouldBlock` if there is none yet, and otherwise if there will be none.
    pub(super) fn next_message(&mut self) -> io::Result<Message> {
        if let Some(message) = self.postponed.take() {
            return Ok(message);
        }
        let mut buffer = [0; MAX_REQUEST_LEN];
        let packet = transport::receive_intact(&self.socket, &mut buffer)?;
        let received = Instant::now();
        self.has_spoken = true;
        let refusal = if !self.allowance.allows(received) {
            let message = format!("over {REQUESTS_PER_SECOND} requests a second; slow down");
            Some(Refusal::new(Code::Quota, message))
        } else if packet.truncated {
            let message = format!(
                "a request has at most {MAX_REQUEST_LEN} bytes and {MAX_RULES} descriptors, \
                 and usnetd needs room for those; split it"
            );
            Some(Refusal::new(Code::Invalid, message))
        } else {
            None
        };
        let message = Message {
            received,
            text: packet.bytes.into(),
            passed: packet.descriptors.into_iter().map(ClientFd::from).collect(),
            refusal,
            queued_on: packet.is_still_queued.then(|| Arc::clone(&self.socket)),
        };
        if message.text.is_empty() {
            // That reads like a hang-up, yet may come with descriptors. They go with the connection.
            self.postponed = Some(message);
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(message)
    }

    pub(super) fn has_hung_up(&self) -> bool {
        let mut watched = [PollFd::new(self, PollFlags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
