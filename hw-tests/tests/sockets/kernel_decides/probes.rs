//! Sends one packet from a socket of either stack, and sees what becomes of it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread;
use std::time::Duration;

use smoltcp::wire::{TcpOption, TcpPacket};
use socket2::{Domain, Socket, Type};
use usnet_hw_tests::*;
use usnet_packet::{ETHERNET_LEN, ParsedFrame, protocol};
use usnet_sockets::userspace::{TcpListener, TcpStream, UdpSocket};
use usnet_sockets::{Stack, StackError};

use super::setups::PORTS_IN_RANGE;

/// Longer than any MTU, so that the first fragment shows the path's.
const DATAGRAM: [u8; 2000] = [0; _];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Call {
    SendTo,
    ConnectAndSend,
    Connect,
    /// A listener answers a SYN. The kernel's packet is a SYN between the same addresses.
    Accept,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Probe {
    pub(super) call: Call,
    pub(super) source: Option<IpAddr>,
    pub(super) port: u16,
    pub(super) to: SocketAddr,
    pub(super) traffic_class: u8,
}

#[derive(Debug, PartialEq)]
pub(super) enum Fate {
    Failed(Option<i32>),
    Local,
    OtherInterface,
    Sent {
        cable: usize,
        macs: [[u8; 6]; 2],
        source: IpAddr,
        hop_limit: u8,
        /// A SYN's MSS, or a first fragment's length.
        size: usize,
    },
}

impl From<io::Error> for Fate {
    fn from(error: io::Error) -> Self {
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(StackError::OtherInterface(_)) => Self::OtherInterface,
            _ => Self::Failed(Some(
                error.raw_os_error().unwrap_or_else(|| panic!("{error}")),
            )),
        }
    }
}

/// The two cables, the VPN and the server's loopback.
pub(super) struct Wires([Wire; 4]);

impl Wires {
    pub(super) fn open(net: &Network) -> Self {
        let [first, second, vpn] = [CABLE, "cable1", "tunnel"].map(|it| net.client.wire(it));
        Self([first, second, vpn, net.server.wire("lo")])
    }

    /// What has become of a packet for `to`, if it has been seen.
    fn fate(&self, to: SocketAddr) -> Option<Fate> {
        self.0.iter().enumerate().find_map(|(cable, wire)| {
            wire.drain().iter().find_map(|bytes| {
                let frame = ParsedFrame::parse(bytes).ok()?;
                let [_, port] = frame.ports().or(frame.first_fragment_ports())?;
                let fate = match cable {
                    _ if (frame.destination(), port) != (to.ip(), to.port()) => return None,
                    2 => Fate::OtherInterface,
                    3 => Fate::Local,
                    _ => Fate::Sent {
                        cable,
                        macs: [frame.source_mac(), frame.destination_mac()],
                        source: frame.source(),
                        hop_limit: frame.hop_limit(),
                        size: match frame.is(protocol::TCP) {
                            true => advertised_mss(&frame)?.into(),
                            false => bytes.len() - ETHERNET_LEN,
                        },
                    },
                };
                Some(fate)
            })
        })
    }

    fn await_fate(&self, probe: &Probe) -> Fate {
        eventually_some(&format!("{probe:?}"), || self.fate(probe.to))
    }
}

fn advertised_mss(segment: &ParsedFrame<'_>) -> Option<u16> {
    let mut options = TcpPacket::new_checked(segment.transport()).ok()?.options();
    loop {
        match TcpOption::parse(options).ok()? {
            (_, TcpOption::MaxSegmentSize(mss)) => return Some(mss),
            (rest, _) => options = rest,
        }
    }
}

impl Probe {
    fn local(&self) -> SocketAddr {
        let any = match self.to {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        (self.source.unwrap_or(any), self.port).into()
    }

    pub(super) fn by_kernel(&self, wires: &Wires) -> Fate {
        let send = || -> io::Result<Socket> {
            let is_udp = matches!(self.call, Call::SendTo | Call::ConnectAndSend);
            let kind = if is_udp { Type::DGRAM } else { Type::STREAM };
            let socket = Socket::new(Domain::for_address(self.to), kind.nonblocking(), None)?;
            if self.call != Call::Connect {
                socket.bind(&self.local().into())?;
            }
            if is_udp {
                socket.set_broadcast(true)?;
                match self.to {
                    SocketAddr::V4(_) => socket.set_tos_v4(self.traffic_class.into())?,
                    SocketAddr::V6(_) => socket.set_tclass_v6(self.traffic_class.into())?,
                }
            }
            match self.call {
                Call::SendTo => drop(socket.send_to(&DATAGRAM, &self.to.into())?),
                Call::ConnectAndSend => {
                    socket.connect(&self.to.into())?;
                    socket.send(&DATAGRAM)?;
                }
                Call::Connect | Call::Accept => match socket.connect(&self.to.into()) {
                    Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error)?,
                    _ => {}
                },
            }
            Ok(socket)
        };
        send().map_or_else(Fate::from, |_socket| wires.await_fate(self))
    }

    /// A listener has nobody to report to, so it gives none where the stack counts a drop. That
    /// may be an earlier probe's, and so counts only if the `kernels` packet was not sent either.
    pub(super) fn by_library(&self, net: &Network, wires: &Wires, kernels: &Fate) -> Option<Fate> {
        let send = || -> io::Result<Fate> {
            let socket = UdpSocket::bind(self.local())?;
            socket.set_broadcast(true)?;
            match self.to {
                SocketAddr::V4(_) => socket.set_tos_v4(self.traffic_class.into())?,
                SocketAddr::V6(_) => socket.set_tclass_v6(self.traffic_class.into())?,
            }
            match self.call {
                Call::SendTo => socket.send_to(&DATAGRAM, self.to)?,
                _ => socket
                    .connect(self.to)
                    .and_then(|()| socket.send(&DATAGRAM))?,
            };
            Ok(wires.await_fate(self))
        };
        match self.call {
            Call::SendTo | Call::ConnectAndSend => Some(send().unwrap_or_else(Fate::from)),
            Call::Connect => Some(self.connect(wires)),
            Call::Accept => self.accept(net, wires, matches!(kernels, Fate::Sent { .. })),
        }
    }

    fn connect(&self, wires: &Wires) -> Fate {
        let to = self.to;
        let caller = thread::spawn(move || TcpStream::connect_timeout(&to, Duration::from_secs(5)));
        let seen = eventually_some("a SYN or an error", || {
            let has_ended = caller.is_finished();
            Some(wires.fate(to)).filter(|seen| seen.is_some() || has_ended)
        });
        seen.unwrap_or_else(|| caller.join().unwrap().unwrap_err().into())
    }

    fn accept(&self, net: &Network, wires: &Wires, is_due: bool) -> Option<Fate> {
        let drops = || {
            let counters = Stack::global().unwrap().counters().into_iter();
            let refusals = counters.filter(|(it, _)| ["no_route", "other_interface"].contains(it));
            refusals.map(|(_, count)| count).sum::<u64>()
        };
        // The switch would take a SYN for the kernel's port as an answer to the kernel's own.
        let local = SocketAddr::new(self.local().ip(), self.port + PORTS_IN_RANGE / 2);
        let _listener = match TcpListener::bind(local) {
            Ok(listener) => listener,
            Err(error) => return Some(error.into()),
        };
        let before = drops();
        wires.0[0].send(&net.frame(&packet::syn(self.to, local)));
        eventually_some(&format!("{self:?}"), || match wires.fate(self.to) {
            None if is_due || drops() == before => None,
            seen => Some(seen),
        })
    }
}
