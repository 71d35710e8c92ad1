//! Opens a log for writing.
//!
//! The last writer may have been killed, or had a sync fail, so the cache may show bytes that the
//! disk lacks. Whatever the marks do not vouch for is written again and synced before anyone can
//! read it or build on it.

use std::collections::BTreeSet;
use std::sync::Arc;

use log_core::LogId;

use super::create::create;
use crate::dir::Dir;
use crate::disk::Access;
use crate::files::WriterLock;
use crate::format::{
    Extension, FileKind, Flaw, Layout, Lease, LogKind, MANIFEST, MARKS, PREAMBLE_BYTES, SPARE,
};
use crate::journal::replay_alone;
use crate::manifest::{ManifestFile, MarksFile};
use crate::options::Options;
use crate::segments::{OpenSegment, Segments, StoredLog, log_id, not_a_log, scan_tail};
use crate::write::Appender;
use crate::{Damage, Error, ErrorKind, Result};

pub(crate) fn open_writer(
    options: &Options,
    dir: Dir,
    kind: LogKind,
    id: Option<LogId>,
) -> Result<Arc<Appender>> {
    let is_new = || match log_id(dir.disk.clone(), &dir.path)? {
        None if !options.create => Err(not_a_log(&dir)),
        found => Ok(found.is_none()),
    };
    // Another writer may be making the log right now, so only a look under the lock counts.
    match is_new() {
        Ok(true) => options.bucket.check_unbound().and_then(|()| dir.make())?,
        Err(error) if error.kind() != ErrorKind::Damaged => return Err(error),
        _ => {}
    }
    let writer_lock = WriterLock::take(&dir, options.lock_timeout)?;
    let is_new = is_new()?;
    if is_new {
        create(&writer_lock, kind, id)?;
    }
    let found = StoredLog::read(&dir)?;
    check_kind(&dir, &found.layout, kind, id)?;
    let options = &with_remembered(options, &dir, &found.layout)?;
    let mut lease = found.layout.head.lease.filter(|it| *it == Lease::GIVEN_UP);
    match &options.family {
        Some(journal) => {
            journal.recover(&dir, &found.layout, options.accepts_lost_journal)?;
            lease = None;
        }
        None => match replay_alone(&dir, &found.layout) {
            Err(error) if error.kind() == ErrorKind::Damaged && options.accepts_lost_journal => {
                lease = Some(Lease::GIVEN_UP);
            }
            replayed => replayed?,
        },
    }
    let appender = recover(options, writer_lock.clone(), found, is_new)?;
    appender.manifest.write_marks_with_reserve()?;
    check_files(&appender.segments, &writer_lock)?;
    appender.resume(kind, lease)?;
    writer_lock.lock_marks()?;
    Ok(Arc::new(appender))
}

/// `options`, with the compression and the bucket that the log remembers unless they set others.
fn with_remembered(options: &Options, dir: &Dir, layout: &Layout) -> Result<Options> {
    let compression = options.compression.unwrap_or(layout.head.compression);
    compression.check().map_err(|flaw| {
        let message = format!("{:?} is set to compress, but {flaw}, or set another", dir.path);
        Error::new(ErrorKind::Unsupported, message)
    })?;
    let mut options = options.clone().compression(compression);
    options.bucket = options.bucket.with_remembered(layout.head.bucket.as_deref());
    if !options.bucket.is_bound {
        options.bucket.check_unbound()?;
    }
    options.check().map(|()| options)
}

fn check_kind(dir: &Dir, layout: &Layout, kind: LogKind, id: Option<LogId>) -> Result<()> {
    let refusal = match (layout.head.kind, kind) {
        _ if id.is_some_and(|id| id != layout.id) => format!("holds another log, {}", layout.id),
        (LogKind::Replica, LogKind::Local) => {
            "belongs to a node of a cluster: write through the cluster, or open it read-only".into()
        }
        (LogKind::Replica | LogKind::Local, LogKind::Backup) => {
            "holds a log that has been written to: back up into a new directory".into()
        }
        _ => return Ok(()),
    };
    Err(Error::invalid(format!("{:?} {refusal}", dir.path)))
}

/// A log that `is_new` has just had its files synced by this process, and has no tail to settle.
fn recover(
    options: &Options,
    writer_lock: Arc<WriterLock>,
    found: StoredLog,
    is_new: bool,
) -> Result<Appender> {
    let (StoredLog { mut layout, marks, last_edit: (edit_range, edit) }, dir) =
        (found, &writer_lock.dir);
    let existing =
        |name| dir.open(name, Access::Write)?.ok_or_else(|| Flaw::MISSING.in_file(&dir.join(name)));
    let file = existing(MANIFEST)?;
    let manifest = ManifestFile::new(file.clone(), edit_range.end as u64, layout.head.is_format_2);
    if marks.revision < layout.head.revision && !is_new {
        dir.with_reserve(|| file.write(edit_range.start as u64, &edit))?;
        file.sync()?;
    }
    dir.sync()?;
    writer_lock.skip_generations_below(layout.head.next_generation);

    let open = OpenSegment::open(dir, layout.active(), Access::Write)?;
    let torn_bytes = if is_new { 0 } else { recover_tail(dir, &open, &mut layout)? };
    let marks_file = existing(MARKS)?;
    writer_lock.anchor_to(marks_file.clone());
    let segments =
        Segments::new(dir.clone(), options, layout, torn_bytes, Some(writer_lock.clone()));
    Ok(Appender::new(
        segments,
        writer_lock.clone(),
        open,
        manifest,
        MarksFile::new(marks_file, marks),
    ))
}

/// Keeps the whole batches past the marks, cuts off what follows, and makes both durable.
fn recover_tail(dir: &Dir, open: &Arc<OpenSegment>, layout: &mut Layout) -> Result<u64> {
    let Some(file) = &open.file else { return Ok(0) };
    let (preamble, _) = file.read_past_errors(0, PREAMBLE_BYTES)?;
    if FileKind::Segment.open(&preamble).is_ok_and(|(owner, _)| owner != layout.id) {
        return Ok(0);
    }
    let (mut position, mut kept) = (layout.active().bytes, Vec::new());
    let torn_bytes = scan_tail(open, layout, |batch| {
        kept.extend_from_slice(batch);
        if kept.len() >= 1 << 20 {
            dir.with_reserve(|| file.write(position, &kept))?;
            position += std::mem::take(&mut kept).len() as u64;
        }
        Ok(())
    })?;
    dir.with_reserve(|| file.write(position, &kept))?;
    let active = layout.active();
    if file.size()? > active.bytes {
        file.truncate(active.bytes)?;
    }
    file.sync()?;
    if torn_bytes > 0 {
        let (path, offset) = (&file.path, active.next_offset);
        tracing::warn!("cut {torn_bytes} bytes of a torn write off {path:?}, at offset {offset}");
    }
    Ok(torn_bytes)
}

/// Notes the segments that are missing or short, and removes what a crash left unlisted.
fn check_files(segments: &Segments, writer_lock: &WriterLock) -> Result<()> {
    let layout = segments.state().layout.clone();
    for segment in layout.segments.iter().filter(|segment| !segment.is_empty()) {
        let name = segment.file_name();
        let size = segments.dir.open(&name, Access::Read)?.map(|file| file.size()).transpose()?;
        if size.is_none_or(|size| size < segment.disk_bytes()) {
            let cause = if size.is_none() { "is missing" } else { "has been shortened" };
            let offsets = segment.first_offset..segment.next_offset;
            segments.report_damage(
                segment,
                Damage::new(segments.dir.join(&name), offsets, format!("the file {cause}")),
            );
        }
    }
    let files = layout.segments.iter().map(|it| (it.first_offset, it.generation));
    let checkpoints = layout.head.checkpoints.iter().map(|it| (it.offset, it.generation));
    let listed: BTreeSet<_> = files.chain(checkpoints).collect();
    for name in segments.dir.list()? {
        if name == SPARE {
            segments.dir.discard(&name);
        }
        let Some((kind, offset, generation)) = Extension::parse(&name) else { continue };
        let is_left_over = kind == Extension::NewIndex || !listed.contains(&(offset, generation));
        if is_left_over && !is_foreign(segments, &name)? {
            segments.dir.discard(&name);
        }
        writer_lock.skip_generations_below(generation.min(1 << 48) + 1);
    }
    ManifestFile::discard_draft(&segments.dir);
    Ok(())
}

/// Whether a file with a name like ours says that it belongs to another log, or cannot be read.
fn is_foreign(segments: &Segments, name: &str) -> Result<bool> {
    let Some(file) = segments.dir.open(name, Access::Read)? else { return Ok(false) };
    let (preamble, None) = file.read_past_errors(0, PREAMBLE_BYTES)? else { return Ok(true) };
    let kinds = [FileKind::Segment, FileKind::Pack, FileKind::Index, FileKind::Checkpoint];
    Ok(kinds.iter().any(|kind| kind.open(&preamble).is_ok_and(|(owner, _)| owner != segments.id)))
}
