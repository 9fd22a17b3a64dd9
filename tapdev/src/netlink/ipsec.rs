//! The kernel's IPsec policies for outgoing packets, of which a route's look-up says nothing.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NlasIterator};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_XFRM;
use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::raw::Raw;
use super::{RouteKey, Selector, exchange, open_socket};
use crate::error::Context;
use crate::{Error, Result};

const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRM_MSG_GETDEFAULT: u16 = 0x28;
const XFRM_USERPOLICY_BLOCK: u8 = 1;
const XFRMNLGRP_EXPIRE: u32 = 2;
const XFRMNLGRP_POLICY: u32 = 4;
const XFRMA_TMPL: u16 = 5;
const XFRMA_MARK: u16 = 21;
const XFRMA_IF_ID: u16 = 31;
const XFRM_POLICY_OUT: u8 = 1;

/// The length of `struct xfrm_userpolicy_info`, and the offsets of its fields.
const INFO_LEN: usize = 168;
const ADDRESSES: [usize; 2] = [16, 0];
const PORTS: [usize; 2] = [36, 32];
const FAMILY: usize = 40;
const PREFIX_LENS: [usize; 2] = [43, 42];
const PROTOCOL: usize = 44;
const INTERFACE: usize = 48;
const PRIORITY: usize = 152;
const DIRECTION: usize = 160;
const ACTION: usize = 161;

/// What an [`IpsecPolicy`] does with a packet, from the strictest to the mildest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum IpsecAction {
    /// Refuses it.
    Block,
    /// Transforms it.
    Protect,
    /// Lets it leave as it is.
    Bypass,
}

/// A policy for packets without a mark. Of those that match, the lowest priority wins.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct IpsecPolicy {
    /// Its priority.
    pub priority: u32,
    /// What it does.
    pub action: IpsecAction,
    /// The destinations and ports that it singles out.
    pub selector: Selector,
    source: IpNet,
    /// The source's and the destination's, each with its mask.
    ports: [[u16; 2]; 2],
    protocol: u8,
    interface: u32,
}

impl IpsecPolicy {
    /// Whether it applies to the packet of `key`, from `source` and by the interface of that index.
    pub fn matches(&self, key: &RouteKey, source: IpAddr, interface: u32) -> bool {
        let mut ports = self.ports.iter().zip(key.ports);
        self.selector.destination.contains(&key.destination)
            && self.source.contains(&source)
            && ports.all(|([wanted, mask], port)| (wanted ^ port) & mask == 0)
            && [0, key.protocol].contains(&self.protocol)
            && [0, interface].contains(&self.interface)
    }

    fn parse(payload: &[u8]) -> Option<Self> {
        fn field<const N: usize>(info: &[u8], at: usize) -> [u8; N] {
            std::array::from_fn(|index| info[at + index])
        }
        let (info, attributes) = payload.split_at_checked(INFO_LEN)?;
        let mut action = IpsecAction::Bypass;
        for attribute in NlasIterator::new(attributes).flatten() {
            let is_zero = attribute.value().starts_with(&[0; 4]);
            match attribute.kind() {
                XFRMA_TMPL => action = IpsecAction::Protect,
                XFRMA_MARK | XFRMA_IF_ID if !is_zero => return None,
                _ => {}
            }
        }
        let [source, destination] = [0, 1].map(|end| {
            let address = match u16::from_ne_bytes(field(info, FAMILY)).into() {
                libc::AF_INET => field::<4>(info, ADDRESSES[end]).into(),
                _ => field::<16>(info, ADDRESSES[end]).into(),
            };
            IpNet::new(address, info[PREFIX_LENS[end]]).ok()
        });
        let ports = PORTS.map(|at| [at, at + 2].map(|at| u16::from_be_bytes(field(info, at))));
        (info[DIRECTION] == XFRM_POLICY_OUT).then_some(Self {
            priority: u32::from_ne_bytes(field(info, PRIORITY)),
            action: if info[ACTION] == 0 {
                action
            } else {
                IpsecAction::Block
            },
            selector: Selector {
                destination: destination?.trunc(),
                ports: ports.map(|[port, mask]| Some([port & mask, port | !mask])),
                is_irregular: (ports.iter())
                    .any(|[_, mask]| mask.leading_ones() != mask.count_ones()),
            },
            source: source?,
            ports,
            protocol: info[PROTOCOL],
            interface: u32::from_ne_bytes(field(info, INTERFACE)),
        })
    }
}

/// The policies of the calling thread's network namespace.
pub fn ipsec_policies() -> Result<Vec<IpsecPolicy>> {
    let (socket, mut policies) = (open_socket(NETLINK_XFRM)?, Vec::new());
    let request = Raw {
        kind: XFRM_MSG_GETPOLICY,
        payload: Vec::new(),
    };
    let add = |raw: Raw| policies.extend(IpsecPolicy::parse(&raw.payload));
    exchange(&socket, 1, request, NLM_F_DUMP, add).doing("list IPsec policies")?;
    Ok(policies)
}

/// Whether a packet that no policy matches is refused, as after `ip xfrm policy setdefault out block`.
pub fn ipsec_blocks_by_default() -> Result<bool> {
    let (socket, mut blocks) = (open_socket(NETLINK_XFRM)?, false);
    let request = Raw::bare(XFRM_MSG_GETDEFAULT, &[0; 4]);
    // The defaults are for incoming, forwarded and outgoing packets.
    let read = |raw: Raw| blocks = raw.payload.get(2) == Some(&XFRM_USERPOLICY_BLOCK);
    match exchange(&socket, 1, request, NLM_F_ACK, read) {
        // Before Linux 5.15 there are none.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(false),
        result => result.map(|()| blocks).doing("look up IPsec's default"),
    }
}

/// Becomes readable when the policies may have changed.
#[derive(Debug)]
pub struct IpsecWatcher(Socket);

impl IpsecWatcher {
    /// Starts watching the calling thread's network namespace, unless the kernel has no IPsec.
    pub fn open() -> Result<Option<Self>> {
        let is_absent = |cause: &io::Error| cause.raw_os_error() == Some(libc::EPROTONOSUPPORT);
        let socket = match open_socket(NETLINK_XFRM) {
            Err(Error::Refused { cause, .. }) if is_absent(&cause) => return Ok(None),
            socket => socket?,
        };
        let groups = [XFRMNLGRP_POLICY, XFRMNLGRP_EXPIRE];
        super::subscribe(&socket, &groups).doing("watch IPsec policies")?;
        Ok(Some(Self(socket)))
    }

    /// Whether anything changed since the last call. Never blocks.
    pub fn changed(&self) -> bool {
        let next = || rustix::net::recv(&self.0, &mut [0_u8; 1], RecvFlags::DONTWAIT);
        let is_notice = || matches!(next(), Ok(_) | Err(Errno::NOBUFS)).then_some(());
        std::iter::from_fn(is_notice).count() > 0
    }
}

impl AsFd for IpsecWatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
