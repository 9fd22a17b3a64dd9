//! The server behind the relay.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{sleep, timeout};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A Unix socket whose queue is full refuses at once, where TCP would keep trying.
const RETRY: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Backend {
    Loopback(SocketAddr),
    Unix(PathBuf),
}

/// A connection to the backend.
pub(crate) trait Stream: AsyncRead + AsyncWrite + AsFd + Send + Unpin {}

impl Stream for TcpStream {}
impl Stream for UnixStream {}

impl Backend {
    pub(crate) async fn connect(&self) -> io::Result<Box<dyn Stream>> {
        timeout(CONNECT_TIMEOUT, self.keep_connecting()).await?
    }

    async fn keep_connecting(&self) -> io::Result<Box<dyn Stream>> {
        match self {
            Self::Loopback(address) => {
                let stream = TcpStream::connect(address).await?;
                stream.set_nodelay(true)?;
                Ok(Box::new(stream))
            }
            Self::Unix(path) => loop {
                match UnixStream::connect(path).await {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => sleep(RETRY).await,
                    stream => return Ok(Box::new(stream?)),
                }
            },
        }
    }

    /// Whether connections to the backend would come back to a relay on `listener`.
    pub(crate) fn leads_to(&self, listener: SocketAddr) -> bool {
        let Self::Loopback(address) = self else {
            return false;
        };
        let (ours, theirs) = (listener.ip().to_canonical(), address.ip().to_canonical());
        let is_covered = ours.is_unspecified() && (ours.is_ipv6() || theirs.is_ipv4());
        address.port() == listener.port() && (is_covered || ours == theirs)
    }
}

impl FromStr for Backend {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let path = text.strip_prefix("unix:");
        if let Some(path) = path.or(text.starts_with(['/', '.']).then_some(text)) {
            return match std::os::unix::net::SocketAddr::from_pathname(path) {
                Ok(_) if !path.is_empty() => Ok(Self::Unix(path.into())),
                _ => Err("the path of a Unix socket takes 1 to 107 bytes"),
            };
        }
        let port = text
            .strip_prefix("localhost:")
            .unwrap_or(text)
            .parse::<u16>();
        let address = port.map(|port| (Ipv4Addr::LOCALHOST, port).into());
        match address.or_else(|_| text.parse::<SocketAddr>()) {
            Ok(address) if !address.ip().to_canonical().is_loopback() => Err(
                "the kernel carries this connection, so use a loopback address or a Unix socket",
            ),
            Ok(address) if address.port() != 0 => Ok(Self::Loopback(address)),
            _ => Err("write it as 8080, 127.0.0.1:8080, [::1]:8080 or unix:/run/server.sock"),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Loopback(address) => address.fmt(formatter),
            Self::Unix(path) => write!(formatter, "unix:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backend_is_read_as_people_write_it() {
        for text in ["8080", " localhost:8080 ", "127.0.0.1:8080"] {
            assert_eq!(
                text.parse(),
                Ok(Backend::Loopback(([127, 0, 0, 1], 8080).into()))
            );
        }
        for text in ["unix:/run/a b", "/run/a b"] {
            assert_eq!(text.parse(), Ok(Backend::Unix("/run/a b".into())));
        }
        for text in ["", "0", "65536", "unix:", "192.0.2.1:80", &"/a".repeat(60)] {
            assert!(text.parse::<Backend>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_loop_is_recognised() {
        let backend: Backend = "80".parse().unwrap();
        let loops = |listener: &str| backend.leads_to(listener.parse().unwrap());
        assert!(loops("[::]:80") && loops("0.0.0.0:80") && loops("127.0.0.1:80"));
        assert!(!loops("192.0.2.1:80") && !loops("[::]:81"));
    }
}
