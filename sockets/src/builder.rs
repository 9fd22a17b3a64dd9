//! The settings of an explicit [`Stack`].

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ipnet::IpNet;
use rustix::io::Errno;
use usnet_channel::control::Shard;

use crate::device::{Cable, Device, Port};
use crate::engine::Interest;
use crate::error::Error;
use crate::runtime::Mode;
use crate::settings::{Attachment, Settings};
use crate::stack::Stack;

const DHCP_PATIENCE: Duration = Duration::from_secs(30);

/// Builds a [`Stack`]. By default it shares the host's addresses through usnetd.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct StackBuilder(Settings);

impl StackBuilder {
    /// Attaches to the daemon that listens at `path`.
    pub fn control_socket(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.attachment = Attachment::Daemon(path.into());
        self
    }

    /// Attaches first through a control connection that is open already. For usnetd's own
    /// processes; not a stable interface.
    #[doc(hidden)]
    pub fn control_connection(mut self, connection: OwnedFd) -> Self {
        self.0.connection = Arc::new(Mutex::new(Some(connection)));
        self
    }

    /// Uses no daemon, but the TAP interface `name`, which is created if need be. The kernel is the
    /// host at its other end.
    pub fn tap(mut self, name: &str) -> Self {
        self.0.attachment = Attachment::Tap(name.to_owned());
        self
    }

    /// Uses no daemon, and takes `interface` away from the kernel for as long as the stack lasts.
    pub fn macvtap(mut self, interface: &str) -> Self {
        self.0.attachment = Attachment::Macvtap(interface.to_owned());
        self
    }

    /// Adds an address of the stack's own, in place of the shared ones. The daemon asks for root
    /// or a grant.
    pub fn address(mut self, address: IpNet) -> Self {
        self.0.addresses.push(address);
        self
    }

    /// Adds a default route.
    pub fn gateway(mut self, gateway: IpAddr) -> Self {
        self.0.gateways.push(gateway);
        self
    }

    /// Gets an IPv4 address and a gateway by DHCP, on a TAP or macvtap. Building waits up to 30
    /// seconds for the first lease.
    pub fn dhcp(mut self) -> Self {
        self.0.dhcp = true;
        self
    }

    /// Whether a thread drives the stack while no socket call does, as it does by default. If not,
    /// see [`Stack::drive`].
    pub fn background_thread(mut self, on: bool) -> Self {
        self.0.background_thread = on;
        self
    }

    /// Whether a waiting thread spins for as long as it waits, instead of going to sleep.
    pub fn busy_poll(mut self, on: bool) -> Self {
        self.0.busy_poll = on;
        self
    }

    /// Whether the Tokio runtimes that use the stack have I/O enabled, so that frames can wake them
    /// directly. Untold, the stack tries: without I/O that makes Tokio panic once, harmlessly but
    /// for the panic hook, and with `panic = "abort"` it assumes that they have none.
    pub fn tokio_io(mut self, enabled: bool) -> Self {
        self.0.tokio_io = Some(enabled);
        self
    }

    /// Pins the background thread to these CPUs, and any thread that calls [`Stack::pin_thread`].
    /// Shards take one each, in turn.
    pub fn cpus(mut self, cpus: impl IntoIterator<Item = usize>) -> Self {
        self.0.cpus = cpus.into_iter().collect();
        self
    }

    /// Makes the stack share `index`, from 0, of `count` equal shares of each port that it binds.
    /// The other shards may be in other processes of the same user.
    pub fn shard(mut self, index: u16, count: u16) -> Self {
        self.0.shard = Some(Shard { index, count });
        self
    }

    /// Whether TCP listeners share their ports with those of the same user that say so too, as with
    /// `SO_REUSEPORT`. A new process can then listen before the old one stops, and is given the
    /// connections that the old one has not accepted.
    pub fn reuse_port(mut self, on: bool) -> Self {
        self.0.reuse_port = on;
        self
    }

    /// Bounds the memory for the data of all TCP connections, which is 1 GiB by default. Each shard
    /// has a limit of its own.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.0.memory_limit = Some(bytes);
        self
    }

    /// Whether checksums and segmentation are left to the switch or device, as they are by default.
    pub fn offloads(mut self, on: bool) -> Self {
        self.0.offloads = on;
        self
    }

    /// Whether sockets are the kernel's for as long as no daemon has been found.
    pub fn kernel_fallback(mut self, on: bool) -> Self {
        self.0.kernel_fallback = on;
        self
    }

    /// Whether the kernel's stack carries the traffic of the host's other interfaces, in and out.
    pub fn other_interfaces(mut self, on: bool) -> Self {
        self.0.other_interfaces = on;
        self
    }

    /// Starts the stack.
    pub fn build(self) -> io::Result<Stack> {
        let [stack] = Stack::start([self.0])?;
        match &stack.runtime().settings.attachment {
            Attachment::Daemon(_) | Attachment::Memory => {}
            Attachment::Tap(name) => plug(&stack, name, Port::tap(name)?)?,
            Attachment::Macvtap(name) => plug(&stack, name, Port::macvtap(name)?)?,
        }
        stack.reach_link()?;
        Ok(stack)
    }

    /// Starts this stack and `other`, joined by a cable in memory as in [`Stack::pair`]. Each needs
    /// an [address](Self::address). Both last until the last socket of either is dropped.
    pub fn build_pair(self, other: Self) -> io::Result<(Stack, Stack)> {
        let stacks = Stack::start([self, other].map(|builder| Settings {
            attachment: Attachment::Memory,
            ..builder.0
        }))?;
        for (stack, cable) in stacks.iter().zip(Cable::pair()?) {
            plug(stack, "a pair of stacks", Port::memory(cable))?;
        }
        Ok(stacks.into())
    }

    /// Starts `count` stacks that share no lock, for a thread each.
    ///
    /// Bind the same address on every one of them. Each then gets its share of the port's peers.
    pub fn build_shards(self, count: usize) -> io::Result<Vec<Stack>> {
        let count = u16::try_from(count).ok().filter(|count| *count > 0);
        let count = count.ok_or(Error::Settings("there must be 1 to 65,535 shards"))?;
        let shards = (0..count).map(|index| self.clone().shard(index, count).build());
        shards.collect()
    }
}

fn plug(stack: &Stack, name: &str, port: Port) -> io::Result<()> {
    let runtime = stack.runtime();
    let (device, channel) = Device::new(port, &runtime.settings)?;
    runtime.plug(device, channel)?;
    let patience = Mode::Block(Some(DHCP_PATIENCE));
    let leased = runtime.run(patience, Interest::Anything, |engine| {
        match engine.awaits_lease() {
            true => Err(Errno::AGAIN.into()),
            false => Ok(()),
        }
    });
    leased.map_err(|_| Error::NoLease(name.to_owned()).into())
}
