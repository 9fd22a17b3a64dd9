//! The frame parser and the matcher, on one to three workers, among changing claims.
#![no_main]

mod frames;
mod oracle;

use std::time::Duration;

use arbitrary::Arbitrary;
use usnet_fuzz::{MAC, Pick, Size};
use usnet_matcher::{
    Config, HEAD_LEN, Local, Matcher, Place, Quotas, Role, Rule, Shard, StackId, Ticket, Verdict,
};
use usnet_packet::protocol::{ICMP, ICMPV6, TCP, UDP};
use usnet_packet::{Checksum, ETHERNET_LEN, Layout, Offload};

use crate::frames::{Kitchen, PORTS, Recipe, address};
use crate::oracle::{EXPOSED, Oracle};

const KERNEL: StackId = StackId::KERNEL;
/// The first and the last are one user's.
const SERVICES: [StackId; 3] = [StackId(1), StackId(2), StackId(3)];
const MTU: usize = 1500;

#[derive(Arbitrary, Debug)]
enum Step {
    Arrive {
        worker: u8,
        frame: Recipe,
    },
    KernelSends(Recipe),
    Send {
        from: Pick,
        checksum: Pick,
        segment_size: Pick,
        frame: Recipe,
    },
    Control(Pick, Control),
    Wait(Size),
}

#[derive(Arbitrary, Debug)]
enum Control {
    Claim {
        protocol: Pick,
        local: Option<(bool, Pick)>,
        port: Option<Pick>,
        remote_port: Option<Pick>,
        replies_only: bool,
        shard: Option<bool>,
    },
    Release(Pick),
    ClaimAddress(bool, Pick),
    ReleaseAddress(bool, Pick),
    Join(bool, Pick),
    Leave(bool, Pick),
    Restart,
}

struct Switch {
    workers: Vec<Matcher>,
    oracle: Oracle,
    now: Duration,
}

/// All that came of one frame.
#[derive(Default)]
struct Effects {
    stacks: Vec<(StackId, Vec<u8>, Offload)>,
    wire: Vec<Vec<u8>>,
    handovers: Vec<(StackId, Ticket, Vec<u8>, Offload)>,
}

libfuzzer_sys::fuzz_target!(|input: (Pick, Vec<Step>)| {
    let (mut switch, mut kitchen) = (Switch::new(input.0.of(&[1, 2, 3])), Kitchen::new());
    for step in input.1 {
        match step {
            Step::Arrive { worker, frame } => kitchen
                .make(frame, true)
                .iter()
                .for_each(|frame| switch.arrive(worker, frame)),
            Step::KernelSends(frame) => kitchen
                .make(frame, false)
                .iter()
                .for_each(|frame| switch.send(KERNEL, frame, Offload::NONE)),
            Step::Send {
                from,
                checksum,
                segment_size,
                frame,
            } => {
                let segment_size = segment_size.of(&[0, 0, 0, 1, 32, 1400, 1500]);
                let checksum = match segment_size {
                    0 => {
                        checksum.of(&[Checksum::Unverified, Checksum::Verified, Checksum::Pending])
                    }
                    _ => Checksum::Pending,
                };
                for frame in kitchen.make(frame, false) {
                    switch.send(
                        from.of(&SERVICES),
                        &frame,
                        Offload {
                            checksum,
                            segment_size,
                        },
                    );
                }
            }
            Step::Control(stack, control) => switch.control(stack.of(&SERVICES), control),
            Step::Wait(time) => switch.wait(Duration::from_secs(time.get() as u64)),
        }
    }
    switch.wind_down();
});

fn home(stack: StackId, workers: usize) -> usize {
    usize::from(stack.0) % workers
}

fn place(stack: StackId, worker: usize, workers: usize) -> Place {
    if home(stack, workers) == worker {
        Place::Here
    } else {
        Place::Elsewhere
    }
}

/// Whatever the parser makes of a frame's head, it must make of the whole frame.
fn check_parser(frame: &[u8]) {
    let whole = Layout::parse(frame, frame.len());
    for len in [42, 62, HEAD_LEN] {
        if let Ok(layout) = Layout::parse(&frame[..frame.len().min(len)], frame.len()) {
            assert_eq!(Ok(layout), whole);
            assert!(layout.transport_offset() <= layout.payload_offset());
            assert!(
                layout.payload_offset() <= len.min(layout.frame_len())
                    && layout.frame_len() <= frame.len()
            );
        }
    }
}

impl Switch {
    fn new(count: usize) -> Self {
        let workers = (0..count).map(|worker| {
            let mut config = Config::new(MAC, [1, 2, 3, 4]);
            config.kernel = place(KERNEL, worker, count);
            config.quotas = Quotas {
                rules_per_user: 8,
                flows_per_user: 4,
                kernel_flows: 4,
                ..config.quotas
            };
            let mut matcher = Matcher::new(config);
            matcher
                .set_addresses(&["192.0.2.1/24", "2001:db8::1/64"].map(|net| net.parse().unwrap()));
            let exposed =
                EXPOSED.map(|(protocol, port)| Rule::listener(protocol, Local::Shared, Some(port)));
            matcher.set_kernel_rules(&exposed).unwrap();
            matcher
        });
        let mut switch = Self {
            workers: workers.collect(),
            oracle: Oracle::default(),
            now: Duration::from_secs(1),
        };
        SERVICES
            .into_iter()
            .for_each(|stack| switch.control(stack, Control::Restart));
        // Something to defend, and something to send from.
        for (stack, rule) in [
            (SERVICES[0], Rule::listener(TCP, Local::Shared, Some(80))),
            (
                SERVICES[1],
                Rule::replies_only(UDP, Local::Shared, Some(443)),
            ),
        ] {
            switch.claim(stack, rule);
        }
        switch
    }

    /// Makes a control call on every worker, which must agree on its result.
    fn all<T: PartialEq + std::fmt::Debug>(&mut self, call: impl FnMut(&mut Matcher) -> T) -> T {
        let mut results: Vec<T> = self.workers.iter_mut().map(call).collect();
        results.dedup();
        assert_eq!(results.len(), 1, "{results:?}");
        results.remove(0)
    }

    fn claim(&mut self, stack: StackId, rule: Rule) {
        if self.all(|matcher| matcher.claim(stack, rule)).is_ok() {
            self.oracle.rules.push((stack, rule));
        }
    }

    fn control(&mut self, stack: StackId, control: Control) {
        match control {
            Control::Claim {
                protocol,
                local,
                port,
                remote_port,
                replies_only,
                shard,
            } => {
                let rule = Rule {
                    protocol: protocol.of(&[TCP, UDP, ICMP, ICMPV6, 47]),
                    local: local.map_or(Local::Shared, |(v6, host)| match address(v6, host) {
                        ip if ip.is_unspecified() && v6 => Local::SharedV6,
                        ip if ip.is_unspecified() => Local::SharedV4,
                        ip => Local::Address(ip),
                    }),
                    port: port.map(|port| port.of(&PORTS)),
                    remote: None,
                    remote_port: remote_port.map(|port| port.of(&PORTS)),
                    role: if replies_only {
                        Role::RepliesOnly
                    } else {
                        Role::Listener
                    },
                    shard: shard.map(|index| Shard {
                        index: index.into(),
                        count: 2,
                    }),
                };
                self.claim(stack, rule);
            }
            Control::Release(which) if !self.oracle.rules.is_empty() => {
                let (owner, rule) = which.of(&self.oracle.rules);
                self.all(|matcher| matcher.release(owner, &rule));
                self.oracle.rules.retain(|held| *held != (owner, rule));
            }
            Control::Release(_) => {}
            Control::ClaimAddress(v6, host) => {
                let ip = address(v6, host);
                if self.all(|matcher| matcher.claim_address(stack, ip)).is_ok() {
                    self.oracle.addresses.push((stack, ip));
                }
            }
            Control::ReleaseAddress(v6, host) => {
                let ip = address(v6, host);
                self.all(|matcher| matcher.release_address(stack, ip));
                self.oracle.addresses.retain(|held| *held != (stack, ip));
            }
            Control::Join(v6, host) => {
                _ = self.all(|matcher| matcher.join(stack, address(v6, host)))
            }
            Control::Leave(v6, host) => {
                _ = self.all(|matcher| matcher.leave(stack, address(v6, host)))
            }
            Control::Restart => {
                let count = self.workers.len();
                for (worker, matcher) in self.workers.iter_mut().enumerate() {
                    matcher.remove_stack(stack);
                    let user = 1000 + u32::from(stack.0 % 2);
                    matcher
                        .add_stack(stack, user, place(stack, worker, count))
                        .unwrap();
                }
                self.oracle.rules.retain(|(owner, _)| *owner != stack);
                self.oracle.addresses.retain(|(owner, _)| *owner != stack);
            }
        }
    }

    fn arrive(&mut self, worker: u8, frame: &[u8]) {
        check_parser(frame);
        let (mut effects, count) = (Effects::default(), self.workers.len());
        let worker = usize::from(worker) % count;
        let verdict = self.workers[worker].handle_wire(frame, Offload::NONE, self.now);
        effects.record(verdict, frame, Offload::NONE, |stack| {
            home(stack, count) == worker
        });
        self.judge(None, effects);
    }

    /// As the daemon does it: the head first, and the whole frame only on request.
    fn send(&mut self, from: StackId, frame: &[u8], offload: Offload) {
        if from == KERNEL {
            self.oracle.kernel_sends(frame);
        }
        let (mut effects, count) = (Effects::default(), self.workers.len());
        let worker = home(from, count);
        let is_here = |stack| home(stack, count) == worker;
        for len in [frame.len().min(HEAD_LEN), frame.len()] {
            let mut head = frame[..len].to_vec();
            let verdict = match self.workers[worker].handle_stack(
                from,
                &mut head,
                frame.len(),
                offload,
                self.now,
            ) {
                Verdict::NeedWhole => continue,
                // These three no longer borrow the head, which the matcher may have corrected.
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
                    effects.record(other, &[], offload, is_here);
                    return self.judge(Some(from), effects);
                }
            };
            effects.record(verdict, &[&head, &frame[len..]].concat(), offload, is_here);
            return self.judge(Some(from), effects);
        }
        panic!("the whole frame was not enough");
    }

    fn judge(&mut self, sender: Option<StackId>, mut effects: Effects) {
        let (count, mut hops) = (self.workers.len(), 0);
        while let Some((to, ticket, frame, offload)) = effects.handovers.pop() {
            hops += 1;
            assert!(hops < 10, "a frame goes round in circles");
            let worker = home(to, count);
            let verdict =
                self.workers[worker].handle_handover(to, ticket, &frame, offload, self.now);
            effects.record(verdict, &frame, offload, |stack| {
                home(stack, count) == worker
            });
        }
        for (to, frame, offload) in effects.stacks.iter().filter(|(to, ..)| Some(*to) != sender) {
            assert!(
                self.oracle.may_get(*to, frame, *offload),
                "{to:?} got {frame:02x?}"
            );
        }
        for frame in &effects.wire {
            assert_eq!(frame[6..12], MAC);
            assert!(sender == Some(KERNEL) || frame.len() <= ETHERNET_LEN + MTU);
            if let Some(from) = sender.filter(|&from| from != KERNEL) {
                assert!(
                    self.oracle.may_send(from, frame),
                    "{from:?} sent {frame:02x?}"
                );
            }
        }
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        for matcher in &mut self.workers {
            matcher.expire(self.now);
        }
    }

    /// Once the services have left and the kernel has no sockets, nothing stays in the tables.
    fn wind_down(mut self) {
        for matcher in &mut self.workers {
            SERVICES
                .into_iter()
                .for_each(|stack| matcher.remove_stack(stack));
            let mut now = self.now;
            for _ in 0..3 {
                now += Duration::from_secs(86_400);
                matcher.finish_kernel_listing(now);
            }
            for _ in 0..100_000 {
                let Some(due) = matcher.expire(now) else {
                    break;
                };
                now = due;
            }
            let usage = matcher.usage();
            assert_eq!(
                (usage.rules, usage.flows, usage.fragment_bytes),
                (EXPOSED.len(), 0, 0)
            );
        }
    }
}

impl Effects {
    fn record(
        &mut self,
        verdict: Verdict<'_>,
        frame: &[u8],
        offload: Offload,
        is_here: impl Fn(StackId) -> bool,
    ) {
        match verdict {
            Verdict::Stack {
                to,
                layout,
                offload,
            } => {
                assert!(is_here(to));
                self.stacks
                    .push((to, frame[..layout.frame_len()].into(), offload));
            }
            // The first segments stand for the rest.
            Verdict::Wire { layout } => {
                for segment in layout.segments(frame, offload.segment_size).take(3) {
                    let mut header = vec![0; layout.payload_offset()];
                    segment.write_header(&mut header);
                    self.wire
                        .push([&header, &frame[segment.payload()]].concat());
                }
            }
            Verdict::Handover { to, ticket } => {
                assert!(!is_here(to));
                self.handovers.push((to, ticket, frame.into(), offload));
            }
            Verdict::Deliver(delivery) => {
                for &to in delivery.stacks {
                    let (frame, offload) = (delivery.frame.into(), delivery.offload);
                    match is_here(to) {
                        true => self.stacks.push((to, frame, offload)),
                        false => self.handovers.push((to, delivery.ticket, frame, offload)),
                    }
                }
                self.wire.extend(delivery.wire.map(Vec::from));
            }
            Verdict::NeedWhole => panic!("the frame was whole"),
            _ => {}
        }
    }
}
