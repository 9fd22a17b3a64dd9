//! The host's addresses: those that all stacks share, and those of services.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::address::Address;
use crate::table::{Ending, OwnAddress, Ports, Site};
use crate::{ClaimError, Registry, StackId};

/// The most addresses that all services together may have.
const MAX_OWN: usize = 16_384;

impl Registry {
    /// Sets the shared addresses, each with its prefix length: all that the kernel's interface has,
    /// up to 4,096. Rules and flows on one that goes are kept in case it comes back.
    pub fn set_addresses(&mut self, networks: &[IpNet]) {
        let addresses = networks.iter().map(|net| Address::from(net.addr()));
        let mut new: HashSet<_> = addresses.clone().filter(|it| it.is_unicast()).collect();
        let shared = &mut Arc::make_mut(&mut Arc::make_mut(&mut self.table).addresses).shared;
        self.is_present = shared.iter().map(|address| new.remove(address)).collect();
        for address in addresses.filter(|address| new.remove(address)) {
            // An address that is gone keeps its number until there is no other.
            if shared.len() < Site::FIRST_OWN.into() {
                shared.push(address);
                self.is_present.push(true);
            } else if let Some(spare) = (self.next_spare..shared.len())
                .chain(0..self.next_spare)
                .find(|&site| !self.is_present[site])
            {
                // Numbers go round, so that an address's flows are long gone when its number comes.
                self.next_spare = spare + 1;
                shared[spare] = address;
                self.is_present[spare] = true;
            }
        }
        let directed = networks.iter().filter_map(|net| match net {
            IpNet::V4(v4) if v4.prefix_len() < 31 => Some(Address::from(net.broadcast())),
            _ => None,
        });
        self.broadcasts = directed.chain([Address::BROADCAST]).collect();
        self.reindex();
    }

    /// Whether `ip` is one of the shared addresses.
    pub fn is_shared(&self, ip: IpAddr) -> bool {
        self.table.is_shared(ip.into())
    }

    /// Gives a service an address, which only stacks of the same user can hold as well.
    ///
    /// The switch answers ARP, neighbour solicitations and ping for it. Its ports still need rules.
    /// While the kernel has the same address, the kernel's comes first.
    pub fn claim_address(&mut self, stack: StackId, ip: IpAddr) -> Result<(), ClaimError> {
        let (address, limit) = (Address::from(ip), self.quotas_of(stack)?.addresses_per_user);
        let (_, account, user) = self.service(stack)?;
        ClaimError::check_quota("addresses per user", account.addresses, limit)?;
        if !address.is_unicast() || self.table.is_group(address) {
            return Err(ClaimError::Invalid(
                "a service's address must be a unicast address",
            ));
        }
        let in_use = |owner| ClaimError::AddressInUse {
            address: address.ip(),
            owner,
        };
        let site = match self.table.site(address) {
            Some(site) => match self.table.own_address(site) {
                None => return Err(in_use(StackId::KERNEL)),
                Some(own) if own.user != user || own.stacks.contains(&stack) => {
                    return Err(in_use(own.stacks[0]));
                }
                Some(_) => site,
            },
            None => self.add_own_address(address, user)?,
        };
        self.edit_own_address(site, |own| own.stacks.push(stack));
        Arc::make_mut(&mut self.edit().services)
            .entry(stack)
            .or_default()
            .push(address);
        let (holdings, account, _) = self.service(stack)?;
        holdings.addresses.insert(address, site);
        account.addresses += 1;
        Ok(())
    }

    /// Takes an address and the rules on it from a service. Returns whether it had the address.
    pub fn release_address(&mut self, stack: StackId, address: IpAddr) -> bool {
        self.release_addresses(stack, &[address.into()])
    }

    pub(super) fn release_addresses(&mut self, stack: StackId, addresses: &[Address]) -> bool {
        let mut had_any = false;
        for address in addresses {
            let Ok((holdings, account, _)) = self.service(stack) else {
                break;
            };
            let Some(site) = holdings.addresses.remove(address) else {
                continue;
            };
            had_any = true;
            account.addresses -= 1;
            let rules = holdings.rules.iter().filter(|(_, on)| **on == Some(site));
            for rule in rules.map(|(rule, _)| *rule).collect::<Vec<_>>() {
                self.release(stack, &rule);
            }
            self.edit_own_address(site, |own| own.stacks.retain(|&holder| holder != stack));
            let held = Arc::make_mut(&mut self.edit().services).entry(stack);
            held.or_default().retain(|held| held != address);
        }
        if had_any {
            Arc::make_mut(&mut self.edit().own_addresses).retain(|_, own| !own.stacks.is_empty());
            self.reindex();
        }
        had_any
    }

    pub(super) fn edit_own_address(&mut self, site: Site, edit: impl FnOnce(&mut OwnAddress)) {
        let own_addresses = Arc::make_mut(&mut self.edit().own_addresses);
        site.own_index()
            .and_then(|index| own_addresses.get_mut(index))
            .map(edit);
    }

    fn add_own_address(&mut self, address: Address, user: u32) -> Result<Site, ClaimError> {
        ClaimError::check_quota(
            "addresses of services",
            self.table.own_addresses.len(),
            MAX_OWN,
        )?;
        let index = Arc::make_mut(&mut self.edit().own_addresses).insert(OwnAddress {
            address,
            user,
            stacks: Vec::new(),
            ports: Ports::new(),
        });
        self.reindex();
        Ok(own_site(index))
    }

    /// An address that is listed twice is found as the last, so the kernel's beat the services'.
    fn reindex(&mut self) {
        let table = Arc::make_mut(&mut self.table);
        let addresses = Arc::make_mut(&mut table.addresses);
        let own = table
            .own_addresses
            .iter()
            .map(|(index, own)| (own.address, own_site(index)));
        let broadcasts = self
            .broadcasts
            .iter()
            .map(|&address| (address, Site::BROADCAST));
        let shared = addresses.shared.iter().copied().zip((0..).map(Site));
        let shared = shared.filter(|(_, site)| self.is_present[usize::from(site.0)]);
        addresses.sites.clear();
        addresses.sites.extend(own.chain(broadcasts).chain(shared));
        addresses.endings.fill(Ending::None);
        for (&address, &site) in &addresses.sites {
            let ending = &mut addresses.endings[address.ending()];
            *ending = match ending {
                Ending::None => Ending::One(address, site),
                _ => Ending::Several,
            };
        }
    }
}

fn own_site(index: usize) -> Site {
    Site(Site::FIRST_OWN + u16::try_from(index).expect("bounded by MAX_OWN"))
}
