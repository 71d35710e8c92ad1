//! What a node says of consumer groups.

use log_core::{Epoch, Offset};
use serde::{Deserialize, Serialize};

/// A partition, as its confirmed leader sees it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Span {
    pub epoch: Epoch,
    /// No trim that has been decided on goes past this.
    pub start: Offset,
    pub mark: Offset,
    /// Where the epoch that was asked about ended, or else the mark.
    pub end_of_epoch: Offset,
}

/// One line of the list of groups.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GroupSummary {
    /// Its name.
    pub name: String,
    /// How many members it has.
    pub members: usize,
    /// The topics that it reads, or has offsets in.
    pub topics: Vec<String>,
}

/// A consumer group, with its members and offsets.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GroupDescription {
    /// Its name.
    pub name: String,
    /// Its members, in order of id.
    pub members: Vec<GroupMember>,
    /// Every partition of its topics, in order of topic and number.
    pub partitions: Vec<GroupPartition>,
}

/// A member of a consumer group.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GroupMember {
    /// Its name, and a suffix that is new at each join.
    pub id: String,
    /// The topics that it reads.
    pub topics: Vec<String>,
}

/// Where a group stands in one partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GroupPartition {
    /// The partition's topic.
    pub topic: String,
    /// Its number.
    pub partition: u32,
    /// The next offset to handle. Without one, the group starts at the first entry.
    pub offset: Option<Offset>,
    /// How far that is below the high-water mark. `None` if no replica has answered.
    pub lag: Option<u64>,
    /// The id of the member that owns it.
    pub member: Option<String>,
    /// The text that was committed with the offset.
    pub metadata: String,
}
