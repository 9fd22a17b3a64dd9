//! Which of the kernel's listening ports a takeover closes, and whether the caller needs one.

mod processes;

use std::collections::BTreeMap;
use std::net::IpAddr;

use usnet_matcher::PrefixSet;
use usnet_packet::protocol::TCP;
use usnet_tapdev::{KernelSocket, Netlink, SocketState};

pub(crate) use self::processes::{Login, ssh_login};
use crate::config::{PortRule, Settings, protocol_name};

/// How many ports the warning names.
const MAX_NAMED: usize = 40;
/// The ports of DHCP's clients, whose answers are let in anyway.
const DHCP_CLIENTS: [u16; 2] = [68, 546];

/// Warns of the ports that will be closed on the interfaces `taken`, and loudly if the caller could
/// not log in again.
pub(crate) fn warn(
    settings: &Settings,
    banned: &PrefixSet,
    taken: &[String],
) -> usnet_tapdev::Result<()> {
    let exposed = &settings.kernel_ports;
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
    if let Some(login) = ssh_login().filter(|login| is_affected(login.server.ip())) {
        for obstacle in obstacles(&login, settings, banned) {
            let peer = login.client.ip();
            log::warn!(
                "*** YOU WILL BE LOCKED OUT: your own SSH login, from {peer}, {obstacle} ***"
            );
        }
    }
    Ok(())
}

/// What would keep out another `login`, each with its remedy.
fn obstacles(login: &Login, settings: &Settings, banned: &PrefixSet) -> Vec<String> {
    let (peer, port) = (login.client.ip(), login.server.port());
    let mut obstacles = Vec::new();
    if !settings
        .kernel_ports
        .iter()
        .any(|rule| login.enters_by(rule))
    {
        obstacles.push(format!(
            "uses port {port}, which will be closed to it. This session may live on, but no new \
             login will work. Add --kernel-port tcp:{port}"
        ));
    }
    let filters = settings.filters.iter();
    let filters = filters.filter(|filter| filter.keeps_out(peer, TCP, port));
    obstacles.extend(
        filters.map(|filter| {
            format!("is kept out by the [[filter]] on {filter}. Let that admit {peer}")
        }),
    );
    if banned.contains(peer) {
        obstacles.push(format!("is banned. Run `usnetd unban {peer}`"));
    }
    obstacles
}

fn is_closed(socket: &KernelSocket, exposed: &[PortRule]) -> bool {
    let (protocol, port) = (socket.protocol, socket.local.port());
    let listens = match socket.state {
        SocketState::Unconnected => protocol != TCP && !DHCP_CLIENTS.contains(&port),
        state => state == SocketState::Listening,
    };
    listens && !exposed.iter().any(|rule| rule.covers(protocol, Some(port)))
}

impl Login {
    /// Whether `rule` takes in another login from the same host, which would come from another port.
    pub(crate) fn enters_by(&self, rule: &PortRule) -> bool {
        rule.covers(TCP, Some(self.server.port()))
            && rule.remote_port.is_none()
            && (rule.remote).is_none_or(|net| net.contains(&self.client.ip()))
    }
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
