//! The standard network: a server behind `usnetd`, and a client at the other end of its cable.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;
use std::process::{Command, ExitStatus};

use smoltcp::wire::EthernetProtocol;
use usnet_channel::control::Client;

use crate::{Host, Process, Signal, Wire, command, eventually, eventually_some, packet, signal};

/// The address that the server's kernel and services share, in a /24.
pub const SERVER_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
/// The client, which is also the server's gateway.
pub const CLIENT_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
/// The address that the server's kernel and services share, in a /64.
pub const SERVER_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);
/// The client, which is also the server's gateway.
pub const CLIENT_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2);
/// The client's MAC address, which survives a restart of the daemon.
pub const CLIENT_MAC: [u8; 6] = [0x02, 0, 0, 0, 0, 0x02];
/// The client's interface.
pub const CABLE: &str = "cable";
/// The interface of the server's kernel.
pub const KERNEL_INTERFACE: &str = "usnet0";
/// The daemon's default socket. Each test has a `/run` of its own.
pub const CONTROL_SOCKET: &str = "/run/usnetd/control";

/// Holds a burst while the daemon waits for a processor.
const CABLE_QUEUE: u32 = 16_384;
const SHIELD_FLAG: &str = "--shield";

/// A server whose card belongs to `usnetd`, and a client at the other end of the cable.
pub struct Network {
    /// The host of the thread that started the network.
    pub server: Host,
    /// An ordinary Linux host.
    pub client: Host,
    daemon: Process,
    command: Command,
    mac: [u8; 6],
}

/// A [`Network`] that has not been started yet.
#[must_use]
pub struct NetworkBuilder {
    command: Command,
    addresses: bool,
}

impl NetworkBuilder {
    fn on(nic: &str) -> Self {
        Self {
            command: command(&format!("usnetd run --nic {nic}:{CABLE}")),
            addresses: true,
        }
    }

    /// Adds flags for `usnetd run`, split at spaces.
    pub fn args(mut self, flags: &str) -> Self {
        self.command.args(flags.split_whitespace());
        self
    }

    /// Adds `--shield`. The network then waits for the shield whenever it starts a daemon.
    pub fn shield(self) -> Self {
        self.args(SHIELD_FLAG)
    }

    /// Sets a variable in the daemon's environment.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    /// Leaves out `--address` and `--gateway`.
    pub fn without_addresses(mut self) -> Self {
        self.addresses = false;
        self
    }

    /// Starts the daemon on the calling thread's host, and returns once the link is up.
    #[track_caller]
    pub fn start(mut self) -> Network {
        if self.addresses {
            self = self
                .args(&format!("--address {SERVER_V4}/24 --gateway {CLIENT_V4}"))
                .args(&format!("--address {SERVER_V6}/64 --gateway {CLIENT_V6}"));
        }
        let server = Host::here();
        let mut network = Network {
            daemon: server.start(&mut self.command),
            command: self.command,
            client: Host::new("client"),
            server,
            mac: [0; 6],
        };
        network.plug_in();
        network
    }
}

impl Network {
    /// The usual network, on the software card.
    #[track_caller]
    pub fn start() -> Self {
        Self::model().start()
    }

    /// A network in which the driver runs the software card.
    pub fn model() -> NetworkBuilder {
        NetworkBuilder::on("model")
    }

    /// A network with no card or driver, and offloads on its cable.
    pub fn tap() -> NetworkBuilder {
        NetworkBuilder::on("tap")
    }

    /// The daemon that was started last.
    pub fn daemon(&self) -> &Process {
        &self.daemon
    }

    /// Ends the daemon with SIGTERM.
    #[track_caller]
    pub fn stop_daemon(&mut self) -> ExitStatus {
        self.daemon.signal(Signal::TERM);
        self.daemon.wait()
    }

    /// Ends the daemon with SIGKILL.
    pub fn kill_daemon(&mut self) {
        self.daemon.kill();
    }

    /// Starts the daemon again with the same flags, and returns once the link is up.
    #[track_caller]
    pub fn start_daemon(&mut self) {
        assert!(!self.daemon.is_running(), "the daemon is still running");
        self.daemon = self.server.start(&mut self.command);
        self.plug_in();
    }

    /// Runs `usnetd` on the server with these arguments, split at spaces, and returns its output.
    #[track_caller]
    pub fn cli(&self, arguments: &str) -> String {
        let output = self
            .server
            .output(&mut command(&format!("usnetd {arguments}")));
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "usnetd {arguments}: {errors}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// The output of `usnetd status --json`.
    #[track_caller]
    pub fn status(&self) -> serde_json::Value {
        serde_json::from_str(&self.cli("status --json")).unwrap()
    }

    /// Waits until a shield is running, and returns its process ID.
    #[track_caller]
    pub fn shield_pid(&self) -> u32 {
        let pid = eventually_some("the shield", || self.status()["shield"]["pid"].as_u64());
        pid.try_into().unwrap()
    }

    /// Sends a signal to the running shield, and returns its process ID.
    #[track_caller]
    pub fn signal_shield(&self, which: Signal) -> u32 {
        let pid = self.shield_pid();
        signal(pid, which);
        pid
    }

    /// The card's MAC address.
    pub fn server_mac(&self) -> [u8; 6] {
        self.mac
    }

    /// The client's end of the cable, until the daemon ends: it sends to the card and captures what
    /// the card sends.
    pub fn cable(&self) -> Wire {
        self.client.wire(CABLE)
    }

    /// Captures what reaches the server's kernel.
    pub fn usnet0(&self) -> Wire {
        self.server.wire(KERNEL_INTERFACE)
    }

    /// Takes the client's end of the cable down, or brings it up again with its addresses.
    pub fn set_cable(&self, up: bool) {
        if up {
            let addresses = [format!("{CLIENT_V4}/24"), format!("{CLIENT_V6}/64")];
            self.client
                .configure(CABLE, &[&addresses[0], &addresses[1]]);
        } else {
            let index = self.client.link(CABLE).index;
            self.client.netlink().set_up(index, false).unwrap();
        }
    }

    /// An IP packet as a frame from the client to the server.
    pub fn frame(&self, packet: &[u8]) -> Vec<u8> {
        let protocol = match packet.first().map(|byte| byte >> 4) {
            Some(6) => EthernetProtocol::Ipv6,
            _ => EthernetProtocol::Ipv4,
        };
        packet::from_client(self.mac, protocol, packet)
    }

    /// Waits for a daemon that has just been started, and moves its cable to the client.
    #[track_caller]
    fn plug_in(&mut self) {
        eventually("the daemon's socket", || {
            if !self.daemon.is_running() {
                let status = self.daemon.wait();
                panic!("the daemon ended ({status})\n{}", self.daemon.log());
            }
            is_answered(CONTROL_SOCKET)
        });
        let (mut netlink, cable) = (self.server.netlink(), self.server.link(CABLE).index);
        netlink.set_up(cable, false).unwrap();
        netlink.set_mac(cable, CLIENT_MAC).unwrap();
        netlink.set_queue_len(cable, CABLE_QUEUE).unwrap();
        netlink
            .move_to_namespace(cable, self.client.as_fd())
            .unwrap();
        self.set_cable(true);
        eventually("link", || self.server.link(KERNEL_INTERFACE).carrier);
        self.mac = self.server.link(KERNEL_INTERFACE).mac.unwrap();
        if self.command.get_args().any(|flag| flag == SHIELD_FLAG) {
            self.shield_pid();
        }
    }
}

/// The socket proves nothing: a killed daemon leaves it behind, and a new one has it before its threads.
fn is_answered(path: &str) -> bool {
    Client::connect(path.as_ref()).is_ok()
}
