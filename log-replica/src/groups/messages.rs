//! What members and operators ask of the group coordinator, and the limits on that.

use std::sync::Arc;
use std::time::Duration;

use log_core::Position;
use log_segment::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::topics::{LogKey, TopicId};

pub const MAX_GROUPS: usize = 10_000;
pub const MAX_MEMBERS: usize = 1000;
pub const MAX_MEMBERS_IN_ALL: usize = 20_000;
pub const MAX_TOPICS: usize = 100;
/// The partitions of each group's topics, added up over all groups.
pub const MAX_OFFSETS_IN_ALL: usize = 1_000_000;
pub const MAX_METADATA: usize = 4096;
pub const MAX_METADATA_IN_ALL: usize = 64 << 20;
const MAX_NAME: usize = 255;

/// A member makes up a new one each time it joins, so that a join can be repeated.
pub type MemberId = Arc<str>;

/// It does not name the topics, which the caller may not know of.
pub fn not_permitted<T>() -> Result<T> {
    invalid("not permitted: the group uses topics that this client may not read".into())
}

pub(super) fn invalid<T>(message: String) -> Result<T> {
    Err(Error::new(ErrorKind::InvalidInput, message))
}

/// `what` is "group" or "member".
pub fn check_name(what: &str, name: &str) -> Result<()> {
    if (1..=MAX_NAME).contains(&name.len()) && !name.contains(char::is_control) {
        return Ok(());
    }
    let shown: String = name.chars().take(40).collect();
    invalid(format!(
        "{shown:?} cannot be a {what}'s name: use 1 to {MAX_NAME} bytes, and no control characters"
    ))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timeouts {
    /// How long a member may send no heartbeat.
    pub session: Duration,
    /// How long its program may take over entries that it was given.
    pub handler: Duration,
}

impl Timeouts {
    pub fn check(&self) -> Result<()> {
        const LEAST: Duration = Duration::from_millis(200);
        for (name, time, most, text) in [
            ("session_timeout", self.session, 3600, "1h"),
            ("handler_timeout", self.handler, 7 * 86_400, "7d"),
        ] {
            if !(LEAST..=Duration::from_secs(most)).contains(&time) {
                return invalid(format!("{name} must be from 200ms to {text}, not {time:?}"));
            }
        }
        Ok(())
    }

    /// The longest that the answer to a heartbeat is held back for news.
    pub fn hold(&self) -> Duration {
        (self.session / 5).min(Duration::from_secs(1))
    }
}

/// Where a group goes on in one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Committed {
    /// The next offset, with a leader epoch in which the entries before it were as they were read.
    pub position: Position,
    pub metadata: String,
}

/// A topic that a request brings into a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subscribed {
    pub id: TopicId,
    pub name: String,
    /// The node fills this in from its catalog.
    pub partitions: u32,
    /// By partition. A join sets these only if the topic is new to the group.
    pub offsets: Vec<(u32, Position)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Join {
    pub member: MemberId,
    pub topics: Vec<Subscribed>,
    pub timeouts: Timeouts,
    /// How long the group keeps the offsets of a topic that no member reads, if that is to change.
    pub expire_after: Option<Duration>,
}

/// It states only what stays true, so one that is late or repeated does no harm.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Heartbeat {
    pub member: MemberId,
    /// That of the last assignment that the member has had.
    pub epoch: u64,
    /// The partitions that it has given up, each with the epoch of its grant.
    pub released: Vec<(LogKey, u64)>,
    /// Whether the answer may be held back for news.
    pub waits: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Commit {
    pub key: LogKey,
    /// The epoch in which the member was granted the partition.
    pub epoch: u64,
    pub committed: Committed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    Join(Join),
    Heartbeat(Heartbeat),
    /// All of them count, or none.
    Commit(MemberId, Vec<Commit>),
    Leave(MemberId),
    Reset(Subscribed),
    Delete,
}

/// A member's ownership of one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The epoch in which it began.
    pub epoch: u64,
    /// Whether the member is to give the partition up.
    pub is_revoked: bool,
}

/// All that a member owns.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub epoch: u64,
    /// A grant that is new to the member comes with the group's offset, if it has one.
    pub grants: Vec<(LogKey, Grant, Option<Committed>)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Assignment(Assignment),
    /// It has left or timed out, and owns nothing.
    NotAMember,
}
