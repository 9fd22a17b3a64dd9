//! The kernel's multicast groups, for a virtual function that may not have all of them.
//!
//! They include the services' groups, which the library has the kernel join too.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use usnet_ixgbe::{Card, Filters, MacAddress};

/// Each line has an interface's index and name, two counts, and a group's address.
const TABLE: &str = "/proc/thread-self/net/dev_mcast";
/// Room for the groups of thousands of interfaces.
const LONGEST_TABLE: usize = 1 << 20;

/// Keeps a card's list of groups in step with an interface's.
pub(super) struct GroupList {
    /// Opened beforehand, because the sandbox lets the card's thread open nothing.
    table: File,
    interface: String,
    /// The card's filters, but for the groups.
    filters: Filters,
    listed: Vec<MacAddress>,
}

impl GroupList {
    pub(super) fn of(interface: &str, filters: Filters) -> io::Result<Self> {
        Ok(Self {
            table: File::open(TABLE)?,
            interface: interface.into(),
            filters,
            listed: Vec::new(),
        })
    }

    pub(super) fn tend(&mut self, card: &mut Card) -> Result<(), Box<dyn std::error::Error>> {
        if !card.must_list_groups() {
            return Ok(());
        }
        let groups = parse(&self.read()?, &self.interface);
        if groups == self.listed {
            return Ok(());
        }
        let mut filters = self.filters.clone();
        filters.needed_groups = groups
            .iter()
            .copied()
            .take(Filters::MAX_LISTED_GROUPS)
            .collect();
        if groups.len() > Filters::MAX_LISTED_GROUPS {
            log::warn!(
                "only {} of {} multicast groups are received; on the host, run `ip link set DEVICE vf N trust on`",
                Filters::MAX_LISTED_GROUPS,
                groups.len()
            );
        }
        card.set_filters(filters)?;
        self.listed = groups;
        Ok(())
    }

    fn read(&self) -> io::Result<String> {
        let (mut text, mut piece) = (Vec::new(), [0; 4096]);
        while text.len() < LONGEST_TABLE {
            match self.table.read_at(&mut piece, text.len() as u64)? {
                0 => break,
                len => text.extend_from_slice(&piece[..len]),
            }
        }
        Ok(String::from_utf8_lossy(&text).into_owned())
    }
}

/// The groups of `interface`. Those of neighbour discovery come first, as IPv6 needs them.
fn parse(table: &str, interface: &str) -> Vec<MacAddress> {
    let group = |line: &str| {
        let [_, name, _, _, address] = *line.split_whitespace().collect::<Vec<_>>() else {
            return None;
        };
        let [0, 0, group @ ..] = u64::from_str_radix(address, 16).ok()?.to_be_bytes() else {
            return None;
        };
        (name == interface).then_some(group)
    };
    let mut groups: Vec<_> = table.lines().filter_map(group).collect();
    groups.sort_by_key(|group| !matches!(group, [0x33, 0x33, 0xFF, ..] | [0x33, 0x33, 0, 0, 0, 1]));
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbour_discovery_comes_first_and_other_interfaces_not_at_all() {
        let table = "2    usnet0          1     0     01005e000001\n\
                     3    usnet01         1     0     3333ff000002\n\
                     2    usnet0          1     0     3333ff000001\n";
        let expected = [[0x33, 0x33, 0xFF, 0, 0, 1], [1, 0, 0x5E, 0, 0, 1]];
        assert_eq!(parse(table, "usnet0"), expected);
    }
}
