//! What stacks claim, and why a claim fails.

use std::net::IpAddr;

use ipnet::IpNet;
use usnet_packet::protocol::{DESTINATION_OPTIONS, FRAGMENT, HOP_BY_HOP, IGMP, ROUTING};

use crate::StackId;
use crate::address::has_ports;

/// The local addresses that a rule covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Local {
    /// Every shared address, now and later.
    Shared,
    /// Every shared IPv4 address.
    SharedV4,
    /// Every shared IPv6 address.
    SharedV6,
    /// One address: shared, the stack's own, or a multicast or broadcast address. Any number of
    /// stacks may listen on the last two.
    Address(IpAddr),
}

/// What a rule lets in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    /// Everything that it covers. The switch keeps no state per connection.
    Listener,
    /// Replies to what the stack has sent.
    RepliesOnly,
}

/// One of several stacks of one user that divide a listener's connections among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Shard {
    /// Which one, below `count`.
    pub index: u16,
    /// How many there are.
    pub count: u16,
}

/// Whether other services of the same user may hold a TCP listener's port as well.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharing {
    /// Only those that are draining.
    #[default]
    Exclusive,
    /// Also those that say the same. New connections are divided among them.
    ReusePort,
    /// Any: this service finishes its connections, and neither takes nor opens new ones.
    Draining,
}

/// The packets that a stack may send and wants to receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rule {
    /// The IP protocol.
    pub protocol: u8,
    /// The local addresses.
    pub local: Local,
    /// The local port. `None` for a protocol without ports, or for every port of an own address.
    pub port: Option<u16>,
    /// Limits the rule to these remote addresses.
    pub remote: Option<IpNet>,
    /// Limits the rule to this remote port.
    pub remote_port: Option<u16>,
    /// What it lets in.
    pub role: Role,
    /// Limits a listener to its share of the connections.
    pub shard: Option<Shard>,
}

/// Why a claim was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ClaimError {
    /// The rule overlaps another stack's, or the stack holds it already.
    #[error("the port is in use by {}", describe(*owner))]
    InUse {
        /// Who holds it.
        owner: StackId,
    },
    /// The address is shared, or another user's.
    #[error("{address} is in use by {}", describe(*owner))]
    AddressInUse {
        /// The address.
        address: IpAddr,
        /// Who holds it.
        owner: StackId,
    },
    /// A rule names an address that is neither shared nor the stack's own.
    #[error("{0} is neither a shared address nor one that this service has claimed")]
    AddressNotAvailable(IpAddr),
    /// A table is as full as it may be.
    #[error("the limit of {limit} {resource} is reached; release some first")]
    Quota {
        /// What has run out, in the plural.
        resource: &'static str,
        /// How many there may be.
        limit: usize,
    },
    /// The request makes no sense, for the reason given.
    #[error("{0}")]
    Invalid(&'static str),
    /// No stack has this number.
    #[error("the stack is not attached")]
    NoSuchStack,
    /// A stack has this number already.
    #[error("the stack is attached already")]
    StackExists,
}

fn describe(owner: StackId) -> &'static str {
    match owner {
        StackId::KERNEL => "the kernel",
        _ => "a service",
    }
}

impl ClaimError {
    /// Refuses one more of `resource` if `used` has reached `limit`.
    pub(crate) fn check_quota(
        resource: &'static str,
        used: usize,
        limit: usize,
    ) -> Result<(), Self> {
        if used < limit {
            Ok(())
        } else {
            Err(Self::Quota { resource, limit })
        }
    }
}

impl Rule {
    /// A rule for everything that any remote host sends to a port.
    pub const fn listener(protocol: u8, local: Local, port: Option<u16>) -> Self {
        Self {
            protocol,
            local,
            port,
            remote: None,
            remote_port: None,
            role: Role::Listener,
            shard: None,
        }
    }

    /// A rule for sending from a port and receiving the replies.
    pub const fn replies_only(protocol: u8, local: Local, port: Option<u16>) -> Self {
        Self {
            role: Role::RepliesOnly,
            ..Self::listener(protocol, local, port)
        }
    }

    pub(crate) fn validate(&self, on_own_address: bool) -> Result<(), ClaimError> {
        let ports = has_ports(self.protocol);
        let problem = if matches!(
            self.protocol,
            HOP_BY_HOP | IGMP | ROUTING | FRAGMENT | DESTINATION_OPTIONS
        ) {
            "IGMP and IPv6 extension headers cannot be claimed"
        } else if !ports && (self.port.is_some() || self.remote_port.is_some()) {
            "only TCP and UDP rules may name a port"
        } else if self.port == Some(0) || self.remote_port == Some(0) {
            "a rule cannot name port 0"
        } else if ports && self.port.is_none() && !on_own_address {
            "a TCP or UDP rule on a shared address must name a port"
        } else if self.shard.is_some_and(|shard| shard.index >= shard.count) {
            "a shard's index must be below the number of shards"
        } else if self.shard.is_some() && self.role != Role::Listener {
            "only a listener can be sharded"
        } else {
            return Ok(());
        };
        Err(ClaimError::Invalid(problem))
    }

    /// Whether the two are different shards of one listener.
    pub(crate) fn is_sibling(&self, other: &Self) -> bool {
        let (Some(ours), Some(theirs)) = (self.shard, other.shard) else {
            return false;
        };
        let shard = other.shard;
        ours.count == theirs.count
            && ours.index != theirs.index
            && Self { shard, ..*self } == *other
    }
}
