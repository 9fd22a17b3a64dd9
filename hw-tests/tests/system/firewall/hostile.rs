//! Bad frames never reach the kernel, not even on a live flow or an exposed port.

use usnet_packet::protocol::{DESTINATION_OPTIONS, HOP_BY_HOP, ROUTING};

use super::craft::*;
use super::flows::Connection;
use super::*;

/// Puts `header`, which begins with its own EtherType, after the MAC addresses.
fn tagged(frame: &[u8], header: &[u8]) -> Vec<u8> {
    [&frame[..12], header, &frame[12..]].concat()
}

fn flipped(mut packet: Vec<u8>, at: usize, bits: u8) -> Vec<u8> {
    packet[at] ^= bits;
    packet
}

/// The kinds of frame behind Table 2.1 of Lüke's thesis.
#[test]
fn frames_behind_known_kernel_bugs_never_appear_on_usnet0() {
    const DCCP: u8 = 33;
    const SCTP: u8 = 132;
    const MPLS_IN_IP: u8 = 137;
    const LAST_LABEL: [u8; 4] = [0, 1, 1, 64];
    isolated(|| {
        let net = Network::model().args("--kernel-port tcp:22").start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            let flow = UdpFlow::open(&net, family);
            let reply = flow.reply(&[7; 40]);
            let raw = |protocol, parts: &[&[u8]]| {
                packet::ip(family.client, family.server, protocol, &parts.concat())
            };
            let ports = &reply[header_len(&reply)..][..4];

            // An SCTP INIT whose chunk is longer than its packet, and a DCCP request likewise.
            probe.drops(
                "closed_port",
                &raw(SCTP, &[ports, &[0; 8], &[1, 0, 255, 252], &[1; 16]]),
            );
            probe.drops(
                "closed_port",
                &raw(DCCP, &[ports, &[255, 0, 0, 0, 1], &[0; 11]]),
            );

            probe.drops("closed_port", &raw(MPLS_IN_IP, &[&LAST_LABEL, &reply]));
            for ether_type in [[0x88, 0x47], [0x88, 0x48]] {
                let mpls = [&net.frame(&reply)[..12], &ether_type, &LAST_LABEL, &reply].concat();
                probe.drops_frames("ether_type", &[mpls]);
            }

            let pieces = [0..32, 24..48].map(|range| net.frame(&fragment(&reply, 1, range)));
            probe.drops_frames("fragment_overlap", &pieces);

            // An option of no length, one that runs past the header, and a tiny segment size.
            for options in [[2, 0, 0, 0], [1, 1, 2, 4], [2, 4, 0, 1]] {
                let syn = tcp(family.client(9), family.server(22), SYN, &options, b"");
                probe.drops("bad_tcp_options", &syn);
            }

            probe.drops("bad_checksum", &flipped(reply.clone(), reply.len() - 1, 1));
            probe.send(&reply);
            assert_eq!(flow.receive(), [7; 40]);
        }
    });
}

#[test]
fn a_live_connection_gets_only_sound_segments() {
    isolated(|| {
        let net = Network::start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            let connection = Connection::open(&net, family);
            let segment =
                |flags, options| tcp(connection.there, connection.here, flags, options, b"data");
            for flags in [0, FIN, SYN | FIN | ACK, SYN | RST, RST | URG] {
                probe.drops("bad_tcp_flags", &segment(flags, &[]));
            }
            // Half a SACK block.
            probe.drops("bad_tcp_options", &segment(ACK, &[1, 1, 5, 6, 0, 0, 0, 0]));
            // A segment size after the handshake, and a load balancer's note of the client.
            for options in [[2, 4, 5, 180, 1, 1, 1, 1], [254, 8, 0, 9, 192, 0, 2, 7]] {
                let got = probe.kernel_gets(&tcp(
                    connection.there,
                    connection.here,
                    ACK,
                    &options,
                    b"data",
                ));
                assert_eq!(got, [net.frame(&segment(ACK, &[1; 8]))]);
            }
            let sound = segment(ACK, &[]);
            let data_offset = header_len(&sound) + 12;
            probe.drops("bad_checksum", &flipped(sound.clone(), sound.len() - 1, 1));
            probe.drops("malformed", &flipped(sound.clone(), data_offset, 0x10));
            probe.drops("malformed", &flipped(sound.clone(), data_offset, 0xa0));
            probe.drops("malformed", &flipped(sound.clone(), family.pick(2, 4), 1));
            assert_eq!(flow_state(&net, connection.here).unwrap(), "established");
            connection.check_peer_can_speak();
        }
    });
}

#[test]
fn unknown_options_are_blanked_out_of_a_request() {
    isolated(|| {
        let net = Network::model().args("--kernel-port tcp:22").start();
        let probe = Probe::new(&net);
        for family in [V4, V6] {
            let syn = |options| tcp(family.client(9), family.server(22), SYN, options, b"");
            let got = probe.kernel_gets(&syn(&[2, 4, 5, 180, 99, 4, 7, 7]));
            assert_eq!(got, [net.frame(&syn(&[2, 4, 5, 180, 1, 1, 1, 1]))]);
        }
    });
}

#[test]
fn ip_options_routing_headers_and_vlan_tags_smuggle_nothing() {
    isolated(|| {
        let net = Network::start();
        let probe = Probe::new(&net);
        let flows = [V4, V6].map(|family| UdpFlow::open(&net, family));
        let [v4, v6] = flows.each_ref().map(|flow| flow.reply(&[7; 40]));

        let arrives_plain = |frame: Vec<u8>, plain: &[u8]| {
            probe.outcome();
            probe.cable.send(&frame);
            assert_eq!(probe.outcome().kernel, [net.frame(plain)]);
        };

        // Padding and record route, and then a loose source route.
        for options in [[1; 8], [7, 7, 4, 0, 0, 0, 0, 0]] {
            arrives_plain(net.frame(&with_options(&v4, &options)), &v4);
        }
        probe.drops(
            "ip_options",
            &with_options(&v4, &[131, 7, 4, 192, 0, 2, 3, 0]),
        );
        probe.drops("bad_checksum", &flipped(v4.clone(), 10, 1));

        for kind in [0, 2, 3, 4] {
            let routed = |segments_left| {
                let route = [&[kind, segments_left, 0, 0, 0, 0], &octets(V6.server)[..]].concat();
                with_extension(&v6, ROUTING, &route)
            };
            arrives_plain(net.frame(&routed(0)), &v6);
            probe.drops("ip_options", &routed(1));
        }
        let routed = with_extension(&v6, ROUTING, &[0, 1, 0, 0, 0, 0]);
        probe.drops("ip_options", &with_extension(&routed, HOP_BY_HOP, &[0; 6]));
        let pieces = fragments(&routed, 1, 32);
        probe.drops_frames(
            "ip_options",
            &Vec::from_iter(pieces.iter().map(|piece| net.frame(piece))),
        );

        for packet in [&v4, &v6] {
            for tag in [&[0x81, 0, 0xa0, 0][..], &[0x88, 0xa8, 0, 0, 0x81, 0, 0, 0]] {
                arrives_plain(tagged(&net.frame(packet), tag), packet);
            }
            for tag in [&[0x81, 0, 0, 5][..], &[0x88, 0xa8, 0, 0, 0x81, 0, 0, 5]] {
                probe.drops_frames("vlan", &[tagged(&net.frame(packet), tag)]);
            }
            assert_eq!(probe.kernel_gets(packet), [net.frame(packet)]);
        }
    });
}

#[test]
fn harmless_extension_headers_are_removed_and_the_walk_is_bounded() {
    isolated(|| {
        let net = Network::start();
        let probe = Probe::new(&net);
        let flow = UdpFlow::open(&net, V6);
        let plain = flow.reply(&[7; 40]);
        let padded = |packet: &[u8], kind| with_extension(packet, kind, &[1, 4, 0, 0, 0, 0]);

        let usual = padded(&padded(&plain, DESTINATION_OPTIONS), HOP_BY_HOP);
        for packet in [usual, fragment(&plain, 1, 0..48)] {
            assert_eq!(probe.kernel_gets(&packet), [net.frame(&plain)]);
            assert_eq!(flow.receive(), [7; 40]);
        }

        let chain = (0..5).fold(plain.clone(), |packet, _| {
            padded(&packet, DESTINATION_OPTIONS)
        });
        let out_of_order = padded(&padded(&plain, HOP_BY_HOP), DESTINATION_OPTIONS);
        let long = with_extension(&plain, DESTINATION_OPTIONS, &[0; 518]);
        let jumbo = with_extension(&plain, HOP_BY_HOP, &[0xc2, 4, 0, 1, 0, 0]);
        for packet in [chain, out_of_order, long, jumbo] {
            probe.drops("ip_options", &packet);
        }
    });
}

#[test]
fn impossible_sources_do_not_reach_an_exposed_port() {
    isolated(|| {
        let net = Network::model().args("--kernel-port udp:123").start();
        let probe = Probe::new(&net);
        let sources = [
            (V4, ["0.0.0.0", "127.0.0.1", "224.0.0.1", "192.0.2.1"]),
            (V6, ["::", "::1", "ff02::1", "2001:db8::1"]),
        ];
        for (family, sources) in sources {
            for source in sources {
                probe.drops(
                    "bad_source",
                    &packet::udp((ip(source), 9), family.server(123), b"time?"),
                );
            }
        }
        let mapped = packet::udp((ip("::ffff:192.0.2.2"), 9), V6.server(123), b"time?");
        probe.drops("malformed", &mapped);
    });
}
