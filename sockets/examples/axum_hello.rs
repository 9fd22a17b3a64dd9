//! A web server on axum: `axum_hello [ADDRESS]`.

mod support;

use std::net::SocketAddr;
use std::process::ExitCode;

use axum::Router;
use axum::extract::ConnectInfo;
use axum::routing::get;
use axum::serve::ListenerExt;
use usnet_sockets::tokio::TcpListener;

fn main() -> ExitCode {
    support::run("0.0.0.0:8080", |address| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().build()?.block_on(async {
            let listener = TcpListener::bind(address).await?;
            println!("listening on {}", listener.local_addr()?);
            // axum offers `ConnectInfo` for a listener of another crate only after `tap_io`.
            let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
            let app = Router::new().route("/", get(hello));
            axum::serve(
                listener,
                app.into_make_service_with_connect_info::<SocketAddr>(),
            )
            .await
        })
    })
}

async fn hello(ConnectInfo(peer): ConnectInfo<SocketAddr>) -> String {
    format!("Hello, {}\n", peer.ip())
}
