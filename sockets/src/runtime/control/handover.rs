//! Passes a closing listener's unaccepted connections to another process on the same port.
//!
//! Their clients believe themselves connected, and Linux would reset them. They travel in a memory
//! file that the daemon forwards: for each, its length in four bytes and then its own encoding.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use usnet_channel::control::Request;
use usnet_tcp::{ListenerId, Unaccepted};

use super::PATIENCE;
use super::session::{Change, Control};
use crate::counters::Dropped;
use crate::engine::{Claim, Engine};
use crate::runtime::Runtime;

/// TCP's limit on memory, which a listener's queue cannot have exceeded.
const MAX_FILE_LEN: usize = 1 << 30;
/// Enough turns to empty the channel, and an end under a flood.
const MAX_TURNS: usize = 256;

impl Control {
    /// Stops the new connections of a listener that is about to close, and hands its queue over, if
    /// its port is shared. The engine stands still meanwhile, for two of the daemon's replies.
    pub(in crate::runtime) fn hand_over(
        &mut self,
        runtime: &Runtime,
        engine: &mut Engine,
        (listener, claim): (ListenerId, Claim),
    ) {
        self.exchange(runtime);
        let Claim::Port(rule) = claim else { return };
        if !rule.port.is_some_and(|port| self.is_shared(port)) {
            return;
        }
        self.claims.stop_accepting(claim);
        if !self.await_idle(runtime, PATIENCE) {
            log::warn!(
                "usnetd does not answer, so the connections that were not accepted are reset"
            );
            return;
        }
        engine.set_time(runtime.clock());
        // Another process that is closing too may just have given us its queue.
        for change in self
            .changes
            .extract_if(.., |it| matches!(it, Change::HandedOver(_)))
        {
            if let Change::HandedOver(connections) = change {
                import(engine, connections);
            }
        }
        // The last SYNs that the switch gave us are on the channel by now.
        let _ = (0..MAX_TURNS).all(|_| engine.receive());
        engine.tcp.drain_listener(listener);
        let connections = engine.tcp.export_unaccepted(engine.now(), listener);
        if connections.is_empty() {
            return;
        }
        let is_refused = pack(&connections).map_or(true, |file| {
            self.ask(runtime, Request::HandOver { rule }, Some(file)) == Some(false)
        });
        if is_refused || !self.is_attached() {
            // Closing the listener then resets them, which is better than silence.
            import(engine, connections);
        }
    }
}

pub(super) fn import(engine: &mut Engine, connections: Vec<Unaccepted>) {
    for connection in connections {
        if engine.tcp.import(engine.now(), connection).is_err() {
            engine.ip.counters.count(Dropped::ClosedPort);
        }
    }
}

fn pack(connections: &[Unaccepted]) -> io::Result<OwnedFd> {
    let mut bytes = Vec::new();
    for connection in connections.iter().map(Unaccepted::to_bytes) {
        let len = u32::try_from(connection.len()).map_err(io::Error::other)?;
        bytes.extend(len.to_le_bytes());
        bytes.extend(connection);
    }
    let mut file = File::from(memfd_create("usnet-handover", MemfdFlags::CLOEXEC)?);
    file.write_all(&bytes)?;
    Ok(file.into())
}

pub(super) fn unpack(file: OwnedFd) -> io::Result<Vec<Unaccepted>> {
    let file = File::from(file);
    let len = usize::try_from(file.metadata()?.len()).ok();
    let len = len.filter(|&len| len <= MAX_FILE_LEN);
    let mut bytes = vec![0; len.ok_or(io::ErrorKind::FileTooLarge)?];
    file.read_exact_at(&mut bytes, 0)?;
    let mut connections = Vec::new();
    let mut rest = &bytes[..];
    while let Some((&len, after)) = rest.split_first_chunk() {
        let split = after.split_at_checked(u32::from_le_bytes(len) as usize);
        let (connection, after) = split.ok_or(io::ErrorKind::InvalidData)?;
        match Unaccepted::from_bytes(connection) {
            Some(connection) => connections.push(connection),
            None => log::warn!("a connection was handed over in an unknown format, and is lost"),
        }
        rest = after;
    }
    Ok(connections)
}
