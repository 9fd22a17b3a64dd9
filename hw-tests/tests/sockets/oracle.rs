//! Puts the same calls to `std::net` and to us, each against a Linux peer, and compares the results.

use std::fmt::Debug;
use std::io;

use usnet_hw_tests::*;

/// What a run of calls gave: each one's text, and its value or the kind of its error.
#[derive(Default)]
pub(crate) struct Log(pub(crate) Vec<String>);

impl Log {
    pub(crate) fn add<T: Debug>(&mut self, call: impl Debug, result: io::Result<T>) {
        let result = result.map_err(|error| error.kind());
        self.0.push(format!("{call:?} -> {result:?}"));
    }

    /// Describes the first difference from `linux`, with what led to it.
    pub(crate) fn difference(&self, linux: &Self) -> Option<String> {
        let len = self.0.len().max(linux.0.len());
        let at = (0..len).find(|&at| self.0.get(at) != linux.0.get(at))?;
        let before = linux.0[at.saturating_sub(12)..at].join("\n  ");
        let (expected, found) = (linux.0.get(at), self.0.get(at));
        Some(format!(
            "after\n  {before}\nLinux: {expected:?}\nours:  {found:?}"
        ))
    }
}

/// Two Linux hosts with the addresses of the server and the client of a [`Network`].
pub(crate) fn linux_pair() -> (Host, Host) {
    let (server, client) = (Host::new("linux"), Host::new("peer"));
    server.join("near", &client, CABLE);
    server.configure("near", &["192.0.2.1/24", "2001:db8::1/64"]);
    client.configure(CABLE, &["192.0.2.2/24", "2001:db8::2/64"]);
    (server, client)
}

/// Makes a test of a body that is compiled twice, with `TcpStream` and its kin being std's and ours.
macro_rules! differential {
    ($name:ident, |$log:ident, $peer:ident| $body:block) => {
        #[test]
        fn $name() {
            use $crate::oracle::{Log, linux_pair};
            fn on_linux($log: &mut Log, $peer: &Host) {
                #[allow(unused_imports)]
                use std::net::{TcpListener, TcpStream, UdpSocket};
                $body
            }
            fn on_usnet($log: &mut Log, $peer: &Host) {
                #[allow(unused_imports)]
                use usnet_sockets::userspace::{TcpListener, TcpStream, UdpSocket};
                $body
            }
            isolated(|| {
                let (net, (server, peer)) = (Network::tap().start(), linux_pair());
                let (mut linux, mut ours) = (Log::default(), Log::default());
                std::thread::scope(|scope| {
                    scope.spawn(|| server.run(|| on_linux(&mut linux, &peer)));
                    on_usnet(&mut ours, &net.client);
                });
                assert!(!linux.0.is_empty());
                if let Some(difference) = ours.difference(&linux) {
                    panic!("{difference}");
                }
            });
        }
    };
}

/// Logs each call under its own text.
macro_rules! calls {
    ($log:ident: $($call:expr;)*) => {
        $($log.add(format_args!("{}", stringify!($call)), $call);)*
    };
}

pub(crate) use {calls, differential};
