//! Takes one turn's worth of frames from a stack.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use usnet_channel::{Loan, MAX_LINKS};
use usnet_matcher::{LinkId, StackId};
use usnet_packet::{MAX_FRAME_LEN, Offload};
use usnet_tapdev::Tap;

use super::by_id::Id;
use super::forwarder::{Blocked, Fate, Forwarder, IN_PLACE_LEN, Sender};
use super::{Attention, Drops, FRAMES_PER_TURN, Loss, Pools, Target, Traffic};

/// Large frames end a turn early, so that their sender gets no more than its share.
const BYTES_PER_TURN: u64 = 128 * 1024;

/// The number of an inlet. The kernel has one for each link, and a service one for all.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct InletId(pub(super) usize);

impl InletId {
    pub(super) fn kernel(link: LinkId) -> Self {
        Self(link.0.into())
    }

    pub(super) fn service(id: StackId) -> Self {
        Self(MAX_LINKS + usize::from(id.0))
    }
}

impl Id for InletId {
    #[inline]
    fn index(self) -> usize {
        self.0
    }
}

/// Where a stack's frames come from.
#[expect(clippy::large_enum_variant, reason = "the large one is the common one")]
pub(crate) enum Source {
    Channel(usnet_channel::Inlet),
    Reader(Reader),
}

impl Source {
    pub(crate) fn kernel(link: LinkId, tap: Arc<Tap>) -> Self {
        Self::Reader(Reader {
            link,
            tap,
            buffer: vec![0; MAX_FRAME_LEN].into(),
            held: None,
        })
    }
}

/// The kernel's interface on one link, which gives a frame for each read.
pub(crate) struct Reader {
    link: LinkId,
    tap: Arc<Tap>,
    buffer: Box<[u8]>,
    /// The frame in `buffer`, until it has been dealt with.
    held: Option<(usize, Offload)>,
}

impl Reader {
    fn peek(&mut self) -> io::Result<(&mut [u8], Offload)> {
        let (len, offload) = match self.held {
            Some(held) => held,
            None => self.tap.recv(&mut self.buffer)?,
        };
        self.held = Some((len, offload));
        Ok((&mut self.buffer[..len], offload))
    }
}

/// Why a stack's turn ended.
pub(super) enum Stop {
    /// It has nothing more to send.
    Empty,
    /// It has more, but has had its share or must wait for room.
    Later,
    /// It has begun to send large frames, so its pages are worth mapping for the card.
    WantsPool,
    /// It cannot be read again.
    Failed(String),
}

impl From<Blocked> for Stop {
    fn from(_: Blocked) -> Self {
        Self::Later
    }
}

impl From<usnet_channel::Broken> for Stop {
    fn from(cause: usnet_channel::Broken) -> Self {
        Self::Failed(cause.to_string())
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::WouldBlock => Self::Empty,
            _ => Self::Failed(error.to_string()),
        }
    }
}

pub(super) struct Inlet {
    source: Source,
    sender: Sender,
    pub(super) attention: Attention,
    pub(super) traffic: Traffic,
    /// The service's pages, for the cards that may read them.
    pub(super) pools: Pools,
    asked_for_pool: bool,
}

impl Inlet {
    pub(super) fn new(id: StackId, user: Option<u32>, source: Source) -> Self {
        let backlog = VecDeque::new();
        let link = match &source {
            Source::Reader(reader) => reader.link,
            Source::Channel(_) => LinkId::FIRST,
        };
        Self {
            source,
            sender: Sender {
                id,
                user,
                link,
                backlog,
            },
            attention: Attention::Armed,
            traffic: Traffic::default(),
            pools: Pools::new(),
            asked_for_pool: false,
        }
    }

    pub(super) fn id(&self) -> InletId {
        match self.sender.id {
            StackId::KERNEL => InletId::kernel(self.sender.link),
            service => InletId::service(service),
        }
    }

    pub(super) fn stack(&self) -> StackId {
        self.sender.id
    }

    /// Tells whether any frame has moved, and why the turn has ended.
    pub(super) fn take_turn(&mut self, forwarder: &mut Forwarder) -> (bool, Stop) {
        let byte_limit = self.traffic.bytes + BYTES_PER_TURN;
        let (packets, mut has_moved, mut stop) = (self.traffic.packets, false, Stop::Later);
        for _ in 0..FRAMES_PER_TURN {
            if !self.sender.backlog.is_empty() {
                has_moved |= forwarder.forward_backlog(&mut self.sender);
            }
            if !self.sender.backlog.is_empty() || self.traffic.bytes >= byte_limit {
                break;
            }
            if let Err(reason) = self.forward_one(forwarder) {
                stop = reason;
                break;
            }
        }
        if let Source::Channel(channel) = &mut self.source {
            channel.flush();
        }
        (has_moved || self.traffic.packets != packets, stop)
    }

    #[inline]
    fn forward_one(&mut self, forwarder: &mut Forwarder) -> Result<(), Stop> {
        match &mut self.source {
            Source::Channel(channel) => {
                let mut sent = channel.peek()?.ok_or(Stop::Empty)?;
                let fate = forwarder.forward_sent(&mut self.sender, &mut sent, &self.pools)?;
                let len = sent.len();
                self.traffic.count_taken(len, fate);
                if let Fate::Lent = fate {
                    forwarder
                        .loans
                        .insert(Some((self.sender.id, channel.lend())));
                    return Ok(());
                }
                channel.finish()?;
                if len >= IN_PLACE_LEN
                    && matches!(fate, Fate::Sent(Target::Wire))
                    && !self.asked_for_pool
                {
                    self.asked_for_pool = true;
                    return Err(Stop::WantsPool);
                }
            }
            Source::Reader(reader) => {
                let (frame, offload) = match reader.peek() {
                    Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                        forwarder.exits.drops.lose(Loss::Unsendable);
                        return Ok(());
                    }
                    peeked => peeked?,
                };
                let fate = forwarder.forward_whole(&mut self.sender, frame, offload)?;
                self.traffic.count_taken(frame.len(), fate);
                reader.held = None;
            }
        }
        Ok(())
    }

    /// Counts as lost what a departed service still has in its ring.
    pub(super) fn abandon(&mut self, drops: &mut Drops) {
        self.sender
            .backlog
            .drain(..)
            .for_each(|_| drops.lose(Loss::ServiceGone));
        let Source::Channel(channel) = &mut self.source else {
            return;
        };
        for _ in 0..usnet_channel::MAX_PAGES {
            if !matches!(channel.peek(), Ok(Some(_))) || channel.finish().is_err() {
                break;
            }
            drops.lose(Loss::ServiceGone);
        }
    }

    /// Gives the service back pages that the card has read.
    pub(super) fn repay(&mut self, loan: Loan) -> Result<(), usnet_channel::Broken> {
        if let Source::Channel(channel) = &mut self.source {
            channel.repay(loan)?;
            channel.flush();
        }
        Ok(())
    }

    /// After [`Stop::Empty`]: asks for a signal at the next frame. False if one waits already.
    pub(super) fn arm(&mut self) -> bool {
        match &mut self.source {
            Source::Channel(channel) => channel.arm(),
            Source::Reader(_) => true,
        }
    }
}

impl AsFd for Inlet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.source {
            Source::Channel(channel) => channel.as_fd(),
            Source::Reader(reader) => reader.tap.as_fd(),
        }
    }
}
