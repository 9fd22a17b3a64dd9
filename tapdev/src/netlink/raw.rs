//! Messages whose attributes stay bytes, so that those which no parser knows are kept too.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;

use netlink_packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLA_TYPE_MASK, NetlinkDeserializable, NetlinkHeader,
    NetlinkSerializable, NlasIterator,
};
use serde::{Deserialize, Serialize};

use super::Netlink;

/// A message's type, and all that follows netlink's own header.
#[derive(Clone, Debug)]
pub(super) struct Raw {
    pub(super) kind: u16,
    pub(super) payload: Vec<u8>,
}

impl Raw {
    pub(super) fn new(kind: u16, header: &[u8], attributes: &Attributes) -> Self {
        let payload = [header, &attributes.to_bytes()].concat();
        Self { kind, payload }
    }

    /// A message without attributes.
    pub(super) fn bare(kind: u16, payload: &[u8]) -> Self {
        let payload = payload.to_vec();
        Self { kind, payload }
    }
}

impl NetlinkSerializable for Raw {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        self.payload.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.payload);
    }
}

impl NetlinkDeserializable for Raw {
    type Error = Infallible;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self::bare(header.message_type, payload))
    }
}

/// Each attribute's number, with its flag for nesting, and its value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Attributes(pub(super) Vec<(u16, Vec<u8>)>);

impl Attributes {
    pub(super) fn parse(bytes: &[u8]) -> Self {
        let attributes = NlasIterator::new(bytes).map_while(Result::ok).map(|it| {
            let nested = if it.nested_flag() { NLA_F_NESTED } else { 0 };
            (it.kind() | nested, it.value().to_vec())
        });
        Self(attributes.collect())
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let attributes = self.0.iter().cloned();
        let attributes = Vec::from_iter(attributes.map(|(kind, it)| DefaultNla::new(kind, it)));
        let mut bytes = vec![0; attributes.as_slice().buffer_len()];
        attributes.as_slice().emit(&mut bytes);
        bytes
    }

    pub(super) fn get(&self, kind: u16) -> Option<&[u8]> {
        let found = self.0.iter().find(|it| it.0 & NLA_TYPE_MASK == kind);
        found.map(|(_, value)| &value[..])
    }

    pub(super) fn number(&self, kind: u16) -> Option<u32> {
        number_at(self.get(kind)?, 0)
    }

    pub(super) fn text(&self, kind: u16) -> Option<&str> {
        Some(str::from_utf8(self.get(kind)?).ok()?.trim_end_matches('\0'))
    }

    pub(super) fn ip(&self, kind: u16) -> Option<IpAddr> {
        let bytes = self.get(kind)?;
        let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
        v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
            .ok()
    }

    pub(super) fn nested(&self, kind: u16) -> Self {
        Self::parse(self.get(kind).unwrap_or_default())
    }

    pub(super) fn set(&mut self, kind: u16, value: impl Into<Vec<u8>>) {
        self.remove(&[kind & NLA_TYPE_MASK]);
        self.0.push((kind, value.into()));
    }

    pub(super) fn set_text(&mut self, kind: u16, text: &str) {
        self.set(kind, [text, "\0"].concat());
    }

    pub(super) fn set_nested(&mut self, kind: u16, inner: &Self) {
        self.set(kind | NLA_F_NESTED, inner.to_bytes());
    }

    pub(super) fn remove(&mut self, kinds: &[u16]) {
        (self.0).retain(|(kind, _)| !kinds.contains(&(kind & NLA_TYPE_MASK)));
    }
}

pub(super) fn number_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

impl Netlink {
    /// The header and the attributes of all that the kernel lists for a request with `header`.
    pub(super) fn list_raw(
        &mut self,
        message_type: u16,
        header: &[u8],
    ) -> io::Result<Vec<(Vec<u8>, Attributes)>> {
        let replies = self.dump(&Raw::bare(message_type, header))?;
        let replies = replies.iter().filter_map(|Raw { payload, .. }| {
            let (header, attributes) = payload.split_at_checked(header.len())?;
            Some((header.to_vec(), Attributes::parse(attributes)))
        });
        Ok(replies.collect())
    }
}
