//! The control socket's clients: requests in, replies out.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::net::RecvFlags;
use socket2::Socket;
use usnet_channel::control::transport::{self, MAX_REQUEST_LEN};
use usnet_channel::control::{Code, Feature, MAX_RULES, Refusal, Reply, Request, VERSION};
use usnet_matcher::StackId;
use usnet_tapdev::Credentials;

use super::reservation::Proof;
use super::services::process_name;
use super::{Daemon, has_room};
use crate::allowance::Allowance;

/// The parts of the protocol that this daemon has.
const FEATURES: [Feature; 1] = [Feature::RingSets];

const REQUESTS_PER_SECOND: u64 = 10_000;
const REQUEST_INTERVAL: Duration = Duration::from_micros(1_000_000 / REQUESTS_PER_SECOND);
const REQUEST_BURST: u32 = 20_000;
/// How much of a parser's complaint is repeated. It quotes the request, which may be long.
const MAX_COMPLAINT_CHARS: usize = 300;

pub(crate) struct Connection {
    socket: Socket,
    greeted: bool,
    allowance: Allowance,
    /// It has yet to be told of the network as it is now.
    behind: bool,
    /// Those that both sides have.
    pub(super) features: Vec<Feature>,
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub(super) type Answer = Result<(Reply, Vec<OwnedFd>), Refusal>;

impl Daemon {
    /// Accepts one client, and tells whether more may wait.
    pub(super) fn accept(&mut self) -> bool {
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
        if let Ok(who) = usnet_tapdev::peer_credentials(&socket) {
            self.admit(socket, who, None);
        }
        true
    }

    /// Takes on a client, which goes by its process's name unless it is given another `name`.
    pub(super) fn admit(&mut self, socket: Socket, who: Credentials, name: Option<String>) {
        match self.services.admit(who.uid) {
            Ok(id) if self.watch_service(id, &socket).is_ok() => {
                let connection = Connection {
                    socket,
                    greeted: false,
                    allowance: Allowance::new(REQUEST_INTERVAL, REQUEST_BURST, Instant::now()),
                    behind: false,
                    features: Vec::new(),
                };
                let name = name.unwrap_or_else(|| process_name(&who));
                self.services.insert(id, who, name, connection);
            }
            Ok(_) => {}
            Err(refusal) => drop(transport::send(&socket, &Reply::Refused(refusal), &[])),
        }
    }

    fn connection(&mut self, id: StackId) -> Option<&mut Connection> {
        Some(&mut self.services.get_mut(id)?.connection)
    }

    /// Answers one request, and tells whether more may wait.
    pub(super) fn serve(&mut self, id: StackId) -> bool {
        let mut buffer = [0; MAX_REQUEST_LEN];
        let Some(connection) = self.connection(id) else {
            return false;
        };
        let packet = match transport::receive(&connection.socket, &mut buffer, RecvFlags::DONTWAIT)
        {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
            Ok(packet) if !packet.bytes.is_empty() => packet,
            _ => {
                self.services.remove(id);
                return false;
            }
        };
        let proofs: Vec<Proof> = packet.descriptors.into_iter().map(Proof::from).collect();
        let answer = if !connection.allowance.allows(Instant::now()) {
            let message = format!("over {REQUESTS_PER_SECOND} requests a second; slow down");
            Err(Refusal::new(Code::Quota, message))
        } else if packet.truncated {
            let message = format!(
                "a request has at most {MAX_REQUEST_LEN} bytes and {MAX_RULES} descriptors, \
                 and usnetd needs room for those; split it"
            );
            Err(Refusal::new(Code::Invalid, message))
        } else {
            self.answer(id, packet.bytes, proofs)
        };
        let (reply, descriptors) =
            answer.unwrap_or_else(|refusal| (Reply::Refused(refusal), Vec::new()));
        let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        let sent = self
            .connection(id)
            .is_some_and(|connection| transport::send(connection, &reply, &descriptors).is_ok());
        if !sent {
            // It has gone, or sends requests without reading the replies.
            self.services.remove(id);
        }
        sent
    }

    fn answer(&mut self, id: StackId, request: &[u8], proofs: Vec<Proof>) -> Answer {
        let greeted = self
            .connection(id)
            .is_some_and(|connection| connection.greeted);
        if let (true, Ok(query)) = (greeted, serde_json::from_slice(request)) {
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
        self.services.start_channel(id)?;
        match request {
            Request::Hello { version } => return self.greet(id, version, None),
            Request::Negotiate { version, features } => {
                return self.greet(id, version, Some(features));
            }
            _ if !greeted => return Err(Refusal::new(Code::Invalid, "send `hello` first")),
            Request::Attach { pages } => return self.services.attach(id, pages),
            Request::Start => {}
            Request::Claim { rules } => {
                return Ok((Reply::Done, self.services.claim(id, &rules, proofs)?));
            }
            Request::Release { rules } => self.services.release(id, &rules),
            Request::AddAddress { address } => self.services.add_address(id, address)?,
            Request::Join { group } => self.services.join(id, group)?,
            Request::Leave { group } => self.services.leave(id, group),
            _ => {
                return Err(Refusal::new(
                    Code::Invalid,
                    "usnetd does not know this request; update it",
                ));
            }
        }
        Ok((Reply::Done, Vec::new()))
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
            connection.greeted = true;
            connection.features.clone_from(&features);
        }
        let network = self.kernel.network().clone();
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

    /// Tells clients of the network: all of them if it has `changed`, else those that missed it.
    pub(super) fn announce_network(&mut self, changed: bool) {
        let news = Reply::Network(self.kernel.network().clone());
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
