//! The methods that the mio and Tokio sockets share with the blocking socket in their `inner` field.

/// Defines methods that call the method of the same name on `$type`.
macro_rules! forward {
    ($type:ident: $(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        #[doc = concat!(
            "See [`", stringify!($name), "`](crate::userspace::",
            stringify!($type), "::", stringify!($name), ").",
        )]
        pub fn $name(&self $(, $argument: $kind)*) -> std::io::Result<$result> {
            self.inner.$name($($argument),*)
        }
    )*};
}

macro_rules! listener_options {
    () => {
        crate::forward::forward! { TcpListener:
            fn local_addr() -> std::net::SocketAddr;
            fn set_ttl(ttl: u32) -> ();
            fn ttl() -> u32;
            fn set_backlog(backlog: u32) -> ();
            fn backlog() -> u32;
            fn take_error() -> Option<std::io::Error>;
        }
    };
}

macro_rules! stream_options {
    () => {
        crate::forward::forward! { TcpStream:
            fn local_addr() -> std::net::SocketAddr;
            fn peer_addr() -> std::net::SocketAddr;
            fn set_nodelay(nodelay: bool) -> ();
            fn nodelay() -> bool;
            fn set_ttl(ttl: u32) -> ();
            fn ttl() -> u32;
            fn set_quickack(quickack: bool) -> ();
            fn quickack() -> bool;
            fn set_traffic_class(class: u8) -> ();
            fn traffic_class() -> u8;
            fn set_send_buffer_size(size: usize) -> ();
            fn send_buffer_size() -> usize;
            fn set_recv_buffer_size(size: usize) -> ();
            fn recv_buffer_size() -> usize;
            fn set_keepalive(keepalive: Option<crate::Keepalive>) -> ();
            fn keepalive() -> Option<crate::Keepalive>;
            fn set_linger(linger: Option<std::time::Duration>) -> ();
            fn linger() -> Option<std::time::Duration>;
            fn take_error() -> Option<std::io::Error>;
        }
    };
}

macro_rules! udp_options {
    () => {
        crate::forward::forward! { UdpSocket:
            fn local_addr() -> std::net::SocketAddr;
            fn peer_addr() -> std::net::SocketAddr;
            fn set_broadcast(on: bool) -> ();
            fn broadcast() -> bool;
            fn set_ttl(ttl: u32) -> ();
            fn ttl() -> u32;
            fn set_tos_v4(tos: u32) -> ();
            fn tos_v4() -> u32;
            fn set_tclass_v6(class: u32) -> ();
            fn tclass_v6() -> u32;
            fn set_dont_fragment(on: bool) -> ();
            fn dont_fragment() -> bool;
            fn only_v6() -> bool;
            fn set_multicast_loop_v4(on: bool) -> ();
            fn multicast_loop_v4() -> bool;
            fn set_multicast_loop_v6(on: bool) -> ();
            fn multicast_loop_v6() -> bool;
            fn set_multicast_ttl_v4(ttl: u32) -> ();
            fn multicast_ttl_v4() -> u32;
            fn join_multicast_v6(group: &std::net::Ipv6Addr, interface: u32) -> ();
            fn leave_multicast_v6(group: &std::net::Ipv6Addr, interface: u32) -> ();
            fn take_error() -> Option<std::io::Error>;
        }
    };
}

/// Shows each of the types as its `inner` field.
macro_rules! debug_as_inner {
    ($($type:ty),*) => {$(
        impl std::fmt::Debug for $type {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.inner.fmt(formatter)
            }
        }
    )*};
}

pub(crate) use {debug_as_inner, forward, listener_options, stream_options, udp_options};
