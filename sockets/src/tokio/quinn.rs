//! Lets quinn run on the UDP socket.

use std::fmt;
use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use ::quinn::udp::{EcnCodepoint, RecvMeta};
use ::quinn::{AsyncUdpSocket, UdpPoller};

use super::UdpSocket;
use crate::error::would_block;
use crate::{Ecn, RecvInfo, Transmit};

/// The most datagrams of one receive. quinn offers no more buffers than this.
const BATCH_LEN: usize = 32;

impl UdpSocket {
    /// The socket for [`Endpoint::new_with_abstract_socket`](::quinn::Endpoint::new_with_abstract_socket).
    /// This turns on [`set_dont_fragment`](Self::set_dont_fragment), as QUIC requires.
    pub fn into_quinn(self) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        self.set_dont_fragment(true)?;
        Ok(Arc::new(QuinnSocket(self)))
    }
}

#[derive(Debug)]
struct QuinnSocket(UdpSocket);

impl AsyncUdpSocket for QuinnSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(RoomPoller {
            socket: self,
            waiting: None,
        })
    }

    /// quinn ends a connection on any error, but a datagram that cannot be sent is only a lost one:
    /// a probe may be too long for the link, and a route may come back.
    fn try_send(&self, theirs: &::quinn::udp::Transmit<'_>) -> io::Result<()> {
        let mut transmit = Transmit::new(theirs.contents, Some(theirs.destination));
        transmit.source = theirs.src_ip;
        transmit.ecn = Some(Ecn::from_traffic_class(
            theirs.ecn.map_or(0, |ecn| ecn as u8),
        ));
        transmit.segment_size = theirs.segment_size;
        let sent = self.0.try_send_msg(&transmit).map(drop);
        if would_block(&sent) {
            return sent;
        }
        if let Err(error) = sent {
            self.0.count_refused();
            log::debug!("cannot send to {}: {error}", theirs.destination);
        }
        Ok(())
    }

    fn poll_recv(
        &self,
        context: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut infos = [RecvInfo::default(); BATCH_LEN];
        let infos = &mut infos[..metas.len().min(BATCH_LEN)];
        let count = ready!(self.0.poll_recv_msgs(context, buffers, infos))?;
        for (meta, info) in metas.iter_mut().zip(&infos[..count]) {
            *meta = RecvMeta {
                addr: info.peer,
                len: info.len,
                stride: info.len,
                ecn: EcnCodepoint::from_bits(info.ecn as u8),
                dst_ip: Some(info.local_ip),
            };
        }
        Poll::Ready(Ok(count))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        Transmit::MAX_SEGMENTS
    }

    fn may_fragment(&self) -> bool {
        false
    }
}

type Writable = Pin<Box<dyn Future<Output = io::Result<()>> + Send + Sync>>;

/// One connection's wait for room. `poll_send_ready` would not do: it wakes only the last caller.
struct RoomPoller {
    socket: Arc<QuinnSocket>,
    waiting: Option<Writable>,
}

impl UdpPoller for RoomPoller {
    fn poll_writable(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { socket, waiting } = self.get_mut();
        let writable = waiting.get_or_insert_with(|| {
            let socket = socket.clone();
            Box::pin(async move { socket.0.writable().await })
        });
        let result = ready!(writable.as_mut().poll(context));
        *waiting = None;
        Poll::Ready(result)
    }
}

impl fmt::Debug for RoomPoller {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.fmt(formatter)
    }
}
