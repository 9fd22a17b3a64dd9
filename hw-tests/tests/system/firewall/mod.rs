//! The host behind the firewall, with default sysctls: what still works, and what never arrives.

mod bans;
mod closed;
mod containers;
mod craft;
mod filters;
mod flows;
mod fragments;
mod groups;
mod hostile;
mod icmp;
mod ipv6;
mod other_ways;
mod sanitized;
mod shielded;

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};

use serde_json::Value;
use usnet_hw_tests::*;
use usnet_packet::protocol::TCP;

/// The two hosts' addresses in one version of IP.
#[derive(Clone, Copy)]
struct Family {
    server: IpAddr,
    client: IpAddr,
}

const V4: Family = Family {
    server: IpAddr::V4(SERVER_V4),
    client: IpAddr::V4(CLIENT_V4),
};
const V6: Family = Family {
    server: IpAddr::V6(SERVER_V6),
    client: IpAddr::V6(CLIENT_V6),
};

impl Family {
    fn server(self, port: u16) -> SocketAddr {
        (self.server, port).into()
    }

    fn client(self, port: u16) -> SocketAddr {
        (self.client, port).into()
    }

    fn pick<T>(self, v4: T, v6: T) -> T {
        if self.server.is_ipv4() { v4 } else { v6 }
    }
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Has the server's kernel track connections, as any stateful rule of a firewall does.
fn track_connections(net: &Network) {
    let script = "nft add table inet track
        nft add chain inet track flows
        nft add rule inet track flows ct state new";
    net.server.script(script);
}

/// A socket of a host's kernel.
fn kernel_udp(host: &Host, address: SocketAddr) -> UdpSocket {
    let socket = host.run(|| UdpSocket::bind(address)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// A socket of the library, which makes the test itself a service.
fn service_udp(address: SocketAddr) -> usnet_sockets::UdpSocket {
    let socket = usnet_sockets::UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// The datagram that `recv` gives.
#[track_caller]
fn datagram(recv: impl FnOnce(&mut [u8]) -> std::io::Result<usize>) -> Vec<u8> {
    let mut bytes = vec![0; 1 << 16];
    let len = recv(&mut bytes).unwrap();
    bytes.truncate(len);
    bytes
}

fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Pattern::new(seed).fill(&mut bytes);
    bytes
}

/// A UDP flow that the server's kernel has opened.
struct UdpFlow {
    socket: UdpSocket,
    here: SocketAddr,
    there: SocketAddr,
    /// Keeps the client from answering that its port is closed.
    peer: UdpSocket,
}

impl UdpFlow {
    fn open(net: &Network, family: Family) -> Self {
        let socket = kernel_udp(&net.server, family.server(0));
        let peer = kernel_udp(&net.client, family.client(0));
        let (here, there) = (socket.local_addr().unwrap(), peer.local_addr().unwrap());
        // A connected socket keeps its flow however slowly the test runs.
        socket.connect(there).unwrap();
        socket.send(b"query").unwrap();
        assert_eq!(datagram(|bytes| peer.recv(bytes)), b"query");
        Self {
            socket,
            here,
            there,
            peer,
        }
    }

    fn reply(&self, payload: &[u8]) -> Vec<u8> {
        packet::udp(self.there, self.here, payload)
    }

    #[track_caller]
    fn receive(&self) -> Vec<u8> {
        datagram(|bytes| self.socket.recv(bytes))
    }
}

/// Puts frames on the cable and sees what comes of them, on a network with one worker.
struct Probe<'a> {
    net: &'a Network,
    cable: Wire,
    usnet0: Wire,
    marker: UdpFlow,
}

/// The frames that have come out of the switch, but for the link's upkeep.
struct Outcome {
    kernel: Vec<Vec<u8>>,
    wire: Vec<Vec<u8>>,
}

impl<'a> Probe<'a> {
    fn new(net: &'a Network) -> Self {
        Self {
            marker: UdpFlow::open(net, V4),
            cable: net.cable(),
            usnet0: net.usnet0(),
            net,
        }
    }

    fn send(&self, packet: &[u8]) {
        self.cable.send(&self.net.frame(packet));
    }

    /// All that has happened since the last call. A marker goes to the kernel and back, and cannot
    /// overtake what was sent before it.
    fn outcome(&self) -> Outcome {
        const MARKER: &[u8] = b"that is all";
        let until_marker = |wire: &Wire| {
            let mut frames = wire.until("the marker", |frame| packet::contains(frame, MARKER));
            frames.retain(|frame| !packet::is_link_upkeep(frame));
            frames
        };
        self.send(&self.marker.reply(MARKER));
        let kernel = until_marker(&self.usnet0);
        self.marker.socket.send(&self.marker.receive()).unwrap();
        let wire = until_marker(&self.cable);
        Outcome { kernel, wire }
    }

    /// What the kernel gets for `packet`.
    fn kernel_gets(&self, packet: &[u8]) -> Vec<Vec<u8>> {
        self.outcome();
        self.send(packet);
        self.outcome().kernel
    }

    /// Checks that `packet` is dropped for `reason`, and that the kernel sees nothing.
    #[track_caller]
    fn drops(&self, reason: &str, packet: &[u8]) {
        self.drops_frames(reason, &[self.net.frame(packet)]);
    }

    /// Like [`Self::drops`], for frames of which at least one is dropped for `reason`.
    #[track_caller]
    fn drops_frames(&self, reason: &str, frames: &[Vec<u8>]) {
        self.outcome();
        let before = all_drops(self.net);
        frames.iter().for_each(|frame| self.cable.send(frame));
        let kernel = self.outcome().kernel;
        assert!(kernel.is_empty(), "the kernel got {kernel:02x?}");
        let after = all_drops(self.net);
        assert!(
            after[reason].as_u64() > before[reason].as_u64(),
            "no {reason} for {frames:02x?}:\n{before}\n{after}"
        );
    }
}

fn all_drops(net: &Network) -> Value {
    net.status()["drops"].take()
}

/// Sends `packet`, and waits until a frame is dropped for `reason`.
#[track_caller]
fn await_drop(net: &Network, reason: &str, packet: &[u8]) {
    let count = || all_drops(net)[reason].as_u64();
    let before = count();
    net.cable().send(&net.frame(packet));
    eventually(&format!("a drop as {reason}"), || count() > before);
}

/// The state of the flow from `local`, as `usnetd flows` gives it.
fn flow_state(net: &Network, local: SocketAddr) -> Option<String> {
    let report: Value = serde_json::from_str(&net.cli("flows --json")).unwrap();
    let mut flows = report["flows"].as_array().unwrap().iter();
    let flow = flows.find(|flow| flow["local"] == local.to_string().as_str())?;
    Some(flow["state"].as_str().unwrap().into())
}

/// Waits until the switch has heard that the kernel has `address`.
fn await_address(net: &Network, address: IpAddr) {
    let cable = net.cable();
    let client = if address.is_ipv4() { V4 } else { V6 }.client;
    eventually(&format!("{address} to answer"), || {
        cable.send(&net.frame(&packet::ping(client, address, 1, b"there?")));
        let frames = cable.drain();
        frames
            .iter()
            .any(|frame| packet::contains(frame, b"there?"))
    });
}

#[track_caller]
fn assert_refused(host: &Host, address: SocketAddr) {
    let attempt = host.run(|| TcpStream::connect_timeout(&address, PATIENCE));
    assert_eq!(attempt.unwrap_err().kind(), ErrorKind::ConnectionRefused);
}
