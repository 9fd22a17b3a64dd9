//! The daemon, built within this package so that its tests can run it.

fn main() -> std::process::ExitCode {
    usnetd::main()
}
