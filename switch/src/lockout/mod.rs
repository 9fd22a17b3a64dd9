//! Which of the kernel's listening ports a takeover closes, and whether the caller needs one.

mod processes;

use std::collections::BTreeMap;
use std::net::IpAddr;

use usnet_packet::protocol::TCP;
use usnet_tapdev::{KernelSocket, Netlink, SocketState};

pub(crate) use self::processes::{Login, ssh_login};
use crate::config::{PortRule, protocol_name};

/// How many ports the warning names.
const MAX_NAMED: usize = 40;
/// The ports of DHCP's clients, whose answers are let in anyway.
const DHCP_CLIENTS: [u16; 2] = [68, 546];

/// Warns of the ports that will be closed on the interfaces `taken`, since they are not `exposed`.
pub(crate) fn warn(exposed: &[PortRule], taken: &[String]) -> usnet_tapdev::Result<()> {
    let mut netlink = Netlink::open()?;
    let mut others = netlink.links()?;
    // What is on `lo` may be routed to this host by the card.
    others.retain(|link| link.name != "lo" && !taken.contains(&link.name));
    let mut elsewhere = netlink.addresses()?;
    elsewhere.retain(|address| others.iter().any(|link| link.index == address.link));
    let is_affected =
        |ip: IpAddr| !ip.is_loopback() && elsewhere.iter().all(|it| it.net.addr() != ip);

    let mut closed = usnet_tapdev::tcp_and_udp_sockets()?;
    closed.retain(|socket| is_affected(socket.local.ip()) && is_closed(socket, exposed));
    if !closed.is_empty() {
        log::warn!(
            "the kernel listens on these ports, which the wire will find closed unless a usnet \
             service has them or --kernel-port lists them: {}",
            describe(&closed)
        );
    }
    let login = ssh_login().filter(|login| is_affected(login.server.ip()));
    if let Some(Login { client, server }) = login.filter(|login| !admits(exposed, login)) {
        let (peer, port) = (client.ip(), server.port());
        log::warn!(
            "*** YOU WILL BE LOCKED OUT: your own SSH login, from {peer}, uses port {port}, which \
             will be closed to it. This session may live on, but no new login will work. \
             Add --kernel-port tcp:{port} ***"
        );
    }
    Ok(())
}

fn is_closed(socket: &KernelSocket, exposed: &[PortRule]) -> bool {
    let (protocol, port) = (socket.protocol, socket.local.port());
    let listens = match socket.state {
        SocketState::Unconnected => protocol != TCP && !DHCP_CLIENTS.contains(&port),
        state => state == SocketState::Listening,
    };
    listens && !exposed.iter().any(|rule| rule.covers(protocol, Some(port)))
}

/// Whether another login from the same host would get in. It would come from another port.
fn admits(exposed: &[PortRule], login: &Login) -> bool {
    exposed.iter().any(|rule| {
        rule.covers(TCP, Some(login.server.port()))
            && rule.remote_port.is_none()
            && (rule.remote).is_none_or(|net| net.contains(&login.client.ip()))
    })
}

/// Such as `tcp:22 (sshd), udp:53`.
fn describe(sockets: &[KernelSocket]) -> String {
    let programs = processes::programs_by_socket();
    let mut ports = BTreeMap::new();
    for socket in sockets {
        let program = ports.entry((socket.protocol, socket.local.port()));
        let program = program.or_insert(None);
        *program = program.or(programs.get(&socket.inode));
    }
    let named = ports.iter().take(MAX_NAMED);
    let named = named.map(|(&(protocol, port), program)| {
        let program = program.map(|name| format!(" ({name})")).unwrap_or_default();
        format!("{}:{port}{program}", protocol_name(protocol))
    });
    let named = named.collect::<Vec<_>>().join(", ");
    match ports.len().saturating_sub(MAX_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
