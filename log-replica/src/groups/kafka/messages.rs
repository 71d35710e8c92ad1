//! What Kafka's clients ask of the group coordinator, and what it answers.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use log_core::Epoch;
use serde::{Deserialize, Serialize};

use crate::groups::MemberId;
use crate::topics::LogKey;

/// Whether the caller may read the topic of this name.
pub type Rights<'a> = &'a dyn Fn(&str) -> bool;

/// Why a request is refused, in Kafka's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// Another node coordinates the groups, or this one has stopped to.
    NotCoordinator,
    CoordinatorNotAvailable,
    InvalidGroupId,
    InvalidRequest,
    InvalidSessionTimeout,
    InvalidRegularExpression,
    UnsupportedAssignor,
    UnsupportedVersion,
    GroupAuthorizationFailed,
    TopicAuthorizationFailed,
    GroupIdNotFound,
    NonEmptyGroup,
    InconsistentGroupProtocol,
    UnknownMemberId,
    IllegalGeneration,
    RebalanceInProgress,
    FencedInstanceId,
    UnreleasedInstanceId,
    FencedMemberEpoch,
    StaleMemberEpoch,
    UnknownTopicOrPartition,
    GroupSubscribedToTopic,
    OffsetMetadataTooLarge,
    /// It would pass one of the limits. Kafka's code for that depends on the request.
    LimitReached,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupError {
    pub code: Code,
    pub message: String,
}

impl Code {
    pub fn because(self, message: impl Into<String>) -> GroupError {
        GroupError { code: self, message: message.into() }
    }
}

/// Who a member is, for operators.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientInfo {
    pub id: String,
    pub host: String,
}

/// The member that a request claims to come from.
#[derive(Clone, Debug)]
pub struct Sender {
    /// Empty if it has none.
    pub member: MemberId,
    /// That of a static member.
    pub instance: Option<String>,
    /// Its generation or member epoch. Negative if it has none.
    pub epoch: i32,
}

impl Sender {
    /// A tool, or a consumer that chooses its own partitions.
    pub fn is_outsider(&self) -> bool {
        self.epoch < 0 && self.member.is_empty() && self.instance.is_none()
    }
}

#[derive(Clone, Debug)]
pub struct Join {
    pub sender: Sender,
    pub client: ClientInfo,
    /// A random number, from which a new member's id is made.
    pub nonce: u128,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    pub protocol_type: String,
    /// Each with its metadata, the preferred one first.
    pub protocols: Vec<(String, Bytes)>,
    /// Whether the client understands [`Reply::MemberIdRequired`].
    pub can_repeat_with_id: bool,
    /// Whether the client understands [`Joined::skips_assignment`].
    pub can_skip_assignment: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Joined {
    pub member: MemberId,
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: MemberId,
    /// The leader has come back to a generation that has its assignments already.
    pub skips_assignment: bool,
    /// For the leader alone: each member with its instance id and its metadata.
    pub members: Vec<(MemberId, Option<String>, Bytes)>,
}

#[derive(Clone, Debug)]
pub struct SyncRequest {
    pub sender: Sender,
    pub protocol_type: Option<String>,
    pub protocol: Option<String>,
    /// From the leader alone.
    pub assignments: Vec<(String, Bytes)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Synced {
    pub protocol_type: String,
    pub protocol: String,
    pub assignment: Bytes,
}

/// The topics that a pattern matches and the member may read.
#[derive(Clone, Debug)]
pub struct Matches {
    pub pattern: String,
    /// That of the [`Directory`](super::Directory) that they were found in.
    pub version: u64,
    pub topics: BTreeSet<String>,
}

/// A field is `None` if it has not changed.
#[derive(Clone, Debug)]
pub struct ConsumerHeartbeat {
    /// Epoch 0 joins, -1 leaves, and -2 is a static member that will be back.
    pub sender: Sender,
    pub client: ClientInfo,
    /// A random number, from which a new member's id is made if it brings none.
    pub nonce: u128,
    pub rack: Option<String>,
    pub rebalance_timeout: Option<Duration>,
    pub topics: Option<BTreeSet<String>>,
    /// An empty one ends the subscription by pattern.
    pub pattern: Option<String>,
    /// The driver adds these when [`View::unmatched_pattern`](super::View::unmatched_pattern) asks.
    pub matches: Option<Matches>,
    pub assignor: Option<String>,
    pub owned: Option<BTreeSet<LogKey>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConsumerReply {
    pub member: MemberId,
    pub epoch: i32,
    pub heartbeat_interval: Duration,
    /// All that the member is to own, unless it knows that already.
    pub assignment: Option<BTreeSet<LogKey>>,
}

#[derive(Clone, Debug)]
pub struct OffsetCommit {
    pub partition: i32,
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: String,
    /// The partition's present epoch, which the driver adds. It stands in for a missing one.
    pub current_epoch: Epoch,
}

#[derive(Clone, Debug)]
pub enum Request {
    Join(Join),
    Sync(SyncRequest),
    Heartbeat(Sender),
    Leave(Vec<Sender>),
    ConsumerHeartbeat(ConsumerHeartbeat),
    Commit {
        sender: Sender,
        /// Whether the request is new enough to carry a member epoch.
        knows_member_epochs: bool,
        topics: Vec<(String, Vec<OffsetCommit>)>,
    },
    DeleteOffsets(Vec<(String, Vec<i32>)>),
    Delete,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Done,
    /// The client is to join again with this id, so that a lost answer leaves no member behind.
    MemberIdRequired(MemberId),
    Joined(Joined),
    Synced(Synced),
    Consumer(ConsumerReply),
    /// The outcome for each member or partition of the request, in order.
    Each(Vec<Result<(), Code>>),
}
