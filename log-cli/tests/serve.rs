//! One `tidelog serve` as its operator sees it: certificates, signals, limits and metrics.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tempfile::TempDir;
use tidelog_testkit::{
    Authority, Files, PATIENCE, Process, Signal, free_address, wait_for, wait_until,
};

const TIDELOG: &str = env!("CARGO_BIN_EXE_tidelog");
const PEER: Option<&str> = Some("tidelog:peer");
const DAY: Duration = Duration::from_secs(86_400);

struct Served {
    process: Process,
    address: String,
    metrics: String,
    dir: TempDir,
}

fn with_tls<'a>(command: &'a mut Command, files: &Files) -> &'a mut Command {
    command.env("TIDELOG_TLS_CA", &files.ca);
    command.env("TIDELOG_TLS_CERT", &files.cert).env("TIDELOG_TLS_KEY", &files.key)
}

fn install(renewed: &Files, files: &Files) {
    std::fs::copy(&renewed.key, &files.key).unwrap();
    std::fs::copy(&renewed.cert, &files.cert).unwrap();
}

impl Served {
    /// `tidelog` is the command, with anything that must come before its arguments.
    fn start(tidelog: &mut Command, flags: &[&str]) -> Self {
        let (address, metrics, dir) = (free_address(), free_address(), TempDir::new().unwrap());
        tidelog.arg("serve").arg(dir.path().join("log"));
        tidelog.args(["--listen", &address, "--metrics", &metrics]).args(flags);
        let process =
            Process::spawn(tidelog.stderr(File::create(dir.path().join("messages")).unwrap()));
        let mut served = Self { process, address, metrics, dir };
        served.wait_for_page("/readyz", "200 OK");
        served
    }

    fn messages(&self) -> String {
        std::fs::read_to_string(self.dir.path().join("messages")).unwrap()
    }

    /// The answer with its head, or nothing if the node does not listen.
    fn page(&self, path: &str) -> String {
        let mut answer = String::new();
        let _ = TcpStream::connect(&self.metrics).and_then(|mut socket| {
            socket.write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes())?;
            socket.read_to_string(&mut answer)
        });
        answer
    }

    #[track_caller]
    fn wait_for(&mut self, text: &str, look: impl Fn(&Self) -> String) {
        wait_until(text, || {
            assert_eq!(self.process.ended(), None, "{}", self.messages());
            look(self).contains(text)
        });
    }

    #[track_caller]
    fn wait_for_page(&mut self, path: &str, text: &str) {
        self.wait_for(text, |served| served.page(path));
    }

    #[track_caller]
    fn metric(&self, name: &str) -> i64 {
        let prefix = format!("tidelog_{name} ");
        wait_for(&prefix, || {
            self.page("/metrics").lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok())
        })
    }

    /// Runs a command that must succeed, and gives all that it printed. `URL` stands for the node's.
    #[track_caller]
    fn run(&self, tidelog: &mut Command, line: &str, input: &str) -> String {
        tidelog.args(line.replace("URL", &format!("tidelog://{}", self.address)).split(' '));
        tidelog.args(["--timeout", "90s"]).stdin(Stdio::piped());
        let mut child = tidelog.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        let output = child.wait_with_output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success(), "{line}: {printed}");
        printed
    }
}

fn tidelog() -> Command {
    Command::new(TIDELOG)
}

#[test]
fn a_bad_renewal_is_refused_with_its_cause_and_clients_go_on() {
    let (authority, host) = (Authority::default(), free_address());
    let (files, app) =
        (authority.issue("node", &host, PEER), authority.issue("app", "app.test", None));
    let mut node = Served::start(with_tls(&mut tidelog(), &files), &[]);
    for (renewed, cause) in [
        (authority.issue_until("a", &host, PEER, SystemTime::now() - DAY), "it expired at"),
        (authority.issue("b", &host, None), "lacks the alternative name URI:tidelog:peer"),
    ] {
        install(&renewed, &files);
        node.run(with_tls(&mut tidelog(), &app), "append URL", "still served");
        node.wait_for(cause, Served::messages);
        let stat = node.run(with_tls(&mut tidelog(), &app), "stat URL", "");
        assert!(
            stat.contains("node 1 keeps its former certificate") && stat.contains(cause),
            "{stat}"
        );
        node.wait_for_page("/readyz", "200 OK");
    }
}

#[test]
fn sighup_reloads_and_expiry_shows_in_advance() {
    let (authority, host) = (Authority::default(), free_address());
    let files = authority.issue("node", &host, PEER);
    let mut node = Served::start(with_tls(&mut tidelog(), &files), &[]);
    install(&authority.issue_until("short", &host, PEER, SystemTime::now() + DAY), &files);
    node.process.signal(Signal::HUP);
    node.wait_for("SIGHUP: any TLS files are reloaded", Served::messages);
    assert!((1..=86_400).contains(&node.metric("certificate_expiry_seconds")));
    node.wait_for("the TLS certificate in use expires at", Served::messages);

    std::fs::write(&files.cert, "").unwrap();
    node.process.signal(Signal::HUP);
    node.wait_for("SIGHUP: keeping the TLS certificates in use", Served::messages);
}

#[test]
fn a_node_is_not_ready_from_the_expiry_of_its_certificate_until_the_renewal() {
    let (authority, host) = (Authority::default(), free_address());
    let files = authority.issue("node", &host, PEER);
    let mut node = Served::start(with_tls(&mut tidelog(), &files), &[]);
    // On a busy machine it may expire before the node reads it, and a longer one is then needed.
    for (attempt, seconds) in (1..).map(|attempt| (attempt, 1 << attempt)) {
        let end = SystemTime::now() + Duration::from_secs(seconds);
        install(&authority.issue_until("brief", &host, PEER, end), &files);
        node.process.signal(Signal::HUP);
        wait_until("it has read them", || node.messages().matches("SIGHUP").count() == attempt);
        if node.metric("certificate_expiry_seconds") <= seconds.cast_signed() {
            break;
        }
    }
    node.wait_for_page("/readyz", "the TLS certificate in use expired at");
    assert!(node.page("/readyz").starts_with("HTTP/1.1 503") && node.metric("ready") == 0);
    assert!(node.metric("certificate_expiry_seconds") < 0);
    install(&authority.issue("renewed", &host, PEER), &files);
    node.wait_for_page("/readyz", "200 OK");
}

#[cfg(target_os = "linux")]
#[test]
fn serve_raises_its_soft_limit_on_descriptors() {
    let mut limited = Command::new("sh");
    let node =
        Served::start(limited.args(["-c", r#"ulimit -S -n 100; exec "$@""#, "sh", TIDELOG]), &[]);
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", node.process.0.id())).unwrap();
    let row = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    let [soft, hard] = [0, 1].map(|at| row.split_whitespace().nth(at).unwrap());
    assert_eq!(soft, hard);
}

#[test]
fn a_forgotten_cursor_shows_in_metrics_and_trim_until_it_is_deleted() {
    let mut node = Served::start(&mut tidelog(), &["--segment-bytes", "4KiB"]);
    let entry = "x".repeat(3000);
    for _ in 0..4 {
        node.run(&mut tidelog(), "append URL", &entry);
    }
    let stat: Value =
        serde_json::from_str(&node.run(&mut tidelog(), "stat URL --json", "")).unwrap();
    assert_eq!(node.metric("log_bytes"), stat["bytes"]);
    assert!(node.metric("disk_free_bytes") > 0);

    let name = "a\"}\\\nb";
    node.run(&mut tidelog(), &format!("cursor set URL {name} --to 1"), "");
    let listed: Value =
        serde_json::from_str(&node.run(&mut tidelog(), "cursor list URL --json", "")).unwrap();
    assert_eq!(listed, json!([{"name": name, "offset": 1, "lag": 3}]));
    node.wait_for_page("/metrics", r#"tidelog_cursor_lag_entries{cursor="a\"}\\\nb"} 3"#);
    let trimmed = node.run(&mut tidelog(), "trim URL --max-bytes 1", "");
    assert!(trimmed.contains(&format!("held back by the cursor {name:?} at 1")), "{trimmed}");

    node.run(&mut tidelog(), &format!("cursor delete URL {name}"), "");
    wait_until("its series is gone", || !node.page("/metrics").contains("{cursor="));
    let trimmed = node.run(&mut tidelog(), "trim URL --max-bytes 1", "");
    assert!(trimmed.contains("the log starts at 3"), "{trimmed}");
}

#[cfg(feature = "etcd")]
#[test]
fn etcd_may_have_an_authority_of_its_own() {
    let authority = Authority::default();
    let etcd = tidelog_testkit::Etcd::start_with_tls(&authority);
    let Files { ca, cert, key } = authority.issue("node", "node.test", None);
    let [ca, cert, key] = [&ca, &cert, &key].map(|path| path.to_str().unwrap());
    let flags =
        ["--etcd", etcd.url(), "--etcd-tls-ca", ca, "--etcd-tls-cert", cert, "--etcd-tls-key", key];
    let node = Served::start(&mut tidelog(), &flags);
    assert_eq!(node.run(&mut tidelog(), "append URL --print-offsets", "entry"), "0\n");
}

#[test]
fn systemd_hears_of_a_node_once_it_listens_even_if_its_peers_are_down() {
    let (dir, address) = (TempDir::new().unwrap(), free_address());
    let socket = dir.path().join("notify");
    let systemd = UnixDatagram::bind(&socket).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let peers = format!("1={address},2={},3={}", free_address(), free_address());
    let mut serve = tidelog();
    serve.arg("serve").arg(dir.path().join("log")).args(["--id", "1", "--peers", &peers]);
    let _node = Process::spawn(serve.env("NOTIFY_SOCKET", &socket).stderr(Stdio::null()));

    let mut message = [0; 64];
    let length = systemd.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1\n");
    TcpStream::connect(&address).unwrap();
}

#[test]
fn a_node_serves_every_series_and_label_that_the_alert_rules_name() {
    let rules = include_str!("../../packaging/alerts.yml");
    let words_after = |prefix: &str| -> Vec<&str> {
        let is_end = |letter: char| !letter.is_ascii_alphanumeric() && letter != '_';
        rules.split(prefix).skip(1).filter_map(|rest| rest.split(is_end).next()).collect()
    };
    let (series, labels) = (words_after("tidelog_"), words_after("$labels."));
    assert!(series.contains(&"has_leader") && labels.contains(&"cursor"));

    let authority = Authority::default();
    let files = authority.issue("node", &free_address(), PEER);
    let bucket = tempfile::tempdir().unwrap();
    let url = format!("file://{}", bucket.path().display());
    let mut node = Served::start(with_tls(&mut tidelog(), &files), &["--bucket", &url]);
    for command in ["cursor set URL mailer --to 0", "topic create URL orders"] {
        node.run(with_tls(&mut tidelog(), &files), command, "");
    }
    for name in series {
        let has_sample =
            |line: &str| line.split([' ', '{']).next() == Some(&format!("tidelog_{name}"));
        wait_until(name, || node.page("/metrics").lines().any(has_sample));
    }
    // Prometheus adds `instance`.
    for label in labels.into_iter().filter(|&label| label != "instance") {
        node.wait_for_page("/metrics", &format!("{label}=\""));
    }
}

#[test]
fn a_groups_lag_is_a_metric_and_its_name_stays_text() {
    let mut node = Served::start(&mut tidelog(), &[]);
    node.run(&mut tidelog(), "topic create URL orders --partitions 2", "");
    node.run(&mut tidelog(), "group reset URL a\"b --topic orders --to end", "");
    node.run(&mut tidelog(), "append URL/orders", "1\n2\n3\n");
    node.wait_for_page(
        "/metrics",
        "tidelog_group_lag_entries{group=\"a\\\"b\",topic=\"orders\"} 3\n",
    );
}
