//! The interfaces that an entry names, and copies of it that name others.

use super::numbers::*;
use super::{Entry, EntryKind, number_at};

impl Entry {
    /// The indexes of the interfaces that it is on, or leads by.
    pub fn links(&self) -> Vec<u32> {
        let mut links = Vec::new();
        let _ = self.clone().relink(|index| {
            links.push(index);
            Some(index)
        });
        links
    }

    /// The names of the interfaces that a rule is for.
    pub fn interfaces(&self) -> Vec<&str> {
        let names = rule::NAMES.iter().filter(|_| self.kind == EntryKind::Rule);
        names.filter_map(|&it| self.attributes.text(it)).collect()
    }

    /// A copy for other interfaces, whose indexes and names the two functions give.
    ///
    /// A route loses the hops by interfaces that have no index. Nothing is left without any.
    pub fn moved(
        &self,
        index: impl FnMut(u32) -> Option<u32>,
        name: impl Fn(&str) -> String,
    ) -> Option<Self> {
        let mut moved = self.clone();
        moved.relink(index)?;
        let named: &[u16] = match self.kind {
            EntryKind::Rule => &rule::NAMES,
            EntryKind::Address => &[address::LABEL],
            _ => &[],
        };
        for &kind in named {
            let Some(former) = self.attributes.text(kind) else {
                continue;
            };
            // A label is the interface's name, perhaps with a suffix such as `:1`.
            let (interface, suffix) = former.split_at(former.find(':').unwrap_or(former.len()));
            match name(interface) + suffix {
                new if new == former => {}
                new if new.len() < libc::IFNAMSIZ => moved.attributes.set_text(kind, &new),
                _ => moved.attributes.remove(&[kind]),
            }
        }
        Some(moved)
    }

    /// The same, with another [`protocol`](Self::protocol) if it is an address or a rule.
    pub fn marked(mut self, protocol: u8) -> Self {
        match self.kind {
            EntryKind::Address => self.attributes.set(address::PROTOCOL, [protocol]),
            EntryKind::Rule => self.attributes.set(rule::PROTOCOL, [protocol]),
            _ => {}
        }
        self
    }

    /// The same, but if it is an address, one that neither expires nor is checked for duplicates.
    pub fn fixed(mut self) -> Self {
        if self.kind != EntryKind::Address {
            return self;
        }
        if self.expires() {
            self.attributes.remove(&[address::LIFETIMES]);
        }
        match self.is_ipv6() {
            true => self.without_dad(),
            false => self,
        }
    }

    pub(super) fn without_dad(&self) -> Self {
        let flags = self.attributes.number(address::FLAGS).unwrap_or(0) | address::NO_DAD;
        let mut copy = self.clone();
        copy.attributes.set(address::FLAGS, flags.to_ne_bytes());
        copy
    }

    /// A nexthop's number.
    pub(super) fn id(&self) -> u32 {
        self.attributes.number(nexthop::ID).unwrap_or(0)
    }

    /// The numbers of a group's nexthops.
    pub(super) fn members(&self) -> impl Iterator<Item = u32> {
        let group = self.attributes.get(nexthop::GROUP).unwrap_or_default();
        (group.chunks(nexthop::MEMBER_LEN)).filter_map(|member| number_at(member, 0))
    }

    pub(super) fn with_members_among(&self, present: &[Self]) -> Self {
        let mut copy = self.clone();
        if let Some(group) = self.attributes.get(nexthop::GROUP) {
            let exists = |id| present.iter().any(|nexthop| nexthop.id() == id);
            let members = group.chunks(nexthop::MEMBER_LEN);
            let members = members.filter(|member| number_at(member, 0).is_some_and(exists));
            (copy.attributes).set(nexthop::GROUP, members.collect::<Vec<_>>().concat());
        }
        copy
    }

    /// Changes each hop of a route with several, and drops those for which `edit` says false.
    pub(super) fn edit_hops(&mut self, mut edit: impl FnMut(&mut [u8]) -> bool) {
        let Some(mut rest) = self.attributes.get(route::HOPS) else {
            return;
        };
        let mut hops = Vec::new();
        while let Some(&len) = rest.first_chunk()
            && let len @ route::HOP_HEADER_LEN.. = usize::from(u16::from_ne_bytes(len))
            && let Some((hop, after)) = rest.split_at_checked(len.next_multiple_of(4))
        {
            let mut hop = hop.to_vec();
            if edit(&mut hop) {
                hops.append(&mut hop);
            }
            rest = after;
        }
        self.attributes.set(route::HOPS, hops);
    }

    fn relink(&mut self, mut index: impl FnMut(u32) -> Option<u32>) -> Option<()> {
        let mut replace = |bytes: &mut [u8], at: usize| {
            let new = index(number_at(bytes, at)?)?;
            bytes[at..at + 4].copy_from_slice(&new.to_ne_bytes());
            Some(())
        };
        let link = match self.kind {
            EntryKind::Address | EntryKind::Neighbour => return replace(&mut self.header, INDEX),
            EntryKind::Rule => return Some(()),
            EntryKind::Nexthop => nexthop::LINK,
            EntryKind::Route => {
                self.edit_hops(|hop| replace(hop, INDEX).is_some());
                if self.attributes.get(route::HOPS) == Some(&[]) {
                    return None;
                }
                route::LINK
            }
        };
        let mut attributes = self.attributes.0.iter_mut();
        match attributes.find(|(kind, _)| *kind == link) {
            Some((_, value)) => replace(value, 0),
            None => Some(()),
        }
    }
}
