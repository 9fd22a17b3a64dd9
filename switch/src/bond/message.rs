//! The frames of LACP and of its marker protocol (IEEE 802.1AX).

use std::time::Duration;

use usnet_packet::ETHERNET_LEN;
use usnet_packet::ethernet::{self, Mac};

/// The EtherType of the slow protocols, of which these are two.
pub(crate) const SLOW_PROTOCOLS: u16 = 0x8809;
/// Their group address, which no bridge forwards.
const GROUP: Mac = [0x01, 0x80, 0xc2, 0x00, 0x00, 0x02];
/// Both kinds are padded to this length.
const FRAME_LEN: usize = ETHERNET_LEN + 110;

pub(super) const FAST_PERIOD: Duration = Duration::from_secs(1);
const SLOW_PERIOD: Duration = Duration::from_secs(30);

const LACP: u8 = 1;
const MARKER: u8 = 2;
const VERSION: u8 = 1;
// The type and the length that each part begins with.
const ACTOR: [u8; 2] = [1, 20];
const PARTNER: [u8; 2] = [2, 20];
const COLLECTOR: [u8; 2] = [3, 16];
const MARKER_REQUEST: [u8; 2] = [1, 16];
const MARKER_RESPONSE: [u8; 2] = [2, 16];

/// The bits of [`End::state`].
pub(crate) mod state {
    /// It speaks without being spoken to.
    pub(crate) const ACTIVE: u8 = 1;
    /// It wants a message every second, not every thirty.
    pub(crate) const SHORT_TIMEOUT: u8 = 1 << 1;
    /// It can work together with other ports.
    pub(crate) const AGGREGATION: u8 = 1 << 2;
    /// It has been put in the right aggregate.
    pub(crate) const IN_SYNC: u8 = 1 << 3;
    pub(crate) const COLLECTING: u8 = 1 << 4;
    pub(crate) const DISTRIBUTING: u8 = 1 << 5;
    /// It knows no partner.
    pub(crate) const DEFAULTED: u8 = 1 << 6;
    /// Its partner's message is overdue.
    pub(crate) const EXPIRED: u8 = 1 << 7;

    /// The names of the bits that are set in `state`.
    pub(crate) fn names(state: u8) -> Vec<String> {
        let all =
            "active short_timeout aggregation in_sync collecting distributing defaulted expired";
        let set = all
            .split(' ')
            .enumerate()
            .filter(|(bit, _)| state >> bit & 1 != 0);
        set.map(|(_, name)| name.into()).collect()
    }
}

/// One end of a cable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct End {
    pub(crate) system_priority: u16,
    pub(crate) system: Mac,
    /// The ports of a system that have one key can work together.
    pub(crate) key: u16,
    pub(crate) port_priority: u16,
    pub(crate) port: u16,
    pub(crate) state: u8,
}

impl End {
    pub(crate) fn has(&self, bit: u8) -> bool {
        self.state & bit != 0
    }

    /// How often it wants a message.
    pub(crate) fn period(&self) -> Duration {
        match self.has(state::SHORT_TIMEOUT) {
            true => FAST_PERIOD,
            false => SLOW_PERIOD,
        }
    }

    /// Whether both are the same port, and agree on these `bits` of its state.
    pub(super) fn matches(self, other: Self, bits: u8) -> bool {
        let masked = |end: Self| Self {
            state: end.state & bits,
            ..end
        };
        masked(self) == masked(other)
    }

    /// A receiver may check a part's length, but not its type, which later versions may change.
    fn parse(part: &[u8; 20]) -> Option<Self> {
        let word = |at: usize| u16::from_be_bytes([part[at], part[at + 1]]);
        (usize::from(part[1]) == part.len()).then_some(Self {
            system_priority: word(2),
            system: *part[4..].first_chunk()?,
            key: word(10),
            port_priority: word(12),
            port: word(14),
            state: part[16],
        })
    }

    fn to_bytes(self) -> Vec<u8> {
        let numbers = [self.key, self.port_priority, self.port].map(u16::to_be_bytes);
        [
            &self.system_priority.to_be_bytes()[..],
            &self.system,
            numbers.as_flattened(),
            &[self.state, 0, 0, 0],
        ]
        .concat()
    }
}

/// What the sender, or actor, says of itself, and what it has heard of its partner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lacpdu {
    pub(crate) actor: End,
    pub(crate) partner: End,
}

impl Lacpdu {
    pub(crate) fn frame(self, source: Mac) -> Vec<u8> {
        let (actor, partner) = (self.actor.to_bytes(), self.partner.to_bytes());
        let parts = [
            &[LACP, VERSION][..],
            &ACTOR,
            &actor,
            &PARTNER,
            &partner,
            &COLLECTOR,
        ];
        frame(source, &parts)
    }
}

/// A partner's question whether all that it sent before has arrived: its port, its system and a
/// number, which the response repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Marker([u8; 12]);

impl Marker {
    pub(crate) fn response(self, source: Mac) -> Vec<u8> {
        frame(source, &[&[MARKER, VERSION], &MARKER_RESPONSE, &self.0])
    }
}

/// A message that calls for something to be done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    Lacp(Lacpdu),
    Marker(Marker),
}

impl Message {
    /// The message in a frame of the [`SLOW_PROTOCOLS`], if it is well formed. One for another
    /// address than the group may have come through a switch, from somebody who is no partner.
    pub(crate) fn parse(frame: &[u8]) -> Option<Self> {
        let body = frame.get(ETHERNET_LEN..FRAME_LEN)?;
        let (&[subtype, _version], rest) = body.split_first_chunk()?;
        match subtype {
            _ if !frame.starts_with(&GROUP) => None,
            LACP => {
                let (actor, rest) = rest.split_first_chunk()?;
                Some(Self::Lacp(Lacpdu {
                    actor: End::parse(actor)?,
                    partner: End::parse(rest.first_chunk()?)?,
                }))
            }
            MARKER => {
                let &question = rest.strip_prefix(&MARKER_REQUEST)?.first_chunk()?;
                Some(Self::Marker(Marker(question)))
            }
            _ => None,
        }
    }
}

/// Whatever follows the `parts` is zero, the terminator included.
fn frame(source: Mac, parts: &[&[u8]]) -> Vec<u8> {
    let mut frame = vec![0; ETHERNET_LEN];
    let header = ethernet::Header {
        destination: GROUP,
        source,
        ether_type: SLOW_PROTOCOLS,
    };
    header.write(&mut frame);
    frame.extend(parts.concat());
    frame.resize(FRAME_LEN, 0);
    frame
}
