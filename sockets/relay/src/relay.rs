//! Carrying one connection's bytes.

use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use usnet_sockets::tokio::TcpStream;

use crate::backend::{Backend, Stream};
use crate::proxy_header::Version;

/// What each direction of a connection holds at most.
const BUFFER: usize = 16 << 10;
/// How long a client has to take what the server sent before it failed. A reset would discard that.
const GRACE: Duration = Duration::from_secs(2);
/// The longest time between two looks at a connection that is closing.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Relay {
    pub(crate) backend: Backend,
    pub(crate) header: Option<Version>,
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) backend_was_up: AtomicBool,
}

impl Relay {
    /// A failure resets both sides, so that neither takes what it got for the whole stream. So does
    /// the end of `cut_off`.
    pub(crate) async fn serve_client(
        &self,
        mut client: TcpStream,
        peer: SocketAddr,
        cut_off: impl Future<Output = ()>,
    ) {
        let mut server = None;
        let relayed = async {
            let server = server.insert(self.connect().await?);
            self.carry(&mut client, peer, &mut **server).await
        };
        let result = tokio::select! {
            biased;
            () = cut_off => Err(io::Error::other("the relay is stopping")),
            result = relayed => result,
        };
        if let Err(error) = result {
            log::debug!("{peer}: {error}");
            let _ = client.set_linger(Some(Duration::ZERO));
            if let Some(server) = server {
                let _ = SockRef::from(&server.as_fd()).set_linger(Some(Duration::ZERO));
            }
        }
    }

    async fn connect(&self) -> io::Result<Box<dyn Stream>> {
        let server = self.backend.connect().await;
        // Only changes are logged, or clients could fill the log.
        match (&server, self.backend_was_up.swap(server.is_ok(), Relaxed)) {
            (Ok(_), false) => log::info!("{} accepts connections again", self.backend),
            (Err(error), true) => {
                log::warn!(
                    "cannot reach {}; is the server running? {error}",
                    self.backend
                );
            }
            _ => {}
        }
        server
    }

    async fn carry(
        &self,
        client: &mut TcpStream,
        peer: SocketAddr,
        server: &mut dyn Stream,
    ) -> io::Result<()> {
        client.set_nodelay(true)?;
        if let Some(version) = self.header {
            (server.write_all(&version.header(peer, client.local_addr()?))).await?;
        }
        let last_active = Mutex::new(Instant::now());
        let (mut from_client, mut to_client) = client.split();
        let (from_server, mut to_server) = tokio::io::split(server);
        let (was_reset, downloaded) = (AtomicBool::new(false), Notify::new());
        let upload = async {
            let error = match copy(&mut from_client, &mut to_server, &last_active).await {
                Ok(()) => match to_server.shutdown().await {
                    Ok(()) => return Ok(()),
                    Err(error) => error,
                },
                Err(Failure::Read(error)) => return Err(error),
                Err(Failure::Write(error)) => error,
            };
            // A reset is reported once, so the download will take it for an orderly end.
            was_reset.store(error.kind() == io::ErrorKind::ConnectionReset, Relaxed);
            // The server may have answered early, to a client that reads only once it has sent all.
            let mut nowhere = tokio::io::sink();
            let delivered = async {
                downloaded.notified().await;
                sleep(GRACE).await;
            };
            tokio::select! {
                Err(error) = tokio::io::copy(&mut from_client, &mut nowhere) => Err(error),
                () = delivered => Err(error),
            }
        };
        let download = async {
            let copied = copy(from_server, &mut to_client, &last_active).await;
            downloaded.notify_one();
            match copied {
                Ok(()) if was_reset.load(Relaxed) => Ok(()),
                Ok(()) => to_client.shutdown().await,
                Err(Failure::Write(error)) => Err(error),
                Err(Failure::Read(error)) => {
                    sleep(GRACE).await;
                    Err(error)
                }
            }
        };
        tokio::select! {
            both = async { tokio::try_join!(upload, download) } => both?,
            () = self.idleness(&last_active) => return Err(io::ErrorKind::TimedOut.into()),
        };
        tokio::select! {
            () = delivery(client) => Ok(()),
            () = self.idleness(&last_active) => Err(io::ErrorKind::TimedOut.into()),
        }
    }

    /// Ends once nothing has been carried for too long.
    async fn idleness(&self, last_active: &Mutex<Instant>) {
        let Some(limit) = self.idle_timeout else {
            return pending().await;
        };
        let end = || *last_active.lock().unwrap_or_else(PoisonError::into_inner) + limit;
        while end() > Instant::now() {
            sleep_until(end()).await;
        }
    }
}

/// Ends once a stream that is shut both ways has delivered what it still holds, so that the relay
/// does not exit before. No event tells of that.
async fn delivery(stream: &TcpStream) {
    let mut pause = Duration::from_millis(1);
    while stream.peer_addr().is_ok() {
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

enum Failure {
    Read(io::Error),
    Write(io::Error),
}

/// Carries one direction to its end.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    last_active: &Mutex<Instant>,
) -> Result<(), Failure> {
    let mut buffer = Vec::with_capacity(BUFFER);
    while from.read_buf(&mut buffer).await.map_err(Failure::Read)? > 0 {
        *last_active.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
        to.write_all(&buffer).await.map_err(Failure::Write)?;
        buffer.clear();
    }
    Ok(())
}
