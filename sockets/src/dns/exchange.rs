//! Asking one server, over UDP and if need be over TCP.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use super::question::{Question, Reply};
use crate::error::would_block;
use crate::family::unspecified;
use crate::userspace::{TcpStream, UdpSocket};

/// Without EDNS a server sends at most 512 bytes, but some send more.
const MAX_DATAGRAM: usize = 4096;

/// The addresses in the answers to `questions`. If some are found, it does not matter that another
/// question failed.
pub(super) fn ask(
    server: SocketAddr,
    questions: &[Question],
    timeout: Duration,
    only_tcp: bool,
) -> io::Result<Vec<IpAddr>> {
    let mut replies = Vec::from_iter(
        questions
            .iter()
            .map(|_| only_tcp.then_some(Reply::Truncated)),
    );
    let mut failure = match only_tcp {
        true => None,
        false => over_udp(server, questions, &mut replies, Instant::now() + timeout).err(),
    };
    let mut addresses = Vec::new();
    for (question, reply) in questions.iter().zip(replies) {
        let reply = match reply {
            None => continue,
            Some(Reply::Truncated) => over_tcp(server, question, Instant::now() + timeout),
            Some(reply) => Ok(reply),
        };
        match reply {
            Ok(Reply::Addresses(found)) => addresses.extend(found),
            Ok(Reply::Truncated) => failure = Some(io::Error::other("its answer was cut short")),
            Ok(Reply::Refused(code)) => failure = Some(io::Error::other(code.to_str())),
            Err(error) => failure = Some(error),
        }
    }
    (failure.filter(|_| addresses.is_empty())).map_or(Ok(addresses), Err)
}

/// A new socket gives each exchange a random port, and hears only `server`.
fn over_udp(
    server: SocketAddr,
    questions: &[Question],
    replies: &mut [Option<Reply>],
    deadline: Instant,
) -> io::Result<()> {
    // A loopback socket needs no daemon.
    let local = match server.ip() {
        IpAddr::V4(ip) if ip.is_loopback() => Ipv4Addr::LOCALHOST.into(),
        ip if ip.is_loopback() => ip,
        ip => unspecified(ip),
    };
    let socket = UdpSocket::bind_for_replies((local, 0).into())?;
    socket.connect(server)?;
    for question in questions {
        socket.send(&question.to_bytes()?)?;
    }
    let mut datagram = [0; MAX_DATAGRAM];
    while replies.iter().any(Option::is_none) {
        socket.set_read_timeout(Some(time_until(deadline)?))?;
        let (len, sender) = match socket.recv_from(&mut datagram) {
            late if would_block(&late) => continue,
            received => received?,
        };
        // Anyone could send before the socket was connected.
        if (sender.ip(), sender.port()) != (server.ip(), server.port()) {
            continue;
        }
        for (question, reply) in questions.iter().zip(&mut *replies) {
            *reply = reply.take().or_else(|| question.reply_in(&datagram[..len]));
        }
    }
    Ok(())
}

fn over_tcp(server: SocketAddr, question: &Question, deadline: Instant) -> io::Result<Reply> {
    let mut stream = TcpStream::connect_timeout(&server, time_until(deadline)?)?;
    let query = question.to_bytes()?;
    let len = u16::try_from(query.len()).map_err(io::Error::other)?;
    stream.write_all(&[&len.to_be_bytes(), &*query].concat())?;

    let mut len = [0; 2];
    read_by(&stream, &mut len, deadline)?;
    let mut reply = vec![0; u16::from_be_bytes(len).into()];
    read_by(&stream, &mut reply, deadline)?;
    (question.reply_in(&reply)).ok_or_else(|| io::Error::other("its answer makes no sense"))
}

/// `read_exact` would allow the whole timeout for each byte.
fn read_by(mut stream: &TcpStream, mut buffer: &mut [u8], deadline: Instant) -> io::Result<()> {
    while !buffer.is_empty() {
        stream.set_read_timeout(Some(time_until(deadline)?))?;
        match stream.read(buffer) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            late if would_block(&late) => {}
            len => buffer = &mut buffer[len?..],
        }
    }
    Ok(())
}

fn time_until(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.checked_duration_since(Instant::now());
    (left.filter(|left| !left.is_zero())).ok_or_else(|| io::ErrorKind::TimedOut.into())
}
