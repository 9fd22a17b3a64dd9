//! A flow: the two ends of an exchange that a stack has begun, and whose it is.

use super::FlowState;
use crate::Table;
use crate::address::{Address, Tuple};
use crate::keyed::Keyed;
use crate::table::{Claim, ClaimId, Site};

/// The seconds for which a forwarded connection that nothing lists may be silent (RFC 5382 5).
const UNLISTED_SILENCE: u32 = 124 * 60;

/// A [`Tuple`] with the local address as its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(Rust, packed)]
pub(crate) struct FlowKey {
    pub(crate) remote: Address,
    pub(crate) site: Site,
    pub(crate) local_port: u16,
    pub(crate) remote_port: u16,
    pub(crate) protocol: u8,
}

impl FlowKey {
    #[inline(always)]
    pub(crate) fn new(site: Site, tuple: &Tuple) -> Self {
        Self {
            remote: tuple.remote,
            site,
            local_port: tuple.local_port,
            remote_port: tuple.remote_port,
            protocol: tuple.protocol,
        }
    }

    #[inline(always)]
    pub(super) fn hash(self, keyed: &Keyed) -> u64 {
        let rest = u64::from(self.protocol) << 48
            | u64::from(self.site.0) << 32
            | u64::from(self.remote_port) << 16
            | u64::from(self.local_port);
        keyed.hash(self.remote, rest)
    }
}

/// Whose a flow is: a service's by one of its claims, or the kernel's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Holder(u32);

impl Holder {
    const KERNEL: u32 = 1 << 31;
    /// The kernel has the connection itself, although the shield is raised.
    const EXEMPT: u32 = 1 << 30;
    /// No [`ClaimId`] is higher, or zero.
    pub(crate) const MAX_CLAIM: u32 = Self::EXEMPT - 2;
    /// The kernel, which forwards the flow and has never listed it.
    pub(crate) const UNLISTED: Self = Self(Self::KERNEL | (Self::MAX_CLAIM + 1));

    #[inline(always)]
    pub(crate) fn service(claim: &Claim) -> Self {
        Self(claim.id.0)
    }

    /// The kernel, which sends in spite of a service's `claim` on the port if there is one.
    #[inline]
    pub(crate) fn kernel(claim: Option<&Claim>) -> Self {
        Self(Self::KERNEL | claim.map_or(0, |claim| claim.id.0))
    }

    #[inline(always)]
    pub(crate) fn is_kernel(self) -> bool {
        self.0 & Self::KERNEL != 0
    }

    pub(crate) fn is_exempt(self) -> bool {
        self.0 & Self::EXEMPT != 0
    }

    pub(crate) fn exempt_if(self, is_exempt: bool) -> Self {
        Self(self.0 & !Self::EXEMPT | if is_exempt { Self::EXEMPT } else { 0 })
    }

    #[inline(always)]
    pub(crate) fn claim(self) -> ClaimId {
        ClaimId(self.0 & !(Self::KERNEL | Self::EXEMPT))
    }
}

/// Half a cache line, so that finding it costs one miss.
#[derive(Clone, Copy, Debug)]
#[repr(align(32))]
pub(crate) struct Flow {
    pub(crate) key: FlowKey,
    pub(crate) state: FlowState,
    pub(crate) holder: Holder,
    /// The second from which its timeout counts.
    pub(crate) since: u32,
}

const _: () = assert!(size_of::<Flow>() == 32);

impl Flow {
    /// The claim that holds a service's flow, if that is still in force.
    pub(crate) fn claim<'a>(&self, table: &'a Table) -> Option<&'a Claim> {
        let ports = table.ports(self.key.site)?;
        let mut claims = ports.on(self.key.local_port).iter().chain(ports.on(0));
        claims.find(|claim| Holder::service(claim) == self.holder)
    }

    /// Whether it has not expired. The kernel has had no socket for one that follows its socket and
    /// is older than `listed_since`.
    #[inline(always)]
    pub(super) fn is_live(&self, listed_since: u32, now: u32) -> bool {
        let silence = now.saturating_sub(self.since);
        let is_gone = self.holder.is_kernel()
            && self.state.follows_socket()
            && self.since < listed_since
            // A kernel may forward without connection tracking.
            && (self.holder != Holder::UNLISTED || silence > UNLISTED_SILENCE);
        silence <= self.state.timeout() && !is_gone
    }

    /// Only the end of a connection restarts the clock, and its timeout is the shortest.
    pub(super) fn receive(&mut self, state: Option<FlowState>, now: u32) {
        // With its flow, a connection would lose its exemption for good to one forged reset.
        let state = state.filter(|&state| state != FlowState::Reset || !self.holder.is_exempt());
        if let Some(state) = state.filter(|&state| state != self.state) {
            self.state = state;
            if state.has_ended() {
                self.since = now;
            }
        }
    }
}
