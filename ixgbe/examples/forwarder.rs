//! Forwards every frame between two ports without copying it, or back out of a single one.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use usnet_ixgbe::{Card, Config, Error, Queue};
use usnet_vfio::PciAddress;

const BATCH: usize = 32;

/// Forwards every frame between two ports, or back out of a single one.
#[derive(Parser)]
struct Arguments {
    /// One or two cards that are bound to vfio-pci
    #[arg(required = true, num_args = 1..=2)]
    cards: Vec<PciAddress>,
    /// Stop after this long
    #[arg(long)]
    seconds: Option<u64>,
}

fn main() -> ExitCode {
    if let Err(error) = run(&Arguments::parse()) {
        eprintln!("forwarder: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(arguments: &Arguments) -> Result<(), Error> {
    let mut config = Config::default();
    config.filters.promiscuous = true;
    let (mut cards, mut inputs, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
    // In one address space, each card can send from the other's pages.
    for device in usnet_ixgbe::open_together(&arguments.cards)? {
        let (card, mut queues) = Card::start(device, &config)?;
        let Queue { rx, tx, pool, .. } = queues.remove(0);
        cards.push(card);
        inputs.push((rx, pool));
        outputs.push(tx);
    }

    let (started, mut seconds) = (Instant::now(), 0);
    let mut batch = Vec::with_capacity(BATCH);
    while arguments.seconds.is_none_or(|limit| seconds < limit) {
        for ((rx, pool), tx) in inputs.iter_mut().zip(outputs.iter_mut().rev()) {
            rx.receive(pool, &mut batch, BATCH);
            tx.send(pool, &mut batch);
            // What did not fit is dropped.
            pool.put_all(&mut batch);
        }
        // Upkeep can block while a link is set up. A program that minds gives it a thread.
        if started.elapsed() > Duration::from_secs(seconds + 1) {
            seconds += 1;
            for (card, address) in cards.iter_mut().zip(&arguments.cards) {
                let before = card.stats();
                card.upkeep()?;
                let (link, after) = (card.link(), card.stats());
                let received = after.rx_packets - before.rx_packets;
                let sent = after.tx_packets - before.tx_packets;
                println!("{address}: link {link}, {received} frames in, {sent} out");
            }
        }
    }
    Ok(())
}
