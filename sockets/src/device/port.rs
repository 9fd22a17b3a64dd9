//! Where a device's frames come from and go to.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};

use usnet_packet::ethernet::Mac;
use usnet_packet::{Checksum, Layout, Offload};
use usnet_tapdev::{Netlink, Tap, TapOptions, Transport};

use super::Cable;
use crate::counters::Dropped;

const ETHERNET_MTU: u16 = 1500;

pub(crate) struct Port {
    medium: Medium,
    pub(super) mac: Mac,
    pub(super) mtu: u16,
    _macvtap: Option<Macvtap>,
}

enum Medium {
    Tap(Tap),
    Memory(Cable),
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

impl Port {
    /// The kernel is at the other end of a TAP, so the stack makes up a MAC address.
    pub(crate) fn tap(name: &str) -> io::Result<Self> {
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
        Ok(Self {
            medium: Medium::Tap(tap),
            mac: random_mac(),
            mtu: u16::try_from(link.mtu).unwrap_or(u16::MAX),
            _macvtap: None,
        })
    }

    pub(crate) fn macvtap(lower: &str) -> io::Result<Self> {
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
        Ok(Self {
            medium: Medium::Tap(Tap::open_macvtap(&name, true)?),
            mac: link.mac.unwrap_or_default(),
            mtu: u16::try_from(link.mtu).unwrap_or(u16::MAX),
            _macvtap: Some(macvtap),
        })
    }

    pub(crate) fn memory(cable: Cable) -> Self {
        Self {
            medium: Medium::Memory(cable),
            mac: random_mac(),
            mtu: ETHERNET_MTU,
            _macvtap: None,
        }
    }

    /// Reads the next frame, if there is one, and returns its length.
    pub(super) fn receive(&self, buffer: &mut [u8]) -> Option<Result<(usize, Offload), Dropped>> {
        match &self.medium {
            Medium::Memory(cable) => cable.receive(buffer).map(Ok),
            Medium::Tap(tap) => match tap.recv(buffer) {
                Ok(frame) => Some(Ok(frame)),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    Some(Err(Dropped::Malformed))
                }
                Err(_) => None,
            },
        }
    }

    pub(super) fn send(&self, frame: &mut [u8], offload: Offload) -> Result<(), Dropped> {
        match &self.medium {
            Medium::Memory(cable) => cable.send(frame, offload),
            Medium::Tap(tap) => write(tap, frame, offload).map_err(|_| Dropped::LinkDown),
        }
    }
}

/// A locally administered unicast address.
fn random_mac() -> Mac {
    let [a, b, c, d] = crate::random().to_be_bytes();
    [2, 0, a, b, c, d]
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

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.medium {
            Medium::Tap(tap) => tap.as_fd(),
            Medium::Memory(cable) => cable.as_fd(),
        }
    }
}
