//! An operator's story on real vfio-pci: from Linux's driver to `usnetd`, and back.

use std::io::ErrorKind;
use std::net::{IpAddr, TcpStream};

use anyhow::{Result, ensure};
use usnet_hw_tests::{
    CLIENT_V4, CONTROL_SOCKET, KERNEL_INTERFACE, SERVER_V4, SERVER_V6, check_echo,
};
use usnet_ixgbe_model::{Kind, Spec, Speed};

use super::in_place;
use super::linux::Interface;
use crate::checks::{Checks, Outcome};
use crate::guest::{Guest, Machine, PATIENCE};
use crate::port::Port;

const SERVICE_PORT: u16 = 7000;
const KERNEL_PORT: u16 = 7001;
const AS_OPERATOR: &str = "agent as-operator";
const FREE_HUGE_PAGES: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages";

pub(super) fn roomy_machine() -> Machine {
    Machine {
        cpus: 2,
        ..Machine::with([Spec::new(Kind::Sfp)])
    }
}

pub(super) fn narrow_machine() -> Machine {
    Machine {
        iommu_bits: 39,
        ..Machine::with([Spec::new(Kind::X550)])
    }
}

pub(super) fn unsafe_machine() -> Machine {
    Machine {
        interrupt_remapping: false,
        ..Machine::with([Spec::new(Kind::X540)])
    }
}

/// As root, with huge pages and four workers.
pub(super) fn as_root(guest: &Guest, checks: &mut Checks<'_>) -> Outcome {
    let story = Story {
        guest,
        port: &guest.ports[0],
        prefix: "",
        flags: "--workers 4",
    };
    story.begin(checks)?;
    checks.require("usnetd runs on huge pages", || {
        guest.run("echo 32 > /proc/sys/vm/nr_hugepages")?;
        story.start_daemon()?;
        guest.run(&format!("test $(cat {FREE_HUGE_PAGES}) -lt 32"))
    })?;
    in_place::granted(guest, checks)?;
    story.finish(checks)
}

/// As a user who owns the IOMMU group, with no huge pages.
pub(super) fn as_user(guest: &Guest, checks: &mut Checks<'_>) -> Outcome {
    let story = Story {
        guest,
        port: &guest.ports[0],
        prefix: AS_OPERATOR,
        flags: "",
    };
    story.begin(checks)?;
    checks.check("a user is told of each right that is missing", || {
        guest.run("chmod 666 /dev/net/tun && chown -R operator /run/usnetd && ulimit -S -l 64")?;
        story.is_refused("doctor", "chown")?;
        story.is_refused("run --nic", "/dev/vfio/")?;
        guest.run("chown operator /dev/vfio/[0-9]*")?;
        story.is_refused("doctor", "65536")?;
        story.is_refused("run --nic", "65536")
    })?;
    checks.require("usnetd runs as that user, on small pages", || {
        guest.run(&format!(
            "ulimit -l 12288 && grep -qx 0 {FREE_HUGE_PAGES} && {AS_OPERATOR} usnetd doctor"
        ))?;
        story.start_daemon()?;
        guest.run("grep -q '^Uid:.1000' /proc/$daemon/status")
    })?;
    in_place::refused(guest, AS_OPERATOR, checks)?;
    story.finish(checks)
}

/// Without interrupt remapping, which VFIO insists on.
pub(super) fn refused(guest: &Guest, checks: &mut Checks<'_>) -> Outcome {
    let story = Story {
        guest,
        port: &guest.ports[0],
        prefix: "",
        flags: "",
    };
    let interface = checks.require("Linux's driver has the card", || story.under_linux())?;
    checks.check(
        "doctor and bind name the cause, and Linux keeps the card",
        || {
            guest.run("modprobe -a vfio-pci vfio_iommu_type1")?;
            story.is_refused("doctor", "interrupt remapping is off")?;
            story.is_refused("bind --force", "interrupt remapping is off")?;
            interface.works_at(10_000)
        },
    )?;
    checks.check("so does run, after binding by hand", || {
        guest.hand_cards_to_vfio()?;
        story.is_refused(
            &format!("run --address {SERVER_V4}/24 --nic"),
            "interrupt remapping",
        )
    })
}

impl Guest {
    /// Starts `command`, which is a `usnetd run`, as `$daemon`, and waits for the link.
    pub(super) fn start_daemon(&self, command: &str) -> Result<()> {
        self.run(&format!("{command} > /dev/ttyS0 2>&1 & daemon=$!"))?;
        self.wait_for_carrier(1)?;
        self.wait_for(&format!("test -S {CONTROL_SOCKET}"))
    }

    pub(super) fn stop_daemon(&self) -> Result<()> {
        self.run("kill $daemon && wait $daemon").map(drop)
    }

    fn wait_for_carrier(&self, state: u8) -> Result<()> {
        let carrier = format!("grep -qsx {state} /sys/class/net/{KERNEL_INTERFACE}/carrier");
        self.wait_for(&format!("{carrier} || ! kill -0 $daemon"))?;
        self.run("kill -0 $daemon").map(drop)
    }
}

struct Story<'a> {
    guest: &'a Guest,
    port: &'a Port,
    /// What goes before the daemon's and the service's commands, once the card is bound.
    prefix: &'static str,
    flags: &'static str,
}

impl<'a> Story<'a> {
    fn begin(&self, checks: &mut Checks<'_>) -> Outcome {
        let (guest, address) = (self.guest, &self.port.address);
        let root = Self {
            prefix: "",
            ..*self
        };
        checks.require(
            "Linux's driver has the card, with addresses and routes",
            || {
                self.under_linux()?;
                guest.run(&format!(
                    "ip route add default via {CLIENT_V4} && ip link set eth0 mtu 1400"
                ))
            },
        )?;
        checks.require(
            "doctor asks for the missing modules, then finds nothing wrong",
            || {
                root.is_refused("doctor", "modprobe vfio-pci")?;
                guest.run("modprobe vfio-pci")?;
                root.is_refused("doctor", "modprobe vfio_iommu_type1")?;
                let report = guest.run("modprobe vfio_iommu_type1 && usnetd doctor")?;
                let is_ours = |line: &str| line.contains(address) && line.contains("eth0");
                ensure!(report.lines().any(is_ours), report);
                Ok(())
            },
        )?;
        checks.require("a bind that fails half-way gives Linux all it had", || {
            guest.run("mv /dev/vfio/vfio /dev/vfio/aside")?;
            root.is_refused("bind --force", "the card is back as it was")?;
            guest.run("mv /dev/vfio/aside /dev/vfio/vfio")?;
            self.linux_has_all_it_had()
        })?;
        checks.require(
            "bind takes the default route's card only with --force",
            || {
                root.is_refused("bind", "--force")?;
                guest.run(&format!(
                    "usnetd bind --force {address} && ! test -e /sys/class/net/eth0"
                ))
            },
        )?;
        Ok(())
    }

    fn finish(&self, checks: &mut Checks<'_>) -> Outcome {
        let (guest, card) = (self.guest, &self.port.card);
        let stream = checks.require(
            "a service answers the client on the recorded addresses",
            || self.serve(),
        )?;
        checks.check("the kernel connects out, and cannot be reached", || {
            self.kernel_traffic()
        })?;
        checks.check("the carrier follows the cable", || {
            for (partner, state) in [(None, 0), (Some(Speed::G10), 1)] {
                card.set_partner(partner);
                guest.wait_for_carrier(state)?;
            }
            Ok(())
        })?;
        checks.require(
            "after SIGKILL and a restart the connection carries on",
            || {
                guest.run("kill -KILL $daemon && ! wait $daemon")?;
                ensure!(!card.is_bus_master(), "the card is still a bus master");
                self.start_daemon()?;
                check_echo(&stream, 3, 100_000);
                Ok(())
            },
        )?;
        checks.check(
            "unbind waits for the daemon to stop, then Linux has all it had",
            || {
                Self {
                    prefix: "",
                    ..*self
                }
                .is_refused("unbind", "/dev/vfio/")?;
                guest.run("kill $service")?;
                guest.stop_daemon()?;
                guest.run(&format!("usnetd unbind {}", self.port.address))?;
                self.linux_has_all_it_had()
            },
        )
    }

    fn linux_has_all_it_had(&self) -> Result<()> {
        Interface::of(self.guest, self.port)?.works_at(10_000)?;
        for command in [
            &format!("ip route | grep 'default via {CLIENT_V4} dev eth0'"),
            &format!("ip addr show eth0 | grep {SERVER_V6}/64"),
            "grep -x 1400 /sys/class/net/eth0/mtu",
            &format!("! test -e /sys/class/net/{KERNEL_INTERFACE}"),
        ] {
            self.guest.run(command)?;
        }
        Ok(())
    }

    fn under_linux(&self) -> Result<Interface<'a>> {
        self.guest.run("modprobe ixgbe")?;
        Interface::up(self.guest, self.port)
    }

    /// `usnetd COMMAND PCI` must fail, with words that include `reason`.
    fn is_refused(&self, command: &str, reason: &str) -> Result<()> {
        let command = format!("{} usnetd {command} {}", self.prefix, self.port.address);
        self.guest.is_refused(&command, reason)
    }

    fn start_daemon(&self) -> Result<()> {
        let Self {
            prefix,
            port,
            flags,
            ..
        } = self;
        self.guest.start_daemon(&format!(
            "{prefix} usnetd run --nic {} {flags}",
            port.address
        ))
    }

    /// Starts a service as `$service`, and returns a connection to it.
    fn serve(&self) -> Result<TcpStream> {
        self.guest.run(&format!(
            "{} agent echo {SERVICE_PORT} > /dev/ttyS0 2>&1 & service=$!",
            self.prefix
        ))?;
        let echoes = |server: IpAddr| {
            let stream = self.port.connect(server, SERVICE_PORT)?;
            check_echo(&stream, 1, 100_000);
            anyhow::Ok(stream)
        };
        echoes(SERVER_V6.into())?;
        echoes(SERVER_V4.into())
    }

    fn kernel_traffic(&self) -> Result<()> {
        let client = &self.port.client;
        let echo = client.kernel_echo((CLIENT_V4, 0));
        self.guest.run(&format!("agent dial {echo} 500000"))?;

        self.guest
            .spawn(&format!("agent kernel-echo {KERNEL_PORT}"))?;
        self.guest
            .wait_for(&format!("agent dial {SERVER_V4}:{KERNEL_PORT} 1"))?;
        let attempt =
            client.run(|| TcpStream::connect_timeout(&(SERVER_V4, KERNEL_PORT).into(), PATIENCE));
        let error = attempt.err().map(|error| error.kind());
        ensure!(
            error == Some(ErrorKind::ConnectionRefused),
            "connecting to the kernel's port gave {error:?}"
        );
        Ok(())
    }
}
