//! The datagram protocol of the first usnetd, for the stacks that were written against it.
//!
//! A client is known by the path that it has bound. Its user and process come from the kernel, not
//! from what it says.

use std::collections::{HashSet, VecDeque};
use std::io::{self, IoSliceMut};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::Instant;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, UnixAddr, recvmsg};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use usnet_channel::control::{Code, Refusal, Rule};
use usnet_matcher::StackId;
use usnet_tapdev::Credentials;

use super::Daemon;
use super::legacy_limits::BoundPort;
use super::services::{Line, process_name};
use crate::worker::{DatagramPort, Peer, Port, SourcePort};

/// The protocol's limit, in both directions.
const MAX_MESSAGE_LEN: usize = 4000;
/// The source ports that are kept for a client, which never says that it is done with one.
const MAX_SOURCE_PORTS: usize = 1024;

#[derive(Deserialize)]
enum Request {
    #[serde(rename = "RequestUDS")]
    Socket(String, serde::de::IgnoredAny),
    #[serde(rename = "RequestNetmapPipe")]
    NetmapPipe(serde::de::IgnoredAny, serde::de::IgnoredAny),
    AddMatch(Match),
    RemoveMatch(Match),
    QueryUsedPorts,
    DeleteClient,
}

#[derive(Serialize)]
enum Answer {
    QueryUsedPortsAnswer {
        listening: Vec<UsedPort>,
        connected: Vec<UsedPort>,
    },
}

type UsedPort = (u8, Address, u16);

#[derive(Clone, Copy, Deserialize, Serialize)]
enum Address {
    Ipv4(std::net::Ipv4Addr),
    Ipv6(std::net::Ipv6Addr),
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        match address {
            Address::Ipv4(address) => address.into(),
            Address::Ipv6(address) => address.into(),
        }
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self::Ipv4(address),
            IpAddr::V6(address) => Self::Ipv6(address),
        }
    }
}

#[derive(Deserialize)]
struct Match {
    protocol: u8,
    dst_addr: Address,
    dst_port: Option<u16>,
    src_addr: Option<Address>,
    src_port: Option<u16>,
}

impl From<Match> for Rule {
    fn from(wanted: Match) -> Self {
        let mut rule = Self::protocol(wanted.protocol, Some(wanted.dst_addr.into()));
        rule.port = wanted.dst_port;
        rule.remote = wanted.src_addr.map(|address| IpAddr::from(address).into());
        rule.remote_port = wanted.src_port;
        rule
    }
}

pub(crate) struct Client {
    path: PathBuf,
    /// Readable once the process has ended, since a datagram socket does not hang up.
    process: OwnedFd,
    /// What was claimed for it as it sent, oldest first.
    source_ports: VecDeque<Rule>,
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.process.as_fd()
    }
}

/// A datagram from a client that can be answered.
struct Message {
    request: Option<Request>,
    path: PathBuf,
    who: Credentials,
}

impl Daemon {
    /// Answers one datagram, and tells whether more may wait.
    pub(super) fn serve_legacy(&mut self) -> bool {
        let Some(Ok(message)) = self.legacy.as_ref().map(receive) else {
            return false;
        };
        let Some(Message { request, path, who }) = message else {
            return true;
        };
        let (reply, frames) = self
            .answer_legacy(request, &path, who)
            .unwrap_or_else(|refusal| {
                log::info!("refused the legacy client {path:?}: {refusal}");
                (b"ER".into(), None)
            });
        if let Some(socket) = &self.legacy
            && !reply.is_empty()
            && let Err(error) = self.legacy_limits.answer(
                socket,
                &path,
                &reply,
                frames.as_ref().map(AsFd::as_fd).as_slice(),
            )
        {
            log::info!("cannot answer the legacy client {path:?}: {error}");
        }
        true
    }

    fn answer_legacy(
        &mut self,
        request: Option<Request>,
        path: &Path,
        who: Credentials,
    ) -> Result<(Vec<u8>, Option<OwnedFd>), Refusal> {
        let invalid = |cause: &str| Refusal::new(Code::Invalid, cause);
        let mut clients = self.services.iter();
        let known = clients.find_map(|(id, service)| match &service.line {
            Line::Legacy(client) if client.path == path && service.who.uid == who.uid => Some(id),
            _ => None,
        });
        drop(clients);
        match (
            request.ok_or_else(|| invalid("the request is malformed or too long"))?,
            known,
        ) {
            (Request::Socket(interface, _), _) => {
                if interface != self.settings.interface
                    && Some(&*interface) != self.kernel.former_name()
                {
                    return Err(invalid("it names an interface that is not this usnetd's"));
                }
                known.inspect(|&id| self.services.remove(id));
                return Ok((b"$".into(), Some(self.attach_legacy(path, who)?)));
            }
            (Request::NetmapPipe(..), _) => {
                return Err(invalid("there is no netmap; use RequestUDS"));
            }
            (Request::QueryUsedPorts, _) => return Ok((self.used_ports(), None)),
            (Request::AddMatch(_), None) => return Err(invalid("send RequestUDS first")),
            (Request::AddMatch(wanted), Some(id)) => {
                let rule: Rule = wanted.into();
                self.forget_source_ports(id, |port| {
                    (port.protocol, port.port) == (rule.protocol, rule.port)
                });
                self.services.claim(id, &[rule], &[])?;
                return Ok((b"OK".into(), None));
            }
            (Request::RemoveMatch(wanted), Some(id)) => self.services.release(id, &[wanted.into()]),
            (Request::DeleteClient, Some(id)) => self.services.remove(id),
            (Request::RemoveMatch(_) | Request::DeleteClient, None) => {}
        }
        Ok((Vec::new(), None))
    }

    /// Admits a client, and returns its end of the socket that carries its frames.
    fn attach_legacy(&mut self, path: &Path, who: Credentials) -> Result<OwnedFd, Refusal> {
        let failed = |error: io::Error| Refusal::new(Code::Other, error);
        let pid = who.pid.and_then(|pid| Pid::from_raw(pid.cast_signed()));
        let pid =
            pid.ok_or_else(|| Refusal::new(Code::Denied, "it is outside usnetd's PID namespace"))?;
        let process = pidfd_open(pid, PidfdFlags::empty()).map_err(|error| failed(error.into()))?;
        let (ours, theirs) = UnixDatagram::pair().map_err(failed)?;
        let id = self.services.admit(who.uid)?;
        self.watch_service(id, &process).map_err(failed)?;
        let client = Client {
            path: path.into(),
            process,
            source_ports: VecDeque::new(),
        };
        let name = process_name(&who);
        self.services.insert(id, who, name, Line::Legacy(client));
        let attached = self.services.attach(
            id,
            Port::Datagram(DatagramPort::new(ours.into(), Peer::Connected)),
        );
        attached.inspect_err(|_| self.services.remove(id))?;
        Ok(theirs.into())
    }

    /// Claims the port that a legacy client sends from, as its protocol has no request for that.
    pub(super) fn claim_source_port(&mut self, id: StackId, source: SourcePort) -> bool {
        let mut rule = Rule::protocol(source.protocol, Some(source.address));
        (rule.port, rule.replies_only) = (source.port, true);
        let Some(ports) = self.source_ports(id).filter(|ports| !ports.contains(&rule)) else {
            return false;
        };
        if ports.len() >= MAX_SOURCE_PORTS {
            self.forget_idle_source_ports(id);
        }
        let has_room = self
            .source_ports(id)
            .is_some_and(|ports| ports.len() < MAX_SOURCE_PORTS);
        let claimed = has_room && self.services.claim(id, &[rule], &[]).is_ok();
        if let (true, Some(ports)) = (claimed, self.source_ports(id)) {
            ports.push_back(rule);
        }
        claimed
    }

    fn source_ports(&mut self, id: StackId) -> Option<&mut VecDeque<Rule>> {
        match &mut self.services.get_mut(id)?.line {
            Line::Legacy(client) => Some(&mut client.source_ports),
            _ => None,
        }
    }

    fn forget_idle_source_ports(&mut self, id: StackId) {
        let workers = self.services.fabric.workers().iter();
        let busy = workers.filter_map(|worker| {
            worker.call(move |worker| {
                let rules = worker
                    .matcher()
                    .rules()
                    .filter(|info| info.stack == id && info.flows > 0);
                rules.map(|info| info.rule).collect::<Vec<_>>()
            })
        });
        let busy: HashSet<_> = busy.flatten().collect();
        self.forget_source_ports(id, |port| !busy.contains(&super::rules::for_matcher(port)));
    }

    fn forget_source_ports(&mut self, id: StackId, forget: impl Fn(&Rule) -> bool) {
        if let Some(ports) = self.source_ports(id) {
            let forgotten: Vec<_> = ports.iter().copied().filter(&forget).collect();
            ports.retain(|port| !forget(port));
            self.services.release(id, &forgotten);
        }
    }

    /// The ports that services and the kernel use on IPv4, as many as fit in one answer.
    fn used_ports(&mut self) -> Vec<u8> {
        let shared: Vec<IpAddr> = self
            .kernel
            .network()
            .addresses
            .iter()
            .map(|net| net.addr())
            .filter(IpAddr::is_ipv4)
            .collect();
        let claims = self
            .services
            .iter()
            .flat_map(|(_, service)| service.rules.keys());
        let claims = claims
            .filter_map(|rule| Some((!rule.replies_only, rule.protocol, rule.address, rule.port?)));
        let sockets = self
            .legacy_limits
            .kernel_ports(Instant::now(), list_kernel_ports);
        let (mut listening, mut connected, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        let used =
            claims
                .chain(sockets.iter().copied())
                .flat_map(|(listens, protocol, bound, port)| {
                    let covered = move |address: &&IpAddr| {
                        bound.is_none_or(|bound| bound.is_unspecified() || bound == **address)
                    };
                    shared
                        .iter()
                        .filter(covered)
                        .map(move |&address| (listens, (protocol, address, port)))
                });
        let longest_entry = r#"[255,{"Ipv4":"255.255.255.255"},65535],"#.len();
        for (listens, (protocol, address, port)) in used
            .filter(|(_, port)| seen.insert(*port))
            .take(MAX_MESSAGE_LEN / longest_entry - 2)
        {
            let list = if listens {
                &mut listening
            } else {
                &mut connected
            };
            list.push((protocol, address.into(), port));
        }
        serde_json::to_vec(&Answer::QueryUsedPortsAnswer {
            listening,
            connected,
        })
        .unwrap_or_default()
    }
}

fn list_kernel_ports() -> Vec<BoundPort> {
    let sockets = usnet_tapdev::kernel_sockets().unwrap_or_default();
    let ports = sockets.into_iter().map(|socket| {
        let (address, port) = (socket.local.ip(), socket.local.port());
        (
            socket.remote.is_none(),
            socket.protocol,
            Some(address),
            port,
        )
    });
    ports.collect()
}

/// The next datagram, or none for one whose sender cannot be told or answered.
fn receive(socket: &Socket) -> io::Result<Option<Message>> {
    let mut buffer = [0; MAX_MESSAGE_LEN];
    // With room for credentials alone, the kernel discards any descriptors that a client sends.
    let mut space = nix::cmsg_space!(libc::ucred);
    let mut parts = [IoSliceMut::new(&mut buffer)];
    let received = recvmsg::<UnixAddr>(
        socket.as_raw_fd(),
        &mut parts,
        Some(&mut space),
        MsgFlags::MSG_DONTWAIT,
    )?;
    let who = received
        .cmsgs()
        .into_iter()
        .flatten()
        .find_map(|message| match message {
            ControlMessageOwned::ScmCredentials(credentials) => Some(Credentials {
                pid: credentials.pid().try_into().ok().filter(|&pid| pid != 0),
                uid: credentials.uid(),
                gid: credentials.gid(),
                groups: Vec::new(),
            }),
            _ => None,
        });
    let path = received
        .address
        .as_ref()
        .and_then(UnixAddr::path)
        .map(PathBuf::from);
    let len = Some(received.bytes).filter(|_| !received.flags.contains(MsgFlags::MSG_TRUNC));
    let request = len.and_then(|len| serde_json::from_slice(&buffer[..len]).ok());
    Ok(path
        .zip(who)
        .map(|(path, who)| Message { request, path, who }))
}
