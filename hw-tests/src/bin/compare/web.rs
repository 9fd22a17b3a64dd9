//! Web servers under load from Linux's usual tools.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::time::Duration;
use std::{fs, thread};

use usnet_hw_tests::{command, cpu_time_of_others, ready};

use crate::blocking::Sockets;
use crate::meter::{Effort, Sample, Unit, Work};
use crate::method::Program;
use crate::site::{Job, Site};

pub(crate) const AB: Program = Program {
    name: "ab",
    package: "apache2-utils",
};

pub(crate) const BODY: &str = "Hello, world\n";

/// `ab`, with a connection for each request, against a server with a thread for each connection.
pub(crate) fn ab<S: Sockets>(site: &Site, effort: Effort) -> Sample {
    let read = |report: &str| {
        assert_eq!(number_after(report, "Failed requests:"), 0.0, "{report}");
        assert_eq!(number_after(report, "Document Length:"), BODY.len() as f64);
        let seconds = number_after(report, "Time taken for tests:");
        (number_after(report, "Complete requests:"), seconds)
    };
    let tool = |seconds| format!("ab -q -c 32 -t {seconds} -n 5000000");
    let _server = site.serve(effort, serve_with_threads::<S>);
    load(site, effort, tool, read)
}

fn serve_with_threads<S: Sockets>(job: Job) {
    let incoming = S::listen(job.address);
    ready();
    for mut stream in incoming {
        thread::spawn(move || {
            let request = BufReader::new(&mut stream).lines().map_while(Result::ok);
            request.take_while(|line| !line.is_empty()).for_each(drop);
            let response = format!(
                "HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n{BODY}",
                BODY.len()
            );
            stream.write_all(response.as_bytes())
        });
    }
}

/// Runs the command that `tool` gives for a number of seconds, against a server that is running.
/// From its report, `read` takes the number of requests and the seconds that they took.
pub(crate) fn load(
    site: &Site,
    effort: Effort,
    tool: impl Fn(u64) -> String,
    read: impl Fn(&str) -> (f64, f64),
) -> Sample {
    let job = site.job(0, effort);
    let cpu_time = || cpu_time_of_others() + cpu_time_of_ended_children();

    check_response(site.connector.connect(job.address));
    let before = cpu_time();
    let line = format!(
        "{} http://{}/",
        tool(effort.duration.as_secs().max(1)),
        job.address
    );
    let output = site.connector.output(&mut command(&line));
    let cpu = cpu_time() - before;
    check_response(site.connector.connect(job.address));

    let [report, errors] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(
        output.status.success() && !report.contains("Non-2xx"),
        "{line}: {report}{errors}"
    );
    let (count, seconds) = read(&report);
    Work {
        count,
        elapsed: Duration::from_secs_f64(seconds),
        cpu,
        own_cpu: Duration::ZERO,
    }
    .rate(Unit::REQUESTS)
}

/// The tools check each response's status and length, but not its text.
fn check_response(mut stream: impl Read + Write) {
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    let response = io::read_to_string(stream).unwrap();
    assert!(response.ends_with(&format!("\r\n\r\n{BODY}")), "{response}");
}

/// The tool's time counts too, since Linux does much of a server's receiving in its client's calls.
fn cpu_time_of_ended_children() -> Duration {
    let stat = fs::read_to_string("/proc/self/stat").unwrap();
    let after_name = stat.rsplit_once(") ").unwrap().1.split(' ');
    // `cutime` and `cstime` in proc_pid_stat(5).
    let ticks: f64 = after_name
        .skip(13)
        .take(2)
        .map(|field| field.parse::<f64>().unwrap())
        .sum();
    Duration::from_secs_f64(ticks / rustix::param::clock_ticks_per_second() as f64)
}

#[track_caller]
pub(crate) fn number_after(report: &str, label: &str) -> f64 {
    let word = report
        .split_once(label)
        .and_then(|(_, rest)| rest.split_whitespace().next());
    let number = word.and_then(|word| word.parse().ok());
    number.unwrap_or_else(|| panic!("no number after {label:?} in {report}"))
}
