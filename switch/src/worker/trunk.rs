//! How links rest on cards.

use std::num::NonZeroU16;

use usnet_matcher::LinkId;
use usnet_packet::ethernet::Mac;

use crate::bond::Duty;
use crate::config::BondMode;

/// A card or a bond, with the links that it carries.
#[derive(Clone)]
pub(crate) struct Trunk {
    /// The link of its untagged frames.
    pub(crate) link: LinkId,
    pub(crate) vlans: Vec<(NonZeroU16, LinkId)>,
    pub(crate) bond: Option<BondMode>,
    /// Each card's number among all of the switch's, and its own address.
    pub(crate) cards: Vec<(usize, Mac)>,
}

impl Trunk {
    /// The untagged link, and then the VLANs.
    pub(crate) fn links(&self) -> impl Iterator<Item = LinkId> {
        let vlans = self.vlans.iter().map(|&(_, link)| link);
        [self.link].into_iter().chain(vlans)
    }

    /// What its cards do until they are told otherwise.
    pub(crate) fn first_duty(&self) -> Duty {
        self.bond.map_or(Duty::Distributing, |_| Duty::Standby)
    }
}
