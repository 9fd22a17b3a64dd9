//! The nearest thing to a card that Linux has without one.
//!
//! Frames come in by a veth that is polled, with GRO, by a thread on the server's core. They leave
//! by a TAP, which only puts them on a ring: a veth would do the client's receiving on that core.

use std::io::IoSlice;
use std::os::fd::AsRawFd;

use nix::sys::socket::{MsgFlags, MultiHeaders, sendmmsg};
use socket2::Socket;
use usnet_hw_tests::{Host, SERVER_V4, command, ready};
use usnet_packet::{Checksum, Layout, Offload, ethernet};
use usnet_tapdev::{Tap, TapOptions};

use super::generator::{self, Load};
use super::{Cable, SERVER_MAC, napi};
use crate::site::Job;

const BATCH: usize = 64;

pub(super) fn generate((load, job): (Load, Job)) {
    let server = Host::here();
    let options = TapOptions {
        persistent: false,
        offloads: true,
    };
    let out = Tap::open("out", options).unwrap();
    let (mut netlink, inward) = (server.netlink(), napi::unique_name());
    server.join(&inward, &server, "generator");
    for name in ["out", &inward] {
        (netlink.set_mac(server.link(name).index, SERVER_MAC)).unwrap();
    }
    (netlink.set_queue_len(server.link("out").index, 4096)).unwrap();
    server.sysctl("net.ipv4.conf.all.rp_filter", "0");
    server.sysctl(&format!("net.ipv4.conf.{inward}.rp_filter"), "0");
    server.sysctl("net.ipv4.tcp_syncookies", "1");
    server.configure("out", &[&format!("{SERVER_V4}/24")]);
    server.configure(&inward, &[]);
    server.configure("generator", &[]);
    for line in [
        "ethtool -K generator tso off".into(),
        // A veth's ring holds 256 frames, and ours 2,048.
        "tc qdisc add dev generator root pfifo limit 2048".into(),
        format!("ethtool -K {inward} gro on"),
    ] {
        assert!(server.output(&mut command(&line)).status.success());
    }
    napi::poll_on_first_core(&inward);

    let inward = server.offloading_sender("generator");
    inward.set_send_buffer_size(4 << 20).unwrap();
    let cable = KernelCable {
        inward,
        out,
        frames: vec![Vec::new(); BATCH],
        queued: 0,
        headers: MultiHeaders::preallocate(BATCH, None),
    };
    ready();
    generator::run(load, job, cable);
}

struct KernelCable {
    inward: Socket,
    out: Tap,
    frames: Vec<Vec<u8>>,
    queued: usize,
    headers: MultiHeaders<()>,
}

impl Cable for KernelCable {
    const SEGMENTS: bool = true;

    fn send(&mut self, parts: [&[u8]; 3], offload: Offload) {
        // Linux expects a neighbour's answer on the interface that it asked by.
        if ethernet::Header::parse(parts[0]).is_some_and(|it| it.ether_type == ethernet::ARP) {
            return self.out.send(parts[0]).unwrap();
        }
        let layout = Layout::parse(parts[0], parts.iter().map(|part| part.len()).sum()).unwrap();
        let frame = &mut self.frames[self.queued];
        frame.clear();
        frame.extend(virtio_header(layout, offload));
        parts.iter().for_each(|part| frame.extend(*part));
        self.queued += 1;
        if self.queued == BATCH {
            self.flush();
        }
    }

    fn flush(&mut self) {
        let frames = self.frames[..std::mem::take(&mut self.queued)].iter();
        let frames: Vec<_> = frames.map(|frame| [IoSlice::new(frame)]).collect();
        if !frames.is_empty() {
            let (socket, to) = (self.inward.as_raw_fd(), [None; BATCH]);
            // A full ring loses frames, as a card's does.
            let _ = sendmmsg(
                socket,
                &mut self.headers,
                &frames,
                to,
                [],
                MsgFlags::empty(),
            );
        }
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Option<usize> {
        self.out.recv(buffer).ok().map(|(len, _)| len)
    }
}

/// Says that the checksum is pending, which spares Linux the check as a card would.
fn virtio_header(layout: Layout, offload: Offload) -> [u8; 10] {
    const NEEDS_CHECKSUM: u8 = 1;
    const GSO_TCPV4: u8 = 1;
    debug_assert_eq!(offload.checksum, Checksum::Pending);
    let fields = [
        layout.payload_offset(),
        offload.segment_size.into(),
        layout.transport_offset(),
        layout.checksum_offset().unwrap(),
    ];
    let fields = fields.map(|field| u16::try_from(field).unwrap().to_ne_bytes());
    let mut header = [0; 10];
    header[0] = NEEDS_CHECKSUM;
    header[1] = GSO_TCPV4 * u8::from(offload.segment_size > 0);
    header[2..].copy_from_slice(fields.as_flattened());
    header
}
