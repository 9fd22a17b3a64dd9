//! Clients in a network namespace of their own.
//!
//! Such a client can show no proof, and must get no socket of the host's namespace: with one it
//! could reach the host's loopback. So the daemon reserves its ports, and keeps the sockets.

use usnet_channel::control::{Refusal, Rule};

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
}
