//! The workloads on three nodes. Each node is a process on loopback, and so is the one client.

mod bucket;
mod catch_up;
mod cluster;
mod etcd;
mod groups;
mod kafka;
mod nats;
mod sustained;
mod tidelog;
mod topics;

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tidelog_testkit::Signal;

use self::cluster::{Cluster, System};
use self::etcd::Etcd;
use self::nats::Nats;
use self::tidelog::Tidelog;
pub use self::tidelog::serve;
use crate::Run;
use crate::data::value;
use crate::report::{RATE, Report, Table};

const SIZE: usize = 1000;
const IN_FLIGHT: usize = 256;

struct Tables {
    p50: Table,
    p99: Table,
    rate: Table,
    killed: Table,
    frozen: Table,
}

pub fn run(run: &Run, report: &mut Report) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        beside_peers(run, report).await;
        topics::run(run, report).await;
        groups::run(run, report).await;
        if run.wants("G5") {
            sustained::run(run).await;
        }
        bucket::run(run, report).await;
        // Last, since the disk is busy for a while after so much has been deleted.
        if run.wants("G4") {
            catch_up::run(run, report).await;
        }
    });
    kafka::run(run, report);
}

async fn beside_peers(run: &Run, report: &mut Report) {
    let mut tables = Tables {
        p50: Table::new("G1", "one client, 1 KB, one at a time: p50", "ms"),
        p99: Table::new("G1", "one client, 1 KB, one at a time: p99", "ms"),
        rate: Table::new("G2", "256 appends in flight, 1 KB", RATE),
        killed: Table::new("G3", "leader killed: until the next acknowledgement", "ms"),
        frozen: Table::new("G3", "leader frozen: until the next acknowledgement", "ms"),
    };
    for _ in 0..run.rounds {
        round::<Tidelog>(run, &mut tables).await;
        round::<Etcd>(run, &mut tables).await;
        round::<Nats>(run, &mut tables).await;
        if run.wants("G2") && run.includes("disk") {
            tables.rate.add("disk, three files at once", three_files(run));
        }
    }
    let Tables { p50, p99, rate, killed, frozen } = tables;
    for (name, table) in [("G1", p50), ("G1", p99), ("G2", rate), ("G3", killed), ("G3", frozen)] {
        if run.wants(name) {
            report.add(table);
        }
    }
}

async fn round<S: System>(run: &Run, tables: &mut Tables) {
    if !run.includes(S::NAME) {
        return;
    }
    if run.wants("G1") {
        let (latencies, _) = load::<S>(run, 1).await;
        tables.p50.add(S::NAME, percentile(&latencies, 50));
        tables.p99.add(S::NAME, percentile(&latencies, 99));
    }
    if run.wants("G2") {
        let (latencies, elapsed) = load::<S>(run, IN_FLIGHT).await;
        tables.rate.add(S::NAME, latencies.len() as f64 / elapsed.as_secs_f64());
    }
    if run.wants("G3") {
        tables.killed.add(S::NAME, failover::<S>(run, Signal::KILL).await);
        tables.frozen.add(S::NAME, failover::<S>(run, Signal::STOP).await);
    }
}

/// The nodes share one disk. This is what it gives three writers who each sync all that is in flight.
fn three_files(run: &Run) -> f64 {
    let (dirs, bytes) = ([(); 3].map(|()| run.scratch()), IN_FLIGHT * SIZE);
    let disk = &crate::stores::bare::SETTINGS[0];
    let files = dirs.each_ref().map(|dir| disk.open(dir.path(), bytes));
    let writes = std::thread::scope(|scope| {
        let write = |file| scope.spawn(move || disk.writes_per_second(file, bytes, run.time()));
        files.each_ref().map(write).map(|writer| writer.join().unwrap())
    });
    writes.iter().sum::<f64>() / 3.0 * IN_FLIGHT as f64
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// The least sample that `percent` of them do not exceed.
fn percentile(samples: &[f64], percent: usize) -> f64 {
    let rank = (samples.len() * percent).div_ceil(100) - 1;
    *samples.to_vec().select_nth_unstable_by(rank, f64::total_cmp).1
}

/// Keeps `in_flight` appends going, from entry `next` on, and gives the milliseconds of each.
async fn drive(
    client: &impl System,
    next: &Cell<u64>,
    in_flight: usize,
    time: Duration,
) -> Vec<f64> {
    let start = Instant::now();
    let lane = |_| async {
        let (mut latencies, mut sent) = (Vec::new(), Instant::now());
        while sent - start < time {
            let index = next.replace(next.get() + 1);
            client.append(index, value(0, index, SIZE)).await.unwrap();
            let now = Instant::now();
            latencies.push(millis(now - std::mem::replace(&mut sent, now)));
        }
        latencies
    };
    join_all((0..in_flight).map(lane)).await.concat()
}

/// The client talks to the leader, which is the best for every system.
async fn load<S: System>(run: &Run, in_flight: usize) -> (Vec<f64>, Duration) {
    let (cluster, next) = (Cluster::<S>::start(run, &[]), Cell::new(0));
    let client = cluster.connect(cluster.leader().await).await;
    drive(&client, &next, in_flight, run.time() / 4).await;
    let start = Instant::now();
    let latencies = drive(&client, &next, in_flight, 2 * run.time()).await;
    let elapsed = start.elapsed();
    assert!(checksums(&client).await == written(next.get()), "{} lost or changed data", S::NAME);
    (latencies, elapsed)
}

/// The client starts at a node that survives.
async fn failover<S: System>(run: &Run, signal: Signal) -> f64 {
    let (mut cluster, next) = (Cluster::<S>::start(run, &[]), Cell::new(0));
    let leader = cluster.leader().await;
    let client = cluster.connect((leader + 1) % 3).await;
    // A random length, so that the signal comes at any point between two heartbeats.
    drive(&client, &next, 1, Duration::from_millis(fastrand::u64(300..600))).await;
    cluster.signal(leader, signal);
    let (start, last) = (Instant::now(), next.get());
    client.append_through_failover(last, value(0, last, SIZE)).await;
    let pause = millis(start.elapsed());
    cluster.signal(leader, Signal::KILL);
    // A peer's retry may be stored twice.
    let mut found = checksums(&client).await;
    found.dedup();
    assert!(found == written(last + 1), "{} lost or changed data", S::NAME);
    pause
}

async fn checksums(client: &impl System) -> Vec<u32> {
    let mut found = Vec::new();
    client.replay(&mut |value| found.push(crc32fast::hash(value))).await.unwrap();
    found.sort_unstable();
    found
}

fn written(count: u64) -> Vec<u32> {
    let mut all: Vec<_> = (0..count).map(|index| crc32fast::hash(value(0, index, SIZE))).collect();
    all.sort_unstable();
    all
}
