//! Puts a worker's frames on a card's transmit queue, with the card doing what it can of the work.

use usnet_ixgbe::{IpVersion, Packet, Pool, Transport, TxOffload, TxQueue};
use usnet_packet::{Checksum, ETHERNET_LEN, Layout, Offload, protocol};

use crate::nic::{Frame, SendError, Transmitter};

pub(super) struct CardTransmitter {
    queue: TxQueue,
    pool: Pool,
    /// Packets that wait for the next flush.
    batch: Vec<Packet>,
    /// No fewer than the descriptors that they will take.
    batch_descriptors: usize,
}

impl CardTransmitter {
    pub(super) fn new(queue: TxQueue, pool: Pool) -> Self {
        Self {
            batch: Vec::with_capacity(queue.room()),
            batch_descriptors: 0,
            queue,
            pool,
        }
    }

    fn fits_any_frame(&self) -> bool {
        self.batch_descriptors + TxQueue::MAX_DESCRIPTORS <= self.queue.room()
    }

    /// A packet with the first `len` bytes of `frame`.
    fn copy(&mut self, frame: &Frame<'_>, len: usize) -> Result<Packet, SendError> {
        let mut packet = self.pool.take(len).ok_or(SendError::Full)?;
        for (number, page) in packet.pages_mut().enumerate() {
            frame.copy_to(number * Packet::PAGE_CAPACITY, page);
        }
        Ok(packet)
    }

    fn stage(&mut self, packet: Packet) {
        self.batch_descriptors += packet.descriptors();
        self.batch.push(packet);
    }

    /// For segments smaller, or headers longer, than the card takes.
    fn segment(&mut self, frame: &Frame<'_>, layout: Layout) -> Result<(), SendError> {
        let headers = layout.payload_offset();
        for segment in layout.segments(frame.head(), frame.offload().segment_size) {
            let len = headers + segment.payload().len();
            let mut packet = self.pool.take(len).ok_or(SendError::Full)?;
            let (head, payload) = packet
                .split_at_mut_checked(headers)
                .ok_or(SendError::Invalid)?;
            let layout = segment.write_header(head);
            let mut from = segment.payload().start;
            frame.copy_to(from, payload);
            from += payload.len();
            for page in packet.pages_mut().skip(1) {
                frame.copy_to(from, page);
                from += page.len();
            }
            Work::of(layout, 0)
                .ok_or(SendError::Invalid)?
                .request(&mut packet);
            self.stage(packet);
        }
        Ok(())
    }
}

impl Transmitter for CardTransmitter {
    fn has_room(&mut self) -> bool {
        if !self.fits_any_frame() {
            self.flush();
        }
        self.fits_any_frame() || !self.queue.is_link_up()
    }

    fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        if !self.queue.is_link_up() {
            return Err(SendError::LinkDown);
        } else if !self.has_room() {
            return Err(SendError::Full);
        }
        let Some(layout) = unfinished_layout(frame)? else {
            let packet = self.copy(frame, frame.len())?;
            self.stage(packet);
            return Ok(());
        };
        match Work::of(layout, frame.offload().segment_size) {
            Some(work) => {
                let mut packet = self.copy(frame, layout.frame_len())?;
                work.request(&mut packet);
                self.stage(packet);
                Ok(())
            }
            None if layout.protocol() == protocol::TCP && frame.offload().segment_size != 0 => {
                self.segment(frame, layout)
            }
            None => Err(SendError::Invalid),
        }
    }

    fn flush(&mut self) {
        self.queue.send(&mut self.pool, &mut self.batch);
        self.batch_descriptors = self.batch.iter().map(Packet::descriptors).sum();
    }
}

/// The layout of a frame that needs more than copying.
fn unfinished_layout(frame: &Frame<'_>) -> Result<Option<Layout>, SendError> {
    let Offload {
        checksum,
        segment_size,
    } = frame.offload();
    (checksum == Checksum::Pending || segment_size != 0)
        .then(|| Layout::parse(frame.head(), frame.len()).map_err(|_| SendError::Invalid))
        .transpose()
}

/// What the card is to do to one frame.
struct Work {
    layout: Layout,
    offload: TxOffload,
}

impl Work {
    /// `None` if the card cannot do it.
    fn of(layout: Layout, segment_size: u16) -> Option<Self> {
        let payload_len = layout.frame_len() - layout.payload_offset();
        let transport = match layout.protocol() {
            _ if layout.is_fragment() => return None,
            protocol::TCP if segment_size != 0 && payload_len > segment_size.into() => {
                let header_len = layout.payload_offset() - layout.transport_offset();
                Transport::TcpSegments {
                    header_len: header_len.try_into().ok()?,
                    segment_size,
                }
            }
            protocol::TCP => Transport::Tcp,
            protocol::UDP => Transport::Udp,
            _ => return None,
        };
        let offload = TxOffload {
            ethernet_len: ETHERNET_LEN.try_into().ok()?,
            ip_len: (layout.transport_offset() - ETHERNET_LEN).try_into().ok()?,
            ip: match layout.version() {
                usnet_packet::IpVersion::V4 => IpVersion::V4,
                usnet_packet::IpVersion::V6 => IpVersion::V6,
            },
            transport,
        };
        (offload.is_possible(layout.frame_len())).then_some(Self { layout, offload })
    }

    /// Seeds the checksum in the packet's own copy of the headers.
    fn request(&self, packet: &mut Packet) {
        match self.offload.transport {
            Transport::TcpSegments { .. } => self.layout.prepare_segmentation_offload(packet),
            _ => self.layout.prepare_checksum_offload(packet),
        }
        packet.set_offload(self.offload);
    }
}
