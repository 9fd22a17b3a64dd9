//! A running program or service.

use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fs, mem};

use rustix::process::{Pid, Signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::isolation::is_harness_chatter;
use crate::service::{read_message, write_message};
use crate::{eventually, eventually_some};

static QUIET: AtomicBool = AtomicBool::new(false);

/// Keeps processes' output in their [`Process::log`] only, for programs that own the terminal.
pub(crate) fn keep_quiet() {
    QUIET.store(true, Ordering::Relaxed);
}

/// The command for a line of words, split at spaces.
pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().expect("an empty command"));
    command.args(words);
    command
}

/// Sends a signal to a process that one of the test's own has started.
#[track_caller]
pub fn signal(pid: u32, signal: Signal) {
    let pid = Pid::from_raw(pid.cast_signed()).expect("not a process ID");
    rustix::process::kill_process(pid, signal).unwrap();
}

/// A program or service that a [`Host`](crate::Host) started. Dropping it kills it.
#[must_use = "dropping a process kills it"]
pub struct Process {
    name: String,
    pid: Pid,
    child: Mutex<Child>,
    log: Arc<Mutex<String>>,
    logger: JoinHandle<()>,
    outgoing: UnixStream,
    incoming: Mutex<BufReader<UnixStream>>,
}

impl Process {
    #[track_caller]
    pub(crate) fn start(
        name: &str,
        command: &mut Command,
        spawn: impl FnOnce(&mut Command) -> io::Result<Child>,
    ) -> Self {
        let (outgoing, theirs) = UnixStream::pair().unwrap();
        let (output, writer) = io::pipe().unwrap();
        command.stdin(OwnedFd::from(theirs));
        command.stdout(writer.try_clone().unwrap()).stderr(writer);
        let child = spawn(command).unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        // The command holds the child's ends, which would hide its exit from ours.
        command.stdin(Stdio::null());
        command.stdout(Stdio::null()).stderr(Stdio::null());

        let name = format!("{name} {}", child.id());
        let log = Arc::default();
        let logger = thread::spawn({
            let (name, log) = (name.clone(), Arc::clone(&log));
            move || copy_lines(&name, output, &log)
        });
        Self {
            name,
            pid: Pid::from_child(&child),
            child: Mutex::new(child),
            log,
            logger,
            incoming: Mutex::new(BufReader::new(outgoing.try_clone().unwrap())),
            outgoing,
        }
    }

    /// The process ID, as every process of the test sees it.
    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid().cast_unsigned()
    }

    /// Sends a signal.
    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        assert!(self.is_running(), "{} has ended", self.name);
        rustix::process::kill_process(self.pid, signal).unwrap();
    }

    /// Sends SIGSTOP and waits until every thread stands still.
    #[track_caller]
    pub fn pause(&self) {
        self.signal(Signal::STOP);
        eventually("a process to stop", || {
            let mut statuses = self.of_each_thread("status");
            statuses.all(|status| status.contains("State:\tT"))
        });
    }

    /// Sends SIGCONT.
    #[track_caller]
    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    /// Sends SIGKILL and waits for the end.
    pub fn kill(&self) {
        let mut child = self.child.lock().unwrap();
        child.kill().and_then(|()| child.wait()).unwrap();
    }

    /// Whether the process is still there.
    pub fn is_running(&self) -> bool {
        self.exit_status().is_none()
    }

    /// Waits until the process has ended and its log is complete.
    #[track_caller]
    pub fn wait(&self) -> ExitStatus {
        eventually_some(&format!("{} to end", self.name), || {
            self.exit_status().filter(|_| self.logger.is_finished())
        })
    }

    /// Waits for the end, which must be a success.
    #[track_caller]
    pub fn finish(&self) {
        let status = self.wait();
        assert!(status.success(), "{} failed ({status})", self.name);
    }

    /// All that the process has printed, on either stream.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Waits until the process has printed `text`.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        eventually(&format!("{} to print {text:?}", self.name), || {
            self.log().contains(text)
        });
    }

    /// Sends a value to the service's [`hear`](crate::hear).
    #[track_caller]
    pub fn tell(&self, message: &impl Serialize) {
        if let Err(error) = write_message(&self.outgoing, message) {
            self.lost(&error);
        }
    }

    /// Waits for a value from the service's [`tell`](crate::tell).
    #[track_caller]
    pub fn hear<T: DeserializeOwned>(&self) -> T {
        let message = read_message(&mut *self.incoming.lock().unwrap());
        match message {
            Ok(message) => message,
            Err(error) => self.lost(&error),
        }
    }

    /// The processor time used so far, by threads that have ended too.
    pub fn cpu_time(&self) -> Duration {
        cpu_time(self.pid).unwrap_or_else(|| panic!("{} has ended", self.name))
    }

    /// The memory in use, shared pages included.
    pub fn resident_bytes(&self) -> u64 {
        let sizes = self.read_proc("statm");
        let pages: u64 = sizes.split(' ').nth(1).unwrap().parse().unwrap();
        pages * rustix::param::page_size() as u64
    }

    /// The number of open file descriptors.
    pub fn open_descriptors(&self) -> usize {
        let path = format!("/proc/{}/fd", self.pid());
        fs::read_dir(path).unwrap().count()
    }

    /// The number of shared mappings, of which each channel takes one. Private ones are left out,
    /// since the allocator makes and keeps them as it likes.
    pub fn mappings(&self) -> usize {
        let maps = self.read_proc("maps");
        let permissions = maps.lines().filter_map(|line| line.split(' ').nth(1));
        permissions.filter(|flags| flags.ends_with('s')).count()
    }

    fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().unwrap()
    }

    fn read_proc(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.pid())).unwrap()
    }

    fn of_each_thread(&self, file: &str) -> impl Iterator<Item = String> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
        threads.filter_map(move |thread| fs::read_to_string(thread.ok()?.path().join(file)).ok())
    }

    #[track_caller]
    fn lost(&self, error: &io::Error) -> ! {
        let name = &self.name;
        if error.kind() == io::ErrorKind::InvalidData {
            panic!("{name} said something unexpected: {error}");
        }
        panic!("{name} ended early ({})\n{}", self.wait(), self.log());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

fn copy_lines(name: &str, output: io::PipeReader, log: &Mutex<String>) {
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        if !QUIET.load(Ordering::Relaxed) && !is_harness_chatter(&line) {
            eprintln!("[{name}] {line}");
        }
        log.lock().unwrap().extend([&line, "\n"]);
    }
}

/// The processor time of all other processes in these namespaces, whoever started them.
pub fn cpu_time_of_others() -> Duration {
    let names = fs::read_dir("/proc").unwrap().flatten();
    let pids = names.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    let others = pids.filter(|&pid| pid != rustix::process::getpid());
    others.filter_map(cpu_time).sum()
}

#[allow(unsafe_code)]
fn cpu_time(pid: Pid) -> Option<Duration> {
    let mut clock = 0;
    // SAFETY: all zeroes is a valid `timespec`, and both calls write only to the locals given them.
    let (failed, time) = unsafe {
        let mut time: libc::timespec = mem::zeroed();
        let failed = libc::clock_getcpuclockid(pid.as_raw_pid(), &raw mut clock) != 0
            || libc::clock_gettime(clock, &raw mut time) != 0;
        (failed, time)
    };
    let time = Duration::from_secs(time.tv_sec.cast_unsigned())
        + Duration::from_nanos(time.tv_nsec.cast_unsigned());
    (!failed).then_some(time)
}
