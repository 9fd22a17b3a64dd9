//! One script runs on mio's own sockets, which shows it to be right, and then on ours in both polls.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::time::{Duration, Instant};
use std::{io, thread};

use mio::{Interest, Token};
use usnet_hw_tests::*;

use crate::{SERVER, on_network, reset};

const BOTH: Interest = Interest::READABLE.add(Interest::WRITABLE);
const MOMENT: Duration = Duration::from_millis(30);

#[track_caller]
fn assert_blocks<T: std::fmt::Debug>(result: io::Result<T>) {
    assert_eq!(result.unwrap_err().kind(), ErrorKind::WouldBlock);
}

macro_rules! script {
    ($name:ident, $($poll:ident)::+, $($net:ident)::+, $network:expr) => {
        mod $name {
            use $($net)::+::{TcpListener, TcpStream, UdpSocket};
            use $($poll)::+::{Events, Poll, event::Event};

            use super::*;

            struct Loop(Poll);

            impl Loop {
                fn new() -> Self {
                    Self(Poll::new().unwrap())
                }

                fn add(&self, source: &mut impl mio::event::Source, token: usize, of: Interest) {
                    self.0.registry().register(source, Token(token), of).unwrap();
                }

                fn poll(&mut self, timeout: Duration) -> Vec<Event> {
                    let mut events = Events::with_capacity(16);
                    self.0.poll(&mut events, Some(timeout)).unwrap();
                    events.iter().cloned().collect()
                }

                #[track_caller]
                fn expect(&mut self, token: usize, is: fn(&Event) -> bool) {
                    let wanted = |event: &Event| event.token() == Token(token) && is(event);
                    loop {
                        let events = self.poll(PATIENCE);
                        assert!(!events.is_empty(), "no event for {token}");
                        if events.iter().any(wanted) {
                            return;
                        }
                    }
                }

                fn accept(&mut self, peer: &Host) -> (TcpStream, std::net::TcpStream) {
                    let mut listener = TcpListener::bind(SERVER).unwrap();
                    self.add(&mut listener, 0, Interest::READABLE);
                    assert_blocks(listener.accept());
                    let theirs = peer.connect(SERVER);
                    self.expect(0, Event::is_readable);
                    let (ours, address) = listener.accept().unwrap();
                    assert_eq!(address, theirs.local_addr().unwrap());
                    (ours, theirs)
                }
            }

            #[test]
            fn each_arrival_is_an_event_from_remote_and_local_peers() {
                $network(|client: &Host| {
                    for peer in [client, &Host::here()] {
                        let mut events = Loop::new();
                        let (mut ours, mut theirs) = events.accept(peer);
                        events.add(&mut ours, 1, Interest::READABLE);
                        assert_blocks(ours.read(&mut [0]));
                        // No read here goes on until it would block.
                        for byte in 0..20 {
                            theirs.write_all(&[byte]).unwrap();
                            events.expect(1, Event::is_readable);
                            let mut buffer = [0; 8];
                            assert_eq!(ours.read(&mut buffer).unwrap(), 1);
                            assert_eq!(buffer[0], byte);
                        }
                        assert!(events.poll(MOMENT).is_empty());
                        theirs.shutdown(Shutdown::Write).unwrap();
                        events.expect(1, Event::is_readable);
                        assert_eq!(ours.read(&mut [0]).unwrap(), 0);
                    }
                });
            }

            #[test]
            fn a_connect_is_writable_only_when_it_has_ended() {
                $network(|client: &Host| {
                    let mut events = Loop::new();
                    let mut silent = TcpStream::connect(([192, 0, 2, 77], 9).into()).unwrap();
                    events.add(&mut silent, 1, BOTH);
                    assert!(events.poll(MOMENT).is_empty());
                    assert_eq!(silent.peer_addr().unwrap_err().kind(), ErrorKind::NotConnected);

                    let mut refused = TcpStream::connect((CLIENT_V4, 9).into()).unwrap();
                    events.add(&mut refused, 2, Interest::WRITABLE);
                    events.expect(2, |it| it.is_writable() && it.is_error() && it.is_read_closed());
                    let error = refused.take_error().unwrap().unwrap();
                    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);

                    let echo = client.kernel_echo((CLIENT_V4, 0));
                    let mut open = TcpStream::connect(echo).unwrap();
                    events.add(&mut open, 3, Interest::WRITABLE);
                    events.expect(3, Event::is_writable);
                    assert_eq!(open.peer_addr().unwrap(), echo);
                });
            }

            #[test]
            fn a_full_stream_becomes_writable_again() {
                $network(|client: &Host| {
                    const LEN: usize = 24 << 20;
                    let mut events = Loop::new();
                    let (mut ours, theirs) = events.accept(client);
                    let mut data = vec![0; LEN];
                    Pattern::new(1).fill(&mut data);
                    let mut sent = 0;
                    while let Ok(len @ 1..) = ours.write(&data[sent..]) {
                        sent += len;
                    }
                    assert!(sent < LEN);
                    events.add(&mut ours, 1, Interest::WRITABLE);
                    let reader = thread::spawn(move || expect_pattern(theirs, 1, LEN as u64));
                    while sent < LEN {
                        events.expect(1, Event::is_writable);
                        while let Ok(len @ 1..) = ours.write(&data[sent..]) {
                            sent += len;
                        }
                    }
                    reader.join().unwrap();
                });
            }

            #[test]
            fn registration_decides_what_is_reported() {
                $network(|client: &Host| {
                    let mut events = Loop::new();
                    let (mut ours, mut theirs) = events.accept(client);
                    let error = events.0.registry().deregister(&mut ours).unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::NotFound);
                    events.add(&mut ours, 1, BOTH);
                    let error = events.0.registry().register(&mut ours, Token(1), BOTH);
                    assert_eq!(error.unwrap_err().kind(), ErrorKind::AlreadyExists);

                    events.0.registry().deregister(&mut ours).unwrap();
                    theirs.write_all(b"x").unwrap();
                    eventually("the byte", || ours.peek(&mut [0]).is_ok());
                    assert!(events.poll(MOMENT).is_empty());
                    events.add(&mut ours, 2, Interest::WRITABLE);
                    assert!(!events.poll(PATIENCE)[0].is_readable());
                    let registry = events.0.registry();
                    registry.reregister(&mut ours, Token(3), Interest::READABLE).unwrap();
                    events.expect(3, Event::is_readable);

                    events.0.registry().reregister(&mut ours, Token(4), BOTH).unwrap();
                    drop(ours);
                    assert!(events.poll(MOMENT).is_empty());
                });
            }

            #[test]
            fn datagrams_share_the_poll_with_kernel_descriptors() {
                $network(|client: &Host| {
                    let mut events = Loop::new();
                    let mut ours = UdpSocket::bind(SERVER).unwrap();
                    let (mut sender, mut pipe) = mio::unix::pipe::new().unwrap();
                    let waker = mio::Waker::new(events.0.registry(), Token(3)).unwrap();
                    events.add(&mut ours, 1, BOTH);
                    events.add(&mut pipe, 2, Interest::READABLE);
                    events.expect(1, Event::is_writable);

                    for peer in [client, &Host::here()] {
                        let theirs = peer.run(|| std::net::UdpSocket::bind("0.0.0.0:0").unwrap());
                        theirs.send_to(b"ping", SERVER).unwrap();
                        events.expect(1, Event::is_readable);
                        let mut buffer = [0; 4];
                        let (_, from) = ours.recv_from(&mut buffer).unwrap();
                        assert_blocks(ours.recv(&mut [0]));
                        ours.send_to(&buffer, from).unwrap();
                        // The loop does not poll again, and the reply leaves all the same.
                        assert_eq!(theirs.recv(&mut buffer).unwrap(), 4);
                        assert_eq!(&buffer, b"ping");
                    }
                    sender.write_all(b"x").unwrap();
                    events.expect(2, Event::is_readable);
                    thread::scope(|scope| {
                        scope.spawn(|| (thread::sleep(MOMENT), waker.wake().unwrap()));
                        events.expect(3, Event::is_readable);
                    });
                    let start = Instant::now();
                    assert!(events.poll(MOMENT).is_empty());
                    assert!(start.elapsed() >= MOMENT);
                });
            }

            #[test]
            fn each_refusal_of_a_datagram_is_an_error_event() {
                $network(|_: &Host| {
                    for peer in [CLIENT_V4, SERVER_V4] {
                        let mut events = Loop::new();
                        let mut ours = UdpSocket::bind(SERVER).unwrap();
                        events.add(&mut ours, 1, Interest::READABLE);
                        ours.connect((peer, 9).into()).unwrap();
                        for _ in 0..3 {
                            assert!(!events.poll(MOMENT).iter().any(Event::is_error));
                            ours.send(b"lost").unwrap();
                            events.expect(1, |it| it.is_error() && !it.is_read_closed());
                            let error = ours.take_error().unwrap().unwrap();
                            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
                        }
                    }
                });
            }

            #[test]
            fn a_reset_is_reported() {
                $network(|client: &Host| {
                    let mut events = Loop::new();
                    let (mut ours, theirs) = events.accept(client);
                    events.add(&mut ours, 1, Interest::READABLE);
                    reset(theirs);
                    events.expect(1, |it| it.is_error() && it.is_read_closed() && it.is_write_closed());
                    let error = ours.read(&mut [0]).unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
                });
            }
        }
    };
}

fn over_veth(body: impl FnOnce(&Host)) {
    isolated(|| {
        let (server, client) = (Host::here(), Host::new("client"));
        server.join("server", &client, "client");
        server.configure("server", &[&format!("{SERVER_V4}/24")]);
        client.configure("client", &[&format!("{CLIENT_V4}/24")]);
        body(&client);
    });
}

fn through_switch(body: impl FnOnce(&Host)) {
    on_network(|network| body(&network.client));
}

script!(on_linux, mio, mio::net, over_veth);
script!(
    in_our_poll,
    usnet_sockets::mio,
    usnet_sockets::mio::net,
    through_switch
);
script!(in_mios_poll, mio, usnet_sockets::mio::net, through_switch);

#[test]
fn the_example_serves_many_clients_and_then_sleeps() {
    on_network(|network| {
        let example = network.server.start(&mut command("example-mio_echo"));
        example.wait_for_log("listening");
        thread::scope(|scope| {
            for seed in 0..20 {
                let stream = network.client.connect((SERVER_V4, 7007));
                scope.spawn(move || check_echo(&stream, seed, 300_000));
            }
            check_echo(
                &network.server.connect((Ipv4Addr::LOCALHOST, 7007)),
                0,
                300_000,
            );
        });
        eventually("the example to use no processor time", || {
            let before = example.cpu_time();
            thread::sleep(Duration::from_millis(100));
            example.cpu_time() == before
        });
    });
}

#[test]
fn one_poll_serves_a_stack_without_a_thread_and_a_second_stack() {
    use usnet_sockets::Stack;
    use usnet_sockets::mio::{Events, Poll, net::UdpSocket};

    on_network(|network| {
        let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(1));
        let sockets = [false, true].map(|has_thread| {
            let stack = Stack::builder()
                .background_thread(has_thread)
                .build()
                .unwrap();
            let mut socket = UdpSocket::from_std(stack.udp_bind((SERVER_V4, 0)).unwrap());
            let token = Token(has_thread.into());
            poll.registry()
                .register(&mut socket, token, Interest::READABLE)
                .unwrap();
            socket
        });
        let addresses: [SocketAddr; 2] = [0, 1].map(|index| sockets[index].local_addr().unwrap());
        let client = network.client.thread(move || {
            let socket = std::net::UdpSocket::bind((CLIENT_V4, 0)).unwrap();
            for address in addresses.repeat(5) {
                thread::sleep(Duration::from_millis(5));
                socket.send_to(b"x", address).unwrap();
                assert_eq!(socket.recv_from(&mut [0]).unwrap(), (1, address));
            }
            socket.send_to(b"", addresses[0]).unwrap();
        });
        loop {
            poll.poll(&mut events, None).unwrap();
            let socket = &sockets[events.iter().next().unwrap().token().0];
            match socket.recv_from(&mut [0]).unwrap() {
                (0, _) => return client.join().unwrap(),
                (_, peer) => socket.send_to(b"x", peer).unwrap(),
            };
        }
    });
}

#[test]
fn a_udp_sender_hears_when_the_channel_has_room_again() {
    use usnet_sockets::mio::{Events, Poll, net::UdpSocket};

    on_network(|network| {
        let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(4));
        let sink = network
            .client
            .run(|| std::net::UdpSocket::bind((CLIENT_V4, 9)).unwrap());
        let mut socket = UdpSocket::bind(SERVER).unwrap();
        poll.registry()
            .register(&mut socket, Token(1), Interest::WRITABLE)
            .unwrap();
        socket.connect(sink.local_addr().unwrap()).unwrap();
        socket.send(b"x").unwrap();
        sink.recv(&mut [0]).unwrap();
        poll.poll(&mut events, None).unwrap();

        network.daemon().pause();
        assert_blocks((0..100_000).try_for_each(|_| socket.send(b"x").map(drop)));
        poll.poll(&mut events, Some(MOMENT)).unwrap();
        assert!(events.is_empty());
        network.daemon().resume();
        poll.poll(&mut events, Some(PATIENCE)).unwrap();
        assert!(events.iter().next().unwrap().is_writable());
        socket.send(b"x").unwrap();
    });
}
