//! Rebuilds the table of producers from segment headers and the batch headers that follow them.

use log_core::Offset;

use super::seek::{extend_index, stored_index};
use crate::Result;
use crate::format::{Index, Producers, Segment};
use crate::options::ReadMode;
use crate::segments::{ReadLimit, Segments, Step, Walk};

/// The index of the active segment, the producers at its end, and whether the index file was
/// behind.
pub(crate) fn load_active_index(
    segments: &Segments,
    walk: &mut Walk,
) -> Result<(Index, Producers, bool)> {
    let (mut index, mut producers) = match stored_index(segments, walk)? {
        Some((index, Some(producers))) if producers.unknown_from.is_none() => (index, producers),
        _ => (Index::new(&walk.segment), producers_at(segments, walk.segment.first_offset)?),
    };
    let (segment, was_behind) = (walk.segment, index.end.place != walk.segment.end());
    extend_index(&mut index, walk, |step| replay(segments, &mut producers, &segment, step))?;
    Ok((index, producers, was_behind))
}

/// The producers of the batches that start below `offset`: those of the nearest good segment
/// header, and the batches since.
pub(crate) fn producers_at(segments: &Segments, offset: Offset) -> Result<Producers> {
    loop {
        if let Some(producers) = try_producers_at(segments, offset)? {
            return Ok(producers);
        }
    }
}

/// `None` if a segment was replaced meanwhile.
fn try_producers_at(segments: &Segments, offset: Offset) -> Result<Option<Producers>> {
    let limit = segments.options.max_producers;
    let mut chain = vec![segments.state().segment(offset, ReadLimit::Durable)];
    let mut producers = loop {
        let segment = chain[chain.len() - 1];
        let Some(mut walk) = segments.walk(&segment, ReadMode::Pread)? else { return Ok(None) };
        let header = walk.producers(limit)?.ok();
        let state = segments.state();
        let Some(index) = state.layout.index_of(&segment) else { return Ok(None) };
        match header {
            Some(producers) if producers.unknown_from.is_none() => break producers,
            _ if index > 0 => chain.push(state.layout.segments[index - 1]),
            _ => break Producers::new(limit, segment.first_offset),
        }
    };
    for segment in chain.iter().rev() {
        let Some(mut walk) = segments.walk(segment, ReadMode::Pread)? else { return Ok(None) };
        while walk.at.offset < offset.min(segment.next_offset) {
            replay(segments, &mut producers, segment, &walk.step()?);
        }
    }
    Ok(Some(producers))
}

fn replay(segments: &Segments, producers: &mut Producers, segment: &Segment, step: &Step) {
    match step {
        Step::Batch(header) => producers.add(header),
        Step::Damaged(damaged) if damaged.offsets.end <= segments.first_offset() => {
            producers.forget_below(damaged.offsets.end);
        }
        Step::Damaged(damaged) => {
            producers.unknown_from.get_or_insert(damaged.offsets.start);
            segments.report_damage(segment, damaged.clone());
        }
        Step::End => {}
    }
}
