//! The whole system against the real Linux stack, in one binary because linking is slow.

mod card;
mod firewall;
mod host;
mod switch;
mod test_network;
