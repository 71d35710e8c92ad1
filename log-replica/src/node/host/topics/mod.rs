//! Drives the topics' [`Machine`](crate::topics::Machine), and serves their clients.
//!
//! Until the cluster has a topic or a bucket, all of this is one task that waits for a record.

mod admin;
pub(in crate::node) mod bucket;
mod calls;
mod driver;
mod feed;
pub mod gateway;
mod groups;
mod health;
mod holds;
mod in_sync;
mod janitor;
mod jobs;
pub(super) mod lag;
mod log;
pub(super) mod members;
pub(in crate::node) mod recovery;
pub(super) mod requests;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::join_all;
use log_segment::disk::OsDisk;
use log_segment::{Error, ErrorKind, Options, ReadMode, Result};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use self::bucket::Bucket;
use self::calls::{Calls, Forwarding};
use self::driver::Driver;
use self::feed::Feed;
use super::peers::Peers;
use super::{Host, request_bytes};
use crate::Config;
use crate::net::Stream;
use crate::net::handshake::ClusterKey;
use crate::net::tls::Credentials;
use crate::node::partition::{Partition, cursors};
use crate::node::records::Records;
use crate::protocol::ClusterRecord;
use crate::runtime::unblock;
use crate::topics::{self, Key, Machine, NodeReport, Shelf};

/// The folder of a node's directory that holds its partitions.
const FOLDER: &str = "topics";

/// Half of it must last until the logs have had a tick, in which to sync their own segments.
const JOURNAL_BYTES: u64 = 128 << 20;

/// How many logs may each have a full window of entries on the way to one peer.
const BUSY_LOGS: usize = 32;

const RETRY_PAUSE: Duration = Duration::from_millis(200);

type Running = (Arc<Driver>, Arc<Peers<Driver>>);

pub(in crate::node) struct Topics {
    /// Reaches the coordinator also from a node that does not run it.
    records: Arc<Records>,
    calls: Arc<Calls>,
    bucket: Option<Bucket>,
    cluster: OnceLock<ClusterKey>,
    is_in_use: AtomicBool,
    /// Set once the catalog has caught up.
    running: watch::Sender<Option<Running>>,
}

impl Topics {
    pub fn new(
        config: &Arc<Config>,
        credentials: &Arc<Credentials>,
        records: &Arc<Records>,
        default_log: &Arc<Partition>,
        bucket: Option<Bucket>,
        is_in_use: bool,
    ) -> Self {
        let calls = Arc::new(Calls::new(config, credentials));
        let forwarding = Forwarding::new(records.clone(), default_log.clone(), calls.clone());
        Self {
            records: Arc::new(records.through(Arc::new(forwarding))),
            calls,
            bucket,
            cluster: OnceLock::new(),
            is_in_use: is_in_use.into(),
            running: watch::Sender::new(None),
        }
    }

    pub fn cluster(&self) -> Option<ClusterKey> {
        self.cluster.get().copied()
    }

    /// Whether the cluster has, or has had, a topic or a node for topics only.
    pub fn is_in_use(&self) -> bool {
        self.is_in_use.load(Ordering::Relaxed)
    }

    fn driver(&self) -> Option<Arc<Driver>> {
        self.running.borrow().as_ref().map(|(driver, _)| driver.clone())
    }

    /// Waits a while for the topics to run.
    async fn started(&self) -> Result<Arc<Driver>> {
        let mut running = self.running.subscribe();
        let started = async { Ok(running.wait_for(Option::is_some).await.is_ok()) };
        self.records.limited(ErrorKind::Unavailable, started).await?;
        self.driver().ok_or_else(crate::runtime::closed)
    }

    /// The name of one of the topics' records.
    fn name(&self, key: &Key) -> Result<String> {
        let waiting =
            || Error::new(ErrorKind::Unavailable, "the node has not joined a cluster yet");
        Ok(format!(
            "{}{key}",
            self.records.topics_prefix(self.cluster().ok_or_else(waiting)?.cluster)
        ))
    }

    pub fn is_topics_only(&self) -> bool {
        let entry = |it: &Machine| {
            it.catalog().nodes.value.entries.get(&it.id()).map(|it| it.is_topics_only)
        };
        self.driver().is_some_and(|driver| driver.look(entry) == Some(true))
    }

    pub fn report(&self) -> Option<NodeReport> {
        self.driver().map(|driver| self.report_of(&driver))
    }

    fn report_of(&self, driver: &Driver) -> NodeReport {
        let mut report = driver.look(Machine::report);
        self.bucket.iter().for_each(|bucket| bucket.report(&mut report));
        report
    }

    /// Passes on what the node at `address` sends, until the connection ends.
    pub async fn receive(&self, stream: Stream, address: &str) -> io::Result<()> {
        let _ = self.started().await;
        let peers = self.running.borrow().as_ref().map(|(_, peers)| peers.clone());
        match peers {
            Some(peers) => peers.receive(stream, address).await,
            None => Ok(()),
        }
    }

    /// Passes on the leadership of every partition, for as long as that gets on.
    pub async fn hand_over(&self, patience: Duration) {
        let Some(driver) = self.driver() else { return };
        driver.tell(|machine, _| machine.retire());
        let (mut least, mut since) = (usize::MAX, Instant::now());
        while least > 0 && since.elapsed() < patience {
            let left = driver.look(Machine::left_to_hand_over);
            if left < least {
                (least, since) = (left, Instant::now());
            }
            sleep(Duration::from_millis(5)).await;
        }
    }

    /// Closes every partition, now that the tasks have been stopped.
    pub async fn close(&self) -> Result<()> {
        let Some((driver, peers)) = self.running.send_replace(None) else { return Ok(()) };
        peers.disconnect();
        let shelf = driver.jobs.stop().await;
        let stores = driver.look(Machine::stores);
        let close = |stores: &[topics::PartitionStore]| {
            let stores = stores.to_vec();
            unblock(move || stores.iter().map(|store| store.close()).fold(Ok(()), Result::and))
        };
        let closed = join_all(stores.chunks(stores.len() / 8 + 1).map(close)).await;
        drop(shelf);
        closed.into_iter().collect()
    }
}

/// Waits until the node knows its cluster: from the default log, or else by asking its peers.
async fn find_cluster(host: &Host) -> ClusterKey {
    let (records, mut own) = (&host.topics.records, host.default_log.watch_record());
    let asked = async {
        loop {
            // A founder has its own answer long before this.
            sleep(RETRY_PAUSE).await;
            let stored = records.read(&records.record_name()).await.ok();
            let record = stored.and_then(|it| ClusterRecord::from_bytes(&it.value).ok());
            let Some(record) =
                record.filter(|it| Some(it.cluster) != host.config.protocol.superseded)
            else {
                continue;
            };
            // What it takes for its cluster it keeps, so it must have been added to that one.
            let nodes = format!("{}{}", records.topics_prefix(record.cluster.0), Key::Nodes);
            let nodes = records
                .read(&nodes)
                .await
                .and_then(|it| topics::decode::<topics::Nodes>(&it.value));
            let entry = nodes.ok().and_then(|mut it| it.entries.remove(&host.config.protocol.id));
            if entry.is_some_and(|it| it.is_topics_only) && !host.default_log.was_recovered() {
                return ClusterKey { cluster: record.cluster.0, log: record.log };
            }
        }
    };
    tokio::select! {
        biased;
        Ok(record) = own.wait_for(Option::is_some) => {
            record.as_ref().map(|it| ClusterKey { cluster: it.cluster.0, log: it.log }).expect("it was waited for")
        }
        cluster = asked => cluster,
    }
}

/// Returns only if the node cannot go on.
pub(in crate::node) async fn run(host: Arc<Host>) -> Error {
    tokio::select! {
        Err(error) = start(&host) => error,
        error = recovery::await_successor(&host) => error,
    }
}

async fn start(host: &Arc<Host>) -> Result<std::convert::Infallible> {
    let (topics, config) = (&host.topics, &host.config);
    let register = recovery::Register::read(&config.dir).await?;
    register.iter().for_each(|register| topics.calls.on_nodes(&register.nodes));
    let cluster = find_cluster(host).await;
    topics.calls.on_cluster(cluster);
    let _ = topics.cluster.set(cluster);
    if let Some(register) = register.as_ref().filter(|_| host.default_log.was_recovered()) {
        // The cursors are brought along first. That goes by the register, which changes below.
        cursors::adopted(&host.default_log).await?;
        while recovery::begin(host, register).await.is_err() {
            sleep(RETRY_PAUSE).await;
        }
    }
    // Whose the bucket is must be known, and be said, before there is a topic to send there.
    while topics.bucket.is_some() && !topics.is_in_use() && members::update(host, Ok).await.is_err()
    {
        sleep(RETRY_PAUSE).await;
    }
    while !topics.records.watch(&topics.name(&Key::Nodes)?, 0).await.is_ok_and(|it| it.version > 0)
    {
        sleep(RETRY_PAUSE).await;
    }
    topics.is_in_use.store(true, Ordering::Relaxed);

    // A read error under a map would end the process, where it should start a repair.
    let options = Options::new().limits(config.limits).read_mode(ReadMode::Pread);
    let (dir, id) = (config.dir.join(FOLDER), config.protocol.id);
    let prefix = topics.bucket.as_ref().map(|it| it.prefix.clone());
    let (shelf, dirs) = unblock(move || {
        let shelf = Shelf::open(Arc::new(OsDisk), &dir, options, id, JOURNAL_BYTES)?;
        let shelf = shelf.with_bucket(prefix);
        shelf.list().map(|dirs| (shelf, dirs))
    })
    .await?;
    let mut feed = Feed::new(topics.records.clone(), cluster, id);
    let (changes, _) = feed.next().await;

    let mut protocol = config.protocol.clone();
    protocol.peers.retain(|peer, _| *peer == id);
    let (zone, replace_after) = (config.zone.clone(), config.replace_after);
    let settings = topics::Config {
        protocol,
        zone,
        kafka: config.kafka.advertise.as_deref().map(Arc::from),
        replace_after,
        park_after: Duration::from_secs(5),
        max_visits: 128,
    };
    let machine = Machine::new(settings, Arc::new(OsDisk), dirs, Duration::ZERO);
    let (driver, done) = Driver::new(host, cluster, machine, shelf);
    driver.on_changes(changes, true);
    let peers =
        Peers::new(&config.protocol, request_bytes(config), &host.credentials, &driver, BUSY_LOGS);
    let peers = Arc::new(peers);
    topics.running.send_replace(Some((driver.clone(), peers.clone())));

    let follow = async {
        loop {
            let (changes, is_whole) = feed.next().await;
            driver.on_changes(changes, is_whole);
        }
    };
    tokio::select! {
        never = driver.run(host, &peers, done) => never,
        never = follow => never,
        never = members::follow(host, &driver) => never,
        never = groups::run(host, &driver) => never,
        never = janitor::run(host, &driver) => never,
        never = bucket::run(host, &driver) => never,
        never = recovery::run(host, &driver, register) => never,
    }
}
