//! What goes with a datagram besides its data: addresses, congestion marks and segmentation.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// The two bits of an IP header in which routers tell of congestion (RFC 3168, section 5).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ecn {
    /// The sender does not take part.
    #[default]
    NotEct = 0b00,
    /// The sender takes part, with the scalable response of RFC 9331.
    Ect1 = 0b01,
    /// The sender takes part.
    Ect0 = 0b10,
    /// A router has met congestion.
    Ce = 0b11,
}

impl Ecn {
    const MASK: u8 = 0b11;

    /// The mark in a type of service or traffic class.
    pub fn from_traffic_class(class: u8) -> Self {
        match class & Self::MASK {
            0b00 => Self::NotEct,
            0b01 => Self::Ect1,
            0b10 => Self::Ect0,
            _ => Self::Ce,
        }
    }

    /// `class` with this mark in place of its own.
    pub(super) fn mark(self, class: u8) -> u8 {
        (class & !Self::MASK) | self as u8
    }
}

/// One datagram or several, for [`send_msg`](super::UdpSocket::send_msg).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transmit<'a> {
    /// The payload, or the payloads one after the other.
    pub data: &'a [u8],
    /// Where it goes. Without one, it goes to the socket's peer.
    pub destination: Option<SocketAddr>,
    /// Which of the socket's addresses it comes from. Without one, the route decides.
    pub source: Option<IpAddr>,
    /// Its mark. Without one, it has that of the socket's traffic class.
    pub ecn: Option<Ecn>,
    /// Cuts `data` into datagrams of this size, of which the last may be shorter. They are never
    /// fragmented, and there may be [`MAX_SEGMENTS`](Self::MAX_SEGMENTS) of them.
    pub segment_size: Option<usize>,
}

impl<'a> Transmit<'a> {
    /// The most datagrams in one transmit. Every version of Linux that segments takes as many.
    pub const MAX_SEGMENTS: usize = 64;

    /// One datagram for `destination`, or else for the socket's peer.
    pub fn new(data: &'a [u8], destination: Option<SocketAddr>) -> Self {
        Self {
            data,
            destination,
            source: None,
            ecn: None,
            segment_size: None,
        }
    }

    /// The size to cut at, if `data` needs cutting. As in Linux, a size of zero means none.
    pub(super) fn cut_size(&self) -> Option<usize> {
        (self.segment_size).filter(|size| (1..self.data.len()).contains(size))
    }

    /// As in Linux, the unspecified address leaves the choice to the route.
    pub(super) fn chosen_source(&self) -> Option<IpAddr> {
        let source = self.source?.to_canonical();
        (!source.is_unspecified()).then_some(source)
    }
}

/// What [`recv_msgs`](super::UdpSocket::recv_msgs) tells of one datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecvInfo {
    /// How much of the buffer it fills.
    pub len: usize,
    /// Whether it was longer than the buffer. The rest is lost.
    pub truncated: bool,
    /// Its sender.
    pub peer: SocketAddr,
    /// The address that it was sent to, which a socket on the wildcard address should answer from.
    pub local_ip: IpAddr,
    /// Its mark.
    pub ecn: Ecn,
}

impl Default for RecvInfo {
    fn default() -> Self {
        Self {
            len: 0,
            truncated: false,
            peer: (Ipv4Addr::UNSPECIFIED, 0).into(),
            local_ip: Ipv4Addr::UNSPECIFIED.into(),
            ecn: Ecn::NotEct,
        }
    }
}
