//! A network stack, and the global one behind `bind` and `connect`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::panic::RefUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{env, fmt, io, mem};

use ipnet::IpNet;
use usnet_channel::control;

use crate::address::{ToSocketAddrs, first_success};
use crate::builder::StackBuilder;
use crate::engine::Engine;
use crate::runtime::Runtime;
use crate::runtime::event_loop::HasRuntime;
use crate::runtime::process::ProcessLocal;
use crate::settings::Settings;
use crate::userspace::{TcpListener, TcpStream, UdpSocket};

/// A TCP/IP stack: one channel to usnetd, or a device of its own, and the sockets on it.
///
/// Most programs need none, because `TcpListener::bind` and its kin use the [global](Self::global)
/// one. A stack lasts until its last clone and its last socket are dropped. That drop waits up to
/// ten seconds for peers to acknowledge what was written.
///
/// ```no_run
/// let stack = usnet_sockets::Stack::builder().control_socket("/run/usnetd/second").build()?;
/// let listener = stack.tcp_listen("[::]:8080")?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone)]
pub struct Stack(Arc<Shared>);

struct Shared {
    runtime: Arc<Runtime>,
    /// Whether the stack has ever had a link. From then on it never falls back to the kernel.
    has_link: AtomicBool,
    /// This stack, or both of a pair, which end together.
    _running: Arc<[Running]>,
}

/// Ends a stack when it is dropped.
struct Running {
    runtime: Arc<Runtime>,
    background: Option<JoinHandle<()>>,
}

// Only the thread's handle is not, and only the drop touches that.
impl RefUnwindSafe for Running {}

#[derive(Default)]
struct Global {
    stack: OnceLock<Stack>,
    starting: Mutex<()>,
}

impl Stack {
    /// The stack of the whole process, set up by the `USNET_*` environment variables on first use.
    pub fn global() -> io::Result<Self> {
        let stack = Self::implicit()?;
        stack.reach_link()?;
        Ok(stack.clone())
    }

    /// The global stack, which may not have reached the daemon: loopback sockets do without.
    pub(crate) fn implicit() -> io::Result<&'static Self> {
        static GLOBAL: ProcessLocal<Global> = ProcessLocal::new();
        let global = GLOBAL.get();
        if let Some(stack) = global.stack.get() {
            return Ok(stack);
        }
        let _starting = global
            .starting
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(stack) = global.stack.get() {
            return Ok(stack);
        }
        let variable = |name: &str| Some(env::var_os(name)?.to_string_lossy().into_owned());
        let [stack] = Self::start([Settings::from_variables(variable)?])?;
        Ok(global.stack.get_or_init(|| stack))
    }

    /// The settings of a new stack. Of the environment, only `USNET_SOCKET` counts.
    pub fn builder() -> StackBuilder {
        StackBuilder::default()
    }

    /// Two stacks that are joined by a cable in memory, for tests. They need no privilege and no
    /// daemon, and reach nothing but each other and the kernel's loopback.
    ///
    /// The first has `192.0.2.1` and `2001:db8::1`, and the second `192.0.2.2` and `2001:db8::2`.
    /// [`StackBuilder::build_pair`] takes other addresses and settings.
    ///
    /// ```
    /// use std::io::Write;
    ///
    /// let (server, client) = usnet_sockets::Stack::pair()?;
    /// let listener = server.tcp_listen("0.0.0.0:80")?;
    /// client.tcp_connect("192.0.2.1:80")?.write_all(b"hello")?;
    /// assert_eq!(std::io::read_to_string(listener.accept()?.0)?, "hello");
    /// # std::io::Result::Ok(())
    /// ```
    pub fn pair() -> io::Result<(Self, Self)> {
        let host = |number: u8| {
            let v4 = Ipv4Addr::new(192, 0, 2, number);
            let v6 = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number.into());
            (Self::builder())
                .address(IpNet::new_assert(v4.into(), 24))
                .address(IpNet::new_assert(v6.into(), 64))
        };
        host(1).build_pair(host(2))
    }

    /// Starts stacks that last until the last of them is dropped.
    pub(crate) fn start<const N: usize>(settings: [Settings; N]) -> io::Result<[Self; N]> {
        let running = settings.into_iter().map(Running::start);
        let running: Arc<[Running]> = running.collect::<io::Result<_>>()?;
        Ok(std::array::from_fn(|index| {
            Self(Arc::new(Shared {
                runtime: running[index].runtime.clone(),
                has_link: AtomicBool::new(false),
                _running: running.clone(),
            }))
        }))
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    /// Reaches the daemon on first use. Returns false if the kernel is to stand in for it.
    pub(crate) fn reach_link(&self) -> io::Result<bool> {
        use io::ErrorKind::{ConnectionRefused, NotFound};
        let runtime = self.runtime();
        runtime.check_caller()?;
        if self.0.has_link.load(Ordering::Acquire) {
            return Ok(true);
        }
        match runtime.attach() {
            Ok(()) => self.0.has_link.store(true, Ordering::Release),
            Err(control::Error::Unreachable { source, .. })
                if runtime.settings.kernel_fallback
                    && matches!(source.kind(), NotFound | ConnectionRefused) =>
            {
                return Ok(false);
            }
            Err(error) => return Err(error.into()),
        }
        Ok(true)
    }

    /// [`TcpListener::bind`] on this stack.
    pub fn tcp_listen(&self, address: impl ToSocketAddrs) -> io::Result<TcpListener> {
        first_success(address, |address| TcpListener::open(self, address))
    }

    /// Listens on a socket that another process has bound. Unless `claims_port`, only the kernel
    /// serves it. For usnetd's own processes; not a stable interface.
    #[doc(hidden)]
    pub fn tcp_listen_on(
        &self,
        bound: std::net::TcpListener,
        claims_port: bool,
    ) -> io::Result<TcpListener> {
        TcpListener::adopt(self, bound, claims_port)
    }

    /// [`TcpStream::connect`] on this stack.
    pub fn tcp_connect(&self, address: impl ToSocketAddrs) -> io::Result<TcpStream> {
        first_success(address, |address| TcpStream::open(self, address, None))
    }

    /// [`TcpStream::connect_timeout`] on this stack.
    pub fn tcp_connect_timeout(
        &self,
        address: &SocketAddr,
        timeout: Duration,
    ) -> io::Result<TcpStream> {
        TcpStream::open(self, *address, Some(timeout))
    }

    /// [`UdpSocket::bind`] on this stack.
    pub fn udp_bind(&self, address: impl ToSocketAddrs) -> io::Result<UdpSocket> {
        first_success(address, |address| UdpSocket::open(self, address))
    }

    /// The addresses on which the stack receives from the link.
    pub fn addresses(&self) -> Vec<IpNet> {
        self.report(|engine| engine.ip.routes().addresses.clone())
    }

    /// Receives, sends and runs timers until a socket may have become ready, or the time is up.
    ///
    /// A stack with no background thread works only within calls such as this, so a program with
    /// non-blocking sockets calls it whenever it has nothing to do. It returns at once if a socket
    /// may have become ready since it was last called.
    pub fn drive(&self, timeout: Option<Duration>) {
        self.runtime().drive(timeout);
    }

    /// Moves the calling thread to the stack's [CPUs](StackBuilder::cpus), if it was given any.
    pub fn pin_thread(&self) -> io::Result<()> {
        Ok(self.runtime().settings.pin_thread()?)
    }

    /// How many packets the stack has dropped outside TCP, by reason.
    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        self.report(|engine| engine.ip.counters.named().collect())
    }

    /// What TCP has dropped, sent again and defended against.
    pub fn tcp_counters(&self) -> usnet_tcp::Counters {
        self.report(|engine| *engine.tcp.counters())
    }

    /// A forked child's copy of a stack has nothing to report.
    fn report<T: Default>(&self, look: impl FnOnce(&mut Engine) -> T) -> T {
        match self.runtime().is_inherited() {
            true => T::default(),
            false => self.runtime().inspect(look),
        }
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Stack"))
            .field("attachment", &self.runtime().settings.attachment)
            .field("addresses", &self.addresses())
            .finish()
    }
}

impl HasRuntime for Stack {
    fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }
}

impl Running {
    fn start(settings: Settings) -> io::Result<Self> {
        settings.check()?;
        let runtime = Runtime::new(settings)?;
        let wanted = runtime.settings.background_thread;
        Ok(Self {
            background: wanted.then(|| runtime.spawn_background()).transpose()?,
            runtime,
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.runtime.is_inherited() {
            return mem::forget((self.runtime.clone(), self.background.take()));
        }
        self.runtime.stop_background();
        // A waker that the background thread calls can drop the last socket.
        if let Some(background) = self.background.take()
            && background.thread().id() != thread::current().id()
        {
            let _ = background.join();
        }
        self.runtime.shut_down();
    }
}
