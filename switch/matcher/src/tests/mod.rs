//! Scenarios on a virtual clock. Most run for both versions of IP, on one worker and on three.

mod claims;
mod firewall;
mod flows;
mod frames;
mod icmp;
mod link;
mod properties;
mod services;
mod shortcut;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use usnet_packet::protocol::{TCP, UDP};
use usnet_packet::{Checksum, Layout, Offload};

use self::frames::*;
use crate::DropReason::*;
use crate::proto::tcp::{ACK, FIN, RST, SYN};
use crate::*;

const KERNEL: StackId = StackId::KERNEL;
/// Two services of different users, and another of the first user.
const A: StackId = StackId(1);
const B: StackId = StackId(2);
const A2: StackId = StackId(3);

/// A switch, with the addresses of one family.
struct Net {
    workers: Vec<Matcher>,
    now: Duration,
    /// Frames from the wire go to the workers in turn.
    turn: usize,
    shared: IpAddr,
    /// Free for a service to claim.
    own: IpAddr,
    peer: IpAddr,
    router: IpAddr,
    group: IpAddr,
}

/// All that came of one frame.
#[derive(Debug, Default, PartialEq)]
struct Seen {
    stacks: Vec<(StackId, Vec<u8>, Offload)>,
    wire: Vec<Vec<u8>>,
    dropped: Option<DropReason>,
    unclaimed: Option<(u8, IpAddr, Option<u16>)>,
}

type Handover = (StackId, Ticket, Vec<u8>, Offload);

fn each(scenario: impl Fn(&mut Net)) {
    for (v6, workers) in [(false, 1), (true, 1), (false, 3), (true, 3)] {
        println!("IPv6: {v6}, workers: {workers}");
        scenario(&mut Net::new(v6, workers));
    }
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn listener(protocol: u8, port: u16) -> Rule {
    Rule::listener(protocol, Local::Shared, Some(port))
}

fn replies(protocol: u8, port: u16) -> Rule {
    Rule::replies_only(protocol, Local::Shared, Some(port))
}

impl Net {
    fn new(v6: bool, workers: usize) -> Self {
        let [shared, own, peer, router, group] = match v6 {
            false => [
                "192.0.2.1",
                "192.0.2.9",
                "192.0.2.2",
                "192.0.2.254",
                "239.1.2.3",
            ],
            true => [
                "2001:db8::1",
                "2001:db8::9",
                "2001:db8::2",
                "2001:db8::fe",
                "ff05::3",
            ],
        }
        .map(ip);
        let workers = (0..workers).map(|worker| {
            let place = |stack: StackId| match usize::from(stack.0) % workers == worker {
                true => Place::Here,
                false => Place::Elsewhere,
            };
            let mut matcher = Matcher::new(Config {
                kernel: place(KERNEL),
                ..Config::new(MAC, [worker as u64; 4])
            });
            let addresses = ["192.0.2.1/24", "2001:db8::1/64", "fe80::1/64"];
            matcher.set_addresses(&addresses.map(|net| net.parse().unwrap()));
            for (stack, user) in [(A, 1000), (B, 1001), (A2, 1000)] {
                matcher.add_stack(stack, user, place(stack)).unwrap();
            }
            matcher
        });
        Self {
            workers: workers.collect(),
            now: Duration::from_secs(1),
            turn: 0,
            shared,
            own,
            peer,
            router,
            group,
        }
    }

    fn here(&self, port: u16) -> SocketAddr {
        (self.shared, port).into()
    }

    fn there(&self, port: u16) -> SocketAddr {
        (self.peer, port).into()
    }

    /// Makes a control call on every worker, which must agree on its result.
    fn all<T: PartialEq + std::fmt::Debug>(&mut self, call: impl Fn(&mut Matcher) -> T) -> T {
        let mut results: Vec<T> = self.workers.iter_mut().map(call).collect();
        results.dedup();
        assert_eq!(results.len(), 1, "{results:?}");
        results.remove(0)
    }

    fn claim(&mut self, stack: StackId, rule: Rule) -> Result<(), ClaimError> {
        self.all(|matcher| matcher.claim(stack, rule))
    }

    /// Gives `stack` the own address, and all of its TCP and UDP ports.
    fn claim_own(&mut self, stack: StackId) {
        let own = self.own;
        self.all(|matcher| matcher.claim_address(stack, own))
            .unwrap();
        for protocol in [TCP, UDP] {
            self.claim(stack, Rule::listener(protocol, Local::Address(own), None))
                .unwrap();
        }
    }

    fn expose(&mut self, rules: &[Rule]) {
        self.all(|matcher| matcher.set_kernel_rules(rules)).unwrap();
    }

    /// Opens a TCP connection from `stack`.
    fn connect(&mut self, stack: StackId, here: SocketAddr, there: SocketAddr) {
        self.send(stack, &tcp(here, there, SYN)).only_wire();
        self.arrive(&tcp(there, here, SYN | ACK)).only_to(stack);
        self.send(stack, &tcp(here, there, ACK)).only_wire();
    }

    fn list(&mut self, sockets: &[Connection]) {
        let now = self.now;
        self.all(|matcher| {
            matcher.keep_kernel_flows(sockets, now);
            matcher.finish_kernel_listing(now);
        });
    }

    /// Lets time pass, with every sweep that falls due.
    fn wait(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        for matcher in &mut self.workers {
            let mut now = self.now;
            while let Some(due) = matcher.expire(now).filter(|&due| due <= end) {
                now = due;
            }
        }
        self.now = end;
    }

    fn flows(&self) -> usize {
        self.workers
            .iter()
            .map(|matcher| matcher.usage().flows)
            .sum()
    }

    fn arrive(&mut self, frame: &[u8]) -> Seen {
        self.arrive_with(frame, Offload::NONE)
    }

    fn arrive_with(&mut self, frame: &[u8], offload: Offload) -> Seen {
        self.turn += 1;
        let worker = self.turn % self.workers.len();
        let (mut seen, count) = (Seen::default(), self.workers.len());
        let verdict = self.workers[worker].handle_wire(frame, offload, self.now);
        let handovers = seen.record(verdict, frame, offload, (worker, count));
        self.hand_over(seen, handovers)
    }

    fn send(&mut self, from: StackId, frame: &[u8]) -> Seen {
        self.send_with(from, frame, Offload::NONE)
    }

    /// As the daemon does it: the head first, and the whole only on request.
    fn send_with(&mut self, from: StackId, frame: &[u8], offload: Offload) -> Seen {
        let count = self.workers.len();
        let worker = usize::from(from.0) % count;
        let first = if from == KERNEL {
            frame.len()
        } else {
            frame.len().min(HEAD_LEN)
        };
        for len in [first, frame.len()] {
            let (mut seen, mut head) = (Seen::default(), frame[..len].to_vec());
            let verdict = match self.workers[worker].handle_stack(
                from,
                &mut head,
                frame.len(),
                offload,
                self.now,
            ) {
                Verdict::NeedWhole => continue,
                Verdict::Stack {
                    to,
                    layout,
                    offload,
                } => Verdict::Stack {
                    to,
                    layout,
                    offload,
                },
                Verdict::Wire { layout } => Verdict::Wire { layout },
                Verdict::Handover { to, ticket } => Verdict::Handover { to, ticket },
                other => {
                    let handovers = seen.record(other, &[], offload, (worker, count));
                    return self.hand_over(seen, handovers);
                }
            };
            head.extend(&frame[len..]);
            let handovers = seen.record(verdict, &head, offload, (worker, count));
            return self.hand_over(seen, handovers);
        }
        panic!("the whole frame was not enough");
    }

    fn hand_over(&mut self, mut seen: Seen, mut handovers: Vec<Handover>) -> Seen {
        let count = self.workers.len();
        while let Some((to, ticket, frame, offload)) = handovers.pop() {
            let worker = usize::from(to.0) % count;
            let verdict =
                self.workers[worker].handle_handover(to, ticket, &frame, offload, self.now);
            handovers.extend(seen.record(verdict, &frame, offload, (worker, count)));
        }
        seen.stacks.sort_by_key(|(stack, ..)| *stack);
        seen
    }
}

impl Seen {
    fn record(
        &mut self,
        verdict: Verdict<'_>,
        frame: &[u8],
        offload: Offload,
        (worker, workers): (usize, usize),
    ) -> Vec<Handover> {
        let is_here = |stack: StackId| usize::from(stack.0) % workers == worker;
        let mut handovers = Vec::new();
        match verdict {
            Verdict::Stack {
                to,
                layout,
                offload,
            } => {
                assert!(is_here(to));
                self.stacks
                    .push((to, frame[..layout.frame_len()].to_vec(), offload));
            }
            Verdict::Wire { layout } => self.wire.push(frame[..layout.frame_len()].to_vec()),
            Verdict::Handover { to, ticket } => {
                assert!(!is_here(to));
                handovers.push((to, ticket, frame.to_vec(), offload));
            }
            Verdict::Deliver(delivery) => {
                for &to in delivery.stacks {
                    let frame = delivery.frame.to_vec();
                    match is_here(to) {
                        true => self.stacks.push((to, frame, delivery.offload)),
                        false => handovers.push((to, delivery.ticket, frame, delivery.offload)),
                    }
                }
                self.wire.extend(delivery.wire.map(<[u8]>::to_vec));
                self.dropped = self.dropped.or(delivery.refused);
            }
            Verdict::NeedWhole => panic!("the frame was whole"),
            Verdict::Held => {}
            Verdict::Unclaimed {
                protocol,
                address,
                port,
            } => self.unclaimed = Some((protocol, address, port)),
            Verdict::Drop(reason) => self.dropped = Some(reason),
        }
        assert!(self.wire.iter().all(|frame| frame[6..12] == MAC));
        handovers
    }

    fn receivers(&self) -> Vec<StackId> {
        self.stacks.iter().map(|(stack, ..)| *stack).collect()
    }

    /// The frame that `stack`, and nobody else, got.
    #[track_caller]
    fn only_to(mut self, stack: StackId) -> Vec<u8> {
        assert!(
            self.receivers() == [stack] && self.wire.is_empty(),
            "{self:?}"
        );
        self.stacks.remove(0).1
    }

    /// The one frame that went to the wire, and nowhere else.
    #[track_caller]
    fn only_wire(mut self) -> Vec<u8> {
        assert!(self.stacks.is_empty() && self.wire.len() == 1, "{self:?}");
        self.wire.remove(0)
    }

    #[track_caller]
    fn silently(self, reason: DropReason) {
        let dropped = Some(reason);
        assert_eq!(
            self,
            Self {
                dropped,
                ..Self::default()
            }
        );
    }

    /// The answer that the wire got for a closed port.
    #[track_caller]
    fn refused(self) -> Vec<u8> {
        assert_eq!(self.dropped, Some(ClosedPort));
        self.only_wire()
    }
}
