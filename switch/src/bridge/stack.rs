//! One bridged stack, and the thread that copies frames between its socket and its channel.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{SendFlags, SocketAddrUnix};
use socket2::Socket;
use usnet_channel::control::Client;
use usnet_channel::{ServiceEnd, Wait};
use usnet_packet::{MAX_FRAME_LEN, Offload, ethernet};

use super::claims::Claims;
use super::frames::{self, Heading};
use super::{Switch, plain, sys};
use crate::sandbox::{self, Role};

/// The size of each channel: 512 pages to receive into.
const PAGES: u32 = 1024;
const FRAMES_PER_TURN: usize = 64;
/// The turns that a departing stack gets for what it sent last.
const LAST_TURNS: usize = 16;
/// How long a frame waits for room in the stack's socket, and how often it tries again after that.
/// Linux has no event for room at the far end of an unconnected socket.
const PATIENCE: Duration = Duration::from_millis(10);

const FRAMES: Token = Token(0);
const CONTROL: Token = Token(1);
const PROCESS: Token = Token(2);

pub(super) enum Kind {
    /// Its socket is connected, and it claims source ports by sending from them.
    Legacy {
        /// Readable once the process has ended, since a datagram socket does not hang up.
        process: OwnedFd,
    },
    /// Its frames go to `peer`, or else to the last sender.
    Endpoint { peer: Option<SocketAddrUnix> },
}

pub(super) struct Stack {
    name: String,
    kind: Kind,
    switch: Switch,
    /// None only while it is dropped.
    socket: Option<Socket>,
    /// Never held while waiting for the stack.
    state: Mutex<State>,
}

struct State {
    claims: Claims,
    channel: ServiceEnd,
    buffer: Box<[u8]>,
    /// The length of a frame in `buffer` that waits for room in the channel.
    held: Option<usize>,
    /// The stack may have a MAC address of its own. On the wire it has the card's.
    mac: Option<ethernet::Mac>,
    last_sender: Option<SocketAddrUnix>,
}

/// How a turn in one direction ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Empty,
    More,
    Blocked,
}

/// Finished frames on their way to the stack.
#[derive(Default)]
struct Backlog {
    frames: VecDeque<Vec<u8>>,
    /// The stack let the first of them wait in vain.
    stalled: bool,
    /// The frames lost since the stack was last reached.
    lost: u64,
    /// The frames lost for all stacks, which `usnetd status` shows.
    all_lost: Arc<AtomicU64>,
}

/// A stack that has its channel, and no thread yet.
pub(super) struct Attached {
    stack: Arc<Stack>,
    poll: Poll,
}

impl std::ops::Deref for Attached {
    type Target = Arc<Stack>;

    fn deref(&self) -> &Arc<Stack> {
        &self.stack
    }
}

impl Attached {
    /// Starts the stack's thread, which keeps it until it leaves.
    pub(super) fn spawn(self) -> io::Result<()> {
        let Self { stack, poll } = self;
        let backlog = Backlog {
            all_lost: Arc::clone(&stack.switch.lost_frames),
            ..Backlog::default()
        };
        let (name, role) = match stack.kind {
            Kind::Legacy { .. } => ("bridge-legacy", Role::LegacyStack),
            Kind::Endpoint { .. } => ("bridge-endpoint", Role::Endpoint),
        };
        let serve = move || {
            sandbox::confine(role);
            if let Err(cause) = stack.serve(poll, backlog) {
                log::warn!("detached {:?}: {cause}", stack.name);
                stack.state().claims.hang_up();
            }
        };
        let builder = thread::Builder::new().name(name.into());
        builder.spawn(serve).map(drop)
    }
}

impl Stack {
    /// Gets a channel through `control`, for the stack at the far end of `socket`.
    pub(super) fn attach(
        name: String,
        mut control: Client,
        socket: Socket,
        kind: Kind,
        switch: &Switch,
    ) -> io::Result<Attached> {
        socket.set_nonblocking(false)?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let channel = control.attach(PAGES).map_err(plain)?;
        let poll = Poll::new()?;
        watch(&poll, &socket, FRAMES)?;
        watch(&poll, &channel, FRAMES)?;
        watch(&poll, &control, CONTROL)?;
        if let Kind::Legacy { process } = &kind {
            watch(&poll, process, PROCESS)?;
        }
        let state = Mutex::new(State {
            claims: Claims::new(control),
            channel,
            buffer: vec![0; MAX_FRAME_LEN].into(),
            held: None,
            mac: None,
            last_sender: None,
        });
        let stack = Arc::new(Self {
            name,
            kind,
            switch: switch.clone(),
            socket: Some(socket),
            state,
        });
        Ok(Attached { stack, poll })
    }

    pub(super) fn with_claims<T>(&self, work: impl FnOnce(&mut Claims) -> T) -> T {
        work(&mut self.state().claims)
    }

    /// Whether its process has ended, though its thread may not have heard yet.
    pub(super) fn has_ended(&self) -> bool {
        let Kind::Legacy { process } = &self.kind else {
            return false;
        };
        let mut watched = [PollFd::new(process, PollFlags::IN)];
        rustix::event::poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }

    /// Forwards what the stack sent last, and frees all that it held.
    pub(super) fn leave(&self) {
        for _ in 0..LAST_TURNS {
            if !matches!(self.forward_to_switch(), Ok(Turn::More)) {
                break;
            }
        }
        self.state().claims.hang_up();
    }

    fn serve(&self, mut poll: Poll, mut backlog: Backlog) -> io::Result<()> {
        let mut events = Events::with_capacity(4);
        loop {
            let outbound = self.forward_to_switch()?;
            let inbound = self.forward_to_stack(&mut backlog);
            let wait = match outbound {
                Turn::Blocked => Wait::FramesOrRoom,
                Turn::Empty | Turn::More => Wait::Frames,
            };
            let timeout = match (outbound, inbound) {
                (Turn::More, _) | (_, Turn::More) => Some(Duration::ZERO),
                (_, Turn::Blocked) => Some(PATIENCE),
                _ if self.arm(wait) => None,
                _ => Some(Duration::ZERO),
            };
            match poll.poll(&mut events, timeout) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                polled => polled?,
            }
            for event in &events {
                if event.token() == PROCESS {
                    self.leave();
                }
                if event.token() != FRAMES && !self.state().claims.is_connected() {
                    return Ok(());
                }
            }
        }
    }

    /// Asks for a signal from the channel, unless there is work already.
    fn arm(&self, wait: Wait) -> bool {
        let state = &mut *self.state();
        state.channel.arm(wait) && !state.held.is_some_and(|len| state.channel.has_room(len))
    }

    fn forward_to_switch(&self) -> io::Result<Turn> {
        let state = &mut *self.state();
        let mut turn = Ok(Turn::More);
        for _ in 0..FRAMES_PER_TURN {
            turn = self.forward_one_to_switch(state);
            if !matches!(turn, Ok(Turn::More)) {
                break;
            }
        }
        state.channel.flush();
        turn
    }

    fn forward_one_to_switch(&self, state: &mut State) -> io::Result<Turn> {
        let len = match state.held.take().map_or_else(|| self.read_frame(state), Ok) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(Turn::Empty),
            len => len?,
        };
        let Some(mut buffer) = state.channel.allocate(len) else {
            state.held = Some(len);
            return Ok(Turn::Blocked);
        };
        let pool = state.channel.pool();
        pool.bytes_mut(&mut buffer)
            .copy_from_slice(&state.buffer[..len]);
        state.channel.send(buffer, Offload::NONE);
        Ok(Turn::More)
    }

    /// Reads a frame into the buffer, claims what it needs, and returns its length.
    fn read_frame(&self, state: &mut State) -> io::Result<usize> {
        let datagram = sys::receive(self.socket()?, &mut state.buffer)?;
        if !datagram.descriptors.is_empty() {
            self.switch.close(datagram.descriptors);
            return Err(io::Error::other("it sent a descriptor with a frame"));
        }
        let frame = &state.buffer[..datagram.len];
        let header = ethernet::Header::parse(frame);
        state.mac = header.map(|header| header.source).or(state.mac);
        state.last_sender = datagram.sender;
        // Whatever is wrong with a frame, the switch is the one to drop and count it.
        if let (Kind::Legacy { .. }, Some(packet)) = (&self.kind, Heading::of(frame))
            && let Err(cause) = state.claims.claim_source(packet, Instant::now())
        {
            log::debug!("{:?} cannot have a source port: {cause}", self.name);
        }
        // A channel cannot carry an empty frame.
        Ok(datagram.len.max(1))
    }

    /// While the stack does not read, frames stay in the channel, and the switch counts its drops.
    fn forward_to_stack(&self, backlog: &mut Backlog) -> Turn {
        let last_sender = self.refill(&mut backlog.frames);
        if backlog.frames.is_empty() {
            return Turn::Empty;
        }
        for _ in 0..FRAMES_PER_TURN {
            let Some(frame) = backlog.frames.front() else {
                break;
            };
            let sent = self.write_frame(frame, last_sender.as_ref(), !backlog.stalled);
            backlog.stalled = matches!(sent, Err(Errno::AGAIN | Errno::INTR));
            if backlog.stalled {
                return Turn::Blocked;
            }
            backlog.frames.pop_front();
            self.account(sent, backlog);
        }
        Turn::More
    }

    /// Takes frames from the channel until a turn's worth waits, and returns the last sender.
    fn refill(&self, finished: &mut VecDeque<Vec<u8>>) -> Option<SocketAddrUnix> {
        let state = &mut *self.state();
        let now = Instant::now();
        while finished.len() < FRAMES_PER_TURN
            && let Some((buffer, offload)) = state.channel.receive()
        {
            let mut frame = state.channel.pool().bytes(&buffer).to_vec();
            state.channel.recycle(buffer);
            if let Some(packet) = Heading::of(&frame) {
                state.claims.note_arrival(packet, now);
            }
            let header = ethernet::Header::parse(&frame);
            let is_unicast = header.is_some_and(|header| !ethernet::is_group(header.destination));
            if let Some(mac) = state.mac.filter(|_| is_unicast) {
                ethernet::set_destination(&mut frame, mac);
            }
            frames::finish(frame, offload, finished);
        }
        state.channel.flush();
        state.last_sender.clone()
    }

    fn write_frame(
        &self,
        frame: &[u8],
        last_sender: Option<&SocketAddrUnix>,
        may_wait: bool,
    ) -> Result<usize, Errno> {
        let mut flags = SendFlags::NOSIGNAL;
        flags.set(SendFlags::DONTWAIT, !may_wait);
        match &self.kind {
            Kind::Legacy { .. } => rustix::net::send(self.socket()?, frame, flags),
            Kind::Endpoint { peer } => {
                let peer = peer.as_ref().or(last_sender).ok_or(Errno::NOTCONN)?;
                rustix::net::sendto(self.socket()?, frame, flags, peer)
            }
        }
    }

    /// Counts a lost frame, and logs the start and the end of a time in which the stack is not there.
    fn account(&self, sent: Result<usize, Errno>, backlog: &mut Backlog) {
        match (sent, backlog.lost) {
            (Ok(_), 0) | (Err(_), 1..) => {}
            (Ok(_), lost) => log::info!("reached {:?}; {lost} frames were lost", self.name),
            (Err(cause), 0) => log::info!(
                "cannot reach the stack behind {:?}: {cause}; start it, or check its own path",
                self.name
            ),
        }
        if sent.is_ok() {
            backlog.lost = 0;
        } else {
            backlog.lost += 1;
            backlog.all_lost.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn socket(&self) -> Result<&Socket, Errno> {
        self.socket.as_ref().ok_or(Errno::BADF)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.switch.close(self.socket.take().map(OwnedFd::from));
    }
}

pub(super) fn watch(poll: &Poll, source: &impl AsFd, token: Token) -> io::Result<()> {
    let descriptor = source.as_fd().as_raw_fd();
    let registry = poll.registry();
    registry.register(&mut SourceFd(&descriptor), token, Interest::READABLE)
}
