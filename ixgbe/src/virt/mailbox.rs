//! Messages to and from the *host*: the driver of the physical function.
//!
//! Both sides write to one buffer of 16 words, so a message of the host's can replace a request
//! that it has not read yet.

use std::time::Duration;

use crate::Error;
use crate::bus::{Bus, millis};
use crate::reg::vf;

const PATIENCE: Duration = Duration::from_secs(1);
const ATTEMPTS: usize = 3;

// The first word of a message.
const KIND: u32 = 0xFFFF;
const ARGUMENT_SHIFT: u32 = 16;
/// "Clear to send": the host has set this function up.
const KNOWN: u32 = 1 << 29;
const SUCCESS: u32 = 1 << 31;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Request {
    Reset = 1,
    SetAddress = 2,
    SetGroups = 3,
    SetFrameSize = 5,
    AddAddress = 6,
    Negotiate = 8,
    GetQueues = 9,
    SetCastMode = 0xC,
    GetLinkState = 0x10,
}

pub(super) struct Reply {
    pub(super) is_granted: bool,
    /// What follows the first word.
    pub(super) words: [u32; 4],
}

#[derive(Default)]
pub(super) struct Mailbox {
    /// The bits of the control register that reading it has cleared.
    news: u32,
    is_forgotten: bool,
}

impl Mailbox {
    /// Waits out the reset of this function, and of the host.
    pub(super) fn await_reset(&mut self, bus: &Bus) -> Result<(), Error> {
        let is_over = || Ok(!bus.has(vf::MAILBOX, vf::MAILBOX_RESETTING | vf::MAILBOX_WAS_RESET)?);
        if !bus.poll(millis(10), is_over)? {
            return Err(Error::HostDown);
        }
        *self = Self::default();
        Ok(())
    }

    /// Reads what the host has sent unasked. Returns whether it has lost this function's set-up.
    pub(super) fn is_forgotten(&mut self, bus: &Bus) -> Result<bool, Error> {
        if self.control(bus)? & (vf::MAILBOX_RESETTING | vf::MAILBOX_WAS_RESET) != 0 {
            return Ok(true);
        }
        if self.has_message(bus)? {
            self.is_forgotten |= self.receive(bus)?[0] & KNOWN == 0;
        }
        Ok(self.is_forgotten)
    }

    pub(super) fn ask(
        &mut self,
        bus: &Bus,
        request: Request,
        argument: u8,
        words: &[u32],
    ) -> Result<Reply, Error> {
        let header = request as u32 | u32::from(argument) << ARGUMENT_SHIFT;
        for _ in 0..ATTEMPTS {
            self.send(bus, header, words)?;
            if !bus.poll(PATIENCE, || self.has_message(bus))? {
                break;
            }
            let [header, words @ ..] = self.receive(bus)?;
            // Only the reply to a reset comes before the host knows the function.
            if header & KNOWN == 0 && request != Request::Reset {
                break;
            } else if header & KIND == request as u32 {
                let is_granted = header & SUCCESS != 0;
                return Ok(Reply { is_granted, words });
            }
        }
        // A reply that comes later could be taken for that to the next request.
        self.is_forgotten = true;
        Err(Error::HostDown)
    }

    fn send(&mut self, bus: &Bus, header: u32, words: &[u32]) -> Result<(), Error> {
        self.own(bus)?;
        if self.news & vf::MAILBOX_HOST_WROTE != 0 {
            self.is_forgotten |= !bus.has(vf::MESSAGE.at(0), KNOWN)?;
            self.news &= !vf::MAILBOX_HOST_WROTE;
        }
        for (register, word) in vf::MESSAGE.iter().zip([header].iter().chain(words)) {
            bus.write(register, *word);
        }
        bus.write(vf::MAILBOX, vf::MAILBOX_REQUEST);
        Ok(())
    }

    fn receive(&mut self, bus: &Bus) -> Result<[u32; 5], Error> {
        self.own(bus)?;
        self.news &= !vf::MAILBOX_HOST_WROTE;
        let mut message = [0; 5];
        for (word, register) in message.iter_mut().zip(vf::MESSAGE.iter()) {
            *word = bus.read(register)?;
        }
        bus.write(vf::MAILBOX, vf::MAILBOX_ACKNOWLEDGE);
        Ok(message)
    }

    fn own(&mut self, bus: &Bus) -> Result<(), Error> {
        let is_ours = || {
            bus.write(vf::MAILBOX, vf::MAILBOX_OURS);
            Ok(self.control(bus)? & vf::MAILBOX_OURS != 0)
        };
        bus.poll(PATIENCE, is_ours)?
            .then_some(())
            .ok_or(Error::HostDown)
    }

    fn has_message(&mut self, bus: &Bus) -> Result<bool, Error> {
        Ok(self.control(bus)? & vf::MAILBOX_HOST_WROTE != 0)
    }

    fn control(&mut self, bus: &Bus) -> Result<u32, Error> {
        let control = bus.read(vf::MAILBOX)?;
        self.news |= control & (vf::MAILBOX_HOST_WROTE | vf::MAILBOX_WAS_RESET);
        Ok(control | self.news)
    }

    /// The host's reply to a reset says that all before it is over.
    pub(super) fn remember(&mut self) {
        self.is_forgotten = false;
    }
}
