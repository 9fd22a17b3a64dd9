//! What the stack has to ask the kernel, by way of the daemon, and what it has been told.
//!
//! Nothing here waits. Questions gather while one request is under way and go together in the next,
//! by when most of them have their answer already.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use usnet_channel::bulletin::{Bulletin, Change};
use usnet_channel::control::routing::{
    self, MAX_NEIGHBOUR_QUESTIONS, MAX_ROUTE_QUESTIONS, Neighbour, NeighbourAnswer, Questions,
    RouteQuery,
};

use super::answers::{Answers, Kept};

/// Some changes go unannounced, such as a setting's or the end of a learnt MTU. So an answer is
/// asked for again after this long, and stays in use meanwhile.
const LIFETIME: Duration = Duration::from_secs(10);
/// How long after such a question its answer is looked for.
pub(super) const RECHECK: Duration = Duration::from_secs(1);
/// The most questions of each kind that wait.
const QUEUE_LIMIT: usize = 1024;

/// Whose packet a question is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Asker {
    Socket,
    /// Anyone can provoke it, as a SYN does its answer. So it must not keep sockets waiting.
    Stranger,
}

/// What the layers above have to act on.
#[derive(Default)]
pub(super) struct News {
    /// Some decision may no longer hold.
    pub(super) has_new_routes: bool,
    /// Any may not, and neighbours may have gone with their interface's carrier or addresses.
    pub(super) is_all_new: bool,
    /// There were changes that nobody can tell of any more.
    pub(super) has_missed_some: bool,
    pub(super) neighbours: Vec<(Neighbour, NeighbourAnswer)>,
    /// Those that the kernel has begun to seek.
    pub(super) sought: Vec<Neighbour>,
}

#[derive(Default)]
pub(super) struct Inquiry {
    /// None unless a daemon is there that can be asked.
    bulletin: Option<Bulletin>,
    /// How far it has been read.
    position: u64,
    answers: Answers,
    /// By [`Asker`].
    queues: [VecDeque<RouteQuery>; 2],
    queued: HashSet<RouteQuery>,
    neighbours: VecDeque<Neighbour>,
    /// The request that is under way, and since when.
    asked: Option<(Questions, Duration)>,
    /// Whether [`Self::take_questions`] has more than when this was last cleared.
    pub(super) wants_to_ask: bool,
    /// How many requests have been answered.
    pub(super) replies: u64,
}

impl Inquiry {
    /// Starts afresh with a new daemon.
    pub(super) fn begin(&mut self, bulletin: Bulletin) {
        *self = Self {
            position: bulletin.position(),
            bulletin: Some(bulletin),
            replies: self.replies + 1,
            ..Self::default()
        };
    }

    /// Keeps only the answers, so that calls can go by them while the daemon is away.
    pub(super) fn end(&mut self) {
        *self = Self {
            answers: std::mem::take(&mut self.answers),
            replies: self.replies + 1,
            ..Self::default()
        };
    }

    /// The decision for a packet. If there is none yet, it is asked for.
    #[inline]
    pub(super) fn route(
        &mut self,
        now: Duration,
        query: &RouteQuery,
        asker: Asker,
    ) -> Option<Kept> {
        let kept = match self.answers.get(query) {
            Some(kept) if now < kept.until => return Some(kept),
            Some(stale) => {
                self.ask(query, Asker::Stranger);
                stale
            }
            None if self.ask(query, asker) || asker == Asker::Socket => return None,
            // Under a flood, another next hop of the same route is better than no answer.
            None => self.answers.sample(query)?,
        };
        let until = now + RECHECK;
        Some(Kept { until, ..kept })
    }

    /// Returns whether there was room for the question.
    fn ask(&mut self, query: &RouteQuery, asker: Asker) -> bool {
        let queue = &mut self.queues[asker as usize];
        let has_room = self.bulletin.is_some() && queue.len() < QUEUE_LIMIT;
        if has_room && self.queued.insert(*query) {
            queue.push_back(*query);
            self.wants_to_ask |= self.asked.is_none();
        }
        has_room
    }

    pub(super) fn ask_for_neighbour(&mut self, neighbour: Neighbour) {
        if self.neighbours.len() < QUEUE_LIMIT {
            self.neighbours.push_back(neighbour);
            self.wants_to_ask |= self.asked.is_none();
        }
    }

    /// When the request that is under way was made.
    pub(super) fn asked_at(&self) -> Option<Duration> {
        Some(self.asked.as_ref()?.1)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.asked.is_none() && self.queued.is_empty()
    }

    /// The next request, unless one is under way. [`Self::hear`] or [`Self::end`] must follow.
    pub(super) fn take_questions(&mut self, now: Duration) -> Option<Questions> {
        if self.asked.is_some() {
            return None;
        }
        let mut questions = Questions::default();
        for queue in &mut self.queues {
            while questions.routes.len() < MAX_ROUTE_QUESTIONS
                && let Some(query) = queue.pop_front()
            {
                match self.answers.get(&query) {
                    Some(kept) if now < kept.until => drop(self.queued.remove(&query)),
                    _ => questions.routes.push(query),
                }
            }
        }
        let count = self.neighbours.len().min(MAX_NEIGHBOUR_QUESTIONS);
        questions.neighbours.extend(self.neighbours.drain(..count));
        self.asked = (questions != Questions::default()).then(|| (questions.clone(), now));
        self.asked.is_some().then_some(questions)
    }

    /// Takes the reply. A question that it leaves open is asked again when its packet is next tried.
    pub(super) fn hear(&mut self, now: Duration, reply: routing::Answers) -> News {
        let mut news = News::default();
        let Some((questions, _)) = self.asked.take() else {
            return news;
        };
        self.read_bulletin(&mut news);
        for query in &questions.routes {
            self.queued.remove(query);
        }
        for (query, &answer) in questions.routes.iter().zip(&reply.routes) {
            let old = self.answers.get(query);
            news.has_new_routes |= old.is_some_and(|old| old.decision != answer.decision);
            self.answers.insert(query, answer, now + LIFETIME);
        }
        if reply != routing::Answers::default() {
            for (neighbour, known) in questions.neighbours.into_iter().zip(reply.neighbours) {
                match known.mac {
                    Some(_) => news.neighbours.push((neighbour, known)),
                    None => news.sought.push(neighbour),
                }
            }
            // What has changed since the kernel was asked holds against these answers too.
            self.position = self.position.min(reply.position);
            self.read_bulletin(&mut news);
        }
        self.replies += 1;
        self.wants_to_ask |= !self.queued.is_empty() || !self.neighbours.is_empty();
        news
    }

    #[inline]
    pub(super) fn has_news(&self) -> bool {
        (self.bulletin.as_ref()).is_some_and(|bulletin| bulletin.position() != self.position)
    }

    pub(super) fn read_bulletin(&mut self, news: &mut News) {
        let Some(bulletin) = &self.bulletin else {
            return;
        };
        let (changes, position) = bulletin.changes(self.position);
        news.has_missed_some |= position.wrapping_sub(self.position) != changes.len() as u64;
        self.position = position;
        let mut prefixes = Vec::new();
        for change in changes {
            match change {
                Change::Routes(prefix) => prefixes.push(prefix),
                Change::Neighbour(neighbour, known) => news.neighbours.push((neighbour, known)),
                _ => {
                    self.answers = Answers::default();
                    news.is_all_new = true;
                }
            }
        }
        if !prefixes.is_empty() {
            self.answers.forget(&prefixes);
        }
        news.has_new_routes |= news.is_all_new || !prefixes.is_empty();
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};
    use std::os::fd::AsFd;

    use usnet_channel::bulletin::Publisher;
    use usnet_channel::control::routing::{Class, Decision, RouteAnswer, Spread};

    use super::*;

    const START: Duration = Duration::ZERO;

    fn begin() -> (Inquiry, Publisher) {
        let (mut inquiry, publisher) = (Inquiry::default(), Publisher::new().unwrap());
        inquiry.begin(Bulletin::open(publisher.as_fd()).unwrap());
        (inquiry, publisher)
    }

    fn to(number: u32) -> RouteQuery {
        RouteQuery::new(Ipv4Addr::from_bits(number).into(), 6)
    }

    /// The reply of a host with one route.
    fn reply(questions: &Questions, publisher: &Publisher, spread: Spread) -> routing::Answers {
        let everywhere = [[0; 4], [255; 4]].map(IpAddr::from);
        let class = Class::new(everywhere, [[0, u16::MAX]; 2], spread);
        let mut reply = routing::Answers::default();
        reply.position = publisher.position();
        reply.routes = vec![RouteAnswer::new(Decision::Local, class); questions.routes.len()];
        reply
    }

    #[test]
    fn a_flood_from_new_addresses_takes_one_request() {
        let (mut inquiry, publisher) = begin();
        for number in 0..10_000 {
            assert_eq!(inquiry.route(START, &to(number), Asker::Stranger), None);
        }
        assert_eq!(inquiry.queued.len(), QUEUE_LIMIT);
        let questions = inquiry.take_questions(START).unwrap();
        inquiry.hear(START, reply(&questions, &publisher, Spread::None));
        assert!((0..20_000).all(|it| inquiry.route(START, &to(it), Asker::Stranger).is_some()));
        assert_eq!(inquiry.take_questions(START), None);
        assert!(inquiry.is_idle());
    }

    #[test]
    fn with_several_next_hops_a_flood_holds_up_neither_sockets_nor_handshakes() {
        let (mut inquiry, publisher) = begin();
        inquiry.route(START, &to(0), Asker::Stranger);
        let questions = inquiry.take_questions(START).unwrap();
        inquiry.hear(START, reply(&questions, &publisher, Spread::ByFlow));
        let is_open = |&number: &u32| inquiry.route(START, &to(number), Asker::Stranger).is_none();
        assert_eq!((1..10_000).filter(is_open).count(), QUEUE_LIMIT);
        assert_eq!(inquiry.route(START, &to(20_000), Asker::Socket), None);
        assert_eq!(inquiry.take_questions(START).unwrap().routes[0], to(20_000));
    }

    #[test]
    fn an_answer_that_a_change_has_overtaken_is_not_used() {
        let (mut inquiry, mut publisher) = begin();
        inquiry.route(START, &to(1), Asker::Socket);
        let late = reply(
            &inquiry.take_questions(START).unwrap(),
            &publisher,
            Spread::None,
        );
        publisher.publish(Change::Routes("0.0.0.0/24".parse().unwrap()));
        inquiry.read_bulletin(&mut News::default());
        inquiry.hear(START, late);
        assert_eq!(inquiry.route(START, &to(1), Asker::Socket), None);
    }

    #[test]
    fn an_old_answer_stays_in_use_while_it_is_checked() {
        let (mut inquiry, publisher) = begin();
        inquiry.route(START, &to(1), Asker::Socket);
        let questions = inquiry.take_questions(START).unwrap();
        inquiry.hear(START, reply(&questions, &publisher, Spread::None));
        assert!(inquiry.route(LIFETIME, &to(1), Asker::Socket).is_some());
        assert_eq!(inquiry.take_questions(LIFETIME), Some(questions));
    }
}
