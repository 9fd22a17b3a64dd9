//! Checksums, segmentation and reassembly, shared by the switch and the socket library.

#![forbid(unsafe_code)]

mod offload;

pub use offload::{Checksum, Offload};

/// The longest frame that any port carries: an Ethernet header, an IPv6 header and the longest IP payload.
pub const MAX_FRAME_LEN: usize = 14 + 40 + 65_535;
