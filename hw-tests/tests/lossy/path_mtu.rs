//! Paths that are narrower than either end knows.

use usnet_hw_tests::*;

use crate::{connect, exchange};

#[test]
fn a_routers_complaint_sets_the_packet_size() {
    isolated(|| {
        let network = Network::start();
        let path = Path::behind(&network.client, Faults::default());
        // The fallback for black holes gives other sizes than these.
        for (mtu, far) in [(1280, FAR_V4.into()), (1400, std::net::IpAddr::V6(FAR_V6))] {
            path.narrow(mtu);
            exchange(&connect(&path, far), 1 << 20);
            assert_eq!(path.tally().longest, mtu as usize);
        }
    });
}

#[test]
fn an_upload_crosses_a_black_hole() {
    isolated(|| {
        let network = Network::start();
        let faults = Faults {
            black_hole_above: Some(1280),
            ..Faults::default()
        };
        let path = Path::behind(&network.client, faults);
        exchange(&connect(&path, FAR_V4), 1 << 20);
        exchange(&connect(&path, FAR_V6), 1 << 20);
        assert!(path.tally().lost[0] > 0);
    });
}
