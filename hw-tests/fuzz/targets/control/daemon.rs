//! A real daemon on threads of the fuzzer, so that its coverage guides it, with a silent card.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;
use std::{env, process, thread};

use rustix::event::{EventfdFlags, eventfd};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::UnshareFlags;
use usnet_channel::control::DEFAULT_SOCKET;
use usnet_fuzz::MAC;
use usnetd::nic::{
    Arrival, Control, Frame, Nic, QueuePair, Receiver, SendError, Status, Transmitter,
};

pub const LEGACY_SOCKET: &str = "/run/legacy";

/// Moves into private namespaces, and starts the daemon there. No other thread may run yet.
pub fn start() {
    // SAFETY: the descriptor table stays shared, so every descriptor stays valid.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWNS) }
        .expect("cannot create namespaces; run this target as root");
    mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )
    .unwrap();
    mount("tmpfs", "/run", "tmpfs", MountFlags::empty(), c"mode=755").unwrap();

    thread::spawn(|| {
        let silent = || Box::new(Silent(eventfd(0, EventfdFlags::CLOEXEC).unwrap()));
        let workers =
            env::var("USNET_FUZZ_WORKERS").map_or(1, |count| count.parse().expect("a number"));
        let queues = (0..workers).map(|_| QueuePair {
            receiver: silent(),
            transmitter: silent(),
        });
        let queues = queues.collect();
        let nic = Nic {
            mac: MAC,
            queues,
            control: silent(),
        };
        let line = format!(
            "usnetd run --nic tap:none --address 192.0.2.1/24 --address 2001:db8::1/64 \
             --kernel-port tcp:22 --legacy-socket {LEGACY_SOCKET}"
        );
        let status = usnetd::run_on(nic, line.split(' ').map(Into::into));
        // The daemon has taken the signal that was meant to stop the fuzzer.
        assert_eq!(status, process::ExitCode::SUCCESS);
        process::exit(0);
    });
    while !Path::new(DEFAULT_SOCKET).exists() {
        thread::sleep(Duration::from_millis(10));
    }
}

struct Silent(OwnedFd);

impl AsFd for Silent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Receiver for Silent {
    fn receive(&mut self, _: &mut dyn FnMut(&[Arrival<'_>])) -> usize {
        0
    }

    fn arm(&mut self) -> bool {
        true
    }
}

impl Transmitter for Silent {
    fn has_room(&mut self) -> bool {
        true
    }

    fn send(&mut self, _: &Frame<'_>) -> Result<(), SendError> {
        Ok(())
    }

    fn flush(&mut self) -> bool {
        false
    }
}

impl Control for Silent {
    fn status(&self) -> Status {
        Status {
            link_mbps: Some(10_000),
            ..Status::default()
        }
    }

    fn set_mtu(&mut self, _: u16) {}
}
