//! From any state to a quiet, freshly reset card. Start-up, recovery and shutdown all pass here.

use std::time::Duration;

use crate::bus::{Bus, micros, millis};
use crate::semaphore::{self, Resource};
use crate::trace::note;
use crate::{Error, Family, firmware, link, reg, setup};

/// PCI Express Device Status, in configuration space.
const DEVICE_STATUS: u16 = 0xAA;
const TRANSACTIONS_PENDING: u16 = 1 << 5;
/// Device Control 2, whose low four bits choose how long a completion may take.
const DEVICE_CONTROL_2: u16 = 0xC8;

const SECOND: Duration = Duration::from_secs(1);

pub(crate) fn reset(bus: &Bus) -> Result<(), Error> {
    note!(bus, Debug, "stopping receive, transmit and interrupts");
    stop(bus)?;
    note!(bus, Debug, "waiting for DMA to end");
    if !disable_master(bus)? {
        // The first reset ends the stuck request, and the second undoes what that left behind.
        note!(bus, Warn, "the card's DMA does not end; resetting it twice");
        drain_bus(bus)?;
        pulse(bus)?;
    }
    note!(bus, Debug, "resetting");
    pulse(bus)?;
    mask_interrupts(bus);
    note!(bus, Debug, "waiting for the card to load its NVM");
    let has_loaded = || bus.has(reg::EEC, reg::EEC_AUTO_READ_DONE);
    bus.wait("the card to load its NVM", SECOND, has_loaded)?;
    let has_started = || bus.has(reg::RDRXCTL, reg::RDRXCTL_DMA_READY);
    bus.wait("the DMA engine to start", SECOND, has_started)?;
    match bus.read(reg::FWSM)? & reg::FWSM_ERROR {
        0 => {}
        error => note!(
            bus,
            Warn,
            "the card's firmware reports error {}",
            error >> 19
        ),
    }
    Ok(())
}

fn stop(bus: &Bus) -> Result<(), Error> {
    if bus.model.family == Family::X550
        && bus.has(reg::RXCTRL, reg::RXCTRL_ENABLE)?
        && let Err(error) = firmware::disable_receive(bus)
    {
        note!(
            bus,
            Warn,
            "turning receive off without the firmware: {error}"
        );
    }
    bus.clear(reg::RXCTRL, reg::RXCTRL_ENABLE)?;
    mask_interrupts(bus);
    bus.read(reg::EICR)?;
    setup::stop_queues(bus)
}

fn mask_interrupts(bus: &Bus) {
    bus.write(reg::EIMC, u32::MAX);
    bus.write_table(reg::EIMC_EX, &[u32::MAX; 2]);
}

/// A reset in the middle of a bus transaction can hang the machine.
fn disable_master(bus: &Bus) -> Result<bool, Error> {
    bus.set(reg::CTRL, reg::CTRL_MASTER_DISABLE)?;
    let has_ended = || Ok(!bus.has(reg::STATUS, reg::STATUS_MASTER_ENABLED)?);
    bus.poll(millis(80), has_ended)
}

/// A tenth more than the time after which the card gives up on a read of memory.
fn completion_timeout(bus: &Bus) -> Result<Duration, Error> {
    let longest = match bus.device.read_config(DEVICE_CONTROL_2)? & 0xF {
        0b0110 => 130,
        0b1001 => 520,
        0b1010 => 2_000,
        0b1101 => 8_000,
        0b1110 => 34_000,
        _ => 80,
    };
    Ok(millis(longest + longest / 10))
}

fn drain_bus(bus: &Bus) -> Result<(), Error> {
    bus.poll(completion_timeout(bus)?, || {
        Ok(bus.device.read_config(DEVICE_STATUS)? & TRANSACTIONS_PENDING == 0)
    })?;
    // Loopback keeps what is flushed off the wire.
    let mac = bus.read(reg::HLREG0)?;
    bus.write(reg::HLREG0, mac | reg::HLREG0_LOOPBACK);
    bus.settle(millis(3))?;
    bus.set(reg::GCR_EXT, reg::GCR_EXT_CLEAR_BUFFERS)?;
    bus.settle(micros(20))?;
    bus.clear(reg::GCR_EXT, reg::GCR_EXT_CLEAR_BUFFERS)?;
    bus.write(reg::HLREG0, mac);
    Ok(())
}

fn pulse(bus: &Bus) -> Result<(), Error> {
    let assert = |kind| {
        bus.set(reg::CTRL, kind)?;
        // No register may be touched for 1 ms. The second is for the write, which is not flushed.
        bus.sleep(millis(2));
        Ok(())
    };
    if !bus.is_82599() {
        semaphore::holding(bus, Resource::Phy, || assert(reg::CTRL_RESET))?;
    } else if link::read_link(bus)?.is_up() {
        // A management controller may be using the link, so it is left up.
        assert(reg::CTRL_RESET)?;
    } else {
        assert(reg::CTRL_LINK_RESET)?;
    }
    await_end(bus)
}

fn await_end(bus: &Bus) -> Result<(), Error> {
    bus.wait("the reset to end", SECOND, || {
        Ok(!bus.has(reg::CTRL, reg::CTRL_RESET | reg::CTRL_LINK_RESET)?)
    })?;
    bus.sleep(millis(if bus.is_82599() { 50 } else { 100 }));
    Ok(())
}
