//! The daemon, as stacks and operators meet it: through its sockets, without the socket library.

mod claims;
mod connections;
mod control;
mod datagram_stacks;
mod descriptors;
mod inspect;
mod metrics;
mod ownership;
mod published;
mod scale;
mod workers;

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use usnet_channel::control::{Client, Code, Error, Rule};
use usnet_channel::{MIN_PAGES, ServiceEnd};
use usnet_hw_tests::*;
use usnet_packet::Offload;
use usnet_packet::protocol::{TCP, UDP};

/// A stack that is only a channel.
struct Raw {
    control: Client,
    channel: ServiceEnd,
    reservations: Vec<OwnedFd>,
}

impl Raw {
    fn attach() -> Self {
        let mut control = Client::connect(CONTROL_SOCKET.as_ref()).unwrap();
        let channel = control.attach(MIN_PAGES).unwrap();
        let reservations = Vec::new();
        Self {
            control,
            channel,
            reservations,
        }
    }

    fn on_udp(port: u16) -> Self {
        let mut stack = Self::attach();
        stack.claim(Rule::port(UDP, None, port)).unwrap();
        stack
    }

    /// Has the daemon reserve the port.
    fn claim(&mut self, rule: Rule) -> Result<(), Code> {
        self.reservations
            .extend(code(self.control.claim(&[rule], &[]))?);
        Ok(())
    }

    fn prove(&mut self, rule: Rule, proof: &impl AsFd) -> Result<(), Code> {
        code(self.control.claim(&[rule], &[proof.as_fd()])).map(drop)
    }

    fn send_frame(&mut self, frame: &[u8]) {
        let mut buffer = eventually_some("room", || self.channel.allocate(frame.len()));
        self.channel
            .pool()
            .bytes_mut(&mut buffer)
            .copy_from_slice(frame);
        self.channel.send(buffer, Offload::NONE);
        self.channel.flush();
    }

    /// Sends an IPv4 packet to the client.
    fn send(&mut self, packet: &[u8]) {
        self.send_frame(&to_client(self.control.network().mac, packet));
    }

    /// The next frame that is more than the link's upkeep.
    fn try_receive(&mut self) -> Option<Vec<u8>> {
        loop {
            let (buffer, _) = self.channel.receive()?;
            let frame = self.channel.pool().bytes(&buffer).to_vec();
            self.channel.recycle(buffer);
            self.channel.flush();
            if !packet::is_link_upkeep(&frame) {
                return Some(frame);
            }
        }
    }

    fn receive(&mut self) -> Vec<u8> {
        eventually_some("a frame", || self.try_receive())
    }
}

fn code<T>(result: Result<T, Error>) -> Result<T, Code> {
    result.map_err(|error| match error {
        Error::Refused(refusal) => refusal.code,
        other => panic!("{other}"),
    })
}

fn to_client(source: [u8; 6], packet: &[u8]) -> Vec<u8> {
    [&CLIENT_MAC[..], &source, &[0x08, 0x00], packet].concat()
}

fn client_udp(net: &Network, port: u16) -> UdpSocket {
    let socket = net
        .client
        .run(|| UdpSocket::bind((CLIENT_V4, port)).unwrap());
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn next_datagram(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut bytes = [0; 2000];
    let (len, from) = socket.recv_from(&mut bytes).unwrap();
    (bytes[..len].to_vec(), from)
}

fn drops(net: &Network, reason: &str) -> u64 {
    net.status()["drops"][reason].as_u64().unwrap()
}

/// Runs `work` on a thread that is another user. It takes real root.
fn as_user<T: Send>(uid: u32, gid: u32, work: impl FnOnce() -> T + Send) -> T {
    use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};
    Host::here().run(|| {
        let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
        set_thread_groups(&[]).unwrap();
        set_thread_res_gid(gid, gid, gid).unwrap();
        set_thread_res_uid(uid, uid, uid).unwrap();
        work()
    })
}

fn with_config(text: &str) -> NetworkBuilder {
    std::fs::write("/run/usnetd.toml", text).unwrap();
    Network::tap().args("--config /run/usnetd.toml")
}

fn has_row(table: &str, cells: &[&str]) -> bool {
    table.lines().any(|line| {
        cells
            .iter()
            .all(|cell| line.split_whitespace().any(|word| word == *cell))
    })
}
