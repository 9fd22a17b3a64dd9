//! `usnetd capture`: its flags, and the stream from the daemon.

use std::fs::File;
use std::io::{self, Write};
use std::net::Shutdown;
use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::report::{Query, Recording};
use super::{Daemon, Error, frames, recording};
use crate::config::{BadValue, LocalPorts, Prefix, parse_protocol};
use crate::worker::{Ports, Protocol};

/// What is copied of a frame that is only to be printed: room for any usual chain of headers.
const HEADERS_LEN: u32 = 512;

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// Write pcapng to this file, or with - to standard output
    #[arg(short, long, value_name = "FILE")]
    write: Option<PathBuf>,
    /// Stop after this many frames
    #[arg(short, long)]
    count: Option<NonZeroU64>,
    /// Write only the start of each frame; 0 is all of it
    #[arg(short, long, value_name = "BYTES", default_value_t = 0)]
    snap_length: u32,
    /// Only frames from or to this port, such as 53, tcp:443 or udp:60000-61000; repeatable
    #[arg(long, value_delimiter = ',')]
    port: Vec<Ports>,
    /// Only frames from or to this address or network; repeatable
    #[arg(long, value_name = "CIDR", value_delimiter = ',', aliases = ["net", "peer"])]
    host: Vec<Prefix>,
    /// Only frames of this protocol, such as tcp, udp, icmp, icmpv6, arp or 47; repeatable
    #[arg(long, value_delimiter = ',')]
    protocol: Vec<Protocol>,
    /// Only frames from or for the service with this name or process id, or the kernel; repeatable
    #[arg(long, value_name = "NAME|PID", alias = "process")]
    service: Vec<String>,
    /// Only frames of the link with this interface; repeatable
    #[arg(
        short = 'i',
        long,
        value_name = "NAME",
        value_delimiter = ',',
        alias = "interface"
    )]
    link: Vec<String>,
    /// Only frames that were dropped
    #[arg(long)]
    dropped: bool,
    /// Only frames that were dropped for this reason, as `status` names it; repeatable
    #[arg(long, value_delimiter = ',')]
    reason: Vec<String>,
    /// The flag of `tcpdump` for what is always so
    #[arg(short = 'n', action = clap::ArgAction::Count, hide = true)]
    _numeric: u8,
    /// Where tcpdump takes its filter
    #[arg(value_name = "EXPRESSION", value_parser = refuse_expression, hide = true)]
    _expression: Vec<String>,
    #[command(flatten)]
    daemon: Daemon,
}

fn refuse_expression(_: &str) -> Result<String, &'static str> {
    Err("filters are flags, as in --protocol tcp --port 443 --host 192.0.2.2")
}

pub(super) fn run(options: Options, out: &mut impl Write) -> Result<(), Error> {
    let count = options.count.map(NonZeroU64::get);
    let snap_length = match options.write {
        Some(_) => Some(options.snap_length).filter(|&len| len > 0),
        None => Some(HEADERS_LEN),
    };
    let capture = options.daemon.open(&Query::Record(Recording {
        hosts: options.host.iter().map(|host| host.0).collect(),
        ports: options.port,
        protocols: options.protocol,
        services: options.service,
        links: options.link,
        dropped: options.dropped,
        reasons: options.reason,
        snap_length,
        count,
    }))?;
    let file = options.write.as_deref().map(create).transpose()?;
    let interrupted = finish_on_signal(&capture)?;
    let captured = match file {
        Some(file) => recording::save(capture, file)?,
        None => frames::print(capture, out)?,
    };
    match count == Some(captured) || interrupted.load(Ordering::SeqCst) {
        true => Ok(()),
        false => Err(Error::CaptureCutShort),
    }
}

impl FromStr for Ports {
    type Err = BadValue;

    /// As [`LocalPorts`], but without a protocol they are those of both.
    fn from_str(text: &str) -> Result<Self, BadValue> {
        // `ss` has a colon before each port.
        if let Ok(port) = text.trim().trim_start_matches(':').parse::<u16>() {
            return Ok(port.into());
        }
        let lower = text.to_lowercase();
        let mut words = lower.split([':', '/', ' ']);
        let has_protocol = words.any(|word| word == "tcp" || word == "udp");
        let parse_as = |protocol| format!("{protocol}:{text}").parse::<LocalPorts>();
        let LocalPorts { protocol, ports } = match has_protocol {
            true => text.parse()?,
            false => parse_as("udp").or_else(|_| parse_as("tcp"))?,
        };
        Ok(Self {
            protocol: has_protocol.then_some(protocol),
            first: ports.first,
            last: ports.last,
        })
    }
}

impl FromStr for Protocol {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        match &*text.trim().to_lowercase() {
            "arp" => Ok(Self::Arp),
            "icmp6" => "icmpv6".parse(),
            "ip" | "ipv4" | "ip6" | "ipv6" => Err(BadValue(
                "for a whole family, give --host 0.0.0.0/0 or --host ::/0".into(),
            )),
            name => (name.parse().or_else(|_| parse_protocol(name))).map(Self::Ip),
        }
    }
}

fn create(path: &Path) -> Result<File, Error> {
    if path == "-" {
        return Ok(io::stdout().as_fd().try_clone_to_owned()?.into());
    }
    // Captured traffic is nobody else's to read.
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(0o600);
    options.open(path).map_err(|cause| Error::Create {
        path: path.into(),
        cause,
    })
}

/// On a signal the daemon is asked to finish the capture, so that it ends whole.
/// The flag tells whether that has happened.
fn finish_on_signal(capture: &UnixStream) -> io::Result<Arc<AtomicBool>> {
    let (mut signals, stopper) = (Signals::new([SIGINT, SIGTERM])?, capture.try_clone()?);
    let interrupted = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&interrupted);
    std::thread::spawn(move || {
        signals.forever().next();
        flag.store(true, Ordering::SeqCst);
        stopper.shutdown(Shutdown::Write)
    });
    let _ = writeln!(io::stderr(), "Capturing; press Ctrl-C to stop.");
    Ok(interrupted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_of_both_protocols_unless_one_is_named() {
        let parse = |text: &str| {
            text.parse()
                .map(|it: Ports| (it.protocol, it.first, it.last))
        };
        assert_eq!(parse(" 53 ").unwrap(), (None, 53, 53));
        assert_eq!(parse(":443").unwrap(), (None, 443, 443));
        assert_eq!(parse("8000 - 8099").unwrap(), (None, 8000, 8099));
        assert_eq!(parse("9000/tcp").unwrap(), (Some(6), 9000, 9000));
        assert_eq!(parse("UDP:1-2").unwrap(), (Some(17), 1, 2));
        for bad in ["", "65536", "9-1", "gre:5", "tcp:22:192.0.2.1"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
