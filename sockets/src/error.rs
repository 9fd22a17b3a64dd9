//! The failures that have no counterpart in `std::net`.

use std::io;
use std::net::{IpAddr, SocketAddr};

const UNKNOWN_HOST_REMEDY: &str = match cfg!(feature = "dns") {
    true => "add it to /etc/hosts",
    false => "add it to /etc/hosts, or build with the feature `dns` of usnet_sockets",
};

/// The cause inside an [`io::Error`] that is particular to this library.
///
/// Failures that `std::net` has too carry the same OS error as there.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Only the kernel could carry this traffic, and it was not allowed to.
    #[error(
        "{0} is reached through an interface or tunnel that usnetd does not serve; \
         set USNET_OTHER_INTERFACES=kernel to let the kernel's stack carry such traffic"
    )]
    OtherInterface(IpAddr),
    /// A name has no address.
    #[error("no address is known for {0:?}; check the name, or {UNKNOWN_HOST_REMEDY}")]
    UnknownHost(String),
    /// No DNS server gave an answer.
    #[error("cannot resolve {name:?}: asking {server} failed ({cause}); check /etc/resolv.conf")]
    Dns {
        /// The name.
        name: String,
        /// The last server that was asked.
        server: SocketAddr,
        /// What went wrong with it.
        cause: String,
    },
    /// An environment variable has a value that makes no sense.
    #[error("{name} is {value:?}; set it to {expected}")]
    Variable {
        /// The variable.
        name: &'static str,
        /// Its value.
        value: String,
        /// The values that it may have.
        expected: &'static str,
    },
    /// The settings of a [`StackBuilder`](crate::StackBuilder) do not go together.
    #[error("cannot build this stack: {0}")]
    Settings(&'static str),
    /// No DHCP server answered in time.
    #[error("no DHCP server answered on {0}; check the link, or give the stack an address")]
    NoLease(String),
    /// A thread cannot be pinned as the settings ask.
    #[error("this process may run on none of the CPUs {0:?}; choose others, or none")]
    Cpus(Vec<usize>),
    /// The daemon is there, but has not answered in time.
    #[error("usnetd does not answer; see whether it is stopped or starved of processor time")]
    DaemonSilent,
    /// A forked child used its parent's socket or stack.
    #[error("this socket belongs to the parent process; open sockets after the fork")]
    Forked,
    /// A socket was used while a stack was locked for a closure.
    #[error("a closure of read_with or write_with uses or drops a socket; do that after it")]
    InsideClosure,
    /// A socket was to be tied to one interface.
    #[error("a socket cannot be tied to an interface; bind it to that interface's address instead")]
    BindDevice,
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::OtherInterface(_) => io::ErrorKind::NetworkUnreachable,
            Error::UnknownHost(_) => io::ErrorKind::NotFound,
            Error::Variable { .. } | Error::Settings(_) | Error::Cpus(_) => {
                io::ErrorKind::InvalidInput
            }
            Error::NoLease(_) | Error::Dns { .. } | Error::DaemonSilent => io::ErrorKind::TimedOut,
            Error::Forked | Error::BindDevice => io::ErrorKind::Unsupported,
            Error::InsideClosure => io::ErrorKind::Deadlock,
        };
        Self::new(kind, error)
    }
}

pub(crate) fn would_block<T>(result: &io::Result<T>) -> bool {
    matches!(result, Err(error) if error.kind() == io::ErrorKind::WouldBlock)
}
