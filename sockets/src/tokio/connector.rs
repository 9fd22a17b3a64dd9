//! Lets hyper-util's client connect through the stack.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::Uri;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;

use super::TcpStream;
use crate::address::invalid;
use crate::stack::Stack;

/// Takes the place of hyper-util's `HttpConnector`. Its streams have Nagle's algorithm off.
///
/// ```
/// use hyper_util::{client::legacy::Client, rt::TokioExecutor};
/// use usnet_sockets::tokio::HttpConnector;
///
/// let client = Client::builder(TokioExecutor::new()).build::<_, String>(HttpConnector::new());
/// ```
#[derive(Clone, Debug, Default)]
pub struct HttpConnector {
    stack: Option<Stack>,
    allows_https: bool,
}

impl HttpConnector {
    /// A connector on the global stack.
    pub fn new() -> Self {
        Self::default()
    }

    /// A connector on `stack`.
    pub fn on(stack: Stack) -> Self {
        Self {
            stack: Some(stack),
            allows_https: false,
        }
    }

    /// Whether `https` is refused, as it is by default. Turn this off only beneath a TLS connector.
    pub fn enforce_http(&mut self, is_enforced: bool) {
        self.allows_https = !is_enforced;
    }

    async fn connect(self, uri: Uri) -> io::Result<TokioIo<TcpStream>> {
        let default_port = match uri.scheme_str() {
            Some("http") => 80,
            Some("https") if self.allows_https => 443,
            _ => {
                return Err(invalid(
                    "the URL must begin with http://; https needs a TLS connector",
                ));
            }
        };
        let host = uri.host().ok_or_else(|| invalid("the URL names no host"))?;
        let host = host.trim_start_matches('[').trim_end_matches(']');
        let address = (host, uri.port_u16().unwrap_or(default_port));
        let stream = match &self.stack {
            Some(stack) => TcpStream::connect_on(stack, address).await?,
            None => TcpStream::connect(address).await?,
        };
        stream.set_nodelay(true)?;
        Ok(TokioIo::new(stream))
    }
}

impl tower_service::Service<Uri> for HttpConnector {
    type Response = TokioIo<TcpStream>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        Box::pin(self.clone().connect(uri))
    }
}

impl Connection for TcpStream {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}
