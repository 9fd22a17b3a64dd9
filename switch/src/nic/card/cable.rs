//! The software card's cable: a TAP interface, and a thread that carries frames between the two.

use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use usnet_ixgbe_slot::model;
use usnet_packet::MAX_FRAME_LEN;
use usnet_tapdev::Tap;

use super::background::{Alarm, Background};

/// Frames towards the card before those from it get their turn.
const BUDGET: usize = 64;

pub(super) struct Cable {
    card: model::Card,
    tap: Arc<Tap>,
    is_plugged: Cell<bool>,
    thread: Background,
}

impl Cable {
    pub(super) fn spawn(card: model::Card, tap: Tap) -> io::Result<Self> {
        let tap = Arc::new(tap);
        let ends = (card.clone(), Arc::clone(&tap));
        let thread = Background::spawn("cable", move |alarm| carry(&ends.0, &ends.1, alarm))?;
        let cable = Self {
            card,
            tap,
            is_plugged: Cell::new(true),
            thread,
        };
        cable.follow_far_end();
        Ok(cable)
    }

    /// Gives the card a link partner for as long as the interface is up. No event says when it
    /// goes down, so call this now and then.
    pub(super) fn follow_far_end(&self) {
        let is_up = self.tap.is_up();
        if self.is_plugged.replace(is_up) != is_up {
            self.card.set_partner(is_up.then_some(model::Speed::G10));
            self.thread.wake();
        }
    }

    /// Whether the interface has been deleted.
    pub(super) fn is_cut(&self) -> bool {
        self.thread.has_ended()
    }

    /// How many of the card's rules the driver has broken.
    pub(super) fn violations(&self) -> u64 {
        self.card.violations().len() as u64
    }
}

fn carry(card: &model::Card, tap: &Tap, alarm: &Alarm) {
    let mut buffer = vec![0; MAX_FRAME_LEN];
    loop {
        let next_timer = card.poll();
        // What the far end does not take, being down, is lost as on any wire.
        card.transmit(|frame| drop(tap.send(frame)));

        // Unlike a wire, the cable waits for room: it shares a CPU with the driver.
        for _ in (0..BUDGET).take_while(|_| card.has_room()) {
            match tap.recv(&mut buffer) {
                Ok((len, _)) => card.receive(&buffer[..len]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {}
                Err(error) => return log::error!("cannot read {}: {error}", tap.name()),
            }
        }
        let both = [card.cable_event(), tap.as_fd()];
        let watched = if card.has_room() { &both } else { &both[..1] };
        if !alarm.sleep(watched, next_timer) {
            return;
        }
    }
}
