//! smoltcp's DHCP client, on a small interface of its own that sees only DHCP and ARP replies.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::socket::dhcpv4::{Event, RetryConfig, Socket};
use smoltcp::time::Instant;
use smoltcp::wire::EthernetAddress;
use usnet_packet::{Checksum, IpVersion, Offload, ParsedFrame, arp, ethernet, udp};

use super::Port;

/// smoltcp waits 10 s, which makes a start on a link that is just coming up slow.
const DISCOVER_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Lease {
    pub(super) address: IpNet,
    pub(super) router: Option<IpAddr>,
}

pub(super) struct Dhcp {
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    queues: Queues,
    lease: Option<Lease>,
    deadline: Duration,
}

impl Dhcp {
    pub(super) fn new(mac: ethernet::Mac) -> Self {
        let mut config = Config::new(EthernetAddress(mac).into());
        config.random_seed = crate::random().into();
        let mut retries = RetryConfig::default();
        retries.discover_timeout = DISCOVER_INTERVAL.into();
        let mut socket = Socket::new();
        socket.set_retry_config(retries);
        let (mut sockets, mut queues) = (SocketSet::new(Vec::new()), Queues::default());
        Self {
            interface: Interface::new(config, &mut queues, Instant::ZERO),
            handle: sockets.add(socket),
            sockets,
            queues,
            lease: None,
            deadline: Duration::ZERO,
        }
    }

    pub(super) fn lease(&self) -> Option<Lease> {
        self.lease
    }

    pub(super) fn deadline(&self) -> Duration {
        self.deadline
    }

    /// Copies a frame that the client needs. Returns true if nobody else does.
    pub(super) fn offer(&mut self, frame: &mut [u8], offload: Offload) -> bool {
        let reply = (ParsedFrame::parse(frame).ok())
            .filter(|it| it.layout().version() == IpVersion::V4)
            .filter(|it| matches!(udp::Dhcp::parse(it), Some(udp::Dhcp::Reply(_))))
            .map(|it| it.layout());
        let is_dhcp = reply.is_some();
        let is_arp =
            ethernet::Header::parse(frame).is_some_and(|it| it.ether_type == ethernet::ARP);
        if is_dhcp || (is_arp && arp::Message::parse(frame).is_some_and(|it| !it.is_request)) {
            if let Some(layout) = reply.filter(|_| offload.checksum == Checksum::Pending) {
                layout.finish_checksum(frame);
            }
            self.queues.received.push_back(frame.to_vec());
            self.deadline = Duration::ZERO;
        }
        is_dhcp
    }

    /// Runs the client if it is due. Returns whether the lease has changed.
    pub(super) fn poll(&mut self, now: Duration, port: &Port) -> bool {
        if now < self.deadline {
            return false;
        }
        let time = Instant::ZERO + now.into();
        (self.interface).poll(time, &mut self.queues, &mut self.sockets);
        for mut frame in self.queues.sent.drain(..) {
            // The client asks again if this is lost.
            let _ = port.send(&mut frame, Offload::NONE);
        }
        let old = self.lease;
        self.take_event();
        let delay = self.interface.poll_delay(time, &self.sockets);
        self.deadline = now + delay.map_or(DISCOVER_INTERVAL, Into::into);
        self.lease != old
    }

    fn take_event(&mut self) {
        let Some(event) = self.sockets.get_mut::<Socket>(self.handle).poll() else {
            return;
        };
        self.lease = None;
        self.interface.update_ip_addrs(|all| all.clear());
        self.interface.routes_mut().remove_default_ipv4_route();
        let Event::Configured(config) = event else {
            return;
        };
        // Both tables were just emptied, so they have room.
        (self.interface).update_ip_addrs(|all| all.extend([config.address.into()]));
        if let Some(router) = config.router {
            let _ = self.interface.routes_mut().add_default_ipv4_route(router);
        }
        let address = IpNet::new(config.address.address().into(), config.address.prefix_len());
        let router = config.router.map(IpAddr::V4);
        self.lease = address.ok().map(|address| Lease { address, router });
    }
}

#[derive(Default)]
struct Queues {
    received: VecDeque<Vec<u8>>,
    sent: Vec<Vec<u8>>,
}

struct Incoming(Vec<u8>);
struct Outgoing<'a>(&'a mut Vec<Vec<u8>>);

impl phy::Device for Queues {
    type RxToken<'a> = Incoming;
    type TxToken<'a> = Outgoing<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Incoming, Outgoing<'_>)> {
        Some((
            Incoming(self.received.pop_front()?),
            Outgoing(&mut self.sent),
        ))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outgoing<'_>> {
        Some(Outgoing(&mut self.sent))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = 1514;
        capabilities
    }
}

impl phy::RxToken for Incoming {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let mut frame = vec![0; len];
        let result = write(&mut frame);
        self.0.push(frame);
        result
    }
}
