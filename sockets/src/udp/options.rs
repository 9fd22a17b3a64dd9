//! The options that shape a socket's packets.
//!
//! The kernel's socket is told first, so that Linux judges each value and local peers see it too.

use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};

use super::UdpSocket;

/// What a socket's IP headers say, whether the engine or the kernel writes them.
#[derive(Default)]
pub(super) struct Marking {
    tos_v4: AtomicU8,
    tclass_v6: AtomicU8,
    dont_fragment: AtomicBool,
}

impl Marking {
    pub(super) fn traffic_class(&self, destination: IpAddr) -> u8 {
        match destination.to_canonical() {
            IpAddr::V4(_) => self.tos_v4.load(Relaxed),
            IpAddr::V6(_) => self.tclass_v6.load(Relaxed),
        }
    }

    pub(super) fn dont_fragment(&self) -> bool {
        self.dont_fragment.load(Relaxed)
    }
}

impl UdpSocket {
    /// Allows sending to broadcast addresses.
    pub fn set_broadcast(&self, broadcast: bool) -> io::Result<()> {
        self.0.own_kernel_socket()?.set_broadcast(broadcast)?;
        self.0.with_binding(|binding| binding.broadcast = broadcast);
        Ok(())
    }

    /// Whether it may send to broadcast addresses.
    pub fn broadcast(&self) -> io::Result<bool> {
        self.0.bound.kernel.broadcast()
    }

    /// Sets the time to live, or hop limit, of datagrams for one host.
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        self.0.own_kernel_socket()?.set_ttl_v4(ttl)?;
        let ttl = u8::try_from(self.ttl()?).unwrap_or(u8::MAX);
        self.0.with_binding(|binding| binding.ttl = Some(ttl));
        Ok(())
    }

    /// The time to live.
    pub fn ttl(&self) -> io::Result<u32> {
        self.0.bound.kernel.ttl_v4()
    }

    /// Sets the type of service, DSCP and ECN together, of datagrams for IPv4 addresses.
    pub fn set_tos_v4(&self, tos: u32) -> io::Result<()> {
        self.0.own_kernel_socket()?.set_tos_v4(tos)?;
        let [tos, ..] = self.tos_v4()?.to_le_bytes();
        self.0.marking.tos_v4.store(tos, Relaxed);
        Ok(())
    }

    /// The type of service of datagrams for IPv4 addresses.
    pub fn tos_v4(&self) -> io::Result<u32> {
        self.0.bound.kernel.tos_v4()
    }

    /// Sets the traffic class, DSCP and ECN together, of datagrams for IPv6 addresses.
    pub fn set_tclass_v6(&self, class: u32) -> io::Result<()> {
        self.0.own_kernel_socket()?.set_tclass_v6(class)?;
        let [class, ..] = self.tclass_v6()?.to_le_bytes();
        self.0.marking.tclass_v6.store(class, Relaxed);
        Ok(())
    }

    /// The traffic class of datagrams for IPv6 addresses.
    pub fn tclass_v6(&self) -> io::Result<u32> {
        self.0.bound.kernel.tclass_v6()
    }

    /// Keeps this host and routers from fragmenting the socket's datagrams, for a protocol that
    /// finds the path's MTU by itself. This is Linux's `IP_PMTUDISC_PROBE`: a datagram that is too
    /// long for the link fails with `EMSGSIZE`, and what ICMP has said of the path does not count.
    pub fn set_dont_fragment(&self, on: bool) -> io::Result<()> {
        let (v4, v6) = match on {
            true => (Ipv4PathMtuDiscovery::PROBE, Ipv6PathMtuDiscovery::PROBE),
            false => (Ipv4PathMtuDiscovery::WANT, Ipv6PathMtuDiscovery::WANT),
        };
        sockopt::set_ip_mtu_discover(self.0.own_kernel_socket()?, v4)?;
        if self.0.bound.local.is_ipv6() {
            sockopt::set_ipv6_mtu_discover(&self.0.bound.kernel, v6)?;
        }
        self.0.marking.dont_fragment.store(on, Relaxed);
        Ok(())
    }

    /// Whether the socket's datagrams are kept from being fragmented.
    pub fn dont_fragment(&self) -> io::Result<bool> {
        Ok(self.0.marking.dont_fragment())
    }

    /// Whether an IPv6 socket is closed to IPv4.
    pub fn only_v6(&self) -> io::Result<bool> {
        self.0.bound.kernel.only_v6()
    }
}
