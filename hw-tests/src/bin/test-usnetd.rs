//! The daemon, built within this package so that its tests can run it.

fn main() -> std::process::ExitCode {
    usnet_hw_tests::rigged::daemon().unwrap_or_else(usnetd::main)
}
