//! Keeps the newest entry of each key, under its own offset, and every entry without a key.
//!
//! A pass learns as many keys as fit in memory from the part of the log that is not clean yet, then
//! rewrites the segments up to there, oldest first, each swapped in by one edit of the manifest.
//! In that order a tombstone goes only with or after the values that it deletes, so a crash at any
//! point brings no deleted key back.

use std::time::{Duration, Instant};

use log_core::{BatchHeader, EncodedBatch, Epoch, Offset, Position};

use super::keys::Keys;
use crate::disk::Lock;
use crate::format::{Edit, Producers, Segment, Splice};
use crate::options::millis;
use crate::read::{Step, Walk};
use crate::store::{Reach, Store, View};
use crate::write::{Dropping, NewSegment, RECHECK, TICK, Writer};
use crate::{Compaction, Damage, Error, ErrorKind, ReadMode, Result};

/// Which tombstones stay, whatever their age.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Hold {
    /// Those that any of this log's cursors has yet to reach.
    Cursors,
    /// Those at or after this offset.
    From(Offset),
}

/// Entries from here on are left alone: they are not committed or sealed, or a restart replays them.
fn limit(view: &View) -> Offset {
    let sealed = view.layout.active().first_offset.min(view.end(Reach::Committed));
    view.layout.newest_checkpoint().map_or(sealed, |checkpoint| checkpoint.min(sealed))
}

impl Store {
    /// Whether there is as much new as clean, which bounds how often a byte is rewritten, or a
    /// tombstone has come of age.
    pub fn is_compaction_due(&self) -> Result<bool> {
        let idle = self.writable()?.background.compaction.try_lock();
        let Some(tombstones_due) = idle.map(|due| *due) else { return Ok(false) };
        let view = self.view();
        let (limit, clean) = (limit(&view), view.layout.head.clean);
        let (mut old, mut new) = (0, 0);
        for segment in view.layout.sealed().iter().filter(|it| it.first_offset < limit) {
            *if segment.next_offset.min(limit) <= clean { &mut old } else { &mut new } +=
                segment.bytes;
        }
        // What tombstones an earlier writer left is not known.
        let has_old_tombstones = tombstones_due.is_none_or(|due| due <= self.dir.disk.now());
        Ok(new > 0 && new >= old || old > 0 && has_old_tombstones)
    }

    /// When tombstones that were too young for the last compaction will be old enough.
    pub fn next_compaction(&self) -> Option<Duration> {
        let Some(due) = self.writer.as_ref()?.background.compaction.try_lock().map(|it| *it) else {
            // A caller is compacting, and what it leaves is not known yet.
            return Some(TICK);
        };
        let due = due.filter(|&due| due < i64::MAX && due > self.dir.disk.now() - millis(TICK))?;
        Some(self.time_until(due).min(RECHECK))
    }

    /// Where the hold stands now, with the lock that keeps it from moving back.
    fn pin(&self, hold: Hold) -> Result<(Offset, Option<Lock>)> {
        match hold {
            Hold::From(offset) => Ok((offset, None)),
            Hold::Cursors => {
                let lock = self.lock_cursors()?;
                self.settle_cursors()?;
                Ok((self.least_cursor()?.unwrap_or(Offset::MAX), Some(lock)))
            }
        }
    }

    pub fn compact(&self, rule: &Compaction, hold: Hold, is_throttled: bool) -> Result<()> {
        let writer = self.writable()?;
        let mut tombstones_due = writer.background.compaction.lock();
        let rate = is_throttled.then_some(rule.bytes_per_second.max(1));
        let mut meter =
            Meter { store: self, writer, rate, start: Instant::now(), done: 0, total: 0 };
        let (goal, now) = (limit(&self.view()), self.dir.disk.now());
        loop {
            let (tombstones_below, first_offset) = (self.pin(hold)?.0, self.first_offset.get());
            let passed = Pass::learn(self, rule, goal, &mut meter).and_then(|mut pass| {
                (pass.hold, pass.tombstones_below) = (hold, tombstones_below);
                pass.expiry = now.saturating_sub(millis(rule.tombstone_grace));
                pass.rewrite(&mut meter)?;
                if pass.end.offset >= goal {
                    // Segments that have shrunk may now fit together.
                    pass.is_merging = true;
                    pass.rewrite(&mut meter)?;
                }
                Ok(pass)
            });
            let pass = match passed {
                // A trim has overtaken the pass, or a cursor has come to need a tombstone.
                Err(error)
                    if error.kind() == ErrorKind::Gone
                        && self.first_offset.get() > first_offset =>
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
                writer.wakeups.tick.set();
                return Ok(());
            }
        }
    }
}

/// Counts the bytes that compaction moves, reports them, and holds it to its rate.
struct Meter<'a> {
    store: &'a Store,
    writer: &'a Writer,
    rate: Option<u64>,
    start: Instant,
    done: u64,
    total: u64,
}

impl Meter<'_> {
    fn spend(&mut self, bytes: u32) -> Result<()> {
        let before = self.done;
        self.done += u64::from(bytes);
        if before >> 18 != self.done >> 18 {
            self.store.options.progress.report(self.done, self.total);
            if let Some(rate) = self.rate.filter(|_| self.store.options.background) {
                let due = Duration::from_secs_f64(self.done as f64 / rate as f64);
                self.writer.background.pause(due.saturating_sub(self.start.elapsed()));
            }
        }
        self.store.check()
    }
}

struct Pass<'a> {
    store: &'a Store,
    keys: Keys,
    /// The keys are those of the entries from `clean` to `end`.
    clean: Offset,
    end: Position,
    first_offset: Offset,
    /// Batches that a retry may still ask about keep their headers.
    producers: Producers,
    hold: Hold,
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
    fn learn(
        store: &'a Store,
        rule: &Compaction,
        goal: Offset,
        meter: &mut Meter<'_>,
    ) -> Result<Self> {
        let producers = meter.writer.producers.lock().clone();
        let view = store.view();
        let (clean, first_offset) = (view.layout.head.clean, view.first_offset());
        let history = view.layout.history.clone();
        let below = view.layout.sealed().iter().filter(|it| it.first_offset < goal);
        let work = below.map(|it| it.bytes * if it.next_offset > clean { 3 } else { 2 });
        meter.total = meter.done + work.sum::<u64>();
        drop(view);

        let (mut keys, mut end) = (Keys::new(rule.memory_bytes), clean.max(first_offset));
        'full: while end < goal {
            end = end.max(store.first_offset.get());
            let mut walk = store.seek_with(end, Reach::Durable, ReadMode::Pread)?;
            let segment = walk.segment;
            if end >= segment.next_offset && end < goal {
                return Err(changed_meanwhile());
            }
            while let Some(batch) = next_batch(&mut walk)?.filter(|_| end < goal) {
                // Compaction cannot know what damaged entries would supersede, so it stops at any.
                let batch = batch.map_err(|damage| store.found(&segment, damage))?;
                meter.spend(batch.header().length)?;
                for entry in batch.entries().skip(batch.index_of(end) as usize) {
                    let (offset, entry) = entry.map_err(|_| damage_in(store, &segment, &batch))?;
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
            store,
            keys,
            clean,
            end: history.position_at(end.min(goal)),
            first_offset,
            producers,
            hold: Hold::From(Offset(0)),
            tombstones_below: Offset(0),
            expiry: i64::MIN,
            keeps_tombstones: false,
            purged: Offset(0),
            is_merging: false,
        })
    }

    /// Whether the entries that this pass has learnt from are still the log's.
    fn check_standing(&self, view: &View) -> Result<()> {
        let end = self.end.offset;
        let stands = end <= view.end(Reach::Committed)
            && view.layout.newest_checkpoint().is_none_or(|checkpoint| end <= checkpoint)
            && (end < view.first_offset() || view.layout.history.position_at(end) == self.end);
        if stands && view.layout.head.clean == self.clean {
            Ok(())
        } else {
            Err(changed_meanwhile())
        }
    }

    fn rewrite(&mut self, meter: &mut Meter<'_>) -> Result<()> {
        let (store, limit) = (self.store, self.store.options.seal_bytes());
        let mut next = Offset(0);
        loop {
            let view = store.view();
            let candidates = &view.layout.sealed()[view.layout.find(next)..];
            let candidates = candidates.iter().take_while(|it| it.first_offset < self.end.offset);
            let mut bytes = 0;
            let fits = |segment: &&Segment| {
                let is_first = bytes == 0;
                bytes += segment.bytes;
                is_first || bytes <= limit
            };
            let group: Vec<_> = candidates.take_while(fits).copied().collect();
            drop(view);
            let Some(last) = group.last() else { break };
            next = last.next_offset;
            match self.replace(&group, meter) {
                // Retention got there first.
                Err(_) if store.first_offset.get() >= group[0].next_offset => {
                    next = store.first_offset.get()
                }
                replaced => replaced?,
            }
        }
        if self.clean < self.end.offset {
            store.commit(|view, edit| {
                edit.head.clean = self.end.offset;
                self.check_standing(view)
            })?;
            self.clean = self.end.offset;
        }
        Ok(())
    }

    /// Swaps `group` for one segment without its garbage, unless that would change nothing.
    fn replace(&mut self, group: &[Segment], meter: &mut Meter<'_>) -> Result<()> {
        let (store, first) = (self.store, group[0]);
        if group.len() == 1 && (self.is_merging || !self.sift(&first, None, meter)?) {
            return Ok(());
        }
        let producers = store.producers_at(first.first_offset)?;
        let mut new =
            NewSegment::create(&meter.writer.claim, store.id, first.first_offset, &producers)?;
        let mut has_dropped = false;
        for segment in group {
            has_dropped |= self.sift(segment, Some(&mut new), meter)?;
        }
        new.finish()?;
        let purges = self.purged > store.view().layout.head.purged;
        let pinned = purges.then(|| store.pin(self.hold)).transpose()?;
        if pinned.as_ref().is_some_and(|(held_from, _)| *held_from < self.purged) {
            return Err(Error::conflict("a cursor moved back during compaction: compact again"));
        }
        let swap = |view: &View, edit: &mut Edit| {
            self.check_standing(view)?;
            let start = view.layout.index_of(&first).ok_or_else(changed_meanwhile)?;
            if view.layout.sealed().get(start..start + group.len()) != Some(group) {
                return Err(changed_meanwhile());
            }
            edit.segments = Splice::new(start..start + group.len(), vec![new.segment]);
            edit.head.purged = edit.head.purged.max(self.purged);
            if has_dropped {
                edit.head.cut_floor = edit.head.cut_floor.max(self.end.offset);
            }
            Ok(())
        };
        let removed = store.commit_and(Dropping::ForGood, swap, |_| {})?;
        drop(pinned);
        store.save_index(&new.segment, &new.index, None);
        new.file.keep();
        store.wind_down(removed);
        Ok(())
    }

    /// Copies what stays of `segment` to `out`, and says whether anything goes. Without `out` it
    /// stops as soon as it knows.
    fn sift(
        &mut self,
        segment: &Segment,
        mut out: Option<&mut NewSegment>,
        meter: &mut Meter<'_>,
    ) -> Result<bool> {
        let store = self.store;
        let mut walk = store.walk_afresh(segment)?.ok_or_else(changed_meanwhile)?;
        let (mut has_dropped, mut stays, mut bytes) = (false, Vec::new(), Vec::new());
        loop {
            let batch = match next_batch(&mut walk)? {
                Some(Ok(batch)) => batch,
                None => break,
                // Nobody reads or repairs what has been trimmed, so damage there is just dropped.
                Some(Err(hole)) if hole.offsets.end <= self.first_offset => {
                    if let Some(out) = &mut out {
                        out.push_lost(Epoch(0), hole.offsets.end, segment.last_time);
                    }
                    continue;
                }
                Some(Err(damage)) => return Err(store.found(segment, damage)),
            };
            let header = batch.header();
            meter.spend(header.length)?;
            stays.clear();
            let trimmed = batch.index_of(self.first_offset) as usize;
            for entry in batch.entries() {
                stays.push(match entry {
                    Ok((offset, entry)) => self.is_merging || self.keeps(header, offset, entry),
                    Err(_) if stays.len() < trimmed => false,
                    Err(_) => return Err(damage_in(store, segment, &batch)),
                });
            }
            let is_whole = !stays.contains(&false);
            has_dropped |= !is_whole;
            let Some(out) = &mut out else { if has_dropped { break } else { continue } };
            let is_on_record = header.producer.is_some_and(|it| self.producers.find(it).is_some());
            if !stays.contains(&true) && !is_on_record {
                out.push_gap(header);
            } else if is_whole {
                out.push(header, batch.as_bytes())?;
            } else {
                bytes.clear();
                let all = header.first_offset..header.next_offset();
                let thinned =
                    batch.rewrite(all, |index| stays[index as usize], store.id, &mut bytes);
                out.push(&thinned.map_err(|_| damage_in(store, segment, &batch))?, &bytes)?;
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
        let judged = self.first_offset..self.end.offset;
        let Some(key) = entry.key().filter(|_| judged.contains(&offset)) else { return true };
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
        Step::Hole(damage) => Some(Err(damage)),
        Step::Batch(header) => Some(walk.batch(header)?),
    })
}

fn damage_in(store: &Store, segment: &Segment, batch: &EncodedBatch<'_>) -> Error {
    let header = batch.header();
    let runs = crate::read::damaged_entries(batch);
    let first = runs.into_iter().find(|run| run.end > store.first_offset.get());
    let offsets = first.unwrap_or(header.first_offset..header.next_offset());
    let file = store.dir.join(&segment.name(crate::dir::Kind::Segment));
    store.found(segment, Damage::new(file, offsets, log_core::FormatError::EntryChecksum))
}
