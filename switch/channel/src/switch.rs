//! The switch's end of a channel, which believes nothing that it reads there.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::descriptor::LINK_BITS;
use crate::inlet::Inlet;
use crate::layout::{Layout, NOT_FOR_ACKS, RingName, SERVICE_ASLEEP, Shape, WAKE_FOR_FRAMES};
use crate::outlet::Outlet;
use crate::region::Region;
use crate::ring::BadIndex;
use crate::{doorbell, file};

/// The switch's end of one ring set, in halves, so that a frame can go from one channel's inlet to
/// any outlet. No method of either blocks, loops without a bound or allocates.
#[derive(Debug)]
pub struct SwitchEnd {
    /// Frames from the service.
    pub inlet: Inlet,
    /// Frames to the service.
    pub outlet: Outlet,
}

impl SwitchEnd {
    /// Has descriptors carry their link's number, for a service with
    /// [`Feature::Links`](crate::control::Feature::Links).
    pub fn carry_links(&mut self) {
        self.inlet.link_bits = LINK_BITS;
        self.outlet.link_bits = LINK_BITS;
    }
}

/// A channel, as the switch that made it holds it. It gives out its ends in a second step, once the
/// service has mapped the memory and the file can be sealed.
///
/// The last of this and its ends to be dropped frees the memory, which takes time.
#[derive(Debug)]
pub struct Channel {
    shared: Arc<Shared>,
    /// One for each ring set, until the ends take them.
    doorbells: Vec<OwnedFd>,
}

impl Channel {
    /// Makes a channel, and the descriptors for its service: the memory, the descriptor that the
    /// service waits on, and each ring set's doorbell.
    pub fn new(shape: Shape) -> io::Result<(Self, Vec<OwnedFd>)> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let layout = shape.layout()?;
        let file = file::create("usnet-channel", layout.file_len())?;
        let shared = Arc::new(Shared {
            region: Region::map(file.as_fd(), layout)?,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            file,
            home: shape.home,
            started: AtomicBool::new(false),
            service_doorbell: doorbell::new()?,
        });
        let mut descriptors = vec![
            shared.file.try_clone()?,
            doorbell::listener(&shared.service_doorbell)?,
        ];
        let mut doorbells = Vec::new();
        for _ in 0..layout.sets {
            let doorbell = doorbell::new()?;
            descriptors.push(doorbell.try_clone()?);
            doorbells.push(doorbell);
        }
        Ok((Self { shared, doorbells }, descriptors))
    }

    /// Whether [`start`](Self::start) is due: the service has begun to use the channel, and the
    /// ends have not been given out. It never waits.
    pub fn awaits_start(&self) -> bool {
        !self.doorbells.is_empty() && self.shared.is_mapped_by_service()
    }

    /// Whether the service has sealed the file itself, so that [`start`](Self::start) cannot wait.
    pub fn is_sealed(&self) -> bool {
        file::is_sealed(self.shared.file.as_fd())
    }

    /// Work for a thread that may wait: it seals the file, unless the service has prevented that.
    pub fn sealer(&self) -> impl FnOnce() + Send + use<> {
        let shared = Arc::clone(&self.shared);
        move || drop(file::seal(shared.file.as_fd()))
    }

    /// Seals the file and gives out an end for each ring set. A second call gives none.
    ///
    /// Unless it [is sealed](Self::is_sealed) already, the service can make this wait at will: run
    /// the [`sealer`](Self::sealer) first.
    pub fn start(&mut self) -> io::Result<Vec<SwitchEnd>> {
        self.shared.start().map_err(io::Error::other)?;
        let doorbells = self.doorbells.drain(..).enumerate();
        let ends = doorbells.map(|(set, doorbell)| self.shared.end(set, doorbell));
        Ok(ends.collect())
    }

    /// The memory file and its length.
    pub fn memory(&self) -> (BorrowedFd<'_>, usize) {
        let len = self.shared.region.layout().file_len();
        (self.shared.file.as_fd(), len)
    }
}

/// What all ends of a channel have in common. None of it is written once the channel has started.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) region: Region,
    pub(crate) id: u64,
    file: OwnedFd,
    home: usize,
    started: AtomicBool,
    service_doorbell: OwnedFd,
}

impl Shared {
    fn end(self: &Arc<Self>, set: usize, doorbell: OwnedFd) -> SwitchEnd {
        SwitchEnd {
            inlet: Inlet::new(Arc::clone(self), set, doorbell),
            outlet: Outlet::new(Arc::clone(self), set),
        }
    }

    /// Whether the file is sealed. No end reads a ring before that, so none can have acted on
    /// counts that were forged and wiped again ahead of [`ServiceEnd::open`](crate::ServiceEnd::open).
    #[inline]
    pub(crate) fn is_started(&self) -> Result<bool, Broken> {
        if self.started.load(Ordering::Acquire) {
            return Ok(true);
        }
        self.start_if_mapped()
    }

    /// Only the ends from [`pair`] come here.
    #[cold]
    fn start_if_mapped(&self) -> Result<bool, Broken> {
        if !self.is_mapped_by_service() {
            return Ok(false);
        }
        self.start().map(|()| true)
    }

    fn is_mapped_by_service(&self) -> bool {
        [RingName::Fill, RingName::Transmit]
            .into_iter()
            .any(|name| {
                let ring = self.region.layout().ring(self.home, name);
                file::read_word(&self.file, ring.produced).is_ok_and(|count| count != 0)
            })
    }

    fn start(&self) -> Result<(), Broken> {
        let file = self.file.as_fd();
        if !file::is_sealed(file) {
            // The service may get there first, so only the outcome counts.
            let _ = file::seal(file);
        }
        if !file::is_sealed(file) {
            return Err(Broken::Unsealable);
        }
        self.started.store(true, Ordering::Release);
        Ok(())
    }

    /// After publishing: wakes the service if it sleeps waiting for `reason`.
    #[inline]
    pub(crate) fn wake_service(&self, reason: u64) {
        if SERVICE_ASLEEP.claim(self.region.words(), reason) {
            doorbell::ring(&self.service_doorbell);
        }
    }

    /// The same after frames that are all bare acknowledgements.
    pub(crate) fn wake_service_for_acks(&self) {
        if SERVICE_ASLEEP.claim_unless(self.region.words(), WAKE_FOR_FRAMES, NOT_FOR_ACKS) {
            doorbell::ring(&self.service_doorbell);
        }
    }
}

/// A service broke the rules of its rings. The switch detaches it, and nobody else notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Broken {
    /// An index is further from the switch's own than a ring is long.
    #[error("a ring index is out of range")]
    Index,
    /// An entry names bytes that are not inside one page of the pool.
    #[error("a ring entry points outside its page or the pool")]
    OutsidePage,
    /// A frame has more bytes or descriptors than the longest needs.
    #[error("a frame is longer than the longest allowed")]
    LongChain,
    /// The service has queued more pages than it has.
    #[error("the completion ring is full")]
    Uncollected,
    /// The service has closed the memory file to further seals, and so could punch holes in it.
    #[error("the channel's memory cannot be sealed")]
    Unsealable,
}

impl From<BadIndex> for Broken {
    fn from(_: BadIndex) -> Self {
        Self::Index
    }
}

/// What a service needs to open its end of a channel with one ring set.
#[derive(Debug)]
pub struct Handover {
    /// The size of the pool.
    pub pages: u32,
    /// The memory, the descriptor that the service waits on, and the one that wakes the switch.
    pub descriptors: [OwnedFd; 3],
}

/// Makes a channel with one ring set and a pool of `pages`: a power of two from
/// [`MIN_PAGES`](crate::MIN_PAGES) to [`MAX_PAGES`](crate::MAX_PAGES).
///
/// This end seals the file by itself when it first finds it in use, which a hostile service can
/// make it wait for. For a service that is not trusted, make a [`Channel`].
pub fn pair(pages: u32) -> io::Result<(SwitchEnd, Handover)> {
    let (mut channel, descriptors) = Channel::new(Shape::single(pages))?;
    let end = channel.shared.end(0, channel.doorbells.remove(0));
    let descriptors = descriptors.try_into().expect("one ring set has three");
    Ok((end, Handover { pages, descriptors }))
}

impl Handover {
    /// The memory file and its length.
    pub fn memory(&self) -> (BorrowedFd<'_>, usize) {
        let len = Layout::new(self.pages as usize, 1).file_len();
        (self.descriptors[0].as_fd(), len)
    }
}
