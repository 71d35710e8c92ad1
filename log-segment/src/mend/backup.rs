//! Copies a log, while it is being written, into a directory that is a log itself.
//!
//! A backup only ever grows. If it can no longer continue its source, it is left as it is.

use std::io::Write;
use std::ops::Range;
use std::path::Path;

use log_core::{EncodedBatch, FormatError, Offset};

use super::FETCH_BYTES;
use crate::bucket::BucketOptions;
use crate::checkpoint_writer::CheckpointWriter;
use crate::cursors::Cursors;
use crate::dir::Dir;
use crate::format::LogKind;
use crate::log::Log;
use crate::options::{Options, SyncMode};
use crate::read::received_flaw;
use crate::source::{Source, Summary, install};
use crate::{Error, ErrorKind, Result};

/// A copy that cleaning overtakes this often will never finish.
const MAX_ATTEMPTS: u32 = 20;

/// Copies the committed entries of `source` into `dir`, with its newest checkpoint and its cursors.
/// If `dir` holds an earlier backup, only what is new is copied. It takes the source's
/// compression unless `options` set one. Returns the offsets copied.
pub fn backup(
    source: &dyn Source,
    dir: impl AsRef<Path>,
    options: &Options,
) -> Result<Range<Offset>> {
    let mut summary = source.describe()?;
    let mut options =
        options.clone().read_only(false).background(false).sync_mode(SyncMode::Manual);
    // Only the original may publish.
    options.bucket = BucketOptions::default();
    let inherited = Some(summary.compression).filter(|it| it.check().is_ok());
    let compression = options.compression.or(inherited).unwrap_or_default();
    let options = options.compression(compression);
    if let Some(original) = source.directory().filter(|_| options.create) {
        Dir::new(options.disk.clone(), dir.as_ref())?.prepare_copy(original)?;
    }
    let log = Log::open_as(&options, dir.as_ref(), LogKind::Backup, Some(summary.id))?;
    let mut is_first = log.first_offset() == log.next_offset()
        && log.store.segments.state().layout.newest_checkpoint().is_none();
    let mut attempts = 0;
    let start = loop {
        if is_first {
            install(&log.store, &summary.start, None, LogKind::Backup)?;
        }
        let start = log.next_offset();
        match copy(source, &summary, &log, is_first) {
            // Cleaning or a new checkpoint overtook the copy. What there is of it still counts.
            Err(error) if matches!(error.kind(), ErrorKind::Gone | ErrorKind::Conflict) => {
                let newer = source.describe()?;
                attempts += 1;
                let cleaning =
                    |it: &Summary| (it.start.position(), it.purged, it.checkpoints.clone());
                if cleaning(&newer) == cleaning(&summary) || attempts == MAX_ATTEMPTS {
                    return Err(error);
                }
                is_first &= newer.start.position().offset.max(newer.purged) > log.next_offset();
                summary = newer;
            }
            copied => break copied.map(|()| start)?,
        }
    };
    let end = log.next_offset();
    log.close().map(|()| start..end)
}

pub(crate) fn copy(
    source: &dyn Source,
    summary: &Summary,
    log: &Log,
    is_first: bool,
) -> Result<()> {
    if !is_first {
        check_continues(summary, log)?;
    }
    let (start, end) = (log.next_offset(), summary.high_watermark);
    let mut bytes = 0;
    while log.next_offset() < end {
        let next = log.next_offset();
        let batches = source.read_batches(next, FETCH_BYTES)?;
        bytes += batches.len() as u64;
        let batches = || log_core::batches(&batches, summary.id);
        // A gap may stand for a tombstone that has just gone, after its value was copied.
        if next > log.first_offset()
            && batches().flatten().any(|it| it.header().count < it.header().span)
        {
            let purged = source.describe()?.purged;
            if purged > summary.purged.max(next) {
                return Err(lacks_tombstones());
            }
        }
        for batch in batches() {
            copy_batch(
                log,
                summary,
                batch.map_err(|flaw| received_flaw(log.next_offset(), flaw))?,
            )?;
        }
        // Packs come as their batches, so the copy would otherwise take many times the room.
        log.store.writer()?.maintenance.pack_sealed()?;
        if log.next_offset() == next {
            return Err(truncated());
        }
        let total =
            u128::from(bytes) * u128::from(end - start) / u128::from(log.next_offset() - start);
        log.store.segments.options.progress.report(bytes, total as u64);
    }
    log.sync()?;
    // Compaction may have gone on during the copy, in favour of entries that it does not reach.
    let after = source.describe()?;
    if after.cut_floor > end && after.cut_floor > summary.cut_floor {
        return copy(source, &after, log, false);
    }
    log.store.appender()?.manifest.commit(|_, edit| {
        edit.head.cut_floor = edit.head.cut_floor.max(after.cut_floor.min(end));
        edit.head.purged = edit.head.purged.max(after.purged.min(end));
        if is_first {
            edit.head.clean = summary.clean;
        }
        Ok(())
    })?;
    let newest = summary.checkpoints.iter().rfind(|(offset, _)| *offset <= end);
    if let Some(&(offset, length)) = newest
        && log.store.segments.state().layout.newest_checkpoint() < Some(offset)
    {
        copy_checkpoint(source, log, offset, length)?;
    }
    // The coordinator keeps a cluster's cursors.
    if log.store.segments.state().layout.head.kind == LogKind::Replica {
        return Ok(());
    }
    let mut stale = Cursors(&log.store.segments).names()?;
    for (name, offset) in &summary.cursors {
        stale.retain(|known| known != name);
        log.cursor(name)?.restore(end.min(*offset))?;
    }
    stale.iter().try_for_each(|name| log.cursor(name)?.delete())
}

fn lacks_tombstones() -> Error {
    Error::conflict(
        "compaction has dropped tombstones that the backup lacks, so deleted keys would stay in it: \
         back up into a new directory",
    )
}

fn truncated() -> Error {
    Error::conflict("the log has been truncated since it was copied: back up into a new directory")
}

fn check_continues(summary: &Summary, log: &Log) -> Result<()> {
    let end = log.store.segments.state().layout.history.position_at(log.next_offset());
    let first_offset = summary.start.position().offset;
    if end.offset < first_offset {
        let way_out = "the backup cannot be continued, so back up into a new directory";
        return Err(Error::gone(end.offset, first_offset).leading_to(ErrorKind::Gone, way_out));
    }
    if end.offset > summary.high_watermark || summary.history.position_at(end.offset) != end {
        return Err(truncated());
    }
    if summary.purged > end.offset {
        return Err(lacks_tombstones());
    }
    Ok(())
}

fn copy_batch(log: &Log, summary: &Summary, batch: EncodedBatch<'_>) -> Result<()> {
    let (header, next) = (batch.header(), log.next_offset());
    let offsets = next..header.next_offset().min(summary.high_watermark);
    if offsets.is_empty() {
        return Ok(());
    }
    if header.epoch != summary.history.epoch_of(next) {
        return Err(truncated());
    }
    let mut clipped = Vec::new();
    let batch = if offsets == (header.first_offset..header.next_offset()) {
        batch.is_intact().then_some(batch).ok_or(FormatError::EntryChecksum)
    } else {
        let rewritten = batch.rewrite(offsets, |_| true, summary.id, &mut clipped);
        rewritten.and_then(|header| EncodedBatch::with_header(header, &clipped))
    };
    log.store.appender()?.submit_encoded(&batch.map_err(|flaw| received_flaw(next, flaw))?)
}

pub(super) fn copy_checkpoint(
    source: &dyn Source,
    log: &Log,
    offset: Offset,
    length: u64,
) -> Result<()> {
    let (mut writer, mut position) = (CheckpointWriter::new(&log.store, offset, true)?, 0);
    while position < length {
        let bytes = source.read_checkpoint(offset, position, FETCH_BYTES)?;
        position += bytes.len() as u64;
        if bytes.is_empty() || position > length {
            return Err(Error::conflict(format!("the checkpoint at {offset} has been replaced")));
        }
        writer.write_all(&bytes)?;
    }
    writer.commit()
}
