//! The two ends of a stream, and what lies between them.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use usnet_hw_tests::{CLIENT_V4, Host, Network, Process, SERVER_V4};

use crate::meter::{Effort, Work};

/// The listener's port, which is outside the range of source ports.
pub(crate) const PORT: u16 = 8080;

/// Where a listener and a connector run.
pub(crate) struct Site {
    pub(crate) listener: Host,
    pub(crate) connector: Host,
    /// The listener's address.
    pub(crate) address: IpAddr,
    pub(crate) network: Option<Network>,
}

/// What both ends of a benchmark are told.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) address: SocketAddr,
    pub(crate) connections: usize,
    pub(crate) effort: Effort,
}

impl Site {
    /// Two Linux hosts joined by a veth pair, with its offloads on.
    pub(crate) fn veth() -> Self {
        let (listener, connector) = (Host::here(), Host::new("client"));
        listener.join("server", &connector, "client");
        listener.configure("server", &[&format!("{SERVER_V4}/24")]);
        connector.configure("client", &[&format!("{CLIENT_V4}/24")]);
        Self {
            listener,
            connector,
            address: SERVER_V4.into(),
            network: None,
        }
    }

    /// The same, with Linux computing checksums and sending no frame above the MTU.
    pub(crate) fn veth_without_offloads() -> Self {
        let site = Self::veth();
        for (host, interface) in [(&site.listener, "server"), (&site.connector, "client")] {
            host.run(|| usnet_tapdev::disable_offloads(interface))
                .unwrap();
        }
        site
    }

    /// Two services with addresses of their own, on one daemon.
    pub(crate) fn switch() -> Self {
        Self::switch_with_workers(1)
    }

    /// The same, with the services spread over `count` workers.
    pub(crate) fn switch_with_workers(count: usize) -> Self {
        let network = Network::tap().args(&format!("--workers {count}")).start();
        let own = |address| {
            network
                .server
                .with_env("USNET_ADDRESS", &format!("{address}/24"))
        };
        let [listener, connector] = [11, 12].map(|host| IpAddr::from([192, 0, 2, host]));
        Self {
            listener: own(listener),
            connector: own(connector),
            address: listener,
            network: Some(network),
        }
    }

    /// The same, with the library computing checksums and sending no frame above the MTU.
    pub(crate) fn switch_without_offloads() -> Self {
        let mut site = Self::switch();
        for host in [&mut site.listener, &mut site.connector] {
            *host = host.with_env("USNET_OFFLOADS", "off");
        }
        site
    }

    /// A listener behind the daemon, and a Linux connector at the other end of a `tap:` cable.
    pub(crate) fn tap() -> Self {
        Self::behind(Network::tap().start())
    }

    /// The same, for a listener that is a kernel socket behind the shield.
    pub(crate) fn shield() -> Self {
        let flags = format!("--kernel-port tcp:{PORT}");
        Self::behind(Network::tap().shield().args(&flags).start())
    }

    fn behind(network: Network) -> Self {
        Self {
            listener: network.server.clone(),
            connector: network.client.clone(),
            address: SERVER_V4.into(),
            network: Some(network),
        }
    }

    /// The other way round: the connector is behind the daemon.
    pub(crate) fn reversed(self) -> Self {
        Self {
            listener: self.connector,
            connector: self.listener,
            address: CLIENT_V4.into(),
            network: self.network,
        }
    }

    pub(crate) fn job(&self, connections: usize, effort: Effort) -> Job {
        Job {
            address: (self.address, PORT).into(),
            connections,
            effort,
        }
    }

    /// Starts a server that needs to know no number of connections.
    pub(crate) fn serve(&self, effort: Effort, server: fn(Job)) -> Process {
        self.listener.spawn_with(self.job(0, effort), server)
    }

    /// Measures `client`, which calls [`work`](crate::meter::work), against `server`.
    pub(crate) fn run(&self, job: Job, server: fn(Job), client: fn(Job)) -> Work {
        self.run_and_ask(job, server, client, |_| ()).0
    }

    /// Like [`Site::run`], then lets `ask` hear more from the client.
    pub(crate) fn run_and_ask<T>(
        &self,
        job: Job,
        server: fn(Job),
        client: fn(Job),
        ask: impl FnOnce(&Process) -> T,
    ) -> (Work, T) {
        let _server = self.listener.spawn_with(job, server);
        let client = self.connector.spawn_with(job, client);
        let work = Work::watch(&client);
        (work, ask(&client))
    }
}
