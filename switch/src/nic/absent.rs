//! What stands in for a card that did not start, and for a queue that a card does not have.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use super::{Arrival, Control, Frame, Nic, QueuePair, Receiver, SendError, Status, Transmitter};

/// A card that has failed for `cause`, and moves no frame.
pub(crate) fn open(description: String, cause: String, workers: usize) -> io::Result<Nic> {
    let queue = |_| {
        Ok(QueuePair {
            receiver: Box::new(Silent::new()?),
            transmitter: Box::new(Unplugged),
        })
    };
    Ok(Nic {
        mac: [0; 6],
        queues: (0..workers).map(queue).collect::<io::Result<_>>()?,
        control: Box::new(Failed(Status {
            description,
            failure: Some(cause),
            ..Status::default()
        })),
    })
}

/// A receive queue that never has a frame.
pub(crate) struct Silent(OwnedFd);

impl Silent {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC)?))
    }
}

impl Receiver for Silent {
    fn receive(&mut self, _: &mut dyn FnMut(&[Arrival<'_>])) -> usize {
        0
    }

    fn arm(&mut self) -> bool {
        true
    }
}

impl AsFd for Silent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

struct Unplugged;

impl Transmitter for Unplugged {
    fn has_room(&mut self) -> bool {
        true
    }

    fn send(&mut self, _: &Frame<'_>) -> Result<(), SendError> {
        Err(SendError::LinkDown)
    }

    fn flush(&mut self) -> bool {
        false
    }
}

struct Failed(Status);

impl Control for Failed {
    fn status(&self) -> Status {
        self.0.clone()
    }

    fn set_mtu(&mut self, _: u16) {}
}
