//! `cargo demo`: the whole system on the software card, in a private network.

use std::env;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::net::{self, Ipv4Addr, Shutdown, SocketAddr};
use std::process::{Command, ExitCode, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use clap::builder::styling::{AnsiColor, Style};
use smoltcp::wire::TcpPacket;
use usnet_hw_tests::{
    CABLE, CLIENT_V4, Host, KERNEL_INTERFACE, Network, PATIENCE, SERVER_V4, Wire, isolated_main,
    ready,
};
use usnet_packet::{ParsedFrame, tcp};

const WEB_PORT: u16 = 80;
const SSH_PORT: u16 = 22;
const SHIELDED_PORT: u16 = 8080;
const GREETING: &str = "Hello from usnet";
const TUN: &str = "/dev/net/tun";

/// Shows a web service and the Linux kernel sharing one card and one address.
#[derive(Parser)]
#[command(name = "cargo demo", bin_name = "cargo demo")]
struct Options {
    /// Afterwards, keep the network up and open a shell on the client
    #[arg(long)]
    shell: bool,
    /// How many workers the switch has
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=16))]
    workers: u8,
}

/// Does one thing, and returns the lines that say what was seen.
type Step = fn(&Network) -> Result<Vec<String>>;

const STEPS: [(&str, Step); 5] = [
    (
        "The service answers, and the kernel sees none of it",
        serve_a_request,
    ),
    (
        "The kernel still connects out, from the same address",
        connect_out,
    ),
    (
        "A port that the kernel listens on cannot be reached",
        knock_on_the_kernel,
    ),
    ("Local programs reach the service as usual", call_locally),
    (
        "An unmodified server is exposed, and the shield writes all of its TCP",
        go_through_the_shield,
    ),
];

fn main() -> ExitCode {
    isolated_main(|| demo(&Options::parse()))
}

fn demo(options: &Options) -> ExitCode {
    // The one thing that a user namespace does not grant.
    if let Err(error) = File::options().read(true).write(true).open(TUN) {
        eprintln!(
            "error: cannot open {TUN}: {error}; run the demo as root, \
             on a machine or in a container that has this device"
        );
        return ExitCode::FAILURE;
    }
    let [bold, dim] = [Style::new().bold(), Style::new().dimmed()].map(on_terminal);
    let [good, bad] =
        [AnsiColor::Green, AnsiColor::Red].map(|c| on_terminal(c.on_default().bold()));
    println!(
        "
{bold}usnet{bold:#}: one card and one address, shared by a Rust service and the kernel

  {bold}client{bold:#} {CLIENT_V4}     {dim}┆{dim:#}  {bold}server{bold:#} {SERVER_V4}
                       {dim}┆{dim:#}                    ┌─ rings ─── web service, port {WEB_PORT}
  Linux ──── cable ────── 82599 ─── {bold}usnetd{bold:#} ─┤           {dim}its own TCP, in Rust{dim:#}
                       {dim}┆  software  driver{dim:#}  └─ shield ── Linux, ports {SSH_PORT} and {SHIELDED_PORT}
                       {dim}┆  model     switch               gets only the TCP that we write{dim:#}
"
    );

    let net = Network::model()
        .args(&format!("--workers {}", options.workers))
        .args(&format!("--kernel-port tcp:{SHIELDED_PORT}"))
        .shield()
        .start();
    let service = net.server.spawn(web_service);
    let _sshd = net::TcpListener::bind((Ipv4Addr::UNSPECIFIED, SSH_PORT)).unwrap();
    for (title, step) in STEPS {
        match step(&net) {
            Ok(lines) => {
                println!("{good}✓{good:#} {bold}{title}{bold:#}");
                lines.iter().for_each(|line| println!("    {line}"));
                println!();
            }
            Err(error) => {
                println!("{bad}✗{bad:#} {bold}{title}{bold:#}\n    {error:#}\n");
                eprint!("{}{}", net.daemon().log(), service.log());
                return ExitCode::FAILURE;
            }
        }
    }

    if options.shell {
        println!("This shell is on the client, and {bold}exit{bold:#} removes the network. Try:");
        println!("    curl http://{SERVER_V4}/\n    ping {SERVER_V4}\n    usnetd status\n");
        open_shell(&net.client);
    } else {
        println!(
            "Nothing is left behind. To look around with curl: {bold}cargo demo --shell{bold:#}"
        );
    }
    ExitCode::SUCCESS
}

fn on_terminal(style: Style) -> Style {
    let wanted = io::stdout().is_terminal() && env::var_os("NO_COLOR").is_none();
    if wanted { style } else { Style::new() }
}

/// A plain Rust web server. Only the path of `TcpListener` differs from one on the kernel's stack.
fn web_service() {
    let listener = usnet_sockets::TcpListener::bind(("::", WEB_PORT)).unwrap();
    ready();
    for mut stream in listener.incoming().flatten() {
        thread::spawn(move || {
            let request = BufReader::new(&stream).lines().map_while(Result::ok);
            request.take_while(|line| !line.is_empty()).for_each(drop);
            let length = GREETING.len() + 1;
            let response =
                format!("HTTP/1.0 200 OK\r\nContent-Length: {length}\r\n\r\n{GREETING}\n");
            stream.write_all(response.as_bytes())
        });
    }
}

fn serve_a_request(net: &Network) -> Result<Vec<String>> {
    // The kernel does see ARP, so a first request gets that out of the way.
    get(&net.client, SERVER_V4)?;
    let sent = || net.client.counters(CABLE).tx_packets;
    let before = sent();
    let (answer, counter) = past_the_kernel(net, || get(&net.client, SERVER_V4))?;
    Ok(vec![
        format!("client: {answer}"),
        format!("{counter}, while the client sent {}", sent() - before),
    ])
}

fn connect_out(net: &Network) -> Result<Vec<String>> {
    let listener = net
        .client
        .run(|| net::TcpListener::bind((CLIENT_V4, 443)))?;
    let before = kernel_packets(net);
    let mut outgoing = connect(&net.server, listener.local_addr()?)?;
    let (mut incoming, from) = listener.accept()?;
    ensure!(from.ip() == SERVER_V4, "the connection came from {from}");
    // With this side closing first, no late packet for the kernel spills into the next step.
    outgoing.shutdown(Shutdown::Write)?;
    io::copy(&mut incoming, &mut io::sink())?;
    incoming.write_all(b"welcome")?;
    drop(incoming);
    let reply = io::read_to_string(&mut outgoing)?;
    ensure!(reply == "welcome", "the kernel received {reply:?}");
    Ok(vec![
        format!("server: connect {}  →  {reply:?}", listener.local_addr()?),
        format!(
            "kernel's packet counter: {before} → {}, the replies to {from}",
            kernel_packets(net)
        ),
    ])
}

fn knock_on_the_kernel(net: &Network) -> Result<Vec<String>> {
    let ssh = SocketAddr::from((SERVER_V4, SSH_PORT));
    connect(&net.server, ssh).context("the kernel does not listen")?;
    let (refusal, counter) = past_the_kernel(net, || match connect(&net.client, ssh) {
        Ok(_) => bail!("the client connected to {ssh}"),
        Err(error) => Ok(error.kind()),
    })?;
    Ok(vec![
        format!("client: connect {ssh}  →  {refusal}"),
        format!("{counter}; --kernel-port tcp:{SSH_PORT} would open it"),
    ])
}

fn call_locally(net: &Network) -> Result<Vec<String>> {
    let call = |address| Ok(format!("server: {}", get(&net.server, address)?));
    [Ipv4Addr::LOCALHOST, SERVER_V4]
        .map(call)
        .into_iter()
        .collect()
}

/// The server is std's own `TcpListener`, which knows nothing of usnet.
fn go_through_the_shield(net: &Network) -> Result<Vec<String>> {
    let listener = net::TcpListener::bind((SERVER_V4, SHIELDED_PORT))?;
    let (on_the_wire, in_the_kernel) = (net.cable(), net.usnet0());
    let mut client = connect(&net.client, listener.local_addr()?)?;
    let (mut server, from) = listener.accept()?;
    ensure!(from == client.local_addr()?, "the server saw {from}");
    server.write_all(b"welcome")?;
    drop(server);
    let reply = io::read_to_string(&mut client)?;
    ensure!(reply == "welcome", "the client received {reply:?}");

    // The client's own SYN cannot be captured here, but the answer shows what it had.
    let handshake = |wire: &Wire| {
        let frame = wire.expect("a SYN", |frame| {
            ParsedFrame::parse(frame).is_ok_and(|it| it.tcp_flags().any(tcp::SYN))
        });
        let segment = ParsedFrame::parse(&frame)?.transport().to_vec();
        anyhow::Ok(TcpPacket::new_checked(segment)?)
    };
    let (answer, request) = (handshake(&on_the_wire)?, handshake(&in_the_kernel)?);
    let has_sack = [&answer, &request].map(|it| it.selective_ack_permitted() == Ok(true));
    ensure!(
        has_sack == [true, false],
        "SACK on the two legs: {has_sack:?}"
    );
    let numbers = [answer.ack_number() - 1, request.seq_number()].map(|it| it.0.cast_unsigned());
    Ok(vec![
        format!(
            "client: connect {}  →  {reply:?}; the server sees {from}",
            listener.local_addr()?
        ),
        format!(
            "the client's SYN: sequence number {}, with SACK",
            numbers[0]
        ),
        format!(
            "the kernel gets:  sequence number {}, without SACK",
            numbers[1]
        ),
    ])
}

/// Runs `action`, which must not move the kernel's packet counter, and describes the counter.
fn past_the_kernel<T>(net: &Network, action: impl FnOnce() -> Result<T>) -> Result<(T, String)> {
    let before = kernel_packets(net);
    let outcome = action()?;
    let after = kernel_packets(net);
    let counter = format!("kernel's packet counter: {before} → {after}");
    ensure!(before == after, counter);
    Ok((outcome, counter))
}

fn kernel_packets(net: &Network) -> u64 {
    net.server.counters(KERNEL_INTERFACE).rx_packets
}

/// Fetches the greeting, and describes the exchange.
fn get(from: &Host, server: Ipv4Addr) -> Result<String> {
    let request = format!("GET http://{server}/");
    let mut stream = connect(from, (server, WEB_PORT).into()).context(request.clone())?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    let mut response = String::new();
    stream
        .read_to_string(&mut response)
        .context(request.clone())?;
    let status = response
        .lines()
        .next()
        .and_then(|line| line.split_once(' '));
    match (status, response.lines().last()) {
        (Some((_, status @ "200 OK")), Some(body @ GREETING)) => {
            Ok(format!("{request}  →  {status}, {body:?}"))
        }
        _ => bail!("{request} gave {response:?}"),
    }
}

fn connect(from: &Host, to: SocketAddr) -> io::Result<net::TcpStream> {
    let stream = from.run(|| net::TcpStream::connect_timeout(&to, Duration::from_secs(10)))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

fn open_shell(client: &Host) {
    let mut shell = Command::new(env::var_os("SHELL").unwrap_or("/bin/sh".into()));
    // No proxy can be reached from this network.
    shell.envs([("PS1", "client$ "), ("no_proxy", "*")]);
    shell.stdin(Stdio::inherit());
    client.output(shell.stdout(Stdio::inherit()).stderr(Stdio::inherit()));
}
