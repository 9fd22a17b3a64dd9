//! Why frames are dropped.

use std::fmt;

use usnet_packet::icmp::BadError;
use usnet_packet::tcp::BadSegment;
use usnet_packet::{ParseError, ReassemblyError};

macro_rules! reasons {
    ($($variant:ident $name:literal $explanation:literal,)*) => {
        /// Why a frame was dropped.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DropReason {
            $(#[doc = $explanation] $variant,)*
        }

        impl DropReason {
            /// Every reason, in the order of [`Self::index`].
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// A name for counters and logs, which does not change between versions.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// One line for an operator.
            pub const fn explanation(self) -> &'static str {
                match self {
                    $(Self::$variant => $explanation,)*
                }
            }
        }
    };
}

reasons! {
    Malformed "malformed" "A header is cut short, or its lengths disagree with the frame's.",
    OtherHost "other_host" "The destination MAC or IP address is not one of this host's.",
    Vlan "vlan" "The frame is tagged for a VLAN that no `[[link]]` names, or a service tagged it itself.",
    EtherType "ether_type" "The frame is neither IPv4, IPv6 nor ARP.",
    BadSource "bad_source" "The source address is loopback, multicast, broadcast or this host's own.",
    BadDestination "bad_destination" "A service sent to an address that this packet cannot have on a wire.",
    IpOptions "ip_options" "The packet has a source route or IP options that cannot be skipped, or a service sent any.",
    BadChecksum "bad_checksum" "A checksum is wrong.",
    BadTcpFlags "bad_tcp_flags" "The TCP flags are a combination that no stack sends.",
    BadTcpOptions "bad_tcp_options" "A TCP option is malformed, or has a value that harms Linux.",
    BadFragment "bad_fragment" "A fragment is impossible or nested, or its datagram is in too many pieces.",
    FragmentOverlap "fragment_overlap" "Fragments overlap, so their whole datagram was dropped.",
    DuplicateFragment "duplicate_fragment" "The same fragment has arrived before.",
    BadLinkControl "bad_link_control" "An ARP, neighbour discovery, IGMP or MLD message is invalid or not from this link.",
    UnwantedIcmp "unwanted_icmp" "The ICMP or IGMP message is of a kind that no stack is given, such as a redirect.",
    UnknownIcmpError "unknown_icmp_error" "An ICMP error quotes a packet of no live flow.",
    ClosedPort "closed_port" "No service and no --kernel-port rule takes this port from this sender.",
    NoFlow "no_flow" "The packet looks like a reply, but no live flow expects it.",
    NoSubscriber "no_subscriber" "No stack asked for this broadcast or multicast.",
    UnclaimedPort "unclaimed_port" "A service sent from a port or protocol that it has not claimed.",
    ForeignSource "foreign_source" "A service sent from an address that is not its own, or on a flow of the kernel's.",
    ForgedNeighbor "forged_neighbor" "A service's ARP or neighbour discovery spoke for an address that is not its own.",
    KernelOnly "kernel_only" "A service sent IGMP, MLD or a router's message; only the kernel may.",
    TooLong "too_long" "The frame, or each of its segments, is longer than the MTU.",
    BadOffload "bad_offload" "Segmentation was asked for a frame that is not TCP, or into segments under 32 bytes.",
    FlowQuota "flow_quota" "The sender may open no more flows; wait for some to expire, or raise the quota.",
    StackGone "stack_gone" "The frame's stack left, or gave up the port, while the frame was on its way.",
    WorkerBusy "worker_busy" "Another worker is too far behind; give it a core.",
    UnknownLink "unknown_link" "The frame names a link that the switch does not have.",
    NoShield "no_shield" "The kernel's TCP is cut off until the shield runs again; see the log.",
    BadInnerForm "bad_inner_form" "The shield sent the kernel a frame that is not of the fixed form; please report this.",
    Banned "banned" "The peer is banned; `usnetd bans` lists the bans.",
    Filtered "filtered" "A filter's `allow` or `deny` keeps the sender from this port.",
    RateLimited "rate_limited" "The sender has begun more connections than a filter's `new-per-second`.",
    Standby "standby" "The frame came by a card that its bond is not using. That is normal for broadcasts.",
    BadLacp "bad_lacp" "An LACP or marker message is malformed, or one of too many.",
}

impl DropReason {
    /// How many reasons there are.
    pub const COUNT: usize = Self::ALL.len();

    /// A number below [`Self::COUNT`], for arrays of counters.
    pub const fn index(self) -> usize {
        self as usize
    }

    pub(crate) fn unparsed(error: ParseError) -> Self {
        match error {
            ParseError::NotIp => Self::EtherType,
            ParseError::ExtensionHeader => Self::IpOptions,
            _ => Self::Malformed,
        }
    }

    pub(crate) fn unassembled(error: ReassemblyError) -> Self {
        match error {
            ReassemblyError::Overlap => Self::FragmentOverlap,
            ReassemblyError::Duplicate => Self::DuplicateFragment,
            _ => Self::BadFragment,
        }
    }

    pub(crate) fn bad_segment(error: BadSegment) -> Self {
        match error {
            BadSegment::Flags => Self::BadTcpFlags,
            _ => Self::BadTcpOptions,
        }
    }

    pub(crate) fn bad_icmp_error(error: BadError) -> Self {
        match error {
            BadError::Kind => Self::UnwantedIcmp,
            _ => Self::Malformed,
        }
    }

    /// Drops the frame for this reason unless `condition` holds.
    #[inline]
    pub(crate) fn unless(self, condition: bool) -> Result<(), Self> {
        if condition { Ok(()) } else { Err(self) }
    }
}

impl fmt::Display for DropReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
