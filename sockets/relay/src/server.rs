//! Accepting connections until a signal comes, and then letting them finish.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::sleep;
use usnet_sockets::tokio::{TcpListener, TcpStream};

use crate::backend::Backend;
use crate::relay::Relay;

/// How long to wait when the process is out of descriptors or memory.
const PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Server {
    relay: Arc<Relay>,
    /// One for each connection that may be relayed at once.
    places: Arc<Semaphore>,
    /// Every connection holds a receiver, and is reset when something is sent.
    cut_off: watch::Sender<()>,
}

impl Server {
    pub(crate) fn new(relay: Relay, max_connections: usize) -> Self {
        Self {
            relay: Arc::new(relay),
            places: Arc::new(Semaphore::new(max_connections)),
            cut_off: watch::Sender::new(()),
        }
    }

    /// Returns once a signal has come and the last connection has ended.
    pub(crate) async fn run(&self, address: SocketAddr, drain_timeout: Duration) -> io::Result<()> {
        let backend = &self.relay.backend;
        if backend.leads_to(address) {
            let message = "the relay would connect to itself; give the server another port";
            return Err(io::Error::other(message));
        }
        let mut stop = StopSignals::new()?;
        let listener = TcpListener::bind(address).await?;
        if self.relay.header.is_none() {
            warn_of_hidden_clients(backend);
        }
        log::info!("relaying from {} to {backend}", listener.local_addr()?);
        tokio::select! {
            () = self.accept_for_ever(&listener) => {}
            () = stop.next() => {}
        }
        self.close(listener)?;

        let open = || self.cut_off.receiver_count();
        log::info!(
            "stopping: {} connections have {drain_timeout:?} to end",
            open()
        );
        tokio::select! {
            () = self.cut_off.closed() => return Ok(()),
            () = sleep(drain_timeout) => {}
            () = stop.next() => {}
        }
        log::warn!("resetting the {} connections that are still open", open());
        self.cut_off.send_replace(());
        self.cut_off.closed().await;
        Ok(())
    }

    async fn accept_for_ever(&self, listener: &TcpListener) {
        while let Ok(place) = self.places.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((client, peer)) => self.spawn(client, peer, Some(place)),
                Err(error) => {
                    log::error!("cannot accept a connection, trying again in {PAUSE:?}: {error}");
                    sleep(PAUSE).await;
                }
            }
        }
    }

    /// Takes the clients that wait in the listen queue first, because closing would reset them.
    fn close(&self, listener: TcpListener) -> io::Result<()> {
        let listener = listener.into_std()?;
        // Remote and local clients have a queue each.
        for _ in 0..2 * listener.backlog()? {
            let Ok((client, peer)) = listener.accept() else {
                break;
            };
            self.spawn(TcpStream::from_std(client)?, peer, None);
        }
        Ok(())
    }

    /// Relays a connection, which first waits for a `place` if it has none.
    fn spawn(&self, client: TcpStream, peer: SocketAddr, place: Option<OwnedSemaphorePermit>) {
        let (relay, places) = (self.relay.clone(), self.places.clone());
        let mut cut_off = self.cut_off.subscribe();
        tokio::spawn(async move {
            let _place = match place {
                Some(place) => Ok(place),
                None => places.acquire_owned().await,
            };
            let cut_off = async { drop(cut_off.changed().await) };
            relay.serve_client(client, peer, cut_off).await;
        });
    }
}

/// Many servers trust local clients: with status pages, logins without a password, or mail relaying.
fn warn_of_hidden_clients(backend: &Backend) {
    let origin = match backend {
        Backend::Loopback(_) => "loopback",
        Backend::Unix(_) => "a local process",
    };
    log::warn!(
        "{backend} will see every client as {origin}, and give it whatever it allows local \
         clients; if the server understands the PROXY protocol, use --proxy-protocol"
    );
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn new() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
