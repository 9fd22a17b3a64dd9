//! How calls and connections fail.

use std::io;

use rustix::io::Errno;

/// Why a call failed. Each converts to the [`io::Error`] that Linux gives in the same case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Try again after the next event.
    #[error("the operation would block")]
    WouldBlock,
    /// Nothing listens at the remote address.
    #[error("the peer refused the connection")]
    ConnectionRefused,
    /// The peer sent a reset.
    #[error("the peer reset the connection")]
    ConnectionReset,
    /// This side gave the connection up, after an internal fault or at its owner's request.
    #[error("the connection was aborted")]
    ConnectionAborted,
    /// The connection takes no more data.
    #[error("the connection is closed for writing")]
    BrokenPipe,
    /// The peer stopped answering.
    #[error("the connection timed out")]
    TimedOut,
    /// The connection is over.
    #[error("the socket is not connected")]
    NotConnected,
    /// A router, or neighbour discovery, could not reach the peer.
    #[error("the host is unreachable")]
    HostUnreachable,
    /// There is no route to the peer.
    #[error("the network is unreachable")]
    NetworkUnreachable,
    /// A firewall forbids the connection.
    #[error("the connection is prohibited")]
    PermissionDenied,
    /// Another listener covers the address.
    #[error("the address is in use")]
    AddrInUse,
    /// A live connection has the same addresses and ports. Choose another source port.
    #[error("the source port is taken for this destination")]
    AddrNotAvailable,
    /// Port 0, mixed address families, or a listener that is closed.
    #[error("the address or listener is not valid")]
    InvalidInput,
    /// The limit on connections is reached, or no buffer could be mapped.
    #[error("there is no memory for another connection or buffer")]
    OutOfMemory,
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::from(match error {
            Error::WouldBlock => Errno::AGAIN,
            Error::ConnectionRefused => Errno::CONNREFUSED,
            Error::ConnectionReset => Errno::CONNRESET,
            Error::ConnectionAborted => Errno::CONNABORTED,
            Error::BrokenPipe => Errno::PIPE,
            Error::TimedOut => Errno::TIMEDOUT,
            Error::NotConnected => Errno::NOTCONN,
            Error::HostUnreachable => Errno::HOSTUNREACH,
            Error::NetworkUnreachable => Errno::NETUNREACH,
            Error::PermissionDenied => Errno::ACCESS,
            Error::AddrInUse => Errno::ADDRINUSE,
            Error::AddrNotAvailable => Errno::ADDRNOTAVAIL,
            Error::InvalidInput => Errno::INVAL,
            Error::OutOfMemory => Errno::NOMEM,
        })
    }
}

/// What an ICMP message says about a segment that we sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IcmpError {
    /// It exceeded the MTU of a link on the way.
    PacketTooBig {
        /// That MTU, or 0 if the router did not say.
        mtu: u32,
    },
    /// It could not be delivered. This fails a connect. Any other connection carries on,
    /// and reports the error only if it times out.
    Unreachable(Error),
}
