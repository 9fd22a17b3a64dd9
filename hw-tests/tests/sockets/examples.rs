//! The examples that lend pages.

use usnet_hw_tests::*;

use crate::{kernel_udp, next_datagram};

/// Starts an example on port 7000, and returns a way to ask it.
fn start(net: &Network, name: &str) -> impl Fn(&[u8]) -> Vec<u8> + use<> {
    let example = net
        .server
        .start(&mut command(&format!("example-{name} 0.0.0.0:7000")));
    example.wait_for_log("listening on");
    let socket = kernel_udp(&net.client, "0.0.0.0:0");
    move |request| {
        assert!(example.is_running());
        socket.send_to(request, (SERVER_V4, 7000)).unwrap();
        next_datagram!(socket).0
    }
}

#[test]
fn udp_echo_echoes() {
    isolated(|| {
        let net = Network::start();
        assert_eq!(start(&net, "udp_echo")(b"hello"), b"hello");
    });
}

#[test]
fn kv_store_stores() {
    isolated(|| {
        let net = Network::start();
        let ask = start(&net, "kv_store");
        for (request, answer) in [
            ("GET k", "MISSING"),
            ("SET k a longer value\r\n", "OK"),
            ("get k\n", "VALUE a longer value"),
            ("DEL k", "OK"),
            ("DEL k", "MISSING"),
            ("", "ERROR send GET key, SET key value or DEL key"),
        ] {
            assert_eq!(ask(request.as_bytes()), answer.as_bytes());
        }
    });
}

#[test]
#[cfg(feature = "pnet")]
fn custom_protocol_keeps_a_tally() {
    isolated(|| {
        let net = Network::start();
        let example = net.server.start(&mut command("example-custom_protocol"));
        example.wait_for_log("listening on");
        let cable = net.cable();
        for (sequence, total) in [(1, 20), (2, 40)] {
            let add = [0x13, 0, 0, sequence, 0, 0, 0, 20];
            cable.send(&net.frame(&packet::ip(CLIENT_V4, SERVER_V4, 253, &add)));
            let answer = [
                192, 0, 2, 1, 192, 0, 2, 2, 0x23, 0, 0, sequence, 0, 0, 0, total,
            ];
            cable.expect("the total", |frame| packet::contains(frame, &answer));
        }
    });
}
