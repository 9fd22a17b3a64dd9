//! The whole system against the real Linux stack, in one binary because linking is slow.

mod card;
mod crashes;
mod failures;
mod firewall;
mod fixed_form;
mod host;
mod links;
mod proxied;
mod restarts;
mod sharing;
mod shield;
mod soak;
mod switch;
mod test_network;
