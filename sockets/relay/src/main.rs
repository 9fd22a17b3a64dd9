//! `usnet-relay`: accepts on a usnet port, and forwards each connection to a server on this host.

mod backend;
mod proxy_header;
mod relay;
mod server;

use std::io::{self, Write};
use std::net::{Ipv6Addr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use rustix::process::{Resource, getrlimit, setrlimit};

use backend::Backend;
use proxy_header::Version;
use relay::Relay;
use server::Server;

/// Accepts TCP connections through usnetd and forwards them to a server on this host, which so
/// never meets a remote packet.
#[derive(Parser)]
#[command(name = "usnet-relay", version)]
struct Options {
    /// Where to listen: ADDRESS:PORT, or PORT for every address
    #[arg(value_parser = listen_address)]
    listen: SocketAddr,
    /// The server: a loopback ADDRESS:PORT, a PORT on 127.0.0.1, or unix:PATH
    backend: Backend,
    /// Tell the server the client's address, in a PROXY header of this version
    #[arg(long, value_name = "VERSION", ignore_case = true)]
    proxy_protocol: Option<Version>,
    /// The most connections at once; further clients wait
    #[arg(long, value_name = "COUNT", default_value_t = 4096,
          value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    max_connections: u32,
    /// Reset a connection that has carried nothing for this long; 0 for never
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    idle_timeout: u32,
    /// After SIGTERM or SIGINT, how long open connections may go on before they are reset
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    drain_timeout: u32,
}

fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim();
    let on_every_address = |port| (Ipv6Addr::UNSPECIFIED, port).into();
    (text
        .parse()
        .or_else(|_| text.parse::<u16>().map(on_every_address)))
    .map_err(|_| "write it as 80, 192.0.2.1:80 or [2001:db8::1]:80")
}

fn main() -> ExitCode {
    let options = Options::parse();
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("info"))
        .format(|out, record| {
            let level = record.level().as_str().to_ascii_lowercase();
            writeln!(out, "{level}: {}", record.args())
        })
        .init();
    let listen = options.listen;
    let Err(error) = run(options) else {
        return ExitCode::SUCCESS;
    };
    log::error!("cannot relay from {listen}: {error}");
    ExitCode::FAILURE
}

fn run(options: Options) -> io::Result<()> {
    // Each connection takes a descriptor, and the usual soft limit is 1,024.
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    setrlimit(Resource::Nofile, descriptors)?;

    let relay = Relay {
        backend: options.backend,
        header: options.proxy_protocol,
        idle_timeout: (options.idle_timeout > 0)
            .then(|| Duration::from_secs(options.idle_timeout.into())),
        backend_was_up: true.into(),
    };
    let server = Server::new(relay, options.max_connections as usize);
    let drain_timeout = Duration::from_secs(options.drain_timeout.into());
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    (runtime.enable_all().build()?).block_on(server.run(options.listen, drain_timeout))
}
