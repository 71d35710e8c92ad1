//! Mends one segment by writing it anew: its own good batches, with the damaged ranges between them
//! filled from other copies. The old file stays in place until the new one is whole.

use std::ops::Range;

use log_core::{BatchHeader, EncodedBatch, LogId, Offset};

use crate::clean::pack_codec;
use crate::files::NewSegment;
use crate::format::{Extension, History, Segment, Splice};
use crate::log::Log;
use crate::read::producers_at;
use crate::segments::{Step, Walk, damaged_entries};
use crate::{Damage, Error, Result};

/// The mending of one segment. Call [`Self::wanted`], [`Self::supply`] what another copy's
/// [`read_for_repair`](crate::Source::read_for_repair) gives for that offset, and repeat until
/// nothing is wanted; then [`Self::finish`]. Dropping it changes nothing.
#[derive(Debug)]
pub struct Repair {
    log: Log,
    /// `None` if the segment had already left the log.
    work: Option<Rewrite>,
}

#[derive(Debug)]
struct Rewrite {
    old: Walk,
    new: NewSegment,
    history: History,
    /// The damaged range that is being filled ends here.
    damage_end: Offset,
    /// The best copy so far of the wanted batch: its header and table are whole, some entries not.
    partial: Option<Vec<u8>>,
    /// The first offset that came from elsewhere in a shape that may differ from this log's.
    reshaped_from: Option<Offset>,
    /// The end of what came from elsewhere with gaps in it.
    cut_floor: Offset,
}

impl Repair {
    pub(crate) fn new(log: &Log, damage: &Damage) -> Result<Self> {
        let (segments, appender) = (&*log.store.segments, log.store.appender()?);
        let name = damage.file.file_name().and_then(|name| name.to_str());
        let Some((Extension::Segment | Extension::Pack, offset, generation)) =
            name.and_then(Extension::parse)
        else {
            return Err(Error::invalid(format!("{:?} is not a segment", damage.file)));
        };
        if segments.state().layout.active().generation == generation {
            appender.exclusive()?.roll()?;
        }
        let state = segments.state();
        let index = state.layout.index_of(&Segment::new(generation, offset, 0));
        let (segment, history) =
            (index.map(|it| state.layout.segments[it]), state.layout.history.clone());
        drop(state);
        let Some(old) = segment.map(|it| segments.walk_afresh(&it)).transpose()?.flatten() else {
            return Ok(Self { log: log.clone(), work: None });
        };
        let new = NewSegment::create_as(
            &appender.writer_lock,
            segments.id,
            offset,
            &producers_at(segments, offset)?,
            old.segment.is_packed().then(|| pack_codec(segments)),
        )?;
        let (partial, reshaped_from, cut_floor) = (None, None, Offset(0));
        let work =
            Rewrite { old, new, history, damage_end: offset, partial, reshaped_from, cut_floor };
        Ok(Self { log: log.clone(), work: Some(work) })
    }

    /// Copies up to the next damaged range, and says from which offset it needs batches.
    pub fn wanted(&mut self) -> Result<Option<Offset>> {
        let Some(work) = &mut self.work else { return Ok(None) };
        let segments = &*self.log.store.segments;
        segments.check()?;
        loop {
            // Nobody needs what has been trimmed, and nobody may have it.
            let trimmed = segments.first_offset().min(work.damage_end);
            if work.new.next_offset() < trimmed {
                work.salvage(segments.id, trimmed, false)?;
            }
            if work.new.next_offset() < work.damage_end {
                return Ok(Some(work.new.next_offset()));
            }
            if !work.copy_next()? {
                return Ok(None);
            }
        }
    }

    /// Takes from `batches` whatever fills the damaged range, and says whether anything did. A
    /// batch counts only if this log's own history has its epoch at its offset, so any copy is a
    /// safe source.
    pub fn supply(&mut self, batches: &[u8]) -> Result<bool> {
        self.supply_from(batches, Some(Offset(0)))
    }

    /// Compacted batches are taken only with a `cut_floor`: that of the copy they come from.
    pub(crate) fn supply_from(
        &mut self,
        batches: &[u8],
        cut_floor: Option<Offset>,
    ) -> Result<bool> {
        let Some(work) = &mut self.work else { return Ok(false) };
        let mut has_helped = false;
        for batch in log_core::batches(batches, self.log.id()).map_while(Result::ok) {
            let (header, next) = (batch.header(), work.new.next_offset());
            if header.next_offset() <= next {
                continue;
            }
            let is_ours =
                header.first_offset <= next && header.epoch == work.history.epoch_of(next);
            if next >= work.damage_end || !is_ours {
                break;
            }
            has_helped |= work.take(self.log.id(), &batch, cut_floor)?;
        }
        Ok(has_helped)
    }

    /// Whether the damaged range is only some entries of a known batch. No copy can fill those
    /// wrongly.
    pub(crate) fn knows_the_batch(&self) -> bool {
        self.work.as_ref().is_some_and(|work| work.partial.is_some())
    }

    /// Gives up on what the damaged range lacks, and says which offsets that is.
    pub(super) fn accept_loss(&mut self) -> Result<Vec<Range<Offset>>> {
        let Some(work) = &mut self.work else { return Ok(vec![]) };
        work.salvage(self.log.id(), work.damage_end, true)
    }

    /// Swaps the mended segment in, durably.
    pub fn finish(mut self) -> Result<()> {
        if let Some(offset) = self.wanted()? {
            return Err(Error::conflict(format!("the repair still lacks offset {offset}")));
        }
        let (Some(mut work), segments) = (self.work, &self.log.store.segments) else {
            return Ok(());
        };
        work.new.finish()?;
        let (old, mut is_gone) = (work.old.segment, false);
        let appender = self.log.store.appender()?;
        let swapped = appender.manifest.commit(|state, edit| {
            let index = state.layout.index_of(&old);
            is_gone = index.is_none();
            let index = index.filter(|&index| state.layout.segments[index] == old);
            let index =
                index.ok_or_else(|| Error::conflict("the segment was cut: repair it again"))?;
            edit.segments = Splice::new(index..index + 1, vec![work.new.segment]);
            edit.head.is_format_2 |= work.new.has_format_2;
            edit.head.clean = edit.head.clean.min(work.reshaped_from.unwrap_or(Offset::MAX));
            edit.head.cut_floor = edit.head.cut_floor.max(work.cut_floor);
            Ok(())
        });
        if is_gone {
            return Ok(());
        }
        swapped?;
        segments.save_index(&work.new.segment, &work.new.index, None);
        work.new.file.keep();
        appender.rebuild_producers()
    }
}

impl Rewrite {
    /// Copies one batch of the old file, or opens the next damaged range. `false` at the end.
    fn copy_next(&mut self) -> Result<bool> {
        self.partial = None;
        match self.old.step()? {
            Step::End => return Ok(false),
            Step::Damaged(_) => {}
            Step::Batch(header) => match self.old.batch(header)? {
                // It has no table, so no entry of it can be saved or patched alone.
                Ok(batch) if header.format() == 2 => match batch.verify() {
                    Ok(()) => self.new.push(&header, batch.as_bytes())?,
                    Err(flaw) => self.old.refuse_newer(flaw)?,
                },
                Ok(batch) if batch.is_intact() => self.new.push(&header, batch.as_bytes())?,
                Ok(batch) => self.partial = Some(batch.as_bytes().to_vec()),
                Err(_) => {}
            },
        }
        self.damage_end = self.old.at.offset;
        Ok(true)
    }

    /// Where the epoch of the wanted offset ends. Another copy's batch may go on past that, with
    /// entries that this log has truncated.
    fn epoch_end(&self) -> Offset {
        let epoch = self.history.epoch_of(self.new.next_offset());
        self.history.after(epoch).map_or(Offset::MAX, |later| later.offset)
    }

    /// Uses a batch that covers the wanted offset, and says whether it helped.
    fn take(
        &mut self,
        id: LogId,
        offered: &EncodedBatch<'_>,
        cut_floor: Option<Offset>,
    ) -> Result<bool> {
        let (header, next) = (*offered.header(), self.new.next_offset());
        let (mut bytes, mut has_helped) = (Vec::new(), false);
        let offsets = next..self.epoch_end().min(self.damage_end);
        if let Some(partial) = &mut self.partial {
            has_helped = patch(partial, offered, id);
            if let Ok(batch) = EncodedBatch::decode(partial, id)
                && let Ok(whole) = batch.rewrite(offsets.clone(), |_| true, id, &mut bytes)
            {
                self.partial = None;
                return self.new.push(&whole, &bytes).map(|()| true);
            }
            // Only a copy that has compacted the entries away can stand in for them.
            if header.count == header.span {
                return Ok(has_helped);
            }
        }
        if header.count < header.span && cut_floor.is_none() {
            return Ok(has_helped);
        }
        match offered.rewrite(offsets, |_| true, id, &mut bytes) {
            Ok(taken) => {
                self.partial = None;
                self.reshaped_from.get_or_insert(next);
                if taken.count < taken.span {
                    self.cut_floor = taken.next_offset().max(cut_floor.unwrap_or_default());
                }
                self.new.push(&taken, &bytes).map(|()| true)
            }
            Err(flaw) if header.format() == 2 => self.old.refuse_newer(flaw).map(|()| has_helped),
            Err(_) if self.partial.is_none() => {
                self.partial = Some(offered.as_bytes().to_vec());
                self.reshaped_from.get_or_insert(next);
                Ok(true)
            }
            Err(_) => Ok(has_helped),
        }
    }

    /// Goes on to `end` with what is whole of the wanted batch, if `keeps`, and gaps for the rest.
    /// Returns the offsets that had to be left out.
    fn salvage(&mut self, id: LogId, end: Offset, keeps: bool) -> Result<Vec<Range<Offset>>> {
        let mut lost = Vec::new();
        if let Some(partial) = self.partial.take_if(|_| keeps)
            && let Ok(batch) = EncodedBatch::decode(&partial, id)
        {
            let (offsets, mut bytes) =
                (self.new.next_offset()..self.epoch_end().min(end), Vec::new());
            let is_whole = |index| batch.slot(index).is_ok_and(|slot| slot.entry(&partial).is_ok());
            if let Ok(header) = batch.rewrite(offsets, is_whole, id, &mut bytes) {
                lost = damaged_entries(&batch);
                self.new.push(&header, &bytes)?;
            }
        }
        if self.new.next_offset() < end {
            lost.push(self.new.next_offset()..end);
        }
        while self.new.next_offset() < end {
            let epoch = self.history.epoch_of(self.new.next_offset());
            self.new.push_lost(epoch, self.epoch_end().min(end), self.old.segment.last_time);
        }
        // A batch that lies wholly behind is of no more use.
        let next = self.new.next_offset();
        self.partial
            .take_if(|it| BatchHeader::decode(it, id).is_ok_and(|it| it.next_offset() <= next));
        Ok(lost)
    }
}

/// Overwrites damaged entries of `partial` with those of `offered` that pass the same checksums,
/// and says whether there were any.
fn patch(partial: &mut [u8], offered: &EncodedBatch<'_>, id: LogId) -> bool {
    let Ok(batch) = EncodedBatch::decode(partial, id) else { return false };
    let (table, count, mut scratch) = (batch.table(), batch.header().count, Vec::new());
    let Ok(offered) = offered.inflate(id, &mut scratch) else { return false };
    let mut has_patched = false;
    for index in 0..count {
        if let Ok(slot) = table.slot(partial, index)
            && slot.entry(partial).is_err()
            && let Ok(theirs) = offered.slot(offered.index_of(slot.offset))
            && (theirs.offset, theirs.bytes.len()) == (slot.offset, slot.bytes.len())
            && theirs.entry(offered.as_bytes()).is_ok()
        {
            partial[slot.bytes.clone()].copy_from_slice(&offered.as_bytes()[theirs.bytes]);
            has_patched |= slot.entry(partial).is_ok();
        }
    }
    has_patched
}
