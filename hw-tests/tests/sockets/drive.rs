//! A program with non-blocking sockets and no background thread, which waits in `Stack::drive`.

use std::io::{ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use usnet_hw_tests::*;
use usnet_sockets::Stack;

use crate::failure;

/// With no daemon, no stray frame can end a wait.
fn quiet_stack() -> Stack {
    let builder = Stack::builder().background_thread(false);
    builder.kernel_fallback(true).build().unwrap()
}

/// Uses up whatever has happened so far.
fn settle(stack: &Stack) {
    for _ in 0..4 {
        stack.drive(Some(Duration::from_millis(5)));
    }
}

#[track_caller]
fn assert_woken(stack: &Stack) {
    let start = Instant::now();
    stack.drive(Some(PATIENCE));
    assert!(
        start.elapsed() < PATIENCE,
        "only the timeout ended the wait"
    );
}

#[test]
fn what_another_call_has_received_ends_the_wait() {
    isolated(|| {
        let stack = quiet_stack();
        let ours = stack.udp_bind("127.0.0.1:0").unwrap();
        settle(&stack);
        ours.send_to(b"x", ours.local_addr().unwrap()).unwrap();
        ours.peek_from(&mut [0]).unwrap();
        assert_woken(&stack);
    });
}

#[test]
fn data_from_a_local_client_ends_the_wait() {
    isolated(|| {
        let stack = quiet_stack();
        let listener = stack.tcp_listen("127.0.0.1:0").unwrap();
        let mut theirs = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut ours, _) = listener.accept().unwrap();
        ours.set_nonblocking(true).unwrap();
        assert_eq!(failure(ours.read(&mut [0])), ErrorKind::WouldBlock);
        settle(&stack);
        theirs.write_all(b"x").unwrap();
        assert_woken(&stack);
        assert_eq!(ours.read(&mut [0]).unwrap(), 1);
    });
}
