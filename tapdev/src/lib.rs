//! TAP and macvtap devices, addresses, routes and link events.
