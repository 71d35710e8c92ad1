//! What a client asks of a node, and what it is answered. Any change here, or to a type that is
//! sent from here, needs a new wire version. Only what is sent by name can gain fields without one.

pub(crate) mod groups;
pub(crate) mod topics;

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use log_core::{Epoch, Limits, LogId, Offset};
use log_segment::{Error, ErrorKind, Stats};
use serde::{Deserialize, Serialize};

use crate::net::handshake::ClusterKey;
use crate::net::{named, printable};
use crate::protocol::{Ack, NodeId, Status};

/// The longest that a node holds a request that waits for news.
pub(crate) const LONG_POLL: Duration = Duration::from_millis(500);
/// The most that one answer carries, unless a single batch is larger.
pub(crate) const CHUNK_BYTES: u32 = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ClientRequest {
    /// With `leading`, waits a while for the node to lead in that epoch or a later one.
    Locate {
        leading: Option<Epoch>,
    },
    Append {
        batch: Bytes,
        ack: Ack,
        pipelined: bool,
    },
    /// Waits a while for the node's mark to reach `mark`. No `from` means the first offset.
    Read {
        from: Option<Offset>,
        max_bytes: u32,
        mark: Offset,
    },
    ConfirmMark,
    OffsetAt(i64),
    LastSequence(u64),
    Stats,
    Status,
    Describe,
    ReadForRepair {
        from: Offset,
        max_bytes: u32,
    },
    ReadCheckpoint {
        offset: Offset,
        position: u64,
        max_bytes: u32,
    },
    Cursor(String),
    Cursors,
    /// `expected: Some(None)` requires that there is no such cursor. `to: None` deletes it.
    MoveCursor {
        name: String,
        expected: Option<Option<Offset>>,
        to: Option<Offset>,
    },
    Trim(Offset),
    Retain {
        max_bytes: Option<u64>,
        max_age: Option<Duration>,
        drop_applied: bool,
        pass_cursors: bool,
    },
    AddMember(NodeId, String),
    MoveMember(NodeId, String),
    RemoveMember(NodeId),
    TransferLeader(NodeId),
}

impl ClientRequest {
    pub fn needs_admin(&self) -> bool {
        matches!(
            self,
            Self::Trim(_)
                | Self::Retain { .. }
                | Self::AddMember(..)
                | Self::MoveMember(..)
                | Self::RemoveMember(_)
                | Self::TransferLeader(_)
        )
    }

    pub fn has_bulky_answer(&self) -> bool {
        matches!(
            self,
            Self::Read { .. }
                | Self::ReadForRepair { .. }
                | Self::ReadCheckpoint { .. }
                | Self::Stats
                | Self::Describe
                | Self::Cursors
        )
    }

    /// Whether an attempt that got no answer may have changed something.
    pub fn changes_state(&self) -> bool {
        self.needs_admin() || matches!(self, Self::Append { .. } | Self::MoveCursor { .. })
    }
}

/// What a node knows of its cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeInfo {
    pub cluster: Option<ClusterKey>,
    pub epoch: Epoch,
    pub leads: bool,
    pub has_leader: bool,
    pub addresses: Vec<String>,
    #[serde(with = "named")]
    pub limits: Limits,
    pub mark: Offset,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Chunk {
    pub log: LogId,
    pub from: Offset,
    /// May begin before `from` and end after `mark`.
    pub batches: Bytes,
    pub mark: Offset,
    pub has_leader: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Response {
    Done,
    NodeInfo(NodeInfo),
    Appended(Range<Offset>),
    Chunk(Chunk),
    Offset(Offset),
    Number(Option<u64>),
    Stats(#[serde(with = "named")] Box<Stats>),
    /// With why the coordinator is not as it should be, if it is not.
    Status(#[serde(with = "named")] Box<Status>, Option<String>),
    Bytes(Bytes),
    Cursors(Vec<(String, Offset)>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Failure {
    /// Nothing was done.
    NotLeader,
    Gone {
        asked: Offset,
        first_offset: Offset,
    },
    Error {
        kind: u8,
        message: String,
    },
}

pub(crate) type Answer = Result<Response, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        // A node that is closing is, to its clients, one that cannot serve them now.
        let kind = match error.kind() {
            ErrorKind::Closed => ErrorKind::Unavailable,
            kind => kind,
        };
        Self::Error { kind: kind.code(), message: error.to_string() }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::NotLeader => Self::new(ErrorKind::Unavailable, "the cluster has no leader"),
            Failure::Gone { asked, first_offset } => Self::gone(asked, first_offset),
            Failure::Error { kind, message } => {
                Self::new(ErrorKind::from_code(kind).unwrap_or(ErrorKind::Io), printable(&message))
            }
        }
    }
}

/// The error for an answer of the wrong shape.
pub(crate) fn unexpected() -> Error {
    Error::new(ErrorKind::Unsupported, "the node answered another question than was asked")
}
