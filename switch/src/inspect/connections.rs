//! `usnetd connections`: its flags, and the list as a table or as JSON.

use std::io::{self, Write};

use clap::ArgAction;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use super::report::{Connection, LISTEN, Query, Selection, label};
use super::tables::Table;
use super::{Error, Format};
use crate::config::Prefix;
use crate::worker::Ports;

/// Each state, and what else `ss` and `netstat` call it.
const STATES: [(&str, &[&str]); 9] = [
    (LISTEN, &["listening"]),
    ("syn-sent", &["syn_sent"]),
    ("syn-received", &["syn-recv", "syn_recv"]),
    ("established", &["estab"]),
    ("fin-wait-1", &["fin_wait1"]),
    ("fin-wait-2", &["fin_wait2"]),
    ("close-wait", &["close_wait"]),
    ("closing", &[]),
    ("last-ack", &["last_ack"]),
];
/// A longer list is aligned part by part, since its text takes many times the memory.
const ALIGNED_ROWS: usize = 10_000;

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// Only those with this local or remote port, such as 443, https or 8000-8099; repeatable
    #[arg(long, value_delimiter = ',')]
    port: Vec<Ports>,
    /// Only those with a peer at this address or in this network; repeatable
    #[arg(long, value_name = "CIDR", value_delimiter = ',', alias = "host")]
    peer: Vec<Prefix>,
    /// Only those of the process with this name or id; repeatable
    #[arg(long, value_name = "NAME|PID", aliases = ["service", "pid"])]
    process: Vec<String>,
    /// Only those in this state; repeatable
    #[arg(long, value_parser = state_parser(), ignore_case = true, value_delimiter = ',')]
    state: Vec<String>,
    /// List the listeners instead
    #[arg(short, long, conflicts_with_all = ["state", "all"])]
    listening: bool,
    /// List the listeners too
    #[arg(short, long, conflicts_with = "state")]
    all: bool,
    /// Flags of `ss` for what is always so
    #[arg(short = 't', short_aliases = ['n', 'p', 'i'], action = ArgAction::Count, hide = true)]
    _implied: u8,
    #[command(flatten)]
    format: Format,
}

fn state_parser() -> impl TypedValueParser<Value = String> {
    let values = STATES.map(|(name, aliases)| PossibleValue::new(name).aliases(aliases));
    PossibleValuesParser::new(values).map(|text| {
        let text = text.to_lowercase();
        let aliased = STATES.iter().find(|(_, aliases)| aliases.contains(&&*text));
        aliased.map_or(text, |&(name, _)| name.into())
    })
}

pub(super) fn run(options: Options, out: &mut impl Write) -> Result<(), Error> {
    let states = match (options.listening, options.all) {
        (true, _) => vec![LISTEN.into()],
        (_, true) => STATES.map(|(name, _)| name.into()).into(),
        _ => options.state,
    };
    let selection = Selection {
        ports: options.port,
        peers: options.peer.iter().map(|peer| peer.0).collect(),
        processes: options.process,
        states,
    };
    let as_table = |list: &Vec<Connection>, out: &mut _| table(list, out);
    super::print(
        &options.format,
        &Query::Connections(selection),
        as_table,
        out,
    )
}

fn table(connections: &[Connection], out: &mut impl Write) -> io::Result<()> {
    let mut table = Table::new(&[
        "STATE", ">RECV-Q", ">SEND-Q", "LOCAL", "REMOTE", ">RTT/ms", ">SND-WND", ">RCV-WND",
        ">CWND", ">RETRANS", "PROCESS", ">PID",
    ]);
    for (index, it) in connections.iter().enumerate() {
        if index % ALIGNED_ROWS == ALIGNED_ROWS - 1 {
            table.write(out)?;
        }
        let measured = |value: u32| match it.state == LISTEN {
            true => "-".into(),
            false => value.to_string(),
        };
        table.push(&[
            &it.state,
            &it.receive_queue,
            &measured(it.send_queue),
            &it.local,
            &it.remote,
            &it.rtt_ms.map_or("-".into(), |rtt| format!("{rtt:.3}")),
            &measured(it.send_window),
            &measured(it.receive_window),
            &measured(it.congestion_window),
            &measured(it.retransmissions),
            &label(&it.process, it.service),
            &it.pid.map_or("-".into(), |pid| pid.to_string()),
        ]);
    }
    table.write(out)
}
