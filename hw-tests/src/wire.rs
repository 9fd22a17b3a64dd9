//! Raw frames on an interface.

use std::io::{ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use rustix::net::sockopt::set_socket_recv_buffer_size_force;
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};

use crate::PATIENCE;

const BUFFER_LEN: usize = 64 << 20;

/// Sends frames out of an interface, and captures those that arrive at it from now on.
pub struct Wire(Socket);

impl Wire {
    /// Opens the interface with this index on the calling thread's host.
    pub(crate) fn open(index: u32) -> Self {
        Self(Self::bind(
            index,
            libc::ETH_P_ALL,
            libc::PACKET_IGNORE_OUTGOING,
        ))
    }

    /// A socket that only sends, and takes a virtio-net header before each frame.
    pub(crate) fn offloading_sender(index: u32) -> Socket {
        Self::bind(index, 0, libc::PACKET_VNET_HDR)
    }

    /// A packet socket that hears `protocol`, and has `option` switched on.
    #[allow(unsafe_code)]
    fn bind(index: u32, protocol: i32, option: i32) -> Socket {
        let socket = Socket::new(Domain::PACKET, Type::RAW, None).expect("no packet socket");
        // Only real root may go past the machine's limit.
        if set_socket_recv_buffer_size_force(&socket, BUFFER_LEN).is_err() {
            socket.set_recv_buffer_size(BUFFER_LEN).unwrap();
        }
        let mut storage = SockAddrStorage::zeroed();
        let (len, on) = (storage.size_of(), 1_i32);
        // SAFETY: a `sockaddr_ll` fits the storage, and zeroes are valid in all its other fields.
        let address = unsafe {
            let link = storage.view_as::<libc::sockaddr_ll>();
            link.sll_family = libc::AF_PACKET.try_into().unwrap();
            link.sll_protocol = u16::try_from(protocol).unwrap().to_be();
            link.sll_ifindex = index.cast_signed();
            SockAddr::new(storage, len)
        };
        let (level, name) = (libc::SOL_PACKET, option);
        // SAFETY: the option's value is the four bytes of `on`.
        let failed =
            unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const on).cast(), 4) };
        assert_eq!(failed, 0, "cannot set option {option} of a packet socket");
        socket.bind(&address).expect("cannot bind a packet socket");
        socket
    }

    /// Sends one frame.
    #[track_caller]
    pub fn send(&self, frame: &[u8]) {
        self.0.send(frame).expect("cannot send a frame");
    }

    /// The next frame, unless none comes within `timeout`.
    pub fn recv(&self, timeout: Duration) -> Option<Vec<u8>> {
        self.0.set_nonblocking(timeout.is_zero()).unwrap();
        // The kernel takes anything below a microsecond to mean no limit.
        let timeout = timeout.max(Duration::from_micros(1));
        self.0.set_read_timeout(Some(timeout)).unwrap();
        let mut frame = [0; 1 << 17];
        loop {
            match (&self.0).read(&mut frame) {
                Ok(len) => return Some(frame[..len].to_vec()),
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock => return None,
                    // Reported once each time that the interface goes down.
                    ErrorKind::NetworkDown | ErrorKind::Interrupted => {}
                    _ => panic!("cannot capture: {error}"),
                },
            }
        }
    }

    /// The frames that have arrived and not been taken yet.
    pub fn drain(&self) -> Vec<Vec<u8>> {
        std::iter::from_fn(|| self.recv(Duration::ZERO)).collect()
    }

    /// Waits for a frame that is `wanted`, and discards those before it.
    #[track_caller]
    pub fn expect(&self, what: &str, wanted: impl FnMut(&[u8]) -> bool) -> Vec<u8> {
        self.find(what, wanted, drop)
    }

    /// Waits for a frame that is the `marker`, and returns those before it.
    ///
    /// This proves that a frame did not arrive without sleeping: send a marker after it.
    #[track_caller]
    pub fn until(&self, what: &str, marker: impl FnMut(&[u8]) -> bool) -> Vec<Vec<u8>> {
        let mut before = Vec::new();
        self.find(what, marker, |frame| before.push(frame));
        before
    }

    #[track_caller]
    fn find(
        &self,
        what: &str,
        mut wanted: impl FnMut(&[u8]) -> bool,
        mut pass_over: impl FnMut(Vec<u8>),
    ) -> Vec<u8> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let left = deadline.checked_duration_since(Instant::now());
            match left.and_then(|left| self.recv(left)) {
                Some(frame) if wanted(&frame) => return frame,
                Some(frame) => pass_over(frame),
                None => panic!("gave up waiting for {what}"),
            }
        }
    }
}
