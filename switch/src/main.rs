//! The `usnetd` program.

fn main() -> std::process::ExitCode {
    usnetd::main()
}
