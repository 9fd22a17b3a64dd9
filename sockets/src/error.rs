//! The failures that have no counterpart in `std::net`.

use std::io;
use std::net::IpAddr;

/// The cause inside an [`io::Error`] that is particular to this library.
///
/// Failures that `std::net` has too carry the same OS error as there.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Only the kernel could carry this traffic, and it was not allowed to.
    #[error(
        "{0} is reached through an interface that usnetd does not serve; \
         set USNET_OTHER_INTERFACES=kernel to let the kernel's stack carry such traffic"
    )]
    OtherInterface(IpAddr),
    /// A name has no address.
    #[error("no address is known for {0:?}; check the name, or add it to /etc/hosts")]
    UnknownHost(String),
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
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::OtherInterface(_) => io::ErrorKind::NetworkUnreachable,
            Error::UnknownHost(_) => io::ErrorKind::NotFound,
            Error::Variable { .. } | Error::Settings(_) => io::ErrorKind::InvalidInput,
            Error::NoLease(_) => io::ErrorKind::TimedOut,
        };
        Self::new(kind, error)
    }
}

pub(crate) fn would_block<T>(result: &io::Result<T>) -> bool {
    matches!(result, Err(error) if error.kind() == io::ErrorKind::WouldBlock)
}
