//! Finds the batch that holds an offset: a binary search over segments, one over the sparse
//! index, then a short walk.

use log_core::Offset;

use crate::Result;
use crate::disk::Access;
use crate::format::{Extension, Index, Place, Point, Producers};
use crate::options::ReadMode;
use crate::segments::{Indexed, ReadLimit, Segments, Step, Walk};

/// Only durable bytes are mapped, and only in the process that knows they will stay.
pub(super) fn read_mode(segments: &Segments, read_limit: ReadLimit) -> ReadMode {
    let may_map = segments.writer_lock().is_some() && read_limit != ReadLimit::Written;
    if may_map { segments.options.read_mode } else { ReadMode::Pread }
}

/// A walk whose next step covers `offset`.
pub(crate) fn seek(segments: &Segments, offset: Offset, read_limit: ReadLimit) -> Result<Walk> {
    seek_with(segments, offset, read_limit, read_mode(segments, read_limit))
}

pub(crate) fn seek_with(
    segments: &Segments,
    offset: Offset,
    read_limit: ReadLimit,
    mode: ReadMode,
) -> Result<Walk> {
    loop {
        let state = segments.state();
        state.check_not_gone(offset)?;
        let segment = state.segment(offset, read_limit);
        drop(state);
        let Some(mut walk) = segments.walk(&segment, mode)? else { continue };
        if offset >= segment.next_offset {
            walk.at = segment.end();
        } else if offset > segment.first_offset {
            jump(segments, &mut walk, |index| index.before(offset))?;
            walk.advance_to(offset)?;
        }
        return Ok(walk);
    }
}

/// Moves `walk` to the place that `find` picks from the index.
pub(crate) fn jump(
    segments: &Segments,
    walk: &mut Walk,
    find: impl Fn(&Index) -> Place,
) -> Result<()> {
    let (open, end) = (walk.open.clone(), walk.segment.end());
    if walk.segment.is_packed() {
        let place = walk.pack()?.map_or(walk.segment.start(), |pack| find(&pack.points));
        walk.at = if place.offset < end.offset { place } else { end };
        return Ok(());
    }
    let look = |indexed: &Indexed| {
        let index = indexed.index.as_ref().filter(|it| it.end.place.offset >= end.offset)?;
        let place = Some(find(index)).filter(|place| place.offset < end.offset);
        Some((place.unwrap_or(end), indexed.is_unverified))
    };
    loop {
        let found = look(&open.index.read());
        let mut is_wrong = false;
        if let Some((place, is_unverified)) = found {
            walk.at = place;
            is_wrong = is_unverified && place != end && walk.peek()?.is_err();
            if !is_wrong {
                return Ok(());
            }
        }
        let mut indexed = open.index.write();
        if is_wrong {
            *indexed = Indexed { index: Some(Index::new(&walk.segment)), is_unverified: false };
        } else if indexed.index.is_none() {
            let stored = stored_index(segments, walk)?.map(|(index, _)| index);
            *indexed = Indexed { is_unverified: stored.is_some(), index: stored };
        }
        let index = indexed.index.get_or_insert_with(|| Index::new(&walk.segment));
        if index.end.place.offset < end.offset {
            extend_index(index, walk, |_| {})?;
            if segments.state().layout.active().generation != walk.segment.generation {
                segments.save_index(&walk.segment, index, None);
            }
        }
    }
}

/// The index file of the segment, if it has one that can be built on.
pub(super) fn stored_index(
    segments: &Segments,
    walk: &mut Walk,
) -> Result<Option<(Index, Option<Producers>)>> {
    let (segment, limit) = (walk.segment, segments.options.max_producers);
    let bytes = segments.dir.open(&segment.name(Extension::Index), Access::Read).and_then(|file| {
        file.map_or(Ok(vec![]), |file| file.read_all(Index::max_bytes(&segment, limit)))
    });
    let stored = bytes.ok().and_then(|bytes| Index::decode(&bytes, segments.id, &segment, limit));
    let Some((index, producers)) = stored else { return Ok(None) };
    walk.at = index.end.place;
    let joins = walk.at == segment.end() || walk.peek()?.is_ok();
    Ok(joins.then_some((index, producers)))
}

/// Indexes the rest of the walk's segment.
pub(super) fn extend_index(
    index: &mut Index,
    walk: &mut Walk,
    mut each: impl FnMut(&Step),
) -> Result<()> {
    walk.at = index.end.place;
    loop {
        let step = walk.step()?;
        each(&step);
        let (timestamp, length) = match step {
            Step::Batch(header) => (header.max_timestamp, header.length),
            Step::Damaged(_) => (Point::UNREADABLE, u32::MAX),
            Step::End => return Ok(()),
        };
        index.end = Point { place: walk.at, max_timestamp: index.end.max_timestamp.max(timestamp) };
        if index.end.is_due(length) {
            index.points.push(index.end);
        }
    }
}
