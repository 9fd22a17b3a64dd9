//! The response to a scraper's request. Each connection gets one.

use std::rc::Rc;

use super::Page;

/// The longest request, without its body, which nobody reads.
const MAX_REQUEST_LEN: usize = 8 << 10;
const MAX_HEADERS: usize = 100;

/// A response, in two parts so that all scrapers can share one body.
pub(super) struct Response {
    pub(super) head: Vec<u8>,
    pub(super) body: Rc<[u8]>,
}

/// The response to what has been `received`, or nothing if the request is not yet whole.
pub(super) fn respond(received: &[u8], metrics: impl FnOnce() -> Page) -> Option<Response> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request.parse(&received[..received.len().min(MAX_REQUEST_LEN)]);
    let path = request.path.and_then(|path| path.split('?').next());
    let text = |text: &str| format!("{text}\n").as_bytes().into();
    let (status, body) = match (parsed, request.method, path) {
        (Ok(httparse::Status::Partial), ..) if received.len() < MAX_REQUEST_LEN => return None,
        (Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders), ..) => (
            "431 Request Header Fields Too Large",
            text("A request has at most 8 KiB and 100 headers."),
        ),
        (Err(_), ..) => (
            "400 Bad Request",
            text("This is plain HTTP/1.1, without TLS."),
        ),
        (_, Some("GET" | "HEAD"), Some("/metrics" | "/metrics/")) => match metrics() {
            Ok(page) => ("200 OK", page),
            Err(cause) => ("503 Service Unavailable", text(&cause)),
        },
        (_, Some("GET" | "HEAD"), _) => ("404 Not Found", text("The metrics are at /metrics.")),
        _ => ("405 Method Not Allowed", text("Use GET.")),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\n\
         Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\n\
         Allow: GET, HEAD\r\n\
         Connection: close\r\n\r\n",
        body.len()
    );
    Some(Response {
        head: head.into(),
        body: if request.method == Some("HEAD") {
            Rc::default()
        } else {
            body
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_request_gets_its_status() {
        let long = format!(
            "GET /metrics HTTP/1.1\r\nA: {}\r\n\r\n",
            "a".repeat(MAX_REQUEST_LEN)
        );
        for (request, expected) in [
            (
                "GET /metrics?a=b HTTP/1.1\r\nHost: x\r\n\r\n",
                Some(("200", true)),
            ),
            ("GET /metrics HTTP/1.0\n\n", Some(("200", true))),
            ("HEAD /metrics HTTP/1.1\r\n\r\n", Some(("200", false))),
            ("GET /metrics HTTP/1.1\r\nHost: x\r\n", None),
            ("GET /../etc HTTP/1.1\r\n\r\n", Some(("404", true))),
            ("POST /metrics HTTP/1.1\r\n\r\n", Some(("405", true))),
            ("\x16\x03\x01", Some(("400", true))),
            (&long, Some(("431", true))),
        ] {
            let response = respond(request.as_bytes(), || Ok(b"up 1\n"[..].into()));
            let outcome = (response.as_ref()).map(|it| {
                (
                    str::from_utf8(&it.head[9..12]).unwrap(),
                    !it.body.is_empty(),
                )
            });
            assert_eq!(outcome, expected, "{request:.40}");
        }
    }
}
