//! What must be done for the shield while the daemon still has its privileges.

use usnet_matcher::{Exemption, Registry};
use usnet_shield::process::tether::Binary;

use super::{Process, Shield};
use crate::config::Settings;
use crate::daemon::Error;
use crate::launcher::{Restarts, ShieldSocket};

impl Shield {
    /// Finds the shield of an earlier daemon, and makes room for new ones. Gives nothing if none is
    /// running or wanted. With the result comes the process of the one that was found.
    pub(in crate::daemon) fn prepare(
        settings: &Settings,
    ) -> Result<(Option<Self>, Option<i32>), Error> {
        let socket = ShieldSocket::of_interface(&settings.state_dir, &settings.links[0].interface);
        let started_as = rustix::process::geteuid().as_raw();
        let uid = settings.user.map_or(started_as, |user| user.uid);
        let mut earlier = socket.find();
        if let Some(foreign) = earlier.take_if(|shield| shield.uid != uid) {
            log::warn!("the shield from before runs as another user, so its connections end");
            if let Err(error) = foreign.kill() {
                log::warn!("cannot stop it: {error}; kill process {}", foreign.pid);
            }
        }
        if settings.shield {
            let cards = Vec::from_iter(settings.links.iter().flat_map(|link| link.nics()));
            let path = socket.path();
            let prepared = socket.prepare(settings.user, &cards);
            prepared.map_err(|cause| Error::ShieldSocket { path, cause })?;
        } else if earlier.is_none() {
            return Ok((None, None));
        }
        let pid = earlier.as_ref().map(|shield| shield.pid.as_raw_pid());
        let shield = Self {
            socket,
            is_wanted: settings.shield,
            binary: Binary::current(),
            process: earlier.map(Process::adopted),
            legs: Vec::new(),
            tables: Vec::new(),
            restarts: Restarts::default(),
            failures: 0,
        };
        Ok((Some(shield), pid))
    }
}

/// Raises the shield in the first table, if `settings` ask for it, so that no frame precedes it.
pub(in crate::daemon) fn configure(registry: &mut Registry, settings: &Settings) {
    if settings.shield {
        let given = settings.shield_exemptions.iter();
        let exemptions = given.map(|it| Exemption::new(it.ports.all(), it.peers));
        registry.raise_shield(&Vec::from_iter(exemptions));
    }
}
