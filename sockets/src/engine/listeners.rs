//! TCP listeners, and the ports on which other processes listen too.
//!
//! On such a port a segment of an unknown connection, a *stray*, may be another process's, and a
//! reset would end that connection. The daemon says which ports are shared before it sends the first
//! stray, but on another path. So on a port that another process could join, strays are held until
//! the control socket has been read.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use usnet_packet::ParsedFrame;
use usnet_tcp::{Error, ListenerId, Options};

use super::{Claim, Engine};

/// Further strays get their reset when they come again.
const MAX_STRAYS: usize = 64;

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
    ports: HashMap<u16, Sharing>,
    strays: Vec<Stray>,
}

/// What is known of other processes on a port.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Sharing {
    /// The daemon has said that there are some.
    is_shared: bool,
    /// Some could come at any moment.
    is_joinable: bool,
}

/// A segment that has had no answer yet.
pub(crate) struct Stray {
    port: u16,
    from: IpAddr,
    to: IpAddr,
    segment: Vec<u8>,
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

    /// Takes the daemon's word on whether other processes hold `port` too.
    pub(crate) fn set_port_shared(&mut self, port: u16, is_shared: bool) {
        self.change_sharing(port, |sharing| sharing.is_shared = is_shared);
    }

    /// Takes note of whether other processes could come to hold `port` too, or we theirs.
    pub(crate) fn set_port_joinable(&mut self, port: u16, is_joinable: bool) {
        self.change_sharing(port, |sharing| sharing.is_joinable = is_joinable);
    }

    fn change_sharing(&mut self, port: u16, change: impl FnOnce(&mut Sharing)) {
        let mut sharing = self.listeners.ports.remove(&port).unwrap_or_default();
        change(&mut sharing);
        let is_silent = sharing != Sharing::default();
        self.tcp.set_port_shared(port, is_silent);
        if is_silent {
            self.listeners.ports.insert(port, sharing);
        }
    }

    pub(crate) fn has_strays(&self) -> bool {
        !self.listeners.strays.is_empty()
    }

    /// The strays so far, for [`Self::answer_strays`] once the daemon's news has been applied.
    pub(crate) fn take_strays(&mut self) -> Vec<Stray> {
        std::mem::take(&mut self.listeners.strays)
    }

    pub(crate) fn answer_strays(&mut self, strays: Vec<Stray>) {
        for Stray {
            port,
            from,
            to,
            segment,
        } in strays
        {
            let sharing = self.listeners.ports.get(&port).copied().unwrap_or_default();
            self.tcp.set_port_shared(port, sharing.is_shared);
            self.tcp.receive(self.ip.now, from, to, &segment);
            self.change_sharing(port, |_| ());
        }
    }
}

impl Listeners {
    /// Keeps a segment that TCP did not know, if it may yet deserve a reset.
    #[cold]
    pub(super) fn hold_stray(&mut self, frame: &ParsedFrame<'_>) {
        let [_, port] = frame.ports().unwrap_or_default();
        let is_in_doubt = self.ports.get(&port).is_some_and(|it| !it.is_shared);
        if is_in_doubt && self.strays.len() < MAX_STRAYS {
            self.strays.push(Stray {
                port,
                from: frame.source(),
                to: frame.destination(),
                segment: frame.transport().to_vec(),
            });
        }
    }
}
