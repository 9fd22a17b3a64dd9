//! TAP and macvtap devices, addresses, routes and link events.
//!
//! - [`Tap`] carries frames to and from the kernel, or through a macvtap to a kernel-driven card.
//! - [`Netlink`] reads and changes links, addresses and routes; a [`Watcher`] says when they changed.
//! - An [`Entry`] or a [`Definition`] is a piece of configuration, whole, to be stored and made again.
//! - [`tcp_and_udp_sockets`] tells what the kernel's own stack is waiting for, and
//!   [`tracked_connections`] what its containers are.
//! - [`peer_credentials`] and [`namespace_cookie`] tell whose a socket is.
//!
//! Everything acts on the network namespace that the calling thread was in when it was opened.

mod deprecated;
mod error;
mod macvtap;
mod netlink;
#[allow(unsafe_code)]
mod sys;
mod tap;
mod virtio;

#[allow(deprecated)]
pub use deprecated::kernel_sockets;
pub use error::{Error, Result};
pub use netlink::{
    Address, ConnectionWatcher, Definition, Entry, EntryKind, KernelSocket, Link, LinkDetails,
    Netlink, Route, RouteKind, SocketState, TrackedConnection, Watcher, calling_sockets,
    firewall_names, tcp_and_udp_sockets, tracked_connections,
};
pub use netlink::{
    IpsecAction, IpsecPolicy, IpsecWatcher, ipsec_blocks_by_default, ipsec_policies,
};
pub use netlink::{NeighbourEntry, Notice, Notices, RouteChoice, RouteKey, Selector};
pub use sys::{Credentials, disable_offloads, namespace_cookie, peer_credentials};
pub use tap::{Tap, TapOptions};
pub use virtio::Transport;

/// The index of the loopback interface, in every network namespace.
pub const LOOPBACK_INDEX: u32 = 1;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// Checks that Linux would give an interface exactly this name.
pub fn check_name(name: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_graphic() && !b"/:%".contains(&byte);
    if (1..libc::IFNAMSIZ).contains(&name.len())
        && name.bytes().all(allowed)
        && !matches!(name, "." | "..")
    {
        Ok(())
    } else {
        Err(Error::InvalidName(name.to_owned()))
    }
}
