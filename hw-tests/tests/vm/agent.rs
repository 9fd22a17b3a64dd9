//! This program inside the guest, as the servers and clients that the scenarios need there.

use std::io::{self, Read, Write};
use std::net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, thread};

use clap::Parser;
use rustix::thread::{
    CapabilitySet, CapabilitySets, Gid, Uid, configure_capability_in_ambient_set, set_capabilities,
    set_keep_capabilities, set_thread_gid, set_thread_groups, set_thread_uid,
};
use usnet_hw_tests::{check_echo, send_pattern};

use crate::guest::PATIENCE;

/// The name under which the guest runs it.
pub(crate) const NAME: &str = "agent";

#[derive(Parser)]
enum Task {
    /// An echo server on usnet's sockets
    Echo { port: u16 },
    /// Sends the pattern whose seed is the port, without end, on usnet's sockets
    Fountain { port: u16 },
    /// Runs a command as the user `operator`, whose one privilege is to configure the network
    AsOperator {
        program: String,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// An echo server on the kernel's sockets
    KernelEcho { port: u16 },
    /// Checks an echo server from a kernel socket
    Dial { server: SocketAddr, bytes: u64 },
}

pub(crate) fn program_name() -> String {
    let path = env::args_os().next().unwrap_or_default();
    Path::new(&path)
        .file_name()
        .unwrap_or_default()
        .display()
        .to_string()
}

pub(crate) fn main() -> ExitCode {
    crate::exit_code(
        perform(Task::parse())
            .map(|()| ExitCode::SUCCESS)
            .map_err(Into::into),
    )
}

fn perform(task: Task) -> io::Result<()> {
    match task {
        Task::Echo { port } => {
            echo(usnet_sockets::TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))?.incoming())
        }
        Task::Fountain { port } => {
            let listener = usnet_sockets::TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))?;
            send_pattern(listener.accept()?.0, port.into(), u64::MAX);
            Ok(())
        }
        Task::AsOperator { program, arguments } => {
            become_operator()?;
            Err(Command::new(program).args(arguments).exec())
        }
        Task::KernelEcho { port } => {
            echo(TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))?.incoming())
        }
        Task::Dial { server, bytes } => {
            let stream = TcpStream::connect_timeout(&server, PATIENCE)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            check_echo(&stream, 1, bytes);
            Ok(())
        }
    }
}

fn become_operator() -> io::Result<()> {
    const OPERATOR: u32 = 1000;
    let kept = CapabilitySet::NET_ADMIN;
    set_keep_capabilities(true)?;
    set_thread_groups(&[])?;
    set_thread_gid(Gid::from_raw(OPERATOR))?;
    set_thread_uid(Uid::from_raw(OPERATOR))?;
    set_capabilities(
        None,
        CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: kept,
        },
    )?;
    Ok(configure_capability_in_ambient_set(kept, true)?)
}

fn echo<S: Read + Write + Send + 'static>(
    connections: impl Iterator<Item = io::Result<S>>,
) -> io::Result<()> {
    for stream in connections {
        let mut stream = stream?;
        thread::spawn(move || {
            // Large writes, so that there is something to segment.
            let mut buffer = vec![0; 64 << 10];
            while let Ok(len @ 1..) = stream.read(&mut buffer)
                && stream.write_all(&buffer[..len]).is_ok()
            {}
        });
    }
    Ok(())
}
