//! Many logs: what they cost at rest, what spreading appends over them costs, and their failover.

use std::cell::Cell;
use std::path::Path;
use std::process::Command;
use std::sync::Barrier;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use log_replica::{Config, NodeId, Record, Topic, TopicOptions, TopicStart, blocking};
use tidelog_testkit::usage::{cpu_ticks, disk_bytes, status_field};
use tidelog_testkit::{PATIENCE, Signal};
use tokio::time::sleep;

use super::cluster::{Cluster, Ports, Result, System};
use super::tidelog::Tidelog;
use super::{IN_FLIGHT, SIZE, checksums, drive, load, millis, percentile, written};
use crate::data::value;
use crate::report::{RATE, Report, Table};
use crate::stores::{self, Setup, Store, Writer};
use crate::{Run, hooks};

const IDLE_PARTITIONS: u32 = 10_000;
const FAILING_PARTITIONS: u32 = 1000;
const LOGS: u32 = 256;
const THREADS: u32 = 64;
/// So many entries of each log are not timed, for any contender.
const WARM_UP_ENTRIES: u64 = 16;

/// By now the last log is parked, and the threads that did that have ended.
const SETTLE: Duration = Duration::from_secs(25);
const REST: Duration = Duration::from_secs(20);

pub async fn run(run: &Run, report: &mut Report) {
    if run.wants("M1") {
        report.add(at_rest(run).await);
    }
    for has_slow_syncs in [false, true].into_iter().filter(|_| run.wants("M2")) {
        report.add(on_one_disk(run, has_slow_syncs));
    }
    if run.wants("M3") {
        let mut table = Table::new("M3", &format!("G2 over {LOGS} partitions, by key"), RATE);
        for _ in 0..run.rounds {
            table.add("tidelog", spread(run, LOGS).await.0);
            let (latencies, elapsed) = load::<Tidelog>(run, IN_FLIGHT).await;
            table.add("G2 on one log", latencies.len() as f64 / elapsed.as_secs_f64());
        }
        report.add(table);
    }
    if run.wants("M7") {
        let about = "M3 with ten times the partitions";
        let mut tables = [RATE, "MiB resident, all three"].map(|it| Table::new("M7", about, it));
        for _ in 0..run.rounds {
            for partitions in [LOGS, 10 * LOGS] {
                let figures: [f64; 2] = spread(run, partitions).await.into();
                tables
                    .iter_mut()
                    .zip(figures)
                    .for_each(|(table, it)| table.add(&partitions.to_string(), it));
            }
        }
        tables.into_iter().for_each(|table| report.add(table));
    }
    if run.wants("M6") {
        let mut table = Table::new("M6", "G1 on one topic, while another takes G2", "ms");
        for _ in 0..run.rounds {
            beside_a_flood(run, &mut table).await;
        }
        report.add(table);
    }
    if run.wants("M4") {
        let about =
            format!("a node with a third of {FAILING_PARTITIONS} leaders: until all take appends");
        let mut table = Table::new("M4", &about, "ms");
        let (mut cluster, topic) = filled(run, FAILING_PARTITIONS).await;
        for _ in 0..run.rounds {
            table.add("killed", failover(&mut cluster, &topic, Signal::KILL).await);
            table.add("frozen", failover(&mut cluster, &topic, Signal::STOP).await);
        }
        report.add(table);
    }
}

pub(super) async fn create(run: &Run, partitions: u32) -> (Cluster<Tidelog>, Topic) {
    let cluster = Cluster::<Tidelog>::start(run, &[]);
    cluster.leader().await;
    let options = TopicOptions::new().partitions(partitions);
    let topic = cluster.connect(0).await.0.create_topic("bench", &options).await.unwrap();
    (cluster, topic)
}

/// Appends one entry to each partition, a few hundred at a time.
async fn write_to_all(topic: &Topic, at_once: usize) {
    let next = Cell::new(0);
    let lane = |_| async {
        while let Ok(log) = topic.partition(next.replace(next.get() + 1)) {
            log.append(value(0, 0, 100)).await.unwrap();
        }
    };
    join_all((0..at_once).map(lane)).await;
}

async fn await_healthy(cluster: &Cluster<Tidelog>) {
    cluster.connect(0).await.0.with_timeout(4 * PATIENCE).wait_healthy().await.unwrap();
}

async fn filled(run: &Run, partitions: u32) -> (Cluster<Tidelog>, Topic) {
    let (cluster, topic) = create(run, partitions).await;
    write_to_all(&topic, IN_FLIGHT).await;
    await_healthy(&cluster).await;
    (cluster, topic)
}

/// Each row has a sample from each of the three nodes.
async fn at_rest(run: &Run) -> Table {
    let about =
        format!("{IDLE_PARTITIONS} partitions on each of three nodes, written once and idle");
    let (mut table, start) = (Table::new("M1", &about, "count"), Instant::now());
    let (cluster, topic) = filled(run, IDLE_PARTITIONS).await;
    table.add("seconds to make and write", start.elapsed().as_secs_f64());
    sleep(SETTLE).await;
    let processes = [0, 1, 2].map(|node| cluster.process_id(node));
    let before = processes.map(cpu_ticks);
    sleep(REST).await;
    for (process, before) in processes.into_iter().zip(before) {
        table.add("% of a core", (cpu_ticks(process) - before) / REST.as_secs_f64());
        table.add("MiB of memory", status_field(process, "VmRSS:").unwrap() / 1024.0);
        table.add("threads", status_field(process, "Threads:").unwrap());
        table.add(
            "descriptors",
            std::fs::read_dir(format!("/proc/{process}/fd")).unwrap().count() as f64,
        );
    }
    for node in 0..3 {
        let bytes = disk_bytes(&cluster.dir(node).join("topics")) as f64;
        table.add("KiB of disk for each", bytes / 1024.0 / f64::from(IDLE_PARTITIONS));
    }
    let partitions = topic.describe().await.unwrap().partitions;
    assert!(partitions.iter().all(|it| it.high_watermark.0 == 1 && it.in_sync.len() == 3));
    table
}

/// A topic of a node in this process.
struct Embedded(
    blocking::Topic,
    #[expect(dead_code, reason = "it runs while it lives")] blocking::Node,
);

impl Store for Embedded {
    fn writer(&self, log: u64) -> Writer<'_> {
        let log = self.0.partition(log as u32).unwrap();
        Box::new(move |_, values| values.iter().for_each(|value| _ = log.append(*value).unwrap()))
    }

    fn sync(&self) {}

    fn replay(&self, visit: &mut dyn FnMut(&[u8])) {
        self.0.read(TopicStart::First).unwrap().for_each(|it| visit(it.unwrap().value().unwrap()));
    }

    fn get(&self, index: u64, visit: &mut dyn FnMut(&[u8])) {
        visit(self.0.partition(0).unwrap().get(index).unwrap().unwrap().value().unwrap());
    }
}

fn embedded(dir: &Path, _: Setup) -> Box<dyn Store> {
    let node = blocking::Node::serve(Config::new(dir).listen("127.0.0.1:0")).unwrap();
    let topic = node.client().create_topic("bench", &TopicOptions::new().partitions(LOGS));
    Box::new(Embedded(topic.unwrap(), node))
}

fn on_one_disk(run: &Run, has_slow_syncs: bool) -> Table {
    let slow = if has_slow_syncs { ", with 1 ms added to each sync" } else { "" };
    let about = format!("{THREADS} threads, 1 KB, each durable, over {LOGS} logs{slow}");
    let mut table = Table::new("M2", &about, RATE);
    let peer = stores::for_setup(Setup::Durable).find(|it| it.name == "raft-engine").unwrap();
    for _ in 0..run.rounds {
        for (name, open) in [("tidelog", embedded as fn(&Path, Setup) -> _), (peer.name, peer.open)]
        {
            let dir = run.scratch();
            let store = open(dir.path(), Setup::Durable);
            hooks::SLOW_SYNCS.store(has_slow_syncs, Ordering::Relaxed);
            let (count, elapsed) = write_in_threads(&*store, 2 * run.time());
            hooks::SLOW_SYNCS.store(false, Ordering::Relaxed);
            let mut found = 0;
            store.replay(&mut |value| found += u64::from(value.len() == SIZE));
            assert_eq!(found, count + u64::from(LOGS) * WARM_UP_ENTRIES, "{name} lost data");
            table.add(name, count as f64 / elapsed.as_secs_f64());
        }
    }
    table
}

/// Each thread writes to its own few logs in turn.
fn write_in_threads(store: &dyn Store, time: Duration) -> (u64, Duration) {
    let barrier = Barrier::new(THREADS as usize);
    let work = |thread: u32| {
        let logs = (thread..LOGS).step_by(THREADS as usize).map(u64::from);
        let mut writers: Vec<_> = logs.map(|log| (log, store.writer(log))).collect();
        let mut round = |index| {
            writers.iter_mut().for_each(|(log, append)| append(index, &[value(*log, index, SIZE)]));
        };
        (0..WARM_UP_ENTRIES).for_each(&mut round);
        barrier.wait();
        let start = Instant::now();
        let rounds =
            (WARM_UP_ENTRIES..).take_while(|_| start.elapsed() < time).map(round).count() as u64;
        (rounds * u64::from(LOGS / THREADS), start.elapsed())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..THREADS).map(|thread| scope.spawn(move || work(thread))).collect();
        let ends = threads.into_iter().map(|thread| thread.join().unwrap());
        ends.fold((0, Duration::ZERO), |all, one| (all.0 + one.0, all.1.max(one.1)))
    })
}

/// A topic, for the loop that drives any system.
struct Keyed(Topic);

impl System for Keyed {
    const NAME: &str = "tidelog";

    fn command(dir: &Path, node: usize, all: &[Ports]) -> Command {
        Tidelog::command(dir, node, all)
    }

    async fn connect(node: usize, all: &[Ports]) -> Result<Self> {
        Ok(Self(Tidelog::connect(node, all).await?.0.topic("bench").await?))
    }

    async fn leader(&self) -> Result<usize> {
        Ok(self.0.describe().await?.partitions[0].leader.ok_or("no leader")?.0 as usize - 1)
    }

    async fn append(&self, index: u64, value: &'static [u8]) -> Result<()> {
        Ok(self.0.append(Record::new(value).key(&index.to_le_bytes())).await.map(drop)?)
    }

    async fn replay(&self, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        let mut reader = self.0.read(TopicStart::First).await?;
        while let Some(entry) = reader.next().await {
            visit(entry?.value().ok_or("a tombstone")?);
        }
        Ok(())
    }
}

/// The rate, and the nodes' memory.
async fn spread(run: &Run, partitions: u32) -> (f64, f64) {
    let (cluster, topic) = create(run, partitions).await;
    let (client, next) = (Keyed(topic), Cell::new(0));
    while next.get() < u64::from(partitions) * WARM_UP_ENTRIES {
        drive(&client, &next, IN_FLIGHT, run.time()).await;
    }
    let start = Instant::now();
    let count = drive(&client, &next, IN_FLIGHT, 2 * run.time()).await.len();
    let (elapsed, memory) = (start.elapsed(), cluster.resident_mib());
    assert!(checksums(&client).await == written(next.get()), "a topic lost or changed data");
    (count as f64 / elapsed.as_secs_f64(), memory)
}

/// The flood has a client and a thread of its own, as another program's would.
async fn beside_a_flood(run: &Run, table: &mut Table) {
    let (cluster, topic) = create(run, 1).await;
    let flooder = cluster.connect(0).await.0;
    flooder.create_topic("flood", &TopicOptions::new().partitions(3)).await.unwrap();
    let url = format!("tidelog://{}", flooder.status().await.unwrap().replicas[0].address);
    let (quiet, next, time) = (Keyed(topic), Cell::new(0), 2 * run.time());
    let alone = drive(&quiet, &next, 1, time).await;
    let flood = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let client = log_replica::Client::connect(&url, Default::default()).await.unwrap();
            let topic = Keyed(client.topic("flood").await.unwrap());
            drive(&topic, &Cell::new(0), IN_FLIGHT, time).await;
        });
    });
    let flooded = drive(&quiet, &next, 1, time).await;
    flood.join().unwrap();
    for percent in [50, 99] {
        table.add(&format!("p{percent} alone"), percentile(&alone, percent));
        table.add(&format!("p{percent} beside the flood"), percentile(&flooded, percent));
    }
}

/// The time until each partition that the node led has acknowledged an append.
async fn failover(cluster: &mut Cluster<Tidelog>, topic: &Topic, signal: Signal) -> f64 {
    const VICTIM: usize = 2;
    let partitions = topic.describe().await.unwrap().partitions;
    let led = partitions.iter().filter(|it| it.leader == Some(NodeId(VICTIM as u64 + 1)));
    let logs: Vec<_> = led.map(|it| topic.partition(it.partition).unwrap()).collect();
    // A random pause, so that the signal comes at any point between two heartbeats.
    sleep(Duration::from_millis(fastrand::u64(300..600))).await;
    cluster.signal(VICTIM, signal);
    let start = Instant::now();
    join_all(logs.iter().map(async |log| log.append(value(0, 0, 100)).await.unwrap())).await;
    let pause = millis(start.elapsed());
    cluster.kill(VICTIM);
    cluster.spawn(VICTIM);
    await_healthy(cluster).await;
    pause
}
