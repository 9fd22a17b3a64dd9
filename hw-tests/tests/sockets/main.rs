//! The socket library against the real Linux stack.

mod changes;
mod containers;
mod deploys;
mod drive;
mod examples;
mod extras;
mod kernel_decides;
mod oracle;
mod outages;
mod own_device;
mod parity;
mod porting;
mod process;
mod routing;
mod script;
mod scripts;
mod shards;
mod threads;
mod udp;
mod udp_messages;
mod wire;

use std::fmt::Debug;
use std::io;
use std::net::SocketAddr;

use usnet_hw_tests::{Network, PATIENCE};
use usnet_sockets::userspace::{TcpListener, TcpStream, UdpSocket};

#[track_caller]
fn failure<T: Debug>(result: io::Result<T>) -> io::ErrorKind {
    result.unwrap_err().kind()
}

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

/// Our end and the client's of a new connection.
fn connection(net: &Network) -> (TcpStream, std::net::TcpStream) {
    let listener = TcpListener::bind("192.0.2.1:0").unwrap();
    let theirs = net.client.connect(listener.local_addr().unwrap());
    (listener.accept().unwrap().0, theirs)
}

fn our_udp(local: &str) -> UdpSocket {
    let socket = UdpSocket::bind(local).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn kernel_udp(host: &usnet_hw_tests::Host, local: &str) -> std::net::UdpSocket {
    let socket = host.run(|| std::net::UdpSocket::bind(local)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// The next datagram of a socket of either library, and its sender.
macro_rules! next_datagram {
    ($socket:expr) => {{
        let mut buffer = vec![0; 1 << 16];
        let (len, from) = $socket.recv_from(&mut buffer).unwrap();
        buffer.truncate(len);
        (buffer, from)
    }};
}
use next_datagram;
