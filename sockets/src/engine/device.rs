//! A TAP or macvtap in place of the daemon. It stands at the switch's end of a private channel, so
//! that the rest of the engine sees no difference.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use usnet_channel::{DEFAULT_PAGES, Network, ServiceEnd, SwitchEnd};
use usnet_packet::{Checksum, Layout, MAX_FRAME_LEN, Offload, Reassembler};
use usnet_tapdev::{Link, Netlink, Tap, TapOptions, Transport};

use super::dhcp::Dhcp;
use crate::counters::{Counters, Dropped};
use crate::ip::routes::Routes;
use crate::ip::wire::Mac;
use crate::settings::Settings;

/// The most frames read in one turn. That many of the longest still fit in the channel.
const BUDGET: usize = 48;
const REASSEMBLY_MEMORY: usize = 4 << 20;

pub(crate) struct Device {
    tap: Tap,
    end: SwitchEnd,
    frame: Box<[u8]>,
    /// Whether the last turn ended with frames unread.
    has_more: bool,
    reassembler: Reassembler,
    network: Network,
    settings: Settings,
    dhcp: Option<Dhcp>,
    _macvtap: Option<Macvtap>,
}

/// A macvtap interface, whose removal gives the card back to the kernel.
struct Macvtap {
    netlink: Netlink,
    index: u32,
}

impl Drop for Macvtap {
    fn drop(&mut self) {
        if let Err(error) = self.netlink.delete_link(self.index) {
            log::warn!("{error}");
        }
    }
}

impl Device {
    /// The kernel is at the other end of a TAP, so the stack makes up a MAC address.
    pub(crate) fn tap(name: &str, settings: &Settings) -> io::Result<(Self, ServiceEnd)> {
        let options = TapOptions {
            offloads: true,
            ..TapOptions::default()
        };
        let tap = Tap::open(name, options)?;
        let mut netlink = Netlink::open()?;
        let link = netlink.link(name)?;
        if !link.up {
            netlink.set_up(link.index, true)?;
        }
        let [a, b, c, d] = crate::random().to_be_bytes();
        Self::new(tap, &link, [2, 0, a, b, c, d], None, settings)
    }

    pub(crate) fn macvtap(lower: &str, settings: &Settings) -> io::Result<(Self, ServiceEnd)> {
        let mut netlink = Netlink::open()?;
        let lower = netlink.link(lower)?;
        let name = format!("usnetv{}", lower.index);
        // One that a killed process left behind is used again.
        let link = match netlink.find_link(&name)? {
            Some(link) => link,
            None => netlink.add_macvtap(&name, lower.index)?,
        };
        let index = link.index;
        let mut macvtap = Macvtap { netlink, index };
        macvtap.netlink.set_up(lower.index, true)?;
        macvtap.netlink.set_all_multicast(index, true)?;
        macvtap.netlink.set_up(index, true)?;
        let tap = Tap::open_macvtap(&name, true)?;
        let mac = link.mac.unwrap_or_default();
        Self::new(tap, &link, mac, Some(macvtap), settings)
    }

    fn new(
        tap: Tap,
        link: &Link,
        mac: Mac,
        macvtap: Option<Macvtap>,
        settings: &Settings,
    ) -> io::Result<(Self, ServiceEnd)> {
        let (end, handover) = usnet_channel::pair(DEFAULT_PAGES)?;
        let mut network = Network::default();
        network.mac = mac;
        network.mtu = u16::try_from(link.mtu).unwrap_or(u16::MAX);
        network.link_up = true;
        let device = Self {
            tap,
            end,
            frame: vec![0; MAX_FRAME_LEN].into(),
            has_more: false,
            reassembler: Reassembler::new(REASSEMBLY_MEMORY),
            network,
            settings: settings.clone(),
            dhcp: settings.dhcp.then(|| Dhcp::new(mac)),
            _macvtap: macvtap,
        };
        Ok((device, ServiceEnd::open(handover)?))
    }

    pub(crate) fn routes(&self) -> Routes {
        let mut addresses = self.settings.addresses.clone();
        let mut gateways = self.settings.gateways.clone();
        if let Some(lease) = self.dhcp.as_ref().and_then(Dhcp::lease) {
            addresses.push(lease.address);
            gateways.extend(lease.router);
        }
        Routes::new(&self.network, Some(&addresses), &gateways)
    }

    pub(crate) fn awaits_lease(&self) -> bool {
        self.dhcp
            .as_ref()
            .is_some_and(|dhcp| dhcp.lease().is_none())
    }

    pub(super) fn has_more(&self) -> bool {
        self.has_more
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.dhcp.as_ref().map(Dhcp::deadline)
    }

    /// Moves frames from the device to the channel. Returns new routes if the lease has changed.
    pub(super) fn receive(&mut self, now: Duration, counters: &mut Counters) -> Option<Routes> {
        self.has_more = (0..BUDGET).all(|_| match self.tap.recv(&mut self.frame) {
            Ok((len, offload)) => {
                if let Err(reason) = self.accept(now, len, offload) {
                    counters.count(reason);
                }
                true
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                counters.count(Dropped::Malformed);
                true
            }
            Err(_) => false,
        });
        self.end.outlet.flush();
        self.reassembler.expire(now);
        let changed = self.dhcp.as_mut()?.poll(now, &self.tap);
        changed.then(|| self.routes())
    }

    fn accept(&mut self, now: Duration, len: usize, offload: Offload) -> Result<(), Dropped> {
        let frame = &mut self.frame[..len];
        let for_many = frame.first().is_some_and(|first| first & 1 == 1);
        if !for_many && !frame.starts_with(&self.network.mac) {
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

    /// Moves frames from the channel to the device, or back in if they are for ourselves.
    pub(super) fn transmit(&mut self, now: Duration, counters: &mut Counters) {
        while let Ok(Some(sent)) = self.end.inlet.peek() {
            let (len, offload) = (sent.len(), sent.offload());
            sent.copy_to(0, &mut self.frame[..len]);
            let _ = self.end.inlet.finish();
            let sent = if self.frame.starts_with(&self.network.mac) {
                self.has_more = true;
                self.accept(now, len, offload)
            } else {
                write(&self.tap, &mut self.frame[..len], offload).map_err(|_| Dropped::LinkDown)
            };
            if let Err(reason) = sent {
                counters.count(reason);
            }
        }
        self.end.inlet.flush();
        self.end.outlet.flush();
    }
}

fn write(tap: &Tap, frame: &mut [u8], offload: Offload) -> io::Result<()> {
    let layout = match Layout::parse(frame, frame.len()) {
        Ok(layout) if offload.checksum == Checksum::Pending => layout,
        _ => return tap.send(frame),
    };
    layout.prepare_checksum_offload(frame);
    let narrow = |offset: usize| u16::try_from(offset).unwrap_or_default();
    let transport = Transport {
        start: narrow(layout.transport_offset()),
        checksum_offset: narrow(layout.checksum_offset().unwrap_or_default()),
        header_len: narrow(layout.payload_offset()),
    };
    tap.send_vectored(&[IoSlice::new(frame)], offload, transport)
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.tap.as_fd()
    }
}
