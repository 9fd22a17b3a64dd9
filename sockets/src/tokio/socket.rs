//! A TCP socket that has yet to listen or connect.

use std::net::SocketAddr;
use std::time::Duration;
use std::{fmt, io};

use socket2::Domain;

use super::options::{device_options, old_tos_names};
use super::{TcpListener, TcpStream};
use crate::engine::Direction;
use crate::stack::Stack;
use crate::tcp::Unconnected;

/// A TCP socket that has yet to listen or connect, with the methods of [`tokio::net::TcpSocket`].
///
/// Its options pass to its stream, or to every stream that its listener accepts.
///
/// ```no_run
/// # async fn serve() -> std::io::Result<()> {
/// let socket = usnet_sockets::tokio::TcpSocket::new_v6()?;
/// socket.set_reuseport(true)?;
/// socket.set_nodelay(true)?;
/// socket.bind("[::]:8080".parse().unwrap())?;
/// let listener = socket.listen(4096)?;
/// # Ok(()) }
/// ```
pub struct TcpSocket(Unconnected);

/// Defines the setter and the getter of each option, by those of the kernel's socket.
macro_rules! options {
    ($($(#[$doc:meta])* $set:ident, $get:ident: $kind:ty = $kernel_set:ident, $kernel_get:ident;)*) => {$(
        $(#[$doc])*
        pub fn $set(&self, value: $kind) -> io::Result<()> {
            self.0.kernel().$kernel_set(value)
        }

        #[doc = concat!("See [`", stringify!($set), "`](Self::", stringify!($set), ").")]
        pub fn $get(&self) -> io::Result<$kind> {
            self.0.kernel().$kernel_get()
        }
    )*};
}

impl TcpSocket {
    /// A socket for IPv4, on the global [`Stack`].
    pub fn new_v4() -> io::Result<Self> {
        Self::new_v4_on(Stack::implicit()?)
    }

    /// A socket for IPv6, on the global [`Stack`].
    pub fn new_v6() -> io::Result<Self> {
        Self::new_v6_on(Stack::implicit()?)
    }

    /// [`new_v4`](Self::new_v4), on `stack`.
    pub fn new_v4_on(stack: &Stack) -> io::Result<Self> {
        Unconnected::new(stack, Domain::IPV4).map(Self)
    }

    /// [`new_v6`](Self::new_v6), on `stack`.
    pub fn new_v6_on(stack: &Stack) -> io::Result<Self> {
        Unconnected::new(stack, Domain::IPV6).map(Self)
    }

    options! {
        /// Lets it bind a port that only connections are using.
        set_reuseaddr, reuseaddr: bool = set_reuse_address, reuse_address;
        /// Lets it listen beside other sockets of the same user that say so too, in this process or
        /// in another. It starts as the stack's [setting](crate::StackBuilder::reuse_port).
        set_reuseport, reuseport: bool = set_reuse_port, reuse_port;
        /// Closes an IPv6 socket to IPv4. This must come before [`bind`](Self::bind).
        set_only_v6, only_v6: bool = set_only_v6, only_v6;
        /// Probes an idle connection, at the times of the host's `net.ipv4.tcp_keepalive_*`.
        set_keepalive, keepalive: bool = set_keepalive, keepalive;
        /// Sends small writes at once, instead of gathering them while data is unacknowledged.
        set_nodelay, nodelay: bool = set_tcp_nodelay, tcp_nodelay;
        /// Makes a stream's drop block its thread for up to this many whole seconds, until the peer
        /// has acknowledged everything.
        set_linger, linger: Option<Duration> = set_linger, linger;
        /// Sets the type of service of connections over IPv4.
        set_tos_v4, tos_v4: u32 = set_tos_v4, tos_v4;
        /// Sets the traffic class of connections over IPv6.
        set_tclass_v6, tclass_v6: u32 = set_tclass_v6, tclass_v6;
    }

    old_tos_names!();
    device_options!();

    /// Makes dropping a stream reset the connection, and discard what has not been sent.
    pub fn set_zero_linger(&self) -> io::Result<()> {
        self.set_linger(Some(Duration::ZERO))
    }

    /// Fixes how much written data may wait, which is otherwise tuned. As in Linux, the size is
    /// limited by `net.core.wmem_max` and then doubled.
    pub fn set_send_buffer_size(&self, size: u32) -> io::Result<()> {
        self.0.set_buffer_size(Direction::Write, size)
    }

    /// See [`set_send_buffer_size`](Self::set_send_buffer_size).
    pub fn send_buffer_size(&self) -> io::Result<u32> {
        self.0.buffer_size(Direction::Write)
    }

    /// Fixes how much unread data may wait, which is otherwise tuned. As in Linux, the size is
    /// limited by `net.core.rmem_max` and then doubled.
    pub fn set_recv_buffer_size(&self, size: u32) -> io::Result<()> {
        self.0.set_buffer_size(Direction::Read, size)
    }

    /// See [`set_recv_buffer_size`](Self::set_recv_buffer_size).
    pub fn recv_buffer_size(&self) -> io::Result<u32> {
        self.0.buffer_size(Direction::Read)
    }

    /// The address to which it is bound.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Takes the pending error, if any.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.0.kernel().take_error()
    }

    /// Binds `address`. The daemon is asked for the port only when the socket listens or connects,
    /// so that is when its refusal comes.
    pub fn bind(&self, address: SocketAddr) -> io::Result<()> {
        self.0.bind(address)
    }

    /// Connects to `address`.
    pub async fn connect(self, address: SocketAddr) -> io::Result<TcpStream> {
        TcpStream::connect_with(self.0.stack(), || self.0.start(address)).await
    }

    /// Listens, with room for `backlog` connections to wait. Fails outside a runtime.
    pub fn listen(self, backlog: u32) -> io::Result<TcpListener> {
        TcpListener::from_std(self.0.listen(backlog)?)
    }
}

impl fmt::Debug for TcpSocket {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("TcpSocket");
        if let Ok(address) = self.local_addr() {
            fields.field("addr", &address);
        }
        fields.finish()
    }
}
