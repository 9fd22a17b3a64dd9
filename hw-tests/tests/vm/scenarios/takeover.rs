//! Two cards in one of Linux's bonds, with a VLAN, routes and a rule: taken over and given back.

use anyhow::{Result, ensure};
use usnet_hw_tests::{CLIENT_V4, SERVER_V4};
use usnet_ixgbe_model::{Kind, Spec};

use crate::checks::{Checks, Outcome};
use crate::guest::{Guest, Machine};

/// iproute2's, which knows more than BusyBox's.
const IP: &str = "/usr/bin/ip";
const BOND: &str = "link add bond0 type bond mode active-backup miimon 100 updelay 200 primary eth1
link set eth0 master bond0
link set eth1 master bond0
link set bond0 mtu 1400 up";
/// What rests on the interface `TRUNK`.
const ABOVE: &str =
    "link add link TRUNK name office mtu 1300 up type vlan id 100 egress-qos-map 1:2
address add 192.0.2.1/24 dev TRUNK
address add 198.51.100.1/24 dev office
route add default via 192.0.2.2
route add default via 198.51.100.2 table 10 initcwnd 20
route add 203.0.113.0/24 nexthop via 192.0.2.2 nexthop via 198.51.100.2
rule add priority 10 iif office lookup 10
rule add priority 11 oif TRUNK lookup 10";
const ROUTING: &str = "route show table main\nroute show table 10\nrule show";

pub(super) fn machine() -> Machine {
    Machine::with([Kind::X540; 2].map(Spec::new))
}

pub(super) fn run(guest: &Guest, checks: &mut Checks<'_>) -> Outcome {
    let [first, second] = [0, 1].map(|port| &guest.ports[port].address);
    let ping = format!("ping -c 1 -W 2 -I {SERVER_V4} {CLIENT_V4}");
    let host = checks.require("Linux has a bond with a VLAN", || {
        guest.run("modprobe -a ixgbe vfio-pci vfio_iommu_type1 8021q macvtap")?;
        guest.run("modprobe bonding max_bonds=0")?;
        ip(guest, BOND)?;
        Host::configure(guest, "bond0", &ping)
    })?;
    checks.check("try refuses what it could not undo", || {
        ip(guest, "link add link office name inner type macvlan")?;
        let refused = guest.is_refused(&format!("usnetd try --nic {first}"), "carries inner");
        ip(guest, "link delete inner").and(refused)
    })?;
    checks.require("try takes both ports, and makes it all again", || {
        guest.start_daemon(&format!("usnetd try --nic {second} --for 10m"))?;
        host.await_routing("usnet0")?;
        guest.wait_for(&ping)?;
        guest.run("! ls /sys/class/net | grep -E 'eth|bond0'")?;
        guest.run("grep -x 1300 /sys/class/net/office/mtu")?;
        for said in ["is in bond0 with", "Not carried over: bond0 prefers eth1"] {
            ensure!(guest.has_logged(said), "it did not say {said:?}");
        }
        Ok(())
    })?;
    checks.require("when the daemon is killed, Linux has all it had", || {
        guest.run("kill -KILL $(pgrep -f 'usnetd ru[n]') && ! wait $daemon")?;
        host.await_all()?;
        guest.wait_for(&ping)
    })?;
    checks.check("macvtap takes a VLAN over, and gives it back", || {
        guest.start_daemon("usnetd run --nic macvtap:bond0 --cleanup-on-exit")?;
        host.await_routing("usnet0")?;
        guest.wait_for(&ping)?;
        guest.run("test -e /sys/class/net/office/tun_flags")?;
        guest.stop_daemon()?;
        host.await_all()
    })
}

/// Runs the commands on `lines`.
fn ip(guest: &Guest, lines: &str) -> Result<String> {
    let lines = lines.replace('\n', "\\n");
    guest.run(&format!(
        "printf '{lines}\\n' | {IP} -color=never -details -batch -"
    ))
}

/// How the guest was configured.
struct Host<'a> {
    guest: &'a Guest,
    trunk: &'static str,
    routing: String,
    links: String,
}

impl<'a> Host<'a> {
    fn configure(guest: &'a Guest, trunk: &'static str, ping: &str) -> Result<Self> {
        ip(guest, &ABOVE.replace("TRUNK", trunk))?;
        guest.wait_for(ping)?;
        guest.wait_for(&format!("! {IP} route | grep linkdown"))?;
        Ok(Self {
            routing: ip(guest, ROUTING)?,
            links: links(guest)?,
            guest,
            trunk,
        })
    }

    fn await_routing(&self, trunk: &str) -> Result<()> {
        self.guest
            .wait_for(&format!("! {IP} route | grep linkdown"))?;
        let unmarked = |text: String| text.replace("proto 117", "proto unspec");
        let routing = unmarked(ip(self.guest, ROUTING)?);
        let expected = self.routing.replace(self.trunk, trunk);
        ensure!(routing == expected, "{routing}\nis not\n{expected}");
        Ok(())
    }

    fn await_all(&self) -> Result<()> {
        self.await_routing(self.trunk)?;
        let links = links(self.guest)?;
        ensure!(links == self.links, "{links}\nis not\n{}", self.links);
        Ok(())
    }
}

/// The settings of the bond and the VLAN.
fn links(guest: &Guest) -> Result<String> {
    guest.run(
        "(cd /sys/class/net && cat bond0/bonding/mode bond0/bonding/miimon bond0/bonding/updelay \
         bond0/bonding/primary bond0/address bond0/mtu office/mtu eth?/master/uevent | grep -v INDEX; \
         grep -E 'VID|Device|EGRESS' /proc/net/vlan/office | cut -c -30)",
    )
}
