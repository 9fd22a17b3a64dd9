//! An echo server for any number of clients on one thread: `mio_echo [ADDRESS]`.

mod support;

use std::io::{self, ErrorKind::WouldBlock, Read, Write};
use std::process::ExitCode;

use slab::Slab;
use usnet_sockets::mio::net::{TcpListener, TcpStream};
use usnet_sockets::mio::{Events, Interest, Poll, Token};

const LISTENER: Token = Token(usize::MAX);

fn main() -> ExitCode {
    support::run("0.0.0.0:7007", |address| {
        let mut listener = TcpListener::bind(address.parse().map_err(io::Error::other)?)?;
        let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(256));
        (poll.registry()).register(&mut listener, LISTENER, Interest::READABLE)?;
        println!("listening on {}", listener.local_addr()?);

        let (mut clients, mut buffer) = (Slab::<Client>::new(), vec![0; 1 << 16]);
        loop {
            poll.poll(&mut events, None)?;
            for event in &events {
                let Token(key) = event.token();
                if event.token() == LISTENER {
                    accept_all(&listener, &poll, &mut clients)?;
                } else if let Some(client) = clients.get_mut(key)
                    && !client
                        .echo(&mut buffer)
                        .is_err_and(|error| error.kind() == WouldBlock)
                {
                    clients.remove(key);
                }
            }
        }
    })
}

fn accept_all(listener: &TcpListener, poll: &Poll, clients: &mut Slab<Client>) -> io::Result<()> {
    loop {
        let mut stream = match listener.accept() {
            Err(error) if error.kind() == WouldBlock => return Ok(()),
            accepted => accepted?.0,
        };
        stream.set_nodelay(true)?;
        let (token, unsent) = (Token(clients.vacant_key()), Vec::new());
        (poll.registry()).register(&mut stream, token, Interest::READABLE | Interest::WRITABLE)?;
        clients.insert(Client { stream, unsent });
    }
}

struct Client {
    stream: TcpStream,
    unsent: Vec<u8>,
}

impl Client {
    /// Goes on until the stream would block, fails or ends.
    fn echo(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        loop {
            while !self.unsent.is_empty() {
                let written = self.stream.write(&self.unsent)?;
                self.unsent.drain(..written);
            }
            match self.stream.read(buffer)? {
                0 => return Ok(()),
                len => self.unsent.extend(&buffer[..len]),
            }
        }
    }
}
