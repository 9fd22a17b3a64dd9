//! Datagrams that the kernel carries, and the control messages that go with them.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use rustix::io::Errno;
use socket2::Socket;

use super::{Ecn, RecvInfo, Transmit};
use crate::family::unspecified;

/// Room for a packet's addresses and its traffic class.
#[repr(align(8))]
struct ControlBuffer([u8; 96]);

/// Has the kernel tell each datagram's destination and traffic class.
pub(super) fn ask_for_details(socket: &Socket, is_ipv6: bool) -> io::Result<()> {
    socket.set_recv_tos_v4(true)?;
    if is_ipv6 {
        socket.set_recv_tclass_v6(true)?;
        Ok(setsockopt(socket, sockopt::Ipv6RecvPacketInfo, &true)?)
    } else {
        Ok(setsockopt(socket, sockopt::Ipv4PacketInfo, &true)?)
    }
}

/// Takes or looks at the next datagram, without waiting.
pub(super) fn receive(socket: &Socket, buffer: &mut [u8], peek: bool) -> io::Result<RecvInfo> {
    let mut flags = MsgFlags::MSG_DONTWAIT;
    flags.set(MsgFlags::MSG_PEEK, peek);
    let mut buffers = [IoSliceMut::new(buffer)];
    let mut control = ControlBuffer([0; _]);
    let control = Some(&mut control.0[..]);
    let message = recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut buffers, control, flags)?;
    let peer = (message.address.as_ref().and_then(ip_address)).ok_or(Errno::AFNOSUPPORT)?;
    let mut info = RecvInfo {
        len: message.bytes,
        truncated: message.flags.contains(MsgFlags::MSG_TRUNC),
        peer,
        local_ip: unspecified(peer.ip()),
        ecn: Ecn::NotEct,
    };
    for detail in message.cmsgs()? {
        match detail {
            ControlMessageOwned::Ipv4PacketInfo(packet) => {
                info.local_ip = packet.ipi_addr.s_addr.to_ne_bytes().into();
            }
            ControlMessageOwned::Ipv6PacketInfo(packet) => {
                info.local_ip = packet.ipi6_addr.s6_addr.into();
            }
            ControlMessageOwned::Ipv4Tos(class) => info.ecn = Ecn::from_traffic_class(class),
            ControlMessageOwned::Ipv6TClass(class) => {
                info.ecn = Ecn::from_traffic_class(class.to_le_bytes()[0]);
            }
            _ => {}
        }
    }
    Ok(info)
}

fn ip_address(address: &SockaddrStorage) -> Option<SocketAddr> {
    match address.as_sockaddr_in() {
        Some(&v4) => Some(v4.into()),
        None => Some((*address.as_sockaddr_in6()?).into()),
    }
}

/// The traffic class of one transmit, which the kernel takes differently for each version of IP.
#[derive(Clone, Copy)]
pub(super) enum Class {
    V4(u8),
    V6(i32),
}

pub(super) fn send(
    socket: &Socket,
    transmit: &Transmit<'_>,
    class: Option<Class>,
    may_wait: bool,
) -> io::Result<usize> {
    let segment_size = transmit.cut_size().map(u16::try_from).transpose();
    let segment_size = segment_size.map_err(|_| Errno::MSGSIZE)?;
    let (source_v4, source_v6) = match transmit.chosen_source() {
        Some(IpAddr::V4(source)) => (Some(source_v4(source)), None),
        Some(IpAddr::V6(source)) => (None, Some(source_v6(source))),
        None => (None, None),
    };
    let mut details = Vec::new();
    details.extend(segment_size.as_ref().map(ControlMessage::UdpGsoSegments));
    details.extend(source_v4.as_ref().map(ControlMessage::Ipv4PacketInfo));
    details.extend(source_v6.as_ref().map(ControlMessage::Ipv6PacketInfo));
    details.extend(class.as_ref().map(|class| match class {
        Class::V4(class) => ControlMessage::Ipv4Tos(class),
        Class::V6(class) => ControlMessage::Ipv6TClass(class),
    }));

    let mut flags = MsgFlags::MSG_NOSIGNAL;
    flags.set(MsgFlags::MSG_DONTWAIT, !may_wait);
    let data = [IoSlice::new(transmit.data)];
    let to = transmit.destination.map(SockaddrStorage::from);
    Ok(sendmsg(
        socket.as_raw_fd(),
        &data,
        &details,
        flags,
        to.as_ref(),
    )?)
}

fn source_v4(source: Ipv4Addr) -> libc::in_pktinfo {
    let s_addr = u32::from_ne_bytes(source.octets());
    libc::in_pktinfo {
        ipi_ifindex: 0,
        ipi_spec_dst: libc::in_addr { s_addr },
        ipi_addr: libc::in_addr { s_addr: 0 },
    }
}

fn source_v6(source: Ipv6Addr) -> libc::in6_pktinfo {
    let s6_addr = source.octets();
    libc::in6_pktinfo {
        ipi6_ifindex: 0,
        ipi6_addr: libc::in6_addr { s6_addr },
    }
}
