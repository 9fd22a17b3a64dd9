//! Follows the kernel's routes and neighbours: the IP layer's side of the [`Inquiry`].
//!
//! [`Inquiry`]: super::inquiry::Inquiry

use std::net::IpAddr;
use std::time::Duration;

use usnet_channel::bulletin::Bulletin;
use usnet_channel::control::routing::{Answers, Neighbour, NeighbourAnswer, Questions};

use super::Ip;
use super::held::Awaited;
use super::inquiry::News;
use super::neighbours::Neighbours;

/// The bulletin wakes nobody, so while the kernel seeks a neighbour it is looked at: at first
/// this often, and then after a quarter of the time so far.
const FIRST_LOOK: Duration = Duration::from_millis(1);
/// By then the neighbour is asked for again.
const LAST_LOOK: Duration = Duration::from_secs(1);
/// After this long without its answers, the daemon is late.
const ANSWER_TIME: Duration = Duration::from_millis(500);

impl Ip {
    /// Forgets the routes that an earlier daemon gave. Neighbours stay in use while they are checked:
    /// the kernel lost them with the carrier, and may take a second to find them again.
    pub(crate) fn follow_kernel(&mut self, bulletin: Bulletin) {
        self.inquiry.begin(bulletin);
        self.act_on(News {
            has_new_routes: true,
            is_all_new: true,
            ..News::default()
        });
    }

    /// Must come before anything is sent by an earlier decision.
    #[inline]
    pub(crate) fn heed_changes(&mut self) {
        if self.inquiry.has_news() {
            self.read_bulletin();
        }
    }

    #[cold]
    fn read_bulletin(&mut self) {
        let mut news = News::default();
        self.inquiry.read_bulletin(&mut news);
        self.act_on(news);
    }

    /// Whether there is a new reason to call [`Self::take_questions`].
    #[inline]
    pub(crate) fn take_wants_to_ask(&mut self) -> bool {
        std::mem::take(&mut self.inquiry.wants_to_ask)
    }

    pub(crate) fn take_questions(&mut self) -> Option<Questions> {
        self.inquiry.take_questions(self.now)
    }

    /// When the daemon was sent the questions that it has yet to answer.
    pub(crate) fn asked_at(&self) -> Option<Duration> {
        self.inquiry.asked_at()
    }

    /// While it is, the neighbours' timers stand still: the silence is not theirs.
    pub(super) fn is_daemon_late(&self) -> bool {
        self.asked_at()
            .is_some_and(|at| at + ANSWER_TIME <= self.now)
    }

    /// A number that changes with the daemon's next answers, unless none are due.
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    pub(crate) fn awaited_reply(&self) -> Option<u64> {
        (!self.inquiry.is_idle() || self.channel.is_none()).then_some(self.inquiry.replies)
    }

    pub(crate) fn hear(&mut self, answers: Answers) {
        let news = self.inquiry.hear(self.now, answers);
        for &neighbour in &news.sought {
            self.sought_at = Some(self.now);
            self.solicit_for_kernel(neighbour);
        }
        self.act_on(news);
        self.should_retry = true;
        self.release(Awaited::Route);
    }

    fn act_on(&mut self, news: News) {
        if news.has_new_routes {
            self.outdate_routes();
        }
        if self.routes.has_kernels_neighbours() {
            if news.has_missed_some {
                self.neighbours = Neighbours::default();
            } else if news.is_all_new {
                self.neighbours.doubt_all();
            }
            for (neighbour, known) in news.neighbours {
                self.adopt(neighbour, known);
            }
        }
        if news.is_all_new {
            self.release_all();
        }
    }

    fn adopt(&mut self, neighbour: Neighbour, known: NeighbourAnswer) {
        let has_changed = match known.mac {
            Some(mac) if known.is_confirmed => {
                self.neighbours.learn(self.now, neighbour, mac, false)
            }
            Some(mac) => self.neighbours.suggest(neighbour, mac),
            None => self.neighbours.forget(neighbour),
        };
        if has_changed {
            self.note_neighbour_changed();
            self.release(Awaited::Neighbour(neighbour));
        }
    }

    /// With no packet of its own, the kernel solicits only from a link-local address. Where the
    /// link has none that is ready we do it, and the kernel takes the answer.
    fn solicit_for_kernel(&mut self, neighbour: Neighbour) {
        let is_link_local = |it| matches!(it, IpAddr::V6(it) if it.is_unicast_link_local());
        let mut addresses = self.routes.link(neighbour.link).addresses.iter();
        if neighbour.address.is_ipv6() && !addresses.any(|net| is_link_local(net.addr())) {
            self.solicit(neighbour);
        }
    }

    /// When to look at the bulletin for a neighbour's sake.
    pub(super) fn next_look(&self) -> Option<Duration> {
        let waited = self.now.saturating_sub(self.sought_at?);
        (waited < LAST_LOOK).then(|| self.now + FIRST_LOOK.max(waited / 4))
    }
}
