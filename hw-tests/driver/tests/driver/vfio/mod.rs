//! `usnet-vfio`, and the driver's use of it, on a fake kernel. `cargo vm-test` has the real one.

mod kernel;

use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};
use usnet_ixgbe::{Device, Pool};
use usnet_vfio::{Memory, PciAddress};

use self::kernel::{BAR, BAR_LEN, CONFIG, device_file, kernel, on_fake_kernel};
use crate::bench::assert_has;
use crate::frames::shared_file;

const FIRST: &str = "0000:03:00.0";
const SIBLING: &str = "0000:03:00.1";
const COMMAND: u16 = 4;

fn at(address: &str) -> PciAddress {
    address.parse().unwrap()
}

fn open() -> std::sync::Arc<dyn Device> {
    usnet_ixgbe::open(at(FIRST)).unwrap()
}

#[test]
fn registers_are_the_words_of_the_first_region() {
    on_fake_kernel(|| {
        let (device, file) = (open(), device_file(FIRST));
        assert_eq!(device.id().to_string(), "8086:10fb");
        file.write_all_at(&[1, 2, 3, 4], BAR + 8).unwrap();
        assert_eq!(device.read(8), 0x0403_0201);

        let (last, mut bytes) = (BAR_LEN - 4, [0; 8]);
        device.write(last, 0x0807_0605);
        device.write(BAR_LEN, 9);
        file.read_exact_at(&mut bytes, BAR + u64::from(last))
            .unwrap();
        assert_eq!(bytes, [5, 6, 7, 8, 0, 0, 0, 0]);
        assert_eq!(device.read(BAR_LEN), u32::MAX);

        let (before, pause) = (device.now(), Duration::from_millis(20));
        device.sleep(pause);
        assert!(device.now() >= before + pause);
    });
}

#[test]
fn dma_is_off_at_first_and_at_the_end_and_memory_decoding_stays_on() {
    on_fake_kernel(|| {
        let (device, file) = (open(), device_file(FIRST));
        assert_eq!(device.read_config(2).unwrap(), 0x10FB);
        assert_eq!(device.read_config(COMMAND).unwrap(), 0x0402);
        device.set_bus_master(true).unwrap();
        assert_eq!(device.read_config(COMMAND).unwrap(), 0x0406);

        // All ones, from a device that does not answer, is not written back.
        let (position, mut command) = (CONFIG + u64::from(COMMAND), [0; 2]);
        file.write_all_at(&[0xFF; 2], position).unwrap();
        drop(device);
        file.read_exact_at(&mut command, position).unwrap();
        assert_eq!(command, [0x02, 0]);
    });
}

#[test]
fn vectors_can_be_replaced_and_taken_away() {
    on_fake_kernel(|| {
        let (device, files) = (open(), [(); 5].map(|()| shared_file(&[]).unwrap()));
        let eventfds = files.each_ref().map(AsFd::as_fd);
        for count in [2, 4, 0] {
            device.set_interrupts(&eventfds[..count]).unwrap();
            let numbers = eventfds.map(|fd| fd.as_raw_fd().cast_unsigned());
            assert_eq!(kernel().eventfds, numbers[..count]);
        }
        let error = device.set_interrupts(&eventfds).unwrap_err();
        assert_has(&error.to_string(), &["needs 5 MSI-X vectors, but only 4"]);
    });
}

#[test]
fn memory_is_mapped_with_its_own_access_for_as_long_as_it_lives() {
    on_fake_kernel(|| {
        let (device, file) = (open(), shared_file(&[0; 4096]).unwrap());
        let own = device.dma_space().allocate(5000).unwrap();
        let foreign = Memory::read_only(file.as_fd(), 4096).unwrap();
        let foreign = device.dma_space().map(foreign).unwrap();
        for (region, flags) in [(own, 0b11), (foreign, 0b01)] {
            let (iova, memory) = (region.iova(), region.memory());
            let expected = (
                memory.start().addr().get() as u64,
                memory.size() as u64,
                flags,
            );
            assert_eq!(kernel().mappings[&iova], expected);
            drop(region);
            assert!(!kernel().mappings.contains_key(&iova));
        }

        let limit = Some(12_288);
        setrlimit(
            Resource::Memlock,
            Rlimit {
                current: limit,
                maximum: limit,
            },
        )
        .unwrap();
        kernel().lacks_memory = true;
        let error = device.dma_space().allocate(4096).unwrap_err();
        assert_has(&error.to_string(), &["the limit is 12288"]);
    });
}

#[test]
fn devices_of_one_group_or_two_share_a_space_and_an_idle_sibling_is_announced() {
    on_fake_kernel(|| {
        let devices = usnet_ixgbe::open_together(&[FIRST, SIBLING, "04:00.0"].map(at)).unwrap();
        assert_eq!(devices[2].id().to_string(), "8086:1528");
        assert!(devices[0].dma_space() == devices[2].dma_space());
        assert_eq!(kernel().log, "");
        drop(devices);

        open();
        let notice = format!(
            "{SIBLING} shares an IOMMU group with {FIRST}, so it stays idle while that is open\n"
        );
        assert_eq!(kernel().log, notice);
    });
}

#[test]
fn each_obstacle_to_opening_is_named() {
    on_fake_kernel(|| {
        let assert_refused = |addresses: &[&str], reason| {
            let addresses: Vec<_> = addresses.iter().copied().map(at).collect();
            let error = usnet_vfio::Device::open_together(&addresses).unwrap_err();
            assert_has(&error.to_string(), &[reason]);
        };
        assert_refused(&["06:00.0"], "there is no PCI device");
        assert_refused(&[FIRST, SIBLING, FIRST], "named twice");
        assert_refused(&["05:00.1"], "bound to ixgbe");
        assert_refused(&["05:00.0"], "another slot: 0000:05:00.1 (ixgbe)");
        let unsupported = usnet_ixgbe::open(at("05:00.0")).err().unwrap();
        assert_has(&unsupported.to_string(), &["not an ixgbe card"]);

        // Each of these stands in the way before the last.
        kernel().lacks_interrupt_remapping = true;
        assert_refused(&[FIRST], "refused to isolate IOMMU group 7");
        fs::set_permissions("/dev/vfio/7", fs::Permissions::from_mode(0o000)).unwrap();
        assert_refused(&[FIRST], "no permission for /dev/vfio/7");
        kernel().lacks_type1 = true;
        assert_refused(&[FIRST], "modprobe vfio_iommu_type1");
        kernel().lacks_type1 = false;
        kernel().api_version = 1;
        assert_refused(&[FIRST], "modprobe vfio_iommu_type1");
        fs::remove_file("/dev/vfio/vfio").unwrap();
        assert_refused(&[FIRST], "/dev/vfio/vfio is missing");
    });
}

#[test]
fn a_claim_or_a_pool_keeps_others_from_steering() {
    on_fake_kernel(|| {
        let device = open();
        let assert_sealed = || {
            device.write(0, 1);
            assert_eq!(device.read(0), 0);
            assert!(device.reset().is_err() && device.set_bus_master(true).is_err());
            device.set_bus_master(false).unwrap();
        };
        for _ in 0..2 {
            let _claim = device.claim().unwrap().unwrap();
            assert!(device.claim().is_err());
            assert_sealed();
        }
        let pool = Pool::new(device.dma_space(), 1).unwrap();
        assert_sealed();
        drop(pool);

        device.reset().unwrap();
        assert_eq!(kernel().resets, 1);
        assert!(device.claim().unwrap().is_none());
    });
}

#[test]
fn a_claims_own_handle_steers() {
    on_fake_kernel(|| {
        let device = usnet_vfio::Device::open(at(FIRST)).unwrap();
        // SAFETY: this device is a file, which does no DMA.
        #[allow(unsafe_code)]
        let claim = unsafe { device.claim() }.unwrap().unwrap();
        claim.device().write(0, 1);
        assert_eq!(device.read(0), 1);
    });
}
