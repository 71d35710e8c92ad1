//! History in a bucket: SeaweedFS, behind a proxy that adds 30 ms to each request.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use log_bucket::Bucket;
use log_replica::{Client, Offset, TopicOptions};
use log_segment::{Batch, Options};
use tidelog_testkit::{Proxy, S3Server};
use tokio::time::sleep;

use super::cluster::Cluster;
use super::sustained::{PER_SECOND, disk_use, private_memory, steady};
use super::tidelog::Tidelog;
use super::{SIZE, percentile};
use crate::Run;
use crate::data::{Tally, value};
use crate::report::{Report, Table};

const ENTRIES: u64 = 2_000_000;
const GIGABYTES: f64 = (ENTRIES * SIZE as u64) as f64 / 1e9;
const URL: &str = "s3://history/bench";
const FLAGS: &[&str] = &["bucket", URL];
/// As many as a replay has under way.
const DOWNLOADS: usize = 4;

struct Site {
    cluster: Cluster<Tidelog>,
    client: Client,
    proxy: Proxy,
    settings: Vec<(String, String)>,
    _server: S3Server,
}

pub async fn run(run: &Run, report: &mut Report) {
    if !["U1", "U2", "U3", "U4"].into_iter().any(|name| run.wants(name)) {
        return;
    }
    let Some(server) = S3Server::start() else { return };
    let proxy = Proxy::start(server.address());
    proxy.delay_requests(Duration::from_millis(30));
    let settings = S3Server::settings_at(proxy.address());
    let cluster = Cluster::<Tidelog>::start_with(run, FLAGS, settings.clone());
    cluster.leader().await;
    let Tidelog(client) = cluster.connect(0).await;
    let mut site = Site { cluster, client, proxy, settings, _server: server };

    let (log, requests) =
        (site.create("history", &[("local_bytes", "100MB")]).await, site.requests());
    let mut written = Tally::default();
    for start in (0..ENTRIES).step_by(500) {
        let mut batch = Batch::new();
        for value in (start..start + 500).map(|index| value(0, index, SIZE)) {
            batch.push(value);
            written.touch(value);
        }
        log.append_batch(&batch).await.unwrap();
    }
    site.await_published().await;
    let per_gigabyte = |requests: u64| requests as f64 / GIGABYTES;
    let (to_write, requests) = (per_gigabyte(site.requests() - requests), site.requests());
    sleep(Duration::from_secs(30)).await;
    let (idle, requests) = (site.requests() - requests, site.requests());
    let (_, memory) = site.replay(written);
    let to_replay = per_gigabyte(site.requests() - requests);
    println!("\nU4: requests for each GB: {to_write:.0} to write, {to_replay:.0} to replay");
    println!("  {idle} in 30 idle seconds; a replay takes {memory:.0} MiB");

    if run.wants("U1") {
        let mut table = Table::new("U1", "replay of 2 GB from the bucket", "MB/s");
        for _ in 0..run.rounds {
            table.add("tidelog", site.replay(written).0);
            table.add("download, 4 objects at once", site.download(&log.id().await.unwrap()));
            table.add("tidelog through a node", replay_through(&log, written).await);
        }
        report.add(table);
    }
    if run.wants("U3") {
        site.return_wiped(&log).await;
    }
    if run.wants("U2") {
        site.beside_a_steady_load(run, report).await;
    }
}

fn rate(start: Instant) -> f64 {
    GIGABYTES * 1e3 / start.elapsed().as_secs_f64()
}

async fn replay_through(log: &Client, written: Tally) -> f64 {
    let (start, mut read) = (Instant::now(), Tally::default());
    let mut reader = log.read(..).await.unwrap();
    while let Some(entry) = reader.next().await {
        read.touch(entry.unwrap().value().unwrap());
    }
    assert_eq!(read, written);
    rate(start)
}

/// As fast as it can, again and again.
fn replay_while(url: &str, is_wanted: &AtomicBool) {
    let log = log_replica::blocking::Client::connect(url, Default::default()).unwrap();
    while is_wanted.load(Ordering::Relaxed) {
        let entries = log.read(..).unwrap().map(Result::unwrap);
        entries.take_while(|_| is_wanted.load(Ordering::Relaxed)).for_each(drop);
    }
}

impl Site {
    fn requests(&self) -> u64 {
        self.proxy.requests()
    }

    async fn create(&self, name: &str, settings: &[(&str, &str)]) -> Client {
        let options = settings.iter().fold(TopicOptions::new(), |it, (k, v)| it.set(*k, *v));
        self.client.create_topic(name, &options).await.unwrap().partition(0).unwrap()
    }

    async fn await_published(&self) {
        // The lag is measured a moment after an append.
        sleep(Duration::from_secs(1)).await;
        while self.client.status().await.unwrap().topics.unwrap().bucket_lag_bytes != Some(0) {
            sleep(Duration::from_millis(200)).await;
        }
    }

    /// With no node. Gives the rate, and the most memory that it has added.
    fn replay(&self, written: Tally) -> (f64, f64) {
        let options = log_bucket::enable_with(Options::new(), self.settings.clone());
        let (start, before) = (Instant::now(), private_memory(std::process::id()));
        let mut reader =
            options.open_bucket(&format!("{URL}/history/0")).unwrap().read(..).unwrap();
        let (mut read, mut memory) = (Tally::default(), before);
        while let Some(entry) = reader.next_ref() {
            read.touch(entry.unwrap().value().unwrap());
            if read.count % 100_000 == 0 {
                memory = memory.max(private_memory(std::process::id()));
            }
        }
        assert_eq!(read, written);
        (rate(start), memory - before)
    }

    /// Whole objects into memory, with the same client.
    fn download(&self, log: &log_segment::LogId) -> f64 {
        let (start, next) = (Instant::now(), AtomicUsize::new(0));
        let bucket = Bucket::open_with(URL, self.settings.clone()).unwrap();
        let folder = bucket.key(&format!("history/0/{:032x}", log.0));
        let names = bucket.objects().list(&folder).unwrap();
        let work = || {
            while let Some(name) = names.get(next.fetch_add(1, Ordering::Relaxed)) {
                bucket.objects().get(&format!("{folder}/{name}")).unwrap().unwrap();
            }
        };
        std::thread::scope(|scope| (0..DOWNLOADS).for_each(|_| drop(scope.spawn(work))));
        rate(start)
    }

    async fn return_wiped(&mut self, log: &Client) {
        let follower = log.status().await.unwrap().leader.unwrap().0 as usize % 3;
        self.cluster.wipe(follower);
        let (start, requests) = (Instant::now(), self.requests());
        self.cluster.spawn(follower);
        let (dir, mut most) = (self.cluster.dir(follower).join("topics"), 0.0_f64);
        let has_all = || {
            let partitions = std::fs::read_dir(&dir).into_iter().flatten().flatten();
            let mut logs = partitions.flat_map(|it| Options::new().read_only(true).open(it.path()));
            logs.any(|log| log.high_watermark() == Offset(ENTRIES))
        };
        while !has_all() {
            most = most.max(disk_use(&dir));
            sleep(Duration::from_millis(20)).await;
        }
        let (seconds, requests) = (start.elapsed().as_secs_f64(), self.requests() - requests);
        println!(
            "\nU3: a wiped follower has caught up after {seconds:.1} s, with at most {:.0} MiB on its \
             disk, and {requests} requests to the bucket",
            most.max(disk_use(&dir))
        );
        self.client.wait_healthy().await.unwrap();
    }

    async fn beside_a_steady_load(&self, run: &Run, report: &mut Report) {
        let seconds = run.sustained_seconds.min(20);
        let about = |what| format!("10,000 x 1 KB a second for {seconds} s: {what}");
        let mut rates = Table::new("U2", &about("rate"), crate::report::RATE);
        let mut tails = Table::new("U2", &about("p99"), "ms");
        let address = self.client.status().await.unwrap().replicas.remove(0).address;
        let url = format!("tidelog://{address}/history/0");
        for _ in 0..run.rounds {
            for (name, setting, replays) in [
                ("with no bucket", "max_bytes", false),
                ("tidelog", "local_bytes", false),
                ("tidelog beside a replay", "local_bytes", true),
            ] {
                let log = self.create("load", &[(setting, "256MiB")]).await;
                let (is_wanted, url) = (Arc::new(AtomicBool::new(replays)), url.clone());
                let goes_on = is_wanted.clone();
                let replay = std::thread::spawn(move || replay_while(&url, &goes_on));
                let start = Instant::now();
                let latencies = steady(&log, PER_SECOND * seconds, |_| {}).await;
                rates.add(name, latencies.len() as f64 / start.elapsed().as_secs_f64());
                tails.add(name, percentile(&latencies, 99));
                is_wanted.store(false, Ordering::Relaxed);
                replay.join().unwrap();
                self.client.delete_topic("load").await.unwrap();
                self.client.wait_healthy().await.unwrap();
            }
        }
        report.add(rates);
        report.add(tails);
    }
}
