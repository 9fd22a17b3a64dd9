//! A card whose two rings are channels. As with a real one, the daemon reads each frame where
//! another party has written it, copies each that it sends, and is interrupted if it sleeps.

use std::os::fd::{AsFd, BorrowedFd};

use usnet_channel::{Buffer, Inlet, Outlet, ServiceEnd, Wait};
use usnet_hw_tests::{SERVER_V4, ready};
use usnet_packet::{Checksum, Layout, Offload};
use usnetd::nic::{
    Arrival, FRAMES_PER_TURN, Frame, Nic, QueuePair, Receiver, SendError, Transmitter,
};

use super::generator::{self, Load};
use super::{Cable, SERVER_MAC};
use crate::meeting::{self, Meeting};
use crate::site::Job;
use crate::switch::AlwaysUp;

pub(super) fn generate((load, job): (Load, Job)) {
    let meeting = Meeting::open();
    ready();
    let cable = CardCable {
        to_daemon: meeting.offer_channel().outlet,
        from_daemon: meeting.offer_channel().inlet,
        frame: Vec::new(),
        unshown: 0,
    };
    generator::run(load, job, cable);
}

pub(super) fn daemon(flags: String) {
    let queues = QueuePair {
        receiver: Box::new(ReceiveRing(meeting::take_channel(), Vec::new())),
        transmitter: Box::new(TransmitRing(meeting::take_channel())),
    };
    let nic = Nic {
        mac: SERVER_MAC,
        queues: vec![queues],
        control: Box::new(AlwaysUp),
    };
    ready();
    let line = format!("usnetd run --nic tap:memory --address {SERVER_V4}/24 {flags}");
    let status = usnetd::run_on(nic, line.split_whitespace().map(Into::into));
    panic!("the daemon ended with {status:?}");
}

struct CardCable {
    to_daemon: Outlet,
    from_daemon: Inlet,
    frame: Vec<u8>,
    /// The frames that were sent since the last flush.
    unshown: usize,
}

impl Cable for CardCable {
    const SEGMENTS: bool = false;

    fn send(&mut self, parts: [&[u8]; 3], _: Offload) {
        self.frame.clear();
        parts.iter().for_each(|part| self.frame.extend(*part));
        if let Ok(layout) = Layout::parse(&self.frame, self.frame.len()) {
            layout.finish_checksum(&mut self.frame);
        }
        // A full ring loses the frame, as a card's does.
        let _ = (self.to_daemon).deliver(&self.frame, Offload::unsegmented(Checksum::Verified));
        // A card shows frames as they come, and does not wait for the end of a window.
        self.unshown += 1;
        if self.unshown == FRAMES_PER_TURN {
            self.flush();
        }
    }

    fn flush(&mut self) {
        self.unshown = 0;
        self.to_daemon.flush();
        self.from_daemon.flush();
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Option<usize> {
        let sent = self.from_daemon.peek().unwrap()?;
        let len = sent.len();
        sent.copy_to(0, &mut buffer[..len]);
        self.from_daemon.finish().unwrap();
        Some(len)
    }
}

struct ReceiveRing(ServiceEnd, Vec<(Buffer, Offload)>);

impl Receiver for ReceiveRing {
    fn receive(&mut self, deliver: &mut dyn FnMut(&[Arrival<'_>])) -> usize {
        let Self(end, batch) = self;
        batch.extend(std::iter::from_fn(|| end.receive()).take(FRAMES_PER_TURN));
        let count = batch.len();
        if count > 0 {
            let mut arrivals = [(&[][..], Offload::NONE); FRAMES_PER_TURN];
            for (arrival, (buffer, offload)) in arrivals.iter_mut().zip(&*batch) {
                *arrival = (end.pool().bytes(buffer), *offload);
            }
            deliver(&arrivals[..count]);
            batch.drain(..).for_each(|(buffer, _)| end.recycle(buffer));
            end.flush();
        }
        count
    }

    fn arm(&mut self) -> bool {
        self.0.arm(Wait::Frames)
    }
}

impl AsFd for ReceiveRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

struct TransmitRing(ServiceEnd);

impl Transmitter for TransmitRing {
    fn has_room(&mut self) -> bool {
        self.0.has_room(1)
    }

    fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        let mut buffer = self.0.allocate(frame.len()).ok_or(SendError::Full)?;
        frame.copy_to(0, self.0.pool().bytes_mut(&mut buffer));
        self.0.send(buffer, frame.offload());
        Ok(())
    }

    fn flush(&mut self) -> bool {
        self.0.flush();
        false
    }
}
