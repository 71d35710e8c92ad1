//! What the coordinator stores for topics, and under which names.
//!
//! A topic is one record, so that making, changing or deleting it is one swap. Each partition has
//! a [`ClusterRecord`](crate::protocol::ClusterRecord) besides, as the default log has.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use log_segment::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::settings::Settings;
use crate::protocol::NodeId;

const FORMAT: u8 = 1;

/// A random number for one life of a topic. One that is made again under its name has another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TopicId(pub u64);

/// One partition of one life of a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LogKey {
    pub topic: TopicId,
    pub index: u32,
}

impl TopicId {
    pub fn log(self, index: u32) -> LogKey {
        LogKey { topic: self, index }
    }

    pub fn logs(self) -> std::ops::RangeInclusive<LogKey> {
        self.log(0)..=self.log(u32::MAX)
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16).map(Self)
    }
}

impl fmt::Display for TopicId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// All that a topic is, apart from where it is kept. Each replica has a copy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub name: String,
    /// In Unix milliseconds. It tells the later of two topics of one name, if the catalog is lost.
    pub created: i64,
    /// Rises with every change of the rest.
    pub revision: u64,
    pub partitions: u32,
    pub replicas: u32,
    pub settings: Settings,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topic {
    pub id: TopicId,
    pub label: Label,
    /// For each partition, the nodes that should hold it, with the one that should lead first.
    pub targets: Vec<Vec<NodeId>>,
    /// The partitions below this have had a record. One that lacks it has lost it, and is never
    /// given an empty one unasked.
    pub founded: u32,
}

impl Topic {
    pub fn target(&self, index: u32) -> &[NodeId] {
        self.targets.get(index as usize).map_or(&[], Vec::as_slice)
    }

    pub fn first_without_target(&self) -> Option<u32> {
        self.targets.iter().position(Vec::is_empty).map(|index| index as u32)
    }

    pub fn logs(&self) -> impl Iterator<Item = LogKey> + use<> {
        let id = self.id;
        (0..self.label.partitions).map(move |index| id.log(index))
    }
}

/// A deleted topic. Only this lets a node delete the topic's files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tombstone {
    pub id: TopicId,
    /// The nodes that have not said yet that their files are gone.
    pub pending: BTreeSet<NodeId>,
    /// How many partitions it had in the bucket, until they are gone from there.
    pub in_bucket: u32,
}

/// What one name stands for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NameRecord {
    pub live: Option<Arc<Topic>>,
    pub tombstones: Vec<Tombstone>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeEntry {
    pub address: String,
    pub zone: Option<String>,
    /// Whether it holds neither the default log nor a vote in the coordinator.
    pub is_topics_only: bool,
    /// Whether it is being drained, to be removed.
    pub is_leaving: bool,
}

/// The nodes that hold topics. A cluster that has never had a topic has no such record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nodes {
    pub entries: BTreeMap<NodeId, NodeEntry>,
    /// The version of the default log's record that its members were last copied from.
    pub members_version: u64,
    /// After a forced recovery, the nodes that may hold partitions which the catalog lacks.
    pub unheard: BTreeSet<NodeId>,
}

impl Nodes {
    /// Fails while `what` may still come back from a node, so that nothing new hides it.
    pub fn require_all_heard(&self, what: impl fmt::Display) -> Result<()> {
        let Some(id) = self.unheard.first() else { return Ok(()) };
        let message = format!("{what} may be on node {id}: start or remove it");
        Err(Error::new(ErrorKind::Unavailable, message))
    }
}

/// The name of a record, below the cluster's prefix.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Nodes,
    Name(String),
    Log(LogKey),
    Cursor(LogKey, String),
    /// A node writes this to learn when its copy of the catalog has caught up.
    Barrier(NodeId),
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nodes => f.write_str("nodes"),
            Self::Name(name) => write!(f, "name/{name}"),
            Self::Log(key) => write!(f, "log/{}/{}", key.topic, key.index),
            Self::Cursor(key, name) => write!(f, "cursor/{}/{}/{name}", key.topic, key.index),
            Self::Barrier(id) => write!(f, "barrier/{id}"),
        }
    }
}

impl Key {
    /// What the names of the partitions' records start with.
    pub const LOGS: &str = "log/";

    /// `None` for a name that a later release has added.
    pub fn parse(text: &str) -> Option<Self> {
        let log = |topic, index: &str| Some(TopicId::parse(topic)?.log(index.parse().ok()?));
        Some(match *text.splitn(4, '/').collect::<Vec<_>>() {
            ["nodes"] => Self::Nodes,
            ["name", name] => Self::Name(name.into()),
            ["log", topic, index] => Self::Log(log(topic, index)?),
            ["cursor", topic, index, name] => Self::Cursor(log(topic, index)?, name.into()),
            ["barrier", id] => Self::Barrier(NodeId(id.parse().ok()?)),
            _ => return None,
        })
    }
}

pub fn encode(value: &impl Serialize) -> Bytes {
    postcard::to_extend(value, vec![FORMAT]).expect("a record always encodes").into()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    match bytes.split_first().map(|(&format, rest)| (format, postcard::take_from_bytes(rest))) {
        Some((FORMAT, Ok((value, [])))) => Ok(value),
        _ => {
            let message = "this version cannot read a record of the topics: upgrade this node";
            Err(Error::new(ErrorKind::Unsupported, message))
        }
    }
}
