//! A switch with a shield, whose peer and kernel do as the input says.
//!
//! It needs no fuzzer, so that the system tests can run it on seeded input.

use std::net::{IpAddr, SocketAddr};
use std::task::Waker;
use std::time::Duration;

use usnet_matcher::{Action, DropReason, LinkId, Local, Matcher, Registry, Rule, StackId};
use usnet_packet::protocol::TCP;
use usnet_packet::tcp::{ACK, FIN, RST, SYN, URG};
use usnet_packet::{Checksum, Layout, Offload, ParsedFrame, ip};
use usnet_shield::{Full, Leg, Legs, Proxy, Settings};

use super::oracle;

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const PEER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
const WIRE: StackId = StackId(1);
const INNER: StackId = StackId(2);
const EXPOSED: u16 = 22;

/// Options that have harmed Linux, among harmless ones.
const OPTIONS: [&[u8]; 8] = [
    &[],
    &[],
    &[2, 4, 5, 180, 1, 3, 3, 7],
    &[2, 4, 0, 88, 1, 1, 4, 2],
    &[1, 1, 8, 10, 0, 0, 0, 1, 0, 0, 0, 0],
    &[1, 1, 5, 10, 0, 0, 0, 1, 0, 0, 0, 2],
    &[30, 4, 1, 1],
    &[34, 2, 1, 1],
];

/// Plays `input`, and returns how many bytes of data the proxy has passed to the kernel.
pub(super) fn play(input: &[u8]) -> usize {
    let mut input = Input(input);
    let mut host = Host::new(input.byte() & 1 == 0);
    while !input.0.is_empty() {
        match input.byte() % 16 {
            0..=5 => host.peer_sends(&mut input),
            6..=10 => host.kernel_sends(&mut input),
            11 => host.router_complains(&mut input),
            12 | 13 => host.subverted_shield_sends(&mut input),
            _ => host.now += Duration::from_micros(1 << (input.byte() % 26)),
        }
        host.run_proxy();
    }
    host.passed
}

struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn pick<T: Copy>(&mut self, values: &[T]) -> T {
        values[usize::from(self.byte()) % values.len()]
    }

    /// Mostly `usual`, so that connections get somewhere.
    fn mostly<T>(&mut self, usual: T, unusual: impl FnOnce(&mut Self) -> T) -> T {
        if self.byte() < 224 {
            usual
        } else {
            unusual(self)
        }
    }
}

/// The peer or the kernel, as far as it takes to answer plausibly.
struct End {
    address: SocketAddr,
    next: u32,
    /// The last frame that it got.
    heard: Vec<u8>,
}

impl End {
    /// A segment for `to` that would go on with the conversation, unless `input` spoils it.
    fn speak(&mut self, to: SocketAddr, input: &mut Input<'_>) -> Vec<u8> {
        let heard = ParsedFrame::parse(&self.heard).ok().filter(|it| it.is(TCP));
        let (usual, acknowledged) = match heard.filter(|it| !it.tcp_flags().any(RST)) {
            None => (SYN, 0),
            Some(heard) => {
                let number =
                    |at: usize| u32::from_be_bytes(*heard.transport()[at..].first_chunk().unwrap());
                let flags = heard.tcp_flags();
                let len =
                    u32::try_from(heard.payload_len()).unwrap() + u32::from(flags.any(SYN | FIN));
                self.next = if flags.any(ACK) { number(8) } else { 1000 };
                (
                    if flags.is_request() { SYN | ACK } else { ACK },
                    number(4).wrapping_add(len),
                )
            }
        };
        let flags = input.mostly(usual, |it| {
            let any = it.byte();
            it.pick(&[ACK | FIN, ACK | URG, RST, SYN, any])
        });
        let mut near = |number: u32| {
            let offset = input.mostly(0, |it| {
                i32::from(it.byte().cast_signed()) << (it.byte() % 24)
            });
            number.wrapping_add_signed(offset).to_be_bytes()
        };
        let numbers = [near(self.next), near(acknowledged)];
        let options = input.mostly(Vec::new(), |it| Vec::from_iter((0..12).map(|_| it.byte())));
        let options = [input.pick(&OPTIONS), &options].concat();
        let words = u8::try_from(5 + options.len() / 4).unwrap();
        let window = input.mostly(0xff, Input::byte);
        let urgent = u8::from(flags & URG != 0);
        let data = vec![7; input.pick(&[0, 1, 100, 1400]) * usize::from(flags & SYN == 0)];
        let parts = [
            &self.address.port().to_be_bytes()[..],
            &to.port().to_be_bytes(),
            numbers.as_flattened(),
            &[words << 4, flags, window, 0, 0, 0, 0, urgent],
            &options,
            &data,
        ];
        let mut header = ip::Header::new(self.address.ip(), to.ip(), TCP);
        header.traffic_class = input.mostly(0, Input::byte);
        header.hop_limit = input.mostly(64, Input::byte);
        header.frame(PEER_MAC, MAC, &parts)
    }
}

#[derive(Default)]
struct Sent(Vec<(Leg, Vec<u8>, Offload)>);

impl Legs for Sent {
    fn send(&mut self, leg: Leg, _: u8, parts: &[&[u8]], offload: Offload) -> Result<(), Full> {
        self.0.push((leg, parts.concat(), offload));
        Ok(())
    }
}

struct Host {
    matcher: Matcher,
    proxy: Proxy,
    peer: End,
    kernel: End,
    now: Duration,
    passed: usize,
}

impl Host {
    fn new(is_v4: bool) -> Self {
        let addresses = match is_v4 {
            true => ["192.0.2.1", "192.0.2.2"],
            false => ["2001:db8::1", "2001:db8::2"],
        };
        let [local, remote] = addresses.map(|text| text.parse::<IpAddr>().unwrap());
        let mut registry = Registry::new(MAC, [1, 2, 3, 4]);
        registry.set_addresses(&[local.into()]);
        let exposed = Rule::listener(TCP, Local::Shared, Some(EXPOSED));
        registry.set_kernel_rules(&[exposed]).unwrap();
        registry.raise_shield(&[]);
        for leg in [WIRE, INNER] {
            registry.add_stack(leg, 0).unwrap();
        }
        registry.set_legs(&[[WIRE, INNER]]);
        let end = |address, port| End {
            address: SocketAddr::new(address, port),
            next: 1000,
            heard: Vec::new(),
        };
        Self {
            matcher: Matcher::for_workers(&registry.table(), vec![Waker::noop().clone()]).remove(0),
            proxy: Proxy::new(Settings::default(), [7; 16]),
            peer: end(remote, 5000),
            kernel: end(local, EXPOSED),
            now: Duration::from_secs(1),
            passed: 0,
        }
    }

    fn peer_sends(&mut self, input: &mut Input<'_>) {
        let frame = self.peer.speak(self.kernel.address, input);
        if input.mostly(true, |_| false) {
            return self.arrive(&frame);
        }
        let (layout, mut pieces) = (Layout::parse(&frame, frame.len()).unwrap(), Vec::new());
        let len = usnet_packet::fragment(&frame, layout, 68, input.byte().into(), &mut pieces);
        pieces.chunks(len).for_each(|piece| self.arrive(piece));
    }

    fn kernel_sends(&mut self, input: &mut Input<'_>) {
        let frame = self.kernel.speak(self.peer.address, input);
        let _ = self.depart(StackId::KERNEL, frame, Offload::NONE);
    }

    fn router_complains(&mut self, input: &mut Input<'_>) {
        let mut header = ip::Header::new(self.peer.address.ip(), self.kernel.address.ip(), 0);
        header.protocol = header.version().icmp();
        let error = [
            input.byte() % 13,
            input.byte() % 8,
            0,
            0,
            0,
            0,
            input.byte(),
            0,
        ];
        let quote = self.peer.heard.get(14..).unwrap_or_default();
        self.arrive(&header.frame(PEER_MAC, MAC, &[&error, &quote[..quote.len().min(200)]]));
    }

    /// A frame that was good enough, with a few bytes of its headers changed and its checksums right.
    fn subverted_shield_sends(&mut self, input: &mut Input<'_>) {
        let mut frame = input.mostly(self.kernel.heard.clone(), |it| {
            self.peer.speak(self.kernel.address, it)
        });
        for _ in 0..=input.byte() % 2 {
            if let Some(byte) = frame.get_mut(usize::from(input.byte() % 100)) {
                *byte ^= 1 << (input.byte() % 8);
            }
        }
        if let Ok(layout) = Layout::parse(&frame, frame.len()) {
            layout.fill_header_checksum(&mut frame);
        }
        let (heard, passed) = (self.kernel.heard.clone(), self.passed);
        let _ = self.depart(INNER, frame, Offload::unsegmented(Checksum::Pending));
        (self.kernel.heard, self.passed) = (heard, passed);
    }

    fn run_proxy(&mut self) {
        let mut sent = Sent::default();
        self.proxy.poll(self.now, &mut sent);
        for (leg, frame, offload) in sent.0 {
            let from = if leg == Leg::Wire { WIRE } else { INNER };
            let outcome = self.depart(from, frame.clone(), offload);
            assert_ne!(outcome, Err(DropReason::BadInnerForm), "{frame:02x?}");
        }
    }

    fn arrive(&mut self, frame: &[u8]) {
        let verdict = (self.matcher).arrive(LinkId::FIRST, frame, Offload::NONE, self.now);
        if let Ok(action) = verdict {
            self.obey(action, frame, Offload::NONE);
        }
    }

    fn depart(
        &mut self,
        from: StackId,
        mut frame: Vec<u8>,
        offload: Offload,
    ) -> Result<(), DropReason> {
        let (len, now) = (frame.len(), self.now);
        let action = (self.matcher).depart(from, LinkId::FIRST, &mut frame, len, offload, now)?;
        self.obey(action, &frame, offload);
        Ok(())
    }

    fn obey(&mut self, action: Action, frame: &[u8], offload: Offload) {
        match action {
            Action::Stack { to, layout, .. } => {
                self.deliver(to, &frame[..layout.frame_len()], offload)
            }
            Action::Wire { .. } => self.peer.heard = frame.to_vec(),
            Action::Outbox => {
                let outbox = self.matcher.outbox();
                let ((frame, offload), stacks) = (outbox.frame(), outbox.stacks().to_vec());
                let frame = frame.to_vec();
                stacks
                    .into_iter()
                    .for_each(|to| self.deliver(to, &frame, offload));
            }
            _ => {}
        }
    }

    fn deliver(&mut self, to: StackId, frame: &[u8], offload: Offload) {
        match to {
            WIRE => self.proxy.receive_from_wire(0, frame, offload, self.now),
            INNER => self.proxy.receive_from_kernel(0, frame, offload, self.now),
            _ => {
                self.passed += oracle::check(frame);
                self.kernel.heard = frame.to_vec();
            }
        }
    }
}
