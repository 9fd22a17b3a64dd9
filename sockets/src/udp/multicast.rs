//! Multicast groups and options.
//!
//! The switch is asked for a group's datagrams. The kernel's socket joins too, because only the
//! kernel tells the network's switches and routers who is listening.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rustix::io::Errno;
use socket2::InterfaceIndexOrAddress as Interface;

use super::{Socket, UdpSocket};
use crate::settings::Attachment;

impl UdpSocket {
    /// Joins an IPv4 group, on the interface that has the given address or, if that is unspecified,
    /// on the stack's first link.
    pub fn join_multicast_v4(&self, group: &Ipv4Addr, interface: &Ipv4Addr) -> io::Result<()> {
        (self.0).set_membership((*group).into(), Interface::Address(*interface), true)
    }

    /// Joins an IPv6 group, on the interface with the given index or, if that is 0, on the stack's first link.
    pub fn join_multicast_v6(&self, group: &Ipv6Addr, interface: u32) -> io::Result<()> {
        (self.0).set_membership((*group).into(), Interface::Index(interface), true)
    }

    /// Leaves an IPv4 group.
    pub fn leave_multicast_v4(&self, group: &Ipv4Addr, interface: &Ipv4Addr) -> io::Result<()> {
        (self.0).set_membership((*group).into(), Interface::Address(*interface), false)
    }

    /// Leaves an IPv6 group.
    pub fn leave_multicast_v6(&self, group: &Ipv6Addr, interface: u32) -> io::Result<()> {
        (self.0).set_membership((*group).into(), Interface::Index(interface), false)
    }

    /// Whether the stack's own members of an IPv4 group get what this socket sends to it.
    pub fn set_multicast_loop_v4(&self, on: bool) -> io::Result<()> {
        self.0.own_kernel_socket()?.set_multicast_loop_v4(on)?;
        self.0
            .with_binding(|binding| binding.multicast_loop_v4 = on);
        Ok(())
    }

    /// See [`set_multicast_loop_v4`](Self::set_multicast_loop_v4).
    pub fn multicast_loop_v4(&self) -> io::Result<bool> {
        self.0.bound.kernel.multicast_loop_v4()
    }

    /// Whether the stack's own members of an IPv6 group get what this socket sends to it.
    pub fn set_multicast_loop_v6(&self, on: bool) -> io::Result<()> {
        self.0.own_kernel_socket()?.set_multicast_loop_v6(on)?;
        self.0
            .with_binding(|binding| binding.multicast_loop_v6 = on);
        Ok(())
    }

    /// See [`set_multicast_loop_v6`](Self::set_multicast_loop_v6).
    pub fn multicast_loop_v6(&self) -> io::Result<bool> {
        self.0.bound.kernel.multicast_loop_v6()
    }

    /// Sets the time to live of datagrams for IPv4 groups, 1 at first.
    pub fn set_multicast_ttl_v4(&self, ttl: u32) -> io::Result<()> {
        self.0.own_kernel_socket()?.set_multicast_ttl_v4(ttl)?;
        let ttl = u8::try_from(self.multicast_ttl_v4()?).unwrap_or(u8::MAX);
        self.0
            .with_binding(|binding| binding.multicast_ttl_v4 = ttl);
        Ok(())
    }

    /// The time to live of datagrams for IPv4 groups.
    pub fn multicast_ttl_v4(&self) -> io::Result<u32> {
        self.0.bound.kernel.multicast_ttl_v4()
    }
}

impl Socket {
    fn set_membership(&self, group: IpAddr, interface: Interface, member: bool) -> io::Result<()> {
        let runtime = self.runtime();
        runtime.check_caller()?;
        let our_link = runtime.inspect(|engine| {
            let routes = engine.ip.routes();
            let link = match interface {
                Interface::Index(0) | Interface::Address(Ipv4Addr::UNSPECIFIED) => {
                    Some(routes.link(0))
                }
                Interface::Index(index) => routes.links.iter().find(|link| link.index == index),
                Interface::Address(ip) => routes
                    .has_address(ip.into())
                    .then(|| routes.link_towards(ip.into())),
            };
            link.map(|link| (link.number, link.index))
        });
        let Some((link, index)) = our_link.filter(|_| self.bound.on_link.is_some()) else {
            if self.bound.on_link.is_some() {
                self.watch.stack.allow_other_interface(group)?;
            }
            return self.tell_kernel(group, &interface, member);
        };
        let mut session = self.session()?;
        match (
            session
                .groups
                .iter()
                .any(|(joined, _)| *joined == (link, group)),
            member,
        ) {
            _ if !group.is_multicast() => return Err(Errno::INVAL.into()),
            (true, true) => return Err(Errno::ADDRINUSE.into()),
            (false, false) => return Err(Errno::ADDRNOTAVAIL.into()),
            _ => {}
        }
        let mut lease = None;
        if matches!(runtime.settings.attachment, Attachment::Daemon(_)) {
            if member {
                lease = runtime.join(link, group)?;
            }
            // The daemon does this for a container, which has none of the host's interfaces.
            if !runtime.is_in_container() {
                self.tell_kernel(group, &Interface::Index(index), member)?;
            }
        }
        session
            .groups
            .retain(|(joined, _)| *joined != (link, group));
        session
            .groups
            .extend(member.then_some(((link, group), lease)));
        let groups = session
            .groups
            .iter()
            .map(|((_, group), _)| *group)
            .collect();
        self.with_binding(|binding| binding.groups = groups);
        Ok(())
    }

    fn tell_kernel(&self, group: IpAddr, interface: &Interface, member: bool) -> io::Result<()> {
        let kernel = &self.bound.kernel;
        match (group, interface, member) {
            (IpAddr::V4(group), _, true) => kernel.join_multicast_v4_n(&group, interface),
            (IpAddr::V4(group), _, false) => kernel.leave_multicast_v4_n(&group, interface),
            (IpAddr::V6(group), &Interface::Index(at), true) => {
                kernel.join_multicast_v6(&group, at)
            }
            (IpAddr::V6(group), &Interface::Index(at), false) => {
                kernel.leave_multicast_v6(&group, at)
            }
            (IpAddr::V6(_), Interface::Address(_), _) => Err(Errno::INVAL.into()),
        }
    }
}
