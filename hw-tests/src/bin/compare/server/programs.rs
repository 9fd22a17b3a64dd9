//! The servers that only these rows have.

use std::io::{IoSlice, IoSliceMut, Read};
use std::os::fd::AsRawFd;

use nix::sys::socket::{MsgFlags, MultiHeaders, SockaddrIn, recvmmsg, sendmmsg};
use usnet_hw_tests::{Pattern, hear, ready};

use crate::blocking::{BULK_CHUNK, Sockets};
use crate::site::Job;

const BATCH: usize = 64;

/// Reads one stream, and verifies it.
pub(crate) fn sink<S: Sockets>(job: Job) {
    let mut incoming = S::listen(job.address);
    ready();
    let mut stream = incoming.next().unwrap();
    let (mut pattern, mut chunk) = (Pattern::new(1), vec![0; BULK_CHUNK]);
    while let Ok(len @ 1..) = stream.read(&mut chunk) {
        pattern.check(&chunk[..len]);
    }
    hear::<()>();
}

/// Sends each datagram back, with the library's fastest calls.
pub(crate) fn udp_in_place(job: Job) {
    let socket = usnet_sockets::userspace::UdpSocket::bind(job.address).unwrap();
    ready();
    loop {
        (socket.recv_batch(|batch| batch.for_each(|datagram| datagram.reply()))).unwrap();
    }
}

/// The same with Linux's.
pub(crate) fn udp_in_batches(job: Job) {
    let socket = std::net::UdpSocket::bind(job.address).unwrap();
    (socket2::SockRef::from(&socket).set_recv_buffer_size(4 << 20)).unwrap();
    ready();
    let socket = socket.as_raw_fd();
    let mut headers = [(); 2].map(|()| MultiHeaders::<SockaddrIn>::preallocate(BATCH, None));
    let (mut buffers, mut lens, mut peers) = (vec![[0; 2048]; BATCH], Vec::new(), Vec::new());
    loop {
        let mut slices: Vec<_> = buffers.iter_mut().map(|it| [IoSliceMut::new(it)]).collect();
        let flags = MsgFlags::MSG_WAITFORONE;
        for datagram in recvmmsg(socket, &mut headers[0], &mut slices, flags, None).unwrap() {
            lens.push(datagram.bytes);
            peers.push(datagram.address);
        }
        let replies = buffers.iter().zip(lens.drain(..));
        let replies: Vec<_> = replies
            .map(|(it, len)| [IoSlice::new(&it[..len])])
            .collect();
        sendmmsg(
            socket,
            &mut headers[1],
            &replies,
            &peers,
            [],
            MsgFlags::empty(),
        )
        .unwrap();
        peers.clear();
    }
}
