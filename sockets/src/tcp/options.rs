//! The options of a stream that std leaves to `socket2`, which needs a descriptor.

use std::io;

use rustix::io::Errno;
use socket2::SockRef;
use usnet_tcp::Status;

use super::TcpStream;
use super::own::OwnStream;
use super::stream::Carrier::{Kernel, Own};

const ECN_BITS: u8 = 0b11;

impl TcpStream {
    /// Acknowledges data at once, or waits for a reply to carry that. As with Linux's
    /// `TCP_QUICKACK`, the traffic that follows may change this again.
    pub fn set_quickack(&self, quickack: bool) -> io::Result<()> {
        match &*self.0 {
            Own(own) => own.change(|tcp, id| tcp.set_quickack(id, quickack))?,
            Kernel(kernel) => SockRef::from(&kernel.socket).set_tcp_quickack(quickack)?,
        }
        Ok(())
    }

    /// Whether the next data will be acknowledged at once.
    pub fn quickack(&self) -> io::Result<bool> {
        match &*self.0 {
            Own(own) => own.inspect(|tcp, id| tcp.quickack(id)),
            Kernel(kernel) => SockRef::from(&kernel.socket).tcp_quickack(),
        }
    }

    /// Sets the type of service or, over IPv6, the traffic class: the DSCP, shifted left by two.
    /// The two low bits are ECN's, and are not taken.
    pub fn set_traffic_class(&self, class: u8) -> io::Result<()> {
        let class = class & !ECN_BITS;
        match &*self.0 {
            Own(own) => own.change_options(|options| options.tos = class)?,
            Kernel(kernel) if self.is_over_ipv4()? => {
                SockRef::from(&kernel.socket).set_tos_v4(class.into())?;
            }
            Kernel(kernel) => SockRef::from(&kernel.socket).set_tclass_v6(class.into())?,
        }
        Ok(())
    }

    /// The type of service or traffic class, without ECN's bits.
    pub fn traffic_class(&self) -> io::Result<u8> {
        let class = match &*self.0 {
            Own(own) => own.options()?.tos.into(),
            Kernel(kernel) if self.is_over_ipv4()? => SockRef::from(&kernel.socket).tos_v4()?,
            Kernel(kernel) => SockRef::from(&kernel.socket).tclass_v6()?,
        };
        Ok(class.to_le_bytes()[0] & !ECN_BITS)
    }

    /// Fixes how much written data may wait, which is otherwise tuned. As in Linux, the size is
    /// doubled, and then kept within limits.
    pub fn set_send_buffer_size(&self, size: usize) -> io::Result<()> {
        match &*self.0 {
            Own(own) => own.change_options(|options| options.send_buffer = Some(doubled(size)))?,
            Kernel(kernel) => SockRef::from(&kernel.socket).set_send_buffer_size(size)?,
        }
        Ok(())
    }

    /// How much written data may wait at present.
    pub fn send_buffer_size(&self) -> io::Result<usize> {
        match &*self.0 {
            Own(own) => Ok(status(own)?.send_buffer as usize),
            Kernel(kernel) => SockRef::from(&kernel.socket).send_buffer_size(),
        }
    }

    /// Fixes how much unread data may wait, which is otherwise tuned. As in Linux, the size is
    /// doubled, and then kept within limits.
    pub fn set_recv_buffer_size(&self, size: usize) -> io::Result<()> {
        match &*self.0 {
            Own(own) => {
                own.change_options(|options| options.receive_buffer = Some(doubled(size)))?
            }
            Kernel(kernel) => SockRef::from(&kernel.socket).set_recv_buffer_size(size)?,
        }
        Ok(())
    }

    /// How much unread data may wait at present.
    pub fn recv_buffer_size(&self) -> io::Result<usize> {
        match &*self.0 {
            Own(own) => Ok(status(own)?.receive_buffer as usize),
            Kernel(kernel) => SockRef::from(&kernel.socket).recv_buffer_size(),
        }
    }

    fn is_over_ipv4(&self) -> io::Result<bool> {
        Ok(self.local_addr()?.ip().to_canonical().is_ipv4())
    }
}

fn doubled(size: usize) -> u32 {
    size.saturating_mul(2).try_into().unwrap_or(u32::MAX)
}

fn status(own: &OwnStream) -> io::Result<Status> {
    Ok(own
        .inspect(|tcp, id| tcp.status(id))?
        .ok_or(Errno::NOTCONN)?)
}
