//! The examples on tonic, tokio-postgres and quinn, each against a peer on Linux's sockets.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::chown;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::{CertificateDer, pem::PemObject};
use usnet_hw_tests::*;

use crate::on_network;
use crate::web::make_certificate;

/// The client, on which an example uses the kernel's sockets because it finds no daemon.
fn linux(network: &Network) -> Host {
    let host = network.client.with_env("USNET_SOCKET", "/run/none");
    host.with_env("USNET_FALLBACK", "kernel")
}

#[track_caller]
fn output(host: &Host, command: &mut Command) -> String {
    let output = host.output(command);
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn serve(host: &Host, line: &str) -> Process {
    let server = host.start(&mut command(line));
    server.wait_for_log("listening");
    server
}

#[test]
fn tonic_serves_and_calls() {
    on_network(|network| {
        let (ours, theirs, usnet0) = (&network.server, &linux(network), network.usnet0());
        for (server, client, to, from) in [
            (ours, theirs, SERVER_V4, CLIENT_V4),
            (theirs, ours, CLIENT_V4, SERVER_V4),
        ] {
            let server = serve(server, "example-tonic_health serve 0.0.0.0:50051");
            let check = &mut command(&format!("example-tonic_health check http://{to}:50051"));
            assert_eq!(output(client, check), "SERVING\n");
            server.wait_for_log(&format!("a request from {from}"));
        }
        packet::assert_only_link_upkeep(&usnet0.drain());
    });
}

/// Debian keeps the server's programs off the path, in a directory for each version.
fn postgres_program(name: &str) -> Command {
    let versions = fs::read_dir("/usr/lib/postgresql").expect("install postgresql");
    let mut programs = versions.map(|version| version.unwrap().path().join("bin").join(name));
    let program: PathBuf = programs.find(|program| program.exists()).expect(name);
    let mut command = Command::new(program);
    command.current_dir("/run/cluster");
    command
}

/// A server that is stopped in order, because its System V memory would outlive a kill.
struct Postgres(Process);

impl Postgres {
    fn start(host: &Host) -> Self {
        const NOBODY: u32 = 65_534;
        fs::create_dir("/run/cluster").unwrap();
        chown("/run/cluster", Some(NOBODY), Some(NOBODY)).unwrap();
        fs::write("/run/password", "secret").unwrap();
        let host = host.as_user(NOBODY, NOBODY);
        let flags =
            "-D data -U postgres -A scram-sha-256 --pwfile /run/password --no-sync --no-locale";
        output(&host, postgres_program("initdb").args(flags.split(' ')));
        fs::write(
            "/run/cluster/data/pg_hba.conf",
            "host all all all scram-sha-256",
        )
        .unwrap();

        let flags = "-D data -h * -k /run/cluster -c dynamic_shared_memory_type=mmap";
        let server = Self(host.start(postgres_program("postgres").args(flags.split(' '))));
        server.0.wait_for_log("ready to accept connections");
        server
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if self.0.is_running() {
            self.0.signal(Signal::INT);
            self.0.wait();
        }
    }
}

#[test]
#[ignore = "needs root and PostgreSQL"]
fn tokio_postgres_queries_postgresql() {
    on_network(|network| {
        let _server = Postgres::start(&network.client);
        let usnet0 = network.usnet0();
        let ours = network.server.with_env("PGPASSWORD", "secret");
        let query = |server: IpAddr, text| {
            let server = SocketAddr::new(server, 5432);
            let mut command = command(&format!("example-postgres_query {server} postgres"));
            output(&ours, command.arg(text))
        };
        let client_address = "SELECT host(inet_client_addr())";
        assert_eq!(
            query(CLIENT_V4.into(), client_address),
            format!("{SERVER_V4}\n")
        );
        assert_eq!(
            query(CLIENT_V6.into(), client_address),
            format!("{SERVER_V6}\n")
        );
        let rows = query(
            CLIENT_V4.into(),
            "SELECT n, n % 7 FROM generate_series(1, 50000) n",
        );
        let expected: String = (1..=50_000).map(|n| format!("{n}\t{}\n", n % 7)).collect();
        assert!(rows == expected);
        packet::assert_only_link_upkeep(&usnet0.drain());
    });
}

const QUINN_SERVER: &str = "example-quinn_echo serve [::]:4433 /run/certificate.pem /run/key.pem";

/// Echoes a pattern through quinn's own socket.
async fn echo_over_quic(server: SocketAddr) {
    let mut roots = RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_file("/run/certificate.pem").unwrap())
        .unwrap();
    let config = quinn::ClientConfig::with_root_certificates(Arc::new(roots)).unwrap();
    let endpoint = quinn::Endpoint::client("[::]:0".parse().unwrap()).unwrap();
    let connecting = endpoint.connect_with(config, server, "server.test");
    let connection = connecting.unwrap().await.unwrap();

    let (mut output, mut input) = connection.open_bi().await.unwrap();
    let mut sent = Vec::new();
    send_pattern(&mut sent, 1, 500_000);
    let send = async {
        output.write_all(&sent).await.unwrap();
        output.finish().unwrap();
    };
    let ((), received) = tokio::join!(send, input.read_to_end(sent.len()));
    assert!(received.unwrap() == sent);
    connection.close(0u8.into(), b"");
    endpoint.wait_idle().await;
}

#[test]
#[ignore = "needs openssl"]
fn quinn_serves_linux_with_ecn_and_finds_the_mtu() {
    on_network(|network| {
        make_certificate();
        let server = serve(&network.server, QUINN_SERVER);
        let cable = network.cable();
        for (host, address) in [
            (&network.client, IpAddr::from(SERVER_V4)),
            (&network.client, SERVER_V6.into()),
            // Not the address that the kernel would answer from by itself.
            (&network.server, [127, 0, 0, 2].into()),
        ] {
            host.run(|| {
                let runtime = tokio::runtime::Builder::new_current_thread()
                    .enable_all()
                    .build();
                runtime
                    .unwrap()
                    .block_on(echo_over_quic((address, 4433).into()));
            });
        }
        // That is as far as quinn probes.
        server.wait_for_log("the path's MTU was 1452");

        // quinn stops marking if its peer does not report the marks, as it does not if they are lost.
        let is_udp_v4 = |frame: &Vec<u8>| frame[12..14] == [8, 0] && frame[23] == 17;
        let frames: Vec<_> = cable.drain().into_iter().filter(is_udp_v4).collect();
        let (ect0, dont_fragment) = (0b10, 0x40);
        let last_data = frames.iter().rfind(|frame| frame.len() > 1000).unwrap();
        assert_eq!((last_data[15], last_data[20]), (ect0, dont_fragment));
    });
}

#[test]
#[ignore = "needs openssl"]
fn quinn_calls_linux() {
    on_network(|network| {
        make_certificate();
        let _server = serve(&linux(network), QUINN_SERVER);
        for server in [
            SocketAddr::from((CLIENT_V4, 4433)),
            (CLIENT_V6, 4433).into(),
        ] {
            let line =
                format!("example-quinn_echo send {server} server.test /run/certificate.pem hello");
            assert_eq!(output(&network.server, &mut command(&line)), "hello\n");
        }
    });
}
