//! Writes captured frames as pcapng: an interface for each port, and each frame's fate as its comment.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, Weak, mpsc};
use std::time::{Duration, Instant, UNIX_EPOCH};

use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use usnet_channel::control::{Code, Refusal};
use usnet_matcher::{LinkId, StackId};
use usnet_packet::MAX_FRAME_LEN;

use super::queries::Names;
use super::services::Services;
use crate::cli::printable;
use crate::config::choose;
use crate::inspect::report::{KERNEL, Recording};
use crate::worker::{Capture, Drops, Fate, Handle, Origin, Progress, Record, Selection, Target};

/// The recorder looks for frames this often, so that no worker has to wake it.
const INTERVAL: Duration = Duration::from_millis(10);

/// What keeps a capture up with the services that attach while it runs.
pub(super) struct Watcher {
    /// As `--service` gave them.
    services: Vec<String>,
    names: Weak<Mutex<Names>>,
    progress: Arc<Progress>,
}

impl Watcher {
    pub(super) fn is_running(&self) -> bool {
        self.names.strong_count() > 0
    }
}

impl Services {
    fn stacks_called(&self, name: &str) -> Vec<StackId> {
        if name.trim().eq_ignore_ascii_case(KERNEL) {
            return vec![StackId::KERNEL];
        }
        let attached = self.iter().filter(|(_, it)| it.channel.is_some());
        Vec::from_iter(attached.filter_map(|(id, it)| it.goes_by(id, name).then_some(id)))
    }

    /// Tells the captures of a service that has just attached, before it has any frames.
    pub(super) fn introduce_to_captures(&self, id: StackId) {
        let Some(service) = self.get(id) else {
            return;
        };
        for watcher in &self.watchers {
            let Some(names) = watcher.names.upgrade() else {
                continue;
            };
            (names.lock().unwrap_or_else(PoisonError::into_inner).0)
                .insert(id, service.name.clone());
            let wanted = watcher.services.iter();
            if !wanted.clone().any(|name| service.goes_by(id, name)) {
                continue;
            }
            let stacks = Vec::from_iter(wanted.flat_map(|name| self.stacks_called(name)));
            for worker in self.fabric.workers() {
                let (progress, stacks) = (Arc::clone(&watcher.progress), stacks.clone());
                worker.call(move |worker| worker.retarget_capture(&progress, stacks));
            }
        }
    }
}

/// Turns the names in `recording` into what a worker can compare.
pub(super) fn select(
    recording: &Recording,
    services: &Services,
    links: &[String],
) -> Result<Selection, Refusal> {
    let invalid = |message: String| Refusal::new(Code::Invalid, message);
    let mut stacks = Vec::new();
    for name in &recording.services {
        let found = services.stacks_called(name);
        if found.is_empty() {
            return Err(invalid(format!(
                "no service is called {name:?}; `usnetd status` lists them"
            )));
        }
        stacks.extend(found);
    }
    let known = Vec::from_iter(Drops::default().iter().map(|(name, ..)| (name, name)));
    let reasons = match &recording.reasons[..] {
        [] if recording.dropped => Ok(known.iter().map(|&(name, _)| name).collect()),
        names => (names.iter())
            .map(|name| choose("reason", &name.replace('-', "_"), &known))
            .collect(),
    };
    let known = Vec::from_iter(links.iter().map(String::as_str).zip((0..).map(LinkId)));
    let links = (recording.links.iter()).map(|name| choose("link", name, &known));
    Ok(Selection {
        links: (links.collect::<Result<_, _>>()).map_err(|error| invalid(error.to_string()))?,
        hosts: recording.hosts.clone(),
        ports: recording.ports.clone(),
        protocols: recording.protocols.clone(),
        stacks,
        reasons: reasons.map_err(|error| invalid(error.to_string()))?,
        ..Selection::default()
    })
}

/// Starts capturing at once, and returns what writes the capture to a stream until it has enough
/// frames or its reader shuts the stream down.
pub(super) fn start(
    workers: &[Handle],
    selection: Selection,
    recording: Recording,
    names: Names,
    links: Vec<String>,
) -> (Watcher, impl FnOnce(&UnixStream) -> io::Result<()> + use<>) {
    let (sender, records) = mpsc::channel();
    let progress = Arc::<Progress>::default();
    let count = recording.count;
    let snap_length =
        (recording.snap_length).map_or(MAX_FRAME_LEN, |len| MAX_FRAME_LEN.min(len as usize));
    let capture = Capture {
        selection,
        snap_length,
        records: sender,
        progress: Arc::clone(&progress),
    };
    let mut epoch = Duration::ZERO;
    for worker in workers {
        let capture = capture.clone();
        let elapsed = worker.call(|worker| {
            worker.capture(capture);
            worker.now()
        });
        epoch = UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .saturating_sub(elapsed.unwrap_or_default());
    }
    let names = Arc::new(Mutex::new(names));
    let watcher = Watcher {
        services: recording.services,
        names: Arc::downgrade(&names),
        progress: Arc::clone(&progress),
    };
    let recorder = Recorder {
        records,
        progress,
        names,
        links,
        epoch,
        snap_length,
        interfaces: HashMap::new(),
    };
    let wanted = count.unwrap_or(u64::MAX);
    (watcher, move |stream| recorder.write(stream, wanted))
}

struct Recorder {
    records: mpsc::Receiver<Record>,
    progress: Arc<Progress>,
    names: Arc<Mutex<Names>>,
    /// The interface of each link.
    links: Vec<String>,
    /// When the workers' time began, since 1970.
    epoch: Duration,
    snap_length: usize,
    interfaces: HashMap<(Origin, LinkId), u32>,
}

impl Recorder {
    fn write(mut self, stream: &UnixStream, mut wanted: u64) -> io::Result<()> {
        let mut file = PcapNgWriter::new(BufWriter::new(stream)).map_err(io::Error::other)?;
        // A reader needs an interface before it accepts a file, even an empty one.
        self.interface(&mut file, Origin::Wire, LinkId::FIRST)?;
        loop {
            let mut watched = [PollFd::new(stream, PollFlags::RDHUP)];
            let stopping = poll(&mut watched, Timespec::try_from(INTERVAL).ok().as_ref()) == Ok(1);
            self.progress.ended.store(stopping, Relaxed);
            let began = Instant::now();
            while wanted > 0
                && (stopping || began.elapsed() < 10 * INTERVAL)
                && let Ok(record) = self.records.try_recv()
            {
                self.write_record(&mut file, record)?;
                wanted -= 1;
            }
            file.get_mut().flush()?;
            if stopping || wanted == 0 {
                return Ok(());
            }
        }
    }

    fn write_record(
        &mut self,
        file: &mut PcapNgWriter<impl Write>,
        record: Record,
    ) -> io::Result<()> {
        self.progress
            .backlog
            .fetch_sub(Record::cost(record.bytes.len()), Relaxed);
        let mut options = vec![EnhancedPacketOption::Common(CommonOption::Comment(
            self.describe(record.fate).into(),
        ))];
        if let missed @ 1.. = self.progress.missed.swap(0, Relaxed) {
            options.push(EnhancedPacketOption::DropCount(missed));
        }
        let block = EnhancedPacketBlock {
            interface_id: self.interface(file, record.origin, record.link)?,
            timestamp: self.epoch + record.time,
            original_len: record.len.try_into().unwrap_or(u32::MAX),
            data: record.bytes.into(),
            options,
        };
        file.write_pcapng_block(block)
            .map(drop)
            .map_err(io::Error::other)
    }

    /// The number of a port's interface on `link`, which is described when it is first needed.
    fn interface(
        &mut self,
        file: &mut PcapNgWriter<impl Write>,
        origin: Origin,
        link: LinkId,
    ) -> io::Result<u32> {
        let next = self.interfaces.len().try_into().map_err(io::Error::other)?;
        if let Some(&known) = self.interfaces.get(&(origin, link)) {
            return Ok(known);
        }
        let mut name: String = match origin {
            Origin::Wire => "wire".into(),
            Origin::Stack(stack) => self.name(stack),
            Origin::Switch => "switch".into(),
        };
        if let Some(link) = self
            .links
            .get(usize::from(link.0))
            .filter(|_| self.links.len() > 1)
        {
            name = format!("{name}@{link}");
        }
        let mut block = InterfaceDescriptionBlock::new(
            DataLink::ETHERNET,
            self.snap_length.try_into().unwrap_or(0),
        );
        block
            .options
            .push(InterfaceDescriptionOption::IfName(name.into()));
        file.write_pcapng_block(block).map_err(io::Error::other)?;
        self.interfaces.insert((origin, link), next);
        Ok(next)
    }

    fn name(&self, stack: StackId) -> String {
        printable(&(self.names.lock().unwrap_or_else(PoisonError::into_inner)).of(stack))
    }

    fn describe(&self, fate: Fate) -> String {
        let name = |target| match target {
            Target::Wire => "wire".into(),
            Target::Stack(stack) => self.name(stack),
        };
        match fate {
            Fate::Sent(target) => format!("to {}", name(target)),
            Fate::Lost(target, loss) => {
                let (reason, explanation) = loss.describe();
                format!(
                    "dropped, {reason}: {explanation} (it was for {})",
                    name(target)
                )
            }
            Fate::Refused(reason) => {
                format!("dropped, {}: {}", reason.name(), reason.explanation())
            }
            Fate::Lent | Fate::Copied { stacks: 0, .. } => "to wire".into(),
            Fate::Copied { stacks, wire } => format!(
                "to {stacks} of the stacks{}",
                if wire { " and wire" } else { "" }
            ),
            Fate::Handled => "handled by the switch".into(),
            Fate::Held => "held for reassembly".into(),
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.progress.ended.store(true, Relaxed);
    }
}
