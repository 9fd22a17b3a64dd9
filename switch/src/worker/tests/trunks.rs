//! What a worker does for bonds and VLANs.

use std::os::fd::{AsFd, BorrowedFd};

use usnet_packet::tcp;

use super::*;
use crate::bond::message::{End, Lacpdu, state};
use crate::config::BondMode;
use crate::nic::Arrival;
use crate::worker::own_frames::MAX_WAITING;

/// A receive queue that gives the test's batches, one in each turn.
struct Script(mpsc::Receiver<Vec<Vec<u8>>>, Silent);

impl Receiver for Script {
    fn receive(&mut self, deliver: &mut dyn FnMut(&[Arrival<'_>])) -> usize {
        let frames = self.0.try_recv().unwrap_or_default();
        let offload = Offload::unsegmented(Checksum::Verified);
        deliver(&Vec::from_iter(frames.iter().map(|it| (&it[..], offload))));
        frames.len()
    }

    fn arm(&mut self) -> bool {
        false
    }
}

impl AsFd for Script {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.1.as_fd()
    }
}

fn scripted(trunk: &Trunk) -> (Bench, mpsc::Sender<Vec<Vec<u8>>>) {
    let (wire, batches) = mpsc::channel();
    let mut bench = Bench::with(Box::new(Script(batches, Silent::new().unwrap())), trunk);
    bench.worker.open_wire();
    (bench, wire)
}

#[test]
fn lacp_goes_on_while_the_control_thread_is_held_up_until_the_duty_changes() {
    let mut trunk = lone_card();
    trunk.bond = Some(BondMode::Lacp);
    let (mut bench, wire) = scripted(&trunk);
    let end = End {
        state: state::SHORT_TIMEOUT,
        ..End::default()
    };
    let message = Lacpdu {
        actor: end,
        partner: end,
    };
    let sent_by = |bench: &mut Bench, second| {
        wire.send(vec![message.frame([2; 6])]).unwrap();
        bench.turn(9, Duration::from_secs(second));
        bench.line.lock().unwrap().senders.len()
    };
    bench.worker.set_duties(&trunk, &[Duty::Distributing]);
    bench.worker.send_lacp(0, message);
    assert_eq!([0, 1, 2, 3].map(|it| sent_by(&mut bench, it)), [1, 1, 2, 3]);
    bench.worker.set_duties(&trunk, &[Duty::Standby]);
    assert_eq!(sent_by(&mut bench, 4), 3);
}

#[test]
fn a_bonds_own_frames_wait_for_a_full_card_up_to_a_limit() {
    let mut bench = Bench::new();
    let frames = vec![vec![0; 60]; MAX_WAITING + 5];
    bench.worker.send_own(0, LinkId::FIRST, frames);
    bench.turn(0, Duration::ZERO);
    bench.turn(2 * MAX_WAITING, Duration::ZERO);
    let sent = bench.line.lock().unwrap().senders.len();
    assert_eq!((sent, bench.lost()), (MAX_WAITING, 5));
}

#[test]
fn segments_are_coalesced_within_each_vlan() {
    let mut trunk = lone_card();
    trunk.vlans = [1, 2]
        .into_iter()
        .map(|id: u8| (u16::from(id).try_into().unwrap(), LinkId(id)))
        .collect();
    let (mut bench, wire) = scripted(&trunk);
    let mut service = bench.service(7, 1);
    let rule = Rule::listener(protocol::TCP, Local::Shared, Some(7));
    bench.registry.claim(StackId(7), rule).unwrap();
    bench.worker.matcher().set_table(bench.registry.table());
    let segment = |(number, vlan): (u8, u8)| {
        let mut header = [0; 20];
        header[..8].copy_from_slice(&[0, 9, 0, 7, 0, 0, 4 * number, 0]);
        header[12..14].copy_from_slice(&[5 << 4, tcp::ACK]);
        let mut ip = ip::Header::new((*REMOTE.ip()).into(), SHARED.into(), protocol::TCP);
        ip.dont_fragment = true;
        let frame = ip.frame([2; 6], MAC, &[&header, &[number; 1024]]);
        [&frame[..12], &[0x81, 0, 0, vlan], &frame[12..]].concat()
    };
    wire.send((0..).zip([1, 1, 1, 2, 3]).map(segment).collect())
        .unwrap();
    bench.turn(0, Duration::ZERO);
    let received = std::iter::from_fn(|| service.end.receive_with_link());
    let lengths = Vec::from_iter(received.map(|(_, buffer, _)| buffer.len() - 54));
    assert_eq!((lengths, bench.lost()), (vec![3072, 1024], 1));
}
