//! Turns what callers pass as an address into socket addresses, without the C library's resolver.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};
use std::{io, iter, option, slice, vec};

use crate::resolve::{resolve, short_ipv4, zone_index};

/// [`std::net::ToSocketAddrs`], for the same types, except that no name or answer reaches C code.
pub trait ToSocketAddrs {
    /// The addresses that a value stands for.
    type Iter: Iterator<Item = SocketAddr>;

    /// Converts the value. This may block while a name is resolved.
    fn to_socket_addrs(&self) -> io::Result<Self::Iter>;
}

macro_rules! one_address {
    ($($type:ty),*) => {$(
        impl ToSocketAddrs for $type {
            type Iter = option::IntoIter<SocketAddr>;

            fn to_socket_addrs(&self) -> io::Result<Self::Iter> {
                Ok(Some(SocketAddr::from(*self)).into_iter())
            }
        }
    )*};
}

one_address!(SocketAddr, SocketAddrV4, SocketAddrV6);
one_address!((IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16));

impl ToSocketAddrs for (&str, u16) {
    type Iter = vec::IntoIter<SocketAddr>;

    fn to_socket_addrs(&self) -> io::Result<Self::Iter> {
        let (host, port) = *self;
        if let Some((ip, zone)) = host.split_once('%')
            && let Ok(ip) = ip.parse::<Ipv6Addr>()
            && let Some(index) = zone_index(zone)
        {
            return Ok(vec![SocketAddr::V6(SocketAddrV6::new(ip, port, 0, index))].into_iter());
        }
        let literal = host.parse::<IpAddr>().ok();
        let hosts = match literal.or_else(|| short_ipv4(host).map(IpAddr::V4)) {
            Some(literal) => vec![literal],
            None => resolve(host)?,
        };
        let addresses: Vec<_> = hosts.into_iter().map(|ip| (ip, port).into()).collect();
        Ok(addresses.into_iter())
    }
}

impl ToSocketAddrs for (String, u16) {
    type Iter = vec::IntoIter<SocketAddr>;

    fn to_socket_addrs(&self) -> io::Result<Self::Iter> {
        (self.0.as_str(), self.1).to_socket_addrs()
    }
}

impl ToSocketAddrs for str {
    type Iter = vec::IntoIter<SocketAddr>;

    fn to_socket_addrs(&self) -> io::Result<Self::Iter> {
        if let Ok(literal) = self.parse() {
            return Ok(vec![literal].into_iter());
        }
        let (host, port) = (self.rsplit_once(':'))
            .ok_or_else(|| invalid("invalid socket address: write it as HOST:PORT"))?;
        let port = (port.parse()).map_err(|_| invalid("invalid port value: use 0 to 65535"))?;
        (host, port).to_socket_addrs()
    }
}

impl ToSocketAddrs for String {
    type Iter = vec::IntoIter<SocketAddr>;

    fn to_socket_addrs(&self) -> io::Result<Self::Iter> {
        self.as_str().to_socket_addrs()
    }
}

impl<'a> ToSocketAddrs for &'a [SocketAddr] {
    type Iter = iter::Cloned<slice::Iter<'a, SocketAddr>>;

    fn to_socket_addrs(&self) -> io::Result<Self::Iter> {
        Ok(self.iter().cloned())
    }
}

impl<T: ToSocketAddrs + ?Sized> ToSocketAddrs for &T {
    type Iter = T::Iter;

    fn to_socket_addrs(&self) -> io::Result<Self::Iter> {
        (**self).to_socket_addrs()
    }
}

/// Tries each address in turn, and returns the first success or the last failure.
pub(crate) fn first_success<T>(
    addresses: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let mut failure = None;
    for address in addresses.to_socket_addrs()? {
        match attempt(address) {
            Ok(value) => return Ok(value),
            Err(error) => failure = Some(error),
        }
    }
    Err(failure.unwrap_or_else(|| invalid("could not resolve to any addresses")))
}

pub(crate) fn invalid(message: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_that_do_not_fit_are_no_address() {
        for text in [
            "",
            "1.",
            "+1",
            "08",
            "256.1",
            "1.2.3.256",
            "1.2.3.4.0",
            "4294967296",
        ] {
            assert_eq!(short_ipv4(text), None, "{text}");
        }
    }

    #[test]
    fn text_converts_as_in_std() {
        let texts = [
            "192.0.2.1:80",
            "[2001:db8::1]:80",
            "[fe80::1%2]:80",
            "fe80::1%lo:80",
            "fe80::1%2:80",
            "0:8080",
            "127.1:80",
            "127.1.258:80",
            "0x7f.010.0.1:80",
            "2130706433:80",
            "192.0.2.1",
            "192.0.2.1:65536",
            "192.0.2.1:",
            "",
        ];
        for text in texts {
            let ours = ToSocketAddrs::to_socket_addrs(text).map(Vec::from_iter);
            let theirs = std::net::ToSocketAddrs::to_socket_addrs(text).map(Vec::from_iter);
            let kind = |error: io::Error| error.kind();
            assert_eq!(ours.map_err(kind), theirs.map_err(kind), "{text}");
        }
    }
}
