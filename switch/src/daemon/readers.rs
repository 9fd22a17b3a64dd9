//! How many answers may be under way, so that readers who stall use up only their own share.

use std::collections::HashMap;
use std::sync::Arc;

use usnet_channel::control::{Code, Refusal};

const MAX_FOR_OPERATOR: usize = 16;
const MAX_PER_USER: usize = 4;
/// For all users but the operator together.
const MAX_FOR_USERS: usize = 64;

/// Whose share an answer counts against.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Reader {
    Operator,
    /// The process that serves the metrics, which must go on however many users stall.
    Exporter,
    User(u32),
}

/// The thread that writes an answer holds one until it ends.
pub(super) type Place = Arc<()>;

#[derive(Default)]
pub(super) struct Readers(HashMap<Reader, Place>);

impl Readers {
    pub(super) fn admit(&mut self, reader: Reader) -> Result<Place, Refusal> {
        let taken = |place: &Place| Arc::strong_count(place) - 1;
        self.0.retain(|_, place| taken(place) > 0);
        let users = (self.0.iter()).filter(|(reader, _)| matches!(reader, Reader::User(_)));
        let by_users: usize = users.map(|(_, place)| taken(place)).sum();
        let place = self.0.entry(reader).or_default();
        let has_room = match reader {
            Reader::Operator => taken(place) < MAX_FOR_OPERATOR,
            Reader::Exporter => taken(place) < MAX_PER_USER,
            Reader::User(_) => taken(place) < MAX_PER_USER && by_users < MAX_FOR_USERS,
        };
        let message = "too many reports and captures are running; stop one";
        (has_room.then(|| Arc::clone(place))).ok_or_else(|| Refusal::new(Code::Quota, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stalled_readers_use_up_only_their_own_share() {
        let mut readers = Readers::default();
        let mut take_all =
            |reader| Vec::from_iter((0..99).map_while(|_| readers.admit(reader).ok()));
        let held = Vec::from_iter((0..20).map(|user| take_all(Reader::User(user))));
        assert_eq!([0, 15, 16].map(|user| held[user].len()), [4, 4, 0]);
        assert_eq!(take_all(Reader::Operator).len(), MAX_FOR_OPERATOR);
        assert_eq!(take_all(Reader::Exporter).len(), MAX_PER_USER);
        drop(held);
        assert_eq!(take_all(Reader::User(16)).len(), MAX_PER_USER);
    }
}
