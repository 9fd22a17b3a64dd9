//! smoltcp as the engine of one connection: its state machine, reassembly and receive buffer.
//!
//! The engine hears the segments that change the state or come out of order, on a private link with
//! fixed addresses. It is given no data to send, so of our own sequence space it knows only the
//! SYN and the FIN. Its clock stands still: all timers are ours.

use std::net::Ipv4Addr;

use smoltcp::iface::{Config, Interface};
use smoltcp::phy::{self, ChecksumCapabilities, DeviceCapabilities, Medium};
pub(crate) use smoltcp::socket::tcp::State as Phase;
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpAddress, IpCidr, IpProtocol, Ipv4Packet, TcpPacket};

use crate::Error;
use crate::buffers::{HostedSocket, Pool};
use crate::queue::CHUNK_LEN;
use crate::segment::{Control, Header, Segment};
use crate::seq::{Seq, count};

const NEAR: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const FAR: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const PORT: u16 = 1;
const IP_LEN: u8 = 20;
const TCP_LEN: u8 = 20;
/// The engine always scales its window and reports holes, whatever the real peer offered.
const SYN_OPTIONS: [u8; 8] = [3, 3, 0, 4, 2, 0, 0, 0];
/// What fits in one packet of the private link.
pub(crate) const MAX_PAYLOAD: u32 = (u16::MAX - IP_LEN as u16 - TCP_LEN as u16) as u32;
/// Buffer space beyond the largest window, since the engine rounds its own window down.
const SLACK: usize = 4096;

/// A segment for the engine.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub(crate) control: Control,
    pub(crate) seq: Seq,
    /// How much it acknowledges: [`SYN_ACKED`], [`FIN_ACKED`], or in a handshake anything.
    pub(crate) acked: Option<u32>,
    pub(crate) payload: &'a [u8],
}

pub(crate) const SYN_ACKED: Option<u32> = Some(1);
pub(crate) const FIN_ACKED: Option<u32> = Some(2);

impl Input<'_> {
    pub(crate) fn bare(control: Control, seq: Seq, acked: Option<u32>) -> Self {
        Self {
            control,
            seq,
            acked,
            payload: &[],
        }
    }

    /// The sequence number after its data.
    pub(crate) fn end(&self) -> Seq {
        self.seq + count(self.payload.len())
    }
}

/// What the connections of one stack draw on.
pub(crate) struct Host {
    interface: Interface,
    wire: Wire,
    /// For engines, and for queues.
    pub(crate) buffers: Pool,
    pub(crate) chunks: Pool,
    max_window: u32,
}

impl Host {
    pub(crate) fn new(max_window: usize) -> Self {
        let mut wire = Wire::default();
        let config = Config::new(HardwareAddress::Ip);
        let mut interface = Interface::new(config, &mut wire, Instant::ZERO);
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(NEAR.into(), 32)]));
        Self {
            interface,
            wire,
            buffers: Pool::new(max_window + SLACK),
            chunks: Pool::new(CHUNK_LEN),
            max_window: count(max_window),
        }
    }
}

pub(crate) struct Engine {
    socket: HostedSocket,
    /// The sequence number that smoltcp chose for its SYN. It never reaches the wire.
    initial: Seq,
    /// How much has been read since the engine last moved its window.
    read_unannounced: u32,
    /// smoltcp accepts at least up to here.
    edge: Seq,
}

impl Engine {
    /// An engine in SYN-SENT.
    pub(crate) fn connect(host: &mut Host) -> Result<Self, Error> {
        let mut socket = HostedSocket::new(host.buffers.take()?);
        let far = (IpAddress::from(FAR), PORT);
        let near = (IpAddress::from(NEAR), PORT);
        socket
            .with(|socket| socket.connect(host.interface.context(), far, near))
            .expect("a new socket connects to a valid address");
        socket.with_set(|set| (host.interface).poll_egress(Instant::ZERO, &mut host.wire, set));
        let syn = TcpPacket::new_unchecked(&host.wire.outbound[IP_LEN.into()..]);
        Ok(Self {
            socket,
            initial: syn.seq_number().into(),
            read_unannounced: 0,
            edge: Seq(0),
        })
    }

    /// An engine in `phase` that expects `next`, made by replaying the segments that lead there.
    /// `phase` is ESTABLISHED, CLOSE-WAIT or FIN-WAIT-2.
    pub(crate) fn resume(host: &mut Host, phase: Phase, next: Seq) -> Result<Self, Error> {
        let mut engine = Self::connect(host)?;
        let data_end = next - u32::from(phase == Phase::CloseWait);
        engine.feed(host, Input::bare(Control::Syn, data_end - 1, SYN_ACKED));
        if phase == Phase::CloseWait {
            engine.feed(host, Input::bare(Control::Fin, data_end, SYN_ACKED));
        } else if phase == Phase::FinWait2 {
            engine.close();
            engine.feed(host, Input::bare(Control::None, data_end, FIN_ACKED));
        }
        Ok(engine)
    }

    /// Returns the engine's immediate answer: a reset, or an acknowledgement that tells of holes.
    /// The caller keeps unread data and `input` together within the host's largest window.
    pub(crate) fn feed(&mut self, host: &mut Host, input: Input<'_>) -> Option<Header> {
        if input.control == Control::Syn {
            self.edge = input.seq + 1 + host.max_window;
        } else if !input.payload.is_empty() && input.end() > self.edge {
            self.move_window(host, input.acked);
        }
        self.deliver(host, input)
    }

    /// smoltcp moves its window only when it sends, and an old byte makes it send.
    fn move_window(&mut self, host: &mut Host, acked: Option<u32>) {
        let mut old = Input::bare(Control::None, self.edge - host.max_window - 1, acked);
        old.payload = &[0];
        self.deliver(host, old);
        self.edge += std::mem::take(&mut self.read_unannounced);
    }

    fn deliver(&mut self, host: &mut Host, input: Input<'_>) -> Option<Header> {
        host.wire.load(input, self.initial);
        self.socket.with_set(|set| {
            (host.interface).poll_ingress_single(Instant::ZERO, &mut host.wire, set);
        });
        host.wire.take_reply()
    }

    /// The phase, and how much there is to read.
    pub(crate) fn status(&mut self) -> (Phase, u32) {
        (self.socket).with(|socket| (socket.state(), count(socket.recv_queue())))
    }

    pub(crate) fn close(&mut self) {
        self.socket.with(|socket| socket.close());
    }

    /// Shows `f` the first stretch of unread data, of which there must be some. Returns how much
    /// it took.
    pub(crate) fn read_with<R>(&mut self, f: impl FnOnce(&[u8]) -> (usize, R)) -> (u32, R) {
        let take = |data: &mut [u8]| {
            let (len, result) = f(data);
            (len, (count(len), result))
        };
        let (len, result) = (self.socket.with(|socket| socket.recv(take))).expect("there is data");
        self.read_unannounced += len;
        (len, result)
    }

    pub(crate) fn peek(&mut self, buffer: &mut [u8]) -> usize {
        (self.socket).with(|socket| socket.peek_slice(buffer).unwrap_or(0))
    }

    #[inline(never)]
    pub(crate) fn retire(self, host: &mut Host) {
        host.buffers.give(self.socket.into_buffer());
    }
}

/// The private link, which holds one packet each way.
#[derive(Default)]
struct Wire {
    inbound: Vec<u8>,
    outbound: Vec<u8>,
}

impl Wire {
    fn load(&mut self, input: Input<'_>, initial: Seq) {
        let mut headers = [0; (IP_LEN + TCP_LEN) as usize];
        let (ip, tcp) = headers.split_at_mut(IP_LEN.into());
        let is_syn = input.control == Control::Syn;
        let (options, tcp_len): (&[u8], _) = match is_syn {
            true => (&SYN_OPTIONS, TCP_LEN + 8),
            false => (&[], TCP_LEN),
        };
        let len = usize::from(IP_LEN + tcp_len) + input.payload.len();

        let mut ip = Ipv4Packet::new_unchecked(ip);
        ip.set_version(4);
        ip.set_header_len(IP_LEN);
        ip.set_total_len(len.try_into().expect("the payload was trimmed to fit"));
        ip.set_next_header(IpProtocol::Tcp);
        ip.set_src_addr(FAR);
        ip.set_dst_addr(NEAR);

        let mut tcp = TcpPacket::new_unchecked(tcp);
        tcp.set_src_port(PORT);
        tcp.set_dst_port(PORT);
        tcp.set_seq_number(input.seq.into());
        tcp.set_ack_number((initial + input.acked.unwrap_or(0)).into());
        tcp.set_header_len(tcp_len);
        tcp.set_ack(input.acked.is_some());
        tcp.set_syn(is_syn);
        tcp.set_fin(input.control == Control::Fin);
        tcp.set_rst(input.control == Control::Rst);
        tcp.set_window_len(u16::MAX);

        self.outbound.clear();
        self.inbound.clear();
        self.inbound.extend_from_slice(&headers);
        self.inbound.extend_from_slice(options);
        self.inbound.extend_from_slice(input.payload);
    }

    fn take_reply(&mut self) -> Option<Header> {
        let bytes = self.outbound.get(IP_LEN.into()..)?;
        Segment::parse(NEAR.into(), FAR.into(), bytes).map(|(_, segment)| segment.header)
    }
}

struct Inbound<'a>(&'a [u8]);
struct Outbound<'a>(&'a mut Vec<u8>);

impl phy::Device for Wire {
    type RxToken<'a> = Inbound<'a>;
    type TxToken<'a> = Outbound<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Inbound<'_>, Outbound<'_>)> {
        Some((Inbound(&self.inbound), Outbound(&mut self.outbound)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outbound<'_>> {
        Some(Outbound(&mut self.outbound))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = u16::MAX.into();
        capabilities.checksum = ChecksumCapabilities::ignored();
        capabilities
    }
}

impl phy::RxToken for Inbound<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, f: F) -> R {
        f(self.0)
    }
}

impl phy::TxToken for Outbound<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, f: F) -> R {
        self.0.resize(len, 0);
        f(self.0)
    }
}
