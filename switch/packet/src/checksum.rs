//! Verifies a frame's checksums, fills them in, or prepares them for a device.

use byteorder::{BE, ByteOrder};

use crate::layout::{v4, v6};
use crate::protocol::{ICMP, TCP, UDP};
use crate::{ETHERNET_LEN, IpVersion, Layout, Sum};

impl Layout {
    /// The offset of the checksum field within the header of TCP, UDP or ICMP.
    #[inline]
    pub fn checksum_offset(self) -> Option<usize> {
        match self.protocol() {
            _ if self.is_fragment() => None,
            TCP => Some(16),
            UDP => Some(6),
            _ if self.is_icmp() => Some(2),
            _ => None,
        }
    }

    /// Whether the IPv4 header checksum and the TCP, UDP or ICMP checksum are right.
    pub fn verify(self, frame: &[u8]) -> bool {
        self.checksum_matches(frame, self.frame_sum(frame))
    }

    /// Whether the IPv4 header checksum is right. IPv6 has none.
    #[inline]
    pub fn verify_header(self, head: &[u8]) -> bool {
        self.version() == IpVersion::V6
            || Sum::of(&head[ETHERNET_LEN..self.transport_offset()]).finish() == 0
    }

    /// Fills in the TCP, UDP or ICMP checksum, whatever the field held.
    pub fn finish_checksum(self, frame: &mut [u8]) {
        self.store_checksum(frame, self.frame_sum(frame));
    }

    /// The sum of the pseudo-header and of the transport header without its checksum field.
    #[inline]
    fn header_sum(self, head: &[u8]) -> Sum {
        let Some(field) = self.checksum_field() else {
            return Sum::default();
        };
        let mut sum = self.pseudo_header(head, self.transport_len());
        sum.add(&head[self.transport_offset()..self.payload_offset()]);
        sum.add_number((!BE::read_u16(&head[field..])).into());
        sum
    }

    /// Writes the checksum that `sum`, begun by [`Self::header_sum`], calls for.
    #[inline]
    fn store_checksum(self, head: &mut [u8], sum: Sum) {
        let checksum = match sum.finish() {
            // To UDP zero means none, and an ICMP message may be zeros throughout.
            0 if self.protocol() != TCP => 0xffff,
            checksum => checksum,
        };
        self.write_checksum(head, checksum);
    }

    /// [`Self::verify`] for a `sum` begun by [`Self::header_sum`].
    #[inline]
    fn checksum_matches(self, head: &[u8], mut sum: Sum) -> bool {
        let transport_is_right =
            self.checksum_field()
                .is_none_or(|field| match BE::read_u16(&head[field..]) {
                    0 if self.protocol() == UDP => self.version() == IpVersion::V4,
                    checksum => {
                        sum.add_number(checksum.into());
                        sum.finish() == 0
                    }
                });
        transport_is_right && self.verify_header(head)
    }

    /// Puts the pseudo-header's sum in the checksum field, as virtio-net always wants it, and a
    /// card when it does not segment.
    #[inline]
    pub fn prepare_checksum_offload(self, head: &mut [u8]) {
        let sum = self.pseudo_header(head, self.transport_len());
        self.write_checksum(head, sum.fold());
    }

    /// Prepares for a card that segments. It adds each segment's length to the pseudo-header's sum
    /// itself, and sums the IPv4 header with whatever its checksum field holds.
    #[inline]
    pub fn prepare_segmentation_offload(self, head: &mut [u8]) {
        let sum = self.pseudo_header(head, 0);
        self.write_checksum(head, sum.fold());
        if self.version() == IpVersion::V4 {
            BE::write_u16(&mut head[v4::CHECKSUM..], 0);
        }
    }

    /// Fills in the IPv4 header checksum. IPv6 has none.
    #[inline]
    pub fn fill_header_checksum(self, head: &mut [u8]) {
        if self.version() == IpVersion::V4 {
            BE::write_u16(&mut head[v4::CHECKSUM..], 0);
            let checksum = Sum::of(&head[ETHERNET_LEN..self.transport_offset()]).finish();
            BE::write_u16(&mut head[v4::CHECKSUM..], checksum);
        }
    }

    fn frame_sum(self, frame: &[u8]) -> Sum {
        let mut sum = self.header_sum(frame);
        if self.checksum_field().is_some() {
            sum.add(&frame[self.payload_offset()..self.frame_len()]);
        }
        sum
    }

    #[inline]
    fn pseudo_header(self, head: &[u8], len: usize) -> Sum {
        let mut sum = match self.version() {
            IpVersion::V4 if self.protocol() == ICMP => return Sum::default(),
            IpVersion::V4 => Sum::of(&head[v4::SOURCE..v4::END]),
            IpVersion::V6 => Sum::of(&head[v6::SOURCE..v6::END]),
        };
        sum.add_number(u64::from(self.protocol()) + len as u64);
        sum
    }

    #[inline]
    fn transport_len(self) -> usize {
        self.frame_len() - self.transport_offset()
    }

    #[inline]
    fn checksum_field(self) -> Option<usize> {
        Some(self.transport_offset() + self.checksum_offset()?)
    }

    #[inline]
    fn write_checksum(self, head: &mut [u8], value: u16) {
        if let Some(field) = self.checksum_field() {
            BE::write_u16(&mut head[field..], value);
        }
    }
}
