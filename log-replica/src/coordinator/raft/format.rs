//! What raft stores and sends, as types of our own, and the conversions to openraft's.
//!
//! These fix the bytes of the journal and of the wire. openraft is built without serde, so a new
//! version of it can change no byte: at most it makes a conversion here fail to compile.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::raft::{self, TransferLeaderError};
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotOf, VoteOf};
use openraft::{BasicNode, EntryPayload, SnapshotMeta, StoredMembership};
use serde::{Deserialize, Serialize};

use super::Types;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Vote {
    pub term: u64,
    pub node: u64,
    pub committed: bool,
}

/// An entry's place, and the leader that wrote it. They compare as raft compares logs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct EntryId {
    pub term: u64,
    pub node: u64,
    pub index: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Membership {
    /// Two sets while the voters are changing.
    pub voters: Vec<BTreeSet<u64>>,
    /// Of voters and learners, by identity.
    pub addresses: BTreeMap<u64, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SwapCommand {
    pub name: String,
    pub expected: u64,
    pub value: Option<Bytes>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Payload {
    Blank,
    Swap(SwapCommand),
    Membership(Membership),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub id: EntryId,
    pub payload: Payload,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub last: Option<EntryId>,
    /// The last membership, and the entry that brought it.
    pub membership: (Option<EntryId>, Membership),
    /// Always empty.
    pub name: String,
    pub table: Bytes,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct AppendRequest {
    pub vote: Vote,
    pub after: Option<EntryId>,
    pub entries: Vec<Entry>,
    pub committed: Option<EntryId>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum AppendResponse {
    Success,
    PartialSuccess(Option<EntryId>),
    Conflict,
    HigherVote(Vote),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct VoteRequest {
    pub vote: Vote,
    pub last: Option<EntryId>,
    pub is_transfer: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct VoteResponse {
    pub vote: Vote,
    pub is_granted: bool,
    pub last: Option<EntryId>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TransferRequest {
    pub vote: Vote,
    pub to: u64,
    pub last: Option<EntryId>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum TransferRefusal {
    VoteChanged { expected: Vote, actual: Vote },
    LogNotFlushed { expected: Option<EntryId>, actual: Option<EntryId> },
}

impl std::fmt::Display for SwapCommand {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "swap {:?} from version {}", self.name, self.expected)
    }
}

/// Implements `From` both ways between a type of ours and openraft's.
macro_rules! convert {
    ($ours:ty, $theirs:ty, |$a:ident| $to_theirs:expr, |$b:ident| $to_ours:expr) => {
        impl From<$ours> for $theirs {
            fn from($a: $ours) -> Self {
                $to_theirs
            }
        }

        impl From<$theirs> for $ours {
            fn from($b: $theirs) -> Self {
                $to_ours
            }
        }
    };
}

fn some<A: Into<B>, B>(value: Option<A>) -> Option<B> {
    value.map(Into::into)
}

convert!(
    Vote,
    VoteOf<Types>,
    |it| Self { leader_id: LeaderId { term: it.term, node_id: it.node }, committed: it.committed },
    |it| Self { term: it.leader_id.term, node: it.leader_id.node_id, committed: it.committed }
);

convert!(
    EntryId,
    LogIdOf<Types>,
    |it| Self::new(LeaderId { term: it.term, node_id: it.node }, it.index),
    |it| Self { term: it.leader_id.term, node: it.leader_id.node_id, index: it.index }
);

convert!(
    Membership,
    openraft::Membership<u64, BasicNode>,
    |it| {
        let nodes = it.addresses.iter().map(|(id, address)| (*id, BasicNode::new(address)));
        // openraft refuses a membership without voters, which is what a log begins with.
        Self::new(it.voters.clone(), nodes.collect::<BTreeMap<_, _>>())
            .unwrap_or_else(|_| Self::new_with_defaults(it.voters, it.addresses.into_keys()))
    },
    |it| Self {
        voters: it.get_joint_config().clone(),
        addresses: it.nodes().map(|(id, node)| (*id, node.addr.clone())).collect(),
    }
);

convert!(
    Entry,
    EntryOf<Types>,
    |it| Self {
        log_id: it.id.into(),
        payload: match it.payload {
            Payload::Blank => EntryPayload::Blank,
            Payload::Swap(swap) => EntryPayload::Normal(swap),
            Payload::Membership(membership) => EntryPayload::Membership(membership.into()),
        },
    },
    |it| Self {
        id: it.log_id.into(),
        payload: match it.payload {
            EntryPayload::Blank => Payload::Blank,
            EntryPayload::Normal(swap) => Payload::Swap(swap),
            EntryPayload::Membership(membership) => Payload::Membership(membership.into()),
        },
    }
);

convert!(
    Snapshot,
    SnapshotOf<Types, Bytes>,
    |it| {
        let last_membership = StoredMembership::new(some(it.membership.0), it.membership.1.into());
        Self { meta: SnapshotMeta { last_log_id: some(it.last), last_membership }, snapshot: it.table }
    },
    |it| {
        let stored = &it.meta.last_membership;
        let membership = (some(*stored.log_id()), stored.membership().clone().into());
        Self { last: some(it.meta.last_log_id), membership, name: String::new(), table: it.snapshot }
    }
);

convert!(
    AppendRequest,
    raft::AppendEntriesRequest<Types>,
    |it| Self {
        vote: it.vote.into(),
        prev_log_id: some(it.after),
        entries: it.entries.into_iter().map(Into::into).collect(),
        leader_commit: some(it.committed),
    },
    |it| Self {
        vote: it.vote.into(),
        after: some(it.prev_log_id),
        entries: it.entries.into_iter().map(Into::into).collect(),
        committed: some(it.leader_commit),
    }
);

convert!(
    AppendResponse,
    raft::AppendEntriesResponse<Types>,
    |it| match it {
        AppendResponse::Success => Self::Success,
        AppendResponse::PartialSuccess(last) => Self::PartialSuccess(some(last)),
        AppendResponse::Conflict => Self::Conflict,
        AppendResponse::HigherVote(vote) => Self::HigherVote(vote.into()),
    },
    |it| match it {
        raft::AppendEntriesResponse::Success => Self::Success,
        raft::AppendEntriesResponse::PartialSuccess(last) => Self::PartialSuccess(some(last)),
        raft::AppendEntriesResponse::Conflict => Self::Conflict,
        raft::AppendEntriesResponse::HigherVote(vote) => Self::HigherVote(vote.into()),
    }
);

convert!(
    VoteRequest,
    raft::VoteRequest<Types>,
    |it| Self {
        vote: it.vote.into(),
        last_log_id: some(it.last),
        leadership_transfer: it.is_transfer
    },
    |it| Self {
        vote: it.vote.into(),
        last: some(it.last_log_id),
        is_transfer: it.leadership_transfer
    }
);

convert!(
    VoteResponse,
    raft::VoteResponse<Types>,
    |it| Self { vote: it.vote.into(), vote_granted: it.is_granted, last_log_id: some(it.last) },
    |it| Self { vote: it.vote.into(), is_granted: it.vote_granted, last: some(it.last_log_id) }
);

convert!(
    TransferRequest,
    raft::TransferLeaderRequest<Types>,
    |it| Self::new(it.vote.into(), it.to, some(it.last)),
    |it| Self {
        vote: (*it.from_leader()).into(),
        to: *it.to_node_id(),
        last: some(it.last_log_id().copied()),
    }
);

convert!(
    TransferRefusal,
    TransferLeaderError<Types>,
    |it| match it {
        TransferRefusal::VoteChanged { expected, actual } => {
            Self::VoteChanged { expected: expected.into(), actual: actual.into() }
        }
        TransferRefusal::LogNotFlushed { expected, actual } => {
            Self::LogNotFlushed { expected: some(expected), actual: some(actual) }
        }
    },
    |it| match it {
        TransferLeaderError::VoteChanged { expected, actual } => {
            Self::VoteChanged { expected: expected.into(), actual: actual.into() }
        }
        TransferLeaderError::LogNotFlushed { expected, actual } => {
            Self::LogNotFlushed { expected: some(expected), actual: some(actual) }
        }
    }
);
