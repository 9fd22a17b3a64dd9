//! Sends numbered frames as fast as a port takes them.

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use usnet_ixgbe::{Card, Config, Error, Queue};
use usnet_vfio::PciAddress;

const BATCH: usize = 32;

/// A locally administered address, and the EtherType set aside for experiments.
const DESTINATION: [u8; 6] = [0x02, 0, 0, 0, 0, 0x01];
const ETHER_TYPE: [u8; 2] = [0x88, 0xB5];

/// Sends numbered frames as fast as a port takes them.
#[derive(Parser)]
struct Arguments {
    /// A card that is bound to vfio-pci
    card: PciAddress,
    /// The length of each frame, without its CRC
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u16).range(60..=1514))]
    size: u16,
    /// How many frames to send
    #[arg(long, default_value_t = 100_000_000)]
    count: u64,
}

fn main() -> ExitCode {
    if let Err(error) = run(&Arguments::parse()) {
        eprintln!("generator: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(arguments: &Arguments) -> Result<(), Error> {
    let (mut card, mut queues) =
        Card::start(usnet_ixgbe::open(arguments.card)?, &Config::default())?;
    let Queue { tx, pool, .. } = &mut queues[0];
    println!("{}: waiting for link", card.model());
    while !card.link().is_up() {
        card.wait();
        card.upkeep()?;
    }

    // A new pool is zeroed, so the rest of each frame is too.
    let header = [&DESTINATION[..], &card.mac(), &ETHER_TYPE].concat();
    let (mut numbers, mut batch) = (0..arguments.count, Vec::with_capacity(BATCH));
    let (started, mut last_upkeep, idle_room) = (Instant::now(), Instant::now(), tx.room());
    while !numbers.is_empty() || !batch.is_empty() || tx.room() < idle_room {
        while batch.len() < BATCH
            && let Some(number) = numbers.next()
            && let Some(mut packet) = pool.take(arguments.size.into())
        {
            packet[..14].copy_from_slice(&header);
            packet[14..22].copy_from_slice(&number.to_be_bytes());
            batch.push(packet);
        }
        tx.send(pool, &mut batch);
        if last_upkeep.elapsed() >= Card::UPKEEP_INTERVAL {
            card.upkeep()?;
            last_upkeep = Instant::now();
        }
    }

    let seconds = started.elapsed().as_secs_f64();
    // The last frames are still in the card's own buffer.
    card.wait();
    card.upkeep()?;
    let sent = card.stats().tx_packets;
    println!(
        "sent {sent} frames in {seconds:.2} s: {:.2} Mpps",
        sent as f64 / seconds / 1e6
    );
    Ok(())
}
