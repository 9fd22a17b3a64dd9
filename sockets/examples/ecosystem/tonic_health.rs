//! gRPC's health service on tonic: `tonic_health serve ADDRESS`, or `tonic_health check URL`.
//!
//! It needs the library's features `tonic` and `hyper`. The service is `tonic-health`'s, and one
//! generated from a `.proto` file takes its place unchanged.

mod support;

use std::process::ExitCode;

use futures_util::stream::poll_fn;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use usnet_sockets::tokio::{HttpConnector, TcpListener};

use support::Outcome;

fn main() -> ExitCode {
    support::run(async |arguments| match arguments {
        ["serve", address] => serve(address).await,
        ["check", url] => check(url).await,
        _ => Err("usage: tonic_health serve ADDRESS, or tonic_health check URL".into()),
    })
}

async fn serve(address: &str) -> Outcome {
    let listener = TcpListener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    let streams = poll_fn(|context| {
        let accepted = listener.poll_accept(context);
        accepted.map(|accepted| Some(accepted.map(|(stream, _)| stream)))
    });
    let (_reporter, health) = tonic_health::server::health_reporter();
    let service = InterceptedService::new(health, announce);
    Ok(Server::builder()
        .serve_with_incoming(service, streams)
        .await?)
}

fn announce(request: Request<()>) -> Result<Request<()>, Status> {
    if let Some(peer) = request.remote_addr() {
        println!("a request from {}", peer.ip());
    }
    Ok(request)
}

async fn check(url: &str) -> Outcome {
    let endpoint = Endpoint::from_shared(url.to_owned())?;
    let channel = endpoint
        .connect_with_connector(HttpConnector::new())
        .await?;
    let response = HealthClient::new(channel)
        .check(HealthCheckRequest::default())
        .await?;
    println!("{}", response.into_inner().status().as_str_name());
    Ok(())
}
