//! IP reassembly within a fixed memory bound.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use byteorder::{BE, ByteOrder};

use crate::layout::{v4, v6};
use crate::{ETHERNET_LEN, IpVersion, Layout};

/// How long a datagram may take. Short, because IPv4's 16-bit identifiers repeat (RFC 4963).
const TIMEOUT: Duration = Duration::from_secs(15);
/// The longest datagram needs 119 fragments at an MTU of 576.
const MAX_FRAGMENTS: usize = 256;
/// Charged for a datagram's table entries, and for each fragment's, beside their data.
const DATAGRAM_OVERHEAD: usize = 768;
const FRAGMENT_OVERHEAD: usize = 96;

/// Why a fragment was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ReassemblyError {
    /// It is empty, misaligned or beyond the longest datagram, or it is not a fragment.
    #[error("the fragment's length or offset is impossible")]
    Malformed,
    /// It is an exact copy of one that is held. The datagram is kept.
    #[error("the fragment has arrived before")]
    Duplicate,
    /// It overlaps another or disagrees about the end. The whole datagram is dropped (RFC 5722).
    #[error("the fragment contradicts another")]
    Overlap,
    /// The datagram is in too many pieces, and is dropped.
    #[error("the datagram has more than {MAX_FRAGMENTS} fragments")]
    TooMany,
}

/// A reassembled packet.
#[derive(Debug)]
pub struct Datagram {
    /// The whole frame, without IP options. Nothing past the IP header has been checked.
    pub frame: Vec<u8>,
    /// The IP length of its largest fragment.
    pub mtu: usize,
}

/// Collects fragments, in any order. When memory runs out, the oldest datagrams make room.
#[derive(Debug)]
pub struct Reassembler {
    serials: HashMap<Key, u64>,
    /// By serial number, so oldest first.
    partials: BTreeMap<u64, Partial>,
    next_serial: u64,
    memory: usize,
    memory_limit: usize,
    abandoned: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Key {
    sender: u32,
    source: IpAddr,
    destination: IpAddr,
    id: u32,
    /// Tells datagrams apart in IPv4 only.
    protocol: Option<u8>,
}

struct Fragment<'a> {
    key: Key,
    offset: usize,
    is_last: bool,
    data: &'a [u8],
}

#[derive(Debug)]
struct Partial {
    key: Key,
    deadline: Duration,
    /// The fixed headers and the protocol of the fragment at offset 0.
    first: Option<(Vec<u8>, u8)>,
    /// By offset, and never overlapping.
    pieces: Vec<(usize, Box<[u8]>)>,
    received: usize,
    total: Option<usize>,
    mtu: usize,
}

impl Reassembler {
    /// A reassembler that holds about `memory_limit` bytes at most, bookkeeping included.
    pub fn new(memory_limit: usize) -> Self {
        Self {
            serials: HashMap::new(),
            partials: BTreeMap::new(),
            next_serial: 0,
            memory: 0,
            memory_limit,
            abandoned: 0,
        }
    }

    /// Takes a whole fragment, and returns the datagram if that completes it.
    /// Fragments with different `sender` numbers never mix.
    pub fn push(
        &mut self,
        sender: u32,
        frame: &[u8],
        layout: Layout,
        now: Duration,
    ) -> Result<Option<Datagram>, ReassemblyError> {
        let fragment = Fragment::parse(sender, frame, layout).ok_or(ReassemblyError::Malformed)?;
        self.expire(now);
        let serial = *self.serials.entry(fragment.key).or_insert(self.next_serial);
        let partial = self.partials.entry(serial).or_insert_with(|| {
            self.next_serial += 1;
            self.memory += DATAGRAM_OVERHEAD;
            Partial::new(fragment.key, now + TIMEOUT)
        });
        if let Err(error) = partial.insert(&fragment) {
            if error != ReassemblyError::Duplicate {
                self.remove(serial);
            }
            return Err(error);
        }
        self.memory += FRAGMENT_OVERHEAD + fragment.data.len();
        partial.mtu = partial.mtu.max(layout.frame_len() - ETHERNET_LEN);
        if fragment.offset == 0 {
            let headers = &frame[..layout.version().header_end()];
            partial.first = Some((headers.to_vec(), layout.protocol()));
        }
        if partial.total == Some(partial.received) {
            let partial = self.remove(serial);
            return Ok(partial.and_then(|partial| partial.assemble(layout.version())));
        }
        self.abandon_while(|this, _| this.memory > this.memory_limit);
        Ok(None)
    }

    /// Drops the datagrams that have taken too long.
    pub fn expire(&mut self, now: Duration) {
        self.abandon_while(|_, oldest| oldest.deadline <= now);
    }

    /// The bytes held, bookkeeping included.
    pub fn memory(&self) -> usize {
        self.memory
    }

    /// How many datagrams have timed out or been dropped to make room.
    pub fn abandoned(&self) -> u64 {
        self.abandoned
    }

    fn abandon_while(&mut self, condition: impl Fn(&Self, &Partial) -> bool) {
        while let Some((&serial, oldest)) = self.partials.first_key_value()
            && condition(self, oldest)
        {
            self.remove(serial);
            self.abandoned += 1;
        }
    }

    fn remove(&mut self, serial: u64) -> Option<Partial> {
        let partial = self.partials.remove(&serial)?;
        self.serials.remove(&partial.key);
        self.memory -=
            DATAGRAM_OVERHEAD + partial.pieces.len() * FRAGMENT_OVERHEAD + partial.received;
        Some(partial)
    }
}

impl<'a> Fragment<'a> {
    fn parse(sender: u32, frame: &'a [u8], layout: Layout) -> Option<Self> {
        if !layout.is_fragment() {
            return None;
        }
        let start = layout.transport_offset();
        let data = frame.get(start..layout.frame_len())?;
        let (id, protocol, offset, more, longest) = match layout.version() {
            IpVersion::V4 => {
                let id = BE::read_u16(&frame[v4::ID..]).into();
                let field = BE::read_u16(&frame[v4::FRAGMENT..]);
                let offset = (field & v4::OFFSET_MASK) * 8;
                let more = field & v4::MORE_FRAGMENTS != 0;
                (id, Some(layout.protocol()), offset, more, 65_535 - 20)
            }
            IpVersion::V6 => {
                let header = &frame[start - v6::FRAGMENT_HEADER_LEN..];
                let (field, id) = (BE::read_u16(&header[2..]), BE::read_u32(&header[4..]));
                (id, None, field & !7, field & 1 != 0, 65_535)
            }
        };
        let offset = usize::from(offset);
        let aligned = !more || data.len() % 8 == 0;
        (aligned && !data.is_empty() && offset + data.len() <= longest).then(|| Self {
            key: Key {
                sender,
                source: layout.source(frame),
                destination: layout.destination(frame),
                id,
                protocol,
            },
            offset,
            is_last: !more,
            data,
        })
    }
}

impl Partial {
    fn new(key: Key, deadline: Duration) -> Self {
        Self {
            key,
            deadline,
            first: None,
            pieces: Vec::new(),
            received: 0,
            total: None,
            mtu: 0,
        }
    }

    fn insert(&mut self, fragment: &Fragment<'_>) -> Result<(), ReassemblyError> {
        let (start, end) = (fragment.offset, fragment.offset + fragment.data.len());
        let index = self
            .pieces
            .partition_point(|(offset, data)| offset + data.len() <= start);
        match self.pieces.get(index) {
            Some((offset, data)) if *offset == start && **data == *fragment.data => {
                return Err(ReassemblyError::Duplicate);
            }
            Some((offset, _)) if *offset < end || fragment.is_last => {
                return Err(ReassemblyError::Overlap);
            }
            None if self.total.is_some() => return Err(ReassemblyError::Overlap),
            _ if self.pieces.len() == MAX_FRAGMENTS => return Err(ReassemblyError::TooMany),
            _ => {}
        }
        self.pieces.insert(index, (start, fragment.data.into()));
        self.received += fragment.data.len();
        if fragment.is_last {
            self.total = Some(end);
        }
        Ok(())
    }

    fn assemble(self, version: IpVersion) -> Option<Datagram> {
        let (mut frame, protocol) = self.first?;
        frame.reserve_exact(self.received);
        for (_, data) in &self.pieces {
            frame.extend_from_slice(data);
        }
        version.make_plain(&mut frame, protocol);
        let mtu = self.mtu;
        Some(Datagram { frame, mtu })
    }
}
