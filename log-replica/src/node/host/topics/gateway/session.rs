//! One client's view of the cluster: its nodes and topics, and changes to them.
//!
//! Whatever does not wait is from this node's copy of the catalog, which may be behind.

use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use log_core::{Epoch, Limits};
use log_segment::disk::{Disk, OsDisk};
use log_segment::{ErrorKind, Result};
use tokio::time::{Instant, sleep, timeout};

use super::super::driver::Driver;
use super::super::requests::allow;
use super::super::{admin, members};
use super::{Door, Mode, Shape, Use};
use crate::net::tls::Access;
use crate::node::host::Host;
use crate::protocol::NodeId;
use crate::runtime::{deadline_in, unblock};
use crate::topics::admin::{Presence, default_replicas};
use crate::topics::{LogKey, Machine, Topic, TopicId};

/// How long a client waits for a node that has only just started.
const START_PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

/// A node that serves Kafka's clients.
#[derive(Clone, Debug)]
pub struct Broker {
    pub id: NodeId,
    pub host: String,
    pub port: u16,
    pub zone: Option<String>,
    pub is_up: bool,
}

/// Where a partition is.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    pub leader: Option<NodeId>,
    pub epoch: Epoch,
    /// The one that should lead comes first.
    pub replicas: Vec<NodeId>,
    pub in_sync: Vec<NodeId>,
}

#[derive(Clone)]
pub struct Session {
    pub(super) host: Arc<Host>,
    pub(super) driver: Arc<Driver>,
    pub(super) access: Arc<Access>,
    from: IpAddr,
}

impl Door {
    /// Waits a while until this node serves topics. In a cluster that has had none, this counts as
    /// their first use.
    pub async fn enter(&self) -> Result<Session> {
        let (host, until) = (self.host.clone(), deadline_in(START_PATIENCE));
        let driver = match host.topics.driver() {
            Some(driver) => driver,
            None => loop {
                match members::start(&host).await {
                    Err(error)
                        if error.kind() == ErrorKind::Unavailable && Instant::now() < until =>
                    {
                        sleep(POLL).await;
                    }
                    started => break started?,
                }
            },
        };
        // Just after the start, the other nodes have not been heard yet.
        let patience = host.config.protocol.failure_timeout;
        if driver.started.elapsed() < patience {
            let _ = timeout(patience, admin::await_nodes(&host, &driver)).await;
        }
        Ok(Session { host, driver, access: self.access.clone(), from: self.from })
    }
}

impl Session {
    pub fn node_id(&self) -> NodeId {
        self.host.config.protocol.id
    }

    pub fn client_address(&self) -> IpAddr {
        self.from
    }

    pub fn cluster_id(&self) -> u128 {
        self.host.topics.cluster().map_or(0, |key| key.cluster)
    }

    pub fn limits(&self) -> Limits {
        self.host.config.limits
    }

    pub fn creates_topics_on_first_use(&self) -> bool {
        self.host.config.kafka.auto_create_topics.unwrap_or(true)
    }

    /// What a new topic gets. Neither number is left open.
    pub fn topic_defaults(&self) -> Shape {
        let mut shape = self.host.config.topic_defaults.clone();
        let replicas = self.driver.look(|it| default_replicas(&it.catalog().nodes.value));
        shape.partitions.get_or_insert(1);
        shape.replicas.get_or_insert(replicas);
        shape
    }

    /// A number that no other node or start will give.
    pub fn random(&self) -> u64 {
        OsDisk.random()
    }

    /// Checks the client's right to a topic, and that the name can be one.
    pub fn allow(&self, wanted: Use, topic: &str) -> Result<()> {
        allow(&self.access, wanted, topic)
    }

    /// Does work that may take long, or inflate a batch. Only a few such run at once.
    pub async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let turn = self.host.inflations.take(1).await;
        unblock(move || Ok((work(), turn).0)).await
    }

    /// How many nodes can be given replicas, whether they are up or not.
    pub fn node_count(&self) -> usize {
        let staying = |it: &Machine| {
            it.catalog().nodes.value.entries.values().filter(|it| !it.is_leaving).count()
        };
        self.driver.look(staying)
    }

    /// Those that are up, in order of id. A node that hears no majority may be the one that is cut
    /// off. It lists the others too, or its clients would forget them and stay with it.
    pub fn brokers(&self) -> Vec<Broker> {
        self.driver.look(|machine| {
            let nodes = &machine.catalog().nodes.value.entries;
            let is_up = |id| machine.presence(id) == Presence::Up;
            let is_sure = 2 * nodes.keys().filter(|&&id| is_up(id)).count() > nodes.len();
            let brokers = nodes.iter().filter(|(id, _)| !is_sure || is_up(**id)).filter_map(
                |(&id, entry)| {
                    let address = machine.kafka_address(id)?;
                    let host = crate::net::address::host(address).ok()?.to_owned();
                    let port = address.rsplit_once(':')?.1.parse().ok()?;
                    Some(Broker { id, host, port, zone: entry.zone.clone(), is_up: is_up(id) })
                },
            );
            brokers.collect()
        })
    }

    /// Waits until this node knows of every change to the topics that came before this call.
    pub async fn catch_up(&self) -> Result<()> {
        self.driver.catch_up().await.map(drop)
    }

    /// It checks no right.
    pub fn topic(&self, name: &str) -> Option<Arc<Topic>> {
        self.driver.look(|machine| machine.catalog().named(name).cloned())
    }

    /// It checks no right.
    pub fn topic_by_id(&self, id: TopicId) -> Option<Arc<Topic>> {
        self.driver.look(|machine| machine.catalog().topic(id).cloned())
    }

    /// Those that the client may see, in order of name.
    pub fn topics(&self) -> Vec<Arc<Topic>> {
        let is_seen = |topic: &&Arc<Topic>| self.access.allows(Use::Look, &topic.label.name);
        self.driver.look(|machine| machine.catalog().topics().filter(is_seen).cloned().collect())
    }

    /// The node that leads a partition, as far as this one knows.
    pub fn leader(&self, key: LogKey) -> Option<NodeId> {
        self.driver.look(|machine| machine.view(key).leader)
    }

    /// Where each partition of a topic is.
    pub async fn placements(&self, topic: &Topic) -> Vec<Placement> {
        let lagging = self.driver.in_sync.lagging(&self.driver).await;
        let place = |machine: &Machine, key: LogKey| {
            let (view, target) = (machine.view(key), topic.target(key.index));
            let members = machine.record(key).into_iter().flat_map(|it| it.members.keys());
            let leaving = members.filter(|id| !target.contains(id));
            let replicas = Vec::from_iter(target.iter().chain(leaving).copied());
            let behind = view.leader.and_then(|leader| lagging.get(&leader));
            let keeps_up = |&id: &NodeId| {
                machine.is_live_voter(id, key) && !behind.is_some_and(|it| it.contains(&(key, id)))
            };
            let in_sync = replicas.iter().copied().filter(keeps_up).collect();
            Placement { leader: view.leader, epoch: view.epoch, replicas, in_sync }
        };
        self.driver.look(|machine| topic.logs().map(|key| place(machine, key)).collect())
    }

    /// Makes a topic. Afterwards every node that is up knows of it.
    pub async fn create_topic(&self, name: &str, shape: Shape, mode: Mode) -> Result<TopicId> {
        self.allow(Use::Manage, name)?;
        let id = TopicId(self.random());
        admin::create_as(&self.host, id, name.into(), shape, mode).await?;
        self.spread(mode).await.map(|()| id)
    }

    /// Gives a topic the shape that `next` makes of the one that it has by then.
    pub async fn alter_topic(
        &self,
        topic: &Topic,
        mode: Mode,
        next: impl Fn(Shape) -> Result<Shape>,
    ) -> Result<()> {
        self.allow(Use::Manage, &topic.label.name)?;
        admin::alter_with(&self.host, topic.id, &topic.label.name, mode, next).await?;
        self.spread(mode).await
    }

    pub async fn delete_topic(&self, topic: &Topic) -> Result<()> {
        self.allow(Use::Manage, &topic.label.name)?;
        admin::delete(&self.host, topic.id, &topic.label.name).await
    }

    async fn spread(&self, mode: Mode) -> Result<()> {
        match mode {
            Mode::Apply => admin::spread(&self.host, &self.driver).await,
            Mode::Check => Ok(()),
        }
    }

    /// Waits until each of these partitions has a leader, or the topic is gone.
    pub async fn await_leaders(&self, id: TopicId, mut indexes: Range<u32>) {
        while !indexes.is_empty() && self.topic_by_id(id).is_some() {
            match self.leader(id.log(indexes.start)) {
                Some(_) => indexes.start += 1,
                None => sleep(POLL).await,
            }
        }
    }
}
