//! Finding out, and waiting to be told, which way a socket's packets go.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::io::Errno;
use usnet_channel::control::routing::RouteQuery;

use crate::engine::{Engine, Interest};
use crate::error::{Error, would_block};
use crate::ip::Way;
use crate::runtime::Mode;
use crate::stack::Stack;

/// How long a caller with no patience waits all the same, since the answer usually takes far less.
const MOMENT: Duration = Duration::from_millis(2);
/// How long a daemon that has gone gets to return and answer.
const RESTART_TIME: Duration = Duration::from_secs(5);

/// The cause of a `WouldBlock` that [`Stack::await_routes`] mends.
#[derive(Debug, thiserror::Error)]
#[error("the route is being asked for")]
pub(crate) struct RouteUnknown;

impl Stack {
    /// The address from which a socket that connects by `query` reaches `to`, or none if the kernel
    /// is to carry it. With no `patience` it may fail with [`RouteUnknown`].
    pub(crate) fn connect_source(
        &self,
        mut query: RouteQuery,
        to: SocketAddr,
        may_broadcast: Result<(), Errno>,
        patience: Duration,
    ) -> io::Result<Option<IpAddr>> {
        let mut way = self.find_way(&query, patience)?;
        // Over IPv4, Linux looks once more with the source that it has chosen.
        if let (Way::Link(source @ IpAddr::V4(_)), None) = (way, query.source) {
            query.source = Some(source);
            way = self.find_way(&query, patience)?;
        }
        match way {
            Way::Link(source) => Ok(Some(source)),
            Way::Broadcast(source) => Ok(may_broadcast.map(|()| Some(source))?),
            Way::Local => Ok(None),
            Way::OtherInterface => self.allow_other_destination(to).map(|()| None),
            Way::Refused(errno) => Err(errno.into()),
            Way::Unknown if patience.is_zero() => {
                Err(io::Error::new(io::ErrorKind::WouldBlock, RouteUnknown))
            }
            Way::Unknown => Err(Error::DaemonSilent.into()),
        }
    }

    fn find_way(&self, query: &RouteQuery, patience: Duration) -> io::Result<Way> {
        let (way, is_attached) =
            (self.runtime()).inspect(|engine| (engine.ip.way(query), engine.ip.channel.is_some()));
        if way != Way::Unknown {
            return Ok(way);
        }
        let attached = match is_attached {
            true => Ok(()),
            false => self.runtime().attach(),
        };
        let Err(absence) = attached else {
            return self.await_way(query, patience.max(MOMENT));
        };
        match self.await_way(query, patience.clamp(MOMENT, RESTART_TIME))? {
            Way::Unknown if !patience.is_zero() => Err(absence.into()),
            way => Ok(way),
        }
    }

    /// Waits up to `patience` for the way to be known.
    pub(crate) fn await_way(&self, query: &RouteQuery, patience: Duration) -> io::Result<Way> {
        let look = |engine: &mut Engine| match engine.ip.way(query) {
            Way::Unknown => Err(Errno::AGAIN.into()),
            way => Ok(way),
        };
        match (self.runtime()).run(Mode::Block(Some(patience)), Interest::Anything, look) {
            late if would_block(&late) => Ok(Way::Unknown),
            result => result,
        }
    }

    /// Waits for the daemon's next answers, if any are due.
    #[cfg(feature = "tokio")]
    pub(crate) fn await_routes(&self, patience: Duration) -> io::Result<()> {
        let runtime = self.runtime();
        let awaited = runtime.inspect(|engine| engine.ip.awaited_reply());
        let look = |engine: &mut Engine| match awaited {
            Some(_) if engine.ip.awaited_reply() == awaited => Err(Errno::AGAIN.into()),
            _ => Ok(()),
        };
        match runtime.run(Mode::Block(Some(patience)), Interest::Anything, look) {
            late if would_block(&late) => Err(Error::DaemonSilent.into()),
            result => result,
        }
    }
}
