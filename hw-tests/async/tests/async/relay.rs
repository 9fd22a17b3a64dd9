//! `usnet-relay`, between Linux clients and servers on the kernel's sockets.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use socket2::{Domain, Socket, Type};
use usnet_hw_tests::*;

use crate::{SERVER, get, on_network, reset};

fn relay_command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_test-relay"));
    command.args(arguments.split_whitespace());
    command
}

fn relay(network: &Network, arguments: &str) -> Process {
    let relay = network.server.start(&mut relay_command(arguments));
    relay.wait_for_log("relaying");
    relay
}

#[track_caller]
fn assert_reset(mut stream: &TcpStream) {
    assert_eq!(
        stream.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}

#[test]
fn bytes_and_half_closes_pass_both_ways() {
    on_network(|network| {
        let backend = UnixListener::bind("/run/backend").unwrap();
        let _relay = relay(network, "8080 unix:/run/backend");

        let client = network.client.connect(SERVER);
        let (server, _) = backend.accept().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                (
                    send_pattern(&client, 1, 2 << 20),
                    client.shutdown(Shutdown::Write),
                )
            });
            expect_pattern(&server, 1, 2 << 20);
            assert_eq!((&server).read(&mut [0]).unwrap(), 0);
            scope.spawn(|| send_pattern(server, 2, 2 << 20));
            expect_pattern(&client, 2, 2 << 20);
            assert_eq!((&client).read(&mut [0]).unwrap(), 0);
        });

        let mut client = network.client.connect(SERVER);
        let (server, _) = backend.accept().unwrap();
        server.shutdown(Shutdown::Write).unwrap();
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
        client.write_all(b"still open").unwrap();
        drop(client);
        assert_eq!(io::read_to_string(server).unwrap(), "still open");
    });
}

#[test]
fn failures_arrive_as_resets() {
    on_network(|network| {
        let relay = relay(network, "8080 9000");
        assert_reset(&network.client.connect(SERVER));
        relay.wait_for_log("cannot reach 127.0.0.1:9000");

        let backend = TcpListener::bind("127.0.0.1:9000").unwrap();
        for client_fails in [true, false] {
            let (mut client, mut server) =
                (network.client.connect(SERVER), backend.accept().unwrap().0);
            client.write_all(b"x").unwrap();
            server.read_exact(&mut [0]).unwrap();
            let (failing, other) = if client_fails {
                (client, server)
            } else {
                (server, client)
            };
            reset(failing);
            assert_reset(&other);
        }
    });
}

#[test]
fn an_answer_in_the_middle_of_an_upload_arrives() {
    on_network(|network| {
        let backend = UnixListener::bind("/run/backend").unwrap();
        let relay = relay(network, "8080 unix:/run/backend");
        let client = network.client.connect(SERVER);
        let (server, _) = backend.accept().unwrap();
        // Once the upload has backed up, the relay finds the answer and its failed write together.
        (client.set_write_timeout(Some(Duration::from_millis(200)))).unwrap();
        while (&client).write(&[0; 60_000]).is_ok() {}
        relay.pause();
        send_pattern(server, 1, 100_000);
        relay.resume();
        expect_pattern(&client, 1, 100_000);
    });
}

#[test]
fn clients_past_the_limit_wait_for_a_place() {
    on_network(|network| {
        network.server.kernel_echo(([127, 0, 0, 1], 9000));
        let _relay = relay(network, "8080 9000 --max-connections 2");
        let [first, second, mut third] = [(); 3].map(|()| network.client.connect(SERVER));
        third.write_all(b"x").unwrap();
        check_echo(&first, 1, 100_000);
        check_echo(&second, 2, 100_000);
        third
            .set_read_timeout(Some(Duration::from_millis(100)))
            .unwrap();
        assert_eq!(
            third.read(&mut [0]).unwrap_err().kind(),
            ErrorKind::WouldBlock
        );
        drop(first);
        third.set_read_timeout(Some(PATIENCE)).unwrap();
        third.read_exact(&mut [0]).unwrap();
    });
}

#[test]
fn an_idle_connection_is_reset() {
    on_network(|network| {
        network.server.kernel_echo(([127, 0, 0, 1], 9000));
        let _relay = relay(network, "8080 9000 --idle-timeout 1");
        assert_reset(&network.client.connect(SERVER));
    });
}

#[test]
fn a_backend_that_cannot_tell_clients_apart_is_warned_of() {
    on_network(|network| {
        for (arguments, warning) in [
            ("8081 9000", Some("every client as loopback")),
            ("8082 /run/backend", Some("every client as a local process")),
            ("8083 9000 --proxy-protocol v2", None),
        ] {
            let log = relay(network, arguments).log();
            assert!(log.contains(warning.unwrap_or_default()), "{log}");
            assert_eq!(log.contains("warn"), warning.is_some(), "{log}");
        }
    });
}

#[test]
fn on_sigterm_new_clients_are_refused_and_those_who_had_connected_finish() {
    on_network(|network| {
        network.server.kernel_echo(([127, 0, 0, 1], 9000));
        let relay = relay(network, "8080 9000 --max-connections 1");
        let [served, queued] = [(); 2].map(|()| network.client.connect(SERVER));
        // The echo follows the second handshake's last segment, so that one is complete.
        check_echo(&served, 1, 1000);
        relay.signal(Signal::TERM);
        relay.wait_for_log("2 connections");
        let late = network.client.run(|| TcpStream::connect(SERVER));
        assert_eq!(late.unwrap_err().kind(), ErrorKind::ConnectionRefused);

        for client in [served, queued] {
            check_echo(&client, 2, 100_000);
            assert!(relay.is_running());
            client.shutdown(Shutdown::Write).unwrap();
            assert_eq!((&client).read(&mut [0]).unwrap(), 0);
        }
        relay.finish();
    });
}

#[test]
fn the_drain_timeout_or_a_second_signal_resets_what_is_left() {
    on_network(|network| {
        let backend = TcpListener::bind("127.0.0.1:9000").unwrap();
        for (port, timeout, second_signal) in [(8081, 1, None), (8082, 600, Some(Signal::INT))] {
            let relay = relay(network, &format!("{port} 9000 --drain-timeout {timeout}"));
            let client = network.client.connect((SERVER_V4, port));
            let (mut server, _) = backend.accept().unwrap();
            (&client).write_all(b"x").unwrap();
            server.read_exact(&mut [0]).unwrap();
            relay.signal(Signal::TERM);
            relay.wait_for_log("stopping");
            if let Some(signal) = second_signal {
                relay.signal(signal);
            }
            assert_reset(&client);
            assert_reset(&server);
            relay.finish();
        }
    });
}

#[test]
fn the_drain_waits_for_a_slow_client_that_has_closed_its_half() {
    on_network(|network| {
        let backend = TcpListener::bind("127.0.0.1:9000").unwrap();
        let relay = relay(network, "8080 9000 --drain-timeout 1");
        let client = network.client.run(|| {
            let client = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            client.set_recv_buffer_size(1).unwrap();
            client.connect(&SERVER.into()).unwrap();
            client
        });
        client.shutdown(Shutdown::Write).unwrap();
        // More than the client takes, and less than the relay's send buffer does.
        send_pattern(backend.accept().unwrap().0, 1, 10_000);
        relay.signal(Signal::TERM);
        relay.wait_for_log("resetting the 1 connections");
    });
}

#[test]
fn mistakes_are_explained() {
    on_network(|network| {
        for (arguments, message) in [
            ("8080 192.0.2.2:80", "use a loopback address"),
            ("8080 8080", "connect to itself"),
            ("http 9000", "write it as 80"),
        ] {
            let relay = network.server.start(&mut relay_command(arguments));
            assert!(
                !relay.wait().success() && relay.log().contains(message),
                "{arguments}"
            );
        }
    });
}

const NGINX_CONF: &str = r#"
daemon off;
master_process off;
user root;
pid /run/nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path /run; fastcgi_temp_path /run; proxy_temp_path /run;
    scgi_temp_path /run; uwsgi_temp_path /run;
    server {
        listen 127.0.0.1:9000 proxy_protocol;
        listen unix:/run/nginx.sock proxy_protocol;
        return 200 "$proxy_protocol_addr $proxy_protocol_port $proxy_protocol_server_addr $proxy_protocol_server_port";
    }
}
"#;

#[test]
#[ignore = "needs nginx"]
fn nginx_learns_who_its_clients_are() {
    on_network(|network| {
        fs::write("/run/nginx.conf", NGINX_CONF).unwrap();
        let _nginx = network
            .server
            .start(&mut command("nginx -e stderr -c /run/nginx.conf"));
        eventually("nginx", || fs::exists("/run/nginx.pid").unwrap());
        for (port, backend) in [
            (81, "9000 --proxy-protocol v1"),
            (82, "/run/nginx.sock --proxy-protocol V2"),
        ] {
            let _relay = relay(network, &format!("{port} {backend}"));
            for server in [
                SocketAddr::from((SERVER_V4, port)),
                (SERVER_V6, port).into(),
            ] {
                let stream = network.client.connect(server);
                let client = stream.local_addr().unwrap();
                let expected = format!("{} {} {} {port}", client.ip(), client.port(), server.ip());
                assert_eq!(get(stream), expected);
            }
        }
    });
}
