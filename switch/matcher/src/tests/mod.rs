//! Scenarios on a virtual clock. Most run for both versions of IP, on one worker and on four.

mod bans;
mod claims;
mod deprecated;
mod filters;
mod firewall;
mod flows;
mod forwarding;
mod frames;
mod icmp;
mod link;
mod properties;
mod services;
mod sharing;
mod shield;
mod workers;

use std::net::{IpAddr, SocketAddr};
use std::task::Waker;
use std::time::Duration;

use usnet_packet::protocol::{TCP, UDP};
use usnet_packet::tcp::{ACK, FIN, RST, SYN};
use usnet_packet::{Checksum, Layout, Offload};

use self::frames::*;
use crate::DropReason::*;
use crate::*;

const KERNEL: StackId = StackId::KERNEL;
/// Two services of different users, and another of the first user.
const A: StackId = StackId(1);
const B: StackId = StackId(2);
const A2: StackId = StackId(3);

/// A switch, with the addresses of one family.
struct Net {
    registry: Registry,
    workers: Vec<Matcher>,
    now: Duration,
    /// Frames go to the workers in turn.
    turn: usize,
    /// The link that they come or go by.
    link: LinkId,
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
}

fn each(scenario: impl Fn(&mut Net)) {
    for (v6, workers) in [(false, 1), (true, 1), (false, 4), (true, 4)] {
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
        let mut registry = Registry::new(MAC, [1, 2, 3, 4]);
        let addresses = ["192.0.2.1/24", "2001:db8::1/64", "fe80::1/64"];
        registry.set_addresses(&addresses.map(|net| net.parse().unwrap()));
        for (stack, user) in [(A, 1000), (B, 1001), (A2, 1000)] {
            registry.add_stack(stack, user).unwrap();
        }
        Self {
            workers: Matcher::for_workers(&registry.table(), vec![Waker::noop().clone(); workers]),
            registry,
            now: Duration::from_secs(1),
            turn: 0,
            link: LinkId::FIRST,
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

    /// Makes a change, and gives every worker the new table.
    fn edit<T>(&mut self, edit: impl FnOnce(&mut Registry) -> T) -> T {
        let result = edit(&mut self.registry);
        for matcher in &mut self.workers {
            matcher.set_table(self.registry.table());
        }
        result
    }

    fn next_worker(&mut self) -> &mut Matcher {
        self.turn += 1;
        let worker = self.turn % self.workers.len();
        &mut self.workers[worker]
    }

    fn claim(&mut self, stack: StackId, rule: Rule) -> Result<(), ClaimError> {
        self.edit(|registry| registry.claim(stack, rule))
    }

    /// Gives `stack` the own address, and all of its TCP and UDP ports.
    fn claim_own(&mut self, stack: StackId) {
        let own = self.own;
        self.edit(|registry| registry.claim_address(stack, own))
            .unwrap();
        for protocol in [TCP, UDP] {
            self.claim(stack, Rule::listener(protocol, Local::Address(own), None))
                .unwrap();
        }
    }

    fn expose(&mut self, rules: &[Rule]) {
        self.edit(|registry| registry.set_kernel_rules(rules))
            .unwrap();
    }

    /// Opens a TCP connection from `stack`.
    fn connect(&mut self, stack: StackId, here: SocketAddr, there: SocketAddr) {
        self.send(stack, &tcp(here, there, SYN)).only_wire();
        self.arrive(&tcp(there, here, SYN | ACK)).only_to(stack);
        self.send(stack, &tcp(here, there, ACK)).only_wire();
    }

    fn list(&mut self, sockets: &[Connection]) {
        let now = self.now;
        for sockets in sockets.chunks(512) {
            self.next_worker().keep_kernel_flows(sockets, now);
        }
        self.next_worker().finish_kernel_listing(now);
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

    /// How full the tables are, on which all workers must agree.
    fn usage(&mut self) -> Usage {
        let mut usages = Vec::new();
        for matcher in &mut self.workers {
            matcher.journal.catch_up(&mut matcher.tracker);
            usages.push(matcher.usage());
        }
        usages.dedup();
        assert_eq!(usages.len(), 1, "{usages:?}");
        usages[0]
    }

    fn flows(&mut self) -> usize {
        self.usage().flows
    }

    fn arrive(&mut self, frame: &[u8]) -> Seen {
        self.arrive_with(frame, Offload::NONE)
    }

    fn arrive_with(&mut self, frame: &[u8], offload: Offload) -> Seen {
        let (link, now, matcher) = (self.link, self.now, self.next_worker());
        matcher.look_ahead([frame]);
        let verdict = matcher.arrive(link, frame, offload, now);
        Seen::new(verdict, matcher, frame, offload)
    }

    fn send(&mut self, from: StackId, frame: &[u8]) -> Seen {
        self.send_with(from, frame, Offload::NONE)
    }

    /// As the daemon does it: the head first, and the whole only on request.
    fn send_with(&mut self, from: StackId, frame: &[u8], offload: Offload) -> Seen {
        let (link, now, matcher) = (self.link, self.now, self.next_worker());
        let (mut frame, len) = (frame.to_vec(), frame.len());
        let mut depart = |head: &mut [u8]| matcher.depart(from, link, head, len, offload, now);
        let head_len = if from == KERNEL {
            len
        } else {
            len.min(HEAD_LEN)
        };
        let verdict = match depart(&mut frame[..head_len]) {
            Ok(Action::NeedWhole) => depart(&mut frame),
            verdict => verdict,
        };
        Seen::new(verdict, matcher, &frame, offload)
    }
}

impl Seen {
    fn new(
        verdict: Result<Action, DropReason>,
        matcher: &Matcher,
        frame: &[u8],
        offload: Offload,
    ) -> Self {
        let mut seen = Self::default();
        match verdict {
            Ok(Action::Stack {
                to,
                layout,
                checksum,
            }) => {
                let frame = frame[..layout.frame_len()].to_vec();
                seen.stacks.push((
                    to,
                    frame,
                    Offload {
                        checksum,
                        ..offload
                    },
                ));
            }
            Ok(Action::Wire { layout }) => seen.wire.push(frame[..layout.frame_len()].to_vec()),
            Ok(Action::Outbox) => {
                let outbox = matcher.outbox();
                let (frame, offload) = outbox.frame();
                seen.stacks.extend(
                    outbox
                        .stacks()
                        .iter()
                        .map(|&to| (to, frame.to_vec(), offload)),
                );
                seen.wire.extend(outbox.wire().map(<[u8]>::to_vec));
                seen.dropped = outbox.refused();
            }
            Ok(Action::NeedWhole) => panic!("the frame was whole"),
            Ok(Action::Held) => {}
            Err(reason) => seen.dropped = Some(reason),
        }
        assert!(seen.wire.iter().all(|frame| frame[6..12] == MAC));
        seen.stacks.sort_by_key(|(stack, ..)| *stack);
        seen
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
