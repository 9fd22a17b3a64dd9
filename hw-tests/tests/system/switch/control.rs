//! The control socket, against clients that get it wrong.

use std::io::{Read, Write};

use serde_json::{Value, json};
use socket2::{Domain, SockAddr, Socket, Type};
use usnet_channel::control::transport;

use super::*;

pub(super) const HELLO: &str = r#"{"type":"hello","version":1}"#;

pub(super) fn connect() -> Socket {
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap();
    socket
        .connect(&SockAddr::unix(CONTROL_SOCKET).unwrap())
        .unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_write_timeout(Some(PATIENCE)).unwrap();
    socket
}

pub(super) fn ask_with_descriptors(socket: &Socket, request: &str) -> (Value, Vec<OwnedFd>) {
    socket.send(request.as_bytes()).unwrap();
    let mut buffer = vec![0; transport::MAX_REPLY_LEN];
    loop {
        let packet =
            transport::receive(socket, &mut buffer, rustix::net::RecvFlags::empty()).unwrap();
        let reply: Value = serde_json::from_slice(packet.bytes).unwrap();
        if reply["type"] != "network" {
            return (reply, packet.descriptors);
        }
    }
}

pub(super) fn ask(socket: &Socket, request: &str) -> Value {
    ask_with_descriptors(socket, request).0
}

#[test]
fn each_bad_request_is_refused_with_its_cause() {
    isolated(|| {
        let _net = Network::tap().start();
        let socket = connect();
        let expect = |request: &str, code: &str, cause: &str| {
            let reply = ask(&socket, request);
            let message = reply["message"].as_str().unwrap_or_default();
            assert!(
                reply["code"] == code && message.contains(cause) && message.len() < 500,
                "{reply}"
            );
        };
        expect(r#"{"type":"status"}"#, "invalid", "hello");
        expect(r#"{"type":"attach","pages":256}"#, "invalid", "hello");
        expect(r#"{"type":"hello","version":2}"#, "version", "version 1");
        assert_eq!(ask(&socket, HELLO)["type"], "welcome");

        expect("end", "invalid", "malformed");
        expect(&"[".repeat(30_000), "invalid", "malformed");
        expect(
            &format!(r#"{{"type":"hello","x":{}"#, "[".repeat(30_000)),
            "invalid",
            "recursion limit",
        );
        expect(
            &json!({ "type": "x".repeat(30_000) }).to_string(),
            "invalid",
            "unknown variant",
        );
        expect(&" ".repeat(100_000), "invalid", "at most 32768 bytes");
        expect(
            r#"{"type":"claim","rules":[{"protocol":6,"port":80}]}"#,
            "invalid",
            "attach first",
        );
        expect(
            r#"{"type":"attach","pages":1000}"#,
            "invalid",
            "power of two",
        );
        expect(
            r#"{"type":"attach","pages":1048576}"#,
            "invalid",
            "to 16384",
        );
        assert_eq!(
            ask(&socket, r#"{"type":"attach","pages":256}"#)["type"],
            "attached"
        );

        expect(
            r#"{"type":"attach","pages":256}"#,
            "invalid",
            "has a channel",
        );
        expect(
            r#"{"type":"claim","rules":[{"protocol":6,"prot":80}]}"#,
            "invalid",
            "unknown field `prot`",
        );
        expect(
            r#"{"type":"claim","rules":[{"protocol":6,"port":0}]}"#,
            "invalid",
            "port 0",
        );
        let rules = vec![Rule::port(TCP, None, 80); 129];
        expect(
            &json!({ "type": "claim", "rules": rules }).to_string(),
            "invalid",
            "at most 128 rules",
        );
        assert_eq!(
            ask(
                &socket,
                r#"{"type":"claim","rules":[{"protocol":6,"port":80}]}"#
            )["type"],
            "done"
        );
    });
}

#[test]
fn a_client_that_never_reads_is_cut_off_while_others_are_served() {
    isolated(|| {
        let _net = Network::tap().start();
        let mut endless = connect();
        let sent = (0..1_000_000)
            .take_while(|_| endless.write(HELLO.as_bytes()).is_ok())
            .count();
        assert!(sent < 100_000, "{sent} requests were taken");
        while endless.read(&mut [0; 4096]).is_ok_and(|len| len > 0) {}
        Raw::on_udp(53);
    });
}

/// Follows docs/protocol.md to the byte, with none of the channel's own code.
#[test]
fn the_documented_layout_carries_a_frame_and_a_broken_ring_detaches() {
    isolated(|| {
        let net = Network::tap().start();
        let mut bystander = Raw::on_udp(54);
        let socket = connect();
        ask(&socket, HELLO);
        let (_, descriptors) = ask_with_descriptors(&socket, r#"{"type":"attach","pages":256}"#);
        let [memory, _, doorbell] = <[OwnedFd; 3]>::try_from(descriptors)
            .unwrap()
            .map(std::fs::File::from);
        ask(
            &socket,
            r#"{"type":"claim","rules":[{"protocol":17,"port":53}]}"#,
        );
        let memory = Mapping::new(memory);
        let store = |offset: u64, word: u64| memory.write(offset, &word.to_ne_bytes());
        let ring = || (&doorbell).write_all(&1u64.to_ne_bytes()).unwrap();

        let client = client_udp(&net, 9);
        let frame = to_client(
            net.server_mac(),
            &packet::udp((SERVER_V4, 53), (CLIENT_V4, 9), b"by the book"),
        );
        let (page, offset) = (7, 64);
        memory.write(4096 + 32 * 256 + page * 4096 + offset, &frame);
        store(
            4096 + 2 * 8 * 256,
            page | offset << 16 | (frame.len() as u64) << 32,
        );
        store(512, 1);
        ring();
        assert_eq!(next_datagram(&client).0, b"by the book");

        store(512, 1000);
        ring();
        net.daemon().wait_for_log("a ring index is out of range");
        eventually("its port to be free", || {
            bystander.claim(Rule::port(UDP, None, 53)).is_ok()
        });
        client.send_to(b"still here", (SERVER_V4, 54)).unwrap();
        assert!(bystander.receive().ends_with(b"still here"));
    });
}

#[test]
fn what_a_service_sent_last_leaves_after_it_has_gone() {
    isolated(|| {
        let net = Network::tap().start();
        let (mut stack, client) = (Raw::on_udp(53), client_udp(&net, 9));
        net.daemon().pause();
        for _ in 0..60 {
            stack.send(&packet::udp((SERVER_V4, 53), (CLIENT_V4, 9), b"farewell"));
        }
        drop(stack);
        net.daemon().resume();
        (0..60).for_each(|_| assert_eq!(next_datagram(&client).0, b"farewell"));
    });
}

#[test]
fn a_second_daemon_leaves_the_first_alone() {
    isolated(|| {
        let net = Network::tap().start();
        let second = net
            .server
            .output(&mut command("usnetd run --nic tap:other"));
        assert!(String::from_utf8_lossy(&second.stderr).contains("a running usnetd answers"));
        Raw::on_udp(53);
    });
}
