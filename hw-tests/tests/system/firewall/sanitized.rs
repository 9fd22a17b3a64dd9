//! Linux's rarely used TCP code stays out of reach, and its peers are served all the same.

use std::io::{self, Write};
use std::net::TcpListener;

use socket2::{Domain, Protocol, SockRef, Socket, Type};

use super::*;

fn next_clients_text(listener: &TcpListener) -> String {
    io::read_to_string(listener.accept().unwrap().0).unwrap()
}

#[test]
fn urgent_data_arrives_as_ordinary_data() {
    isolated(|| {
        let net = Network::model().args("--kernel-port tcp:22").start();
        let listener = TcpListener::bind((SERVER_V4, 22)).unwrap();
        let mut client = net.client.connect((SERVER_V4, 22));
        client.write_all(b"before ").unwrap();
        SockRef::from(&client).send_out_of_band(b"urgent").unwrap();
        client.write_all(b" after").unwrap();
        drop(client);

        // Had it seen the pointer, Linux would have taken the last urgent byte out.
        assert_eq!(next_clients_text(&listener), "before urgent after");
    });
}

#[test]
#[ignore = "needs a kernel with multipath TCP"]
fn multipath_falls_back_to_tcp_in_both_directions() {
    let multipath = || Socket::new(Domain::IPV4, Type::STREAM, Some(Protocol::MPTCP)).unwrap();
    let listen = |address: SocketAddr| {
        let socket = multipath();
        socket.bind(&address.into()).unwrap();
        socket.listen(1).unwrap();
        TcpListener::from(socket)
    };
    let has_option = |frame: &Vec<u8>| {
        let (_, segment) = craft::transport(frame);
        let mut options = &segment[20..usize::from(segment[12] >> 4) * 4];
        std::iter::from_fn(|| {
            let kind = *options.first().filter(|&&kind| kind != 0)?;
            options = &options[if kind == 1 { 1 } else { options[1].into() }..];
            Some(kind)
        })
        .any(|kind| kind == 30)
    };
    isolated(|| {
        let net = Network::model().args("--kernel-port tcp:22").start();
        let (usnet0, cable) = (net.usnet0(), net.cable());
        for (from, to, address) in [
            (&net.client, &net.server, V4.server(22)),
            (&net.server, &net.client, V4.client(22)),
        ] {
            let (listener, socket) = (to.run(|| listen(address)), from.run(multipath));
            socket.connect_timeout(&address.into(), PATIENCE).unwrap();
            TcpStream::from(socket).write_all(b"hello").unwrap();
            assert_eq!(next_clients_text(&listener), "hello");
        }
        let segments = |wire: &Wire| {
            let mut frames = wire.drain();
            frames
                .retain(|frame| !packet::is_link_upkeep(frame) && craft::transport(frame).0 == TCP);
            frames
        };
        assert!(
            segments(&cable).iter().any(has_option),
            "the kernel offers it"
        );
        assert!(!segments(&usnet0).iter().any(has_option));
    });
}
