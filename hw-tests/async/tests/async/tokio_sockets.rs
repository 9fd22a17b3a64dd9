//! The Tokio sockets, on both kinds of runtime.

use std::future::poll_fn;
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest, ReadBuf};
use tokio::runtime::Builder;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;
use usnet_hw_tests::*;
use usnet_sockets::tokio::{TcpListener, TcpSocket, TcpStream, UdpSocket};

use crate::{SERVER, on_network, reset};

const MOMENT: Duration = Duration::from_millis(20);

pub(crate) fn on_both_runtimes(test: impl AsyncFn(&Network)) {
    on_network(|network| {
        for mut runtime in [Builder::new_current_thread(), Builder::new_multi_thread()] {
            let runtime = runtime.worker_threads(3).enable_all().build().unwrap();
            runtime.block_on(test(network));
        }
    });
}

async fn pair(peer: &Host) -> (TcpStream, std::net::TcpStream) {
    let listener = TcpListener::bind((SERVER_V4, 0)).await.unwrap();
    let theirs = peer.connect(listener.local_addr().unwrap());
    (listener.accept().await.unwrap().0, theirs)
}

#[test]
fn many_tasks_echo_for_remote_and_local_clients() {
    on_both_runtimes(async |network| {
        let listener = Arc::new(TcpListener::bind("[::]:0").await.unwrap());
        let port = listener.local_addr().unwrap().port();
        let mut tasks = JoinSet::new();
        for seed in 0..24 {
            let listener = listener.clone();
            tasks.spawn(async move {
                let (mut stream, _) = listener.accept().await.unwrap();
                let (mut reader, mut writer) = stream.split();
                tokio::io::copy(&mut reader, &mut writer).await.unwrap();
            });
            let (host, address): (_, SocketAddr) = match seed % 3 {
                0 => (network.client.clone(), (SERVER_V4, port).into()),
                1 => (network.client.clone(), (SERVER_V6, port).into()),
                _ => (network.server.clone(), (Ipv4Addr::LOCALHOST, port).into()),
            };
            tasks.spawn_blocking(move || check_echo(&host.connect(address), seed, 300_000));
        }
        tasks.join_all().await;
    });
}

#[test]
fn owned_halves_work_apart_and_the_writers_drop_ends_the_output() {
    on_both_runtimes(async |network| {
        let remote = network.client.kernel_echo((CLIENT_V4, 0));
        let local = network.server.kernel_echo((Ipv4Addr::LOCALHOST, 0));
        for echo in [remote, local] {
            let (reader, writer) = TcpStream::connect(echo).await.unwrap().into_split();
            let (other_reader, other_writer) = TcpStream::connect(echo).await.unwrap().into_split();
            let strangers = reader.reunite(other_writer).unwrap_err();
            drop(other_reader);
            let (mut reader, mut writer) = strangers.0.reunite(writer).unwrap().into_split();

            let (mut sent, mut received) = (Vec::new(), Vec::new());
            send_pattern(&mut sent, 1, 8 << 20);
            let writing = tokio::spawn(async move { writer.write_all(&sent).await.map(|()| sent) });
            reader.read_to_end(&mut received).await.unwrap();
            assert!(received == writing.await.unwrap().unwrap());
        }
    });
}

#[test]
fn failures_have_linuxs_kinds() {
    on_both_runtimes(async |network| {
        for host in [CLIENT_V4, Ipv4Addr::LOCALHOST] {
            let error = TcpStream::connect((host, 9)).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        }
        let error = TcpStream::connect("no port").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);

        for peer in [&network.client, &network.server] {
            let (mut ours, mut theirs) = pair(peer).await;
            theirs.write_all(b"last").unwrap();
            ours.readable().await.unwrap();
            reset(theirs);
            eventually("the reset", || ours.peer_addr().is_err());
            let ready = ours
                .ready(Interest::READABLE | Interest::ERROR)
                .await
                .unwrap();
            assert!(ready.is_read_closed() && ready.is_error());
            assert_eq!(ours.read(&mut [0; 8]).await.unwrap(), 4);
            let error = ours.read(&mut [0; 8]).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
            ours.shutdown().await.unwrap();
        }
    });
}

#[test]
fn a_wait_for_an_error_ends_with_an_error_and_not_with_data() {
    on_both_runtimes(async |network| {
        for (peer, address) in [(&network.client, CLIENT_V4), (&network.server, SERVER_V4)] {
            let (ours, mut theirs) = pair(peer).await;
            theirs.write_all(b"x").unwrap();
            ours.readable().await.unwrap();
            assert!(timeout(MOMENT, ours.ready(Interest::ERROR)).await.is_err());
            reset(theirs);
            let ready = timeout(PATIENCE, ours.ready(Interest::ERROR)).await;
            assert!(ready.unwrap().unwrap().is_error());

            let ours = UdpSocket::bind((SERVER_V4, 0)).await.unwrap();
            ours.connect((address, 9)).await.unwrap();
            assert!(timeout(MOMENT, ours.ready(Interest::ERROR)).await.is_err());
            ours.send(b"lost").await.unwrap();
            let ready = timeout(PATIENCE, ours.ready(Interest::ERROR)).await;
            assert!(ready.unwrap().unwrap().is_error());
            let error = ours.take_error().unwrap().unwrap();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        }
    });
}

#[test]
fn readiness_and_the_try_calls_go_together() {
    on_both_runtimes(async |network| {
        for peer in [&network.client, &network.server] {
            let (ours, mut theirs) = pair(peer).await;
            assert!(timeout(MOMENT, ours.readable()).await.is_err());
            assert_eq!(
                ours.try_read(&mut [0]).unwrap_err().kind(),
                ErrorKind::WouldBlock
            );
            theirs.write_all(b"x").unwrap();
            assert_eq!(ours.peek(&mut [0; 2]).await.unwrap(), 1);
            assert_eq!(ours.try_read(&mut [0; 2]).unwrap(), 1);

            let mut sent = 0;
            while timeout(MOMENT, ours.writable()).await.is_ok() {
                sent += ours.try_write(&[0; 1 << 16]).unwrap();
            }
            let reader = thread::spawn(move || theirs.read_exact(&mut vec![0; sent]));
            ours.writable().await.unwrap();
            spawn_blocking(|| reader.join())
                .await
                .unwrap()
                .unwrap()
                .unwrap();
        }
    });
}

#[test]
fn a_call_that_finds_too_little_waits_for_more() {
    on_both_runtimes(async |network| {
        for peer in [&network.client, &network.server] {
            let (ours, mut theirs) = pair(peer).await;
            let calls = std::cell::Cell::new(0);
            let whole_header = || {
                calls.set(calls.get() + 1);
                let (mut header, mut context) = ([0; 4], Context::from_waker(Waker::noop()));
                match ours.poll_peek(&mut context, &mut ReadBuf::new(&mut header)) {
                    Poll::Ready(Ok(4)) => Ok(header),
                    _ => Err(ErrorKind::WouldBlock.into()),
                }
            };
            assert!(ours.try_io(Interest::READABLE, whole_header).is_err());
            assert_eq!(calls.get(), 0);

            theirs.write_all(b"he").unwrap();
            ours.readable().await.unwrap();
            let header = ours.async_io(Interest::READABLE, whole_header);
            assert!(timeout(MOMENT, header).await.is_err());
            assert!((1..5).contains(&calls.get()), "{calls:?}");
            assert!(timeout(MOMENT, ours.readable()).await.is_err());

            let mut polled = pin!(poll_fn(|context| ours.poll_read_ready(context)));
            assert!(timeout(MOMENT, &mut polled).await.is_err());
            theirs.write_all(b"ad").unwrap();
            polled.await.unwrap();
            let header = ours.async_io(Interest::READABLE, whole_header).await;
            assert_eq!(&header.unwrap(), b"head");
        }
    });
}

#[test]
fn a_datagram_that_found_no_room_is_tried_again() {
    on_both_runtimes(async |_| {
        let ours = UdpSocket::bind(SERVER).await.unwrap();
        let mut results = [Err(ErrorKind::WouldBlock.into()), Ok(())].into_iter();
        let sent = ours.async_io(Interest::WRITABLE, || results.next().unwrap());
        timeout(PATIENCE, sent).await.unwrap().unwrap();
    });
}

#[test]
fn connects_that_wait_for_a_stopped_daemon_leave_the_runtime_running() {
    on_network(|network| {
        let echo = network.client.kernel_echo((CLIENT_V4, 0));
        usnet_sockets::Stack::global().unwrap();
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            network.daemon().pause();
            let mut connects = JoinSet::new();
            for _ in 0..4 {
                connects.spawn(TcpStream::connect(echo));
                connects.spawn(TcpSocket::new_v4().unwrap().connect(echo));
            }
            // A connect that held the thread would fail before this returns.
            assert!(timeout(MOMENT, connects.join_next()).await.is_err());
            network.daemon().resume();
            for stream in connects.join_all().await {
                assert_eq!(stream.unwrap().peer_addr().unwrap(), echo);
            }
        });
    });
}

#[test]
fn the_buf_calls_append() {
    on_both_runtimes(async |network| {
        for peer in [&network.client, &network.server] {
            let ((reader, _writer), mut theirs) = {
                let (ours, theirs) = pair(peer).await;
                (ours.into_split(), theirs)
            };
            let mut all = b"zero ".to_vec();
            let error = reader.try_read_buf(&mut all).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::WouldBlock);
            theirs.write_all(b"one two ").unwrap();
            reader.readable().await.unwrap();
            let mut three = [0; 3];
            assert_eq!(reader.try_read_buf(&mut &mut three[..]).unwrap(), 3);
            assert_eq!(&three, b"one");
            all.reserve(100);
            assert_eq!(reader.try_read_buf(&mut all).unwrap(), 5);

            let ours = UdpSocket::bind(SERVER).await.unwrap();
            let theirs = peer.run(|| std::net::UdpSocket::bind("0.0.0.0:0").unwrap());
            for text in ["three ", "four"] {
                theirs.send_to(text.as_bytes(), SERVER).unwrap();
            }
            let (len, from) = ours.recv_buf_from(&mut all).await.unwrap();
            assert_eq!((len, from.port()), (6, theirs.local_addr().unwrap().port()));
            assert_eq!(ours.recv_buf(&mut all).await.unwrap(), 4);
            assert_eq!(all, b"zero  two three four");
        }
    });
}

#[test]
fn cancelled_calls_lose_nothing() {
    on_both_runtimes(async |network| {
        let (mut ours, theirs) = pair(&network.client).await;
        let writer = thread::spawn(move || {
            let (mut pattern, mut chunk) = (Pattern::new(1), [0; 1000]);
            for _ in 0..100 {
                pattern.fill(&mut chunk);
                (&theirs).write_all(&chunk).unwrap();
                thread::sleep(Duration::from_micros(500));
            }
        });
        let (mut pattern, mut buffer, mut cancelled) = (Pattern::new(1), [0; 700], 0);
        while pattern.position() < 100_000 {
            tokio::select! {
                biased;
                len = ours.read(&mut buffer) => pattern.check(&buffer[..len.unwrap()]),
                () = tokio::task::yield_now() => cancelled += 1,
            }
        }
        writer.join().unwrap();
        assert!(cancelled > 0);
    });
}

#[test]
fn a_cancelled_wait_lets_go_of_its_task() {
    struct Task;
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            panic!("nobody has connected");
        }
    }
    on_both_runtimes(async |_| {
        let listener = TcpListener::bind((SERVER_V4, 0)).await.unwrap();
        let task = Arc::new(Task);
        let (waker, mut accept) = (Waker::from(task.clone()), Box::pin(listener.accept()));
        assert!(
            accept
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
        assert_eq!(Arc::strong_count(&task), 3);
        drop((accept, waker));
        assert_eq!(Arc::strong_count(&task), 1);
    });
}

#[test]
fn polling_keeps_only_the_first_waker_and_the_last() {
    struct Task(AtomicBool);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Relaxed);
        }
    }
    on_both_runtimes(async |network| {
        let (ours, mut theirs) = pair(&network.client).await;
        let tasks = [(); 20].map(|()| Arc::new(Task(AtomicBool::new(false))));
        for task in &tasks {
            let waker = Waker::from(task.clone());
            let polled = ours.poll_read_ready(&mut Context::from_waker(&waker));
            assert!(polled.is_pending());
        }
        assert!(tasks[1..19].iter().all(|task| Arc::strong_count(task) == 1));
        theirs.write_all(b"x").unwrap();
        eventually("the last waker", || tasks[19].0.load(Relaxed));
    });
}

#[test]
fn a_socket_that_is_always_ready_lets_other_tasks_run() {
    on_network(|network| {
        let runtime = Builder::new_current_thread().build().unwrap();
        let (mut ours, mut theirs) = runtime.block_on(pair(&network.client));
        theirs.write_all(&[0; 1000]).unwrap();
        runtime.block_on(async {
            while ours.peek(&mut [0; 1000]).await.unwrap() < 1000 {}
            for consumes in [false, true] {
                let has_run = Arc::new(AtomicBool::new(false));
                let flag = has_run.clone();
                tokio::spawn(async move { flag.store(true, Relaxed) });
                for _ in 0..1000 {
                    let buffer = &mut [0];
                    let len = match consumes {
                        true => ours.read(buffer).await,
                        false => ours.peek(buffer).await,
                    };
                    assert_eq!(len.unwrap(), 1);
                }
                assert!(has_run.load(Relaxed));
            }
        });
    });
}

#[test]
fn what_was_written_leaves_although_the_runtime_is_blocked() {
    on_both_runtimes(async |network| {
        let (mut ours, mut theirs) = pair(&network.client).await;
        for byte in 0..20 {
            theirs.write_all(&[byte]).unwrap();
            let echo = ours.read_u8().await.unwrap();
            ours.write_u8(echo).await.unwrap();
            let mut reply = [0];
            theirs.read_exact(&mut reply).unwrap();
            assert_eq!(reply, [byte]);
        }
    });
}

#[test]
fn datagrams_go_both_ways() {
    on_both_runtimes(async |network| {
        for (peer, address) in [(&network.client, CLIENT_V4), (&network.server, SERVER_V4)] {
            let ours = UdpSocket::bind(SERVER).await.unwrap();
            let theirs = peer.run(|| std::net::UdpSocket::bind((address, 0)).unwrap());
            let (address, mut buffer) = (theirs.local_addr().unwrap(), [0; 8]);
            assert!(timeout(MOMENT, ours.recv(&mut buffer)).await.is_err());
            theirs.send_to(b"one", SERVER).unwrap();
            ours.readable().await.unwrap();
            assert_eq!(ours.peek_sender().await.unwrap(), address);
            assert_eq!(ours.try_recv_from(&mut buffer).unwrap(), (3, address));

            ours.writable().await.unwrap();
            ours.send_to(b"four", address.to_string()).await.unwrap();
            assert_eq!(theirs.recv_from(&mut buffer).unwrap(), (4, SERVER));
            ours.connect(address).await.unwrap();
            theirs.send_to(b"seven", SERVER).unwrap();
            let mut filled = ReadBuf::new(&mut buffer);
            poll_fn(|context| ours.poll_recv(context, &mut filled))
                .await
                .unwrap();
            assert_eq!(filled.filled(), b"seven");

            drop(theirs);
            ours.send(b"lost").await.unwrap();
            let error = ours.recv(&mut buffer).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        }
    });
}

#[test]
fn the_driving_task_ends_with_the_last_socket() {
    on_both_runtimes(async |_| {
        let tasks = || {
            tokio::runtime::Handle::current()
                .metrics()
                .num_alive_tasks()
        };
        let first = UdpSocket::bind((SERVER_V4, 0)).await.unwrap();
        let second = TcpListener::bind((SERVER_V4, 0)).await.unwrap();
        assert_eq!(tasks(), 1);
        drop((first, second));
        let ended = timeout(PATIENCE, async {
            while tasks() > 0 {
                tokio::time::sleep(MOMENT).await;
            }
        });
        ended.await.unwrap();

        let stack = usnet_sockets::Stack::builder()
            .background_thread(false)
            .build()
            .unwrap();
        let error = UdpSocket::from_std(stack.udp_bind((SERVER_V4, 0)).unwrap()).unwrap_err();
        assert!(error.to_string().contains("background thread"), "{error}");
    });
}

#[test]
fn a_runtime_without_io_is_woken_by_the_background_thread() {
    on_network(|network| {
        let runtime = Builder::new_current_thread().build().unwrap();
        runtime.block_on(async {
            let (mut ours, theirs) = pair(&network.client).await;
            let client = thread::spawn(move || check_echo(&theirs, 1, 100_000));
            let (mut reader, mut writer) = ours.split();
            tokio::io::copy(&mut reader, &mut writer).await.unwrap();
            client.join().unwrap();
        });
    });
}

#[test]
fn tokio_panics_at_most_once_for_want_of_io_and_never_if_the_stack_was_told() {
    on_network(|_| {
        static PANICS: AtomicUsize = AtomicUsize::new(0);
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICS.fetch_add(1, Relaxed);
            usual(panic);
        }));
        let runtime = Builder::new_current_thread().build().unwrap();
        let panics_after = |builder: usnet_sockets::StackBuilder| {
            let socket = builder.build().unwrap().udp_bind((SERVER_V4, 0)).unwrap();
            runtime.block_on(async {
                let _socket = UdpSocket::from_std(socket).unwrap();
                tokio::task::yield_now().await;
            });
            PANICS.load(Relaxed)
        };
        let untold = usnet_sockets::Stack::builder;
        let builders = [untold().tokio_io(false), untold(), untold()];
        assert_eq!(builders.map(panics_after), [0, 1, 1]);
    });
}

#[test]
fn peers_are_served_after_a_resting_runtime_is_abandoned() {
    on_network(|network| {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let listener = runtime.block_on(async {
            let listener = TcpListener::bind((SERVER_V4, 0)).await.unwrap();
            tokio::time::sleep(Duration::from_millis(1)).await;
            listener
        });
        let peer = network.client.connect(listener.local_addr().unwrap());
        let (_, address) = runtime.block_on(listener.accept()).unwrap();
        assert_eq!(address, peer.local_addr().unwrap());
    });
}
