//! usnetd's LACP and VLANs, with Linux's own `bonding` and `8021q` as the peer.
//!
//! The guest has two cards, cabled to each other port by port. usnetd has the first, whose ports
//! are in one IOMMU group, in a network namespace of its own. Linux's `ixgbe` has the second.

use anyhow::{Result, ensure};
use usnet_ixgbe_model::{Kind, Spec, Speed};

use crate::checks::{Checks, Outcome};
use crate::guest::{Guest, Machine};

/// Runs a command in usnetd's namespace.
const OURS: &str = "nsenter -t $namespace -n";
const PEER_STATE: &str = "/proc/net/bonding/bond0";
const VLAN: &str = r#"[[link]]\non = "usnet0"\nvlan = 100\naddress = "192.0.2.129/25"\n"#;

pub(super) fn machine() -> Machine {
    Machine {
        two_ports: true,
        ..Machine::with([Kind::X540; 2].map(Spec::new))
    }
}

pub(super) fn run(guest: &Guest, checks: &mut Checks<'_>) -> Outcome {
    let (ours, theirs) = guest.ports.split_at(2);
    for (a, b) in ours.iter().zip(theirs) {
        a.cable_to(Some(b));
        b.cable_to(Some(a));
    }
    let set_cable = |cable: usize, is_plugged: bool| {
        for port in [&ours[cable], &theirs[cable]] {
            port.card.set_partner(is_plugged.then_some(Speed::G10));
        }
    };
    checks.require("Linux bonds the second card, and adds a VLAN", || {
        guest.run("modprobe -a vfio-pci vfio_iommu_type1 8021q")?;
        for port in ours {
            guest.run(&format!("usnetd bind {}", port.address))?;
        }
        guest.run(
            "modprobe ixgbe && \
             modprobe bonding mode=802.3ad miimon=100 lacp_rate=1 xmit_hash_policy=layer3+4 && \
             ip link set bond0 up && ip address add 192.0.2.2/25 dev bond0 && \
             echo +eth0 > /sys/class/net/bond0/bonding/slaves && \
             echo +eth1 > /sys/class/net/bond0/bonding/slaves && \
             ip link add link bond0 name vlan100 type vlan id 100 && \
             ip link set vlan100 up && ip address add 192.0.2.130/25 dev vlan100",
        )
    })?;
    checks.require("both sides collect and distribute on both ports", || {
        guest.run(&format!("printf '{VLAN}' > /tmp/usnetd.toml"))?;
        guest.run(&format!(
            "unshare -n usnetd run --config /tmp/usnetd.toml --nic {},{} --bond lacp \
             --address 192.0.2.1/25 --kernel-port tcp:22 > /dev/ttyS0 2>&1 & daemon=$! namespace=$!",
            ours[0].address, ours[1].address
        ))?;
        await_agreement(guest, 2)
    })?;
    checks.require(
        "a service and the kernel answer, with and without a tag",
        || {
            guest.spawn(&format!("{OURS} agent echo 7000"))?;
            guest.spawn(&format!("{OURS} agent kernel-echo 22"))?;
            for server in ["192.0.2.1:7000", "192.0.2.129:7000", "192.0.2.129:22"] {
                guest.wait_for(&format!("agent dial {server} 100000"))?;
            }
            guest.run("ping -c 1 -W 60 -s 1472 192.0.2.129")?;
            let status = guest.run(&format!("{OURS} usnetd status"))?;
            ensure!(status.contains("VLAN 100 on usnet0"), status);
            let segmented = ours.iter().map(|port| port.card.activity().segmented);
            ensure!(segmented.sum::<u64>() > 0, "the card has segmented nothing");
            guest.run("grep Tcp: /proc/net/snmp | grep ' 0$'")
        },
    )?;
    checks.check("a connection on the VLAN outlives either cable", || {
        guest.run(
            "mkfifo /tmp/typed; nc 192.0.2.129 7000 < /tmp/typed > /tmp/echoed & exec 7> /tmp/typed",
        )?;
        let echoes = |word: &str| {
            guest.run(&format!("echo {word} >&7"))?;
            guest.wait_for(&format!("grep -q {word} /tmp/echoed"))
        };
        echoes("both")?;
        for cable in 0..2 {
            set_cable(cable, false);
            await_agreement(guest, 1)?;
            echoes(&format!("without-{cable}"))?;
            set_cable(cable, true);
            await_agreement(guest, 2)?;
        }
        guest.stop_daemon()
    })
}

/// Waits until this many ports are active for usnetd, and for Linux have a partner that is active,
/// fast, aggregating, in sync, collecting and distributing, as they are themselves.
fn await_agreement(guest: &Guest, ports: usize) -> Result<()> {
    let linux = format!(
        "awk '/^MII Status/ {{ up = $3 == \"up\" }} up && /port state: 63$/ {{ n++ }} END {{ exit n != {} }}' {PEER_STATE}",
        2 * ports
    );
    let usnetd = format!("test $({OURS} usnetd status | grep -c 'usnet0  active') = {ports}");
    guest.wait_for(&format!("({linux} && {usnetd}) || ! kill -0 $daemon"))?;
    guest.run("kill -0 $daemon").map(drop)
}
