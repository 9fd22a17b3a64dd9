//! Links, addresses, routes and sockets, by blocking netlink requests.

mod address;
mod conntrack;
mod definition;
mod entry;
mod ipsec;
mod link;
mod lookup;
mod notices;
mod raw;
mod route;
mod sockets;
mod watcher;

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader,
    NetlinkMessage, NetlinkPayload, NetlinkSerializable,
};
use netlink_packet_route::AddressFamily;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use rustix::net::RecvFlags;

pub use self::address::Address;
pub use self::conntrack::{ConnectionWatcher, TrackedConnection, tracked_connections};
pub use self::definition::{Definition, LinkDetails, firewall_names};
pub use self::entry::{Entry, EntryKind};
pub use self::ipsec::{
    IpsecAction, IpsecPolicy, IpsecWatcher, ipsec_blocks_by_default, ipsec_policies,
};
pub use self::link::Link;
pub use self::lookup::{NeighbourEntry, RouteChoice, RouteKey};
pub use self::notices::{Notice, Notices, Selector};
pub use self::route::{Route, RouteKind};
pub use self::sockets::{KernelSocket, SocketState, calling_sockets, tcp_and_udp_sockets};
pub use self::watcher::Watcher;
use crate::Result;
use crate::error::Context;

/// Linux puts at most 32 KiB in one datagram, unless a single message is longer.
const DATAGRAM_LEN: usize = 64 * 1024;
/// How often a listing is tried while the kernel's tables keep changing under it.
const DUMP_ATTEMPTS: usize = 8;

/// A connection to the kernel's network configuration.
#[derive(Debug)]
pub struct Netlink {
    socket: Socket,
    sequence: u32,
}

impl Netlink {
    /// Connects to the calling thread's network namespace, and stays with it.
    pub fn open() -> Result<Self> {
        Ok(Self {
            socket: open_socket(NETLINK_ROUTE)?,
            sequence: 0,
        })
    }

    fn request<M: Message>(&mut self, message: M, flags: u16) -> io::Result<Vec<M>> {
        self.collect(message, NLM_F_ACK | flags)
    }

    /// Makes a change, counting it as made if the kernel answers `already`.
    fn ensure<M: Message>(&mut self, message: M, flags: u16, already: i32) -> io::Result<()> {
        match self.request(message, flags) {
            Err(error) if error.raw_os_error() != Some(already) => Err(error),
            _ => Ok(()),
        }
    }

    fn dump<M: Message>(&mut self, message: &M) -> io::Result<Vec<M>> {
        self.fold_dump(message, Vec::push)
    }

    /// Has `add` put each message of a listing in the result, so that they need not all be held.
    fn fold_dump<M: Message, T: Default>(
        &mut self,
        message: &M,
        add: impl Fn(&mut T, M),
    ) -> io::Result<T> {
        let mut attempt = || {
            self.sequence = self.sequence.wrapping_add(1);
            let mut result = T::default();
            let visit = |reply| add(&mut result, reply);
            exchange(
                &self.socket,
                self.sequence,
                message.clone(),
                NLM_F_DUMP,
                visit,
            )
            .map(|()| result)
        };
        for _ in 1..DUMP_ATTEMPTS {
            match attempt() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
        attempt()
    }

    fn collect<M: Message>(&mut self, message: M, flags: u16) -> io::Result<Vec<M>> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut replies = Vec::new();
        exchange(&self.socket, self.sequence, message, flags, |reply| {
            replies.push(reply)
        })?;
        Ok(replies)
    }
}

/// What can be sent to the kernel, and read from it.
trait Message: NetlinkSerializable + NetlinkDeserializable + Clone {}

impl<M: NetlinkSerializable + NetlinkDeserializable + Clone> Message for M {}

/// Sends one request and shows `visit` each reply. Fails with `Interrupted` if they are a listing
/// under which the kernel's tables changed.
fn exchange<M: Message>(
    socket: &Socket,
    sequence: u32,
    message: M,
    flags: u16,
    mut visit: impl FnMut(M),
) -> io::Result<()> {
    let payload = NetlinkPayload::InnerMessage(message);
    let mut request = NetlinkMessage::new(NetlinkHeader::default(), payload);
    request.header.flags = NLM_F_REQUEST | flags;
    request.header.sequence_number = sequence;
    request.finalize();
    let mut buffer = vec![0; DATAGRAM_LEN];
    request.serialize(&mut buffer[..request.buffer_len()]);
    socket.send(&buffer[..request.buffer_len()], 0)?;

    let mut interrupted = false;
    loop {
        let (len, _) = rustix::io::retry_on_intr(|| {
            rustix::net::recv(socket, &mut buffer[..], RecvFlags::empty())
        })?;
        for bytes in split(&buffer[..len]) {
            // One interface of a kind that the parser does not know must not hide the others.
            let Ok(reply) = NetlinkMessage::deserialize(bytes) else {
                continue;
            };
            if reply.header.sequence_number != sequence {
                continue;
            }
            interrupted |= reply.header.flags & NLM_F_DUMP_INTR != 0;
            let code = match reply.payload {
                NetlinkPayload::InnerMessage(message) => {
                    visit(message);
                    continue;
                }
                NetlinkPayload::Error(error) => error.raw_code(),
                NetlinkPayload::Done(done) => done.code,
                _ => continue,
            };
            return match code {
                0 if interrupted => Err(io::ErrorKind::Interrupted.into()),
                0 => Ok(()),
                _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
            };
        }
    }
}

/// The messages in a datagram, each of which starts with its length.
fn split(mut datagram: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = u32::from_ne_bytes(*datagram.first_chunk()?) as usize;
        let message = datagram.get(..len).filter(|_| len > 0)?;
        datagram = datagram.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

fn open_socket(protocol: isize) -> Result<Socket> {
    let open = || -> io::Result<Socket> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        Ok(socket)
    };
    open().doing("open a netlink socket")
}

/// Has `socket` hear the notices of these multicast `groups`.
fn subscribe(socket: &Socket, groups: &[u32]) -> io::Result<()> {
    (groups.iter()).try_for_each(|&group| socket.add_membership(group))
}

fn family(ip: IpAddr) -> AddressFamily {
    match ip {
        IpAddr::V4(_) => AddressFamily::Inet,
        IpAddr::V6(_) => AddressFamily::Inet6,
    }
}
