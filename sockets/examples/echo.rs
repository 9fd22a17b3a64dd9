//! Sends back whatever a TCP client sends: `echo [ADDRESS]`.

mod support;

use std::io::{self, BufReader};
use std::process::ExitCode;
use std::thread;

use usnet_sockets::{Shutdown, TcpListener, TcpStream};

fn main() -> ExitCode {
    support::run("0.0.0.0:7007", |address| {
        let listener = TcpListener::bind(address)?;
        println!("listening on {}", listener.local_addr()?);
        for stream in listener.incoming() {
            let stream = stream?;
            thread::spawn(move || echo(&stream));
        }
        Ok(())
    })
}

fn echo(mut stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    io::copy(&mut BufReader::with_capacity(1 << 16, stream), &mut stream)?;
    stream.shutdown(Shutdown::Write)
}
