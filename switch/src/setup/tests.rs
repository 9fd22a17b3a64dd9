//! The three commands on a made-up machine, whose cards have no interfaces.

use std::fs;
use std::os::unix::fs::symlink;

use tempfile::TempDir;
use usnet_vfio::{PciDevice, VFIO_DRIVER};

use super::binding::bind_on;
use super::giving_back::unbind_on;
use super::*;

const CARD: &str = "0000:03:00.0";
const SIBLING: &str = "0000:03:00.1";
const GROUP: &str = "/sys/kernel/iommu_groups/7";

struct Fake {
    machine: Machine,
    _root: TempDir,
}

impl Fake {
    /// A machine with nothing wrong.
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let machine = Machine {
            root: root.path().into(),
        };
        let fake = Self {
            machine,
            _root: root,
        };
        fake.write("/proc/interrupts", " 0: 9 IR-IO-APIC 2-edge timer");
        for file in [
            "/dev/net/tun",
            "/dev/vfio/7",
            "/dev/vfio/vfio",
            "/sys/bus/pci/drivers/vfio-pci/bind",
            "/sys/module/vfio_iommu_type1/refcnt",
        ] {
            fake.write(file, "");
        }
        fake.add_card(CARD, "0x10fb");
        fake
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.machine.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn add_card(&self, address: &str, id: &str) {
        let device = format!("/sys/bus/pci/devices/{address}");
        for (name, value) in [("vendor", "0x8086"), ("device", id), ("class", "0x020000")] {
            self.write(&format!("{device}/{name}"), value);
        }
        self.write(&format!("{GROUP}/devices/{address}"), "");
        symlink(GROUP, self.machine.path(device).join("iommu_group")).unwrap();
        self.set_driver(address, "ixgbe");
    }

    fn set_driver(&self, address: &str, driver: &str) {
        let link = self
            .machine
            .path(format!("/sys/bus/pci/devices/{address}/driver"));
        let _ = fs::remove_file(&link);
        symlink(driver, link).unwrap();
    }

    fn driver(&self) -> String {
        self.driver_of(CARD)
    }

    fn driver_of(&self, address: &str) -> String {
        let card = self.machine.sysfs().device(address.parse().unwrap());
        card.unwrap().driver().unwrap().unwrap()
    }

    fn records(&self) -> usize {
        self.machine
            .path("/run")
            .read_dir()
            .map_or(0, Iterator::count)
    }

    /// Binds, on a kernel where the driver `refuses` takes the named card and then fails.
    fn bind(&self, refuses: &str) -> Result<String, String> {
        let mut rebind = |card: &PciDevice, driver: &str| {
            self.set_driver(&card.address().to_string(), driver);
            (driver != refuses || card.address().to_string() != CARD)
                .then_some(())
                .ok_or(usnet_vfio::Error::NoType1)
        };
        let (mut out, state_dir) = (Vec::new(), self.machine.path("/run"));
        bind_on(
            &self.machine,
            CARD.parse().unwrap(),
            Consent::Harmless,
            &state_dir,
            &mut rebind,
            &mut out,
        )
        .map(|()| String::from_utf8(out).unwrap())
        .map_err(|error| error.to_string())
    }

    fn unbind(&self, address: &str) -> String {
        let mut rebind = |card: &PciDevice, driver: &str| {
            self.set_driver(&card.address().to_string(), driver);
            Ok(())
        };
        let (nic, state_dir) = (address.parse().unwrap(), self.machine.path("/run"));
        let mut out = Vec::new();
        unbind_on(&self.machine, &nic, &state_dir, &mut rebind, &mut out).unwrap();
        String::from_utf8(out).unwrap()
    }

    /// A machine whose card has a second port in its group.
    fn with_sibling() -> Self {
        let fake = Self::new();
        fake.add_card(SIBLING, "0x10fb");
        fake
    }

    #[track_caller]
    fn assert_both(&self, driver: &str, records: usize) {
        assert_eq!(
            [CARD, SIBLING].map(|port| self.driver_of(port)),
            [driver; 2]
        );
        assert_eq!(self.records(), records);
    }

    fn doctor(&self) -> String {
        let mut out = Vec::new();
        let healthy = doctor(&self.machine, None, &mut out).is_ok();
        let report = String::from_utf8(out).unwrap();
        assert_eq!(healthy, !report.contains("FAIL"), "{report}");
        report
    }
}

#[test]
fn unbind_restores_the_recorded_driver() {
    let fake = Fake::new();
    fake.set_driver(CARD, "ixgbe-oot");
    assert!(fake.doctor().contains("usnetd bind 0000:03:00.0"));
    assert!(fake.bind("").unwrap().contains("SSH"));
    assert_eq!((&*fake.driver(), fake.records()), (VFIO_DRIVER, 1));
    assert!(fake.bind("").unwrap().contains("already"));
    fake.unbind(CARD);
    assert_eq!((&*fake.driver(), fake.records()), ("ixgbe-oot", 0));
}

#[test]
fn two_ports_in_one_group_come_and_go_together_whichever_is_named() {
    let fake = Fake::with_sibling();
    assert!(fake.doctor().contains("takes from the kernel too"));
    for named in [CARD, SIBLING] {
        assert!(fake.bind("").unwrap().starts_with("0000:03:00.1 shares"));
        fake.assert_both(VFIO_DRIVER, 2);
        assert!(fake.doctor().contains("only one process"));
        let report = fake.unbind(named);
        assert!(report.lines().next().unwrap().contains("goes back too"));
        fake.assert_both("ixgbe", 0);
    }
    assert!(
        fake.bind(VFIO_DRIVER)
            .unwrap_err()
            .contains("back as it was")
    );
    fake.assert_both("ixgbe", 0);
}

#[test]
fn bind_completes_a_group_that_was_half_bound_by_hand() {
    let fake = Fake::with_sibling();
    fake.set_driver(CARD, VFIO_DRIVER);
    assert!(fake.doctor().contains("which the kernel still has"));
    fake.bind("").unwrap();
    fake.assert_both(VFIO_DRIVER, 1);
}

#[test]
fn a_sibling_that_bind_did_not_take_is_not_given_back() {
    let fake = Fake::with_sibling();
    fake.set_driver(SIBLING, VFIO_DRIVER);
    fake.bind("").unwrap();
    assert!(!fake.unbind(CARD).contains(SIBLING));
    assert_eq!(fake.driver_of(SIBLING), VFIO_DRIVER);
}

#[test]
fn a_virtual_function_goes_back_to_its_own_driver_and_never_takes_its_host() {
    let fake = Fake::new();
    fake.write(&format!("/sys/bus/pci/devices/{CARD}/device"), "0x10ed");
    assert!(fake.doctor().contains("still runs the physical function"));
    fake.set_driver(CARD, VFIO_DRIVER);
    assert!(fake.unbind(CARD).contains("back with ixgbevf"));
    fake.add_card(SIBLING, "0x10fb");
    assert!(fake.bind("").unwrap_err().contains("not viable"));
}

#[test]
fn a_failure_half_way_restores_the_old_driver() {
    let fake = Fake::new();
    assert!(
        fake.bind(VFIO_DRIVER)
            .unwrap_err()
            .contains("back as it was")
    );
    assert_eq!((&*fake.driver(), fake.records()), ("ixgbe", 0));
}

#[test]
fn each_obstacle_is_named_and_nothing_is_unbound() {
    type Spoil = fn(&Fake);
    let cases: &[(&str, Spoil)] = &[
        ("0000:03:00.1 (igb)", |fake| {
            fake.add_card(SIBLING, "0x1521");
            fake.set_driver(SIBLING, "igb");
        }),
        ("0xbdf6e000-0xbdf6efff", |fake| {
            fake.write(
                &format!("{GROUP}/reserved_regions"),
                "0xbdf6e000 0xbdf6efff direct",
            );
        }),
        ("sriov_numvfs", |fake| {
            fake.write(&format!("/sys/bus/pci/devices/{CARD}/sriov_numvfs"), "4")
        }),
        ("Intel 82598", |fake| {
            fake.write(&format!("/sys/bus/pci/devices/{CARD}/device"), "0x10c6")
        }),
        #[cfg(target_arch = "x86_64")]
        ("intremap=off", |fake| {
            fake.write("/proc/interrupts", " 0: 9 IO-APIC 2-edge timer")
        }),
        ("modprobe vfio-pci", |fake| {
            fs::remove_dir_all(fake.machine.path("/sys/bus/pci/drivers")).unwrap();
        }),
        ("modprobe vfio_iommu_type1", |fake| {
            fs::remove_dir_all(fake.machine.path("/sys/module")).unwrap();
        }),
        ("intel_iommu=on", |fake| {
            fs::remove_dir_all(fake.machine.path(GROUP)).unwrap()
        }),
    ];
    for (expected, spoil) in cases {
        let fake = Fake::new();
        assert!(!fake.doctor().contains(expected), "{expected}");
        spoil(&fake);
        assert!(fake.doctor().contains(expected), "{}", fake.doctor());
        assert!(fake.bind("").unwrap_err().contains(expected), "{expected}");
        assert_eq!((&*fake.driver(), fake.records()), ("ixgbe", 0));
    }
}

#[test]
fn a_missing_vfio_node_fails_the_doctor_but_not_the_checks_of_bind() {
    let fake = Fake::new();
    assert!(!fake.doctor().contains("mknod"));
    fs::remove_file(fake.machine.path("/dev/vfio/vfio")).unwrap();
    let report = fake.doctor();
    let is_it = |line: &str| line.contains("FAIL") && line.contains("mknod");
    assert!(report.lines().any(is_it), "{report}");
    fake.bind("").unwrap();
}

#[test]
fn a_low_locked_memory_limit_is_given_with_the_need_and_the_fix() {
    let (level, text) = checks::locked_memory(Some(65_536));
    assert_eq!(level, checks::Level::FailsRun);
    assert!(
        text.contains("65536") && text.contains("ulimit -l"),
        "{text}"
    );
}
