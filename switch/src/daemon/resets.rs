//! Resets the peers of a service that has died, by the table of connections that it published.
//!
//! The daemon plays the service: it sends the resets on a new channel under the service's id, whose
//! claims last until then. So the matcher holds them to the rules for that service's frames, and a
//! table that lies achieves nothing that the service could not have done alive.

use std::io;
use std::time::{Duration, Instant};

use usnet_channel::connections::{Connection, Published, State};
use usnet_channel::{Channel, DEFAULT_PAGES, Inlet, ServiceEnd, Shape};
use usnet_packet::ethernet::Mac;
use usnet_packet::{Offload, tcp};

/// How often [`Resets::advance`] is due.
pub(super) const INTERVAL: Duration = Duration::from_millis(1);
/// Rows are taken at this pace, so that a peer with many connections is not flooded.
const ROWS_PER_MILLISECOND: usize = 32;
/// A table that would take longer at that pace is spread over this many.
const MAX_MILLISECONDS: usize = 1000;
/// The most rows in one step, so that the control thread's other clients have their turn.
const ROWS_PER_STEP: usize = 2048;
/// When a wire that stays full is given up on.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

/// The resets for one table, as far as they have come.
pub(super) struct Resets {
    end: ServiceEnd,
    /// It outlasts the worker's end, so that the worker does not pay for unmapping.
    _channel: Channel,
    mac: Mac,
    began: Instant,
    rows: usize,
    rows_taken: usize,
    /// Frames for which the channel has had no room yet, each after its link, the next one last.
    unsent: Vec<(u8, Vec<u8>)>,
}

impl Resets {
    /// Prepares for `table`, and returns the inlet at which the resets will appear.
    pub(super) fn new(table: Published<'_>, mac: Mac, now: Instant) -> io::Result<(Self, Inlet)> {
        let shape = Shape::new(DEFAULT_PAGES, 1, 0)?;
        let (mut channel, descriptors) = Channel::new(shape)?;
        let end = ServiceEnd::open_shaped(shape, descriptors)?;
        let mut ours = channel.start()?.remove(0);
        ours.carry_links();
        let resets = Self {
            end,
            _channel: channel,
            mac,
            began: now,
            rows: table.rows(),
            rows_taken: 0,
            unsent: Vec::new(),
        };
        Ok((resets, ours.inlet))
    }

    /// Sends what is due and has room. Returns whether the switch has taken the last reset.
    pub(super) fn advance(&mut self, table: Published<'_>, now: Instant) -> bool {
        if self.unsent.is_empty() {
            let end = self.rows_due(now).min(self.rows_taken + ROWS_PER_STEP);
            let connections = table.read(self.rows_taken..end);
            let frames = connections
                .iter()
                .flat_map(|it| resets_for(it, self.mac).map(|frame| (it.link, frame)));
            self.unsent.extend(frames.rev());
            self.rows_taken = end;
        }
        while let Some((link, frame)) = self.unsent.last()
            && let Some(mut buffer) = self.end.allocate(frame.len())
        {
            self.end
                .pool()
                .bytes_mut(&mut buffer)
                .copy_from_slice(frame);
            self.end.send_by_link(*link, buffer, Offload::NONE);
            self.unsent.pop();
        }
        self.end.flush();
        self.rows_taken == self.rows && self.unsent.is_empty() && self.end.is_drained()
    }

    pub(super) fn is_overdue(&self, now: Instant) -> bool {
        now > self.began + PATIENCE
    }

    fn rows_due(&self, now: Instant) -> usize {
        let pace = ROWS_PER_MILLISECOND.max(self.rows.div_ceil(MAX_MILLISECONDS));
        let elapsed = now.saturating_duration_since(self.began).as_millis();
        let milliseconds = usize::try_from(elapsed + 1).unwrap_or(usize::MAX);
        self.rows.min(pace.saturating_mul(milliseconds))
    }
}

/// A peer heeds a reset only at exactly the sequence number that it expects (RFC 5961). That is
/// `snd_nxt` if it got everything, and `snd_una` if it lacks the oldest segment. If it is in between,
/// the peer answers with it, and the matcher resets that answer once the port is free.
fn resets_for(connection: &Connection, mac: Mac) -> impl DoubleEndedIterator<Item = Vec<u8>> {
    let &Connection {
        local,
        remote,
        next_hop,
        snd_una,
        snd_nxt,
        rcv_nxt,
        ..
    } = connection;
    // The first has no peer yet. The second's has all our data and its end, which a reset could
    // make it discard: that is how every connection stands after an orderly exit.
    let is_waiting = !matches!(connection.state, State::SynSent | State::FinWait2);
    let count = match is_waiting && next_hop != Mac::default() {
        true => 1 + usize::from(snd_una != snd_nxt),
        false => 0,
    };
    let sequences = [snd_nxt, snd_una].into_iter().take(count);
    sequences.map(move |sequence| tcp::abort((mac, local), (next_hop, remote), sequence, rcv_nxt))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use usnet_channel::connections::{MAX_ROWS, Table};
    use usnet_packet::ParsedFrame;

    use super::*;

    fn connection(state: State, snd_una: u32, snd_nxt: u32) -> Connection {
        let ends = ["192.0.2.1:80", "192.0.2.2:4000"].map(|end| end.parse().unwrap());
        let mut connection = Connection::new(ends[0], ends[1], state);
        connection.next_hop = [4; 6];
        connection.snd_una = snd_una;
        connection.snd_nxt = snd_nxt;
        connection
    }

    /// Plays the control thread and a worker, and gives each reset's millisecond and sequence number.
    fn play(table: &Table) -> Vec<(u32, u32)> {
        let (table, began) = (Published::new(table.as_fd()).unwrap(), Instant::now());
        let (mut resets, mut inlet) = Resets::new(table, [2; 6], began).unwrap();
        let mut seen = Vec::new();
        for step in 0..2000 {
            if resets.advance(table, began + INTERVAL * step) {
                return seen;
            }
            while let Some(sent) = inlet.peek().unwrap() {
                let segment = ParsedFrame::parse(sent.head()).unwrap();
                assert_eq!(segment.tcp_flags().0, tcp::RST | tcp::ACK);
                assert!(segment.layout().verify(sent.head()));
                let sequence = segment.transport()[4..8].try_into().unwrap();
                seen.push((step, u32::from_be_bytes(sequence)));
                inlet.finish().unwrap();
            }
            inlet.flush();
        }
        panic!("not done in 2 s");
    }

    #[test]
    fn each_waiting_peer_is_reset_at_the_numbers_that_it_may_expect() {
        let table = Table::new().unwrap();
        let mut unresolved = connection(State::Established, 8, 8);
        unresolved.next_hop = [0; 6];
        let connections = [
            connection(State::Established, 1, 1),
            connection(State::FinWait1, 2, 3),
            connection(State::FinWait2, 4, 4),
            connection(State::SynSent, 5, 6),
            connection(State::CloseWait, 7, 7),
            unresolved,
        ];
        for (index, connection) in connections.iter().enumerate() {
            table.set(index, connection);
        }
        assert_eq!(play(&table), [(0, 1), (0, 3), (0, 2), (0, 7)]);
    }

    #[test]
    fn resets_are_paced_and_the_longest_table_takes_a_second() {
        let table = Table::new().unwrap();
        (0..3200).for_each(|index| table.set(index, &connection(State::Established, 1, 1)));
        let seen = play(&table);
        assert_eq!((seen.len(), seen[3199].0), (3200, 99));
        table.set(MAX_ROWS - 1, &connection(State::Established, 9, 9));
        assert_eq!(play(&table).last(), Some(&(999, 9)));
    }

    #[test]
    fn a_wire_that_takes_nothing_is_given_up_on() {
        let (table, began) = (Table::new().unwrap(), Instant::now());
        table.set(0, &connection(State::Established, 1, 1));
        let table = Published::new(table.as_fd()).unwrap();
        let (mut resets, _inlet) = Resets::new(table, [2; 6], began).unwrap();
        assert!(!resets.advance(table, began + PATIENCE) && !resets.is_overdue(began + PATIENCE));
        assert!(resets.is_overdue(began + PATIENCE + INTERVAL));
    }
}
