//! Requests of both protocols that are nearly right.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use arbitrary::Arbitrary;
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};
use usnet_fuzz::Pick;

/// A bystander's TCP port, on every shared address.
pub const TAKEN_PORT: u16 = 7000;
const PORTS: [u16; 6] = [TAKEN_PORT, 7001, 7002, 22, 80, 0];
const ADDRESSES: [&str; 11] = [
    "192.0.2.1",
    "0.0.0.0",
    "::",
    "2001:db8::1",
    "192.0.2.9",
    "2001:db8::9",
    "239.1.2.3",
    "ff05::3",
    "255.255.255.255",
    "::ffff:192.0.2.1",
    "127.0.0.1",
];

#[derive(Arbitrary, Debug)]
pub struct Message {
    request: Request,
    edits: Option<Vec<Edit>>,
}

#[derive(Arbitrary, Debug)]
enum Request {
    Hello(Pick),
    Attach(Pick),
    Claim(Vec<Rule>),
    ClaimMany(Rule, u8),
    Release(Vec<Rule>),
    AddAddress(Pick),
    Join(Pick),
    Leave(Pick),
    Query(Pick, Option<Pick>),
    LegacyAttach(Pick),
    LegacyMatch(bool, Rule),
    LegacyWord(Pick),
}

#[derive(Arbitrary, Debug)]
struct Rule {
    protocol: Pick,
    address: Option<Pick>,
    port: Option<Pick>,
    remote: Option<(Pick, u8)>,
    remote_port: Option<Pick>,
    replies_only: bool,
    shard: Option<(u8, u8)>,
}

/// A change to the text of a request.
#[derive(Arbitrary, Debug)]
enum Edit {
    Replace { at: u8, len: u8, with: Vec<u8> },
    Repeat { at: u8, len: u8, times: u16 },
}

/// A socket to send with a request.
#[derive(Arbitrary, Debug)]
pub struct Proof {
    is_tcp: bool,
    address: Pick,
    port: Pick,
    listens: bool,
    reuses_address: bool,
    only_v6: bool,
}

impl Message {
    pub fn is_legacy(&self) -> bool {
        matches!(
            self.request,
            Request::LegacyAttach(_) | Request::LegacyMatch(..) | Request::LegacyWord(_)
        )
    }

    pub fn text(self) -> Vec<u8> {
        let mut text = self.request.json().to_string().into_bytes();
        for edit in self.edits.into_iter().flatten() {
            let (Edit::Replace { at, len, .. } | Edit::Repeat { at, len, .. }) = edit;
            let start = usize::from(at) % text.len().max(1);
            let range = start..text.len().min(start + usize::from(len % 32));
            let with = match edit {
                Edit::Replace { with, .. } => with,
                Edit::Repeat { times, .. } => text[range.clone()].repeat((times % 2048).into()),
            };
            text.splice(range, with);
            text.truncate(40_000);
        }
        text
    }
}

impl Request {
    fn json(&self) -> Value {
        let list = |rules: &[Rule]| Value::from_iter(rules.iter().map(Rule::json));
        match self {
            Self::Hello(version) => json!({"type": "hello", "version": version.of(&[1, 0, 2])}),
            Self::Attach(pages) => {
                json!({"type": "attach", "pages": pages.of(&[256, 0, 257, 16_384, u32::MAX])})
            }
            Self::Claim(rules) => json!({"type": "claim", "rules": list(rules)}),
            Self::ClaimMany(rule, count) => {
                json!({"type": "claim", "rules": vec![rule.json(); usize::from(*count)]})
            }
            Self::Release(rules) => json!({"type": "release", "rules": list(rules)}),
            Self::AddAddress(address) => {
                json!({"type": "add_address", "address": address.of(&ADDRESSES)})
            }
            Self::Join(group) => json!({"type": "join", "group": group.of(&ADDRESSES)}),
            Self::Leave(group) => json!({"type": "leave", "group": group.of(&ADDRESSES)}),
            Self::Query(kind, port) => json!({
                "type": kind.of(&["status", "flows", "connections", "capture"]),
                "filter": {"port": port.map(|port| port.of(&PORTS))},
            }),
            Self::LegacyAttach(interface) => {
                json!({"RequestUDS": [interface.of(&["usnet0", "eth0"]), 1]})
            }
            Self::LegacyMatch(adds, rule) => {
                json!({if *adds { "AddMatch" } else { "RemoveMatch" }: rule.legacy_json()})
            }
            Self::LegacyWord(word) => json!(word.of(&["QueryUsedPorts", "DeleteClient"])),
        }
    }
}

impl Rule {
    fn json(&self) -> Value {
        json!({
            "protocol": self.protocol.of(&[6, 17, 1, 47, 44]),
            "address": self.address.map(|address| address.of(&ADDRESSES)),
            "port": self.port.map(|port| port.of(&PORTS)),
            "remote": self.remote.map(|(address, len)| format!("{}/{}", address.of(&ADDRESSES), len % 40)),
            "remote_port": self.remote_port.map(|port| port.of(&PORTS)),
            "replies_only": self.replies_only,
            "shard": self.shard.map(|(index, count)| json!({"index": index % 3, "count": count % 3})),
        })
    }

    fn legacy_json(&self) -> Value {
        let address = |pick: Pick| {
            let address = pick.of(&ADDRESSES);
            json!({if address.contains(':') { "Ipv6" } else { "Ipv4" }: address})
        };
        let rule = self.json();
        json!({
            "protocol": rule["protocol"],
            "dst_addr": address(self.address.unwrap_or(Pick(0))),
            "dst_port": rule["port"],
            "src_addr": self.remote.map(|(remote, _)| address(remote)),
            "src_port": rule["remote_port"],
        })
    }
}

impl Proof {
    /// The socket, bound and listening as far as the kernel allows.
    pub fn open(&self) -> OwnedFd {
        let ip: IpAddr = self.address.of(&ADDRESSES).parse().unwrap();
        let address = SocketAddr::new(ip, self.port.of(&PORTS));
        let kind = if self.is_tcp {
            Type::STREAM
        } else {
            Type::DGRAM
        };
        let socket = Socket::new(Domain::for_address(address), kind, None).unwrap();
        let _ = socket.set_only_v6(self.only_v6);
        let _ = socket.set_reuse_address(self.reuses_address);
        if socket.bind(&address.into()).is_ok() && self.listens {
            let _ = socket.listen(1);
        }
        socket.into()
    }
}
