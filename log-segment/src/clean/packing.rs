//! Rewrites sealed segments as packs. A pack holds the same batches, and takes its segment's place
//! by one edit of the manifest, so a crash leaves one or the other.

use log_core::{Compression, Epoch, FormatError, Offset};

use super::compaction::Compactor;
use super::throttle::Throttle;
use crate::files::NewSegment;
use crate::format::{Segment, Splice};
use crate::read::producers_at;
use crate::segments::{LogState, ReadLimit, Segments, Step, Walk, damaged_entries};
use crate::write::Appender;
use crate::{Error, ErrorKind, Result};

/// How fast the background reads segments to pack them. It takes a fraction of one core.
const BYTES_PER_SECOND: u64 = 64 << 20;

/// The codec for a log's packs: zstd, or the log's own in a build without that.
pub(crate) fn pack_codec(segments: &Segments) -> Compression {
    let own = segments.options.compression.unwrap_or_default();
    if Compression::Zstd.check().is_ok() { Compression::Zstd } else { own }
}

/// Whether the log is set to be packed, and has a segment that is ready. It takes no lock.
pub(crate) fn is_packing_due(segments: &Segments) -> bool {
    segments.options.compresses() && segments.first_unpacked_end() <= segments.high_watermark()
}

/// The segments from `from` on that are sealed, committed and not packed.
fn ready(state: &LogState, from: Offset) -> impl Iterator<Item = Segment> {
    let (sealed, mark) = (state.layout.sealed(), state.end(ReadLimit::Committed));
    let later = sealed[state.layout.find(from)..].iter();
    later.filter(move |it| !it.is_packed() && it.next_offset <= mark).copied()
}

/// Seals the active segment, and packs all that is committed, at full speed. A segment that is
/// damaged stays as it is, and is the error once the others are done.
pub(crate) fn pack_all(appender: &Appender, compactor: &Compactor) -> Result<()> {
    let segments = &*appender.segments;
    if pack_codec(segments) == Compression::None {
        return Err(Error::new(
            ErrorKind::Unsupported,
            FormatError::MissingCodec(Compression::Zstd),
        ));
    }
    appender.roll_if(|_| true)?;
    let (end, mut throttle) = (segments.high_watermark(), compactor.throttle(None));
    let (mut next, mut damage) = (Offset(0), None);
    let _no_compaction = compactor.exclude();
    throttle.expect(ready(&segments.state(), next).map(|it| it.bytes).sum());
    let first_ready = |from| ready(&segments.state(), from).next();
    while let Some(segment) = first_ready(next).filter(|it| it.next_offset <= end) {
        match pack_segment(appender, &segment, &mut throttle) {
            // It was cut or repaired meanwhile. What has taken its place comes next.
            Ok(false) => continue,
            Err(error) if error.kind() == ErrorKind::Damaged => damage = damage.or(Some(error)),
            packed => drop(packed?),
        }
        next = segment.next_offset;
    }
    damage.map_or(Ok(()), Err)
}

/// Packs the oldest segment that is ready and not known to be damaged, at the background's rate.
/// It says whether there was one.
pub(crate) fn pack_next(appender: &Appender, compactor: &Compactor) -> Result<bool> {
    appender.check_writable()?;
    let segments = &*appender.segments;
    if !is_packing_due(segments) {
        return Ok(false);
    }
    let (_no_compaction, damage) = (compactor.exclude(), segments.damage());
    let is_whole = |it: &Segment| !damage.iter().any(|known| known.file.ends_with(it.file_name()));
    let from = Offset(segments.first_unpacked_end().0.saturating_sub(1));
    let Some(segment) = ready(&segments.state(), from).find(is_whole) else { return Ok(false) };
    let mut throttle = compactor.throttle(Some(BYTES_PER_SECOND));
    throttle.expect(segment.bytes);
    pack_segment(appender, &segment, &mut throttle).map(|_| true)
}

/// `false` if the segment is no longer in the log as it was.
fn pack_segment(appender: &Appender, old: &Segment, throttle: &mut Throttle<'_>) -> Result<bool> {
    let segments = &*appender.segments;
    let Some(mut walk) = segments.walk_afresh(old)? else { return Ok(false) };
    let producers = producers_at(segments, old.first_offset)?;
    let codec = Some(pack_codec(segments));
    let mut new = NewSegment::create_as(
        &appender.writer_lock,
        segments.id,
        old.first_offset,
        &producers,
        codec,
    )?;
    match copy(segments, &mut walk, &mut new, throttle) {
        Err(_) if segments.state().layout.index_of(old).is_none() => return Ok(false),
        copied => copied?,
    }
    new.finish()?;
    let mut is_there = true;
    let swapped = appender.manifest.commit(|state, edit| {
        let index = state.layout.index_of(old).filter(|&at| state.layout.segments[at] == *old);
        is_there = index.is_some();
        let index = index.ok_or_else(|| Error::conflict("the segment was replaced"))?;
        edit.segments = Splice::new(index..index + 1, vec![new.segment]);
        Ok(())
    });
    if is_there {
        swapped?;
        new.file.keep();
    }
    Ok(is_there)
}

fn copy(
    segments: &Segments,
    walk: &mut Walk,
    new: &mut NewSegment,
    throttle: &mut Throttle<'_>,
) -> Result<()> {
    let old = walk.segment;
    loop {
        let damage = match walk.step()? {
            Step::End => return Ok(()),
            Step::Damaged(damage) => damage,
            Step::Batch(header) => match walk.batch(header)? {
                Ok(batch) => {
                    throttle.spend(header.length)?;
                    let Some(run) = damaged_entries(&batch).pop() else {
                        new.push(&header, batch.as_bytes())?;
                        continue;
                    };
                    // What is whole of a batch that a trim has split must stay.
                    let (rest, mut bytes) = (segments.first_offset()..Offset::MAX, Vec::new());
                    if header.next_offset() > rest.start
                        && run.end <= rest.start
                        && let Ok(kept) = batch.rewrite(rest, |_| true, segments.id, &mut bytes)
                    {
                        new.push_lost(header.epoch, kept.first_offset, header.append_time);
                        new.push(&kept, &bytes)?;
                        continue;
                    }
                    walk.damage(run, FormatError::EntryChecksum)
                }
                Err(damage) => damage,
            },
        };
        // Nobody reads or repairs what has been trimmed, and its bytes may have been freed.
        if walk.at.offset > segments.first_offset() {
            return Err(segments.report_damage(&old, damage));
        }
        new.push_lost(Epoch(0), walk.at.offset, old.last_time);
    }
}
