//! This program inside the guest, as the servers and clients that the scenarios need there.

use std::io::{self, Read, Write};
use std::net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::ExitCode;
use std::{env, thread};

use clap::Parser;
use usnet_hw_tests::{PATIENCE, check_echo};

/// The name under which the guest runs it.
pub(crate) const NAME: &str = "agent";

#[derive(Parser)]
enum Task {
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

pub(crate) fn was_called() -> bool {
    program_name() == NAME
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
