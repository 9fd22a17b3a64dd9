//! A private network of Linux hosts, for testing the whole system against the real kernel.
//!
//! A test first moves into namespaces of its own with [`isolated`], so tests run in parallel, need
//! no privilege and leave nothing behind. There it starts a [`Network`]: a server whose card
//! belongs to `usnetd`, and a client at the other end of the cable.
//!
//! ```text
//!  client ── cable ── usnetd ─┬─ services
//!                             └─ usnet0 ── the server's kernel
//! ```
//!
//! The test's own threads are on the server. Closures, programs and services run on any [`Host`].
//! Helpers panic instead of returning errors, and every process's output is shown on failure.

mod host;
mod isolation;
mod mapping;
mod network;
pub mod packet;
mod path;
mod pattern;
mod process;
mod programs;
pub mod rigged;
mod service;
pub mod services;
mod wait;
mod wire;

pub use host::{Counters, Host};
pub use isolation::{isolated, isolated_for, isolated_main, isolated_main_with};
pub use mapping::Mapping;
pub use network::{
    CABLE, CLIENT_MAC, CLIENT_V4, CLIENT_V6, CONTROL_SOCKET, KERNEL_INTERFACE, Network,
    NetworkBuilder, SERVER_V4, SERVER_V6,
};
pub use path::{FAR_V4, FAR_V6, Faults, Path, Tally};
pub use pattern::{Pattern, check_echo, expect_pattern, send_pattern};
pub use process::{Process, command, cpu_time_of_others, signal};
pub use programs::is_installed;
pub use rustix::process::Signal;
pub use service::{hear, ready, tell};
pub use wait::{PATIENCE, eventually, eventually_some};
pub use wire::Wire;
