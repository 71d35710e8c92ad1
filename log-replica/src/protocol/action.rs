//! What callers ask of the protocol, and what the protocol asks of its driver.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use log_core::{Batch, Epoch, LogId, Offset};
use log_segment::{Error, ErrorKind, Retention};
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::message::Message;
use super::record::{ClusterId, ClusterRecord, Identity, NodeId};

/// Something for the driver to do or to know.
#[derive(Debug)]
#[non_exhaustive]
pub enum Action {
    /// Send a message. It may be lost, repeated or overtaken; in order is fastest.
    #[non_exhaustive]
    Send {
        /// The peer.
        to: NodeId,
        /// Where to reach it.
        address: Arc<str>,
        /// What to give to its [`handle_message`](super::Protocol::handle_message).
        message: Message,
    },
    /// Give this to [`Store::run`](super::Store::run), on any thread, and the result to
    /// [`handle_done`](super::Protocol::handle_done).
    Run(Job),
    /// The one answer to a request.
    #[non_exhaustive]
    Reply {
        /// The id that came with the request.
        id: RequestId,
        /// How it ended.
        result: Result<Reply, Refusal>,
    },
    /// Read the cluster's record and give it to [`handle_record`](super::Protocol::handle_record).
    ReadRecord,
    /// Store `record` if the coordinator's version is still `expected` (zero: it has none), and
    /// give whatever it then holds to [`handle_record`](super::Protocol::handle_record). After an
    /// error do nothing: the swap is asked for again until its outcome is known.
    #[non_exhaustive]
    SwapRecord {
        /// The version to replace.
        expected: u64,
        /// The new record.
        record: ClusterRecord,
    },
    /// The directory durably belongs to a cluster, and [`Store::log`](super::Store::log) is open.
    /// It comes once in a run.
    #[non_exhaustive]
    Joined {
        /// The cluster.
        cluster: ClusterId,
        /// Its log.
        log: LogId,
        /// The first members, if this node is one and the record may not be stored yet. A
        /// coordinator that lives in the nodes starts with these.
        founders: Option<BTreeMap<Identity, String>>,
    },
    /// [`Protocol::record`](super::Protocol::record) or
    /// [`Protocol::address_of`](super::Protocol::address_of) has changed.
    RecordChanged,
    /// [`Protocol::leader`](super::Protocol::leader) has changed.
    #[non_exhaustive]
    LeaderChanged {
        /// The leader, if one is known.
        leader: Option<NodeId>,
        /// The newest epoch.
        epoch: Epoch,
    },
    /// This leader seems dead. A coordinator that lives in the nodes should now replace it too,
    /// since the election needs a swap.
    Suspect(NodeId),
    /// The log was replaced: an application must restore its state from the newest checkpoint.
    #[non_exhaustive]
    Installed {
        /// Where the log now starts.
        first_offset: Offset,
    },
    /// The protocol has stopped for good. After a failed write, opening the store again may help.
    Failed(Error),
}

/// The driver's name for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// When an append is answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Ack {
    /// Once it is committed.
    #[default]
    Committed,
    /// Once the leader alone has synced it. A failover can lose it.
    Leader,
}

/// What a client or an operator asks of the leader.
#[derive(Debug)]
#[non_exhaustive]
pub enum Request {
    /// Append a batch.
    Append {
        /// The entries, with their producer and condition.
        batch: Batch,
        /// When to answer.
        ack: Ack,
        /// Whether the producer's previous batch is still unanswered. If so this one is refused
        /// unless that one is in the log, so that a refusal never reorders them.
        pipelined: bool,
    },
    /// Get a mark that covers every append committed before this request.
    ConfirmMark,
    /// Get an offset that the log's start is not past, and that no trim asked for so far will
    /// take it past. Like [`Self::ConfirmMark`], it is answered only by a confirmed leader.
    ConfirmStart,
    /// Have every follower show that it is there, so that a [`status`](super::Protocol::status)
    /// after the reply is newer than this request. Any member takes this.
    RollCall,
    /// Drop the entries below an offset on every member. The reply is the new first offset.
    Trim {
        /// The first offset to keep.
        before: Offset,
    },
    /// Trim every member as far as these limits would trim the leader's log.
    Retain(Retention),
    /// Get the offset that [`Self::Retain`] would trim to, and drop nothing.
    PlanRetention(Retention),
    /// Add a learner. It becomes a voter by itself when it has caught up.
    AddMember {
        /// Its id.
        id: NodeId,
        /// Where to reach it.
        address: String,
    },
    /// Change a member's address.
    MoveMember {
        /// Its id.
        id: NodeId,
        /// Where to reach it from now on.
        address: String,
    },
    /// Remove a member. A leader that is to go hands over first, and refuses as not the leader.
    RemoveMember {
        /// Its id.
        id: NodeId,
    },
    /// Make another member the leader.
    TransferLeader {
        /// That member.
        to: NodeId,
    },
    /// Prepare to stop: pass leadership on, and never campaign again. Any member takes this.
    HandOver,
}

impl Request {
    /// The reply of a node that does not lead, if the request needs no leader.
    pub(super) fn without_leading(&self) -> Option<Reply> {
        matches!(self, Self::HandOver | Self::RollCall).then_some(Reply::Done)
    }

    /// Whether it changes nothing, so that a leader can answer it while it hands over.
    pub(super) fn is_question(&self) -> bool {
        matches!(self, Self::ConfirmMark | Self::ConfirmStart | Self::RollCall)
    }
}

/// The answer to a request that succeeded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reply {
    /// The batch is stored.
    #[non_exhaustive]
    Appended {
        /// Its offsets.
        offsets: Range<Offset>,
        /// Whether an earlier attempt had stored it.
        duplicate: bool,
    },
    /// The offset that was asked for.
    Mark(Offset),
    /// The change is made.
    Done,
}

/// The answer to a request that did not succeed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Refusal {
    /// Nothing was done: ask the leader.
    #[non_exhaustive]
    NotLeader {
        /// Its id and address, if known.
        leader: Option<(NodeId, String)>,
    },
    /// Nothing was done by this attempt, unless the kind is `OutcomeUnknown`.
    Error(Error),
}

impl Refusal {
    pub(super) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::Error(Error::new(kind, message.into()))
    }
}
