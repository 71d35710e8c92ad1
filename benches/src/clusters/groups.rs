//! Consumer groups: the pause when partitions move, the rate of commits, and the speed of reading.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use log_replica::{Consumer, ConsumerOptions, Topic, TopicStart};
use tokio::time::sleep;

use super::cluster::Cluster;
use super::millis;
use super::tidelog::Tidelog;
use super::topics::create;
use crate::Run;
use crate::data::value;
use crate::report::{RATE, Report, Table};

const PARTITIONS: u32 = 12;
const CLIENTS: u32 = 64;
const BATCH: u64 = 1000;

pub async fn run(run: &Run, report: &mut Report) {
    if run.wants("Q1") {
        let about = format!("the longest wait of an entry in {PARTITIONS} partitions");
        let mut table = Table::new("Q1", &about, "ms");
        for _ in 0..run.rounds {
            moves(run, &mut table).await;
        }
        report.add(table);
    }
    if run.wants("Q2") {
        let about = format!("{CLIENTS} consumers that commit each entry");
        let mut table = Table::new("Q2", &about, RATE);
        for _ in 0..run.rounds {
            commits(run, &mut table).await;
        }
        report.add(table);
    }
    if run.wants("Q3") {
        report.add(reads(run).await);
    }
}

/// A member with a client of its own, as another process would have.
async fn member(cluster: &Cluster<Tidelog>, group: &str) -> Consumer {
    cluster.connect(0).await.0.consume(group, &["bench"], &ConsumerOptions::new()).await.unwrap()
}

async fn fill(topic: &Topic, batches: u64) {
    let fill = async |index| {
        for batch in 0..batches {
            let mut values = log_segment::Batch::new();
            (0..BATCH).for_each(|at| values.push(value(0, batch * BATCH + at, 100)));
            topic.partition(index).unwrap().append_batch(&values).await.unwrap();
        }
    };
    join_all((0..topic.partitions()).map(fill)).await;
}

/// An entry that a worker has been given, and how long after its append began.
struct Handled {
    partition: u32,
    worker: usize,
    wait: Duration,
}

/// Three workers commit each entry, while every partition gets one each 10 ms. A fourth joins, and
/// then closes.
async fn moves(run: &Run, table: &mut Table) {
    const WINDOW: Duration = Duration::from_secs(1);
    let (cluster, topic) = create(run, PARTITIONS).await;
    let (start, handled) = (Instant::now(), RefCell::new(Vec::new()));
    let write = async |index| {
        loop {
            let now = (start.elapsed().as_micros() as u64).to_le_bytes();
            topic.partition(index).unwrap().append(&now[..]).await.unwrap();
            sleep(Duration::from_millis(10)).await;
        }
    };
    let work = async |worker, is_leaving: &Cell<bool>| {
        let consumer = member(&cluster, "workers").await;
        while !is_leaving.get() {
            let entry = consumer.next().await.unwrap();
            let sent = u64::from_le_bytes(entry.value().unwrap().try_into().unwrap());
            let wait = start.elapsed() - Duration::from_micros(sent);
            handled.borrow_mut().push(Handled { partition: entry.partition, worker, wait });
            consumer.commit(&entry).await.unwrap();
        }
        consumer.close().await.unwrap();
    };
    let (stays, leaves) = (Cell::new(false), Cell::new(false));
    let observe = async {
        sleep(2 * WINDOW).await;
        handled.take();
        sleep(WINDOW).await;
        let steady = handled.take();
        let watch = async {
            sleep(WINDOW).await;
            leaves.set(true);
            let joined = handled.take();
            sleep(WINDOW).await;
            (joined, handled.take())
        };
        (steady, tokio::join!(work(3, &leaves), watch).1)
    };
    let (steady, (joined, closed)) = tokio::select! {
        _ = join_all((0..PARTITIONS).map(write)) => unreachable!(),
        _ = join_all((0..3).map(|worker| work(worker, &stays))) => unreachable!(),
        seen = observe => seen,
    };
    let moved =
        BTreeSet::from_iter(joined.iter().filter(|it| it.worker == 3).map(|it| it.partition));
    assert_eq!(moved.len(), PARTITIONS as usize / 4, "the fourth worker lacks its share");
    let went_on = closed.iter().filter(|it| it.worker != 3).map(|it| it.partition);
    assert_eq!(BTreeSet::from_iter(went_on).len(), PARTITIONS as usize, "a partition stands still");
    let longest = |all: &[Handled], has_moved| {
        let chosen = all.iter().filter(|it| moved.contains(&it.partition) == has_moved);
        millis(chosen.map(|it| it.wait).max().unwrap())
    };
    table.add("with no change", longest(&steady, false));
    for (change, all) in [("joins", joined), ("closes", closed)] {
        table.add(&format!("one {change}: those that move"), longest(&all, true));
        table.add(&format!("one {change}: the others"), longest(&all, false));
    }
}

/// How often a second all of `lanes` together get through `step`.
async fn rate<T>(run: &Run, lanes: &[T], step: impl AsyncFn(&T)) -> f64 {
    let (start, count) = (Instant::now(), Cell::new(0));
    let lane = async |it| {
        while start.elapsed() < 2 * run.time() {
            step(it).await;
            count.set(count.get() + 1);
        }
    };
    join_all(lanes.iter().map(lane)).await;
    f64::from(count.get()) / start.elapsed().as_secs_f64()
}

async fn commits(run: &Run, table: &mut Table) {
    let (cluster, topic) = create(run, CLIENTS).await;
    // A consumer commits less than once in 200 µs, so it never runs out.
    fill(&topic, run.millis.div_ceil(100)).await;
    let consumers = join_all((0..CLIENTS).map(|_| member(&cluster, "workers"))).await;
    while consumers.iter().any(|it| it.assignment().unwrap().len() != 1) {
        sleep(Duration::from_millis(10)).await;
    }
    let commit = async |it: &Consumer| it.commit(&it.next().await.unwrap()).await.unwrap();
    table.add("tidelog", rate(run, &consumers, commit).await);
    join_all(consumers.iter().map(async |it| it.close().await.unwrap())).await;

    let leader = cluster.leader().await;
    let writers = join_all((0..CLIENTS).map(|_| cluster.connect(leader))).await;
    let append = async |it: &Tidelog| _ = it.0.append(value(0, 0, 100)).await.unwrap();
    table.add(&format!("{CLIENTS} writers' lone appends"), rate(run, &writers, append).await);
}

/// A member's time includes its join, and a commit after each 100,000 entries.
async fn reads(run: &Run) -> Table {
    const BATCHES: u64 = 400;
    let all = u64::from(PARTITIONS) * BATCHES * BATCH;
    let about = format!("one member reads {all} x 100 B in {PARTITIONS} partitions");
    let mut table = Table::new("Q3", &about, RATE);
    let (cluster, topic) = create(run, PARTITIONS).await;
    fill(&topic, BATCHES).await;
    member(&cluster, "first").await.close().await.unwrap();
    for round in 0..run.rounds {
        let (start, mut bytes) = (Instant::now(), 0);
        let consumer = topic.consume(&round.to_string(), &ConsumerOptions::new()).await.unwrap();
        for count in 1..=all {
            bytes += consumer.next().await.unwrap().value().unwrap().len() as u64;
            if count % 100_000 == 0 {
                consumer.commit_all().await.unwrap();
            }
        }
        table.add("tidelog", all as f64 / start.elapsed().as_secs_f64());
        consumer.close().await.unwrap();

        let (start, mut reader) = (Instant::now(), topic.read(TopicStart::First).await.unwrap());
        while let Some(entry) = reader.next().await {
            bytes += entry.unwrap().value().unwrap().len() as u64;
        }
        table.add("a plain reader", all as f64 / start.elapsed().as_secs_f64());
        assert_eq!(bytes, 2 * 100 * all, "a reader lost data");
    }
    table
}
