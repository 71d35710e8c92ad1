//! Clusters of real `tidelog serve` processes, used through the command line.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::{Command, Output, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde_json::Value;
use tidelog_testkit::{Authority, Cluster, Process, Signal, free_address, wait_for, wait_until};

const TIDELOG: &str = env!("CARGO_BIN_EXE_tidelog");

fn finish(command: &mut Command, input: &str) -> Output {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    child.wait_with_output().unwrap()
}

#[track_caller]
fn run(arguments: &[&str], input: &str) -> String {
    let output = finish(Command::new(TIDELOG).args(arguments), input);
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_fails(arguments: &[&str], code: i32, cause: &str) {
    let output = finish(Command::new(TIDELOG).args(arguments), "entry\n");
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{arguments:?}: {message}");
    assert!(message.contains(cause), "{arguments:?}: {message}");
}

fn healthy(url: &str) -> Value {
    serde_json::from_str(&run(&["status", url, "--json", "--wait-healthy", "--timeout", "90s"], ""))
        .unwrap()
}

fn leader(cluster: &Cluster) -> u64 {
    healthy(&cluster.url())["leader"].as_u64().unwrap()
}

fn running(flags: &[&str]) -> Cluster {
    let mut cluster = Cluster::new(TIDELOG, 3, false, flags);
    cluster.start_all();
    healthy(&cluster.url());
    cluster
}

fn numbers(range: std::ops::Range<u64>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

fn assert_copies_hold(cluster: &Cluster, expected: &str) {
    for id in cluster.ids() {
        let copy = wait_for("the copy is complete", || {
            Some(run(&["cat", cluster.dir(id).to_str().unwrap()], ""))
                .filter(|copy| copy.len() >= expected.len())
        });
        assert!(copy == expected, "node {id} holds something else");
    }
}

/// Feeds `tidelog append` without pause, and strikes the leader `rounds` times. Returns how long
/// after each strike the first line written after it was acknowledged.
fn strike_leaders(mut cluster: Cluster, rounds: usize, signal: Signal) -> Vec<Duration> {
    let mut command = Command::new(TIDELOG);
    command.args(["append", &cluster.url(), "--print-offsets", "--timeout", "90s"]);
    let mut append = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
    let (mut input, output) = (append.0.stdin.take().unwrap(), append.0.stdout.take().unwrap());
    let [written, acknowledged] = [(); 2].map(|()| Arc::new(AtomicU64::new(0)));
    let feeding = Arc::new(AtomicBool::new(true));
    let (count, go_on) = (written.clone(), feeding.clone());
    std::thread::spawn(move || {
        while go_on.load(Relaxed) {
            let first = count.fetch_add(10, Relaxed);
            input.write_all(numbers(first..first + 10).as_bytes()).unwrap();
            std::thread::sleep(Duration::from_millis(2));
        }
    });
    let count = acknowledged.clone();
    let offsets = std::thread::spawn(move || {
        for line in BufReader::new(output).lines() {
            assert_eq!(line.unwrap(), count.fetch_add(1, Relaxed).to_string());
        }
    });
    let mut pauses = Vec::new();
    for _ in 0..rounds {
        let victim = leader(&cluster);
        let struck = Instant::now();
        cluster.process(victim).unwrap().signal(signal);
        let before = written.load(Relaxed);
        wait_until("appends resume", || acknowledged.load(Relaxed) > before + 10);
        pauses.push(struck.elapsed());
        match signal == Signal::STOP {
            true => cluster.process(victim).unwrap().signal(Signal::CONT),
            false => cluster.start(victim),
        }
    }
    feeding.store(false, Relaxed);
    assert!(append.wait().success());
    offsets.join().unwrap();
    assert_eq!(acknowledged.load(Relaxed), written.load(Relaxed));
    assert_copies_hold(&cluster, &numbers(0..written.load(Relaxed)));
    println!("after {signal:?} appends resumed in {pauses:.0?}");
    pauses
}

#[test]
fn ten_leader_kills_in_a_row_leave_the_input_exactly_once_and_in_order() {
    let pauses = strike_leaders(running(&[]), 10, Signal::KILL);
    // The bound is the optimised build's. Debug nodes that are starved of CPU can take longer.
    let quick = pauses.iter().all(|pause| *pause < Duration::from_secs(2));
    assert!(quick || cfg!(debug_assertions), "{pauses:?}");
}

#[test]
fn a_killed_leader_is_replaced_without_waiting_for_the_failure_timeout() {
    // With this setting a pause is either a few round trips or most of the timeout.
    let pauses =
        strike_leaders(running(&["--failure-timeout", "10s", "--max-lag", "1m"]), 4, Signal::KILL);
    assert!(pauses.iter().all(|pause| *pause < Duration::from_secs(7)), "{pauses:?}");
}

#[test]
fn a_frozen_leader_is_replaced_and_adds_nothing_when_it_thaws() {
    strike_leaders(running(&[]), 5, Signal::STOP);
}

#[test]
fn sigterm_hands_over_and_exits_cleanly() {
    let mut cluster = running(&[]);
    let old = leader(&cluster);
    run(&["append", &cluster.url()], "before\n");
    cluster.process(old).unwrap().signal(Signal::TERM);
    assert_eq!(cluster.process(old).unwrap().wait().code(), Some(0));
    run(&["append", &cluster.url()], "after\n");
    assert_eq!(run(&["cat", &cluster.url()], ""), "before\nafter\n");

    wait_until("the table shows it", || {
        let table = run(&["status", &cluster.url()], "");
        let row = table.lines().find(|row| row.starts_with(&format!("{old} "))).unwrap();
        row.contains(cluster.address(old)) && row.ends_with("unreachable")
    });
    assert_fails(
        &["status", &cluster.url(), "--wait-healthy", "--timeout", "3s"],
        6,
        "not healthy",
    );
}

#[test]
fn one_cluster_forms_wherever_its_founder_is_killed() {
    // The founder dies as soon as each of these exists, and at times in between.
    for (milestone, delay) in [("node", 0), ("node", 30), ("coordinator", 0), ("coordinator", 30)] {
        let mut cluster = Cluster::new(TIDELOG, 3, false, &[]);
        cluster.start_all();
        wait_until("the founder has come that far", || cluster.dir(1).join(milestone).exists());
        std::thread::sleep(Duration::from_millis(delay));
        cluster.start(1);
        healthy(&cluster.url());
        for id in cluster.ids() {
            run(&["append", &format!("tidelog://{}", cluster.address(id))], &format!("{id}\n"));
        }
        assert_copies_hold(&cluster, "1\n2\n3\n");
    }
}

#[test]
fn an_operator_replaces_a_member_and_moves_the_leader() {
    let mut cluster = running(&[]);
    let url = cluster.url();
    run(&["append", &url], &numbers(0..1000));
    let fourth = format!("4={}", free_address());
    run(&["member", "add", &url, &fourth], "");
    let peers = format!("1={},{fourth}", cluster.address(1));
    let mut serve = Command::new(TIDELOG);
    serve.arg("serve").arg(cluster.dir(4)).args(["--id", "4", "--peers", &peers]);
    let _fourth = Process::spawn(serve.stderr(Stdio::null()));
    healthy(&url);
    run(&["member", "remove", &url, "1"], "");
    cluster.kill(1);
    run(&["transfer-leader", &url, "--to", "4"], "");

    let status = healthy(&url);
    let replicas = status["replicas"].as_array().unwrap();
    assert_eq!(
        replicas.iter().map(|replica| replica["id"].as_u64().unwrap()).collect::<Vec<_>>(),
        [2, 3, 4]
    );
    assert_eq!(status["high_watermark"], 1000);
    for field in ["address", "role", "reachable", "repairing", "next_offset", "in_sync"] {
        assert!(!replicas[2][field].is_null(), "{field}");
    }
    assert_fails(&["member", "add", &url, "5"], 2, "ID=HOST:PORT");
    assert_fails(&["transfer-leader", &url, "--to", "1"], 2, "1 is not a member");
}

#[test]
fn a_cluster_without_its_quorum_is_unavailable_until_it_is_recovered() {
    let mut cluster = running(&[]);
    run(&["append", &cluster.url()], "kept\n");
    assert_copies_hold(&cluster, "kept\n");
    cluster.wipe(1);
    cluster.wipe(2);
    cluster.start(3);
    assert_fails(&["append", &cluster.url(), "--timeout", "2s"], 6, "unavailable");

    let dir = cluster.dir(3);
    let dir = dir.to_str().unwrap();
    cluster.kill(3);
    assert_fails(&["recover", dir], 2, "--accept-loss");
    run(&["recover", dir, "--accept-loss"], "");
    cluster.start_all();
    healthy(&cluster.url());
    run(&["append", &cluster.url()], "new\n");
    assert_copies_hold(&cluster, "kept\nnew\n");
}

#[test]
fn serve_names_what_is_wrong_with_its_settings() {
    let dir = tempfile::tempdir().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (taken, free) = (listener.local_addr().unwrap().to_string(), free_address());
    for (flags, code, cause) in [
        (&["--listen", &taken][..], 1, taken.as_str()),
        (&["--listen", "0.0.0.0:0"], 2, "--insecure"),
        (&["--listen", &free, "--zone", "a b"], 2, "zone"),
        (&["--listen", &free, "--replace-after", "10"], 2, "replace-after"),
        (&["--listen", &free, "--max-lag", "10"], 2, "max-lag"),
        (&["--listen", &free, "--commit", "all"], 2, "majority or in-sync"),
        (&["--listen", &free, "--tls-ca", "ca.pem"], 2, "--tls-key"),
        (&["--listen", &free, "--config", "missing.toml"], 2, "missing.toml"),
        (&["--id", "2", "--peers", &format!("1={free}")], 2, "this node, 2"),
    ] {
        assert_fails(&[&["serve", dir.path().to_str().unwrap()], flags].concat(), code, cause);
    }
    assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 0);
    assert_fails(&["status", &format!("tidelog://{free}"), "--timeout", "1s"], 6, &free);
    assert_fails(&["status", &free], 2, "tidelog://");
}

#[test]
fn tls_comes_from_a_file_for_the_node_and_from_the_environment_for_a_client() {
    let (authority, address, dir) =
        (Authority::default(), free_address(), tempfile::tempdir().unwrap());
    let config =
        authority.issue("node", &address, Some("tidelog:peer")).ca.with_file_name("node.toml");
    let text =
        "listen = '127.0.0.1:0'\ntls_ca = 'node.ca'\ntls_cert = 'node.cert'\ntls_key = 'node.key'";
    std::fs::write(&config, text).unwrap();
    let mut serve = Command::new(TIDELOG);
    serve.arg("serve").arg(dir.path()).arg("--config").arg(config).args(["--listen", &address]);
    serve.env("TIDELOG_TLS_CERT", "the file wins over this");
    let mut node = Process::spawn(serve.stderr(Stdio::piped()));

    let (url, app) = (format!("tidelog://{address}"), authority.issue("app", "app.test", None));
    let mut append = Command::new(TIDELOG);
    append.args(["append", &url, "--print-offsets"]);
    append.envs([
        ("TIDELOG_TLS_CA", app.ca),
        ("TIDELOG_TLS_CERT", app.cert),
        ("TIDELOG_TLS_KEY", app.key),
    ]);
    assert_eq!(finish(&mut append, "secret\n").stdout, b"0\n");
    assert_fails(&["cat", &url], 2, "needs TLS");

    node.signal(Signal::INT);
    let mut messages = String::new();
    node.0.stderr.take().unwrap().read_to_string(&mut messages).unwrap();
    assert!(messages.contains(&format!("listens on {address}")), "{messages}");
    assert!(node.wait().success());
}

#[test]
fn a_cluster_takes_key_fields_and_selects_by_key_time_and_count() {
    let cluster = running(&[]);
    let url = cluster.url();
    let cat = |flags: &str| run(&[vec!["cat", &url], flags.split(' ').collect()].concat(), "");
    assert_eq!(cat("--last 3"), "");
    let old = |n| format!("{{\"value\":\"{n}\",\"timestamp\":{n}}}\n");
    run(&["append", &url, "--format", "json"], &(0..10).map(old).collect::<String>());
    let line = |n: u64| format!("{{\"user\":{},\"n\":{n}}}\n", n % 100);
    run(&["append", &url, "--key-field", "user"], &(0..1000).map(line).collect::<String>());
    assert_eq!(cat("--last 2"), line(998) + &line(999));
    assert_eq!(cat("--last 2 --key 7"), line(807) + &line(907));
    assert_eq!(cat("--key 7 --to 200"), line(7) + &line(107));
    assert_eq!(cat("--until 1h --follow"), numbers(0..10));
    assert_eq!(cat("--until 7 --last 3"), numbers(4..7));
    assert_eq!(cat("--until 7 --from 500"), "");
    assert_eq!(cat("--last 0"), "");
    assert_fails(&["append", &url, "--key-field", "user"], 2, "line 1: it is not JSON");
}
