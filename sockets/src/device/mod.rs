//! A TAP, a macvtap or another stack in place of the daemon. It stands at the switch's end of a
//! private channel, so that the engine sees no difference.

mod dhcp;
mod memory;
mod port;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use usnet_channel::{DEFAULT_PAGES, Network, ServiceEnd, SwitchEnd};
use usnet_packet::{Layout, MAX_FRAME_LEN, Offload, Reassembler, ethernet};

pub(crate) use memory::Cable;
pub(crate) use port::Port;

use crate::counters::{Counters, Dropped};
use crate::settings::Settings;
use dhcp::Dhcp;

/// The most frames read in one turn. That many of the longest still fit in the channel.
const BUDGET: usize = 48;
const REASSEMBLY_MEMORY: usize = 4 << 20;

pub(crate) struct Device {
    port: Port,
    end: SwitchEnd,
    frame: Box<[u8]>,
    /// Whether the last turn ended with frames unread.
    has_more: bool,
    reassembler: Reassembler,
    settings: Settings,
    dhcp: Option<Dhcp>,
}

impl Device {
    /// The device, and the engine's end of its channel.
    pub(crate) fn new(port: Port, settings: &Settings) -> io::Result<(Self, ServiceEnd)> {
        let (end, handover) = usnet_channel::pair(DEFAULT_PAGES)?;
        let device = Self {
            end,
            frame: vec![0; MAX_FRAME_LEN].into(),
            has_more: false,
            reassembler: Reassembler::new(REASSEMBLY_MEMORY),
            settings: settings.clone(),
            dhcp: settings.dhcp.then(|| Dhcp::new(port.mac)),
            port,
        };
        Ok((device, ServiceEnd::open(handover)?))
    }

    /// The link and the stack's addresses, as a daemon would describe them, and the gateways.
    pub(crate) fn network(&self) -> (Network, Vec<IpAddr>) {
        let lease = self.dhcp.as_ref().and_then(Dhcp::lease);
        let mut network = Network::default();
        network.mac = self.port.mac;
        network.mtu = self.port.mtu;
        network.link_up = true;
        network.addresses = self.settings.addresses.clone();
        network.addresses.extend(lease.map(|lease| lease.address));
        let mut gateways = self.settings.gateways.clone();
        gateways.extend(lease.and_then(|lease| lease.router));
        (network, gateways)
    }

    pub(crate) fn awaits_lease(&self) -> bool {
        self.dhcp
            .as_ref()
            .is_some_and(|dhcp| dhcp.lease().is_none())
    }

    pub(crate) fn has_more(&self) -> bool {
        self.has_more
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.dhcp.as_ref().map(Dhcp::deadline)
    }

    /// Leaves the port's frames for a later turn, because the channel still holds others.
    pub(crate) fn defer(&mut self) {
        self.has_more = true;
    }

    /// Moves frames from the port to the channel. Returns whether [`Self::network`] has changed.
    pub(crate) fn receive(&mut self, now: Duration, counters: &mut Counters) -> bool {
        self.has_more = (0..BUDGET).all(|_| {
            let Some(frame) = self.port.receive(&mut self.frame) else {
                return false;
            };
            if let Err(reason) = frame.and_then(|(len, offload)| self.accept(now, len, offload)) {
                counters.count(reason);
            }
            true
        });
        self.end.outlet.flush();
        self.reassembler.expire(now);
        (self.dhcp.as_mut()).is_some_and(|dhcp| dhcp.poll(now, &self.port))
    }

    fn accept(&mut self, now: Duration, len: usize, offload: Offload) -> Result<(), Dropped> {
        let frame = &mut self.frame[..len];
        let to = ethernet::Header::parse(frame)
            .ok_or(Dropped::Malformed)?
            .destination;
        if to != self.port.mac && !ethernet::is_group(to) {
            return Err(Dropped::NotForUs);
        }
        if self
            .dhcp
            .as_mut()
            .is_some_and(|dhcp| dhcp.offer(frame, offload))
        {
            return Ok(());
        }
        let delivered = match Layout::parse(frame, len) {
            Ok(layout) if layout.is_fragment() => {
                let whole = self.reassembler.push(0, frame, layout, now);
                match whole.map_err(|_| Dropped::Malformed)? {
                    Some(whole) => self.end.outlet.deliver(&whole.frame, Offload::NONE),
                    None => Ok(()),
                }
            }
            // A reply in place would take Ethernet's padding for data.
            Ok(layout) => (self.end.outlet).deliver(&frame[..layout.frame_len()], offload),
            Err(_) => self.end.outlet.deliver(frame, offload),
        };
        delivered.map_err(|_| Dropped::ReceiveQueueFull)
    }

    /// Moves frames from the channel to the port, or back in if they are for ourselves.
    pub(crate) fn transmit(&mut self, now: Duration, counters: &mut Counters) {
        while let Ok(Some(sent)) = self.end.inlet.peek() {
            let (len, offload) = (sent.len(), sent.offload());
            sent.copy_to(0, &mut self.frame[..len]);
            let _ = self.end.inlet.finish();
            let sent = if self.frame.starts_with(&self.port.mac) {
                self.has_more = true;
                self.accept(now, len, offload)
            } else {
                self.port.send(&mut self.frame[..len], offload)
            };
            if let Err(reason) = sent {
                counters.count(reason);
            }
        }
        self.end.inlet.flush();
        self.end.outlet.flush();
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.port.as_fd()
    }
}
