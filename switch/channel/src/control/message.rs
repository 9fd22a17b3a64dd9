//! What clients and the switch say to each other.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Network;
use super::routing::{Answers, Questions};
use crate::Shape;

/// The version of the messages. The protocol grows by [`Feature`]s, under the same version.
pub const VERSION: u32 = 1;
/// The most rules in one request.
pub const MAX_RULES: usize = 128;

/// A part of the protocol that is in force only if both sides list it as they greet each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Feature {
    /// A channel may have several ring sets: [`Reply::Channel`] and [`Request::Start`].
    RingSets,
    /// Services of one user may share a TCP port: [`Rule::reuse_port`], [`Rule::draining`],
    /// [`Request::Drain`], [`Request::HandOver`], [`Reply::SharedPorts`] and [`Reply::HandedOver`].
    ReusePort,
    /// A client may publish its [connections](crate::connections): [`Request::Publish`].
    ConnectionTable,
    /// Every frame on the channel carries the number of its [`Link`](super::Link). Without this a
    /// client is not told where a frame came from, and sends by the first link.
    Links,
    /// A client may ask where the kernel would send a packet: [`Request::Follow`] and
    /// [`Request::Resolve`].
    Routing,
    /// The client is in another network namespace than the switch, which lists this only then. It
    /// claims ports without proofs, and gets no sockets.
    OtherNamespace,
    /// A feature of a later version.
    #[serde(other)]
    Unknown,
}

/// A message from a client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Request {
    /// Opens the conversation, with no features. The reply is [`Reply::Welcome`].
    Hello {
        /// The client's [`VERSION`].
        version: u32,
    },
    /// Asks for the client's one channel. The reply is [`Reply::Attached`] or [`Reply::Channel`].
    Attach {
        /// The least size of its pool.
        pages: u32,
    },
    /// Claims all of these rules or none.
    ///
    /// The kernel decides who may have a port of a shared address, so each such rule comes with a
    /// socket that is bound to it. If the request has no descriptors, the switch binds those
    /// sockets, as far as the client's privileges and grants go, and sends them with its reply.
    Claim {
        /// At most [`MAX_RULES`].
        rules: Vec<Rule>,
    },
    /// Gives up rules. Those that the client does not hold are passed over.
    Release {
        /// At most [`MAX_RULES`], each as it was claimed.
        rules: Vec<Rule>,
    },
    /// Takes an address for this client alone.
    AddAddress {
        /// A unicast address that the kernel does not have.
        address: IpAddr,
    },
    /// Asks for a multicast group's datagrams by the first link, on the client's own ports.
    Join {
        /// The group.
        group: IpAddr,
    },
    /// Undoes [`Request::Join`].
    Leave {
        /// The group.
        group: IpAddr,
    },
    /// Opens the conversation. The reply is [`Reply::Negotiated`]. A switch that knows no features
    /// refuses it as [invalid](Code::Invalid), and takes a [`Request::Hello`] instead.
    Negotiate {
        /// The client's [`VERSION`].
        version: u32,
        /// Those that the client can use.
        features: Vec<Feature>,
    },
    /// Says that the client has mapped its channel and offered pages, so that the switch starts
    /// to serve it now. Any other request does that too.
    Start,
    /// Stops new connections on TCP ports, and keeps those that exist. Once no holder of a port
    /// accepts, the same user may claim it anew. Claiming a rule again undoes this.
    Drain {
        /// At most [`MAX_RULES`]. Those that the client does not hold are passed over.
        rules: Vec<Rule>,
    },
    /// Passes the one descriptor that comes with this to a client that accepts on the same port, as
    /// [`Reply::HandedOver`]. It is refused if there is none. The switch never reads it.
    HandOver {
        /// A rule that the client is draining.
        rule: Rule,
    },
    /// Passes the client's [table of connections](crate::connections), in place of any before.
    Publish,
    /// Asks for the [bulletin](crate::bulletin), whose file comes with the reply.
    Follow,
    /// Has the kernel asked about routes, as the client's user, and about neighbours. The reply is
    /// [`Reply::Resolved`].
    Resolve(Questions),
    /// Like [`Request::Join`], on any link. It needs [`Feature::Links`].
    JoinOn {
        /// The link's number.
        link: u8,
        /// The group.
        group: IpAddr,
    },
    /// Undoes [`Request::JoinOn`].
    LeaveOn {
        /// The link's number.
        link: u8,
        /// The group.
        group: IpAddr,
    },
}

impl Request {
    /// The request that joins `group` on `link`, in a form that every switch with that link knows.
    pub fn join(link: u8, group: IpAddr) -> Self {
        match link {
            0 => Self::Join { group },
            _ => Self::JoinOn { link, group },
        }
    }

    /// The request that undoes [`Self::join`].
    pub fn leave(link: u8, group: IpAddr) -> Self {
        match link {
            0 => Self::Leave { group },
            _ => Self::LeaveOn { link, group },
        }
    }
}

/// A message from the switch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reply {
    /// The switch speaks the client's version.
    Welcome {
        /// That version.
        version: u32,
        /// The network as it is now.
        network: Network,
    },
    /// The channel is ready. The descriptors of a [`Handover`](crate::Handover) come with this.
    Attached {
        /// The size of its pool.
        pages: u32,
    },
    /// The request was carried out.
    Done,
    /// The request changed nothing.
    Refused(Refusal),
    /// The network has changed. This answers no request.
    Network(Network),
    /// Like [`Reply::Welcome`].
    Negotiated {
        /// The client's version.
        version: u32,
        /// Those of the client's features that the switch has too.
        features: Vec<Feature>,
        /// The network as it is now.
        network: Network,
    },
    /// The channel is ready, with several ring sets. The descriptors from
    /// [`Channel::new`](crate::Channel::new) come with this.
    Channel(Shape),
    /// The client's TCP ports that others hold too, on which it must not reset connections that it
    /// does not know. This answers no request.
    SharedPorts {
        /// All of them.
        ports: Vec<u16>,
    },
    /// The descriptor of another client's [`Request::HandOver`] comes with this, which answers no
    /// request.
    HandedOver,
    /// What the kernel has said.
    Resolved(Answers),
}

impl From<Shape> for Reply {
    /// The reply that hands over a channel of this shape.
    fn from(shape: Shape) -> Self {
        match shape.ring_sets {
            1 => Self::Attached { pages: shape.pages },
            _ => Self::Channel(shape),
        }
    }
}

/// Why the switch refused a request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Refusal {
    /// The kind of cause, for programs.
    pub code: Code,
    /// The cause and the remedy, for people.
    pub message: String,
}

impl Refusal {
    /// A refusal with these fields.
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self {
            code,
            message: message.to_string(),
        }
    }
}

/// The kinds of [`Refusal`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    /// The request is malformed, too large or out of order.
    Invalid,
    /// The switch does not speak the client's version.
    Version,
    /// The client lacks the privilege, grant or proof.
    Denied,
    /// Another stack has the port or address.
    InUse,
    /// The address is neither shared nor the client's own.
    NoSuchAddress,
    /// The client's user has reached a quota.
    Quota,
    /// Anything else, including the codes of later versions.
    #[serde(other)]
    Other,
}

impl From<Code> for io::ErrorKind {
    fn from(code: Code) -> Self {
        match code {
            Code::Invalid => Self::InvalidInput,
            Code::Version => Self::Unsupported,
            Code::Denied => Self::PermissionDenied,
            Code::InUse => Self::AddrInUse,
            Code::NoSuchAddress => Self::AddrNotAvailable,
            Code::Quota => Self::QuotaExceeded,
            Code::Other => Self::Other,
        }
    }
}

/// Packets that a client wants to receive, and may answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rule {
    /// The IP protocol number.
    pub protocol: u8,
    /// The local address. `0.0.0.0` and `::` mean every shared address of that family, and none
    /// means those of both.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// The local port, or none for the whole protocol.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// Only packets from these addresses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remote: Option<IpNet>,
    /// Only packets from this port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remote_port: Option<u16>,
    /// Only replies to what the client has sent.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replies_only: bool,
    /// Only a share of the flows; other clients of the same user take the rest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
    /// Shares a TCP port with those clients of the same user that say so too. New connections are
    /// spread over those that accept.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reuse_port: bool,
    /// Claims a TCP port as [`Request::Drain`] leaves it, after a restart of the switch. That needs
    /// no proof where a client of the same user has the port.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub draining: bool,
}

impl Rule {
    /// Every packet of `protocol` for `address`.
    pub fn protocol(protocol: u8, address: Option<IpAddr>) -> Self {
        Self {
            protocol,
            address,
            port: None,
            remote: None,
            remote_port: None,
            replies_only: false,
            shard: None,
            reuse_port: false,
            draining: false,
        }
    }

    /// The rule without `reuse_port` and `draining`, which say how it is held and do not tell it
    /// from another.
    pub fn without_flags(self) -> Self {
        Self {
            reuse_port: false,
            draining: false,
            ..self
        }
    }

    /// Every packet of `protocol` for `port` on `address`.
    pub fn port(protocol: u8, address: Option<IpAddr>, port: u16) -> Self {
        Self {
            port: Some(port),
            ..Self::protocol(protocol, address)
        }
    }
}

/// One of several equal shares of a port's flows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shard {
    /// Which share, from 0.
    pub index: u16,
    /// How many there are.
    pub count: u16,
}
