//! Topics through the command, from one node to a cluster that changes under load.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tidelog_testkit::{Process, wait_until};

use crate::cluster::{Cluster, attempt, program, run};

/// The words of `line`, with the cluster's URL in place of `URL`.
fn words(cluster: &Cluster, line: &str) -> Vec<String> {
    line.split(' ').map(|word| word.replace("URL", &cluster.url())).collect()
}

impl Cluster {
    #[track_caller]
    pub fn feed(&self, line: &str, input: &str) -> String {
        let words = words(self, line);
        run(&words.iter().map(String::as_str).collect::<Vec<_>>(), input.as_bytes())
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        self.feed(line, "")
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(line)).unwrap()
    }

    #[track_caller]
    pub fn sorted(&self, line: &str) -> String {
        let printed = self.ok(line);
        let mut lines: Vec<_> = printed.lines().collect();
        lines.sort_unstable();
        lines.join(" ")
    }

    #[track_caller]
    pub fn refuses(&self, line: &str, code: i32, cause: &str) {
        let words = words(self, line);
        let output = attempt(&words.iter().map(String::as_str).collect::<Vec<_>>(), b"");
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(code) && message.contains(cause),
            "{line}: {output:?}"
        );
    }

    pub fn spawn(&self, line: &str) -> Process {
        let mut command = Command::new(program());
        Process::spawn(command.args(words(self, line)).stdin(Stdio::piped()).stdout(Stdio::piped()))
    }

    fn grow(&mut self, id: u64, flags: &str) {
        self.place(id);
        self.start(id);
        self.ok(&format!("member add URL {id}={} --timeout 90s{flags}", self.address(id)));
    }
}

/// Entries `a` to `h`, each under a key of its own, one second apart from 1000 ms on.
pub fn letters() -> String {
    let entry = |(second, letter)| {
        format!("{}\n", json!({"key": letter, "value": letter, "timestamp": 1000 * second}))
    };
    (1..).zip('a'..='h').map(entry).collect()
}

pub fn with_orders() -> Cluster {
    let cluster = Cluster::plan(1, false, &[]).started();
    cluster.ok("topic create URL orders --partitions 3");
    cluster
}

#[test]
fn a_topic_is_created_shown_altered_and_deleted() {
    let cluster = Cluster::plan(1, false, &["--zone", "rack-1"]).started();
    assert_eq!(cluster.json("topic list URL --json"), json!([]));
    cluster.ok("topic create URL orders --partitions 2 --set max_age=7d --set compact=true");
    cluster.feed("append URL/orders/1 --format json", &letters());
    cluster.ok("topic alter URL orders --partitions 3 --set compact=default");
    let listed = json!([{"name": "orders", "partitions": 3, "replicas": 1}]);
    assert_eq!(cluster.json("topic list URL --json"), listed);
    let shown = cluster.json("topic show URL orders --json");
    assert_eq!(
        [&shown["name"], &shown["settings"]],
        [&json!("orders"), &json!({"max_age": "7days"})]
    );
    let fields = ["partition", "leader", "replicas", "first_offset", "high_watermark"];
    assert_eq!(json!(fields.map(|name| &shown["partitions"][1][name])), json!([1, 1, [1], 0, 8]));
    assert!(
        cluster.ok("topic show URL orders").contains("3 partitions of 1 replica, max_age=7days")
    );
    let status = cluster.ok("status URL --wait-healthy");
    assert!(
        status.contains("1 topic, 3 partitions: 0 without") && status.contains("rack-1"),
        "{status}"
    );

    for (line, code, cause) in [
        ("topic create URL orders", 1, "orders"),
        ("topic create URL a/b", 2, "a/b"),
        ("topic create URL new --set colour=red", 2, "colour"),
        ("topic create URL new --set compact", 2, "KEY=VALUE"),
        ("topic create URL new --replicas 2", 2, "replicas"),
        ("topic create URL new --partitions 10001", 2, "10000"),
        ("topic alter URL orders", 2, "--partitions"),
        ("topic alter URL orders --partitions 2", 2, "partitions"),
        ("topic alter URL orders --set commit=in-sync", 2, "commit"),
        ("topic delete URL orders", 2, "--yes"),
        ("topic list URL/orders", 2, "needs the cluster"),
        ("member remove URL/orders/0 1", 2, "needs the cluster"),
        ("topic show URL missing", 2, "missing"),
        ("append URL/missing", 2, "missing"),
        ("cat URL/missing/0", 2, "missing"),
        ("cat URL/orders/3", 2, "orders"),
    ] {
        cluster.refuses(line, code, cause);
    }
    assert_eq!(cluster.json("topic list URL --json"), listed);
    cluster.ok("topic delete URL orders --yes");
    cluster.refuses("cat URL/orders", 2, "orders");
}

#[test]
fn cat_selects_across_partitions() {
    let cluster = with_orders();
    let placed = cluster.feed("append URL/orders --format json --print-offsets", &letters());
    let printed = cluster.ok("cat URL/orders --format json");
    let mut entries: Vec<Value> = printed.lines().map(|line| line.parse().unwrap()).collect();
    entries.sort_by_key(|entry| entry["timestamp"].as_i64());
    let places = entries.iter().map(|it| format!("{} {}", it["partition"], it["offset"]));
    assert!(placed.lines().eq(places), "{placed}{printed}");
    assert!(entries.iter().any(|it| it["partition"] != entries[0]["partition"]));

    assert_eq!(cluster.sorted("cat URL/orders --since @6"), "f g h");
    assert_eq!(cluster.sorted("cat URL/orders --since @2 --until @5"), "b c d");
    assert_eq!(cluster.sorted("cat URL/orders --key c"), "c");
    assert_eq!(cluster.sorted("cat URL/orders --key c --last 1"), "c");
    assert_eq!(cluster.sorted("cat URL/orders --last 0"), "");
    assert_eq!(cluster.sorted("cat URL/orders --last 99"), "a b c d e f g h");
    for (partition, value) in [(2, "x"), (0, "y"), (1, "z")] {
        cluster.feed(&format!("append URL/orders/{partition}"), value);
    }
    assert_eq!(cluster.sorted("cat URL/orders --last 2"), "y z");
    assert_eq!(cluster.sorted("cat URL/orders --until @3 --follow"), "a b");

    cluster.ok("topic create URL copy --partitions 3");
    cluster.feed("append URL/copy --format json", &printed);
    assert_eq!(
        cluster.sorted("cat URL/copy --format json"),
        cluster.sorted("cat URL/orders --format json --until @9")
    );
}

#[test]
fn cat_follows_a_topic_into_new_partitions() {
    let cluster = with_orders();
    cluster.feed("append URL/orders", "old\nlast\n");
    let mut tail = cluster.spawn("cat URL/orders --last 1 --follow");
    let mut lines = BufReader::new(tail.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "last");
    cluster.ok("topic alter URL orders --partitions 4");
    for partition in ["0", "3"] {
        cluster.feed(&format!("append URL/orders/{partition}"), partition);
        assert_eq!(lines.next().unwrap(), partition);
    }
}

#[test]
fn a_partition_takes_every_command_on_a_log_and_a_topic_says_so() {
    let cluster = with_orders();
    assert_eq!(cluster.feed("append URL/orders/1 --print-offsets", "a\nb\nc\n"), "0\n1\n2\n");
    assert_eq!(cluster.ok("cat URL/orders/1 --cursor mailer --to 2"), "a\nb\n");
    assert_eq!(cluster.json("cat URL/orders/1 --last 1 --format json")["partition"], 1);
    cluster.ok("cursor set URL/orders/1 audit --to end");
    cluster.ok("cursor delete URL/orders/1 audit");
    let cursors = json!([{"name": "mailer", "offset": 2, "lag": 1}]);
    assert_eq!(cluster.json("cursor list URL/orders/1 --json"), cursors);
    assert_eq!(cluster.json("cursor list URL/orders/0 --json"), json!([]));
    let dir = tempfile::tempdir().unwrap();
    let copy = dir.path().to_str().unwrap();
    cluster.ok(&format!("backup URL/orders/1 {copy}"));
    std::fs::remove_file(&tidelog_testkit::segment_files(dir.path())[0]).unwrap();
    cluster.ok(&format!("repair {copy} --from URL/orders/1"));
    assert_eq!(cluster.ok(&format!("cat {copy}")), "a\nb\nc\n");
    cluster.ok("trim URL/orders/1 --before 1");
    assert_eq!(cluster.json("stat URL/orders/1 --json")["first_offset"], 1);
    assert_eq!(cluster.json("status URL/orders/1 --json")["high_watermark"], 3);
    cluster.refuses("cat URL/orders/1 --from 0", 3, "starts at 1");
    assert_eq!(cluster.ok("cat URL/orders") + &cluster.ok("cat URL"), "b\nc\n");

    for line in [
        "cat URL/orders --from 0",
        "cat URL/orders --to 1",
        "cat URL/orders --cursor mailer",
        "cursor list URL/orders",
        "stat URL/orders",
        "status URL/orders",
        "trim URL/orders --before 1",
        &format!("backup URL/orders {copy}"),
    ] {
        cluster.refuses(line, 2, &format!("{}/orders/N", cluster.url()));
    }
}

#[test]
fn a_bad_line_stops_an_append_to_a_topic_after_all_before_it() {
    let cluster = with_orders();
    let input = "{\"k\":1}\n{\"k\":2}\n{\"k\":3}\nbad\n{\"k\":4}\n";
    let topic = format!("{}/orders", cluster.url());
    let output = attempt(&["append", &topic, "--key-field", "k"], input.as_bytes());
    assert!(String::from_utf8_lossy(&output.stderr).contains("line 4"), "{output:?}");
    assert_eq!(cluster.sorted("cat URL/orders"), r#"{"k":1} {"k":2} {"k":3}"#);
}

#[test]
fn recover_restarts_a_partition_whose_only_node_is_gone() {
    let mut cluster = Cluster::plan(3, false, &[]).started();
    cluster.ok("topic create URL orders --partitions 3 --replicas 1");
    cluster.healthy();
    for partition in ["0", "1", "2"] {
        cluster.feed(&format!("append URL/orders/{partition}"), partition);
    }
    let shown = cluster.json("topic show URL orders --json");
    cluster.wipe(shown["partitions"][1]["leader"].as_u64().unwrap());
    wait_until("the status counts the partition", || {
        cluster.json("status URL --json")["topics"]["without_leader"] == 1
    });
    cluster.refuses("recover URL/orders/1", 2, "--accept-loss");
    cluster.refuses(
        "recover URL/orders/1 --accept-loss --timeout 90s",
        0,
        "orders/1 restarts empty",
    );
    cluster.feed("append URL/orders/1 --timeout 90s", "new");
    assert_eq!(cluster.sorted("cat URL/orders"), "0 2 new");
}

#[test]
fn serve_needs_only_a_directory() {
    let dir = tempfile::tempdir().unwrap();
    let mut serve = Command::new(program());
    let mut node = Process::spawn(serve.arg("serve").arg(dir.path()).stderr(Stdio::piped()));
    // The port may be another program's, so nothing connects to it. A refusal names it too.
    let mut messages = BufReader::new(node.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(messages.any(|message| message.contains("127.0.0.1:7001")));
}

/// Each line of the project's lock file, many times over, as JSON with its first word as the key.
fn real_file() -> Vec<String> {
    let lines = include_str!("../../../Cargo.lock").lines().cycle().take(24_000).enumerate();
    let keyed = |(number, text): (usize, &str)| {
        let key = text.trim_start_matches("name = ").split_whitespace().next().unwrap_or_default();
        json!({"key": key, "number": number, "text": text}).to_string()
    };
    lines.map(keyed).collect()
}

#[test]
fn a_file_goes_into_twelve_partitions_whole_while_nodes_are_added_killed_and_removed() {
    let mut cluster = Cluster::plan(3, false, &[]).started();
    cluster.ok("topic create URL lines --partitions 12 --timeout 90s");
    let file = real_file();
    let mut writer =
        cluster.spawn("append URL/lines --key-field key --print-offsets --timeout 90s");
    let (mut input, output) = (writer.0.stdin.take().unwrap(), writer.0.stdout.take().unwrap());
    let mut acknowledged = BufReader::new(output).lines().map(Result::unwrap);
    let changes: [&dyn Fn(&mut Cluster); 6] = [
        &|cluster| cluster.grow(4, ""),
        &|cluster| cluster.grow(5, " --topics-only"),
        &|cluster| cluster.kill(2),
        &|cluster| cluster.start(2),
        &|cluster| drop(cluster.ok("member remove URL 1 --timeout 90s")),
        &|cluster| cluster.remove(1),
    ];
    let mut places = Vec::new();
    for (share, change) in file.chunks(file.len() / changes.len()).zip(changes) {
        // Each change begins once a tenth of its share is acknowledged, with the rest under way.
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for lines in share.chunks(20) {
                    input.write_all((lines.join("\n") + "\n").as_bytes()).unwrap();
                }
            });
            places.extend(acknowledged.by_ref().take(share.len() / 10));
            change(&mut cluster);
            places.extend(acknowledged.by_ref().take(share.len() - share.len() / 10));
        });
    }
    drop(input);
    assert!(writer.wait().success());

    let nodes = cluster.healthy()["topics"]["nodes"].take();
    let share = |it: &Value| json!([it["id"], it["replicas"], it["leaders"], it["topics_only"]]);
    assert_eq!(
        nodes.as_array().unwrap().iter().map(share).collect::<Value>(),
        json!([[2, 9, 3, false], [3, 9, 3, false], [4, 9, 3, false], [5, 9, 3, true]])
    );
    let (mut stored, mut last_of_key) = (BTreeMap::new(), BTreeMap::new());
    for line in cluster.ok("cat URL/lines --format json").lines() {
        let entry: Value = line.parse().unwrap();
        let value = entry["value"].as_str().unwrap();
        let number = value.parse::<Value>().unwrap()["number"].as_u64().unwrap() as usize;
        assert_eq!(value, file[number]);
        let place = format!("{} {}", entry["partition"], entry["offset"]);
        assert_eq!(stored.insert(number, place), None, "line {number} is there twice");
        let now = (entry["partition"].as_u64(), number);
        let before = last_of_key.insert(entry["key"].to_string(), now);
        assert!(before.is_none_or(|it| it.0 == now.0 && it.1 < number), "{now:?} after {before:?}");
    }
    assert_eq!(stored.len(), file.len());
    assert!(stored.values().eq(&places), "a line is not where it was acknowledged");
}
