//! A tiny web server with a thread per connection: `http_hello [ADDRESS]`.

mod support;

use std::io::{self, BufRead, BufReader, Write};
use std::process::ExitCode;
use std::thread;

use usnet_sockets::{TcpListener, TcpStream};

const BODY: &str = "Hello from usnet\n";
const MAX_HEAD_LEN: u64 = 16 << 10;

fn main() -> ExitCode {
    support::run("0.0.0.0:8080", |address| {
        let listener = TcpListener::bind(address)?;
        println!("listening on {}", listener.local_addr()?);
        for stream in listener.incoming() {
            let stream = stream?;
            thread::spawn(move || serve(&stream));
        }
        Ok(())
    })
}

fn serve(mut stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut reader = BufReader::new(stream);
    while let Some(head) = read_head(&mut reader)? {
        // A request's body is not read, so nothing can follow one.
        let keep_alive = (head.contains("http/1.1") || head.contains("keep-alive"))
            && !head.contains("connection: close")
            && (head.starts_with("get ") || head.starts_with("head "));
        let response = format!(
            "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: {}\r\nConnection: {}\r\n\r\n{}",
            BODY.len(),
            if keep_alive { "keep-alive" } else { "close" },
            if head.starts_with("head ") { "" } else { BODY },
        );
        stream.write_all(response.as_bytes())?;
        if !keep_alive {
            break;
        }
    }
    Ok(())
}

/// The next request's lines, in lower case, unless the client has closed or sends too much.
fn read_head(reader: impl BufRead) -> io::Result<Option<String>> {
    let (mut reader, mut head) = (reader.take(MAX_HEAD_LEN), String::new());
    while reader.read_line(&mut head)? > 0 {
        if head.ends_with("\n\r\n") || head.ends_with("\n\n") {
            return Ok(Some(head.to_ascii_lowercase()));
        }
    }
    Ok(None)
}
