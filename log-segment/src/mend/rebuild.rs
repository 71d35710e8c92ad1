//! Makes a manifest and marks from the segments alone, when those two are beyond reading.
//!
//! That needs consent. Without them a torn tail cannot be told from damage, nor a trimmed entry
//! from a kept one; and a node's directory comes out as a local log.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::PathBuf;

use log_core::{LogId, Offset, Position, Take};

use super::aside::copy_aside;
use crate::checkpoint::length_of;
use crate::dir::Dir;
use crate::disk::Access;
use crate::files::WriterLock;
use crate::format::{
    Binding, CheckpointInfo, Extension, FileKind, Head, History, Layout, Lease, MANIFEST, MARKS,
    PREAMBLE_BYTES, Place, Segment,
};
use crate::journal::replay_alone;
use crate::open::install_manifest;
use crate::options::{Options, ReadMode};
use crate::pack::Pack;
use crate::segments::{OpenSegment, Step, StoredLog, Walk, read_layout};
use crate::{Error, ErrorKind, Result};

/// Returns the copies that it kept of what it replaced or could not place.
pub(super) fn rebuild(dir: &Dir, options: &Options) -> Result<Vec<PathBuf>> {
    let _lock = WriterLock::take(dir, options.lock_timeout)?;
    // The caller looked without the lock, and another writer or repair may have been at work.
    match StoredLog::read(dir) {
        Err(error) if error.kind() == ErrorKind::Damaged => {}
        found => return found.map(|_| Vec::new()),
    }
    let names = dir.list()?;
    let files: BTreeSet<_> = names.iter().filter_map(|name| Extension::parse(name)).collect();
    // What can still be read of the old manifest is better than a guess.
    let old = read_layout(dir).ok().map(|(old, _)| old);
    let lease = match old.as_ref().map(|old| (old.head.lease, replay_alone(dir, old))) {
        Some((_, Err(error))) if error.kind() != ErrorKind::Damaged => return Err(error),
        Some((_, Err(_)) | (Some(Lease::GIVEN_UP), _)) => Some(Lease::GIVEN_UP),
        _ => None,
    };
    let listed = old
        .iter()
        .flat_map(|old| &old.segments)
        .map(|it| (it.extension(), it.first_offset, it.generation));
    let listed: BTreeMap<_, _> =
        listed.filter(|file| files.contains(file)).map(|file| (file.1, file.2)).collect();
    // A file that was to replace one which is still there may be only half written.
    let is_draft = |offset, generation| listed.get(offset).is_some_and(|it| it != generation);
    let finished: Vec<_> =
        files.iter().filter(|file| !is_draft(&file.1, &file.2)).copied().collect();
    let mut layout = from_segments(dir, &finished)?;
    let end = layout.active().next_offset;
    if let Some(old) = old.filter(|old| old.id == layout.id) {
        layout.head.first_offset = layout.head.first_offset.max(old.head.first_offset).min(end);
        layout.head.is_format_2 |= old.head.is_format_2;
        layout.head.lease = lease;
        layout.head.compression = old.head.compression;
        // The epochs of the evicted entries are lost, so the bucket must be named again.
        layout.head.bucket =
            old.head.bucket.map(|it| Binding { home: None, ..Binding::clone(&it) }.into());
        layout.head.revision = old.head.revision + 1;
        // A checkpoint whose file is missing stays listed, so that its loss is reported.
        let is_missing = |it: &CheckpointInfo| {
            !files.contains(&(Extension::Checkpoint, it.offset, it.generation))
        };
        let missing = old.head.checkpoints.into_iter().filter(is_missing);
        layout.head.checkpoints.extend(missing.filter(|saved| saved.offset <= end));
    }
    for &(_, offset, generation) in files.iter().filter(|file| file.0 == Extension::Checkpoint) {
        let saved = CheckpointInfo { offset, generation, length: 0 };
        if let Some(file) = dir.open(&saved.name(), Access::Read)?.filter(|_| offset <= end) {
            let length = length_of(file.size()?);
            layout.head.checkpoints.push(CheckpointInfo { length, ..saved });
        }
    }
    layout.head.checkpoints.sort_by_key(|saved| (saved.offset, saved.generation));
    let generations = layout.head.checkpoints.iter().map(|saved| saved.generation);
    let generations = generations.chain(files.iter().map(|file| file.2));
    layout.head.next_generation = generations.max().unwrap_or(0).min(1 << 48) + 1;
    if layout.active().is_packed() {
        // It has no file, so the next open starts another.
        layout.segments.push(Segment::new(layout.head.next_generation, end, 0));
        layout.head.next_generation += 1;
    }

    // The next open removes the segments that are not listed, and cuts the last one's tail.
    let is_safe = |generation| layout.sealed().iter().any(|it| it.generation == generation);
    let at_risk = files.iter().filter(|file| file.0.holds_entries() && !is_safe(file.2));
    let mut at_risk: Vec<_> = at_risk.map(|file| file.0.name(file.1, file.2)).collect();
    at_risk.extend([MANIFEST, MARKS].map(String::from));
    let kept = at_risk.iter().filter_map(|name| copy_aside(dir, name).transpose());
    let kept = kept.collect::<Result<_>>()?;
    install_manifest(dir, &layout)?;
    Ok(kept)
}

/// Where files overlap, the later generation has replaced the earlier.
fn from_segments(dir: &Dir, files: &[(Extension, Offset, u64)]) -> Result<Layout> {
    let mut newest = BTreeMap::new();
    for &(kind, offset, generation) in files.iter().filter(|file| file.0.holds_entries()) {
        let read = if kind == Extension::Pack { read_pack } else { read_header };
        if let Some(found) = read(dir, offset, generation)? {
            let known = newest.entry(offset).or_insert(found);
            if (known.is_finished, known.segment.generation) < (found.is_finished, generation) {
                *known = found;
            }
        }
    }
    let Some(&Found { id, .. }) = newest.values().next_back() else {
        let message = format!("{:?} has no segment left to salvage: restore a backup", dir.path);
        return Err(Error::new(ErrorKind::Damaged, message));
    };
    let (mut segments, mut history) = (Vec::<Segment>::new(), Vec::<Position>::new());
    let (mut compacted, mut is_format_2) = (Offset(0), false);
    for Found { mut segment, end, .. } in newest.into_values().filter(|it| it.id == id) {
        if let Some(last) = segments.last_mut() {
            if segment.first_offset < last.next_offset && segment.generation < last.generation {
                continue;
            }
            // It was cut there, or the offsets in between are missing and will show as damage.
            last.next_offset = segment.first_offset;
            history.retain(|start| start.offset < segment.first_offset);
        }
        let open = OpenSegment::open(dir, &segment, Access::Read)?;
        let mut walk = Walk::new(open, segment.ending_at(end), id, ReadMode::Pread).strict();
        loop {
            match walk.step()? {
                Step::End => break,
                Step::Damaged(_) => {}
                Step::Batch(header) => {
                    is_format_2 |= header.format() == 2;
                    segment.add(&header);
                    segment = segment.ending_at(walk.at);
                    if history.last().is_none_or(|start| start.epoch < header.epoch) {
                        history.push(Position::new(header.epoch, header.first_offset));
                    }
                    if header.count < header.span {
                        compacted = Offset::MAX;
                    }
                }
            }
        }
        is_format_2 |= segment.is_packed();
        segments.push(if segment.is_packed() { segment.ending_at(end) } else { segment });
    }
    let (first_offset, end) = (segments[0].first_offset, segments[segments.len() - 1].next_offset);
    // Entries may have been lost from the end, so those that follow get an epoch of their own.
    let epoch = history.last().map_or(log_core::Epoch(0), |start| start.epoch);
    history.push(Position::new(
        log_core::Epoch(epoch.0.saturating_add(dir.disk.random() >> 44)).next(),
        end,
    ));
    history[0].offset = first_offset;
    let compacted = compacted.min(end);
    let head = Head {
        revision: 1,
        first_offset,
        cut_floor: compacted,
        purged: compacted,
        is_format_2,
        ..Head::default()
    };
    Ok(Layout { id, head, history: History(history), segments })
}

/// A file that may be part of the log.
#[derive(Clone, Copy)]
struct Found {
    id: LogId,
    /// As it is before its first batch.
    segment: Segment,
    /// No batch lies past this.
    end: Place,
    /// A pack without an index may have been half written, while its segment is still there.
    is_finished: bool,
}

fn read_header(dir: &Dir, offset: Offset, generation: u64) -> Result<Option<Found>> {
    let Some(file) = dir.open(&Extension::Segment.name(offset, generation), Access::Read)? else {
        return Ok(None);
    };
    let front = file.read(0, PREAMBLE_BYTES + 8)?;
    let end = Place { position: file.size()?, offset: Offset::MAX };
    let header = FileKind::Segment.open(&front).ok().and_then(|(id, mut frame): (_, Take<'_>)| {
        let (_checksum, length) = (frame.u32()?, frame.u32()?);
        let segment = Segment::new(generation, offset, front.len() as u64 + u64::from(length));
        Some(Found { id, segment, end, is_finished: true })
    });
    Ok(header.filter(|_| offset <= Offset::MAX))
}

fn read_pack(dir: &Dir, offset: Offset, generation: u64) -> Result<Option<Found>> {
    let Some(file) = dir.open(&Extension::Pack.name(offset, generation), Access::Read)? else {
        return Ok(None);
    };
    let read = |at: Range<u64>| file.read(at.start, (at.end - at.start) as usize);
    let packed_bytes = file.size()?;
    let pack = Pack::salvage(file.path.clone(), packed_bytes, read)?;
    let pack = pack.filter(|it| it.offsets().start == offset && !it.blocks().is_empty());
    Ok(pack.map(|pack| {
        let empty = Segment::new(generation, offset, pack.index.start.position);
        let (segment, end) = (Segment { packed_bytes, ..empty }, pack.points.end.place);
        Found { id: pack.id(), segment, end, is_finished: !pack.was_scanned }
    }))
}
