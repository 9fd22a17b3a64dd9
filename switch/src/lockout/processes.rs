//! What `/proc` tells of the login that started this process, and of who has which socket.

use std::collections::HashMap;
use std::fs;
use std::net::{IpAddr, SocketAddr};

use usnet_packet::protocol::TCP;
use usnet_tapdev::SocketState;

/// How far up the tree of processes a login is looked for.
const MAX_ANCESTORS: usize = 64;

/// The two ends of an SSH connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Login {
    pub(crate) client: SocketAddr,
    pub(crate) server: SocketAddr,
}

/// The SSH login from which this process was started, if there is one.
///
/// `sudo` and `su` clear the variable that tells of it, so the process's ancestors are asked too.
pub(crate) fn ssh_login() -> Option<Login> {
    let ancestors = std::iter::successors(Some(std::process::id()), |&pid| parent(pid));
    let ancestors = Vec::from_iter(ancestors.take(MAX_ANCESTORS));
    let told = ancestors.iter().find_map(|pid| {
        let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
        let mut variables = environment.split(|&byte| byte == 0);
        let value = variables.find_map(|it| it.strip_prefix(b"SSH_CONNECTION="))?;
        Login::parse(str::from_utf8(value).ok()?)
    });
    told.or_else(|| Login::served_by(&ancestors))
}

impl Login {
    /// Reads the client's address and port, and then the server's.
    fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_whitespace();
        let mut end = || {
            // A link-local address has its interface after a percent sign.
            let ip: IpAddr = words.next()?.split('%').next()?.parse().ok()?;
            Some((ip.to_canonical(), words.next()?.parse().ok()?).into())
        };
        Some(Self {
            client: end()?,
            server: end()?,
        })
    }

    /// The connection of the nearest SSH server among `processes`.
    fn served_by(processes: &[u32]) -> Option<Self> {
        let is_server = |name: String| name.starts_with("sshd") || name.starts_with("dropbear");
        let mut servers = processes
            .iter()
            .filter(|&&pid| program(pid).is_some_and(is_server));
        let inodes = Vec::from_iter(sockets(*servers.next()?));
        let mut connections = usnet_tapdev::tcp_and_udp_sockets().ok()?;
        let listeners = connections
            .iter()
            .filter(|it| it.state == SocketState::Listening);
        let ports = Vec::from_iter(listeners.map(|listener| listener.local.port()));
        // It may also have connections that it forwards.
        connections.retain(|it| it.protocol == TCP && ports.contains(&it.local.port()));
        let mut connections = connections.iter().filter(|it| inodes.contains(&it.inode));
        connections.find_map(|it| {
            Some(Self {
                client: it.remote?,
                server: it.local,
            })
        })
    }
}

/// The name of a program that has each socket, by its inode, as far as this user may know.
pub(super) fn programs_by_socket() -> HashMap<u64, String> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let programs = pids.filter_map(|pid| Some((pid, program(pid)?)));
    let owned = programs.flat_map(|(pid, name)| sockets(pid).map(move |it| (it, name.clone())));
    owned.collect()
}

fn parent(pid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
    parent.trim().parse().ok().filter(|&parent| parent != 0)
}

fn program(pid: u32) -> Option<String> {
    let name = fs::read_to_string(format!("/proc/{pid}/comm")).ok()?;
    Some(name.trim_end().to_owned())
}

/// The inodes of a process's sockets. A server with very many has its listeners among the first.
fn sockets(pid: u32) -> impl Iterator<Item = u64> {
    const MAX_DESCRIPTORS: usize = 256;
    let entries = fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten();
    entries.flatten().take(MAX_DESCRIPTORS).filter_map(|entry| {
        let target = fs::read_link(entry.path()).ok()?;
        let inode = target.to_str()?.strip_prefix("socket:[")?;
        inode.strip_suffix(']')?.parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_read_in_either_family() {
        for (text, client, server) in [
            ("192.0.2.2 5 192.0.2.1 22", "192.0.2.2:5", "192.0.2.1:22"),
            (
                "fe80::2%eth0 5 fe80::1%eth0 2",
                "[fe80::2]:5",
                "[fe80::1]:2",
            ),
            ("::ffff:192.0.2.2 5 ::1 22", "192.0.2.2:5", "[::1]:22"),
        ] {
            let [client, server] = [client, server].map(|end| end.parse().unwrap());
            assert_eq!(Login::parse(text), Some(Login { client, server }));
        }
        assert_eq!(Login::parse("UNKNOWN 65535 UNKNOWN 65535"), None);
    }
}
