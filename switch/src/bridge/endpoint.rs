//! Static endpoints: stacks that only send and receive frames, and whose ports the settings fix.

use std::io;

use rustix::net::SocketAddrUnix;
use socket2::Socket;
use usnet_channel::control::Rule;
use usnet_packet::protocol::{TCP, UDP};
use usnet_tapdev::Credentials;

use super::Switch;
use super::stack::{Kind, Stack};
use crate::config::{Endpoint, PortRange};

/// Attaches `endpoint` on its bound `socket`, with the rights of the `operator` who configured it.
pub(super) fn attach(
    endpoint: &Endpoint,
    socket: Socket,
    operator: Credentials,
    switch: &Switch,
) -> io::Result<()> {
    let peer = endpoint.peer.as_ref().map(SocketAddrUnix::new);
    let peer = peer.transpose()?;
    let name = endpoint.path.display().to_string();
    let control = switch.connect(operator, Some(name.clone()))?;
    let stack = Stack::attach(name, control, socket, Kind::Endpoint { peer }, switch)?;
    if let Some(address) = endpoint.address {
        stack.with_claims(|claims| claims.add_address(address))?;
    }
    for rule in rules(endpoint) {
        stack.with_claims(|claims| claims.claim(rule))?;
    }
    stack.spawn()
}

fn rules(endpoint: &Endpoint) -> Vec<Rule> {
    let whole = |protocol| Rule::protocol(protocol, endpoint.address);
    if endpoint.ports.is_empty() {
        return vec![whole(TCP), whole(UDP)];
    }
    let rules = endpoint.ports.iter().flat_map(|given| {
        let mut rule = whole(given.protocol);
        rule.remote = given.remote;
        rule.remote_port = given.remote_port;
        let Some(ports) = given.ports.map(PortRange::all) else {
            return vec![rule];
        };
        Vec::from_iter(ports.map(|port| {
            rule.port = Some(port);
            rule
        }))
    });
    rules.collect()
}
