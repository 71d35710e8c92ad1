//! What the groups' topic stores. Each entry replaces the one before with its key.
//!
//! Any prefix of the entries is a valid state: a group comes before its parts and goes after them,
//! and a partition's old owner is stored without it before its new owner is stored with it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use log_segment::Result;
use serde::{Deserialize, Serialize};

use super::kafka::{self, Seat, classic, consumer};
use super::messages::{Committed, Grant, MemberId, Timeouts};
use crate::topics::{LogKey, TopicId, decode, encode};

/// An entry's key is a group's name and one of these.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Part {
    Header,
    Subscription(TopicId),
    Member(MemberId),
    Offset(LogKey),
    /// Which of Kafka's protocols the group uses, and its state in that.
    KafkaHeader,
    ClassicMember(Seat),
    ConsumerMember(Seat),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Header {
    /// The last epoch that was given out, unless a member has a later one.
    pub epoch: u64,
    pub expire_after: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Subscription {
    pub name: String,
    /// Since when no member reads it, in Unix milliseconds.
    pub unused_since: Option<i64>,
    /// It comes from the catalog.
    #[serde(skip)]
    pub partitions: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Member {
    /// It rises with every change of `owned`.
    pub epoch: u64,
    pub topics: BTreeSet<TopicId>,
    pub timeouts: Timeouts,
    pub owned: BTreeMap<LogKey, Grant>,
}

/// A group's offset in one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredOffset {
    /// What our own members go by.
    pub committed: Committed,
    /// The offset and the leader epoch, if a Kafka client has sent them. Either may be negative.
    pub as_sent: Option<(i64, i32)>,
}

impl From<Committed> for StoredOffset {
    fn from(committed: Committed) -> Self {
        Self { committed, as_sent: None }
    }
}

/// One entry of the topic.
#[derive(Clone, Debug)]
pub struct Record {
    pub key: Bytes,
    /// `None` for a tombstone.
    pub value: Option<Bytes>,
}

impl Record {
    pub(super) fn put(group: &str, part: Part, value: &impl Serialize) -> Self {
        Self { key: encode(&(group, part)), value: Some(encode(value)) }
    }

    pub(super) fn delete(group: &str, part: Part) -> Self {
        Self { key: encode(&(group, part)), value: None }
    }
}

#[derive(Debug, Default)]
pub(super) struct Stored {
    pub header: Option<Header>,
    pub topics: BTreeMap<TopicId, Subscription>,
    pub members: BTreeMap<MemberId, Member>,
    pub offsets: BTreeMap<LogKey, StoredOffset>,
    pub kafka: Option<kafka::Header>,
    pub classic: BTreeMap<Seat, classic::Member>,
    pub consumers: BTreeMap<Seat, consumer::Member>,
}

/// The groups as the topic has them, built by replaying it.
#[derive(Debug, Default)]
pub struct Snapshot(pub(super) BTreeMap<Arc<str>, Stored>);

impl Snapshot {
    pub fn apply(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
            match value {
                Some(value) => map.insert(key, value),
                None => map.remove(&key),
            };
        }
        let (name, part): (Arc<str>, Part) = decode(key)?;
        let group = self.0.entry(name.clone()).or_default();
        match part {
            Part::Header => group.header = value.map(decode).transpose()?,
            Part::Subscription(id) => set(&mut group.topics, id, value.map(decode).transpose()?),
            Part::Member(id) => set(&mut group.members, id, value.map(decode).transpose()?),
            Part::Offset(key) => set(&mut group.offsets, key, value.map(decode).transpose()?),
            Part::KafkaHeader => group.kafka = value.map(decode).transpose()?,
            Part::ClassicMember(seat) => {
                set(&mut group.classic, seat, value.map(decode).transpose()?)
            }
            Part::ConsumerMember(seat) => {
                set(&mut group.consumers, seat, value.map(decode).transpose()?)
            }
        }
        let Stored { header, topics, members, offsets, kafka, classic, consumers } = &*group;
        let parts = topics.len() + members.len() + offsets.len() + classic.len() + consumers.len();
        if header.is_none() && kafka.is_none() && parts == 0 {
            self.0.remove(&name);
        }
        Ok(())
    }
}
