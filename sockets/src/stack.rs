//! A network stack, and the global one behind `bind` and `connect`.

use std::net::SocketAddr;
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
use crate::runtime::Runtime;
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
pub struct Stack(Arc<Owner>);

struct Owner {
    runtime: Arc<Runtime>,
    background: Option<JoinHandle<()>>,
    /// Whether the stack has ever had a link. From then on it never falls back to the kernel.
    has_link: AtomicBool,
    /// The global stack of a forked child, if this is its parent's.
    heir: OnceLock<Stack>,
}

// Only the thread's handle is not, and only the drop touches that.
impl RefUnwindSafe for Owner {}

impl Stack {
    /// The stack of the whole process, set up by the `USNET_*` environment variables on first use.
    pub fn global() -> io::Result<Self> {
        let stack = Self::implicit()?;
        stack.reach_link()?;
        Ok(stack.clone())
    }

    /// The global stack, which may not have reached the daemon: loopback sockets do without.
    pub(crate) fn implicit() -> io::Result<&'static Self> {
        static GLOBAL: OnceLock<Stack> = OnceLock::new();
        static STARTING: Mutex<()> = Mutex::new(());
        let mut global = &GLOBAL;
        while let Some(stack) = global.get() {
            if !stack.runtime().is_inherited() {
                return Ok(stack);
            }
            global = &stack.0.heir;
        }
        let _starting = STARTING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(stack) = global.get() {
            return Ok(stack);
        }
        let variable = |name: &str| Some(env::var_os(name)?.to_string_lossy().into_owned());
        let stack = Self::start(Settings::from_variables(variable)?)?;
        Ok(global.get_or_init(|| stack))
    }

    /// The settings of a new stack. Of the environment, only `USNET_SOCKET` counts.
    pub fn builder() -> StackBuilder {
        StackBuilder::default()
    }

    pub(crate) fn start(settings: Settings) -> io::Result<Self> {
        settings.check()?;
        let runtime = Runtime::new(settings)?;
        let wanted = runtime.settings.background_thread;
        Ok(Self(Arc::new(Owner {
            background: wanted.then(|| runtime.spawn_background()).transpose()?,
            runtime,
            has_link: AtomicBool::new(false),
            heir: OnceLock::new(),
        })))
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
        match runtime.control().attach(runtime) {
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
        (self.runtime()).inspect(|engine| engine.ip.routes().addresses.clone())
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
        self.runtime().inspect(|engine| engine.ip.counters.named())
    }

    /// What TCP has dropped, sent again and defended against.
    pub fn tcp_counters(&self) -> usnet_tcp::Counters {
        self.runtime().inspect(|engine| *engine.tcp.counters())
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

impl Drop for Owner {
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
