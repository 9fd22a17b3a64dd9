//! Dropped packets, by reason.

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) enum Dropped {
            $($(#[$doc])* $variant,)*
        }

        const NAMES: &[&str] = &[$($name),*];
    };
}

reasons! {
    Malformed = "malformed",
    BadChecksum = "bad_checksum",
    /// From or for an address that makes no sense here, or of an unknown protocol.
    NotForUs = "not_for_us",
    ClosedPort = "closed_port",
    /// A UDP socket's reader is too slow.
    ReceiveQueueFull = "receive_queue_full",
    /// Too much already waits for room on the channel, or for a neighbour.
    SendQueueFull = "send_queue_full",
    NoNeighbour = "no_neighbour",
    NoRoute = "no_route",
    /// The daemon is away, or the device refused the frame.
    LinkDown = "link_down",
    /// A connection that the kernel accepted on an interface which usnetd does not serve.
    OtherInterface = "other_interface",
    /// What quinn could not send, mostly a probe that is too long for the link.
    #[cfg_attr(not(feature = "quinn"), allow(dead_code))]
    QuicRefused = "quic_refused",
}

#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Counters([u64; NAMES.len()]);

impl Counters {
    pub(crate) fn count(&mut self, reason: Dropped) {
        self.0[reason as usize] += 1;
    }

    pub(crate) fn named(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        NAMES.iter().copied().zip(self.0)
    }
}
