//! Work that waits for the disk, and what comes of it.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use log_core::{Batch, Epoch, Offset, Position};
use log_segment::{CheckpointWriter, Compaction, Damage, Error, Repair};

use super::cleaning::{CleanReport, Plan, RetentionRequest};
use super::message::SnapshotChunk;
use super::record::{NodeId, VersionedRecord};
use super::repair::Step;
use super::snapshot::OpenSnapshot;
use super::storage::Placed;
use super::trash::{Discarded, Guarded};

/// Disk work for [`Store::run`](super::Store::run). Jobs may run at once and in any order.
pub struct Job(pub(super) Work);

/// The result of a [`Job`], for [`Protocol::handle_done`](super::Protocol::handle_done).
pub struct Done(pub(super) Outcome);

pub(super) enum Work {
    Write(Write),
    /// Writes the mark, which has been raised to this, to the directory.
    RecordMark(Offset),
    Read {
        epoch: Epoch,
        peer: NodeId,
        after: Position,
        max_bytes: usize,
    },
    ReadSnapshot {
        epoch: Epoch,
        peer: NodeId,
        /// The snapshot to go on with, or the id for a new one.
        snapshot: Result<Arc<OpenSnapshot>, u64>,
        at: u64,
        max_bytes: usize,
    },
    ReadForRepair {
        peer: NodeId,
        from: Offset,
        max_bytes: usize,
    },
    Repair {
        damage: Damage,
        repair: Option<Guarded<Repair>>,
        batches: Bytes,
    },
    Scrub {
        from: Offset,
        max_bytes: usize,
    },
    CheckCheckpoint,
    Discard(Discarded),
    Clean(Plan),
    /// Works out where the plan's retention would have the log start.
    PlanRetention(RetentionRequest, Plan),
    Compact {
        compaction: Compaction,
        tombstones_below: Offset,
    },
    /// Packs one sealed segment.
    Pack,
}

/// Work on the log's end or the fence, of which one runs at a time.
pub(super) enum Write {
    Sync,
    /// Records the cluster in the node's file, and opens the log if this is the first time.
    Save(Arc<VersionedRecord>),
    Begin(Epoch),
    /// Queues a client's batch that needs the disk to get in, or is large.
    Submit(Batch),
    Append(Bytes),
    Cut(Position),
    Reset,
    Snapshot {
        chunk: Box<SnapshotChunk>,
        writer: Option<Guarded<CheckpointWriter>>,
        keeps_log: bool,
    },
}

pub(super) enum Outcome {
    Written(Written, Result<(), Error>),
    Submitted(Result<Placed, Error>),
    MarkRecorded(Result<Offset, Error>),
    Read {
        epoch: Epoch,
        peer: NodeId,
        after: Position,
        result: Result<(Bytes, Position), Error>,
    },
    ReadSnapshot {
        epoch: Epoch,
        peer: NodeId,
        result: Result<(Arc<OpenSnapshot>, SnapshotChunk), Error>,
    },
    ReadForRepair {
        peer: NodeId,
        from: Offset,
        batches: Bytes,
    },
    Repaired(Result<Step, Error>),
    Scrubbed(Result<Option<Offset>, Error>),
    /// With the offset of the newest checkpoint, if that is damaged.
    CheckpointChecked(Result<Option<Offset>, Error>),
    Cleaned(Result<CleanReport, Error>),
    RetentionPlanned(RetentionRequest, Result<Offset, Error>),
    Compacted(Result<(), Error>),
    /// With whether there was a segment that could be packed.
    Packed(Result<bool, Error>),
    Discarded,
    /// The log could not be opened for the job.
    Failed(Error),
}

pub(super) enum Written {
    Sync,
    Save(Arc<VersionedRecord>),
    Begin(Epoch),
    Append,
    Cut,
    Reset,
    Chunk {
        snapshot: u64,
        writer: Option<Guarded<CheckpointWriter>>,
    },
    /// With the offset of the checkpoint that came.
    Install(Option<Offset>),
}

// A driver may share both between threads, so nothing that they hold may take that away.
const _: () = {
    const fn is_shareable<T: Send + Sync>() {}
    is_shareable::<Job>();
    is_shareable::<Done>();
};

impl Job {
    /// Whether this is the sync that commits wait for. At most one is outstanding.
    pub fn is_sync(&self) -> bool {
        matches!(self.0, Work::Write(Write::Sync))
    }

    /// Whether it changes the log's end or the fence, as a sync does. At most one such job is
    /// outstanding, and commits wait for it, so it should not queue behind the others.
    pub fn is_write(&self) -> bool {
        matches!(self.0, Work::Write(_))
    }

    /// Whether it reads committed entries for a follower.
    pub(crate) fn is_catching_up(&self, mark: Offset) -> bool {
        matches!(self.0, Work::Read { after, .. } if after.offset < mark)
    }

    /// A word for what the job does, for logs and traces.
    pub fn name(&self) -> &'static str {
        match self.0 {
            Work::Write(Write::Sync) => "sync",
            Work::Write(Write::Save(_)) => "fence",
            Work::Write(Write::Begin(_)) => "begin",
            Work::Write(Write::Submit(_) | Write::Append(_)) => "append",
            Work::Write(Write::Cut(_)) => "cut",
            Work::Write(Write::Reset) => "reset",
            Work::Write(Write::Snapshot { .. }) => "install",
            Work::RecordMark(_) => "mark",
            Work::Read { .. } | Work::ReadSnapshot { .. } | Work::ReadForRepair { .. } => "read",
            Work::Repair { .. } => "repair",
            Work::Scrub { .. } | Work::CheckCheckpoint => "scrub",
            Work::Clean(_) | Work::PlanRetention(..) | Work::Discard(_) => "clean",
            Work::Compact { .. } => "compact",
            Work::Pack => "pack",
        }
    }
}

impl Done {
    /// The result of a sync that the node's journal has made.
    pub(crate) fn synced() -> Self {
        Self(Outcome::Written(Written::Sync, Ok(())))
    }

    /// The bytes of entries that the job has read from the disk for a follower.
    pub(crate) fn bytes_read(&self) -> usize {
        match &self.0 {
            Outcome::Read { result: Ok((batches, _)), .. } => batches.len(),
            _ => 0,
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job({})", self.name())
    }
}

impl fmt::Debug for Done {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Done").finish_non_exhaustive()
    }
}
