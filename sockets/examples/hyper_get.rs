//! Prints a page that hyper's client has fetched: `hyper_get URL`.

use std::error::Error;
use std::future::poll_fn;
use std::io::{self, Write};
use std::pin::Pin;
use std::process::ExitCode;

use hyper::body::Body;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use usnet_sockets::tokio::HttpConnector;

fn main() -> ExitCode {
    let Some(url) = std::env::args().nth(1) else {
        eprintln!("usage: hyper_get URL");
        return ExitCode::FAILURE;
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let Err(error) = runtime.map_or_else(|error| Err(error.into()), |it| it.block_on(get(&url)))
    else {
        return ExitCode::SUCCESS;
    };
    eprintln!("cannot get {url}: {}", error.source().unwrap_or(&*error));
    ExitCode::FAILURE
}

async fn get(url: &str) -> Result<(), Box<dyn Error>> {
    let client = Client::builder(TokioExecutor::new()).build::<_, String>(HttpConnector::new());
    let mut body = client.get(url.parse()?).await?.into_body();
    while let Some(frame) = poll_fn(|context| Pin::new(&mut body).poll_frame(context)).await {
        io::stdout().write_all(&frame?.into_data().unwrap_or_default())?;
    }
    Ok(())
}
