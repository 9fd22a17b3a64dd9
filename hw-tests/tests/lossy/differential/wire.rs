//! Segments in terms that are the same for both stacks, to and from packets.
//!
//! Sequence numbers are offsets from the sender's first byte of data, so a SYN is at -1.

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    IpProtocol, Ipv4Packet, Ipv4Repr, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber,
    TcpTimestampRepr,
};

use super::subjects::{LOCAL, PEER};

/// Close to the wrap, so that scripts cross it.
const PEER_FIRST: i32 = -300;
const CONGESTION_EXPERIENCED: u8 = 3;

/// What a SYN offers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Offer {
    pub(super) scaling: bool,
    pub(super) sack: bool,
    pub(super) timestamps: bool,
    pub(super) ecn: bool,
}

/// A segment of the peer's. Each byte of its data follows from its offset.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Segment {
    pub(super) control: TcpControl,
    pub(super) seq: i32,
    pub(super) len: u8,
    pub(super) ack: Option<i32>,
    pub(super) window: u16,
    pub(super) clock: u32,
    pub(super) is_marked: bool,
    pub(super) cwr: bool,
}

/// All that a stack sent in one step. Its windows, and how it was cut into packets, are matters of
/// tuning and are left out.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Answer {
    pub(super) syn: Option<Offer>,
    pub(super) data: Vec<u8>,
    pub(super) fin: bool,
    pub(super) has_resent: bool,
    /// The sequence number of a reset.
    pub(super) reset: Option<i32>,
    /// The rest is of the last segment that is no reset.
    pub(super) ack: Option<i32>,
    pub(super) has_dsack: bool,
    /// The SACK blocks beyond `ack`, in the order given.
    pub(super) sacks: Vec<(i32, i32)>,
    pub(super) echo: Option<u32>,
    pub(super) ece: bool,
}

/// What differs between the stacks for no reason: where their numbers and their clocks start.
#[derive(Default)]
pub(super) struct Translator {
    first: i32,
    /// The timestamp of its SYN, which the peer goes on echoing.
    clock: u32,
    /// The offset after all that the stack has sent.
    pub(super) sent: i32,
}

impl Translator {
    pub(super) fn packet(&self, port: u16, offer: Offer, segment: &Segment) -> Vec<u8> {
        let is_syn = segment.control == TcpControl::Syn;
        let byte = |index: u8| segment.seq.to_le_bytes()[0].wrapping_add(index);
        let payload: Vec<u8> = (0..segment.len).map(byte).collect();
        let tcp = TcpRepr {
            src_port: port,
            dst_port: port,
            control: segment.control,
            seq_number: TcpSeqNumber(PEER_FIRST.wrapping_add(segment.seq)),
            ack_number: (segment.ack).map(|ack| TcpSeqNumber(self.first.wrapping_add(ack))),
            window_len: segment.window,
            window_scale: (is_syn && offer.scaling).then_some(2),
            max_seg_size: is_syn.then_some(1460),
            sack_permitted: is_syn && offer.sack,
            sack_ranges: [None; 3],
            timestamp: (offer.timestamps).then(|| TcpTimestampRepr::new(segment.clock, self.clock)),
            payload: &payload,
        };
        let ip = Ipv4Repr {
            src_addr: PEER,
            dst_addr: LOCAL,
            next_header: IpProtocol::Tcp,
            payload_len: tcp.buffer_len(),
            hop_limit: 64,
        };
        let (from, to, unsummed) = (PEER.into(), LOCAL.into(), ChecksumCapabilities::ignored());
        let mut packet = Ipv4Packet::new_unchecked(vec![0; ip.buffer_len() + ip.payload_len]);
        ip.emit(&mut packet, &unsummed);
        packet.set_ecn(if segment.is_marked {
            CONGESTION_EXPERIENCED
        } else {
            0
        });
        packet.fill_checksum();
        let mut header = TcpPacket::new_unchecked(packet.payload_mut());
        tcp.emit(&mut header, &from, &to, &unsummed);
        header.set_ece(is_syn && offer.ecn);
        header.set_cwr(segment.cwr || is_syn && offer.ecn && segment.ack.is_none());
        header.fill_checksum(&from, &to);
        packet.into_inner()
    }

    pub(super) fn answer(&mut self, packets: &[Vec<u8>]) -> Answer {
        let mut answer = Answer::default();
        for packet in packets {
            let header =
                TcpPacket::new_checked(Ipv4Packet::new_unchecked(packet).payload()).unwrap();
            let unsummed = ChecksumCapabilities::ignored();
            let tcp = TcpRepr::parse(&header, &LOCAL.into(), &PEER.into(), &unsummed).unwrap();
            self.note(&tcp, header.ece(), &mut answer);
        }
        answer
    }

    fn note(&mut self, tcp: &TcpRepr<'_>, ece: bool, answer: &mut Answer) {
        if tcp.control == TcpControl::Syn {
            self.first = tcp.seq_number.0.wrapping_add(1);
            self.clock = tcp.timestamp.map_or(0, |timestamp| timestamp.tsval);
            answer.syn = Some(Offer {
                scaling: tcp.window_scale.is_some(),
                sack: tcp.sack_permitted,
                timestamps: tcp.timestamp.is_some(),
                ecn: ece,
            });
        }
        let seq = tcp.seq_number.0.wrapping_sub(self.first);
        if tcp.control == TcpControl::Rst {
            // The answer to a segment without an acknowledgement has the sequence number 0.
            answer.reset = Some(if tcp.seq_number.0 == 0 { i32::MIN } else { seq });
            return;
        }
        let old = usize::try_from(self.sent - seq).expect("the stack skipped data");
        let new = tcp.payload.get(old..).unwrap_or_default();
        let has_new_fin = tcp.control == TcpControl::Fin && old <= tcp.payload.len();
        self.sent += i32::try_from(new.len()).unwrap() + i32::from(has_new_fin);
        answer.has_resent |= old > 0 && tcp.segment_len() > 0 && tcp.control != TcpControl::Syn;
        answer.data.extend(new);
        answer.fin |= has_new_fin;

        let offset = |number: u32| number.cast_signed().wrapping_sub(PEER_FIRST);
        answer.ack = tcp.ack_number.map(|ack| offset(ack.0.cast_unsigned()));
        let blocks = tcp.sack_ranges.iter().flatten();
        let mut blocks: Vec<_> = blocks
            .map(|&(start, end)| (offset(start), offset(end)))
            .collect();
        if let Some(&(start, end)) = blocks.first() {
            let ack = answer.ack.unwrap();
            if end <= ack
                || blocks
                    .get(1)
                    .is_some_and(|next| next.0 <= start && end <= next.1)
            {
                answer.has_dsack = true;
                blocks.remove(0);
            }
            blocks.retain(|&(_, end)| end > ack);
            answer.sacks = blocks;
        }
        answer.echo = tcp.timestamp.map(|timestamp| timestamp.tsecr);
        answer.ece = ece && tcp.control != TcpControl::Syn;
    }
}
