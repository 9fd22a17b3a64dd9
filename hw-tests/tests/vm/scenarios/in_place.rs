//! Large payloads, which the card reads through the IOMMU from a service's own pages.

use std::io::{self, Read};
use std::net::{Shutdown, TcpStream};
use std::thread;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use usnet_hw_tests::{Pattern, SERVER_V4};

use crate::checks::{Checks, Outcome};
use crate::guest::{Guest, patiently};
use crate::port::Port;

/// With the right to pin a service's pages.
pub(super) fn granted(guest: &Guest, checks: &mut Checks<'_>) -> Outcome {
    let card = &guest.ports[0].card;
    let (idle_mappings, before) = (card.mappings(), card.activity());
    let mut steady = checks.require("payloads leave from the service's read-only pages", || {
        let mut download = Download::start(guest, "", 7100)?;
        download.until_sent_in_place()?;
        ensure!(
            card.activity().segmented > before.segmented,
            "the card segmented nothing"
        );
        patiently("usnetd to count them", || Ok(sent_in_place(guest)? > 0))?;
        Ok(download)
    })?;
    checks.require(
        "a service killed in mid-flow harms no other, and is unmapped",
        || {
            let mappings = card.mappings();
            let mut doomed = Download::start(guest, "", 7101)?;
            doomed.until("its pages to be mapped", || card.mappings() > mappings)?;
            doomed.until_sent_in_place()?;
            doomed.kill_service()?;
            patiently("its pages to be unmapped", || {
                Ok(card.mappings() == mappings)
            })?;
            steady.until_sent_in_place()?;
            steady.kill_service()?;
            patiently("all pages to be unmapped", || {
                Ok(card.mappings() == idle_mappings)
            })
        },
    )
}

/// With a locked-memory limit that covers the driver and no more.
pub(super) fn refused(guest: &Guest, prefix: &str, checks: &mut Checks<'_>) -> Outcome {
    checks.check("past the locked-memory limit, payloads are copied", || {
        let read_only_bytes = || guest.ports[0].card.activity().read_only_bytes;
        let before = read_only_bytes();
        let mut download = Download::start(guest, prefix, 7100)?;
        download.until("the warning", || guest.logs().contains("ulimit -l"))?;
        download.read()?;
        let counts = (read_only_bytes() - before, sent_in_place(guest)?);
        ensure!(counts == (0, 0), "bytes and frames in place: {counts:?}");
        download.kill_service()
    })
}

fn sent_in_place(guest: &Guest) -> Result<u64> {
    let status: Value = serde_json::from_str(&guest.run("usnetd status --json")?)?;
    let count = status["card"]["counters"]["tx_in_place"].as_u64();
    count.context("the status has no tx_in_place")
}

/// An endless stream from a service of its own, of which each byte is verified.
struct Download<'a> {
    guest: &'a Guest,
    port: &'a Port,
    service: String,
    stream: TcpStream,
    pattern: Pattern,
}

impl<'a> Download<'a> {
    fn start(guest: &'a Guest, prefix: &str, service_port: u16) -> Result<Self> {
        let port = &guest.ports[0];
        let service = guest.spawn(&format!("{prefix} agent fountain {service_port}"))?;
        Ok(Self {
            guest,
            port,
            service,
            stream: port.connect(SERVER_V4.into(), service_port)?,
            pattern: Pattern::new(service_port.into()),
        })
    }

    fn read(&mut self) -> Result<()> {
        let mut bytes = vec![0; 512 << 10];
        self.stream.read_exact(&mut bytes)?;
        self.pattern.check(&bytes);
        Ok(())
    }

    fn until(&mut self, what: &str, condition: impl Fn() -> bool) -> Result<()> {
        patiently(what, || self.read().map(|()| condition()))
    }

    fn until_sent_in_place(&mut self) -> Result<()> {
        let card = &self.port.card;
        let goal = card.activity().read_only_bytes + (1 << 20);
        self.until("a mebibyte to leave in place", || {
            card.activity().read_only_bytes >= goal
        })
    }

    /// Kills the service while the client takes all that it can get.
    fn kill_service(&self) -> Result<()> {
        let (mut stream, service) = (&self.stream, &self.service);
        thread::scope(|scope| {
            scope.spawn(move || io::copy(&mut stream, &mut io::sink()));
            let killed = self
                .guest
                .run(&format!("kill -KILL {service} && ! wait {service}"));
            // The connection may have been reset already.
            let _ = self.stream.shutdown(Shutdown::Both);
            killed.map(drop)
        })
    }
}
