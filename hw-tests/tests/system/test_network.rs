//! The test network itself: other tests prove nothing if it hides failures.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;
use std::{io, thread};

use usnet_hw_tests::*;

#[test]
#[should_panic = "the test failed"]
fn a_panic_fails_the_test() {
    isolated(|| panic!("on purpose"));
}

#[test]
#[should_panic = "did not finish"]
fn a_hang_fails_the_test() {
    isolated_for(Duration::from_millis(200), || {
        loop {
            thread::park();
        }
    });
}

#[test]
#[should_panic = "within `isolated`"]
fn the_machines_own_network_is_out_of_reach() {
    Host::here();
}

#[test]
#[should_panic = "byte 70001 of the stream is wrong"]
fn a_wrong_byte_is_found() {
    let mut bytes = Vec::new();
    send_pattern(&mut bytes, 1, 100_000);
    bytes[70_001] ^= 1;
    let mut pattern = Pattern::new(1);
    bytes.chunks(1001).for_each(|chunk| pattern.check(chunk));
}

#[test]
fn hosts_run_services_and_carry_frames() {
    isolated(|| {
        let (near, far) = (Host::here(), Host::new("far"));
        near.join("near", &far, "far");
        near.configure("near", &["192.0.2.2/24"]);
        far.configure("far", &["192.0.2.1/24"]);
        let service = far.spawn_with(SocketAddr::from((SERVER_V4, 7)), |address| {
            let listener = TcpListener::bind(address).unwrap();
            ready();
            let (stream, _) = listener.accept().unwrap();
            tell(&io::copy(&mut &stream, &mut &stream).unwrap());
        });
        service.pause();
        let stream = near.connect((SERVER_V4, 7));
        service.resume();
        check_echo(&stream, 1, 1 << 20);
        assert!(service.cpu_time() > Duration::ZERO);
        drop(stream);
        assert_eq!(service.hear::<u64>(), 1 << 20);
        service.finish();
        assert!(far.counters("far").rx_bytes > 1 << 20);

        let (request, arrivals) = (packet::arp_request(SERVER_V4), far.wire("far"));
        near.wire("near").send(&request);
        arrivals.expect("the request", |frame| frame == request);
    });
}

#[test]
#[ignore = "needs root"]
fn a_service_runs_as_another_user() {
    isolated(|| {
        let service = Host::here().as_user(1234, 1234).spawn(|| {
            ready();
            tell(&rustix::process::getuid().as_raw());
        });
        assert_eq!(service.hear::<u32>(), 1234);
    });
}
