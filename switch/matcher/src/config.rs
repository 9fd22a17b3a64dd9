//! What a matcher is told when it starts.

use std::collections::HashMap;

/// A network stack: the kernel or a service. The matcher's owner chooses the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StackId(pub u16);

impl StackId {
    /// The kernel, which is always present.
    pub const KERNEL: Self = Self(0);
}

/// Which worker serves a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The one that owns this matcher.
    Here,
    /// Another.
    Elsewhere,
}

/// What a remote host gets for a packet that nobody wants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClosedPorts {
    /// A TCP reset or an ICMP error, at most 1,000 a second.
    #[default]
    Reject,
    /// Nothing.
    Drop,
}

/// Bounds on the tables. Those on flows apply to each worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quotas {
    /// Stacks that one user may have.
    pub stacks_per_user: usize,
    /// Rules that one user's stacks may hold.
    pub rules_per_user: usize,
    /// Flows that one user's stacks may hold.
    pub flows_per_user: usize,
    /// Addresses of their own that one user's stacks may hold.
    pub addresses_per_user: usize,
    /// Multicast memberships that one user's stacks may hold.
    pub groups_per_user: usize,
    /// Flows that all services together may hold.
    pub service_flows: usize,
    /// TCP flows that the kernel may hold. It may hold as many others again, so that a burst of
    /// datagrams cannot keep a connection from opening.
    pub kernel_flows: usize,
}

impl Default for Quotas {
    fn default() -> Self {
        Self {
            stacks_per_user: 2048,
            rules_per_user: 1 << 17,
            flows_per_user: 1 << 18,
            addresses_per_user: 1024,
            groups_per_user: 4096,
            service_flows: 1 << 20,
            kernel_flows: 1 << 20,
        }
    }
}

/// The quotas in force.
pub(crate) struct Limits {
    pub(crate) general: Quotas,
    pub(crate) by_user: HashMap<u32, Quotas>,
}

impl Limits {
    pub(crate) fn new(general: Quotas) -> Self {
        let by_user = HashMap::new();
        Self { general, by_user }
    }

    pub(crate) fn of(&self, user: u32) -> &Quotas {
        self.by_user.get(&user).unwrap_or(&self.general)
    }
}

/// The settings of a [`Matcher`](crate::Matcher).
#[derive(Clone, Copy)]
pub struct Config {
    /// The card's MAC address, which all stacks share.
    pub mac: [u8; 6],
    /// The longest IP packet that the wire carries.
    pub mtu: u16,
    /// Random bits that key the tables against chosen collisions.
    pub secret: [u64; 4],
    /// Which worker serves the kernel.
    pub kernel: Place,
    /// How closed ports answer.
    pub closed: ClosedPorts,
    /// Bounds on the tables.
    pub quotas: Quotas,
}

impl Config {
    /// The defaults for a single worker.
    pub fn new(mac: [u8; 6], secret: [u64; 4]) -> Self {
        Self {
            mac,
            mtu: 1500,
            secret,
            kernel: Place::Here,
            closed: ClosedPorts::default(),
            quotas: Quotas::default(),
        }
    }
}
