//! The packaged unit under the real systemd, as the guest's first process.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use usnet_hw_tests::{SERVER_V4, check_echo};
use usnet_ixgbe_model::{Kind, Spec};

use super::linux::Interface;
use crate::checks::{Checks, Outcome};
use crate::guest::{Guest, Machine};
use crate::toolbox::{INSTALLED, PROGRAMS};

const UNIT: &str = "usnetd@usnet0";
const CONFIG: &str = "/etc/usnetd/usnet0.toml";
const SERVICE_PORT: u16 = 7000;
const KERNEL_PORT: u16 = 7001;

/// Of all that Debian starts at boot, the guest needs only the journal.
const SHORTEN_BOOT: &str = "mkdir /etc/systemd/system-generators && \
    for unit in $(cd /usr/lib/systemd/system && ls sysinit.target.wants multi-user.target.wants \
        sockets.target.wants timers.target.wants | grep -vE 'wants|journald'); \
    do ln -sf /dev/null /etc/systemd/system/$unit; done && \
    for generator in $(ls /usr/lib/systemd/system-generators); \
    do ln -s /dev/null /etc/systemd/system-generators/$generator; done";

pub(super) fn machine() -> Machine {
    Machine::with([Spec::new(Kind::X540)])
}

pub(super) fn run(guest: &Guest, checks: &mut Checks<'_>) -> Outcome {
    let port = &guest.ports[0];
    let show = |property: &str| guest.run(&format!("systemctl show -P {property} {UNIT}"));
    checks.require("systemd boots, and the unit binds the card", || {
        guest.run("modprobe ixgbe")?;
        Interface::up(guest, port)?;
        install(guest)?;
        guest.run("exec /usr/lib/systemd/systemd --unit=multi-user.target")?;
        let (_, state) = guest.attempt("systemctl is-system-running --wait")?;
        let (_, failed) = guest.attempt("systemctl --failed --no-legend")?;
        ensure!(state == "running", "{state}: {failed}");
        guest.run(&format!(
            "grep -q \"^Uid:.$(id -u usnetd)\" /proc/{}/status",
            show("MainPID")?
        ))
    })?;
    let service = checks.require("services ordered after it find it ready", || {
        guest.run("systemctl is-active online && systemctl is-active echo")?;
        let stream = port.connect(SERVER_V4.into(), SERVICE_PORT)?;
        check_echo(&stream, 1, 10_000);
        Ok(stream)
    })?;
    let kernel = checks.require("reload refuses a bad file, and opens a port", || {
        let daemon = show("MainPID")?;
        guest.run(&format!("echo 'kernel-port = \"tpc:1\"' >> {CONFIG}"))?;
        guest.is_refused(&format!("systemctl reload {UNIT}"), "failed")?;
        guest.run(&format!("sed -i s/tpc:1/tcp:{KERNEL_PORT}/ {CONFIG}"))?;
        guest.spawn(&format!("agent kernel-echo {KERNEL_PORT}"))?;
        guest.run(&format!("systemctl reload {UNIT}"))?;
        let stream = port.connect(SERVER_V4.into(), KERNEL_PORT)?;
        ensure!(show("MainPID")? == daemon, "the daemon was restarted");
        Ok(stream)
    })?;
    let both_carry_on = |seed| [&service, &kernel].map(|it| check_echo(it, seed, 10_000));
    checks.require("an upgrade keeps the connections of both", || {
        let next = format!("{PROGRAMS}/usnetd.next");
        fs::copy(format!("{PROGRAMS}/usnetd"), &next)?;
        // The packaged 30 s would make the next check slow.
        let drop_in = format!("/etc/systemd/system/{UNIT}.service.d/bind.conf");
        guest.run(&format!(
            "echo WatchdogSec=9s >> {drop_in} && ln -sf {next} {INSTALLED}"
        ))?;
        guest.run(&format!(
            "systemctl daemon-reload && systemctl restart {UNIT}"
        ))?;
        guest.run(&format!(
            "test $(readlink /proc/{}/exe) = {next}",
            show("MainPID")?
        ))?;
        both_carry_on(2);
        Ok(())
    })?;
    checks.check(
        "the watchdog is fed, and replaces a daemon that hangs",
        || {
            let fed = "WatchdogTimestampMonotonic";
            let (daemon, last) = (show("MainPID")?, show(fed)?);
            let differs = format!("test $(systemctl show -P {fed} {UNIT}) != {last}");
            guest.wait_for(&format!("sleep 1; {differs}"))?;
            ensure!(show("MainPID")? == daemon, "the daemon was restarted");
            guest.run(&format!("kill -STOP {daemon}"))?;
            guest.wait_for(&format!("sleep 1; ! test -e /proc/{daemon}"))?;
            guest.wait_for(&format!("sleep 1; systemctl is-active {UNIT}"))?;
            both_carry_on(3);
            Ok(())
        },
    )
}

/// Does what the package and the manual's steps do, and adds two services that need the daemon.
fn install(guest: &Guest) -> Result<()> {
    let card = &guest.ports[0].address;
    let wanted = "[Install]\nWantedBy=multi-user.target";
    let files = [
        ("os-release", "ID=debian\n".to_owned()),
        ("machine-id", format!("{:032x}\n", 1)),
        (
            "sysusers.d/usnetd.conf",
            include_str!("../../../../switch/dist/usnetd.sysusers").into(),
        ),
        (
            "usnetd/usnet0.toml",
            format!("nic = '{card}'\nuser = 'usnetd'\nallow-group = 'usnet'\n"),
        ),
        (
            "systemd/journald.conf",
            "[Journal]\nForwardToConsole=yes\n".into(),
        ),
        (
            "systemd/system.conf",
            "[Manager]\nDefaultTimeoutStartSec=300\nShowStatus=no\n".into(),
        ),
        (
            "systemd/system/usnetd@.service",
            include_str!("../../../../switch/dist/usnetd@.service").into(),
        ),
        (
            "systemd/system/usnetd@usnet0.service.d/bind.conf",
            format!("[Service]\nExecStartPre=+/usr/bin/usnetd bind --force {card}\n"),
        ),
        (
            "systemd/system/echo.service",
            format!(
                "[Unit]\nWants={UNIT}.service\nAfter={UNIT}.service\n[Service]\nUser=operator\n\
                 SupplementaryGroups=usnet\nExecStart={PROGRAMS}/agent echo {SERVICE_PORT}\n{wanted}"
            ),
        ),
        (
            "systemd/system/online.service",
            format!(
                "[Unit]\nWants=network-online.target\nAfter=network-online.target\n[Service]\n\
                 Type=oneshot\nRemainAfterExit=yes\nExecStart=/usr/bin/usnetd status\n{wanted}"
            ),
        ),
        (
            "systemd/system/shell.service",
            format!("[Unit]\nDefaultDependencies=no\n[Service]\nExecStart=/init\n{wanted}"),
        ),
    ];
    for (name, text) in files {
        let path = Path::new(PROGRAMS).join("etc").join(name);
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        fs::write(path, text)?;
    }
    guest.run(&format!(
        "cp -r {PROGRAMS}/etc / && ln -s {PROGRAMS}/usnetd {INSTALLED}"
    ))?;
    guest.run("mkdir -p /sbin && ln -s /bin/busybox /sbin/modprobe")?;
    guest.run("systemd-sysusers usnetd.conf && grep ^usnet: /etc/group")?;
    guest.run(SHORTEN_BOOT)?;
    guest.run(&format!("systemctl enable {UNIT} echo online shell"))?;
    // Or systemd would mount another `/run` over the programs.
    guest.run("mount -o rbind /run /run").map(drop)
}
