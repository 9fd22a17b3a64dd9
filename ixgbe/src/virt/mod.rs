//! An SR-IOV virtual function: queues of its own on a port that another driver runs.

mod host;
mod mailbox;

use rustix::rand::{GetRandomFlags, getrandom};

use self::host::Host;
pub(crate) use self::host::MAX_GROUPS;
use crate::bus::{Bus, micros, millis};
use crate::function::Function;
use crate::queue::QueueControl;
use crate::reg::{self, Table, vf};
use crate::trace::note;
use crate::{Config, Error, Family, Filters, Link, MacAddress, Stats, link, setup};

/// It has three vectors, and the mailbox takes one.
const MAX_QUEUES: usize = 2;

pub(crate) struct Virtual {
    host: Host,
    mac: MacAddress,
    /// The address that the host assigned at the last reset.
    assigned: Option<MacAddress>,
    is_link_allowed: bool,
    is_link_up: bool,
    must_list_groups: bool,
    /// The last reading of [`COUNTERS`].
    counted: [u64; 4],
}

/// Packets and bytes in, and out. They have 32 bits in one word or 36 in two, and wrap.
const COUNTERS: [(Table, u32); 4] = [
    (vf::GPRC, 32),
    (vf::GORC, 36),
    (vf::GPTC, 32),
    (vf::GOTC, 36),
];

impl Virtual {
    pub(crate) fn open(bus: &Bus, config: &Config) -> Result<Self, Error> {
        if config.loopback {
            return Err(Error::Refused("loopback, which only it can set up"));
        }
        let mut function = Self {
            host: Host::default(),
            mac: [0; 6],
            assigned: None,
            is_link_allowed: false,
            is_link_up: false,
            must_list_groups: false,
            counted: [0; 4],
        };
        function.reset(bus)?;
        function.mac = match function.assigned {
            Some(address) => address,
            None => {
                note!(
                    bus,
                    Warn,
                    "the host assigns no address, so each start picks another; set one there with `ip link set DEVICE vf N mac ADDRESS`"
                );
                random_address()?
            }
        };
        Ok(function)
    }

    fn count(&mut self, bus: &Bus, stats: &mut Stats) -> Result<(), Error> {
        let totals = [
            &mut stats.rx_packets,
            &mut stats.rx_bytes,
            &mut stats.tx_packets,
            &mut stats.tx_bytes,
        ];
        for ((total, last), (words, bits)) in
            totals.into_iter().zip(&mut self.counted).zip(COUNTERS)
        {
            let now = read_counter(bus, words)?;
            *total += now.wrapping_sub(*last) & ((1 << bits) - 1);
            *last = now;
        }
        Ok(())
    }
}

impl Function for Virtual {
    fn mac(&self) -> MacAddress {
        self.mac
    }

    fn configure(&mut self, bus: &Bus, config: &Config) -> Result<(), Error> {
        note!(
            bus,
            Debug,
            "asking the host for queues, an address, an MTU and filters"
        );
        let queues = self.host.queues(bus)?.min(MAX_QUEUES);
        Error::check_range(
            "the number of queues of this virtual function",
            config.queues,
            1..=queues,
        )?;
        if self.assigned != Some(self.mac) {
            self.host.set_address(bus, self.mac)?;
        }
        self.host.set_mtu(bus, config.mtu)?;
        self.set_filters(bus, &config.filters)?;
        self.is_link_allowed = self.host.allows_link(bus)?;
        self.count(bus, &mut Stats::default())?;

        // The 82599 and X540 hash with the host's key and table.
        bus.write(
            vf::PSRTYPE,
            if config.queues > 1 {
                vf::PSRTYPE_TWO_QUEUES
            } else {
                0
            },
        );
        if bus.model.family == Family::X550 {
            bus.write_table(vf::RSSRK, &setup::words(&config.rss_key));
            bus.write_table(vf::RETA, &setup::redirection_table(config));
            bus.write(vf::MRQC, reg::MRQC_RSS | reg::MRQC_HASH_IP_AND_TCP);
        }
        Ok(())
    }

    fn route_interrupts(&self, bus: &Bus, queues: u32) -> Result<(), Error> {
        setup::route_queues(bus, vf::IVAR, queues)?;
        bus.write(vf::IVAR_MISC, reg::IVAR_VALID | queues);
        bus.write(vf::EIAC, vf::VECTORS);
        // The mailbox's vector stays unmasked.
        bus.write(vf::EIAM, (1 << queues) - 1);
        bus.write(vf::EIMS, 1 << queues);
        Ok(())
    }

    fn start(&mut self, bus: &Bus, queues: &mut [QueueControl]) -> Result<(), Error> {
        queues.iter_mut().try_for_each(|queue| queue.start(bus))
    }

    fn poll(&mut self, bus: &Bus, stats: &mut Stats) -> Result<Option<&'static str>, Error> {
        // The host's reset clears the counters, so a reading counts only if there was none.
        let mut updated = *stats;
        self.count(bus, &mut updated)?;
        if self.host.mailbox.is_forgotten(bus)? {
            return Ok(Some(
                "the host has reset the port, or changed this function",
            ));
        }
        *stats = updated;
        Ok(None)
    }

    fn tend_link(&mut self, bus: &Bus) -> Result<Link, Error> {
        let mut link = link::decode(bus, bus.read(vf::LINKS)?);
        if bus.is_82599() && link.is_up() && !self.is_link_up {
            // A new module can show link for up to 500 µs before it has any.
            bus.sleep(micros(500));
            link = link::decode(bus, bus.read(vf::LINKS)?);
        }
        self.is_link_up = link.is_up();
        Ok(if self.is_link_allowed {
            link
        } else {
            Link::Down
        })
    }

    fn set_mtu(&mut self, bus: &Bus, mtu: usize) -> Result<(), Error> {
        self.host.set_mtu(bus, mtu)
    }

    fn set_filters(&mut self, bus: &Bus, filters: &Filters) -> Result<(), Error> {
        self.must_list_groups = self.host.set_filters(bus, filters)?;
        Ok(())
    }

    fn reset(&mut self, bus: &Bus) -> Result<(), Error> {
        note!(bus, Debug, "stopping the queues and interrupts");
        bus.write(vf::EIMC, vf::VECTORS);
        bus.read(vf::EICR)?;
        setup::stop_queues(bus)?;
        note!(bus, Debug, "resetting");
        bus.write(reg::CTRL, reg::CTRL_RESET);
        bus.settle(millis(50))?;
        self.host.mailbox.await_reset(bus)?;
        // This reset leaves the queues' registers as the last driver had them.
        for table in [vf::TDWBAL, vf::TDWBAH] {
            bus.write_table(table, &[]);
        }
        note!(bus, Debug, "greeting the host");
        self.assigned = self.host.greet(bus)?;
        Ok(())
    }

    fn must_list_groups(&self) -> bool {
        self.must_list_groups
    }
}

/// Reads a counter of two words again if the low one has carried meanwhile.
fn read_counter(bus: &Bus, words: Table) -> Result<u64, Error> {
    let low = || bus.read(words.at(0));
    let Some(high) = words.iter().nth(1) else {
        return low().map(u64::from);
    };
    let (before, mut value) = (bus.read(high)?, low()?);
    let after = bus.read(high)?;
    if after != before {
        value = low()?;
    }
    Ok(u64::from(after) << 32 | u64::from(value))
}

fn random_address() -> Result<MacAddress, Error> {
    const LOCAL_UNICAST: u8 = 0b10;
    let mut address = [0; 6];
    getrandom(&mut address, GetRandomFlags::empty())
        .map_err(usnet_vfio::Error::during("pick an address"))?;
    address[0] = address[0] & !0b11 | LOCAL_UNICAST;
    Ok(address)
}
