//! The model under DPDK's driver, which shows what the card writes in each descriptor.

use anyhow::{Context, Result, ensure};
use usnet_hw_tests::{CABLE, CLIENT_V4, SERVER_V4, packet};
use usnet_ixgbe_model::Rule;

use crate::checks::{Checks, Outcome};
use crate::guest::{Guest, patiently};
use crate::port::Port;

const QUEUES: u32 = 4;
const PROMPT: &str = "testpmd> ";

pub(super) fn run(guest: &Guest, checks: &mut Checks<'_>) -> Outcome {
    let testpmd = checks.require("testpmd starts on every card", || {
        Testpmd::start(guest, QUEUES)
    })?;
    for (number, port) in guest.ports.iter().enumerate() {
        let name = |what| format!("{}: {what}", port.name);
        checks.check(&name("20 of 20 pings are answered"), || {
            answers_pings(port, 20)
        })?;
        checks.check(
            &name("the address filters pass only what they hold"),
            || testpmd.filters(number, port),
        )?;
    }
    checks.check(
        "descriptors carry the hash, packet type and checksum status",
        || testpmd.descriptors(),
    )?;
    checks.check("testpmd ends", || testpmd.quit())
}

/// Sends a ping to `to`, and returns what its answer will contain.
fn ping(port: &Port, to: [u8; 6], id: u16) -> String {
    let text = format!("ping {id} to {to:02x?}");
    port.inject(to, &packet::ping(CLIENT_V4, SERVER_V4, id, text.as_bytes()));
    text
}

pub(super) fn answers_pings(port: &Port, count: u16) -> Result<()> {
    let wire = port.client.wire(CABLE);
    for id in 0..count {
        let text = ping(port, port.mac, id);
        wire.expect(&text, |frame| packet::contains(frame, text.as_bytes()));
    }
    Ok(())
}

/// `dpdk-testpmd` at its prompt, answering pings on every card.
pub(super) struct Testpmd<'a>(&'a Guest);

impl<'a> Testpmd<'a> {
    pub(super) fn start(guest: &'a Guest, queues: u32) -> Result<Self> {
        guest.hand_cards_to_vfio()?;
        guest.type_line(&format!(
            "dpdk-testpmd --lcores 0@0,1@0 --in-memory --no-telemetry -- --interactive --auto-start \
             --forward-mode=icmpecho --port-topology=loop --total-num-mbufs=4096 --no-mlockall \
             --rxq={queues} --txq={queues} --rxd=128 --txd=128 --enable-rx-cksum \
             --no-flush-rx --disable-link-check || echo '{PROMPT}failed'"
        ))?;
        let log = guest.read_until(PROMPT)?;
        ensure!(log.contains("icmpecho packet forwarding"), "{log}");
        let testpmd = Self(guest);
        testpmd.command("set promisc all off")?;
        patiently("link", || {
            Ok(guest.ports.iter().all(|port| port.card.link().is_some()))
        })?;
        excuse_haste(guest)?;
        Ok(testpmd)
    }

    fn command(&self, line: &str) -> Result<String> {
        self.0.type_line(line)?;
        self.0.read_until(PROMPT)
    }

    fn filters(&self, number: usize, port: &Port) -> Result<()> {
        const UNICAST: [u8; 6] = [0x02, 0, 0, 0, 0x0A, 0x01];
        const MULTICAST: [u8; 6] = [0x01, 0, 0x5E, 0x01, 0x02, 0x03];
        let wire = port.client.wire(CABLE);
        // All these pings hash alike, so the answer to the last comes after the others.
        let answers = || {
            let texts = [UNICAST, MULTICAST].map(|to| ping(port, to, 1));
            let last = ping(port, port.mac, 2);
            let frames = wire.until(&last, |frame| packet::contains(frame, last.as_bytes()));
            texts.map(|text| {
                frames
                    .iter()
                    .any(|frame| packet::contains(frame, text.as_bytes()))
            })
        };
        ensure!(
            answers() == [false; 2],
            "an address passed that was in no filter"
        );
        self.command(&format!("mac_addr add {number} 02:00:00:00:0A:01"))?;
        ensure!(
            answers() == [true, false],
            "the unicast filter did not pass exactly its address"
        );
        self.command(&format!("mcast_addr add {number} 01:00:5E:01:02:03"))?;
        ensure!(
            answers() == [true; 2],
            "the multicast table did not pass its address"
        );
        Ok(())
    }

    fn descriptors(&self) -> Result<()> {
        for line in ["stop", "set fwd rxonly", "set verbose 1", "start"] {
            self.command(line)?;
        }
        for port in &self.0.ports {
            // The client's own packets would be described too.
            port.client
                .netlink()
                .set_up(port.client.link(CABLE).index, false)?;
            for source in 1000..1004 {
                let mut syn = packet::syn((CLIENT_V4, source), (SERVER_V4, 9));
                let is_spoiled = source % 2 == 1;
                syn[34] ^= u8::from(is_spoiled);
                port.inject(port.mac, &syn);
                self.0.read_until("type=0x0800")?;
                let description = self.0.read_until("ol_flags:")? + &self.0.read_until("\n")?;
                let checksum = if is_spoiled {
                    "L4_CKSUM_BAD"
                } else {
                    "L4_CKSUM_GOOD"
                };
                for expected in [
                    "hw ptype: L2_ETHER L3_IPV4 L4_TCP",
                    "IP_CKSUM_GOOD",
                    checksum,
                ] {
                    ensure!(
                        description.contains(expected),
                        "no {expected} in {description}"
                    );
                }
                let [hash, queue] =
                    ["RSS hash=0x", "Receive queue=0x"].map(|label| hex_after(&description, label));
                ensure!(
                    hash? % QUEUES == queue?,
                    "the hash and the queue disagree in {description}"
                );
            }
        }
        Ok(())
    }

    pub(super) fn quit(&self) -> Result<()> {
        self.0.type_line("quit")?;
        let (succeeded, log) = self.0.outcome()?;
        ensure!(succeeded && log.contains("Bye"), "{log}");
        excuse_haste(self.0)
    }
}

/// DPDK polls for the end of a reset without the pause that the datasheet asks for and Linux makes.
fn excuse_haste(guest: &Guest) -> Result<()> {
    guest.excuse(&[Rule::ResetPause])
}

fn hex_after(text: &str, label: &str) -> Result<u32> {
    let digits = text
        .split_once(label)
        .and_then(|(_, rest)| rest.split_whitespace().next());
    Ok(u32::from_str_radix(
        digits.with_context(|| format!("no {label} in {text}"))?,
        16,
    )?)
}
