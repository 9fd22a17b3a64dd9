//! Many TCP connections on smoltcp, with no I/O and no clock.
