//! One query, and what counts as its answer.

use std::io;
use std::net::IpAddr;

use hickory_proto::op::{Header, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, RecordType};
use hickory_proto::serialize::binary::BinDecodable;

/// The longest chain of aliases that is followed.
const MAX_ALIASES: usize = 16;

pub(super) struct Question {
    id: u16,
    query: Query,
}

pub(super) enum Reply {
    /// The answer, which may be that there are none.
    Addresses(Vec<IpAddr>),
    /// The answer does not fit in a datagram.
    Truncated,
    Refused(ResponseCode),
}

impl Question {
    pub(super) fn new(name: &Name, kind: RecordType) -> Self {
        let [high, low, ..] = crate::random().to_be_bytes();
        Self {
            id: u16::from_be_bytes([high, low]),
            query: Query::query(name.clone(), kind),
        }
    }

    pub(super) fn to_bytes(&self) -> io::Result<Vec<u8>> {
        let mut message = Message::new(self.id, MessageType::Query, OpCode::Query);
        message.metadata.recursion_desired = true;
        message.add_query(self.query.clone());
        (message.to_vec()).map_err(|error| io::Error::other(error.to_string()))
    }

    /// Reads `bytes`, unless they are malformed or reply to something else.
    pub(super) fn reply_in(&self, bytes: &[u8]) -> Option<Reply> {
        let header = Header::from_bytes(bytes).ok()?.metadata;
        if header.id != self.id || header.message_type != MessageType::Response {
            return None;
        }
        if header.truncation {
            return Some(Reply::Truncated);
        }
        let message = Message::from_vec(bytes).ok()?;
        match header.response_code {
            ResponseCode::NoError | ResponseCode::NXDomain => {
                let is_ours = message.queries == std::slice::from_ref(&self.query);
                is_ours.then(|| Reply::Addresses(self.addresses_in(&message)))
            }
            code => Some(Reply::Refused(code)),
        }
    }

    /// Only the records of the name that was asked for count, or of the one that it is an alias of.
    fn addresses_in(&self, message: &Message) -> Vec<IpAddr> {
        let records_of = |name| message.answers.iter().filter(move |it| &it.name == name);
        let mut name = &self.query.name;
        for _ in 0..MAX_ALIASES {
            let alias = records_of(name).find_map(|record| match &record.data {
                RData::CNAME(target) => Some(&target.0),
                _ => None,
            });
            let Some(alias) = alias else { break };
            name = alias;
        }
        let records = records_of(name).filter(|it| it.record_type() == self.query.query_type);
        records.filter_map(|record| record.data.ip_addr()).collect()
    }
}
