//! Serves stacks that exchange frames as Unix datagrams: legacy clients and static endpoints.
//!
//! The bridge is a client of the switch. For each such stack it opens a control connection and a
//! channel, as a service would, and a thread copies frames between the channel and the stack's
//! socket. Its one privilege is to say whose connection it opens, so that the grants, quotas and
//! name that apply are the stack's own.

mod claims;
mod endpoint;
mod frames;
mod legacy;
mod stack;
#[allow(unsafe_code)]
mod sys;

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;

use socket2::{Domain, Socket, Type};
use usnet_channel::control::{self, Client};
use usnet_tapdev::Credentials;

use crate::client_fd::ClientFd;
use crate::config::{Endpoint, Settings};
use crate::sandbox::{self, Role};

/// The most errands that may be closing descriptors for the bridge.
const MAX_CLOSING: usize = 256;

/// The bridge could not start.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot attach the endpoint {}: {cause}", path.display())]
    Endpoint { path: PathBuf, cause: io::Error },
    #[error("cannot serve the legacy socket: {0}; see usnetd's limits on files and threads")]
    Legacy(io::Error),
}

/// What the bridge tells the control thread.
pub(crate) enum Event {
    /// Serve `socket` as if `who` had connected it to the control socket.
    Client {
        socket: Socket,
        who: Credentials,
        /// In place of the name of its process.
        name: Option<String>,
    },
    /// Do this off the control thread, since it may never end.
    Errand(Box<dyn FnOnce() + Send>),
    /// Every endpoint has its ports, or the daemon must give up. This comes once.
    Started(Result<(), Error>),
}

/// The bridge's way to the control thread.
#[derive(Clone)]
pub(crate) struct Switch {
    pub(crate) events: mpsc::Sender<Event>,
    pub(crate) waker: Arc<mio::Waker>,
    /// Counts the frames that the switch delivered for a stack that was not there.
    pub(crate) lost_frames: Arc<AtomicU64>,
    /// Counts the errands that are closing descriptors.
    pub(crate) closing: Arc<AtomicUsize>,
}

impl Switch {
    fn tell(&self, event: Event) {
        // Either fails only when the control thread is on its way out.
        let _ = self.events.send(event);
        let _ = self.waker.wake();
    }

    /// Has `descriptors` closed by an errand, unless too many are stuck already: a file in a
    /// stack's own file system may never close.
    fn close(&self, descriptors: impl IntoIterator<Item = OwnedFd>) {
        let descriptors = Vec::from_iter(descriptors.into_iter().map(ClientFd::from));
        if !descriptors.is_empty() && !self.is_backed_up() {
            let closing = Arc::clone(&self.closing);
            closing.fetch_add(1, Relaxed);
            self.tell(Event::Errand(Box::new(move || {
                drop(descriptors);
                closing.fetch_sub(1, Relaxed);
            })));
        }
    }

    /// Whether [`close`](Self::close) would have to do its work on the caller's thread.
    fn is_backed_up(&self) -> bool {
        self.closing.load(Relaxed) >= MAX_CLOSING
    }

    /// Opens a control connection with the rights of `who`.
    fn connect(&self, who: Credentials, name: Option<String>) -> io::Result<Client> {
        let (ours, socket) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
        socket.set_nonblocking(true)?;
        self.tell(Event::Client { socket, who, name });
        Client::over(ours.into()).map_err(plain)
    }
}

/// The bound datagram sockets that the settings name. Each passes its senders' credentials.
pub(crate) struct Sockets {
    pub(crate) legacy: Option<Socket>,
    /// In the order of the settings.
    pub(crate) endpoints: Vec<Socket>,
}

/// Starts the bridge's threads, which end when the switch hangs up on them.
///
/// Endpoints get the rights of the `operator`. Legacy clients may call the interface by its
/// `former_name`.
pub(crate) fn start(
    settings: &Settings,
    sockets: Sockets,
    former_name: Option<&str>,
    operator: Credentials,
    switch: Switch,
) -> io::Result<()> {
    if sockets.legacy.is_none() && sockets.endpoints.is_empty() {
        switch.tell(Event::Started(Ok(())));
        return Ok(());
    }
    sockets.legacy.iter().try_for_each(legacy::enlarge_buffer)?;
    let endpoints = settings.endpoints.clone();
    let former_name = former_name.map(str::to_owned);
    let serve = move || {
        sandbox::confine(Role::Bridge);
        match set_up(&endpoints, sockets, former_name, operator, &switch) {
            Ok(legacy) => {
                switch.tell(Event::Started(Ok(())));
                if let Some(Err(error)) = legacy.map(legacy::Server::run) {
                    log::error!("{}", Error::Legacy(error));
                }
            }
            Err(error) => switch.tell(Event::Started(Err(error))),
        }
    };
    thread::Builder::new().name("bridge".into()).spawn(serve)?;
    Ok(())
}

fn set_up(
    endpoints: &[Endpoint],
    sockets: Sockets,
    former_name: Option<String>,
    operator: Credentials,
    switch: &Switch,
) -> Result<Option<legacy::Server>, Error> {
    for (endpoint, socket) in endpoints.iter().zip(sockets.endpoints) {
        endpoint::attach(endpoint, socket, operator.clone(), switch).map_err(|cause| {
            let path = endpoint.path.clone();
            Error::Endpoint { path, cause }
        })?;
    }
    let server = |socket| legacy::Server::new(socket, former_name, operator, switch.clone());
    let legacy = sockets.legacy.map(server).transpose();
    legacy.map_err(Error::Legacy)
}

/// Words a refusal for usnetd's own log, where "usnetd refused" would read oddly.
fn plain(error: control::Error) -> io::Error {
    match error {
        control::Error::Refused(refusal) => io::Error::new(refusal.code.into(), refusal),
        other => other.into(),
    }
}
