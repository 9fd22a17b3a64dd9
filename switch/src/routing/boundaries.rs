//! Where the kernel's routes and rules begin and end.
//!
//! Between two boundaries no route or rule tells packets apart, whatever it does with them, so one
//! answer of the kernel's holds for them all. A boundary too many only makes a class smaller.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use usnet_tapdev::Selector;

/// The most boundaries that are kept of one kind.
const CAPACITY: usize = 1 << 16;
/// Linux treats these apart without a route's saying so.
pub(crate) const SPECIAL: [&str; 10] = [
    "0.0.0.0/32",
    "0.0.0.0/8",
    "127.0.0.0/8",
    "224.0.0.0/4",
    "255.255.255.255/32",
    "::/128",
    "::1/128",
    "::ffff:0:0/96",
    "fe80::/10",
    "ff00::/8",
];

/// The numbers from 0 to a maximum, cut into ranges.
struct Cuts {
    /// The first number of each range, but for those that the grid cuts at anyway.
    starts: BTreeSet<u128>,
    /// Ever finer grids, each as the mask of a number's place in its cell. The first is in force,
    /// and gives way to the next when `starts` is full.
    grids: &'static [u128],
}

impl Cuts {
    fn new(grids: &'static [u128]) -> Self {
        let starts = BTreeSet::new();
        Self { starts, grids }
    }

    fn add(&mut self, [first, last]: [u128; 2]) {
        let starts = [first, last.wrapping_add(1)];
        let grid = self.grids[0];
        (self.starts).extend(starts.into_iter().filter(|start| start & grid != 0));
        while self.starts.len() > CAPACITY {
            self.grids = &self.grids[1..];
            self.starts.retain(|start| start & self.grids[0] != 0);
        }
    }

    fn around(&self, number: u128) -> [u128; 2] {
        let (first, last) = (number & !self.grids[0], number | self.grids[0]);
        let before = self.starts.range(first..=number).next_back();
        let after = self.starts.range(number..=last).find(|&&it| it > number);
        [*before.unwrap_or(&first), after.map_or(last, |it| it - 1)]
    }
}

pub(super) struct Boundaries {
    ipv4: Cuts,
    ipv6: Cuts,
    /// The source's and the destination's.
    ports: [Cuts; 2],
    /// Whether some rule selects in a way that no range describes.
    pub(super) is_irregular: bool,
}

impl Default for Boundaries {
    fn default() -> Self {
        // Hardly a prefix on the Internet is longer than /24 or /48.
        let mut boundaries = Self {
            ipv4: Cuts::new(&[0xffff_ffff, 0xff, 0]),
            ipv6: Cuts::new(&[u128::MAX, u128::MAX >> 48, u128::MAX >> 64, 0]),
            ports: [(); 2].map(|()| Cuts::new(&[0xffff])),
            is_irregular: false,
        };
        for prefix in SPECIAL.iter().flat_map(|prefix| prefix.parse()) {
            boundaries.add_prefix(prefix);
        }
        boundaries
    }
}

impl Boundaries {
    pub(super) fn add(&mut self, selector: Selector) {
        self.add_prefix(selector.destination);
        self.is_irregular |= selector.is_irregular;
        for (cuts, range) in self.ports.iter_mut().zip(selector.ports) {
            if let Some(range) = range {
                cuts.add(range.map(u128::from));
            }
        }
    }

    fn add_prefix(&mut self, prefix: IpNet) {
        match prefix {
            IpNet::V4(net) => {
                (self.ipv4).add([net.network(), net.broadcast()].map(|it| it.to_bits().into()))
            }
            IpNet::V6(net) => {
                (self.ipv6).add([net.network(), net.broadcast()].map(Ipv6Addr::to_bits))
            }
        }
    }

    /// The first and the last address that nothing tells from `destination`.
    pub(super) fn destinations_like(&self, destination: IpAddr) -> [IpAddr; 2] {
        match destination {
            IpAddr::V4(address) => (self.ipv4.around(address.to_bits().into()))
                .map(|bits| bits.try_into().map_or(address, Ipv4Addr::from_bits).into()),
            IpAddr::V6(address) => {
                (self.ipv6.around(address.to_bits())).map(|bits| Ipv6Addr::from_bits(bits).into())
            }
        }
    }

    /// The same for the source's port and the destination's.
    pub(super) fn ports_like(&self, ports: [u16; 2]) -> [[u16; 2]; 2] {
        [0, 1].map(|end| {
            let range = self.ports[end].around(ports[end].into());
            range.map(|port| port.try_into().unwrap_or(ports[end]))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_class_reaches_across_a_prefix_however_many_there_are() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut boundaries = Boundaries::default();
        let mut prefixes = Vec::new();
        for (count, lengths, least_class) in [
            (20, 0..=32, 1 << 12),
            (40_000, 20..=24, 256),
            (40_000, 32..=32, 1),
        ] {
            for _ in 0..count {
                let address = Ipv4Addr::from_bits(rng.u32(..));
                let prefix = IpNet::new_assert(address.into(), rng.u8(lengths.clone())).trunc();
                boundaries.add_prefix(prefix);
                prefixes.push(prefix);
            }
            assert!(boundaries.ipv4.starts.len() <= CAPACITY);
            for prefix in prefixes
                .iter()
                .take(20)
                .chain(prefixes.iter().rev().take(500))
            {
                assert_eq!(
                    boundaries.destinations_like(prefix.network())[0],
                    prefix.network()
                );
                assert_eq!(
                    boundaries.destinations_like(prefix.broadcast())[1],
                    prefix.broadcast()
                );
            }
            let [first, last] = boundaries.ipv4.around(0xc000_0201);
            assert!(last - first + 1 >= least_class);
        }
    }

    #[test]
    fn ports_are_cut_at_each_end_of_a_range() {
        let (mut boundaries, mut selector) = (Boundaries::default(), Selector::default());
        selector.ports = [None, Some([80, 89])];
        boundaries.add(selector);
        for (port, range) in [
            (0, [0, 79]),
            (80, [80, 89]),
            (89, [80, 89]),
            (90, [90, 65_535]),
        ] {
            assert_eq!(boundaries.ports_like([7, port]), [[0, 65_535], range]);
        }
    }
}
