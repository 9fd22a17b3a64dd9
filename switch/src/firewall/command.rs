//! `usnetd ban`, `unban`, `bans`, `open` and `close`.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::net::{IpAddr, Shutdown};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;
use usnet_channel::control::Client;

use super::{ListedBan, Order, Outcome, blocklist};
use crate::cli::printable;
use crate::config::{Period, PortRule, Prefix, user_name};
use crate::inspect::report::Query;
use crate::inspect::{self, Daemon};
use crate::lockout::ssh_login;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{name}: {cause}; nothing has changed")]
    List {
        name: String,
        cause: blocklist::Error,
    },
    #[error(
        "{network} takes in {peer}, from which you are logged in by SSH, so the ban would lock you out; nothing has changed, and --force goes ahead"
    )]
    OwnLogin { network: IpNet, peer: IpAddr },
    #[error("{0} names a remote already; leave out that or --from")]
    TwoRemotes(PortRule),
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Daemon(#[from] inspect::Error),
}

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Keep addresses and networks from this host, and end their connections
    Ban {
        #[command(flatten)]
        networks: Networks,
        /// Lift the ban after this long, such as 10m or 7d [default: never]
        #[arg(long = "for", value_name = "DURATION")]
        period: Option<Period>,
        /// Go ahead although this takes in the address that you are logged in from
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Lift the bans of addresses and networks, and of all within them
    Unban {
        #[command(flatten)]
        networks: Networks,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// List the bans, in a form that `usnetd ban --file` reads
    Bans {
        /// Print JSON instead
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Open ports of the kernel's to the wire, until they are closed or usnetd restarts
    Open {
        #[command(flatten)]
        ports: Ports,
        /// Close them after this long, such as 90s or 2h
        #[arg(long = "for", value_name = "DURATION")]
        period: Option<Period>,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Close ports of the kernel's to new connections; a reload opens those of `kernel-port` again
    Close {
        #[command(flatten)]
        ports: Ports,
        #[command(flatten)]
        daemon: Daemon,
    },
}

#[derive(Debug, clap::Args)]
pub(crate) struct Networks {
    /// An address or a network, such as 192.0.2.66 or 2001:db8::/32
    #[arg(value_name = "CIDR", required_unless_present = "file")]
    networks: Vec<Prefix>,
    /// A list with one to a line, or - for standard input; repeatable
    #[arg(short, long, value_name = "FILE")]
    file: Vec<PathBuf>,
}

impl Networks {
    /// In order, each once.
    fn read(&self) -> Result<Vec<IpNet>, Error> {
        let mut networks = Vec::from_iter(self.networks.iter().map(|prefix| prefix.0));
        for path in &self.file {
            networks.append(&mut read_list(path)?);
        }
        networks.sort_unstable();
        networks.dedup();
        Ok(networks)
    }
}

fn read_list(path: &Path) -> Result<Vec<IpNet>, Error> {
    let (name, list) = match path == "-" {
        true => ("standard input".into(), blocklist::read(io::stdin().lock())),
        false => {
            let file = File::open(path).map_err(blocklist::Error::from);
            let list = file.and_then(|file| blocklist::read(BufReader::new(file)));
            (path.display().to_string(), list)
        }
    };
    if list.as_ref().is_ok_and(Vec::is_empty) {
        warn(&format!("{name} lists nothing; has its download failed?"));
    }
    list.map_err(|cause| Error::List { name, cause })
}

#[derive(Debug, clap::Args)]
pub(crate) struct Ports {
    /// Such as tcp:9000, 9000/tcp, tcp:ssh or udp:60000-61000
    #[arg(value_name = "PORT", required = true)]
    ports: Vec<PortRule>,
    /// Only for this address or network; repeatable
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    from: Vec<Prefix>,
}

impl Ports {
    fn rules(self) -> Result<Vec<PortRule>, Error> {
        if self.from.is_empty() {
            return Ok(self.ports);
        }
        if let Some(&rule) = self.ports.iter().find(|rule| rule.remote.is_some()) {
            return Err(Error::TwoRemotes(rule));
        }
        let remotes = self.from.iter().map(|prefix| Some(prefix.0));
        let rules = remotes
            .flat_map(|remote| (self.ports.iter()).map(move |&rule| PortRule { remote, ..rule }));
        Ok(rules.collect())
    }
}

pub(crate) fn run(command: Command) -> Result<(), Error> {
    let duration = |period: Option<Period>| period.map(|period| period.0);
    let (mut client, order, networks) = match command {
        Command::Ban {
            networks,
            period,
            force,
            daemon,
        } => {
            let (networks, period) = (networks.read()?, duration(period));
            let client = daemon.connect()?;
            check_lockout(&networks, &client, force)?;
            (client, Order::Ban { period }, Some(networks))
        }
        Command::Unban { networks, daemon } => {
            let networks = networks.read()?;
            (daemon.connect()?, Order::Unban, Some(networks))
        }
        Command::Open {
            ports,
            period,
            daemon,
        } => {
            let ports = ports.rules()?.iter().map(PortRule::to_string).collect();
            let period = duration(period);
            (daemon.connect()?, Order::Open { ports, period }, None)
        }
        Command::Close { ports, daemon } => {
            let ports = ports.rules()?;
            warn_if_own_port(&ports);
            let ports = ports.iter().map(PortRule::to_string).collect();
            (daemon.connect()?, Order::Close { ports }, None)
        }
        Command::Bans { json, daemon } => {
            let bans: Vec<ListedBan> = daemon.ask(&Query::Firewall(Order::ListBans))?;
            return Ok(inspect::to_stdout(|out| Ok(list(&bans, json, out)?))?);
        }
    };
    let stream = inspect::open(&mut client, &Query::Firewall(order))?;
    let receipt = exchange(&stream, networks.as_deref())
        .map_err(inspect::Error::Answer)?
        .map_err(Error::Refused)?;
    receipt.warnings.iter().for_each(|warning| warn(warning));
    let _ = writeln!(io::stdout(), "{}", printable(&receipt.done));
    Ok(())
}

fn exchange(stream: &UnixStream, networks: Option<&[IpNet]>) -> serde_json::Result<Outcome> {
    if let Some(networks) = networks {
        let mut out = BufWriter::new(stream);
        serde_json::to_writer(&mut out, networks)?;
        let sent = out.flush().and_then(|()| stream.shutdown(Shutdown::Write));
        sent.map_err(serde_json::Error::io)?;
    }
    serde_json::from_reader(BufReader::new(stream))
}

/// A ban of the caller's own login stops here, since nobody would be left to read a warning.
fn check_lockout(networks: &[IpNet], client: &Client, force: bool) -> Result<(), Error> {
    let covering = |address: IpAddr| networks.iter().find(|it| it.contains(&address)).copied();
    if let Some(peer) = ssh_login().map(|login| login.client.ip())
        && let Some(network) = covering(peer)
    {
        if !force {
            return Err(Error::OwnLogin { network, peer });
        }
        warn(&format!(
            "{network} takes in {peer}, from which you are logged in by SSH"
        ));
    }
    let routes = client.network().routes.iter().filter(|route| route.shared);
    let mut gateways = Vec::from_iter(routes.filter_map(|route| route.gateway));
    gateways.sort_unstable();
    gateways.dedup();
    for gateway in gateways {
        if let Some(network) = covering(gateway) {
            warn(&format!(
                "{network} takes in the gateway {gateway}; it will still route, but its own DNS, and all that it masquerades, are cut off"
            ));
        }
    }
    Ok(())
}

/// Unlike a ban, closing its port leaves the caller's login alive, to undo it from.
fn warn_if_own_port(closed: &[PortRule]) {
    if let Some(login) = ssh_login().filter(|login| closed.iter().any(|it| login.enters_by(it))) {
        let port = login.server.port();
        warn(&format!(
            "you are logged in by SSH on port {port}; this session lives on, but try a new login before you end it"
        ));
    }
}

fn warn(message: &str) {
    let _ = writeln!(io::stderr(), "usnetd: warning: {}", printable(message));
}

fn list(bans: &[ListedBan], json: bool, out: &mut dyn Write) -> io::Result<()> {
    if json {
        serde_json::to_writer_pretty(&mut *out, bans)?;
        return writeln!(out);
    }
    let mut users = std::collections::HashMap::new();
    for ban in bans {
        let name = || printable(&user_name(ban.uid).unwrap_or(ban.uid.to_string()));
        let user = users.entry(ban.uid).or_insert_with(name);
        write!(out, "{:<18}  # by {user}", ban.network.to_string())?;
        match ban.seconds_left.map(Duration::from_secs) {
            Some(left) => writeln!(out, ", {} left", Period(left))?,
            None => writeln!(out)?,
        }
    }
    Ok(())
}
