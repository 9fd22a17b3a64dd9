//! Programs behind the shield behave as they do on Linux alone, which is the oracle: the same
//! assertions run on both.

mod closing;
mod netfilter;
mod opening;
mod programs;
mod transfer;

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use socket2::{Domain, SockRef, Socket, Type};
use usnet_hw_tests::*;

/// Both hosts listen on it.
const PORT: u16 = 8000;
const EXPOSED: &str = "--kernel-port tcp:8000-8009";

/// A server, with or without the shield, and a client at the other end of its cable.
struct Site {
    server: Host,
    client: Host,
    is_shielded: bool,
}

/// Who connects to whom.
struct Way<'a> {
    from: &'a Host,
    to: &'a Host,
    /// The address of `to`.
    address: IpAddr,
    /// Whether `to` is the server.
    is_incoming: bool,
}

/// The network with a `tap:` card, whose frames may be coalesced, and one thread of the shield.
fn on_tap() -> NetworkBuilder {
    Network::tap().shield().args(EXPOSED)
}

/// The network with the driver on the software card, and two threads of the shield.
fn on_model() -> NetworkBuilder {
    Network::model().shield().args(EXPOSED).args("--workers 2")
}

/// Runs `check` on Linux alone, and then with the server behind the shield on each kind of card.
fn as_on_linux(check: impl Fn(&Site) + Sync) {
    isolated(|| {
        let (server, client) = (Host::new("server"), Host::new("client"));
        server.join(KERNEL_INTERFACE, &client, CABLE);
        server.configure(KERNEL_INTERFACE, &["192.0.2.1/24", "2001:db8::1/64"]);
        client.configure(CABLE, &["192.0.2.2/24", "2001:db8::2/64"]);
        eprintln!("On Linux alone");
        check(&Site {
            server,
            client,
            is_shielded: false,
        });

        for (card, builder) in [("tap:", on_tap()), ("model:", on_model())] {
            Host::new("server").run(|| {
                let mut network = builder.args("--cleanup-on-exit").start();
                eprintln!("Behind the shield, on {card}");
                check(&Site {
                    server: network.server.clone(),
                    client: network.client.clone(),
                    is_shielded: true,
                });
                assert!(network.stop_daemon().success());
            });
        }
    });
}

impl Site {
    /// Incoming and outgoing, in IPv4 and then in IPv6.
    fn ways(&self) -> [Way<'_>; 4] {
        let addresses: [IpAddr; 4] = [
            SERVER_V4.into(),
            CLIENT_V4.into(),
            SERVER_V6.into(),
            CLIENT_V6.into(),
        ];
        addresses.map(|address| {
            let is_incoming = address == SERVER_V4 || address == SERVER_V6;
            let (from, to) = match is_incoming {
                true => (&self.client, &self.server),
                false => (&self.server, &self.client),
            };
            Way {
                from,
                to,
                address,
                is_incoming,
            }
        })
    }

    /// The server's end of a new connection, and the client's.
    fn pair(&self) -> [TcpStream; 2] {
        self.ways()[1].pair()
    }
}

impl Way<'_> {
    fn listen(&self) -> TcpListener {
        self.to
            .run(|| TcpListener::bind((self.address, PORT)))
            .unwrap()
    }

    fn dial(&self, port: u16, limit: Duration) -> io::Result<TcpStream> {
        (self.from).run(|| TcpStream::connect_timeout(&(self.address, port).into(), limit))
    }

    /// A socket of the host that connects.
    fn socket(&self) -> Socket {
        let domain = Domain::for_address((self.address, 0).into());
        (self.from.run(|| Socket::new(domain, Type::STREAM, None))).unwrap()
    }

    /// The end that has connected, and the end that has accepted.
    fn pair(&self) -> [TcpStream; 2] {
        let listener = self.listen();
        [
            self.dial(PORT, PATIENCE).unwrap(),
            listener.accept().unwrap().0,
        ]
        .map(patient)
    }
}

fn patient(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    stream
}

/// What the next read gives.
fn next_read(mut stream: &TcpStream) -> Result<usize, ErrorKind> {
    stream.read(&mut [0; 64]).map_err(|error| error.kind())
}

/// Sends `len` bytes and checks that they arrive.
fn transfer(from: &TcpStream, to: &TcpStream, len: u64) {
    thread::scope(|scope| {
        scope.spawn(|| send_pattern(from, len, len));
        expect_pattern(to, len, len);
    });
}

/// Runs a program that must succeed, and returns what it prints.
#[track_caller]
fn run(host: &Host, command: &mut Command) -> String {
    let output = host.output(command);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {errors}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// One of the kernel's counters, by the name that `nstat` gives it without the prefix.
fn kernel_counter(host: &Host, name: &str) -> u64 {
    let table = host.run(|| fs::read_to_string("/proc/thread-self/net/netstat").unwrap());
    let words = |first_line| {
        table
            .lines()
            .skip(first_line)
            .step_by(2)
            .flat_map(str::split_whitespace)
    };
    let (_, value) = words(0)
        .zip(words(1))
        .find(|(it, _)| *it == name)
        .expect(name);
    value.parse().unwrap()
}

/// Replaces the host's netfilter rules.
#[track_caller]
fn set_rules(host: &Host, rules: &str) {
    fs::write("/run/rules", format!("flush ruleset\n{rules}\n")).unwrap();
    run(host, &mut command("nft -f /run/rules"));
}

/// A table with `rules` at `hook`.
fn filter(hook: &str, rules: &str) -> String {
    format!(
        "table inet filter {{\nchain {hook} {{\ntype filter hook {hook} priority 0\n{rules}\n}}\n}}"
    )
}
