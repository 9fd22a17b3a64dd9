//! The claims on the ports of an address, and whose a packet is by them.

use std::sync::Arc;

use crate::address::{Address, Tuple, has_ports};
use crate::keyed::Keyed;
use crate::tracker::Flow;
use crate::{Role, Rule, Shard, Sharing, StackId};

/// Tells a claim from every other, and from those that came shortly before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ClaimId(pub(crate) u32);

/// A rule that is in force.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub(crate) id: ClaimId,
    pub(crate) stack: StackId,
    /// The stack's user, or `None` for the kernel.
    pub(crate) user: Option<u32>,
    pub(crate) rule: Rule,
    /// Where a range of the kernel's ends, which starts at the rule's port.
    pub(crate) last_port: Option<u16>,
    /// Whether it lets in only what is on a flow.
    pub(crate) needs_flow: bool,
    pub(crate) sharing: Sharing,
    /// Whether it is draining, or another stack may have a connection that this one covers.
    pub(crate) has_sharers: bool,
    /// The one address that it covers, if it names one.
    pub(crate) address: Option<Address>,
    /// Whether it covers IPv6, and IPv4.
    pub(crate) families: [bool; 2],
    /// Whether it names no remote address or port, and no shard.
    pub(crate) is_for_all: bool,
    /// Where each worker counts its packets.
    pub(crate) counter: usize,
}

impl Claim {
    /// Where its packets are counted, and under which name.
    #[inline(always)]
    pub(crate) fn counter(&self) -> (usize, ClaimId) {
        (self.counter, self.id)
    }

    /// The port under which [`Ports`] keeps it.
    pub(crate) fn filed_under(&self) -> u16 {
        self.rule
            .port
            .filter(|_| self.last_port.is_none())
            .unwrap_or(0)
    }

    /// Whether it is a range that has `port`.
    pub(crate) fn spans(&self, port: u16) -> bool {
        let range = self.rule.port.zip(self.last_port);
        range.is_some_and(|(first, last)| (first..=last).contains(&port))
    }

    #[inline(always)]
    pub(crate) fn is_listener(&self) -> bool {
        self.rule.role == Role::Listener
    }

    #[inline(always)]
    pub(crate) fn has_family_of(&self, address: Address) -> bool {
        self.families[usize::from(address.is_v4())]
    }

    #[inline(always)]
    pub(crate) fn covers(&self, local: Address) -> bool {
        match self.address {
            Some(address) => address == local,
            None => self.has_family_of(local),
        }
    }

    /// Whether the stack may send to the remote end of `tuple`. Any shard may send to any remote.
    #[inline(always)]
    fn may_send_to(&self, tuple: &Tuple) -> bool {
        self.is_for_all || self.names(tuple.remote, tuple.remote_port)
    }

    /// Whether the stack gets what the remote end of `tuple` sends.
    #[inline(always)]
    pub(crate) fn hears(&self, tuple: &Tuple) -> bool {
        self.is_for_all || self.hears_some(tuple.remote, [tuple.local_port, tuple.remote_port])
    }

    #[inline(never)]
    fn hears_some(&self, remote: Address, ports: [u16; 2]) -> bool {
        let is_its_share = |shard: Shard| share_of(remote, ports, shard.count) == shard.index;
        self.names(remote, ports[1]) && self.rule.shard.is_none_or(is_its_share)
    }

    #[inline(never)]
    fn names(&self, remote: Address, port: u16) -> bool {
        self.rule
            .remote
            .is_none_or(|net| net.contains(&remote.ip()))
            && self.rule.remote_port.is_none_or(|named| named == port)
    }
}

/// Which of `count` shares a connection falls in. The hash has no secret: a connection must find
/// its shard again after the switch restarts.
#[expect(clippy::cast_possible_truncation, reason = "it is below `count`")]
pub(crate) fn share_of(remote: Address, [local_port, remote_port]: [u16; 2], count: u16) -> u16 {
    let ports = u64::from(remote_port) << 16 | u64::from(local_port);
    let hash = Keyed::PUBLIC.hash(remote, ports) & 0xffff_ffff;
    ((hash * u64::from(count)) >> 32) as u16
}

type Page<T> = [Option<Arc<T>>; 256];

/// Claims by their port, in the order in which they were made. Port 0 has those that name none,
/// or a range.
#[derive(Clone)]
pub(crate) struct Ports(Arc<Page<Page<[Claim]>>>);

impl Ports {
    pub(crate) fn new() -> Self {
        Self(Arc::new([const { None }; 256]))
    }

    #[inline(always)]
    pub(crate) fn on(&self, port: u16) -> &[Claim] {
        let [high, low] = port.to_be_bytes().map(usize::from);
        let claims = self.0[high].as_ref().and_then(|page| page[low].as_deref());
        claims.unwrap_or_default()
    }

    /// Whether `port` of `local` is in `range`, and no service has it.
    #[inline(never)]
    fn leaves_to(&self, range: &Claim, local: Address, port: u16) -> bool {
        let takes_it = |claim: &Claim| {
            claim.stack != range.stack
                && claim.rule.protocol == range.rule.protocol
                && claim.covers(local)
        };
        range.spans(port) && !self.on(port).iter().any(takes_it)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Claim> {
        let pages = self.0.iter().flatten();
        pages.flat_map(|page| page.iter().flatten().flat_map(|claims| claims.iter()))
    }

    /// Replaces the claims on `port`. No clone of these ports sees the change.
    pub(crate) fn set(&mut self, port: u16, claims: &[Claim]) {
        let [high, low] = port.to_be_bytes().map(usize::from);
        let pages = Arc::make_mut(&mut self.0);
        let page = pages[high].get_or_insert_with(|| Arc::new([const { None }; 256]));
        Arc::make_mut(page)[low] = (!claims.is_empty()).then(|| claims.into());
        pages[high].take_if(|page| page.iter().all(Option::is_none));
    }
}

/// The claims on the local end of one tuple.
#[derive(Clone, Copy)]
pub(crate) struct Port<'a> {
    ports: Option<&'a Ports>,
    tuple: Tuple,
}

impl<'a> Port<'a> {
    #[inline(always)]
    pub(crate) fn new(ports: Option<&'a Ports>, tuple: Tuple) -> Self {
        Self { ports, tuple }
    }

    /// The first claim that passes `test`: among those that name the port, and then the others.
    #[inline(always)]
    pub(crate) fn find(&self, mut test: impl FnMut(&Claim) -> bool) -> Option<&'a Claim> {
        let (ports, mut port) = (self.ports?, self.tuple.local_port);
        loop {
            for claim in ports.on(port) {
                let applies = claim.rule.protocol == self.tuple.protocol
                    && (port != 0
                        || claim.last_port.is_none()
                        || ports.leaves_to(claim, self.tuple.local, self.tuple.local_port));
                if applies && claim.covers(self.tuple.local) && test(claim) {
                    return Some(claim);
                }
            }
            if port == 0 {
                return None;
            }
            port = 0;
        }
    }

    /// The claim that lets the remote end in without a flow.
    #[inline(always)]
    pub(crate) fn listener(&self) -> Option<&'a Claim> {
        self.find(
            #[inline(always)]
            |claim| !claim.needs_flow && claim.hears(&self.tuple),
        )
    }

    /// The claim under which `stack` may send to the remote end.
    #[inline(always)]
    pub(crate) fn sender(&self, stack: StackId) -> Option<&'a Claim> {
        self.find(
            #[inline(always)]
            |claim| claim.stack == stack && claim.may_send_to(&self.tuple),
        )
    }

    /// The oldest claim of a service.
    #[inline(always)]
    pub(crate) fn service(&self) -> Option<&'a Claim> {
        self.find(
            #[inline(always)]
            |claim| claim.stack != StackId::KERNEL,
        )
    }

    /// Of the services that share a listener's port, those that may have the connection: for a
    /// request, one of those that take new connections, and for any other segment all.
    pub(crate) fn sharers(&self, is_request: bool) -> Vec<&'a Claim> {
        let claims = self.listener().zip(self.ports);
        let claims = claims.map(|(first, ports)| ports.on(first.rule.port.unwrap_or(0)));
        let mut sharers: Vec<_> = claims.unwrap_or_default().iter().collect();
        sharers.retain(|claim| {
            claim.has_sharers
                && claim.covers(self.tuple.local)
                && claim.hears(&self.tuple)
                && !(is_request && claim.sharing == Sharing::Draining)
        });
        let ports = [self.tuple.local_port, self.tuple.remote_port];
        match u16::try_from(sharers.len()) {
            Ok(count @ 2..) if is_request => {
                vec![sharers[usize::from(share_of(self.tuple.remote, ports, count))]]
            }
            _ => sharers,
        }
    }

    /// The stack that has `flow`, with its claim if it is a service. None has a flow that has
    /// outlived its claim, or its socket in the kernel.
    #[inline(always)]
    pub(crate) fn owner(&self, flow: &Flow) -> Option<(StackId, Option<&'a Claim>)> {
        let claim = self.find(
            #[inline(always)]
            |claim| claim.id == flow.holder.claim(),
        );
        if !flow.holder.is_kernel() {
            return Some((claim?.stack, claim));
        }
        // A service that came after the kernel last sent has shown that the socket is gone.
        let is_left_over = has_ports(self.tuple.protocol)
            && flow.state.may_be_stale()
            && claim.is_none()
            && self.service().is_some();
        (!is_left_over).then_some((StackId::KERNEL, None))
    }
}
