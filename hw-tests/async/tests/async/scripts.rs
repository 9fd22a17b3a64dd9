//! The mio and Tokio streams against those crates' own, through every way that a connection can end.

use std::collections::BTreeSet;
use std::future::{Future, poll_fn};
use std::io::{self, Read, Write};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use usnet_hw_tests::*;
use usnet_sockets::userspace;

use crate::script::{self, Call, End, Step, call_as_std, play_on};
use crate::start_network;

fn scripts() -> Vec<Vec<Step>> {
    [script::pairs_of_endings(), script::random_scripts()].concat()
}

fn names<const N: usize>(flags: [(&'static str, bool); N]) -> impl Iterator<Item = &'static str> {
    flags
        .into_iter()
        .filter_map(|(name, is_set)| is_set.then_some(name))
}

/// Defines an end that a poll watches.
macro_rules! mio_end {
    ($name:ident, $($poll:ident)::+, $($net:ident)::+, $blocking:ty, $options:expr) => {
        struct $name {
            stream: $($net)::+::TcpStream,
            /// A second registration, which is renewed at each step and so shows the whole state.
            clone: $($net)::+::TcpStream,
            poll: $($poll)::+::Poll,
            /// The closes and errors that the first registration has been told of.
            heard: BTreeSet<&'static str>,
        }

        impl $name {
            const BOTH: mio::Interest = mio::Interest::READABLE.add(mio::Interest::WRITABLE);

            fn new(stream: $blocking) -> Self {
                let [mut clone, mut stream] =
                    [stream.try_clone().unwrap(), stream].map($($net)::+::TcpStream::from_std);
                let poll = $($poll)::+::Poll::new().unwrap();
                poll.registry().register(&mut stream, mio::Token(0), Self::BOTH).unwrap();
                poll.registry().register(&mut clone, mio::Token(1), Self::BOTH).unwrap();
                Self { stream, clone, poll, heard: BTreeSet::new() }
            }
        }

        impl End for $name {
            fn call(&mut self, call: Call) -> io::Result<String> {
                let stream = &mut self.stream;
                call_as_std!(stream, call, $options)
            }

            fn flags(&mut self) -> String {
                let registry = self.poll.registry();
                registry.reregister(&mut self.clone, mio::Token(1), Self::BOTH).unwrap();
                let mut events = $($poll)::+::Events::with_capacity(8);
                self.poll.poll(&mut events, Some(Duration::ZERO)).unwrap();
                let mut state = Vec::new();
                for event in &events {
                    let endings = names([
                        ("read closed", event.is_read_closed()),
                        ("write closed", event.is_write_closed()),
                        ("error", event.is_error()),
                    ]);
                    let ready = [("readable", event.is_readable()), ("writable", event.is_writable())];
                    match event.token().0 {
                        0 => self.heard.extend(endings),
                        _ => state.extend(names(ready).chain(endings)),
                    }
                }
                format!("is {state:?}, has heard {:?}", self.heard)
            }
        }
    };
}

mio_end!(
    OnLinux,
    mio,
    mio::net,
    std::net::TcpStream,
    socket2::SockRef::from
);
mio_end!(
    InOurPoll,
    usnet_sockets::mio,
    usnet_sockets::mio::net,
    userspace::TcpStream,
    std::convert::identity
);
mio_end!(
    InMiosPoll,
    mio,
    usnet_sockets::mio::net,
    userspace::TcpStream,
    std::convert::identity
);

#[test]
fn our_poll_reports_what_mios_does_on_linux() {
    isolated(|| {
        script::compare(
            start_network,
            |peer| play_on!(std::net, &scripts(), peer, OnLinux::new),
            |peer| play_on!(userspace, &scripts(), peer, InOurPoll::new),
        );
    });
}

#[test]
fn mios_poll_reports_what_it_does_on_linux() {
    isolated(|| {
        script::compare(
            start_network,
            |peer| play_on!(std::net, &scripts(), peer, OnLinux::new),
            |peer| play_on!(userspace, &scripts(), peer, InMiosPoll::new),
        );
    });
}

/// Lets the runtime look at its sockets, and then polls `call` once.
fn poll_once<T>(runtime: &Runtime, call: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    runtime.block_on(async {
        tokio::task::yield_now().await;
        let mut call = pin!(call);
        match poll_fn(|context| Poll::Ready(call.as_mut().poll(context))).await {
            Poll::Ready(result) => result,
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        }
    })
}

/// Plays the scripts on Tokio streams, which can shut down only their output.
macro_rules! play_on_tokio {
    ($($blocking:ident)::+, $stream:ty, $peer:expr) => {{
        struct Driven<'a>($stream, &'a Runtime);

        impl End for Driven<'_> {
            fn call(&mut self, call: Call) -> io::Result<String> {
                let Self(stream, runtime) = self;
                poll_once(runtime, async {
                    Ok(match call {
                        Call::Write(len) => stream.write(&vec![7; len]).await?.to_string(),
                        Call::Read(len) => stream.read(&mut vec![0; len]).await?.to_string(),
                        Call::Peek => stream.peek(&mut [0; 100]).await?.to_string(),
                        Call::Shutdown(_) => format!("{:?}", stream.shutdown().await?),
                        Call::TakeError => format!("{:?}", stream.take_error()?.map(|it| it.kind())),
                        Call::PeerAddr => stream.peer_addr()?.ip().to_string(),
                        Call::Drop => String::new(),
                        Call::Reset => format!("{:?}", stream.set_zero_linger()?),
                    })
                })
            }

            /// Tokio's other flags stay set after their cause has gone.
            fn flags(&mut self) -> String {
                let both = tokio::io::Interest::READABLE | tokio::io::Interest::WRITABLE;
                let ready = poll_once(self.1, self.0.ready(both)).unwrap();
                let closed = [("read closed", ready.is_read_closed()), ("write closed", ready.is_write_closed())];
                names(closed).collect::<Vec<_>>().join(", ")
            }
        }

        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let _inside = runtime.enter();
        let convert = |stream| Driven(<$stream>::try_from(stream).unwrap(), &runtime);
        play_on!($($blocking)::+, &scripts(), $peer, convert)
    }};
}

#[test]
fn our_tokio_stream_answers_as_tokios_does() {
    isolated(|| {
        script::compare(
            start_network,
            |peer| play_on_tokio!(std::net, tokio::net::TcpStream, peer),
            |peer| play_on_tokio!(userspace, usnet_sockets::tokio::TcpStream, peer),
        );
    });
}
