//! The description that ties an interface to its cards, for `ip link` and for `usnetd unbind`.

use usnet_tapdev::Link;

use super::Plan;
use crate::config::{LinkKind, Nic};

const PREFIX: &str = "usnetd ";

/// Such as `usnetd 0000:03:00.0 0000:03:00.1 vlan 100`.
pub(super) fn of(plan: &Plan) -> String {
    let mut words: Vec<_> = plan.nics.iter().map(Nic::to_string).collect();
    if let LinkKind::Vlan { id, .. } = plan.kind {
        words.push(format!("vlan {id}"));
    }
    format!("{PREFIX}{}", words.join(" "))
}

/// Whether a daemon made `interface` for `nic`, for a bond with it, or for a VLAN on either.
pub(super) fn rests_on(interface: &Link, nic: &Nic) -> bool {
    let words = (interface.alias.as_deref()).and_then(|alias| alias.strip_prefix(PREFIX));
    words.is_some_and(|words| words.split(' ').any(|word| word == nic.to_string()))
}
