//! The kernel's ports that are open now: those of the settings, as `open` and `close` have left them.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use usnet_matcher::Exposure;
use usnet_packet::protocol::TCP;

use super::keeper::whole_seconds;
use crate::config::PortRule;
use crate::daemon::rules;
use crate::firewall::OpenPort;

#[derive(Clone, Copy)]
struct Opening {
    rule: PortRule,
    until: Option<Instant>,
    uid: u32,
}

#[derive(Clone, Default)]
pub(super) struct KernelPorts {
    /// A reload replaces these, and leaves the openings.
    pub(super) configured: Vec<PortRule>,
    opened: Vec<Opening>,
    /// Whether TCP ranges stay closed while services come back after a restart. A range may have a
    /// port that a service has connected from, and the kernel would reset that service's peer.
    pub(super) holds_ranges_back: bool,
}

impl KernelPorts {
    pub(super) fn all(&self) -> impl Iterator<Item = PortRule> {
        let opened = self.opened.iter().map(|opening| opening.rule);
        let opened = opened.filter(|rule| !self.configured.contains(rule));
        self.configured.iter().copied().chain(opened)
    }

    /// What the matcher is to have.
    pub(super) fn exposures(&self) -> Vec<Exposure> {
        let rules = self.all().map(|mut rule| {
            let is_range = rule.ports.is_some_and(|ports| ports.first < ports.last);
            // It keeps its ports from services' listeners, and hears an address that nobody has.
            if self.holds_ranges_back && rule.protocol == TCP && is_range {
                rule.remote = Some(IpAddr::from(Ipv4Addr::UNSPECIFIED).into());
            }
            rule
        });
        rules::for_kernel(&Vec::from_iter(rules))
    }

    /// It replaces an earlier opening by the same rule.
    pub(super) fn open(&mut self, rule: PortRule, until: Option<Instant>, uid: u32) {
        self.opened.retain(|opening| opening.rule != rule);
        self.opened.push(Opening { rule, until, uid });
    }

    /// Takes the ports of `closed` out of every rule, or if it names a remote, out of those for that.
    pub(super) fn close(&mut self, closed: &PortRule) {
        let configured = self.configured.iter().flat_map(|rule| rest(rule, closed));
        self.configured = configured.collect();
        let opened = self.opened.iter().flat_map(|&opening| {
            let rest = rest(&opening.rule, closed).into_iter();
            rest.map(move |rule| Opening { rule, ..opening })
        });
        self.opened = opened.collect();
    }

    /// Ends the openings whose time is up, and returns their rules.
    pub(super) fn expire(&mut self, now: Instant) -> Vec<PortRule> {
        let is_over = |opening: &mut Opening| opening.until.is_some_and(|end| end <= now);
        Vec::from_iter(self.opened.extract_if(.., is_over).map(|it| it.rule))
    }

    pub(super) fn report(&self, now: Instant) -> Vec<OpenPort> {
        let left = |end: Instant| whole_seconds(end.saturating_duration_since(now));
        let report = self.opened.iter().map(|opening| OpenPort {
            port: opening.rule.to_string(),
            seconds_left: opening.until.map(left),
            uid: opening.uid,
        });
        report.collect()
    }
}

/// Whether closing `closed` takes anything out of `rule`.
pub(super) fn affects(closed: &PortRule, rule: &PortRule) -> bool {
    closed.overlap(rule).is_some()
        && closed.remote.is_none_or(|_| closed.remote == rule.remote)
        && (closed.remote_port).is_none_or(|_| closed.remote_port == rule.remote_port)
}

/// What is left of `rule` once `closed` is.
fn rest(rule: &PortRule, closed: &PortRule) -> Vec<PortRule> {
    if !affects(closed, rule) {
        return vec![*rule];
    }
    let ranges = rule.ports.zip(closed.ports).into_iter();
    let ranges = ranges.flat_map(|(open, closed)| open.without(closed));
    Vec::from_iter(ranges.map(|ports| PortRule {
        ports: Some(ports),
        ..*rule
    }))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn closing_cuts_ports_out_and_what_is_left_ends_on_time() {
        let (rule, now) = (|text: &str| text.parse().unwrap(), Instant::now());
        let all = |ports: &KernelPorts| Vec::from_iter(ports.all().map(|it| it.to_string()));
        let mut ports = KernelPorts {
            configured: vec![rule("tcp:1-65535"), rule("gre")],
            ..KernelPorts::default()
        };
        let end = now + Duration::from_secs(9);
        ports.open(rule("udp:10-20:192.0.2.0/24"), Some(now), 0);
        ports.open(rule("udp:10-20:192.0.2.0/24"), Some(end), 0);
        for closed in ["tcp:1", "tcp:65535", "tcp:22:192.0.2.1", "udp:15", "gre"] {
            ports.close(&rule(closed));
        }
        let left = [
            "tcp:2-65534",
            "udp:10-14:192.0.2.0/24",
            "udp:16-20:192.0.2.0/24",
        ];
        assert!(ports.expire(now).is_empty() && all(&ports) == left);
        assert!(ports.expire(end).len() == 2 && all(&ports) == left[..1]);
    }
}
