//! Lets `axum::serve` take the listener.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use super::{TcpListener, TcpStream};

/// How long to wait when the process is out of descriptors or memory.
const PAUSE: Duration = Duration::from_secs(1);

impl ::axum::serve::Listener for TcpListener {
    type Io = TcpStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (TcpStream, SocketAddr) {
        loop {
            match Self::accept(self).await {
                Ok(accepted) => return accepted,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    log::error!("cannot accept a connection, trying again in {PAUSE:?}: {error}");
                    ::tokio::time::sleep(PAUSE).await;
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Self::local_addr(self)
    }
}
