//! The rules of the control protocol and of the settings, in the matcher's terms.

use std::net::IpAddr;

use usnet_channel::control::Rule;
use usnet_matcher::{ClosedPorts, Exposure, Local, Quotas, Role, Shard};

use crate::config::{Closed, Filter, PortRule, Quota};

pub(super) fn for_matcher(rule: &Rule) -> usnet_matcher::Rule {
    let local = match rule.address {
        None => Local::Shared,
        Some(IpAddr::V4(address)) if address.is_unspecified() => Local::SharedV4,
        Some(IpAddr::V6(address)) if address.is_unspecified() => Local::SharedV6,
        Some(address) => Local::Address(address),
    };
    usnet_matcher::Rule {
        protocol: rule.protocol,
        local,
        port: rule.port,
        remote: rule.remote,
        remote_port: rule.remote_port,
        role: if rule.replies_only {
            Role::RepliesOnly
        } else {
            Role::Listener
        },
        shard: rule.shard.map(|shard| Shard {
            index: shard.index,
            count: shard.count,
        }),
    }
}

/// Configured ports, on every shared address.
pub(super) fn for_kernel(ports: &[PortRule]) -> Vec<Exposure> {
    let expose = |given: &PortRule| {
        let mut rule = Rule::protocol(given.protocol, None);
        rule.port = given.ports.map(|ports| ports.first);
        rule.remote = given.remote;
        rule.remote_port = given.remote_port;
        Exposure::new(for_matcher(&rule), given.ports.map(|ports| ports.last))
    };
    ports.iter().map(expose).collect()
}

pub(super) fn filters(filters: &[Filter]) -> Vec<usnet_matcher::Filter> {
    let convert = |given: &Filter| {
        let mut filter = usnet_matcher::Filter::default();
        filter.ports = Vec::from_iter(given.ports.iter().map(|it| (it.protocol, it.ports.all())));
        filter.allow = (given.allow.as_ref()).map(|nets| nets.iter().copied().collect());
        filter.deny = given.deny.iter().copied().collect();
        filter.new_per_second = given.new_per_second;
        filter
    };
    filters.iter().map(convert).collect()
}

pub(super) fn closed_ports(closed: Closed) -> ClosedPorts {
    match closed {
        Closed::Reject => ClosedPorts::Reject,
        Closed::Drop => ClosedPorts::Drop,
    }
}

pub(super) fn quotas(quota: Quota) -> Quotas {
    Quotas {
        stacks_per_user: quota.channels,
        rules_per_user: quota.claims,
        flows_per_user: quota.flows,
        ..Quotas::default()
    }
}
