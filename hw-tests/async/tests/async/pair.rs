//! Two stacks joined in memory. These tests use no namespace, no daemon and no privilege.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::thread;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use usnet_hw_tests::{PATIENCE, check_echo};
use usnet_sockets::Stack;
use usnet_sockets::mio::{Events, Interest, Poll, Token};

const ADDRESSES: [&str; 2] = ["192.0.2.1:80", "[2001:db8::1]:80"];

#[test]
fn blocking_sockets_carry_streams_and_datagrams() {
    let (server, client) = Stack::pair().unwrap();
    let listener = server.tcp_listen("[::]:80").unwrap();
    let (near, far) = (
        client.udp_bind("[::]:0").unwrap(),
        server.udp_bind("[::]:80").unwrap(),
    );
    far.set_read_timeout(Some(PATIENCE)).unwrap();
    for address in ADDRESSES {
        let stream = client.tcp_connect(address).unwrap();
        let accepted = listener.accept().unwrap().0;
        thread::spawn(move || io::copy(&mut &accepted, &mut &accepted));
        check_echo(&stream, 1, 10_000_000);
        for len in [0, 1000, 60_000] {
            near.send_to(&vec![7; len], address).unwrap();
            assert_eq!(far.recv(&mut [0; 1 << 16]).unwrap(), len);
        }
    }
    assert!(
        server.counters().iter().all(|(_, dropped)| *dropped == 0),
        "{:?}",
        server.counters()
    );
    let refused = client.tcp_connect("192.0.2.1:81").unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
    let outside = client.tcp_connect("[2001:db8:7::1]:80").unwrap_err();
    assert_eq!(outside.kind(), ErrorKind::NetworkUnreachable);
}

#[test]
fn a_stack_that_is_dropped_answers_for_as_long_as_the_other_lasts() {
    let (server, client) = Stack::pair().unwrap();
    drop(server);
    let refused = client.tcp_connect(ADDRESSES[0]).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
    let nameless = Stack::builder().build_pair(Stack::builder()).unwrap_err();
    assert!(nameless.to_string().contains("needs an address"));
}

#[test]
fn listeners_that_reuse_a_port_in_one_stack_share_its_queue() {
    let host = |address: &str| Stack::builder().address(address.parse().unwrap());
    let server = host("192.0.2.1/24").reuse_port(true);
    let (server, client) = server.build_pair(host("192.0.2.2/24")).unwrap();
    let [first, second] = [(); 2].map(|()| server.tcp_listen(ADDRESSES[0]).unwrap());
    let stream = client.tcp_connect(ADDRESSES[0]).unwrap();
    drop(first);
    assert_eq!(second.accept().unwrap().1, stream.local_addr().unwrap());
    drop(second);
    let refused = client.tcp_connect(ADDRESSES[0]).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn one_mio_loop_serves_both_ends() {
    use usnet_sockets::mio::net::{TcpListener, TcpStream};
    let (server, client) = Stack::pair().unwrap();
    let address: SocketAddr = ADDRESSES[0].parse().unwrap();
    let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(8));
    let mut wait_for = |poll: &mut Poll, token| loop {
        poll.poll(&mut events, Some(PATIENCE)).unwrap();
        assert!(!events.is_empty());
        if events.iter().any(|event| event.token() == token) {
            return;
        }
    };
    let mut listener = TcpListener::from_std(server.tcp_listen(address).unwrap());
    poll.registry()
        .register(&mut listener, Token(0), Interest::READABLE)
        .unwrap();
    let mut stream = TcpStream::connect_on(&client, address).unwrap();
    wait_for(&mut poll, Token(0));
    let mut accepted = listener.accept().unwrap().0;
    poll.registry()
        .register(&mut stream, Token(1), Interest::READABLE)
        .unwrap();
    accepted.write_all(b"x").unwrap();
    wait_for(&mut poll, Token(1));
    assert_eq!(stream.read(&mut [0; 2]).unwrap(), 1);
}

#[tokio::test]
async fn one_tokio_runtime_serves_both_ends() {
    use usnet_sockets::tokio::{TcpListener, TcpStream};
    let (server, client) = Stack::pair().unwrap();
    let listener = TcpListener::from_std(server.tcp_listen("[::]:80").unwrap()).unwrap();
    tokio::spawn(async move {
        let mut accepted = listener.accept().await.unwrap().0;
        accepted.write_all(&vec![7; 1 << 22]).await.unwrap();
    });
    let mut stream = TcpStream::connect_on(&client, ADDRESSES[1]).await.unwrap();
    let mut received = Vec::new();
    stream.read_to_end(&mut received).await.unwrap();
    assert!(received == vec![7; 1 << 22]);
}
