//! The fast path changes no verdict: one matcher takes it, its twin never does.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::properties::{busy_net, damage, offload, samples};
use super::*;
use crate::verdict::Origin;

/// The first worker of two equal networks.
struct Twins {
    quick: Net,
    full: Net,
}

impl Twins {
    fn new(make: impl Fn() -> Net) -> Self {
        let (quick, full) = (make(), make());
        Self { quick, full }
    }

    fn change(&mut self, change: impl Fn(&mut Net)) {
        change(&mut self.quick);
        change(&mut self.full);
    }

    fn arrive(&mut self, frame: &[u8], offload: Offload, ticket: Ticket) {
        let (quick, full) = (&mut self.quick.workers[0], &mut self.full.workers[0]);
        let now = self.quick.now;
        quick.look_ahead([frame]);
        assert_eq!(
            format!(
                "{:?}",
                quick.handle_handover(A, ticket, frame, offload, now)
            ),
            format!("{:?}", full.judge_arrival(frame, offload, ticket, now))
        );
    }

    fn send(&mut self, from: StackId, frame: &[u8], offload: Offload) {
        let (quick, full) = (&mut self.quick.workers[0], &mut self.full.workers[0]);
        let (head, len, now) = (frame.len().min(HEAD_LEN), frame.len(), self.quick.now);
        let (mut ours, mut theirs) = (frame[..head].to_vec(), frame[..head].to_vec());
        assert_eq!(
            format!(
                "{:?}",
                quick.handle_stack(from, &mut ours, len, offload, now)
            ),
            format!(
                "{:?}",
                full.judge_departure(from, &mut theirs, len, offload, now)
            )
        );
        assert_eq!(ours, theirs);
    }

    fn compare_tables(&self) {
        let [quick, full] = [&self.quick, &self.full].map(|net| {
            let matcher = &net.workers[0];
            let rules: Vec<_> = matcher.rules().collect();
            (rules, matcher.flows(net.now).collect::<Vec<_>>())
        });
        assert_eq!(quick, full);
    }
}

/// One of few addresses, so that steps meet: shared, own, remote, a group's or a look-alike.
type End = (usize, u16);

#[derive(Clone, Copy, Debug)]
enum Step {
    /// Packets go to and fro with these flags, each from the given stack or else from the wire.
    Talk([(End, Option<StackId>); 2], u8, [u8; 4], Offload),
    Claim(StackId, Claim),
    Release(usize),
    ToggleOwnAddress(StackId),
    Replace(StackId),
    /// Which of the shared and the own address the kernel has.
    SetAddresses(bool, bool),
    Expose(u16),
    SetMtu(u16),
    Wait(u64),
}

#[derive(Clone, Copy, Debug)]
struct Claim {
    protocol: u8,
    local: usize,
    port: Option<u16>,
    remote_port: Option<u16>,
    role: Role,
    shard: Option<u16>,
}

fn step() -> impl Strategy<Value = Step> {
    // One service does most, so that it often sends from ports that it holds.
    let service = || select(&[A, B, A2, A2, A2, A2][..]);
    let protocol = || select(&[TCP, UDP][..]);
    // These two have the same slot among the recent addressees.
    let port = || select(&[80, 80 + 4096][..]);
    let sender =
        || prop_oneof![1 => select(&[None, Some(KERNEL)][..]), 4 => service().prop_map(Some)];
    let near = ((select(&[0, 0, 0, 1, 1, 4][..]), port()), sender());
    let far = prop_oneof![
        2 => ((Just(2), port()), Just(None)),
        1 => ((0..4usize, port()), sender())
    ];
    let flags = select(&[ACK, ACK, ACK, ACK, ACK, ACK, SYN, SYN | ACK, FIN | ACK, RST][..]);
    let offload = prop_oneof![4 => Just(Offload::NONE), 1 => offload()];
    let claim = (
        (
            protocol(),
            select(&[0, 1, 2, 2][..]),
            prop::option::weighted(0.7, port()),
        ),
        prop::option::weighted(0.2, port()),
        select(&[Role::Listener, Role::RepliesOnly][..]),
        prop::option::weighted(0.2, 0..2u16),
    )
        .prop_map(
            |((protocol, local, port), remote_port, role, shard)| Claim {
                protocol,
                local,
                port,
                remote_port,
                role,
                shard,
            },
        );
    prop_oneof![
        60 => ((near, far), protocol(), prop::array::uniform4(flags), offload)
            .prop_map(|(ends, protocol, flags, offload)| Step::Talk(ends.into(), protocol, flags, offload)),
        12 => (service(), claim).prop_map(|(stack, claim)| Step::Claim(stack, claim)),
        3 => any::<usize>().prop_map(Step::Release),
        2 => service().prop_map(Step::ToggleOwnAddress),
        1 => service().prop_map(Step::Replace),
        2 => (prop::bool::weighted(0.7), prop::bool::weighted(0.2))
            .prop_map(|(shared, own)| Step::SetAddresses(shared, own)),
        1 => select(&[80, 22, 22][..]).prop_map(Step::Expose),
        1 => select(&[100, 1500, 1500][..]).prop_map(Step::SetMtu),
        6 => select(&[1, 4, 20, 200][..]).prop_map(Step::Wait),
    ]
}

impl Step {
    fn play(self, twins: &mut Twins) {
        let Self::Talk(ends, protocol, flags, offload) = self else {
            return twins.change(|net| self.control(net));
        };
        let net = &twins.quick;
        // Among the recent addressees, this has the same slot as the shared address.
        let alike = ip(if net.shared.is_ipv4() {
            "198.18.2.1"
        } else {
            "2001:db8:1::1"
        });
        let addresses = [net.shared, net.own, net.peer, net.group, alike];
        for (turn, flags) in flags.into_iter().enumerate() {
            let ((from, sender), (to, _)) = (ends[turn % 2], ends[1 - turn % 2]);
            let [from, to] = [from, to].map(|(address, port)| (addresses[address], port).into());
            let frame = match protocol {
                TCP => tcp_with(from, to, flags, &[], &[7; 100]),
                _ => udp(from, to, &[7; 100]),
            };
            match sender {
                Some(stack) => twins.send(stack, &frame, offload),
                None => twins.arrive(&frame, offload, Ticket::new(Origin::Wire)),
            }
        }
    }

    /// Many of these are refused, which changes nothing.
    fn control(self, net: &mut Net) {
        let (shared, own, workers) = (net.shared, net.own, net.workers.len());
        let matcher = &mut net.workers[0];
        match self {
            Self::Talk(..) => {}
            Self::Claim(stack, claim) => {
                let local = [Local::Shared, Local::Address(shared), Local::Address(own)];
                let rule = Rule {
                    remote_port: claim.remote_port,
                    role: claim.role,
                    shard: claim.shard.map(|index| Shard { index, count: 2 }),
                    ..Rule::listener(claim.protocol, local[claim.local], claim.port)
                };
                let _ = matcher.claim(stack, rule);
            }
            Self::Release(index) => {
                let rules: Vec<_> = matcher.rules().collect();
                if let Some(info) = rules.get(index % rules.len().max(1)) {
                    matcher.release(info.stack, &info.rule);
                }
            }
            Self::ToggleOwnAddress(stack) => {
                if !matcher.release_address(stack, own) {
                    let _ = matcher.claim_address(stack, own);
                }
            }
            Self::Replace(stack) => {
                let is_here = usize::from(stack.0) % workers == 0;
                let place = if is_here {
                    Place::Here
                } else {
                    Place::Elsewhere
                };
                matcher.remove_stack(stack);
                matcher.add_stack(stack, 1000, place).unwrap();
            }
            Self::SetAddresses(has_shared, has_own) => {
                let addresses = [has_shared.then_some(shared), has_own.then_some(own)];
                matcher.set_addresses(&Vec::from_iter(
                    addresses.into_iter().flatten().map(Into::into),
                ));
            }
            Self::Expose(port) => drop(matcher.set_kernel_rules(&[listener(TCP, port)])),
            Self::SetMtu(mtu) => matcher.set_mtu(mtu),
            // No sweep, so that dead flows are still in the table.
            Self::Wait(seconds) => net.now += Duration::from_secs(seconds),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, max_shrink_iters: 256, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn it_agrees_whatever_stacks_claim_and_send(
        v6: bool,
        workers in select(&[1, 1, 3][..]),
        steps in prop::collection::vec(step(), 300),
    ) {
        let mut twins = Twins::new(|| Net::new(v6, workers));
        for step in steps {
            step.play(&mut twins);
            twins.compare_tables();
        }
    }

    #[test]
    fn it_agrees_on_damaged_frames(
        v6: bool,
        workers in 1..=3usize,
        hops in 0..=2u8,
        origin in select(&[Origin::Wire, Origin::Wire, Origin::Stack(B)][..]),
        offload in offload(),
        damage in damage(),
    ) {
        let mut twins = Twins::new(|| busy_net(v6, workers));
        let samples = samples(&twins.quick);
        for frame in damage.into_iter().map(|damage| damage.apply(&samples)) {
            twins.change(|net| net.now += Duration::from_secs(1));
            twins.arrive(&frame, offload, Ticket { hops, ..Ticket::new(origin) });
            for from in [A, A2, B] {
                twins.send(from, &frame, offload);
            }
        }
        twins.compare_tables();
    }
}

#[test]
fn established_traffic_takes_it_in_every_direction() {
    for (v6, protocol) in [(false, TCP), (false, UDP), (true, TCP), (true, UDP)] {
        let mut net = Net::new(v6, 1);
        net.claim(A, listener(protocol, 80)).unwrap();
        net.claim(B, replies(protocol, 5000)).unwrap();
        let (server, client, remote) = (net.here(80), net.here(5000), net.there(443));
        let packets = [
            (Some(B), client, remote),
            (None, remote, client),
            (None, remote, server),
            (Some(A), server, remote),
            (Some(B), client, server),
            (Some(A), server, client),
        ];
        for round in 0..3 {
            for (sender, from, to) in packets {
                let mut frame = match protocol {
                    TCP => tcp(from, to, ACK),
                    _ => udp(from, to, b""),
                };
                match sender {
                    Some(stack) => net.send(stack, &frame),
                    None => net.arrive(&frame),
                };
                let (matcher, len, now) = (&mut net.workers[0], frame.len(), net.now);
                let verdict = match sender {
                    Some(stack) => matcher.shortcut_out(stack, &mut frame, len, Offload::NONE, now),
                    None => {
                        matcher.shortcut_in(&frame, Offload::NONE, Ticket::new(Origin::Wire), now)
                    }
                };
                assert!(round == 0 || verdict.is_some(), "from {from} to {to}");
            }
        }
    }
}

#[test]
fn a_flow_does_not_pass_to_the_address_that_inherits_its_number() {
    let mut net = Net::new(true, 1);
    let rule = Rule::replies_only(TCP, Local::Address(net.shared), Some(5000));
    net.claim(A, rule).unwrap();
    net.connect(A, net.here(5000), net.there(443));
    let many: Vec<IpAddr> = (0..4096)
        .map(|n| ip(&format!("2001:db8:1::{n:x}")))
        .collect();
    net.workers[0].set_addresses(&Vec::from_iter(many.iter().map(|&ip| ip.into())));
    for address in many {
        let here = (address, 5000).into();
        assert!(net.send(A, &tcp(here, net.there(443), ACK)).wire.is_empty());
        net.arrive(&tcp(net.there(443), here, ACK)).silently(NoFlow);
    }
}
