//! The parties of a switch, and its settings.

/// A network stack: the kernel or a service. The registry's owner chooses the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StackId(pub u16);

impl StackId {
    /// The kernel, which is always present.
    pub const KERNEL: Self = Self(0);
}

/// A link: the way to one wire, with its own MAC address and MTU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u8);

impl LinkId {
    /// The link that every switch has.
    pub const FIRST: Self = Self(0);
}

/// What a remote host gets for a packet that nobody wants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClosedPorts {
    /// A TCP reset or an ICMP error, about 1,000 a second at most.
    #[default]
    Reject,
    /// Nothing.
    Drop,
}

/// Bounds on the tables.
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
