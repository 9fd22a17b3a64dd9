//! Services that many tests need, for [`Host::spawn_with`](crate::Host::spawn_with).

use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::{io, thread};

use usnet_sockets::TcpListener;

use crate::{Network, Process, ready};

/// Sends back all that it receives, with a thread for each connection.
pub fn echo(address: SocketAddr) {
    let listener = TcpListener::bind(address).unwrap();
    ready();
    for stream in listener.incoming() {
        let stream = stream.unwrap();
        thread::spawn(move || {
            io::copy(&mut &stream, &mut &stream).and_then(|_| stream.shutdown(Shutdown::Write))
        });
    }
}

impl Network {
    /// Starts [`echo`] on the server, on every IPv4 address.
    #[track_caller]
    pub fn echo_service(&self, port: u16) -> Process {
        let address = (Ipv4Addr::UNSPECIFIED, port).into();
        self.server.spawn_with(address, echo)
    }
}
