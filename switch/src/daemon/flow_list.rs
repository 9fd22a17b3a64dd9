//! The answer to `usnetd flows`.

use std::collections::HashMap;
use std::io::{self, Write};

use usnet_matcher::{FLOW_PARTS, FlowInfo, Local, Role, RuleInfo};

use super::queries::Names;
use crate::config::protocol_name;
use crate::inspect::report;
use crate::worker::Handle;

/// Writes a [`report::Flows`], holding only a small part of the flows at a time.
pub(super) fn write(workers: &[Handle], names: &Names, out: &mut dyn Write) -> io::Result<()> {
    let mut rules = HashMap::new();
    let lists = workers
        .iter()
        .filter_map(|worker| worker.call(|worker| worker.matcher().rules().collect::<Vec<_>>()));
    for info in lists.flatten() {
        let add = |sum: &mut RuleInfo| sum.packets += info.packets;
        rules
            .entry((info.stack, info.rule, info.last_port))
            .and_modify(add)
            .or_insert(info);
    }
    let mut rules: Vec<_> = rules.into_values().collect();
    rules.sort_by_key(|info| (info.stack, info.rule.port, info.rule.protocol));
    let rules: Vec<_> = rules
        .iter()
        .map(|info| describe_rule(info, names))
        .collect();
    write!(
        out,
        r#"{{"rules":{},"flows":["#,
        serde_json::to_string(&rules)?
    )?;

    // Every worker has all flows.
    let parts = (0..FLOW_PARTS).zip(workers.iter().cycle());
    let flows = parts.filter_map(|(part, worker)| {
        worker.call(move |worker| {
            let now = worker.now();
            worker.matcher().flows_in(part, now).collect::<Vec<_>>()
        })
    });
    for (index, flow) in flows.flatten().enumerate() {
        out.write_all(if index == 0 { b"" } else { b"," })?;
        serde_json::to_writer(&mut *out, &describe_flow(&flow, names))?;
    }
    out.write_all(b"]}")
}

fn describe_rule(info: &RuleInfo, names: &Names) -> report::Rule {
    let rule = info.rule;
    let with_port = |address: String, port: Option<u16>| match port {
        Some(port) if address.contains(':') => format!("[{address}]:{port}"),
        Some(port) => format!("{address}:{port}"),
        None => address,
    };
    let local = match rule.local {
        Local::Shared => "*".into(),
        Local::SharedV4 => "0.0.0.0".into(),
        Local::SharedV6 => "::".into(),
        Local::Address(address) => address.to_string(),
    };
    let accepts = match (rule.role, rule.shard) {
        (Role::RepliesOnly, _) => "replies".into(),
        (_, Some(shard)) => format!("share {} of {}", u32::from(shard.index) + 1, shard.count),
        (_, None) => "all".into(),
    };
    report::Rule {
        owner: names.of(info.stack),
        protocol: protocol_name(rule.protocol),
        local: match info.last_port {
            Some(last) => format!("{}-{last}", with_port(local, rule.port)),
            None => with_port(local, rule.port),
        },
        remote: with_port(
            rule.remote.map_or("*".into(), |net| net.to_string()),
            rule.remote_port,
        ),
        accepts,
        packets: info.packets,
        flows: info.flows,
    }
}

fn describe_flow(flow: &FlowInfo, names: &Names) -> report::Flow {
    report::Flow {
        owner: names.of(flow.stack),
        protocol: protocol_name(flow.connection.protocol),
        local: flow.connection.local,
        remote: flow.connection.remote,
        state: flow.state.name().into(),
        idle_seconds: flow.idle.as_secs(),
    }
}
