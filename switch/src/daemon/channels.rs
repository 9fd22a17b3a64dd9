//! Makes a service's channel, and gives its ends to the workers and its pages to the card.

use std::io;

use usnet_channel::control::{Code, Feature, Refusal};
use usnet_channel::{Broken, Channel, MAX_RING_SETS, Shape, SwitchEnd};
use usnet_matcher::StackId;

use super::Daemon;
use super::claims::refusal;
use super::requests::Answer;
use super::services::Services;
use crate::worker::Pools;
use crate::worker::SHIELD_USER;

/// A service's channel. It outlasts the workers' ends, so that this thread, and not a worker,
/// spends the time that unmapping takes.
pub(super) struct Attachment {
    channel: Channel,
    /// The cards' view of the pages. Mapping pins them all, so it waits for large frames.
    pools: Pools,
    has_had_sealer: bool,
    is_started: bool,
}

impl Services {
    /// Gives a client a channel, with a ring set for each worker if it can use them.
    pub(super) fn attach(&mut self, id: StackId, pages: u32) -> Answer {
        let service = self.get(id).filter(|service| service.channel.is_none());
        let service = service.ok_or_else(|| {
            Refusal::new(
                Code::Invalid,
                "this client has a channel; connect again for another",
            )
        })?;
        let user = service.account();
        log::debug!("service {} is {:?}, of user {user}", id.0, service.name);
        let ring_sets = match service.connection.features.contains(&Feature::RingSets) {
            true => self.fabric.workers().len().min(MAX_RING_SETS),
            false => 1,
        };
        if user != SHIELD_USER {
            self.apply_quota(user);
        }
        let home = self.fabric.add(id, user).map_err(refusal)?;
        let made = Shape::new(pages, ring_sets, home % ring_sets)
            .and_then(|shape| Ok((shape, Channel::new(shape)?)));
        let (shape, (channel, descriptors)) = made.map_err(|error| {
            self.fabric.remove(id);
            match error.kind() {
                io::ErrorKind::InvalidInput => Refusal::new(Code::Invalid, error),
                _ => Refusal::new(
                    Code::Other,
                    format!("cannot make a channel: {error}; see usnetd's limits"),
                ),
            }
        })?;
        if let Some(service) = self.get_mut(id) {
            service.channel = Some(Attachment {
                channel,
                pools: Pools::new(),
                has_had_sealer: false,
                is_started: false,
            });
        }
        self.unstarted.insert(id);
        self.introduce_to_captures(id);
        Ok((shape.into(), descriptors))
    }

    /// Has the workers serve a service's channel, if it has just mapped it. A file that it has not
    /// sealed itself takes an errand, and another call after that.
    pub(super) fn start_channel(&mut self, id: StackId) -> io::Result<()> {
        let Some(service) = self.table.get_mut(&id) else {
            return Ok(());
        };
        let user = service.account();
        let Some(attachment) = (service.channel.as_mut()).filter(|it| it.channel.awaits_start())
        else {
            return Ok(());
        };
        if attachment.channel.is_sealed() {
            attachment.is_started = true;
            let mut ends = attachment.channel.start()?;
            if service.connection.features.contains(&Feature::Links) {
                ends.iter_mut().for_each(SwitchEnd::carry_links);
            }
            return self.fabric.connect(id, user, ends);
        }
        if !std::mem::replace(&mut attachment.has_had_sealer, true) {
            self.errands.run(id, user, attachment.channel.sealer());
        } else if self.errands.count(id) == 0 {
            return Err(io::Error::other(Broken::Unsealable));
        }
        Ok(())
    }

    /// [`Self::start_channel`], hanging up on a service for which that fails.
    pub(super) fn start_channel_or_remove(&mut self, id: StackId) {
        if let Err(error) = self.start_channel(id) {
            self.detach(id, &error);
        }
    }

    /// Starts the channels of services that make no request.
    pub(super) fn start_channels(&mut self) {
        for id in std::mem::take(&mut self.unstarted) {
            self.start_channel_or_remove(id);
            let attachment = self.get(id).and_then(|service| service.channel.as_ref());
            if attachment.is_some_and(|it| !it.is_started) {
                self.unstarted.insert(id);
            }
        }
    }
}

impl Daemon {
    /// Lets the card read a service's pages. Where that is refused, its frames go on being copied.
    pub(super) fn map_pool(&mut self, id: StackId) {
        let Some(attachment) = self.services.get_mut(id).and_then(|it| it.channel.as_mut()) else {
            return;
        };
        let (file, len) = attachment.channel.memory();
        let pools = self.links.map_pool(file, len);
        attachment.pools.clone_from(&pools);
        let home = self.services.fabric.home(id);
        home.call(move |worker| worker.set_pools(id, pools));
    }
}
