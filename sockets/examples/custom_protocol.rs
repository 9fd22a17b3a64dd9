//! A protocol of its own on the raw channel, with no sockets: `custom_protocol [ADDRESS]`.
//!
//! It keeps 16 tallies. A packet of IP protocol 253 adds to one, and goes back in the same page
//! with the new total. Claiming a whole protocol needs root or a grant.

#![allow(
    unexpected_cfgs,
    reason = "pnet's macro tests for a feature called clippy"
)]

mod support;

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::process::ExitCode;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use usnet_channel::control::{Client, Rule, socket_path};
use usnet_channel::{DEFAULT_PAGES, Wait};
use usnet_packet::{Layout, Offload};

use format::MutableTallyPacket;

/// Set aside for experiments by RFC 3692.
const PROTOCOL: u8 = 253;
const ADD: u8 = 1;
const TOTAL: u8 = 2;

#[allow(
    clippy::all,
    clippy::pedantic,
    dead_code,
    unreachable_pub,
    unsafe_code,
    reason = "the macro's output"
)]
mod format {
    use pnet_macros::packet;
    use pnet_macros_support::types::{u4, u24be, u32be};

    #[packet]
    pub struct Tally {
        kind: u4,
        index: u4,
        sequence: u24be,
        value: u32be,
        #[payload]
        payload: Vec<u8>,
    }
}

fn main() -> ExitCode {
    support::run("0.0.0.0", |address| {
        let address = address.parse().map_err(io::Error::other)?;
        let mut client = Client::connect(&socket_path())?;
        let mut channel = client.attach(DEFAULT_PAGES)?;
        client.claim(&[Rule::protocol(PROTOCOL, Some(address))], &[])?;
        println!("listening on {address}");

        let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(2));
        for source in [channel.as_fd(), client.as_fd()] {
            let source = &mut SourceFd(&source.as_raw_fd());
            poll.registry()
                .register(source, Token(0), Interest::READABLE)?;
        }
        let mut tallies = [0; 16];
        loop {
            for _ in 0..64 {
                let Some((mut page, _)) = channel.receive() else {
                    break;
                };
                match answer(channel.pool().bytes_mut(&mut page), &mut tallies) {
                    Some(()) => channel.send(page, Offload::NONE),
                    None => channel.recycle(page),
                }
            }
            channel.flush();
            if channel.arm(Wait::Frames) {
                poll.poll(&mut events, None).or_else(ignore_signal)?;
                // This fails once the daemon has gone.
                client.take_change()?;
            }
        }
    })
}

/// Turns a request into its answer.
fn answer(frame: &mut [u8], tallies: &mut [u32; 16]) -> Option<()> {
    let layout = Layout::parse(frame, frame.len()).ok()?;
    let (headers, message) = frame[..layout.frame_len()].split_at_mut(layout.transport_offset());
    let mut packet = MutableTallyPacket::new(message)?;
    if layout.protocol() != PROTOCOL || packet.get_kind() != ADD {
        return None;
    }
    let tally = &mut tallies[usize::from(packet.get_index())];
    *tally = tally.wrapping_add(packet.get_value());
    packet.set_kind(TOTAL);
    packet.set_value(*tally);

    // Both pairs of addresses change places, which leaves the IPv4 checksum as it is.
    let address_len = if layout.source(headers).is_ipv4() {
        4
    } else {
        16
    };
    let addresses = headers.len() - 2 * address_len;
    headers[addresses..].rotate_left(address_len);
    headers[..12].rotate_left(6);
    Some(())
}

fn ignore_signal(error: io::Error) -> io::Result<()> {
    match error.kind() {
        io::ErrorKind::Interrupted => Ok(()),
        _ => Err(error),
    }
}
