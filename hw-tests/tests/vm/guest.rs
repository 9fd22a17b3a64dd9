//! A running virtual machine, and the shell inside it.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tempfile::TempDir;
use usnet_ixgbe_model::Spec;

use crate::port::Port;
use crate::toolbox::{INITRAMFS, PROGRAMS, Toolbox};

/// No boot lasts longer, even on a very busy machine.
const BOOT_LIMIT: Duration = Duration::from_secs(1800);
/// Nor does any one step. Emulation makes a busy machine slower still.
pub(crate) const PATIENCE: Duration = Duration::from_secs(300);

/// Waits until `condition` holds. `what` completes the sentence "gave up waiting for".
pub(crate) fn patiently(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while !condition()? {
        ensure!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

/// The hardware to emulate.
pub(crate) struct Machine {
    pub(crate) cards: Vec<Spec>,
    /// Whether each card has both its ports, as two functions of one device.
    pub(crate) two_ports: bool,
    pub(crate) cpus: u32,
    pub(crate) iommu_bits: u32,
    pub(crate) interrupt_remapping: bool,
}

impl Machine {
    pub(crate) fn with(cards: impl IntoIterator<Item = Spec>) -> Self {
        Self {
            cards: cards.into_iter().collect(),
            two_ports: false,
            cpus: 1,
            iommu_bits: 48,
            interrupt_remapping: true,
        }
    }
}

pub(crate) struct Guest {
    pub(crate) ports: Vec<Port>,
    qemu: Child,
    input: ChildStdin,
    output: Receiver<Vec<u8>>,
    unread: RefCell<String>,
    /// Set once the shell has failed to answer, after which nothing more can be asked of it.
    lost: Cell<bool>,
    deadline: Instant,
    pub(crate) verbose: bool,
    /// Holds the cards' sockets, and the logs of QEMU and the guest.
    files: TempDir,
}

impl Guest {
    /// Starts QEMU. The shell's first words are those of a command that has succeeded.
    pub(crate) fn start(toolbox: &Toolbox, machine: Machine, verbose: bool) -> Result<Self> {
        let files = tempfile::tempdir_in("/run")?;
        let mut command = qemu_command(toolbox, &machine, &files.path().join("guest.log"));
        let mut ports = Vec::new();
        for (bus, spec) in (1..).zip(machine.cards) {
            let slot = format!(
                "pcie-root-port,id=slot{bus},chassis={bus},addr={:x}",
                bus + 3
            );
            command.args(["-device", &slot]);
            for (function, port) in Port::of_card(spec, machine.two_ports, bus, files.path())?
                .into_iter()
                .enumerate()
            {
                // Posted writes would queue without bound behind a driver that polls.
                let device = json!({
                    "driver": "vfio-user-pci", "bus": format!("slot{bus}"), "x-no-posted-writes": true,
                    "addr": format!("0.{function}"), "multifunction": machine.two_ports,
                    "x-msg-timeout": 60_000, "socket": { "type": "unix", "path": port.socket },
                });
                command.args(["-device", &device.to_string()]);
                ports.push(port);
            }
        }
        let log = File::create(files.path().join("qemu.log"))?;
        let mut qemu = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log)
            .spawn()?;
        let (input, mut serial) = qemu
            .stdin
            .take()
            .zip(qemu.stdout.take())
            .context("no pipes")?;
        let (sender, output) = mpsc::channel();
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(len @ 1..) = serial.read(&mut bytes)
                && sender.send(bytes[..len].to_vec()).is_ok()
            {}
        });
        Ok(Self {
            ports,
            qemu,
            input,
            output,
            unread: RefCell::default(),
            lost: Cell::new(false),
            deadline: Instant::now() + BOOT_LIMIT,
            verbose,
            files,
        })
    }

    /// Types a line, for the shell or for the program that it is running.
    pub(crate) fn type_line(&self, line: &str) -> Result<()> {
        if self.verbose {
            println!("$ {line}");
        }
        writeln!(&self.input, "{line}").context("QEMU has ended")
    }

    /// Returns all that the guest prints before `mark`.
    pub(crate) fn read_until(&self, mark: &str) -> Result<String> {
        let deadline = self.deadline.min(Instant::now() + PATIENCE);
        let mut unread = self.unread.borrow_mut();
        loop {
            if let Some((before, after)) = unread.split_once(mark) {
                let before = before.to_owned();
                *unread = after.to_owned();
                if self.verbose {
                    println!("{}", before.trim_end());
                }
                return Ok(before);
            }
            let left = deadline
                .checked_duration_since(Instant::now())
                .ok_or(RecvTimeoutError::Timeout);
            match left.and_then(|left| self.output.recv_timeout(left)) {
                Ok(bytes) => unread.push_str(&String::from_utf8_lossy(&bytes)),
                Err(error) => {
                    self.lost.set(true);
                    let cause = if error == RecvTimeoutError::Timeout {
                        "time ran out"
                    } else {
                        "QEMU ended"
                    };
                    bail!("{cause} before the guest printed {mark:?}; it printed:\n{unread}");
                }
            }
        }
    }

    /// Waits for the current command to end. Returns whether it succeeded, and its output.
    pub(crate) fn outcome(&self) -> Result<(bool, String)> {
        let output = self.read_until("<<<")?;
        Ok((
            self.read_until(">>>\n")? == "0",
            output.trim_end().to_owned(),
        ))
    }

    /// Runs a shell command that may fail.
    pub(crate) fn attempt(&self, command: &str) -> Result<(bool, String)> {
        self.type_line(command)?;
        self.outcome()
            .with_context(|| format!("`{command}` did not end"))
    }

    /// Runs a shell command that must succeed, and returns its output.
    pub(crate) fn run(&self, command: &str) -> Result<String> {
        let (succeeded, output) = self.attempt(command)?;
        ensure!(succeeded, "`{command}` failed:\n{output}");
        Ok(output)
    }

    /// Runs a shell command that must fail, with words that include `reason`.
    pub(crate) fn is_refused(&self, command: &str, reason: &str) -> Result<()> {
        let (succeeded, output) = self.attempt(command)?;
        ensure!(
            !succeeded && output.contains(reason),
            "`{command}` should fail and mention {reason:?}:\n{output}"
        );
        Ok(())
    }

    /// Starts a command that prints to the guest's log, and returns its process ID.
    pub(crate) fn spawn(&self, command: &str) -> Result<String> {
        self.run(&format!("{command} > /dev/ttyS0 2>&1 & echo $!"))
    }

    /// Repeats a shell command until it succeeds.
    pub(crate) fn wait_for(&self, command: &str) -> Result<()> {
        patiently(&format!("`{command}` to succeed"), || {
            Ok(self.attempt(command)?.0)
        })
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.lost.get()
    }

    /// Whether the guest's kernel or a background program has printed `text`.
    pub(crate) fn has_logged(&self, text: &str) -> bool {
        fs::read_to_string(self.files.path().join("guest.log")).is_ok_and(|log| log.contains(text))
    }

    /// The last lines that QEMU and the guest have logged.
    pub(crate) fn logs(&self) -> String {
        let tail = |name| {
            let log = fs::read_to_string(self.files.path().join(name)).unwrap_or_default();
            let lines: Vec<_> = log
                .lines()
                .map(|line| format!("{name}: {line}\n"))
                .collect();
            lines[lines.len().saturating_sub(25)..].concat()
        };
        tail("qemu.log") + &tail("guest.log")
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.qemu.kill().and_then(|()| self.qemu.wait());
    }
}

fn qemu_command(toolbox: &Toolbox, machine: &Machine, guest_log: &Path) -> Command {
    let Machine {
        cpus,
        iommu_bits,
        interrupt_remapping,
        ..
    } = machine;
    let remapping = if *interrupt_remapping { "on" } else { "off" };
    // The cards reach the guest's memory through its memfd, and learn the IOMMU's mappings only in
    // caching mode.
    let hardware = format!(
        "-nodefaults -nic none -display none -no-reboot -accel tcg -cpu max -smp {cpus} -m 1G \
         -object memory-backend-memfd,id=ram,size=1G,share=on -machine q35,memory-backend=ram \
         -device intel-iommu,intremap={remapping},aw-bits={iommu_bits},caching-mode=on \
         -serial file:{} -serial stdio -initrd {INITRAMFS}",
        guest_log.display()
    );
    let mut qemu = toolbox.qemu();
    qemu.args(hardware.split(' '))
        .arg("-kernel")
        .arg(toolbox.kernel());
    // Strict mode unmaps at once, so that DMA into a freed buffer is a fault. The timer check and
    // the detectors of lockups and stalls misjudge a busy host.
    qemu.args([
        "-append",
        "console=ttyS0 loglevel=4 panic=-1 intel_iommu=on iommu.strict=1 \
         no_timer_check nosoftlockup rcupdate.rcu_cpu_stall_suppress=1 \
         mitigations=off cryptomgr.notests",
    ]);
    for (tag, path) in [("usr", toolbox.usr()), ("programs", PROGRAMS.into())] {
        let path = path.display().to_string().replace(',', ",,");
        let share = format!(
            "local,path={path},mount_tag={tag},security_model=none,readonly=on,multidevs=remap"
        );
        qemu.args(["-virtfs", &share]);
    }
    qemu
}
