//! The calls that change what stacks hold, passed on to a matcher's own registry.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Place, Standalone};
use crate::{ClaimError, ClosedPorts, LinkId, Matcher, Quotas, Rule, StackId};

const NO_REGISTRY: Result<(), ClaimError> = Err(ClaimError::Invalid(
    "this matcher follows a `Registry`; make the change there",
));

impl Matcher {
    fn edit<T>(&mut self, edit: impl FnOnce(&mut Standalone) -> T) -> Option<T> {
        let standalone = self.standalone.as_mut()?;
        let result = edit(standalone);
        let table = standalone.registry.table();
        self.set_table(table);
        Some(result)
    }

    /// See [`Registry::add_stack`](crate::Registry::add_stack).
    #[deprecated(note = "use a `Registry`")]
    pub fn add_stack(&mut self, stack: StackId, user: u32, place: Place) -> Result<(), ClaimError> {
        let added = self.edit(|it| {
            it.registry.add_stack(stack, user)?;
            it.elsewhere.remove(&stack);
            if place == Place::Elsewhere {
                it.elsewhere.insert(stack);
                it.registry.leave_flows_to_another(stack);
            }
            Ok(())
        });
        added.unwrap_or(NO_REGISTRY)
    }

    /// See [`Registry::remove_stack`](crate::Registry::remove_stack).
    #[deprecated(note = "use a `Registry`")]
    pub fn remove_stack(&mut self, stack: StackId) {
        self.edit(|it| it.registry.remove_stack(stack));
    }

    /// See [`Registry::claim`](crate::Registry::claim).
    #[deprecated(note = "use a `Registry`")]
    pub fn claim(&mut self, stack: StackId, rule: Rule) -> Result<(), ClaimError> {
        self.edit(|it| it.registry.claim(stack, rule))
            .unwrap_or(NO_REGISTRY)
    }

    /// See [`Registry::release`](crate::Registry::release).
    #[deprecated(note = "use a `Registry`")]
    pub fn release(&mut self, stack: StackId, rule: &Rule) -> bool {
        self.edit(|it| it.registry.release(stack, rule)) == Some(true)
    }

    /// See [`Registry::set_kernel_rules`](crate::Registry::set_kernel_rules).
    #[deprecated(note = "use a `Registry`")]
    pub fn set_kernel_rules(&mut self, rules: &[Rule]) -> Result<(), ClaimError> {
        self.edit(|it| it.registry.set_kernel_rules(rules))
            .unwrap_or(NO_REGISTRY)
    }

    /// See [`Registry::claim_address`](crate::Registry::claim_address).
    #[deprecated(note = "use a `Registry`")]
    pub fn claim_address(&mut self, stack: StackId, address: IpAddr) -> Result<(), ClaimError> {
        self.edit(|it| it.registry.claim_address(stack, address))
            .unwrap_or(NO_REGISTRY)
    }

    /// See [`Registry::release_address`](crate::Registry::release_address).
    #[deprecated(note = "use a `Registry`")]
    pub fn release_address(&mut self, stack: StackId, address: IpAddr) -> bool {
        self.edit(|it| it.registry.release_address(stack, address)) == Some(true)
    }

    /// See [`Registry::join`](crate::Registry::join).
    #[deprecated(note = "use a `Registry`")]
    pub fn join(&mut self, stack: StackId, group: IpAddr) -> Result<(), ClaimError> {
        self.edit(|it| it.registry.join(stack, group))
            .unwrap_or(NO_REGISTRY)
    }

    /// See [`Registry::leave`](crate::Registry::leave).
    #[deprecated(note = "use a `Registry`")]
    pub fn leave(&mut self, stack: StackId, group: IpAddr) -> bool {
        self.edit(|it| it.registry.leave(stack, group)) == Some(true)
    }

    /// See [`Registry::set_addresses`](crate::Registry::set_addresses).
    #[deprecated(note = "use a `Registry`")]
    pub fn set_addresses(&mut self, addresses: &[IpNet]) {
        self.edit(|it| it.registry.set_addresses(addresses));
    }

    /// See [`Registry::set_mtu`](crate::Registry::set_mtu).
    #[deprecated(note = "use a `Registry`")]
    pub fn set_mtu(&mut self, mtu: u16) {
        self.edit(|it| it.registry.set_mtu(LinkId::FIRST, mtu));
    }

    /// See [`Registry::set_closed_ports`](crate::Registry::set_closed_ports).
    #[deprecated(note = "use a `Registry`")]
    pub fn set_closed_ports(&mut self, closed: ClosedPorts) {
        self.edit(|it| it.registry.set_closed_ports(closed));
    }

    /// See [`Registry::set_quotas`](crate::Registry::set_quotas).
    #[deprecated(note = "use a `Registry`")]
    pub fn set_quotas(&mut self, quotas: Quotas) {
        self.edit(|it| it.registry.set_quotas(quotas));
    }

    /// See [`Registry::set_user_quotas`](crate::Registry::set_user_quotas).
    #[deprecated(note = "use a `Registry`")]
    pub fn set_user_quotas(&mut self, user: u32, quotas: Quotas) {
        self.edit(|it| it.registry.set_user_quotas(user, quotas));
    }
}
