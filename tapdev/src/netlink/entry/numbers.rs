//! The places of fields in each kind's header, and the numbers of its attributes.

pub(super) const FAMILY: usize = 0;
pub(super) const PREFIX_LEN: usize = 1;
/// Of an address or a neighbour.
pub(super) const INDEX: usize = 4;
/// The flag of a route, one of its hops or a nexthop that is not a report of its state.
pub(super) const ONLINK: u8 = 4;

pub(super) mod address {
    pub(crate) const HEADER_FLAGS: usize = 2;

    pub(crate) const ADDRESS: u16 = 1;
    pub(crate) const LOCAL: u16 = 2;
    pub(crate) const LABEL: u16 = 3;
    pub(crate) const LIFETIMES: u16 = 6;
    pub(crate) const FLAGS: u16 = 8;
    pub(crate) const PROTOCOL: u16 = 11;

    pub(crate) const TEMPORARY: u8 = 1;
    pub(crate) const NO_DAD: u32 = 2;
    /// The protocols of those that Linux makes itself: from a router's prefix, and link-local.
    pub(crate) const AUTOMATIC: [u8; 2] = [2, 3];
}

pub(super) mod nexthop {
    pub(crate) const SCOPE: usize = 1;
    pub(crate) const PROTOCOL: usize = 2;
    pub(crate) const FLAGS: usize = 4;

    pub(crate) const ID: u16 = 1;
    pub(crate) const GROUP: u16 = 2;
    pub(crate) const LINK: u16 = 5;
    pub(crate) const ENCAPSULATION: u16 = 8;
    pub(crate) const RESILIENCE: u16 = 12;
    pub(crate) const OPERATION_FLAGS: u16 = 14;

    /// Within `RESILIENCE`: padding, and how long the group has been out of balance.
    pub(crate) const RESILIENCE_REPORTS: [u16; 2] = [0, 4];
    pub(crate) const MEMBER_LEN: usize = 8;
}

pub(super) mod route {
    /// Also of a rule, as are the next two, and the first two attributes.
    pub(crate) const SOURCE_LEN: usize = 2;
    pub(crate) const HEADER_TABLE: usize = 4;
    pub(crate) const FLAGS: usize = 8;
    pub(crate) const PROTOCOL: usize = 5;

    pub(crate) const DESTINATION: u16 = 1;
    pub(crate) const SOURCE: u16 = 2;
    pub(crate) const LINK: u16 = 4;
    pub(crate) const GATEWAY: u16 = 5;
    pub(crate) const PRIORITY: u16 = 6;
    pub(crate) const PREFERRED_SOURCE: u16 = 7;
    pub(crate) const METRICS: u16 = 8;
    pub(crate) const HOPS: u16 = 9;
    pub(crate) const REALM: u16 = 11;
    pub(crate) const STATISTICS: u16 = 12;
    /// Also of a rule.
    pub(crate) const TABLE: u16 = 15;
    pub(crate) const VIA: u16 = 18;
    pub(crate) const ENCAPSULATION: [u16; 2] = [21, 22];
    pub(crate) const EXPIRES: u16 = 23;
    pub(crate) const NEXTHOP: u16 = 30;

    /// What the kernel has learnt of one path, such as its MTU.
    pub(crate) const CLONED: u32 = 0x200;
    /// Within `STATISTICS`, in hundredths of a second.
    pub(crate) const TIME_LEFT: usize = 8;
    /// Within each of `HOPS`, which starts with its length, and has its link at `INDEX`.
    pub(crate) const HOP_FLAGS: usize = 2;
    pub(crate) const HOP_HEADER_LEN: usize = 8;
    /// The tables `default`, `main` and `local`, which the kernel's own rules look up.
    pub(crate) const STANDARD_TABLES: [u32; 3] = [253, 254, 255];
}

pub(super) mod rule {
    /// The incoming and the outgoing interface.
    pub(crate) const NAMES: [u16; 2] = [3, 17];
    pub(crate) const PRIORITY: u16 = 6;
    pub(crate) const PROTOCOL: u16 = 21;

    /// The flags that are not reports of its state: permanent, and inverted.
    pub(crate) const SETTINGS: u32 = 3;
}

pub(super) mod neighbour {
    pub(crate) const STATE: usize = 8;
    pub(crate) const FLAGS: usize = 10;
    pub(crate) const TYPE: usize = 11;

    pub(crate) const DESTINATION: u16 = 1;
    pub(crate) const STATISTICS: [u16; 2] = [3, 4];

    pub(crate) const PROXY: u8 = 8;
    /// The states `noarp` and `permanent`.
    pub(crate) const FIXED: u16 = 0xc0;
    pub(crate) const UNICAST: u8 = 1;
}
