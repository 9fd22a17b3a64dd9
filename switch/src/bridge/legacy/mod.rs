//! The datagram protocol of the first usnetd, for the stacks that were written against it.
//!
//! A client is known by the address that it has bound. Its user and process come from the kernel,
//! not from what it says.

mod answers;
mod message;

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use rustix::net::SocketAddrUnix;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use socket2::{Domain, Socket, Type};
use usnet_channel::control::{Client, Rule};
use usnet_tapdev::Credentials;

use self::answers::Answers;
pub(super) use self::answers::enlarge_buffer;
use self::message::{BoundPort, Request};
use super::stack::{Kind, Stack, watch};
use super::{Switch, sys};
use crate::allowance::Allowance;

/// How often the kernel's sockets are listed, however often clients ask.
const LISTING_INTERVAL: Duration = Duration::from_millis(500);
const LISTING_BURST: u32 = 4;

/// The user is part of it, or another could bind the same path and speak for the client.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ClientId {
    uid: u32,
    address: SocketAddrUnix,
}

/// What a request is answered with.
enum Reply {
    None,
    Text(Vec<u8>),
    /// The client's end of the socket that carries its frames.
    Attached(Socket),
}

pub(super) struct Server {
    socket: Socket,
    switch: Switch,
    /// A connection of the server's own, by which it knows the network.
    control: Client,
    former_name: Option<String>,
    stacks: HashMap<ClientId, Weak<Stack>>,
    answers: Answers,
    listings: Allowance,
    kernel_ports: Vec<BoundPort>,
}

impl Server {
    pub(super) fn new(
        socket: Socket,
        former_name: Option<String>,
        operator: Credentials,
        switch: Switch,
    ) -> io::Result<Self> {
        let now = Instant::now();
        Ok(Self {
            answers: Answers::new(&socket)?,
            control: switch.connect(operator, Some("legacy socket".into()))?,
            socket,
            switch,
            former_name,
            stacks: HashMap::new(),
            listings: Allowance::new(LISTING_INTERVAL, LISTING_BURST, now),
            kernel_ports: Vec::new(),
        })
    }

    /// Answers requests in the order of their coming, until the switch hangs up.
    pub(super) fn run(mut self) -> io::Result<()> {
        let mut poll = Poll::new()?;
        let mut events = Events::with_capacity(2);
        watch(&poll, &self.socket, Token(0))?;
        watch(&poll, &self.control, Token(1))?;
        while self.control.take_change().is_ok() {
            let result = match self.serve_one() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    poll.poll(&mut events, None)
                }
                served => served,
            };
            match result {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => result?,
            }
        }
        Ok(())
    }

    fn serve_one(&mut self) -> io::Result<()> {
        let mut buffer = [0; message::MAX_LEN];
        let datagram = sys::receive(&self.socket, &mut buffer)?;
        self.switch.close(datagram.descriptors);
        let (Some(address), Some(who)) = (datagram.sender, datagram.who) else {
            log::info!("cannot answer a legacy client without an address; it must bind its socket");
            return Ok(());
        };
        let uid = who.uid;
        let client = ClientId { uid, address };
        let reply = match serde_json::from_slice(&buffer[..datagram.len]) {
            Ok(request) if !datagram.truncated => self.carry_out(request, &client, who),
            _ => Err(io::Error::other("the request is malformed or too long")),
        };
        let address = &client.address;
        let (answer, frames) = match reply {
            Ok(Reply::None) => return Ok(()),
            Ok(Reply::Text(text)) => (text, None),
            Ok(Reply::Attached(frames)) => (b"$".into(), Some(frames)),
            Err(cause) => {
                log::info!("refused the legacy client {address:?}: {cause}");
                (b"ER".into(), None)
            }
        };
        let frames = frames.as_ref().map(AsFd::as_fd);
        let sent = (self.answers).send(&self.socket, &client, &answer, frames.as_slice());
        if let Err(cause) = sent {
            log::info!("cannot answer the legacy client {address:?}: {cause}");
            if frames.is_some() {
                self.remove(&client);
            }
        }
        Ok(())
    }

    fn carry_out(
        &mut self,
        request: Request,
        client: &ClientId,
        who: Credentials,
    ) -> io::Result<Reply> {
        let stack = self.stacks.get(client).and_then(Weak::upgrade);
        match (request, stack) {
            (Request::Socket(interface, _), _) => {
                self.attach(&interface, client, who).map(Reply::Attached)
            }
            (Request::NetmapPipe(..), _) => {
                Err(io::Error::other("there is no netmap; use RequestUDS"))
            }
            (Request::QueryUsedPorts, _) => Ok(Reply::Text(self.used_ports())),
            (Request::AddMatch(_), None) => Err(io::Error::other("send RequestUDS first")),
            (Request::AddMatch(wanted), Some(stack)) => {
                self.add_match(&stack, wanted.into())?;
                Ok(Reply::Text(b"OK".into()))
            }
            (Request::RemoveMatch(wanted), stack) => {
                // The client reads no answer to this, so an `ER` would be taken for the next one.
                let rule = wanted.into();
                let _ = stack.map(|stack| stack.with_claims(|claims| claims.release(&rule)));
                Ok(Reply::None)
            }
            (Request::DeleteClient, _) => {
                self.remove(client);
                Ok(Reply::None)
            }
        }
    }

    /// Attaches a client afresh, and returns its end of the socket that carries its frames.
    fn attach(
        &mut self,
        interface: &str,
        client: &ClientId,
        who: Credentials,
    ) -> io::Result<Socket> {
        let own_name = &self.control.network().interface;
        if interface != own_name && Some(interface) != self.former_name.as_deref() {
            let cause = format!("it asks for {interface:?}, and this usnetd serves {own_name}");
            return Err(io::Error::other(cause));
        }
        if self.switch.is_backed_up() {
            let cause = "clients have passed descriptors that do not close; end those clients";
            return Err(io::Error::other(cause));
        }
        let pid = who.pid.and_then(|pid| Pid::from_raw(pid.cast_signed()));
        let pid = pid.ok_or_else(|| io::Error::other("it is outside usnetd's PID namespace"))?;
        let process = pidfd_open(pid, PidfdFlags::empty())?;
        self.remove(client);
        self.stacks.retain(|_, stack| stack.strong_count() > 0);

        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::DGRAM, None)?;
        let name = format!("process {pid} of user {}", who.uid);
        let control = self.switch.connect(who, None)?;
        let stack = Stack::attach(name, control, ours, Kind::Legacy { process }, &self.switch)?;
        self.stacks.insert(client.clone(), Arc::downgrade(&stack));
        stack.spawn()?;
        Ok(theirs)
    }

    fn remove(&mut self, client: &ClientId) {
        if let Some(stack) = self.stacks.remove(client).and_then(|stack| stack.upgrade()) {
            stack.leave();
        }
    }

    fn add_match(&self, stack: &Stack, rule: Rule) -> io::Result<()> {
        // The original library learns in this way that another of its listeners has the port.
        if stack.with_claims(|claims| claims.has(&rule)) {
            return Err(io::Error::other("it has this match already"));
        }
        let claim = || stack.with_claims(|claims| claims.claim(rule));
        match claim() {
            // A client that was killed a moment ago may still hold what its successor asks for.
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                let ended = self.attached().filter(|other| other.has_ended());
                ended.for_each(|other| other.leave());
                claim()
            }
            claimed => claimed,
        }
    }

    fn attached(&self) -> impl Iterator<Item = Arc<Stack>> {
        self.stacks.values().filter_map(Weak::upgrade)
    }

    /// The legacy clients' ports come first. Services' are among the kernel's, which reserves them.
    fn used_ports(&mut self) -> Vec<u8> {
        if self.listings.allows(Instant::now()) {
            self.kernel_ports = list_kernel_ports();
        }
        let rules = self
            .attached()
            .flat_map(|stack| stack.with_claims(|claims| Vec::from_iter(claims.rules())));
        let claimed = rules.filter_map(|rule| {
            Some(BoundPort {
                listens: !rule.replies_only,
                protocol: rule.protocol,
                address: rule.address,
                port: rule.port?,
            })
        });
        // The original library cannot parse an answer that has an IPv6 address in it.
        let shared = self.control.network().addresses.iter();
        let shared = Vec::from_iter(shared.map(|net| net.addr()).filter(IpAddr::is_ipv4));
        message::used_ports(claimed.chain(self.kernel_ports.iter().copied()), &shared)
    }
}

fn list_kernel_ports() -> Vec<BoundPort> {
    let sockets = usnet_tapdev::tcp_and_udp_sockets().unwrap_or_default();
    let ports = sockets.into_iter().map(|socket| BoundPort {
        listens: socket.remote.is_none(),
        protocol: socket.protocol,
        address: Some(socket.local.ip()),
        port: socket.local.port(),
    });
    ports.collect()
}
