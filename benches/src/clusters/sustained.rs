//! A steady load for minutes, with retention on. Latency counts from when an append was due, so a
//! stall is charged to every append that it delays.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use log_replica::Client;
use tokio::sync::mpsc;

use super::cluster::Cluster;
use super::tidelog::Tidelog;
use super::{SIZE, millis, percentile};
use crate::Run;
use crate::data::value;

pub const PER_SECOND: u64 = 10_000;
const LINES: u64 = 10;

pub async fn run(run: &Run) {
    let cluster = Cluster::<Tidelog>::start(run, &["max-bytes", "256MiB"]);
    let Tidelog(client) = cluster.connect(cluster.leader().await).await;
    let epoch = client.status().await.unwrap().epoch;
    let per_line = PER_SECOND * run.sustained_seconds / LINES;
    let (mut lines, mut began, mut most) = (Vec::new(), Instant::now(), (0.0_f64, 0.0_f64));
    let measure = |index: u64| {
        for node in (0..3).filter(|_| index.is_multiple_of(PER_SECOND)) {
            most.0 = most.0.max(private_memory(cluster.process_id(node)));
            most.1 = most.1.max(disk_use(&cluster.dir(node)));
        }
        if (index + 1).is_multiple_of(per_line) {
            let (memory, disk) = std::mem::take(&mut most);
            let elapsed = std::mem::replace(&mut began, Instant::now()).elapsed();
            lines.push((per_line as f64 / elapsed.as_secs_f64(), memory, disk));
        }
    };
    let latencies = steady(&client, LINES * per_line, measure).await;

    let seconds = run.sustained_seconds;
    println!("\nG5: 10,000 x 1 KB a second for {seconds} s, keeping 256 MiB");
    println!("  until s  entries/s  p50 ms  p99 ms  worst ms  most memory MiB  most disk MiB");
    let spread = |part: &[f64]| [50, 99, 100].map(|percent| percentile(part, percent));
    for (line, (part, (rate, memory, disk))) in
        (1..).zip(latencies.chunks(per_line as usize).zip(lines))
    {
        let ([p50, p99, worst], until) = (spread(part), line * seconds / LINES);
        println!(
            "  {until:7} {rate:10.0} {p50:7.2} {p99:7.2} {worst:9.1} {memory:16.1} {disk:14.0}"
        );
    }
    let [p50, p99, worst] = spread(&latencies);
    let elections = client.status().await.unwrap().epoch.0 - epoch.0;
    println!(
        "  in all: p50 {p50:.2} ms, p99 {p99:.2} ms, worst {worst:.1} ms, {elections} elections"
    );

    // Retention may still be at work on older entries.
    let end = LINES * per_line;
    let mut reader = client.read(end.saturating_sub(100_000)..).await.unwrap();
    while let Some(entry) = reader.next().await.transpose().unwrap() {
        assert_eq!(entry.value(), Some(value(0, entry.offset().0, SIZE)));
    }
    assert_eq!(reader.next_offset().0, end);
}

/// Appends `count` entries to an empty log, each when it is due, and gives the milliseconds of each.
pub async fn steady(client: &Client, count: u64, mut on_answer: impl FnMut(u64)) -> Vec<f64> {
    let ((sender, mut tickets), start) = (mpsc::unbounded_channel(), Instant::now());
    let due = |index: u64| start + Duration::from_micros(index * 1_000_000 / PER_SECOND);
    let submit = async {
        for index in 0..count {
            if due(index) > Instant::now() {
                tokio::time::sleep_until(due(index).into()).await;
            }
            sender.send(client.submit(value(0, index, SIZE)).await.unwrap()).unwrap();
        }
    };
    let collect = async {
        let mut latencies = Vec::with_capacity(count as usize);
        for index in 0..count {
            assert_eq!(tickets.recv().await.unwrap().await.unwrap().start.0, index);
            latencies.push(millis(due(index).elapsed()));
            on_answer(index);
        }
        latencies
    };
    tokio::join!(submit, collect).1
}

/// The heap, the stacks and whatever the allocator has not given back, in MiB.
pub fn private_memory(process: u32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

/// In MiB. A file may go while it is counted.
pub fn disk_use(path: &Path) -> f64 {
    let inside = std::fs::read_dir(path).into_iter().flatten().flatten();
    let own = path.metadata().map_or(0, |file| file.blocks()) as f64 / 2048.0;
    own + inside.map(|entry| disk_use(&entry.path())).sum::<f64>()
}
