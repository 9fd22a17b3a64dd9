//! Turns the checksums and segmentation that a stack left undone into requests to the card.

use std::num::NonZeroU16;

use usnet_ixgbe::{IpVersion, Packet, Transport, TxOffload};
use usnet_packet::{Checksum, ETHERNET_LEN, Layout, Offload, protocol};

use crate::nic::{Frame, SendError, tag_len};

/// The layout of a frame that needs more than copying.
pub(super) fn unfinished_layout(frame: &Frame<'_>) -> Result<Option<Layout>, SendError> {
    let Offload {
        checksum,
        segment_size,
    } = frame.offload();
    (checksum == Checksum::Pending || segment_size != 0)
        .then(|| frame.layout().ok_or(SendError::Invalid))
        .transpose()
}

/// What the card is to do to one frame.
pub(super) struct Work {
    layout: Layout,
    offload: TxOffload,
}

impl Work {
    /// `None` if the card cannot do it for a frame that is to be tagged for `vlan`.
    pub(super) fn of(layout: Layout, segment_size: u16, vlan: Option<NonZeroU16>) -> Option<Self> {
        let payload_len = layout.frame_len() - layout.payload_offset();
        let transport = match layout.protocol() {
            _ if layout.is_fragment() => return None,
            protocol::TCP if segment_size != 0 && payload_len > segment_size.into() => {
                let header_len = layout.payload_offset() - layout.transport_offset();
                Transport::TcpSegments {
                    header_len: header_len.try_into().ok()?,
                    segment_size,
                }
            }
            protocol::TCP => Transport::Tcp,
            protocol::UDP => Transport::Udp,
            _ => return None,
        };
        let offload = TxOffload {
            ethernet_len: (ETHERNET_LEN + tag_len(vlan)).try_into().ok()?,
            ip_len: (layout.transport_offset() - ETHERNET_LEN).try_into().ok()?,
            ip: match layout.version() {
                usnet_packet::IpVersion::V4 => IpVersion::V4,
                usnet_packet::IpVersion::V6 => IpVersion::V6,
            },
            transport,
        };
        (offload.is_possible(layout.frame_len() + tag_len(vlan)))
            .then_some(Self { layout, offload })
    }

    /// Seeds the checksum in the packet's own copy of the headers, before any tag is applied.
    pub(super) fn request(&self, packet: &mut Packet) {
        let head = &mut packet[usize::from(self.offload.ethernet_len) - ETHERNET_LEN..];
        match self.offload.transport {
            Transport::TcpSegments { .. } => self.layout.prepare_segmentation_offload(head),
            _ => self.layout.prepare_checksum_offload(head),
        }
        packet.set_offload(self.offload);
    }
}
