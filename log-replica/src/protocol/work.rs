//! What each job does to the log. No decisions are made here.

use std::io::Write as _;
use std::sync::Arc;

use bytes::Bytes;
use log_core::{Offset, Position};
use log_segment::{
    CheckpointWriter, Damage, Error, ErrorKind, Log, Repair, Replica, Source, Start,
};

use super::cleaning::{CleanReport, Plan};
use super::job::{Outcome, Work, Write, Written};
use super::message::SnapshotChunk;
use super::repair::Step;
use super::snapshot::OpenSnapshot;
use super::trash::{Guarded, Trash};

pub(super) fn run(replica: &Replica, trash: &Trash, work: Work) -> Outcome {
    match work {
        Work::Write(write) => self::write(replica, trash, write),
        Work::RecordMark(mark) => {
            Outcome::MarkRecorded(replica.record_high_watermark().map(|()| mark))
        }
        Work::Read { epoch, peer, after, max_bytes } => {
            Outcome::Read { epoch, peer, after, result: read(replica, after, max_bytes) }
        }
        Work::ReadSnapshot { epoch, peer, snapshot, at, max_bytes } => {
            let snapshot = snapshot.or_else(|id| open_snapshot(replica, trash, id));
            let result = snapshot.and_then(|snapshot| read_chunk(snapshot, at, max_bytes));
            Outcome::ReadSnapshot { epoch, peer, result }
        }
        Work::ReadForRepair { peer, from, max_bytes } => {
            let batches = replica.log().read_for_repair(from, max_bytes).unwrap_or_default();
            Outcome::ReadForRepair { peer, from, batches }
        }
        Work::Repair { damage, repair, batches } => {
            Outcome::Repaired(step_repair(replica, trash, &damage, repair, &batches))
        }
        Work::Scrub { from, max_bytes } => Outcome::Scrubbed(replica.scrub(from, max_bytes)),
        Work::CheckCheckpoint => Outcome::CheckpointChecked(replica.check_checkpoint()),
        Work::Discard(discarded) => {
            drop(discarded);
            Outcome::Discarded
        }
        Work::Clean(plan) => Outcome::Cleaned(clean(replica, &plan)),
        Work::PlanRetention(request, plan) => {
            Outcome::RetentionPlanned(request, retained_start(replica, &plan))
        }
        Work::Compact { compaction, tombstones_below } => {
            Outcome::Compacted(replica.is_compaction_due_under(&compaction).and_then(|is_due| {
                match is_due {
                    true => replica.compact(&compaction, tombstones_below),
                    false => Ok(()),
                }
            }))
        }
        Work::Pack => Outcome::Packed(replica.pack_next()),
    }
}

fn write(replica: &Replica, trash: &Trash, write: Write) -> Outcome {
    let (written, result) = match write {
        Write::Submit(batch) => {
            return Outcome::Submitted(replica.log().submit_batch(&batch).map(Into::into));
        }
        Write::Sync => (Written::Sync, replica.sync().map(drop)),
        Write::Save(_) => unreachable!("the store saves its own file"),
        Write::Begin(epoch) => {
            // The sync finds nothing to write, and allocates room for the first appends.
            let begun = replica.begin_epoch(epoch).and_then(|()| replica.sync());
            (Written::Begin(epoch), begun.map(drop))
        }
        Write::Append(batches) => (Written::Append, replica.submit_encoded(&batches).map(drop)),
        Write::Cut(position) => (Written::Cut, replica.cut(position)),
        Write::Reset => (Written::Reset, replica.install(&Start::default(), None)),
        Write::Snapshot { chunk, writer, keeps_log } => {
            let snapshot = chunk.snapshot;
            match (write_chunk(replica, &chunk, writer.map(Guarded::into_inner)), &chunk.start) {
                (Err(error), _) => (Written::Chunk { snapshot, writer: None }, Err(error)),
                (Ok(writer), None) => {
                    (Written::Chunk { snapshot, writer: writer.map(|it| trash.guard(it)) }, Ok(()))
                }
                (Ok(writer), Some(_)) if keeps_log => (
                    Written::Install(chunk.checkpoint),
                    writer.map_or(Ok(()), |writer| writer.commit()),
                ),
                (Ok(writer), Some(start)) => {
                    let start = Start::from_bytes(start);
                    (
                        Written::Install(chunk.checkpoint),
                        start.and_then(|start| replica.install(&start, writer)),
                    )
                }
            }
        }
    };
    Outcome::Written(written, result)
}

/// Where a log that was opened for reading ends, in its last epoch with entries.
pub(super) fn end_of(log: &Log) -> Result<Position, Error> {
    let end = log.high_watermark();
    let mut position = log.describe()?.start().position();
    if end > position.offset {
        let last = log.read_batches(Offset(end.0 - 1), 1)?;
        position = Position::new(end_after(position, &last, log)?.epoch, end);
    }
    Ok(position)
}

pub(super) fn end_after(mut end: Position, batches: &[u8], log: &Log) -> Result<Position, Error> {
    for batch in log_core::batches(batches, log.id()) {
        end = batch.map_err(|error| Error::new(ErrorKind::Damaged, error))?.header().end();
    }
    Ok(end)
}

/// The batches after a position, and the position after them.
fn read(replica: &Replica, after: Position, max_bytes: usize) -> Result<(Bytes, Position), Error> {
    let batches = replica.read_encoded(after, max_bytes)?;
    let end = end_after(after, &batches, replica.log())?;
    Ok((batches, end))
}

fn open_snapshot(replica: &Replica, trash: &Trash, id: u64) -> Result<Arc<OpenSnapshot>, Error> {
    // The start is read first. A trim never passes the newest checkpoint, so the checkpoint that is
    // read afterwards cannot be older than that start.
    let start = replica.start()?;
    let checkpoint = replica.log().latest_checkpoint()?.map(|it| trash.guard(it));
    let (position, start) = (start.position(), start.to_bytes().into());
    Ok(Arc::new(OpenSnapshot { id, position, start, checkpoint }))
}

fn read_chunk(
    snapshot: Arc<OpenSnapshot>,
    at: u64,
    max_bytes: usize,
) -> Result<(Arc<OpenSnapshot>, SnapshotChunk), Error> {
    let (bytes, length) = match &snapshot.checkpoint {
        Some(checkpoint) => (checkpoint.read_at(at, max_bytes)?, checkpoint.size()),
        None => (Bytes::new(), 0),
    };
    let chunk = SnapshotChunk {
        snapshot: snapshot.id,
        position: snapshot.position,
        checkpoint: snapshot.checkpoint.as_ref().map(|checkpoint| checkpoint.offset()),
        at,
        start: (at.saturating_add(bytes.len() as u64) >= length).then(|| snapshot.start.clone()),
        bytes,
    };
    Ok((snapshot, chunk))
}

fn write_chunk(
    replica: &Replica,
    chunk: &SnapshotChunk,
    writer: Option<CheckpointWriter>,
) -> Result<Option<CheckpointWriter>, Error> {
    let Some(offset) = chunk.checkpoint else { return Ok(None) };
    let mut writer = writer.map_or_else(|| replica.incoming_checkpoint(offset), Ok)?;
    writer.write_all(&chunk.bytes).map_err(Error::from)?;
    Ok(Some(writer))
}

fn step_repair(
    replica: &Replica,
    trash: &Trash,
    damage: &Damage,
    repair: Option<Guarded<Repair>>,
    batches: &[u8],
) -> Result<Step, Error> {
    let mut repair = repair.map_or_else(|| replica.repair(damage), |it| Ok(it.into_inner()))?;
    if !batches.is_empty() {
        repair.supply(batches)?;
    }
    match repair.wanted()? {
        Some(from) => Ok(Step::Wants { repair: trash.guard(repair), from }),
        None => repair.finish().map(|()| Step::Finished),
    }
}

fn clean(replica: &Replica, plan: &Plan) -> Result<CleanReport, Error> {
    let log = replica.log();
    let checkpoint = log.stats()?.checkpoint;
    if checkpoint.is_some() || !plan.state_machine {
        let before = plan.trim_before.min(checkpoint.unwrap_or(Offset::MAX));
        if before > log.first_offset() {
            log.trim_before(before)?;
        }
        if let Some(retention) = &plan.retention {
            replica.retain(retention, plan.applied, plan.least_cursor)?;
        }
    }
    Ok(CleanReport { checkpoint, compacted: replica.compacted() })
}

fn retained_start(replica: &Replica, plan: &Plan) -> Result<Offset, Error> {
    let may_drop = !plan.state_machine || replica.log().stats()?.checkpoint.is_some();
    match plan.retention.as_ref().filter(|_| may_drop) {
        Some(rule) => replica.retained_start(rule, plan.applied, plan.least_cursor),
        None => Ok(replica.log().first_offset()),
    }
}
