//! The kernel's part in a socket: it reserves the port, and carries local traffic.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use socket2::{Domain, SockFilter, Socket, Type};
use usnet_channel::control::{Code, Rule};
use usnet_packet::protocol;

use crate::engine::source_ports::random_port;
use crate::engine::{Claim, Direction, Engine, Interest, Lease};
use crate::error::{Error, would_block};
use crate::family::on_wire;
use crate::runtime::Mode;
use crate::runtime::poller::Token;
use crate::stack::Stack;

/// How many random ports of an own address are tried before all count as taken.
const PORT_TRIES: usize = 1000;
/// The same, for ports that the kernel picks and the daemon refuses.
const PICKS: usize = 32;

/// Passes only what came through the loopback interface. A socket on the wildcard address would
/// otherwise put the kernel's stack in front of the service on every other interface.
const LOCAL_ONLY: [SockFilter; 4] = {
    const LOAD_WORD: u16 = 0x20;
    const JUMP_IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    let hardware_type = (libc::SKF_AD_OFF + libc::SKF_AD_HATYPE).cast_unsigned();
    [
        SockFilter::new(LOAD_WORD, 0, 0, hardware_type),
        SockFilter::new(JUMP_IF_EQUAL, 0, 1, libc::ARPHRD_LOOPBACK as u32),
        SockFilter::new(RETURN, 0, 0, u32::MAX),
        SockFilter::new(RETURN, 0, 0, 0),
    ]
};

/// A port that is ours, and how.
pub(crate) struct Bound<T> {
    pub(crate) kernel: Arc<Socket>,
    pub(crate) local: SocketAddr,
    pub(crate) only_v6: bool,
    /// Whether the kernel's socket has the port, and so serves local peers.
    pub(crate) is_in_kernel: bool,
    /// What entering the port in the engine gave, unless only the kernel serves it.
    pub(crate) on_link: Option<T>,
    pub(crate) lease: Option<Arc<Lease>>,
}

/// A port between its bind and its claim.
#[derive(Clone)]
pub(crate) struct Reserved {
    pub(crate) kernel: Arc<Socket>,
    asked: SocketAddr,
    pub(crate) local: SocketAddr,
    /// Whether the engine may serve it, and not only the kernel.
    pub(crate) on_link: bool,
    /// Whether the kernel has refused it, so that only the daemon can bind it.
    pub(crate) needs_grant: bool,
    /// Whether the switch is to keep strangers from it.
    pub(crate) replies_only: bool,
}

impl Reserved {
    fn to_bound<T>(&self) -> io::Result<Bound<T>> {
        Ok(Bound {
            kernel: self.kernel.clone(),
            local: self.local,
            only_v6: self.local.is_ipv6() && self.kernel.only_v6()?,
            is_in_kernel: !self.needs_grant,
            on_link: None,
            lease: None,
        })
    }
}

impl Stack {
    /// Binds a new kernel socket, with the options that std gives one.
    pub(crate) fn reserve(&self, protocol: u8, address: SocketAddr) -> io::Result<Reserved> {
        let kernel = self.kernel_socket(protocol, address)?;
        self.reserve_with(protocol, Arc::new(kernel), address)
    }

    /// Binds `kernel`, unless the address is the stack's own.
    pub(crate) fn reserve_with(
        &self,
        protocol: u8,
        kernel: Arc<Socket>,
        address: SocketAddr,
    ) -> io::Result<Reserved> {
        let on_link = !address.ip().to_canonical().is_loopback() && self.reach_link()?;
        if on_link {
            self.confine(&kernel)?;
        }
        let mut reserved = Reserved {
            kernel,
            asked: address,
            local: address,
            on_link,
            needs_grant: false,
            replies_only: false,
        };
        if !self.is_own(&reserved) {
            match self.bind_kernel(protocol, &reserved.kernel, address, on_link) {
                Ok(()) => reserved.local = local_address(&reserved.kernel)?,
                Err(error) if on_link && is_denied(&error) => reserved.needs_grant = true,
                Err(error) => return Err(error),
            }
        }
        Ok(reserved)
    }

    /// Takes a socket that is bound already. The engine may serve it only if `on_link`.
    pub(crate) fn adopt(&self, kernel: Socket, on_link: bool) -> io::Result<Reserved> {
        let local = local_address(&kernel)?;
        Ok(Reserved {
            kernel: Arc::new(kernel),
            asked: local,
            local,
            on_link: on_link && !local.ip().to_canonical().is_loopback() && self.reach_link()?,
            needs_grant: false,
            replies_only: false,
        })
    }

    /// Whether the port is on an address that the kernel does not have.
    pub(crate) fn is_own(&self, reserved: &Reserved) -> bool {
        reserved.on_link && !self.runtime().settings.shares_addresses()
    }

    /// Opens a TCP or UDP port, and has `enter` tell the engine its address and `only_v6`.
    ///
    /// That comes before the claim, so that the first packet finds its socket. If the port is not
    /// granted, `leave` undoes it.
    pub(crate) fn open_port<T>(
        &self,
        protocol: u8,
        reserved: &Reserved,
        mut enter: impl FnMut(&mut Engine, SocketAddr, bool) -> io::Result<T>,
        leave: impl FnOnce(&mut Engine, T),
    ) -> io::Result<Bound<T>> {
        let mut bound = reserved.to_bound()?;
        if self.is_own(reserved) {
            return self.bind_own(protocol, bound, enter);
        }
        if !reserved.needs_grant {
            listen_if_tcp(protocol, &bound.kernel)?;
        }
        if reserved.on_link {
            let (local, only_v6) = (on_wire(bound.local), bound.only_v6);
            let entry = (self.runtime()).update(|engine| enter(engine, local, only_v6))?;
            let claimed = self.claim_port(protocol, &mut bound, reserved);
            match (&claimed, &bound.lease) {
                (Ok(()), Some(_)) => bound.on_link = Some(entry),
                _ => self.runtime().update(|engine| leave(engine, entry)),
            }
            claimed?;
        }
        Ok(bound)
    }

    fn bind_kernel(
        &self,
        protocol: u8,
        socket: &Socket,
        address: SocketAddr,
        on_link: bool,
    ) -> io::Result<()> {
        match socket.bind(&address.into()) {
            Err(error) if on_link && error.kind() == io::ErrorKind::AddrInUse => {
                self.runtime().await_port(protocol, address.port());
                socket.bind(&address.into())
            }
            Err(error) if on_link && self.is_hosts_only(address, &error) => {
                socket.set_freebind_v4(true)?;
                socket.bind(&address.into())
            }
            result => result,
        }
    }

    /// Whether binding has failed because `address` is the host's, and this is a container.
    fn is_hosts_only(&self, address: SocketAddr, error: &io::Error) -> bool {
        let (runtime, ip) = (self.runtime(), address.ip().to_canonical());
        error.kind() == io::ErrorKind::AddrNotAvailable
            && runtime.is_in_container()
            && runtime.inspect(|engine| {
                let routes = engine.ip.routes();
                routes.has_address(ip) || routes.is_broadcast(ip)
            })
    }

    fn kernel_socket(&self, protocol: u8, address: SocketAddr) -> io::Result<Socket> {
        let is_tcp = protocol == protocol::TCP;
        let kind = if is_tcp { Type::STREAM } else { Type::DGRAM };
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        if is_tcp {
            socket.set_reuse_address(true)?;
        }
        let settings = &self.runtime().settings;
        let is_sharded = settings.shard.is_some() && (is_tcp || address.port() != 0);
        if is_sharded || (is_tcp && settings.reuse_port) {
            socket.set_reuse_port(true)?;
        }
        Ok(socket)
    }

    fn confine(&self, socket: &Socket) -> io::Result<()> {
        if self.runtime().settings.other_interfaces {
            return Ok(());
        }
        match socket.attach_filter(&LOCAL_ONLY) {
            // Linux asks for CAP_NET_ADMIN to filter TCP, so listeners also check what they accept.
            Err(error) if is_denied(&error) && socket.r#type()? == Type::STREAM => Ok(()),
            result => result,
        }
    }

    /// A UDP socket on a port of the kernel's choice is a client, whose replies are not shared out.
    fn rule<T>(&self, protocol: u8, bound: &Bound<T>, reserved: &Reserved) -> io::Result<Rule> {
        let settings = &self.runtime().settings;
        let address = bound.local.ip().to_canonical();
        let dual_stack = address == Ipv6Addr::UNSPECIFIED && !bound.only_v6;
        let mut rule = Rule::port(
            protocol,
            (!dual_stack).then_some(address),
            bound.local.port(),
        );
        if protocol == protocol::TCP || reserved.asked.port() != 0 {
            rule.shard = settings.shard;
        }
        rule.replies_only = reserved.replies_only;
        rule.reuse_port = protocol == protocol::TCP && self.reuses_port(&bound.kernel)?;
        Ok(rule)
    }

    /// Whether a TCP socket shares its port. A shard's has the option for the other shards' sake.
    pub(crate) fn reuses_port(&self, kernel: &Socket) -> io::Result<bool> {
        let settings = &self.runtime().settings;
        Ok(kernel.reuse_port()? && (settings.shard.is_none() || settings.reuse_port))
    }

    /// Claims a chosen port to connect from, unless a socket of this stack has it already.
    ///
    /// It is shared with no other process, which would lose its share of new connections.
    #[cfg(feature = "tokio")]
    pub(crate) fn claim_source_port(&self, reserved: &Reserved) -> io::Result<Option<Arc<Lease>>> {
        if self.is_own(reserved) {
            return Ok(None);
        }
        let mut rule = self.rule(protocol::TCP, &reserved.to_bound::<()>()?, reserved)?;
        rule.shard = None;
        rule.reuse_port = false;
        // Linux may have picked it in a range of the kernel's, which yields only to such a claim.
        rule.replies_only = reserved.asked.port() == 0;
        match self.runtime().open_lease(rule) {
            Some(lease) => Ok(Some(lease)),
            None => Ok(self
                .runtime()
                .claim_port(rule, Some(reserved.kernel.clone()))?),
        }
    }

    /// Gives no lease if the address is another interface's, and the kernel may serve those.
    fn claim_port<T>(
        &self,
        protocol: u8,
        bound: &mut Bound<T>,
        reserved: &Reserved,
    ) -> io::Result<()> {
        let (rule, runtime) = (self.rule(protocol, bound, reserved)?, self.runtime());
        if reserved.needs_grant && !runtime.is_in_container() {
            let (kernel, lease) = runtime.claim_granted(rule)?;
            self.confine(&kernel)?;
            listen_if_tcp(protocol, &kernel)?;
            bound.kernel = kernel;
            bound.is_in_kernel = true;
            bound.lease = Some(lease);
            return Ok(());
        }
        match (
            runtime.claim_port(rule, Some(bound.kernel.clone())),
            rule.address,
        ) {
            (Err(error), Some(address))
                if error.is_refusal(Code::NoSuchAddress) && bound.is_in_kernel =>
            {
                self.allow_other_interface(address)?;
            }
            (lease, _) => bound.lease = lease?,
        }
        Ok(())
    }

    fn bind_own<T>(
        &self,
        protocol: u8,
        mut bound: Bound<T>,
        mut enter: impl FnMut(&mut Engine, SocketAddr, bool) -> io::Result<T>,
    ) -> io::Result<Bound<T>> {
        let (address, any_port) = (bound.local.ip().to_canonical(), bound.local.port() == 0);
        let entered = self.runtime().update(|engine| {
            let routes = engine.ip.routes();
            let for_many = address.is_multicast() || routes.is_broadcast(address);
            let is_ours = address.is_unspecified() || routes.has_address(address);
            if !(is_ours || (for_many && protocol == protocol::UDP)) {
                return Err(Errno::ADDRNOTAVAIL.into());
            }
            let mut result = Err(Errno::ADDRINUSE.into());
            for _ in 0..if any_port { PORT_TRIES } else { 1 } {
                if any_port {
                    bound.local.set_port(random_port());
                }
                result = enter(engine, on_wire(bound.local), bound.only_v6);
                if result.is_ok() {
                    break;
                }
            }
            result
        });
        bound.on_link = Some(entered?);
        bound.is_in_kernel = false;
        Ok(bound)
    }

    /// Reserves and claims a batch of source ports for TCP.
    pub(crate) fn add_source_ports(&self, patience: Duration) -> io::Result<()> {
        let runtime = self.runtime();
        let count = runtime.inspect(|engine| engine.source_ports.next_batch_len());
        let mut reserved = vec![reserve_port()?];
        // A smaller batch does when descriptors or ports run short.
        reserved.extend((1..count).map_while(|_| reserve_port().ok()));
        let wanted = reserved.into_iter();
        let wanted = wanted.map(|(rule, socket)| (Claim::Port(rule), Some(Arc::new(socket))));
        let leases = runtime.claim(wanted.collect(), patience)?;
        let now = runtime.clock();
        let expiry = runtime.inspect(|engine| {
            for lease in leases {
                engine.source_ports.add(now, lease);
            }
            engine.source_ports.expire(now)
        });
        runtime.schedule_upkeep(expiry.unwrap_or(now));
        Ok(())
    }

    /// Fails unless the kernel may carry the traffic of `address`.
    pub(crate) fn allow_other_interface(&self, address: IpAddr) -> io::Result<()> {
        match self.runtime().settings.other_interfaces {
            true => Ok(()),
            false => Err(Error::OtherInterface(address).into()),
        }
    }

    /// Fails unless the kernel may be used to reach `destination`, which another interface leads to.
    pub(crate) fn allow_other_destination(&self, destination: SocketAddr) -> io::Result<()> {
        match self.allow_other_interface(destination.ip()) {
            Err(_) if is_on_this_host(destination)? => Ok(()),
            result => result,
        }
    }
}

/// Runs `open` again while the port that the kernel picks for it turns out to be taken: on the host
/// of a container, or in a range that is exposed.
pub(crate) fn on_free_port<T>(
    address: SocketAddr,
    open: impl Fn() -> io::Result<T>,
) -> io::Result<T> {
    for _ in 1..if address.port() == 0 { PICKS } else { 1 } {
        match open() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            result => return result,
        }
    }
    open()
}

/// The kernel sends from an address to itself only if that is the host's own.
pub(crate) fn is_on_this_host(address: SocketAddr) -> io::Result<bool> {
    if address.ip().to_canonical().is_loopback() {
        return Ok(true);
    }
    let probe = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    Ok(probe.connect(&address.into()).is_ok() && local_address(&probe)?.ip() == address.ip())
}

fn listen_if_tcp(protocol: u8, socket: &Socket) -> io::Result<()> {
    match protocol {
        protocol::TCP => socket.listen(crate::tcp::DEFAULT_BACKLOG.cast_signed()),
        _ => Ok(()),
    }
}

fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE)
    )
}

fn is_denied(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied
}

/// A port that no other socket has on any address. Linux picks it at random.
fn reserve_port() -> io::Result<(Rule, Socket)> {
    let (socket, any, address) = match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Ok(socket) => {
            socket.set_only_v6(false)?;
            (socket, Ipv6Addr::UNSPECIFIED.into(), None)
        }
        Err(_) => {
            let any = Ipv4Addr::UNSPECIFIED.into();
            (
                Socket::new(Domain::IPV4, Type::STREAM, None)?,
                any,
                Some(any),
            )
        }
    };
    socket.bind(&SocketAddr::new(any, 0).into())?;
    let mut rule = Rule::port(protocol::TCP, address, local_address(&socket)?.port());
    // Strangers then find the port closed, and never reach this process.
    rule.replies_only = true;
    Ok((rule, socket))
}

pub(crate) fn local_address(socket: &Socket) -> io::Result<SocketAddr> {
    (socket.local_addr()?.as_socket()).ok_or_else(|| Errno::AFNOSUPPORT.into())
}

/// A socket's place among the engine's waiters, which its kernel socket can wake too.
pub(crate) struct Watch {
    pub(crate) stack: Stack,
    pub(crate) slot: usize,
}

impl Watch {
    pub(crate) fn new(stack: &Stack) -> io::Result<Self> {
        stack.runtime().check_caller()?;
        let slot = (stack.runtime()).inspect(|engine| engine.slots.insert(Default::default()));
        let stack = stack.clone();
        Ok(Self { stack, slot })
    }

    /// Wakes the waiters when `socket` has input, and when it has `room` if asked.
    pub(crate) fn add(&self, socket: impl AsFd, room: bool) -> io::Result<()> {
        (self.stack.runtime().events).add(socket, Token::Kernel(self.slot), room)
    }

    pub(crate) fn remove(&self, socket: impl AsFd) {
        self.stack.runtime().events.remove(socket);
    }

    pub(crate) fn interest(&self, direction: Direction) -> Interest {
        Interest::Slot(self.slot, direction)
    }

    /// Takes a connection or datagram. `has_more` tells whether the link has others waiting.
    pub(crate) fn take<T>(
        &self,
        mode: Mode<'_>,
        has_more: impl Fn(&Engine) -> bool,
        mut attempt: impl FnMut(&mut Engine, Source) -> io::Result<T>,
    ) -> io::Result<T> {
        let interest = match mode {
            Mode::Block(_) => Interest::Turn(self.slot),
            _ => self.interest(Direction::Read),
        };
        self.stack.runtime().run(mode, interest, |engine| {
            let result = self.either(engine, matches!(mode, Mode::Now), &mut attempt);
            let slot = &engine.slots[self.slot];
            if !slot.turns.is_empty() && (slot.kernel_ready || has_more(engine)) {
                engine.wake_readers(self.slot);
            }
            result
        })
    }

    /// Takes input from the kernel socket if it has signalled any, and else from the link.
    ///
    /// That signal comes a moment late. So a caller that cannot wait for it must `insist`, and the
    /// kernel is then asked whenever the link has nothing.
    fn either<T>(
        &self,
        engine: &mut Engine,
        insist: bool,
        mut attempt: impl FnMut(&mut Engine, Source) -> io::Result<T>,
    ) -> io::Result<T> {
        if engine.slots[self.slot].kernel_ready {
            let result = attempt(engine, Source::Kernel);
            // The link's connections need no descriptor.
            if result.as_ref().is_err_and(is_out_of_descriptors) {
                return attempt(engine, Source::Link).or(result);
            }
            if !would_block(&result) {
                return result;
            }
            engine.slots[self.slot].kernel_ready = false;
        }
        match attempt(engine, Source::Link) {
            result if insist && would_block(&result) => attempt(engine, Source::Kernel),
            result => result,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Source {
    Kernel,
    Link,
}

impl Drop for Watch {
    fn drop(&mut self) {
        let runtime = self.stack.runtime();
        if !runtime.is_inherited() {
            runtime.inspect(|engine| engine.free_slot(self.slot));
        }
    }
}
