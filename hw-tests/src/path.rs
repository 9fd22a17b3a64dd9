//! A distant host, at the end of a path that loses, delays, reorders and repeats TCP segments.
//!
//! ```text
//!  router ── TAP ── a thread that impairs ── TAP ── far host
//! ```

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, Ipv6Packet};
use usnet_tapdev::{Route, Tap, TapOptions};

use crate::Host;

/// The far host. The router answers ARP for it, so the rest of 192.0.2.0/24 needs no route.
pub const FAR_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 130);
/// The far host.
pub const FAR_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 2);
const ROUTER_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 129);
const ROUTER_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 1);
const INTERFACE: &str = "path";
/// Long enough that no frame is lost but those that the path chooses to lose.
const QUEUE_LEN: u32 = 16_384;
const BATCH: usize = 64;
/// How often an idle path looks whether it should end.
const IDLE_WAIT: Duration = Duration::from_millis(50);

/// What a [`Path`] does to TCP segments, alike in both directions. Chances are from 0 to 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// Seeds the choice of victims.
    pub seed: u64,
    /// The chance that a segment vanishes.
    pub loss: f64,
    /// The chance that it arrives twice.
    pub duplication: f64,
    /// The chance that it takes up to twice as long.
    pub reordering: f64,
    /// The time one way.
    pub delay: Duration,
    /// Longer packets from the router vanish, with no ICMP error.
    pub black_hole_above: Option<usize>,
}

/// What a [`Path`] has done so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// Segments dropped, for each direction: from the router, then towards it.
    pub lost: [u64; 2],
    /// The longest IP packet that was carried from the router.
    pub longest: usize,
}

/// A host behind a router. The path is cut on drop.
pub struct Path {
    /// An ordinary Linux host, with [`FAR_V4`] and [`FAR_V6`].
    pub far: Host,
    router: Host,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    tally: Mutex<Tally>,
    is_cut: AtomicBool,
}

impl Path {
    /// Makes `router` the way to a new host.
    #[track_caller]
    pub fn behind(router: &Host, faults: Faults) -> Self {
        let far = Host::new("far");
        for (name, value) in [
            ("net.ipv4.ip_forward", "1"),
            ("net.ipv6.conf.all.forwarding", "1"),
            ("net.ipv4.conf.all.proxy_arp", "1"),
        ] {
            router.sysctl(name, value);
        }
        for link in router.netlink().links().unwrap() {
            router.sysctl(&format!("net.ipv4.neigh.{}.proxy_delay", link.name), "0");
        }
        let taps = [
            plug_in(router, ROUTER_V4, ROUTER_V6),
            plug_in(&far, FAR_V4, FAR_V6),
        ];
        for gateway in [ROUTER_V4.into(), ROUTER_V6.into()] {
            let route = Route::default_via(far.link(INTERFACE).index, gateway);
            far.netlink().add_route(&route).unwrap();
        }
        let shared = Arc::new(Shared::default());
        let carrier = Carrier {
            taps,
            faults,
            random: fastrand::Rng::with_seed(faults.seed),
            under_way: BTreeMap::new(),
            serial: 0,
            shared: Arc::clone(&shared),
        };
        Self {
            far,
            router: router.clone(),
            shared,
            thread: Some(thread::spawn(|| carrier.run())),
        }
    }

    /// Lowers the router's MTU towards the far host, which does not learn of it.
    pub fn narrow(&self, mtu: u32) {
        let index = self.router.link(INTERFACE).index;
        self.router.netlink().set_mtu(index, mtu).unwrap();
    }

    /// What it has done so far.
    pub fn tally(&self) -> Tally {
        *self.shared.tally.lock().unwrap()
    }
}

impl Drop for Path {
    fn drop(&mut self) {
        self.shared.is_cut.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// The interface has no offloads, so the kernel hands over each segment by itself.
fn plug_in(host: &Host, v4: Ipv4Addr, v6: Ipv6Addr) -> Tap {
    let tap = host.run(|| Tap::open(INTERFACE, TapOptions::default()).unwrap());
    let index = host.link(INTERFACE).index;
    host.netlink().set_queue_len(index, QUEUE_LEN).unwrap();
    host.configure(INTERFACE, &[&format!("{v4}/25"), &format!("{v6}/64")]);
    tap
}

struct Carrier {
    /// The router's, then the far host's.
    taps: [Tap; 2],
    faults: Faults,
    random: fastrand::Rng,
    /// Each frame and the end that it is bound for, by its time of arrival.
    under_way: BTreeMap<(Instant, u64), (usize, Vec<u8>)>,
    serial: u64,
    shared: Arc<Shared>,
}

impl Carrier {
    fn run(mut self) {
        let mut buffer = vec![0; 1 << 16];
        while !self.shared.is_cut.load(Ordering::Relaxed) {
            self.wait();
            for from in 0..2 {
                for _ in 0..BATCH {
                    match self.taps[from].recv(&mut buffer) {
                        Ok((len, _)) => self.impair(from, &buffer[..len]),
                        Err(_) => break,
                    }
                }
            }
            let now = Instant::now();
            while let Some(first) = self.under_way.first_entry().filter(|e| e.key().0 <= now) {
                let (to, frame) = first.remove();
                // It fails while the interface is down, as a cable would.
                let _ = self.taps[to].send(&frame);
            }
        }
    }

    fn wait(&self) {
        let next = self.under_way.keys().next();
        let timeout = next.map_or(IDLE_WAIT, |(at, _)| *at - Instant::now());
        let mut taps = (self.taps.each_ref()).map(|tap| PollFd::new(tap, PollFlags::IN));
        // An interruption only makes for an early turn.
        let _ = poll(&mut taps, Some(&timeout.try_into().unwrap()));
    }

    fn impair(&mut self, from: usize, frame: &[u8]) {
        let Some(len) = tcp_packet_len(frame) else {
            return self.carry(from, frame, Duration::ZERO);
        };
        let faults = self.faults;
        let is_too_long = from == 0 && faults.black_hole_above.is_some_and(|most| len > most);
        let mut tally = self.shared.tally.lock().unwrap();
        if is_too_long || self.random.f64() < faults.loss {
            tally.lost[from] += 1;
            return;
        } else if from == 0 {
            tally.longest = tally.longest.max(len);
        }
        drop(tally);
        for _ in 0..=u8::from(self.random.f64() < faults.duplication) {
            let is_late = self.random.f64() < faults.reordering;
            let lateness = if is_late { self.random.f64() } else { 0.0 };
            self.carry(from, frame, faults.delay.mul_f64(1.0 + lateness));
        }
    }

    fn carry(&mut self, from: usize, frame: &[u8], delay: Duration) {
        self.serial += 1;
        let arrival = (Instant::now() + delay, self.serial);
        self.under_way.insert(arrival, (1 - from, frame.to_vec()));
    }
}

fn tcp_packet_len(frame: &[u8]) -> Option<usize> {
    let frame = EthernetFrame::new_checked(frame).ok()?;
    let packet = frame.payload();
    let protocol = match frame.ethertype() {
        EthernetProtocol::Ipv4 => Ipv4Packet::new_checked(packet).ok()?.next_header(),
        EthernetProtocol::Ipv6 => Ipv6Packet::new_checked(packet).ok()?.next_header(),
        _ => return None,
    };
    (protocol == IpProtocol::Tcp).then_some(packet.len())
}
