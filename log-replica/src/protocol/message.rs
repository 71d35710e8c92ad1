//! What members say to each other. Any message may be lost, repeated or late without harm.
//!
//! The serde names are those of wire version 1, which a transport that writes names depends on.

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
        matches!(self.body, Body::Entries(_) | Body::Snapshot(_) | Body::RepairReply { .. })
    }

    /// How many bytes of entries or checkpoint it carries.
    pub fn payload_len(&self) -> usize {
        match &self.body {
            Body::Entries(entries) => entries.batches.len(),
            Body::Snapshot(chunk) => chunk.bytes.len() + chunk.start.as_ref().map_or(0, Bytes::len),
            Body::RepairReply { batches, .. } => batches.len(),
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
    /// Which cluster do you belong to? The only message that crosses clusters, with its answer.
    Hello {
        address: String,
        /// Comes back in the answer.
        run: u64,
    },
    #[serde(rename = "Greeting")]
    HelloReply(Box<HelloReply>),
    Record(Box<VersionedRecord>),
    /// Have you lost the leader too?
    #[serde(rename = "Probe")]
    PreVote,
    #[serde(rename = "Stance")]
    PreVoteReply(PreVoteReply),
    /// Asks for entries, reports progress and, sent to a candidate, is a vote.
    Fetch(Fetch),
    Entries(Entries),
    /// The owner of the epoch is alive.
    #[serde(rename = "Beat")]
    Heartbeat {
        round: u64,
    },
    /// A log ending at `of` is not a prefix of the leader's, whose nearest epoch ends at `at`.
    Diverged {
        of: Position,
        at: Position,
    },
    #[serde(rename = "Base")]
    Snapshot(SnapshotChunk),
    /// The owner of the epoch will not lead in it, or no longer does.
    Resigned,
    /// The leader asks this follower to campaign at once.
    #[serde(rename = "TakeOver")]
    TimeoutNow,
    /// Asks any member for batches to repair damage with.
    #[serde(rename = "Damaged")]
    RepairRequest {
        from: Offset,
    },
    /// The answer, which is empty if the member cannot help.
    #[serde(rename = "Mend")]
    RepairReply {
        from: Offset,
        batches: Bytes,
        first_offset: Offset,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct HelloReply {
    /// From the [`Body::Hello`], so that an answer to an earlier process is not taken as current.
    pub run: u64,
    #[serde(rename = "group")]
    pub versioned: Option<VersionedRecord>,
    pub held: Option<LocalLog>,
}

/// The log that a node without a cluster has in its directory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct LocalLog {
    pub log: LogId,
    /// Unknown if the last batch is damaged.
    pub end: Option<Position>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct PreVoteReply {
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
    /// The snapshot being downloaded, and how many of its bytes have arrived.
    pub download: Option<(u64, u64)>,
    /// Whether it wants the checkpoint although its log is long enough.
    pub is_stranded: bool,
    #[serde(rename = "condition")]
    pub health: Health,
}

/// What a member reports besides its position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Health {
    pub damaged: bool,
    pub full: bool,
    pub hung: bool,
    pub retiring: bool,
    pub applied: Offset,
    pub compacted: Offset,
}

impl Health {
    /// Whether the member could take over as leader and do the work.
    pub fn is_fit(&self) -> bool {
        self.problem().is_none()
    }

    /// The worst that is wrong with it, in words for an operator.
    pub fn problem(&self) -> Option<&'static str> {
        [
            (self.hung, "its disk hangs"),
            (self.full, "its disk is full"),
            (self.damaged, "it is repairing damage"),
            (self.retiring, "it is stopping"),
        ]
        .into_iter()
        .find_map(|(applies, text)| applies.then_some(text))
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
pub(super) struct SnapshotChunk {
    /// Tells the snapshot from any other that the leader has opened.
    #[serde(rename = "offer")]
    pub snapshot: u64,
    /// Where the leader's log starts.
    pub position: Position,
    pub checkpoint: Option<Offset>,
    /// Where `bytes` belong in the checkpoint.
    pub at: u64,
    #[serde(rename = "chunk")]
    pub bytes: Bytes,
    /// The epochs and producers at the log's start. It comes with the last chunk.
    pub start: Option<Bytes>,
}

/// A value and when it arrived.
pub(super) type Dated<T> = (T, Duration);
