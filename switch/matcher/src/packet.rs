//! An IP packet whose lengths have been checked.

use usnet_packet::protocol::{TCP, UDP};
use usnet_packet::{Checksum, IpVersion, Layout, Offload};

use crate::DropReason;
use crate::address::{Address, Tuple};
use crate::proto::tcp::Flags;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Packet<'a> {
    /// The frame: all of it, or for TCP and UDP at least its headers.
    pub(crate) bytes: &'a [u8],
    pub(crate) layout: Layout,
    pub(crate) offload: Offload,
    pub(crate) source: Address,
    pub(crate) destination: Address,
}

/// Which way a packet is going, seen from the stack whose end is the local one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    In,
    Out,
}

#[inline]
pub(crate) fn has_ports(protocol: u8) -> bool {
    matches!(protocol, TCP | UDP)
}

impl<'a> Packet<'a> {
    /// Parses a whole frame.
    pub(crate) fn parse(frame: &'a [u8], offload: Offload) -> Result<Self, DropReason> {
        let layout = Layout::parse(frame, frame.len())
            .map_err(|error| DropReason::unparsed(error, frame))?;
        Self::new(frame, layout, offload)
    }

    #[inline(always)]
    pub(crate) fn new(
        bytes: &'a [u8],
        layout: Layout,
        offload: Offload,
    ) -> Result<Self, DropReason> {
        let mut packet = Self {
            bytes,
            layout,
            offload,
            source: layout.source(bytes).into(),
            destination: layout.destination(bytes).into(),
        };
        // A mapped address would let an IPv6 packet pass for a packet of an IPv4 flow.
        let mapped = packet.source.is_v4() || packet.destination.is_v4();
        DropReason::Malformed.unless(layout.version() == IpVersion::V4 || !mapped)?;
        DropReason::BadOffload.unless(offload.segment_size == 0 || packet.is(TCP))?;
        if !packet.has_ports() {
            packet.offload = Offload::NONE;
        }
        Ok(packet)
    }

    /// Whether this is a packet of `protocol`, rather than a fragment of one.
    #[inline]
    pub(crate) fn is(&self, protocol: u8) -> bool {
        self.layout.protocol() == protocol && !self.layout.is_fragment()
    }

    #[inline]
    pub(crate) fn has_ports(&self) -> bool {
        self.is(TCP) || self.is(UDP)
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.bytes.len() >= self.layout.frame_len()
    }

    /// What follows the IP header, as far as it is at hand.
    pub(crate) fn transport(&self) -> &'a [u8] {
        let end = self.layout.frame_len().min(self.bytes.len());
        &self.bytes[self.layout.transport_offset()..end]
    }

    /// What follows the transport header, as far as it is at hand.
    pub(crate) fn payload(&self) -> &'a [u8] {
        &self.transport()[self.layout.payload_offset() - self.layout.transport_offset()..]
    }

    #[inline]
    pub(crate) fn payload_len(&self) -> usize {
        self.layout.frame_len() - self.layout.payload_offset()
    }

    pub(crate) fn hop_limit(&self) -> u8 {
        match self.layout.version() {
            IpVersion::V4 => self.bytes[22],
            IpVersion::V6 => self.bytes[21],
        }
    }

    /// The TCP flags, or none for another protocol.
    #[inline]
    pub(crate) fn flags(&self) -> Flags {
        if self.is(TCP) {
            Flags(self.bytes[self.layout.transport_offset() + 13])
        } else {
            Flags(0)
        }
    }

    /// The ends of a packet that is not a fragment.
    #[inline(always)]
    pub(crate) fn tuple(&self, direction: Direction) -> Tuple {
        let header = &self.bytes[self.layout.transport_offset()..];
        let (protocol, is_icmp) = (self.layout.protocol(), self.layout.is_icmp());
        Tuple::new(
            direction,
            self.source,
            self.destination,
            protocol,
            is_icmp,
            header,
        )
    }

    /// Verifies the checksums of a whole packet, as far as nobody has, and returns its new offload.
    pub(crate) fn verify(&self) -> Result<Offload, DropReason> {
        let mut offload = self.offload;
        let is_right = match offload.checksum {
            Checksum::Unverified => self.layout.verify(self.bytes),
            // A card may take a missing UDP checksum for a good one, which in IPv6 it is not.
            Checksum::Verified if self.is(UDP) && self.transport()[6..8] == [0, 0] => {
                self.layout.verify(self.bytes)
            }
            Checksum::Verified | Checksum::Pending => self.layout.verify_header(self.bytes),
        };
        DropReason::BadChecksum.unless(is_right)?;
        if offload.checksum == Checksum::Unverified && self.has_ports() {
            offload.checksum = Checksum::Verified;
        }
        Ok(offload)
    }
}
