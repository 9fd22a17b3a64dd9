//! A packet that is being judged: its parsed headers, and where and when it entered.

use std::time::Duration;

use usnet_packet::ethernet::{self, Mac};
use usnet_packet::protocol::TCP;
use usnet_packet::{Checksum, IpVersion, Offload, ParsedFrame, icmp, udp};

use crate::address::{Address, Direction, Tuple};
use crate::{DropReason, LinkId, StackId};

/// Where a frame entered the switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Wire,
    Stack(StackId),
}

/// What is known of a frame besides its bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context {
    pub(crate) origin: Origin,
    pub(crate) link: LinkId,
    /// The link's MAC address.
    pub(crate) mac: Mac,
    /// The longest packet that this one may cause on the wire: the link's MTU, or the size of the
    /// fragments that it came in, which their sender has found to fit the path.
    pub(crate) mtu: u16,
    pub(crate) now: Duration,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Packet<'a> {
    pub(crate) frame: ParsedFrame<'a>,
    pub(crate) kind: icmp::Kind,
    pub(crate) source: Address,
    pub(crate) destination: Address,
    pub(crate) offload: Offload,
    pub(crate) context: Context,
}

impl<'a> Packet<'a> {
    #[inline(always)]
    pub(crate) fn new(
        frame: ParsedFrame<'a>,
        mut offload: Offload,
        context: Context,
    ) -> Result<Self, DropReason> {
        let source = Address::from(frame.source());
        let destination = Address::from(frame.destination());
        // A mapped address would let an IPv6 packet pass for a packet of an IPv4 flow.
        let is_mapped = source.is_v4() || destination.is_v4();
        DropReason::Malformed.unless(frame.layout().version() == IpVersion::V4 || !is_mapped)?;
        DropReason::BadOffload.unless(offload.segment_size == 0 || frame.is(TCP))?;
        // A card's word that a checksum is right is taken, but not a stack's.
        let is_boast = context.origin != Origin::Wire && offload.checksum == Checksum::Verified;
        if is_boast || frame.ports().is_none() {
            offload.checksum = Checksum::Unverified;
        }
        Ok(Self {
            frame,
            kind: icmp::Kind::of(&frame),
            source,
            destination,
            offload,
            context,
        })
    }

    /// A packet that the switch has put together from fragments, or has taken options out of.
    pub(crate) fn rebuilt(
        frame: &'a [u8],
        offload: Offload,
        context: Context,
    ) -> Result<Self, DropReason> {
        let frame = ParsedFrame::parse(frame).map_err(DropReason::unparsed)?;
        DropReason::BadFragment.unless(!frame.layout().is_fragment())?;
        Self::new(frame, offload, context)
    }

    /// The ends of a packet that is not a fragment.
    #[inline(always)]
    pub(crate) fn tuple(&self, direction: Direction) -> Tuple {
        Tuple::of(&self.frame, direction)
    }

    /// Verifies the checksums of a whole packet, as far as nobody has, and returns their new state.
    pub(crate) fn verify(&self) -> Result<Checksum, DropReason> {
        let (layout, bytes) = (self.frame.layout(), self.frame.bytes());
        let is_right = match self.offload.checksum {
            Checksum::Unverified => layout.verify(bytes),
            // A card may take a missing UDP checksum for a good one, which in IPv6 it is not.
            Checksum::Verified if udp::lacks_checksum(&self.frame) => layout.verify(bytes),
            Checksum::Verified | Checksum::Pending => layout.verify_header(bytes),
        };
        DropReason::BadChecksum.unless(is_right)?;
        Ok(match self.offload.checksum {
            Checksum::Unverified if self.frame.ports().is_some() => Checksum::Verified,
            checksum => checksum,
        })
    }

    /// [`Self::verify`], and the other checks on every whole IP packet for the kernel.
    pub(crate) fn verify_for_kernel(&self) -> Result<Checksum, DropReason> {
        let has_port_zero = self.frame.ports().is_some_and(|ports| ports.contains(&0));
        DropReason::Malformed.unless(!has_port_zero && !self.frame.has_reserved_flag())?;
        DropReason::BadSource.unless(!ethernet::is_group(self.frame.source_mac()))?;
        self.verify()
    }
}
