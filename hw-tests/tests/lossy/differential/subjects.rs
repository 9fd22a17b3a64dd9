//! The two stacks, behind one interface.

use std::io::{self, ErrorKind, Read};
use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::time::Duration;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteMetric, RouteScope, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol, IpProtocol,
    Ipv4Packet, TcpPacket,
};
use socket2::{Domain, Socket, Type};
use usnet_hw_tests::Host;
use usnet_tapdev::{Tap, TapOptions};
use usnet_tcp::{
    Blocked, Config, ConnectionId, Ecn, Flow, Link, ListenerId, Options, Packet, Tcp, TcpState,
};

pub(super) const LOCAL: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub(super) const PEER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const PEER_MAC: EthernetAddress = EthernetAddress([2, 0, 0, 0, 0, 2]);
const INTERFACE: &str = "scripted";
const IP_HEADER_LEN: usize = 20;

/// What the program does with its socket.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Call {
    Accept,
    Read(usize),
    Write(Vec<u8>),
    Shutdown(Shutdown),
    TakeError,
    Close,
    /// Closes with a linger time of zero.
    Abort,
}

/// What was read, or nothing for a call that only succeeds.
pub(super) type Outcome = Result<Vec<u8>, ErrorKind>;

/// A stack with one connection at a time, between ports of the same number.
pub(super) trait Subject {
    /// Forgets the last connection, and connects or listens.
    fn open(&mut self, port: u16, is_client: bool);
    fn call(&mut self, call: &Call) -> io::Result<Vec<u8>>;
    /// Takes an IP packet.
    fn deliver(&mut self, packet: &[u8]);
    /// The IP packets sent since the last time, with any delayed acknowledgement.
    fn sent(&mut self) -> Vec<Vec<u8>>;
}

pub(super) struct Linux {
    tap: Tap,
    mac: EthernetAddress,
    port: u16,
    listener: Option<Socket>,
    socket: Option<Socket>,
}

impl Linux {
    /// The kernel of the test's own network namespace. It handles a frame within the write to the
    /// TAP device, and these settings keep it from putting any answer off.
    pub(super) fn new() -> Self {
        let host = Host::here();
        for (name, value) in [
            ("net.ipv4.tcp_autocorking", "0"),
            ("net.ipv4.tcp_comp_sack_nr", "0"),
            ("net.ipv4.tcp_congestion_control", "reno"),
            ("net.ipv4.tcp_early_retrans", "0"),
            ("net.ipv4.tcp_ecn", "1"),
            ("net.ipv4.tcp_no_metrics_save", "1"),
        ] {
            host.sysctl(name, value);
        }
        let tap = Tap::open(INTERFACE, TapOptions::default()).unwrap();
        host.configure(INTERFACE, &[&format!("{LOCAL}/24")]);
        add_quickack_route(host.link(INTERFACE).index);
        let mac = EthernetAddress([2, 0, 0, 0, 0, 1]);
        (host.netlink().set_mac(host.link(INTERFACE).index, mac.0)).unwrap();
        Self {
            tap,
            mac,
            port: 0,
            listener: None,
            socket: None,
        }
    }

    fn send_frame(&self, protocol: EthernetProtocol, payload: &[u8]) {
        let protocol = u16::from(protocol).to_be_bytes();
        (self
            .tap
            .send(&[&self.mac.0[..], &PEER_MAC.0, &protocol, payload].concat()))
        .unwrap();
    }

    fn answer_arp(&self) {
        let reply = ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Reply,
            source_hardware_addr: PEER_MAC,
            source_protocol_addr: PEER,
            target_hardware_addr: self.mac,
            target_protocol_addr: LOCAL,
        };
        let mut bytes = vec![0; reply.buffer_len()];
        reply.emit(&mut ArpPacket::new_unchecked(&mut bytes));
        self.send_frame(EthernetProtocol::Arp, &bytes);
    }
}

/// A route to the peer on which Linux delays no acknowledgement.
fn add_quickack_route(link: u32) {
    let mut route = RouteMessage::default();
    route.header.address_family = AddressFamily::Inet;
    route.header.destination_prefix_length = 32;
    route.header.table = RouteHeader::RT_TABLE_MAIN;
    route.header.scope = RouteScope::Link;
    route.header.kind = RouteType::Unicast;
    route.attributes = vec![
        RouteAttribute::Destination(RouteAddress::Inet(PEER)),
        RouteAttribute::Oif(link),
        RouteAttribute::Metrics(vec![RouteMetric::QuickAck(1)]),
    ];
    let mut message = NetlinkMessage::from(RouteNetlinkMessage::NewRoute(route));
    message.header.flags = NLM_F_REQUEST | NLM_F_CREATE;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    let socket = Socket::new(libc::AF_NETLINK.into(), Type::DGRAM, None).unwrap();
    socket.send(&bytes).unwrap();
}

impl Subject for Linux {
    fn open(&mut self, port: u16, is_client: bool) {
        self.listener = None;
        if self.socket.is_some() {
            self.call(&Call::Abort).unwrap();
        }
        self.port = port;
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
        socket.set_tcp_nodelay(true).unwrap();
        socket
            .bind(&SocketAddr::from((LOCAL, port)).into())
            .unwrap();
        if is_client {
            let pending = socket.connect(&SocketAddr::from((PEER, port)).into());
            assert_eq!(pending.unwrap_err().raw_os_error(), Some(libc::EINPROGRESS));
            self.socket = Some(socket);
        } else {
            socket.listen(8).unwrap();
            self.listener = Some(socket);
        }
    }

    fn call(&mut self, call: &Call) -> io::Result<Vec<u8>> {
        let Some(mut socket) = self.socket.as_ref() else {
            let (socket, _) = self.listener.as_ref().unwrap().accept()?;
            socket.set_nonblocking(true)?;
            self.socket = Some(socket);
            return Ok(Vec::new());
        };
        match call {
            Call::Accept => unreachable!("the script accepts once"),
            Call::Read(len) => {
                let mut buffer = vec![0; *len];
                let len = socket.read(&mut buffer)?;
                return Ok(buffer[..len].to_vec());
            }
            Call::Write(data) => assert_eq!(
                socket.send_with_flags(data, libc::MSG_NOSIGNAL)?,
                data.len()
            ),
            Call::Shutdown(how) => socket.shutdown(*how)?,
            Call::TakeError => socket.take_error()?.map_or(Ok(()), Err)?,
            Call::Close => self.socket = None,
            Call::Abort => {
                socket.set_linger(Some(Duration::ZERO))?;
                self.socket = None;
            }
        }
        Ok(Vec::new())
    }

    fn deliver(&mut self, packet: &[u8]) {
        self.send_frame(EthernetProtocol::Ipv4, packet);
    }

    fn sent(&mut self) -> Vec<Vec<u8>> {
        let (mut packets, mut buffer) = (Vec::new(), [0; 2048]);
        while let Ok((len, _)) = self.tap.recv(&mut buffer) {
            let frame = EthernetFrame::new_checked(&buffer[..len]).unwrap();
            let packet = Ipv4Packet::new_unchecked(frame.payload());
            match frame.ethertype() {
                EthernetProtocol::Arp => self.answer_arp(),
                // Closed connections of earlier scripts may still be retransmitting.
                EthernetProtocol::Ipv4
                    if packet.next_header() == IpProtocol::Tcp
                        && TcpPacket::new_unchecked(packet.payload()).src_port() == self.port =>
                {
                    packets.push(frame.payload().to_vec());
                }
                _ => {}
            }
        }
        packets
    }
}

/// Our stack. Its clock stands still, as Linux's nearly does during a script.
pub(super) struct Ours {
    tcp: Tcp<()>,
    listener: Option<ListenerId>,
    id: Option<ConnectionId>,
    state: Option<TcpState>,
}

const NOW: Duration = Duration::from_secs(1);

struct Collector(Vec<Vec<u8>>);

impl Link<()> for Collector {
    fn send(&mut self, _: Option<&mut ()>, packet: &Packet<'_>) -> Result<(), Blocked> {
        self.0.push(packet.parts().concat());
        Ok(())
    }
}

impl Ours {
    pub(super) fn new() -> Self {
        let mut config = Config::new([7; 16]);
        config.ecn = Ecn::Request;
        Self {
            tcp: Tcp::new(config),
            listener: None,
            id: None,
            state: None,
        }
    }

    /// The state of the connection, accepted or not, once there has been one.
    pub(super) fn state(&self) -> Option<TcpState> {
        self.state
    }
}

impl Subject for Ours {
    fn open(&mut self, port: u16, is_client: bool) {
        assert_eq!(self.tcp.counters().panics, 0);
        *self = Self::new();
        let mut options = Options::default();
        options.nodelay = true;
        let (local, remote) = ((LOCAL, port).into(), (PEER, port).into());
        if is_client {
            self.id = Some((self.tcp.connect(NOW, Flow { local, remote }, options, ())).unwrap());
        } else {
            self.listener = Some(self.tcp.listen(local, false, 8, options).unwrap());
        }
    }

    fn call(&mut self, call: &Call) -> io::Result<Vec<u8>> {
        let Some(id) = self.id else {
            self.id = Some(self.tcp.accept(self.listener.unwrap())?.0);
            return Ok(Vec::new());
        };
        match call {
            Call::Accept => unreachable!("the script accepts once"),
            Call::Read(len) => {
                let mut buffer = vec![0; *len];
                let len = self.tcp.read(id, &mut buffer)?;
                return Ok(buffer[..len].to_vec());
            }
            Call::Write(data) => assert_eq!(self.tcp.write(id, data)?, data.len()),
            Call::Shutdown(how) => self.tcp.shutdown(id, *how)?,
            Call::TakeError => self.tcp.take_error(id).map_or(Ok(()), Err)?,
            Call::Close => self.tcp.close(id),
            Call::Abort => {
                let mut options = self.tcp.options(id).unwrap();
                options.linger = Some(Duration::ZERO);
                self.tcp.set_options(id, options);
                self.tcp.close(id);
            }
        }
        Ok(Vec::new())
    }

    fn deliver(&mut self, packet: &[u8]) {
        let (tos, segment) = (packet[1], &packet[IP_HEADER_LEN..]);
        (self.tcp).receive_with_tos(NOW, PEER.into(), LOCAL.into(), tos, segment);
    }

    fn sent(&mut self) -> Vec<Vec<u8>> {
        if let Some(id) = self.id {
            self.tcp.set_quickack(id, true);
        }
        let mut collector = Collector(Vec::new());
        self.tcp.transmit(NOW, &mut collector);
        while let Some(change) = self.tcp.next_change() {
            self.state = Some(
                change
                    .status
                    .map_or(TcpState::Closed, |status| status.state),
            );
        }
        if self
            .state
            .is_some_and(|state| state == TcpState::Closed || state == TcpState::TimeWait)
        {
            self.state = Some(if self.tcp.time_wait_len() > 0 {
                TcpState::TimeWait
            } else {
                TcpState::Closed
            });
        }
        collector.0
    }
}
