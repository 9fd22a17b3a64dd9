//! The workers, as the control thread sees them: one switch whose tables it edits.
//!
//! Each edit is first made on a matcher that sees no frames. That one gives the verdict, and the
//! workers' matchers, which have had the same edits in the same order, follow.

use std::collections::HashMap;
use std::io;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::rand::{GetRandomFlags, getrandom};
use rustix::thread::{CpuSet, sched_setaffinity};
use usnet_matcher::{ClaimError, Config, Connection, Matcher, Place, StackId};
use usnet_tapdev::{SocketState, Tap};

use super::Error;
use crate::config::Settings;
use crate::nic::QueuePair;
use crate::worker::{Handle, Notifier, Port, Worker};

/// The worker that has the kernel, and with it all traffic that nobody claims.
const KERNEL_WORKER: usize = 0;
/// How many of the kernel's sockets a worker is given between two turns.
const SOCKETS_PER_CALL: usize = 512;

pub(crate) struct Fabric {
    judge: Matcher,
    workers: Vec<Handle>,
    threads: Vec<JoinHandle<()>>,
    /// Each service's worker.
    homes: HashMap<StackId, usize>,
    epoch: Instant,
}

impl Fabric {
    /// Starts a worker for each queue pair. `prepare` sets up each matcher before its first frame.
    pub(super) fn start(
        settings: &Settings,
        (mac, queues): ([u8; 6], Vec<QueuePair>),
        kernel: Tap,
        notifier: &Notifier,
        prepare: impl Fn(&mut Matcher) -> Result<(), ClaimError>,
    ) -> Result<Self, Error> {
        let secret = random_secret()?;
        let matcher = |kernel: Place| {
            let mut config = Config::new(mac, secret);
            config.kernel = kernel;
            let mut matcher = Matcher::new(config);
            prepare(&mut matcher).map(|()| matcher)
        };
        let mut fabric = Self {
            judge: matcher(Place::Elsewhere)?,
            workers: Vec::new(),
            threads: Vec::new(),
            homes: HashMap::new(),
            epoch: Instant::now(),
        };
        let mut kernel = Some(kernel);
        let (mut workers, mut handles) = (Vec::new(), Vec::new());
        for (number, queues) in queues.into_iter().enumerate() {
            let matcher = matcher(place(number, KERNEL_WORKER))?;
            let (mut worker, handle) = Worker::new(
                matcher,
                queues,
                notifier.clone(),
                fabric.epoch,
                settings.busy_poll,
            )?;
            match kernel.take() {
                Some(tap) => {
                    worker.attach(StackId::KERNEL, None, Port::Kernel(tap))?;
                    // The connections that an earlier daemon let through carry on.
                    worker
                        .matcher()
                        .keep_kernel_flows(&kernel_connections()?, Duration::ZERO);
                }
                None => worker.attach_elsewhere(StackId::KERNEL, KERNEL_WORKER),
            }
            workers.push(worker);
            handles.push(handle);
        }
        for (number, mut worker) in workers.into_iter().enumerate() {
            worker.connect(&handles);
            let thread = thread::Builder::new().name(format!("worker-{number}"));
            fabric.threads.push(thread.spawn(move || worker.run())?);
            fabric.workers.push(handles[number].clone());
        }
        for (worker, &cpu) in fabric.workers.iter().zip(&settings.cpus) {
            let pinned = worker.call(move |_| pin_to(cpu)).unwrap_or(Ok(()));
            pinned.map_err(|cause| Error::Pin { cpu, cause })?;
        }
        Ok(fabric)
    }

    pub(crate) fn workers(&self) -> &[Handle] {
        &self.workers
    }

    /// Makes an edit that may be refused. It is in force everywhere when this returns.
    pub(super) fn try_edit(
        &mut self,
        edit: impl Fn(&mut Matcher) -> Result<(), ClaimError> + Clone + Send + 'static,
    ) -> Result<(), ClaimError> {
        edit(&mut self.judge)?;
        for worker in &self.workers {
            let edit = edit.clone();
            worker.call(move |worker| edit(worker.matcher()));
        }
        Ok(())
    }

    /// Makes an edit that cannot fail.
    pub(super) fn edit(&mut self, edit: impl Fn(&mut Matcher) + Clone + Send + 'static) {
        let _ = self.try_edit(move |matcher| {
            edit(matcher);
            Ok(())
        });
    }

    /// Gives a service to the worker that has the fewest.
    pub(super) fn attach(&mut self, id: StackId, user: u32, port: Port) -> Result<(), AttachError> {
        self.judge.add_stack(id, user, Place::Elsewhere)?;
        let load = |worker: &usize| self.homes.values().filter(|home| *home == worker).count();
        let home = (0..self.workers.len()).min_by_key(load).unwrap_or_default();
        self.homes.insert(id, home);
        let mut port = Some(port);
        let mut attached = Ok(());
        for (number, worker) in self.workers.iter().enumerate() {
            let port = port.take_if(|_| number == home);
            let result = worker.call(move |worker| {
                let _ = worker.matcher().add_stack(id, user, place(number, home));
                match port {
                    Some(port) => return worker.attach(id, Some(user), port),
                    None => worker.attach_elsewhere(id, home),
                }
                Ok(())
            });
            attached = attached.and(result.unwrap_or(Ok(())));
        }
        Ok(attached.inspect_err(|_| self.detach(id))?)
    }

    /// Frees all that a service held.
    pub(super) fn detach(&mut self, id: StackId) {
        if self.homes.remove(&id).is_some() {
            self.judge.remove_stack(id);
            for worker in &self.workers {
                worker.call(move |worker| worker.detach(id));
            }
        }
    }

    /// Lets a stack that a worker has paused go on. See [`Worker::resume`].
    pub(super) fn resume(&self, id: StackId) {
        self.home(id).call(move |worker| worker.resume(id));
    }

    /// The worker that has a stack.
    pub(super) fn home(&self, id: StackId) -> &Handle {
        &self.workers[self.homes.get(&id).copied().unwrap_or(KERNEL_WORKER)]
    }

    /// Keeps the flows of the kernel's live sockets, however long idle, and lets the others expire.
    pub(super) fn refresh_kernel_flows(&self) -> Result<(), Error> {
        let (worker, began) = (&self.workers[KERNEL_WORKER], self.epoch.elapsed());
        for chunk in kernel_connections()?
            .chunks(SOCKETS_PER_CALL)
            .map(<[_]>::to_vec)
        {
            worker.call(move |worker| {
                let now = worker.now();
                worker.matcher().keep_kernel_flows(&chunk, now);
            });
        }
        worker.call(move |worker| worker.matcher().finish_kernel_listing(began));
        Ok(())
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        for (worker, thread) in self.workers.iter().zip(self.threads.drain(..)) {
            worker.call(Worker::stop);
            let _ = thread.join();
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum AttachError {
    #[error(transparent)]
    Refused(#[from] ClaimError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn place(worker: usize, home: usize) -> Place {
    if worker == home {
        Place::Here
    } else {
        Place::Elsewhere
    }
}

fn random_secret() -> io::Result<[u64; 4]> {
    let mut bytes = [[0; 8]; 4];
    getrandom(bytes.as_flattened_mut(), GetRandomFlags::empty())?;
    Ok(bytes.map(u64::from_ne_bytes))
}

fn pin_to(cpu: usize) -> io::Result<()> {
    if cpu >= CpuSet::MAX_CPU {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut cpus = CpuSet::new();
    cpus.set(cpu);
    Ok(sched_setaffinity(None, &cpus)?)
}

fn kernel_connections() -> Result<Vec<Connection>, Error> {
    let sockets = usnet_tapdev::tcp_and_udp_sockets()?.into_iter();
    let live = sockets.filter(|socket| socket.state != SocketState::TimeWait);
    let connections = live.filter_map(|socket| {
        Some(Connection {
            protocol: socket.protocol,
            local: socket.local,
            remote: socket.remote?,
        })
    });
    Ok(connections.collect())
}
