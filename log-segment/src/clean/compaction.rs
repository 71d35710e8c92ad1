//! Keeps the newest entry of each key, under its own offset, and every entry without a key.
//!
//! A pass learns as many keys as fit in memory from the part of the log that is not clean yet, then
//! rewrites the segments up to there, oldest first, each swapped in by one edit of the manifest.
//! In that order a tombstone goes only with or after the values that it deletes, so a crash at any
//! point brings no deleted key back.

use std::sync::Arc;
use std::time::Duration;

use log_core::{BatchHeader, EncodedBatch, Epoch, Offset, Position};

use super::keys::Keys;
use super::packing::pack_codec;
use super::throttle::{Sleeper, Throttle};
use crate::cursors::Cursors;
use crate::disk::{Lock, millis};
use crate::files::NewSegment;
use crate::format::{Edit, Producers, Segment, Splice};
use crate::locks::Mutex;
use crate::manifest::DropCause;
use crate::options::{Compaction, ReadMode};
use crate::read::{producers_at, seek_with};
use crate::segments::{LogState, ReadLimit, Segments, Step, Walk, damaged_entries};
use crate::wakeups::{RECHECK, TICK, time_until};
use crate::write::Appender;
use crate::{Damage, Error, ErrorKind, Result};

/// Which tombstones stay, whatever their age.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TombstoneHold {
    /// Those that any of this log's cursors has yet to reach.
    Cursors,
    /// Those at or after this offset.
    From(Offset),
}

/// Entries from here on are left alone: they are not committed or sealed, their segment was
/// appended to within `lag`, or a restart replays them.
fn limit(state: &LogState, lag: Duration, now: i64) -> Offset {
    let is_young = |it: &&Segment| !lag.is_zero() && now.saturating_sub(it.last_time) < millis(lag);
    let young = state.layout.sealed().iter().filter(|it| !it.is_empty()).find(is_young);
    let sealed =
        young.unwrap_or(state.layout.active()).first_offset.min(state.end(ReadLimit::Committed));
    state.layout.newest_checkpoint().map_or(sealed, |checkpoint| checkpoint.min(sealed))
}

/// Compacts one log, one run at a time.
#[derive(Debug)]
pub(crate) struct Compactor {
    appender: Arc<Appender>,
    segments: Arc<Segments>,
    /// Held throughout a run. It says when tombstones that were too young for the last are due.
    tombstones_due: Mutex<Option<i64>>,
    sleeper: Sleeper,
}

impl Compactor {
    pub fn new(appender: &Arc<Appender>) -> Self {
        Self {
            appender: appender.clone(),
            segments: appender.segments.clone(),
            tombstones_due: Mutex::default(),
            sleeper: Sleeper::default(),
        }
    }

    /// Wakes a run that is pausing to keep to its rate, so that it finds the log closed.
    pub fn stop(&self) {
        self.sleeper.stop();
    }

    pub(super) fn throttle(&self, rate: Option<u64>) -> Throttle<'_> {
        Throttle::new(&self.segments, &self.sleeper, rate)
    }

    /// Keeps compaction from running, for whoever else rewrites segments.
    pub(super) fn exclude(&self) -> impl Sized {
        self.tombstones_due.lock()
    }

    /// Whether there is as much new as clean, which bounds how often a byte is rewritten, or a
    /// tombstone has come of age.
    pub fn is_compaction_due(&self, lag: Duration) -> Result<bool> {
        self.appender.check_writable()?;
        let idle = self.tombstones_due.try_lock();
        let Some(tombstones_due) = idle.map(|due| *due) else { return Ok(false) };
        let (now, state) = (self.segments.dir.disk.now(), self.segments.state());
        let (limit, clean) = (limit(&state, lag, now), state.layout.head.clean);
        let (mut old, mut new) = (0, 0);
        for segment in state.layout.sealed().iter().filter(|it| it.first_offset < limit) {
            *if segment.next_offset.min(limit) <= clean { &mut old } else { &mut new } +=
                segment.bytes;
        }
        // What tombstones an earlier writer left is not known.
        let has_old_tombstones = tombstones_due.is_none_or(|due| due <= now);
        Ok(new > 0 && new >= old || old > 0 && has_old_tombstones)
    }

    /// When tombstones that were too young for the last compaction will be old enough.
    pub fn next_compaction(&self) -> Option<Duration> {
        let Some(due) = self.tombstones_due.try_lock().map(|it| *it) else {
            // A caller is compacting, and what it leaves is not known yet.
            return Some(TICK);
        };
        let due =
            due.filter(|&due| due < i64::MAX && due > self.segments.dir.disk.now() - millis(TICK))?;
        Some(time_until(&*self.segments.dir.disk, due).min(RECHECK))
    }

    /// Where the hold stands now, with the lock that keeps it from moving back.
    fn pin(&self, hold: TombstoneHold) -> Result<(Offset, Option<Lock>)> {
        match hold {
            TombstoneHold::From(offset) => Ok((offset, None)),
            TombstoneHold::Cursors => {
                let lock = Cursors(&self.segments).lock()?;
                Cursors(&self.segments).settle()?;
                Ok((Cursors(&self.segments).least()?.unwrap_or(Offset::MAX), Some(lock)))
            }
        }
    }

    pub fn compact(
        &self,
        rule: &Compaction,
        hold: TombstoneHold,
        is_throttled: bool,
    ) -> Result<()> {
        self.appender.check_writable()?;
        check_all_local(&self.segments.state())?;
        let mut tombstones_due = self.tombstones_due.lock();
        let mut throttle = self.throttle(is_throttled.then_some(rule.bytes_per_second.max(1)));
        let now = self.segments.dir.disk.now();
        let goal = limit(&self.segments.state(), rule.lag, now);
        loop {
            let (tombstones_below, first_offset) =
                (self.pin(hold)?.0, self.segments.first_offset());
            let passed =
                Pass::build_key_map(self, rule, goal, &mut throttle).and_then(|mut pass| {
                    (pass.hold, pass.tombstones_below) = (hold, tombstones_below);
                    pass.expiry = now.saturating_sub(millis(rule.tombstone_grace));
                    pass.rewrite(&mut throttle)?;
                    if pass.end.offset >= goal {
                        // Segments that have shrunk may now fit together.
                        pass.is_merging = true;
                        pass.rewrite(&mut throttle)?;
                    }
                    Ok(pass)
                });
            let pass = match passed {
                // A trim has overtaken the pass, or a cursor has come to need a tombstone.
                Err(error)
                    if error.kind() == ErrorKind::Gone
                        && self.segments.first_offset() > first_offset =>
                {
                    continue;
                }
                Err(error)
                    if error.kind() == ErrorKind::Conflict
                        && self.pin(hold)?.0 < tombstones_below =>
                {
                    continue;
                }
                passed => passed?,
            };
            if pass.end.offset >= goal {
                let wait = millis(rule.tombstone_grace).max(60_000);
                *tombstones_due =
                    Some(if pass.keeps_tombstones { now.saturating_add(wait) } else { i64::MAX });
                self.appender.wakeups.tick.set();
                return Ok(());
            }
        }
    }
}

struct Pass<'a> {
    compactor: &'a Compactor,
    appender: &'a Appender,
    keys: Keys,
    /// The keys are those of the entries from `clean` to `end`.
    clean: Offset,
    end: Position,
    first_offset: Offset,
    /// Batches that a retry may still ask about keep their headers.
    producers: Producers,
    hold: TombstoneHold,
    /// Where the hold stood when the pass began.
    tombstones_below: Offset,
    /// Tombstones appended at or before this time are old enough to go.
    expiry: i64,
    keeps_tombstones: bool,
    /// The offset after the last tombstone that was dropped.
    purged: Offset,
    /// Whether it only joins segments, and drops nothing.
    is_merging: bool,
}

fn changed_meanwhile() -> Error {
    Error::conflict("the log was cut, repaired or checkpointed during compaction: compact again")
}

impl<'a> Pass<'a> {
    fn build_key_map(
        compactor: &'a Compactor,
        rule: &Compaction,
        goal: Offset,
        throttle: &mut Throttle<'_>,
    ) -> Result<Self> {
        let appender = &*compactor.appender;
        let (segments, producers) = (&*appender.segments, appender.producers().clone());
        let state = segments.state();
        let (clean, first_offset) = (state.layout.head.clean, state.first_offset());
        let history = state.layout.history.clone();
        let below = state.layout.sealed().iter().filter(|it| it.first_offset < goal);
        let work = below.map(|it| it.bytes * if it.next_offset > clean { 3 } else { 2 });
        throttle.expect(work.sum());
        drop(state);

        let (mut keys, mut end) = (Keys::new(rule.memory_bytes), clean.max(first_offset));
        'full: while end < goal {
            end = end.max(segments.first_offset());
            let mut walk = seek_with(segments, end, ReadLimit::Durable, ReadMode::Pread)?;
            let segment = walk.segment;
            if end >= segment.next_offset && end < goal {
                return Err(changed_meanwhile());
            }
            while let Some(batch) = next_batch(&mut walk)?.filter(|_| end < goal) {
                // Compaction cannot know what damaged entries would supersede, so it stops at any.
                let batch = batch.map_err(|damage| segments.report_damage(&segment, damage))?;
                throttle.spend(batch.header().length)?;
                let mut scratch = Vec::new();
                let batch = (batch.inflate(segments.id, &mut scratch))
                    .map_err(|flaw| segments.report_flaw(&segment, batch.header(), flaw))?;
                for entry in batch.entries().skip(batch.index_of(end) as usize) {
                    let (offset, entry) =
                        entry.map_err(|_| damage_in(segments, &segment, &batch))?;
                    if let Some(key) = entry.key().filter(|_| (end..goal).contains(&offset))
                        && !keys.insert(key, offset)
                    {
                        end = offset;
                        break 'full;
                    }
                }
                end = batch.header().next_offset().min(goal);
            }
        }
        Ok(Self {
            compactor,
            appender,
            keys,
            clean,
            end: history.position_at(end.min(goal)),
            first_offset,
            producers,
            hold: TombstoneHold::From(Offset(0)),
            tombstones_below: Offset(0),
            expiry: i64::MIN,
            keeps_tombstones: false,
            purged: Offset(0),
            is_merging: false,
        })
    }

    /// Whether the entries that this pass has learnt from are still the log's.
    fn check_still_valid(&self, state: &LogState) -> Result<()> {
        check_all_local(state)?;
        let end = self.end.offset;
        let is_valid = end <= state.end(ReadLimit::Committed)
            && state.layout.newest_checkpoint().is_none_or(|checkpoint| end <= checkpoint)
            && (end < state.first_offset() || state.layout.history.position_at(end) == self.end);
        if is_valid && state.layout.head.clean == self.clean {
            Ok(())
        } else {
            Err(changed_meanwhile())
        }
    }

    fn rewrite(&mut self, throttle: &mut Throttle<'_>) -> Result<()> {
        let segments = &*self.appender.segments;
        let limit = segments.options.seal_bytes();
        let mut next = Offset(0);
        loop {
            let state = segments.state();
            let candidates = &state.layout.sealed()[state.layout.find(next)..];
            let candidates = candidates.iter().take_while(|it| it.first_offset < self.end.offset);
            let mut bytes = 0;
            let fits = |segment: &&Segment| {
                let is_first = bytes == 0;
                bytes += segment.bytes;
                is_first || bytes <= limit
            };
            let inputs: Vec<_> = candidates.take_while(fits).copied().collect();
            drop(state);
            let Some(last) = inputs.last() else { break };
            next = last.next_offset;
            match self.replace(&inputs, throttle) {
                // Retention got there first.
                Err(_) if segments.first_offset() >= inputs[0].next_offset => {
                    next = segments.first_offset()
                }
                replaced => replaced?,
            }
        }
        if self.clean < self.end.offset {
            self.appender.manifest.commit(|state, edit| {
                edit.head.clean = self.end.offset;
                self.check_still_valid(state)
            })?;
            self.clean = self.end.offset;
        }
        Ok(())
    }

    /// Swaps `inputs` for one segment without its garbage, unless that would change nothing.
    fn replace(&mut self, inputs: &[Segment], throttle: &mut Throttle<'_>) -> Result<()> {
        let (segments, first) = (&*self.appender.segments, inputs[0]);
        if inputs.len() == 1 && (self.is_merging || !self.filter_segment(&first, None, throttle)?) {
            return Ok(());
        }
        let producers = producers_at(segments, first.first_offset)?;
        let packs = segments.options.compresses() || inputs.iter().any(Segment::is_packed);
        let mut new = NewSegment::create_as(
            &self.appender.writer_lock,
            segments.id,
            first.first_offset,
            &producers,
            packs.then(|| pack_codec(segments)),
        )?;
        let mut has_dropped = false;
        for segment in inputs {
            has_dropped |= self.filter_segment(segment, Some(&mut new), throttle)?;
        }
        new.finish()?;
        let purges = self.purged > segments.state().layout.head.purged;
        let pinned = purges.then(|| self.compactor.pin(self.hold)).transpose()?;
        if pinned.as_ref().is_some_and(|(held_from, _)| *held_from < self.purged) {
            return Err(Error::conflict("a cursor moved back during compaction: compact again"));
        }
        let swap = |state: &LogState, edit: &mut Edit| {
            self.check_still_valid(state)?;
            let start = state.layout.index_of(&first).ok_or_else(changed_meanwhile)?;
            if state.layout.sealed().get(start..start + inputs.len()) != Some(inputs) {
                return Err(changed_meanwhile());
            }
            edit.segments = Splice::new(start..start + inputs.len(), vec![new.segment]);
            edit.head.purged = edit.head.purged.max(self.purged);
            if has_dropped {
                edit.head.cut_floor = edit.head.cut_floor.max(self.end.offset);
            }
            Ok(())
        };
        let removed = self.appender.manifest.commit_edit(DropCause::Explicit, None, swap)?;
        drop(pinned);
        segments.save_index(&new.segment, &new.index, None);
        new.file.keep();
        removed.wind_down(segments);
        Ok(())
    }

    /// Copies what stays of `segment` to `out`, and says whether anything goes. Without `out` it
    /// stops as soon as it knows.
    fn filter_segment(
        &mut self,
        segment: &Segment,
        mut out: Option<&mut NewSegment>,
        throttle: &mut Throttle<'_>,
    ) -> Result<bool> {
        let segments = &*self.appender.segments;
        let mut walk = segments.walk_afresh(segment)?.ok_or_else(changed_meanwhile)?;
        let (mut has_dropped, mut stays, mut bytes) = (false, Vec::new(), Vec::new());
        loop {
            let batch = match next_batch(&mut walk)? {
                Some(Ok(batch)) => batch,
                None => break,
                // Nobody reads or repairs what has been trimmed, so damage there is just dropped.
                Some(Err(damaged)) if damaged.offsets.end <= self.first_offset => {
                    if let Some(out) = &mut out {
                        out.push_lost(Epoch(0), damaged.offsets.end, segment.last_time);
                    }
                    continue;
                }
                Some(Err(damage)) => return Err(segments.report_damage(segment, damage)),
            };
            let header = batch.header();
            throttle.spend(header.length)?;
            stays.clear();
            let mut scratch = Vec::new();
            let plain = match batch.inflate(segments.id, &mut scratch) {
                Ok(plain) => plain,
                Err(_) if header.next_offset() <= self.first_offset => {
                    out.iter_mut().for_each(|out| out.push_gap(header));
                    continue;
                }
                Err(flaw) => return Err(segments.report_flaw(segment, header, flaw)),
            };
            let trimmed = plain.index_of(self.first_offset) as usize;
            for entry in plain.entries() {
                stays.push(match entry {
                    Ok((offset, entry)) => self.is_merging || self.keeps(header, offset, entry),
                    Err(_) if stays.len() < trimmed => false,
                    Err(_) => return Err(damage_in(segments, segment, &batch)),
                });
            }
            let is_whole = !stays.contains(&false);
            has_dropped |= !is_whole;
            let Some(out) = &mut out else { if has_dropped { break } else { continue } };
            let is_kafka = header.kafka_producer().is_some();
            let is_in_producer_table =
                header.producer.is_some_and(|it| self.producers.find(it, is_kafka).is_some());
            if !stays.contains(&true) && !is_in_producer_table {
                out.push_gap(header);
            } else if is_whole {
                out.push(header, batch.as_bytes())?;
            } else {
                bytes.clear();
                let all = header.first_offset..header.next_offset();
                let thinned =
                    batch.rewrite(all, |index| stays[index as usize], segments.id, &mut bytes);
                out.push(&thinned.map_err(|_| damage_in(segments, segment, &batch))?, &bytes)?;
            }
        }
        Ok(has_dropped)
    }

    fn keeps(
        &mut self,
        batch: &BatchHeader,
        offset: Offset,
        entry: log_core::EntryRef<'_>,
    ) -> bool {
        let compacted = self.first_offset..self.end.offset;
        let Some(key) = entry.key().filter(|_| compacted.contains(&offset)) else { return true };
        if self.keys.newest(key).is_some_and(|newest| newest > offset) {
            return false;
        }
        if entry.value().is_some() {
            return true;
        }
        let goes = offset < self.tombstones_below && batch.append_time <= self.expiry;
        match goes {
            true => self.purged = self.purged.max(offset + 1),
            false => self.keeps_tombstones = true,
        }
        !goes
    }
}

fn next_batch(walk: &mut Walk) -> Result<Option<Result<EncodedBatch<'_>, Damage>>> {
    Ok(match walk.step()? {
        Step::End => None,
        Step::Damaged(damage) => Some(Err(damage)),
        Step::Batch(header) => Some(walk.batch(header)?),
    })
}

fn damage_in(segments: &Segments, segment: &Segment, batch: &EncodedBatch<'_>) -> Error {
    let header = batch.header();
    let runs = damaged_entries(batch);
    let first = runs.into_iter().find(|run| run.end > segments.first_offset());
    let offsets = first.unwrap_or(header.first_offset..header.next_offset());
    let file = segments.dir.join(&segment.file_name());
    segments
        .report_damage(segment, Damage::new(file, offsets, log_core::FormatError::EntryChecksum))
}

/// A tombstone must not go while the bucket has a value that it deletes.
fn check_all_local(state: &LogState) -> Result<()> {
    let Some(from) = state.layout.head.evicted_from else { return Ok(()) };
    Err(Error::conflict(format!(
        "cannot compact the log: its entries {from}..{} are only in its bucket",
        state.first_offset()
    )))
}
