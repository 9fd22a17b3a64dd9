//! The faults.

/// One mistake that a driver could make.
pub(crate) struct Fault {
    pub(crate) name: &'static str,
    /// The file, under `ixgbe/src`.
    pub(crate) file: &'static str,
    /// An expression that occurs once in it.
    pub(crate) right: &'static str,
    /// What takes its place.
    pub(crate) wrong: &'static str,
    /// Part of the name of a test that must then fail.
    pub(crate) test: &'static str,
}

const START: &str = "every_kind_starts";
const SLOW: &str = "slow_after_a_reset";
const SHARING: &str = "time_with_a_semaphore";
const MODULES: &str = "each_module_gets";

pub(crate) const FAULTS: [Fault; 25] = [
    Fault {
        name: "no wait after a reset",
        file: "reset.rs",
        right: "await_end(bus)",
        wrong: "Ok(())",
        test: START,
    },
    Fault {
        name: "no wait for the NVM to load",
        file: "reset.rs",
        right: "bus.has(reg::EEC, reg::EEC_AUTO_READ_DONE)",
        wrong: "Ok(true)",
        test: SLOW,
    },
    Fault {
        name: "no wait for the DMA engine",
        file: "reset.rs",
        right: "bus.has(reg::RDRXCTL, reg::RDRXCTL_DMA_READY)",
        wrong: "Ok(true)",
        test: SLOW,
    },
    Fault {
        name: "master disable is not polled",
        file: "reset.rs",
        right: "bus.poll(millis(80), has_ended)",
        wrong: "Ok(true)",
        test: START,
    },
    Fault {
        name: "stuck requests are not drained",
        file: "reset.rs",
        right: "drain_bus(bus)?",
        wrong: "()",
        test: "dma_that_does_not_end",
    },
    Fault {
        name: "a reset without the PHY's semaphore",
        file: "reset.rs",
        right: "semaphore::holding(bus, Resource::Phy, || assert(reg::CTRL_RESET))?",
        wrong: "assert(reg::CTRL_RESET)?",
        test: START,
    },
    Fault {
        name: "always a link reset",
        file: "reset.rs",
        right: "link::read_link(bus)?.is_up()",
        wrong: "false",
        test: START,
    },
    Fault {
        name: "no pause after flushing the queues",
        file: "setup.rs",
        right: "bus.settle(millis(2))",
        wrong: "bus.flush()",
        test: START,
    },
    Fault {
        name: "no wait for a queue to start",
        file: "queue/control.rs",
        right: r#"bus.wait("a queue to start", millis(100), has_started)"#,
        wrong: "Ok(())",
        test: START,
    },
    Fault {
        name: "no wait for an MDIO cycle",
        file: "link/copper.rs",
        right: r#"self.bus.wait("an MDIO cycle", millis(2), is_over)"#,
        wrong: "Ok(())",
        test: START,
    },
    Fault {
        name: "no wait for a word of the NVM",
        file: "nvm.rs",
        right: r#"bus.wait("a word of the NVM", millis(500), is_done)?"#,
        wrong: "()",
        test: START,
    },
    Fault {
        name: "no pause between I2C edges",
        file: "link/i2c.rs",
        right: "self.0.settle(micros(5))",
        wrong: "self.0.flush()",
        test: START,
    },
    Fault {
        name: "a stretched I2C clock is ignored",
        file: "link/i2c.rs",
        right: "!is_high()?",
        wrong: "false",
        test: START,
    },
    Fault {
        name: "only the firmware's claim is heeded",
        file: "semaphore.rs",
        right: "bits.software | bits.firmware",
        wrong: "bits.firmware",
        test: SHARING,
    },
    Fault {
        name: "a release clears every claim",
        file: "semaphore.rs",
        right: "bus.clear(reg::SW_FW_SYNC, bits.software)",
        wrong: "Ok(bus.write(reg::SW_FW_SYNC, 0))",
        test: SHARING,
    },
    Fault {
        name: "AUTOC's bit 15 is not inverted",
        file: "link/autoc.rs",
        right: "restart ^ reg::AUTOC_MODE_TOP_BIT",
        wrong: "restart",
        test: MODULES,
    },
    Fault {
        name: "AUTOC2 is left alone",
        file: "link/autoc.rs",
        right: "bus.has(reg::AUTOC2, reg::AUTOC2_LINK_DISABLED)?",
        wrong: "false",
        test: "the_nvm_disables",
    },
    Fault {
        name: "LINKS is read once",
        file: "link/mod.rs",
        right: "bus.read(reg::LINKS).map(drop)?",
        wrong: "()",
        test: "a_change_interrupts",
    },
    Fault {
        name: "no pause after selecting a rate",
        file: "link/sfp.rs",
        right: "bus.settle(millis(40))?",
        wrong: "bus.flush()?",
        test: MODULES,
    },
    Fault {
        name: "the arbiter is left on",
        file: "setup.rs",
        right: "bus.set(reg::RTTDCS, reg::RTTDCS_ARBITER_OFF)?",
        wrong: "()",
        test: START,
    },
    Fault {
        name: "the receive halt is not polled",
        file: "setup.rs",
        right: "bus.poll(millis(40), is_drained)?",
        wrong: "true",
        test: START,
    },
    Fault {
        name: "RAH is written before RAL",
        file: "filters.rs",
        right: "bus.write(low, u32::from_le_bytes([a, b, c, d]))",
        wrong: "bus.write(high, u32::from_le_bytes([e, f, 0, 0x80])); bus.write(low, u32::from_le_bytes([a, b, c, d]))",
        test: START,
    },
    Fault {
        name: "a counter's high half is read first",
        file: "stats.rs",
        right: "bus.read(halves.at(0))?",
        wrong: "bus.read(halves.at(1))?; bus.read(halves.at(0))?",
        test: "loopback_checks",
    },
    Fault {
        name: "an offload context outlives a reset",
        file: "queue/tx.rs",
        right: "self.context = None",
        wrong: "()",
        test: "described_to_the_card_again",
    },
    Fault {
        name: "writes are not flushed",
        file: "bus.rs",
        right: "self.read(reg::STATUS).map(drop)",
        wrong: "Ok(())",
        test: START,
    },
];
