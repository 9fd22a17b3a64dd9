//! Checks that need no cable, and so run alike on the software card and on a real one.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use usnet_ixgbe::{Card, Config, Device, Filters, ForeignMemory, Multicast, Packet, Queue, Stats};

use crate::frames::{self, Flow, bytes_of, flows, pattern, raw};

type Check = fn(&mut Loopback) -> Result<()>;

pub(crate) const CHECKS: [(&str, Check); 11] = [
    ("frames of every size come back intact", every_size),
    (
        "short frames are padded, impossible ones refused",
        odd_sizes,
    ),
    ("jumbo frames pass at MTU 9000", jumbo),
    ("the card fills in checksums", transmit_checksums),
    ("the card checks checksums", receive_checksums),
    ("the card segments TCP", segmentation),
    (
        "payload leaves from read-only foreign memory",
        foreign_payload,
    ),
    ("RSS spreads flows over the queues", rss),
    ("filters pass what was asked for and no more", filters),
    ("a frame raises its queue's interrupt", interrupt),
    ("the counters agree with the traffic", counters),
];

const PATIENCE: Duration = Duration::from_secs(10);

/// A card with four queues that receives what it sends.
pub(crate) struct Loopback {
    device: Arc<dyn Device>,
    card: Card,
    queues: Vec<Queue>,
}

/// A frame that has come back.
struct Echo {
    bytes: Vec<u8>,
    queue: usize,
    hash: Option<u32>,
    is_verified: bool,
}

impl Loopback {
    pub(crate) fn start(device: Arc<dyn Device>, mut config: Config) -> Result<Self> {
        config.queues = 4;
        config.loopback = true;
        let (card, queues) = Card::start(Arc::clone(&device), &config)?;
        ensure!(card.link().is_up(), "loopback could not be set up");
        Ok(Self {
            device,
            card,
            queues,
        })
    }

    pub(crate) fn stats(&mut self) -> Result<Stats> {
        self.card.upkeep()?;
        Ok(self.card.stats())
    }

    fn packet(&mut self, frame: &[u8]) -> Result<Packet> {
        self.queues[0]
            .pool
            .copy_of(frame)
            .context("the pool is empty")
    }

    /// Sends packets on the first queue, and waits until `expected` frames have come back.
    fn exchange(&mut self, packets: Vec<Packet>, expected: usize) -> Result<Vec<Echo>> {
        let (mut packets, mut echoes) = (packets, Vec::new());
        self.until("the frames to come back", |queues| {
            let Queue { tx, pool, .. } = &mut queues[0];
            tx.send(pool, &mut packets);
            for (number, queue) in queues.iter_mut().enumerate() {
                let mut batch = Vec::new();
                queue.rx.receive(&mut queue.pool, &mut batch, 64);
                echoes.extend(batch.into_iter().map(|packet| Echo {
                    bytes: bytes_of(&packet),
                    queue: number,
                    hash: packet.rss_hash(),
                    is_verified: packet.is_checksum_verified(),
                }));
            }
            echoes.len() >= expected
        })
        .with_context(|| format!("{} of {expected} came back", echoes.len()))?;
        ensure!(
            echoes.len() == expected,
            "{} frames came back, not {expected}",
            echoes.len()
        );
        Ok(echoes)
    }

    fn exchange_frames(&mut self, sent: &[Vec<u8>], expected: usize) -> Result<Vec<Echo>> {
        let packets = sent.iter().map(|frame| self.packet(frame));
        let packets = packets.collect::<Result<_>>()?;
        self.exchange(packets, expected)
    }

    /// Sends `sent`, and requires exactly `expected` back.
    fn expect(&mut self, sent: &[Vec<u8>], expected: &[Vec<u8>]) -> Result<()> {
        for (echo, frame) in self
            .exchange_frames(sent, expected.len())?
            .iter()
            .zip(expected)
        {
            same(&echo.bytes, frame)?;
        }
        Ok(())
    }

    fn until(&mut self, what: &str, mut is_done: impl FnMut(&mut [Queue]) -> bool) -> Result<()> {
        let deadline = self.device.now() + PATIENCE;
        while !is_done(&mut self.queues) {
            ensure!(self.device.now() < deadline, "timed out waiting for {what}");
            self.device.sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

/// It names no byte of the Ethernet addresses.
fn same(got: &[u8], wanted: &[u8]) -> Result<()> {
    ensure!(
        got.len() == wanted.len(),
        "{} bytes came back, not {}",
        got.len(),
        wanted.len()
    );
    match got
        .iter()
        .zip(wanted)
        .position(|(got, wanted)| got != wanted)
    {
        Some(0..12) => bail!("an address in a frame of {} bytes has changed", got.len()),
        Some(at) => bail!(
            "byte {at} of {} is {:#x}, not {:#x}",
            got.len(),
            got[at],
            wanted[at]
        ),
        None => Ok(()),
    }
}

fn every_size(port: &mut Loopback) -> Result<()> {
    let all: Vec<_> = (60..=1514)
        .map(|len| raw(port.card.mac(), len, len))
        .collect();
    all.chunks(50).try_for_each(|some| port.expect(some, some))
}

fn odd_sizes(port: &mut Loopback) -> Result<()> {
    let before = port.stats()?;
    let sent = [0, 13, 14, 16, 59, 1515, 60].map(|len| raw(port.card.mac(), len, len));
    let padded = [2, 3, 4, 6].map(|at| [&sent[at][..], &[0; 60][sent[at].len()..]].concat());
    port.expect(&sent, &padded)?;
    let refused = port.stats()?.tx_invalid - before.tx_invalid;
    ensure!(
        refused == 3,
        "{refused} frames were counted as invalid, not 3"
    );
    Ok(())
}

fn jumbo(port: &mut Loopback) -> Result<()> {
    port.card.set_mtu(9000)?;
    let sent = [3071, 3072, 3073, 6144, 9014].map(|len| raw(port.card.mac(), len, len));
    port.expect(&sent, &sent)?;
    Ok(port.card.set_mtu(1500)?)
}

fn transport_frames(port: &Loopback) -> Vec<Vec<u8>> {
    let (mac, payload) = (port.card.mac(), pattern(1, 333));
    let both = |flow| {
        [
            frames::tcp(mac, flow, &payload),
            frames::udp(mac, flow, &payload),
        ]
    };
    flows().into_iter().flat_map(both).collect()
}

fn transmit_checksums(port: &mut Loopback) -> Result<()> {
    for frame in transport_frames(port) {
        // The second reuses the context of the first.
        let mut packets = vec![port.packet(&frame)?, port.packet(&frame)?];
        packets
            .iter_mut()
            .for_each(|packet| frames::offload(packet, None));
        for echo in port.exchange(packets, 2)? {
            same(&echo.bytes, &frame)?;
        }
    }
    Ok(())
}

fn receive_checksums(port: &mut Loopback) -> Result<()> {
    for good in transport_frames(port) {
        let mut bad = good.clone();
        bad[200] ^= 1;
        let echoes = port.exchange_frames(&[good, bad], 2)?;
        ensure!(echoes[0].is_verified, "a right checksum was not confirmed");
        ensure!(!echoes[1].is_verified, "a wrong checksum was confirmed");
    }
    Ok(())
}

fn expect_segments(
    port: &mut Loopback,
    mut packet: Packet,
    flow: Flow,
    payload: &[u8],
) -> Result<()> {
    frames::offload(&mut packet, Some(1400));
    let echoes = port.exchange(vec![packet], payload.len().div_ceil(1400))?;
    for (Echo { bytes, .. }, part) in echoes.iter().zip(payload.chunks(1400)) {
        let payload = frames::verified_payload(bytes, flow, part.len());
        same(
            payload.context("a segment has a wrong length or checksum")?,
            part,
        )?;
    }
    Ok(())
}

fn segmentation(port: &mut Loopback) -> Result<()> {
    for flow in flows() {
        for payload in [pattern(2, 1401), pattern(3, 65_000)] {
            let packet = port.packet(&frames::tcp(port.card.mac(), flow, &payload))?;
            expect_segments(port, packet, flow, &payload)?;
        }
    }
    Ok(())
}

fn foreign_payload(port: &mut Loopback) -> Result<()> {
    let contents = pattern(4, 1 << 17);
    let file = frames::shared_file(&contents)?;
    let memory = ForeignMemory::map(port.device.dma_space(), file.as_fd(), contents.len())?;
    let ranges = [70_001..110_000, 5..4000];
    let payload = ranges.clone().map(|range| &contents[range]).concat();

    let mut packet = port.packet(&frames::tcp(port.card.mac(), flows()[0], &payload)[..54])?;
    ensure!(packet.attach(&memory, ranges, 7), "the payload was refused");
    drop(memory);
    expect_segments(port, packet, flows()[0], &payload)?;
    port.until("the card to release the payload", |queues| {
        let Queue { tx, pool, .. } = &mut queues[0];
        tx.reclaim(pool);
        pool.released_tags().eq([7])
    })
}

fn rss(port: &mut Loopback) -> Result<()> {
    let (mut from, to) = flows()[0];
    let known = port.exchange_frames(&[frames::tcp(port.card.mac(), (from, to), &[])], 1)?;
    ensure!(
        known[0].hash == Some(0x51CC_C178),
        "the hash is {:x?}",
        known[0].hash
    );

    let sent = (1000..1064).map(|source_port| {
        from.set_port(source_port);
        frames::tcp(port.card.mac(), (from, to), &[])
    });
    let (sent, mut used): (Vec<_>, _) = (sent.collect(), [false; 4]);
    for Echo { hash, queue, .. } in port.exchange_frames(&sent, 64)? {
        ensure!(
            hash.is_some_and(|hash| hash as usize % 4 == queue),
            "{hash:x?} went to queue {queue}"
        );
        used[queue] = true;
    }
    ensure!(used == [true; 4], "the queues in use are {used:?}");
    Ok(())
}

fn filters(port: &mut Loopback) -> Result<()> {
    let extra: Vec<_> = (0..127).map(|number| [2, 0, 0, 0, 7, number]).collect();
    let (joined, other_group) = ([0x33, 0x33, 0, 0, 0, 1], [1, 0, 0x5E, 0, 0x30, 0x42]);
    let (stranger, own) = ([2, 0, 0, 0, 8, 0], port.card.mac());
    let destinations = [
        stranger,
        extra[0],
        extra[126],
        other_group,
        joined,
        [0xFF; 6],
        own,
    ];
    let sent = destinations.map(|to| raw(to, 0, 60));

    let (mut listed, mut promiscuous) = (Filters::default(), Filters::default());
    (listed.unicast, listed.multicast) = (extra, Multicast::Groups(vec![joined]));
    promiscuous.promiscuous = true;
    for (filters, passing) in [
        (listed, &[1, 2, 4, 5, 6][..]),
        (promiscuous, &[0, 1, 2, 3, 4, 5, 6]),
        (Filters::default(), &[3, 4, 5, 6]),
    ] {
        port.card.set_filters(filters)?;
        let expected: Vec<_> = passing.iter().map(|&at| sent[at].clone()).collect();
        port.expect(&sent, &expected)?;
    }
    Ok(())
}

fn interrupt(port: &mut Loopback) -> Result<()> {
    let is_signalled = |queue: &Queue| {
        poll(
            &mut [PollFd::new(&queue.rx, PollFlags::IN)],
            Some(&Timespec::default()),
        ) == Ok(1)
    };
    // Its hash chooses a queue other than the one that sends it.
    let (mut from, to) = flows()[0];
    let (frame, number) = loop {
        from.set_port(from.port() + 1);
        let frame = frames::tcp(port.card.mac(), (from, to), &[]);
        match port.exchange_frames(std::slice::from_ref(&frame), 1)?[0].queue {
            0 => ensure!(from.port() < 2900, "every flow goes to the first queue"),
            number => break (frame, number),
        }
    };
    for _ in 0..3 {
        // Earlier traffic has left a cause behind, which fires as soon as it may.
        for _ in 0..3 {
            port.queues[number].rx.wait(Duration::from_millis(5));
        }
        ensure!(port.queues[number].rx.arm(), "an idle queue has frames");
        ensure!(
            !is_signalled(&port.queues[number]),
            "an idle queue interrupts"
        );
        port.exchange_frames(std::slice::from_ref(&frame), 1)?;
        port.until("the interrupt", |queues| is_signalled(&queues[number]))?;
    }
    Ok(())
}

fn counters(port: &mut Loopback) -> Result<()> {
    let before = port.stats()?;
    let sent = vec![raw(port.card.mac(), 0, 996); 10];
    port.expect(&sent, &sent)?;
    let after = port.stats()?;
    let packets = (
        after.tx_packets - before.tx_packets,
        after.rx_packets - before.rx_packets,
    );
    let bytes = (
        after.tx_bytes - before.tx_bytes,
        after.rx_bytes - before.rx_bytes,
    );
    ensure!(packets == (10, 10), "10 frames counted as {packets:?}");
    ensure!(
        bytes == (10_000, 10_000),
        "10,000 bytes counted as {bytes:?}"
    );
    ensure!(
        after.resets + after.rx_errors == 0,
        "the card had trouble: {after:?}"
    );
    Ok(())
}
