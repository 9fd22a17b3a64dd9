//! A service's side of the control protocol.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, RecvFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType};
use serde::Serialize;

use super::transport::{self, MAX_REPLY_LEN};
use super::{Code, Feature, Network, Refusal, Reply, Request, Rule, SOCKET_VARIABLE, VERSION};
use crate::bulletin::Bulletin;
use crate::connections::Table;
use crate::service::Holders;
use crate::{ServiceEnd, Shape};

/// How long the switch may take over one request.
const PATIENCE: Duration = Duration::from_secs(10);
/// The features that a client lists.
const FEATURES: &[Feature] = &[
    Feature::RingSets,
    Feature::ReusePort,
    Feature::ConnectionTable,
    Feature::Links,
    Feature::Routing,
    Feature::OtherNamespace,
];

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No switch could be reached.
    #[error("cannot reach usnetd at {}: {source}; {}", path.display(), remedy(source))]
    Unreachable {
        /// The control socket.
        path: PathBuf,
        /// What connecting to it gave.
        source: io::Error,
    },
    /// The switch has hung up or stopped answering. The client is of no more use.
    #[error("usnetd has gone or does not answer; see its log, and start it again")]
    Gone,
    /// The switch said no.
    #[error("usnetd refused: {0}")]
    Refused(#[from] Refusal),
    /// The switch said something that makes no sense here.
    #[error("usnetd's reply is not understood ({0}); update the older of the two")]
    Protocol(String),
    /// This process could not send the request or map the channel.
    #[error("cannot use the link to usnetd: {0}")]
    Io(#[from] io::Error),
}

fn remedy(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::PermissionDenied => "join the group that its --allow-group names".into(),
        _ => format!("start it, or set {SOCKET_VARIABLE} to its control socket"),
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Unreachable { source, .. } | Error::Io(source) => source.kind(),
            Error::Gone => io::ErrorKind::NetworkDown,
            Error::Refused(refusal) => refusal.code.into(),
            Error::Protocol(_) => io::ErrorKind::InvalidData,
        };
        Self::new(kind, error)
    }
}

/// A connection to the switch. Its claims and its channel last as long as it does.
///
/// Its descriptor becomes readable when [`take_change`](Self::take_change) has news.
#[derive(Debug)]
pub struct Client {
    socket: OwnedFd,
    buffer: Box<[u8]>,
    network: Network,
    changed: bool,
    features: Vec<Feature>,
    shared_ports: Vec<u16>,
    handed_over: Vec<OwnedFd>,
}

impl Client {
    /// Connects to the switch at `path`.
    pub fn connect(path: &Path) -> Result<Self, Error> {
        let socket = dial(path).map_err(|source| Error::Unreachable {
            path: path.into(),
            source,
        })?;
        Self::over(socket)
    }

    /// Greets the switch on a connected, blocking `SOCK_SEQPACKET` socket, whose timeouts apply.
    pub fn over(socket: OwnedFd) -> Result<Self, Error> {
        let mut client = Self {
            socket,
            buffer: vec![0; MAX_REPLY_LEN].into(),
            network: Network::default(),
            changed: false,
            features: Vec::new(),
            shared_ports: Vec::new(),
            handed_over: Vec::new(),
        };
        client.greet()?;
        Ok(client)
    }

    fn greet(&mut self) -> Result<(), Error> {
        let negotiate = Request::Negotiate {
            version: VERSION,
            features: FEATURES.into(),
        };
        let (reply, _) = match self.exchange(&negotiate, &[]) {
            Err(Error::Refused(refusal)) if refusal.code == Code::Invalid => {
                self.exchange(&Request::Hello { version: VERSION }, &[])?
            }
            answer => answer?,
        };
        match reply {
            Reply::Welcome { network, .. } => self.network = network,
            Reply::Negotiated {
                features, network, ..
            } => {
                self.features = features;
                self.network = network;
            }
            other => return Err(unexpected(&other)),
        }
        Ok(())
    }

    /// Whether both sides have listed `feature`.
    pub fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    /// The network, as last heard of.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// The ports of the last [`Reply::SharedPorts`].
    pub fn shared_ports(&self) -> &[u16] {
        &self.shared_ports
    }

    /// The descriptors of each [`Reply::HandedOver`] since the last call.
    pub fn take_handed_over(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.handed_over)
    }

    /// Whether [`network`](Self::network) has changed since the last call. It never blocks.
    pub fn take_change(&mut self) -> Result<bool, Error> {
        match self.next_reply(RecvFlags::DONTWAIT)? {
            Some((reply, _)) => Err(unexpected(&reply)),
            None => Ok(std::mem::take(&mut self.changed)),
        }
    }

    /// Gets this client's channel, which must come before any claim. It has at least `pages`, and a
    /// ring set for each worker if the switch can do that.
    pub fn attach(&mut self, pages: u32) -> Result<ServiceEnd, Error> {
        let (reply, descriptors) = self.exchange(&Request::Attach { pages }, &[])?;
        let shape = match reply {
            Reply::Attached { pages } => Shape::single(pages),
            Reply::Channel(shape) => shape,
            other => return Err(unexpected(&other)),
        };
        let switch = getsockopt(&self.socket, PeerCredentials).map_err(io::Error::from)?;
        let holders = if switch.pid().cast_unsigned() == std::process::id() {
            Holders::Anyone
        } else {
            Holders::Switch
        };
        let end = ServiceEnd::open_held_by(holders, shape, descriptors)?;
        if self.has(Feature::RingSets) {
            self.call(&Request::Start, &[])?;
        }
        Ok(end)
    }

    /// Has the switch reset the peers in `table` if this process ends while attached. A switch that
    /// lacks [`Feature::ConnectionTable`] is not asked.
    pub fn publish(&mut self, table: &Table) -> Result<(), Error> {
        if self.has(Feature::ConnectionTable) {
            self.call(&Request::Publish, &[table.as_fd()])?;
        }
        Ok(())
    }

    /// The bulletin of changes to the kernel's routes, unless the switch lacks [`Feature::Routing`].
    pub fn follow_routes(&mut self) -> Result<Option<Bulletin>, Error> {
        if !self.has(Feature::Routing) {
            return Ok(None);
        }
        let file = self.call(&Request::Follow, &[])?.pop();
        let file = file.ok_or_else(|| Error::Protocol("no bulletin came".into()))?;
        Ok(Some(Bulletin::open(file.as_fd())?))
    }

    /// Claims all of `rules` or none, with a bound socket in `proofs` for each.
    ///
    /// With no proofs, the switch binds what is needed and the result holds those sockets. Keep
    /// them: they reserve the ports, and are the proofs after a restart of the switch. A client
    /// in [another namespace](Feature::OtherNamespace) gets none.
    pub fn claim(
        &mut self,
        rules: &[Rule],
        proofs: &[BorrowedFd<'_>],
    ) -> Result<Vec<OwnedFd>, Error> {
        let rules = rules.to_vec();
        self.call(&Request::Claim { rules }, proofs)
    }

    /// Gives up rules.
    pub fn release(&mut self, rules: &[Rule]) -> Result<(), Error> {
        let rules = rules.to_vec();
        self.call(&Request::Release { rules }, &[]).map(drop)
    }

    /// Takes an address for this client alone. That needs root or a grant.
    pub fn add_address(&mut self, address: IpAddr) -> Result<(), Error> {
        self.call(&Request::AddAddress { address }, &[]).map(drop)
    }

    /// Asks for a multicast group's datagrams by the first link.
    pub fn join(&mut self, group: IpAddr) -> Result<(), Error> {
        self.call(&Request::Join { group }, &[]).map(drop)
    }

    /// Leaves a multicast group.
    pub fn leave(&mut self, group: IpAddr) -> Result<(), Error> {
        self.call(&Request::Leave { group }, &[]).map(drop)
    }

    /// Asks for a multicast group's datagrams by the link with this number.
    pub fn join_on(&mut self, link: u8, group: IpAddr) -> Result<(), Error> {
        self.call(&Request::join(link, group), &[]).map(drop)
    }

    /// Leaves a multicast group on the link with this number.
    pub fn leave_on(&mut self, link: u8, group: IpAddr) -> Result<(), Error> {
        self.call(&Request::leave(link, group), &[]).map(drop)
    }

    /// Makes any request whose reply is [`Reply::Done`], and returns that reply's descriptors.
    pub fn call(
        &mut self,
        request: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<Vec<OwnedFd>, Error> {
        match self.exchange(request, descriptors)? {
            (Reply::Done, descriptors) => Ok(descriptors),
            (other, _) => Err(unexpected(&other)),
        }
    }

    /// Sends a request without waiting. [`try_receive`](Self::try_receive) gives its reply, which
    /// must be taken before any other method is called.
    pub fn submit(
        &mut self,
        request: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(), Error> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, WouldBlock};
        match transport::send(&self.socket, request, descriptors) {
            // A switch that has hung up may have said why first.
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset | WouldBlock) => {
                Ok(())
            }
            sent => Ok(sent?),
        }
    }

    /// The next reply and its descriptors, if one has come. What answers no request is kept for
    /// the methods that tell of it.
    pub fn try_receive(&mut self) -> Result<Option<(Reply, Vec<OwnedFd>)>, Error> {
        self.next_reply(RecvFlags::DONTWAIT)
    }

    fn exchange(
        &mut self,
        request: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(Reply, Vec<OwnedFd>), Error> {
        self.submit(request, descriptors)?;
        match self.next_reply(RecvFlags::empty())? {
            Some((Reply::Refused(refusal), _)) => Err(refusal.into()),
            Some(reply) => Ok(reply),
            None => {
                // A late reply would be taken for the next request's.
                let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
                Err(Error::Gone)
            }
        }
    }

    /// The next message that answers a request, or none if none came in time.
    fn next_reply(&mut self, flags: RecvFlags) -> Result<Option<(Reply, Vec<OwnedFd>)>, Error> {
        loop {
            let packet = match transport::receive(&self.socket, &mut self.buffer, flags) {
                Ok(packet) if packet.truncated => {
                    let cause = "its descriptors do not fit; raise the limit on open files";
                    return Err(io::Error::other(cause).into());
                }
                Ok(packet) if !packet.bytes.is_empty() => packet,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                // Reported once, ahead of any last words.
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => continue,
                Ok(_) | Err(_) => return Err(Error::Gone),
            };
            match serde_json::from_slice(packet.bytes) {
                Ok(Reply::Network(network)) => (self.network, self.changed) = (network, true),
                Ok(Reply::SharedPorts { ports }) => self.shared_ports = ports,
                Ok(Reply::HandedOver) => self.handed_over.extend(packet.descriptors),
                Ok(reply) => return Ok(Some((reply, packet.descriptors))),
                Err(error) => return Err(Error::Protocol(error.to_string())),
            }
        }
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn dial(path: &Path) -> io::Result<OwnedFd> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE))?;
    set_socket_timeout(&socket, Timeout::Send, Some(PATIENCE))?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket)
}

fn unexpected(reply: &Reply) -> Error {
    Error::Protocol(format!("unexpected {reply:?}"))
}
