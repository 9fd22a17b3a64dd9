//! Real programs, unmodified, behind the shield and across a path that loses and reorders.

use std::os::unix::fs::chown;
use std::path::PathBuf;

use super::*;

const FILE: &str = "/run/www/file";
const FILE_LEN: u64 = 4 << 20;

/// Runs `test` with the server and a far host. [`FILE`] is there for them to copy.
fn across_a_bad_path(network: fn() -> NetworkBuilder, test: impl FnOnce(&Host, &Host)) {
    isolated(|| {
        let network = network().start();
        let faults = Faults {
            loss: 0.01,
            reordering: 0.05,
            duplication: 0.01,
            delay: Duration::from_micros(500),
            ..Faults::default()
        };
        let path = Path::behind(&network.client, faults);
        fs::create_dir("/run/www").unwrap();
        send_pattern(fs::File::create(FILE).unwrap(), 1, FILE_LEN);
        test(&network.server, &path.far);
        assert!(path.tally().lost.iter().all(|&count| count > 0));
    });
}

#[track_caller]
fn sh(host: &Host, line: &str) -> String {
    run(
        host,
        Command::new("bash").args(["-eo", "pipefail", "-c", line]),
    )
}

/// Panics unless `line` prints the hash of [`FILE`].
#[track_caller]
fn expect_hash(host: &Host, line: &str) {
    let expected = sh(host, &format!("sha256sum {FILE}"));
    assert_eq!(sh(host, line).get(..64), expected.get(..64), "{line}");
}

/// Starts a server, and waits until it listens on [`PORT`].
fn serve(host: &Host, line: &str) -> Process {
    let server = host.start(&mut command(line));
    eventually(line, || {
        !sh(host, &format!("ss -Hltn sport = {PORT}")).is_empty()
    });
    server
}

#[test]
#[ignore = "needs root, iproute2 and OpenSSH"]
fn openssh_logs_in_and_copies() {
    across_a_bad_path(on_model, |server, far| {
        sh(
            far,
            "mkdir /run/sshd; ssh-keygen -q -t ed25519 -N '' -f /run/key",
        );
        let sshd = format!(
            "/usr/sbin/sshd -D -e -f /dev/null -p {PORT} -h /run/key -o StrictModes=no \
             -o AuthorizedKeysFile=/run/key.pub -o PidFile=none"
        );
        let _servers = [serve(server, &sshd), serve(far, &sshd)];
        let ssh = format!(
            "ssh -F none -p {PORT} -i /run/key -o BatchMode=yes -o StrictHostKeyChecking=no \
             -o UserKnownHostsFile=/dev/null -o LogLevel=error"
        );
        let login = sh(far, &format!("{ssh} {SERVER_V4} 'echo $SSH_CLIENT'"));
        assert!(login.starts_with(&format!("{FAR_V4} ")), "{login}");
        expect_hash(far, &format!("{ssh} {SERVER_V6} cat < {FILE} | sha256sum"));
        expect_hash(server, &format!("{ssh} {FAR_V4} cat < {FILE} | sha256sum"));
    });
}

const NGINX: &str = "
daemon off; master_process off; user root; pid /run/nginx.pid;
events {}
http {
    access_log off; sendfile on;
    client_body_temp_path /run; fastcgi_temp_path /run; proxy_temp_path /run;
    scgi_temp_path /run; uwsgi_temp_path /run;
    server {
        listen [::]:8000 ssl ipv6only=off;
        listen [::]:8001 ipv6only=off;
        ssl_certificate /run/cert; ssl_certificate_key /run/key;
        root /run/www;
        location = / { return 200 $remote_addr; }
    }
}";

/// A script for `wrk`, which otherwise knows only how long to run.
const COUNT_RESPONSES: &str = r"
count = 0
function response()
    count = count + 1
    if count == 3000 then io.stderr:write('enough\n') end
end";

#[test]
#[ignore = "needs iproute2, nginx, openssl, wrk and curl"]
fn nginx_serves_wrk_and_curl() {
    across_a_bad_path(on_tap, |server, far| {
        fs::write("/run/nginx.conf", NGINX).unwrap();
        sh(
            far,
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
             -keyout /run/key -out /run/cert",
        );
        let nginx = "nginx -e stderr -c /run/nginx.conf";
        let _servers = [serve(server, nginx), serve(far, nginx)];
        // More connections at once than may be unproven, so some come by cookie.
        fs::write("/run/count.lua", COUNT_RESPONSES).unwrap();
        let flags = "-t 1 -c 100 -d 100 --timeout 100 -s /run/count.lua";
        let wrk = far.start(&mut command(&format!(
            "wrk {flags} https://{SERVER_V4}:8000/"
        )));
        wrk.wait_for_log("enough");
        wrk.signal(Signal::INT);
        wrk.finish();
        let report = wrk.log();
        assert!(
            !report.contains("errors") && !report.contains("Non-2xx"),
            "{report}"
        );

        let curl = "curl -q --noproxy '*' -sSfk";
        assert_eq!(
            sh(far, &format!("{curl} https://[{SERVER_V6}]:8000/")),
            FAR_V6.to_string()
        );
        expect_hash(
            far,
            &format!("{curl} https://{SERVER_V4}:8000/file | sha256sum"),
        );
        expect_hash(
            far,
            &format!("{curl} http://[{SERVER_V6}]:8001/file | sha256sum"),
        );
        expect_hash(
            server,
            &format!("{curl} https://[{FAR_V6}]:8000/file | sha256sum"),
        );
    });
}

/// Debian keeps the server's programs off the path, in a directory for each version.
fn postgres_program(name: &str) -> String {
    let versions = fs::read_dir("/usr/lib/postgresql").expect("install postgresql");
    let mut programs = versions.map(|version| version.unwrap().path().join("bin").join(name));
    let program: PathBuf = programs.find(|program| program.exists()).expect(name);
    program.display().to_string()
}

/// A server that is stopped in order, because its System V memory would outlive a kill.
struct Postgres(Process);

impl Drop for Postgres {
    fn drop(&mut self) {
        self.0.signal(Signal::INT);
        self.0.wait();
    }
}

#[test]
#[ignore = "needs root and PostgreSQL"]
fn postgresql_stores_and_returns_a_file() {
    across_a_bad_path(on_model, |server, far| {
        const NOBODY: u32 = 65_534;
        std::env::set_current_dir("/run").unwrap();
        fs::create_dir("db").unwrap();
        chown("db", Some(NOBODY), Some(NOBODY)).unwrap();
        let [initdb, postgres] = ["initdb", "postgres"].map(postgres_program);
        let owner = server.as_user(NOBODY, NOBODY);
        sh(
            &owner,
            &format!("{initdb} -D db -U postgres -A trust --no-sync --no-locale"),
        );
        fs::write("db/pg_hba.conf", "host all all all trust").unwrap();
        let flags = format!("-D db -h * -p {PORT} -k /run/db -c dynamic_shared_memory_type=mmap");
        let database = Postgres(owner.start(&mut command(&format!("{postgres} {flags}"))));
        database.0.wait_for_log("ready to accept connections");

        let psql = format!("psql -XqAt -h {SERVER_V4} -p {PORT} -U postgres");
        let address = sh(far, &format!("{psql} -c 'SELECT host(inet_client_addr())'"));
        assert_eq!(address.trim(), FAR_V4.to_string());
        let table = "CREATE TABLE lines (number serial, line text)";
        sh(
            far,
            &format!("base64 {FILE} | {psql} -c '{table}' -c 'COPY lines (line) FROM STDIN'"),
        );
        let query = "SELECT line FROM lines ORDER BY number";
        expect_hash(far, &format!("{psql} -c '{query}' | base64 -d | sha256sum"));
    });
}

#[test]
#[ignore = "needs iproute2 and iperf3"]
fn iperf3_runs_both_ways_at_once() {
    across_a_bad_path(on_tap, |server, far| {
        let _server = serve(server, &format!("iperf3 -s -p {PORT}"));
        let report = sh(
            far,
            &format!("iperf3 -c {SERVER_V4} -p {PORT} --bidir -P 2 -t 2 -b 20M -J"),
        );
        let report: serde_json::Value = serde_json::from_str(&report).unwrap();
        assert!(report["error"].is_null(), "{}", report["error"]);
        for direction in ["sum_received", "sum_received_bidir_reverse"] {
            assert!(
                report["end"][direction]["bytes"].as_u64() > Some(100_000),
                "{report}"
            );
        }
    });
}

/// Prometheus is written in Go, and can serve files.
#[test]
#[ignore = "needs iproute2, Prometheus and curl"]
fn a_go_server_serves_a_file() {
    across_a_bad_path(on_model, |server, far| {
        let flags =
            "--config.file /dev/null --storage.tsdb.path /run/tsdb --web.user-assets /run/www";
        let _server = serve(
            server,
            &format!("prometheus {flags} --web.listen-address :{PORT}"),
        );
        let curl = format!("curl -q --noproxy '*' -sSf http://{SERVER_V4}:{PORT}/user/file");
        expect_hash(far, &format!("{curl} | sha256sum"));
    });
}
