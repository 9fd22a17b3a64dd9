//! Connects the [`Driver`] to the engine and to the descriptors on which threads sleep.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use usnet_channel::{ServiceEnd, Wait};

use super::driver::{Awaited, Driver, Io};
use super::poller::Token;
use super::{Runtime, State};
use crate::device::Device;
use crate::engine::Engine;

pub(super) struct Wiring<'a> {
    runtime: &'a Runtime,
    engine: &'a mut Engine,
}

impl Runtime {
    /// The driver, and the argument that its methods take.
    #[inline]
    pub(super) fn driver<'a>(&'a self, state: &'a mut State) -> (&'a mut Driver, Wiring<'a>) {
        let wiring = Wiring {
            runtime: self,
            engine: &mut state.engine,
        };
        (&mut state.driver, wiring)
    }

    /// Gives the stack a device of its own, in place of the daemon.
    pub(crate) fn plug(&self, device: Device, channel: ServiceEnd) -> io::Result<()> {
        self.bell.add(&device, Token::Bell, false)?;
        let mut state = self.lock_now();
        state.engine.plug(channel, Some(device));
        let (driver, io) = self.driver(&mut state);
        driver.replace_channel(io);
        self.finish(state, false);
        Ok(())
    }
}

impl Io for Wiring<'_> {
    fn receive(&mut self) {
        self.runtime.receive_frames(self.engine);
    }

    fn transmit(&mut self) {
        self.engine.transmit();
    }

    fn deadline(&self) -> Duration {
        self.engine.deadline()
    }

    fn awaited(&self) -> Awaited {
        match self.engine.ip.wait() {
            Wait::Frames if self.engine.can_acks_wait() => Awaited::FramesButAcks,
            Wait::Frames => Awaited::Frames,
            Wait::FramesOrRoom => Awaited::FramesOrRoom,
        }
    }

    fn arm(&mut self) -> bool {
        self.engine.arm()
    }

    fn disarm(&mut self) {
        self.engine.disarm();
    }

    fn take_ring(&mut self) {
        self.runtime.bell.clear();
    }

    fn set_background_listens(&mut self, listens: bool) {
        let Runtime { events, bell, .. } = self.runtime;
        events.listen(bell.as_fd(), Token::Bell, listens);
    }

    fn wake_leader(&mut self) {
        self.runtime.bell.interrupt();
    }

    fn wake_background(&mut self) {
        self.runtime.events.interrupt();
    }
}
