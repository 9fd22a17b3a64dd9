//! Each feature of the model that usnet's driver relies on, exercised by Linux's driver.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use usnet_hw_tests::{CABLE, CLIENT_V4, SERVER_V4, SERVER_V6, check_echo, packet};
use usnet_ixgbe_model::{Kind, Module, Rule, Spec, Speed};

use crate::checks::{Checks, Outcome};
use crate::guest::{Guest, Machine, patiently};
use crate::port::Port;

/// What each echo carries.
const BYTES: u64 = 256 << 10;

pub(super) fn machine() -> Machine {
    let mut cards = Spec::all();
    cards[0].lesm = true;
    cards[3].port = 1;
    // The driver makes a queue for each CPU.
    Machine {
        cpus: 2,
        ..Machine::with(cards)
    }
}

pub(super) fn run(guest: &Guest, checks: &mut Checks<'_>) -> Outcome {
    checks.require("the driver probes every card", || {
        guest.run("agent kernel-echo 7 & modprobe ixgbe")
    })?;
    for port in &guest.ports {
        let name = |what| format!("{}: {what}", port.name);
        let interface = checks.require(&name("link at 10G, and ping"), || {
            Interface::up(guest, port)
        })?;
        if port.name == Port::BASE_T {
            checks.check(&name("the link follows the cable and the far end"), || {
                interface.link_changes()
            })?;
        }
        // The other 82599s differ from SFP+ only in their link.
        if !matches!(port.kind, Kind::Backplane | Kind::Cx4) {
            checks.check(
                &name("TCP with segmentation and checksums, on IPv4 and IPv6"),
                || interface.tcp(),
            )?;
            checks.check(&name("checksum errors are flagged"), || {
                interface.checksum_errors()
            })?;
            checks.check(&name("RSS follows its table"), || interface.rss())?;
            checks.check(&name("jumbo frames pass only at MTU 9000"), || {
                interface.jumbo()
            })?;
            checks.check(&name("the link follows the cable and the far end"), || {
                interface.link_changes()
            })?;
            checks.check(&name("ethtool -t"), || interface.self_test())?;
        }
        checks.require(&name("the interface goes down"), || interface.down())?;
    }
    checks.check("the driver unloads, and has warned of nothing", || {
        let log = guest.run("rmmod ixgbe && dmesg -r | grep '^<[0-4]>'")?;
        // It resets the card if a packet happened to be waiting when the cable was pulled.
        let is_expected =
            |line: &&str| line.contains("after link loss") || line.ends_with("Reset adapter");
        let is_ours = |line: &&str| line.contains("ixgbe") || line.contains("Call Trace");
        let warnings: Vec<_> = log
            .lines()
            .filter(|line| is_ours(line) && !is_expected(line))
            .collect();
        ensure!(warnings.is_empty(), warnings.join("\n"));
        Ok(())
    })
}

/// A card under Linux's driver.
pub(super) struct Interface<'a> {
    guest: &'a Guest,
    port: &'a Port,
    name: String,
}

impl<'a> Interface<'a> {
    pub(super) fn of(guest: &'a Guest, port: &'a Port) -> Result<Self> {
        let name = guest.run(&format!("ls /sys/bus/pci/devices/{}/net", port.address))?;
        Ok(Self { guest, port, name })
    }

    /// Gives it the server's addresses, and waits until it works.
    pub(super) fn up(guest: &'a Guest, port: &'a Port) -> Result<Self> {
        let interface = Self::of(guest, port)?;
        interface.run(&format!(
            "echo 0 > /proc/sys/net/ipv6/conf/$dev/accept_dad && ip link set $dev up && \
             ip addr add {SERVER_V4}/24 dev $dev && ip addr add {SERVER_V6}/64 dev $dev"
        ))?;
        interface.works_at(10_000)?;
        Ok(interface)
    }

    pub(super) fn down(&self) -> Result<()> {
        self.run("ip addr flush dev $dev && ip link set $dev down")
            .map(drop)
    }

    /// Runs a command in which `$dev` is the interface.
    fn run(&self, command: &str) -> Result<String> {
        self.guest.run(&command.replace("$dev", &self.name))
    }

    fn wait_until(&self, attribute: &str, value: u32) -> Result<()> {
        self.guest.wait_for(&format!(
            "grep -qx {value} /sys/class/net/{}/{attribute}",
            self.name
        ))
    }

    pub(super) fn works_at(&self, megabits: u32) -> Result<()> {
        self.wait_until("speed", megabits)?;
        self.ping(56)
    }

    fn ping(&self, size: u32) -> Result<()> {
        self.wait_until("carrier", 1)?;
        self.guest
            .wait_for(&format!("ping -c 1 -W 2 -s {size} {CLIENT_V4}"))
    }

    fn counter(&self, name: &str) -> Result<u64> {
        let line = self.run(&format!("ethtool -S $dev | grep ' {name}:'"))?;
        Ok(line.rsplit(' ').next().context("no counter")?.parse()?)
    }

    fn wait_for_counter(&self, name: &str, least: u64) -> Result<()> {
        patiently(&format!("{name} to reach {least}"), || {
            Ok(self.counter(name)? >= least)
        })
    }

    /// The client's kernel verifies the checksums that the card computes.
    pub(super) fn echoes(&self) -> Result<()> {
        for server in [IpAddr::from(SERVER_V4), SERVER_V6.into()] {
            let before = self.port.card.activity();
            check_echo(&self.port.connect(server, 7)?, 1, BYTES);
            let after = self.port.card.activity();
            ensure!(
                after.segmented > before.segmented,
                "nothing was segmented for {server}"
            );
            ensure!(
                after.interrupts > before.interrupts,
                "there was no interrupt"
            );
        }
        Ok(())
    }

    fn tcp(&self) -> Result<()> {
        self.echoes()?;
        for direction in ["rx", "tx"] {
            let counted = self.counter(&format!("{direction}_bytes_nic"))?;
            ensure!(
                (2 * BYTES..6 * BYTES).contains(&counted),
                "the card counted {counted} {direction} bytes"
            );
        }
        Ok(())
    }

    fn checksum_errors(&self) -> Result<()> {
        const ERRORS: &str = "rx_csum_offload_errors";
        ensure!(self.counter(ERRORS)? == 0, "good packets were flagged");
        // The time to live, and the TCP window.
        for (count, spoiled) in (1..).zip([8, 34]) {
            let mut syn = packet::syn((CLIENT_V4, 1000), (SERVER_V4, 9));
            syn[spoiled] ^= 1;
            self.port.inject(self.port.mac, &syn);
            self.wait_for_counter(ERRORS, count)?;
        }
        Ok(())
    }

    fn rss(&self) -> Result<()> {
        const FLOWS: u16 = 40;
        let counts = || {
            anyhow::Ok([
                self.counter("rx_queue_0_packets")?,
                self.counter("rx_queue_1_packets")?,
            ])
        };
        let spread = |weights: &str| {
            self.run(&format!("ethtool -X $dev weight {weights}"))?;
            let before = counts()?;
            for source in 0..FLOWS {
                self.port.inject(
                    self.port.mac,
                    &packet::syn((CLIENT_V4, 2000 + source), (SERVER_V4, 9)),
                );
            }
            let mut gains = [0; 2];
            patiently("the flows to arrive", || {
                let now = counts()?;
                gains = [now[0] - before[0], now[1] - before[1]];
                Ok(gains[0] + gains[1] >= FLOWS.into())
            })?;
            anyhow::Ok(gains)
        };
        let even = spread("1 1")?;
        ensure!(
            even.iter().all(|flows| *flows >= 4),
            "with equal weights the queues got {even:?}"
        );
        let lopsided = spread("0 1")?;
        ensure!(
            lopsided[1] >= FLOWS.into(),
            "with only the second in the table they got {lopsided:?}"
        );
        Ok(())
    }

    fn jumbo(&self) -> Result<()> {
        self.port.inject(
            self.port.mac,
            &packet::ping(CLIENT_V4, SERVER_V4, 1, &[0; 2000]),
        );
        // Linux leaves the limit at 1518 until the MTU is raised.
        self.wait_for_counter("rx_long_length_errors", 1)?;
        let client = &self.port.client;
        client.netlink().set_mtu(client.link(CABLE).index, 9000)?;
        self.run("ip link set $dev mtu 9000")?;
        self.ping(9000 - 28)
    }

    fn link_changes(&self) -> Result<()> {
        let card = &self.port.card;
        card.set_module(None);
        card.set_partner(None);
        self.wait_until("carrier", 0)?;
        card.set_module(Some(Module::DualSpeed));
        card.set_partner(Some(Speed::G1));
        self.works_at(1000)?;
        if self.port.kind == Kind::Sfp {
            ensure!(
                card.analogue_settings() == Some(5),
                "the settings for optics were not loaded"
            );
            self.run("ethtool -m $dev | grep Base-SR")?;
            card.set_module(Some(Module::ThirdPartySr));
        }
        card.set_partner(Some(Speed::G10));
        self.works_at(10_000)
    }

    fn self_test(&self) -> Result<()> {
        // The register test points a live ring at nonsense, so nothing may arrive meanwhile.
        let client = &self.port.client;
        client.netlink().set_up(client.link(CABLE).index, false)?;
        self.run("ethtool -i $dev | grep 'firmware-version: 0x80000389'")?;
        let report = self.run("ethtool -t $dev offline")?;
        ensure!(report.contains("result is PASS"), "{report}");
        // That test writes patterns to the ring registers. The loopback test takes short cuts that
        // the driver itself does not: no halt, no semaphore for AUTOC, and RDRXCTL left as it is.
        self.guest.excuse(&[
            Rule::QueueOrder,
            Rule::ReceiveEnable,
            Rule::Semaphore,
            Rule::Configuration,
        ])
    }
}
