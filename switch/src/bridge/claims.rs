//! What the bridge holds at the switch for one stack.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Shutdown};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::{SockRef, Socket};
use usnet_channel::control::{Client, Rule};
use usnet_packet::protocol::TCP;
use usnet_packet::tcp::{FIN, RST, SYN};

use super::frames::{End, Heading};
use super::plain;

/// The source ports that are kept for a stack, which never says that it is done with one.
const MAX_SOURCE_PORTS: usize = 1024;
/// How long an open TCP connection may be silent before its port counts as unused.
const TCP_PATIENCE: Duration = Duration::from_secs(2 * 60 * 60);

/// A protocol and a local port.
type Port = (u8, Option<u16>);

struct Claim {
    rule: Rule,
    /// Proves further claims on the port. The switch holds the same socket.
    reservation: Option<Arc<Socket>>,
}

pub(super) struct Claims {
    control: Client,
    held: HashMap<Port, Vec<Claim>>,
    /// The rules that were claimed because the stack sent from their ports.
    source_ports: HashMap<Rule, Activity>,
}

impl Claims {
    pub(super) fn new(control: Client) -> Self {
        Self {
            control,
            held: HashMap::new(),
            source_ports: HashMap::new(),
        }
    }

    pub(super) fn rules(&self) -> impl Iterator<Item = Rule> {
        self.held.values().flatten().map(|claim| claim.rule)
    }

    pub(super) fn has(&self, rule: &Rule) -> bool {
        self.on_port_of(rule).any(|claim| claim.rule == *rule)
    }

    fn on_port_of(&self, rule: &Rule) -> impl Iterator<Item = &Claim> {
        let claims = self.held.get(&(rule.protocol, rule.port));
        claims.into_iter().flatten()
    }

    pub(super) fn add_address(&mut self, address: IpAddr) -> io::Result<()> {
        self.control.add_address(address).map_err(plain)
    }

    /// Claims `rule`. A listener takes the place of a source port.
    pub(super) fn claim(&mut self, rule: Rule) -> io::Result<()> {
        if self.has(&rule) {
            return Ok(());
        }
        let proof = self
            .on_port_of(&rule)
            .filter(|claim| claim.rule.address == rule.address)
            .find_map(|claim| claim.reservation.clone());
        if !rule.replies_only {
            let on_port = self.on_port_of(&rule).map(|claim| claim.rule);
            let replaced: Vec<Rule> = on_port.filter(|held| held.replies_only).collect();
            replaced.iter().try_for_each(|held| self.release(held))?;
        }
        let proofs = proof.as_ref().map(|socket| socket.as_fd());
        let granted = self.control.claim(&[rule], proofs.as_slice());
        let granted = granted.map_err(plain)?.pop().map(Socket::from);
        // No second claim joins a source port, and a stack may have many.
        let granted = granted.filter(|_| !rule.replies_only);
        if let Some(socket) = granted.as_ref().filter(|_| rule.protocol == TCP) {
            stop_listening(socket);
        }
        let reservation = granted.map(Arc::new).or(proof);
        let claims = self.held.entry((rule.protocol, rule.port)).or_default();
        claims.push(Claim { rule, reservation });
        Ok(())
    }

    pub(super) fn release(&mut self, rule: &Rule) -> io::Result<()> {
        self.control.release(&[*rule]).map_err(plain)?;
        self.source_ports.remove(rule);
        let port = (rule.protocol, rule.port);
        let mut claims = self.held.remove(&port).unwrap_or_default();
        claims.retain(|claim| claim.rule != *rule);
        if !claims.is_empty() {
            self.held.insert(port, claims);
        }
        Ok(())
    }

    /// Claims the port that a packet is about to leave from, unless the stack has it.
    pub(super) fn claim_source(&mut self, packet: Heading, now: Instant) -> io::Result<()> {
        let rule = source_rule(packet.protocol, packet.source);
        if let Some(activity) = self.source_ports.get_mut(&rule) {
            activity.note(packet, now);
            return Ok(());
        }
        let mut shared = self.control.network().addresses.iter();
        if self.covers(packet) || !shared.any(|net| net.addr() == packet.source.address) {
            return Ok(());
        }
        self.claim(rule)?;
        if self.source_ports.len() >= MAX_SOURCE_PORTS
            && let Some(stalest) = stalest(&self.source_ports)
        {
            self.release(&stalest)?;
        }
        self.source_ports.insert(rule, Activity::new(now));
        Ok(())
    }

    /// Notes a packet for the stack, which keeps a source port in use or ends its connection.
    pub(super) fn note_arrival(&mut self, packet: Heading, now: Instant) {
        let rule = source_rule(packet.protocol, packet.destination);
        if let Some(activity) = self.source_ports.get_mut(&rule) {
            activity.note(packet, now);
        }
    }

    fn covers(&self, packet: Heading) -> bool {
        let (local, remote) = (packet.source, packet.destination);
        let is_local = |address: IpAddr| {
            let is_same_family = address.is_ipv4() == local.address.is_ipv4();
            address == local.address || (address.is_unspecified() && is_same_family)
        };
        let ports = [local.port, None].map(|port| (packet.protocol, port));
        let mut claims = ports
            .iter()
            .filter_map(|port| self.held.get(port))
            .flatten();
        claims.any(|Claim { rule, .. }| {
            rule.address.is_none_or(is_local)
                && rule.remote.is_none_or(|net| net.contains(&remote.address))
                && (rule.remote_port.is_none() || rule.remote_port == remote.port)
        })
    }

    /// Reads the switch's news, and tells whether the connection still stands.
    pub(super) fn is_connected(&mut self) -> bool {
        self.control.take_change().is_ok()
    }

    /// Gives up everything. The switch frees the ports before it would refuse them to another.
    pub(super) fn hang_up(&mut self) {
        let _ = SockRef::from(&self.control).shutdown(Shutdown::Both);
        self.held.clear();
        self.source_ports.clear();
    }
}

/// The switch hands over a listener, but nothing here would accept the kernel's connections.
fn stop_listening(socket: &Socket) {
    let _ = socket.set_reuse_address(false);
    // It stays bound. This fails only for a socket that was not listening.
    let _ = socket.shutdown(Shutdown::Read);
}

fn source_rule(protocol: u8, local: End) -> Rule {
    let mut rule = Rule::protocol(protocol, Some(local.address));
    rule.port = local.port;
    rule.replies_only = true;
    rule
}

/// What is known of the traffic on a source port.
struct Activity {
    last: Instant,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// It is not TCP, or the handshake has not ended.
    Unconnected,
    Open,
    Closed,
}

impl Activity {
    fn new(now: Instant) -> Self {
        Self {
            last: now,
            phase: Phase::Unconnected,
        }
    }

    fn note(&mut self, packet: Heading, now: Instant) {
        self.last = now;
        self.phase = match (packet.tcp_flags, self.phase) {
            _ if packet.protocol != TCP => Phase::Unconnected,
            (flags, _) if flags.any(SYN) => Phase::Unconnected,
            (flags, _) if flags.any(FIN | RST) => Phase::Closed,
            (_, Phase::Closed) => Phase::Closed,
            _ => Phase::Open,
        };
    }
}

/// The source port that is least likely to be needed again.
fn stalest(source_ports: &HashMap<Rule, Activity>) -> Option<Rule> {
    let needed_until = |activity: &Activity| match activity.phase {
        Phase::Open => activity.last + TCP_PATIENCE,
        Phase::Unconnected | Phase::Closed => activity.last,
    };
    let stalest = source_ports.iter().min_by_key(|(_, it)| needed_until(it));
    stalest.map(|(rule, _)| *rule)
}

#[cfg(test)]
mod tests {
    use usnet_packet::tcp::{ACK, Flags};

    use super::*;

    #[test]
    fn an_open_connection_keeps_its_port_longer_than_a_later_one_that_has_ended() {
        let start = Instant::now();
        let source_port = |port, age: Duration, segments: &[u8]| {
            let end = End {
                address: [192, 0, 2, 1].into(),
                port: Some(port),
            };
            let mut activity = Activity::new(start);
            for &flags in segments {
                let packet = Heading {
                    protocol: TCP,
                    source: end,
                    destination: end,
                    tcp_flags: Flags(flags),
                };
                activity.note(packet, start + age);
            }
            (source_rule(TCP, end), activity)
        };
        let second = Duration::from_secs(1);
        let mut ports = HashMap::from([
            source_port(1, Duration::ZERO, &[SYN, ACK]),
            source_port(2, second, &[SYN, ACK, FIN | ACK, ACK]),
            source_port(3, 2 * second, &[SYN, ACK, RST]),
            source_port(4, 3 * second, &[SYN, SYN]),
            source_port(5, 2 * TCP_PATIENCE, &[SYN]),
        ]);
        let order = std::iter::from_fn(|| ports.remove_entry(&stalest(&ports)?)?.0.port);
        assert_eq!(order.collect::<Vec<_>>(), [2, 3, 4, 1, 5]);
    }
}
