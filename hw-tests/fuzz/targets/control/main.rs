//! Several clients of both control protocols, beside a service that must not notice them.
//!
//! Every wait here is without a limit, so that libFuzzer's `-timeout` reports it.
#![no_main]

mod daemon;
mod messages;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::LazyLock;
use std::time::Duration;
use std::{io, thread};

use arbitrary::Arbitrary;
use rustix::net::RecvFlags;
use serde_json::{Value, json};
use socket2::{Domain, SockAddr, Socket, Type};
use usnet_channel::control::transport::{self, MAX_REPLY_LEN};
use usnet_channel::control::{DEFAULT_SOCKET, Reply, Request};

use crate::daemon::LEGACY_SOCKET;
use crate::messages::{Message, Proof, TAKEN_PORT};

#[derive(Arbitrary, Debug)]
enum Step {
    Send {
        client: u8,
        message: Message,
        proofs: Vec<Proof>,
    },
    /// Hangs up and connects again, for `progress` steps of the opening.
    Reconnect { client: u8, progress: u8 },
}

struct Client {
    socket: Socket,
    is_greeted: bool,
    /// What the daemon has sent along, such as the sockets that reserve ports.
    held: Vec<OwnedFd>,
}

/// What outlives an input.
struct Fixture {
    bystander: Client,
    baseline: Value,
    legacy: UnixDatagram,
    /// Its requests are served after those that `legacy` has sent.
    marker: UnixDatagram,
}

static FIXTURE: LazyLock<Fixture> = LazyLock::new(|| {
    let mut bystander = Client::connect(2);
    let claim = json!({"type": "claim", "rules": [{"protocol": 6, "port": TAKEN_PORT}]});
    let (reply, reservation) = bystander.exchange(claim.to_string().as_bytes(), &[]);
    assert_eq!(reply, Reply::Done);
    bystander.held = reservation;
    let [legacy, marker] =
        ["/run/client", "/run/marker"].map(|path| UnixDatagram::bind(path).unwrap());
    legacy.set_nonblocking(true).unwrap();
    Fixture {
        baseline: bystander.holdings().unwrap(),
        bystander,
        legacy,
        marker,
    }
});

libfuzzer_sys::fuzz_target!(init: daemon::start(), |steps: Vec<Step>| {
    let (fixture, mut clients) = (&*FIXTURE, [None, None, None]);
    for step in steps {
        match step {
            Step::Send { message, .. } if message.is_legacy() => fixture.send_legacy(&message.text()),
            Step::Send { client, message, proofs } => {
                let client = clients[usize::from(client % 3)].get_or_insert_with(|| Client::connect(2));
                client.check(&message.text(), proofs.iter().take(4).map(Proof::open).collect());
            }
            Step::Reconnect { client, progress } => clients[usize::from(client % 3)] = Some(Client::connect(progress % 3)),
        }
    }
    drop(clients);
    fixture.send_legacy(br#""DeleteClient""#);
    while fixture.bystander.holdings().as_ref() != Some(&fixture.baseline) {
        thread::sleep(Duration::from_millis(1));
    }
});

impl Fixture {
    fn send_legacy(&self, text: &[u8]) {
        self.legacy.send_to(text, LEGACY_SOCKET).unwrap();
        self.marker
            .send_to(br#""DeleteMe""#, LEGACY_SOCKET)
            .unwrap();
        let mut reply = [0; 8192];
        self.marker.recv(&mut reply).unwrap();
        if let Ok(len) = self.legacy.recv(&mut reply) {
            let reply = &reply[..len];
            assert!(
                matches!(reply, b"OK" | b"ER" | b"$")
                    || len <= 4000 && serde_json::from_slice::<Value>(reply).is_ok()
            );
        }
        assert!(self.legacy.recv(&mut reply).is_err(), "two replies");
    }
}

impl Client {
    fn connect(progress: u8) -> Self {
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap();
        socket
            .connect(&SockAddr::unix(DEFAULT_SOCKET).unwrap())
            .unwrap();
        let mut client = Self {
            socket,
            is_greeted: false,
            held: Vec::new(),
        };
        let opening: [&[u8]; 2] = [
            br#"{"type":"hello","version":1}"#,
            br#"{"type":"attach","pages":256}"#,
        ];
        for request in &opening[..progress.into()] {
            assert!(client.check(request, Vec::new()));
        }
        client
    }

    /// Sends anything, checks the reply against it, and tells whether it was granted.
    fn check(&mut self, text: &[u8], proofs: Vec<OwnedFd>) -> bool {
        // To the daemon an empty message is a hang-up.
        if text.is_empty() {
            return false;
        }
        let (reply, descriptors) = self.exchange(text, &proofs);
        match (serde_json::from_slice(text).ok(), reply) {
            (_, Reply::Refused(refusal)) => {
                assert!(descriptors.is_empty() && (1..2000).contains(&refusal.message.len()));
                return false;
            }
            (Some(Request::Hello { version: 1 }), Reply::Welcome { .. }) => self.is_greeted = true,
            (Some(Request::Negotiate { version: 1, .. }), Reply::Negotiated { .. }) => {
                self.is_greeted = true;
            }
            (_, reply) if !self.is_greeted => panic!("{reply:?} before any hello"),
            (Some(Request::Attach { .. }), Reply::Attached { .. }) => {
                assert_eq!(descriptors.len(), 3)
            }
            (Some(Request::Attach { .. }), Reply::Channel(shape)) => {
                assert_eq!(descriptors.len(), 2 + shape.ring_sets)
            }
            (Some(Request::Claim { rules }), Reply::Done) => {
                for rule in rules.iter().filter(|rule| rule.protocol == 6) {
                    let address = rule
                        .address
                        .map_or("::".into(), |address| address.to_canonical().to_string());
                    let is_shared =
                        ["::", "0.0.0.0", "192.0.2.1", "2001:db8::1"].contains(&&*address);
                    assert!(
                        !is_shared || !matches!(rule.port, None | Some(TAKEN_PORT | 22)),
                        "{rule:?}"
                    );
                }
                self.held.extend(descriptors.into_iter().chain(proofs));
            }
            (Some(Request::Hello { .. } | Request::Attach { .. }), reply) => panic!("{reply:?}"),
            (_, reply) => assert_eq!(reply, Reply::Done),
        }
        true
    }

    fn exchange(&self, text: &[u8], proofs: &[OwnedFd]) -> (Reply, Vec<OwnedFd>) {
        let proofs: Vec<_> = proofs.iter().map(AsFd::as_fd).collect();
        transport::send_bytes(&self.socket, None, text, &proofs).unwrap();
        let mut buffer = vec![0; MAX_REPLY_LEN];
        loop {
            let packet = transport::receive(&self.socket, &mut buffer, RecvFlags::empty()).unwrap();
            match serde_json::from_slice(packet.bytes).expect("no reply") {
                Reply::Network(_) => {}
                reply => return (reply, packet.descriptors),
            }
        }
    }

    /// What the daemon holds for all its clients, unless it is too busy to say.
    fn holdings(&self) -> Option<Value> {
        let stream = self.exchange(br#"{"type":"status"}"#, &[]).1.pop()?;
        let status: Value =
            serde_json::from_str(&io::read_to_string(UnixStream::from(stream)).unwrap()).unwrap();
        let services = status["services"].as_array().unwrap().iter();
        let ports: Vec<_> = services.map(|service| &service["ports"]).collect();
        Some(json!([ports, status["claims"]]))
    }
}
