//! Lookups by offset and by time: a binary search over segments, one over the sparse index, then a
//! short walk.

use log_core::Offset;

use super::cache::Indexed;
use super::rows::Rows;
use super::{Entry, OpenSegment, Step, Walk};
use crate::dir::Kind;
use crate::disk::Access;
use crate::format::{Index, Place, Point, Producers, Segment};
use crate::store::{Reach, Store};
use crate::{ReadMode, Result};

impl Store {
    /// A walk from the start of `segment`, or `None` if that has just been dropped or replaced.
    pub fn walk(&self, segment: &Segment, mode: ReadMode) -> Result<Option<Walk>> {
        let may_map = self.writer.as_ref().is_some_and(|it| it.punching.allows_map(segment));
        let (mode, view) = (if may_map { mode } else { ReadMode::Pread }, self.view());
        let active = view.active.as_ref().filter(|_| view.written.generation == segment.generation);
        let evicted = active.filter(|open| open.is_evicted).cloned();
        let known = active.filter(|open| !open.is_evicted).cloned();
        let known = known.or_else(|| self.cache.get(segment));
        drop(view);
        self.dir.cache.note_use();
        if let Some(open) = known {
            return Ok(Some(Walk::new(open, *segment, self.id, mode)));
        }
        let Some(Walk { open, .. }) = self.walk_afresh(segment)? else { return Ok(None) };
        // The writer's index of the active segment is complete, and its index file may not be.
        let open = evicted.map(|it| it.with_file(open.file.clone())).unwrap_or(open);
        let view = self.view();
        if open.file.is_some() && view.layout.index_of(segment).is_some() {
            self.cache.insert(segment, open.clone());
        }
        drop(view);
        self.dir.cache.note_open();
        Ok(Some(Walk::new(open, *segment, self.id, mode)))
    }

    /// As [`Self::walk`], on whatever file has the segment's name now.
    pub fn walk_afresh(&self, segment: &Segment) -> Result<Option<Walk>> {
        let open = OpenSegment::open(&self.dir, segment, Access::Read)?;
        if open.file.is_none() {
            self.check()?;
        }
        // Even if it has opened, the writer may not have seen that, and be writing over it.
        self.follow(open.file.is_none())?;
        if self.view().layout.index_of(segment).is_none() {
            return Ok(None);
        }
        Ok(Some(Walk::new(open, *segment, self.id, ReadMode::Pread)))
    }

    /// The same segment on a new handle, which keeps the index. The old one's map goes with the last
    /// reader or entry that uses it.
    pub fn reopen(&self, old: Walk) -> Result<Option<Walk>> {
        self.cache.remove(&old.segment);
        let Some(new) = self.walk(&old.segment, ReadMode::Pread)? else { return Ok(None) };
        let known = old.open.index.read().clone();
        let mut indexed = new.open.index.write();
        if indexed.index.is_none() {
            *indexed = known;
        }
        drop(indexed);
        Ok(Some(new))
    }

    /// Only durable bytes are mapped, and only in the process that knows they will stay.
    fn read_mode(&self, reach: Reach) -> ReadMode {
        let may_map = self.writer.is_some() && reach != Reach::Written;
        if may_map { self.options.read_mode } else { ReadMode::Pread }
    }

    /// A walk whose next step covers `offset`.
    pub fn seek(&self, offset: Offset, reach: Reach) -> Result<Walk> {
        self.seek_with(offset, reach, self.read_mode(reach))
    }

    pub fn seek_with(&self, offset: Offset, reach: Reach, mode: ReadMode) -> Result<Walk> {
        loop {
            let view = self.view();
            view.check_not_gone(offset)?;
            let segment = view.segment(offset, reach);
            drop(view);
            let Some(mut walk) = self.walk(&segment, mode)? else { continue };
            if offset >= segment.next_offset {
                walk.at = segment.end();
            } else if offset > segment.first_offset {
                self.jump(&mut walk, |index| index.before(offset))?;
                walk.advance_to(offset)?;
            }
            return Ok(walk);
        }
    }

    /// Moves `walk` to the place that `find` picks from the index.
    pub fn jump(&self, walk: &mut Walk, find: impl Fn(&Index) -> Place) -> Result<()> {
        let (open, end) = (walk.open.clone(), walk.segment.end());
        let look = |indexed: &Indexed| {
            let index = indexed.index.as_ref().filter(|it| it.end.place.offset >= end.offset)?;
            let place = Some(find(index)).filter(|place| place.offset < end.offset);
            Some((place.unwrap_or(end), indexed.is_hearsay))
        };
        loop {
            let found = look(&open.index.read());
            let mut is_wrong = false;
            if let Some((place, is_hearsay)) = found {
                walk.at = place;
                is_wrong = is_hearsay && place != end && walk.peek()?.is_err();
                if !is_wrong {
                    return Ok(());
                }
            }
            let mut indexed = open.index.write();
            if is_wrong {
                *indexed = Indexed { index: Some(Index::new(&walk.segment)), is_hearsay: false };
            } else if indexed.index.is_none() {
                let stored = self.stored_index(walk)?.map(|(index, _)| index);
                *indexed = Indexed { is_hearsay: stored.is_some(), index: stored };
            }
            let index = indexed.index.get_or_insert_with(|| Index::new(&walk.segment));
            if index.end.place.offset < end.offset {
                extend_index(index, walk, |_| {})?;
                if self.view().layout.active().generation != walk.segment.generation {
                    self.save_index(&walk.segment, index, None);
                }
            }
        }
    }

    /// The index file of the segment, if it has one that can be built on.
    fn stored_index(&self, walk: &mut Walk) -> Result<Option<(Index, Option<Producers>)>> {
        let (segment, limit) = (walk.segment, self.options.max_producers);
        let bytes = self.dir.open(&segment.name(Kind::Index), Access::Read).and_then(|file| {
            file.map_or(Ok(vec![]), |file| file.read_all(Index::max_bytes(&segment, limit)))
        });
        let stored = bytes.ok().and_then(|bytes| Index::decode(&bytes, self.id, &segment, limit));
        let Some((index, producers)) = stored else { return Ok(None) };
        walk.at = index.end.place;
        let joins = walk.at == segment.end() || walk.peek()?.is_ok();
        Ok(joins.then_some((index, producers)))
    }

    /// An index is only a cache, so it is not synced, and failing to write it is no error.
    pub fn save_index(&self, segment: &Segment, index: &Index, producers: Option<&[u8]>) {
        let is_worth_it = index.points.len() > 1 && index.end.max_timestamp != UNREADABLE;
        let Some(writer) = self.writer.as_ref().filter(|_| is_worth_it) else { return };
        let (new, name) = (segment.name(Kind::NewIndex), segment.name(Kind::Index));
        let saved = writer.claim.while_held(|dir| {
            dir.create(&new)?.write(0, &index.encode(self.id, segment, producers))?;
            dir.rename(&new, &name)
        });
        if let Err(error) = saved {
            tracing::debug!("an index will have to be rebuilt: {error}");
        }
    }

    /// The index of the active segment, the producers at its end, and whether the index file was
    /// behind.
    pub fn resume(&self, walk: &mut Walk) -> Result<(Index, Producers, bool)> {
        let (mut index, mut producers) = match self.stored_index(walk)? {
            Some((index, Some(producers))) if producers.unknown_from.is_none() => {
                (index, producers)
            }
            _ => (Index::new(&walk.segment), self.producers_at(walk.segment.first_offset)?),
        };
        let (segment, was_behind) = (walk.segment, index.end.place != walk.segment.end());
        extend_index(&mut index, walk, |step| self.replay(&mut producers, &segment, step))?;
        Ok((index, producers, was_behind))
    }

    /// The producers of the batches that start below `offset`: those of the nearest good segment
    /// header, and the batches since.
    pub fn producers_at(&self, offset: Offset) -> Result<Producers> {
        loop {
            if let Some(producers) = self.try_producers_at(offset)? {
                return Ok(producers);
            }
        }
    }

    /// `None` if a segment was replaced meanwhile.
    fn try_producers_at(&self, offset: Offset) -> Result<Option<Producers>> {
        let limit = self.options.max_producers;
        let mut segments = vec![self.view().segment(offset, Reach::Durable)];
        let mut producers = loop {
            let segment = segments[segments.len() - 1];
            let Some(mut walk) = self.walk(&segment, ReadMode::Pread)? else { return Ok(None) };
            let header = walk.producers(limit)?.ok();
            let view = self.view();
            let Some(index) = view.layout.index_of(&segment) else { return Ok(None) };
            match header {
                Some(producers) if producers.unknown_from.is_none() => break producers,
                _ if index > 0 => segments.push(view.layout.segments[index - 1]),
                _ => break Producers::new(limit, segment.first_offset),
            }
        };
        for segment in segments.iter().rev() {
            let Some(mut walk) = self.walk(segment, ReadMode::Pread)? else { return Ok(None) };
            while walk.at.offset < offset.min(segment.next_offset) {
                self.replay(&mut producers, segment, &walk.step()?);
            }
        }
        Ok(Some(producers))
    }

    fn replay(&self, producers: &mut Producers, segment: &Segment, step: &Step) {
        match step {
            Step::Batch(header) => producers.add(header),
            Step::Hole(hole) if hole.offsets.end <= self.first_offset.get() => {
                producers.forget_below(hole.offsets.end);
            }
            Step::Hole(hole) => {
                producers.unknown_from.get_or_insert(hole.offsets.start);
                self.found(segment, hole.clone());
            }
            Step::End => {}
        }
    }

    /// The committed entry at `offset`. Only that one is checksummed.
    pub fn get(&self, offset: Offset) -> Result<Option<Entry>> {
        if offset >= self.current()?.end(Reach::Committed) {
            return Ok(None);
        }
        let mut walk = self.seek(offset, Reach::Committed)?;
        let entry = self.rows(&mut walk, offset..offset + 1)?.and_then(|mut rows| rows.next());
        entry
            .transpose()
            .map_err(|(offsets, flaw)| self.found(&walk.segment, walk.damage(offsets, flaw)))
    }

    /// Takes one step, and gives those of its entries that are within `offsets`.
    #[inline]
    pub(super) fn rows(
        &self,
        walk: &mut Walk,
        offsets: std::ops::Range<Offset>,
    ) -> Result<Option<Rows>> {
        let damage = match walk.step()? {
            Step::End => return Ok(None),
            Step::Hole(damage) => damage,
            Step::Batch(header) => match walk.batch_in_window(header)? {
                Ok((batch, window, start)) => {
                    return Ok(Some(Rows::new(&batch, window.clone(), start, offsets)));
                }
                Err(damage) => damage,
            },
        };
        Err(self.found(&walk.segment, damage))
    }

    /// The offset of the first committed entry whose timestamp is `time` or later, or else the mark.
    pub fn offset_at(&self, time: i64) -> Result<Offset> {
        let mut from = Offset(0);
        loop {
            let view = self.current()?;
            let end = view.end(Reach::Committed);
            from = from.max(view.first_offset());
            let later = &view.layout.segments[view.layout.find(from)..];
            let segment = later.iter().find(|segment| segment.max_timestamp >= time).copied();
            drop(view);
            let Some(segment) = segment.filter(|_| from < end) else { return Ok(end) };
            let mode = self.read_mode(Reach::Committed);
            let Some(mut walk) = self.walk(&segment, mode)? else { continue };
            let later = |index: &Index| {
                std::cmp::max_by_key(index.before_time(time), index.before(from), |it| it.position)
            };
            self.jump(&mut walk, later)?;
            walk.advance_to(from)?;
            while walk.at.offset < segment.next_offset {
                if let Ok(header) = walk.peek()?
                    && header.max_timestamp < time
                {
                    walk.pass(&header);
                    continue;
                }
                for entry in self.rows(&mut walk, from..end)?.into_iter().flatten() {
                    let entry =
                        entry.map_err(|(at, flaw)| self.found(&segment, walk.damage(at, flaw)))?;
                    if entry.timestamp() >= time {
                        return Ok(entry.offset());
                    }
                }
            }
            from = segment.next_offset;
        }
    }
}

/// Stands for the timestamps in a hole, so that no search by time passes over one.
const UNREADABLE: i64 = i64::MAX;

/// Indexes the rest of the walk's segment.
fn extend_index(index: &mut Index, walk: &mut Walk, mut each: impl FnMut(&Step)) -> Result<()> {
    walk.at = index.end.place;
    loop {
        let step = walk.step()?;
        each(&step);
        let (timestamp, length) = match step {
            Step::Batch(header) => (header.max_timestamp, header.length),
            Step::Hole(_) => (UNREADABLE, u32::MAX),
            Step::End => return Ok(()),
        };
        index.end = Point { place: walk.at, max_timestamp: index.end.max_timestamp.max(timestamp) };
        if index.end.is_due(length) {
            index.points.push(index.end);
        }
    }
}
