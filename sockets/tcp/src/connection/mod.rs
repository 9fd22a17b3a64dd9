//! One connection: its two halves, its handshake, and how it ends.

mod calls;
mod input;
mod output;
mod timers;

use std::collections::VecDeque;

pub(crate) use self::output::Turn;
use crate::engine::{Host, Phase};
use crate::handshake;
use crate::receiver::Receiver;
use crate::segment::{Control, Header};
use crate::sender::Sender;
use crate::seq::Seq;
use crate::time::{Micros, NEVER};
use crate::{Config, Counters, Error, Flow, Options};

/// Bounds the replies that wait for the link, beyond one for each connection.
const MAX_REPLIES: usize = 4096;

/// What all connections of a stack use.
pub(crate) struct Shared {
    pub(crate) config: Config,
    /// The latest time that the stack was told.
    pub(crate) now: Micros,
    pub(crate) host: Host,
    pub(crate) counters: Counters,
    /// Segments without data that are sent once, before anything else.
    pub(crate) replies: VecDeque<(Flow, Header)>,
    pub(crate) connections: usize,
}

impl Shared {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            now: 0,
            host: Host::new(config.receive_buffer),
            counters: Counters::default(),
            replies: VecDeque::new(),
            connections: 0,
            config,
        }
    }

    pub(crate) fn is_short_of_memory(&self) -> bool {
        self.host.chunks.lent() >= self.config.memory_limit
    }

    pub(crate) fn reply(&mut self, flow: &Flow, header: impl Into<Option<Header>>) {
        if self.replies.len() < MAX_REPLIES + self.connections {
            (self.replies).extend(header.into().map(|header| (*flow, header)));
        } else {
            self.counters.replies_dropped += 1;
        }
    }
}

/// Our SYN, until it is acknowledged.
struct Opening {
    syn: Header,
    is_due: bool,
    sends: u8,
    sent_at: Micros,
    resend_at: Micros,
}

/// What the owner has yet to be told.
#[derive(Clone, Copy, Default)]
pub(crate) struct News {
    pub(crate) readable: bool,
    pub(crate) writable: bool,
}

impl News {
    const ALL: Self = Self {
        readable: true,
        writable: true,
    };
}

pub(crate) struct Connection {
    pub(crate) flow: Flow,
    pub(crate) options: Options,
    pub(crate) news: News,
    receiver: Receiver,
    sender: Sender,
    opening: Option<Box<Opening>>,

    /// The reason for the end, until it has been reported.
    error: Option<Error>,
    /// What the network last complained of, to report in place of a timeout.
    soft_error: Option<Error>,
    read_shut: bool,
    /// The owner has closed it.
    pub(crate) is_orphan: bool,
    pub(crate) orphaned_at: Micros,
    /// A reset is to follow whatever data can go at once.
    resets: bool,
    writer_waits: bool,

    heard_at: Micros,
    /// Since when we have waited for the peer with no progress.
    waiting_since: Micros,
    /// When the next segment that may be forged can have an answer.
    challenge_at: Micros,
    keepalives: u32,
    keepalive_sent_at: Micros,
    owes_probe: bool,
    /// Whether it has shed its memory since it last heard from the peer.
    is_resting: bool,
}

impl Connection {
    fn new(shared: &Shared, flow: Flow, options: Options, initial: Seq) -> Self {
        let config = &shared.config;
        Self {
            flow,
            options,
            news: News::default(),
            receiver: Receiver::new(config.receive_buffer, handshake::link_mss(config, &flow)),
            sender: Sender::new(&flow, initial, config.send_buffer),
            opening: Some(Box::new(Opening {
                syn: handshake::syn(config, &flow, initial, None),
                is_due: true,
                sends: 0,
                sent_at: 0,
                resend_at: NEVER,
            })),
            error: None,
            soft_error: None,
            read_shut: false,
            is_orphan: false,
            orphaned_at: NEVER,
            resets: false,
            writer_waits: false,
            heard_at: shared.now,
            waiting_since: shared.now,
            challenge_at: 0,
            keepalives: 0,
            keepalive_sent_at: 0,
            owes_probe: false,
            is_resting: false,
        }
    }

    pub(crate) fn connect(
        shared: &mut Shared,
        flow: Flow,
        options: Options,
        initial: Seq,
    ) -> Result<Self, Error> {
        let mut connection = Self::new(shared, flow, options, initial);
        connection.receiver.connect(&mut shared.host)?;
        Ok(connection)
    }

    /// A half-open connection, which has no engine and no buffer yet.
    pub(crate) fn answer(
        shared: &mut Shared,
        flow: Flow,
        options: Options,
        initial: Seq,
        syn: &Header,
    ) -> Self {
        let mut connection = Self::new(shared, flow, options, initial);
        connection.answer_syn(shared, syn);
        connection
    }

    pub(crate) fn phase(&self) -> Phase {
        self.receiver.phase
    }

    pub(crate) fn is_opening(&self) -> bool {
        self.opening.is_some()
    }

    pub(crate) fn is_over(&self) -> bool {
        self.receiver.is_over()
    }

    /// Our next sequence number, and the peer's.
    pub(crate) fn positions(&self) -> (Seq, Seq) {
        (self.sender.next, self.receiver.next)
    }

    /// How much of what was written is not acknowledged.
    pub(crate) fn undelivered(&self) -> usize {
        self.sender.queued() as usize
    }

    pub(crate) fn set_link_mss(&mut self, config: &Config) {
        (self.sender).set_link_mss(handshake::link_mss(config, &self.flow));
    }

    /// Ends the connection without a word to the peer. What has arrived can still be read.
    fn end(&mut self, shared: &mut Shared, error: Option<Error>) {
        if !self.is_over() {
            self.receiver.phase = Phase::Closed;
        }
        (self.error, self.opening, self.news) = (error, None, News::ALL);
        self.sender.discard(&mut shared.host.chunks);
        self.receiver.park(&mut shared.host);
    }

    /// Ends the connection, with a reset if the peer knows of it.
    pub(crate) fn abort(&mut self, shared: &mut Shared, error: Error) {
        if self.is_over() {
            return;
        }
        if self.phase() != Phase::SynSent {
            let (seq, ack) = (self.sender.bare_seq(), self.receiver.next);
            shared.reply(&self.flow, Header::new(Control::Rst, seq, Some(ack), 0));
        }
        self.end(shared, Some(error));
    }

    /// Ends a connection whose state can no longer be trusted.
    pub(crate) fn abandon(&mut self, shared: &mut Shared) {
        self.discard_unread(shared);
        self.receiver.finished = false;
        self.abort(shared, Error::ConnectionAborted);
        self.end(shared, Some(Error::ConnectionAborted));
    }

    pub(crate) fn discard_unread(&mut self, shared: &mut Shared) {
        self.receiver.discard(&mut shared.host);
    }
}
