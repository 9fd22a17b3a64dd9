//! The shield as a process: a [`Proxy`](crate::Proxy) on each of its threads, and the daemon that
//! they are attached to.
//!
//! The shield opens nothing. A daemon connects to it and passes it its connections to the switch, so
//! no client of the control socket can pose as the shield. When that daemon goes, the shield keeps
//! its connections and waits for the next.

mod channels;
mod leftovers;
mod tables;
pub mod tether;
mod thread;

use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{RecvFlags, SocketFlags, accept_with};
use usnet_channel::control::transport;

use self::tether::{Binary, MAX_THREADS, Order, Report, VERSION};
use self::thread::{Command, Handle, Thread};
use crate::Settings;

/// How long the shield waits for a daemon. By then Linux has given up on what was sent meanwhile.
const PATIENCE: Duration = Duration::from_secs(15 * 60);
/// Daemons that fail to start, and those that look for a shield that hangs, each leave a connection.
const BACKLOG: i32 = 4096;

/// A shield that has all that it needs of the system, and so can be confined.
pub struct Shield {
    listener: OwnedFd,
    threads: Vec<(Thread, Handle)>,
    hello: Report,
}

impl Shield {
    /// A shield with up to [`MAX_THREADS`] `threads`, which daemons find at the Unix socket `listener`.
    pub fn new(listener: OwnedFd, threads: usize) -> io::Result<Self> {
        // Listening again makes this the process that those who connect are told of.
        rustix::net::listen(&listener, BACKLOG)?;
        set_socket_timeout(&listener, Timeout::Recv, Some(PATIENCE))?;
        let count = threads.clamp(1, MAX_THREADS);
        let mut share = Settings::default();
        share.memory_limit /= count;
        share.max_connections /= count;
        let threads = (0..count).map(|_| Thread::new(share));
        Ok(Self {
            listener,
            threads: threads.collect::<io::Result<_>>()?,
            hello: Report::Hello {
                version: VERSION,
                threads: count,
                pid: std::process::id(),
                binary: Binary::current(),
            },
        })
    }

    /// Serves one daemon after another, until none has come for 15 minutes.
    ///
    /// `log_to` is given each daemon's log, and nothing when that daemon has gone.
    pub fn run(self, mut log_to: impl FnMut(Option<OwnedFd>)) -> io::Result<()> {
        let mut threads = Vec::new();
        for (number, (thread, handle)) in self.threads.into_iter().enumerate() {
            let builder = std::thread::Builder::new().name(format!("shield-{number}"));
            builder.spawn(move || thread.run())?;
            threads.push(handle);
        }
        loop {
            let tether = match accept_with(&self.listener, SocketFlags::CLOEXEC) {
                Ok(tether) => tether,
                Err(Errno::INTR | Errno::CONNABORTED) => continue,
                Err(Errno::AGAIN) => return Ok(()),
                Err(error) => return Err(error.into()),
            };
            if let Err(error) = serve(&tether, self.hello, &threads, &mut log_to) {
                log::warn!("the shield has lost its daemon: {error}");
            }
            log_to(None);
            command_all(&threads, || Command::Detach)?;
        }
    }
}

/// Obeys one daemon until it hangs up.
fn serve(
    tether: &OwnedFd,
    hello: Report,
    threads: &[Handle],
    log_to: &mut impl FnMut(Option<OwnedFd>),
) -> io::Result<()> {
    let mut report = hello;
    let mut buffer = [0; 256];
    loop {
        let packet = transport::send(tether, &report, &[])
            .and_then(|()| transport::receive(tether, &mut buffer, RecvFlags::empty()));
        let Some(packet) = packet.ok().filter(|packet| !packet.bytes.is_empty()) else {
            return Ok(());
        };
        let mut passed = packet.descriptors.into_iter();
        report = match serde_json::from_slice(packet.bytes)? {
            Order::Attach if passed.len() == 1 + 2 * threads.len() => {
                log_to(passed.next());
                for thread in threads {
                    let legs = passed.next().zip(passed.next());
                    thread.command(Command::Attach(legs.ok_or(Errno::INVAL)?.into()))?;
                }
                Report::Attached
            }
            Order::Attach => return Err(io::Error::other("raise usnetd's limit on open files")),
            Order::Begin => {
                let list = File::from(passed.next().ok_or(Errno::MFILE)?);
                let mut leftovers: Vec<_> = serde_json::from_reader(BufReader::new(list))?;
                // One thread asks about all. The switch gives each answer to the right one.
                command_all(threads, || Command::Begin(std::mem::take(&mut leftovers)))?;
                Report::Alive
            }
            Order::Check => {
                command_all(threads, || Command::Check)?;
                Report::Alive
            }
        };
    }
}

fn command_all(threads: &[Handle], mut command: impl FnMut() -> Command) -> io::Result<()> {
    threads.iter().try_for_each(|it| it.command(command()))
}
