//! Packets a second between two ports that are cabled to each other.

use std::time::Duration;

use anyhow::{Result, ensure};
use usnet_ixgbe::{Device, Queue};

use crate::{Running, frames};

const FLOOD_TIME: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(5);
const BATCH: usize = 32;

/// Sends the shortest frames as fast as one thread can while it also receives them.
pub(crate) fn flood(
    from: &mut Running,
    to: &mut Running,
    clock: &dyn Device,
    findings: &mut Vec<String>,
) -> Result<()> {
    let mut frame = frames::raw(to.card.mac(), 0, 60);
    frame[6..12].copy_from_slice(&from.card.mac());
    let mut path = Path {
        sender: &mut from.queues[0],
        receiver: &mut to.queues[0],
        frame,
        batch: Vec::new(),
    };

    // Nothing is flooded until a single frame has shown where the cable leads.
    let deadline = clock.now() + PATIENCE;
    while path.receive() == 0 {
        ensure!(
            clock.now() < deadline,
            "no frame arrives; cable the two ports to each other, or name only one"
        );
        path.send(1);
        clock.sleep(Duration::from_millis(100));
    }
    while path.receive() > 0 {}

    let (started, mut sent, mut received) = (clock.now(), 0, 0);
    while clock.now() < started + FLOOD_TIME {
        sent += path.send(BATCH);
        received += path.receive();
    }
    let seconds = (clock.now() - started).as_secs_f64();
    let [sent, received] = [sent, received].map(|frames| frames as f64 / seconds);
    findings.push(format!(
        "{sent:.0} frames of 64 bytes a second were sent, and {received:.0} received, on one thread"
    ));
    ensure!(received > 0.0, "none of the flood arrived");
    Ok(())
}

struct Path<'a> {
    sender: &'a mut Queue,
    receiver: &'a mut Queue,
    frame: Vec<u8>,
    batch: Vec<usnet_ixgbe::Packet>,
}

impl Path<'_> {
    fn send(&mut self, count: usize) -> usize {
        let Queue { tx, pool, .. } = self.sender;
        self.batch
            .extend((0..count).map_while(|_| pool.copy_of(&self.frame)));
        let sent = tx.send(pool, &mut self.batch);
        pool.put_all(&mut self.batch);
        sent
    }

    /// Counts only frames that have arrived intact.
    fn receive(&mut self) -> usize {
        let Queue { rx, pool, .. } = self.receiver;
        rx.receive(pool, &mut self.batch, 2 * BATCH);
        let intact = self
            .batch
            .iter()
            .filter(|packet| packet[..] == self.frame)
            .count();
        pool.put_all(&mut self.batch);
        intact
    }
}
