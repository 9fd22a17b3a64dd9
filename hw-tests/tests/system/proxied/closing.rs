//! Half-close, linger, resets, and finding out that a peer has gone.

use socket2::TcpKeepalive;

use super::*;

/// Both orders of the ends of each way's connection.
fn each_pair(site: &Site, check: impl Fn(TcpStream, TcpStream)) {
    for way in site.ways() {
        let [caller, callee] = way.pair();
        check(caller, callee);
        let [caller, callee] = way.pair();
        check(callee, caller);
    }
}

#[test]
fn a_half_closed_connection_carries_on() {
    as_on_linux(|site| {
        each_pair(site, |first, second| {
            first.shutdown(Shutdown::Write).unwrap();
            assert_eq!(next_read(&second), Ok(0));
            transfer(&second, &first, 500_000);
            drop(second);
            assert_eq!(next_read(&first), Ok(0));
        });
    });
}

#[test]
fn an_abort_gives_the_data_and_then_a_reset() {
    as_on_linux(|site| {
        each_pair(site, |aborter, reader| {
            send_pattern(&aborter, 1, 1000);
            (SockRef::from(&aborter).set_linger(Some(Duration::ZERO))).unwrap();
            drop(aborter);
            expect_pattern(&reader, 1, 1000);
            assert_eq!(next_read(&reader), Err(ErrorKind::ConnectionReset));
        });
    });
}

#[test]
fn closing_with_unread_data_resets() {
    as_on_linux(|site| {
        each_pair(site, |closer, writer| {
            send_pattern(&writer, 1, 1000);
            closer.peek(&mut [0]).unwrap();
            drop(closer);
            assert_eq!(next_read(&writer), Err(ErrorKind::ConnectionReset));
        });
    });
}

#[test]
fn writing_to_a_closed_socket_breaks_the_pipe() {
    as_on_linux(|site| {
        each_pair(site, |closer, mut writer| {
            drop(closer);
            assert_eq!(next_read(&writer), Ok(0));
            let error = eventually_some("an error", || writer.write(b"anyone?").err());
            assert_eq!(error.kind(), ErrorKind::BrokenPipe);
        });
    });
}

#[test]
fn a_lingering_close_waits_until_the_peer_has_everything() {
    as_on_linux(|site| {
        site.client.sysctl("net.ipv4.tcp_rmem", "4096 8192 8192");
        let [ours, theirs] = site.pair();
        SockRef::from(&ours).set_send_buffer_size(200_000).unwrap();
        SockRef::from(&ours)
            .set_linger(Some(10 * PATIENCE))
            .unwrap();
        send_pattern(&ours, 1, 60_000);
        let closing = thread::spawn(|| drop(ours));
        thread::sleep(Duration::from_millis(500));
        assert!(!closing.is_finished());
        expect_pattern(&theirs, 1, 60_000);
        eventually("close to return", || closing.is_finished());
    });
}

fn silence(host: &Host) {
    set_rules(host, &filter("input", "meta l4proto tcp drop"));
}

#[test]
#[ignore = "needs nftables"]
fn keepalive_fails_when_the_peer_is_gone_and_not_before() {
    as_on_linux(|site| {
        let [ours, theirs] = site.pair();
        let second = Duration::from_secs(1);
        let keepalive = TcpKeepalive::new().with_time(second).with_interval(second);
        (SockRef::from(&ours).set_tcp_keepalive(&keepalive.with_retries(2))).unwrap();
        thread::sleep(4 * second);
        transfer(&theirs, &ours, 1);
        silence(&site.client);
        assert_eq!(next_read(&ours), Err(ErrorKind::TimedOut));
    });
}

#[test]
#[ignore = "needs nftables"]
fn the_user_timeout_fails_a_writer_whose_peer_is_gone() {
    as_on_linux(|site| {
        let [mut ours, _theirs] = site.pair();
        (SockRef::from(&ours).set_tcp_user_timeout(Some(Duration::from_secs(1)))).unwrap();
        silence(&site.client);
        let error = eventually_some("an error", || ours.write(b"anyone?").err());
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    });
}
