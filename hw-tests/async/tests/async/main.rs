//! The mio and Tokio sockets, name resolution and the relay, against Linux across the switch.

#[cfg(feature = "ecosystem")]
mod ecosystem;
mod mio_sockets;
mod names;
#[allow(unused)]
#[path = "../../../tests/sockets/oracle.rs"]
mod oracle;
mod pair;
mod relay;
#[path = "../../../tests/sockets/script.rs"]
mod script;
mod scripts;
mod tcp_socket;
mod tiny_http;
mod tokio_sockets;
mod web;

use std::fs::File;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};

use usnet_hw_tests::{Network, NetworkBuilder, SERVER_V4};

const SERVER: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(SERVER_V4), 8080);

/// A network whose daemon this package built.
fn start_network() -> Network {
    network_builder().start()
}

fn network_builder() -> NetworkBuilder {
    let daemon = "/run/bin/usnetd";
    let _ = File::create_new(daemon);
    rustix::mount::mount_bind(env!("CARGO_BIN_EXE_async-usnetd"), daemon).unwrap();
    Network::tap()
}

/// Runs the calling test in its own namespaces, on a network.
fn on_network(body: impl FnOnce(&Network)) {
    usnet_hw_tests::isolated(|| body(&start_network()));
}

/// The body of the response to a request for `/`, which must succeed.
#[track_caller]
fn get(mut stream: TcpStream) -> String {
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    let response = io::read_to_string(stream).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").expect(&response);
    assert!(head.contains(" 200 OK\r\n"), "{response}");
    body.to_owned()
}

/// Closes `stream` with a reset.
fn reset(stream: TcpStream) {
    let linger = Some(std::time::Duration::ZERO);
    socket2::SockRef::from(&stream).set_linger(linger).unwrap();
}
