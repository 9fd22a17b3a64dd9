//! TCP listeners, and the ports on which other processes listen too.

use std::collections::HashMap;
use std::net::SocketAddr;

use usnet_tcp::{Error, ListenerId, Options};

use super::{Claim, Engine};

/// One of TCP's listeners. The sockets that reuse a port within one stack share it, and its queue.
struct Listening {
    local: (SocketAddr, bool),
    reuse_port: bool,
    slots: Vec<usize>,
    claim: Option<Claim>,
}

#[derive(Default)]
pub(super) struct Listeners {
    by_id: HashMap<ListenerId, Listening>,
    /// For each port that is shared or may be about to be, the number of reasons to think so.
    shared_ports: HashMap<u16, usize>,
}

impl Engine {
    /// Has the socket of `slot` listen on an address, for IPv6 only or not.
    pub(crate) fn listen(
        &mut self,
        slot: usize,
        local: (SocketAddr, bool),
        backlog: usize,
        reuse_port: bool,
    ) -> Result<ListenerId, Error> {
        let mut all = self.listeners.by_id.iter_mut();
        if reuse_port
            && let Some((&id, it)) = all.find(|(_, it)| it.reuse_port && it.local == local)
        {
            it.slots.push(slot);
            return Ok(id);
        }
        let id = (self.tcp).listen(local.0, local.1, backlog, Options::default())?;
        let listening = Listening {
            local,
            reuse_port,
            slots: vec![slot],
            claim: None,
        };
        self.listeners.by_id.insert(id, listening);
        Ok(id)
    }

    /// Takes the socket of `slot` off its listener. After the last, unaccepted connections are reset.
    pub(crate) fn stop_listening(&mut self, id: ListenerId, slot: usize) {
        if self.is_last_socket(id) {
            self.listeners.by_id.remove(&id);
            self.tcp.close_listener(id);
        } else if let Some(listening) = self.listeners.by_id.get_mut(&id) {
            listening.slots.retain(|&other| other != slot);
        }
    }

    pub(crate) fn is_last_socket(&self, id: ListenerId) -> bool {
        (self.listeners.by_id.get(&id)).is_some_and(|listening| listening.slots.len() == 1)
    }

    pub(crate) fn set_listener_claim(&mut self, id: ListenerId, claim: Claim) {
        if let Some(listening) = self.listeners.by_id.get_mut(&id) {
            listening.claim = Some(claim);
        }
    }

    /// The listeners whose ports the switch has granted.
    pub(crate) fn claimed_listeners(&self) -> impl Iterator<Item = (ListenerId, Claim)> {
        (self.listeners.by_id.iter()).filter_map(|(&id, listening)| Some((id, listening.claim?)))
    }

    pub(super) fn wake_acceptors(&mut self, id: ListenerId) {
        for &slot in self
            .listeners
            .by_id
            .get(&id)
            .map_or(&[][..], |it| &it.slots)
        {
            self.slots[slot].wake_readers(&mut self.woken);
        }
        self.note_activity();
    }

    /// Stops resetting unknown connections on `port`, since they may be another process's.
    pub(crate) fn share_port(&mut self, port: u16) {
        *self.listeners.shared_ports.entry(port).or_default() += 1;
        self.tcp.set_port_shared(port, true);
    }

    /// Undoes one [`Self::share_port`].
    pub(crate) fn unshare_port(&mut self, port: u16) {
        match self.listeners.shared_ports.get_mut(&port) {
            Some(reasons) if *reasons > 1 => *reasons -= 1,
            _ => {
                self.listeners.shared_ports.remove(&port);
                self.tcp.set_port_shared(port, false);
            }
        }
    }
}
