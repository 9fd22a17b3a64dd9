//! Random commands for `ip`, over a few addresses that the client answers for.

use fastrand::Rng;

/// The addresses of one family.
pub(super) struct Family {
    pub(super) flag: &'static str,
    /// On the two links, and on none.
    pub(super) hosts: &'static [&'static str],
    /// Those that packets are sent to and never come from.
    pub(super) groups: &'static [&'static str],
    /// With their interfaces. The last is in no subnet.
    pub(super) gateways: &'static [(&'static str, &'static str)],
    prefixes: &'static [&'static str],
    /// The server's: two that it keeps, and some that come and go.
    pub(super) sources: &'static [&'static str],
    host_len: u8,
    subnet_len: u8,
    /// The first number of its next hop objects.
    first_id: u32,
}

#[rustfmt::skip]
pub(super) const FAMILIES: [Family; 2] = [
    Family {
        flag: "-4",
        hosts: &[
            "192.0.2.3", "192.0.2.130", "198.51.100.3", "203.0.113.1", "203.0.113.63",
            "203.0.113.64", "203.0.113.128", "203.0.113.254",
        ],
        groups: &["233.252.0.1", "192.0.2.255", "255.255.255.255"],
        gateways: &[
            ("192.0.2.2", "usnet0"), ("192.0.2.3", "usnet0"), ("198.51.100.2", "usnet1"),
            ("198.51.100.3", "usnet1"), ("203.0.113.254", "usnet1"),
        ],
        prefixes: &[
            "0.0.0.0/0", "128.0.0.0/1", "203.0.113.0/24", "203.0.113.0/25", "203.0.113.0/26",
            "203.0.113.64/32", "203.0.113.128/25", "192.0.2.128/25",
        ],
        sources: &["192.0.2.1", "198.51.100.1", "192.0.2.9", "198.51.100.80", "198.51.100.81"],
        host_len: 32,
        subnet_len: 30,
        first_id: 10,
    },
    Family {
        flag: "-6",
        hosts: &[
            "2001:db8::3", "2001:db8::8000:0:0:1", "2001:db8:1::3", "2001:db8:8000::1",
            "2001:db8:8001::1", "2001:db8:9000::1", "2001:db8:c000::1", "2001:db8:c000::2",
        ],
        groups: &[],
        gateways: &[
            ("2001:db8::2", "usnet0"), ("fe80::3", "usnet0"), ("2001:db8:1::2", "usnet1"),
            ("fe80::3", "usnet1"), ("2001:db8:c000::2", "usnet1"),
        ],
        prefixes: &[
            "::/0", "2000::/3", "2001:db8:8000::/33", "2001:db8:8000::/34", "2001:db8:8000::/48",
            "2001:db8:c000::1/128", "2001:db8:c000::/34", "2001:db8::8000:0:0:0/65",
        ],
        sources: &[
            "2001:db8::1", "2001:db8:1::1", "2001:db8::9", "2001:db8:8002::80", "2001:db8:d000::80",
        ],
        host_len: 128,
        subnet_len: 64,
        first_id: 20,
    },
];

/// Rules tell three ranges of each end's ports apart. The source's are below the ephemeral ones.
pub(super) const PORT_RANGES: [u16; 3] = [5000, 14_000, 23_000];
pub(super) const PORTS_IN_RANGE: u16 = 9000;

pub(super) fn pick<T: Copy>(rng: &mut Rng, from: &[T]) -> T {
    from[rng.usize(..from.len())]
}

fn maybe(rng: &mut Rng, one_in: u8, text: impl FnOnce(&mut Rng) -> String) -> String {
    match rng.u8(..one_in) {
        0 => text(rng),
        _ => String::new(),
    }
}

impl Family {
    /// A command, which the kernel may refuse.
    pub(super) fn command(&self, rng: &mut Rng) -> String {
        let (prefix, table) = (
            pick(rng, self.prefixes),
            pick(rng, &["main", "main", "10", "52"]),
        );
        // The daemon would put its default route back, perhaps between the two packets of a probe.
        let is_daemons = table == "main" && prefix.ends_with("/0");
        let table = if is_daemons { "10" } else { table };
        match rng.u8(..20) {
            0..7 => format!("route replace {}", self.route(rng, prefix, table)),
            7..9 => format!("route del {prefix} table {table}"),
            9..12 => format!("rule add {}", self.rule(rng)),
            12..15 => format!("rule del pref {}", rng.u8(100..104)),
            15 | 16 => self.address(rng),
            17 => self.next_hop_object(rng),
            _ => self.neighbour(rng),
        }
    }

    fn next_hop(&self, rng: &mut Rng) -> String {
        let (gateway, interface) = pick(rng, self.gateways);
        match rng.u8(..8) {
            0 if self.flag == "-4" => "via inet6 fe80::3 dev usnet0".into(),
            0..3 => format!("via {gateway} dev {interface} onlink"),
            _ => format!("via {gateway} dev {interface}"),
        }
    }

    fn route(&self, rng: &mut Rng, prefix: &str, table: &str) -> String {
        let mut key = format!("{prefix} table {table} metric {}", rng.u8(1..3));
        key += &maybe(rng, 8, |rng| match self.flag {
            "-4" => " tos 0x10".into(),
            _ => format!(" from {}", pick(rng, self.sources)),
        });
        let details = [
            maybe(rng, 4, |rng| format!("src {}", pick(rng, self.sources))),
            maybe(rng, 4, |rng| {
                format!("mtu {}", pick(rng, &["1300", "lock 1400"]))
            }),
            maybe(rng, 6, |_| "advmss 1100".into()),
            maybe(rng, 6, |_| "hoplimit 17".into()),
        ];
        let way = match rng.u8(..12) {
            0 | 1 => {
                let kind = pick(rng, &["blackhole", "unreachable", "prohibit", "throw"]);
                return format!("{kind} {key}");
            }
            2 => "dev vpn0".into(),
            3 => format!("dev {}", pick(rng, &["usnet0", "usnet1"])),
            4 | 5 => format!("nhid {}", self.first_id + rng.u32(..4)),
            6 | 7 => format!(
                "nexthop {} nexthop {} weight 2",
                self.next_hop(rng),
                self.next_hop(rng)
            ),
            _ => self.next_hop(rng),
        };
        // Linux's own packets do not reliably get the metrics of such a route.
        match self.flag == "-6" && way.starts_with("nhid") {
            true => format!("{key} {way}"),
            false => format!("{key} {} {way}", details.join(" ")),
        }
    }

    fn rule(&self, rng: &mut Rng) -> String {
        let ports = |rng: &mut Rng| {
            let first = pick(rng, &PORT_RANGES);
            format!("{first}-{}", first + PORTS_IN_RANGE - 1)
        };
        let selector = |rng: &mut Rng| match rng.u8(..10) {
            0 | 1 => format!("from {}", pick(rng, self.sources)),
            2 | 3 => format!("to {}", pick(rng, self.prefixes)),
            4 => format!("uidrange {}", pick(rng, &["0-0", "1-9999"])),
            5 => format!("ipproto {}", pick(rng, &["tcp", "udp"])),
            6 => format!("sport {}", ports(rng)),
            7 => format!("dport {}", ports(rng)),
            8 => "tos 0x10".into(),
            _ => pick(rng, &["fwmark 7", "oif usnet1", "iif lo"]).into(),
        };
        let not = maybe(rng, 6, |_| "not".into());
        let selectors = [selector(rng), maybe(rng, 3, selector)].join(" ");
        let action = match rng.u8(..10) {
            0 => pick(rng, &["blackhole", "unreachable", "prohibit"]),
            1 => "goto 103",
            2 => "lookup main suppress_prefixlength 1",
            _ => pick(rng, &["lookup 10", "lookup 52"]),
        };
        format!("pref {} {not} {selectors} {action}", rng.u8(100..104))
    }

    fn address(&self, rng: &mut Rng) -> String {
        let address = pick(rng, &self.sources[2..]);
        let (len, interface) = match rng.u8(..3) {
            0 => (self.host_len, "lo"),
            1 => (self.host_len, "usnet1"),
            _ => (self.subnet_len, "usnet0"),
        };
        let place = format!("{address}/{len} dev {interface}");
        match rng.u8(..4) {
            0 => format!("address del {place}"),
            1 => format!("address replace {place} preferred_lft 0"),
            // Without this, an IPv6 address on the second link stays tentative.
            2 if self.flag == "-6" => format!("address replace {place} nodad"),
            _ => format!("address replace {place}"),
        }
    }

    fn next_hop_object(&self, rng: &mut Rng) -> String {
        let (first, id) = (self.first_id, self.first_id + rng.u32(..3));
        match rng.u8(..6) {
            0 => format!("nexthop del id {id}"),
            1 => format!("nexthop replace id {id} blackhole"),
            2 => format!(
                "nexthop replace id {} group {first}/{}",
                first + 3,
                first + 1
            ),
            _ => format!("nexthop replace id {id} {}", self.next_hop(rng)),
        }
    }

    fn neighbour(&self, rng: &mut Rng) -> String {
        let (address, interface) = pick(rng, self.gateways);
        let place = format!("{address} dev {interface}");
        match rng.bool() {
            true => format!("neighbour del {place}"),
            false => format!(
                "neighbour replace {place} lladdr 02:00:00:00:09:{:02x}",
                rng.u8(..)
            ),
        }
    }

    /// Objects and a group for routes to use from the start.
    pub(super) fn first_commands(&self) -> String {
        let ([(a, one), _, (b, other), ..], id) = (self.gateways, self.first_id) else {
            unreachable!()
        };
        format!(
            "nexthop add id {id} via {a} dev {one}\nnexthop add id {} via {b} dev {other}\n\
             nexthop add id {} group {id}/{}\n",
            id + 1,
            id + 3,
            id + 1
        )
    }
}
