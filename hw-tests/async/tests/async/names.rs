//! Name resolution, against servers in the test's own network.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::{fs, io, thread};

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::rdata::CNAME;
use hickory_proto::rr::{Name, RData, Record, RecordType};
use rustix::mount::{MountFlags, mount};
use usnet_hw_tests::*;
use usnet_sockets::userspace::ToSocketAddrs;

use crate::on_network;

const RIGHT: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 80);
const WRONG: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 66);

/// Gives the test an `/etc` of its own.
fn configure(resolv_conf: &str) {
    mount("tmpfs", "/etc", "tmpfs", MountFlags::empty(), None).unwrap();
    fs::write("/etc/resolv.conf", resolv_conf).unwrap();
    fs::write("/etc/hosts", "192.0.2.99 listed.test\n").unwrap();
}

fn resolve(name: &str) -> io::Result<Vec<IpAddr>> {
    Ok((name, 0)
        .to_socket_addrs()?
        .map(|address| address.ip())
        .collect())
}

fn name(text: &str) -> Name {
    Name::from_ascii(text).unwrap()
}

/// The answer to `query` that gives these IPv4 addresses.
fn answer(query: &Message, addresses: impl IntoIterator<Item = Ipv4Addr>) -> Message {
    let (mut response, question) = (query.clone().into_response(), &query.queries[0]);
    if question.query_type == RecordType::A {
        let record =
            |ip: Ipv4Addr| Record::from_rdata(question.name.clone(), 60, RData::A(ip.into()));
        response.add_answers(addresses.into_iter().map(record));
    }
    response
}

/// Starts a server that sends the datagrams which `respond` gives for each query.
fn serve(host: &Host, ip: impl Into<IpAddr>, respond: fn(&Message) -> Vec<Vec<u8>>) {
    let address = SocketAddr::new(ip.into(), 53);
    let socket = host.run(|| UdpSocket::bind(address).unwrap());
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((len, client)) = socket.recv_from(&mut query) {
            for datagram in respond(&Message::from_vec(&query[..len]).unwrap()) {
                socket.send_to(&datagram, client).unwrap();
            }
        }
    });
}

fn honest(query: &Message) -> Vec<Vec<u8>> {
    vec![answer(query, [RIGHT]).to_vec().unwrap()]
}

#[test]
fn the_hosts_file_comes_first_and_no_answer_reaches_the_kernel() {
    on_network(|network| {
        serve(&network.client, CLIENT_V4, honest);
        configure(&format!("nameserver {CLIENT_V4}\r\n"));
        let received = || {
            fs::read_to_string("/proc/self/net/snmp").map(|counters| {
                Vec::from_iter(
                    counters
                        .lines()
                        .filter(|line| line.starts_with("Udp:"))
                        .map(String::from),
                )
            })
        };
        let before = received().unwrap();
        assert_eq!(
            resolve("LISTED.test").unwrap(),
            [Ipv4Addr::new(192, 0, 2, 99)]
        );
        assert_eq!(resolve("localhost").unwrap()[0], Ipv4Addr::LOCALHOST);
        assert_eq!(resolve("other.test").unwrap(), [RIGHT]);
        assert_eq!(received().unwrap(), before);

        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        let found = runtime.block_on(usnet_sockets::tokio::lookup_host("other.test:80"));
        assert_eq!(Vec::from_iter(found.unwrap()), [(RIGHT, 80).into()]);
    });
}

#[test]
fn a_resolver_on_loopback_needs_no_daemon() {
    isolated(|| {
        serve(&Host::here(), [127, 0, 0, 53], honest);
        serve(&Host::here(), Ipv6Addr::LOCALHOST, honest);
        for server in ["127.0.0.53", "::1"] {
            configure(&format!(
                "nameserver {server}\noptions edns0 trust-ad\nsearch .\n"
            ));
            assert_eq!(resolve("web.test").unwrap(), [RIGHT]);
        }
    });
}

#[test]
fn only_the_answer_to_the_question_counts() {
    on_network(|network| {
        serve(&network.client, CLIENT_V6, |query| {
            let mut wrong_id = answer(query, [WRONG]);
            wrong_id.metadata.id ^= 1;
            let mut wrong_question = answer(query, [WRONG]);
            wrong_question.queries[0].name = name("other.test.");
            let mut right = answer(query, []);
            right.add_answers(
                [
                    (name("other.test."), RData::A(WRONG.into())),
                    (name("real.test."), RData::A(RIGHT.into())),
                    (name("WEB.test."), RData::CNAME(CNAME(name("real.test.")))),
                    (name("loop.test."), RData::CNAME(CNAME(name("loop.test.")))),
                ]
                .map(|(name, data)| Record::from_rdata(name, 60, data)),
            );
            let messages = [&wrong_id, &wrong_question, query, &right];
            let mut datagrams = Vec::from(messages.map(|message| message.to_vec().unwrap()));
            let cut_short = datagrams[3][..datagrams[3].len() - 1].to_vec();
            datagrams.splice(..0, [Vec::new(), vec![0xff; 100], cut_short]);
            datagrams
        });
        configure(&format!("nameserver {CLIENT_V6}\n"));
        assert_eq!(resolve("web.test").unwrap(), [RIGHT]);
        assert_eq!(
            resolve("loop.test").unwrap_err().kind(),
            ErrorKind::NotFound
        );
    });
}

#[test]
fn servers_that_fail_are_passed_over_and_named() {
    on_network(|network| {
        network
            .client
            .configure(CABLE, &["192.0.2.3/24", "192.0.2.4/24", "192.0.2.5/24"]);
        serve(&network.client, CLIENT_V4, honest);
        serve(&network.client, [192, 0, 2, 3], |_| Vec::new());
        serve(&network.client, [192, 0, 2, 4], |query| {
            let mut response = answer(query, []);
            response.metadata.response_code = ResponseCode::ServFail;
            vec![response.to_vec().unwrap()]
        });
        let only = |hosts: &[u8]| {
            let lines = hosts
                .iter()
                .map(|host| format!("nameserver 192.0.2.{host}\n"));
            configure(&(String::from_iter(lines) + "options timeout:1 attempts:1\n"));
        };
        only(&[3]);
        let error = resolve("web.test").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert!(error.to_string().contains("192.0.2.3:53"), "{error}");
        only(&[4]);
        assert!(
            resolve("web.test")
                .unwrap_err()
                .to_string()
                .contains("Server Failure")
        );
        only(&[5, 4, 2]);
        assert_eq!(resolve("web.test").unwrap(), [RIGHT]);
    });
}

#[test]
fn a_long_answer_comes_over_tcp() {
    on_network(|network| {
        serve(&network.client, CLIENT_V4, |query| {
            vec![answer(query, []).truncate().to_vec().unwrap()]
        });
        let many = || (0..200).map(|host| Ipv4Addr::new(192, 0, 2, host));
        let listener = network
            .client
            .run(|| TcpListener::bind((CLIENT_V4, 53)).unwrap());
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut len = [0; 2];
                stream.read_exact(&mut len).unwrap();
                let mut query = vec![0; u16::from_be_bytes(len).into()];
                stream.read_exact(&mut query).unwrap();
                let response = answer(&Message::from_vec(&query).unwrap(), many());
                let response = response.to_vec().unwrap();
                stream
                    .write_all(&u16::try_from(response.len()).unwrap().to_be_bytes())
                    .unwrap();
                stream.write_all(&response).unwrap();
            }
        });
        configure(&format!("nameserver {CLIENT_V4}\n"));
        assert_eq!(resolve("web.test").unwrap(), Vec::from_iter(many()));
    });
}

#[test]
#[ignore = "needs dnsmasq"]
fn dnsmasq_answers() {
    on_network(|network| {
        let server = network.client.start(&mut command(&format!(
            "dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/test/ \
             --host-record=web.site.test,{CLIENT_V4},{CLIENT_V6} --cname=www.site.test,web.site.test"
        )));
        server.wait_for_log("started");
        configure(&format!(
            "nameserver {CLIENT_V4}\nsearch refused.example none.test site.test\n"
        ));
        assert_eq!(
            resolve("www").unwrap(),
            [IpAddr::from(CLIENT_V4), CLIENT_V6.into()]
        );
        assert_eq!(
            resolve("no.site.test.").unwrap_err().kind(),
            ErrorKind::NotFound
        );

        let port = network.client.kernel_echo((CLIENT_V4, 0)).port();
        check_echo(
            &usnet_sockets::TcpStream::connect(("web", port)).unwrap(),
            1,
            1000,
        );
    });
}
