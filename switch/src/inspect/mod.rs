//! The commands that look into a running daemon.

mod capture;
mod connections;
mod frames;
mod links;
pub(crate) mod metrics;
mod recording;
pub(crate) mod report;
mod route;
mod status;
mod tables;
mod top;

use std::io::{self, BufReader, BufWriter, Write};
use std::num::NonZeroU64;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;
use usnet_channel::control::{self, Client};

use self::report::Query;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Control(#[from] control::Error),
    #[error("usnetd's answer broke off or is of another version ({0}); see its log")]
    Answer(#[from] serde_json::Error),
    #[error("the capture broke off ({0}); see usnetd's log")]
    Capture(#[from] pcap_file::pcapng::PcapNgReadError),
    #[error("usnetd stopped during the capture; see its log")]
    CaptureCutShort,
    #[error("cannot create {}: {cause}", path.display())]
    Create { path: PathBuf, cause: io::Error },
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
}

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Show the card, its link and counters, each service with its ports, and drops by reason
    Status(Format),
    /// List the TCP connections of services and the shield, with their queues, round trips and windows
    Connections(connections::Options),
    /// List rules and flows with their owners
    Flows(Format),
    /// Show where a service's packet to an address would go, and why
    Route(route::Arguments),
    /// Show live rates per port and service
    Top {
        /// Stop after this many screens
        #[arg(short = 'n', long)]
        iterations: Option<NonZeroU64>,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Show frames with the verdict on each, or record them as pcapng
    Capture(capture::Options),
    /// Print the counters in Prometheus's text format
    Metrics(Daemon),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Format {
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: Daemon,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Daemon {
    /// The daemon's control socket [default: $USNET_SOCKET, or /run/usnetd/control]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

impl Daemon {
    pub(crate) fn connect(&self) -> Result<Client, Error> {
        let path = self.socket.clone().unwrap_or_else(control::socket_path);
        Ok(Client::connect(&path)?)
    }

    fn open(&self, query: &Query) -> Result<UnixStream, Error> {
        open(&mut self.connect()?, query)
    }

    pub(crate) fn ask<T: DeserializeOwned>(&self, query: &Query) -> Result<T, Error> {
        Ok(serde_json::from_reader(BufReader::new(self.open(query)?))?)
    }
}

/// The stream on which the answer to `query` comes.
pub(crate) fn open(client: &mut Client, query: &Query) -> Result<UnixStream, Error> {
    let stream = client.call(query, &[])?.pop();
    Ok(stream
        .ok_or(control::Error::Protocol("no stream came".into()))?
        .into())
}

pub(crate) fn run(command: Command) -> Result<(), Error> {
    to_stdout(|out| execute(command, out))
}

pub(crate) fn to_stdout(
    write: impl FnOnce(&mut BufWriter<io::Stdout>) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut out = BufWriter::new(io::stdout());
    match write(&mut out).and_then(|()| Ok(out.flush()?)) {
        // The reader has seen enough, as `head` has.
        Err(Error::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

fn execute<W: Write>(command: Command, out: &mut W) -> Result<(), Error> {
    match command {
        Command::Status(format) => print(&format, &Query::Status, status::write, out)?,
        Command::Flows(format) => print(&format, &Query::Flows, tables::flows, out)?,
        Command::Route(packet) => print(&packet.format, &packet.query(), route::describe, out)?,
        Command::Top { iterations, daemon } => {
            top::run(|| daemon.ask(&Query::Status), iterations, out)?
        }
        Command::Metrics(daemon) => {
            let status = daemon.ask(&Query::Status)?;
            metrics::write(&status, out)?;
            if status.metrics.is_none() {
                metrics::write_deprecated(&status, out)?;
            }
        }
        Command::Connections(options) => connections::run(options, out)?,
        Command::Capture(options) => capture::run(options, out)?,
    }
    Ok(())
}

fn print<T: Serialize + DeserializeOwned, W: Write>(
    format: &Format,
    query: &Query,
    as_tables: fn(&T, &mut W) -> io::Result<()>,
    out: &mut W,
) -> Result<(), Error> {
    let report = format.daemon.ask(query)?;
    if !format.json {
        return Ok(as_tables(&report, out)?);
    }
    serde_json::to_writer_pretty(&mut *out, &report).map_err(io::Error::from)?;
    Ok(writeln!(out)?)
}
