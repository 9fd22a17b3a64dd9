//! Claims and seals on a device that VFIO has opened. `cargo vm-test library` runs this in the guest.

use std::sync::Arc;

use usnet_ixgbe::{Card, Config, Device};

const RXCTRL: u32 = 0x3000;

fn main() {
    let Ok(address) = std::env::var("USNET_TEST_NIC") else {
        return println!("claims on VFIO: SKIPPED; run `cargo vm-test library`");
    };
    let address = address.parse().unwrap();
    assert!(usnet_ixgbe::open_together(&[address, address]).is_err());
    let device = usnet_ixgbe::open(address).unwrap();
    let start = |device: &Arc<dyn Device>| Card::start(Arc::clone(device), &Config::default());

    let (card, queues) = start(&device).unwrap();
    assert!(!queues[0].pool.is_bounced());
    device.write(RXCTRL, 0);
    assert_eq!(device.read(RXCTRL) & 1, 1, "a claimed card was written to");
    assert!(start(&device).is_err());

    // The queues keep the seal, and do not keep the next driver away.
    drop(card);
    assert!(device.reset().is_err() && device.set_bus_master(true).is_err());
    drop(start(&device).unwrap());

    drop(queues);
    device.reset().unwrap();
    assert!(start(&device).unwrap().1[0].pool.is_bounced());
    println!("claims on VFIO: PASSED");
}
