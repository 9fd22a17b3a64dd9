//! The interface's TAP queues: one for each worker, so that none hands frames to another.

use usnet_tapdev::{Error, Result, Tap, TapOptions};

const OPTIONS: TapOptions = TapOptions {
    persistent: true,
    offloads: true,
};

/// One worker's way to and from the kernel.
pub(crate) struct Queue {
    pub(crate) tap: Tap,
    /// Whether this worker reads the queue, as well as writing it. Where workers have to share one,
    /// only the first does: several readers would reorder the kernel's frames.
    pub(crate) is_reader: bool,
}

/// The queues that the interface has. There is at least one.
pub(super) struct Queues(Vec<Tap>);

impl Queues {
    /// Creates or adopts the interface, with a queue for each of `workers` if it can have that.
    pub(super) fn open(interface: &str, workers: usize) -> Result<Self> {
        match Tap::open_queues(interface, OPTIONS, workers) {
            // An older daemon made it with one queue. Making it anew would cost it the addresses
            // and routes that others gave it, and the sockets that are tied to it.
            Err(Error::NotTap(_)) => {
                let tap = Tap::open(interface, OPTIONS)?;
                // Or any user could open it while no daemon does.
                tap.set_owner(rustix::process::geteuid().as_raw())?;
                if workers > 1 {
                    log::warn!(
                        "{interface} has one queue, so one worker carries all that the kernel sends; \
                         `ip link delete {interface}` while usnetd is stopped to get one for each"
                    );
                }
                Ok(Self(vec![tap]))
            }
            result => result.map(Self),
        }
    }

    /// The handle by which the whole interface is set.
    pub(super) fn first(&self) -> &Tap {
        &self.0[0]
    }

    pub(super) fn for_workers(&self, workers: usize) -> Result<Vec<Queue>> {
        let queue = |worker| {
            let own = self.0.get(worker);
            Ok(Queue {
                tap: own.unwrap_or(self.first()).try_clone()?,
                is_reader: own.is_some(),
            })
        };
        (0..workers).map(queue).collect()
    }

    /// Creates the interface again after it was deleted. The workers' handles follow.
    pub(super) fn recreate(&self) -> Result<()> {
        self.0.iter().try_for_each(Tap::attach)?;
        self.first().set_persistent(true)
    }
}
