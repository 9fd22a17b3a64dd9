//! What clients can do with the descriptors that they pass and are given.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use socket2::{SockRef, Socket};

use super::control::{HELLO, ask, ask_with_descriptors, connect};
use super::*;

/// Makes sockets whose last close takes an hour, because their peers never read.
struct Lingerers(TcpListener);

impl Lingerers {
    fn new() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").unwrap())
    }

    fn next(&self) -> OwnedFd {
        let mut stream = TcpStream::connect(self.0.local_addr().unwrap()).unwrap();
        stream.set_nonblocking(true).unwrap();
        while stream.write(&[0; 65_536]).is_ok() {}
        let hour = Duration::from_secs(3600);
        SockRef::from(&stream).set_linger(Some(hour)).unwrap();
        stream.into()
    }

    /// One that lies in a Unix socket's queue, where no option of it can be changed.
    fn wrapped(&self) -> OwnedFd {
        let (sender, wrapper) = UnixStream::pair().unwrap();
        pass(&sender, "x", vec![self.next()]);
        wrapper.into()
    }
}

/// Sends the only references to `descriptors`.
fn pass(socket: impl AsFd, request: &str, descriptors: Vec<OwnedFd>) {
    let numbers = Vec::from_iter(descriptors.iter().map(AsRawFd::as_raw_fd));
    let parts = [std::io::IoSlice::new(request.as_bytes())];
    let rights = [ControlMessage::ScmRights(&numbers)];
    sendmsg::<()>(
        socket.as_fd().as_raw_fd(),
        &parts,
        &rights,
        MsgFlags::empty(),
        None,
    )
    .unwrap();
}

fn copies(original: BorrowedFd<'_>, count: usize) -> Vec<OwnedFd> {
    (0..count)
        .map(|_| original.try_clone_to_owned().unwrap())
        .collect()
}

/// Lets `offend` send while the daemon is stopped, so that the daemon has the last references.
fn check_nobody_waits(offend: impl Fn(&Lingerers) -> Vec<Socket>) {
    let (net, lingerers) = (Network::tap().start(), Lingerers::new());
    let mut bystander = Raw::attach();
    let baseline = net.daemon().open_descriptors();
    net.daemon().pause();
    let offenders = offend(&lingerers);
    net.daemon().resume();
    let mut latecomer = Raw::attach();
    latecomer.claim(Rule::port(UDP, None, 53)).unwrap();
    drop((offenders, latecomer));
    eventually("every descriptor to be closed", || {
        bystander.control.release(&[]).unwrap();
        net.daemon().open_descriptors() <= baseline
    });
    // So that the daemon's going does not depend on ours.
    drop(net);
}

#[test]
fn descriptors_that_linger_hold_up_nobody() {
    isolated(|| {
        check_nobody_waits(|lingerers| {
            let sockets = [(); 4].map(|()| connect());
            pass(
                &sockets[0],
                HELLO,
                vec![lingerers.next(), lingerers.wrapped()],
            );
            // Beyond what a request may have.
            let mut too_many = copies(sockets[0].as_fd(), 200);
            too_many.push(lingerers.wrapped());
            pass(&sockets[1], HELLO, too_many);
            // Behind an empty message, at which the daemon hangs up.
            sockets[2].send(b"").unwrap();
            pass(&sockets[2], HELLO, vec![lingerers.next()]);
            // With the empty message itself.
            pass(&sockets[3], "", vec![lingerers.wrapped()]);
            sockets.into()
        });
    });
}

#[test]
fn descriptors_in_connections_that_are_refused_hold_up_nobody() {
    isolated(|| {
        let net = with_config("[[quota]]\nchannels = 1\n").start();
        let (mut bystander, lingerers) = (Raw::attach(), Lingerers::new());
        let quota = [(); 16].map(|()| connect());
        for socket in &quota {
            assert_eq!(ask(socket, HELLO)["type"], "welcome");
        }
        net.daemon().pause();
        let refused = [(); 3].map(|()| connect());
        for socket in &refused {
            pass(socket, HELLO, vec![lingerers.next()]);
        }
        net.daemon().resume();
        for socket in &refused {
            eventually("the hang-up", || socket.send(HELLO.as_bytes()).is_err());
        }
        bystander.claim(Rule::port(UDP, None, 53)).unwrap();
    });
}

#[test]
fn descriptors_for_which_the_daemon_has_no_room_hold_up_nobody() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};
    isolated(|| {
        let (net, lingerers) = (Network::tap().start(), Lingerers::new());
        let (mut bystander, socket) = (Raw::attach(), connect());
        ask(&socket, HELLO);
        let limit = Some(net.daemon().open_descriptors() as u64 + 20);
        let limits = Rlimit {
            current: limit,
            maximum: limit,
        };
        let daemon = Pid::from_raw(net.daemon().pid().cast_signed());
        prlimit(daemon, Resource::Nofile, limits).unwrap();
        net.daemon().pause();
        let mut descriptors = copies(lingerers.0.as_fd(), 100);
        descriptors.push(lingerers.next());
        pass(&socket, HELLO, descriptors);
        net.daemon().resume();
        assert_eq!(ask(&socket, HELLO)["code"], "invalid");
        assert_eq!(ask(&socket, HELLO)["type"], "welcome");
        bystander.control.release(&[]).unwrap();
    });
}

#[test]
fn descriptors_that_linger_do_not_delay_the_daemons_end() {
    isolated(|| {
        let (mut net, lingerers) = (Network::tap().start(), Lingerers::new());
        net.daemon().pause();
        pass(connect(), HELLO, vec![lingerers.wrapped()]);
        net.daemon().signal(Signal::TERM);
        net.daemon().resume();
        assert!(net.stop_daemon().success());
    });
}

#[test]
fn a_client_that_knows_no_seals_cannot_punch_holes_in_a_channel_that_is_served() {
    isolated(|| {
        let _net = Network::tap().args("--workers 4").start();
        let socket = connect();
        ask(&socket, HELLO);
        let (reply, descriptors) =
            ask_with_descriptors(&socket, r#"{"type":"attach","pages":256}"#);
        assert_eq!((&reply["type"], descriptors.len()), (&"attached".into(), 3));
        let memory = Mapping::new(&descriptors[0]);
        // One page on the fill ring.
        memory.write(0, &1_u64.to_ne_bytes());
        let claim = r#"{"type":"claim","rules":[{"protocol":17,"port":53}]}"#;
        assert_eq!(ask(&socket, claim)["type"], "done");

        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        assert_eq!(
            rustix::fs::fallocate(&descriptors[0], hole, 0, 4096),
            Err(Errno::PERM)
        );
        assert_eq!(memory.remove_pages(), Err(Errno::PERM));
        assert_eq!(rustix::fs::ftruncate(&descriptors[0], 0), Err(Errno::PERM));
    });
}

#[test]
fn a_client_that_prevents_the_seal_is_not_served() {
    isolated(|| {
        let net = Network::tap().start();
        let socket = connect();
        ask(&socket, HELLO);
        let (_, descriptors) = ask_with_descriptors(&socket, r#"{"type":"attach","pages":256}"#);
        rustix::fs::fcntl_add_seals(&descriptors[0], rustix::fs::SealFlags::SEAL).unwrap();
        Mapping::new(&descriptors[0]).write(0, &1_u64.to_ne_bytes());
        net.daemon().wait_for_log("cannot be sealed");
        eventually("the hang-up", || socket.send(HELLO.as_bytes()).is_err());
    });
}

/// The daemon never reads or writes the doorbell that it shares with a service.
#[test]
fn a_doorbell_that_is_made_blocking_and_full_stalls_no_worker() {
    isolated(|| {
        let net = Network::tap().start();
        let (socket, mut bystander) = (connect(), Raw::on_udp(54));
        ask(&socket, HELLO);
        let (_, descriptors) = ask_with_descriptors(&socket, r#"{"type":"attach","pages":256}"#);
        rustix::io::write(&descriptors[2], &(u64::MAX - 1).to_ne_bytes()).unwrap();
        for doorbell in &descriptors[1..] {
            rustix::io::ioctl_fionbio(doorbell, false).unwrap();
        }
        // Pages on the fill ring, and the stack asleep.
        let memory = Mapping::new(&descriptors[0]);
        memory.write(0, &8_u64.to_ne_bytes());
        memory.write(1152, &1_u64.to_ne_bytes());
        let _port = ask_with_descriptors(
            &socket,
            r#"{"type":"claim","rules":[{"protocol":17,"port":53}]}"#,
        );
        let client = client_udp(&net, 9);
        client.send_to(b"wake up", (SERVER_V4, 53)).unwrap();
        client.send_to(b"still here", (SERVER_V4, 54)).unwrap();
        assert!(bystander.receive().ends_with(b"still here"));
    });
}
