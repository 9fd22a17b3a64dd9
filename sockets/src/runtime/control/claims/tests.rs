use socket2::{Domain, Type};
use usnet_channel::control::Code;

use super::*;

struct Nobody;

impl LeaseIssuer for Nobody {
    fn take_back(&self, _: Claim) {}
}

fn rule(port: u16) -> Rule {
    Rule::port(protocol::TCP, None, port)
}

fn hold(claims: &mut Claims, rule: Rule) -> Arc<Lease> {
    let proof = Arc::new(Socket::new(Domain::IPV4, Type::STREAM, None).unwrap());
    claims.hold(Claim::Port(rule), Some(proof), Arc::new(Nobody))
}

/// Every request until none is left. The daemon refuses claims of port 1.
fn settle(claims: &mut Claims) -> Vec<Request> {
    let mut requests = Vec::new();
    while let Some((request, _)) = claims.next_request() {
        claims.answer(match &request {
            Request::Claim { rules } if rules.contains(&rule(1)) => {
                Err(Refusal::new(Code::InUse, ""))
            }
            _ => Ok(Vec::new()),
        });
        requests.push(request);
    }
    requests
}

#[test]
fn a_claim_that_is_granted_after_its_caller_gave_up_is_released() {
    let mut claims = Claims::default();
    let lease = hold(&mut claims, rule(80));
    assert!(claims.next_request().is_some());
    claims.abandon(lease.claim);
    drop(lease);
    claims.review(Claim::Port(rule(80)));
    assert!(claims.next_request().is_none());
    claims.answer(Ok(Vec::new()));
    let rules = vec![rule(80)];
    assert_eq!(settle(&mut claims), [Request::Release { rules }]);
    assert_eq!(claims.len(), 0);
}

#[test]
fn a_refused_port_holds_up_no_other_and_is_asked_for_again() {
    let mut claims = Claims::default();
    let leases = [1, 2, 3].map(|port| hold(&mut claims, rule(port)));
    assert_eq!(settle(&mut claims).len(), 1 + leases.len());
    let is_granted = |lease: &Arc<Lease>| claims.outcome(lease.claim).unwrap().is_ok();
    assert_eq!(leases.each_ref().map(is_granted), [false, true, true]);
    claims.retry_refused();
    let rules = vec![rule(1)];
    assert_eq!(settle(&mut claims), [Request::Claim { rules }]);
}

#[test]
fn a_closed_listener_drains_only_where_the_daemon_can() {
    let mut claims = Claims::default();
    claims.set_can_share(true);
    let mut shared = rule(80);
    shared.reuse_port = true;
    let lease = hold(&mut claims, shared);
    let claim = |rule| [Request::Claim { rules: vec![rule] }];
    assert_eq!(settle(&mut claims), claim(shared));
    claims.stop_accepting(lease.claim);
    let rules = vec![rule(80)];
    assert_eq!(settle(&mut claims), [Request::Drain { rules }]);

    claims.forget_grants();
    shared.draining = true;
    assert_eq!(settle(&mut claims), claim(shared));
    claims.forget_grants();
    claims.set_can_share(false);
    assert_eq!(settle(&mut claims), claim(rule(80)));
}
