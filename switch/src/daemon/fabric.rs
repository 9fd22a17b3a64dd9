//! The workers, as the control thread sees them: one switch, whose table it replaces.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use rustix::rand::{GetRandomFlags, getrandom};
use rustix::thread::{CpuSet, sched_setaffinity};
use usnet_channel::{Inlet, SwitchEnd};
use usnet_matcher::{ClaimError, LinkId, Registry, StackId, Table};

use super::Error;
use super::links::Wiring;
use crate::config::Settings;
use crate::nic::tap::TapWriter;
use crate::sandbox::{self, Role};
use crate::worker::{Handle, Notifier, Sink, Source, Worker};

pub(crate) struct Fabric {
    registry: Registry,
    /// The workers' table. It is held here too, so that this thread is the one that frees it.
    table: Arc<Table>,
    workers: Vec<Handle>,
    threads: Vec<JoinHandle<()>>,
    /// The worker that takes what each service sends.
    homes: HashMap<StackId, usize>,
}

impl Fabric {
    /// Starts the workers, each with its queues of the cards and of the kernel's interfaces.
    pub(super) fn start(
        settings: &Settings,
        registry: Registry,
        wiring: Wiring,
        notifier: &Notifier,
    ) -> Result<Self, Error> {
        let mut fabric = Self {
            table: registry.table(),
            registry,
            workers: Vec::new(),
            threads: Vec::new(),
            homes: HashMap::new(),
        };
        let workers = Worker::for_queues(
            wiring.card_queues,
            &wiring.trunks,
            &fabric.table,
            notifier,
            Instant::now(),
            settings.busy_poll,
        )?;
        let workers = workers.into_iter().zip(wiring.kernel_queues);
        for (number, ((mut worker, handle), queues)) in workers.enumerate() {
            let mut writers = Vec::new();
            for (link, queue) in (0..).map(LinkId).zip(queues) {
                let tap = Arc::new(queue.tap);
                writers.push(TapWriter::new(Arc::clone(&tap)));
                if queue.is_reader {
                    worker.add_inlet(StackId::KERNEL, None, Source::kernel(link, tap))?;
                }
            }
            worker.add_outlet(StackId::KERNEL, None, Sink::Kernel(writers));
            let thread = thread::Builder::new().name(format!("worker-{number}"));
            let run = move || {
                sandbox::confine(Role::Worker);
                worker.run();
            };
            fabric.threads.push(thread.spawn(run)?);
            fabric.workers.push(handle);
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

    pub(super) fn registry(&self) -> &Registry {
        &self.registry
    }

    /// Changes who owns what. Every worker has the new table when this returns.
    pub(super) fn edit<T>(&mut self, edit: impl FnOnce(&mut Registry) -> T) -> T {
        let result = edit(&mut self.registry);
        let table = self.registry.table();
        if !Arc::ptr_eq(&table, &self.table) {
            let next = Arc::clone(&table);
            self.call_all(move |worker| worker.matcher().set_table(Arc::clone(&next)));
            self.table = table;
        }
        result
    }

    /// Adds a service, and returns its home: the worker that takes frames from the fewest.
    pub(super) fn add(&mut self, id: StackId, user: u32) -> Result<usize, ClaimError> {
        self.edit(|registry| registry.add_stack(id, user))?;
        self.call_all(move |worker| worker.add_outlet(id, Some(user), Sink::Unstarted));
        let load = |worker: &usize| self.homes.values().filter(|home| *home == worker).count();
        let home = (0..self.workers.len()).min_by_key(load).unwrap_or_default();
        self.homes.insert(id, home);
        Ok(home)
    }

    /// Gives the workers the `ends` of a service's channel: one each, or else one for all.
    pub(super) fn connect(&self, id: StackId, user: u32, ends: Vec<SwitchEnd>) -> io::Result<()> {
        let (mut inlets, outlets): (Vec<_>, Vec<_>) =
            ends.into_iter().map(|end| (end.inlet, end.outlet)).unzip();
        let sinks: Vec<_> = if outlets.len() == self.workers.len() {
            outlets.into_iter().map(Sink::Channel).collect()
        } else {
            let shared: Vec<_> = outlets
                .into_iter()
                .map(|it| Arc::new(Mutex::new(it)))
                .collect();
            shared
                .into_iter()
                .cycle()
                .take(self.workers.len())
                .map(Sink::SharedChannel)
                .collect()
        };
        for (worker, sink) in self.workers.iter().zip(sinks) {
            worker.call(move |worker| worker.add_outlet(id, Some(user), sink));
        }
        let Some(set) = self
            .homes
            .get(&id)
            .and_then(|home| home.checked_rem(inlets.len()))
        else {
            return Ok(());
        };
        let source = Source::Channel(inlets.swap_remove(set));
        let added = self
            .home(id)
            .call(move |worker| worker.add_inlet(id, Some(user), source));
        added.unwrap_or(Ok(()))
    }

    /// Forwards what a service sent last, and from then on takes `inlet`'s frames for its.
    pub(super) fn replace_inlet(&self, id: StackId, user: u32, inlet: Inlet) -> io::Result<()> {
        let replaced = self.home(id).call(move |worker| {
            worker.remove_inlet(id);
            worker.add_inlet(id, Some(user), Source::Channel(inlet))
        });
        replaced.unwrap_or(Ok(()))
    }

    /// Forwards what a service sent last, and frees all that it held.
    pub(super) fn remove(&mut self, id: StackId) {
        if self.homes.contains_key(&id) {
            self.home(id).call(move |worker| worker.remove_inlet(id));
            self.homes.remove(&id);
            self.edit(|registry| registry.remove_stack(id));
            self.call_all(move |worker| worker.remove_outlet(id));
        }
    }

    /// Has the workers read the kernel's interface again, after they failed to.
    pub(super) fn resume_kernel(&self) {
        self.call_all(Worker::resume_kernel);
    }

    /// The worker that takes what a service sends.
    pub(super) fn home(&self, id: StackId) -> &Handle {
        &self.workers[self.homes.get(&id).copied().unwrap_or_default()]
    }

    pub(super) fn call_all(&self, call: impl Fn(&mut Worker) + Clone + Send + 'static) {
        let answers: Vec<_> = self
            .workers
            .iter()
            .map(|worker| worker.post(call.clone()))
            .collect();
        for answer in answers {
            // A worker that has ended says so by a notice.
            let _ = answer.recv();
        }
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        self.call_all(Worker::stop);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

pub(super) fn random_secret() -> io::Result<[u64; 4]> {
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
