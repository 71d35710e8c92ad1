//! Finds one entry, by its offset or by time.

use log_core::Offset;

use super::entry::Entry;
use super::rows::Rows;
use super::seek::{jump, read_mode, seek};
use crate::Result;
use crate::bucket::{evicted_entry, evicted_offset_at, spanning};
use crate::format::Index;
use crate::segments::{ReadLimit, Segments, Step, Walk};

/// The committed entry at `offset`. Only that one is checksummed.
pub(crate) fn entry_at(segments: &Segments, offset: Offset) -> Result<Option<Entry>> {
    spanning(
        segments,
        offset,
        || stored_entry(segments, offset),
        || evicted_entry(segments, offset),
    )
}

#[inline]
fn stored_entry(segments: &Segments, offset: Offset) -> Result<Option<Entry>> {
    if offset >= segments.current()?.end(ReadLimit::Committed) {
        return Ok(None);
    }
    let mut walk = seek(segments, offset, ReadLimit::Committed)?;
    let entry =
        next_rows(segments, &mut walk, offset..offset + 1)?.and_then(|mut rows| rows.next());
    entry.transpose().map_err(|(offsets, flaw)| {
        segments.report_damage(&walk.segment, walk.damage(offsets, flaw))
    })
}

/// Takes one step, and gives those of its entries that are within `offsets`.
#[inline]
pub(crate) fn next_rows(
    segments: &Segments,
    walk: &mut Walk,
    offsets: std::ops::Range<Offset>,
) -> Result<Option<Rows>> {
    if walk.segment.is_packed()
        && let Some(rows) = Rows::of_block(walk, offsets.clone())?
    {
        return Ok(Some(rows));
    }
    let damage = match walk.step()? {
        Step::End => return Ok(None),
        Step::Damaged(damage) => damage,
        Step::Batch(header) => match walk.batch_in_window(header)? {
            Ok((batch, window, start)) => {
                let rows = Rows::new(&batch, window.clone(), start, offsets);
                let report = |flaw| segments.report_flaw(&walk.segment, &header, flaw);
                return rows.map(Some).map_err(report);
            }
            Err(damage) => damage,
        },
    };
    Err(segments.report_damage(&walk.segment, damage))
}

/// The offset of the first committed entry whose timestamp is `time` or later, or else the mark.
pub(crate) fn offset_at(segments: &Segments, time: i64) -> Result<Offset> {
    let mut from = Offset(0);
    loop {
        let state = segments.current()?;
        let end = state.end(ReadLimit::Committed);
        from = from.max(state.start());
        if from < state.first_offset() {
            let evicted = from..state.first_offset();
            drop(state);
            from = evicted_offset_at(segments, time, evicted.clone())?;
            if from < evicted.end {
                return Ok(from);
            }
            continue;
        }
        let later = &state.layout.segments[state.layout.find(from)..];
        let segment = later.iter().find(|segment| segment.max_timestamp >= time).copied();
        drop(state);
        let Some(segment) = segment.filter(|_| from < end) else { return Ok(end) };
        let mode = read_mode(segments, ReadLimit::Committed);
        let Some(mut walk) = segments.walk(&segment, mode)? else { continue };
        let later = |index: &Index| {
            std::cmp::max_by_key(index.before_time(time), index.before(from), |it| it.position)
        };
        jump(segments, &mut walk, later)?;
        walk.advance_to(from)?;
        while walk.at.offset < segment.next_offset {
            if let Ok(header) = walk.peek()?
                && header.max_timestamp < time
            {
                walk.pass(&header);
                continue;
            }
            for entry in next_rows(segments, &mut walk, from..end)?.into_iter().flatten() {
                let entry = entry.map_err(|(at, flaw)| {
                    segments.report_damage(&segment, walk.damage(at, flaw))
                })?;
                if entry.timestamp() >= time {
                    return Ok(entry.offset());
                }
            }
        }
        from = segment.next_offset;
    }
}
