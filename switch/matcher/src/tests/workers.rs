//! The verdict on a frame never depends on which worker sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Wake;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::properties::{Damage, busy_net, damage, offload, samples};
use super::*;

/// One of few addresses and ports, so that steps meet.
type End = (usize, u16);

#[derive(Clone, Debug)]
enum Step {
    /// Packets of a protocol go to and fro with these flags, each from a stack or from the wire.
    Talk([(End, Option<StackId>); 2], u8, Vec<u8>),
    Damaged(Option<StackId>, Damage, Offload),
    Claim(StackId, u8, End, Role, Sharing),
    Release(usize),
    Expose(u8, u16),
    ToggleOwnAddress(StackId),
    Replace(StackId),
    List(u8, End, End),
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let service = || select(&[A, B, A2][..]);
    let sender = || prop::option::weighted(0.8, select(&[KERNEL, KERNEL, A, B, A2][..]));
    let port = || select(&[80, 5000, 40_000][..]);
    let local = || (0..2usize, port());
    let protocol = || select(&[TCP, UDP][..]);
    let peer = prop_oneof![3 => ((Just(2), port()), Just(None)), 1 => (local(), sender())];
    let flags = select(&[SYN, SYN | ACK, ACK, ACK, FIN | ACK, RST][..]);
    let role = select(&[Role::Listener, Role::RepliesOnly][..]);
    let sharing = select(
        &[
            Sharing::Exclusive,
            Sharing::Exclusive,
            Sharing::ReusePort,
            Sharing::Draining,
        ][..],
    );
    prop_oneof![
        12 => ((local(), sender()), peer, protocol(), prop::collection::vec(flags, 1..5))
            .prop_map(|(first, second, protocol, flags)| Step::Talk([first, second], protocol, flags)),
        4 => (prop::option::of(service()), damage(), offload())
            .prop_map(|(from, damage, offload)| Step::Damaged(from, damage, offload)),
        3 => (service(), protocol(), local(), role, sharing)
            .prop_map(|(stack, protocol, end, role, sharing)| Step::Claim(stack, protocol, end, role, sharing)),
        1 => any::<usize>().prop_map(Step::Release),
        1 => (protocol(), port()).prop_map(|(protocol, port)| Step::Expose(protocol, port)),
        1 => service().prop_map(Step::ToggleOwnAddress),
        1 => service().prop_map(Step::Replace),
        1 => (protocol(), local(), (Just(2), port()))
            .prop_map(|(protocol, local, remote)| Step::List(protocol, local, remote)),
        2 => select(&[1, 4, 31, 200][..]).prop_map(Step::Wait),
    ]
}

impl Net {
    fn end(&self, (address, port): End) -> SocketAddr {
        ([self.shared, self.own, self.peer][address], port).into()
    }

    /// Takes a step, with each frame on the worker that the next two bits of `workers` name.
    fn take(&mut self, step: Step, samples: &[Vec<u8>], mut workers: usize) -> Vec<Seen> {
        let mut pass = |net: &mut Self, from, frame: &[u8], offload| {
            net.turn = workers % 4;
            workers /= 4;
            match from {
                Some(stack) => net.send_with(stack, frame, offload),
                None => net.arrive_with(frame, offload),
            }
        };
        match step {
            Step::Talk(sides, protocol, flags) => {
                let packets = flags.into_iter().enumerate().map(|(turn, flags)| {
                    let ((from, sender), (to, _)) = (sides[turn % 2], sides[1 - turn % 2]);
                    let frame = match protocol {
                        TCP => tcp(self.end(from), self.end(to), flags),
                        _ => udp(self.end(from), self.end(to), b"x"),
                    };
                    pass(self, sender, &frame, Offload::NONE)
                });
                return packets.collect();
            }
            Step::Damaged(from, damage, offload) => {
                return vec![pass(self, from, &damage.apply(samples), offload)];
            }
            Step::Claim(stack, protocol, end, role, sharing) => {
                let local = [Local::Shared, Local::Address(self.own)][end.0];
                let rule = Rule {
                    role,
                    ..Rule::listener(protocol, local, Some(end.1))
                };
                let _ = self.edit(|it| it.claim_sharing(stack, rule, sharing));
            }
            Step::Release(which) => {
                let rules: Vec<_> = self.workers[0].rules().collect();
                if let Some(info) = which.checked_rem(rules.len()).map(|which| rules[which]) {
                    self.edit(|it| it.release(info.stack, &info.rule));
                }
            }
            Step::Expose(protocol, port) => {
                let _ = self.edit(|it| it.set_kernel_rules(&[listener(protocol, port)]));
            }
            Step::ToggleOwnAddress(stack) => {
                let own = self.own;
                self.edit(|it| {
                    it.release_address(stack, own) || it.claim_address(stack, own).is_ok()
                });
            }
            Step::Replace(stack) => self.edit(|it| {
                it.remove_stack(stack);
                it.add_stack(stack, if stack == B { 1001 } else { 1000 })
                    .unwrap();
            }),
            Step::List(protocol, local, remote) => {
                let (local, remote) = (self.end(local), self.end(remote));
                self.list(&[Connection {
                    protocol,
                    local,
                    remote,
                }]);
            }
            Step::Wait(seconds) => self.wait(seconds),
        }
        Vec::new()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn one_two_and_four_workers_give_the_same_verdicts(
        v6: bool,
        quota in select(&[2, 1000][..]),
        steps in prop::collection::vec((step(), any::<[usize; 3]>()), 200),
    ) {
        let mut nets = [1, 2, 4].map(|workers| busy_net(v6, workers));
        let samples = samples(&nets[0]);
        let quotas = Quotas { flows_per_user: quota, kernel_flows: quota, ..Quotas::default() };
        nets.iter_mut().for_each(|net| net.edit(|it| it.set_quotas(quotas)));
        for (step, workers) in steps {
            let [one, two, four] = [0, 1, 2].map(|net| nets[net].take(step.clone(), &samples, workers[net]));
            prop_assert!(one == two && one == four, "{step:?}: {one:?}, {two:?}, {four:?}");
        }
        let [one, two, four] = nets.each_mut().map(Net::usage);
        prop_assert!(one == two && one == four);
    }
}

#[derive(Default)]
struct Wakings(AtomicUsize);

impl Wake for Wakings {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

#[test]
fn a_worker_that_falls_behind_is_woken_and_holds_back_new_flows() {
    let (net, wakings) = (&mut Net::new(false, 1), Arc::<Wakings>::default());
    let wakers = vec![Waker::noop().clone(), Arc::clone(&wakings).into()];
    net.workers = Matcher::for_workers(&net.registry.table(), wakers);
    let mut sleeper = net.workers.remove(1);
    let query = |net: &mut Net, number: u32| {
        let [high, low] =
            [number >> 15, number & 0x7fff].map(|half| u16::try_from(half + 1).unwrap());
        net.send(KERNEL, &udp(net.here(high), net.there(low), b"?"))
            .dropped
    };
    let sent = (0..100_000)
        .take_while(|&number| query(net, number).is_none())
        .count();
    assert_eq!((sent, wakings.0.load(Ordering::Relaxed)), (65_536, 1));
    assert_eq!(query(net, 65_536), Some(WorkerBusy));

    sleeper.expire(net.now);
    assert_eq!((sleeper.usage().flows, query(net, 65_536)), (65_536, None));
}

#[test]
fn a_reply_is_known_to_whichever_thread_gets_it() {
    let mut senders = Net::new(false, 2);
    let mut receivers = Net::new(false, 1);
    receivers.workers = senders.workers.split_off(1);
    let (sent, arriving) = std::sync::mpsc::sync_channel(64);
    std::thread::scope(|scope| {
        scope.spawn(move || {
            for port in 1..20_000 {
                let query = udp(senders.here(port), senders.there(53), b"?");
                senders.send(KERNEL, &query).only_wire();
                sent.send(port).unwrap();
            }
        });
        for port in arriving {
            let reply = udp(receivers.there(53), receivers.here(port), b"!");
            receivers.arrive(&reply).only_to(KERNEL);
        }
    });
}
