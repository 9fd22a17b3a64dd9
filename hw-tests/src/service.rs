//! A function of this program, run as a process of its own.
//!
//! The program is started again and told where the function is, as a distance from a known one,
//! which stays the same wherever the program is loaded. Its standard input is a socket, over which
//! both sides exchange lines of JSON.
#![allow(unsafe_code)]

use std::io::{self, BufRead, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{self, Command};
use std::{env, mem, panic};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::isolation;

const ENTRY: &str = "USNET_TEST_SERVICE";

/// Tells the test that this service is ready, which lets [`Host::spawn`](crate::Host::spawn) return.
pub fn ready() {
    tell(&());
}

/// Sends a value from a service to the test's [`Process::hear`](crate::Process::hear).
pub fn tell(message: &impl Serialize) {
    let socket = io::stdin().as_fd().try_clone_to_owned().unwrap();
    write_message(UnixStream::from(socket), message).expect("cannot reach the test");
}

/// Waits in a service for a value from the test's [`Process::tell`](crate::Process::tell).
pub fn hear<T: DeserializeOwned>() -> T {
    read_message(io::stdin().lock()).expect("cannot hear the test")
}

pub(crate) fn write_message(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

pub(crate) fn read_message<T: DeserializeOwned>(from: impl BufRead) -> io::Result<T> {
    let line = from.lines().next().ok_or(io::ErrorKind::UnexpectedEof)??;
    Ok(serde_json::from_str(&line)?)
}

/// The command that calls `service` with the first message that it hears.
pub(crate) fn command<A: DeserializeOwned>(service: fn(A)) -> Command {
    calling(call_with_argument::<A>, service as *const ())
}

/// The command that calls `service`.
pub(crate) fn plain_command(service: fn()) -> Command {
    calling(call, service as *const ())
}

/// Knows the type of a service, and calls the one at the given address.
type Caller = unsafe fn(*const ());

fn calling(caller: Caller, service: *const ()) -> Command {
    let distances =
        [caller as *const (), service].map(|to| to.addr().wrapping_sub(origin().addr()));
    let mut command = isolation::same_command();
    command.env(ENTRY, serde_json::to_string(&distances).unwrap());
    command
}

fn origin() -> *const () {
    // Read from a static because a function, unlike a static, may have several addresses.
    static ORIGIN: fn() = ready;
    ORIGIN as *const ()
}

/// # Safety
/// `service` is the address of a `fn()`.
unsafe fn call(service: *const ()) {
    // SAFETY: the caller's promise.
    let service = unsafe { mem::transmute::<*const (), fn()>(service) };
    service();
}

/// # Safety
/// `service` is the address of a `fn(A)`.
unsafe fn call_with_argument<A: DeserializeOwned>(service: *const ()) {
    // SAFETY: the caller's promise.
    let service = unsafe { mem::transmute::<*const (), fn(A)>(service) };
    service(hear());
}

/// If this process was started as a service, runs the service and exits.
pub(crate) fn run_if_asked() {
    let Ok(distances) = env::var(ENTRY) else {
        return;
    };
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::exit(101);
    }));
    let distances: [usize; 2] = serde_json::from_str(&distances).unwrap();
    let [caller, service] = distances.map(|distance| origin().wrapping_byte_add(distance));
    // SAFETY: `calling` measured both distances in this same program, to a `Caller` and to a
    // function of the type which that caller expects.
    unsafe { mem::transmute::<*const (), Caller>(caller)(service) };
    process::exit(0);
}
