//! A cable between two stacks of one process.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{EventfdFlags, eventfd};
use usnet_packet::Offload;

use crate::counters::Dropped;

/// The most bytes on their way in one direction.
const CAPACITY: usize = 32 << 20;

/// One end of the cable. Its descriptor signals an edge when frames begin to wait.
pub(crate) struct Cable {
    inbound: Arc<Lane>,
    outbound: Arc<Lane>,
}

struct Lane {
    queue: Mutex<Queue>,
    doorbell: OwnedFd,
}

#[derive(Default)]
struct Queue {
    frames: VecDeque<(Vec<u8>, Offload)>,
    bytes: usize,
}

impl Lane {
    fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            queue: Mutex::default(),
            doorbell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        }))
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Cable {
    pub(crate) fn pair() -> io::Result<[Self; 2]> {
        let lanes = [Lane::new()?, Lane::new()?];
        Ok([0, 1].map(|end| Self {
            inbound: lanes[end].clone(),
            outbound: lanes[1 - end].clone(),
        }))
    }

    pub(super) fn send(&self, frame: &[u8], offload: Offload) -> Result<(), Dropped> {
        let mut queue = self.outbound.lock();
        if queue.bytes + frame.len() > CAPACITY {
            return Err(Dropped::SendQueueFull);
        }
        queue.bytes += frame.len();
        queue.frames.push_back((frame.to_vec(), offload));
        if queue.frames.len() == 1 {
            // Only a full counter fails, which takes 2^64 writes.
            let _ = rustix::io::write(&self.outbound.doorbell, &1u64.to_ne_bytes());
        }
        Ok(())
    }

    /// Copies the next frame to `buffer`, which holds the longest. Returns its length.
    pub(super) fn receive(&self, buffer: &mut [u8]) -> Option<(usize, Offload)> {
        let mut queue = self.inbound.lock();
        let (frame, offload) = queue.frames.pop_front()?;
        queue.bytes -= frame.len();
        buffer[..frame.len()].copy_from_slice(&frame);
        Some((frame.len(), offload))
    }
}

impl AsFd for Cable {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inbound.doorbell.as_fd()
    }
}
