//! What members say to each other. Any message may be lost, repeated or late without harm.

use std::time::Duration;

use bytes::Bytes;
use log_core::{Epoch, LogId, Offset, Position};
use serde::{Deserialize, Serialize};

use super::record::{ClusterId, Identity, NodeId, VersionedRecord};

/// A message from one member's protocol to another's.
///
/// Its serde form belongs to wire version 1. A transport of your own must compare versions itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    pub(super) sender: Sender,
    pub(super) body: Body,
}

impl Message {
    /// The member that sent it.
    pub fn from(&self) -> NodeId {
        self.sender.id
    }

    /// Whether it belongs to a stream of entries or of a checkpoint. Such messages go fastest in
    /// order. The others are small and urgent, and should have a connection of their own.
    pub fn is_bulk(&self) -> bool {
        matches!(self.body, Body::Entries(_) | Body::Base(_) | Body::Mend { .. })
    }

    /// How many bytes of entries or checkpoint it carries.
    pub fn payload_len(&self) -> usize {
        match &self.body {
            Body::Entries(entries) => entries.batches.len(),
            Body::Base(base) => base.chunk.len() + base.start.as_ref().map_or(0, Bytes::len),
            Body::Mend { batches, .. } => batches.len(),
            _ => 0,
        }
    }
}

/// Who sent a message, and how much they knew.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Sender {
    pub id: NodeId,
    pub identity: Identity,
    pub cluster: Option<ClusterId>,
    /// The version of the sender's record. Whoever has a newer one sends it.
    pub version: u64,
    pub epoch: Epoch,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Body {
    /// Which group do you belong to? The only message that crosses groups, with its answer.
    Hello {
        address: String,
        /// Comes back in the answer.
        run: u64,
    },
    Greeting(Box<Greeting>),
    Record(Box<VersionedRecord>),
    /// Have you lost the leader too?
    Probe,
    Stance(Stance),
    /// Asks for entries, reports progress and, sent to a candidate, is a vote.
    Fetch(Fetch),
    Entries(Entries),
    /// The owner of the epoch is alive.
    Beat {
        round: u64,
    },
    /// A log ending at `of` is not a prefix of the leader's, whose nearest epoch ends at `at`.
    Diverged {
        of: Position,
        at: Position,
    },
    Base(Base),
    /// The owner of the epoch will not lead in it, or no longer does.
    Resigned,
    /// The leader asks this follower to stand at once.
    TakeOver,
    /// Asks any member for batches to repair damage with.
    Damaged {
        from: Offset,
    },
    /// The answer, which is empty if the member cannot help.
    Mend {
        from: Offset,
        batches: Bytes,
        first_offset: Offset,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Greeting {
    /// The run that asked, so that an answer to a former self is not taken for news.
    pub run: u64,
    pub group: Option<VersionedRecord>,
    pub held: Option<Held>,
}

/// The log that a node without a group has in its directory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Held {
    pub log: LogId,
    /// Unknown if the last batch is damaged.
    pub end: Option<Position>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Stance {
    pub has_leader: bool,
    pub can_lead: bool,
    pub position: Position,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Fetch {
    /// Changes when the follower wants the leader to start again from `received`.
    pub session: u64,
    /// The newest round that the follower has heard from the leader.
    pub round: u64,
    pub received: Position,
    pub synced: Position,
    pub mark: Offset,
    /// The offer being downloaded, and how many of its bytes have arrived.
    pub download: Option<(u64, u64)>,
    /// Whether it wants the checkpoint although its log is long enough.
    pub is_stranded: bool,
    pub condition: Condition,
}

/// What a member reports besides its position.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Condition {
    pub damaged: bool,
    pub full: bool,
    pub hung: bool,
    pub retiring: bool,
    pub applied: Offset,
    pub compacted: Offset,
}

impl Condition {
    /// Whether the member could take over as leader and do the work.
    pub fn is_fit(&self) -> bool {
        !(self.damaged || self.full || self.hung || self.retiring)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Entries {
    pub session: u64,
    pub round: u64,
    /// The position that the batches continue, which is on the leader's history.
    pub after: Position,
    pub batches: Bytes,
    /// Whether there is an epoch marker among them.
    pub has_marker: bool,
    pub mark: Offset,
    /// What every member has applied.
    pub applied: Offset,
}

/// A piece of what replaces the entries that the leader has trimmed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Base {
    pub offer: u64,
    /// Where the leader's log starts.
    pub position: Position,
    pub checkpoint: Option<Offset>,
    /// Where `chunk` belongs in the checkpoint.
    pub at: u64,
    pub chunk: Bytes,
    /// The store's snapshot of epochs and producers. It comes with the last chunk.
    pub start: Option<Bytes>,
}

/// A value and when it arrived.
pub(super) type Dated<T> = (T, Duration);
