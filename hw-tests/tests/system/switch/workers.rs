//! Four workers on four queues behave as one switch.

use std::collections::HashMap;
use std::net::TcpStream;
use std::thread;

use usnet_channel::control::Shard;

use super::*;

#[test]
fn shards_split_a_ports_flows_and_lose_none() {
    isolated(|| {
        let net = Network::model().args("--workers 4").start();
        let mut shards = [0, 1, 2, 3].map(|index| {
            let (mut stack, mut rule) = (Raw::attach(), Rule::port(UDP, None, 53));
            rule.shard = Some(Shard { index, count: 4 });
            stack.claim(rule).unwrap();
            stack
        });
        let cable = net.cable();
        let mut owners = HashMap::new();
        for ports in (0..2)
            .flat_map(|_| (1000..1400).step_by(50))
            .map(|first| first..first + 50)
        {
            for port in ports.clone() {
                cable.send(&net.frame(&packet::udp((CLIENT_V4, port), (SERVER_V4, 53), b"")));
            }
            let mut awaited: Vec<u16> = ports.collect();
            eventually("every datagram", || {
                for (index, shard) in shards.iter_mut().enumerate() {
                    while let Some(frame) = shard.try_receive() {
                        let port = u16::from_be_bytes([frame[34], frame[35]]);
                        awaited.remove(
                            awaited
                                .iter()
                                .position(|&other| other == port)
                                .expect("a duplicate"),
                        );
                        assert_eq!(*owners.entry(port).or_insert(index), index, "a flow moved");
                    }
                }
                awaited.is_empty()
            });
        }
        for index in 0..4 {
            assert!(owners.values().filter(|&&owner| owner == index).count() > 50);
        }
    });
}

#[test]
fn services_and_the_kernel_work_on_whichever_queue_their_packets_come() {
    isolated(|| {
        let net = Network::model().args("--workers 4").start();
        let _services = [7, 8, 9].map(|port| net.echo_service(port));
        let remote = net.client.kernel_echo((CLIENT_V4, 7));
        thread::scope(|scope| {
            for seed in 0..24 {
                let stream = match u16::try_from(seed % 4).unwrap() {
                    3 => TcpStream::connect(remote).unwrap(),
                    service => net.client.connect((SERVER_V4, 7 + service)),
                };
                scope.spawn(move || check_echo(&stream, seed, 300_000));
            }
        });

        // Fragments are spread by address alone, and so come on other queues than their flows.
        let (cable, mut stack) = (
            net.cable(),
            (0..4).map(|n| Raw::on_udp(5000 + n)).collect::<Vec<_>>(),
        );
        for (stack, port) in stack.iter_mut().zip(5000..) {
            let datagram = packet::udp((CLIENT_V4, port), (SERVER_V4, port), &[9; 4000]);
            packet::fragments(&datagram, port, 1400)
                .iter()
                .rev()
                .for_each(|piece| cable.send(&net.frame(piece)));
            assert!(stack.receive().ends_with(&[9; 4000]));
        }
        assert_eq!(net.status()["workers"], 4);
    });
}
