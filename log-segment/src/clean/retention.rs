//! Drops the start of the log: up to an offset, or by a rule.
//!
//! A rule drops whole segments. It goes on batch by batch only where the disk is nearly full, or in
//! a segment that is larger than the whole log may be and has been trimmed before.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use log_core::Offset;

use super::punch::{MIN_HOLE, Puncher, is_disk_nearly_full};
use crate::bucket::{Published, evicted_pieces};
use crate::cursors::Cursors;
use crate::disk::millis;
use crate::format::{Edit, LogKind, Segment, Splice};
use crate::manifest::{DropCause, Removed};
use crate::options::{ReadMode, Retention};
use crate::read::seek_with;
use crate::segments::{LogState, ReadLimit, Segments, Step};
use crate::wakeups::{RECHECK, TICK, time_until};
use crate::write::Appender;
use crate::{Error, ErrorKind, Result};

/// Moves the start of one log forward.
#[derive(Debug)]
pub(crate) struct Trimmer {
    appender: Arc<Appender>,
    segments: Arc<Segments>,
    puncher: Puncher,
}

impl Trimmer {
    pub fn new(appender: &Arc<Appender>) -> Self {
        Self {
            appender: appender.clone(),
            segments: appender.segments.clone(),
            puncher: Puncher::default(),
        }
    }

    /// Frees what has been trimmed of the first segment, if the disk needs it.
    pub fn free_trimmed(&self) {
        self.puncher.free_trimmed(&self.appender);
    }

    pub fn trim_before(&self, offset: Offset) -> Result<()> {
        self.appender.check_writable()?;
        // A replica's cursors are kept by its cluster.
        let has_cursors = self.segments.state().layout.head.kind != LogKind::Replica;
        let lock = has_cursors.then(|| Cursors(&self.segments).lock()).transpose()?;
        let removed = self.trim(offset, DropCause::Explicit)?;
        drop(lock);
        removed.wind_down(&self.segments);
        self.free_trimmed();
        Ok(())
    }

    fn trim(&self, offset: Offset, cause: DropCause) -> Result<Removed> {
        self.appender.check_writable()?;
        if offset <= self.segments.start() {
            return Ok(Removed::default());
        }
        if offset > self.segments.high_watermark() {
            self.appender.sync()?;
        }
        check_trim(&self.segments.state(), offset)?;
        let start =
            |state: &LogState| check_trim(state, offset).map(|()| offset.max(state.start()));
        let removed = self.drop_before(offset, cause, start)?;
        self.appender.wakeups.upload.run_now();
        Ok(removed)
    }

    /// Where the segments end that `rule` would have leave the disk, if all below `published` may.
    pub fn evictable_end(&self, rule: &Retention, published: Offset) -> Offset {
        let (now, state) = (self.segments.dir.disk.now(), self.segments.state());
        let floor = published.min(state.end(ReadLimit::Committed));
        RetentionPlan { rule, applied: Offset(0), floor, now }.after_whole_segments(&state).0
    }

    /// Drops the entries below `offset` from the disk and not from the log, if `is_published`.
    pub fn evict_before(
        &self,
        offset: Offset,
        is_published: impl Fn(&LogState) -> bool,
    ) -> Result<()> {
        let may_evict = |state: &LogState| {
            let head = &state.layout.head;
            head.first_offset < offset
                && offset <= state.end(ReadLimit::Committed)
                && head.cut_floor == Offset(0)
                && is_published(state)
        };
        if !may_evict(&self.segments.state()) {
            return Ok(());
        }
        // Another eviction, a trim or a cut may get in first. What is left to do is found next time.
        let is_overtaken = Cell::new(false);
        let start = |state: &LogState| {
            is_overtaken.set(!may_evict(state));
            let overtaken = || Error::conflict("the log changed during an eviction");
            (!is_overtaken.get()).then(|| state.start()).ok_or_else(overtaken)
        };
        match self.drop_before(offset, DropCause::Retention, start) {
            Err(_) if is_overtaken.get() => {}
            removed => removed?.wind_down(&self.segments),
        }
        Ok(())
    }

    /// Has the disk hold nothing below `offset`, and the log begin at what `start` gives.
    fn drop_before(
        &self,
        offset: Offset,
        cause: DropCause,
        start: impl Fn(&LogState) -> Result<Offset>,
    ) -> Result<Removed> {
        match self.appender.roll_if(|active| active.next_offset == offset) {
            // The active segment then stays, and the others make room.
            Err(error) if error.kind() == ErrorKind::Full => {}
            rolled => rolled?,
        }
        let build = |state: &LogState, edit: &mut Edit| {
            let (start, local) = (start(state)?, offset.max(state.first_offset()));
            (edit.head.first_offset, edit.head.evicted_from) =
                (local, (start < local).then_some(start));
            edit.epochs = state.layout.history.trim(start);
            edit.segments = Splice::new(0..state.layout.find(offset), vec![]);
            Ok(())
        };
        let removed = self.appender.manifest.commit_edit(cause, None, build)?;
        self.appender.rebuild_producers().map(|()| removed)
    }

    /// Where `rule` would start the log, given how far that has been applied and where the last
    /// cursor stands.
    pub fn retained_start(
        &self,
        rule: &Retention,
        applied: Offset,
        cursor: Option<Offset>,
    ) -> Result<Offset> {
        self.appender.check_writable()?;
        let published = self.segments.published();
        let (now, state) = (self.segments.dir.disk.now(), self.segments.state());
        let holds = [state.layout.newest_checkpoint(), cursor.filter(|_| !rule.pass_cursors)];
        let floor = holds.into_iter().flatten().fold(state.end(ReadLimit::Committed), Offset::min);
        let plan = RetentionPlan { rule, applied, floor, now };
        let start = plan.after_pieces(&state, published.as_deref());
        if start < state.first_offset() {
            return Ok(start);
        }
        let (start, bytes) = plan.after_whole_segments(&state);
        let segment = state.segment(start, ReadLimit::Durable);
        let is_split = plan.is_split(&state, &segment, bytes);
        drop(state);
        let may_drop_more = start < floor && plan.drops(start + 1, segment.first_time, bytes);
        if may_drop_more
            && segment.disk_bytes() >= MIN_HOLE
            && (is_split || is_disk_nearly_full(&self.segments)?)
        {
            return self.after_batches(&plan, start, bytes);
        }
        Ok(start)
    }

    /// Where the log starts once the plan has dropped all that it may of the segment at `start`.
    /// That segment and the later ones take `bytes`.
    fn after_batches(
        &self,
        plan: &RetentionPlan<'_>,
        mut start: Offset,
        bytes: u64,
    ) -> Result<Offset> {
        let mut walk = match seek_with(&self.segments, start, ReadLimit::Durable, ReadMode::Pread) {
            Err(error) if error.kind() == ErrorKind::Gone => {
                return Ok(self.segments.start());
            }
            walk => walk?,
        };
        loop {
            let passed = walk.segment.share_before(walk.at.position, walk.segment.disk_bytes());
            let left = bytes.saturating_sub(passed);
            match walk.step()? {
                Step::Batch(batch) if plan.drops(batch.next_offset(), batch.append_time, left) => {
                    start = batch.next_offset();
                }
                _ => return Ok(start),
            }
        }
    }

    /// When the log's rule may drop more, though nothing is appended.
    pub fn next_retention(&self) -> Option<Duration> {
        let rule = &self.segments.options.retention;
        // Another process may move a cursor at any time, and nothing announces that.
        let without_cursors = self.retained_start(rule, Offset::MAX, None).ok();
        if without_cursors.is_none_or(|start| start > self.segments.start()) {
            return Some(TICK);
        }
        let oldest = Some(self.segments.state().layout.segments[0]).filter(|it| !it.is_empty())?;
        let expiry = rule.max_age.map(|age| oldest.last_time.saturating_add(millis(age)));
        match expiry {
            Some(time) if time > self.segments.dir.disk.now() - millis(TICK) => {
                Some(time_until(&*self.segments.dir.disk, time).min(RECHECK))
            }
            _ => (expiry.is_some() || oldest.disk_bytes() >= MIN_HOLE).then_some(RECHECK),
        }
    }

    /// Applies `rule` by this log's own checkpoints and cursors.
    pub fn retain_local(&self, rule: &Retention, cause: DropCause) -> Result<()> {
        self.appender.check_writable()?;
        let start = || -> Result<Offset> {
            let cursor = Cursors(&self.segments).least()?;
            let applied =
                cursor.into_iter().chain(self.segments.state().layout.newest_checkpoint()).min();
            self.retained_start(rule, applied.unwrap_or_default(), cursor)
        };
        if start()? <= self.segments.start() {
            self.free_trimmed();
            return Ok(());
        }
        let lock = Cursors(&self.segments).lock()?;
        Cursors(&self.segments).settle()?;
        let removed = self.trim(start()?, cause)?;
        drop(lock);
        removed.wind_down(&self.segments);
        self.free_trimmed();
        Ok(())
    }
}

fn check_trim(state: &LogState, offset: Offset) -> Result<()> {
    let mark = state.end(ReadLimit::Committed);
    if offset > mark {
        return Err(Error::invalid(format!("cannot trim before {offset}: the log ends at {mark}")));
    }
    match state.layout.newest_checkpoint() {
        Some(newest) if offset > newest => Err(Error::conflict(format!(
            "cannot trim before {offset}: a restart replays from the checkpoint at {newest}, so \
             take a later one first"
        ))),
        _ => Ok(()),
    }
}

/// A rule, with what it is applied to.
struct RetentionPlan<'a> {
    rule: &'a Retention,
    applied: Offset,
    /// Nothing from here on may go.
    floor: Offset,
    now: i64,
}

impl RetentionPlan<'_> {
    /// Where the log starts once all the evicted entries have gone that may. None may while it is
    /// not known what the bucket holds.
    fn after_pieces(&self, state: &LogState, published: Option<&Published>) -> Offset {
        if state.start() == state.first_offset() {
            return state.start();
        }
        let pieces = published.map_or(Vec::new(), |it| evicted_pieces(state, it));
        let times = pieces.iter().map(|it| Some(it.last_append));
        let segments = state.layout.segments.iter();
        let times = times.chain(segments.clone().map(last_append));
        let expired = self.rule.max_age.map_or(0, |age| expired(times, self.now, millis(age)));
        let sizes = pieces.iter().map(|it| it.bytes).chain(segments.map(Segment::disk_bytes));
        let (mut start, mut bytes) = (state.start(), sizes.sum::<u64>());
        for (index, piece) in pieces.iter().enumerate() {
            let end = piece.offsets.end;
            let drops = index < expired
                || self.rule.max_bytes.is_some_and(|limit| bytes > limit)
                || self.rule.drop_applied && end <= self.applied;
            if end > self.floor || !drops {
                break;
            }
            (start, bytes) = (end, bytes - piece.bytes);
        }
        start
    }

    /// Where the log starts once all the segments have gone that may, and the size of the others.
    fn after_whole_segments(&self, state: &LogState) -> (Offset, u64) {
        let (layout, rule) = (&state.layout, self.rule);
        let times = layout.segments.iter().map(last_append);
        let expired = rule.max_age.map_or(0, |age| expired(times, self.now, millis(age)));
        let mut bytes: u64 =
            rule.max_bytes.map_or(0, |_| layout.segments.iter().map(Segment::disk_bytes).sum());
        let mut start = state.first_offset();
        for (index, segment) in layout.segments.iter().enumerate() {
            // Only age takes the active segment too, so that a quiet log still expires.
            let is_sealed = index < layout.sealed().len();
            let is_too_much = rule.max_bytes.is_some_and(|limit| bytes > limit)
                && !self.is_split(state, segment, bytes);
            let is_applied = rule.drop_applied && segment.next_offset <= self.applied;
            if segment.next_offset > self.floor
                || !(index < expired || is_sealed && (is_too_much || is_applied))
            {
                break;
            }
            start = start.max(segment.next_offset);
            bytes = bytes.saturating_sub(segment.disk_bytes());
        }
        (start, bytes)
    }

    /// Whether `segment` was sealed to free its start, and is larger than the log may be. Dropping
    /// it whole could then leave nothing of the size that the last trim was asked to keep.
    fn is_split(&self, state: &LogState, segment: &Segment, bytes: u64) -> bool {
        let size = segment.disk_bytes();
        let is_oversized = |limit| size > limit && bytes.saturating_sub(size) < limit;
        segment.first_offset < state.first_offset()
            && segment.generation != state.layout.active().generation
            && size >= MIN_HOLE
            && self.rule.max_bytes.is_some_and(is_oversized)
    }

    /// Whether a batch goes that ends at `end`, and takes `bytes` with all that follow it.
    fn drops(&self, end: Offset, append_time: i64, bytes: u64) -> bool {
        let rule = self.rule;
        let has_passed = |age| self.now.saturating_sub(append_time) >= millis(age);
        end <= self.floor
            && (rule.max_bytes.is_some_and(|limit| bytes > limit)
                || rule.drop_applied && end <= self.applied
                || rule.max_age.is_some_and(has_passed))
    }
}

/// How many segments, from the oldest on, have passed `max_age`. One from the future was written
/// under a wrong clock: it is at least as old as the next one that has a believable time.
fn expired(times: impl Iterator<Item = Option<i64>>, now: i64, max_age: i64) -> usize {
    let believable = times.zip(1..).filter_map(|(time, count)| Some((time?, count)));
    let believable = believable.filter(|(time, _)| *time <= now);
    let old = believable.take_while(|(time, _)| now.saturating_sub(*time) >= max_age);
    old.last().map_or(0, |(_, count)| count)
}

fn last_append(segment: &Segment) -> Option<i64> {
    (!segment.is_empty()).then_some(segment.last_time)
}
