//! `usnetd connections`: its flags, and the list as a table or as JSON.

use std::io::{self, Write};

use super::report::{Connection, LISTEN, Query, Selection, label};
use super::tables::Table;
use super::{Error, Format};
use crate::config::Prefix;
use crate::worker::Ports;

const STATES: [&str; 9] = [
    LISTEN,
    "syn-sent",
    "syn-received",
    "established",
    "fin-wait-1",
    "fin-wait-2",
    "close-wait",
    "closing",
    "last-ack",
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
    #[arg(long, value_parser = STATES, ignore_case = true, value_delimiter = ',')]
    state: Vec<String>,
    /// List the listeners instead
    #[arg(short, long, conflicts_with_all = ["state", "all"])]
    listening: bool,
    /// List the listeners too
    #[arg(short, long, conflicts_with = "state")]
    all: bool,
    #[command(flatten)]
    format: Format,
}

pub(super) fn run(options: Options, out: &mut impl Write) -> Result<(), Error> {
    let states = match (options.listening, options.all) {
        (true, _) => vec![LISTEN.into()],
        (_, true) => STATES.map(String::from).into(),
        _ => options.state.iter().map(|it| it.to_lowercase()).collect(),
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
            &measured(it.receive_queue),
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
