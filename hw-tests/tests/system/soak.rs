//! Everything goes wrong at once, again and again, beside transfers that must not notice.
//!
//! A round restarts the daemon, flaps the link, and kills up to 500 services among floods and
//! scribbled rings. `USNET_TEST_SOAK_KILLS` asks for more kills than the usual 50, and has the
//! shield killed once for every 25.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{env, thread};

use smoltcp::wire::{IpProtocol, Ipv4Packet, TcpPacket};
use usnet_channel::control::{Client, Rule};
use usnet_hw_tests::*;
use usnet_packet::Offload;

const USUAL_KILLS: u32 = 50;
const MAX_KILLS_PER_ROUND: u32 = 500;
const KILLS_BETWEEN_FLOODS: u32 = 50;
const KILLS_PER_SHIELD: u32 = 25;
const SURVIVOR_PORT: u16 = 7001;
/// The services on these are killed side by side.
const VICTIM_PORTS: [u16; 5] = [7010, 7011, 7012, 7013, 7014];
const SCRIBBLER_PORT: u16 = 7003;
const KERNEL_PORT: u16 = 7004;
/// What the daemon's allocator and bounded tables may keep. Over a full round, a leak of 16 KiB
/// for each service is more.
const MEMORY_SLACK: u64 = 6 << 20;

#[test]
fn transfers_outlast_every_kind_of_trouble_on_one_worker() {
    soak(1);
}

#[test]
fn transfers_outlast_every_kind_of_trouble_on_four_workers() {
    soak(4);
}

/// The kernel's transfers outlast all trouble but the shield's own death, and then end in a reset.
#[test]
fn the_shield_is_among_the_things_killed() {
    let rounds = (kills() / KILLS_PER_SHIELD).max(2);
    isolated_for(Duration::from_secs(120 + 10 * u64::from(rounds)), || {
        let mut net = Network::model()
            .args(&format!("--workers 2 --kernel-port tcp:{KERNEL_PORT}"))
            .shield()
            .start();
        let _survivor = net.echo_service(SURVIVOR_PORT);
        let exposed = net.server.kernel_echo((SERVER_V4, KERNEL_PORT));
        let remote = net.client.kernel_echo((CLIENT_V4, 7));
        let usnet0 = net.usnet0();
        let activities = [
            Activity::transfer(net.client.connect((SERVER_V4, SURVIVOR_PORT))),
            Activity::repeat(move |_| expect_the_shields_segment(&usnet0)),
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..rounds {
            eprintln!("round {round}");
            let streams = [net.client.connect(exposed), net.server.connect(remote)];
            streams.iter().for_each(|stream| check_echo(stream, 0, 1));
            let transfers = streams.map(Activity::transfer_until_reset);
            let all_go_on =
                || (activities.iter().chain(&transfers)).for_each(Activity::expect_progress);
            all_go_on();
            net.kill_daemon();
            net.start_daemon();
            flood(&net, &mut random);
            kill_in_mid_transfer(&net, VICTIM_PORTS[0], random.u64(..));
            all_go_on();

            let baseline = Holdings::of(&net);
            let pid = net.signal_shield(Signal::KILL);
            transfers.into_iter().for_each(Activity::expect_reset);
            eventually("another shield", || net.shield_pid() != pid);
            // The flows have ended with their connections.
            eventually("the baseline", || {
                Holdings::now(&net).counts[..4] == baseline.counts[..4]
            });
            assert_eq!(net.status()["drops"]["bad_inner_form"], 0);
        }
    });
}

fn kills() -> u32 {
    env::var("USNET_TEST_SOAK_KILLS").map_or(USUAL_KILLS, |kills| {
        let kills = kills.trim().parse();
        kills.expect("USNET_TEST_SOAK_KILLS must be a number")
    })
}

fn soak(workers: usize) {
    let kills = kills();
    let rounds = kills.div_ceil(MAX_KILLS_PER_ROUND).max(2);
    isolated_for(Duration::from_secs(120 + u64::from(kills)), || {
        let mut net = Network::model()
            .args(&format!("--workers {workers}"))
            .start();
        let _survivor = net.echo_service(SURVIVOR_PORT);
        net.server.kernel_echo((SERVER_V4, KERNEL_PORT));
        let remote = net.client.kernel_echo((CLIENT_V4, 7));
        let usnet0 = net.usnet0();
        let activities = [
            Activity::transfer(net.client.connect((SERVER_V4, SURVIVOR_PORT))),
            Activity::transfer(net.server.connect(remote)),
            Activity::repeat(move |_| expect_a_reply(&usnet0, remote)),
        ];
        let all_go_on = || activities.iter().for_each(Activity::expect_progress);

        // Linux drops a handshake that is unfinished when its interface goes.
        all_go_on();

        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..rounds {
            eprintln!("round {round}, with {} kills", kills.div_ceil(rounds));
            net.kill_daemon();
            net.start_daemon();
            all_go_on();
            flood(&net, &mut random);
            all_go_on();
            let baseline = Holdings::of(&net);

            net.set_cable(false);
            thread::sleep(Duration::from_millis(random.u64(..100)));
            net.set_cable(true);
            all_go_on();
            for kill in (0..kills.div_ceil(rounds)).step_by(VICTIM_PORTS.len()) {
                thread::scope(|scope| {
                    for port in VICTIM_PORTS {
                        let (net, seed) = (&net, random.u64(..));
                        scope.spawn(move || kill_in_mid_transfer(net, port, seed));
                    }
                });
                if kill.is_multiple_of(KILLS_BETWEEN_FLOODS) {
                    scribble(&net, random.u64(..));
                    flood(&net, &mut random);
                }
            }
            all_go_on();
            baseline.expect_again(&net);
        }
    });
}

/// Something that a thread does over and over until the test ends.
struct Activity {
    count: Arc<AtomicU64>,
    thread: thread::JoinHandle<()>,
}

impl Activity {
    fn repeat(mut action: impl FnMut(u64) + Send + 'static) -> Self {
        let count = Arc::new(AtomicU64::new(0));
        let counter = Arc::clone(&count);
        let thread = thread::spawn(move || {
            loop {
                action(counter.load(Ordering::Relaxed));
                counter.fetch_add(1, Ordering::Relaxed);
            }
        });
        Self { count, thread }
    }

    /// Verified echoes, with pauses that leave the processor to the trouble.
    fn transfer(stream: TcpStream) -> Self {
        Self::repeat(move |seed| {
            check_echo(&stream, seed, 30_000);
            thread::sleep(Duration::from_millis(10));
        })
    }

    /// Like [`Self::transfer`], until the connection is reset. No byte before that may be wrong.
    fn transfer_until_reset(mut stream: TcpStream) -> Self {
        let count = Arc::new(AtomicU64::new(0));
        let counter = Arc::clone(&count);
        let thread = thread::spawn(move || {
            let (mut pattern, mut sent, mut echoed) = (Pattern::new(1), [0; 8000], [0; 8000]);
            let error = loop {
                pattern.fill(&mut sent);
                match (stream.write_all(&sent)).and_then(|()| stream.read_exact(&mut echoed)) {
                    Ok(()) => assert_eq!(sent, echoed),
                    Err(error) => break error,
                }
                counter.fetch_add(1, Ordering::Relaxed);
                thread::sleep(Duration::from_millis(10));
            };
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        });
        Self { count, thread }
    }

    fn expect_reset(self) {
        self.thread.join().unwrap();
    }

    /// Waits until the action has been done once from start to end.
    fn expect_progress(&self) {
        let before = self.count.load(Ordering::Relaxed);
        eventually("the transfers to go on", || {
            assert!(!self.thread.is_finished(), "a background check failed");
            self.count.load(Ordering::Relaxed) > before + 1
        });
    }
}

/// The next IP packet that the kernel gets must be of its own connection to `remote`.
fn expect_a_reply(usnet0: &Wire, remote: SocketAddr) {
    let frame = usnet0.expect("a reply", |frame| !packet::is_link_upkeep(frame));
    let ip = Ipv4Packet::new_checked(&frame[14..]).ok();
    let ip = ip
        .filter(|ip| ip.version() == 4 && ip.next_header() == IpProtocol::Tcp && !ip.more_frags());
    let source = ip.map(|ip| {
        (
            ip.src_addr(),
            TcpPacket::new_unchecked(ip.payload()).src_port(),
        )
            .into()
    });
    assert_eq!(source, Some(remote), "the kernel got {frame:02x?}");
}

/// The next IP packet that the kernel gets must be TCP whose only options are the shield's.
fn expect_the_shields_segment(usnet0: &Wire) {
    let frame = usnet0.expect("a segment", |frame| !packet::is_link_upkeep(frame));
    let ip = Ipv4Packet::new_checked(&frame[14..]).unwrap();
    let header = (ip.next_header(), ip.ident(), ip.header_len());
    assert_eq!(header, (IpProtocol::Tcp, 0, 20), "{frame:02x?}");
    let segment = TcpPacket::new_checked(ip.payload()).unwrap();
    let has_sack = segment.selective_ack_permitted().unwrap()
        || segment.selective_ack_ranges().unwrap()[0].is_some();
    assert!(!has_sack, "{frame:02x?}");
}

/// What the daemon holds on behalf of services.
struct Holdings {
    counts: [(&'static str, usize); 5],
    memory: u64,
}

impl Holdings {
    /// Waits out whatever is passing, such as the daemon's last status request.
    fn of(net: &Network) -> Self {
        let mut last = Self::now(net);
        eventually("the daemon to settle", || {
            std::mem::replace(&mut last, Self::now(net)).counts == last.counts
        });
        last
    }

    fn now(net: &Network) -> Self {
        let daemon = net.daemon();
        thread::sleep(Duration::from_millis(50));
        let (descriptors, status) = (daemon.open_descriptors(), net.status());
        let number = |key: &str| usize::try_from(status[key].as_u64().expect(key)).unwrap();
        Self {
            counts: [
                ("descriptors", descriptors),
                ("shared mappings", daemon.mappings()),
                ("services", status["services"].as_array().unwrap().len()),
                ("claims", number("claims")),
                ("flows", number("flows")),
            ],
            memory: private_bytes(daemon),
        }
    }

    fn expect_again(&self, net: &Network) {
        eprintln!("baseline: {:?}, {} bytes", self.counts, self.memory);
        eventually("the baseline", || {
            let now = Self::now(net);
            eprintln!("now:      {:?}, {} bytes", now.counts, now.memory);
            now.counts == self.counts && now.memory <= self.memory + MEMORY_SLACK
        });
    }
}

/// Shared pages are left out: their pools have a fixed size, and fill as they are first touched.
fn private_bytes(process: &Process) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let mut words = status
        .split_whitespace()
        .skip_while(|&word| word != "RssAnon:");
    words.nth(1).unwrap().parse::<u64>().unwrap() << 10
}

/// Starts a service that sends without end, and kills it once some of that has arrived.
fn kill_in_mid_transfer(net: &Network, port: u16, seed: u64) {
    let victim = net.server.spawn_with((port, seed), |(port, seed)| {
        let listener = usnet_sockets::TcpListener::bind((SERVER_V4, port)).unwrap();
        ready();
        send_pattern(listener.accept().unwrap().0, seed, u64::MAX);
    });
    let stream = net.client.connect((SERVER_V4, port));
    expect_pattern(&stream, seed, 1 + seed % 20_000);
    victim.kill();
}

/// SYNs for a service, the kernel and nobody, and fragments whose rest never comes.
fn flood(net: &Network, random: &mut fastrand::Rng) {
    let cable = net.cable();
    for _ in 0..200 {
        let from = (
            Ipv4Addr::new(192, 0, 2, random.u8(100..200)),
            random.u16(1..),
        );
        for port in [SURVIVOR_PORT, KERNEL_PORT, random.u16(10_000..30_000)] {
            cable.send(&net.frame(&packet::syn(from, (SERVER_V4, port))));
        }
        let datagram = packet::udp(from, (SERVER_V4, KERNEL_PORT), &[0; 4000]);
        let mut fragments = packet::fragments(&datagram, random.u16(..), 1480);
        // One in three keeps all its fragments, and must not get through either.
        random.shuffle(&mut fragments);
        fragments.truncate(random.usize(1..=3));
        fragments
            .iter()
            .for_each(|fragment| cable.send(&net.frame(fragment)));
    }
}

/// Runs a service that opens flows and then fills its rings with noise, while replies arrive.
fn scribble(net: &Network, seed: u64) {
    let scribbler = net.server.spawn_with((seed, net.server_mac()), scribbler);
    let reply = packet::udp((CLIENT_V4, 9000), (SERVER_V4, SCRIBBLER_PORT), b"reply");
    let (cable, reply) = (net.cable(), net.frame(&reply));
    for _ in 0..5 {
        scribbler.tell(&());
        (0..20).for_each(|_| cable.send(&reply));
        scribbler.hear::<()>();
    }
}

fn scribbler((seed, mac): (u64, [u8; 6])) {
    let mut client = Client::connect(Path::new(CONTROL_SOCKET)).unwrap();
    let mut end = client.attach(usnet_channel::MIN_PAGES).unwrap();
    let proof = UdpSocket::bind((SERVER_V4, SCRIBBLER_PORT)).unwrap();
    let mut rule = Rule::port(
        IpProtocol::Udp.into(),
        Some(SERVER_V4.into()),
        SCRIBBLER_PORT,
    );
    rule.replies_only = true;
    client.claim(&[rule], &[proof.as_fd()]).unwrap();
    let mut send = |port| {
        let datagram = packet::udp((SERVER_V4, SCRIBBLER_PORT), (CLIENT_V4, port), b"request");
        let frame = [&CLIENT_MAC[..], &mac, &[0x08, 0x00], &datagram].concat();
        let mut buffer = end.allocate(frame.len()).unwrap();
        end.pool().bytes_mut(&mut buffer).copy_from_slice(&frame);
        end.send(buffer, Offload::NONE);
    };
    (9000..9010).for_each(&mut send);
    end.flush();
    eventually("the flows", || end.is_drained());
    ready();

    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let channel = maps
        .lines()
        .find(|line| line.contains("usnet-channel"))
        .unwrap();
    let mut bounds = channel
        .split(['-', ' '])
        .map(|hex| u64::from_str_radix(hex, 16).unwrap());
    let (start, stop) = (bounds.next().unwrap(), bounds.next().unwrap());
    let memory = File::options().write(true).open("/proc/self/mem").unwrap();
    let pool_len = usnet_channel::MIN_PAGES as usize * usnet_channel::PAGE_SIZE;
    let mut rings = vec![0; usize::try_from(stop - start).unwrap() - pool_len];
    let mut random = fastrand::Rng::with_seed(seed);
    loop {
        hear::<()>();
        // Small numbers pass more of the switch's checks than large ones.
        let limit = [1, 1 << 6, 1 << 24, u64::MAX][random.usize(..4)];
        rings
            .as_chunks_mut()
            .0
            .fill_with(|| random.u64(..=limit).to_ne_bytes());
        memory.write_all_at(&rings, start).unwrap();
        tell(&());
    }
}
