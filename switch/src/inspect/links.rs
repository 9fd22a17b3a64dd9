//! The links and their cards, as tables and as metrics.

use std::io::{self, Write};

use super::metrics::Family;
use super::report::{Link, Member, Status};
use super::tables::{Table, list};
use crate::worker::Traffic;

/// Whether there is more to say than that one card makes one link.
pub(super) fn are_worth_listing(status: &Status) -> bool {
    status.links.len() > 1 || status.links.iter().any(|link| link.bond.is_some())
}

pub(super) fn tables(links: &[Link], out: &mut impl Write) -> io::Result<()> {
    let mut table = Table::new(&[
        "LINK",
        "KIND",
        "STATE",
        ">MTU",
        ">RECEIVED",
        ">SENT",
        "ADDRESSES",
    ]);
    for link in links {
        let kind = match (&link.bond, link.vlan, &link.on) {
            (Some(mode), ..) => format!("{mode} bond"),
            (_, Some(id), Some(on)) => format!("VLAN {id} on {on}"),
            _ => "card".into(),
        };
        table.push(&[
            &link.interface,
            &kind,
            &link
                .link_mbps
                .map_or("DOWN".into(), |mbps| format!("up, {mbps} Mbit/s")),
            &link.mtu,
            &link.counters.received.packets,
            &link.counters.sent.packets,
            &list(link.addresses.iter(), usize::MAX),
        ]);
    }
    table.write_if_any(out)?;

    let mut table = Table::new(&["CARD", "LINK", "STATE", "LACP"]);
    for (link, member) in members(links) {
        table.push(&[
            &member.nic,
            &link.interface,
            &member.state,
            &lacp_summary(member),
        ]);
    }
    table.write_if_any(out)
}

/// The cards' own counters that are not zero.
pub(super) fn card_counters(links: &[Link], out: &mut impl Write) -> io::Result<()> {
    let mut table = Table::new(&["CARD", "COUNTER", ">VALUE"]);
    for (_, member) in members(links) {
        for (name, value) in member.card.counters.iter().filter(|(_, value)| **value > 0) {
            table.push(&[&member.nic, name, value]);
        }
    }
    table.write_if_any(out)
}

fn lacp_summary(member: &Member) -> String {
    match member.lacp.as_ref().map(|lacp| &lacp.partner) {
        None => "-".into(),
        Some(None) => "no partner".into(),
        Some(Some(it)) => {
            let state = it.state.join(" ");
            format!(
                "partner {}, key {}, port {}: {state}",
                it.system, it.key, it.port
            )
        }
    }
}

pub(super) fn metrics(links: &[Link], out: &mut impl Write) -> io::Result<()> {
    let mut per_link = |name, help, value: fn(&Link) -> u64| {
        let mut family = Family::begin(out, name, help)?;
        (links.iter()).try_for_each(|link| family.sample(&[("link", &link.interface)], value(link)))
    };
    per_link(
        "link_carrier",
        "Whether a card sends for each link.",
        |it| it.link_mbps.is_some().into(),
    )?;
    per_link(
        "link_speed_bytes",
        "Bytes a second of those cards together.",
        |it| u64::from(it.link_mbps.unwrap_or(0)) * 125_000,
    )?;

    let mut per_direction = |name, help, value: fn(Traffic) -> u64| {
        let mut family = Family::begin(out, name, help)?;
        for Link {
            interface,
            counters,
            ..
        } in links
        {
            for (direction, traffic) in [("received", counters.received), ("sent", counters.sent)] {
                family.sample(
                    &[("link", interface), ("direction", direction)],
                    value(traffic),
                )?;
            }
        }
        io::Result::Ok(())
    };
    per_direction("link_packets_total", "Frames on each link's wire.", |it| {
        it.packets
    })?;
    per_direction("link_bytes_total", "Bytes on each link's wire.", |it| {
        it.bytes
    })?;
    per_direction("link_drops_total", "Frames dropped on each link.", |it| {
        it.dropped
    })?;
    member_metrics(links, out)
}

fn member_metrics(links: &[Link], out: &mut impl Write) -> io::Result<()> {
    let labelled =
        || members(links).map(|(link, it)| (it, [("link", &*link.interface), ("card", &*it.nic)]));
    let mut per_member = |name, help, value: fn(&Member) -> Option<bool>| {
        let mut family = Family::begin(out, name, help)?;
        let mut samples = labelled().filter_map(|(it, labels)| Some((labels, value(it)?)));
        samples.try_for_each(|(labels, value)| family.sample(&labels, u8::from(value)))
    };
    per_member("member_up", "Whether each card has link.", |it| {
        Some(it.card.link_mbps.is_some())
    })?;
    per_member(
        "member_active",
        "Whether each card sends for its link.",
        |it| Some(it.state == "active"),
    )?;
    per_member(
        "member_lacp_in_sync",
        "Whether LACP has put each card in its bond's aggregate.",
        |it| Some(it.lacp.as_ref()?.state.iter().any(|bit| bit == "in_sync")),
    )?;
    per_member(
        "member_lacp_partner",
        "Whether each card hears an LACP partner.",
        |it| Some(it.lacp.as_ref()?.partner.is_some()),
    )?;
    let mut family = Family::begin(out, "member_events_total", "Each card's own counters.")?;
    labelled().try_for_each(|(it, labels)| family.samples(&labels, "counter", &it.card.counters))
}

fn members(links: &[Link]) -> impl Iterator<Item = (&Link, &Member)> {
    (links.iter()).flat_map(|link| link.cards.iter().map(move |member| (link, member)))
}
