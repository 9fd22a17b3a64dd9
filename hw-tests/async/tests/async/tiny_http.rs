//! A published web server, ported by changing its imports.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use usnet_hw_tests::*;

use crate::{SERVER, get, on_network};

/// Each file that imports a socket type, with that import before and after.
const PORT: [(&str, &str, &str); 2] = [
    (
        "src/lib.rs",
        "use std::net::{Shutdown, TcpStream, ToSocketAddrs};",
        "use usnet_sockets::{Shutdown, TcpStream, ToSocketAddrs};",
    ),
    (
        "src/connection.rs",
        "use std::{\n    net::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},",
        "use usnet_sockets::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};\nuse std::{",
    ),
];

#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Where Cargo has built this test's dependencies, tiny_http and its own among them.
fn built() -> PathBuf {
    Path::new(env!("CARGO_BIN_EXE_async-usnetd")).with_file_name("deps")
}

/// The latest file of Cargo's that is named `STEM-HASH.EXTENSION`.
fn latest(stem: &str, extension: &str) -> PathBuf {
    let files = fs::read_dir(built())
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let matching = files.filter(|path| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with(&format!("{stem}-")) && name.ends_with(extension)
    });
    matching
        .max_by_key(|path| path.metadata().unwrap().modified().unwrap())
        .expect(stem)
}

/// The crate as published, which rustc's list of the files that it read leads to.
fn published() -> PathBuf {
    let list = fs::read_to_string(latest("tiny_http", ".d")).unwrap();
    let root = list
        .lines()
        .find_map(|line| line.strip_suffix("/src/lib.rs:"));
    root.unwrap().replace("\\ ", " ").into()
}

/// Builds the crate's own `hello-world` example, which listens on port 9975.
fn build_ported_example() {
    run(Command::new("cp")
        .arg("-r")
        .arg(published())
        .arg("/run/tiny_http"));
    env::set_current_dir("/run/tiny_http").unwrap();
    for (file, before, after) in PORT {
        let text = fs::read_to_string(file).unwrap().replace('\r', "");
        assert!(text.contains(before), "{file} has changed");
        fs::write(file, text.replace(before, after)).unwrap();
    }
    let rustc = |arguments: &str| {
        let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
        rustc.args(
            "--edition 2018 --cap-lints allow"
                .split(' ')
                .chain(arguments.split(' ')),
        );
        rustc.arg(format!("-Ldependency={}", built().display()));
        rustc
    };
    let mut library = rustc("--crate-type lib --crate-name tiny_http src/lib.rs");
    for name in [
        "ascii",
        "chunked_transfer",
        "httpdate",
        "log",
        "usnet_sockets",
    ] {
        let path = latest(&format!("lib{name}"), ".rlib");
        library.arg(format!("--extern={name}={}", path.display()));
    }
    run(&mut library);
    run(&mut rustc(
        "--extern tiny_http=libtiny_http.rlib examples/hello-world.rs -o /run/bin/hello",
    ));
}

#[test]
#[ignore = "needs ab"]
fn tiny_http_serves_ab() {
    on_network(|network| {
        build_ported_example();
        let server = network.server.start(&mut command("hello"));
        server.wait_for_log("listening");
        assert_eq!(
            get(network.client.connect((SERVER.ip(), 9975))),
            "hello world"
        );
        let line = format!("ab -q -c 32 -n 1000 http://{SERVER_V4}:9975/");
        let report = network.client.run(|| run(&mut command(&line)));
        let report = Vec::from_iter(report.split_whitespace()).join(" ");
        assert!(
            report.contains("Complete requests: 1000 Failed requests: 0 "),
            "{report}"
        );
    });
}
