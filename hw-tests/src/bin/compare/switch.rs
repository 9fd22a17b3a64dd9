//! The real daemon on a card that is only memory, feeding a service in another process.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use rustix::event::{EventfdFlags, eventfd};
use smoltcp::wire::IpProtocol;
use usnet_channel::control::{Client, Rule};
use usnet_channel::{DEFAULT_PAGES, ServiceEnd};
use usnet_hw_tests::{
    CLIENT_MAC, CONTROL_SOCKET, Host, Process, SERVER_V4, command, eventually, eventually_some,
    hear, packet, ready,
};
use usnet_packet::{Checksum, Offload};
use usnetd::nic::{
    Arrival, Control, FRAMES_PER_TURN, Frame, Nic, QueuePair, Receiver, SendError, Status,
    Transmitter,
};

use crate::frames;
use crate::meter::{self, Effort, Sample, Unit, Work};

const MAC: [u8; 6] = [0x02, 0, 0, 0, 0, 0x01];
const PORT: u16 = 9000;
const FRAME_LEN: usize = 64;
const PAYLOAD_START: usize = 42;
/// How many peers write to a listener: the frames of one receive ring.
const LISTENER_PEERS: u32 = 512;
const SCATTERED_PEERS: u32 = 100_000;
const BANS: usize = 1_000_000;
const BAN_LIST: &str = "/run/bans.txt";

/// The rate at which 64-byte datagrams reach a service: a listener, or else one that has sent to
/// each of `flows` peers, so that the switch must find a flow for each reply.
pub(crate) fn rate(flows: Option<u32>, effort: Effort) -> Sample {
    rate_after(|_| {}, flows, false, effort)
}

/// The rate to a listener while a million networks are banned, and none of its peers.
pub(crate) fn rate_with_bans(effort: Effort) -> Sample {
    rate_after(ban_a_million, None, false, effort)
}

/// The rate to a listener whose peers are all over IPv4. The bans take in one of 150 of them, and
/// their frames do not count.
pub(crate) fn rate_from_everywhere(has_bans: bool, effort: Effort) -> Sample {
    let prepare: fn(&Process) = if has_bans { ban_a_million } else { |_| {} };
    rate_after(prepare, None, true, effort)
}

/// Bans networks all over IPv4, and the peers' neighbours on both sides, so that no look-up ends
/// early. Prints what that takes.
fn ban_a_million(daemon: &Process) {
    let (mut random, mut networks) = (fastrand::Rng::with_seed(1), BTreeSet::new());
    networks.extend([15, 144].map(|host| (Ipv4Addr::new(192, 0, 2, host), 32)));
    while networks.len() < BANS {
        let len = if random.u8(..10) == 0 { 24 } else { 32 };
        let address = Ipv4Addr::from_bits(random.u32(1 << 24..224 << 24) & u32::MAX << (32 - len));
        if address.octets()[..3] != [192, 0, 2] {
            networks.insert((address, len));
        }
    }
    let mut lines = Vec::from_iter(networks.iter().map(|(ip, len)| format!("{ip}/{len}\n")));
    random.shuffle(&mut lines);
    std::fs::write(BAN_LIST, lines.concat()).unwrap();
    let time = |arguments: &str| {
        let (began, mut command) = (Instant::now(), command(&format!("usnetd {arguments}")));
        assert!(Host::here().output(&mut command).status.success());
        began.elapsed()
    };
    let before = daemon.resident_bytes();
    let (all, one) = (
        time(&format!("ban --file {BAN_LIST}")),
        time("ban 192.0.2.200"),
    );
    let mebibytes = daemon.resident_bytes().saturating_sub(before) >> 20;
    eprintln!("{BANS} bans took {all:.2?} and {mebibytes} MiB, and one more took {one:.2?}");
}

fn rate_after(
    prepare: fn(&Process),
    flows: Option<u32>,
    is_scattered: bool,
    effort: Effort,
) -> Sample {
    let peers = match is_scattered {
        true => SCATTERED_PEERS,
        false => flows.unwrap_or(LISTENER_PEERS),
    };
    let daemon = Host::here().spawn_with((peers, is_scattered), daemon);
    let service = Host::here().spawn_with((flows, effort), service);
    prepare(&daemon);
    let status = Host::here()
        .output(&mut command("usnetd status --json"))
        .stdout;
    let status: serde_json::Value = serde_json::from_slice(&status).unwrap();
    assert_eq!(
        status["flows"],
        flows.unwrap_or(0),
        "the switch lacks some flows"
    );
    daemon.tell(&());
    Work::watch(&service).rate(Unit::PACKETS)
}

fn peer(number: u32) -> SocketAddr {
    let (host, port) = (16 + number % 128, 32_768 + number / 128);
    (
        Ipv4Addr::new(192, 0, 2, host.try_into().unwrap()),
        port.try_into().unwrap(),
    )
        .into()
}

/// A peer at any unicast address. Its frames never leave this process's memory.
fn scattered_peer(random: &mut fastrand::Rng) -> SocketAddr {
    loop {
        let address = Ipv4Addr::from_bits(random.u32(1 << 24..224 << 24));
        if !address.is_loopback() {
            return (address, random.u16(32_768..)).into();
        }
    }
}

/// A datagram between the service and a peer, filled with that peer's port.
fn frame(peer: SocketAddr, incoming: bool) -> [u8; FRAME_LEN] {
    let (mut macs, mut ends) = ([MAC, CLIENT_MAC], [peer, (SERVER_V4, PORT).into()]);
    let payload = payload(ends[0].port().to_be_bytes());
    if !incoming {
        macs.reverse();
        ends.reverse();
    }
    let datagram = packet::udp(ends[0], ends[1], payload.as_flattened());
    [macs.as_flattened(), &[0x08, 0x00], &datagram]
        .concat()
        .try_into()
        .unwrap()
}

fn payload(port: [u8; 2]) -> [[u8; 2]; (FRAME_LEN - PAYLOAD_START) / 2] {
    [port; _]
}

fn service((flows, effort): (Option<u32>, Effort)) {
    let mut client = eventually_some("the daemon", || {
        Client::connect(Path::new(CONTROL_SOCKET)).ok()
    });
    let mut end = client.attach(DEFAULT_PAGES).unwrap();
    let proof = UdpSocket::bind((SERVER_V4, PORT)).unwrap();
    let mut rule = Rule::port(IpProtocol::Udp.into(), Some(SERVER_V4.into()), PORT);
    rule.replies_only = flows.is_some();
    client.claim(&[rule], &[proof.as_fd()]).unwrap();
    open_flows(&mut end, flows.unwrap_or(0));

    frames::receive(&mut end, effort, |frame| {
        let expected = payload([frame[34], frame[35]]);
        assert!(
            frame[PAYLOAD_START..] == *expected.as_flattened(),
            "a frame is wrong"
        );
    });
}

fn open_flows(end: &mut ServiceEnd, count: u32) {
    for number in 0..count {
        let mut buffer = eventually_some("room to send", || {
            end.flush();
            end.allocate(FRAME_LEN)
        });
        end.pool()
            .bytes_mut(&mut buffer)
            .copy_from_slice(&frame(peer(number), false));
        end.send(buffer, Offload::NONE);
    }
    end.flush();
    eventually("the switch to take every frame", || end.is_drained());
}

/// Set once the service is there.
static FLOWING: AtomicBool = AtomicBool::new(false);

fn daemon((peers, is_scattered): (u32, bool)) {
    let mut random = fastrand::Rng::with_seed(2);
    let peers = (0..peers).map(|number| match is_scattered {
        true => scattered_peer(&mut random),
        false => peer(number),
    });
    let mut frames: Vec<_> = peers.map(|peer| frame(peer, true)).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut frames);
    let interrupt = eventfd(0, EventfdFlags::empty()).unwrap();
    let raise = interrupt.try_clone().unwrap();
    thread::spawn(move || {
        ready();
        hear::<()>();
        FLOWING.store(true, Ordering::SeqCst);
        rustix::io::write(raise, &1_u64.to_ne_bytes())
    });
    let nic = Nic {
        mac: MAC,
        queues: vec![QueuePair {
            receiver: Box::new(Source {
                frames,
                next: 0,
                interrupt,
            }),
            transmitter: Box::new(Sink),
        }],
        control: Box::new(AlwaysUp),
    };
    let flags = format!(
        "usnetd run --nic tap:memory --address {SERVER_V4}/24 --cpus {}",
        meter::cores()[0]
    );
    let status = usnetd::run_on(nic, flags.split(' ').map(Into::into));
    panic!("the daemon ended with {status:?}");
}

/// A receive queue that is never empty. Like the card, it has verified the checksums.
struct Source {
    frames: Vec<[u8; FRAME_LEN]>,
    next: usize,
    interrupt: OwnedFd,
}

impl Receiver for Source {
    fn receive(&mut self, deliver: &mut dyn FnMut(&[Arrival<'_>])) -> usize {
        if !FLOWING.load(Ordering::Relaxed) {
            return 0;
        }
        let batch = self.next..self.frames.len().min(self.next + FRAMES_PER_TURN);
        self.next = batch.end % self.frames.len();
        let mut arrivals = [(&[][..], Offload::unsegmented(Checksum::Verified)); FRAMES_PER_TURN];
        for (arrival, frame) in arrivals.iter_mut().zip(&self.frames[batch.clone()]) {
            arrival.0 = frame;
        }
        deliver(&arrivals[..batch.len()]);
        batch.len()
    }

    fn arm(&mut self) -> bool {
        !FLOWING.load(Ordering::SeqCst)
    }
}

impl AsFd for Source {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.interrupt.as_fd()
    }
}

/// A transmit queue that leads nowhere.
struct Sink;

impl Transmitter for Sink {
    fn has_room(&mut self) -> bool {
        true
    }

    fn send(&mut self, _: &Frame<'_>) -> Result<(), SendError> {
        Ok(())
    }

    fn flush(&mut self) -> bool {
        false
    }
}

/// The rest of a card that is only memory.
pub(crate) struct AlwaysUp;

impl Control for AlwaysUp {
    fn status(&self) -> Status {
        Status {
            description: "memory".into(),
            link_mbps: Some(10_000),
            ..Status::default()
        }
    }

    fn set_mtu(&mut self, _: u16) {}
}
