//! What can go wrong, and what to do about it.

use std::io;

/// The result of an operation on the kernel's network configuration.
pub type Result<T> = std::result::Result<T, Error>;

/// An operation on the kernel's network configuration failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Linux does not accept this interface name.
    #[error(
        "{0:?} is not an interface name: use 1 to 15 characters, without spaces, '/', ':' or '%'"
    )]
    InvalidName(String),
    /// No interface has this name.
    #[error("there is no interface {0}; `ip link` lists them")]
    NoSuchLink(String),
    /// Another process holds the TAP device.
    #[error("another process holds interface {0}; stop it, or choose another name")]
    Busy(String),
    /// The name belongs to another kind of interface.
    #[error("interface {0} exists and is not a plain TAP device; choose another name")]
    NotTap(String),
    /// The kernel refused a request.
    #[error("cannot {action}: {cause}{}", remedy(cause))]
    Refused {
        /// What was asked, as a verb phrase.
        action: String,
        /// The kernel's answer.
        cause: io::Error,
    },
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::PermissionDenied => "; run as root or with CAP_NET_ADMIN",
        _ => "",
    }
}

impl Error {
    /// The nearest standard kind of error.
    pub fn kind(&self) -> io::ErrorKind {
        match self {
            Self::InvalidName(_) => io::ErrorKind::InvalidInput,
            Self::NoSuchLink(_) => io::ErrorKind::NotFound,
            Self::Busy(_) => io::ErrorKind::ResourceBusy,
            Self::NotTap(_) => io::ErrorKind::AlreadyExists,
            Self::Refused { cause, .. } => cause.kind(),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}

/// Names the request that a system call's failure belongs to.
pub(crate) trait Context<T> {
    fn doing(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn doing(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::Refused {
            action: action.to_string(),
            cause: cause.into(),
        })
    }
}
