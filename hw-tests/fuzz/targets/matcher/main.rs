//! The frame parser and the matcher, on one, two or four workers, among changing claims.
#![no_main]

mod frames;
mod oracle;

use std::num::NonZeroU32;
use std::task::Waker;
use std::time::Duration;

use arbitrary::Arbitrary;
use usnet_fuzz::{MAC, Pick, Size};
use usnet_matcher::{
    Action, DropReason, Filter, HEAD_LEN, LinkId, Local, Matcher, Quotas, Registry, Role, Rule,
    Shard, Sharing, StackId,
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
    Arrive(Recipe),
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
        sharing: Pick,
    },
    Release(Pick),
    ClaimAddress(bool, Pick),
    ReleaseAddress(bool, Pick),
    Join(bool, Pick),
    Leave(bool, Pick),
    Ban(Option<(bool, Pick)>),
    Filter {
        port: Option<Pick>,
        deny: (bool, Pick),
        rate: u8,
    },
    Restart,
}

struct Switch {
    registry: Registry,
    workers: Vec<Matcher>,
    /// Frames go to the workers in turn, from one that the input chooses.
    turn: usize,
    oracle: Oracle,
    now: Duration,
}

/// All that came of one frame.
#[derive(Default)]
struct Effects {
    stacks: Vec<(StackId, Vec<u8>, Offload)>,
    wire: Vec<Vec<u8>>,
}

libfuzzer_sys::fuzz_target!(|input: (Pick, Vec<(u8, Step)>)| {
    let (mut switch, mut kitchen) = (Switch::new(input.0.of(&[1, 2, 4])), Kitchen::new());
    for (worker, step) in input.1 {
        switch.turn = worker.into();
        match step {
            Step::Arrive(frame) => kitchen
                .make(frame, true)
                .iter()
                .for_each(|frame| switch.arrive(frame)),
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
        let mut registry = Registry::new(MAC, [1, 2, 3, 4]);
        registry.set_quotas(Quotas {
            rules_per_user: 8,
            flows_per_user: 4,
            kernel_flows: 4,
            ..Quotas::default()
        });
        registry.set_addresses(&["192.0.2.1/24", "2001:db8::1/64"].map(|net| net.parse().unwrap()));
        let exposed =
            EXPOSED.map(|(protocol, port)| Rule::listener(protocol, Local::Shared, Some(port)));
        registry.set_kernel_rules(&exposed).unwrap();
        let mut switch = Self {
            workers: Matcher::for_workers(&registry.table(), vec![Waker::noop().clone(); count]),
            registry,
            turn: 0,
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
            switch.claim(stack, rule, Sharing::Exclusive);
        }
        switch
    }

    fn edit<T>(&mut self, edit: impl FnOnce(&mut Registry) -> T) -> T {
        let result = edit(&mut self.registry);
        for matcher in &mut self.workers {
            matcher.set_table(self.registry.table());
        }
        result
    }

    fn next_worker(&mut self) -> &mut Matcher {
        self.turn = (self.turn + 1) % self.workers.len();
        &mut self.workers[self.turn]
    }

    fn claim(&mut self, stack: StackId, rule: Rule, sharing: Sharing) {
        if self
            .edit(|it| it.claim_sharing(stack, rule, sharing))
            .is_ok()
        {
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
                sharing,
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
                let sharing =
                    sharing.of(&[Sharing::Exclusive, Sharing::ReusePort, Sharing::Draining]);
                self.claim(stack, rule, sharing);
            }
            Control::Release(which) if !self.oracle.rules.is_empty() => {
                let (owner, rule) = which.of(&self.oracle.rules);
                self.edit(|it| it.release(owner, &rule));
                self.oracle.rules.retain(|held| *held != (owner, rule));
            }
            Control::Release(_) => {}
            Control::ClaimAddress(v6, host) => {
                let ip = address(v6, host);
                if self.edit(|it| it.claim_address(stack, ip)).is_ok() {
                    self.oracle.addresses.push((stack, ip));
                }
            }
            Control::ReleaseAddress(v6, host) => {
                let ip = address(v6, host);
                self.edit(|it| it.release_address(stack, ip));
                self.oracle.addresses.retain(|held| *held != (stack, ip));
            }
            Control::Join(v6, host) => _ = self.edit(|it| it.join(stack, address(v6, host))),
            Control::Leave(v6, host) => _ = self.edit(|it| it.leave(stack, address(v6, host))),
            Control::Ban(peer) => {
                let peer = peer.map(|(v6, host)| address(v6, host));
                self.edit(|it| it.set_bans(peer.into_iter().map(Into::into).collect()));
                self.oracle.banned = peer;
            }
            Control::Filter { port, deny, rate } => {
                let (mut filter, port) = (Filter::default(), port.map(|port| port.of(&PORTS)));
                let peer = address(deny.0, deny.1);
                filter.ports.extend(port.map(|port| (TCP, port..=port)));
                filter.deny = [peer.into()].into_iter().collect();
                filter.new_per_second = NonZeroU32::new(rate.into());
                self.edit(|it| it.set_filters(vec![filter]));
            }
            Control::Restart => {
                self.edit(|it| it.remove_stack(stack));
                self.edit(|it| it.add_stack(stack, 1000 + u32::from(stack.0 % 2)))
                    .unwrap();
                self.oracle.rules.retain(|(owner, _)| *owner != stack);
                self.oracle.addresses.retain(|(owner, _)| *owner != stack);
            }
        }
    }

    fn arrive(&mut self, frame: &[u8]) {
        check_parser(frame);
        let (now, matcher) = (self.now, self.next_worker());
        let verdict = matcher.arrive(LinkId::FIRST, frame, Offload::NONE, now);
        let effects = Effects::new(verdict, matcher, frame, Offload::NONE);
        self.judge(None, effects);
    }

    /// As the daemon does it: the head first, and the whole frame only on request.
    fn send(&mut self, from: StackId, frame: &[u8], offload: Offload) {
        if from == KERNEL {
            self.oracle.kernel_sends(frame);
        }
        let (now, matcher) = (self.now, self.next_worker());
        let (mut frame, len) = (frame.to_vec(), frame.len());
        let mut depart =
            |head: &mut [u8]| matcher.depart(from, LinkId::FIRST, head, len, offload, now);
        let verdict = match depart(&mut frame[..len.min(HEAD_LEN)]) {
            Ok(Action::NeedWhole) => depart(&mut frame),
            verdict => verdict,
        };
        let effects = Effects::new(verdict, matcher, &frame, offload);
        self.judge(Some(from), effects);
    }

    fn judge(&self, sender: Option<StackId>, effects: Effects) {
        for (to, frame, offload) in effects.stacks.iter().filter(|(to, ..)| Some(*to) != sender) {
            assert!(
                self.oracle.may_get(*to, frame, *offload),
                "{to:?} got {frame:02x?}"
            );
            assert!(
                sender.is_some() || !self.oracle.is_banned(frame),
                "{to:?} got {frame:02x?} from a banned peer"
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
        for stack in SERVICES {
            self.edit(|it| it.remove_stack(stack));
        }
        let mut now = self.now;
        for matcher in &mut self.workers {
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
        }
        for matcher in &mut self.workers {
            matcher.expire(now);
            let usage = matcher.usage();
            assert_eq!(
                (usage.rules, usage.flows, usage.fragment_bytes),
                (EXPOSED.len(), 0, 0)
            );
        }
    }
}

impl Effects {
    fn new(
        verdict: Result<Action, DropReason>,
        matcher: &Matcher,
        frame: &[u8],
        offload: Offload,
    ) -> Self {
        let mut effects = Self::default();
        match verdict {
            Ok(Action::Stack {
                to,
                layout,
                checksum,
            }) => {
                let offload = Offload {
                    checksum,
                    ..offload
                };
                effects
                    .stacks
                    .push((to, frame[..layout.frame_len()].into(), offload));
            }
            // The first segments stand for the rest.
            Ok(Action::Wire { layout }) => {
                for segment in layout.segments(frame, offload.segment_size).take(3) {
                    let mut header = vec![0; layout.payload_offset()];
                    segment.write_header(&mut header);
                    effects
                        .wire
                        .push([&header, &frame[segment.payload()]].concat());
                }
            }
            Ok(Action::Outbox) => {
                let outbox = matcher.outbox();
                let (frame, offload) = outbox.frame();
                effects.stacks.extend(
                    outbox
                        .stacks()
                        .iter()
                        .map(|&to| (to, frame.into(), offload)),
                );
                effects.wire.extend(outbox.wire().map(Vec::from));
            }
            Ok(Action::NeedWhole) => panic!("the frame was whole"),
            _ => {}
        }
        effects
    }
}
