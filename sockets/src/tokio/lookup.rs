//! Addresses and names, resolved without blocking the runtime.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};

use crate::address::{self, invalid};

/// [`tokio::net::ToSocketAddrs`], for the same types, except that no name or answer reaches C code.
pub trait ToSocketAddrs: sealed::ToTarget {}

impl<T: sealed::ToTarget + ?Sized> ToSocketAddrs for T {}

mod sealed {
    pub enum Target {
        Addresses(Vec<std::net::SocketAddr>),
        /// `HOST:PORT`, or text that is refused.
        Name(String),
    }

    pub trait ToTarget {
        fn to_target(&self) -> Target;
    }
}

use sealed::{Target, ToTarget};

macro_rules! targets {
    ($($($type:ty),+ => |$value:ident| $target:expr;)*) => {$($(
        impl ToTarget for $type {
            fn to_target(&self) -> Target {
                let $value = self;
                $target
            }
        }
    )+)*};
}

targets! {
    SocketAddr => |address| Target::Addresses(vec![*address]);
    SocketAddrV4, SocketAddrV6, (IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16) =>
        |address| SocketAddr::from(*address).to_target();
    [SocketAddr] => |addresses| Target::Addresses(addresses.to_vec());
    str, String => |text| match text.parse::<SocketAddr>() {
        Ok(literal) => literal.to_target(),
        Err(_) => Target::Name(text.to_string()),
    };
    (&str, u16), (String, u16) => |pair| match pair.0.parse::<IpAddr>() {
        Ok(literal) => (literal, pair.1).to_target(),
        Err(_) => Target::Name(format!("{}:{}", pair.0, pair.1)),
    };
}

impl<T: ToTarget + ?Sized> ToTarget for &T {
    fn to_target(&self) -> Target {
        (**self).to_target()
    }
}

/// The addresses that `host` stands for. A name is resolved on one of Tokio's blocking threads.
pub async fn lookup_host<T: ToSocketAddrs>(
    host: T,
) -> io::Result<impl Iterator<Item = SocketAddr>> {
    let target = host.to_target();
    match target {
        Target::Addresses(addresses) => Ok(addresses.into_iter()),
        Target::Name(name) => {
            let resolve = move || address::ToSocketAddrs::to_socket_addrs(&name);
            ::tokio::task::spawn_blocking(resolve).await?
        }
    }
}

/// Tries each address in turn, and returns the first success or the last failure.
pub(super) async fn first_success<T, F: Future<Output = io::Result<T>>>(
    addresses: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> F,
) -> io::Result<T> {
    let mut failure = None;
    for address in lookup_host(addresses).await? {
        match attempt(address).await {
            Ok(value) => return Ok(value),
            Err(error) => failure = Some(error),
        }
    }
    Err(failure.unwrap_or_else(|| invalid("could not resolve to any address")))
}
