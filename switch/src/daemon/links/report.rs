//! The links, as `usnetd status` shows them.

use usnet_matcher::LinkId;
use usnet_packet::ethernet::Mac;

use super::{Links, TrunkKeeper};
use crate::bond::message::state;
use crate::bond::{Duty, Port};
use crate::inspect::report::{self, Counters};

impl Links {
    /// Each link, without the counters that the workers keep.
    pub(in crate::daemon) fn report(&self) -> Vec<report::Link> {
        let links = (0..).map(LinkId).zip(&self.kernels).map(|(id, kernel)| {
            let (network, keeper) = (kernel.network(), self.trunk_of(id));
            let vlan = keeper.trunk.vlans.iter().find(|&&(_, link)| link == id);
            let parent = self.kernels[usize::from(keeper.trunk.link.0)].network();
            let speeds = keeper
                .senders()
                .filter_map(|(_, card)| card.status.link_mbps);
            report::Link {
                interface: network.interface.clone(),
                mac: mac_text(network.mac),
                mtu: network.mtu,
                addresses: network.addresses.clone(),
                link_mbps: speeds.reduce(u32::saturating_add),
                on: vlan.map(|_| parent.interface.clone()),
                vlan: vlan.map(|(id, _)| id.get()),
                bond: (keeper.trunk.bond.filter(|_| vlan.is_none())).map(|mode| mode.to_string()),
                cards: vlan.map_or_else(|| members(keeper), |_| Vec::new()),
                counters: Counters::default(),
            }
        });
        links.collect()
    }
}

fn members(keeper: &TrunkKeeper) -> Vec<report::Member> {
    let cards = keeper.cards.iter().zip(keeper.duties()).enumerate();
    let members = cards.map(|(member, (card, duty))| {
        let status = card.control.status();
        let counters = status.counters.iter();
        let state = match duty {
            _ if status.failure.is_some() => "failed",
            _ if !card.has_carrier() => "down",
            Duty::Standby => "standby",
            Duty::Collecting => "collecting",
            Duty::Distributing => "active",
        };
        report::Member {
            nic: card.name.to_string(),
            state: state.into(),
            lacp: keeper
                .bond
                .as_ref()
                .and_then(|bond| bond.port(member))
                .map(lacp),
            card: report::Card {
                counters: counters
                    .map(|&(name, count)| (name.into(), count))
                    .collect(),
                description: status.description,
                mac: mac_text(keeper.trunk.cards[member].1),
                link_mbps: status.link_mbps,
            },
        }
    });
    members.collect()
}

fn lacp(port: &Port) -> report::Lacp {
    report::Lacp {
        state: state::names(port.actor().state),
        partner: port.partner().map(|partner| report::Partner {
            system: mac_text(partner.system),
            key: partner.key,
            port: partner.port,
            state: state::names(partner.state),
        }),
    }
}

fn mac_text(mac: Mac) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}
