//! A TCP socket that has yet to listen or connect.
//!
//! Only then is it known whether the engine or the kernel will carry it. Until then its options are
//! kept in a kernel socket, so Linux judges each value and gives each answer.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::io::Errno;
use socket2::{Domain, Socket, Type};
use usnet_packet::protocol;
use usnet_tcp::Options;

use super::kernel::keepalive_of;
use super::listener::Inherited;
use super::nonblocking::start_connecting;
use super::own::{Origin, OwnStream};
use super::{TcpListener, TcpStream};
use crate::engine::{Direction, Engine};
use crate::kernel::Reserved;
use crate::stack::Stack;

pub(crate) struct Unconnected {
    stack: Stack,
    kernel: Arc<Socket>,
    /// The wildcard address of its family.
    wildcard: IpAddr,
    reserved: Mutex<Option<Reserved>>,
    /// For each direction, whether the buffer's size was set, which ends its tuning.
    is_buffer_fixed: [AtomicBool; 2],
}

impl Unconnected {
    pub(crate) fn new(stack: &Stack, domain: Domain) -> io::Result<Self> {
        let kernel = Socket::new(domain, Type::STREAM, None)?;
        kernel.set_reuse_port(stack.runtime().settings.reuse_port)?;
        Ok(Self {
            stack: stack.clone(),
            kernel: Arc::new(kernel),
            wildcard: match domain {
                Domain::IPV4 => Ipv4Addr::UNSPECIFIED.into(),
                _ => Ipv6Addr::UNSPECIFIED.into(),
            },
            reserved: Mutex::new(None),
            is_buffer_fixed: Default::default(),
        })
    }

    pub(crate) fn stack(&self) -> &Stack {
        &self.stack
    }

    /// Where the options are kept. [`Self::options`] must read each one that is set here.
    pub(crate) fn kernel(&self) -> &Socket {
        &self.kernel
    }

    pub(crate) fn set_buffer_size(&self, direction: Direction, size: u32) -> io::Result<()> {
        match direction {
            Direction::Read => self.kernel.set_recv_buffer_size(size as usize)?,
            Direction::Write => self.kernel.set_send_buffer_size(size as usize)?,
        }
        self.is_buffer_fixed[direction as usize].store(true, Relaxed);
        Ok(())
    }

    pub(crate) fn buffer_size(&self, direction: Direction) -> io::Result<u32> {
        let size = match direction {
            Direction::Read => self.kernel.recv_buffer_size()?,
            Direction::Write => self.kernel.send_buffer_size()?,
        };
        Ok(size.try_into().unwrap_or(u32::MAX))
    }

    fn fixed_buffer_size(&self, direction: Direction) -> io::Result<Option<u32>> {
        let is_fixed = self.is_buffer_fixed[direction as usize].load(Relaxed);
        is_fixed.then(|| self.buffer_size(direction)).transpose()
    }

    /// The options, as the engine takes them.
    fn options(&self) -> io::Result<Inherited> {
        let mut ipv4 = Options::default();
        ipv4.nodelay = self.kernel.tcp_nodelay()?;
        ipv4.keepalive = keepalive_of(&self.kernel)?;
        ipv4.linger = self.kernel.linger()?;
        ipv4.receive_buffer = self.fixed_buffer_size(Direction::Read)?;
        ipv4.send_buffer = self.fixed_buffer_size(Direction::Write)?;
        let mut ipv6 = ipv4;
        [ipv4.tos, ..] = self.kernel.tos_v4()?.to_le_bytes();
        if self.wildcard.is_ipv6() {
            [ipv6.tos, ..] = self.kernel.tclass_v6()?.to_le_bytes();
        }
        Ok(Inherited { ipv4, ipv6 })
    }

    /// Gives the options to the socket that the daemon has bound in this one's place.
    fn copy_options(&self, to: &Socket) -> io::Result<()> {
        to.set_tcp_nodelay(self.kernel.tcp_nodelay()?)?;
        to.set_keepalive(self.kernel.keepalive()?)?;
        to.set_linger(self.kernel.linger()?)?;
        to.set_tos_v4(self.kernel.tos_v4()?)?;
        if to.domain()? == Domain::IPV6 {
            to.set_tclass_v6(self.kernel.tclass_v6()?)?;
        }
        // Linux doubles the size that it is given.
        if let Some(size) = self.fixed_buffer_size(Direction::Read)? {
            to.set_recv_buffer_size(size as usize / 2)?;
        }
        if let Some(size) = self.fixed_buffer_size(Direction::Write)? {
            to.set_send_buffer_size(size as usize / 2)?;
        }
        Ok(())
    }

    fn reserved(&self) -> io::Result<MutexGuard<'_, Option<Reserved>>> {
        self.stack.runtime().check_caller()?;
        Ok(self.reserved.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn local_addr(&self) -> io::Result<SocketAddr> {
        let local = self.reserved()?.as_ref().map(|reserved| reserved.local);
        Ok(local.unwrap_or((self.wildcard, 0).into()))
    }

    pub(crate) fn bind(&self, address: SocketAddr) -> io::Result<()> {
        let mut reserved = self.reserved()?;
        if reserved.is_some() {
            return Err(Errno::INVAL.into());
        }
        *reserved = Some(self.reserve(address)?);
        Ok(())
    }

    fn reserve(&self, address: SocketAddr) -> io::Result<Reserved> {
        self.check_family(address)?;
        if self.stack.runtime().settings.shard.is_some() {
            self.kernel.set_reuse_port(true)?;
        }
        let mut reserved =
            (self.stack).reserve_with(protocol::TCP, self.kernel.clone(), address)?;
        if self.stack.is_own(&reserved) {
            reserved.local = self.free_own_port(&reserved)?;
        }
        Ok(reserved)
    }

    /// The kernel cannot choose or check a port on the stack's own addresses, so a listener that
    /// closes at once does.
    fn free_own_port(&self, reserved: &Reserved) -> io::Result<SocketAddr> {
        const NO_SLOT: usize = usize::MAX;
        let reuse_port = self.stack.reuses_port(&self.kernel)?;
        let try_listening = |engine: &mut Engine, local, only_v6| {
            let id = engine.listen(NO_SLOT, (local, only_v6), 1, reuse_port)?;
            engine.stop_listening(id, NO_SLOT);
            Ok(())
        };
        let bound = (self.stack).open_port(protocol::TCP, reserved, try_listening, |_, ()| ());
        Ok(bound?.local)
    }

    /// Fails as Linux does.
    fn check_family(&self, address: SocketAddr) -> Result<(), Errno> {
        match (self.wildcard, address) {
            (IpAddr::V4(_), SocketAddr::V6(_)) => Err(Errno::AFNOSUPPORT),
            (IpAddr::V6(_), SocketAddr::V4(_)) => Err(Errno::INVAL),
            _ => Ok(()),
        }
    }

    pub(crate) fn listen(self, backlog: u32) -> io::Result<TcpListener> {
        let reserved = self.reserved()?.take();
        let reserved = reserved.map_or_else(|| self.reserve((self.wildcard, 0).into()), Ok)?;
        let listener = TcpListener::listen(&self.stack, &reserved, Some(self.options()?))?;
        if reserved.needs_grant {
            self.copy_options(listener.kernel_socket())?;
        }
        listener.set_backlog(backlog)?;
        Ok(listener)
    }

    /// Begins to connect, or fails with `WouldBlock` if the stack needs the route or more source ports
    /// first.
    pub(crate) fn start(&self, to: SocketAddr) -> io::Result<TcpStream> {
        self.check_family(to)?;
        let reserved = self.reserved()?.clone();
        if reserved
            .as_ref()
            .is_some_and(|reserved| reserved.needs_grant)
        {
            return Err(Errno::ACCESS.into());
        }
        let (options, patience) = (self.options()?.of(to.ip()), Duration::ZERO);
        let bound = reserved.as_ref().filter(|reserved| reserved.on_link);
        let from = bound.map_or((self.wildcard, 0).into(), |reserved| reserved.local);
        let Some(mut origin) = Origin::find(&self.stack, from, to, options, patience)? else {
            return self.start_by_kernel(reserved, to);
        };
        if to.is_ipv6() && origin.address.is_ipv4() && self.kernel.only_v6()? {
            return Err(Errno::NETUNREACH.into());
        }
        match reserved {
            Some(reserved) if !reserved.on_link => return Err(Errno::INVAL.into()),
            Some(reserved) => origin.lease = self.stack.claim_source_port(&reserved)?,
            None => {}
        }
        OwnStream::start(&self.stack, &origin, to, Duration::ZERO)
    }

    fn start_by_kernel(&self, reserved: Option<Reserved>, to: SocketAddr) -> io::Result<TcpStream> {
        // On a stack with addresses of its own the kernel has not been asked yet, and may refuse.
        if let Some(reserved) = reserved.filter(|reserved| self.stack.is_own(reserved)) {
            self.kernel.bind(&reserved.local.into())?;
        }
        let socket = self.kernel.try_clone()?;
        Ok(TcpStream::from_kernel(
            &self.stack,
            start_connecting(socket, to)?,
        ))
    }
}
