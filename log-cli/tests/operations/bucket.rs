//! Three nodes and a real S3 server, from the first append to a restore.
//!
//! `TIDELOG_TEST_MEGABYTES` says how much to store, of which a twentieth stays on the disks. With
//! `TIDELOG_TEST_PYTHON`, a Python that has confluent-kafka, Kafka's consumer reads it all too.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use log_replica::{Batch, Offset, TopicOptions};
use serde_json::Value;
use tidelog_testkit::{Cluster as Processes, Process, S3Server, wait_until};

use crate::cluster::{Cluster, program, run};

const BUCKET: &str = "s3://history/shop";
const PARTITIONS: u64 = 2;
const BATCH: u64 = 100;

const CONSUMER: &str = r#"
import sys, confluent_kafka as kafka
servers, partition, end = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
consumer = kafka.Consumer({"bootstrap.servers": servers, "group.id": "unused"})
consumer.assign([kafka.TopicPartition("orders", partition, kafka.OFFSET_BEGINNING)])
offset = -1
while offset + 1 < end:
    record = consumer.poll(90)
    offset = record.offset()
    sys.stdout.buffer.write(record.value() + b"\n")
"#;

/// 1,000 bytes that hardly compress, with no newline.
fn value(partition: u64, offset: u64) -> Vec<u8> {
    let mut bytes = vec![0; 1000];
    fastrand::Rng::with_seed(offset * PARTITIONS + partition).fill(&mut bytes);
    bytes.iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = 0);
    bytes
}

#[track_caller]
fn assert_prints(command: &mut Command, partition: u64, end: u64) {
    let mut process = Process::spawn(command.stdout(Stdio::piped()));
    let lines = BufReader::new(process.0.stdout.take().unwrap()).split(b'\n');
    let check = |(line, offset): (Result<Vec<u8>, _>, u64)| {
        assert!(line.unwrap() == value(partition, offset), "{partition} differs at {offset}");
    };
    assert_eq!(lines.zip(0..).map(check).count() as u64, end);
    assert!(process.wait().success());
}

fn start(server: &S3Server) -> Cluster {
    let mut cluster = Cluster::plan(3, false, &["--bucket", BUCKET]);
    (cluster.environment, cluster.serves_kafka) = (server.settings(), true);
    cluster.started()
}

fn status(cluster: &Processes) -> Value {
    serde_json::from_str(&run(&["status", &cluster.url(), "--json"], b"")).unwrap()
}

#[test]
fn history_outlives_killed_leaders_an_outage_and_the_loss_of_every_node() {
    let Some(mut server) = S3Server::start() else { return };
    let megabytes = std::env::var("TIDELOG_TEST_MEGABYTES").map_or(20, |it| it.parse().unwrap());
    let (end, local_bytes) = (megabytes * 1000 / PARTITIONS, megabytes * 50_000 / PARTITIONS);
    let mut cluster = start(&server);
    let options = TopicOptions::new().partitions(PARTITIONS as u32).set("upload_interval", "1s");
    let options = options.set("local_bytes", local_bytes.to_string());
    let (topic, done) =
        (cluster.client().create_topic("orders", &options).unwrap(), AtomicU64::new(0));
    let fill = |until: u64| {
        for start in (done.load(Ordering::SeqCst)..until).step_by(BATCH as usize) {
            for partition in 0..PARTITIONS {
                let mut batch = Batch::new();
                (start..start + BATCH).for_each(|offset| batch.push(&value(partition, offset)));
                let offsets = topic.partition(partition as u32).unwrap().append_batch(&batch);
                assert_eq!(offsets.unwrap().start, Offset(start));
            }
            done.store(start + BATCH, Ordering::SeqCst);
        }
    };
    for tenth in 1..=10 {
        if tenth == 4 {
            server.kill();
        }
        std::thread::scope(|scope| {
            scope.spawn(|| fill(end * tenth / 10));
            wait_until("half is done", || {
                done.load(Ordering::SeqCst) >= end * (2 * tenth - 1) / 20
            });
            let partitions = topic.describe().unwrap().partitions;
            partitions[tenth as usize % 2].leader.iter().for_each(|id| cluster.start(id.0));
        });
        if tenth == 5 {
            wait_until("the outage shows", || {
                let status = status(&cluster);
                assert!(!status.to_string().contains(S3Server::SECRET));
                status["warnings"].to_string().contains("cannot use its bucket")
                    && status["topics"]["bucket_lag_bytes"].as_u64() > Some(megabytes * 100_000)
            });
            // The length of the outage is what is tested: a minute, at the full size.
            std::thread::sleep(Duration::from_millis(megabytes * 30));
            server.restart();
        }
    }
    let tidelog = |arguments: &[&str]| {
        let mut command = Command::new(program());
        command.args(arguments).envs(server.settings());
        command
    };
    let json = |arguments: &[&str]| -> Value {
        serde_json::from_slice(&tidelog(arguments).output().unwrap().stdout).unwrap_or_default()
    };
    let is_small = |id| {
        let dirs = std::fs::read_dir(cluster.dir(id).join("topics")).unwrap().flatten();
        dirs.filter(|it| it.path().is_dir()).all(|dir| {
            let stats = json(&["stat", dir.path().to_str().unwrap(), "--json"]);
            stats["bytes"].as_u64() <= Some(local_bytes)
                && stats["bucket"]["published_offset"] == end
        })
    };
    wait_until("all is published, and little is left", || cluster.ids().into_iter().all(is_small));

    let read_all = |cluster: &Cluster| {
        for partition in 0..PARTITIONS {
            let url = format!("{}/orders/{partition}", cluster.url());
            assert_prints(&mut tidelog(&["cat", &url]), partition, end);
            if let Some(python) = std::env::var_os("TIDELOG_TEST_PYTHON") {
                let mut consumer = Command::new(python);
                consumer.args(["-c", CONSUMER, &cluster.kafka_addresses()]);
                assert_prints(
                    consumer.args([partition, end].map(|it| it.to_string())),
                    partition,
                    end,
                );
            }
        }
    };
    read_all(&cluster);
    assert!(cluster.ids().into_iter().all(|id| !cluster.messages(id).contains(S3Server::SECRET)));
    drop(cluster);

    for partition in 0..PARTITIONS {
        let url = format!("{BUCKET}/orders/{partition}");
        assert_prints(&mut tidelog(&["cat", &url]), partition, end);
        assert_eq!(json(&["verify", &url, "--json"])["entries"], end);
    }
    let cluster = start(&server);
    let restored = json(&["restore", BUCKET, &cluster.url(), "--json"]);
    assert!(restored[0]["next_offset"] == end && restored[1]["next_offset"] == end, "{restored}");
    read_all(&cluster);

    let dir = tempfile::tempdir().unwrap();
    let serve = ["serve", dir.path().to_str().unwrap(), "--listen", "127.0.0.1:0", "--bucket"];
    for (bucket, secret, cause) in
        [("s3://missing/a", S3Server::SECRET, "no such bucket"), (BUCKET, "wrong", "credentials")]
    {
        let output = tidelog(&serve).arg(bucket).env("AWS_SECRET_ACCESS_KEY", secret).output();
        let (output, said) = output.map(|it| (it.status, String::from_utf8(it.stderr))).unwrap();
        assert!(output.code() == Some(2) && said.as_ref().unwrap().contains(cause), "{said:?}");
    }
}
