//! What travels beside a frame: the work that its sender has done, or left to others.

/// The state of a frame's TCP or UDP checksum. An IPv4 header checksum is always filled in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Checksum {
    /// Filled in, and checked by nobody yet.
    #[default]
    Unverified,
    /// Filled in, and found correct by the card or the switch.
    Verified,
    /// Not computed, because the frame has not crossed a wire. The field may hold anything:
    /// whoever puts the frame on a wire fills it in, and a local receiver trusts the data.
    Pending,
}

/// The checksum and segmentation state of one frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offload {
    /// The state of the TCP or UDP checksum.
    pub checksum: Checksum,
    /// The TCP payload of each segment that this frame is to be cut into, or 0 if it goes as it is.
    /// The IP length field of such a frame covers all of it.
    pub segment_size: u16,
}

impl Offload {
    /// A finished frame, as it is on a wire.
    pub const NONE: Self = Self::unsegmented(Checksum::Unverified);

    /// A frame that goes as it is, with its checksum in the given state.
    pub const fn unsegmented(checksum: Checksum) -> Self {
        Self {
            checksum,
            segment_size: 0,
        }
    }
}
