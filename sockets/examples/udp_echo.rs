//! Sends each datagram back in the page that it came in: `udp_echo [ADDRESS]`.

mod support;

use std::process::ExitCode;

use usnet_sockets::{Datagram, Stack};

fn main() -> ExitCode {
    support::run("0.0.0.0:7007", |address| {
        let socket = Stack::global()?.udp_bind(address)?;
        println!("listening on {}", socket.local_addr()?);
        loop {
            socket.recv_batch(|batch| batch.for_each(Datagram::reply))?;
        }
    })
}
