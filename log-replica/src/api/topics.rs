//! The requests of wire version 3, which are about topics. They are answered as the default log's
//! are, with whatever is new inside [`Response::Bytes`].

use std::collections::BTreeMap;

use bytes::Bytes;
use log_core::{Epoch, Offset};
use log_segment::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{ClientRequest, Response, unexpected};
use crate::coordinator::Bookmark;
use crate::net::frame::decode;
use crate::protocol::NodeId;
use crate::topics::{LogKey, TopicId};

/// What to make a topic with, or what to change about one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[must_use]
pub struct TopicOptions {
    pub(crate) partitions: Option<u32>,
    pub(crate) replicas: Option<u32>,
    pub(crate) settings: Vec<(String, String)>,
}

impl TopicOptions {
    /// One partition, up to three replicas, and nothing is ever deleted. For a change: none.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many partitions it has. They can be added and never removed.
    pub fn partitions(self, partitions: u32) -> Self {
        Self { partitions: Some(partitions), ..self }
    }

    /// How many nodes hold each partition.
    pub fn replicas(self, replicas: u32) -> Self {
        Self { replicas: Some(replicas), ..self }
    }

    /// A setting, named and written as for a node: `set("max_age", "7d")`. The value `default`
    /// takes one back.
    pub fn set(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.push((name.into(), value.into()));
        self
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum TopicRequest {
    /// Whatever can be asked of the default log, for one partition.
    Log(LogKey, ClientRequest),
    /// Gives a [`Found`].
    Find(String),
    /// The caller chooses the id, so that a repeat is known as one.
    Create(TopicId, String, TopicOptions),
    Alter(TopicId, String, TopicOptions),
    Delete(TopicId, String),
    List,
    Describe(TopicId, String),
    /// Waits a while for news of some partitions on this node, and gives their epochs and marks.
    Marks(TopicId, KnownMarks),
    Health,
    AddNode(NodeId, String),
    /// Restarts the partitions that have no leader: all, those of a topic, or one.
    Recover(Option<String>, Option<u32>),
    Peer(PeerRequest),
    /// Gives a [`Span`](super::groups::Span), from the partition's leader.
    Span(LogKey, Epoch),
    /// Gives the [`Found`] of the groups' topic, or with `true` first makes that.
    FindGroups(bool),
    // These go to that topic's leader.
    Group(String, crate::groups::Request),
    ListGroups,
    DescribeGroup(String),
    /// Takes the bucket of this URL over, and gives the ids and names of its topics.
    BeginRestore(String),
    RestoreTopic(TopicId),
}

/// What a reader knows of a topic. A higher mark is news to it, and so is a forced recovery.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct KnownMarks {
    /// Partitions in order, each with an epoch and a mark. Without the epoch, only marks count.
    pub known: Vec<(u32, Option<Epoch>, Offset)>,
    /// Any entry in a partition from this one on is news too.
    pub beyond: u32,
}

/// What only a node may ask.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum PeerRequest {
    Describe(TopicId),
    /// Waits until the node's catalog has reached this version.
    Report(u64),
    Inventory(u64),
    /// Which cluster was the node's recovered from?
    Ancestry,
    // A node that does not run the coordinator calls it through one that does.
    Read(String),
    List(String),
    Swap(String, u64, Option<Bytes>),
    Changes(String, Option<Bookmark>),
    /// The epoch, first offset and mark of the node's replicas of these topics.
    Bounds(Vec<TopicId>),
    Span(LogKey, Epoch),
    /// How far all groups have got in one partition. With `None` it asks about every partition, and
    /// the answer may be stale.
    Holds(TopicId, Option<u32>),
    /// The followers that are not in sync, in the partitions that the node leads.
    Lagging,
    /// Gives the bytes of a summary of what the bucket holds, if the node knows that, and if its
    /// bucket has this URL and a deed with this id.
    Published(LogKey, String, u64),
}

/// What a client needs to start using a topic.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Found {
    pub id: TopicId,
    pub nodes: BTreeMap<NodeId, String>,
    /// For each partition, who probably leads it.
    pub leaders: Vec<Option<(NodeId, Epoch)>>,
    /// Whether groups hold its retention back.
    pub drops_applied: bool,
    /// The [number](log_core::Compression::code) of the codec for its batches.
    pub compression: u8,
}

/// One line of the list of topics.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TopicSummary {
    /// Its name.
    pub name: String,
    /// How many partitions it has.
    pub partitions: u32,
    /// How many nodes should hold each.
    pub replicas: u32,
}

/// A topic and its partitions.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TopicStatus {
    /// Its name.
    pub name: String,
    /// How many nodes should hold each partition.
    pub replicas: u32,
    /// The settings that are not at their default, as [`TopicOptions::set`] takes them.
    pub settings: BTreeMap<String, String>,
    /// Every partition, in order.
    pub partitions: Vec<PartitionStatus>,
}

/// One partition, as its replicas see it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PartitionStatus {
    /// Its number.
    pub partition: u32,
    /// The node that takes its appends, if one does.
    pub leader: Option<NodeId>,
    /// The nodes that hold it. While it moves, both the old and the new.
    pub replicas: Vec<NodeId>,
    /// Those that vote and keep up, as far as the leader knows.
    pub in_sync: Vec<NodeId>,
    /// Whether any replica has answered. If none has, the offsets are zero.
    pub reachable: bool,
    /// The first offset that can be read.
    pub first_offset: Offset,
    /// The offset after the last committed entry.
    pub high_watermark: Offset,
}

/// All the topics of a cluster, in figures.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TopicsStatus {
    /// How many topics there are. This and the next leave out the internal ones.
    pub topics: usize,
    /// How many partitions they have in all.
    pub partitions: usize,
    /// How many partitions take no appends. This and the next two count the internal ones too.
    pub without_leader: usize,
    /// How many have fewer replicas in sync than their topic asks for.
    pub under_replicated: usize,
    /// How many are being moved to another node or leader.
    pub moving: usize,
    /// How many entries those moves have still to copy.
    pub entries_to_copy: u64,
    /// About how many bytes of entries the bucket still lacks. `None` if the cluster has none.
    #[serde(default)]
    pub bucket_lag_bytes: Option<u64>,
    /// Every node that can hold partitions.
    pub nodes: Vec<NodeStatus>,
}

/// One node's share of the topics.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeStatus {
    /// Its id.
    pub id: NodeId,
    /// Its address.
    pub address: String,
    /// Its zone, if it was given one.
    pub zone: Option<String>,
    /// Whether it holds neither the default log nor a vote in the coordinator.
    pub topics_only: bool,
    /// Whether it is being drained, to be removed.
    pub leaving: bool,
    /// Whether it has answered.
    pub reachable: bool,
    /// How many partitions it holds.
    pub replicas: usize,
    /// How many of those it leads.
    pub leaders: usize,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Health {
    pub status: TopicsStatus,
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

/// A partition that a forced recovery has restarted. Its text is meant for the operator.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PartitionRecovery {
    /// Its topic.
    pub topic: String,
    /// Its number.
    pub partition: u32,
    /// The node with the greatest copy. `None` if no node that answered had one, or the bucket had more.
    pub node: Option<NodeId>,
    /// Whether it goes on from what its bucket holds.
    #[serde(default)]
    pub from_bucket: bool,
    /// Where that copy ends. Entries that were acknowledged from here on are lost.
    pub next_offset: Offset,
}

impl std::fmt::Display for PartitionRecovery {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { topic, partition, node, from_bucket, next_offset } = self;
        match node {
            None if *from_bucket => write!(
                f,
                "{topic}/{partition} restarts from the bucket. Any entries that were acknowledged \
                 from offset {next_offset} on are lost."
            ),
            Some(node) => write!(
                f,
                "{topic}/{partition} restarts from the copy on node {node}. Any entries that were \
                 acknowledged from offset {next_offset} on are lost."
            ),
            None => write!(f, "{topic}/{partition} restarts empty. All its entries are lost."),
        }
    }
}

/// A partition that has been brought back from a bucket.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RestoredPartition {
    /// Its topic.
    pub topic: String,
    /// Its number.
    pub partition: u32,
    /// How many nodes hold it: as many as before, or all if there are fewer now.
    pub replicas: u32,
    /// The first offset that can be read.
    pub first_offset: Offset,
    /// Where the bucket ended. Entries that were acknowledged from here on are lost.
    pub next_offset: Offset,
}

fn unencodable(cause: impl ToString) -> Error {
    Error::new(ErrorKind::Io, cause)
}

impl Response {
    /// A value whose form is fixed by the wire version.
    pub fn packed(value: &impl Serialize) -> Result<Self> {
        Ok(Self::Bytes(postcard::to_stdvec(value).map_err(unencodable)?.into()))
    }

    pub fn unpack<T: DeserializeOwned>(self) -> Result<T> {
        let Self::Bytes(bytes) = self else { return Err(unexpected()) };
        decode(&bytes).map_err(|_| unexpected())
    }

    /// A report, which goes by name so that it can gain fields.
    pub fn report(value: &impl Serialize) -> Result<Self> {
        Ok(Self::Bytes(serde_json::to_vec(value).map_err(unencodable)?.into()))
    }

    pub fn into_report<T: DeserializeOwned>(self) -> Result<T> {
        let Self::Bytes(bytes) = self else { return Err(unexpected()) };
        serde_json::from_slice(&bytes).map_err(|_| unexpected())
    }
}
