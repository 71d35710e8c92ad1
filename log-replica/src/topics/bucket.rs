//! What a cluster keeps about itself in its bucket, and the records that bring a partition back from
//! there. Every call blocks.

use std::collections::BTreeMap;

use log_core::{Epoch, LogId};
use log_segment::bucket::{Owner, Prefix, Published};
use log_segment::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::Catalog;
use super::rebuild::EPOCH_GAP;
use super::records::{Label, Topic, TopicId, decode, encode};
use super::steward::first_record;
use crate::groups;
use crate::protocol::{ClusterRecord, NodeId};

/// Says which cluster may publish below a prefix, and which topics a restore brings back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deed {
    /// A random number, which tells apart two stores that nodes reach by the same URL.
    pub id: u64,
    /// The id of the cluster's default log, which a forced recovery keeps.
    pub cluster: LogId,
    /// It rises with each restore.
    pub generation: u64,
    pub topics: BTreeMap<TopicId, Label>,
}

impl Deed {
    pub fn read(prefix: &dyn Prefix) -> Result<Option<Self>> {
        prefix.read()?.map(|(bytes, _)| decode(&bytes)).transpose()
    }

    /// Replaces the stored one with what `change` makes of it.
    pub fn update(
        prefix: &dyn Prefix,
        change: impl Fn(Option<Self>) -> Result<Self>,
    ) -> Result<Self> {
        loop {
            let (bytes, version) = prefix.read()?.unzip();
            let old: Option<Self> = bytes.map(|bytes| decode(&bytes)).transpose()?;
            let new = change(old.clone())?;
            if old.as_ref() == Some(&new) || prefix.write(&encode(&new), version.as_ref())? {
                return Ok(new);
            }
        }
    }

    /// Fails as `Conflict` unless it is that of `cluster`.
    pub fn check(&self, prefix: &dyn Prefix, cluster: LogId) -> Result<()> {
        if self.cluster == cluster {
            return Ok(());
        }
        let message = format!(
            "{} belongs to another cluster, that of the log {}, so nothing is uploaded: choose \
             another prefix, or take this one over with `tidelog restore`",
            prefix.url(),
            self.cluster
        );
        Err(Error::new(ErrorKind::Conflict, message))
    }

    /// Takes in the topics that there are, and drops those that have been deleted. One that the
    /// catalog merely lacks stays, since it may be about to be restored.
    pub fn note(&mut self, live: &BTreeMap<TopicId, Label>, deleted: &[Departed]) {
        for (id, label) in live {
            if self.topics.get(id).is_none_or(|known| known.revision < label.revision) {
                self.topics.insert(*id, label.clone());
            }
        }
        self.topics.retain(|id, _| deleted.iter().all(|it| it.id != *id));
    }

    /// Whether it lists a topic of groups' offsets that has not been deleted.
    pub fn has_groups(&self, catalog: &Catalog) -> bool {
        self.topics.iter().any(|(id, it)| it.name == groups::TOPIC && !catalog.is_deleted(*id))
    }

    /// Who publishes a partition of `topic` in `epoch`.
    pub fn owner(generation: u64, topic: TopicId, epoch: Epoch) -> Owner {
        Owner::new(generation, epoch).of_topic(topic.0)
    }
}

/// A deleted topic that has yet to leave the bucket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Departed {
    pub name: String,
    pub id: TopicId,
    pub partitions: u32,
}

/// The record of a partition whose replicas start where its bucket ends. Its epoch is far above the
/// old ones, so that a reader who has seen later entries is told.
pub fn restored_record(
    topic: &Topic,
    voters: &[NodeId],
    published: &Published,
    random: &mut impl FnMut() -> u64,
) -> ClusterRecord {
    let last = published.owner.epoch.max(published.end.position().epoch);
    let mut record = first_record(topic, voters, random);
    (record.log, record.first_offset) = (published.summary.id(), published.offsets().start);
    record.epoch = Epoch(last.0.saturating_add(EPOCH_GAP));
    record
}
