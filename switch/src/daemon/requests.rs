//! The control socket's clients: requests in, replies out.

use std::io;
use std::net::{IpAddr, Shutdown};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use socket2::Socket;
use usnet_channel::Network;
use usnet_channel::control::{Code, Feature, Refusal, Reply, Request, VERSION, transport};
use usnet_matcher::{LinkId, StackId};
use usnet_tapdev::Credentials;

use super::connection::{Connection, Message};
use super::reservation::Proof;
use super::rounds::Rounds;
use super::services::{Service, process_name};
use super::{Daemon, Source, has_room, resets, shield};
use crate::client_fd::ClientFd;
use crate::config::Closed;

/// The parts of the protocol that this daemon has.
const FEATURES: &[Feature] = &[
    Feature::RingSets,
    Feature::ConnectionTable,
    Feature::ReusePort,
    Feature::Links,
    Feature::Routing,
    Feature::OtherNamespace,
];

/// The errands that close the connections of clients who were not admitted go by this id.
pub(super) const NOT_ADMITTED: StackId = StackId::KERNEL;
/// At this many of them, further clients wait in the socket's backlog.
const MAX_REFUSALS_CLOSING: usize = 16;
/// How much of a parser's complaint is repeated. It quotes the request, which may be long.
const MAX_COMPLAINT_CHARS: usize = 300;

pub(super) type Answer = Result<(Reply, Vec<OwnedFd>), Refusal>;

impl Daemon {
    /// Accepts one client, and tells whether more may wait.
    pub(super) fn accept(&mut self) -> bool {
        if self.services.errands.count(NOT_ADMITTED) >= MAX_REFUSALS_CLOSING {
            return false;
        }
        let socket = match self
            .listener
            .accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)
        {
            Ok((socket, _)) => socket,
            Err(error) => {
                if error.kind() != io::ErrorKind::WouldBlock {
                    log::warn!(
                        "cannot accept a client: {error}; raise usnetd's limit on open files"
                    );
                }
                return false;
            }
        };
        match usnet_tapdev::peer_credentials(&socket) {
            Ok(who) => _ = self.admit(socket, who, None),
            Err(_) => self.turn_away(socket),
        }
        true
    }

    /// Takes on a client, which goes by its process's name unless it is given another `name`.
    pub(super) fn admit(
        &mut self,
        socket: Socket,
        who: Credentials,
        name: Option<String>,
    ) -> Option<StackId> {
        match self.services.admit(who.uid) {
            Ok(id) if self.watch_service(id, &socket).is_ok() => {
                let name = name.unwrap_or_else(|| process_name(&who));
                let is_foreign = self.services.registrar.is_foreign(&socket);
                self.services
                    .insert(id, who, name, Connection::new(socket, is_foreign));
                return Some(id);
            }
            Ok(_) => self.turn_away(socket),
            Err(refusal) => {
                let _ = transport::send(&socket, &Reply::Refused(refusal), &[]);
                self.turn_away(socket);
            }
        }
        None
    }

    /// Even a connection that was never read may have descriptors in its queue.
    fn turn_away(&mut self, socket: Socket) {
        let _ = socket.shutdown(Shutdown::Both);
        let socket = ClientFd::from(socket);
        self.services.run_errand(NOT_ADMITTED, move || drop(socket));
    }

    fn connection(&mut self, id: StackId) -> Option<&mut Connection> {
        Some(&mut self.services.get_mut(id)?.connection)
    }

    /// Like [`serve`](Self::serve), if the client's user has time left in this round.
    pub(super) fn serve_in_turn(&mut self, id: StackId, rounds: &mut Rounds) -> bool {
        let Some(user) = self.services.get(id).map(|it| it.who.uid) else {
            return false;
        };
        if rounds.passes_over(Source::Service(id), user) {
            return true;
        }
        let began = Instant::now();
        let has_more = self.serve(id);
        rounds.charge(user, began.elapsed());
        has_more
    }

    /// Answers one request, and tells whether more may wait.
    pub(super) fn serve(&mut self, id: StackId) -> bool {
        if self.services.departures.contains_key(&id) {
            return false;
        }
        self.services.start_channel_or_remove(id);
        let is_busy = self.services.errands.count(id) > 0;
        let Some(connection) = self.connection(id) else {
            return false;
        };
        let next = match is_busy {
            // An errand may never end, and must not keep the claims of a client that has gone.
            true if connection.has_hung_up() => Err(io::ErrorKind::UnexpectedEof.into()),
            true => return false,
            false => connection.next_message(),
        };
        let mut message = match next {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
            Err(_) => {
                self.services.remove(id);
                return false;
            }
            Ok(message) => message,
        };
        let answer = match message.refusal.take() {
            Some(refusal) => Err(refusal),
            None if self.must_wait(&message) => {
                if let Some(connection) = self.connection(id) {
                    connection.postponed = Some(message);
                }
                return false;
            }
            None => self.answer(id, &message.text, &mut message.passed),
        };
        let (reply, descriptors) =
            answer.unwrap_or_else(|refusal| (Reply::Refused(refusal), Vec::new()));
        let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        let sent = self
            .connection(id)
            .is_some_and(|connection| transport::send(connection, &reply, &descriptors).is_ok());
        if !message.passed.is_empty() || message.queued_on.is_some() {
            self.services.run_errand(id, move || message.dispose());
        }
        if !sent {
            // It has gone, or sends requests without reading the replies.
            self.services.remove(id);
        }
        sent
    }

    /// Whether `message` asks for what a dead service is about to give up.
    fn must_wait(&self, message: &Message) -> bool {
        !self.services.departures.is_empty()
            && message.received.elapsed() < resets::PATIENCE
            && serde_json::from_slice(&message.text)
                .is_ok_and(|request| self.services.is_obstructed(&request))
    }

    fn answer(&mut self, id: StackId, request: &[u8], passed: &mut Vec<ClientFd>) -> Answer {
        if self.services.get(id).is_some_and(|it| it.leg.is_some()) {
            shield::may_ask(request)?;
        }
        let greeted = self
            .connection(id)
            .is_some_and(|connection| connection.greeted);
        if let (true, Ok(query)) = (greeted, serde_json::from_slice(request)) {
            let is_confined =
                |it: &Service| it.connection.is_foreign && !self.services.is_operator(&it.who);
            if self.services.get(id).is_some_and(is_confined) {
                let message = "a report comes on a socket of the host's; ask from the host's network namespace, or as root";
                return Err(Refusal::new(Code::Denied, message));
            }
            return Ok((Reply::Done, vec![self.answer_query(id, query)?]));
        }
        let request = serde_json::from_slice(request).map_err(|error| {
            let complaint: String = error
                .to_string()
                .chars()
                .take(MAX_COMPLAINT_CHARS)
                .collect();
            Refusal::new(
                Code::Invalid,
                format!("the request is malformed: {complaint}"),
            )
        })?;
        match request {
            Request::Hello { version } => return self.greet(id, version, None),
            Request::Negotiate { version, features } => {
                return self.greet(id, version, Some(features));
            }
            _ if !greeted => return Err(Refusal::new(Code::Invalid, "send `hello` first")),
            Request::Attach { pages } => return self.services.attach(id, pages),
            Request::Start => {}
            Request::Follow => return Ok((Reply::Done, vec![self.router.bulletin()?])),
            Request::Resolve(questions) => {
                let service = self.services.attached(id)?;
                // What such a client has left in its queue is read at once, outside the rounds.
                if service.connection.has_hung_up() {
                    let message = "the connection is closing; keep it open to ask about routes";
                    return Err(Refusal::new(Code::Invalid, message));
                }
                let answers = self.router.resolve(&questions, service.who.uid)?;
                return Ok((Reply::Resolved(answers), Vec::new()));
            }
            Request::Publish => self.services.publish(id, passed)?,
            Request::Claim { rules } => {
                let proofs = Proof::take_all(passed)?;
                return Ok((Reply::Done, self.services.claim(id, &rules, proofs)?));
            }
            Request::Release { rules } => self.services.release(id, &rules),
            Request::Drain { rules } => self.services.drain(id, &rules)?,
            Request::HandOver { rule } => self.services.hand_over(id, rule, passed)?,
            Request::AddAddress { address } => self.services.add_address(id, address)?,
            Request::Join { group } => self.join(id, LinkId::FIRST, group)?,
            Request::JoinOn { link, group } => self.join(id, LinkId(link), group)?,
            Request::Leave { group } => self.services.leave(id, LinkId::FIRST, group),
            Request::LeaveOn { link, group } => self.services.leave(id, LinkId(link), group),
            _ => {
                return Err(Refusal::new(
                    Code::Invalid,
                    "usnetd does not know this request; update it",
                ));
            }
        }
        Ok((Reply::Done, Vec::new()))
    }

    fn join(&mut self, id: StackId, link: LinkId, group: IpAddr) -> Result<(), Refusal> {
        self.services.join(id, link, group)?;
        let kernel = self.links.kernels().get(usize::from(link.0));
        let interface = kernel.map_or(0, |kernel| kernel.network().index);
        (self
            .services
            .join_for_container(id, (link, interface), group))
        .inspect_err(|_| self.services.leave(id, link, group))
    }

    fn greet(&mut self, id: StackId, version: u32, asked: Option<Vec<Feature>>) -> Answer {
        if version != VERSION {
            let message = format!(
                "usnetd speaks version {VERSION}, not {version}; update the older of the two"
            );
            return Err(Refusal::new(Code::Version, message));
        }
        let mut features = FEATURES.to_vec();
        features.retain(|feature| asked.as_ref().is_some_and(|asked| asked.contains(feature)));
        if let Some(connection) = self.connection(id) {
            features.retain(|&it| it != Feature::OtherNamespace || connection.is_foreign);
            connection.greeted = true;
            connection.features.clone_from(&features);
        }
        let network = self.network();
        let reply = match asked {
            Some(_) => Reply::Negotiated {
                version,
                features,
                network,
            },
            None => Reply::Welcome { version, network },
        };
        Ok((reply, Vec::new()))
    }

    fn network(&self) -> Network {
        let mut network = self.links.network();
        network.drops_closed = self.settings.closed == Closed::Drop;
        network
    }

    /// Tells clients of the network: all of them if it has `changed`, else those that missed it.
    pub(super) fn announce_network(&mut self, changed: bool) {
        let news = Reply::Network(self.network());
        for service in self.services.iter_mut() {
            let connection = &mut service.connection;
            if connection.greeted && (changed || connection.behind) {
                // News for a stopped client must not take the room that its next reply needs.
                connection.behind =
                    !has_room(connection) || transport::send(&*connection, &news, &[]).is_err();
            }
        }
    }
}
