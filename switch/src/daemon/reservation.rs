//! The kernel's bind table decides who may have a port of a shared address.
//!
//! A service shows a socket that is bound to the port. So Linux has applied its own rules of
//! privilege and conflict, it will not pick the port for itself, and the port stays taken while
//! the daemon restarts.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use socket2::{Domain, Protocol, Socket, Type};
use usnet_channel::control::{Code, Refusal, Rule};
use usnet_packet::protocol::{TCP, UDP};
use usnet_tapdev::namespace_cookie;

use crate::client_fd::ClientFd;

const UNPRIVILEGED_START: &str = "/proc/sys/net/ipv4/ip_unprivileged_port_start";

/// A TCP or UDP socket that is said to be bound to a port. Any thread may drop one.
pub(super) struct Proof(ClientFd);

impl Proof {
    /// Takes all that a client has `passed`, or none if one is of another kind.
    pub(super) fn take_all(passed: &mut Vec<ClientFd>) -> Result<Vec<Self>, Refusal> {
        let flaw = |socket: &ClientFd| match (socket.domain(), socket.protocol()) {
            (Ok(Domain::IPV4 | Domain::IPV6), Ok(Some(Protocol::TCP | Protocol::UDP))) => None,
            (Ok(Domain::IPV4 | Domain::IPV6), _) => Some("is of another protocol"),
            _ => Some("is no IP socket"),
        };
        if let Some(flaw) = passed.iter().find_map(flaw) {
            let message = format!("a proof {flaw}; send a socket that is bound to the port");
            return Err(Refusal::new(Code::Denied, message));
        }
        Ok(passed.drain(..).map(Self).collect())
    }

    pub(super) fn try_clone(&self) -> Result<Self, Refusal> {
        let copy = self.0.try_clone().map(|socket| Self(socket.into()));
        copy.map_err(|error| {
            let message = format!("cannot share the port: {error}; see usnetd's limits");
            Refusal::new(Code::Other, message)
        })
    }

    /// Leaves hardly any room for datagrams, which nobody would read.
    pub(super) fn shrink(&self) {
        let _ = self.0.set_recv_buffer_size(0);
    }
}

impl Drop for Proof {
    fn drop(&mut self) {
        // A service may hold many, and even the shortest lingering would add up.
        if matches!(self.0.linger(), Ok(Some(_))) {
            let _ = self.0.set_linger(None);
        }
    }
}

/// Whether the kernel keeps a table of this protocol's ports.
pub(super) fn has_ports(protocol: u8) -> bool {
    matches!(protocol, TCP | UDP)
}

/// Whether Linux lets any user bind `port`.
pub(super) fn is_unprivileged(port: u16) -> bool {
    let start = std::fs::read_to_string(UNPRIVILEGED_START).ok();
    port >= start
        .and_then(|text| text.trim().parse().ok())
        .unwrap_or(1024)
}

/// Checks proofs, and binds for those who have none.
pub(super) struct Registrar {
    namespace: u64,
}

impl Registrar {
    pub(super) fn new() -> io::Result<Self> {
        let namespace = namespace_cookie(Socket::new(Domain::IPV4, Type::DGRAM, None)?)?;
        Ok(Self { namespace })
    }

    /// Whether an accepted `connection` comes from another network namespace, whose it then is.
    pub(super) fn is_foreign(&self, connection: &Socket) -> bool {
        namespace_cookie(connection).ok() != Some(self.namespace)
    }

    /// Checks that `proof` holds all that `rule` would take.
    pub(super) fn check(&self, rule: &Rule, proof: &Proof) -> Result<(), Refusal> {
        let flaw = match self.find_flaw(rule, &proof.0) {
            Ok(None) => return Ok(()),
            Ok(Some(flaw)) => flaw,
            Err(_) => "is no IP socket",
        };
        let port = rule.port.unwrap_or_default();
        let message =
            format!("the proof for port {port} {flaw}; send a socket that is bound to it");
        Err(Refusal::new(Code::Denied, message))
    }

    fn find_flaw(&self, rule: &Rule, socket: &Socket) -> io::Result<Option<&'static str>> {
        let bound = socket
            .local_addr()?
            .as_socket()
            .ok_or(io::ErrorKind::InvalidInput)?;
        let dual_stack = bound.is_ipv6() && !socket.only_v6()?;
        let flaw = if (socket.r#type()?, socket.protocol()?) != kind(rule.protocol) {
            "is of another protocol"
        } else if namespace_cookie(socket)? != self.namespace {
            // Any user can make a namespace in which every port is free.
            "is from another network namespace"
        } else if Some(bound.port()) != rule.port || !covers(bound.ip(), dual_stack, rule.address) {
            "is bound to another port, or to fewer addresses than the rule (without `address`, both families)"
        } else if socket.device_index_v4()?.is_some() && !is_scoped(bound) {
            "is tied to one interface"
        } else if rule.protocol == TCP
            && !socket.is_listener()?
            && !holds_alone(socket, bound, rule)?
        {
            "does not hold it"
        } else {
            return Ok(None);
        };
        Ok(Some(flaw))
    }

    /// Binds the port of `rule` so that nobody else can, unless it is draining.
    pub(super) fn reserve(&self, rule: &Rule) -> Result<Proof, Refusal> {
        let port = rule.port.unwrap_or_default();
        let exclusive = bind(rule).and_then(|socket| {
            socket
                .set_reuse_address(rule.draining)
                .map(|()| Proof(socket.into()))
        });
        exclusive.map_err(|error| {
            let (code, remedy) = match error.kind() {
                io::ErrorKind::AddrInUse => (Code::InUse, "stop its user or choose another"),
                io::ErrorKind::AddrNotAvailable => (Code::NoSuchAddress, "name a shared address"),
                io::ErrorKind::PermissionDenied => {
                    (Code::Denied, "give usnetd CAP_NET_BIND_SERVICE")
                }
                _ => (Code::Other, "see usnetd's limits"),
            };
            Refusal::new(
                code,
                format!("cannot reserve port {port}: {error}; {remedy}"),
            )
        })
    }
}

/// A copy of a reservation, made what a service would have bound itself: for TCP, a listener as std's.
pub(super) fn hand_over(rule: &Rule, Proof(socket): &Proof) -> Result<OwnedFd, Refusal> {
    if rule.protocol == TCP && !rule.replies_only {
        let listening = socket
            .set_reuse_address(true)
            .and_then(|()| socket.listen(128));
        listening.map_err(|error| {
            Refusal::new(Code::InUse, format!("cannot listen on the port: {error}"))
        })?;
    }
    let copy = socket.try_clone().map(OwnedFd::from);
    copy.map_err(|error| {
        Refusal::new(
            Code::Other,
            format!("cannot pass the port on: {error}; see usnetd's limits"),
        )
    })
}

fn kind(protocol: u8) -> (Type, Option<Protocol>) {
    let kind = if protocol == TCP {
        Type::STREAM
    } else {
        Type::DGRAM
    };
    (kind, Some(i32::from(protocol).into()))
}

fn bind(rule: &Rule) -> io::Result<Socket> {
    let address = rule.address.unwrap_or(Ipv6Addr::UNSPECIFIED.into());
    let address = SocketAddr::new(address, rule.port.unwrap_or_default());
    let (kind, protocol) = kind(rule.protocol);
    let socket = Socket::new(Domain::for_address(address), kind, protocol)?;
    if address.is_ipv6() {
        socket.set_only_v6(rule.address.is_some())?;
    }
    // Closed connections of the port's last user are no obstacle.
    socket.set_reuse_address(rule.protocol == TCP)?;
    socket.set_reuse_port(rule.shard.is_some() || rule.reuse_port)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Whether a socket bound to `bound` keeps others from `wanted`, which is as in a [`Rule`].
fn covers(bound: IpAddr, dual_stack: bool, wanted: Option<IpAddr>) -> bool {
    // To the matcher, a mapped address is the IPv4 address.
    let (bound, wanted) = (bound.to_canonical(), wanted.map(|ip| ip.to_canonical()));
    let everything = dual_stack && bound == Ipv6Addr::UNSPECIFIED;
    everything
        || wanted.is_some_and(|wanted| {
            wanted == bound || (bound.is_unspecified() && bound.is_ipv4() == wanted.is_ipv4())
        })
}

/// A link-local address always comes with its interface.
fn is_scoped(address: SocketAddr) -> bool {
    matches!(address, SocketAddr::V6(address) if address.scope_id() != 0)
}

/// A TCP socket that is not listening can name a port that is not its alone: it may be an accepted
/// connection, may have lost the port on disconnecting, or may share it with a later listener.
fn holds_alone(socket: &Socket, bound: SocketAddr, rule: &Rule) -> io::Result<bool> {
    let any: IpAddr = if bound.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    if socket.peer_addr().is_ok() {
        return Ok(false);
    }
    let rebound = socket.bind(&SocketAddr::new(any, 0).into());
    if !rebound.is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput) {
        return Ok(false);
    }
    // SO_REUSEADDR may have been cleared since a listener came, so it says nothing. While it is
    // set, only another socket can be in the way of binding the port once more.
    let mut whole = rule.without_flags();
    whole.shard = None;
    whole.address = rule.address.map(|address| address.to_canonical());
    let was_reusable = socket.reuse_address()?;
    socket.set_reuse_address(true)?;
    let is_shared = bind(&whole).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse);
    socket.set_reuse_address(was_reusable)?;
    Ok(!is_shared)
}
