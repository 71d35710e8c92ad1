//! What a node has once, however many logs it holds: its port, its links to the peers, its
//! coordinator, its budgets, its threads and its metrics.

mod clocks;
mod disk;
pub(super) mod listener;
pub(super) mod metrics;
mod peers;
pub(super) mod raft;
mod relay;
pub(super) mod requests;
pub(super) mod topics;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use log_segment::Result;

use self::disk::DiskThreads;
use self::metrics::Measures;
use self::peers::{Lane, Peers};
use self::topics::Topics;
use super::partition::{Partition, Services};
use super::records::Records;
use crate::Config;
use crate::net::budget::Budget;
use crate::net::frame::ENVELOPE_BYTES;
use crate::net::handshake::ClusterKey;
use crate::net::service::Budgets;
use crate::net::tls::Credentials;
use crate::protocol::{Job, Message, NodeId, Status};

const MAX_INFLATIONS: usize = 4;

pub(super) struct Host {
    pub config: Arc<Config>,
    pub credentials: Arc<Credentials>,
    pub records: Arc<Records>,
    /// The log that a URL without a path names.
    pub default_log: Arc<Partition>,
    pub topics: Topics,
    peers: Peers<Partition>,
    disk: DiskThreads,
    budgets: Budgets,
    /// The turns for checking a large batch.
    inflations: Budget,
    measures: Measures,
}

/// The largest request that a client may send.
fn request_bytes(config: &Config) -> usize {
    config.limits.batch_bytes.max(config.limits.entry_bytes).min(1 << 30) + ENVELOPE_BYTES
}

impl Host {
    pub fn new(
        config: Arc<Config>,
        credentials: Arc<Credentials>,
        records: Arc<Records>,
        default_log: Arc<Partition>,
        bucket: Option<topics::bucket::Bucket>,
        holds_topics: bool,
    ) -> Result<Self> {
        let (request_bytes, measures) = (request_bytes(&config), Measures::default());
        Ok(Self {
            peers: Peers::new(&config.protocol, request_bytes, &credentials, &default_log, 1),
            topics: Topics::new(
                &config,
                &credentials,
                &records,
                &default_log,
                bucket,
                holds_topics,
            ),
            disk: DiskThreads::start(measures.sync_seconds.clone())?,
            budgets: Budgets::new(request_bytes, Budget::new(config.in_flight_bytes)),
            inflations: Budget::new(MAX_INFLATIONS),
            measures,
            config,
            credentials,
            records,
            default_log,
        })
    }

    /// The address that others reach this node at, as it was configured.
    pub fn address(&self) -> &str {
        &self.config.protocol.peers[&self.config.protocol.id]
    }

    /// `None` until the node belongs to one.
    fn cluster(&self) -> Option<ClusterKey> {
        self.default_cluster().or(self.topics.cluster())
    }

    /// `None` until the node has the default log.
    fn default_cluster(&self) -> Option<ClusterKey> {
        self.default_log.with_record(|it| ClusterKey { cluster: it.cluster.0, log: it.log })
    }

    /// The default log's status, with what is wrong with the node as a whole.
    pub async fn status(&self) -> Result<Status> {
        let mut status = self.default_log.status().await?;
        if self.topics.is_topics_only() {
            (status.ready, status.problem) = (true, None);
        }
        status.has_topics = self.topics.is_in_use();
        let keeps = |cause| format!("node {} keeps its former certificate: {cause}", status.id);
        status.warnings.extend(self.credentials.refusal().map(keeps));
        if let Some(problem) = self.credentials.expired() {
            (status.ready, status.problem) = (false, Some(problem));
        }
        Ok(status)
    }

    /// Closes the links to the peers. The future ends with the last write that was started.
    pub fn stop(&self) -> impl Future<Output = ()> {
        self.peers.disconnect();
        self.disk.stop()
    }
}

impl Services for Host {
    fn send(&self, to: NodeId, address: Arc<str>, message: Message) {
        let lane = if message.is_bulk() { Lane::Bulk } else { Lane::Control };
        self.peers.send(to, address, message, lane);
    }

    fn run(&self, partition: Arc<Partition>, job: Job) -> Result<()> {
        self.disk.run(partition, job)
    }

    fn clock_lead(&self, addresses: Vec<String>) -> BoxFuture<'_, Duration> {
        Box::pin(clocks::lead(self, addresses))
    }
}
