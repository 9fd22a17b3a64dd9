//! What the launcher does, and how its children begin.

use std::collections::HashMap;
use std::error::Error;
use std::ffi::{CString, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::RecvFlags;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::de::DeserializeOwned;
use usnet_channel::control::transport;

use super::{Brief, Child, FLAG, LAUNCHER, Order, spawn};
use crate::config::Account;
use crate::exporter::Exporter;
use crate::sandbox;

type Outcome = Result<(), Box<dyn Error>>;

const SHIELD: &str = "shield";

/// The work of the launcher or of one of its children, if `args` ask for that.
pub(crate) fn run_if_asked(args: &[OsString]) -> Option<impl FnOnce() -> Outcome + use<>> {
    let name = match args {
        [_, flag, name] if flag == FLAG => name.to_str()?.to_owned(),
        _ => return None,
    };
    Some(move || {
        rustix::thread::set_name(&CString::new(format!("usnetd-{name}"))?)?;
        match name.as_str() {
            LAUNCHER => run_launcher(),
            _ => run_child(),
        }
    })
}

fn run_launcher() -> Outcome {
    let (brief, _) = receive::<Brief>()?;
    // A descriptor, since that process is no child of ours, and its number may go to another.
    let earlier_shield = brief.earlier_shield.and_then(Pid::from_raw);
    let earlier_shield = earlier_shield.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    sandbox::drop_privileges(brief.account.map(|(uid, gid)| Account { uid, gid }))?;
    let mut children = Children {
        running: HashMap::new(),
        earlier_shield,
    };
    while let Ok((order, descriptors)) = receive() {
        match order {
            Order::Start(child) => children.start(child, &descriptors),
            Order::StopShield => children.stop(SHIELD),
        }
    }
    children.running.remove(SHIELD);
    for name in Vec::from_iter(children.running.keys().copied()) {
        children.stop(name);
    }
    Ok(())
}

fn run_child() -> Outcome {
    let (child, mut descriptors) = receive()?;
    let mut next = || descriptors.pop().ok_or("a descriptor is missing");
    match child {
        Child::Shield { threads } => {
            let shield = usnet_shield::process::Shield::new(next()?, threads)?;
            sandbox::enter_child(child)?;
            Ok(shield.run(sandbox::log_to)?)
        }
        Child::Metrics => {
            let (for_status, for_stack, bound) = (next()?, next()?, next()?);
            let exporter = Exporter::new(bound, for_stack, for_status)?;
            sandbox::enter_child(child)?;
            Ok(exporter.run()?)
        }
    }
}

struct Children {
    running: HashMap<&'static str, std::process::Child>,
    earlier_shield: Option<OwnedFd>,
}

impl Children {
    fn start(&mut self, child: Child, descriptors: &[OwnedFd]) {
        let name = child.name();
        self.stop(name);
        let descriptors = Vec::from_iter(descriptors.iter().map(AsFd::as_fd));
        match spawn(name, &child, &descriptors) {
            Ok((_, process)) => drop(self.running.insert(name, process)),
            Err(error) => log::error!(
                "cannot start the {name} process: {error}; usnetd's user must be able to run usnetd"
            ),
        }
    }

    /// Killing fails only for a process that has ended already.
    fn stop(&mut self, name: &str) {
        if let Some(process) = self.earlier_shield.take_if(|_| name == SHIELD) {
            let _ = pidfd_send_signal(process, Signal::KILL);
        }
        if let Some(mut process) = self.running.remove(name) {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}

/// The next message from whoever started this process.
fn receive<T: DeserializeOwned>() -> Result<(T, Vec<OwnedFd>), Box<dyn Error>> {
    let mut buffer = [0; 256];
    let packet = transport::receive(io::stdin(), &mut buffer, RecvFlags::empty())
        .map_err(|_| format!("{FLAG} is for usnetd's own use; see usnetd --help"))?;
    Ok((serde_json::from_slice(packet.bytes)?, packet.descriptors))
}
