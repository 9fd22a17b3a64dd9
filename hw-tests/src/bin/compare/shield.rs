//! Unmodified programs on kernel sockets, with and without the shield in front.

use std::io::Write;
use std::time::{Duration, Instant};
use std::{fs, thread};

use usnet_hw_tests::{CABLE, Host, Pattern, command, ready};

use crate::blocking::{self, BULK_CHUNK, Linux, Sockets};
use crate::event_loop::{ask, serve};
use crate::flood::{self, Flood};
use crate::meter::{self, Effort, Sample, Unit, Work};
use crate::method::Program;
use crate::server::programs;
use crate::site::{Job, PORT, Site};
use crate::web::BODY;
use crate::wrk;

pub(crate) const NGINX: Program = Program {
    name: "nginx",
    package: "nginx-light",
};

const SYNS_PER_SECOND: u32 = 50_000;

/// `wrk` against nginx in one process.
pub(crate) fn nginx(site: &Site, effort: Effort) -> Sample {
    let config = format!(
        "daemon off; master_process off; pid /run/nginx.pid; error_log stderr; events {{}}
         http {{ access_log off; keepalive_requests 100000000;
                 server {{ listen {PORT}; return 200 {BODY:?}; }} }}"
    );
    fs::write("/run/nginx.conf", config).unwrap();
    let _server = (site.listener).start(&mut command("nginx -e stderr -c /run/nginx.conf"));
    wrk::run(site, effort)
}

/// One stream from the server, then one to it. The slower counts.
pub(crate) fn bulk_each_way(site: &Site, effort: Effort) -> Sample {
    let down = blocking::bulk::<Linux>(site, effort);
    let up = site.run(site.job(1, effort), programs::sink::<Linux>, upload);
    let up = up.rate(Unit::GIGABITS);
    let (down_rate, up_rate) = (down.value, up.value);
    let slower = if down_rate < up_rate { down } else { up };
    slower
        .with_aside("Gbit/s down", down_rate)
        .with_aside("up", up_rate)
}

fn upload(job: Job) {
    let mut stream = Linux::connect(job.address);
    let (mut pattern, mut chunk) = (Pattern::new(1), vec![0; BULK_CHUNK]);
    meter::work(job.effort, || {
        pattern.fill(&mut chunk);
        stream.write_all(&chunk).unwrap();
        (BULK_CHUNK / 1000) as u64
    });
}

/// Honest requests, each on a new connection, while the client also forges SYNs.
pub(crate) fn connects_in_flood(site: &Site, effort: Effort) -> Sample {
    flood::add_route(&site.listener);
    let (interface, mac) = match &site.network {
        Some(network) => (CABLE, network.server_mac()),
        None => ("client", site.listener.link("server").mac.unwrap()),
    };
    let job = site.job(32, effort);
    // The shield would go on refusing for a second if the flood found the port closed.
    let _server = site.listener.spawn_with(job, serve::<Linux, false>);
    let _flood = (site.connector).spawn_with((job, interface.to_owned(), mac), forge);
    let client = site.connector.spawn_with(job, ask::<Linux, false>);
    Work::watch(&client).rate(Unit::REQUESTS)
}

fn forge((job, interface, mac): (Job, String, [u8; 6])) {
    let socket = Host::here().offloading_sender(&interface);
    let mut flood = Flood::new(job.address, mac, SYNS_PER_SECOND);
    ready();
    let start = Instant::now();
    loop {
        for frame in flood.due(start.elapsed()) {
            // A SYN that the link has no room for is as good as any.
            let _ = socket.send(&[&[0; 10], frame].concat());
        }
        thread::sleep(Duration::from_micros(500));
    }
}
