//! A network namespace, and running things in it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::panic;
use std::process::{Command, Output};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, Socket, Type};
use usnet_tapdev::{Address, Link, Netlink};

use crate::{PATIENCE, Process, Wire, eventually_some, isolation, programs, service};

/// A host with a kernel network stack of its own. It goes away with its last user.
#[derive(Clone)]
pub struct Host {
    namespace: Arc<File>,
    account: Option<(u32, u32)>,
    environment: Vec<(String, String)>,
}

/// What an interface has carried, as its kernel counts it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Counters {
    /// Frames that reached the kernel.
    pub rx_packets: u64,
    /// Their size.
    pub rx_bytes: u64,
    /// Frames that the kernel sent.
    pub tx_packets: u64,
    /// Their size.
    pub tx_bytes: u64,
}

impl Host {
    /// The host that the calling thread is on.
    #[track_caller]
    pub fn here() -> Self {
        assert!(isolation::is_inside(), "call this within `isolated`");
        Self {
            namespace: Arc::new(File::open("/proc/thread-self/ns/net").unwrap()),
            account: None,
            environment: Vec::new(),
        }
    }

    /// A new host with only a loopback interface. Its IPv6 addresses are usable at once.
    #[track_caller]
    pub fn new(name: &str) -> Self {
        let host = Self::here().run(|| {
            isolation::unshare(UnshareFlags::NEWNET)
                .unwrap_or_else(|error| panic!("cannot create the host {name}: {error}"));
            raise_loopback();
            Self::here()
        });
        host.sysctl("net.ipv6.conf.default.accept_dad", "0");
        host
    }

    /// The same host, starting its programs and services as another user. That needs real root.
    pub fn as_user(&self, uid: u32, gid: u32) -> Self {
        Self {
            account: Some((uid, gid)),
            ..self.clone()
        }
    }

    /// The same host, starting its programs and services with a variable set.
    pub fn with_env(&self, name: &str, value: &str) -> Self {
        let mut host = self.clone();
        host.environment.push((name.into(), value.into()));
        host
    }

    /// Runs `work` on a thread on this host. Sockets made there stay there, whoever uses them.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let outcome = thread::scope(|scope| scope.spawn(|| self.enter(work)).join());
        outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))
    }

    /// Like [`Host::run`], without waiting.
    pub fn thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let host = self.clone();
        thread::spawn(move || host.enter(work))
    }

    /// Runs `service` as a process of its own, and waits until it calls [`ready`](crate::ready).
    #[track_caller]
    pub fn spawn(&self, service: fn()) -> Process {
        let process = self.start_named("service", &mut service::plain_command(service));
        process.hear::<()>();
        process
    }

    /// Like [`Host::spawn`], with an argument.
    #[track_caller]
    pub fn spawn_with<A: Serialize + DeserializeOwned>(
        &self,
        argument: A,
        service: fn(A),
    ) -> Process {
        let process = self.start_named("service", &mut service::command(service));
        process.tell(&argument);
        process.hear::<()>();
        process
    }

    /// Starts a program. `usnetd` and the shipped examples, as `example-NAME`, are on its path.
    #[track_caller]
    pub fn start(&self, command: &mut Command) -> Process {
        let name = command.get_program().to_string_lossy().into_owned();
        self.start_named(&name, command)
    }

    /// Runs a program to its end.
    #[track_caller]
    pub fn output(&self, command: &mut Command) -> Output {
        let output = self.run(|| self.prepare(command).output());
        output.unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()))
    }

    /// Runs each line of `script` as a command that must succeed, and returns all that they print.
    #[track_caller]
    pub fn script(&self, script: &str) -> String {
        let mut printed = String::new();
        for line in script.lines() {
            let output = self.output(&mut crate::command(line));
            assert!(output.status.success(), "{line}: {output:?}");
            printed += &String::from_utf8_lossy(&output.stdout);
        }
        printed
    }

    /// Connects a kernel socket, trying until something listens. Its reads and writes time out.
    #[track_caller]
    pub fn connect(&self, to: impl Into<SocketAddr>) -> TcpStream {
        let to = to.into();
        let stream = eventually_some(&format!("a connection to {to}"), || {
            match self.run(|| TcpStream::connect_timeout(&to, Duration::from_secs(5))) {
                Err(error) if error.kind() == ErrorKind::InvalidInput => panic!("{to}: {error}"),
                attempt => attempt.ok(),
            }
        });
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    /// Connects a kernel socket that is bound to `from`, at one attempt. Its reads time out.
    #[track_caller]
    pub fn connect_from(&self, from: SocketAddr, to: SocketAddr) -> TcpStream {
        let socket =
            self.run(|| Socket::new(Domain::for_address(from), Type::STREAM, None).unwrap());
        socket.bind(&from.into()).unwrap();
        socket.connect_timeout(&to.into(), PATIENCE).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.into()
    }

    /// Starts an echo server on this host's kernel, on threads of the test, and returns its address.
    #[track_caller]
    pub fn kernel_echo(&self, address: impl Into<SocketAddr>) -> SocketAddr {
        let address = address.into();
        let listener = self.run(|| TcpListener::bind(address)).unwrap();
        let address = listener.local_addr().unwrap();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                thread::spawn(move || io::copy(&mut &stream, &mut &stream));
            }
        });
        address
    }

    /// A netlink socket for this host's interfaces, addresses and routes.
    pub fn netlink(&self) -> Netlink {
        self.run(|| Netlink::open().unwrap())
    }

    /// The present state of an interface.
    #[track_caller]
    pub fn link(&self, interface: &str) -> Link {
        self.netlink().link(interface).unwrap()
    }

    /// Brings an interface up with these addresses, such as `192.0.2.9/24`.
    #[track_caller]
    pub fn configure(&self, interface: &str, addresses: &[&str]) {
        let (mut netlink, index) = (self.netlink(), self.link(interface).index);
        netlink.set_up(index, true).unwrap();
        for address in addresses {
            let address = Address::new(index, address.parse().unwrap());
            netlink.add_address(&address).unwrap();
        }
    }

    /// Joins two hosts with a veth pair. The two names must differ.
    #[track_caller]
    pub fn join(&self, interface: &str, other: &Self, other_interface: &str) {
        let mut netlink = self.netlink();
        let (_, theirs) = netlink.add_veth(interface, other_interface).unwrap();
        netlink
            .move_to_namespace(theirs.index, other.as_fd())
            .unwrap();
    }

    /// Changes one of this host's network settings, such as `net.ipv4.ip_forward`.
    #[track_caller]
    pub fn sysctl(&self, name: &str, value: &str) {
        assert!(
            name.starts_with("net."),
            "{name} is shared by the whole machine"
        );
        let path = format!("/proc/sys/{}", name.replace('.', "/"));
        let written = self.run(|| fs::write(path, value));
        written.unwrap_or_else(|error| panic!("cannot set {name}: {error}"));
    }

    /// An interface's counters.
    #[track_caller]
    pub fn counters(&self, interface: &str) -> Counters {
        let link = self.link(interface);
        Counters {
            rx_packets: link.rx_packets,
            rx_bytes: link.rx_bytes,
            tx_packets: link.tx_packets,
            tx_bytes: link.tx_bytes,
        }
    }

    /// Raw access to an interface.
    #[track_caller]
    pub fn wire(&self, interface: &str) -> Wire {
        let index = self.link(interface).index;
        self.run(|| Wire::open(index))
    }

    /// A socket that sends frames out of an interface, each behind a virtio-net header.
    #[track_caller]
    pub fn offloading_sender(&self, interface: &str) -> socket2::Socket {
        let index = self.link(interface).index;
        self.run(|| Wire::offloading_sender(index))
    }

    fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let network = Some(LinkNameSpaceType::Network);
        rustix::thread::move_into_link_name_space(self.as_fd(), network).unwrap();
        work()
    }

    #[track_caller]
    fn start_named(&self, name: &str, command: &mut Command) -> Process {
        Process::start(name, self.prepare(command), |command| {
            self.run(|| command.spawn())
        })
    }

    fn prepare<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        if let Some((uid, gid)) = self.account {
            command.uid(uid).gid(gid);
        }
        command.envs(self.environment.iter().cloned());
        command.env("PATH", programs::search_path())
    }
}

impl AsFd for Host {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }
}

pub(crate) fn raise_loopback() {
    Host::here().configure("lo", &[]);
}
