//! Frames that are nearly right: built from a few addresses and ports, damaged, and then mended.

use std::net::IpAddr;

use arbitrary::Arbitrary;
use usnet_fuzz::{Fragment, Ip, MAC, PEER_MAC, Pick, Size, checksum, octets};
use usnet_packet::Layout;
use usnet_packet::protocol::{ICMP, ICMPV6, IGMP, TCP, UDP};

pub const PORTS: [u16; 10] = [40_000, 443, 80, 22, 123, 68, 67, 546, 547, 0];

/// In turn: the shared address, a peer, two that services may take, a group, all hosts, the
/// broadcast or a link-local address, none, and loopback.
pub fn address(v6: bool, pick: Pick) -> IpAddr {
    let v4 = pick.of(&[
        0xc000_0201u32,
        0xc000_0202,
        0xc000_0209,
        0xc000_020a,
        0xef01_0203,
        0xe000_0001,
        0xffff_ffff,
        0xc000_02ff,
        0,
        0x7f00_0001,
    ]);
    let (prefix, host) = pick.of(&[
        (0x2001_0db8u128, 1u128),
        (0x2001_0db8, 2),
        (0x2001_0db8, 9),
        (0x2001_0db8, 10),
        (0xff05_0000, 3),
        (0xff02_0000, 1),
        (0xfe80_0000, 2),
        (0xff02_0000, 0x1_ff00_0009),
        (0, 0),
        (0, 0xffff_c000_0201),
    ]);
    if v6 {
        IpAddr::V6((prefix << 96 | host).into())
    } else {
        IpAddr::V4(v4.into())
    }
}

#[derive(Arbitrary, Debug)]
pub struct Recipe {
    /// Those of the frame before, unless given.
    ends: Option<Ends>,
    body: Body,
    oddity: Option<Oddity>,
}

/// The local end, then the remote one.
#[derive(Arbitrary, Clone, Copy, Debug)]
struct Ends {
    v6: bool,
    hosts: [Pick; 2],
    ports: [Pick; 2],
}

impl Ends {
    /// The addresses and ports of the source and the destination. Half of the time, the local
    /// address is the shared one, and the remote address the peer's.
    fn resolve(self, v6: bool, arrives: bool) -> ([IpAddr; 2], [u16; 2]) {
        let mut hosts = [0, 1].map(|usual| match self.hosts[usize::from(usual)].0 {
            pick if pick.is_multiple_of(2) => address(v6, Pick(usual)),
            pick => address(v6, Pick(pick / 2)),
        });
        let mut ports = self.ports.map(|port| port.of(&PORTS));
        hosts.rotate_left(arrives.into());
        ports.rotate_left(arrives.into());
        (hosts, ports)
    }
}

#[derive(Arbitrary, Debug)]
enum Body {
    Tcp {
        flags: u8,
        options: Vec<[u8; 4]>,
        len: Size,
    },
    Udp {
        first: u8,
        len: Size,
    },
    Echo {
        is_reply: bool,
        len: Size,
    },
    /// Quotes the frame before.
    Error {
        kind: Pick,
        code: u8,
        word: u32,
        len: u8,
    },
    Neighbor {
        kind: Pick,
        flags: u8,
        target: Pick,
        options: Vec<[u8; 8]>,
    },
    Query {
        sources: Option<Pick>,
    },
    Arp {
        operation: u8,
    },
    Other {
        protocol: u8,
        data: Vec<u8>,
    },
}

#[derive(Arbitrary, Debug)]
enum Oddity {
    Options(Vec<[u8; 8]>),
    /// In two fragments.
    Split {
        at: u8,
        is_reversed: bool,
    },
    Damage {
        changes: Vec<(u8, u8)>,
        len: Option<u8>,
        is_mended: bool,
    },
}

/// Makes frames, each of which may refer to the one before.
pub struct Kitchen {
    ends: Ends,
    last: Vec<u8>,
}

impl Kitchen {
    pub fn new() -> Self {
        Self {
            ends: Ends {
                v6: false,
                hosts: [Pick(0); 2],
                ports: [Pick(0), Pick(1)],
            },
            last: vec![0; 14],
        }
    }

    pub fn make(&mut self, recipe: Recipe, arrives: bool) -> Vec<Vec<u8>> {
        self.ends = recipe.ends.unwrap_or(self.ends);
        let (mut ip, mut data) = self.packet(&recipe.body, arrives);
        let mut frame = match recipe.body {
            Body::Arp { operation } => self.arp(operation, arrives),
            _ => mended(ip.frame(&data)),
        };
        data = frame[frame.len() - data.len()..].into();
        self.last.clone_from(&frame);
        match recipe.oddity {
            None => {}
            Some(Oddity::Options(options)) => {
                ip.options = options.into_iter().take(5).collect();
                frame = ip.frame(&data);
            }
            Some(Oddity::Split { at, is_reversed }) => {
                let at = (usize::from(at) * 8).min(data.len() & !7);
                let mut frames = [(0, &data[..at], true), (at, &data[at..], false)].map(
                    |(offset, part, more)| {
                        ip.fragment = Some(Fragment {
                            id: 1,
                            offset: offset as u16,
                            more,
                        });
                        ip.frame(part)
                    },
                );
                frames.rotate_left(is_reversed.into());
                return frames.into();
            }
            Some(Oddity::Damage {
                changes,
                len,
                is_mended,
            }) => {
                frame.resize(len.map_or(frame.len(), usize::from), 0);
                for (at, value) in changes {
                    frame
                        .get_mut(usize::from(at))
                        .into_iter()
                        .for_each(|byte| *byte = value);
                }
                if is_mended {
                    frame = mended(frame);
                }
            }
        }
        vec![frame]
    }

    fn packet(&self, body: &Body, arrives: bool) -> (Ip, Vec<u8>) {
        let v6 = self.ends.v6;
        let ([from, to], ports) = self.ends.resolve(v6, arrives);
        let ports = ports.map(u16::to_be_bytes).concat();
        let mut ip = Ip::new(from, to, if v6 { ICMPV6 } else { ICMP });
        let by_version = |for_v4: u8, for_v6: u8| if v6 { for_v6 } else { for_v4 };
        let padding = |len: &Size| vec![0; len.get().min(65_400)];
        let data = match body {
            Body::Tcp {
                flags,
                options,
                len,
            } => {
                ip.protocol = TCP;
                let options = options[..options.len().min(10)].as_flattened();
                let words = 5 + options.len() as u8 / 4;
                [
                    &ports[..],
                    &[1; 8],
                    &[words << 4, *flags, 1, 0, 0, 0, 0, 0],
                    options,
                    &padding(len),
                ]
                .concat()
            }
            Body::Udp { first, len } => {
                ip.protocol = UDP;
                let len_field = (9 + padding(len).len() as u16).to_be_bytes();
                [&ports[..], &len_field, &[0, 0, *first], &padding(len)].concat()
            }
            Body::Echo { is_reply, len } => {
                let kind = if *is_reply {
                    by_version(0, 129)
                } else {
                    by_version(8, 128)
                };
                [&[kind, 0, 0, 0, 0, 1, 0, 1], &padding(len)[..]].concat()
            }
            Body::Error {
                kind,
                code,
                word,
                len,
            } => {
                let kind = by_version(kind.of(&[3, 11, 12, 4, 5]), kind.of(&[1, 2, 3, 4, 137]));
                let quoted = &self.last[14..self.last.len().min(14 + usize::from(!*len))];
                [&[kind, code % 17, 0, 0], &word.to_be_bytes(), quoted].concat()
            }
            Body::Neighbor {
                kind,
                flags,
                target,
                options,
            } => {
                ip.hop_limit = 255;
                let (kind, len) = kind.of(&[(133, 0), (134, 8), (135, 16), (136, 16)]);
                let target = octets(address(true, *target));
                [
                    &[kind, 0, 0, 0, *flags, 0, 0, 0],
                    &target[..len],
                    options.as_flattened(),
                ]
                .concat()
            }
            Body::Query { sources } => {
                (ip.hop_limit, ip.protocol) = (1, by_version(IGMP, ICMPV6));
                ip.options.extend(v6.then_some([0, 0, 5, 2, 0, 0, 1, 0]));
                let mut query = [
                    &[by_version(0x11, 130), 0, 0, 0],
                    &[0; 4][..usize::from(by_version(0, 4))],
                    &octets(to),
                ]
                .concat();
                if let Some(count) = sources.map(|count| count.0 % 3) {
                    query.extend(
                        [&[0, 0, 0, count], &octets(from).repeat(count.into())[..]].concat(),
                    );
                }
                let sum = checksum(&query);
                query[2..4].copy_from_slice(&sum);
                query
            }
            Body::Arp { .. } => Vec::new(),
            Body::Other { protocol, data } => {
                ip.protocol = *protocol;
                data.clone()
            }
        };
        (ip, data)
    }

    fn arp(&self, operation: u8, arrives: bool) -> Vec<u8> {
        let [from, to] = self.ends.resolve(false, arrives).0.map(octets);
        let preamble = [0x08, 0x06, 0, 1, 0x08, 0, 6, 4, 0, operation % 4];
        [&MAC[..], &PEER_MAC, &preamble, &PEER_MAC, &from, &MAC, &to].concat()
    }
}

/// Fills in the checksums, so that damage gets past them.
fn mended(mut frame: Vec<u8>) -> Vec<u8> {
    if let Ok(layout) = Layout::parse(&frame, frame.len()) {
        layout.finish_checksum(&mut frame);
        layout.fill_header_checksum(&mut frame);
    }
    frame
}
