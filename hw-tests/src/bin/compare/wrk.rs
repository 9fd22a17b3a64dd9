//! An axum server under load from `wrk`.

use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;
use axum::serve::Listener;
use usnet_hw_tests::ready;

use crate::blocking::{Linux, Usnet};
use crate::meter::{Effort, Sample};
use crate::method::Program;
use crate::site::{Job, Site};
use crate::web::{BODY, load, number_after};

pub(crate) const WRK: Program = Program {
    name: "wrk",
    package: "wrk",
};

/// A stack's listener for Tokio.
pub(crate) trait Tokio {
    fn listen(address: SocketAddr) -> impl Listener<Addr = SocketAddr>;
}

impl Tokio for Linux {
    fn listen(address: SocketAddr) -> impl Listener<Addr = SocketAddr> {
        let listener = Self::listener(address);
        listener.set_nonblocking(true).unwrap();
        tokio::net::TcpListener::from_std(listener).unwrap()
    }
}

impl Tokio for Usnet {
    fn listen(address: SocketAddr) -> impl Listener<Addr = SocketAddr> {
        usnet_sockets::tokio::TcpListener::from_std(Self::listener(address)).unwrap()
    }
}

/// `wrk` against axum on one thread.
pub(crate) fn rate<T: Tokio>(site: &Site, effort: Effort) -> Sample {
    let _server = site.serve(effort, serve::<T>);
    run(site, effort)
}

/// 100 connections from one thread of `wrk`, to a server that is running.
pub(crate) fn run(site: &Site, effort: Effort) -> Sample {
    let read = |report: &str| {
        assert!(!report.contains("Socket errors"), "{report}");
        let summary = report.lines().find(|line| line.contains(" requests in "));
        let count = number_after(summary.unwrap_or(report), "");
        (count, count / number_after(report, "Requests/sec:"))
    };
    let tool = |seconds| format!("wrk -t 1 -c 100 -d {seconds} --timeout 30");
    load(site, effort, tool, read)
}

pub(crate) fn on_one_thread(work: impl Future<Output = ()>) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build().unwrap().block_on(work);
}

pub(crate) fn serve<T: Tokio>(job: Job) {
    on_one_thread(async {
        let listener = T::listen(job.address);
        ready();
        let app = Router::new().route("/", get(async || BODY));
        axum::serve(listener, app.into_make_service())
            .await
            .unwrap();
    });
}
