//! The daemon's use of the card, from a Linux client to a service and back.

mod in_place;
mod recovery;
mod traffic;

use std::io::Read;
use std::net::TcpStream;

use usnet_hw_tests::*;
use usnet_sockets::TcpListener;

/// A service that sends a pattern without end, and the Linux client that checks it.
struct Download {
    service: Process,
    stream: TcpStream,
    pattern: Pattern,
}

impl Download {
    fn start(net: &Network, port: u16) -> Self {
        let service = net.server.spawn_with(port, |port: u16| {
            let listener = TcpListener::bind((SERVER_V4, port)).unwrap();
            ready();
            send_pattern(listener.accept().unwrap().0, port.into(), u64::MAX);
        });
        Self {
            service,
            stream: net.client.connect((SERVER_V4, port)),
            pattern: Pattern::new(port.into()),
        }
    }

    /// Reads and checks the pattern until `is_enough`.
    #[track_caller]
    fn read_until(&mut self, what: &str, mut is_enough: impl FnMut() -> bool) {
        let mut bytes = vec![0; 1 << 20];
        eventually(what, || {
            self.stream.read_exact(&mut bytes).unwrap();
            self.pattern.check(&bytes);
            is_enough()
        });
    }

    /// Reads until the card has sent another megabyte straight from some service's pages.
    #[track_caller]
    fn read_in_place(&mut self, net: &Network) {
        let goal = net.evidence().read_only_bytes + (1 << 20);
        self.read_until("payloads to be sent in place", || {
            net.evidence().read_only_bytes > goal
        });
    }

    /// Takes what has arrived, which opens the window and makes the service send.
    fn read_what_has_arrived(&mut self) {
        let mut bytes = vec![0; 1 << 20];
        self.stream.set_nonblocking(true).unwrap();
        while let Ok(len @ 1..) = self.stream.read(&mut bytes) {
            self.pattern.check(&bytes[..len]);
        }
        self.stream.set_nonblocking(false).unwrap();
    }
}

/// The daemon of a rigged network fails unless it leaves the card in order.
#[track_caller]
fn stop_cleanly(mut net: Network) {
    assert!(net.stop_daemon().success());
}
