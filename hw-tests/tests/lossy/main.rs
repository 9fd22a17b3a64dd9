//! Our TCP against Linux's, over paths that misbehave and before the same scripted peer.

mod differential;
mod faults;
mod flood;
mod path_mtu;

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::thread;

use usnet_hw_tests::{PATIENCE, Path, expect_pattern, send_pattern};
use usnet_sockets::{TcpListener, TcpStream};

/// Our end of a connection, and Linux's.
type Ends = (TcpStream, std::net::TcpStream);

fn patient(ours: TcpStream, theirs: std::net::TcpStream) -> Ends {
    for result in [
        ours.set_read_timeout(Some(PATIENCE)),
        ours.set_write_timeout(Some(PATIENCE)),
        theirs.set_read_timeout(Some(PATIENCE)),
        theirs.set_write_timeout(Some(PATIENCE)),
    ] {
        result.unwrap();
    }
    (ours, theirs)
}

/// We connect to the far host.
fn connect(path: &Path, far: impl Into<IpAddr>) -> Ends {
    let address = SocketAddr::new(far.into(), 0);
    let listener = path
        .far
        .run(|| std::net::TcpListener::bind(address).unwrap());
    let ours = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    patient(ours, listener.accept().unwrap().0)
}

/// The far host connects to us.
fn accept(path: &Path, near: impl Into<IpAddr>) -> Ends {
    let listener = TcpListener::bind(SocketAddr::new(near.into(), 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let theirs = path
        .far
        .run(|| std::net::TcpStream::connect(address).unwrap());
    patient(listener.accept().unwrap().0, theirs)
}

/// Sends `len` bytes each way at once, and checks them and the end of both streams.
fn exchange((ours, theirs): &Ends, len: u64) {
    thread::scope(|scope| {
        scope.spawn(|| send(ours, 1, len, || ours.shutdown(Shutdown::Write)));
        scope.spawn(|| send(theirs, 2, len, || theirs.shutdown(Shutdown::Write)));
        scope.spawn(|| expect(theirs, 1, len));
        expect(ours, 2, len);
    });
}

fn send(to: impl Write, seed: u64, len: u64, finish: impl FnOnce() -> std::io::Result<()>) {
    send_pattern(to, seed, len);
    finish().unwrap();
}

fn expect(mut from: impl Read, seed: u64, len: u64) {
    expect_pattern(&mut from, seed, len);
    assert_eq!(from.read(&mut [0]).unwrap(), 0, "more than was sent");
}
