//! Clients in a network namespace of their own.
//!
//! Such a client can show no proof, and must get no socket of the host's namespace: with one it
//! could reach the host's loopback. So the daemon reserves its ports and joins its groups, and keeps
//! the sockets.

use std::io;
use std::net::IpAddr;

use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};
use usnet_channel::control::{Code, Refusal, Rule};
use usnet_matcher::{LinkId, StackId};

use super::reservation::Proof;
use super::services::{Service, Services};

impl Services {
    /// A socket that keeps everyone else on the host from the port of `rule`.
    ///
    /// One user's containers have it in common, and the matcher decides whether they may share the
    /// port. With `SO_REUSEPORT` instead, it could join the listeners of the daemon's own user.
    pub(super) fn reserve_for_container(
        &self,
        service: &Service,
        rule: &Rule,
    ) -> Result<Proof, Refusal> {
        let mut alone = rule.without_flags();
        alone.shard = None;
        let is_sibling = |it: &&Service| {
            !rule.replies_only && it.connection.is_foreign && it.who.uid == service.who.uid
        };
        let siblings = self.table.values().filter(is_sibling);
        let held = siblings.flat_map(|it| &it.rules).find_map(|(held, proof)| {
            let key = |rule: &Rule| (rule.protocol, rule.address, rule.port, rule.replies_only);
            proof.as_ref().filter(|_| key(held) == key(rule))
        });
        match held {
            Some(proof) => proof.try_clone(),
            None => self.registrar.reserve(&alone).inspect(Proof::shrink),
        }
    }

    /// Has the host's kernel tell the link of a group, as other services do themselves.
    pub(super) fn join_for_container(
        &mut self,
        id: StackId,
        (link, interface): (LinkId, u32),
        group: IpAddr,
    ) -> Result<(), Refusal> {
        let service = self.attached(id)?;
        if !service.connection.is_foreign || !group.is_multicast() {
            return Ok(());
        }
        self.check_descriptors(service.who.uid, 1)?;
        let socket = member_of(group, interface).map_err(|error| {
            let message = format!("cannot join {group}: {error}; see usnetd's limits");
            Refusal::new(Code::Other, message)
        })?;
        if let Some(service) = self.get_mut(id) {
            service.memberships.insert((link, group), socket);
        }
        Ok(())
    }
}

fn member_of(group: IpAddr, interface: u32) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address((group, 0).into()), Type::DGRAM, None)?;
    match group {
        IpAddr::V4(group) => {
            socket.join_multicast_v4_n(&group, &InterfaceIndexOrAddress::Index(interface))?
        }
        IpAddr::V6(group) => socket.join_multicast_v6(&group, interface)?,
    }
    Ok(socket)
}
