//! The latest changes to the kernel's routes and neighbours, in memory that only the switch writes.
//!
//! A client looks at one word of it before it sends. So a change holds for every client at once, be
//! it busy, asleep or stopped, and wakes none. One that has fallen too far behind forgets all it knew.

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use ipnet::IpNet;

use crate::control::routing::{Neighbour, NeighbourAnswer};
use crate::file;
use crate::layout::Layout;
use crate::region::Region;

/// Its last byte is the version.
const FORMAT: u64 = u64::from_be_bytes(*b"usnetb\x00\x01");
/// The word that counts the changes so far.
const POSITION: usize = 1;
const HEADER_WORDS: usize = 8;
const SLOTS: usize = 512;
const SLOT_WORDS: usize = 4;

const ROUTES: u8 = 1;
const NEIGHBOUR: u8 = 2;

/// What a client may no longer rely on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// Anything.
    Everything,
    /// The ways to these destinations.
    Routes(IpNet),
    /// What it knew of a neighbour, which this replaces.
    Neighbour(Neighbour, NeighbourAnswer),
}

impl Change {
    fn encode(self) -> [u64; SLOT_WORDS] {
        let (kind, address, detail, known) = match self {
            Self::Everything => return [0; SLOT_WORDS],
            Self::Routes(net) => (ROUTES, net.addr(), net.prefix_len(), Default::default()),
            Self::Neighbour(neighbour, known) => {
                (NEIGHBOUR, neighbour.address, neighbour.link, known)
            }
        };
        let mut bytes = [[0; 8]; SLOT_WORDS];
        bytes[0][..5].copy_from_slice(&[
            kind,
            address.is_ipv4().into(),
            detail,
            known.mac.is_some().into(),
            known.is_confirmed.into(),
        ]);
        bytes[1][..6].copy_from_slice(&known.mac.unwrap_or_default());
        bytes[2..]
            .as_flattened_mut()
            .copy_from_slice(&match address {
                IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                IpAddr::V6(address) => address.octets(),
            });
        bytes.map(u64::from_ne_bytes)
    }

    fn decode(words: [u64; SLOT_WORDS]) -> Self {
        let [head, [mac @ .., _, _], halves @ ..] = words.map(u64::to_ne_bytes);
        let [kind, is_ipv4, detail, has_mac, is_confirmed, ..] = head;
        let mut octets = [0; 16];
        octets.copy_from_slice(halves.as_flattened());
        let address = match is_ipv4 {
            0 => octets.into(),
            _ => Ipv6Addr::from(octets).to_canonical(),
        };
        match kind {
            ROUTES => IpNet::new(address, detail).map_or(Self::Everything, Self::Routes),
            NEIGHBOUR => Self::Neighbour(
                Neighbour {
                    link: detail,
                    address,
                },
                NeighbourAnswer::new((has_mac != 0).then_some(mac), is_confirmed != 0),
            ),
            _ => Self::Everything,
        }
    }
}

fn layout() -> Layout {
    Layout::without_pool(HEADER_WORDS + SLOTS * SLOT_WORDS)
}

#[expect(clippy::cast_possible_truncation, reason = "only the remainder counts")]
fn slot(region: &Region, position: u64) -> &[AtomicU64; SLOT_WORDS] {
    let (slots, _) = region.words()[HEADER_WORDS..].as_chunks();
    &slots[position as usize % SLOTS]
}

/// The switch's side. Its descriptor is for clients, who cannot change anything through it.
#[derive(Debug)]
pub struct Publisher {
    region: Region,
    file: OwnedFd,
    position: u64,
}

impl Publisher {
    /// A bulletin with no changes yet.
    pub fn new() -> io::Result<Self> {
        let file = file::create("usnet-bulletin", layout().file_len())?;
        let region = Region::map(file.as_fd(), layout())?;
        region.words()[0].store(FORMAT, Relaxed);
        file::seal(file.as_fd())?;
        Ok(Self {
            region,
            file,
            position: 0,
        })
    }

    /// How many changes there have been.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Adds a change, in place of the oldest.
    pub fn publish(&mut self, change: Change) {
        // A reader that sees any of the new words must also see that their slot's turn has come.
        fence(Release);
        for (word, value) in slot(&self.region, self.position)
            .iter()
            .zip(change.encode())
        {
            word.store(value, Relaxed);
        }
        self.position += 1;
        self.region.words()[POSITION].store(self.position, Release);
    }
}

impl AsFd for Publisher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A client's side.
#[derive(Debug)]
pub struct Bulletin(Region);

impl Bulletin {
    /// Maps the file of a [`Publisher`].
    pub fn open(file: BorrowedFd<'_>) -> io::Result<Self> {
        let region = Region::map_read_only(file, layout())?;
        match region.words()[0].load(Relaxed) {
            FORMAT => Ok(Self(region)),
            _ => Err(io::Error::other(
                "usnetd's bulletin has an unknown format; update the library",
            )),
        }
    }

    /// How many changes there have been.
    #[inline]
    pub fn position(&self) -> u64 {
        self.0.words()[POSITION].load(Relaxed)
    }

    /// The changes from position `since` on, and the position after them.
    pub fn changes(&self, since: u64) -> (Vec<Change>, u64) {
        let is_lapped = |position: u64| position.wrapping_sub(since) >= SLOTS as u64;
        let end = self.position();
        fence(Acquire);
        let read = |at| Change::decode(slot(&self.0, at).each_ref().map(|it| it.load(Relaxed)));
        let changes = (since..end).take(SLOTS).map(read).collect();
        fence(Acquire);
        match is_lapped(self.position()) {
            true => (vec![Change::Everything], end),
            false => (changes, end),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_gets_each_change_or_is_told_to_forget_all() {
        let mut publisher = Publisher::new().unwrap();
        let bulletin = Bulletin::open(publisher.as_fd()).unwrap();
        let neighbour = |link, address: &str| Neighbour {
            link,
            address: address.parse().unwrap(),
        };
        let changes = [
            Change::Routes("192.0.2.0/24".parse().unwrap()),
            Change::Routes("::ffff:0:0/96".parse().unwrap()),
            Change::Everything,
            Change::Neighbour(neighbour(3, "fe80::1"), NeighbourAnswer::default()),
            Change::Neighbour(
                neighbour(0, "192.0.2.2"),
                NeighbourAnswer::new(Some([2; 6]), true),
            ),
        ];
        for round in 0..200 {
            changes.into_iter().for_each(|it| publisher.publish(it));
            assert_eq!(bulletin.changes(round * 5), (changes.into(), round * 5 + 5));
        }
        assert_eq!(bulletin.changes(1000 - 511).0.len(), 511);
        assert_eq!(
            bulletin.changes(1000 - 512),
            (vec![Change::Everything], 1000)
        );
    }

    #[test]
    fn a_client_cannot_write_it() {
        let publisher = Publisher::new().unwrap();
        assert!(rustix::io::pwrite(&publisher, &[1], 8).is_err());
        assert!(Region::map(publisher.as_fd(), layout()).is_err());
    }
}
