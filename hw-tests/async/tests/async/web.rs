//! axum, hyper and rustls on the Tokio sockets.

use std::collections::HashSet;
use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::server::conn::http1;
use hyper::{Request, Response, body::Incoming, service::service_fn};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use usnet_hw_tests::*;
use usnet_sockets::tokio::{HttpConnector, TcpListener};

use crate::tokio_sockets::on_both_runtimes;
use crate::{SERVER, get, on_network};

#[test]
fn the_axum_example_greets_its_client_and_then_sleeps() {
    on_network(|network| {
        let example = network.server.start(&mut command("example-axum_hello"));
        example.wait_for_log("listening");
        for _ in 0..50 {
            assert_eq!(
                get(network.client.connect(SERVER)),
                format!("Hello, {CLIENT_V4}\n")
            );
        }
        assert_eq!(
            get(network.server.connect(([127, 0, 0, 1], 8080))),
            "Hello, 127.0.0.1\n"
        );
        eventually("the example to use no processor time", || {
            let before = example.cpu_time();
            thread::sleep(Duration::from_millis(100));
            example.cpu_time() == before
        });
    });
}

#[test]
fn the_examples_run_without_a_daemon_if_the_kernel_may_stand_in() {
    isolated(|| {
        let host = Host::here().with_env("USNET_FALLBACK", "kernel");
        let _servers =
            ["example-axum_hello", "example-mio_echo"].map(|name| host.start(&mut command(name)));
        assert_eq!(
            get(host.connect(([127, 0, 0, 1], 8080))),
            "Hello, 127.0.0.1\n"
        );
        check_echo(&host.connect(([127, 0, 0, 1], 7007)), 1, 100_000);
    });
}

#[test]
fn each_shard_serves_from_a_runtime_of_its_own() {
    on_network(|network| {
        let shards = usnet_sockets::Stack::builder().build_shards(4).unwrap();
        for (index, stack) in shards.into_iter().enumerate() {
            let listener = stack.tcp_listen(SERVER).unwrap();
            let app = axum::Router::new().fallback(move || ready(index.to_string()));
            thread::spawn(move || {
                let mut runtime = tokio::runtime::Builder::new_current_thread();
                let serve = async { axum::serve(TcpListener::from_std(listener)?, app).await };
                runtime.enable_all().build()?.block_on(serve)
            });
        }
        let mut heard = HashSet::new();
        eventually("an answer from every shard", || {
            heard.insert(get(network.client.connect(SERVER)));
            heard.len() == 4
        });
    });
}

/// Answers each request with its own body.
async fn mirror(stream: impl AsyncRead + AsyncWrite + Unpin) {
    let service = service_fn(async |request: Request<Incoming>| {
        Ok::<_, Infallible>(Response::new(request.into_body()))
    });
    let _ = http1::Builder::new()
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

#[test]
fn hypers_client_posts_to_linux() {
    on_both_runtimes(async |network| {
        let listener = network
            .client
            .run(|| std::net::TcpListener::bind((CLIENT_V6, 0)).unwrap());
        let address = listener.local_addr().unwrap();
        listener.set_nonblocking(true).unwrap();
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(mirror(stream));
            }
        });

        let client = Client::builder(TokioExecutor::new()).build(HttpConnector::new());
        for len in [1, 1000, 1_000_000] {
            let request = Request::post(format!("http://{address}/")).body("x".repeat(len));
            let response = client.request(request.unwrap()).await.unwrap();
            assert!(response.collect().await.unwrap().to_bytes() == "x".repeat(len));
        }
        let secret = client
            .get(format!("https://{address}/").parse().unwrap())
            .await;
        assert!(
            format!("{secret:?}").contains("needs a TLS connector"),
            "{secret:?}"
        );
    });
}

#[test]
fn the_client_example_fetches_a_page() {
    on_network(|network| {
        let server = network.server.with_env("USNET_ADDRESS", "192.0.2.11/24");
        let server = server.start(&mut command("example-axum_hello"));
        server.wait_for_log("listening");
        let output = network
            .server
            .output(&mut command("example-hyper_get http://192.0.2.11:8080/"));
        assert_eq!(
            output.stdout,
            format!("Hello, {SERVER_V4}\n").as_bytes(),
            "{output:?}"
        );
    });
}

/// Makes `/run/certificate.pem`, for `server.test`, and `/run/key.pem`.
pub(crate) fn make_certificate() {
    let make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 \
        -subj /CN=server.test -addext subjectAltName=DNS:server.test \
        -addext basicConstraints=CA:FALSE -keyout /run/key.pem -out /run/certificate.pem";
    let output = command(make).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Both ends of TLS, with a new certificate for `server.test`.
fn tls() -> (TlsAcceptor, TlsConnector) {
    make_certificate();
    let certificate = CertificateDer::from_pem_file("/run/certificate.pem").unwrap();
    let key = PrivateKeyDer::from_pem_file("/run/key.pem").unwrap();

    let provider = Arc::new(rustls_graviola::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();
    let client = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let server = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let server = server.with_single_cert(vec![certificate], key).unwrap();
    (Arc::new(server).into(), Arc::new(client).into())
}

#[test]
#[ignore = "needs openssl"]
fn hyper_serves_over_rustls() {
    on_both_runtimes(async |network| {
        let (acceptor, connector) = tls();
        let listener = TcpListener::bind((SERVER_V4, 0)).await.unwrap();
        let stream = network.client.connect(listener.local_addr().unwrap());
        tokio::spawn(async move {
            let (stream, _) = listener.accept().await.unwrap();
            mirror(acceptor.accept(stream).await.unwrap()).await;
        });

        stream.set_nonblocking(true).unwrap();
        let stream = tokio::net::TcpStream::from_std(stream).unwrap();
        let stream = connector
            .connect("server.test".try_into().unwrap(), stream)
            .await;
        let (mut reader, mut writer) = tokio::io::split(stream.unwrap());
        let mut request = b"POST / HTTP/1.0\r\nContent-Length: 200000\r\n\r\n".to_vec();
        send_pattern(&mut request, 1, 200_000);
        let mut response = Vec::new();
        let send = async { writer.write_all(&request).await.and(writer.flush().await) };
        tokio::try_join!(send, reader.read_to_end(&mut response)).unwrap();
        assert!(response.starts_with(b"HTTP/1.0 200 OK"));
        expect_pattern(&response[response.len() - 200_000..], 1, 200_000);
    });
}
