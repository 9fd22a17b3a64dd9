//! The frames that leave in place of the one that was judged.

use std::slice::Chunks;
use std::sync::atomic::Ordering;

use usnet_packet::ethernet::{self, Mac};
use usnet_packet::{Checksum, ETHERNET_LEN, Layout, Offload, fragment};

use crate::matcher::Verdict;
use crate::packet::{Context, Origin, Packet};
use crate::{Action, DropReason, Matcher, StackId};

/// One frame, for any number of stacks and the wire.
#[derive(Debug, Default)]
pub struct Outbox {
    frame: Vec<u8>,
    offload: Offload,
    stacks: Vec<StackId>,
    /// What the wire gets, back to back: nothing, the frame, or its fragments.
    wire: Vec<u8>,
    wire_frame_len: usize,
    is_built: bool,
    refused: Option<DropReason>,
}

impl Outbox {
    /// The frame for the [`stacks`](Self::stacks), and what goes with it.
    pub fn frame(&self) -> (&[u8], Offload) {
        (&self.frame, self.offload)
    }

    /// The stacks that get the frame.
    pub fn stacks(&self) -> &[StackId] {
        &self.stacks
    }

    /// Finished frames for the wire: none, the frame, or its fragments.
    pub fn wire(&self) -> Chunks<'_, u8> {
        self.wire.chunks(self.wire_frame_len.max(1))
    }

    /// Whether the switch has built the frame, rather than copied the one that was judged.
    pub fn is_built(&self) -> bool {
        self.is_built
    }

    /// Why the frame that was judged is dropped, if this is the answer that says so.
    pub fn refused(&self) -> Option<DropReason> {
        self.refused
    }

    /// Puts in a copy of the frame that is being judged.
    pub(crate) fn copy(
        &mut self,
        frame: &[u8],
        offload: Offload,
        stacks: impl IntoIterator<Item = StackId>,
    ) -> Action {
        self.frame.clear();
        self.frame.extend_from_slice(frame);
        self.offload = offload;
        self.stacks.clear();
        self.stacks.extend(stacks);
        self.wire.clear();
        self.is_built = false;
        self.refused = None;
        Action::Outbox
    }

    /// Puts in a frame that the switch has built.
    pub(crate) fn build(
        &mut self,
        frame: &[u8],
        offload: Offload,
        stacks: impl IntoIterator<Item = StackId>,
    ) -> Action {
        let action = self.copy(frame, offload, stacks);
        self.is_built = true;
        action
    }

    pub(crate) fn frame_mut(&mut self) -> &mut [u8] {
        &mut self.frame
    }

    /// Gives the frame to `stack` alone.
    pub(crate) fn redirect(&mut self, stack: StackId) {
        self.stacks.clear();
        self.stacks.push(stack);
    }

    /// Adds one finished frame for the wire, beside another that is for stacks alone.
    pub(crate) fn add_for_wire(&mut self, frame: &[u8]) {
        self.wire.extend_from_slice(frame);
        self.wire_frame_len = frame.len();
    }

    /// Addresses a frame that stays on this host to `mac`.
    pub(crate) fn address_locally(&mut self, mac: Mac) {
        if self.wire.is_empty() {
            ethernet::set_destination(&mut self.frame, mac);
        }
    }
}

impl Matcher {
    /// Sends `frame` back to where the frame of `context` came from.
    pub(crate) fn answer(
        &mut self,
        frame: &[u8],
        context: Context,
        refused: Option<DropReason>,
    ) -> Verdict {
        let to = match context.origin {
            Origin::Stack(stack) => Some(stack),
            Origin::Wire => None,
        };
        let action = self.outbox.build(frame, Offload::NONE, to);
        self.outbox.refused = refused;
        match to {
            Some(_) => Ok(action),
            None => self.also_to_wire(context),
        }
    }

    /// Sends a copy of a whole frame to the wire alone.
    pub(crate) fn transmit(&mut self, frame: &[u8], offload: Offload, context: Context) -> Verdict {
        let _ = self.outbox.copy(frame, offload, None);
        self.also_to_wire(context)
    }

    /// Finishes the frame in the outbox, and sends it to the wire too: in fragments if need be.
    pub(crate) fn also_to_wire(&mut self, context: Context) -> Verdict {
        let outbox = &mut self.outbox;
        let is_pending = std::mem::take(&mut outbox.offload).checksum == Checksum::Pending;
        let fits = outbox.frame.len() <= ETHERNET_LEN + usize::from(context.mtu);
        if is_pending || !fits {
            let layout = Layout::parse(&outbox.frame, outbox.frame.len());
            let layout = layout.map_err(|_| DropReason::TooLong)?;
            if is_pending {
                layout.finish_checksum(&mut outbox.frame);
            }
            if !fits {
                // The switch numbers every datagram that it cuts, so that no stack can make its
                // fragments mix with another's. Each destination sees its own secret offset.
                let offset = self
                    .shared
                    .id_key
                    .hash(layout.destination(&outbox.frame).into(), 0);
                let id = self.shared.cut.fetch_add(1, Ordering::Relaxed);
                let id = id.wrapping_add((offset >> 32) as u32);
                let mtu = context.mtu.into();
                outbox.wire_frame_len = fragment(&outbox.frame, layout, mtu, id, &mut outbox.wire);
                outbox.is_built = true;
                return Ok(Action::Outbox);
            }
        }
        outbox.wire.extend_from_slice(&outbox.frame);
        outbox.wire_frame_len = outbox.frame.len();
        Ok(Action::Outbox)
    }

    /// Turns an `action` on a packet that the switch has rebuilt into one on the outbox.
    pub(crate) fn adopt(&mut self, rebuilt: Packet<'_>, action: Action) -> Verdict {
        let (frame, offload) = (rebuilt.frame.bytes(), rebuilt.offload);
        let action = match action {
            Action::Stack { to, checksum, .. } => self.outbox.copy(
                frame,
                Offload {
                    checksum,
                    ..offload
                },
                Some(to),
            ),
            Action::Wire { .. } => self.transmit(frame, offload, rebuilt.context)?,
            action => action,
        };
        self.outbox.is_built = true;
        Ok(action)
    }
}
