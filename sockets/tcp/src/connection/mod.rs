//! One connection: its transmission control block, and how it begins and ends.

mod calls;
mod handover;
mod input;
mod opening;
mod output;
mod proxying;
mod timers;

use std::collections::VecDeque;
use std::time::Duration;

use self::opening::Opening;
pub(crate) use self::output::Turn;
use crate::buffers::ChunkPool;
use crate::handshake::{self, Origin};
use crate::queue::GUARANTEED_LEN;
use crate::receiver::Receiver;
use crate::segment::{Control, Header, IpFields};
use crate::sender::Sender;
use crate::seq::count;
use crate::settings::CompactOptions;
use crate::time::{Micros, NEVER};
use crate::time_wait::TimeWaitRecord;
use crate::timestamps::Timestamps;
use crate::{Config, Counters, Error, Flow, Options, Status, TcpState};

/// Bounds the replies that wait for the link, beyond one for each connection.
const MAX_REPLIES: usize = 4096;
/// Under pressure a queue may take this fraction of the memory that is left, so that however many
/// are greedy, some remains for the next.
const SHARES: usize = 16;

/// A segment without data that is sent once, before anything else.
pub(crate) struct Reply {
    pub(crate) flow: Flow,
    pub(crate) ip: IpFields,
    pub(crate) header: Header,
}

/// What all connections of a stack use.
pub(crate) struct Shared {
    pub(crate) config: Config,
    /// The latest time that the stack was told.
    pub(crate) now: Micros,
    /// How long a bare acknowledgement may have waited before the stack is given it.
    pub(crate) ack_lag: Micros,
    pub(crate) pool: ChunkPool,
    pub(crate) counters: Counters,
    pub(crate) replies: VecDeque<Reply>,
    pub(crate) connections: usize,
}

impl Shared {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            now: 0,
            ack_lag: 0,
            pool: ChunkPool::new(config.memory_limit),
            counters: Counters::default(),
            replies: VecDeque::new(),
            connections: 0,
            config,
        }
    }

    /// How much one queue may hold, if the stack is short of memory.
    #[inline]
    fn allowance(&self) -> Option<u32> {
        let share =
            || count((self.pool.available() / SHARES).clamp(GUARANTEED_LEN, u32::MAX as usize));
        self.pool.is_under_pressure().then(share)
    }

    pub(crate) fn reply(&mut self, flow: &Flow, ip: IpFields, header: impl Into<Option<Header>>) {
        let Some(header) = header.into() else {
            return;
        };
        let has_room = self.replies.len() < MAX_REPLIES + self.connections;
        if has_room && self.replies.try_reserve(1).is_ok() {
            let flow = *flow;
            self.replies.push_back(Reply { flow, ip, header });
        } else {
            self.counters.replies_dropped += 1;
        }
    }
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
    pub(crate) options: CompactOptions,
    pub(crate) news: News,
    pub(crate) state: TcpState,
    receiver: Receiver,
    sender: Sender,
    /// Present in SYN-SENT and SYN-RECEIVED.
    opening: Option<Box<Opening>>,
    /// Present if both ends use them.
    timestamps: Option<Timestamps>,
    uses_ecn: bool,
    /// The packets of data that were sent again.
    retransmissions: u32,

    /// The reason for the end, until it has been reported.
    error: Option<Error>,
    /// What the network last complained of, to report in place of a timeout.
    soft_error: Option<Error>,
    is_read_shut: bool,
    /// Whether the owner shut it down before it was established.
    was_cancelled: bool,
    /// When the owner closed it, or [`NEVER`].
    pub(crate) orphaned_at: Micros,
    /// A reset is to follow whatever data can go at once.
    owes_reset: bool,
    writer_waits: bool,

    heard_at: Micros,
    /// Since when we have waited for the peer with no progress.
    waiting_since: Micros,
    /// When the next segment that may be forged can have an answer.
    challenge_at: Micros,
    /// How many keepalive probes are unanswered, and when the last was due.
    keepalives: u32,
    keepalive_sent_at: Micros,
    owes_probe: bool,
    /// Whether it has freed its spare memory since it last heard from the peer.
    is_idle: bool,
}

impl Connection {
    /// A connection in SYN-SENT, or in SYN-RECEIVED if it answers `syn`.
    pub(crate) fn open(
        shared: &Shared,
        flow: Flow,
        options: Options,
        origin: Origin,
        syn: Option<&Header>,
    ) -> Self {
        let (now, config) = (shared.now, &shared.config);
        let ours = handshake::syn(now, config, &options, &flow, origin, syn);
        let (receive_buffer, send_buffer) =
            (count(config.receive_buffer), count(config.send_buffer));
        let mut connection = Self {
            flow,
            options: CompactOptions::new(options),
            news: News::default(),
            state: TcpState::SynSent,
            receiver: Receiver::new(options.fixed_receive_buffer(), receive_buffer),
            sender: Sender::new(origin.iss, options.fixed_send_buffer(), send_buffer),
            opening: Some(Box::new(Opening::new(ours, origin))),
            timestamps: (ours.timestamps).map(|_| Timestamps::new(now, origin.timestamp_offset, 0)),
            uses_ecn: false,
            retransmissions: 0,
            error: None,
            soft_error: None,
            is_read_shut: false,
            was_cancelled: false,
            orphaned_at: NEVER,
            owes_reset: false,
            writer_waits: false,
            heard_at: now,
            waiting_since: now,
            challenge_at: 0,
            keepalives: 0,
            keepalive_sent_at: 0,
            owes_probe: false,
            is_idle: false,
        };
        if let Some(syn) = syn {
            connection.synchronize(shared, &ours, syn);
            connection.state = TcpState::SynReceived;
        }
        connection
    }

    pub(crate) fn is_opening(&self) -> bool {
        self.opening.is_some()
    }

    pub(crate) fn is_over(&self) -> bool {
        self.state.is_over()
    }

    /// Whether the owner has closed it.
    pub(crate) fn is_orphan(&self) -> bool {
        self.orphaned_at != NEVER
    }

    pub(crate) fn status(&self) -> Status {
        Status {
            flow: self.flow,
            state: self.state,
            snd_una: (self.sender.snd_una - u32::from(self.is_opening())).0,
            snd_nxt: self.sender.snd_nxt.0,
            rcv_nxt: self.receiver.rcv_nxt.0,
            rtt: self.sender.rtt.measured().map(Duration::from_micros),
            unacknowledged: self.sender.queued(),
            unread: self.receiver.unread(),
            send_buffer: self.sender.capacity,
            receive_buffer: self.receiver.buffer_size(),
            mss: self.sender.mss(),
            rtt_variance: Duration::from_micros(self.sender.rtt.deviation),
            snd_wnd: self.sender.snd_wnd,
            rcv_wnd: self.receiver.rcv_wnd(),
            cwnd: self.sender.cwnd(),
            retransmissions: self.retransmissions,
            is_unaccepted: false,
        }
    }

    /// What remains of a connection in TIME-WAIT.
    pub(crate) fn time_wait_record(&self) -> Option<TimeWaitRecord> {
        (self.state == TcpState::TimeWait).then(|| TimeWaitRecord {
            snd_nxt: self.sender.snd_nxt,
            rcv_nxt: self.receiver.rcv_nxt,
            timestamps: self.timestamps,
            ip: self.options.ip_fields(),
        })
    }

    /// Whether something that was written is not acknowledged.
    pub(crate) fn has_undelivered(&self) -> bool {
        self.sender.queued() > 0
    }

    /// Drops the data out of order, if the hole before it has not shrunk since `time`.
    pub(crate) fn drop_reassembly_stalled_since(&mut self, shared: &mut Shared, time: Micros) {
        if (self.receiver.stalled_since()).is_some_and(|since| since <= time) {
            self.receiver.drop_held_data(&mut shared.pool);
            shared.counters.reassemblies_dropped += 1;
        }
    }

    pub(crate) fn set_link_mss(&mut self, config: &Config) {
        (self.sender).set_link_mss(handshake::link_mss(config, &self.flow));
    }

    pub(crate) fn limit_mtu(&mut self, mtu: u16) {
        (self.sender).set_link_mss(mtu.saturating_sub(self.flow.header_len()));
    }

    fn reply(&self, shared: &mut Shared, header: impl Into<Option<Header>>) {
        shared.reply(&self.flow, self.options.ip_fields(), header);
    }

    /// Ends the connection without a word to the peer. What has arrived can still be read.
    fn end(&mut self, shared: &mut Shared, error: Option<Error>) {
        if !self.is_over() {
            self.state = TcpState::Closed;
        }
        shared.counters.undelivered += u64::from(self.sender.queued() > 0);
        self.error = error;
        self.opening = None;
        self.news = News::ALL;
        self.sender.discard(&mut shared.pool);
        self.receiver.drop_held_data(&mut shared.pool);
    }

    /// Ends the connection, with a reset if the peer knows of it (RFC 9293, 3.10.5).
    pub(crate) fn abort(&mut self, shared: &mut Shared, error: Error) {
        if self.is_over() {
            return;
        }
        if self.state != TcpState::SynSent {
            let mut reset = self.header(shared.now, self.sender.bare_seq());
            reset.control = Control::Rst;
            reset.window = 0;
            self.reply(shared, reset);
        }
        self.end(shared, Some(error));
    }

    /// Ends a connection whose state can no longer be trusted.
    pub(crate) fn abandon(&mut self, shared: &mut Shared) {
        self.discard_unread(shared);
        self.receiver.has_fin = false;
        self.abort(shared, Error::ConnectionAborted);
        self.end(shared, Some(Error::ConnectionAborted));
    }

    pub(crate) fn discard_unread(&mut self, shared: &mut Shared) {
        self.receiver.discard(&mut shared.pool);
    }
}
