//! The earlier interface still carries every kind of frame between workers.

#![expect(deprecated, reason = "that is what is tested")]

use super::*;

/// Three matchers, each of which serves the stack of its number.
struct Trio(Vec<Matcher>);

impl Trio {
    fn new() -> Self {
        let matchers = (0..3).map(|worker| {
            let place = |stack: StackId| {
                if stack.0 == worker {
                    Place::Here
                } else {
                    Place::Elsewhere
                }
            };
            let mut matcher = Matcher::new(Config {
                kernel: place(KERNEL),
                ..Config::new(MAC, [1; 4])
            });
            matcher.set_addresses(&["192.0.2.1/24".parse().unwrap()]);
            for (stack, rule) in [(A, listener(UDP, 53)), (B, replies(UDP, 5000))] {
                matcher
                    .add_stack(stack, stack.0.into(), place(stack))
                    .unwrap();
                matcher.claim(stack, rule).unwrap();
            }
            matcher
        });
        Self(matchers.collect())
    }

    /// The stacks that get a frame which enters at `worker`, from its stack or from the wire.
    fn receivers(&mut self, worker: StackId, is_sent: bool, frame: &[u8]) -> Vec<StackId> {
        let (mut receivers, mut pending) = (Vec::new(), vec![(worker, None, frame.to_vec())]);
        while let Some((worker, ticket, frame)) = pending.pop() {
            let (matcher, mut head) = (&mut self.0[usize::from(worker.0)], frame.clone());
            let (offload, now) = (Offload::NONE, Duration::ZERO);
            match match ticket {
                Some(ticket) => matcher.handle_handover(worker, ticket, &frame, offload, now),
                None if is_sent => {
                    matcher.handle_stack(worker, &mut head, frame.len(), offload, now)
                }
                None => matcher.handle_wire(&frame, offload, now),
            } {
                Verdict::Stack { to, .. } => receivers.push(to),
                Verdict::Handover { to, ticket } => pending.push((to, Some(ticket), frame.clone())),
                Verdict::Deliver(delivery) => {
                    for &to in delivery.stacks {
                        match to == worker {
                            true => receivers.push(to),
                            false => {
                                pending.push((to, Some(delivery.ticket), delivery.frame.to_vec()))
                            }
                        }
                    }
                }
                _ => {}
            }
        }
        receivers.sort_unstable();
        receivers
    }
}

#[test]
fn frames_are_handed_over_to_the_worker_of_their_stack() {
    let (net, mut trio) = (Net::new(false, 1), Trio::new());
    for (stack, port) in [(KERNEL, 40_000), (B, 5000), (A, 53)] {
        let query = udp(net.here(port), net.there(9), b"?");
        assert_eq!(trio.receivers(stack, true, &query), []);
        let reply = udp(net.there(9), net.here(port), &[7; 2000]);
        let error = icmp(net.router, net.shared, TOO_BIG, 1280, &query[14..]);
        let stranger = udp(net.there(10), net.here(port), b"");
        for worker in [KERNEL, A, B] {
            let pieces = fragments(&reply, 1500, worker.0.into());
            assert_eq!(trio.receivers(worker, false, &pieces[0]), []);
            for frame in [&pieces[1], &reply, &error] {
                assert_eq!(trio.receivers(worker, false, frame), [stack]);
            }
            assert_eq!(
                trio.receivers(worker, false, &stranger).len(),
                usize::from(stack == A)
            );
        }
    }
    assert_eq!(
        trio.receivers(B, true, &udp(net.here(5000), net.here(53), b"?")),
        [A]
    );
    assert_eq!(
        trio.receivers(A, true, &udp(net.here(53), net.here(5000), b"!")),
        [B]
    );
    assert_eq!(
        trio.receivers(B, false, &arp(2, "192.0.2.2", "192.0.2.1")),
        [KERNEL, A, B]
    );
}

#[test]
fn an_unclaimed_port_is_named_and_a_listeners_frame_needs_no_verdict() {
    let (net, mut trio) = (Net::new(false, 1), Trio::new());
    let mut frame = udp(net.here(54), net.there(9), b"");
    let verdict = trio.0[1].handle_stack(A, &mut frame, 42, Offload::NONE, net.now);
    assert!(matches!(
        verdict,
        Verdict::Unclaimed {
            protocol: UDP,
            port: Some(54),
            ..
        }
    ));
    let frame = udp(net.there(9), net.here(53), b"");
    let given = trio
        .0
        .iter_mut()
        .map(|matcher| matcher.try_wire(&frame, Offload::NONE, net.now));
    assert_eq!(given.collect::<Vec<_>>(), [None, Some((A, 42)), None]);
}
