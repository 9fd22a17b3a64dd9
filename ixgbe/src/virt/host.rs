//! What a virtual function must ask of its host.

use super::mailbox::{Mailbox, Request};
use crate::bus::Bus;
use crate::trace::note;
use crate::{Error, Filters, MacAddress, Multicast};

/// What the groups of one message hash to, two to a word, fill the mailbox.
pub(crate) const MAX_GROUPS: usize = 30;
/// The Ethernet header and the CRC.
const FRAME_OVERHEAD: usize = 18;

/// A version of the mailbox's messages, by its code. Later ones change the handshake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Api {
    #[default]
    V1_0 = 0,
    V1_1 = 2,
    V1_2 = 3,
    V1_3 = 4,
}

/// Which frames that are not for one of its addresses a function gets.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum CastMode {
    ListedGroups = 1,
    AllMulticast = 2,
    Promiscuous = 3,
}

#[derive(Default)]
pub(super) struct Host {
    pub(super) mailbox: Mailbox,
    api: Api,
    /// Which 12 bits of a group's address its multicast table goes by.
    hash_type: u32,
}

impl Host {
    /// Opens the conversation after a reset. Returns the address that the host assigns, if any.
    pub(super) fn greet(&mut self, bus: &Bus) -> Result<Option<MacAddress>, Error> {
        let reply = self.mailbox.ask(bus, Request::Reset, 0, &[])?;
        self.mailbox.remember();
        let [low, high, hash_type, _] = reply.words;
        self.hash_type = hash_type;
        let ([a, b, c, d], [e, f, ..]) = (low.to_le_bytes(), high.to_le_bytes());
        let address = [a, b, c, d, e, f];

        self.api = Api::V1_0;
        for api in [Api::V1_3, Api::V1_2, Api::V1_1] {
            if self.grants(bus, Request::Negotiate, 0, &[api as u32])? {
                self.api = api;
                break;
            }
        }
        note!(bus, Debug, "the host's mailbox speaks {:?}", self.api);
        let is_valid = address != [0; 6] && a & 1 == 0;
        Ok((reply.is_granted && is_valid).then_some(address))
    }

    /// How many queue pairs the function has.
    pub(super) fn queues(&mut self, bus: &Bus) -> Result<usize, Error> {
        if self.api < Api::V1_1 {
            return Ok(1);
        }
        let reply = self.mailbox.ask(bus, Request::GetQueues, 0, &[])?;
        match reply.words {
            _ if !reply.is_granted => Ok(1),
            [_, _, classes, _] if classes > 1 => Err(Error::Refused(
                "queues without traffic classes; turn DCB off there",
            )),
            [sending, receiving, ..] => Ok(sending.min(receiving).max(1) as usize),
        }
    }

    /// Whether the host's operator lets the function have link.
    pub(super) fn allows_link(&mut self, bus: &Bus) -> Result<bool, Error> {
        if self.api < Api::V1_2 {
            return Ok(true);
        }
        let reply = self.mailbox.ask(bus, Request::GetLinkState, 0, &[])?;
        Ok(!reply.is_granted || reply.words[0] != 0)
    }

    pub(super) fn set_address(&mut self, bus: &Bus, address: MacAddress) -> Result<(), Error> {
        let refusal = "the address in use, as it has assigned another; start the driver again";
        self.demand(bus, Request::SetAddress, 0, &words(address), refusal)
    }

    pub(super) fn set_mtu(&mut self, bus: &Bus, mtu: usize) -> Result<(), Error> {
        let size = u32::try_from(mtu + FRAME_OVERHEAD).unwrap_or(u32::MAX);
        let refusal = "this MTU; give both functions the same one";
        self.demand(bus, Request::SetFrameSize, 0, &[size], refusal)
    }

    /// Returns whether all multicast was wanted, and only listed groups are granted.
    pub(super) fn set_filters(&mut self, bus: &Bus, filters: &Filters) -> Result<bool, Error> {
        // A host that has no list to clear may refuse this.
        self.grants(bus, Request::AddAddress, 0, &[0, 0])?;
        for (number, &address) in (1..=u8::MAX).zip(&filters.unicast) {
            let refusal = "a further address; trust the function there, with `ip link set DEVICE vf N trust on`";
            self.demand(bus, Request::AddAddress, number, &words(address), refusal)?;
        }

        let (groups, wants_all) = match &filters.multicast {
            Multicast::All => (&filters.needed_groups, true),
            Multicast::Groups(groups) => (groups, false),
        };
        let mut hashes: Vec<u16> = groups.iter().map(|&group| self.hash(group)).collect();
        hashes.sort_unstable();
        hashes.dedup();
        let wanted = match wants_all || hashes.len() > MAX_GROUPS {
            _ if filters.promiscuous => CastMode::Promiscuous,
            true => CastMode::AllMulticast,
            false => CastMode::ListedGroups,
        };
        let granted = self.set_cast_mode(bus, wanted)?;
        if filters.promiscuous && granted != wanted {
            return Err(Error::Refused(
                "promiscuous mode, which needs a trusted function of an X540 or X550",
            ));
        }
        if granted == CastMode::ListedGroups {
            self.set_groups(bus, &hashes)?;
        }
        Ok(wants_all && granted == CastMode::ListedGroups)
    }

    fn set_cast_mode(&mut self, bus: &Bus, mode: CastMode) -> Result<CastMode, Error> {
        if self.api < Api::V1_2 {
            return Ok(CastMode::ListedGroups);
        }
        // An untrusted function is told of success, and of the lesser mode that it has got.
        let reply = self
            .mailbox
            .ask(bus, Request::SetCastMode, 0, &[mode as u32])?;
        let has_it = reply.is_granted && reply.words[0] == mode as u32;
        Ok(if has_it { mode } else { CastMode::ListedGroups })
    }

    fn set_groups(&mut self, bus: &Bus, hashes: &[u16]) -> Result<(), Error> {
        let setting = "the number of multicast groups of an untrusted virtual function";
        Error::check_range(setting, hashes.len(), 0..=MAX_GROUPS)?;
        let pack =
            |pair: &[u16]| u32::from(pair[0]) | u32::from(pair.get(1).copied().unwrap_or(0)) << 16;
        let words: Vec<u32> = hashes.chunks(2).map(pack).collect();
        let count = u8::try_from(hashes.len()).unwrap_or(u8::MAX);
        self.demand(
            bus,
            Request::SetGroups,
            count,
            &words,
            "the multicast groups; see its kernel log",
        )
    }

    fn hash(&self, [.., e, f]: MacAddress) -> u16 {
        let shift = [4, 3, 2, 0][self.hash_type as usize % 4];
        u16::from_le_bytes([e, f]) >> shift & 0xFFF
    }

    fn grants(
        &mut self,
        bus: &Bus,
        request: Request,
        argument: u8,
        words: &[u32],
    ) -> Result<bool, Error> {
        Ok(self.mailbox.ask(bus, request, argument, words)?.is_granted)
    }

    fn demand(
        &mut self,
        bus: &Bus,
        request: Request,
        argument: u8,
        words: &[u32],
        refusal: &'static str,
    ) -> Result<(), Error> {
        let is_granted = self.grants(bus, request, argument, words)?;
        is_granted.then_some(()).ok_or(Error::Refused(refusal))
    }
}

fn words([a, b, c, d, e, f]: MacAddress) -> [u32; 2] {
    [[a, b, c, d], [e, f, 0, 0]].map(u32::from_le_bytes)
}
